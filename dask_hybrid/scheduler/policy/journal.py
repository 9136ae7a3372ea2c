"""A bounded record of what the policy decided and what came of it."""

from __future__ import annotations

from collections import Counter, OrderedDict, deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from dask_hybrid.durations.curves import MOST_MODELS, Signature
from dask_hybrid.scheduler.policy.placement import Reason

LENGTH = 20_000
PROJECTIONS = 600


@dataclass(slots=True)
class Decision:
    """One attempt at a task."""

    key: Hashable
    model: Signature
    worker: str
    pool: str
    reason: Reason
    sent: float
    estimates: dict[str, float | None]  # by pool that could run it; None where not yet measured
    horizon: float
    transfer: float
    seconds: float | None = None  # as measured
    outcome: str | None = None


class Span(NamedTuple):
    """A thread's time on one task, whoever placed it."""

    worker: str
    pool: str
    thread: int
    model: Signature
    start: float
    stop: float


class Projection(NamedTuple):
    at: float
    finish: dict[str, float]  # by pool


@dataclass
class Totals:
    """Totals for one model."""

    tasks: Counter[str] = field(default_factory=Counter)  # by pool
    seconds: Counter[str] = field(default_factory=Counter)
    # Also "pinned" and "out_of_memory", and the totals of `devices.notes.note`.
    counts: Counter[str] = field(default_factory=Counter)


class Journal:
    def __init__(self) -> None:
        self.entries: deque[Decision] = deque(maxlen=LENGTH)
        self.spans: deque[Span] = deque(maxlen=LENGTH)
        self.projections: deque[Projection] = deque(maxlen=PROJECTIONS)
        self.tallies: OrderedDict[Signature, Totals] = OrderedDict()

    def tally(self, model: Signature) -> Totals:
        if model not in self.tallies:
            self.tallies[model] = Totals()
            if len(self.tallies) > MOST_MODELS:
                self.tallies.popitem(last=False)
        self.tallies.move_to_end(model)
        return self.tallies[model]

    def ran(self, span: Span) -> Totals:
        self.spans.append(span)
        tally = self.tally(span.model)
        tally.tasks[span.pool] += 1
        tally.seconds[span.pool] += span.stop - span.start  # type: ignore[assignment]
        return tally

    def project(self, now: float, finish: dict[str, float]) -> None:
        """Keep about a hundred projections for each job, however long it is."""
        if self.projections:
            last = self.projections[-1]
            if now - last.at < max(0.05, (max(finish.values(), default=now) - now) / 50):
                return
        self.projections.append(Projection(now, finish))
