"""Taking one parcel through steps: seeding them, timing them and catching their failures."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np
from dask.utils import key_split

from dask_hybrid.devices.calls import keep_on_device, to_host
from dask_hybrid.functions.step import Seeded
from dask_hybrid.graph.subgraph import run_tasks
from dask_hybrid.pipeline.ops import Op
from dask_hybrid.pipeline.values import size_of
from dask_hybrid.stream.batching.collation import stack, take_rows
from dask_hybrid.stream.failures import Failure, glimpse
from dask_hybrid.stream.shards import SUB_BITS, SUB_MASK, codes_for
from dask_hybrid.stream.stages.blocks import COLLATE, READ, Costs, Key, SampleBlock

Steps = Sequence[tuple[int, Op]]  # each with its position as written
_DROPPED = object()


@dataclass(frozen=True)
class StageOptions:
    """What all the legs of a stream have in common."""

    by_rows: bool  # a partition is a chunk or a table, not a list of samples
    stacked: bool  # batches are stacked, so a parcel may be stacked ahead
    skip: bool
    retries: int = 0


@dataclass
class StageRunner:
    """One parcel on one leg."""

    parcel: SampleBlock
    costs: Costs
    manner: StageOptions
    on_device: bool
    drew: bool = False  # whether anything has called dh.rng()
    _source: list[Any] = field(default_factory=list)  # to show in a failure

    def __post_init__(self) -> None:
        piece = self.parcel.piece
        if piece.origins is not None and piece.tasks:
            self._source = piece.tasks["elements"].value  # type: ignore[attr-defined]

    def read(self, shared: dict[Key, Any]) -> None:
        parcel, ticket, began = self.parcel, self.parcel.ticket, perf_counter()
        tasks, values = parcel.piece.tasks, dict(shared)
        try:
            with Seeded(ticket.seed, ticket.epoch, ticket.lap, parcel.piece.partition) as chance:
                made = run_tasks(tasks, values)
                # A bag's partition may be lazy.
                self._source = [made] if self.manner.by_rows else list(made)
            self.drew |= chance.used
        except Exception as error:
            self._fail(error, None, _names(tasks))
        parcel.values = self._source
        parcel.codes = codes_for(len(self._source)).tolist()
        self.costs.spend(READ, perf_counter() - began)

    def select(self) -> None:
        parcel = self.parcel
        places = parcel.ticket.select(np.array(parcel.codes, np.uint64))[0].tolist()
        parcel.codes = [parcel.codes[place] for place in places]
        parcel.values = [parcel.values[place] for place in places]

    def run(self, steps: Steps) -> None:
        """Take each sample through all of `steps` before the next, so that it stays in cache."""
        apart = ("flatten",) if self.manner.by_rows else ("flatten", "block")
        at = next((n for n, (_, op) in enumerate(steps) if op.kind in apart), None)
        if at is not None and len(steps) > 1:
            for part in (steps[:at], steps[at : at + 1], steps[at + 1 :]):
                self.run(part)
            return
        parcel = self.parcel
        if not steps or (at is not None and steps[0][1].kind == "block" and self._lost()):
            return
        if whole := at is not None and steps[0][1].kind == "block":
            # What a function of a bag's whole partition gives has no link to what it was given.
            parcel.codes, parcel.values, self._source = [0], [parcel.values], []
        tally = [_Tally(index, op) for index, op in steps]
        through = partial(keep_on_device, self._through) if self.on_device else self._through
        codes: list[int] = []
        values: list[Any] = []
        made: dict[int, int] = {}
        for code, value in zip(parcel.codes, parcel.values, strict=True):
            if parcel.failures and not self.manner.skip:
                break
            if (value := through(tally, code, value)) is _DROPPED:
                continue
            if at is None:
                codes.append(code)
                values.append(value)
            else:
                base = code & ~SUB_MASK
                start = base + made.get(base, 0)
                made[base] = made.get(base, 0) + len(value)
                codes += range(start, start + len(value))
                values += value
        parcel.codes, parcel.values = codes_for(len(values)).tolist() if whole else codes, values
        for each in tally:
            each.enter(self.costs)

    def _lost(self) -> bool:
        return any(failure.code is None for failure in self.parcel.failures)

    def _through(self, tally: Sequence[_Tally], code: int, value: Any) -> Any:
        ticket = self.parcel.ticket
        origin = self.parcel.piece.origin(code >> SUB_BITS)
        path = ticket.seed, ticket.epoch, ticket.lap, *origin, code & SUB_MASK
        for step in tally:
            kind, began = step.op.kind, perf_counter()
            try:
                with Seeded(*path, step.index) as chance:
                    result = step.op.call(value)
                    if kind == "filter":
                        result = value if result else _DROPPED
                    elif kind == "flatten" or (kind == "block" and not self.manner.by_rows):
                        result = list(result)
            except Exception as error:
                self._fail(error, None if kind == "block" else code, step.op.name)
                return _DROPPED
            step.seconds += perf_counter() - began
            step.calls += 1
            if chance.used:
                self.drew = True
            if result is _DROPPED:
                return result
            if step.sizes is None:
                step.sizes = bytes_of(value), bytes_of(result)
            value = result
        return value

    def pack(self) -> None:
        parcel, began = self.parcel, perf_counter()
        codes, values = np.array(parcel.codes, np.uint64), parcel.values
        if self.manner.by_rows and values:
            block = to_host(values[0])
            codes = codes_for(self._count_rows(block))
            places, parcel.keys = parcel.ticket.select(codes)
            values = take_rows(block, places, stacked=self.manner.stacked)
        else:
            places, parcel.keys = parcel.ticket.select(codes)
            values = [values[place] for place in places.tolist()]
            if values and self.manner.stacked:
                with suppress(Exception):  # Those of one batch may yet agree; if not, it says why.
                    values = stack(values, strict=True)
        parcel.codes, parcel.values = [], values
        if self.manner.skip and parcel.ticket.size is not None:
            parcel.failures = [each for each in parcel.failures if self._is_ours(each)]
        self.costs.spend(COLLATE, perf_counter() - began)

    def _is_ours(self, failure: Failure) -> bool:
        """Cached steps also run on the samples of other ranks, and on those already consumed."""
        if failure.code is None:
            return True
        return bool(len(self.parcel.ticket.select(np.array([failure.code], np.uint64))[0]))

    def _count_rows(self, block: Any) -> int:
        count, promised = (getattr(block, "shape", ()) or [None])[0], self.parcel.ticket.size
        if count is None or promised not in (None, count):
            found = f"{count} rows" if count is not None else f"a {type(block).__name__}"
            raise ValueError(
                f"Partition {self.parcel.piece.partition} gave {found}, but the collection "
                f"promises {promised or 'some'} rows. Tell map_blocks the new shape with chunks=."
            )
        return count

    def _fail(self, error: Exception, code: int | None, step: str) -> None:
        subject = f"partition {self.parcel.piece.partition}"
        if code is not None:
            position = code >> SUB_BITS
            subject = "the sample at partition {}, position {}".format(
                *self.parcel.piece.origin(position)
            )
            if code & SUB_MASK:
                subject += f", item {code & SUB_MASK}"
            if self._source:
                subject += glimpse(self._source[position])
        self.parcel.failures.append(Failure.of(error, code, step, subject))


class _Tally:
    __slots__ = ("calls", "index", "op", "seconds", "sizes")

    def __init__(self, index: int, op: Op) -> None:
        self.index, self.op = index, op
        self.seconds, self.calls = 0.0, 0
        self.sizes: tuple[int, int] | None = None  # of the first sample, before and after

    def enter(self, costs: Costs) -> None:
        before, after = (size * self.calls for size in self.sizes or (0, 0))
        costs.add(Costs({self.index: self.seconds}, {self.index: before}, {self.index: after}))


def bytes_of(value: Any) -> int:
    try:
        return int(size_of(value))
    except Exception:  # the user's own containers and properties
        return 0


def _names(tasks: dict[Key, Any]) -> str:
    return ", ".join(dict.fromkeys(map(key_split, tasks)))
