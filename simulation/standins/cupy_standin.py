"""A stand-in for CuPy whose copies and kernels take a GPU's time, for benchmarks.

It computes with NumPy, so it says nothing of CuPy's values: the ``gpu`` tests check those on the
real CuPy. Like CuPy, it refuses to mix its arrays with NumPy's or to convert them unasked.
Arithmetic takes no time on the device; `launch` stands for a kernel that does.

``with installed() as gpu`` makes it ``cupy`` in this process; `install` does so for good.
"""

import sys
from contextlib import contextmanager, nullcontext
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

import numpy as np

from dask_hybrid.devices.current import local_gpu
from simulation.standins import device
from simulation.standins.device import CUDARuntimeError, OutOfMemoryError


def launch(seconds, *inputs):
    """Queue a kernel that reads `inputs` and takes `seconds`, and return at once."""
    device.gpu.enqueue("kernel", seconds, [array._memory.written for array in inputs])


class _Memory:
    """One allocation, which an array shares with its views."""

    def __init__(self, host):
        device.gpu.allocate(self, host.nbytes)
        self.host = host
        self.written = 0.0


def _map(function, value):
    if isinstance(value, list | tuple):
        parts = [_map(function, part) for part in value]
        return value._make(parts) if hasattr(value, "_make") else type(value)(parts)
    if isinstance(value, dict):
        return {name: _map(function, part) for name, part in value.items()}
    return function(value)


def _kernel(function, host_indices=False):
    """`function` of NumPy arrays, as a function of device arrays."""

    def call(*args, **kwargs):
        inputs, outputs = [], []

        def unwrap(value):
            if isinstance(value, ndarray):
                inputs.append(value._memory)
                return value._host
            if isinstance(value, np.ndarray) and not host_indices:
                raise TypeError(f"Unsupported type {type(value)}")
            return value

        def wrap(value):
            if not isinstance(value, np.ndarray | np.generic):
                return value
            viewed = (memory for memory in inputs if np.may_share_memory(value, memory.host))
            outputs.append(ndarray(np.asarray(value), next(viewed, None)))
            return outputs[-1]

        kwargs.pop("like", None)
        result = _map(wrap, function(*_map(unwrap, args), **_map(unwrap, kwargs)))
        written = [array._memory for array in outputs if array._memory not in inputs]
        if kwargs.get("out") is not None:
            written = [array._memory for array in outputs]
        elif function is np.ndarray.__setitem__:
            written = inputs[:1]
        if written:  # making a view runs nothing
            done = device.gpu.enqueue("kernel", 0, [memory.written for memory in inputs])
            for memory in written:
                memory.written = done
        return result

    return call


class ndarray(np.lib.mixins.NDArrayOperatorsMixin):
    __module__ = "cupy"
    __array_priority__ = 100

    def __init__(self, host, memory=None):
        if host.dtype.char not in "?bhilqBHILQefdFD":
            raise ValueError(f"Unsupported dtype {host.dtype}")
        self._host = host
        self._memory = memory or _Memory(host)

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed; use .get()")

    def __array_ufunc__(self, ufunc, method, *inputs, **kwargs):
        return _kernel(getattr(ufunc, method))(*inputs, **kwargs)

    def __array_function__(self, func, types, args, kwargs):
        if not all(issubclass(kind, ndarray | np.ndarray) for kind in types):
            return NotImplemented
        return _kernel(func)(*args, **kwargs)

    @property
    def __cuda_array_interface__(self):
        raise NotImplementedError("there is no device pointer")

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        value = getattr(self._host, name)
        if not callable(value):
            return ndarray(value, self._memory) if isinstance(value, np.ndarray) else value
        method = getattr(np.ndarray, name)
        return lambda *args, **kwargs: _kernel(method)(self, *args, **kwargs)

    def __getitem__(self, index):
        return _kernel(np.ndarray.__getitem__, host_indices=True)(self, index)

    def __setitem__(self, index, value):
        if isinstance(value, np.ndarray):
            raise TypeError(f"Unsupported type {type(value)}")
        _kernel(np.ndarray.__setitem__, host_indices=True)(self, index, value)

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

    def get(self, stream=None, order="C", out=None, blocking=True):
        device.gpu.download(self._host.nbytes, self._memory.written, out is not None)
        if out is None:
            return self._host.copy()
        out[...] = self._host
        return out

    def set(self, host):
        self._memory.written = device.gpu.upload(host.nbytes)
        self._host[...] = host


