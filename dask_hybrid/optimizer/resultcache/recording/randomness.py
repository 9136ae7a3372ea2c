"""Seeing that a step depends on chance, although it is not declared random.

A global generator's state also moves when another thread draws, such as the training loop's or
that of a later step. So a draw counts only if it is seen in the thread that runs the step. The
hooks see those from Python's and NumPy's generators. This module sees PyTorch's, and those from a
generator that the step holds or was given.
"""

from __future__ import annotations

import pickle
import random
import re
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType, SimpleNamespace
from typing import Any

import numpy as np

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

    def __init__(self, lock: Any, report: Callable[[], None]) -> None:
        self.acquire, self.release, self._report = lock.acquire, lock.release, report

    def __enter__(self) -> None:
        self._report()
        self.acquire()

    def __exit__(self, *exc_info: object) -> None:
        self.release()


_reporting: list[Any] = []  # the bit generator whose lock was replaced


def report_numpy_draws(report: Callable[[], None]) -> None:
    """From now on, call `report` in each thread that draws from ``np.random``.

    Replacing the module's functions would miss SciPy and scikit-learn, which hold the generator.
    """
    generator: Any = np.random.mtrand._rand
    bits = generator._bit_generator
    if _reporting and _reporting[0] is bits:
        return
    _reporting[:] = [bits]
    state = np.random.get_state(legacy=False)
    # The generator takes its lock from the bit generator that it is given, and keeps that lock.
    stand_in = SimpleNamespace(capsule=bits.capsule, lock=_ReportingLock(bits.lock, report))
    np.random.set_bit_generator(stand_in)  # type: ignore[attr-defined, arg-type]
    generator._bit_generator = bits
    if state["has_gauss"]:  # the second of a pair of normal draws, which was just dropped
        np.random.set_state(state)


class TorchDraws:
    """Tells which steps draw from PyTorch's global generators, in one recording."""

    def __init__(self, report: Callable[[], None]) -> None:
        self._report = report
        self._traced: set[Any] = set()  # the steps whose last traced call drew nothing

    @contextmanager
    def watching(self, step: Any, is_loading: Callable[[], bool]) -> Iterator[None]:
        """Report if the call of `step` inside draws, other than to load a model."""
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
            tracer = _Tracer(self._report)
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
            self._report()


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
