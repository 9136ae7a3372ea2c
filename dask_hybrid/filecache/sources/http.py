"""HTTP, through the session and the options of fsspec's own HTTP filesystem.

GCS and the Hugging Face hub are read with the same requests, so their sources build on this one.
"""

from __future__ import annotations

import hashlib
import re
import time
from abc import abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import aiohttp
from fsspec import AbstractFileSystem
from fsspec.asyn import get_loop, sync

from dask_hybrid.core.storage.versions import Version
from dask_hybrid.filecache.sources.base import (
    HARMLESS_OPTIONS,
    SETTLING_TIME,
    FileSource,
    Reply,
    Span,
    etag_version,
    http_retry_after,
    http_time,
    parse_content_range,
)

# Options of a request or a session that choose the object, and those that only carry it.
_SELECTORS = ("headers", "params", "auth", "cookies", "base_url")
_TRANSPORT = frozenset(
    {"ssl", "verify_ssl", "ssl_context", "proxy", "proxy_auth", "proxy_headers", "timeout"}
    | {"read_bufsize", "trust_env", "connector", "connector_owner", "trace_configs"}
    | {"raise_for_status", "allow_redirects", "max_redirects"}
)
# The downloader times silence itself; aiohttp's default would end any copy after five minutes.
_NO_DEADLINE = aiohttp.ClientTimeout(total=None)
_READ_BUFFER = 1 << 20
_REDIRECTS_KEPT = 1024
_QUICK = 10.0  # seconds after which a short cut is given up
# What S3, GCS, Azure and the CDNs add to sign a URL. Any other parameter may choose the object.
_SIGNING = re.compile(
    r"x-(amz|goog|xet)-.*|response-.*|rsc[cdelt]|s(e|t|p|pr|r|v)|sk(oid|tid|t|e|s|v)"
    r"|.*(sig|signature|token)|expires|policy|jwt|key-pair-id|(aws|google)access(key)?id",
    re.IGNORECASE,
)


class Request(NamedTuple):
    """How to ask for one object."""

    session: aiohttp.ClientSession
    url: Any
    headers: Mapping[str, str]
    options: Mapping[str, Any]  # of `session.request`


class AiohttpSource(FileSource):
    """A source whose objects are the replies to GET requests."""

    def __init__(self, fs: AbstractFileSystem, namespace: Any) -> None:
        super().__init__(fs, namespace)
        #: For the latest objects, the request that their redirects led to.
        self._redirected: dict[str, Request] = {}

    @abstractmethod
    async def _request_for(self, path: str) -> Request: ...

    async def version(self, path: str) -> Version:
        request = await self._request_for(path)
        async with await _send("HEAD", request, None) as response:
            if not _is_refusal(response):
                await self._raise_for_status(response, path)
                self._note_redirect(path, request, response)  # for the rest of a partial copy
                return self._version_of(path, response, _length(response))
        # Some servers, and every pre-signed URL, refuse HEAD.
        return await self._version_from_first_byte(path)

    async def get(self, path: str, span: Span | None) -> Reply:
        request = await self._request_for(path)
        response = await _send("GET", request, span)
        self._note_redirect(path, request, response)
        return await self._reply(response, path, span)

    async def get_more(self, path: str, span: Span) -> Reply:
        if (hop := self._redirected.get(path)) and (response := await _send_hop(hop, span)):
            return await self._reply(response, path, span)
        return await self.get(path, span)

    def retry_after(self, error: Exception) -> float | None:
        if isinstance(error, aiohttp.ClientResponseError):
            return http_retry_after(error.status, error.headers or {})
        if isinstance(error, aiohttp.ClientSSLError):
            return None
        if isinstance(error, aiohttp.ClientConnectionError | aiohttp.ClientPayloadError):
            return 0
        return super().retry_after(error)

    def _note_redirect(self, path: str, request: Request, response: aiohttp.ClientResponse) -> None:
        self._redirected.pop(path, None)
        if response.history and response.ok:
            self._redirected[path] = _last_hop(request, response)
            if len(self._redirected) > _REDIRECTS_KEPT:
                del self._redirected[next(iter(self._redirected))]

    async def _version_from_first_byte(self, path: str) -> Version:
        reply = await self.get(path, Span(0, 1))
        reply.close()
        return reply.version

    async def _reply(self, response: aiohttp.ClientResponse, path: str, span: Span | None) -> Reply:
        try:
            # An empty object has no ranges, and those of a compressed body are of no use.
            partial = response.status == 206
            if span and (response.status == 416 or (partial and _is_compressed(response))):
                response.release()
                return await self.get(path, None)
            if not response.ok:
                await self._raise_for_status(response, path)
            if partial:
                span, size = parse_content_range(response.headers.get("Content-Range", ""))
            else:
                span, size = None, _length(response)
            version = self._version_of(path, response, size)
            body = response.content
            if partial or response.content_length is not None:
                arrived = body.read_nowait() if body.is_eof() else None
                return Reply(version, span, body.readany, response.release, arrived=arrived)
            is_chunked = "chunked" in response.headers.get("Transfer-Encoding", "").lower()
            return Reply(version, span, body.readany, response.release, shows_cuts=is_chunked)
        except BaseException:
            response.release()
            raise

    async def _raise_for_status(self, response: aiohttp.ClientResponse, path: str) -> None:
        if response.status == 404:
            raise FileNotFoundError(path)
        response.raise_for_status()

    def _version_of(self, path: str, response: aiohttp.ClientResponse, size: int | None) -> Version:
        headers = response.headers
        if etag := headers.get("etag"):
            return etag_version(etag, size)
        if tag := headers.get("last-modified"):
            now, modified = http_time(headers.get("date", "")) or time.time(), http_time(tag)
            if modified and now - modified < SETTLING_TIME:
                tag = None
        return Version(tag, size)


