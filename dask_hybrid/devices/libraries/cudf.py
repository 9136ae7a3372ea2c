"""``arrays="cudf"``: pandas objects become cuDF objects."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from dask_hybrid.devices.libraries.base import Library


class CuDF(Library):
    name = "cudf"

    def probe(self) -> str:
        import cudf

        cudf.Series([1.0]).to_pandas()
        return _runtime().getDeviceProperties(_runtime().getDevice())["name"].decode()

    @contextmanager
    def stream(self) -> Iterator[None]:
        # cuDF's Python interface takes no stream.
        yield
        _runtime().deviceSynchronize()

    def to_device(self, value: Any) -> Any:
        import cudf
        import pandas as pd

        is_pandas = isinstance(value, pd.DataFrame | pd.Series | pd.Index)
        return cudf.from_pandas(value) if is_pandas else value

    def to_host(self, value: Any) -> Any:
        return value.to_pandas() if self.on_device(value) else value

    def on_device(self, value: Any) -> bool:
        cudf = self.imported()
        kinds = ("DataFrame", "Series", "Index", "MultiIndex")
        return isinstance(value, tuple(getattr(cudf, kind, ()) for kind in kinds))


def _runtime() -> Any:
    import cupy  # cuDF requires it

    return cupy.cuda.runtime
