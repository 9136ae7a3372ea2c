"""The object that `stream` returns."""

from __future__ import annotations

import asyncio
import copy
import os
import sys
import weakref
from collections.abc import AsyncIterator, Generator, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from time import perf_counter
from typing import Any

from dask_hybrid.stream import checkpoint
from dask_hybrid.stream.batching.producer import BatchProducer
from dask_hybrid.stream.checkpoint import Position
from dask_hybrid.stream.executors.selection import Pools
from dask_hybrid.stream.executors.throttle import Throttle
from dask_hybrid.stream.options import StreamOptions, whole
from dask_hybrid.stream.ranks import refuse_in_torch_worker
from dask_hybrid.stream.shards import samples_per_rank
from dask_hybrid.stream.sources.dataset import Dataset
from dask_hybrid.stream.sources.signature import signature
from dask_hybrid.stream.stages.blocks import PLANNING
from dask_hybrid.stream.stages.planning import Route, first_route, placed, with_findings
from dask_hybrid.stream.stats import StreamStats


class Stream:
    """Batches of a collection. Each pass is the next epoch, and only one is under way at a time."""

    def __init__(self, collection: Any, options: StreamOptions) -> None:
        refuse_in_torch_worker()
        self._collection, self._options = collection, options
        self._dataset = dataset = Dataset(collection, options)
        self._batches = options.batches_per_epoch
        if self._batches is None and dataset.length is not None:
            self._batches = -(-samples_per_rank(dataset.length, options) // options.batch_size)
        if self._batches is None and options.world_size > 1:
            raise ValueError(
                f"With {options.world_size} ranks, this stream needs batches_per_epoch=: "
                f"{self._why_no_length()}, and ranks that run out unevenly hang the training."
            )
        self._position = Position()
        self._begun = False  # whether a pass has started from `_position`
        self._route: Route | None = None
        self._feeder: BatchProducer | None = None
        self._throttle = Throttle(options.memory_limit)
        self._waits = StreamStats(dataset.ops)
        self._pools = Pools(dataset, options)
        weakref.finalize(self, self._pools.close)
        if data := sys.modules.get("torch.utils.data"):  # for DataLoader(stream, batch_size=None)
            data.IterableDataset.register(Stream)

    def __repr__(self) -> str:
        count = "batches" if self._batches is None else f"{self._batches} batches"
        size, kind = self._options.batch_size, self._dataset.kind
        return f"<Stream: {count} of {size} from a Dask {kind}, epoch {self.epoch}>"

    def __len__(self) -> int:
        if self._batches is None:
            raise TypeError(
                f"This stream has no len(): {self._why_no_length()}. Pass batches_per_epoch=."
            )
        return self._batches

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        refuse_in_torch_worker()
        self._pools.refuse_to_block_client()
        return self._pass()

    async def __aiter__(self) -> AsyncIterator[Any]:
        batches, end = self._pass(), object()
        feeder = None
        try:
            while (batch := await asyncio.to_thread(next, batches, end)) is not end:
                feeder = self._feeder
                yield batch
        finally:
            # If this was cancelled, the thread is still inside `batches`.
            if self._feeder and (feeder is self._feeder or batches.gi_running):  # type: ignore[attr-defined]
                self._end_pass()

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        kept = {"_position": self._upcoming(), "_route": self._route}
        return Stream, (self._collection, self._options), kept

    @property
    def epoch(self) -> int:
        """The epoch that is under way or was left early; once one has ended, the next."""
        return self._position.epoch

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch. After `load_state_dict`, its own epoch keeps its place."""
        epoch = whole(epoch, "epoch", 0)
        if self._begun or epoch != self.epoch:
            self._end_pass()
            self._position, self._begun = Position(epoch), False

    def state_dict(self) -> dict[str, Any]:
        """What has been consumed, and the plan, as a small dict that JSON can hold."""
        settings = self._options.settings
        return checkpoint.to_state(self._position, self._planned(), settings, self._signature)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass continue from `state`.

        Raises
        ------
        ValueError
            If it is of other data, steps or settings. The stream is then left as it was.
        """
        settings, ops = self._options.settings, self._dataset.ops
        position, route = checkpoint.from_state(state, ops, settings, self._signature)
        self._end_pass()
        self._position, self._route, self._begun = position, route, False

    def stats(self) -> dict[str, Any]:
        """How long the consumer has waited, on which step, and more. See docs/stream.md."""
        return self._waits.summary(self._route, self._feeder, self._throttle.width)

    def close(self) -> None:
        """End the pass under way and stop the local pool. A later pass starts a new one."""
        self._end_pass()
        self._pools.close()

    @cached_property
    def _signature(self) -> dict[str, Any]:
        return signature(self._dataset)

    def _why_no_length(self) -> str:
        if self._dataset.sizes is None:
            return "the number of samples is not known before they are read"
        skips = self._options.on_error == "skip"
        return (
            f"""{'on_error="skip"' if skips else "a filter"} makes the number of samples unknown"""
        )

    def _planned(self) -> Route:
        if self._route is None:
            self._route = first_route(self._dataset, self._options, self._pools.speed())
        return self._route

    def _upcoming(self) -> Position:
        return Position(self.epoch + 1) if self._begun else self._position

    def _pass(self) -> Generator[Any, None, None]:
        self._end_pass()
        began = perf_counter()
        pool = self._pools.current()  # first, so that its processes start during the planning
        route = self._planned()
        position = self._upcoming()
        if not position.batches and route.next_order not in (None, route.order):
            route = self._route = replace(route, order=route.next_order, near=0)  # type: ignore[arg-type]
        self._feeder = feeder = BatchProducer(
            *(self._dataset, self._options, route, copy.deepcopy(position)),
            *(pool, self._throttle, self._batches),
        )
        self._position, self._begun, owner = position, True, os.getpid()
        self._waits.wait(perf_counter() - began, {PLANNING: 1.0})
        try:
            while True:
                began = perf_counter()
                batch = feeder.next()
                if self._feeder is not feeder:
                    raise RuntimeError(
                        "This pass over the stream was ended by another, or by close(), "
                        "set_epoch() or load_state_dict(). For two at once, make two streams."
                    )
                self._waits.wait(perf_counter() - began, batch.blame if batch else {})
                if batch is None:
                    break
                position.advance(batch.advance)
                self._waits.count(batch.samples)
                self._adopt_findings(feeder)
                yield batch.value
            self._position, self._begun = Position(position.epoch + 1), False
        finally:
            if self._feeder is feeder and os.getpid() == owner:
                self._end_pass()

    def _adopt_findings(self, feeder: BatchProducer) -> None:
        assert self._route
        if feeder.findings and self._route.next_order is None:
            self._route = with_findings(self._route, self._dataset.ops, feeder.findings)

    def _end_pass(self) -> None:
        feeder, self._feeder = self._feeder, None
        if feeder is None:
            return
        feeder.stop()
        self._waits.costs.add(feeder.costs)
        if self._route and self._options.optimize and not self._begun:
            self._route = placed(self._route, self._dataset, feeder.costs, self._pools.speed())
