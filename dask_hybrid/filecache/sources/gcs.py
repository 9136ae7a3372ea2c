"""Google Cloud Storage, through the session and the credentials of gcsfs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import aiohttp
from fsspec import AbstractFileSystem
from gcsfs.retry import validate_response

from dask_hybrid.core.storage.versions import Version
from dask_hybrid.filecache.sources.base import http_retry_after, matches_info, namespace_of
from dask_hybrid.filecache.sources.http import AiohttpSource, Request


class GCSSource(AiohttpSource):
    """An object's version is its generation."""

    def __init__(self, fs: AbstractFileSystem) -> None:
        super().__init__(fs, namespace_of(fs, credential="token"))

    async def version(self, path: str) -> Version:
        return await self._version_from_first_byte(path)  # The JSON API documents no HEAD.

    async def is_current(self, path: str, version: Version) -> bool:
        if "generation=" in str(version.tag):
            return await matches_info(self, path, version)
        return await super().is_current(path, version)

    def listed_version(self, info: Mapping[str, Any]) -> Version:
        generation = info.get("generation")
        return Version(generation and str(generation), info.get("size"))

    async def _request_for(self, path: str) -> Request:
        _bucket, key, _generation = self.fs.split_path(path)
        if not key:
            raise FileNotFoundError(path)
        session, headers = await self.fs._set_session(), self.fs._get_headers(None)
        return Request(session, self.fs.url(path), headers, {"params": self.fs._get_params({})})

    async def _raise_for_status(self, response: aiohttp.ClientResponse, path: str) -> None:
        if http_retry_after(response.status, response.headers) is not None:
            response.raise_for_status()
        validate_response(response.status, await response.read(), path)

    def _version_of(self, headers: Mapping[str, str], size: int | None) -> Version:
        if generation := headers.get("x-goog-generation"):
            return Version(generation, size)
        return super()._version_of(headers, size)
