"""Running a hybrid function's body on a device: moving its arguments there, and its result on.

`functions.hybrid` chooses the body and deals with its errors.
"""

from __future__ import annotations

import io
import pickle
import random
import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from types import FunctionType, ModuleType
from typing import Any, TypeVar

import numpy as np

from dask_hybrid.core.graph.fused import Subgraph
from dask_hybrid.core.graph.protocols import TakesDeviceArrays
from dask_hybrid.devices import libraries
from dask_hybrid.devices.arrays import DeviceArray, downloaded, map_device_arrays
from dask_hybrid.devices.containers import SCALARS, convert, holds, is_lazy, leaves, package_of
from dask_hybrid.devices.current import current_worker, entered, note, running, worker_device
from dask_hybrid.devices.gpu import DeviceCall, RunningTask
from dask_hybrid.devices.libraries import Library, is_instance, is_numeric

T = TypeVar("T")
Body = Callable[..., Any]
Arguments = tuple[tuple[Any, ...], dict[str, Any]]

LARGEST_PICKLE = 2**20  # bytes of arguments that are worth pickling before every call
_too_large: set[str] = set()  # the code of the functions that have succeeded with more


def keep_on_device(func: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call `func`, leaving the results of its hybrid calls on the GPU until it returns."""
    if running.resident or worker_device(current_worker()).pool != "gpu":
        return func(*args, **kwargs)
    with entered(None, resident=True):
        return to_host(func(*args, **kwargs))


class DeviceSubgraph(Subgraph, TakesDeviceArrays):
    """Hybrid calls that the optimizer joined in one task, so that their results stay on the GPU."""

    def __call__(self, *arguments: Any) -> Any:
        # The partitions of a cuDF collection are on the device, and must stay there.
        if "cudf" in map(package_of, arguments):
            return super().__call__(*arguments)
        return keep_on_device(super().__call__, *arguments)


def to_host(value: Any) -> Any:
    """`value` with no device data in it."""
    if not (libraries.imported() or running.resident):
        return value
    return convert(value, _download, drain=running.resident)


def _download(leaf: Any) -> Any:
    if type(leaf) is DeviceArray:
        return leaf.to_host()
    return next((lib.to_host(leaf) for lib in libraries.imported() if lib.on_device(leaf)), leaf)


def on_host(call: Callable[[], T]) -> T:
    """The result of users' code that is no GPU body, from a thread that may run such code."""
    return running.task.on_host(call) if running.task and not running.pool else call()


def run(
    body: Body, arguments: Arguments, library: Library, pool: str, device: str, *, stateful: bool
) -> Any:
    """Call a CPU body, or a GPU body from within another, with `library`'s arrays on `device`.

    A `stateful` one may return a buffer that it will reuse.
    """
    if running.library is library and running.device == device:
        result = _call(body, _adopt(arguments, library, device), library, pool, device)
        return _adopt(result, library, device)
    keeps_kind = library.keeps_kind and holds(arguments, library.on_device)
    if running.library is not None and running.device == "cuda":
        running.library.synchronize()  # the caller's kernels may still be writing the arguments
    # It might as well have run on a GPU, where it gets copies and its result is copied.
    is_placed = not running.pool and current_worker() is not None
    if is_placed:
        arguments = convert(arguments, partial(_own_copy, library=library))

    def call() -> Any:
        with library.like_the_host() if device == "cuda" else nullcontext():
            result = _call(body, _adopt(arguments, library, device), library, pool, device)
            if library.name and (device == "cuda" or library.converts_on_cpu):
                result = convert(result, lambda x: _download(library.to_host(x)), drain=True)
        if library.name and is_placed and stateful:
            return convert(result, partial(_own_copy, library=library))
        return result

    result = on_host(call)
    if library.name is None:
        return result
    return convert(result, library.to_device, drain=True) if keeps_kind else _for_caller(result)


class BodyCall(DeviceCall):
    """One call of a GPU body, which may take several attempts. `load_body` runs any setup."""

    is_users_code = True

    def __init__(
        self, load_body: Callable[[], Body], arguments: Arguments, library: Library, code: str
    ) -> None:
        self.task = RunningTask.here()
        self.library, self.storage = library, self.task.gpu.storage_for(library)
        self.kind, self._load_body = code, load_body
        self._args, self._kwargs = arguments
        self._lazy: list[int] = []  # the positions of a bag's partitions, which are read once here
        if library.name is not None:
            self._lazy = [i for i, arg in enumerate(self._args) if is_lazy(arg)]
        if self._lazy:
            self._args = on_host(lambda: tuple(list(a) if is_lazy(a) else a for a in arguments[0]))
        self.given = leaves((self._args, self._kwargs))
        self.operands = [leaf for leaf in self.given if self._is_moved(leaf)]
        self._has_own_data = any(map(library.on_device, self.given))
        self._witness: _Witness | None = None

    def _is_moved(self, leaf: Any) -> bool:
        if type(leaf) is DeviceArray:
            is_array = leaf.library.has_arrays and self.storage.has_arrays
            return is_array or leaf.library is self.storage
        return self.storage.can_upload(leaf)

    def arguments(self) -> Arguments:
        """As they were given, with lazy partitions that are yet to be read."""
        args = tuple(iter(arg) if i in self._lazy else arg for i, arg in enumerate(self._args))
        return args, self._kwargs

    def result(self) -> Any:
        """It stays on the device if the caller takes `DeviceArray`s."""
        result = self.launch()
        if self._witness and self._witness.nbytes > LARGEST_PICKLE:
            _too_large.add(str(self.kind))
        is_fed = self.operands or self._has_own_data or self.task.gpu.emulated
        note(gpu_calls=1, fed_calls=int(bool(is_fed) or self.library.name is None))
        if self.library.name is None:
            return result
        if running.resident:  # with no dimensions it is a NumPy scalar, also for a later body
            return map_device_arrays(result, lambda x: x if x.ndim else x.to_host())
        return _for_caller(downloaded(result))

    def can_repeat(self) -> bool:
        return self._witness is None or self._witness.restore()

    def load(self) -> None:
        self._body = self._load_body()

    def prepare(self, frugal: bool) -> Callable[[], Any]:
        uploads = {}
        if self.storage.has_arrays and not frugal:
            arrays = (x for x in self.operands if type(x) is DeviceArray or is_numeric(x))
            uploads = {id(array): self.task.upload(self.storage, array) for array in arrays}
        given, copied = self.task.on_thread(partial(self._own_arguments, uploads))
        return partial(self._call, given, copied, uploads, [], frugal)

    def _own_arguments(self, uploads: dict[int, DeviceArray]) -> tuple[Arguments, Any]:
        """Copies, and the event that ends them if another thread may run the body.

        They are from the thread's stream, whose pool knows when they are free to be reused.
        """
        library, storage, gpu = self.library, self.storage, self.task.gpu

        def own(leaf: Any) -> Any:
            there = uploads.get(id(leaf), leaf)
            if type(there) is DeviceArray and there.library is storage:
                return storage.copy(there.array)
            if library.name is not None and not library.on_device(leaf):
                leaf = _download(leaf)  # another library may have it on the device
            if storage.can_upload(leaf) and not gpu.emulated:
                return gpu.link.upload(storage, leaf, aside=False)
            return _own_copy(leaf, library)

        self._watch_shared_arguments()
        with storage.like_the_host():
            given = convert(self.arguments(), own, drain=library.name is not None)
        copied = storage.mark() if self.task.overlaps else None
        return _adopt(given, library, "cpu") if gpu.emulated else given, copied

    def _watch_shared_arguments(self) -> None:
        copied = {id(leaf) for leaf in self.given if _is_copied(leaf, self.library)}
        values = (*self._args, *self._kwargs.values())
        shared = [v for v in values if type(v) not in SCALARS and id(v) not in copied]
        if shared and self._witness is None:
            self._witness = _Witness(shared, copied, is_blind=self.kind in _too_large)

    def _call(
        self, given: Arguments, copied: Any, uploads: dict[int, Any], held: list[Any], frugal: bool
    ) -> Any:
        library, storage, gpu = self.library, self.storage, self.task.gpu
        if copied is not None:
            copied.synchronize()
        uploads.clear()
        with storage.like_the_host():
            result = _call(self._body, given, library, "gpu", "cpu" if gpu.emulated else "cuda")
        held.append(result)  # it may be from a stream that would not wait for our copy
        if library.name is None:
            return result
        if library.keeps_kind and self._has_own_data:
            return convert(result, library.to_device, drain=True)
        stays = not (frugal or holds(result, is_lazy))

        def hand_on(leaf: Any) -> Any:
            if gpu.emulated:
                leaf = library.to_host(leaf)
            if stays and storage.can_keep(leaf):
                # A copy, since the body may write into it again if it is a buffer of its setup.
                return DeviceArray(storage.copy(leaf), storage, gpu.link)
            if library.on_device(leaf):
                library.wait()
                return gpu.link.download(library, leaf)
            return _download(library.to_host(leaf))

        return convert(result, hand_on, drain=True)


class _Witness(pickle.Pickler):
    """Knows, by their pickle, what the arguments of which a body gets no copy were before it ran.

    `copied` are the ids of what it need not look at. One that `is_blind` vouches for nothing.
    """

    def __init__(self, shared: list[Any], copied: set[int], is_blind: bool) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, pickle.HIGHEST_PROTOCOL)
        self._shared, self._copied = shared, copied
        self._generators: dict[int, tuple[Any, Any]] = {}
        self._before = None if is_blind else self._pickled()
        self.nbytes = len(self._before or b"")

    def restore(self) -> bool:
        """Wind random generators back; whether all else is as it was."""
        for generator, state in self._generators.values():
            generator.__setstate__(state)
        return self._before is not None and self._pickled() == self._before

    def persistent_id(self, value: Any) -> int | None:
        if isinstance(value, np.random.BitGenerator | np.random.RandomState | random.Random):
            self._generators.setdefault(id(value), (value, value.__getstate__()))
        elif not (id(value) in self._copied or isinstance(value, FunctionType | ModuleType | type)):
            return None
        return id(value)

    def reducer_override(self, value: Any) -> Any:
        if is_instance(value, "xarray", "Variable", "Dataset"):
            _ = value.attrs, value.encoding  # made when first read, which would seem a change
        return NotImplemented

    def _pickled(self) -> bytes | None:
        try:
            self.dump(self._shared)
            return self._file.getvalue()
        except Exception:  # such as a generator, or an open file
            return None
        finally:
            self.clear_memo()
            self._file.truncate(self._file.seek(0))


