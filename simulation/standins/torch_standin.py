"""A strict stand-in for CUDA in a PyTorch that has none. Its tensors are real, on the CPU.

Its rules follow PyTorch 2.13's source:

- A CUDA tensor has no ``numpy()``, and does not mix with a CPU tensor that has dimensions.
- A side stream does not wait for the default stream, nor that for it (CUDAStream.cpp).
"""

from contextlib import ExitStack, contextmanager
from functools import partial
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from dask_hybrid.devices.current import local_gpu
from simulation.standins import device

_to = torch.Tensor.to


def _plain(tensor):
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.as_subclass(torch.Tensor)


class _Memory:
    def __init__(self, nbytes):
        try:
            device.gpu.allocate(self, nbytes)
        except device.OutOfMemoryError as error:
            raise torch.cuda.OutOfMemoryError(str(error)) from None
        self.written = 0.0


class CudaTensor(torch.Tensor):
    __module__ = "torch"
    is_cuda = True
    device = torch.device("cuda", 0)

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        inputs = [x for x in tensors if isinstance(x, cls)]
        if func is torch.Tensor.copy_ and not isinstance(args[0], cls):
            return args[0].copy_(args[1].cpu(pinned=True))
        with torch._C.DisableTorchFunctionSubclass():
            if any(x.ndim for x in tensors if not isinstance(x, cls)):
                raise RuntimeError("Expected all tensors to be on the same device")
            return tree_map_only(
                torch.Tensor, partial(_result, inputs), func(*args, **kwargs or {})
            )

    def cpu(self, pinned=False):
        device.gpu.download(self.nbytes, self.memory.written, pinned)
        return _plain(self).clone()

    def numpy(self, force=False):
        if not force:
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        return self.cpu().numpy(force=True)

    def __reduce_ex__(self, protocol):
        return _upload, (self.cpu(),)


def _result(inputs, tensor):
    address = tensor.untyped_storage().data_ptr()
    viewed = [x.memory for x in inputs if x.untyped_storage().data_ptr() == address]
    result = tensor.as_subclass(CudaTensor)
    result.memory = viewed[0] if viewed else _Memory(tensor.nbytes)
    if not viewed:
        written = [x.memory.written for x in inputs]
        result.memory.written = device.gpu.enqueue("kernel", 0, written)
    return result


def _upload(tensor):
    result = tensor.clone().as_subclass(CudaTensor)
    result.memory = _Memory(tensor.nbytes)
    result.memory.written = device.gpu.upload(tensor.nbytes)
    device.current_stream().synchronize()
    return result


def _move(tensor, *args, **kwargs):
    if not (args and str(args[0]).startswith("cuda")):
        return _to(tensor, *args, **kwargs)
    return tensor if tensor.is_cuda else _upload(tensor)


def _empty(*args, pin_memory=False, make=torch.empty, **kwargs):
    return make(*args, **kwargs)


@contextmanager
def installed(**behaviour):
    """Give PyTorch a GPU in this process; the `device.Device`, made from `behaviour`."""
    gpu = device.reset(**behaviour)
    cuda = {
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "get_device_name": lambda: "stand-in GPU",
        "Event": device.Event,
        "Stream": partial(device.Stream, non_blocking=True),
        "stream": lambda stream: stream,
        "synchronize": gpu.synchronize,
        "current_stream": device.current_stream,
        "empty_cache": lambda: None,
        "mem_get_info": lambda: (int(gpu.capacity - gpu.used), int(gpu.capacity)),
        "memory_allocated": lambda: gpu.used,
        "memory_reserved": lambda: gpu.used,
        "max_memory_allocated": lambda: gpu.peak,
    }
    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(torch.cuda, **cuda))
        stack.enter_context(mock.patch.object(torch.Tensor, "to", _move))
        stack.enter_context(mock.patch.object(torch, "empty", _empty))
        stack.callback(local_gpu.cache_clear)
        local_gpu.cache_clear()
        yield gpu
