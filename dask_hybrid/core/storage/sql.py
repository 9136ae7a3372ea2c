"""Statements about many rows at once, for the modules that keep the store's index.

Python's sqlite3 gives up the GIL several times for each statement and each row. Beside threads
that compute, getting it back takes longer than SQLite does, so ``executemany`` is no help.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import chain
from sqlite3 import Connection
from typing import Any

_MOST_VALUES = 999  # that SQLite before 3.32 takes in one statement


def for_rows(db: Connection, sql: str, rows: Sequence[Sequence[Any]], names: str) -> list[Any]:
    """Run `sql`, in which the table ``given`` has these `rows`, under these column `names`."""
    width = names.count(",") + 1
    row = f"({','.join('?' * width)})"
    found: list[Any] = []
    for at in range(0, len(rows), most := _MOST_VALUES // width):
        some = rows[at : at + most]
        values = ",".join([row] * len(some))
        found += db.execute(f"WITH given ({names}) AS (VALUES {values}) {sql}", [*chain(*some)])
    return found


def for_keys(db: Connection, sql: str, keys: Iterable[bytes]) -> list[Any]:
    """The rows of a query that ends in ``key IN``, for these `keys`."""
    return for_rows(db, f"{sql} given", [(key,) for key in keys], "key")