def _is_copied(leaf: Any, library: Library) -> bool:
    """Whether a body gets a copy of `leaf`. Under ``arrays=None``, a mapped file stays that."""
    if isinstance(leaf, np.ndarray):
        return library.name is not None or not isinstance(leaf, np.memmap)
    is_data = type(leaf) is DeviceArray or is_instance(leaf, "pandas", "DataFrame", "Series")
    return is_data or library.on_device(leaf) or library.can_upload(leaf)


def _own_copy(leaf: Any, library: Library) -> Any:
    """`leaf` for a body that may write into it: an array in C order, as on the device."""
    if type(leaf) is DeviceArray:
        leaf = leaf.to_host()
    if library.name is not None and is_lazy(leaf):
        return map(partial(convert, leaf=partial(_own_copy, library=library)), leaf)
    if not _is_copied(leaf, library):
        return leaf
    if isinstance(leaf, np.ndarray):
        return np.array(leaf, order="C") if is_numeric(leaf) else leaf.copy()
    if is_instance(leaf, "pandas", "DataFrame", "Series"):
        return leaf.copy(deep=sys.modules["pandas"].__version__ < "3")  # which copies on write
    return library.duplicate(leaf)


def _call(body: Body, arguments: Arguments, library: Library, pool: str, device: str) -> Any:
    args, kwargs = arguments
    with entered(device, pool, library):
        result = body(*args, **kwargs)
        if library.name is not None and (pool == "gpu" or library.converts_on_cpu):
            return convert(result, lambda leaf: leaf, drain=True)  # a generator must run in here
        return result


def _for_caller(result: Any) -> Any:
    """A host result in the form that the calling body, if any, expects."""
    if running.library is None:
        return result
    return _adopt(result, running.library, str(running.device))


def _adopt(value: Any, library: Library, device: str) -> Any:
    """`value` with its arrays as a body of `library` on `device` expects them."""

    def on_device(leaf: Any) -> Any:
        return leaf if library.on_device(leaf) else library.to_device(_download(leaf))

    if library.name is None:
        return value
    if device == "cuda":
        return convert(value, on_device, drain=True)
    if library.converts_on_cpu:
        return convert(value, lambda leaf: library.for_cpu(_download(leaf)), drain=True)
    return to_host(value) if running.resident or libraries.active() else value
