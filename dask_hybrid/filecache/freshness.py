"""Whether a copy may be read without asking its source. The reader and the downloader ask.

This process remembers two things. An *observation* is the last that it heard of an object. An
*opening* is the last time that a file or a folder was opened as a data set: under ``check="once"``,
observations from before that no longer count.
"""

from __future__ import annotations

import os
import threading
import time
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from dask_hybrid.core.storage import prefetch_requests
from dask_hybrid.core.storage.errors import StoreUnavailableError
from dask_hybrid.core.storage.store import BLOCK, COMPLETE, Copy, Entry
from dask_hybrid.core.storage.versions import Version
from dask_hybrid.filecache.settings import RemoteFile

# Whatever is forgotten beyond these is merely checked again.
_MOST_OBSERVATIONS = 2_000_000
_MOST_OPENINGS = 100_000


class Observation(NamedTuple):
    at: float  # when the question was sent, so never later than the answer was true
    version: Version | None  # None: it has changed, to something unknown
    identity: bytes = b""  # of the source that asked
    entry: Entry | None = None  # its complete copy, which spares a hit the index


_observations: dict[bytes, Observation] = {}
_opened_at: dict[str, float] = {}  # by path; "" is above every other
_tokens: dict[bytes, float] = {}
_latest_opening = _latest_change = 0.0
_lock = threading.RLock()  # A file that is collected while it is held may record a write.


def observe(remote: RemoteFile, at: float, version: Version, entry: Entry | None = None) -> None:
    """Record that the object had this version at this time."""
    complete = entry if entry and entry.state == COMPLETE else None
    _record(remote.key, Observation(at, version, remote.source.identity, complete))


def observe_listing(remote: RemoteFile, at: float, version: Version) -> None:
    """Bring the object's copy into line with what a listing says, as readers plan by its size."""
    with suppress(StoreUnavailableError):
        if not (entry := remote.store.lookup(remote.key)) or entry.checked > at:
            return
        if version.size not in (None, entry.size):
            discard_stale(remote, entry)
        elif version.tag:
            observe(remote, at, version, entry if version.matches(entry.version) else None)


def invalidate(key: bytes) -> None:
    """Have the next read ask the source, whatever the setting."""
    _record(key, Observation(time.time(), None))


def discard_stale(remote: RemoteFile, entry: Entry) -> None:
    """Remove a copy that its source has not confirmed."""
    global _latest_change
    _latest_change = time.time()
    remote.store.remove(entry)


def record_opening(path: str, at: float) -> None:
    """Record that `path`, and all below it, was opened as a data set at this time."""
    global _latest_opening
    with _lock:
        _latest_opening = max(_latest_opening, at)
        if len(_opened_at) > _MOST_OPENINGS:
            _opened_at[""] = _latest_opening
            for old in [name for name in _opened_at if name]:
                del _opened_at[old]
        _opened_at[path] = max(_opened_at.get(path, 0), at)


def latest_opening() -> float:
    return _latest_opening


def latest_change() -> float:
    """When this process last found a copy to be stale."""
    return _latest_change


def first_seen(token: bytes) -> float:
    """When this process first met the token that a pickled filesystem has for its last opening.

    Nodes' clocks differ, so the time of the opening itself would mean nothing here.
    """
    global _latest_opening
    with _lock:
        if token not in _tokens:
            if len(_tokens) > _MOST_OPENINGS:
                _tokens.clear()
            _tokens[token] = _latest_opening = time.time()
        return _tokens[token]


def stored_entry(remote: RemoteFile) -> Entry | None:
    """The object's entry in the store, unless it is of a kind that may hold wrong bytes."""
    entry = remote.store.lookup(remote.key)
    # Version 0.1 joined ranges under a weak ETag. Since then, such tags are stored with a prefix.
    if entry and entry.size > BLOCK and str(entry.tag).startswith("W/"):
        remote.store.remove(entry)
        return None
    return entry


def trusted_copy(remote: RemoteFile, since: float) -> Copy | None:
    """Open the object's copy, if it needs no check for a read that began at `since`."""
    store = remote.settings.store
    seen = _observations.get(remote.key)
    entry = seen.entry if seen else None
    try:
        if (
            entry
            and entry.path.startswith(store.index.root)
            and _is_trusted(remote, entry, seen, since)
            and (copy := store.open(remote.key, entry))
        ):
            return copy
        if not (entry := stored_entry(remote)):
            return None
        if _is_trusted(remote, entry, seen, since) or _checked_by_prefetch(remote, entry, seen):
            observe(remote, max(entry.checked, seen.at if seen else 0), entry.version, entry)
            return store.open(remote.key, entry)
    except StoreUnavailableError:
        pass
    return None


def _is_trusted(remote: RemoteFile, entry: Entry, seen: Observation | None, since: float) -> bool:
    # A time in the future is from before the clock was set back, and proves nothing.
    now = time.time()
    checked = entry.checked if entry.checked <= now else 0
    if seen and seen.at > checked:
        if not (seen.version and seen.version.matches(entry.version)):
            return False
        checked = seen.at
    check = remote.settings.check
    if (
        check == "once"
        and seen
        and seen.identity == remote.source.identity
        and _process_start <= seen.at <= now
        and _is_after_opening(checked, remote)  # Any process on the node may repeat the check.
    ):
        return True
    limit = min(since, now - check) if isinstance(check, float) else since
    return limit <= checked <= now or check == "never"


def _checked_by_prefetch(remote: RemoteFile, entry: Entry, seen: Observation | None) -> bool:
    """Whether another process's prefetch has done this process's one check.

    Otherwise each reader would wait a round trip for a file that was fetched just for it.
    """
    if (
        remote.settings.check != "once"
        or not _is_after_opening(entry.checked, remote)
        or entry.checked > time.time()
        or (seen and _is_after_opening(seen.at, remote))
    ):
        return False
    with remote.store.index.connection() as db:
        return prefetch_requests.any_for(db, remote.key)


def _is_after_opening(at: float, remote: RemoteFile) -> bool:
    """Whether `at` is after this process's start, and after every opening of the object."""
    if at < _process_start or at < remote.opened_at:  # A forked child checks for itself.
        return False
    if at >= _latest_opening:
        return True
    path = remote.path
    while at >= _opened_at.get(path, 0):
        if not path:
            return True
        path = path.rpartition("/")[0]
    return False


def _record(key: bytes, observation: Observation) -> None:
    with _lock:
        known = _observations.get(key)
        if not known or not observation.at < known.at <= time.time():
            _observations[key] = observation
        if len(_observations) > _MOST_OBSERVATIONS:
            for old in list(islice(_observations, _MOST_OBSERVATIONS // 100)):
                del _observations[old]


def _start_of_process() -> float:
    try:
        with open("/proc/self/stat", "rb") as file:
            ticks = int(file.read().rpartition(b")")[2].split()[19]) + 1
        age = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
    except (OSError, AttributeError):
        age = 0
    return time.time() - max(age, 0)


def _after_fork() -> None:
    global _lock, _process_start
    _lock, _process_start = threading.RLock(), time.time()


_process_start = _start_of_process()
os.register_at_fork(after_in_child=_after_fork)
