"""Code that loads something once and keeps it: a ``setup``, an ``lru_cache``, a lazy global.

A later task uses what it loaded without reading anything. So each has a record of its own, which
joins that of every task that can reach it. If that record is out of date, it is made to load again.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from types import CodeType
from typing import Any
from weakref import WeakKeyDictionary

from dask_hybrid.core.hashing.hasher import Mentions
from dask_hybrid.core.hashing.objects import settings_digest
from dask_hybrid.functions.observing import loaded_unobserved
from dask_hybrid.functions.step import wrappers
from dask_hybrid.optimizer.resultcache.fingerprints import rule_for
from dask_hybrid.optimizer.resultcache.input_versions import Record, Versions

_MOST_SOURCES = 1024  # Beyond that it keeps samples, and every entry would list them all.


@dataclass(eq=False)
class Loaded:
    """What is known of the values that one loader holds, since it was last emptied."""

    record: Record = field(default_factory=Record)
    #: The named files of the tasks that used it. It may have read any of them natively.
    named: Versions = field(default_factory=dict)
    settings: bytes | None = None  # the digest of its code and constants
    misses: int = 0  # of an `lru_cache`, when the last recording ended
    users: int = 0


_lock = threading.RLock()
_held: WeakKeyDictionary[Any, Loaded] = WeakKeyDictionary()  # by memo, or by a setup's shelf
_lazy: dict[CodeType, Loaded] = {}


def state_of(holder: Any) -> Loaded:
    with _lock:
        return _held.setdefault(holder, Loaded())


class Loaders:
    """The loaders that one recording can reach."""

    def __init__(self, mentions: Mentions) -> None:
        self._memos = list(dict.fromkeys(mentions.memos))
        self._setups = list(dict.fromkeys(mentions.setups))
        self._assigned: set[str] = set().union(*mentions.assigned)
        self._lazy = {code: _lazy.setdefault(code, Loaded()) for code in mentions.lazy_loaders}
        self._used: dict[Any, Loaded] = {}
        #: By the id of the code that loads: whatever is read under it belongs to that loader.
        self.by_code: dict[int, Loaded] = {
            id(code): self._lazy[code] for code in mentions.lazy_loaders
        }

    @property
    def misses(self) -> int:
        """A number that grows whenever a memo loads."""
        return sum(memo.cache_info().misses for memo in self._memos)

    @property
    def are_in_use(self) -> bool:
        return bool(self._used)

    def acquire(self, named: Versions) -> None:
        """Empty those that are out of date. `named` are the files that the computation names."""
        with _lock:
            for holder, function, _ in self._emptiable():
                self._renew(holder, settings_digest([function], self._assigned, rule_for))
            self.check_named(named)

    def release(self) -> None:
        with _lock:
            for holder, state in self._used.items():
                state.users -= 1
                state.misses = holder.cache_info().misses if holder in self._memos else 0

    def check_named(self, named: Versions) -> None:
        """Empty those that were used with another version of one of these files."""
        with _lock:
            for holder, state in list(self._used.items()):
                if any(state.named.get(each, now) != now for each, now in named.items()):
                    self._use(holder, self._empty(holder, state.settings))
                self._used[holder].named.update(named)

    def add_to(self, record: Record) -> None:
        """Add their records to a task's."""
        for state in self._used.values():
            record.absorb(state.record)
        for code, state in self._lazy.items():
            if len(state.record.versions) > _MOST_SOURCES or state.record.first_change():
                record.refuse(
                    f"{code.co_qualname} keeps what it loaded from files that are too many or have"
                    " changed since; use functools.cache or dh.hybrid's setup= instead"
                )
            record.absorb(state.record)

    def _emptiable(self) -> Iterator[tuple[Any, Any, Callable[[], Any]]]:
        """What holds the values, the function that loads them, and the function that drops them."""
        for memo in self._memos:
            yield memo, memo.__wrapped__, memo.cache_clear
        for setup in self._setups:
            yield setup.shelf, setup.load.load(), partial(setup.release, ("cpu", "cuda"))

    def _renew(self, holder: Any, settings: bytes | None) -> None:
        state = state_of(holder)
        unobserved = holder in loaded_unobserved or (
            holder in self._memos and not state.users and holder.cache_info().misses != state.misses
        )
        too_many = len(state.record.versions) > _MOST_SOURCES
        edited = state.settings not in (None, settings)
        if unobserved or too_many or edited or state.record.first_change():
            state = self._empty(holder, settings)
        state.settings = settings
        self._use(holder, state)

    def _empty(self, holder: Any, settings: bytes | None) -> Loaded:
        # A task that is using the old values would otherwise miss what is loaded from now on.
        state_of(holder).record.refuse("something that it had loaded was loaded again meanwhile")
        loaded_unobserved.discard(holder)
        next(drop for each, _, drop in self._emptiable() if each is holder)()
        _held[holder] = Loaded(settings=settings)
        return _held[holder]

    def _use(self, holder: Any, state: Loaded) -> None:
        self._used[holder] = state
        state.users += 1
        if holder in self._memos:
            for function in wrappers(holder.__wrapped__):
                if code := getattr(function, "__code__", None):
                    self.by_code[id(code)] = state
