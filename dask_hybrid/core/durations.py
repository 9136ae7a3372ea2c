"""How long each kind of task takes on each kind of device, by the size of its input."""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Iterable
from statistics import median
from typing import NamedTuple

WINDOW = 9  # samples kept for each size: enough to outvote a straggler, few enough to follow drift
MOST_SIGNATURES = 2000
REACH = 2  # sizes this many doublings beyond those measured still count as known
OOM_TIMES = 3  # one failure proves little, as another program may have had the memory
OOM_MEMORY = 600.0  # busy seconds after which a size that did not fit on the GPU is tried again


class Hardware(NamedTuple):
    """A class of device. Two GPU models are two classes."""

    pool: str  # "cpu" or "gpu"
    model: str = ""
    emulated: bool = False
    libraries: frozenset[str | None] = frozenset({None, "cupy", "torch", "cudf"})


class Signature(NamedTuple):
    """What durations are learned for. Fusion gives unrelated pipelines one prefix."""

    prefix: str
    functions: tuple[str, ...] = ()  # "name:code" of each hybrid function inside


ANYWHERE = Hardware("cpu", "any")  # a plain task does the same work on every worker


def size_class(nbytes: float) -> int:
    """0 up to 1 kB, and one more for each doubling."""
    return (int(nbytes) >> 10).bit_length()


class Point:
    """Recent durations at one size class: how long a task kept others from its slot."""

    def __init__(self, nbytes: float) -> None:
        self.nbytes = nbytes
        self.warm: deque[float] = deque(maxlen=WINDOW)
        self.first_calls: deque[float] = deque(maxlen=WINDOW)  # these may include compilation
        self.kernel = 0.0  # seconds of those in which GPU bodies ran
        self.delay = 0.0  # further seconds that overlap with other tasks, such as a download's
        self.output = 0.0  # bytes of the result
        self.best = float("inf")
        self.at = 0.0  # the busy clock at the last sample
        self._seconds: float | None = None

    def add(self, nbytes: float, seconds: float, first_call: bool) -> None:
        self.nbytes += (nbytes - self.nbytes) / 4
        (self.first_calls if first_call else self.warm).append(seconds)
        self._seconds = None

    def add_details(self, kernel: float, delay: float, output: float) -> None:
        # The first calls' compilation should not linger.
        weight = 1 if len(self.warm) <= 1 else 1 / 4
        self.kernel += (kernel - self.kernel) * weight
        self.delay += (delay - self.delay) * weight
        self.output += (output - self.output) * weight

    @property
    def seconds(self) -> float:
        if self._seconds is None:
            if len(self.warm) >= 3:
                ceiling = 2 * median(self.warm)
                self._seconds = sum(min(s, ceiling) for s in self.warm) / len(self.warm)
                self.best = min(self.best, self._seconds)
            else:
                firsts = [median(self.first_calls)] if self.first_calls else []
                self._seconds = min([*self.warm, *firsts])
        return self._seconds


class Curve:
    """One signature's durations on one class of device."""

    def __init__(self) -> None:
        self.points: dict[int, Point] = {}
        self.setup: float | None = None
        self.overflows: dict[int, tuple[int, float]] = {}  # size class: GPU OOMs in a row, and when
        self.tasks = 0

    @property
    def busy_seconds(self) -> float:
        """About how long its tasks have taken in all."""
        return self.tasks * max((point.seconds for point in self.points.values()), default=0.0)

    def knows(self, size: int) -> bool:
        return bool(self.points) and min(self.points) - REACH <= size <= max(self.points) + REACH

    def predict(self, nbytes: float) -> float | None:
        """The measured duration at that size, or else a fixed plus a proportional cost."""
        size = size_class(nbytes)
        if point := self.points.get(size):
            return point.seconds
        if not self.points:
            return None
        below = [s for s in self.points if s < size]
        above = [s for s in self.points if s > size]
        ends = (max(below), min(above)) if below and above else (min(self.points), max(self.points))
        low, high = self.points[ends[0]], self.points[ends[1]]
        if high.nbytes <= low.nbytes:
            # One size cannot tell the two costs apart, so go half way.
            return low.seconds * (max(nbytes, 1024) / max(low.nbytes, 1024)) ** 0.5
        slope = (high.seconds - low.seconds) / (high.nbytes - low.nbytes)
        near = low if size < ends[1] else high
        if not (below and above):
            slope = min(max(slope, 0.0), near.seconds / max(near.nbytes, 1))
        return near.seconds + slope * (nbytes - near.nbytes)

    def nearest(self, nbytes: float) -> Point | None:
        size = size_class(nbytes)
        return self.points.get(min(self.points, key=lambda s: abs(s - size), default=size))

    def overflowed(self, nbytes: float, clock: float) -> None:
        size = size_class(nbytes)
        self.overflows[size] = self.overflows.get(size, (0, clock))[0] + 1, clock

    def too_large(self, size: int, clock: float) -> bool:
        """Whether the GPU's memory is expected to run out."""
        return any(
            failed <= size and times >= OOM_TIMES and clock - at < OOM_MEMORY
            for failed, (times, at) in self.overflows.items()
        )


class Durations:
    """The curves of the signatures used most recently."""

    def __init__(self) -> None:
        self.curves: OrderedDict[Signature, dict[Hardware, Curve]] = OrderedDict()
        self.changed: set[tuple[Signature, Hardware]] = set()  # since the history last saved them

    def find(self, signature: Signature, hardware: Hardware) -> Curve | None:
        return self.curves.get(signature, {}).get(hardware if signature.functions else ANYWHERE)

    def curve(self, signature: Signature, hardware: Hardware) -> Curve:
        """The curve to write to."""
        if signature not in self.curves:
            self.curves[signature] = {}
            if len(self.curves) > MOST_SIGNATURES:
                oldest, curves = self.curves.popitem(last=False)
                self.changed.difference_update((oldest, h) for h in curves)
        self.curves.move_to_end(signature)
        if not signature.functions:
            hardware = ANYWHERE
        else:
            self.changed.add((signature, hardware))
        if hardware not in (curves := self.curves[signature]):
            curves[hardware] = Curve()
        return curves[hardware]

    def record(
        self,
        signature: Signature,
        hardware: Hardware,
        nbytes: float,
        seconds: float,
        *,
        first_call: bool = False,
        clock: float = 0.0,
    ) -> Point:
        curve = self.curve(signature, hardware)
        size = size_class(nbytes)
        point = curve.points.get(size) or curve.points.setdefault(size, Point(nbytes))
        point.add(nbytes, seconds, first_call)
        point.at = clock
        curve.tasks += 1
        curve.overflows.pop(size, None)
        return point

    def latest(self, signature: Signature) -> Point | None:
        """The measurements at the input size that was seen last."""
        curves: Iterable[Curve] = self.curves.get(signature, {}).values()
        points = (point for curve in curves for point in curve.points.values())
        return max(points, key=lambda point: point.at, default=None)

    def typical_size(self, signature: Signature) -> float:
        """A guess for tasks whose inputs do not exist yet."""
        return point.nbytes if (point := self.latest(signature)) else 0.0
