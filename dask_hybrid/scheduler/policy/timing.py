"""The policy's one model of time: what a task costs on a class of worker, its copies included."""

from __future__ import annotations

import math
from collections import Counter
from typing import NamedTuple

from dask_hybrid.core.durations.curves import Hardware, Signature, size_class
from dask_hybrid.scheduler.policy.critical_path import Cost
from dask_hybrid.scheduler.policy.state import PolicyState
from dask_hybrid.scheduler.policy.tasks import SizeBucket, TaskKind
from dask_hybrid.scheduler.policy.workers import OVERHEAD

# Guesses that stand in until there is a measurement.
UNKNOWN_SECONDS = {"gpu": 0.1, "cpu": 0.13}
UNKNOWN_SPEEDUP = 3.0
CAUTION = 10  # a slow device may need this many times the guess, which matters if others wait

GAP = 0.004  # seconds for which a GPU idles between two tasks that do not overlap


class SpeedClass(NamedTuple):
    """Workers that are equally fast."""

    hardware: Hardware
    pace: float
    threads: int = 1
    overlap: int = 0


class Timing(NamedTuple):
    """One task's seconds on a class of worker.

    Attributes
    ----------
    slot
        In a slot: a CPU's thread, or a GPU's turn to run kernels.
    copies
        Besides, on copies to and from the device and on whatever else overlaps with kernels.
    network
        For its input to come from the other pool.
    interval
        Between two such tasks in one slot, which the slowest of those stages decides.
    """

    slot: float
    copies: float
    network: float
    interval: float
    is_measured: bool

    @property
    def latency(self) -> float:
        """From sending it to an idle worker until its end."""
        return self.network + self.copies + self.slot

    @property
    def overlap(self) -> int:
        """How many tasks must run beside it to keep a GPU's slot busy."""
        hidden = (self.copies + GAP) / self.slot
        return math.ceil(hidden) + 1 if hidden > 0.02 else 0


class Duration(NamedTuple):
    """A task's seconds in a slot and beside it, apart from its inputs' way there."""

    seconds: float
    delay: float
    is_measured: bool


class Timings:
    """Predictions at one moment.

    `elapsed` says how long unmeasured tasks have been running, which they will at least take.
    """

    def __init__(self, state: PolicyState, elapsed: dict[tuple[Signature, int, Hardware], float]):
        self.state = state
        self.elapsed = elapsed
        self.has_guesses = False
        self._workers = Counter(worker.pool for worker in state.workers.values())
        self._known: dict[tuple[SizeBucket, SpeedClass], Timing] = {}

    def of(self, bucket: SizeBucket, speed: SpeedClass) -> Timing:
        if (timing := self._known.get((bucket, speed))) is None:
            timing = self._known[bucket, speed] = self._predict(bucket, speed)
            self.has_guesses |= not timing.is_measured
        return timing

    def way_back(self, bucket: SizeBucket) -> float:
        """Seconds for a task's result to reach a slot in the other pool."""
        state, latest = self.state, self.state.durations.latest(bucket.kind.signature)
        output = latest.output if latest else bucket.nbytes
        return output / state.bandwidth + output / state.link_rate

    def _predict(self, bucket: SizeBucket, speed: SpeedClass) -> Timing:
        state, hardware, signature = self.state, speed.hardware, bucket.kind.signature
        seconds, copies, is_measured = learned(state, bucket.kind, bucket.nbytes, hardware)
        if not is_measured:
            seconds = max(seconds, 2 * self.elapsed.get((signature, bucket.size, hardware), 0.0))
        slot = seconds * speed.pace + OVERHEAD
        moved = bucket.own_bytes
        if hardware.pool == "gpu" and signature.functions and bucket.place != "device":
            copies += moved / state.link_rate
        home = "gpu" if bucket.place == "device" else bucket.place
        network = moved / state.bandwidth if home not in (None, hardware.pool) else 0.0
        if network and bucket.place == "device":
            network += moved / state.link_rate
        threads = speed.threads
        interval = max(
            slot,
            (slot + copies) * threads / (threads + speed.overlap),
            network * threads / max(self._workers[home or "cpu"], 1),  # one transfer from each
        )
        return Timing(slot, copies, network, interval, is_measured)


def fastest_cost(state: PolicyState, kind: TaskKind) -> Cost:
    """What the critical path counts for a task whose input does not exist yet."""
    latest = state.durations.latest(kind.signature)
    nbytes, output = (latest.nbytes, latest.output) if latest else (0.0, 0.0)
    seconds, pool = min(
        (
            (learned(state, kind, nbytes, hardware).seconds, hardware.pool)
            for hardware in state.hardware
            if state.suits(kind, hardware)
        ),
        default=(UNKNOWN_SECONDS["gpu"], "gpu"),
    )
    is_tied = kind.pool is not None or bool(kind.signature.functions)
    return Cost(seconds, pool if is_tied else None, output / state.bandwidth)


def setup_seconds(state: PolicyState, kind: TaskKind, hardware: Hardware) -> float | None:
    """Seconds to load there, or failing that on another device; None if never measured."""
    curves = state.durations.curves.get(kind.signature, {})
    alike = [other for other in curves if other.emulated == hardware.emulated]
    times = [curves[h].setup for h in sorted(alike, key=lambda other: other != hardware)]
    return next((seconds for seconds in times if seconds is not None), None)


def learned(state: PolicyState, kind: TaskKind, nbytes: float, hardware: Hardware) -> Duration:
    curve = state.durations.find(kind.signature, hardware)
    if (
        curve
        and (point := curve.nearest(nbytes))
        and (seconds := curve.predict(nbytes)) is not None
    ):
        return Duration(seconds, point.delay, curve.knows(size_class(nbytes)))
    return Duration(_guess(state, kind, nbytes, hardware), 0.0, False)


def _guess(state: PolicyState, kind: TaskKind, nbytes: float, hardware: Hardware) -> float:
    if not kind.signature.functions:
        return 0.0 if kind.rearranges else UNKNOWN_SECONDS["cpu"]
    curves = state.durations.curves.get(kind.signature, {})
    for other in sorted(curves, key=lambda other: other.pool != hardware.pool):
        seconds = curves[other].predict(nbytes)
        if seconds is not None and other.emulated == hardware.emulated:
            direction = (hardware.pool == "cpu") - (other.pool == "cpu")
            return seconds * UNKNOWN_SPEEDUP**direction
    return UNKNOWN_SECONDS[hardware.pool]
