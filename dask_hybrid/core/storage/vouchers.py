"""Which copies have been checked ahead, and for how many opens. The store keeps one `Vouchers`.

A voucher is a row of the index, so that every process on the node finds it. It goes with its
entry, and ends when its owner withdraws it or dies. How much of it has been spent is in a file of
the owner's, since a write to the index would double the time of a hit.
"""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from sqlite3 import Connection
from typing import NamedTuple

from dask_hybrid.core.storage import StoreUnavailableError
from dask_hybrid.core.storage.copies import COMPLETE, Entry
from dask_hybrid.core.storage.index import Index
from dask_hybrid.core.storage.locks import Owner, SharedDescriptor, is_alive
from dask_hybrid.core.storage.sql import for_rows

#: The `job` of a voucher that any process on the node may spend.
ANYONE = 0
_MOST_REMEMBERED = 200_000
_COUNT = 4  # bytes for each rank, in the file of counts
_GIVEN = "id, owner, rank, job, asked, uses"


class Request(NamedTuple):
    """A prefetch's interest in one object, which gets it space and a voucher."""

    owner: int
    rank: int  # in the owner's order of reading
    job: int  # whose readers may spend the voucher
    asked: float  # when the object was announced
    uses: int


class Vouchers:
    def __init__(self, index: Index, owner: Owner) -> None:
        self._index, self._owner = index, owner
        self._own_counts: SharedDescriptor | None = None
        #: By key, some that this process has granted. They spare its own readers the index.
        self.own: dict[bytes, tuple[Entry, Request]] = {}

    def grant(self, db: Connection, checked: Sequence[tuple[Entry, Request]]) -> None:
        """Give each entry its voucher, in place of any earlier one of this owner's."""
        rows = [(entry.id, *request) for entry, request in checked]
        # A reader that came before its voucher has had one use.
        insert = """
            INSERT OR REPLACE INTO vouchers
            SELECT id, owner, rank, job, asked, uses - (opened >= asked)
            FROM given CROSS JOIN entries USING (id)
            WHERE checked >= asked AND identity != x'' AND NOT EXISTS (
                SELECT 1 FROM vouchers
                WHERE entry = id AND owner = given.owner AND asked >= given.asked
            )"""
        otherwise = """
            SELECT id FROM given WHERE NOT EXISTS (
                SELECT 1 FROM vouchers
                WHERE (entry, owner, rank, uses) = (id, given.owner, given.rank, given.uses)
            )"""
        for_rows(db, insert, rows, _GIVEN)
        unusual = {entry_id for (entry_id,) in for_rows(db, otherwise, rows, _GIVEN)}

        def remember() -> None:
            if len(self.own) > _MOST_REMEMBERED:
                self.own.clear()
            for entry, request in checked:
                if entry.state == COMPLETE and entry.id not in unusual:
                    self.own[entry.key] = entry, request
                else:
                    self.own.pop(entry.key, None)

        # Not before: if the transaction fails, the next object gets the id of a new entry.
        self._index.on_commit.append(remember)

    def spend(self, entry: Entry, jobs: Collection[int]) -> bool:
        """Take one use from a voucher that `entry` has for one of `jobs`, if there is one."""
        with suppress(StoreUnavailableError), self._index.connection() as db:
            sql = "SELECT owner, rank, job, asked, uses FROM vouchers WHERE entry = ?"
            found = map(Request._make, db.execute(sql, [entry.id]).fetchall())
            return any(self.take_use(request) for request in found if request.job in jobs)
        return False

    def take_use(self, request: Request) -> bool:
        """Count an open against a voucher, unless it has none left."""
        try:
            counts, at = self._counts_of(request), request.rank * _COUNT
            # It takes no lock: two opens that overlap may as well share a check.
            spent = int.from_bytes(os.pread(counts.number, _COUNT, at))
            if spent < request.uses:
                return os.pwrite(counts.number, (spent + 1).to_bytes(_COUNT), at) == _COUNT
        except OSError:
            pass
        return False

    def take_own(self, key: bytes, request: Request) -> bool:
        """`take_use` of a voucher in `own`, which keeps only those that may have some left."""
        is_taken = self.take_use(request)
        if not is_taken or request.uses == 1:
            self.own.pop(key, None)
        return is_taken

    def use_up(self, keys: Iterable[bytes]) -> None:
        """Spend the vouchers in `own` for these keys."""
        for key in keys:
            while (found := self.own.get(key)) and self.take_own(key, found[1]):
                pass

    def withdraw(self, asked: float) -> None:
        """End the vouchers for what this process announced at that time."""
        with suppress(StoreUnavailableError), self._index.connection() as db:
            self.own.clear()
            db.execute(
                "DELETE FROM vouchers WHERE owner = ? AND asked = ?", (self._owner.id, asked)
            )

    def _counts_of(self, request: Request) -> SharedDescriptor:
        is_own, root = request.owner == self._owner.id, self._index.root
        if is_own and self._own_counts and os.fstat(self._own_counts.number).st_nlink:
            return self._own_counts
        if not (is_own or request.job != ANYONE or is_alive(root, request.owner)):
            raise ProcessLookupError
        path = f"{root}/owners/{request.owner}/spent"
        counts = SharedDescriptor(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
        if is_own:
            self._own_counts = counts
        return counts
