"""``arrays="cudf"``: pandas objects become cuDF objects."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from dask_hybrid.devices.libraries.base import Launch, Library
from dask_hybrid.devices.libraries.cupy import CuPy


class CuDF(Library):
    name = "cudf"
    keeps_kind = True  # a collection of cuDF partitions must stay one

    def probe(self) -> str:
        # Importing cuDF would replace CuPy's allocator, also for those who never use cuDF.
        return CuPy().probe()

    @contextmanager
    def stream(self) -> Iterator[None]:
        yield
        self.synchronize()

    def synchronize(self) -> None:
        import cupy  # cuDF requires it

        cupy.cuda.runtime.deviceSynchronize()  # cuDF's Python interface takes no stream

    @contextmanager
    def launching(self, stream: Any) -> Iterator[Launch]:
        with self.stream():
            yield Launch()

    def can_upload(self, value: Any) -> bool:
        import pandas as pd

        return isinstance(value, pd.DataFrame | pd.Series | pd.Index)

    def to_device(self, value: Any) -> Any:
        import cudf

        return cudf.from_pandas(value) if self.can_upload(value) else value

    def to_host(self, value: Any, *, pinned: bool = False) -> Any:
        return value.to_pandas() if self.on_device(value) else value

    def on_device(self, value: Any) -> bool:
        cudf = self.imported()
        kinds = ("DataFrame", "Series", "Index", "MultiIndex")
        return isinstance(value, tuple(getattr(cudf, kind, ()) for kind in kinds))

    def nbytes(self, value: Any) -> int:
        usage = value.memory_usage()
        return int(usage.sum() if hasattr(usage, "sum") else usage)

    def can_keep(self, value: Any) -> bool:
        return self.on_device(value)

    def available_bytes(self) -> int:
        return CuPy().available_bytes()
