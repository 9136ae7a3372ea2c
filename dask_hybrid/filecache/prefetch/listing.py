"""The files that a glob or a folder given to `prefetch` stands for."""

from __future__ import annotations

import re
from contextlib import suppress

from dask_hybrid.filecache.settings import Remote

_GLOB = re.compile(r"[*?[]")
_WEB_GLOB = re.compile(r"^https?://[^/]*/[^?]*[*[]")  # There, "?" starts a query.


def is_pattern(remote: Remote, name: str) -> bool:
    magic = _WEB_GLOB if _on_web(remote) else _GLOB
    return name.endswith("/") or magic.search(remote.path) is not None


def matching_files(remote: Remote, name: str) -> list[str]:
    fs = remote.source.fs
    if name.endswith("/"):
        found = fs.find(remote.path, detail=True)
    else:
        found = fs.glob(remote.path, detail=True)
    return sorted(path for path, info in found.items() if info["type"] != "directory")


def files_below(remote: Remote) -> list[str]:
    """What is inside a path that turned out not to be a file; nothing if it is no folder."""
    if not _on_web(remote):
        with suppress(Exception):  # The failure to read it says enough.
            return sorted(set(remote.source.fs.find(remote.path)) - {remote.path})
    return []


def _on_web(remote: Remote) -> bool:
    return remote.path.startswith(("http://", "https://"))
