"""Validators, redirects, Retry-After, and the fast path for plain servers."""

import datetime
import ipaddress
import itertools
import socket
import ssl
import threading
import time
from email.utils import formatdate
from pathlib import Path

import aiohttp
import fsspec
import pytest

from dask_hybrid.filecache.sources import plain_http
from dask_hybrid.filecache.sources.base import http_retry_after
from tests.servers import web_store

MB = 1 << 20


def redirect(web, location):
    """Have the object "old" redirect to `location()`."""

    def route(handler, name):
        if name != "old":
            return name
        handler.answer(302, {"Location": location(), "Content-Length": 0})

    web.route = route
    return f"{web.url}/old"


def mirrored(web):
    """Have each reply come from a mirror with an ETag of its own."""
    tags = itertools.count()
    web.etag = lambda name, data: f'"{next(tags)}"'


def test_under_a_weak_etag_an_object_comes_whole_and_is_still_checked(web, cached, noise):
    web.etag, web.modified = lambda name, data: f'W/"{data[0]}"', 1e9
    url, fs = web.put("a", noise(3 * MB)), cached(check="always")
    assert fs.cat_file(url, -5) == noise(3 * MB)[-5:]
    assert fs.is_cached(url) and {start for _, _, start in web.requests} == {0}
    gets = web.count("GET")
    assert fs.cat_file(url) == noise(3 * MB) and web.count("GET") == gets
    web.put("a", noise(3 * MB, 1))
    assert fs.cat_file(url) == noise(3 * MB, 1)


def test_ranges_are_joined_under_a_settled_time_of_modification(web, cached, noise):
    web.etags, web.modified = False, 1e9
    assert cached().cat_file(web.put("a", noise(3 * MB)), -5) == noise(3 * MB)[-5:]
    assert web.sent < MB


@pytest.mark.parametrize("how", ["at once", "in parts", "uncached", "ranges", "prefetch", "local"])
def test_an_object_comes_whole_from_mirrors_whose_etags_differ(web, cached, noise, how):
    mirrored(web)
    data = noise(3 * MB)
    url, fs = web.put("a", data), cached(max_size=1000 if how == "uncached" else None)
    if how == "at once":
        assert fs.cat_file(url) == data
    elif how == "ranges":
        assert fs.cat_ranges([url] * 2, [0, -5], [5, None]) == [data[:5], data[-5:]]
    elif how == "prefetch":
        assert list(fs.prefetch(url)) == [url] and fs.is_cached(url)
    elif how == "local":
        with fs.local_path(url) as path:
            assert Path(path).read_bytes() == data
    else:
        with fs.open(url) as file:
            assert b"".join(iter(lambda: file.read(100_000), b"")) == data


@pytest.mark.parametrize("max_size", [None, 1000])
def test_a_mirror_that_disagrees_with_what_has_been_read_is_refused(web, cached, noise, max_size):
    mirrored(web)
    with cached(max_size=max_size).open(web.put("a", noise(MB))) as file:
        assert file.read(10) == noise(MB)[:10]
        web.put("a", b"x" + noise(MB)[1:])
        for _ in range(2):
            with pytest.raises(OSError, match="changed while"):
                file.read()


@pytest.mark.parametrize("given_to", ["request", "session"])
def test_a_redirect_is_followed_once_and_credentials_stay_behind(web, cached, noise, given_to):
    secret = {"headers": {"Authorization": "dummy"}}
    fs = cached(**secret if given_to == "request" else {"client_kwargs": secret})
    with web_store() as cdn:
        url = redirect(web, lambda: cdn.url + "/a?signature=1")
        cdn.put("a", noise(4 * MB))
        assert fs.cat_file(url) == noise(4 * MB)
        assert [headers["Authorization"] for headers in web.received] == ["dummy"]
        assert len(cdn.received) > 2 and not any("Authorization" in each for each in cdn.received)


def test_a_redirect_that_has_expired_is_followed_again(web, cached, noise):
    names = iter(["first", "second"])
    url, fs = redirect(web, lambda: web.put(next(names), noise(MB))), cached()
    with fs.open(url) as file:
        del web.objects["first"]
        assert file.read() == noise(MB)


def test_retry_after_is_seconds_or_a_date_by_the_servers_clock():
    then = {"date": formatdate(1e9, usegmt=True)}
    assert http_retry_after(429, {"retry-after": formatdate(1e9 + 90, usegmt=True), **then}) == 90
    assert http_retry_after(503, {"retry-after": formatdate(1e9 - 90, usegmt=True), **then}) == 0
    assert 50 < http_retry_after(503, {"retry-after": formatdate(time.time() + 90)}) <= 90
    assert [http_retry_after(503, {"retry-after": each}) for each in ("7", "soon")] == [7, 0]
    assert http_retry_after(403, {"retry-after": "7"}) is None


