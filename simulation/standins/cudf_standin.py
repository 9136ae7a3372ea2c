"""A strict stand-in for cuDF, which computes with pandas. It needs the stand-in for CuPy.

Its rules follow cuDF 26.10's source:

- ``from_pandas`` takes frames, series and indexes, and raises TypeError for the rest
  (cudf/core/dataframe.py).
- ``__array__`` raises TypeError (cudf/core/frame.py), and so does iterating over a series
  (cudf/core/mixins/notiterable.py).
- A column of float16, or of objects of mixed types, is refused (cudf/core/column/column.py).
- ``values`` is a CuPy array; ``to_pandas`` is the way to the host.
- Unless ``mode.pandas_compatible`` is set, NaN is null, with which a comparison is null and selects
  no row (cudf/core/column/numerical.py), and a join has an order of its own (cudf/core/join).

It is stricter than cuDF in one way: it takes no pandas object as an operand.
"""

import operator
import sys
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType

import pandas as pd

from simulation.standins import cupy_standin, device

_options = {"mode.pandas_compatible": False}


def _unwrap(value):
    if isinstance(value, pd.DataFrame | pd.Series | pd.Index):
        raise TypeError(f"unsupported operand {type(value)}")
    return value._host if isinstance(value, _Frame) else value


def _wrap(value):
    kinds = {pd.DataFrame: DataFrame, pd.Series: Series, pd.Index: Index}
    return next((ours(value) for kind, ours in kinds.items() if isinstance(value, kind)), value)


def _kernel(function):
    return lambda *args, **kwargs: _wrap(
        function(*map(_unwrap, args), **{name: _unwrap(v) for name, v in kwargs.items()})
    )


class _Frame:
    def __init__(self, host):
        self._host = host

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a host NumPy array is not allowed")

    def __iter__(self):
        raise TypeError(f"{type(self).__name__} object is not iterable")

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        value = getattr(self._host, name)
        return _kernel(value) if callable(value) else _wrap(value)

    def __len__(self):
        return len(self._host)

    @property
    def values(self):
        return cupy_standin.asarray(self._host.to_numpy())

    def to_pandas(self):
        return self._host.copy()


for _name in ("add", "sub", "mul", "truediv", "gt", "lt", "getitem", "setitem"):
    setattr(_Frame, f"__{_name}__", _kernel(getattr(operator, _name)))


class DataFrame(_Frame):
    def __iter__(self):
        return iter(self._host.columns)

    def merge(self, other, **options):
        joined = self._host.merge(other._host, **options)
        return _wrap(joined if _options["mode.pandas_compatible"] else joined[::-1])


class Series(_Frame):
    def __ne__(self, other):
        is_valid = self._host.notna() | _options["mode.pandas_compatible"]
        return _wrap((self._host != other) & is_valid)


class Index(_Frame):
    pass


def from_pandas(value):
    if not isinstance(value, pd.DataFrame | pd.Series | pd.Index):
        raise TypeError(f"from_pandas unsupported for object of type {type(value).__name__}")
    table = pd.DataFrame(value)
    for _, column in table.items():
        if column.dtype == "float16":
            raise TypeError("Unsupported type float16")
        if column.dtype == object and pd.api.types.infer_dtype(column).startswith("mixed"):
            raise TypeError("Cannot convert a column of mixed types")
    result = _wrap(value.copy())
    try:
        device.gpu.allocate(result, table.memory_usage().sum())
    except MemoryError:
        raise MemoryError("std::bad_alloc: out_of_memory: cudaErrorMemoryAllocation") from None
    return result


@contextmanager
def installed():
    real = sys.modules.get("cudf")
    cudf = sys.modules["cudf"] = ModuleType("cudf")
    vars(cudf).update(
        __spec__=ModuleSpec("cudf", None),
        DataFrame=DataFrame,
        Series=Series,
        Index=Index,
        from_pandas=from_pandas,
        get_option=_options.__getitem__,
        set_option=_options.__setitem__,
    )
    try:
        yield cudf
    finally:
        del sys.modules["cudf"]
        if real is not None:
            sys.modules["cudf"] = real
