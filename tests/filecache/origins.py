"""Every kind of source that the cache is tested against, each with a server on loopback.

GCS, Azure and the Hugging Face hub are `WebStore`s that speak enough of each protocol for its real
client. Those clients get the loopback endpoint and no credentials, and their telemetry, which would
probe for a cloud's metadata server, is turned off before they are imported.
"""

import hashlib
import io
import itertools
import json
import logging
import os
import socket
import tarfile
import threading
import uuid
import zipfile
from collections.abc import Callable
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, urlsplit

import fsspec
import pytest

from tests.servers import WebStore, web_store

LONG_AGO = 1_000_000_000
os.environ.update(
    GCSFS_NO_TELEMETRY="1",
    NO_GCE_CHECK="true",
    GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",
    HF_HUB_DISABLE_TELEMETRY="1",
    AWS_EC2_METADATA_DISABLED="true",
)


@dataclass
class Origin:
    url: Callable[[str], str]  # of an object, without the cache's prefix
    put: Callable[[dict[str, bytes]], None]  # behind the back of any client
    options: dict = field(default_factory=dict)
    has_ranges: bool = True
    has_versions: bool = True
    web: WebStore | None = None


def write_files(root):
    times = itertools.count(LONG_AGO, 10)

    def put(objects):
        when = next(times)
        for name, data in objects.items():
            (root / name).write_bytes(data)
            os.utime(root / name, (when, when))

    return put


@contextmanager
def mount(root, request):
    yield Origin(lambda name: f"file://{root}/{name}", write_files(root))


@contextmanager
def memory(root, request):
    fs = fsspec.filesystem("memory")

    def put(objects):
        fs.pipe({f"{root}/{name}": data for name, data in objects.items()})

    yield Origin(lambda name: f"memory://{root}/{name}", put, has_ranges=False)
    fs.rm(str(root), recursive=True)


def tar_of(objects, mode="w"):
    archive = io.BytesIO()
    with tarfile.open(
        fileobj=archive, mode=mode, **({"compresslevel": 0} if ":" in mode else {})
    ) as tar:
        for name, data in objects.items():
            member = tarfile.TarInfo(name)
            member.size, member.mtime = len(data), LONG_AGO  # as in a reproducible build
            tar.addfile(member, io.BytesIO(data))
    return archive.getvalue()


def zip_of(objects):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as zipped:
        for name, data in objects.items():
            zipped.writestr(name, data)
    return archive.getvalue()


def archive(protocol, filename, pack):
    @contextmanager
    def origin(root, request):
        def put(objects):
            (root / filename).write_bytes(pack(objects))

        yield Origin(lambda name: f"{protocol}://{name}::file://{root}/{filename}", put, {}, False)

    return origin


@contextmanager
def tar_behind_the_cache(root, request):
    with web_store() as web:
        yield Origin(
            lambda name: f"tar://{name}::ssdcache::{web.url}/a.tar",
            lambda objects: web.put("a.tar", tar_of(objects)),
            has_ranges=False,
        )


@contextmanager
def reference(root, request):
    with web_store() as web:

        def put(objects):
            url, references, at = web.put("all", b"".join(objects.values())), {}, 0
            for name, data in objects.items():
                references[name] = [url, at, len(data)] if data else ""
                at += len(data)
            (root / "references.json").write_text(json.dumps(references))

        yield Origin(
            lambda name: f"reference://{name}::file://{root}/references.json",
            put,
            {"reference": {"remote_protocol": "http"}},
            has_ranges=False,
            has_versions=False,
        )


@contextmanager
def ftp(root, request):
    from pyftpdlib.authorizers import DummyAuthorizer
    from pyftpdlib.handlers import FTPHandler
    from pyftpdlib.ioloop import IOLoop
    from pyftpdlib.servers import FTPServer

    logging.getLogger("pyftpdlib").addHandler(logging.NullHandler())

    class Handler(FTPHandler):
        authorizer = DummyAuthorizer()

    Handler.authorizer.add_user("user", "dummy", str(root), perm="elradfmw")
    server, stop = FTPServer(("127.0.0.1", 0), Handler, ioloop=IOLoop()), threading.Event()

    def serve():
        while not stop.is_set():
            server.ioloop.loop(0.02, blocking=False)
        server.close_all()

    url = f"ftp://user:dummy@127.0.0.1:{server.address[1]}"
    (thread := threading.Thread(target=serve, daemon=True)).start()
    try:
        yield Origin(lambda name: f"{url}/{name}", write_files(root), has_ranges=False)
    finally:
        stop.set()
        thread.join()


