"""The signature in a state that names no scheme. `checkpoint` takes it only to load such a state.

Saved states hold these digests, so they must not change.
"""

from __future__ import annotations

import glob
import hashlib
import os
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

from dask_hybrid.core._compat import Alias, GraphNode, Task, TaskRef
from dask_hybrid.core.graph.protocols import Key
from dask_hybrid.core.graph.reading import Block, Bound, Rejects
from dask_hybrid.core.graph.subgraph import toposort
from dask_hybrid.core.graph.unfusing import is_fused
from dask_hybrid.core.hashing import distributions
from dask_hybrid.core.hashing.errors import UnhashableError, redact
from dask_hybrid.core.hashing.hasher import Hasher
from dask_hybrid.optimizer.resultcache import filesystems
from dask_hybrid.optimizer.resultcache.fingerprints import rule_for
from dask_hybrid.stream.sources.reader_files import Place, file_versions
from dask_hybrid.stream.sources.signature import PLAIN, fixed_arguments, outline_of_function
from dask_hybrid.stream.sources.source import Pieces, Source

_DEPTH = 12
# An ``ssdcache::`` file counted with the digest of this package's source. By the state's version:
_OWN_SOURCE = {
    1: "8516a0dff3d1527650e7e4dc2dc3ed41b44164fd196f15b674269d556d6a47c1",
    2: "a0b2cc5f22b725da1297512aa1fd2d410abc2cfe5eb62e6064b7e82497a14366",
}
_SALT = f"1 {distributions.PYTHON}".encode()
_TAGS = ("ETag", "etag", "generation", "md5Hash", "sha", "blob_id")
_TIMES = ("LastModified", "last_modified", "mtime", "updated", "modificationTime", "created")


def legacy_signature(source: Source, state_version: int) -> dict[str, Any]:
    outliner = _Outliner(state_version)
    if source.elements is not None:
        elements = hashlib.blake2b(digest_size=8)
        for start in range(0, len(source.elements), 1024):
            outline = outliner.of(list(source.elements[start : start + 1024]))
            elements.update(ascii(outline).encode())
        digest = elements.hexdigest()
    else:
        digest = _graph_digest(source, outliner)
    return {
        "kind": source.kind,
        **_partitioning(len(source.graph.keys), source.sizes),
        "steps": [op.name for op in source.ops],
        "code": _digest([(op.kind, outliner.of(op.call)) for op in source.ops]),
        "source": digest,
    }


def as_of_version_1(legacy: dict[str, Any], pieces: Pieces) -> dict[str, Any]:
    """A state of version 1 describes the pieces, which depend on the batch size."""
    return legacy | _partitioning(len(pieces), pieces.sizes)


def _partitioning(count: int, sizes: Sequence[int] | None) -> dict[str, Any]:
    samples = None if sizes is None else int(sum(sizes))
    return {"samples": samples, "pieces": _digest(count, [int(size) for size in sizes or ()])}


def _graph_digest(source: Source, outliner: _Outliner) -> str:
    graph = source.graph
    keys, *others = source.identity or [graph.keys]
    tasks = {key: graph.tasks.get(key) for key in toposort(keys, graph.inputs_of)}
    files = file_versions(tasks, outliner.hasher, _url_and_version)
    found: dict[Key, str] = {}
    for key, task in tasks.items():
        if task is None:
            found[key] = str(key)  # held by the cluster, under a name that its graph gave it
        else:
            found[key] = _digest(outliner.of(task, found), files.get(key, []))
    return _digest([found[key] for key in keys], *map(outliner.of, others))


class _LegacyHasher(Hasher):
    def __init__(self, state_version: int) -> None:
        super().__init__(rule_for)
        self._own_version = f"dask_hybrid-0.1.0.dist-info {_OWN_SOURCE[state_version]}"

    def counted_version(self, module: str, version: str) -> str:
        return self._own_version if module.startswith("dask_hybrid.") else version

    def add_at_once(self, items: Collection[Any]) -> bool:
        return False


