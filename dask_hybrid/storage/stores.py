"""The one `Store` that a process has for each folder, and how it crosses a fork."""

from __future__ import annotations

import os
import threading

from dask_hybrid.storage.owners import Owner
from dask_hybrid.storage.store import Store

_KEPT_OPEN = 16

_stores: dict[str, Store] = {}
_stores_lock = threading.Lock()


def store_at(directory: str | os.PathLike[str]) -> Store:
    """This process's one `Store` for `directory`. Nothing is made on the disk until it is used."""
    real = os.path.realpath(directory)
    with _stores_lock:
        if real not in _stores:
            # A process that goes through many temporary folders must not run out of descriptors.
            for old in [store for store in _stores.values() if store.index.home][:-_KEPT_OPEN]:
                old.index.release()
            _stores[real] = Store(real)
        return _stores[real]


def in_use() -> list[Store]:
    """The stores that this process has opened."""
    return list(_stores.values())


def _before_fork() -> None:
    # An SQLite connection must not cross a fork. Each side reconnects when it next needs to.
    _stores_lock.acquire()
    for store in _stores.values():
        store.index.lock.acquire()
        store.index.disconnect()


def _after_fork(*, child: bool) -> None:
    for store in _stores.values():
        if child:
            store.owner.close()
            store.owner = Owner(store.index.root)
        store.index.lock.release()
    _stores_lock.release()


os.register_at_fork(
    before=_before_fork,
    after_in_parent=lambda: _after_fork(child=False),
    after_in_child=lambda: _after_fork(child=True),
)