@contextmanager
def sftp(root, request):
    import paramiko

    class Login(paramiko.ServerInterface):
        def check_auth_password(self, username, password):
            return paramiko.AUTH_SUCCESSFUL

        def check_channel_request(self, kind, chanid):
            return paramiko.OPEN_SUCCEEDED

    class Files(paramiko.SFTPServerInterface):
        def stat(self, path):
            try:
                return paramiko.SFTPAttributes.from_stat(os.stat(f"{root}{path}"), path[1:])
            except FileNotFoundError:
                return paramiko.SFTP_NO_SUCH_FILE

        def list_folder(self, path):
            return [self.stat(f"/{name}") for name in os.listdir(root)]

        def open(self, path, flags, attr):
            handle = paramiko.SFTPHandle(flags)
            handle.readfile = open(f"{root}{path}", "rb")  # noqa: SIM115
            return handle

    key, transports = paramiko.ECDSAKey.generate(), []

    def serve():
        with suppress(OSError):
            while True:
                connection, _ = listener.accept()
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                transports.append(transport := paramiko.Transport(connection))
                transport.add_server_key(key)
                transport.set_subsystem_handler("sftp", paramiko.SFTPServer, Files)
                transport.start_server(threading.Event(), Login())

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        url = f"sftp://user:dummy@127.0.0.1:{listener.getsockname()[1]}"
        options = {"sftp": {"look_for_keys": False, "allow_agent": False}}
        try:
            yield Origin(lambda name: f"{url}/{name}", write_files(root), options, has_ranges=False)
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            for transport in transports:
                transport.close()


@contextmanager
def http(root, request):
    with web_store() as web:
        yield Origin(lambda name: f"{web.url}/{name}", web.objects.update, web=web)


@contextmanager
def s3(root, request):
    options, bucket = request.getfixturevalue("s3_options"), request.getfixturevalue("bucket")
    writer = fsspec.filesystem("s3", skip_instance_cache=True, **options)

    def put(objects):
        writer.pipe({f"{bucket}/{name}": data for name, data in objects.items()})

    yield Origin(lambda name: f"s3://{bucket}/{name}", put, {"s3": options})


def respond(handler, body, status=200, **headers):
    data = body.encode() if isinstance(body, str) else json.dumps(body).encode()
    handler.answer(status, {"Content-Length": len(data), **headers})
    if handler.command != "HEAD":
        handler.wfile.write(data)


def query_of(handler):
    return dict(parse_qsl(urlsplit(handler.path).query))


@contextmanager
def gcs(root, request):
    """Each `put` is a generation, and the earlier ones stay."""
    pytest.importorskip("gcsfs")
    generations, latest = itertools.count(1), {}

    def put(objects):
        generation = str(next(generations))
        for name, data in objects.items():
            web.objects[f"{name}#{generation}"], latest[name] = data, generation

    def describe(name, generation):
        size = len(web.objects[f"{name}#{generation}"])
        return {"name": name, "size": str(size), "generation": generation, "etag": f"e{generation}"}

    def route(handler, path):
        query, name = query_of(handler), path.partition("/b/bucket/o/")[2]
        if not name:
            found = [name for name in latest if name.startswith(query.get("prefix", ""))]
            return respond(handler, {"items": [describe(name, latest[name]) for name in found]})
        generation = query.get("generation") or latest.get(name)
        if query.get("alt") == "media" or not generation:
            return f"{name}#{generation}"
        return respond(handler, describe(name, generation))

    with web_store() as web:
        web.route = route
        web.extra_headers = lambda name: {"X-Goog-Generation": name.rpartition("#")[2]}
        options = {"endpoint_url": web.url, "token": "anon", "project": "dummy"}
        yield Origin(lambda name: f"gs://bucket/{name}", put, {"gs": options}, web=web)


