"""``arrays="cupy"``: NumPy arrays become CuPy arrays."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from dask_hybrid.devices.libraries.base import Library, is_numeric, native


class CuPy(Library):
    name = "cupy"

    def __init__(self) -> None:
        self._thread = threading.local()

    def probe(self) -> str:
        import cupy

        # Running a kernel also finds a missing compiler library, which importing does not.
        cupy.asnumpy(cupy.asarray([1.0]) + 1)
        model = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.runtime.getDevice())["name"]
        return model.decode() if isinstance(model, bytes) else model

    @contextmanager
    def stream(self) -> Iterator[None]:
        import cupy

        if not hasattr(self._thread, "stream"):
            # Blocking streams run beside each other, but wait for the default stream, on which
            # plain tasks may still be writing our inputs.
            self._thread.stream = cupy.cuda.Stream(non_blocking=False)
        with self._thread.stream:
            yield
            self._thread.stream.synchronize()

    def to_device(self, value: Any) -> Any:
        import cupy

        return cupy.asarray(native(value)) if is_numeric(value) else value

    def to_host(self, value: Any) -> Any:
        if not self.on_device(value):
            return value
        host = value.get()
        # CuPy's reductions give 0-d arrays where NumPy's give scalars.
        return host[()] if getattr(host, "ndim", None) == 0 else host

    def on_device(self, value: Any) -> bool:
        if isinstance(value, getattr(self.imported(), "ndarray", ())):
            return True
        return str(type(value).__module__).startswith("cupyx.scipy.sparse") and hasattr(
            value, "get"
        )

    def free(self) -> None:
        self.imported().get_default_memory_pool().free_all_blocks()