class _Outliner:
    """Reduces a value to plain data that is equal in every process."""

    def __init__(self, state_version: int) -> None:
        self.hasher = _LegacyHasher(state_version)
        self._functions: dict[int, tuple[Any, Any]] = {}

    def of(self, value: Any, known: Mapping[Key, Any] = {}, depth: int = _DEPTH) -> Any:
        if type(value) in PLAIN:
            return value
        if not depth:
            return type(value).__name__
        each = partial(self.of, known=known, depth=depth - 1)
        if isinstance(value, GraphNode | TaskRef):
            return self._of_node(value, known, depth)
        if isinstance(value, list | tuple):
            return list(value) if PLAIN.issuperset(map(type, value)) else list(map(each, value))
        if isinstance(value, dict):
            return sorted(ascii((each(key), each(item))) for key, item in value.items())
        if isinstance(value, os.PathLike):
            return getattr(value, "path", None) or os.fspath(value)
        if isinstance(value, Block):
            return each(value.task)
        if isinstance(value, Rejects):
            return "not", each(value.predicate)
        if isinstance(value, Bound):
            return each(value.function), fixed_arguments(
                [*value.before, *value.after], value.keywords
            )
        if callable(value):
            return self._of_function(value)
        try:
            return self.hasher.hash(value, salt=_SALT).digest.hex()
        except UnhashableError:
            return type(value).__name__

    def _of_node(self, node: Any, known: Mapping[Key, Any], depth: int) -> Any:
        if isinstance(node, Alias | TaskRef):
            return known.get(node.target if isinstance(node, Alias) else node.key)
        if not isinstance(node, Task):
            return self.of(node.value, known, depth)
        if not is_fused(node):
            return self.of([node.func, node.args, node.kwargs], known, max(depth, 6))
        # Keys often hold a random token, so they must not count.
        inner, output, names = node.args[:3]
        done = {name: self.of(arg, known) for name, arg in zip(names, node.args[3:], strict=True)}
        left = dict(inner)
        while output not in done:
            ready = [k for k, t in left.items() if left.keys().isdisjoint(t.dependencies - {k})]
            done.update((key, _digest(self.of(left.pop(key), done))) for key in ready)
        return done[output]

    def _of_function(self, function: Any) -> Any:
        if id(function) not in self._functions:
            self._functions[id(function)] = function, outline_of_function(function)
        return self._functions[id(function)][1]


def _digest(*parts: Any) -> str:
    return hashlib.blake2b(ascii(parts).encode(), digest_size=8).hexdigest()


def _url_and_version(place: Place) -> tuple[str, str] | None:
    filesystem, path = place
    try:
        if filesystem is None:
            url, version = os.path.abspath(path), _local_version(path)
        else:
            url, version = redact(filesystem.unstrip_protocol(path)), _remote_version(*place)
    except Exception:  # A string that is no path can raise anything.
        return None
    return (url, version) if version else None


def _local_version(path: str) -> str | None:
    if os.path.isfile(path):
        return _stamp(path)
    pending = (
        [path] if os.path.exists(path) else glob.glob(path, recursive=True, include_hidden=True)
    )
    stamps = []
    for each in pending:
        if os.path.isdir(each):
            stamps.append(f"{each}\0{os.path.realpath(each)}")
            pending += [os.path.join(each, name) for name in os.listdir(each)]
        else:
            stamps.append(f"{each}\0{_stamp(each)}")
    return (
        hashlib.sha256(os.fsencode("\0".join(sorted(stamps)))).hexdigest()[:32] if stamps else None
    )


def _stamp(path: str) -> str:
    status = os.stat(path)
    return f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}-{status.st_ino}"


def _remote_version(filesystem: Any, path: str) -> str | None:
    from dask_hybrid.filecache.version_lookup import version_on

    origin = filesystems.origin(filesystem)
    if "http" in filesystems.protocols(origin):
        return version_on(filesystem, path)
    origin.invalidate_cache()
    stamps = {name: _listed_stamp(entry) for name, entry in origin.find(path, detail=True).items()}
    if list(stamps) in ([], [path]):
        return stamps.get(path)
    return hashlib.sha256(ascii(sorted(stamps.items())).encode()).hexdigest()


def _listed_stamp(entry: dict[str, Any]) -> str:
    if tag := next(filter(None, map(entry.get, _TAGS)), None):
        return f"{tag} {entry.get('size')}".replace('"', "")
    if "ino" in entry:  # the local filesystem, behind ssdcache::
        return _stamp(entry["name"])
    time: Any = next(filter(None, map(entry.get, _TIMES)), None)
    return f"{time.timestamp() if hasattr(time, 'timestamp') else time} {entry.get('size')}"
