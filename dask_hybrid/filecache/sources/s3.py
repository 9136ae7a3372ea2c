"""S3, through the client and the options of s3fs."""

from __future__ import annotations

import os
from typing import Any

import aiohttp
from botocore import exceptions
from fsspec import AbstractFileSystem

from dask_hybrid.filecache.sources.base import (
    PIECE,
    Reply,
    Source,
    Version,
    is_transient,
    on_shared_loop,
    ranged,
)

_BROKEN_CONNECTION = (
    aiohttp.ClientConnectionError,
    aiohttp.ClientPayloadError,
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
)


class S3Source(Source):
    def __init__(self, fs: AbstractFileSystem, connections: int) -> None:
        endpoint = (
            fs.endpoint_url
            or fs.client_kwargs.get("endpoint_url")
            or os.environ.get("AWS_ENDPOINT_URL_S3")
            or os.environ.get("AWS_ENDPOINT_URL")
        )
        profile = fs.kwargs.get("profile") or os.environ.get("AWS_PROFILE")
        super().__init__(fs, ["s3", endpoint or profile])  # A profile may name an endpoint.
        # botocore's own ten connections would put reads in line behind a prefetch.
        pool = {"max_pool_connections": connections, **fs.config_kwargs}
        self.fs = on_shared_loop(fs, config_kwargs=pool)

    async def version(self, path: str) -> Version:
        answer = await self._call("head_object", path)
        return Version(_tag(answer), answer.get("ContentLength"))

    async def get(self, path: str, span: tuple[int, int] | None) -> Reply:
        extra = {"Range": f"bytes={span[0]}-{span[1] - 1}"} if span else {}
        try:
            answer = await self._call("get_object", path, **extra)
        except OSError as error:
            if span and _status(error) == 416:  # An empty object has no ranges.
                return await self.get(path, None)
            raise
        body = answer["Body"]
        span, size = None, answer.get("ContentLength")
        if "ContentRange" in answer:
            span, size = ranged(answer["ContentRange"])
        return Reply(Version(_tag(answer), size), span, lambda: body.read(PIECE), body.close)

    def retry_after(self, error: Exception) -> float | None:
        if isinstance(error, _BROKEN_CONNECTION) or is_transient(_status(error)):
            return 0
        return super().retry_after(error)

    async def _call(self, method: str, path: str, **extra: str) -> dict[str, Any]:
        bucket, key, version_id = self.fs.split_path(path)
        if not key:
            raise FileNotFoundError(path)
        if version_id:
            extra["VersionId"] = version_id
        try:
            return await self.fs._call_s3(
                method, self.fs.kwargs, self.fs.req_kw, Bucket=bucket, Key=key, **extra
            )
        except FileNotFoundError as error:
            raise FileNotFoundError(path) from error


def _tag(answer: dict[str, Any]) -> str | None:
    return answer.get("ETag") or None


def _status(error: Exception) -> int:
    response = getattr(error.__cause__, "response", None) or getattr(error, "response", None)
    if not isinstance(response, dict):
        return 0
    return response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
