"""The thread that prepares the batches of one epoch."""

from __future__ import annotations

import itertools
import logging
import threading
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from time import perf_counter
from typing import TYPE_CHECKING, Any

from dask.utils import format_bytes

from dask_hybrid.functions.step import Seeded
from dask_hybrid.stream.batching.shuffle_buffer import ROUNDS, Advance, ShuffleBuffer
from dask_hybrid.stream.checkpoint import Position
from dask_hybrid.stream.executors.prefetcher import Pool, TaskPrefetcher
from dask_hybrid.stream.executors.throttle import Throttle
from dask_hybrid.stream.options import StreamOptions
from dask_hybrid.stream.shards import Share, Ticket, shares_for
from dask_hybrid.stream.sources.dataset import Dataset
from dask_hybrid.stream.stages.blocks import COLLATE, Costs, Load, SampleBlock
from dask_hybrid.stream.stages.planning import Route, legs_for

if TYPE_CHECKING:
    from dask_hybrid.pipeline.profiling.survey import Findings

logger = logging.getLogger(__name__)

_AHEAD = 2  # batches that are kept ready; the rest of the buffer is parcels
_PATIENCE = 0.1  # seconds between looks at a consumer that is waiting


@dataclass
class Batch:
    value: Any
    samples: int
    advance: Advance
    nbytes: int
    blame: dict[int | str, float] = field(default_factory=dict)  # what it took to make


class _Stopped(Exception):
    pass


