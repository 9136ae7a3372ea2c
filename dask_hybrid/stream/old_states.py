"""What only the states of earlier releases need. It is imported when one is loaded.

- A state whose ``data`` names no scheme has the digests of `legacy_signature`, which therefore must
  not change.
- A state of version 1 has no layout, and finishes a shuffled epoch through a `RoundsBuffer`.
"""

from __future__ import annotations

import glob
import hashlib
import math
import os
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from dask_hybrid.core._compat import Alias, GraphNode, Task, TaskRef
from dask_hybrid.core.graph.fused import toposort
from dask_hybrid.core.graph.protocols import Key
from dask_hybrid.core.graph.reading import Block, Bound, Rejects, is_fused
from dask_hybrid.core.hashing import UnhashableError, distributions, redact
from dask_hybrid.core.hashing.hasher import Hasher
from dask_hybrid.optimizer.resultcache import filesystems
from dask_hybrid.optimizer.resultcache.fingerprints import rule_for
from dask_hybrid.stream.collation import cut
from dask_hybrid.stream.order import (
    BlockSpec,
    Cursor,
    Layout,
    PartlyConsumed,
    Progress,
    Ranges,
    Sharding,
    Shuffle,
    Split,
    merged,
    ranges_of,
)
from dask_hybrid.stream.shuffle_buffer import Slab, merge_sorted
from dask_hybrid.stream.signature import (
    PLAIN,
    Place,
    file_versions,
    fixed_arguments,
    outline_of_function,
)
from dask_hybrid.stream.source_pipeline import SourcePipeline
from dask_hybrid.stream.sources.source import Pieces, Source, piece_size_for
from dask_hybrid.stream.stage import SampleBlock, bytes_of

_DEPTH = 12
# An ``ssdcache::`` file counted with the digest of this package's source. By the state's version:
_OWN_SOURCE = {
    1: "8516a0dff3d1527650e7e4dc2dc3ed41b44164fd196f15b674269d556d6a47c1",
    2: "a0b2cc5f22b725da1297512aa1fd2d410abc2cfe5eb62e6064b7e82497a14366",
}
_SALT = f"1 {distributions.PYTHON}".encode()
_TAGS = ("ETag", "etag", "generation", "md5Hash", "sha", "blob_id")
_TIMES = ("LastModified", "last_modified", "mtime", "updated", "modificationTime", "created")
_ROUNDS = 4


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


def version_1_signature(
    state: Mapping[str, Any], pipeline: SourcePipeline, sharding: Sharding
) -> dict[str, Any]:
    """It describes the pieces, which depend on the batch size."""
    pieces = _version_1_pieces(state, pipeline, sharding)
    return legacy_signature(pipeline.written, 1) | _partitioning(len(pieces), pieces.sizes)


def version_1_cursor(
    state: Mapping[str, Any],
    pipeline: SourcePipeline,
    sharding: Sharding,
    finished: Ranges,
    last_keys: Mapping[int, int],
) -> Cursor:
    """Version 1 goes on numbering the splits when a rank starts over."""
    pieces = _version_1_pieces(state, pipeline, sharding)
    count = max(len(pipeline.order(pieces).splits(sharding)), 1)
    has_repeated = sharding.batches_per_epoch and finished and not finished[0][0]
    cycle = finished[0][1] // count if has_repeated else 0
    first = cycle * count
    progress = Progress(
        cycle,
        merged((max(a - first, 0), min(b - first, count)) for a, b in finished),
        tuple(PartlyConsumed(n - first, n - first + 1, key) for n, key in last_keys.items()),
    )
    return Cursor(pieces.layout, None, state["batches"] * sharding.batch_size, progress)


def _version_1_pieces(
    state: Mapping[str, Any], pipeline: SourcePipeline, sharding: Sharding
) -> Pieces:
    shuffle: Shuffle = "dealt" if pipeline.options.shuffle else "none"
    return pipeline.pieces(Layout(1, shuffle, piece_size_for(sharding.batch_size)), state["epoch"])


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


@dataclass(eq=False)
class _OpenBlock:
    block: SampleBlock
    times: np.ndarray  # of its samples, in rounds
    released: int = 0


class RoundsBuffer:
    """The shuffle of version 1, with the interface of `ShuffleBuffer`.

    Each block that arrives ends a round, and a block's keys spread its samples over four rounds, or
    fewer at either end of the cycle.
    """

    lookahead = 1

    def __init__(
        self,
        splits: Sequence[Split],
        specs: Sequence[BlockSpec],
        progress: Progress,
        *,
        ordered: bool,
    ) -> None:
        self._progress = progress
        # In order, the splits that an earlier run finished keep their rounds.
        self._rounds = len(splits if ordered else specs)
        self._turns = iter([spec.number for spec in specs] if ordered else range(len(specs)))
        self._open: list[_OpenBlock] = []
        self._slabs: deque[Slab] = deque()

    @property
    def nbytes(self) -> int:
        return sum(each.block.nbytes for each in self._open)

    @property
    def is_filling(self) -> bool:
        return bool(self._open)

    def add(self, block: SampleBlock) -> None:
        turn = next(self._turns)
        start, stop = max(turn, min(_ROUNDS, self._rounds) - 1), min(turn + _ROUNDS, self._rounds)
        times = np.minimum(start + block.keys / 2.0**64 * (stop - start), np.nextafter(stop, 0))
        if len(times):
            self._open.append(_OpenBlock(block, times))
        else:
            self._progress = self._progress.with_finished(ranges_of([block.spec.number]))
        self.flush(turn + 1)

    def flush(self, until: float = math.inf) -> None:
        parts, times, spans = [], [], []
        for each in self._open:
            start, each.released = each.released, int(each.times.searchsorted(until))
            if start < each.released:
                parts.append(cut(each.block.values, start, each.released))
                times.append(each.times[start : each.released])
                spans.append((each.block.spec.number, each.block.keys, start))
        self._open = [each for each in self._open if each.released < len(each.times)]
        if parts:
            order = np.argsort(np.concatenate(times), kind="stable")
            origins = np.repeat(np.arange(len(parts)), list(map(len, times)))[order]
            progress_after = partial(_progress_after, self._progress, spans, origins)
            samples = merge_sorted(parts, times)
            self._slabs.append(Slab(samples, len(order), bytes_of(samples), progress_after))
            self._progress = progress_after(len(order))

    def next_slab(self) -> Slab | None:
        return self._slabs.popleft() if self._slabs else None


def _progress_after(
    progress: Progress,
    spans: Sequence[tuple[int, np.ndarray, int]],
    origins: np.ndarray,
    consumed: int,
) -> Progress:
    counts = np.bincount(origins[:consumed], minlength=len(spans)).tolist()
    for (number, keys, start), count in zip(spans, counts, strict=True):
        if start + count == len(keys):
            progress = progress.with_finished(ranges_of([number]))
        elif count:
            progress = progress.with_partial(ranges_of([number]), int(keys[start + count - 1]))
    return progress
