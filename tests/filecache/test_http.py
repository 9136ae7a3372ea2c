"""Validators, redirects, Retry-After, TLS and proxies."""

import datetime
import ipaddress
import itertools
import ssl
import time
from email.utils import formatdate
from functools import partial
from pathlib import Path

import aiohttp
import fsspec
import pytest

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


def test_a_later_process_follows_a_redirect_once_for_the_rest_of_a_copy(web, cached, noise, fork):
    url, fs = redirect(web, lambda: f"{web.url}/a"), cached()
    web.put("a", noise(4 * MB))
    fs.cat_file(url, 0, 10)
    assert fork(lambda: fs.cat_file(url)).result() == noise(4 * MB)
    assert [method for method, name, _ in web.requests if name == "old"] == ["GET", "HEAD"]


def test_a_last_modified_that_is_recent_is_no_version_even_without_a_date(web, cached):
    def route(handler, name):
        handler.send_response = handler.send_response_only
        return name

    web.route, web.etags, web.modified = route, False, time.time() + 60
    for data in (b"old", b"new"):
        assert cached(check="always").cat_file(web.put("a", data)) == data


def test_a_redirect_that_has_expired_is_signed_again_and_keeps_its_copy(web, cached, noise):
    signatures = itertools.count()
    url, fs = redirect(web, lambda: f"/a?X-Amz-Signature={next(signatures)}"), cached()
    web.put("a", noise(MB))
    with fs.open(url) as file:
        web.faults = [403]
        assert file.read() == noise(MB)
    assert fs.cat_file(url) == noise(MB) and web.sent == MB


@pytest.mark.parametrize("place", ["/{}", "/get?id={}", "/get?sku={}"])
def test_a_redirect_to_another_object_with_the_same_etag_is_noticed(web, cached, place):
    web.etag = lambda name, data: '"65a0f3c1-2"'
    for version in ("v1", "v2"):
        web.objects[version] = web.objects["get"] = version.encode()
        url = redirect(web, partial(place.format, version))
        assert cached().cat_file(url) == version.encode()


def cut_once(web, etag):
    bodies = [b"who"]

    def route(handler, name):
        handler.answer(200, {"Connection": "close", **({"ETag": etag} if etag else {})})
        if handler.command == "GET":
            handler.wfile.write(bodies.pop() if bodies else b"whole file")

    web.route = route


def test_a_cut_that_went_unnoticed_is_not_trusted_later(web, cached):
    cut_once(web, None)
    cached().cat_file(f"{web.url}/a")
    assert cached(check="never").cat_file(f"{web.url}/a") == b"whole file"


@pytest.mark.parametrize(("etag", "check"), [('"1"', "once"), (None, "never")])
def test_a_body_that_ends_with_its_connection_is_not_kept_if_that_was_cut(web, cached, etag, check):
    cut_once(web, etag)
    fs = cached(check=check)
    assert fs.cat_file(f"{web.url}/a") == b"whole file"
    gets = web.count("GET")
    assert fs.cat_file(f"{web.url}/a") == b"whole file" and web.count("GET") == gets


def test_retry_after_is_seconds_or_a_date_by_the_servers_clock(monkeypatch):
    then = {"date": formatdate(1e9, usegmt=True)}
    assert http_retry_after(429, {"retry-after": formatdate(1e9 + 90, usegmt=True), **then}) == 90
    assert http_retry_after(503, {"retry-after": formatdate(1e9 - 90, usegmt=True), **then}) == 0
    with monkeypatch.context() as patch:  # Without the server's date, this node's clock counts.
        patch.setattr(time, "time", lambda: 1e9)
        assert http_retry_after(503, {"retry-after": formatdate(1e9 + 90)}) == 90
    assert [http_retry_after(503, {"retry-after": each}) for each in ("7", "soon")] == [7, 0]
    assert http_retry_after(403, {"retry-after": "7"}) is None
    limits = ('"resolvers";r=0;t=42', '"api";r=9;t=42')
    assert [http_retry_after(429, {"ratelimit": each}) for each in limits] == [42, 0]


def test_a_server_is_left_alone_for_as_long_as_it_asks(web, cached):
    fs = cached()
    due = int(time.time()) + 2
    web.faults = [(429, {"Retry-After": formatdate(due, usegmt=True)})]
    assert fs.cat_file(web.put("a", b"data")) == b"data" and time.time() >= due
    web.faults = [(429, {"Retry-After": formatdate(due + 86400, usegmt=True)})]
    with pytest.raises(aiohttp.ClientResponseError, match="429"):
        fs.cat_file(web.put("b", b"data"))


def test_a_url_is_encoded_as_fsspec_encodes_it(web, cached):
    paths = []
    web.route = lambda handler, name: paths.append(handler.path) or "a"
    web.put("a", b"data")
    urls = [f"{web.url}/{name}" for name in ("a b/é%20+.bin?x=1 2&y=/#z", "a/../b", "a//b")]
    for fs in (cached(), fsspec.filesystem("http")):
        assert list(map(fs.cat_file, urls)) == [b"data"] * 3
    assert paths[:3] == paths[3:]


def test_every_request_goes_through_the_proxy(web, cached, noise):
    with web_store() as proxy:  # It answers for the server, which does not have the object.
        proxy.put("a", noise(3 * MB))
        assert cached(proxy=proxy.url).cat_file(f"{web.url}/a") == noise(3 * MB)
    assert not web.requests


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


def test_a_servers_certificate_is_verified(cached, noise, certificate):
    server, trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.create_default_context()
    server.load_cert_chain(certificate)
    trusting.load_verify_locations(certificate)
    with web_store(server) as web:
        url = web.put("a", noise(3 * MB))
        with pytest.raises(aiohttp.ClientConnectorCertificateError):
            cached().cat_file(url)
        assert cached(ssl=trusting).cat_file(url) == noise(3 * MB)
