"""A strict stand-in for CuPy, which computes with NumPy.

Its rules follow CuPy 15's source:

- ``ndarray.__array__`` raises TypeError (cupy/_core/core.pyx).
- A NumPy array among a kernel's operands raises TypeError, and so does a list; NumPy scalars pass
  (``__array_ufunc__``, and cupy/_core/_kernel.pyx). An index may be a NumPy array.
- NumPy's functions dispatch to it, and reductions give 0-d device arrays.
- Converting to a Python number and pickling download the array.
- Only booleans and numbers can be uploaded (cupy/_core/_dtype.pyx).
- ``OutOfMemoryError`` is a MemoryError (cupy/cuda/memory.pyx).
- Each thread has its own stack of current streams (cupy/cuda/stream.pyx).

It is more generous than CuPy in one way: it has all of NumPy's functions, and as
``cupyx.scipy.ndimage`` all of SciPy's filters.

``with installed() as gpu`` makes it ``cupy`` in this process; `install` does so for good.
"""

import sys
import threading
import time
from contextlib import contextmanager
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

import numpy as np

from dask_hybrid.devices.current import local_gpu


class Ledger:
    """What the device was asked to do, and how it answers."""

    def __init__(self, bandwidth=None, capacity=None, broken=False):
        self.bandwidth = bandwidth  # bytes a second that transfers are charged at
        self.capacity = capacity  # the largest array that fits, in bytes
        self.broken = broken
        self.uploads, self.downloads = [], []  # the bytes of each
        self.frees = 0
        self.synchronized = []

    def transfer(self, log, nbytes):
        log.append(nbytes)
        if self.bandwidth:
            time.sleep(nbytes / self.bandwidth)


ledger = Ledger()
_thread = threading.local()


class OutOfMemoryError(MemoryError):
    def __init__(self, size, total=0, limit=0):
        super().__init__(f"Out of memory allocating {size:,} bytes")


class CUDARuntimeError(RuntimeError):
    pass


def _unwrap(value):
    if isinstance(value, ndarray):
        return value._host
    if isinstance(value, np.ndarray):
        raise TypeError(f"Unsupported type {type(value)}")
    if isinstance(value, list | tuple):
        return type(value)(map(_unwrap, value))
    return {k: _unwrap(v) for k, v in value.items()} if isinstance(value, dict) else value


def _index(index):
    if isinstance(index, tuple):
        return tuple(map(_index, index))
    return index._host if isinstance(index, ndarray) else index


def _wrap(value):
    if isinstance(value, np.ndarray | np.generic):
        return ndarray(np.asarray(value))
    return type(value)(map(_wrap, value)) if type(value) in (list, tuple) else value


def _kernel(function):
    return lambda *args, **kwargs: _wrap(function(*_unwrap(args), **_unwrap(kwargs)))


class ndarray(np.lib.mixins.NDArrayOperatorsMixin):
    __module__ = "cupy"
    __array_priority__ = 100

    def __init__(self, host):
        if ledger.broken:
            raise CUDARuntimeError("cudaErrorNoDevice: no CUDA-capable device is detected")
        if host.dtype.char not in "?bhilqBHILQefdFD":
            raise ValueError(f"Unsupported dtype {host.dtype}")
        if ledger.capacity is not None and host.nbytes > ledger.capacity:
            raise OutOfMemoryError(host.nbytes)
        self._host = host

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed; use .get()")

    def __array_ufunc__(self, ufunc, method, *inputs, **kwargs):
        if any(isinstance(operand, list | tuple) for operand in inputs):
            return NotImplemented
        return _kernel(getattr(ufunc, method))(*inputs, **kwargs)

    def __array_function__(self, func, types, args, kwargs):
        return _kernel(func)(*args, **kwargs)

    @property
    def __cuda_array_interface__(self):
        raise NotImplementedError("there is no device pointer")  # Dask then pickles it

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        value = getattr(self._host, name)
        return _kernel(value) if callable(value) else _wrap(value)

    def __getitem__(self, index):
        return _wrap(self._host[_index(index)])

    def __setitem__(self, index, value):
        self._host[_index(index)] = _unwrap(value)

    def __iter__(self):
        return (self[i] for i in range(len(self)))

    def __len__(self):
        return len(self._host)

    def __bool__(self):
        return bool(self.get())

    def __int__(self):
        return int(self.get())

    def __float__(self):
        return float(self.get())

    def __reduce__(self):
        return asarray, (self.get(),)

    def get(self):
        ledger.transfer(ledger.downloads, self._host.nbytes)
        return self._host.copy()


def asarray(value, dtype=None):
    if isinstance(value, ndarray):
        return value if dtype is None else value.astype(dtype)
    array = ndarray(np.array(value, dtype=dtype))
    ledger.transfer(ledger.uploads, array.nbytes)
    return array


class Stream:
    def __init__(self, null=False, non_blocking=False):
        self.ptr = 0 if null else id(self)

    def __enter__(self):
        vars(_thread).setdefault("streams", []).append(self)
        return self

    def __exit__(self, *exc_info):
        _thread.streams.pop()

    def synchronize(self):
        ledger.synchronized.append(self.ptr)


def _free_all_blocks():
    ledger.frees += 1


def _module(name, like):
    """A module whose functions are those of the module named `like`, on device arrays."""

    def lookup(attribute):
        if attribute.startswith("__"):
            raise AttributeError(attribute)
        value = getattr(import_module(like), attribute)
        if isinstance(value, ModuleType):
            return _module(f"{name}.{attribute}", value.__name__)
        return _kernel(value) if callable(value) and not isinstance(value, type) else value

    module = ModuleType(name)
    vars(module).update(__spec__=ModuleSpec(name, None), __getattr__=lookup)
    return module


_MODULES = {
    "cupy": "numpy",
    "cupyx": "scipy",
    "cupyx.scipy": "scipy",
    "cupyx.scipy.ndimage": "scipy.ndimage",
}


def install(**behaviour):
    """Become ``cupy`` in this process; the `Ledger`, made from `behaviour`."""
    global ledger
    ledger = Ledger(**behaviour)
    for name, like in _MODULES.items():
        sys.modules[name] = _module(name, like)
        if "." in name:
            parent, _, child = name.rpartition(".")
            vars(sys.modules[parent]).update({child: sys.modules[name], "__path__": []})
    cupy = sys.modules["cupy"]
    vars(cupy).update(
        __version__="15.0.0",
        ndarray=ndarray,
        array=asarray,
        asarray=asarray,
        asnumpy=lambda a: a.get() if isinstance(a, ndarray) else np.asarray(a),
        get_array_module=lambda *xs: cupy if any(isinstance(x, ndarray) for x in xs) else np,
        get_default_memory_pool=lambda: SimpleNamespace(free_all_blocks=_free_all_blocks),
        cuda=SimpleNamespace(
            Stream=Stream,
            get_current_stream=lambda: (getattr(_thread, "streams", 0) or [Stream(null=True)])[-1],
            memory=SimpleNamespace(OutOfMemoryError=OutOfMemoryError),
            runtime=SimpleNamespace(
                getDevice=lambda: 0,
                getDeviceProperties=lambda device: {"name": b"stand-in GPU"},
                deviceSynchronize=lambda: None,
            ),
        ),
    )
    return ledger


@contextmanager
def installed(**behaviour):
    real = {name: sys.modules[name] for name in _MODULES if name in sys.modules}
    local_gpu.cache_clear()
    try:
        yield install(**behaviour)
    finally:
        for name in _MODULES:
            del sys.modules[name]
        sys.modules.update(real)
        local_gpu.cache_clear()