@contextmanager
def azure(root, request):
    pytest.importorskip("adlfs")
    modified = "Sun, 09 Sep 2001 01:46:40 GMT"

    def describe(name, data):
        return (
            f"<Blob><Name>{name}</Name><Properties><Last-Modified>{modified}</Last-Modified>"
            f"<Etag>{web.etag(name, data)[1:-1]}</Etag><Content-Length>{len(data)}</Content-Length>"
            "<BlobType>BlockBlob</BlobType></Properties></Blob>"
        )

    def route(handler, path):
        query = query_of(handler)
        if query.get("comp") == "list":
            found = [
                each for each in web.objects.items() if each[0].startswith(query.get("prefix", ""))
            ]
            blobs = "".join(itertools.starmap(describe, found))
            page = f'<EnumerationResults ContainerName="container"><Blobs>{blobs}</Blobs>'
            kind = {"Content-Type": "application/xml"}
            return respond(handler, f"{page}<NextMarker/></EnumerationResults>", **kind)
        if query.get("restype") == "container":
            return respond(handler, "", ETag='"0"', **{"Last-Modified": modified})
        return path.removeprefix("account/container/")

    with web_store() as web:
        web.route, web.modified = route, LONG_AGO
        web.extra_headers = lambda name: {"x-ms-blob-type": "BlockBlob"}
        secret = f"AccountName=account;AccountKey=ZHVtbXk=;BlobEndpoint={web.url}/account"
        options = {"az": {"connection_string": f"DefaultEndpointsProtocol=http;{secret}"}}
        yield Origin(lambda name: f"az://container/{name}", web.objects.update, options, web=web)


@contextmanager
def huggingface(root, request):
    """Each `put` is a revision, v1 and so on, and moves main. Files are behind a redirect."""
    settings = pytest.importorskip("huggingface_hub.constants")
    repository, revisions = f"datasets/owner/{uuid.uuid4().hex}", {"main": {}}

    def put(objects):
        blobs = {name: hashlib.sha1(data).hexdigest() for name, data in objects.items()}
        web.objects.update({blobs[name]: data for name, data in objects.items()})
        revisions["main"] = revisions[f"v{len(revisions)}"] = revisions["main"] | blobs

    def route(handler, path):
        if path.startswith("cdn/"):
            return path.removeprefix("cdn/")
        verb, revision, name = [*path.partition(f"{repository}/")[2].split("/", 2), "", ""][:3]
        if verb in ("", "revision"):
            return respond(handler, {"id": repository.removeprefix("datasets/")})
        files = revisions[revision]
        if verb == "resolve" and name in files:
            return respond(handler, "", 302, Location=f"{web.url}/cdn/{files[name]}")
        if verb == "tree" and not name:
            listing = [
                {"type": "file", "path": name, "oid": blob, "size": len(web.objects[blob])}
                for name, blob in files.items()
            ]
            return respond(handler, listing)
        return respond(handler, {}, 404, **{"X-Error-Code": "EntryNotFound"})

    with web_store() as web, pytest.MonkeyPatch.context() as patch:
        web.route = route
        patch.setattr(settings, "HF_HUB_DISABLE_TELEMETRY", True)
        patch.setattr(settings, "HF_HUB_OFFLINE", False)
        options = {"hf": {"endpoint": web.url, "token": "dummy"}}
        yield Origin(lambda name: f"hf://{repository}/{name}", put, options, web=web)


ORIGINS = {
    "mount": mount,
    "memory": memory,
    "tar": archive("tar", "a.tar", tar_of),
    "tar.gz": archive("tar", "a.tar.gz", lambda objects: tar_of(objects, "w:gz")),
    "tar behind the cache": tar_behind_the_cache,
    "zip": archive("zip", "a.zip", zip_of),
    "reference": reference,
    "ftp": ftp,
    "sftp": sftp,
    "http": http,
    "s3": s3,
    "gcs": gcs,
    "azure": azure,
    "huggingface": huggingface,
}
CLOUDS = ("gcs", "azure", "huggingface")  # Their clients are large, and slow to import.
SLOW = (*CLOUDS, "sftp")  # Both ends of SSH run in Python.


def cases(*names):
    """Parameters for the `origin` fixture."""
    return [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in names]
