"""``arrays="torch"``: both bodies get tensors on their own device."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from dask_hybrid.devices.libraries.base import Library, is_numeric, native


class Torch(Library):
    name = "torch"
    converts_on_cpu = True

    def __init__(self) -> None:
        self._thread = threading.local()

    def probe(self) -> str:
        with suppress(PackageNotFoundError):
            if version("torch").endswith("+cpu"):  # spares an import of several seconds
                raise RuntimeError("this build of PyTorch has no CUDA")
        import torch

        if not torch.cuda.is_available():
            raise RuntimeError("torch.cuda.is_available() is false")
        return torch.cuda.get_device_name()

    @contextmanager
    def stream(self) -> Iterator[None]:
        import torch

        if not hasattr(self._thread, "stream"):
            self._thread.stream = torch.cuda.Stream()
        stream = self._thread.stream
        # Models and plain tasks write on the default stream, which ours does not wait for.
        stream.wait_stream(torch.cuda.default_stream())
        with torch.cuda.stream(stream):
            yield
            stream.synchronize()

    def to_device(self, value: Any) -> Any:
        value = self.for_cpu(value)
        return value.to("cuda") if self._is_tensor(value) else value

    def for_cpu(self, value: Any) -> Any:
        import torch

        if not is_numeric(value):
            return value
        # By name, as PyTorch knows only one of C's two names for a 64-bit integer.
        array = native(value).view(value.dtype.name)
        shareable = all(step >= 0 and step % array.itemsize == 0 for step in array.strides)
        return torch.from_numpy(array if shareable and array.flags.writeable else array.copy())

    def to_host(self, value: Any) -> Any:
        if not self._is_tensor(value):
            return value
        torch = self.imported()
        tensor = value.detach().cpu()
        if tensor.layout != torch.strided or tensor.is_quantized:
            return tensor
        if tensor.is_floating_point() and tensor.dtype not in (torch.float16, torch.float64):
            tensor = tensor.float()  # NumPy has no bfloat16 or float8; float32 holds them exactly
        elif tensor.dtype == torch.complex32:
            tensor = tensor.to(torch.complex64)
        return tensor.numpy(force=True)[()]

    def on_device(self, value: Any) -> bool:
        return self._is_tensor(value) and value.is_cuda

    def is_active(self) -> bool:
        # Another thread may be half way through importing it.
        return getattr(sys.modules.get("torch.cuda"), "is_initialized", bool)()

    def free(self) -> None:
        self.imported().cuda.empty_cache()

    def _is_tensor(self, value: Any) -> bool:
        return isinstance(value, getattr(self.imported(), "Tensor", ()))
