"""Users' own device data, as opposed to the results that the worker plugin keeps on the device.

A task that is given such data must run on a GPU worker, and the data can move only to one.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from importlib.util import find_spec
from itertools import islice
from typing import Any, NoReturn

from distributed.protocol import cuda_serialize, dask_serialize

from dask_hybrid.devices import libraries

_DEVICE_PACKAGES = ("cupy", "cupyx", "cudf", "cuml", "cugraph", "rmm", "pylibcudf", "dask_cuda")


def is_device_data(kind: type, key: Any, data: Mapping[Any, Any]) -> bool:
    """Whether ``data[key]``, which is of type `kind`, lives on the GPU."""
    # The type is enough for most; reading the value might bring it back from disk.
    return _is_device_type(kind) or (
        _may_wrap(kind) and key in data and _lives_on_device(data[key], depth=3)
    )


def register_serializers() -> None:
    """Let device data travel, by pickle, where Dask's own serializers would fail.

    Dask's for CuPy imports RMM or Numba, and its for tensors calls ``numpy()``. Pickle goes through
    the host too, and needs nothing registered where the data arrives.
    """
    if "cupy" in sys.modules and not (find_spec("rmm") or find_spec("numba")):
        for family in (dask_serialize, cuda_serialize):
            for package in ("cupy", "cupyx"):
                family.register_lazy(package, _nothing)
    if (torch := sys.modules.get("torch")) is not None:
        usual = dask_serialize.dispatch(torch.Tensor)
        if getattr(usual, "__module__", None) != __name__:
            dask_serialize.register(torch.Tensor, lambda t: _decline() if t.is_cuda else usual(t))


def _nothing() -> None:
    pass


def _decline() -> NoReturn:
    raise NotImplementedError  # Dask goes on to its next serializer


def _package(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def _is_device_type(kind: type) -> bool:
    # Every tensor has the attribute, on whichever device.
    is_array = hasattr(kind, "__cuda_array_interface__") and not hasattr(kind, "is_cuda")
    return is_array or _package(kind) in _DEVICE_PACKAGES


def _may_wrap(kind: type) -> bool:
    return bool(libraries.imported()) and (
        issubclass(kind, tuple | list | dict)
        or is_dataclass(kind)
        or any(_package(base) in ("torch", "xarray") for base in kind.__mro__)
    )


def _lives_on_device(value: Any, depth: int) -> bool:
    """A glance, as it runs on the event loop: a long list is judged by its first items."""
    if _is_device_type(type(value)) or libraries.on_device(value):
        return True
    if isinstance(value, _class("torch.nn", "Module")):
        value = list(islice(value.parameters(), 16))
    elif is_dataclass(type(value)):
        value = [getattr(value, field.name, None) for field in fields(value)]
    elif isinstance(value, _class("xarray", "Dataset")):
        value = [variable._data for variable in value.variables.values()]
    elif isinstance(value, _class("xarray", "DataArray")):
        value = [value.variable._data]
    elif isinstance(value, dict):
        value = list(islice(value.values(), 16))
    elif not isinstance(value, tuple | list):
        return False
    return depth > 0 and any(_lives_on_device(part, depth - 1) for part in value[:16])


def _class(module: str, name: str) -> Any:
    """For isinstance, without importing anything."""
    return getattr(sys.modules.get(module), name, ())
