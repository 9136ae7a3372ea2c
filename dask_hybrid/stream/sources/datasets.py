"""Where a map-style Dataset gives the samples that it gives under PyTorch's ``DataLoader``.

A worker gets a copy in each epoch. The user's modules travel with it as a script does, so that it
sees their present settings. What no copy can stand for keeps the Dataset in the calling thread.
"""

from __future__ import annotations

import io
import mmap
import os
import sys
import sysconfig
import threading
from enum import IntEnum
from types import FunctionType, ModuleType
from typing import IO, Any

import cloudpickle
import numpy as np

from dask_hybrid.core.hashing.errors import describe_error, kind_of

_INSTALLED = tuple(map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
_LOCKS = {type(make()): make for make in (threading.Lock, threading.RLock)}
_registering = threading.Lock()


class Reach(IntEnum):
    """How far from the training loop a Dataset may run."""

    CALLING_THREAD = 0
    MACHINE = 1
    ANYWHERE = 2


def reach_of(dataset: Any) -> tuple[Reach, str]:
    """With the reason. It is pickled into nothing, since that meets all that it holds."""
    with open(os.devnull, "wb") as nothing:
        pickler = DatasetPickler(nothing, is_trial=True)
        try:
            pickler.dump(dataset)
        except Exception as error:
            return Reach.CALLING_THREAD, f"it cannot be copied ({describe_error(error)})"
    return (Reach.MACHINE, "it holds a memory map") if pickler.maps else (Reach.ANYWHERE, "")


class DatasetPickler(cloudpickle.Pickler):
    """`maps` says whether it has named a memory map by its file. A trial leaves out all arrays."""

    def __init__(self, file: IO[bytes], *, is_trial: bool = False) -> None:
        super().__init__(file, protocol=5)
        self.maps, self._is_trial = False, is_trial
        self._registered: list[ModuleType] = []

    def dump(self, value: Any) -> None:
        with _registering:
            try:
                super().dump(value)
            finally:
                while self._registered:
                    cloudpickle.unregister_pickle_by_value(self._registered.pop())

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | FunctionType | ModuleType):
            is_module = isinstance(value, ModuleType)
            self._send_whole(value if is_module else sys.modules.get(value.__module__))
        elif type(value) in _LOCKS:
            return _LOCKS[type(value)], ()
        elif _is_bound_to_process(value):
            raise TypeError(f"it holds a {kind_of(value)}")
        elif isinstance(value, np.ndarray) and (mapped := _map_behind(value)) is not None:
            self.maps = True
            start = mapped.offset + value.ctypes.data - mapped.ctypes.data
            mode = "r" if mapped.mode == "r" else "r+"
            layout = value.shape, value.dtype, start, value.strides
            return _map_again, (mapped.filename, mode, isinstance(value, np.memmap), layout)
        elif self._is_trial and _is_numbers(value):
            return int, ()
        return super().reducer_override(value)

    def _send_whole(self, module: Any) -> None:
        path, name = getattr(module, "__file__", None) or "", getattr(module, "__name__", "")
        is_users = path.endswith(".py") and not path.startswith(_INSTALLED)
        is_new = name not in cloudpickle.list_registry_pickle_by_value()
        if is_users and is_new and name.partition(".")[0] != "dask_hybrid":
            cloudpickle.register_pickle_by_value(module)
            self._registered.append(module)


def _is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _is_numbers(value: Any) -> bool:
    return _is_tensor(value) or (isinstance(value, np.ndarray) and not value.dtype.hasobject)


def _is_bound_to_process(value: Any) -> bool:
    """Pickling would make a copy of these, which is not the same."""
    if _is_tensor(value):
        return not value.is_cpu or value.is_shared()
    if isinstance(value, threading.Condition):  # of a queue or an event that a thread serves
        return True
    is_file = isinstance(value, io.IOBase) and not isinstance(value, io.BytesIO | io.StringIO)
    return is_file and value is not sys.stdout and value is not sys.stderr


def _map_behind(array: np.ndarray) -> np.memmap[Any, Any] | None:
    """The memory map of which it is a view. It raises for one that no other process can open."""
    owner: Any = array
    while (base := getattr(owner, "base", getattr(owner, "obj", None))) is not None:
        if isinstance(base, mmap.mmap):
            if getattr(owner, "mode", "c") == "c" or not os.path.exists(owner.filename or ""):
                raise TypeError("it holds a private memory map")
            return owner
        owner = base
    return None


def _map_again(path: str, mode: Any, is_memmap: bool, layout: tuple[Any, ...]) -> Any:
    shape, dtype, start, strides = layout
    whole = np.memmap(path, mode=mode)
    array = np.ndarray(shape, dtype, whole, start, strides)
    if is_memmap:
        (array := array.view(np.memmap)).__array_finalize__(whole)  # for its `filename` and `flush`
    return array
