"""The files that Dask's own readers name. A source's signature holds their versions."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from dask_hybrid.core._compat import DataNode, GraphNode
from dask_hybrid.core.graph.files import zarr_slices
from dask_hybrid.core.graph.protocols import Key
from dask_hybrid.core.hashing.errors import UnhashableError
from dask_hybrid.core.hashing.hasher import Hasher, gather
from dask_hybrid.optimizer.pipeline.callees import PurityScanner
from dask_hybrid.optimizer.resultcache import filesystems
from dask_hybrid.optimizer.resultcache.input_versions import concurrently
from dask_hybrid.optimizer.resultcache.reach import is_url, local_paths, locate

Place = tuple[Any, str]  # a filesystem, where None is the local one, and a path
NamedVersion = tuple[str, str]


def file_versions(
    graph: Mapping[Key, GraphNode | None],
    hasher: Hasher,
    version_of: Callable[[Place], NamedVersion | None],
) -> dict[Key, list[NamedVersion]]:
    """For each task without user code, the versions of the files behind it. `graph` is in order."""
    scanner = PurityScanner()
    tasks = {k: t for k, t in graph.items() if t is not None and not scanner.has_user_code(t)}
    behind: dict[Key, dict[Place, None]] = {}
    for key, task in tasks.items():
        if all(need in behind for need in task.dependencies):
            with suppress(UnhashableError):
                inherited = (place for need in task.dependencies for place in behind[need])
                behind[key] = dict.fromkeys([*inherited, *_places(task, tasks, hasher)])
    places = list({place: None for each in behind.values() for place in each})
    versions = dict(zip(places, concurrently(version_of, places), strict=True))
    return {
        key: sorted({found for place in each if (found := versions[place])})
        for key, each in behind.items()
        if not isinstance(tasks[key], DataNode)
    }


def _places(task: GraphNode, tasks: dict[Key, GraphNode], hasher: Hasher) -> Iterator[Place]:
    mentions = gather(hasher.hash(task).notes)
    strings = mentions.all_strings()
    yield from mentions.handles
    for text in strings:
        if is_url(text):
            yield locate(text, mentions)
        elif "/" in text:
            yield from ((fs, fs._strip_protocol(text)) for fs in mentions.filesystems)
    words = (text for text in strings if text.isalnum())
    yield from ((None, path) for path in (*words, *local_paths(strings)))
    for array, keys in zarr_slices(task, tasks.get):
        store = array.store
        for name in (f"{array.path}/{key}".lstrip("/") for key in keys):
            if hasattr(store, "fs"):
                yield filesystems.underlying(store.fs, f"{store.path}/{name}")
            elif hasattr(store, "root"):
                yield None, str(store.root / name)
