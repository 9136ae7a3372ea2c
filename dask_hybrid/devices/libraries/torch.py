"""``arrays="torch"``: both bodies get tensors on their own device."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from dask_hybrid.devices.libraries.base import Launch, Library, is_numeric, native, rmm_pool_bytes


class _TorchLaunch(Launch):
    def __init__(self, cuda: Any) -> None:
        self.start = cuda.Event(enable_timing=True)
        self.end = cuda.Event(enable_timing=True, blocking=True)  # to sleep, and not spin

    def wait(self) -> float:
        self.end.synchronize()
        return self.start.elapsed_time(self.end) / 1000


class Torch(Library):
    name = "torch"
    converts_on_cpu = True
    has_arrays = True

    def __init__(self) -> None:
        self._thread = threading.local()

    def probe(self) -> str:
        with suppress(PackageNotFoundError):
            if not self.imported() and version("torch").endswith("+cpu"):  # spares a slow import
                raise RuntimeError("this build of PyTorch has no CUDA")
        import torch

        if not torch.cuda.is_available():
            raise RuntimeError("torch.cuda.is_available() is false")
        return torch.cuda.get_device_name()

    def is_active(self) -> bool:
        # Another thread may be half way through importing it.
        return getattr(sys.modules.get("torch.cuda"), "is_initialized", bool)()

    @contextmanager
    def stream(self) -> Iterator[None]:
        import torch

        if not hasattr(self._thread, "stream"):
            self._thread.stream = torch.cuda.Stream()
        with torch.cuda.stream(self._thread.stream):
            try:
                yield
            finally:
                self._thread.stream.synchronize()

    def kernel_stream(self) -> Any:
        # A tensor's CUDA array interface names no stream, so a body that hands one to CuPy or
        # Numba is safe only on the default stream, which those wait for.
        import torch

        return torch.cuda.default_stream()

    def synchronize(self) -> None:
        self.imported().cuda.current_stream().synchronize()

    @contextmanager
    def launching(self, stream: Any) -> Iterator[Launch]:
        cuda = self.imported().cuda
        with cuda.stream(stream):
            launch = _TorchLaunch(cuda)
            launch.start.record(stream)
            try:
                yield launch
            except BaseException:
                stream.synchronize()
                raise
            launch.end.record(stream)

    def can_upload(self, value: Any) -> bool:
        return is_numeric(value) or (self._is_tensor(value) and not value.is_cuda)

    def to_device(self, value: Any) -> Any:
        if is_numeric(value):
            # PyTorch reuses pinned buffers, and only from those does a copy overlap with kernels.
            return self.for_cpu(value).pin_memory().to("cuda", non_blocking=True)
        return value.to("cuda") if self._is_tensor(value) else value

    def for_cpu(self, value: Any) -> Any:
        import torch

        if not is_numeric(value):
            return value
        # By name, as PyTorch knows only one of C's two names for a 64-bit integer.
        array = native(value).view(value.dtype.name)
        shareable = all(step >= 0 and step % array.itemsize == 0 for step in array.strides)
        return torch.from_numpy(array if shareable and array.flags.writeable else array.copy())

    def to_host(self, value: Any, *, pinned: bool = False) -> Any:
        if not self._is_tensor(value):
            return value
        tensor = value.detach()
        if not self._is_dense(tensor):
            return tensor.cpu()
        dtype = self._numpy_dtype(tensor)
        if pinned:
            buffer = self.imported().empty(tensor.shape, dtype=dtype, pin_memory=True)
            return buffer.copy_(tensor).numpy()
        array = tensor.cpu().to(dtype).numpy(force=True)
        return array if array.ndim else array[()]

    def on_device(self, value: Any) -> bool:
        return self._is_tensor(value) and value.is_cuda

    def nbytes(self, value: Any) -> int:
        return 0 if self._is_tensor(value) and not self._is_dense(value) else value.nbytes

    def can_keep(self, value: Any) -> bool:
        return self.on_device(value) and self._is_dense(value)

    def copy(self, value: Any) -> Any:
        layout = self.imported().contiguous_format
        return value.detach().to(self._numpy_dtype(value), copy=True, memory_format=layout)

    def is_contiguous(self, array: Any) -> bool:
        return array.is_contiguous()

    def index(self, array: Any, index: tuple[Any, ...]) -> Any:
        if not all(isinstance(part, slice) for part in index):
            return array[index]
        # Tensors have no negative strides, which Dask's reflected boundaries ask for.
        spans = [range(*part.indices(size)) for part, size in zip(index, array.shape, strict=False)]
        forward = [span if span.step > 0 else span[::-1] for span in spans]
        selected = array[tuple(slice(s.start, s.stop, s.step) if s else slice(0) for s in forward)]
        reversed_axes = [axis for axis, span in enumerate(spans) if span.step < 0]
        return selected.flip(reversed_axes) if reversed_axes else selected

    def concatenate(self, arrays: Sequence[Any], axis: int) -> Any:
        return self.imported().cat(list(arrays), axis)

    def transpose(self, array: Any, axes: Sequence[int]) -> Any:
        return array.permute(tuple(axes))

    def free(self) -> None:
        self.imported().cuda.empty_cache()

    def available_bytes(self) -> int:
        import torch

        cached = 0
        with suppress(RuntimeError):  # RMM's allocator keeps no statistics
            cached = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        return torch.cuda.mem_get_info()[0] + cached + rmm_pool_bytes()

    @contextmanager
    def watch_peak(self, report: Callable[[int], None]) -> Iterator[None]:
        # Resetting the peak would spoil the user's own statistics, so only a new high is seen.
        used, highest = self._statistics()
        yield
        if (new_highest := self._statistics()[1]) > highest:
            report(new_highest - used)

    def _statistics(self) -> tuple[int, int]:
        cuda = self.imported().cuda
        try:
            return cuda.memory_allocated(), cuda.max_memory_allocated()
        except RuntimeError:  # RMM's allocator keeps none
            return 0, 0

    def _is_tensor(self, value: Any) -> bool:
        return isinstance(value, getattr(self.imported(), "Tensor", ()))

    def _is_dense(self, tensor: Any) -> bool:
        return tensor.layout == self.imported().strided and not tensor.is_quantized

    def _numpy_dtype(self, tensor: Any) -> Any:
        """NumPy has no bfloat16, float8 or complex32. The wider types hold them exactly."""
        torch = self.imported()
        if tensor.is_floating_point() and tensor.dtype not in (torch.float16, torch.float64):
            return torch.float32
        return torch.complex64 if tensor.dtype == torch.complex32 else tensor.dtype
