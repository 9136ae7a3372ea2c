"""Seeding the generators, other than `dh.rng()`, that the user's functions draw from.

Those are the global ones of NumPy, `random` and PyTorch, and any that a function holds. A worker
gets a copy of the latter in every epoch, which would otherwise repeat its draws. Stages call this
before each sample.
"""

from __future__ import annotations

import hashlib
import os
import random
import socket
import struct
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import lru_cache
from importlib import import_module
from itertools import islice
from numbers import Integral
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from dask_hybrid.core.graph.walking import (
    BREADTH,
    TaskWalker,
    held_by,
    is_users,
    reachable_from,
    start_of,
)
from dask_hybrid.devices.current import current_worker
from dask_hybrid.optimizer.pipeline.callees import PurityScanner
from dask_hybrid.optimizer.pipeline.ops import Op
from dask_hybrid.stream.datasets import is_written_by_user

_SEEDS = struct.Struct("<IIQ")
_DEPTH = 12
_ENTRY_POINTS = ("__getitem__", "__getitems__", "__call__", "forward")  # of Datasets and transforms
_NOT_SEARCHED = ("distributed", "logging", "threading")
_TILING = "dask_hybrid.stream.sources.aligned"
_HOST = socket.gethostname()
_borrowing = threading.RLock()


def process_id() -> tuple[str, int]:
    return _HOST, os.getpid()


@contextmanager
def global_generators_borrowed(consumer: tuple[str, int]) -> Iterator[bool]:
    """Says whether a task may seed them: if it shares its process with no consumer or task."""
    worker = current_worker()
    if process_id() == consumer or (worker and worker.state.nthreads > 1):
        yield False
    else:
        with global_generators_restored():
            yield True


@contextmanager
def global_generators_restored() -> Iterator[None]:
    """Undo whatever is drawn from the global generators, or seeded into them, inside."""
    torch = sys.modules.get("torch")
    numpy_state, python_state = np.random.get_state(legacy=False), random.getstate()
    torch_state = torch and torch.get_rng_state()
    try:
        yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)
        if torch:
            torch.set_rng_state(torch_state)


def seed_global_generators(path: tuple[int, ...]) -> None:
    # The three are the same algorithm, so one seed would give them related draws.
    numpy_seed, torch_seed, python_seed = _SEEDS.unpack(_hash(path))
    np.random.seed(numpy_seed)
    random.seed(python_seed)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(torch_seed)


def seed_generators(generators: Iterable[Any], path: tuple[int, ...]) -> None:
    for number, generator in enumerate(generators):
        seed = int.from_bytes(_hash((*path, number))[:8])
        if isinstance(generator, np.random.BitGenerator):
            # Unlike `state`, this has the seed from which `spawn` makes further generators.
            generator.__setstate__(type(generator)(seed).__getstate__())  # type: ignore[attr-defined]
        elif isinstance(generator, np.random.RandomState):
            kind = getattr(np.random, generator.get_state(legacy=False)["bit_generator"])
            generator.set_state(kind(seed).state)
        elif isinstance(generator, random.Random):
            generator.seed(seed)
        else:
            generator.manual_seed(seed)


@contextmanager
def tasks_seeded(tasks: Sequence[Any], path: tuple[int, ...], *, isolated: bool) -> Iterator[None]:
    """Seed what the user's functions in `tasks` draw from. Dask's random arrays keep theirs."""
    generators = generators_held_by(drawing_functions_in(tasks))
    with borrowed([] if isolated else generators):
        seed_generators(generators, path)
        if isolated:
            seed_global_generators(path)
        yield


def drawing_functions_in(tasks: Sequence[Any]) -> list[Any]:
    callees = _DrawScanner().scan(*tasks)
    return [*callees.unknown, *(step for step in callees.steps if step.random)]


class _DrawScanner(PurityScanner):
    """Skips our functions that make tiles, whose search would cost more than a small tile."""

    def visit(self, item: Any, depth: int) -> None:
        if not (type(item) is FunctionType and item.__globals__.get("__name__") == _TILING):
            super().visit(item, depth)


def may_draw(op: Op) -> bool:
    return not op.trusted or any(step.random for step in op.inner)


def generators_held_by(functions: Iterable[Any]) -> list[Any]:
    """The generators in the attributes, closures, arguments and globals of `functions`."""
    return _GeneratorFinder(functions).generators


def own_seed_of(functions: Iterable[Any], others: Iterable[int] | None) -> int:
    """One number for `others` and for the seeds that `functions` hold, or 0 if there are none."""
    finder = _GeneratorFinder(functions)
    numbers = (
        *(_loan_of(each).users_draw for each in finder.generators),
        *finder.seeds,
        *(others or ()),
    )
    return int.from_bytes(_hash(numbers)[:8]) if numbers else 0


@dataclass
class _Loan:
    """Streams draw from the user's own generator where they run in the user's process."""

    users_draw: int = 0  # its next draw, as the user last left it
    streams_draw: int | None = None  # and as a stream did
    borrowers: int = 0