class BatchProducer:
    """Starts at `position`, and goes on until the epoch ends, a sample fails or it is stopped."""

    def __init__(
        self,
        dataset: Dataset,
        options: StreamOptions,
        route: Route,
        position: Position,
        pool: Pool,
        throttle: Throttle,
        batches: int | None,
    ) -> None:
        self.costs = Costs()
        self.findings: Findings | None = None
        self.held = self.running = 0
        self._dataset, self._options, self._route = dataset, options, route
        self._position, self._pool, self._throttle = position, pool, throttle
        self._made, self._wanted = position.batches, batches
        self._mixer = ShuffleBuffer(options.shuffle, options.collate)
        self._unmixed: list[SampleBlock] = []  # the rest of the latest load, last first
        self._supply: TaskPrefetcher | None = None
        self._blame: dict[int | str, float] = {}
        self._ready: deque[Batch] = deque()
        self._changed = threading.Condition()
        self._news = self._stopped = self._ended = self._waiting = self._warned = False
        self._error: BaseException | None = None
        # Settings and the steps' globals are read now, as the consumer has them.
        legs, self._near = legs_for(route, dataset, options, apart=pool.apart)
        self._legs = pool.prepare(legs, dataset.placement)
        self._thread = threading.Thread(target=self._run, name="dask-hybrid-stream", daemon=True)
        self._thread.start()

    def next(self) -> Batch | None:
        """Wait for a batch. None ends the epoch."""
        with self._changed:
            while not (self._ready or self._ended or self._stopped):
                self._waiting = True
                self._changed.wait()
            self._waiting = False
            if self._ready:
                self._wake()
                return self._ready.popleft()
        if self._error:
            raise self._error
        return None

    def stop(self) -> None:
        """Free everything. It does not wait, since the garbage collector may call it anywhere."""
        with self._changed:
            self._stopped = True
            self._ready.clear()
            self._wake()

    def _wake(self) -> None:
        with self._changed:
            self._news = True
            self._changed.notify_all()

    def _run(self) -> None:
        try:
            for batch in self._batches():
                with self._changed:
                    self._ready.append(batch)
                    self._changed.notify_all()
                del batch
                while self._made != self._wanted:
                    self._pump(needed=False)
                    if len(self._ready) < _AHEAD:
                        break
                    self._wait(None)
        except _Stopped:
            pass
        except BaseException as error:
            self._error = error
        finally:
            try:
                if self._supply:
                    self._supply.close()
            finally:
                self._supply = self._legs = None
                self._mixer, self._unmixed = ShuffleBuffer(False, None), []
                self.held = self.running = 0
                with self._changed:
                    self._ended = True
                    self._changed.notify_all()

    def _wait(self, timeout: float | None) -> bool:
        """Wait for news, and say whether there was any."""
        with self._changed:
            news = self._changed.wait_for(lambda: self._news, timeout)
            self._news = False
        if self._stopped:
            raise _Stopped
        return news

    def _pump(self, *, needed: bool) -> None:
        assert self._supply
        if self._stopped:
            raise _Stopped
        with self._changed:
            held = self._mixer.nbytes + sum(batch.nbytes for batch in self._ready)
        held += sum(parcel.nbytes for parcel in self._unmixed)
        self._supply.pump(held, needed=needed)
        self.held, self.running = int(held + self._supply.nbytes), self._supply.running

    def _batches(self) -> Iterator[Batch]:
        options, mixer, position = self._options, self._mixer, self._position
        dataset, size = self._dataset, options.batch_size
        exact = dataset.length is not None
        shares = shares_for(dataset.count, dataset.sizes, options, position.epoch, exact=exact)
        for lap in itertools.count(position.first_unfinished // max(len(shares), 1)):
            if self._made == self._wanted or (lap and not options.batches_per_epoch):
                return
            before = self._made * size + mixer.ready
            for _ in self._lap(shares, lap):
                while mixer.ready >= size:
                    yield self._batch(size)
                    if self._made == self._wanted:
                        return
            is_last = not options.batches_per_epoch or self._made + 1 == self._wanted
            if is_last and mixer.ready and not options.drop_last:
                yield self._batch(mixer.ready)
            elif options.batches_per_epoch:
                untouched = not position.touches(lap * len(shares), (lap + 1) * len(shares))
                if untouched and self._made * size + mixer.ready == before:
                    raise ValueError(
                        f"Rank {options.rank} has no samples, and so cannot give "
                        f"batches_per_epoch={self._wanted}. Check the filters and the data."
                    )
                if not lap:
                    logger.info(
                        "Rank %d ran out of samples after %d of %d batches, and starts over.",
                        *(options.rank, self._made, self._wanted),
                    )

    def _lap(self, shares: list[Share], lap: int) -> Iterator[None]:
        """Give the mixer each share that is not finished, and yield whenever it may have more."""
        options, mixer, position = self._options, self._mixer, self._position
        sizes = self._dataset.sizes
        tickets = [
            Ticket(
                *(number, share, options.seed, position.epoch, lap, options.shuffle),
                size=sizes[share.piece] if sizes else None,
                after=position.partial.get(number),
            )
            for number, share in enumerate(shares, lap * len(shares))
            if not position.is_finished(number)
        ]
        if self._supply:
            self._supply.close()
        survey = self._route.next_order is None and not self.findings
        self._supply = supply = TaskPrefetcher(
            *(self._dataset, tickets, self._pool, self._legs, self._throttle),
            ordered=options.ordered,
            survey=survey,
            wake=self._wake,
        )
        arrivals = itertools.count()
        while not supply.exhausted:
            if (load := self._arrival(supply)) is None:
                mixer.release()
                yield
                continue
            unmixed = self._unmixed = load.parcels[::-1]
            del load
            while unmixed:
                self._check(unmixed[-1])
                if options.ordered:  # Shares that an earlier run finished keep their turns.
                    turn, turns = unmixed[-1].ticket.number - lap * len(shares), len(shares)
                else:
                    turn, turns = next(arrivals), len(tickets)
                mixer.add(unmixed.pop(), turn, turns)
                yield
        mixer.release()
        yield

    def _arrival(self, supply: TaskPrefetcher) -> Load | None:
        """The next load; None if the mixer should let go of what it holds back instead."""
        hungry = False
        while (load := supply.take()) is None:
            if self._waiting and not hungry:
                hungry = True
                self._throttle.starved()
            self._pump(needed=True)
            if not self._wait(_PATIENCE) and self._waiting:
                hungry = False
                if not self._options.ordered and supply.all_started and self._mixer.holds_back:
                    return None
        if self._near:
            load = self._near(load)
        supply.measure(load)
        self.costs.add(load.costs)
        self.findings = self.findings or load.findings
        self._blame = load.costs.seconds
        self._warn_if_cramped(load)
        return load

    def _check(self, parcel: SampleBlock) -> None:
        for failure in parcel.failures:
            if self._options.on_error == "raise":
                raise failure.exception()
            logger.warning("Skipped: %s", failure.message)
            self.costs.counts["skipped" if failure.code is not None else "skipped_partitions"] += 1

    def _batch(self, count: int) -> Batch:
        began, mixer = perf_counter(), self._mixer
        nbytes = mixer.bytes_of(count)
        with Seeded(self._options.seed, self._position.epoch, self._options.rank, self._made, 0):
            value, advance = mixer.take(count)
        seconds = perf_counter() - began
        self.costs.spend(COLLATE, seconds)
        self._made += 1
        blame, self._blame = self._blame, {}
        blame[COLLATE] = blame.get(COLLATE, 0.0) + seconds
        return Batch(value, count, advance, nbytes, blame)

    def _warn_if_cramped(self, load: Load) -> None:
        least = load.nbytes // len(load.parcels) * (ROUNDS + 1 if self._options.shuffle else 2)
        if least > self._throttle.limit and not self._warned and not self._position.epoch:
            self._warned = True
            logger.warning(
                "The stream needs %s to prepare anything ahead, but its memory limit is %s. "
                "Use smaller partitions, or raise hybrid.stream.memory-limit.",
                *map(format_bytes, (least, self._throttle.limit)),
            )
