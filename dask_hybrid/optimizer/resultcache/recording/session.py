"""Starting and ending a recording. The cache and the profiler call this."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from dask_hybrid.core.hashing.mentions import Mentions
from dask_hybrid.optimizer.resultcache.invalidation import Record
from dask_hybrid.optimizer.resultcache.recording import hooks
from dask_hybrid.optimizer.resultcache.recording.recorder import Recorder


@contextmanager
def recorded(
    mentions: Mentions, upstream: Record | None = None, *, root: FrameType, remote: bool = True
) -> Iterator[Recorder]:
    """Record what the body reads. The recording's ``record`` is complete once that has ended.

    Parameters
    ----------
    mentions
        Those of the code that the body runs, and of its data.
    upstream
        The record of the values that it starts from.
    root
        The frame that runs the body. Those that called it, such as an import's, play no part.
    remote
        False leaves remote files out, which saves a profile the time to ask for their versions.
    """
    recording = Recorder(mentions, upstream or Record(), root, remote=remote)
    try:
        recording.safely(recording.start)
        recording.safely(recording.loaders.acquire, dict(recording.record.versions))
        recording.safely(recording.count_held_files)
        with hooks.installed(recording):
            recording.hidden_readers = hooks.hidden_readers(mentions.callables)
            yield recording
    finally:
        recording.safely(recording.finish)
        recording.loaders.release()
