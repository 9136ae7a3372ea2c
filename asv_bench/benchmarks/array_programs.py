"""Array programs whose copies matter, written for dask-hybrid and by hand for GPUs alone.

`scheduling_movement` runs them on a stand-in GPU, and ``gpu_check.py`` on a real one. Each returns
a checksum.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import dask.array as da
import dask.config
import numpy as np
from distributed import Client

import dask_hybrid as dh

HOST = np.empty((0, 0), "float32")
SETTINGS = {"hybrid.history": False, "distributed.worker.profile.enabled": False}


class Job(NamedTuple):
    """`read` makes a chunk from its `block_id`, and `kernel` takes a chunk and a number."""

    read: Callable
    kernel: Callable
    shape: tuple[int, int]
    chunks: int
    rounds: int = 1


class Plain:
    """Kernels run on NumPy arrays, wherever Dask puts them."""

    def kernel(self, function):
        return function

    def upload(self, x):
        return x

    def download(self, x):
        return x

    def with_halos(self):
        return self


class Hybrid(Plain):
    def kernel(self, function):
        return dh.hybrid(function)


class ByHand(Plain):
    """The GPU alone at its best: data stays there, and four threads each have a stream."""

    threads = 4

    def kernel(self, function):
        return partial(_on_own_stream, function)

    def upload(self, x):
        import cupy

        return x.map_blocks(self.kernel(_upload), meta=cupy.empty((0, 0), x.dtype))

    def download(self, x):
        return x.map_blocks(self.kernel(_download), meta=HOST)

    def with_halos(self):
        return ByHandWithHalos()


class ByHandWithHalos(ByHand):
    """Dask slices and joins on whichever stream its thread has, and does not wait for that."""

    def kernel(self, function):
        return partial(_on_own_stream, partial(_after_all_streams, function))


def _after_all_streams(function, *args):
    import cupy

    cupy.cuda.Stream(null=True).synchronize()
    return function(*args)


def _on_own_stream(function, *args):
    import cupy

    if not cupy.cuda.get_current_stream().ptr:
        cupy.cuda.Stream().use()
    result = function(*args)
    cupy.cuda.get_current_stream().synchronize()
    return result


def _upload(chunk):
    import cupy

    return cupy.asarray(chunk)


def _download(chunk):
    import cupyx

    return chunk.get(out=cupyx.empty_pinned(chunk.shape, chunk.dtype))


def _chunks(job):
    rows, columns = job.shape
    return da.map_blocks(job.read, chunks=((rows,) * job.chunks, (columns,)), meta=HOST)


def _written(chunk):
    """Stands for writing a chunk, which needs it on the host."""
    return np.asarray(chunk)[::64, ::64].sum(keepdims=True, dtype="float64")


def _checksum(x):
    return float(x.map_blocks(_written, chunks=(1, 1), dtype="float64").sum().compute())


def iterate(job, style):
    """Every round reduces the same persisted chunks, as K-means does."""
    x, kernel = style.upload(_chunks(job)).persist(), style.kernel(job.kernel)
    rounds = (x.map_blocks(kernel, n, chunks=(1, 1), meta=x._meta) for n in range(job.rounds))
    return sum(float(style.download(parts).compute().sum()) for parts in rounds)


def iterate_by_streaming(job, style):
    """`iterate` on data that does not fit the device, so that each round uploads it again."""
    x, kernel, total = _chunks(job).persist(), style.kernel(job.kernel), 0.0
    for n in range(job.rounds):
        on_device = style.upload(x)
        parts = on_device.map_blocks(kernel, n, chunks=(1, 1), meta=on_device._meta)
        total += float(style.download(parts).compute().sum())
    return total


def evolve(job, style):
    """Every round replaces the persisted state, as a simulation's time step does."""
    from distributed import wait

    x, kernel = style.upload(_chunks(job)).persist(), style.kernel(job.kernel)
    for n in range(job.rounds):
        wait(x := x.map_blocks(kernel, n, meta=x._meta).persist())
    return _checksum(style.download(x))


def stream(job, style):
    """Each chunk is read, filtered and written once."""
    x = style.upload(_chunks(job))
    return _checksum(style.download(x.map_blocks(style.kernel(job.kernel), 1, meta=x._meta)))


def stencil(job, style):
    """Filters with halos, so that Dask slices and joins between the kernels."""
    style = style.with_halos()
    x, kernel = style.upload(_chunks(job)), style.kernel(partial(_call_with, job.kernel, 1))
    for _ in range(job.rounds):
        x = x.map_overlap(kernel, depth={0: 2, 1: 0}, boundary="none", meta=x._meta)
    return _checksum(style.download(x))


def _call_with(kernel, number, chunk):
    return kernel(chunk, number)


@contextmanager
def connected(style, cpu, gpus):
    """A client of `gpus` GPU workers and the CPU pool `cpu`, set up for `style`."""
    gpu = {"n_workers": gpus, "threads_per_worker": getattr(style, "threads", 1)} if gpus else 0
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": logging.CRITICAL}
    with (
        dask.config.set(SETTINGS),
        dh.HybridCluster(cpu, gpu, plugin=isinstance(style, Hybrid), **options) as cluster,
        Client(cluster) as client,
    ):
        client.wait_for_workers(len(cluster.worker_spec), timeout=120)
        client.run(_written, HOST)  # imports are not timed
        yield client
