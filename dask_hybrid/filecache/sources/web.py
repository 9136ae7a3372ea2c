"""HTTP, through the session and the options of fsspec's own HTTP filesystem."""

from __future__ import annotations

from contextlib import suppress
from email.utils import parsedate_to_datetime

import aiohttp
from fsspec import AbstractFileSystem

from dask_hybrid.filecache.sources.base import (
    Reply,
    Source,
    Version,
    is_transient,
    on_shared_loop,
    ranged,
)

_SELECTORS = ("headers", "params", "auth", "cookies", "base_url")
# The downloader times silence itself; aiohttp's default would end any copy after five minutes.
_NO_DEADLINE = aiohttp.ClientTimeout(total=None)


class WebSource(Source):
    def __init__(self, fs: AbstractFileSystem) -> None:
        options = [[given.get(k) for k in _SELECTORS] for given in (fs.kwargs, fs.client_kwargs)]
        super().__init__(on_shared_loop(fs), ["http", options])
        self._options = {"allow_redirects": True, **fs.kwargs}
        if "timeout" not in fs.client_kwargs:
            self._options.setdefault("timeout", _NO_DEADLINE)
        self._headers = {**(self._options.pop("headers", None) or {})}
        self._headers["Accept-Encoding"] = "identity"

    async def version(self, path: str) -> Version:
        async with await self._request("HEAD", path, None) as response:
            if response.ok or is_transient(response.status):
                self._raise_for_status(response, path)
                return _version(response, _length(response))
        # Some servers, and every pre-signed URL, refuse HEAD.
        reply = await self.get(path, (0, 1))
        reply.close()
        return reply.version

    async def get(self, path: str, span: tuple[int, int] | None) -> Reply:
        response = await self._request("GET", path, span)
        try:
            # An empty object has no ranges, and those of a compressed body are of no use.
            if span and (response.status == 416 or (response.status == 206 and _coded(response))):
                response.release()
                return await self.get(path, None)
            self._raise_for_status(response, path)
            span, size = None, _length(response)
            if response.status == 206:
                span, size = ranged(response.headers.get("Content-Range", ""))
            return Reply(_version(response, size), span, response.content.readany, response.release)
        except BaseException:
            response.release()
            raise

    def retry_after(self, error: Exception) -> float | None:
        if isinstance(error, aiohttp.ClientResponseError):
            asked = error.headers.get("Retry-After", "") if error.headers else ""
            return float(asked if asked.isdecimal() else 0) if is_transient(error.status) else None
        if isinstance(error, aiohttp.ClientSSLError):
            return None
        if isinstance(error, aiohttp.ClientConnectionError | aiohttp.ClientPayloadError):
            return 0
        return super().retry_after(error)

    async def _request(
        self, method: str, path: str, span: tuple[int, int] | None
    ) -> aiohttp.ClientResponse:
        headers = self._headers
        if span:
            headers = {**headers, "Range": f"bytes={span[0]}-{span[1] - 1}"}
        session = await self.fs.set_session()
        url = self.fs.encode_url(path)
        return await session.request(method, url, headers=headers, **self._options)

    def _raise_for_status(self, response: aiohttp.ClientResponse, path: str) -> None:
        if response.status >= 400:
            self.fs._raise_not_found_for_status(response, path)


def _coded(response: aiohttp.ClientResponse) -> bool:
    return response.headers.get("Content-Encoding", "").lower() not in ("", "identity")


def _length(response: aiohttp.ClientResponse) -> int | None:
    return None if _coded(response) else response.content_length


def _version(response: aiohttp.ClientResponse, size: int | None) -> Version:
    headers = response.headers
    if tag := headers.get("ETag"):
        return Version(tag, size)
    if tag := headers.get("Last-Modified"):
        # It counts whole seconds, so the object may change again without its moving.
        with suppress(KeyError, ValueError, TypeError):
            age = parsedate_to_datetime(headers["Date"]) - parsedate_to_datetime(tag)
            if age.total_seconds() < 2:
                tag = None
    return Version(tag, size)
