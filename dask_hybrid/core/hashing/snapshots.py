"""Telling whether a long table has been edited since it was hashed, which Python does not report.

The hasher hashes such a table once in a run, and the result cache asks before each store. Hashing
a table of all the run's paths again each time would take far longer than comparing its objects.
"""

from __future__ import annotations

import datetime
import gc
import operator
import zlib
from collections.abc import Callable, Collection
from enum import Enum
from functools import partial
from itertools import chain
from pathlib import PurePath
from typing import Any

import numpy as np

from dask_hybrid.core.hashing import distributions, kind_of

CONTAINERS = (list, tuple, dict, set, frozenset)
_UNCHANGING = (str, bytes, int, float, type(None), type, PurePath, datetime.date, Enum, np.generic)


class Snapshot:
    """Of one table. It asks `is_as_hashed` the first time, and whenever `_comparison` fails."""

    def __init__(self, table: Any, is_as_hashed: Callable[[], bool]) -> None:
        self.length, self.is_outdated = len(table), False
        self.table, self._is_as_hashed = table, is_as_hashed
        self._looks_same: Callable[[], bool] = lambda: False

    def is_edited(self) -> bool:
        try:
            if not (self.is_outdated or self._looks_same()):
                looks_same = _comparison(self.table)  # first, as an edit may come at any time
                self.is_outdated |= not self._is_as_hashed()
                self._looks_same = looks_same
        except Exception:  # What was put in may refuse to be compared or hashed.
            self.is_outdated = True
        return self.is_outdated


def _comparison(table: Any) -> Callable[[], bool]:
    """A function that is True only while `table` holds what it holds now."""
    if kind_of(table).startswith("pandas."):
        return partial(table.equals, table.copy())
    parts: dict[int, Any] = {}
    level = [table]
    while kinds := {cls for cls in set(map(type, level)) if not issubclass(cls, _UNCHANGING)}:
        if not all(map(_is_transparent, kinds)):
            return lambda: False
        new = {id(each): each for each in level if type(each) in kinds and id(each) not in parts}
        parts |= new
        level = _reader(new.values())()
    read = _reader(list(parts.values()))
    arrays = [each for each in parts.values() if type(each) is np.ndarray]
    names = [dict.keys(each) for each in parts.values() if isinstance(each, dict)]
    before, keys, checksums = read(), list(chain(*names)), _checksums(arrays)

    def looks_same() -> bool:
        # Not by ==, for which 1 is 1.0, and a class may leave out any of its fields.
        is_same = len(now := read()) == len(before) and all(map(operator.is_, now, before))
        return is_same and list(chain(*names)) == keys and _checksums(arrays) == checksums

    return looks_same


def _reader(holders: Collection[Any]) -> Callable[[], list[Any]]:
    """A function that lists what they hold, but for keys that are strings."""
    arrays = [each for each in holders if type(each) is np.ndarray and each.dtype.hasobject]
    return lambda: gc.get_referents(*holders) + list(chain(*(a.flat for a in arrays)))


def _checksums(arrays: list[np.ndarray]) -> list[int]:
    return [zlib.crc32(each.tobytes()) for each in arrays]


def _is_transparent(cls: type) -> bool:
    is_users = all(distributions.is_local(base.__module__) for base in cls.__mro__[:-1])
    return is_users or issubclass(cls, CONTAINERS) or cls is np.ndarray
