"""A body that is right in plain CuPy is right here. softgpu's lazy mode shows each missing wait."""

import os
import subprocess
import sys
import time
from contextlib import nullcontext

import numpy as np
import pytest
from distributed import wait

import dask_hybrid as dh
from dask_hybrid.devices import worker_plugin
from tests.devices.gpus import shared_cluster


def in_a_stream(state, x):
    with sys.modules["cupy"].cuda.Stream():
        return x * 2


def in_a_stream_that_waits_for_no_other(state, x):
    with state["stream"]:
        result = x * 2
    state["stream"].synchronize()
    return result


def into_a_buffer_on_such_a_stream(state, x):
    with state["stream"]:
        np.multiply(x, state["two"], out=state["buffer"])
    state["stream"].synchronize()
    return state["buffer"]


def in_a_stream_that_stays_current(state, x):
    state["stream"].use()
    return x * 2


def through_a_pinned_buffer(state, x):
    state["pinned"][:] = x.get() * 2
    x.set(state["pinned"])  # which is only queued
    return x


def from_an_argument_that_it_has_kept(state, x):
    kept, state["kept"] = state.get("kept", x), x
    return x * 2 + kept * 0


def load(device):
    import cupy
    import cupyx

    with cupy.cuda.Stream(non_blocking=True):
        two = cupy.ones(4) * 2
    stream, pinned = cupy.cuda.Stream(non_blocking=True), cupyx.empty_pinned(4)
    return {"stream": stream, "two": two, "buffer": cupy.empty(4), "pinned": pinned}


def doubles(body, plugin=True):
    function = dh.hybrid(cpu=None, gpu=body, setup=load)
    with shared_cluster(cpus=0, plugin=plugin) as client:
        results = client.map(function, [np.full(4, float(i)) for i in range(12)])
        wait(results := client.map(function, results))
        return [float(result[-1]) for result in client.gather(results)]


BODIES = [
    in_a_stream,
    in_a_stream_that_waits_for_no_other,
    into_a_buffer_on_such_a_stream,
    in_a_stream_that_stays_current,
    through_a_pinned_buffer,
    from_an_argument_that_it_has_kept,
]
EXPECTED = [4.0 * i for i in range(12)]


@pytest.mark.parametrize("plugin", [True, False])
@pytest.mark.parametrize("body", BODIES)
def test_a_body_may_use_streams_as_it_likes(cupy, body, plugin):
    assert doubles(body, plugin) == EXPECTED


def test_so_it_may_where_each_thread_has_its_own_default_stream(cupy):
    code = f"from {__name__} import *; print(doubles(into_a_buffer_on_such_a_stream))"
    environment = os.environ | {"CUPY_CUDA_PER_THREAD_DEFAULT_STREAM": "1"}
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert printed.strip() == str(EXPECTED)


def in_a_stream_for_each_thread(x):
    import cupy

    if not (current := cupy.cuda.get_current_stream()).ptr:
        current.synchronize()
        cupy.cuda.Stream(non_blocking=True).use()
    time.sleep(0.002)  # so that the next call goes to another thread
    return x * 2


def test_arguments_are_ready_whichever_thread_has_copied_them(cupy, monkeypatch):
    monkeypatch.setattr(worker_plugin, "BRIEF", 0)
    function = dh.hybrid(cpu=None, gpu=in_a_stream_for_each_thread)
    with shared_cluster(cpus=0, nthreads=3) as client:
        results = client.map(function, client.map(function, [np.ones(4) * i for i in range(60)]))
        assert [result[-1] for result in client.gather(results)] == list(range(0, 240, 4))


def test_a_body_runs_on_the_stream_that_its_caller_has_chosen(cupy):
    current = dh.hybrid(lambda x: (cupy.cuda.get_current_stream().ptr, x + 1)).on("gpu")
    for context in nullcontext(cupy.cuda.get_current_stream()), cupy.cuda.Stream(non_blocking=True):
        with context as stream:
            pointer, result = current(cupy.arange(2.0) * 2)
        assert (pointer, result.tolist()) == (stream.ptr, [1, 3])
