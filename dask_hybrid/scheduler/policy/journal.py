"""A bounded record of what the policy decided and what came of it."""

from __future__ import annotations

from collections import Counter, OrderedDict, deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from dask_hybrid.core.durations.curves import MOST_SIGNATURES, Signature
from dask_hybrid.scheduler.policy.placement import Reason

LENGTH = 20_000
PROJECTIONS = 600


@dataclass(slots=True)
class Decision:
    """One attempt at a task."""

    key: Hashable
    signature: Signature
    worker: str
    pool: str
    reason: Reason
    sent: float
    tail: float  # seconds on the longest path after it
    # By pool that could run it; None where not yet measured.
    estimates: dict[str, float | None] = field(default_factory=dict)
    horizon: float = 0.0  # seconds until its job was to finish
    transfer: float = 0.0
    seconds: float | None = None  # as measured
    outcome: str | None = None


class TaskSpan(NamedTuple):
    """A slot's time on one task, whoever placed it.

    Attributes
    ----------
    pool
        ``"cpu"``, ``"gpu"``, or ``"host"`` for a task on a GPU worker that did not use the GPU.
    threads
        How many the worker has.
    result, inputs
        The hashes of its key, and of the keys of its latest inputs.
    """

    worker: str
    pool: str
    threads: int
    signature: Signature
    start: float
    stop: float
    result: int = 0
    inputs: tuple[int, ...] = ()


class Projection(NamedTuple):
    at: float
    finish: dict[str, float]  # by pool


@dataclass
class Totals:
    """Totals for one signature."""

    tasks: Counter[str] = field(default_factory=Counter)  # by `TaskSpan.pool`
    seconds: Counter[str] = field(default_factory=Counter)
    # Also "pinned", "failed" and "out_of_memory", and the totals of `devices.metadata.note`.
    counts: Counter[str] = field(default_factory=Counter)


class Journal:
    def __init__(self) -> None:
        self.decisions: deque[Decision] = deque(maxlen=LENGTH)
        self.spans: deque[TaskSpan] = deque(maxlen=LENGTH)
        self.projections: deque[Projection] = deque(maxlen=PROJECTIONS)
        self.totals: OrderedDict[Signature, Totals] = OrderedDict()

    def totals_of(self, signature: Signature) -> Totals:
        if signature not in self.totals:
            self.totals[signature] = Totals()
            if len(self.totals) > MOST_SIGNATURES:
                self.totals.popitem(last=False)
        self.totals.move_to_end(signature)
        return self.totals[signature]

    def ran(self, span: TaskSpan) -> Totals:
        self.spans.append(span)
        totals = self.totals_of(span.signature)
        totals.tasks[span.pool] += 1
        totals.seconds[span.pool] += span.stop - span.start  # type: ignore[assignment]
        return totals

    def project(self, now: float, finish: dict[str, float]) -> None:
        """Keep about a hundred projections for each job, however long it is."""
        if self.projections:
            last = self.projections[-1]
            if now - last.at < max(0.05, (max(finish.values(), default=now) - now) / 50):
                return
        self.projections.append(Projection(now, finish))
