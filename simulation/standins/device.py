"""A GPU that is only a timetable: its memory, its engines, and the streams that order their work.

Calls return at once, as CUDA's do, and whoever waits for a stream sleeps until its work would have
ended. The rates are those of PCIe 4, divided by `slowdown` so that small arrays stand for large.
"""

import os
import threading
import time
import weakref
from collections import Counter

STAGING = 10e9  # bytes a second at which the host fills a pinned buffer
LINK = 25e9  # between a pinned buffer and the device
PAGEABLE = 10e9  # from the device into ordinary memory


class OutOfMemoryError(MemoryError):
    def __init__(self, size, total=0, limit=0):
        super().__init__(f"Out of memory allocating {size:,} bytes")


class CUDARuntimeError(RuntimeError):
    pass


class Device:
    """What the device was asked to do, and how it answers.

    Parameters
    ----------
    capacity
        Its memory, in bytes.
    slowdown
        Copies take this many times as long as on hardware. With 0 they are free.
    broken
        There is no device.
    """

    def __init__(self, capacity=80e9, slowdown=0, broken=False):
        self.capacity = capacity
        self.limit = 0  # of the memory pool; 0 for none
        self.slowdown = slowdown
        self.fault = None  # the text of an error that every call raises
        if broken or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
            self.fault = "cudaErrorNoDevice: no CUDA-capable device is detected"
        self.used = self.peak = 0
        self.uploads, self.downloads, self.pinned_downloads = [], [], []  # the bytes of each
        self.null_stream = Stream(null=True)
        self._blocking_streams = weakref.WeakSet()
        self._free_at = Counter()  # by engine
        self._lock = threading.RLock()

    def check(self):
        if self.fault:
            raise CUDARuntimeError(self.fault)

    def allocate(self, owner, nbytes):
        """Charge `nbytes` for as long as `owner` lives."""
        self.check()
        with self._lock:
            if self.used + nbytes > min(self.capacity, self.limit or self.capacity):
                raise OutOfMemoryError(nbytes)
            self.used += nbytes
            self.peak = max(self.peak, self.used)
        weakref.finalize(owner, self._free, nbytes).atexit = False
        for hook in thread.hooks:
            hook.malloc_postprocess(size=nbytes, mem_size=nbytes)

    def _free(self, nbytes):
        with self._lock:
            self.used -= nbytes
        for hook in thread.hooks:
            hook.free_postprocess(mem_size=nbytes)

    def next_start(self, stream):
        """When work that is queued on `stream` now could start.

        The default stream and the blocking streams wait for each other.
        """
        with self._lock:
            others = [self.null_stream] if stream.blocks else []
            if not stream.ptr:
                others = list(self._blocking_streams)
            return max(time.perf_counter(), stream.done_at, *(other.done_at for other in others))

    def enqueue(self, engine, seconds, written=()):
        """Queue work on the current stream; when it ends. `written` says when its inputs are."""
        self.check()
        stream = current_stream()
        with self._lock:
            start = self.next_start(stream)
            if any(moment > start for moment in written):
                raise CUDARuntimeError("An array is read while another stream is writing it")
            if seconds:
                start = max(start, self._free_at[engine])
                self._free_at[engine] = start + seconds
            if stream.blocks:
                self._blocking_streams.add(stream)
            stream.done_at = start + seconds
            return stream.done_at

    def upload(self, nbytes):
        """The caller stages the bytes, and they then cross without it; when they have."""
        self.check()
        self.uploads.append(nbytes)
        sleep_until(time.perf_counter() + nbytes * self.slowdown / STAGING)
        return self.enqueue("upload", nbytes * self.slowdown / LINK)

    def download(self, nbytes, written, pinned=False):
        rate = LINK if pinned else PAGEABLE
        sleep_until(self.enqueue("download", nbytes * self.slowdown / rate, [written]))
        self.downloads.append(nbytes)
        if pinned:
            self.pinned_downloads.append(nbytes)

    def synchronize(self):
        sleep_until(max(self._free_at.values(), default=0))
        self.check()


class Stream:
    def __init__(self, null=False, non_blocking=False):
        self.ptr = 0 if null else id(self)
        self.blocks = not (null or non_blocking)
        self.done_at = 0.0

    def __enter__(self):
        thread.streams.append(self)
        return self

    def __exit__(self, *exc_info):
        thread.streams.pop()

    def use(self):
        thread.streams[-1:] = [self]
        return self

    def synchronize(self):
        sleep_until(gpu.next_start(self))
        gpu.check()


class Event:
    def __init__(self, block=False, blocking=False, enable_timing=True):
        self.at = 0.0

    def record(self, stream=None):
        gpu.check()
        self.at = gpu.next_start(stream or current_stream())

    def synchronize(self):
        sleep_until(self.at)
        gpu.check()

    def elapsed_time(self, end):
        return (end.at - self.at) * 1000


class _Thread(threading.local):
    def __init__(self):
        self.streams = []
        self.hooks = []


def current_stream():
    return thread.streams[-1] if thread.streams else gpu.null_stream


def sleep_until(moment):
    if (seconds := moment - time.perf_counter()) > 0:
        time.sleep(seconds)


def reset(**behaviour):
    """Replace this process's device."""
    global gpu
    gpu = Device(**behaviour)
    return gpu


thread = _Thread()
gpu = Device()
