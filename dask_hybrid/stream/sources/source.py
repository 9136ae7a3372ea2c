"""The form in which the rest of the stream sees whatever it reads.

A piece is a partition, except where the elements are at hand, as in a list of paths. Those are cut
into pieces of about a batch, since steps may make them far larger.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from dask.highlevelgraph import HighLevelGraph

from dask_hybrid.core._compat import DataNode
from dask_hybrid.core.graph.protocols import Key
from dask_hybrid.optimizer.pipeline.ops import Op
from dask_hybrid.stream.order.layout import Layout
from dask_hybrid.stream.order.splits import permutation
from dask_hybrid.stream.sources.graph import SourceGraph
from dask_hybrid.stream.stages.blocks import Piece

_SMALLEST_CUT = 32  # elements


class ArrayWork(NamedTuple):
    """The `keys` of a source's partitions after its first `steps`, which are Dask's own.

    `inputs` names the layers of `graph` that come from the user's arrays.
    """

    graph: HighLevelGraph
    keys: Sequence[Any]
    inputs: Collection[str]
    steps: int = 0


@dataclass(frozen=True, eq=False)
class Source:
    """
    Attributes
    ----------
    kind
        What it is, for messages and states.
    by_rows
        A partition is a chunk or a table, and not a list of samples.
    sizes
        How many elements each partition has, if that is known.
    sizes_in_version_1
        Whether a state of version 1 knew them too.
    elements
        Those of all partitions, if they are at hand.
    sample_bytes
        What a sample takes, if the metadata tells.
    needs_processes
        Its work is Python's, which threads would not speed up.
    identity
        The keys and values that say which data this is, where the partitions' tasks are ours.
    name
        That of the Dask collection, under which `explain` finds the stream's cache entries.
    arrays
        What the array rewrites may speed up, if its data is Dask arrays.
    dataset
        The map-style Dataset that its one step looks samples up in.
    """

    kind: str
    graph: SourceGraph = field(default_factory=SourceGraph)
    ops: Sequence[Op] = ()
    by_rows: bool = False
    sizes: Sequence[int] | None = None
    sizes_in_version_1: bool = True
    elements: Sequence[object] | None = None
    sample_bytes: int | None = None
    needs_processes: bool = False
    identity: tuple[Sequence[Key], object] | None = None
    name: str | None = None
    arrays: ArrayWork | None = None
    dataset: Any = None

    @property
    def regroups(self) -> bool:
        """Whether a step makes samples that are not the source's elements."""
        kinds = {op.kind for op in self.ops}
        return "flatten" in kinds or ("block" in kinds and not self.by_rows)

    @property
    def why_no_length(self) -> str | None:
        if self.sizes is None or self.regroups:
            return "the number of samples is not known before they are read, or before persist()"
        if any(op.kind == "filter" for op in self.ops):
            return "a filter makes the number of samples unknown, unless persist() follows it"
        return None


def describe_kind(kind: str) -> str:
    return f"Dask {kind}" if kind in ("bag", "array", "dataframe") else kind


def piece_size_for(batch_size: int) -> int:
    """Whole batches, so that an unshuffled batch is a view of one block."""
    return batch_size * -(-_SMALLEST_CUT // batch_size)


@dataclass(frozen=True, eq=False)
class Pieces:
    """The pieces of a source in one epoch."""

    source: Source
    layout: Layout
    seed: int
    epoch: int

    def __len__(self) -> int:
        if self.source.elements is None:
            return len(self.source.graph.keys)
        return len(self._bounds) - 1

    def __getitem__(self, index: int) -> Piece:
        elements = self.source.elements
        if elements is None:
            return self.source.graph.piece(index)
        start, stop = self._bounds[index : index + 2]
        places = np.arange(start, stop) if self._deal is None else np.sort(self._deal[start:stop])
        partitions = np.searchsorted(self._partition_starts, places, side="right") - 1
        origins = np.stack([partitions, places - self._partition_starts[partitions]], axis=1)
        data = DataNode("elements", [elements[place] for place in places.tolist()])
        return Piece(int(partitions[0]), {data.key: data}, origins=origins)

    @property
    def sizes(self) -> Sequence[int] | None:
        """How many samples each has before any filter, if that is known."""
        source = self.source
        if source.regroups or (self.layout.version == 1 and not source.sizes_in_version_1):
            return None
        return source.sizes if source.elements is None else np.diff(self._bounds).tolist()

    @cached_property
    def _partition_starts(self) -> np.ndarray:
        return np.array([0, *accumulate(self.source.sizes or ())])

    @cached_property
    def _bounds(self) -> list[int]:
        starts, step = self._partition_starts.tolist(), self.layout.piece_size
        return [*(at for a, b in pairwise(starts) for at in range(a, b, step)), starts[-1]]

    @cached_property
    def _deal(self) -> np.ndarray | None:
        if self.layout.shuffle == "elements":
            return permutation(self._bounds[-1], self.seed, self.epoch, 1)
        # The same for every seed and epoch, so that cached pieces stay of use.
        return permutation(self._bounds[-1], 0) if self.layout.has_groups else None
