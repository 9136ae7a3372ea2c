"""Azure Blob Storage, through the client of adlfs, which has its own timeouts and retries."""

from __future__ import annotations

import errno
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from azure.core.exceptions import DecodeError, HttpResponseError, ResourceNotFoundError
from fsspec import AbstractFileSystem

from dask_hybrid.core.storage.versions import Version
from dask_hybrid.filecache.sources.base import (
    FileSource,
    Reply,
    Span,
    matches_info,
    namespace_of,
    parse_content_range,
)


class AzureSource(FileSource):
    interruptible = False

    def __init__(self, fs: AbstractFileSystem) -> None:
        super().__init__(fs, namespace_of(fs, credential="credential"))

    async def version(self, path: str) -> Version:
        with self._blob(path) as (blob, options):
            properties = await blob.get_blob_properties(**options)
        return _version_of(path, properties, properties.size)

    async def is_current(self, path: str, version: Version) -> bool:
        if str(version.tag).startswith("etag="):
            return await matches_info(self, path, version)
        return await super().is_current(path, version)

    async def get(self, path: str, span: Span | None) -> Reply:
        wanted = {"offset": span.start, "length": span.stop - span.start} if span else {}
        try:
            with self._blob(path) as (blob, options):
                download = await blob.download_blob(**wanted, **options)
        except HttpResponseError as error:
            # An empty blob has no ranges, and those of a compressed one cannot be decoded.
            if span and (error.status_code == 416 or isinstance(error, DecodeError)):
                return await self.get(path, None)
            raise
        properties, size = download.properties, download.size
        if span and properties.content_settings.content_encoding:
            return await self.get(path, None)
        if span:
            _, size = parse_content_range(properties.content_range)
            span = Span(span.start, span.start + download.size)
        chunks = download.chunks()  # It asks for any further ones on condition of the ETag.
        return Reply(_version_of(path, properties, size), span, lambda: anext(chunks, b""), _pass)

    def listed_version(self, info: Mapping[str, Any]) -> Version:
        etag = info.get("etag")
        return Version(etag and etag.strip('"'), info.get("size"))

    @contextmanager
    def _blob(self, path: str) -> Iterator[tuple[Any, dict[str, Any]]]:
        """The blob's client, and the options of a request for it."""
        container, name, version_id = self.fs.split_path(path)
        if not name:
            raise FileNotFoundError(errno.ENOENT, "No such blob", path)
        options = {"version_id": version_id, **getattr(self.fs, "_timeout_kwargs", {})}
        try:
            yield self.fs.service_client.get_blob_client(container, name), options
        except ResourceNotFoundError as error:
            raise FileNotFoundError(errno.ENOENT, "No such blob", path) from error


def _version_of(path: str, properties: Any, size: int | None) -> Version:
    metadata = {name.lower(): value for name, value in (properties.metadata or {}).items()}
    if "true" in (metadata.get("hdi_isfolder"), metadata.get("is_directory")):
        raise IsADirectoryError(errno.EISDIR, "Is a directory", path)
    compressed = properties.content_settings.content_encoding
    return Version(properties.etag.strip('"'), None if compressed else size)


def _pass() -> None:
    """The client has read each reply to its end, so there is nothing to close."""
