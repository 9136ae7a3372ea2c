"""The same test on an emulated GPU and, under the ``gpu`` marker, on CuPy and its device."""

import gc
from contextlib import contextmanager

import dask.config
import pytest
from distributed import Client, Scheduler, SpecCluster, Worker

import dask_hybrid as dh
from tests.clusters import LOCAL

CUPY = pytest.param("cupy", marks=pytest.mark.gpu)
KINDS = ["emulated", CUPY]


def real_cupy():
    cupy = pytest.importorskip("cupy")
    if not cupy.cuda.is_available():
        pytest.skip("no CUDA device")
    return cupy


def is_emulated(kind):
    return kind == "emulated" or not real_cupy()


def crash_the_device():
    """Queue an illegal access, after which this process cannot use CUDA."""
    import cupy

    code = 'extern "C" __global__ void crash(long address) { *(volatile int *)address = 0; }'
    cupy.RawKernel(code, "crash")((1,), (1,), (8,))


def gpu_in(worker):
    return worker.plugins["dask-hybrid"].gpu


@contextmanager
def memory_limit(cupy, nbytes):
    """Only `nbytes` more fit on the device."""
    gc.collect()
    pool = cupy.get_default_memory_pool()
    pool.free_all_blocks()
    pool.set_limit(size=pool.total_bytes() + nbytes)
    try:
        yield
    finally:
        pool.set_limit(size=0)


@contextmanager
def shared_cluster(cpus=2, gpus=1, *, nthreads=1, emulate=False, plugin=True, **options):
    """A blocking client of a validating cluster with the plugin, for many tests to share."""
    worker = {**LOCAL, "nthreads": nthreads, "memory_limit": 0}
    workers = {f"cpu-{i}": {"cls": Worker, "options": worker} for i in range(cpus)}
    for i in range(gpus):
        workers[f"gpu-{i}"] = {"cls": Worker, "options": {**worker, "resources": {"GPU": 1}}}
    scheduler = {"cls": Scheduler, "options": {**LOCAL, "dashboard": False, "validate": True}}
    settings = {
        "hybrid.history": False,
        "hybrid.emulate-gpu": emulate,
        "distributed.worker.profile.enabled": False,
    }
    with dask.config.set(settings), SpecCluster(workers, scheduler) as made, Client(made) as client:
        if plugin:
            client.register_plugin(dh.HybridScheduler(**options))
        yield client
        client.run_on_scheduler(_validate)


def _validate(dask_scheduler):
    if plugin := dask_scheduler.plugins.get("hybrid"):
        plugin.validate()


def on_gpu(client, function, *args, **kwargs):
    """The result of one call on the GPU worker of a `shared_cluster`."""
    return client.submit(lambda: function(*args, **kwargs), workers="gpu-0", pure=False).result()
