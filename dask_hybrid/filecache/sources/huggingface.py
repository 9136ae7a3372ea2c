"""The Hugging Face hub, with the token of its filesystem.

That filesystem lists a file's folder, and follows the hub's redirect, for every range. So the
bytes are fetched from the file's address directly.
"""

from __future__ import annotations

import urllib.request

import fsspec
from fsspec import AbstractFileSystem
from huggingface_hub import constants, hf_hub_url
from huggingface_hub.utils import build_hf_headers

from dask_hybrid.core.storage.versions import Version
from dask_hybrid.filecache.sources.base import in_thread, matches_info
from dask_hybrid.filecache.sources.http import AiohttpSource, Request


class HuggingFaceSource(AiohttpSource):
    def __init__(self, fs: AbstractFileSystem) -> None:
        super().__init__(fs, fs)
        has_proxy = not {"http", "https"}.isdisjoint(urllib.request.getproxies())
        self._http = fsspec.filesystem("http", client_kwargs={"trust_env": has_proxy})

    async def is_current(self, path: str, version: Version) -> bool:
        if str(version.tag).startswith("blob_id="):
            return await matches_info(self, path, version)
        return await super().is_current(path, version)

    def forget_listings(self) -> None:
        self.fs.dircache.clear()  # `invalidate_cache` would also forget that repositories exist.

    async def _request_for(self, path: str) -> Request:
        if constants.HF_HUB_OFFLINE:
            raise OSError(
                f"{path} cannot be fetched or checked while HF_HUB_OFFLINE is set. To read copies "
                'without a check, pass check="never".'
            )
        url, headers = await in_thread(self._address, path)
        return Request(await self._http.set_session(), url, headers, {})

    def _address(self, path: str) -> tuple[str, dict[str, str]]:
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