def test_a_server_is_left_alone_for_as_long_as_it_asks(web, cached):
    fs = cached()
    due = int(time.time()) + 2
    web.faults = [(429, {"Retry-After": formatdate(due, usegmt=True)})]
    assert fs.cat_file(web.put("a", b"data")) == b"data" and time.time() >= due
    web.faults = [(429, {"Retry-After": formatdate(due + 86400, usegmt=True)})]
    with pytest.raises(aiohttp.ClientResponseError, match="429"):
        fs.cat_file(web.put("b", b"data"))


@pytest.fixture
def plain_requests(monkeypatch):
    """The targets of the requests that take the fast path."""
    targets, get = [], plain_http.PlainClient.get

    def counted(self, target, span):
        targets.append(target)
        return get(self, target, span)

    monkeypatch.setattr(plain_http.PlainClient, "get", counted)
    return targets


def test_the_fast_path_asks_as_aiohttp_does(web, cached, plain_requests):
    fs, paths = cached(headers={"X-Token": "é"}), []
    web.route = lambda handler, name: paths.append(handler.path) or "a"
    web.put("a", b"data")
    names = ["first", "a.b/c-d", "a b/é%20+.bin?x=1 2&y=/#z", "a/../b", "a//b", "a\r\nX: 1", ""]
    for name in names:
        assert fs.cat_file(f"{web.url}/{name}") == b"data"
    assert len(plain_requests) == len(names) - 1
    assert all(dict(headers) == dict(web.received[0]) for headers in web.received)
    fsspec.filesystem("http").cat_ranges(
        [f"{web.url}/{name}" for name in names], 0, 1, batch_size=1
    )
    assert paths[: len(names)] == paths[len(names) :]


@pytest.mark.parametrize("change", ["redirect", "chunks", "compression", "cookie"])
def test_a_server_that_stops_being_plain_is_left_to_aiohttp(
    web, cached, noise, plain_requests, change
):
    fs, url = cached(), web.put("a", noise(MB))
    fs.cat_file(web.put("first", b"data"))
    web.lengths, web.compress = change != "chunks", change == "compression"
    if change == "redirect":
        url = redirect(web, lambda: f"{web.url}/a")
    if change == "cookie":
        web.extra_headers = lambda name: {"Set-Cookie": "a=b"}
    assert fs.cat_file(url) == noise(MB)
    assert len(plain_requests) == 1


def test_options_that_the_fast_path_lacks_keep_it_unused(web, cached, noise, plain_requests):
    assert cached(params={"a": 1}).cat_file(web.put("a", noise(MB))) == noise(MB)
    assert not plain_requests


@pytest.mark.parametrize(
    ("reply", "then"),
    [
        (b"HTTP/1.1 200 OK\r\ncontent-length:4\r\n\r\ndata", "closes"),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 4\r\nConnection: close\r\n\r\ndata", "closes"),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\ndataHTTP/1.1 408 Idle\r\n\r\n", "waits"),
        (b"HTTP/1.0 200 OK\r\n\r\ndata", "closes"),
        (b"HTTP/1.1 103 Hints\r\n\r\nHTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\ndata", "closes"),
    ],
    ids=["closes when idle", "says so", "sends more", "HTTP 1.0", "early hints"],
)
def test_servers_of_every_habit_are_read_rightly(cached, reply, then):
    connections = []

    def serve():
        for number in itertools.count():
            try:
                connections.append(connection := listener.accept()[0])
            except OSError:
                return
            connection.recv(1 << 16)
            connection.sendall(
                reply if number else b"HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\ndata"
            )
            if then == "closes":
                connection.close()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        fs, url = cached(retries=0), f"http://127.0.0.1:{listener.getsockname()[1]}"
        assert [fs.cat_file(f"{url}/{number}") for number in range(4)] == [b"data"] * 4
        listener.shutdown(socket.SHUT_RDWR)
    for connection in connections:
        connection.close()


@pytest.fixture
def certificate(tmp_path):
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=test")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(1)
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    pem = serialization.Encoding.PEM
    signed = builder.add_extension(address, False).sign(key, hashes.SHA256()).public_bytes(pem)
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    (tmp_path / "server.pem").write_bytes(signed + private)
    return tmp_path / "server.pem"


def test_the_fast_path_speaks_tls_and_verifies_the_server(
    cached, noise, certificate, plain_requests, monkeypatch
):
    server, trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.create_default_context()
    server.load_cert_chain(certificate)
    trusting.load_verify_locations(certificate)
    monkeypatch.setattr(aiohttp.connector, "_SSL_CONTEXT_VERIFIED", trusting)
    with web_store(server) as web:
        fs = cached()
        fs.cat_file(web.put("first", b"data"))
        with monkeypatch.context() as patch:
            patch.setattr(plain_http, "_tls_context", lambda: trusting)
            assert fs.cat_file(web.put("a", noise(5 * MB))) == noise(5 * MB)
        assert len(plain_requests) > 2

        # Where only aiohttp trusts the server, the fast path sends it nothing.
        fs, asked = cached(retries=0), len(web.requests)
        fs.cat_file(web.put("second", b"data"))
        plain_requests.clear()
        assert [fs.cat_file(web.put(name, b"data")) for name in "bc"] == [b"data"] * 2
        assert plain_requests == ["/b"] and len(web.requests) == asked + 3
