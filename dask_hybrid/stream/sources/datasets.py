"""Where a map-style Dataset gives the samples that it gives under PyTorch's ``DataLoader``.

The choice of an executor asks before each epoch. A Dataset is looked at by pickling it into
nothing, since that meets all that it holds.
"""

from __future__ import annotations

import io
import mmap
import os
import stat
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from enum import IntEnum
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from dask_hybrid.core.graph.walking import names_in
from dask_hybrid.core.hashing.errors import describe_error, kind_of
from dask_hybrid.stream.stages.seeding import process_id
from dask_hybrid.stream.stages.stage import PipelineStage

_INSTALLED = tuple(map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
_NOTHING = int, ()


class Reach(IntEnum):
    """How far from the training loop a Dataset may run."""

    CALLING_THREAD = 0
    FORK = 1  # which has the memory maps too, and opens each file anew
    ANYWHERE = 2


class Inspection(NamedTuple):
    """`settings` are the globals and class attributes that its code names, each with its owner."""

    reach: Reach
    reason: str
    settings: list[tuple[Any, str, Any]]


def inspect_dataset(dataset: Any) -> Inspection:
    with open(os.devnull, "wb") as nothing:
        inspector = _Inspector(nothing)
        try:
            inspector.dump(dataset)
            settings = list(_settings_of(inspector.code))
            inspector.dump(settings)
        except Exception as error:
            reason = f"it holds what cannot be copied ({describe_error(error)})"
            return Inspection(Reach.CALLING_THREAD, reason, [])
    return Inspection(inspector.reach, inspector.reason, settings)


def with_settings(stage: PipelineStage) -> PipelineStage:
    """`stage`, for processes that are no forks of this one."""
    if (dataset := stage.options.dataset) is None:
        return stage
    return replace(stage, settings=TravellingSettings(inspect_dataset(dataset).settings))


class TravellingSettings(NamedTuple):
    """Unpickling this sets them in another process, which has imported their modules afresh."""

    settings: list[tuple[Any, str, Any]]

    def __reduce__(self) -> tuple[Any, ...]:
        return _set, (self.settings, process_id())


def _set(settings: list[tuple[Any, str, Any]], origin: tuple[str, int]) -> None:
    for owner, name, value in settings if process_id() != origin else ():
        setattr(owner, name, value)


def is_read_only_file(descriptor: int) -> bool:
    import fcntl

    mode = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
    return mode == os.O_RDONLY and stat.S_ISREG(os.fstat(descriptor).st_mode)


class _Inspector(cloudpickle.Pickler):
    """`code` is the user's classes and functions that it has met."""

    def __init__(self, file: Any) -> None:
        super().__init__(file)
        self.reach, self.reason = Reach.ANYWHERE, ""
        self.code: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | FunctionType) and _is_importable_users(value.__module__):
            self.code.append(value)
        if (reach := _reach_of(value)) is None:
            return super().reducer_override(value)
        if reach < self.reach:
            self.reach, self.reason = reach, f"it holds a {kind_of(value)}"
        return _NOTHING


def _reach_of(value: Any) -> Reach | None:
    """None if only its parts can tell."""
    home = type(value).__module__
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        while (base := getattr(value, "base", getattr(value, "obj", None))) is not None:
            value = base
        return Reach.FORK if isinstance(value, mmap.mmap) else Reach.ANYWHERE
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        return Reach.ANYWHERE if value.is_cpu else Reach.CALLING_THREAD
    if isinstance(value, io.BytesIO | io.StringIO) or value is sys.stdout or value is sys.stderr:
        return Reach.ANYWHERE
    if isinstance(value, io.IOBase):
        with suppress(OSError, ValueError):  # It is closed, or has no descriptor.
            if is_read_only_file(value.fileno()):
                return Reach.FORK
        return Reach.CALLING_THREAD
    shared = ("_thread", "mmap", "multiprocessing.sharedctypes", "multiprocessing.synchronize")
    return Reach.FORK if home in shared else None


def _is_importable_users(module: str) -> bool:
    """Whether a worker would import it, and it is no library. A script's code travels whole."""
    path = getattr(sys.modules.get(module), "__file__", None)
    is_ours = module.partition(".")[0] in ("__main__", "__mp_main__", "dask_hybrid")
    return bool(path) and not (is_ours or str(path).startswith(_INSTALLED))


def _settings_of(code: list[Any]) -> Iterator[tuple[Any, str, Any]]:
    """The data in modules and classes that is named on the way from a sample's lookup."""
    owners = {base: None for each in code if isinstance(each, type) for base in each.__mro__}
    names = {"__getitem__", "__call__", "forward"}
    functions = [each for each in code if isinstance(each, FunctionType)]
    seen: set[tuple[Any, str]] = set()
    while True:
        for function in functions:
            owners[sys.modules.get(function.__module__)] = None  # type: ignore[index]
            names.update(names_in(function.__code__))
        functions = []
        found = {
            (owner, name)
            for owner in owners
            if owner and _is_importable_users(getattr(owner, "__module__", owner.__name__))
            for name in names & vars(owner).keys()
        }
        if not (found := found - seen):
            return
        seen |= found
        for owner, name in found:
            value = vars(owner)[name]
            value = getattr(value, "fget", getattr(value, "__func__", value))
            if isinstance(value, FunctionType):
                functions += [value] * _is_importable_users(value.__module__)
            elif isinstance(value, ModuleType | type):
                owners[value] = None  # type: ignore[index]
            elif not (name.startswith("__") or hasattr(type(value), "__get__")):
                is_local = "<locals>" in getattr(owner, "__qualname__", "")  # It travels whole.
                yield from [(owner, name, value)] * (not is_local)