class HTTPSource(AiohttpSource):
    """Any web server."""

    def __init__(self, fs: AbstractFileSystem) -> None:
        given = fs.kwargs, fs.client_kwargs
        namespace: list[Any] = ["http", [[each.get(name) for name in _SELECTORS] for each in given]]
        known = HARMLESS_OPTIONS.union(_SELECTORS, _TRANSPORT)
        unknown = [{name: each[name] for name in each.keys() - known} for each in given]
        super().__init__(fs, namespace + unknown if any(unknown) else namespace)
        self._options = dict(fs.kwargs)
        self._headers = self._options.pop("headers", None) or {}
        for name in ("timeout", "proxy"):  # Those of the session go with every request.
            if name in fs.client_kwargs:
                self._options.setdefault(name, fs.client_kwargs[name])

    def listed_version(self, info: Mapping[str, Any]) -> Version:
        was_redirected = "url" in info and info["url"] != info["name"]
        return etag_version(None if was_redirected else info.get("ETag"), info.get("size"))

    def listed_digest(self, method: str, info: Mapping[str, Any]) -> Any:
        return self.fs.ukey(info["name"]) if method == "ukey" else None  # It makes no request.

    def quick_answer(self, method: str, path: str) -> bool | None:
        """fsspec starts to download the whole object to answer these. Its first byte will do."""
        if type(self.fs).__name__ != "HTTPFileSystem" or path.endswith("/"):
            return None

        async def answer() -> bool | None:
            async with await _send("GET", await self._request_for(path), Span(0, 1)) as response:
                is_page = response.headers.get("Content-Type", "text/html").startswith("text/html")
                if response.ok and not (method == "isdir" and is_page):
                    return method != "isdir"
                return False if response.status == 404 else None

        with suppress(Exception):  # fsspec then meets it, and decides what it means.
            return sync(get_loop(), answer, timeout=_QUICK)
        return None

    async def _request_for(self, path: str) -> Request:
        session = await self.fs.set_session()
        return Request(session, self.fs.encode_url(path), self._headers, self._options)

    async def _raise_for_status(self, response: aiohttp.ClientResponse, path: str) -> None:
        self.fs._raise_not_found_for_status(response, path)  # Subclasses may have their own.

    def _version_of(self, path: str, response: aiohttp.ClientResponse, size: int | None) -> Version:
        # An ETag tells one object's versions apart, and not two objects: nginx makes it of the
        # time and the size alone. So where a redirect has led is part of the version.
        tag, _ = super()._version_of(path, response, size)
        is_redirected = tag and (response.history or path in self._redirected)
        if is_redirected and (place := _place(response.url)) != _place(self.fs.encode_url(path)):
            tag = f"{tag}@{hashlib.blake2b(place.encode(), digest_size=8).hexdigest()}"
        return Version(tag, size)


def _place(url: Any) -> str:
    """The parts of a URL that say which object it means."""
    query = sorted(pair for pair in url.query.items() if not _SIGNING.fullmatch(pair[0]))
    return ascii([url.host, url.explicit_port, url.path, query])


async def _send(method: str, request: Request, span: Span | None) -> aiohttp.ClientResponse:
    headers = {**request.headers, "Accept-Encoding": "identity"}
    if span:
        headers["Range"] = span.header
    options: dict[str, Any] = {"timeout": _NO_DEADLINE, "read_bufsize": _READ_BUFFER}
    options.update(request.options)
    return await request.session.request(method, request.url, headers=headers, **options)


async def _send_hop(hop: Request, span: Span) -> aiohttp.ClientResponse | None:
    """Repeat the end of a chain of redirects. None if it is refused, as when it has expired."""
    # A session without defaults, as the user's may hold credentials that are not for that host.
    session = aiohttp.ClientSession(
        connector=hop.session.connector, connector_owner=False, trust_env=hop.session.trust_env
    )
    try:
        response = await _send("GET", hop._replace(session=session), span)
    except (aiohttp.ClientError, ValueError):
        return None
    finally:
        session.detach()
    if _is_refusal(response):
        response.release()
        return None
    return response


def _is_refusal(response: aiohttp.ClientResponse) -> bool:
    return not response.ok and http_retry_after(response.status, response.headers) is None


def _last_hop(request: Request, response: aiohttp.ClientResponse) -> Request:
    """The request in which a chain of redirects ended, with just the headers that went with it."""
    options = {name: value for name, value in request.options.items() if name in _TRANSPORT}
    headers = dict(response.request_info.headers)
    headers.pop("Host", None)
    return Request(request.session, response.url, headers, options)


def _is_compressed(response: aiohttp.ClientResponse) -> bool:
    return response.headers.get("Content-Encoding", "").lower() not in ("", "identity")


def _length(response: aiohttp.ClientResponse) -> int | None:
    return None if _is_compressed(response) else response.content_length
