"""What travels between the stream and its workers."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from dask_hybrid._compat import DataNode, GraphNode
from dask_hybrid.stream.failures import Failure
from dask_hybrid.stream.shards import Ticket

if TYPE_CHECKING:
    from dask_hybrid.pipeline.profiling.survey import Findings

Key = Hashable
#: What takes time besides the steps, which go by their position as written.
READ, CACHE, COLLATE, TRANSFER, PLANNING = "read", "cache", "collate", "transfer", "planning"


class Piece(NamedTuple):
    """How to get one piece of the source."""

    partition: int
    tasks: dict[Key, GraphNode]  # each after its needs; the last one makes it
    inputs: tuple[Key, ...] = ()  # what they need from tasks that other pieces need too
    #: Partition and position of each element, where the piece is not a whole partition.
    origins: np.ndarray | None = None

    def origin(self, position: int) -> tuple[int, int]:
        if self.origins is None:
            return self.partition, position
        return tuple(self.origins[position].tolist())

    def detached(self) -> Piece:
        """With a copy of its data: a step may change its argument, and the next epoch reads it."""
        key, last = next(reversed(self.tasks.items()))
        if isinstance(last, DataNode):
            with suppress(TypeError):  # such as open files
                return self._replace(tasks={key: DataNode(key, copy.deepcopy(last.value))})
        return self


@dataclass
class SampleBlock:
    """The samples of one share, on their way through the steps.

    A chunk or a table is a single value until the end. Then `values` become the samples in their
    order, stacked if possible, and `keys` is set.
    """

    ticket: Ticket
    piece: Piece
    codes: list[int] = field(default_factory=list)
    values: Any = field(default_factory=list)
    keys: np.ndarray | None = None
    failures: list[Failure] = field(default_factory=list)
    nbytes: int = 0


@dataclass
class Costs:
    """Totals by step, or by one of the names above."""

    seconds: dict[int | str, float] = field(default_factory=dict)
    bytes_in: dict[int, float] = field(default_factory=dict)
    bytes_out: dict[int, float] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)

    def spend(self, on: int | str, seconds: float) -> None:
        self.seconds[on] = self.seconds.get(on, 0.0) + seconds

    def add(self, other: Costs) -> None:
        for name, ours in vars(self).items():
            theirs: Mapping[Any, float] = getattr(other, name)
            for key, amount in list(theirs.items()):
                ours[key] = ours.get(key, 0) + amount


@dataclass
class Load:
    """The parcels of one task."""

    parcels: list[SampleBlock]
    inputs: tuple[Key, ...] = ()  # the keys of the task's further arguments
    survey: bool = False  # whether to profile the steps that could not be profiled ahead
    findings: Findings | None = None
    costs: Costs = field(default_factory=Costs)

    @property
    def nbytes(self) -> int:
        return sum(parcel.nbytes for parcel in self.parcels)

    def __sizeof__(self) -> int:  # for the worker's memory manager
        return self.nbytes

    def fresh(self) -> Load:
        """A copy to work on, since Dask may run a task again on the same arguments."""
        parcels = [replace(each, failures=list(each.failures)) for each in self.parcels]
        return replace(self, parcels=parcels, costs=copy.deepcopy(self.costs))
