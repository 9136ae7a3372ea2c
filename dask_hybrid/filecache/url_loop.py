"""A training loop that opens each sample by its URL, which `filesystem` tells of each opening.

Opening a URL has its copy checked, and a round trip for every sample would cost as much as having
no cache. So an unbroken run of different URLs counts as one opening of a data set. Each copy is
still checked after the run has begun, but in the background, ahead of the loop.

A stream's worker sees only a part of each epoch, and cannot guess which. The stream tells it,
through `announce`.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field

from dask_hybrid.filecache import freshness
from dask_hybrid.filecache.download.downloader import get_downloader
from dask_hybrid.filecache.semaphore import background_share
from dask_hybrid.filecache.settings import RemoteFile

_SHORT_RUN = 8  # URLs that are each an opening of their own
_PAUSE = 1.0  # seconds that end a run
_MOST_PATHS = 2_000_000  # Further ones are checked when they are opened.
_CHECKS_PER_OPENING = 2  # in the background, at most, however often the loop pauses


@dataclass
class _Announcement:
    urls: Sequence[str]
    opened_at: float
    #: For each loop that has met it, the paths that are yet to be opened, in order.
    unopened: dict[UrlLoop, dict[str, None]] = field(default_factory=dict)


_announcement: ContextVar[_Announcement | None] = ContextVar("dask_hybrid.urls", default=None)


@contextmanager
def announce(urls: Sequence[str], token: bytes) -> Iterator[None]:
    """Say that this thread is about to open `urls`, in the pass that `token` names.

    A copy that was checked since this process first met the token needs no further check, and the
    others are checked many at a time. That holds for the first opening of each, inside the block.
    """
    # In a longer chain, the path that the cache sees is not the rest of the URL.
    plain = [url for url in urls if url.count("::") == 1]
    announcement = _Announcement(plain, freshness.first_seen(token))
    previous = _announcement.set(announcement)
    try:
        yield
    finally:
        _announcement.reset(previous)
        for unopened in list(announcement.unopened.values()):
            unopened.clear()  # which ends the checks


class UrlLoop:
    """The URLs that one process opens on one target, from any thread.

    A *pass* ends when a URL comes again. A *run* ends with its pass, at a pause, or when any copy
    turns out to be stale.
    """

    def __init__(self, locate: Callable[[str], RemoteFile]) -> None:
        self._locate = locate
        self._began = self._latest = 0.0
        self._run_length = self._checks_allowed = 0
        self._is_checking_ahead = False
        # Ordered sets of paths.
        self._this_pass: dict[str, None] = {}
        self._expected: dict[str, None] = {}

    def expect(self, paths: list[str]) -> None:
        """Note paths that are being prefetched, and so are likely to be opened."""
        if len(self._expected) < _MOST_PATHS:
            self._expected.update(dict.fromkeys(paths))
            self._checks_allowed += len(paths)

    def step(self, path: str) -> float:
        """Count an opening of `path`. The time after which its copy must be checked."""
        if (announcement := _announcement.get()) and self._take(announcement, path):
            return announcement.opened_at
        now, repeated = time.time(), path in self._this_pass
        if repeated or not self._is_running(now):
            # First, so that no other thread takes its opening for a step of the run before.
            self._began, self._run_length, self._is_checking_ahead = now, 0, False
        if repeated:
            if len(self._this_pass) > _SHORT_RUN:
                self._expected = self._this_pass
            self._this_pass = {}
        if len(self._this_pass) < _MOST_PATHS:
            self._this_pass[path] = None
        self._latest = now
        self._run_length += 1
        self._checks_allowed += _CHECKS_PER_OPENING
        if self._run_length <= _SHORT_RUN:
            return now
        if not self._is_checking_ahead and path in self._expected:
            self._is_checking_ahead = True
            self._check_ahead(path)
        return self._began

    def _take(self, announcement: _Announcement, path: str) -> bool:
        """Whether `path` was announced, and not opened since. The first has the rest checked."""
        if (unopened := announcement.unopened.get(self)) is None:
            # Only now is it known with which options, and so on which target, they are opened.
            paths = [self._locate(url).path for url in announcement.urls]
            unopened = announcement.unopened[self] = dict.fromkeys(paths)
            if path in unopened:
                others = (each for each in paths if each != path and each in unopened)
                self._start_checks(path, others, announcement.opened_at)
        if path not in unopened:
            return False
        del unopened[path]
        return True

    def _is_running(self, now: float) -> bool:
        found_stale = self._began <= freshness.latest_change() <= now
        return 0 <= now - self._latest < _PAUSE and not found_stale

    def _check_ahead(self, current: str) -> None:
        """Start checking the paths that the run is expected to open after `current`."""
        paths, began = list(self._expected), self._began
        if current in paths:
            at = paths.index(current)
            self._start_checks(current, self._due(paths[at + 1 :] + paths[:at], began), began)

    def _start_checks(self, current: str, upcoming: Iterator[str], opened_at: float) -> None:
        remote, downloader = self._locate(current), get_downloader()
        if remote.settings.check != "once":
            return

        async def work() -> None:
            with suppress(Exception):  # The read that gets there will meet it again.
                for path in upcoming:
                    await downloader.check(self._locate(path)._replace(opened_at=opened_at))
                    await asyncio.sleep(0)

        for _ in range(background_share(remote.connections)):
            downloader.loop.call_soon_threadsafe(downloader.spawn, work())

    def _due(self, paths: Iterable[str], began: float) -> Iterator[str]:
        """Those of `paths` that this pass has yet to open, for as long as the run lasts."""
        for path in paths:
            if self._began != began or self._checks_allowed <= 0:
                return
            if time.time() - self._latest > _PAUSE:
                return
            if path not in self._this_pass:
                self._checks_allowed -= 1
                yield path