def asarray(value, dtype=None, order=None, *, blocking=False):
    if isinstance(value, ndarray):
        return value if dtype is None else value.astype(dtype)
    array = ndarray(np.array(value, dtype=dtype))
    array._memory.written = device.gpu.upload(array.nbytes)
    if blocking:
        device.current_stream().synchronize()
    return array


def asnumpy(value):
    return value.get() if isinstance(value, ndarray) else np.asarray(value)


def get_array_module(*values):
    return sys.modules["cupy"] if any(isinstance(value, ndarray) for value in values) else np


class MemoryHook:
    def __enter__(self):
        device.thread.hooks.append(self)
        return self

    def __exit__(self, *exc_info):
        device.thread.hooks.remove(self)


class MemoryPool:
    def set_limit(self, size=0):
        device.gpu.limit = size

    def get_limit(self):
        return device.gpu.limit

    def used_bytes(self):
        return device.gpu.used

    total_bytes = used_bytes

    def free_bytes(self):
        return 0

    def free_all_blocks(self):
        pass


def _mem_info():
    device.gpu.check()
    return int(device.gpu.capacity - device.gpu.used), int(device.gpu.capacity)


def _module(name, like):
    """A module whose functions are those of the module named `like`, on device arrays."""

    def lookup(attribute):
        if attribute.startswith("__"):
            raise AttributeError(attribute)
        value = getattr(import_module(like), attribute)
        if isinstance(value, ModuleType):
            return _module(f"{name}.{attribute}", value.__name__)
        if callable(value) and not isinstance(value, type):
            return _kernel(value)
        return value

    module = ModuleType(name)
    vars(module).update(__spec__=ModuleSpec(name, None), __getattr__=lookup)
    return module


_MODULES = {
    "cupy": "numpy",
    **{f"cupy.{name}": f"numpy.{name}" for name in ("fft", "lib", "lib.stride_tricks", "linalg")},
    "cupyx": "scipy",
    "cupyx.scipy": "scipy",
    **{
        f"cupyx.scipy.{name}": f"scipy.{name}"
        for name in ("fft", "linalg", "ndimage", "signal", "special")
    },
}


def install(**behaviour):
    """Become ``cupy`` in this process; the `device.Device`, made from `behaviour`."""
    for name, like in _MODULES.items():
        sys.modules[name] = _module(name, like)
        if "." in name:
            parent, _, child = name.rpartition(".")
            vars(sys.modules[parent]).update({child: sys.modules[name], "__path__": []})
    vars(sys.modules["cupyx"]).update(empty_pinned=np.empty, errstate=lambda **_: nullcontext())
    vars(sys.modules["cupy"]).update(
        __version__="14.2.0",
        ndarray=ndarray,
        array=asarray,
        asarray=asarray,
        asnumpy=asnumpy,
        get_array_module=get_array_module,
        get_default_memory_pool=MemoryPool,
        get_default_pinned_memory_pool=MemoryPool,
        cuda=SimpleNamespace(
            Event=device.Event,
            get_elapsed_time=device.Event.elapsed_time,
            MemoryHook=MemoryHook,
            Stream=device.Stream,
            get_current_stream=device.current_stream,
            is_available=lambda: not device.gpu.fault,
            memory=SimpleNamespace(OutOfMemoryError=OutOfMemoryError),
            runtime=SimpleNamespace(
                CUDARuntimeError=CUDARuntimeError,
                getDevice=lambda: 0,
                getDeviceCount=lambda: int(not device.gpu.fault),
                getDeviceProperties=lambda number: {"name": b"stand-in GPU"},
                memGetInfo=_mem_info,
                deviceSynchronize=lambda: device.gpu.synchronize(),
            ),
        ),
    )
    return device.reset(**behaviour)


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
