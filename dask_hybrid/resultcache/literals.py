"""A guard over the arguments of a task that was fingerprinted when it was planned.

The graph holds the user's own lists and arrays, which may be changed in place before it runs.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from dask_hybrid._compat import DataNode, GraphNode, Task, TaskRef
from dask_hybrid.functions.step import wrappers
from dask_hybrid.resultcache.fingerprint import Unfingerprintable, fingerprint

_FIXED = frozenset({int, float, complex, bool, str, bytes, slice, range, type(None)})
# Objects of these packages stand for stored data, which has guards of its own.
_HANDLES = ("dask", "fsspec", "h5py", "pathlib", "pyarrow", "xarray.backends", "zarr")
_CHANGED = "an argument was changed in place after dh.optimize; optimize again"


class Literals:
    def __init__(self, values: Sequence[Any], verdict: str | None = None) -> None:
        self._values = values
        self._verdict = verdict
        self._digest = fingerprint(*values, files=False).digest if values else None

    @classmethod
    def of(cls, key: Hashable, task: GraphNode) -> Literals | None:
        """None if nothing in `task` can be changed by the user."""
        if isinstance(task, DataNode) and type(key) is tuple:
            # Dask made this partition, though a bag's elements are still the user's.
            values = list(_mutable(tuple(task.value))) if type(task.value) is list else []
        else:
            values = list(_mutable(task))
        return cls(values) if values else None

    def change(self) -> str | None:
        if not self._values:
            return self._verdict
        try:
            same = fingerprint(*self._values, files=False).digest == self._digest
        except Unfingerprintable:
            same = False
        return None if same else _CHANGED

    def __reduce__(self) -> tuple[Any, ...]:
        # The values travel with their task, as they are at this moment.
        return Literals, ((), self.change())


def _mutable(value: Any) -> Iterator[Any]:
    parts: Sequence[Any] = ()
    if isinstance(value, Task):
        parts = value.func, *value.args, *value.kwargs.values()
    elif isinstance(value, DataNode):
        parts = (value.value,)
    elif type(value) is tuple:
        parts = value
    elif callable(value) and not isinstance(value, GraphNode):
        partials = [each for each in wrappers(value) if type(each) is partial]
        parts = [part for each in partials for part in (*each.args, *each.keywords.values())]
    elif not (
        isinstance(value, GraphNode | TaskRef | np.generic | np.dtype)
        or type(value).__module__.startswith(_HANDLES)
    ):
        yield value
    for part in parts:
        if type(part) not in _FIXED:
            yield from _mutable(part)
