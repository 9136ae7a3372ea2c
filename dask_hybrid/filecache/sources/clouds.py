"""Google Cloud Storage, Azure and the Hugging Face hub, each with its own filesystem's credentials.

Each imports its client's library late, as a user of one need not have the others.
"""

from __future__ import annotations

import errno
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import aiohttp
import fsspec
from fsspec import AbstractFileSystem

from dask_hybrid.core.storage.versions import Version
from dask_hybrid.filecache.sources.base import (
    PIECE,
    FileSource,
    Reply,
    Span,
    http_retry_after,
    in_thread,
    namespace_of,
    parse_content_range,
)
from dask_hybrid.filecache.sources.http import AiohttpSource, Request


class GCSSource(AiohttpSource):
    """An object's version is its generation."""

    lists_all = True
    former_tag = "generation="

    def __init__(self, fs: AbstractFileSystem) -> None:
        super().__init__(fs, namespace_of(fs, credential="token"))

    async def version(self, path: str) -> Version:
        if await self._is_zonal(path):
            self.forget_listings()
            return self.listed_version(await self.fs._info(path))
        return await self._version_from_first_byte(path)  # The JSON API documents no HEAD.

    async def get(self, path: str, span: Span | None) -> Reply:
        if not await self._is_zonal(path):
            return await super().get(path, span)
        version = await self.version(path)
        if not version.tag or version.size is None:
            raise IsADirectoryError(errno.EISDIR, "Is a directory", path)
        at, stop = (span.start, min(span.stop, version.size)) if span else (0, version.size)

        async def read() -> bytes:
            nonlocal at
            start, at = at, min(at + 8 * PIECE, stop)
            if start >= stop:
                return b""
            return await self.fs._cat_file(path, start, at, generation=version.tag)

        return Reply(version, span and Span(at, stop), read)

    def listed_version(self, info: Mapping[str, Any]) -> Version:
        generation = info.get("generation")
        return Version(generation and str(generation), info.get("size"))

    def retry_after(self, error: Exception) -> float | None:
        from gcsfs.retry import HttpError, is_retriable

        if isinstance(error, HttpError):  # such as for a token that expired on the way
            return 0 if is_retriable(error) else None
        return super().retry_after(error)

    async def _is_zonal(self, path: str) -> bool:
        """Whether gcsfs reads the object's bucket over gRPC, as the JSON API cannot."""
        ask = getattr(self.fs, "_uses_grpc_data_path", getattr(self.fs, "_is_zonal_bucket", None))
        return bool(ask and await ask(self.fs.split_path(path)[0]))

    async def _request_for(self, path: str) -> Request:
        _bucket, key, _generation = self.fs.split_path(path)
        if not key:
            raise FileNotFoundError(path)
        session, headers = await self.fs._set_session(), self.fs._get_headers(None)
        return Request(session, self.fs.url(path), headers, {"params": self.fs._get_params({})})

    async def _raise_for_status(self, response: aiohttp.ClientResponse, path: str) -> None:
        from gcsfs.retry import validate_response

        if http_retry_after(response.status, response.headers) is not None:
            response.raise_for_status()
        validate_response(response.status, await response.read(), path)

    def _version_of(self, path: str, response: aiohttp.ClientResponse, size: int | None) -> Version:
        if generation := response.headers.get("x-goog-generation"):
            return Version(generation, size)
        return super()._version_of(path, response, size)


class HuggingFaceSource(AiohttpSource):
    """Reads from a file's address directly.

    The hub's filesystem lists a file's folder, and follows the hub's redirect, for every range.
    """

    former_tag = "blob_id="

    def __init__(self, fs: AbstractFileSystem) -> None:
        super().__init__(fs, fs)
        has_proxy = not {"http", "https"}.isdisjoint(urllib.request.getproxies())
        self._http = fsspec.filesystem("http", client_kwargs={"trust_env": has_proxy})

    def forget_listings(self) -> None:
        self.fs.dircache.clear()  # `invalidate_cache` would also forget that repositories exist.

    def retry_after(self, error: Exception) -> float | None:
        # The filesystem's own request, which finds the repository, goes through another client.
        if (response := getattr(error, "response", None)) is not None:
            return http_retry_after(response.status_code, response.headers)
        is_broken = any(cls.__name__ == "TransportError" for cls in type(error).__mro__)
        return 0 if is_broken else super().retry_after(error)

    async def _request_for(self, path: str) -> Request:
        from huggingface_hub import constants

        if constants.HF_HUB_OFFLINE:
            raise OSError(
                f"{path} cannot be fetched or checked while HF_HUB_OFFLINE is set. To read copies "
                'without a check, pass check="never".'
            )
        url, headers = await in_thread(self._address, path)
        return Request(await self._http.set_session(), url, headers, {})

    def _address(self, path: str) -> tuple[str, dict[str, str]]:
        from huggingface_hub import hf_hub_url
        from huggingface_hub.utils import build_hf_headers

        file = self.fs.resolve_path(path)
        if not hasattr(file, "repo_id"):  # It is in a bucket.
            url = self.fs.url(path)
        else:
            url = hf_hub_url(
                file.repo_id,
                file.path_in_repo,
                repo_type=file.repo_type,
                revision=file.revision,
                endpoint=self.fs.endpoint,
            )
        return url, build_hf_headers(token=self.fs.token)


class AzureSource(FileSource):
    """Reads through the client of adlfs, which has its own timeouts and retries."""

    interruptible = False
    lists_all = True
    former_tag = "etag="

    def __init__(self, fs: AbstractFileSystem) -> None:
        super().__init__(fs, namespace_of(fs, credential="credential"))

    async def version(self, path: str) -> Version:
        with self._blob(path) as (blob, options):
            properties = await blob.get_blob_properties(**options)
        return _blob_version(path, properties, properties.size)

    async def get(self, path: str, span: Span | None) -> Reply:
        from azure.core.exceptions import DecodeError, HttpResponseError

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
        return Reply(_blob_version(path, properties, size), span, lambda: anext(chunks, b""))

    def listed_version(self, info: Mapping[str, Any]) -> Version:
        etag = info.get("etag")
        return Version(etag and etag.strip('"'), info.get("size"))

    @contextmanager
    def _blob(self, path: str) -> Iterator[tuple[Any, dict[str, Any]]]:
        """The blob's client, and the options of a request for it."""
        from azure.core.exceptions import ResourceNotFoundError

        container, name, version_id = self.fs.split_path(path)
        if not name:
            raise FileNotFoundError(errno.ENOENT, "No such blob", path)
        options = {"version_id": version_id, **getattr(self.fs, "_timeout_kwargs", {})}
        try:
            yield self.fs.service_client.get_blob_client(container, name), options
        except ResourceNotFoundError as error:
            raise FileNotFoundError(errno.ENOENT, "No such blob", path) from error


def _blob_version(path: str, properties: Any, size: int | None) -> Version:
    metadata = {name.lower(): value for name, value in (properties.metadata or {}).items()}
    if "true" in (metadata.get("hdi_isfolder"), metadata.get("is_directory")):
        raise IsADirectoryError(errno.EISDIR, "Is a directory", path)
    compressed = properties.content_settings.content_encoding
    return Version(properties.etag.strip('"'), None if compressed else size)
