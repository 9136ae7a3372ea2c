"""A collection as pieces of a source, and the steps that follow."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from itertools import accumulate, chain
from typing import Any

import dask
import numpy as np
from dask.bag.core import Bag, reify
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph

from dask_hybrid._compat import DataNode, GraphNode, Task
from dask_hybrid.graph.view import placement_of, resolve, spread
from dask_hybrid.pipeline.chain import LinearChain, extract
from dask_hybrid.pipeline.ops import rules_for
from dask_hybrid.stream.options import StreamOptions
from dask_hybrid.stream.shards import permutation
from dask_hybrid.stream.sources.upstream import Upstream
from dask_hybrid.stream.stages.blocks import Piece

_LEAST_CUT = 32  # elements; a partition is not cut into smaller pieces


class Dataset:
    """
    A piece is a partition, except in a bag whose elements are at hand, such as a list of paths.
    Those are cut to about a batch, since steps may make them far larger, and when shuffling they
    are dealt to the pieces at random: once for all epochs, so that cached pieces stay of use.

    Attributes
    ----------
    sizes
        How many samples each piece has before any filter, if that is known.
    length
        How many the collection has, if that is known.
    elements
        Those of the source, if they are at hand.
    placement, retries
        From the collection's annotations.
    """

    def __init__(self, collection: Any, options: StreamOptions) -> None:
        self.kind = _kind_of(collection)
        if self.kind == "array" and any(len(chunks) > 1 for chunks in collection.chunks[1:]):
            collection = collection.rechunk(dict.fromkeys(range(1, collection.ndim), -1))
        notes = [] if self.kind == "dataframe" else _annotations(collection)
        placement = placement_of(notes)
        self.placement = placement or {}
        self.retries = max((note.get("retries") or 0 for note in notes), default=0)
        if placement is None:  # No one worker can do all of a partition.
            linear = LinearChain((), tuple(np.ravel(collection.to_delayed(optimize_graph=False))))
        else:
            linear = extract(collection)
        self.ops = linear.ops
        rules_for(self.ops)  # raises for a broken `after`
        self.upstream = Upstream(collection, linear.partitions, at_once=placement is None)
        self.count = len(linear.partitions)
        self.elements: Sequence[Any] | None = None
        self.sizes: Sequence[int] | None = None
        if self.kind == "bag":
            self._cut(options)
        elif self.kind == "dataframe":
            self.sizes = _frame_sizes(collection, self.count)
            if self.sizes is None and not self.ops:
                self.sizes = _held_sizes(self.upstream)
        elif not np.isnan(collection.shape[0]):
            self.sizes = collection.chunks[0]
        kinds = {op.kind for op in self.ops}
        if "flatten" in kinds or (self.kind == "bag" and "block" in kinds):
            self.sizes = None
        exact = self.sizes is not None and "filter" not in kinds and options.on_error == "raise"
        self.length = sum(self.sizes or ()) if exact else None

    def piece(self, index: int) -> Piece:
        if self.elements is None:
            return self.upstream.piece(index)
        places = self.places(index)
        partitions = np.searchsorted(self._starts, places, side="right") - 1
        origins = np.stack([partitions, places - self._starts[partitions]], axis=1)
        data = DataNode("elements", [self.elements[place] for place in places.tolist()])
        return Piece(int(partitions[0]), {data.key: data}, origins=origins)

    def places(self, index: int) -> np.ndarray:
        """Where in `elements` those of a piece are."""
        start, stop = self._bounds[index : index + 2]
        return np.arange(start, stop) if self._dealt is None else np.sort(self._dealt[start:stop])

    def for_profiling(self) -> LinearChain:
        """The chain, with partitions that are like the pieces."""
        if self.elements is None:
            return LinearChain(self.ops, tuple(self.upstream.partitions))
        picks: Any = spread(list(range(self.count)), 8)
        pieces = map(self.piece, picks)
        graph: dict[Any, Any] = {
            ("pieces", n): DataNode(("pieces", n), piece.tasks["elements"].value)  # type: ignore[attr-defined]
            for n, piece in enumerate(pieces)
        }
        layers = HighLevelGraph.from_collections("pieces", graph)
        return LinearChain(self.ops, tuple(Delayed(key, layers, layer="pieces") for key in graph))

    def _cut(self, options: StreamOptions) -> None:
        upstream = self.upstream
        self.sizes = _held_sizes(upstream)
        partitions = [_at_hand(upstream.tasks.get(key)) for key in upstream.keys]
        known = [partition for partition in partitions if partition is not None]
        whole = upstream.at_once or any(op.kind == "block" for op in self.ops)
        if whole or len(known) < len(partitions):
            return
        starts = [0, *accumulate(map(len, known))]
        self._starts = np.array(starts)
        counts = all(p == range(at, at + len(p)) for p, at in zip(known, starts, strict=False))
        self.elements = range(starts[-1]) if counts else list(chain.from_iterable(known))
        most = options.batch_size * -(-_LEAST_CUT // options.batch_size)
        self.sizes = [min(most, len(p) - at) for p in known for at in range(0, len(p), most)]
        self.count = len(self.sizes)
        self._bounds = [0, *accumulate(self.sizes)]
        self._dealt = permutation(len(self.elements), 0) if options.shuffle else None


def _kind_of(collection: Any) -> str:
    if isinstance(collection, Bag):
        return "bag"
    arrays, frames = map(sys.modules.get, ("dask.array", "dask.dataframe"))
    if arrays and isinstance(collection, arrays.Array):
        if not collection.ndim:
            raise ValueError("dh.stream needs an array with rows; this one has no dimensions.")
        return "array"
    if frames and isinstance(collection, frames.DataFrame | frames.Series):
        if isinstance(collection, frames.Index):
            raise TypeError("dh.stream cannot take an index; pass index.to_series().")
        if collection.ndim == 2 and not collection.columns.is_unique:
            raise ValueError("A batch is a dict of columns, so their names must differ.")
        return "dataframe"
    remedy = "Make one with dask.bag.from_sequence or dask.array.from_array."
    if isinstance(collection, tuple | list) and any(map(dask.is_dask_collection, collection)):
        remedy = "Join them into one, with dask.bag.zip or from_delayed, or as columns."
    elif type(collection).__module__.startswith("xarray"):
        remedy = "Pass the .data of a chunked variable."
    raise TypeError(
        f"dh.stream takes a Dask bag, array or dataframe, not a {type(collection).__name__}. "
        + remedy
    )


def _annotations(collection: Any) -> list[Any]:
    layers = getattr(collection.__dask_graph__(), "layers", {}).values()
    annotated = (layer for layer in layers if layer.annotations and len(layer))
    return [resolve(layer.annotations, next(iter(layer))) for layer in annotated]


def _at_hand(task: GraphNode | None) -> Sequence[Any] | None:
    """A bag's partition, if it is written out in the graph."""
    if task is None or task.dependencies:
        return None
    if isinstance(task, DataNode):
        return task.value if isinstance(task.value, list | tuple | range) else None
    if isinstance(task, Task) and task.func in (list, reify) and isinstance(task.args[0], Task):
        return _at_hand(task.args[0])  # A range stays one.
    return task({}) if _only_builds(task) else None


def _only_builds(task: Any) -> bool:
    if not isinstance(task, Task):
        return True
    name = getattr(task.func, "__name__", None)
    builds = task.func in (list, reify, range) or name in ("to_container", "_identity_cast")
    return builds and all(map(_only_builds, task.args))


def _held_sizes(upstream: Upstream) -> list[int] | None:
    """The lengths of partitions that a cluster holds."""
    keys = (getattr(upstream.tasks.get(key), "target", key) for key in upstream.keys)
    futures = [upstream.futures[key] for key in keys if key in upstream.futures]
    client = futures[0].client if len(futures) == len(upstream.keys) else None
    if client is None or client.asynchronous:
        return None
    return client.gather(client.map(len, futures, pure=False))


def _frame_sizes(frame: Any, count: int) -> Sequence[int] | None:
    """The rows of each partition, if Dask can tell without reading them."""
    from dask_hybrid._compat import Lengths, Literal

    lengths = Lengths(frame.expr).simplify()
    if not isinstance(lengths, Literal) or len(lengths.value) != count:
        return None
    return [int(length) for length in lengths.value]
