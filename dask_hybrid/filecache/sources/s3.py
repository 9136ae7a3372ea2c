"""S3, through the client and the options of s3fs."""

from __future__ import annotations

import os
import re
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any

import aiohttp
from botocore import exceptions
from fsspec import AbstractFileSystem
from fsspec.utils import common_prefix

from dask_hybrid.core.storage.versions import Version
from dask_hybrid.filecache.sources.base import (
    HARMLESS_OPTIONS,
    PIECE,
    FileSource,
    Reply,
    Span,
    etag_version,
    http_retry_after,
    parse_content_range,
    reconnected,
)

# The options that leave a path's bytes as they are. The endpoint is accounted for separately.
_HARMLESS = HARMLESS_OPTIONS.union(
    {"anon", "key", "secret", "token", "username", "password", "profile", "requester_pays"},
    {"endpoint_url", "use_ssl", "client_kwargs", "config_kwargs", "cache_regions"},
    {"default_block_size", "default_fill_cache", "default_cache_type", "max_concurrency"},
    {"version_aware", "fixed_upload_size", "local_expiry_check", "s3_additional_kwargs", "session"},
)
# Of `s3_additional_kwargs`, which are mostly for uploads, those that choose what a read returns.
_SELECTORS = ("VersionId", "PartNumber", "SSECustomerKey")
# Files that a page of a listing must tell of. Parsing its thousand costs as much as so many HEADs.
_WORTH_A_PAGE = 32
_BROKEN_CONNECTION = (
    aiohttp.ClientConnectionError,
    aiohttp.ClientPayloadError,
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
)


class S3Source(FileSource):
    lists_versions = lists_all = True

    def __init__(self, fs: AbstractFileSystem, connections: int) -> None:
        super().__init__(fs, _namespace(fs))
        if key := os.environ.get("AWS_ACCESS_KEY_ID"):  # It is no option of the filesystem's.
            self.identity += self.key(key)
        # botocore's own ten connections would put reads in line behind a prefetch.
        pool = {"max_pool_connections": connections, **fs.config_kwargs}
        # It also makes sure that the client is not one of the user's: see `_drop_times`.
        pool["user_agent_extra"] = f"{pool.get('user_agent_extra', '')} ssdcache".strip()
        self._downloading_fs = reconnected(fs, config_kwargs=pool)

    async def version(self, path: str) -> Version:
        answer = await self._call("head_object", path)
        return etag_version(answer.get("ETag"), answer.get("ContentLength"))

    async def get(self, path: str, span: Span | None) -> Reply:
        try:
            answer = await self._call("get_object", path, **{"Range": span.header} if span else {})
        except OSError as error:
            if span and _metadata(error).get("HTTPStatusCode") == 416:  # It is empty.
                return await self.get(path, None)
            raise
        body = answer["Body"]
        span, size = None, answer.get("ContentLength")
        if "ContentRange" in answer:
            span, size = parse_content_range(answer["ContentRange"])
        return Reply(
            etag_version(answer.get("ETag"), size), span, lambda: body.read(PIECE), body.close
        )

    def listed_version(self, info: Mapping[str, Any]) -> Version:
        return etag_version(info.get("ETag"), info.get("size"))

    def listed_digest(self, method: str, info: Mapping[str, Any]) -> Any:
        if method == "checksum" and info.get("ETag"):
            return int(info["ETag"].strip('"').split("-")[0], 16)
        return None

    async def versions(self, paths: Sequence[str]) -> AsyncIterator[Mapping[str, Version]]:
        fs, bucket = self._downloading_fs, paths[0].partition("/")[0]
        keys = {path.removeprefix(f"{bucket}/") for path in paths if path.startswith(f"{bucket}/")}
        if len(keys) < _WORTH_A_PAGE:
            return
        # One run of keys, whatever folders it crosses, from just before the first.
        options = {"Prefix": common_prefix(keys), "StartAfter": min(keys)[:-1]}
        await fs.set_session()
        events = (await fs.get_s3(bucket)).meta.events
        events.register("before-parse.s3.ListObjectsV2", _drop_times, unique_id="ssdcache")
        while True:
            page = await fs._call_s3("list_objects_v2", fs.req_kw, Bucket=bucket, **options)
            listed = [each for each in page.get("Contents", ()) if each["Key"] in keys]
            yield {
                f"{bucket}/{each['Key']}": etag_version(each["ETag"], each["Size"])
                for each in listed
            }
            keys.difference_update(each["Key"] for each in listed)
            if min(len(listed), len(keys)) < _WORTH_A_PAGE or not page.get("IsTruncated"):
                return
            options["StartAfter"] = page["Contents"][-1]["Key"]

    def retry_after(self, error: Exception) -> float | None:
        if isinstance(error, _BROKEN_CONNECTION):
            return 0
        if status := _metadata(error).get("HTTPStatusCode"):
            return http_retry_after(status, _metadata(error).get("HTTPHeaders", {}))
        return super().retry_after(error)

    async def _call(self, method: str, path: str, **extra: str) -> dict[str, Any]:
        fs = self._downloading_fs
        bucket, key, version_id = fs.split_path(path)
        if not key:
            raise FileNotFoundError(path)
        if version_id:
            extra["VersionId"] = version_id
        try:
            return await fs._call_s3(method, fs.kwargs, fs.req_kw, Bucket=bucket, Key=key, **extra)
        except FileNotFoundError as error:
            raise FileNotFoundError(path) from error


def _drop_times(response_dict: dict[str, Any], **_: Any) -> None:
    """Spare botocore a listing's times, which take it three times as long to parse as the rest."""
    response_dict["body"] = re.sub(
        rb"<LastModified>[^<]*</LastModified>", b"", response_dict["body"]
    )


def _namespace(fs: AbstractFileSystem) -> list[Any]:
    endpoint = (
        fs.endpoint_url
        or fs.client_kwargs.get("endpoint_url")
        or os.environ.get("AWS_ENDPOINT_URL_S3")
        or os.environ.get("AWS_ENDPOINT_URL")
    )
    # A profile may name an endpoint.
    profile = fs.kwargs.get("profile") or os.environ.get("AWS_PROFILE")
    selectors = {k: v for k, v in fs.storage_options.items() if k not in _HARMLESS}
    selectors |= {k: v for k, v in fs.s3_additional_kwargs.items() if k in _SELECTORS}
    return ["s3", endpoint or profile, *([selectors] if selectors else [])]


def _metadata(error: Exception) -> dict[str, Any]:
    """botocore's description of the reply behind `error`, if there was one."""
    response = getattr(error.__cause__, "response", None) or getattr(error, "response", None)
    return response.get("ResponseMetadata", {}) if isinstance(response, dict) else {}
