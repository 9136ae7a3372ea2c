"""Whether a copy may be read without asking its source."""

from __future__ import annotations

import os
import threading
import time
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from dask_hybrid.filecache.settings import Remote
from dask_hybrid.filecache.sources.base import Version
from dask_hybrid.storage.entry import Copy, Entry
from dask_hybrid.storage.errors import StoreUnavailableError
from dask_hybrid.storage.schema import COMPLETE

_REMEMBERED = 2_000_000  # objects; one that is forgotten is merely checked again


class Sighting(NamedTuple):
    """The last that this process heard of an object."""

    at: float  # when the question was sent, so never later than the answer was true
    version: Version | None  # None: it has changed, to something unknown
    viewer: bytes = b""  # under which options: other credentials may be refused
    entry: Entry | None = None  # its complete copy, which spares a hit the index


_seen: dict[bytes, Sighting] = {}
_lock = threading.RLock()  # A file that is collected while it is held may record a write.


def record(key: bytes, sighting: Sighting) -> None:
    with _lock:
        if key not in _seen or not sighting.at < _seen[key].at <= time.time():
            _seen[key] = sighting
        if len(_seen) > _REMEMBERED:
            for old in list(islice(_seen, _REMEMBERED // 100)):
                del _seen[old]


def record_copy(remote: Remote, entry: Entry, at: float) -> None:
    kept = entry if entry.state == COMPLETE else None
    record(remote.key, Sighting(at, Version(entry.tag, entry.size), remote.source.viewer, kept))


def invalidate(key: bytes) -> None:
    """Have the next read ask the source, whatever the setting."""
    record(key, Sighting(time.time(), None))


def last_seen(key: bytes) -> Version | None:
    return seen.version if (seen := _seen.get(key)) else None


def trusted_copy(remote: Remote, since: float) -> Copy | None:
    """Open the object's copy, if it needs no check for a read that began at `since`."""
    store = remote.settings.store
    seen = _seen.get(remote.key)
    entry = seen.entry if seen else None
    with suppress(StoreUnavailableError):
        if (
            entry
            and entry.path.startswith(store.index.root)
            and _trusted(remote, entry, seen, since)
            and (copy := store.open(remote.key, entry))
        ):
            return copy
        if not (entry := store.lookup(remote.key)):
            return None
        if _trusted(remote, entry, seen, since) or _checked_for_us(remote, entry, seen):
            record_copy(remote, entry, max(entry.checked, seen.at if seen else 0))
            return store.open(remote.key, entry)
    return None


def _trusted(remote: Remote, entry: Entry, seen: Sighting | None, since: float) -> bool:
    # A time in the future is from before the clock was set back, and proves nothing.
    checked = entry.checked if entry.checked <= time.time() else 0
    if seen and seen.at > checked:
        if not (seen.version and seen.version.matches(Version(entry.tag, entry.size))):
            return False
        checked = seen.at
    check = remote.settings.check
    # A forked child checks for itself.
    if check == "once" and seen and seen.viewer == remote.source.viewer and seen.at >= _started:
        return True
    limit = min(since, time.time() - check) if isinstance(check, float) else since
    return limit <= checked <= time.time() or check == "never"


def _checked_for_us(remote: Remote, entry: Entry, seen: Sighting | None) -> bool:
    """Whether another process's prefetch has done this process's one check.

    Otherwise each reader would wait a round trip for a file that was fetched just for it.
    """
    if (
        remote.settings.check != "once"
        or entry.checked < _started
        or (seen and seen.at >= _started)
    ):
        return False
    sql = "SELECT 1 FROM wants WHERE key = ? LIMIT 1"
    return entry.checked <= time.time() and bool(remote.settings.store.index.query(sql, remote.key))


def _start_of_process() -> float:
    try:
        with open("/proc/self/stat", "rb") as file:
            ticks = int(file.read().rpartition(b")")[2].split()[19]) + 1
        age = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
    except (OSError, AttributeError):
        age = 0
    return time.time() - max(age, 0)


def _after_fork() -> None:
    global _lock, _started
    _lock, _started = threading.RLock(), time.time()


_started = _start_of_process()
os.register_at_fork(after_in_child=_after_fork)
