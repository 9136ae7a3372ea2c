"""Statements about many rows at once, for the modules that keep the store's index.

Python's sqlite3 gives up the GIL several times for each statement and each row. Beside threads
that compute, getting it back takes longer than SQLite does, so ``executemany`` is no help.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain
from sqlite3 import Connection
from typing import Any

_MOST_VALUES = 999  # that SQLite before 3.32 takes in one statement


def for_rows(db: Connection, sql: str, rows: Sequence[Sequence[Any]], names: str) -> list[Any]:
    """Run `sql`, in which the table ``given`` has these `rows`, under these column `names`."""
    width = names.count(",") + 1
    row = f"({','.join('?' * width)})"
    found: list[Any] = []
    for some in _groups(rows, _MOST_VALUES // width):
        values = ",".join([row] * len(some))
        found += db.execute(f"WITH given ({names}) AS (VALUES {values}) {sql}", [*chain(*some)])
    return found


def for_keys(db: Connection, sql: str, keys: Sequence[bytes]) -> Iterator[Any]:
    """The rows of a query that ends in ``key IN``, for these `keys`."""
    for some in _groups(keys, _MOST_VALUES):
        yield from db.execute(f"{sql} ({','.join('?' * len(some))})", some).fetchall()


def _groups(items: Sequence[Any], size: int) -> Iterator[Sequence[Any]]:
    return (items[at : at + size] for at in range(0, len(items), size))