@contextmanager
def borrowed(generators: Sequence[Any]) -> Iterator[None]:
    """What is seeded or drawn inside does not count as the user's own seed."""
    with _borrowing:
        loans = list(map(_loan_of, generators))
        for loan in loans:
            loan.borrowers += 1
    try:
        yield
    finally:
        with _borrowing:
            for loan, generator in zip(loans, generators, strict=True):
                loan.streams_draw, loan.borrowers = _next_draw(generator), loan.borrowers - 1


def _loan_of(generator: Any) -> _Loan:
    with _borrowing:
        loan = _loans(generator)
        if not loan.borrowers and (draw := _next_draw(generator)) != loan.streams_draw:
            loan.users_draw = loan.streams_draw = draw
        return loan


_loans = lru_cache(maxsize=1024)(lambda _: _Loan())  # NumPy's generators take no weak reference.


def _next_draw(generator: Any) -> int:
    """It leaves `generator` as it is."""
    if isinstance(generator, np.random.BitGenerator):
        return int(deepcopy(generator).random_raw())
    if isinstance(generator, np.random.RandomState | random.Random):
        return int(deepcopy(generator).random() * 2**53)
    return generator.initial_seed()


class _GeneratorFinder(TaskWalker):
    """`seeds` tell apart the objects that draw from the global generators, or make one later."""

    def __init__(self, functions: Iterable[Any]) -> None:
        self.generators: list[Any] = []
        self.seeds: list[int] = []
        torch = sys.modules.get("torch")
        # The owners of `np.random.rand` and `random.random` are the global generators.
        owners = [
            getattr(function, "__self__", None) for function in (np.random.rand, random.random)
        ]
        self._seen = {id(each): each for each in (*owners, torch and torch.default_generator)}
        self._classes: list[tuple[type, bool]] = []  # and whether it was met itself
        self.walk(functions, _DEPTH)
        # Last, since a generator's seed depends on its place among them.
        for cls, is_named in self._classes:
            self.walk(_members_of(cls, is_named=is_named), _DEPTH)

    def visit_items(self, items: Iterable[Any], depth: int) -> None:
        """Goes on through a long container while it finds some, as in a `ConcatDataset`."""
        found = len(self.generators)
        self.walk(start_of(items), depth)
        rest = iter(list(items)[BREADTH:] if found < len(self.generators) else ())
        while found < len(self.generators):
            found = len(self.generators)
            self.walk(islice(rest, BREADTH), depth)

    def visit(self, item: Any, depth: int) -> None:
        if not depth or id(item) in self._seen or isinstance(item, ModuleType):
            return
        self._seen[id(item)] = item
        is_class = isinstance(item, type)
        if (met := (item if is_class else type(item), is_class)) not in self._classes:
            self._classes.append(met)
        if isinstance(item, np.random.Generator):
            self.visit(item.bit_generator, depth)
        elif _is_generator(item):
            self.generators.append(item)
        elif not is_class and not type(item).__module__.startswith(_NOT_SEARCHED):
            self.seeds += _seeds_in(getattr(item, "__dict__", {}))
            self.walk(_parts_of(item), depth - 1)


def _seeds_in(attributes: Mapping[Any, Any], depth: int = 1) -> Iterator[int]:
    """The numbers that are named so, and the start of a ``Subset``'s indices."""
    for name in start_of(attributes):
        value: Any = attributes.get(name)
        if "seed" in str(name) and issubclass(type(value), Integral):  # `__class__` may raise
            yield int(value)
        elif name == "indices" and isinstance(value, list | range | np.ndarray):
            yield from (int(each) for each in value[:BREADTH] if isinstance(each, Integral))
        elif type(value) is dict and depth:
            yield from _seeds_in(value, depth - 1)


def _is_generator(item: Any) -> bool:
    torch = sys.modules.get("torch")
    kinds = np.random.BitGenerator, np.random.RandomState, random.Random
    is_one = isinstance(item, (*kinds, torch.Generator) if torch else kinds)
    return is_one and not isinstance(item, random.SystemRandom)


def _parts_of(item: Any) -> list[Any]:
    if isinstance(item, FunctionType) and is_users(item.__module__):
        _import_torch_if_named(item)
    parts = [*held_by(item), *getattr(item, "__dict__", {}).values()]  # `held_by` stops early.
    if callable(item):
        parts += [getattr(item, "__self__", None), *reachable_from(item)]
    for base in type(item).__mro__:  # A method may call those that it overrides.
        for method in map(vars(base).get, _ENTRY_POINTS):
            if isinstance(method, FunctionType):
                parts += reachable_from(MethodType(method, item))
    return parts


def _members_of(cls: type, *, is_named: bool) -> Iterator[Any]:
    """Those that the user wrote. Of an object that exists, ``__init__`` has run already."""
    for base in filter(is_written_by_user, cls.__mro__):
        for name, member in vars(base).copy().items():
            if isinstance(member, property):
                yield member.fget
            elif is_named or name != "__init__":
                yield member.__func__ if isinstance(member, classmethod | staticmethod) else member


def _import_torch_if_named(function: FunctionType) -> None:
    """Were the function's own ``import torch`` the first, its first draw would be unseeded."""
    if "torch" in function.__code__.co_names:
        with suppress(ImportError):
            import_module("torch")


def _hash(path: tuple[int, ...]) -> bytes:
    return hashlib.blake2b(repr(path).encode(), digest_size=_SEEDS.size).digest()
