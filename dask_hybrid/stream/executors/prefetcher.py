"""Keeping the parcels of one lap coming, within the throttle."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass
from typing import Any, Protocol

from dask.delayed import Delayed

from dask_hybrid._compat import GraphNode
from dask_hybrid.stream.executors.throttle import Throttle
from dask_hybrid.stream.shards import Ticket
from dask_hybrid.stream.sources.dataset import Dataset
from dask_hybrid.stream.sources.readahead import Reads, reads_of
from dask_hybrid.stream.sources.upstream import SharedDependencies
from dask_hybrid.stream.stages.blocks import TRANSFER, Key, Load, SampleBlock
from dask_hybrid.stream.stages.stage import PipelineStage

logger = logging.getLogger(__name__)

# Out of order, a slow share holds up those in its task, so only a long epoch groups them.
_MANY_SHARES = 256


class Pool(Protocol):
    """Where legs run. Cancelling a future, or dropping a handle, frees what is behind it."""

    speed: float  # bytes a second from a worker to the consumer
    apart: bool  # whether hybrid steps gain from tasks of their own

    def capacity(self) -> tuple[int, int]:
        """How many tasks in flight keep it busy, and the most that are of any use."""

    def prepare(self, legs: Sequence[PipelineStage], placement: dict[str, Any]) -> Any:
        """`legs` in the form that `submit` takes."""

    def submit(self, legs: Any, load: Load, inputs: Sequence[Any]) -> Future[Load]: ...

    def start_hub(self, tasks: dict[Key, GraphNode], inputs: dict[Key, Any]) -> Any: ...

    def start_all(self, partitions: list[Delayed]) -> list[Any]: ...

    def read_ahead(self, reads: Sequence[tuple[int, Reads]]) -> Callable[[], None]:
        """Start copying what these pieces will read. Returns a function that stops it."""

    def close(self) -> None: ...


@dataclass(eq=False)
class _Flight:
    future: Future[Load]
    shares: int


class TaskPrefetcher:
    """Use it from one thread. `wake` is called, from any, when a task ends."""

    def __init__(
        self,
        dataset: Dataset,
        tickets: Sequence[Ticket],
        pool: Pool,
        legs: Any,
        throttle: Throttle,
        *,
        ordered: bool,
        survey: bool,
        wake: Callable[[], None],
    ) -> None:
        self._dataset, self._pool, self._legs, self._throttle = dataset, pool, legs, throttle
        self._ordered, self._survey, self._wake = ordered, survey, wake
        self._tickets = deque(tickets)
        self._flights: list[_Flight] = []
        pieces = [ticket.share.piece for ticket in tickets]
        partitions = pieces if dataset.elements is None else []
        path = next(((each.seed, each.epoch, each.lap) for each in tickets), ())
        self._hubs: SharedDependencies | None = SharedDependencies(
            dataset.upstream, partitions, path, pool.start_hub, pool.start_all
        )
        self._groups = not (dataset.upstream.hubs or dataset.upstream.futures) and (
            ordered or len(tickets) > _MANY_SHARES
        )
        self._stop_copying: Callable[[], None] | None = None
        try:
            if reads := reads_of(dataset, pieces):
                self._stop_copying = pool.read_ahead(reads)
        except Exception as error:  # The steps will read the files anyway, and meet any real fault.
            logger.warning("The stream cannot copy its files ahead: %r", error)

    @property
    def all_started(self) -> bool:
        return not self._tickets

    @property
    def exhausted(self) -> bool:
        return not (self._tickets or self._flights)

    @property
    def running(self) -> int:
        return sum(not flight.future.done() for flight in self._flights)

    @property
    def nbytes(self) -> float:
        """Of what has arrived, and what is expected."""
        each = self._throttle.share_bytes or 0
        return each * sum(flight.shares for flight in self._flights)

    def pump(self, held: int, *, needed: bool) -> None:
        """Start what the throttle admits beside `held` bytes. If `needed`, start one regardless."""
        throttle = self._throttle
        busy, most = self._pool.capacity()
        throttle.fit(most, busy)
        while self._tickets:
            count = throttle.group(len(self._tickets)) if self._groups else 1
            running = self.running
            in_hand = len(self._flights) - running
            # Out of order, there must be a second task to pass a slow one.
            stuck = needed and not in_hand and running < (1 if self._ordered else 2)
            if not (stuck or throttle.admits(count, running, in_hand, held + self.nbytes)):
                return
            self._start([self._tickets.popleft() for _ in range(count)])

    def _start(self, tickets: Sequence[Ticket]) -> None:
        assert self._hubs
        parcels = [
            SampleBlock(ticket, self._dataset.piece(ticket.share.piece)) for ticket in tickets
        ]
        load = Load(parcels, parcels[0].piece.inputs, self._survey)
        self._survey = False
        future = self._pool.submit(self._legs, load, self._hubs.take(load.inputs))
        self._flights.append(_Flight(future, len(tickets)))
        future.add_done_callback(lambda _: self._wake())

    def take(self) -> Load | None:
        """The next load, if it has arrived. Raises what its task raised."""
        candidates = self._flights[:1] if self._ordered else self._flights
        flight = next((each for each in candidates if each.future.done()), None)
        if flight is None:
            return None
        self._flights.remove(flight)
        try:
            load = flight.future.result()
        except CancelledError as error:
            raise RuntimeError(
                "The stream's tasks were cancelled, as when its Dask client was closed or its "
                "cluster restarted. state_dict() still has its place."
            ) from error
        running = self.running
        self._throttle.taken(len(self._flights) - running, running)
        return load

    def measure(self, load: Load) -> None:
        """Learn from a load that has been through all its steps."""
        seconds = sum(each for on, each in load.costs.seconds.items() if on != TRANSFER)
        self._throttle.measured(len(load.parcels), load.nbytes, seconds)

    def close(self) -> None:
        for flight in self._flights:
            flight.future.cancel()
        self._flights.clear()
        self._tickets.clear()
        self._hubs = self._legs = None
        if self._stop_copying:
            self._stop_copying()
