"""Seeing that a step depends on chance, although it is not declared random.

A global generator's state also moves when another thread draws, such as the training loop's or
that of a later step. So a draw from NumPy's or PyTorch's counts only if it is seen in the
step's thread, and one from Python's only if the step's code could have made it.
"""

from __future__ import annotations

import pickle
import random
import re
import secrets
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import FrameType, SimpleNamespace
from typing import Any

import numpy as np

from dask_hybrid.functions.observing import observer

_TORCH_DRAWS = re.compile(
    r"rand|normal|uniform|bernoulli|multinomial|poisson|dropout|binomial|exponential|cauchy"
    r"|geometric|_standard_gamma|_sample_dirichlet|rrelu"
)
_MOST_EVENTS = 5000  # calls and returns that are traced in a step, which takes a few milliseconds


def is_generator(value: Any) -> bool:
    kinds = random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator
    is_torchs = (type(value).__module__, type(value).__name__) == ("torch._C", "Generator")
    return (isinstance(value, kinds) or is_torchs) and not isinstance(value, random.SystemRandom)


def states_of(generators: Sequence[Any]) -> list[bytes]:
    return [
        each.get_state().numpy().tobytes() if hasattr(each, "manual_seed") else pickle.dumps(each)
        for each in generators
    ]


class _ReportingLock:
    """Stands in for the lock that NumPy's global generator takes for every draw."""

    def __init__(self, lock: Any) -> None:
        self.acquire, self.release = lock.acquire, lock.release

    def __enter__(self) -> None:
        if (recording := observer.get()) is not None:
            recording.note_draw("NumPy's global generator")
        self.acquire()

    def __exit__(self, *exc_info: object) -> None:
        self.release()


_reporting: list[Any] = []  # the bit generator whose lock was replaced


def _entropy(bits: int) -> int:
    """Stands in for the source from which NumPy seeds a generator."""
    recording: Any = observer.get()
    if recording is not None and (caller := sys._getframe(1)):
        # A RandomState asks even if it has a seed, and so does a generator that is being copied.
        held = recording.mentions.reach.callables
        is_legacy = "RandomState" in caller.f_code.co_names or any(
            each is np.random.RandomState for each in held
        )
        may_be_seeded = is_legacy or caller.f_globals.get("__name__") == "numpy.random._pickle"
        recording.note_draw("a generator that has no seed", may_be_seeded=may_be_seeded)
    return secrets.randbits(bits)


def listen_to_numpy() -> None:
    """From now on, NumPy tells a thread's recording of draws. No public name or value changes."""
    np.random.bit_generator.randbits = _entropy  # type: ignore[attr-defined]
    generator: Any = np.random.mtrand._rand
    bits = generator._bit_generator
    if _reporting and _reporting[0] is bits:
        return
    _reporting[:] = [bits]
    state = np.random.get_state(legacy=False)
    # The generator takes its lock from the bit generator that it is given, and keeps that lock.
    stand_in = SimpleNamespace(capsule=bits.capsule, lock=_ReportingLock(bits.lock))
    np.random.set_bit_generator(stand_in)  # type: ignore[attr-defined, arg-type]
    generator._bit_generator = bits
    if state["has_gauss"]:  # the second of a pair of normal draws, which was just dropped
        np.random.set_state(state)


class GlobalDraws:
    """Tells which steps draw from the global generators, in one recording.

    `report` takes the generator's name. `pythons` says whether the code can reach that one.
    """

    def __init__(self, report: Callable[[str], None], *, pythons: bool) -> None:
        self._report, self._pythons = report, pythons
        self._traced: set[Any] = set()  # the steps whose last traced call drew nothing

    @contextmanager
    def watching(self, step: Any, is_loading: Callable[[], bool]) -> Iterator[None]:
        """Report if the call of `step` inside draws, other than to load a model."""
        before = self._pythons and random.getstate()
        with self._watching_torch(step, is_loading):
            yield
        if before and random.getstate() != before and not is_loading():
            self._report("Python's global generator")

    @contextmanager
    def _watching_torch(self, step: Any, is_loading: Callable[[], bool]) -> Iterator[None]:
        report = partial(self._report, "PyTorch's global generator")
        if not hasattr(sys.modules.get("torch"), "get_rng_state"):
            yield
            return
        before, alone = _torch_state(), threading.active_count() == 1
        if alone or step in self._traced:
            yield
            is_ours = alone
            if not alone and _torch_state() != before:
                self._traced.discard(step)  # Tracing its next call will tell.
        elif sys.getprofile() is None:
            tracer = _Tracer(report)
            sys.setprofile(tracer)
            try:
                yield
            finally:
                sys.setprofile(None)
            is_ours = tracer.gave_up and tracer.saw_torch
            if not is_ours:
                self._traced.add(step)
        else:  # The user is profiling.
            yield
            is_ours = True
        if is_ours and _torch_state() != before and not is_loading():
            report()


class _Tracer:
    """A profile function that reports when one of PyTorch's random operations moves the state."""

    def __init__(self, report: Callable[[], None]) -> None:
        self.gave_up = self.saw_torch = False
        self._report, self._events = report, 0
        self._before: bytes | None = None

    def __call__(self, frame: FrameType, event: str, function: Any) -> None:
        self._events += 1
        if event == "c_call":
            module = function.__module__ or type(function.__self__).__module__
            if str(module).startswith("torch"):
                self.saw_torch = True
                if _TORCH_DRAWS.search(function.__name__):
                    self._before = _torch_state()
        elif event == "c_return" and self._before is not None:
            before, self._before = self._before, None
            if _torch_state() != before:
                self._report()
        elif self._events > _MOST_EVENTS and self._before is None:
            self.gave_up = True
            sys.setprofile(None)


def _torch_state() -> bytes:
    torch = sys.modules["torch"]
    on_gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    return b"".join(states_of([torch.default_generator, *on_gpus]))
