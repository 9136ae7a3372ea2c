"""Whether a copy may be read without asking its source. The reader and the downloader ask.

Under ``check="once"``, an open sees every change that was complete before it, unless its file was
announced. Then a prefetch has checked the copy ahead and left a *voucher* in the store, which is
good for one open. That of a Dask job or a stream's epoch is honoured only by processes that are
running the job, so it ends with the job. That of ``fs.prefetch`` is for any process on the node
that was already running at the check.
"""

from __future__ import annotations

import math
import os
import time
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager

from dask_hybrid.core.storage.copies import COMPLETE, FILE, MISSING, Copy, Entry
from dask_hybrid.core.storage.versions import Version
from dask_hybrid.core.storage.vouchers import ANYONE
from dask_hybrid.filecache.settings import RemoteFile

ZARR_METADATA = "zarr.json", ".zarray", ".zgroup", ".zattrs", ".zmetadata"
#: The jobs that this process is running, each with when it began here, and once for each runner.
_running: dict[object, tuple[int, float]] = {}
#: The latest jobs that `end` was told of. Another worker in this process may hear of it later.
_ended: deque[int] = deque(maxlen=1024)


def new_job() -> int:
    return 1 + int.from_bytes(os.urandom(7))


@contextmanager
def running(job: int) -> Iterator[None]:
    """Honour the vouchers of `job` in this process, for the length of the block."""
    runner = object()
    if job not in _ended:
        _running[runner] = job, time.time()
    try:
        yield
    finally:
        _running.pop(runner, None)


def end(job: int) -> None:
    """Honour the vouchers of `job` no longer, whoever in this process still runs it."""
    _ended.append(job)
    for runner, (each, _) in list(_running.items()):
        if each == job:
            _running.pop(runner, None)


def distrust_prefetches() -> None:
    """Have this process take no voucher of ``fs.prefetch`` for a check that is already made."""
    global _not_before
    _not_before = time.time()


def zarr_metadata_above(remote: RemoteFile) -> dict[str, Entry]:
    """The copies of zarr's metadata in the folders above the object, by path, the nearest first."""
    paths = [f"{folder}/{each}" for folder in remote.folders for each in ZARR_METADATA]
    keys = {remote.source.key(path): path for path in paths}
    found = remote.store.lookup_many(keys)
    return {keys[key]: found[key] for key in keys if key in found and found[key].kind == FILE}


def is_current(remote: RemoteFile, entry: Entry, since: float) -> bool:
    """Whether `entry` will do, by `check` alone, for a read that began at `since`."""
    # Other credentials may be refused what these were given.
    if entry.identity not in (None, remote.source.identity):
        return False
    # A file that was missing is looked for again, whatever the setting.
    check, now = remote.settings.check if entry.kind == FILE else "always", time.time()
    limit = min(since, now - check) if isinstance(check, float) else since
    # A time in the future is from before the clock was set back, and proves nothing.
    return check == "never" or limit <= entry.checked <= now


def spend_voucher(remote: RemoteFile, entry: Entry) -> bool:
    """Whether `entry` has been checked ahead for this open. If so, it will not be for the next."""
    jobs = _honoured(remote, entry)
    return bool(jobs) and remote.store.vouchers.spend(entry, jobs)


def _honoured(remote: RemoteFile, entry: Entry) -> Collection[int]:
    """The jobs whose vouchers for `entry` are good in this process."""
    if remote.settings.check not in ("once", "never") or entry.identity != remote.source.identity:
        return ()
    jobs = dict(list(_running.values()))
    # A job must not be given an older check than its own announcement would get it.
    if max([_not_before, *jobs.values()]) <= entry.checked <= time.time():
        jobs[ANYONE] = 0
    return jobs


def trusted_copy(remote: RemoteFile, largest: float = math.inf) -> Copy | None:
    """Open the object's copy, if that takes no request. With `largest`, only a whole one so small.

    Raises FileNotFoundError if the object was announced, and found to be missing.
    """
    if not (entry := _vouched_here(remote, largest)):
        entry = remote.stored_entry()
        if not entry or (entry.size if entry.state == COMPLETE else math.inf) > largest:
            return None
        if not (is_current(remote, entry, time.time()) or spend_voucher(remote, entry)):
            return None
    if entry.kind == MISSING:
        raise FileNotFoundError(remote.path)
    return remote.store.open(entry)


def record_own_check(remote: RemoteFile, entry: Entry) -> None:
    """Record the check that `entry` names, which a reader has made or shared without a voucher."""
    remote.store.mark_opened(entry)
    spend_voucher(remote, entry)  # One that has come meanwhile was for this open.


def _vouched_here(remote: RemoteFile, largest: float) -> Entry | None:
    """The object's entry, with a voucher spent, if this process knows of one without the index."""
    if found := remote.store.vouchers.own.get(remote.key):
        entry, request = found
        if entry.size <= largest and request.job in _honoured(remote, entry):
            return entry if remote.store.vouchers.take_own(remote.key, request) else None
    return None


def observe(listed: Iterable[tuple[RemoteFile, Version]], asked: float) -> None:
    """Bring copies into line with what a listing, or `info`, has said of their objects.

    Readers plan by these sizes, so a copy of another size goes, whatever `check` says.
    """
    if not (files := {remote.key: (remote, version) for remote, version in listed}):
        return
    store, confirmed, doubted = next(iter(files.values()))[0].store, [], []
    for key, entry in store.lookup_many(files).items():
        remote, version = files[key]
        if entry.checked > asked:
            continue
        if entry.kind == MISSING or version.size not in (None, entry.size):
            discard_stale(remote, entry)
        elif version.tag and not version.matches(entry.version):
            doubted.append(key)
        # Leave to list an object is not leave to read it.
        elif version.tag and entry.identity == remote.source.identity:
            confirmed.append(entry._replace(checked=asked))
    store.confirm(confirmed)
    store.doubt(doubted)


def discard_stale(remote: RemoteFile, entry: Entry) -> None:
    """Remove a copy that its source has not confirmed, and any listing from before that change."""
    remote.store.remove(entry)
    if entry.tag:
        forget_listings([remote], made_before=entry.checked)


def forget_listings(changed: Sequence[RemoteFile], made_before: float = math.inf) -> None:
    """Forget the listings above these objects. Offline, they would deny whatever else is new."""
    keys = {
        remote.listing_key(method, folder)
        for remote in changed
        for folder in remote.folders
        for method in ("ls", "find")
    }
    for entry in changed[0].store.lookup_many(keys).values() if changed else ():
        if entry.checked <= made_before:
            changed[0].store.remove(entry)


def _start_of_process() -> float:
    try:
        with open("/proc/self/stat", "rb") as file:
            ticks = int(file.read().rpartition(b")")[2].split()[19]) + 1
        age = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
    except (OSError, AttributeError):
        age = 0
    return time.time() - max(age, 0)


_not_before = _start_of_process()
os.register_at_fork(after_in_child=distrust_prefetches)
os.register_at_fork(after_in_child=_running.clear)
