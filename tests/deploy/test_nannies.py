"""GPU workers that are not emulated: plain ones, and dask-cuda's wherever that is installed."""

import asyncio
import json
import os
import subprocess
import sys
from importlib.util import find_spec

import dask.config
import pytest
from distributed.core import Status

from dask_hybrid.deploy import nannies
from tests.deploy.processes import python_path

# NVIDIA's libraries, as far as dask-cuda uses them to start a worker.
STAND_INS = {
    "rmm/__init__.py": """
class mr:
    get_current_device_resource = object
def reinitialize(**options):
    global given
    given = options
""",
    "rmm/allocators/__init__.py": "",
    "rmm/allocators/cupy.py": "rmm_cupy_allocator = 'rmm'",
    "rmm/allocators/torch.py": "rmm_torch_allocator = 'rmm'",
    "cupy.py": """
class cuda:
    allocator = None
    def set_allocator(allocator): cuda.allocator = allocator
""",
    "torch.py": """
import os
class cuda:
    allocator = None
    def is_available(): return True
    class memory:
        def change_current_allocator(allocator):
            if os.environ["CUDA_VISIBLE_DEVICES"].startswith("5"):
                raise RuntimeError("Can't swap an already initialized allocator")
            cuda.allocator = allocator
""",
    "cuda/__init__.py": "",
    "cuda/core.py": """
import os
class Device:
    def set_current(self): os.environ["CONTEXT_OF"] = str(os.getpid())
""",
    "pynvml.py": """
from types import SimpleNamespace
class NVMLError(Exception): pass
class NVMLError_NotSupported(NVMLError): pass
def nvmlInit(): pass
def nvmlDeviceGetCount(): return 8
def nvmlDeviceGetHandleByIndex(index): return index
def nvmlDeviceGetUUID(handle): return f"GPU-{handle}"
def nvmlDeviceGetMemoryInfo(handle): return SimpleNamespace(total=(handle + 1) * 10**9)
def nvmlDeviceGetCpuAffinity(handle, words): return [2**64 - 1] * words
""",
}
SCRIPT = """
import asyncio, json, os
import dask_cuda, dask_cuda.cli, psutil
import dask_hybrid as dh
from dask_hybrid.deploy import nannies
from dask_hybrid.deploy.command_line import OPTIONS
from dask_hybrid.deploy.options import CUDA_OPTIONS, argument_names
from distributed import Client, Nanny, Worker
from tests.deploy.processes import by_name, facts, listening

def more(dask_worker):
    import cupy, rmm, torch
    unshared = [nannies.has_unshared_rmm_pool(dask_worker)]
    del dask_worker.plugins[nannies.ShareRmmPool.name]  # as `dask cuda worker` would leave it
    return facts(dask_worker) | {
        "packages": [type(p).__module__.split(".")[0] for p in dask_worker.plugins.values()],
        "has_context": os.environ.get("CONTEXT_OF") == str(os.getpid()),
        "device_limit": dask_worker.data.device_buffer.n,
        "own": os.environ["OWN"],
        "at_birth": psutil.Process().environ()["CUDA_VISIBLE_DEVICES"],
        "hosts": sorted({address.ip for address in listening()}),
        "pool": rmm.given["initial_pool_size"],
        "allocators": [cupy.cuda.allocator, torch.cuda.allocator],
        "unshared": [*unshared, nannies.has_unshared_rmm_pool(dask_worker)],
    }

def flags(options):
    return {flag for option in options for flag in option.opts + option.secondary_opts}

async def main():
    own = argument_names(dask_cuda.CUDAWorker) - argument_names(Nanny, Worker)
    gpu = {"device_memory_limit": 0.5, "memory_limit": "1 GB", "env": {"OWN": 1}}
    gpu |= {"rmm_pool_size": "1 GiB", "lifetime": "1h"}
    async with dh.HybridCluster(0, gpu, dashboard_address=None, asynchronous=True) as cluster:
        async with Client(cluster, asynchronous=True) as client:
            workers = by_name(await client.run(more))
    print(json.dumps({
        "differing": sorted(own ^ CUDA_OPTIONS),
        "unknown_flags": sorted(flags(dask_cuda.cli.worker.params) - flags(OPTIONS)),
        "workers": workers,
        "visible": os.environ["CUDA_VISIBLE_DEVICES"],
    }))

asyncio.run(main())
"""
SPILLING_SCRIPT = """
import asyncio, json
import numpy as np
from dask_cuda.device_host_file import DeviceHostFile
from distributed import wait
import dask_hybrid as dh
from simulation.standins import cupy_standin
from tests.clusters import cluster, until

async def main():
    cupy_standin.install()
    async with cluster(0, 0, emulate=False) as c:
        limits = {"device_memory_limit": 10**6, "memory_limit": 200_000}
        worker = await c.add("gpu", data=(DeviceHostFile, limits))
        futures = c.client.map(dh.hybrid(np.add), [np.full(10**4, i) for i in range(8)], [1] * 8)
        await wait(futures)
        found = {"resident": len(worker.data.device_only)}
        found["values"] = [int(x[0]) for x in await c.client.gather(futures)]
        await until(lambda: not worker.data.device_only)
        found["spilled"] = len(worker.data.disk) > 0
        del futures
        await until(lambda: not worker.state.tasks)
        print(json.dumps(found | {"left": len(worker.data.host_buffer)}))

asyncio.run(main())
"""


async def test_without_dask_cuda_a_plain_worker_sees_only_its_gpu(monkeypatch):
    monkeypatch.setattr(nannies, "find_spec", lambda name: None)
    site = {"preload": ["site_a", "site_b"], "preload-argv": [["-a"], ["-b"]]}
    with dask.config.set({f"distributed.worker.{key}": value for key, value in site.items()}):
        nanny = nannies.gpu_nanny("tcp://127.0.0.1:1", devices=("5", "4"), emulated=False)
    await nanny.close()
    assert (nanny.env["CUDA_VISIBLE_DEVICES"], nanny.resources) == ("5", {"GPU": 1})
    assert nanny.preload == ["site_a", "site_b", "dask_hybrid.core.allocator"]
    assert nanny.preload_argv == [["-a"], ["-b"], []]


async def test_a_nanny_that_closes_while_it_waits_for_its_turn_starts_no_process():
    nanny = nannies.cpu_nanny("tcp://127.0.0.1:1")
    async with nannies._exclusive_environment():
        starting = asyncio.create_task(nanny.instantiate())
        await nanny.close()
    assert await starting == Status.closed and nanny.process is None


@pytest.mark.parametrize(
    ("options", "shared"),
    [
        ({"rmm_pool_size": "1 GB"}, True),
        ({"rmm_async": True}, True),
        ({"rmm_async": False, "device_memory_limit": 0.5}, False),
        ({"rmm_pool_size": "1 GB", "rmm_allocator_external_lib_list": []}, False),
    ],
)
def test_rmm_is_shared_unless_the_user_has_chosen_its_libraries(options, shared):
    assert nannies.should_share_rmm(options) == shared


def run_with_dask_cuda(script, folder):
    """What `script` prints, as JSON, and its log."""
    if not find_spec("dask_cuda"):
        pytest.skip("dask-cuda is not installed")
    for name, text in STAND_INS.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    env = os.environ | {
        "PYTHONPATH": python_path(folder),
        "CUDA_VISIBLE_DEVICES": "3,5",
        "DASK_DISTRIBUTED__DIAGNOSTICS__NVML": "False",
    }
    done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout), done.stderr


def test_results_stay_on_the_device_beside_dask_cudas_store_and_spill_through_it(tmp_path):
    found, _ = run_with_dask_cuda(SPILLING_SCRIPT, tmp_path)
    assert found == {"resident": 8, "values": list(range(1, 9)), "spilled": True, "left": 0}


def test_dask_cuda_starts_one_worker_for_each_gpu_as_we_assume(tmp_path):
    found, log = run_with_dask_cuda(SCRIPT, tmp_path)
    assert found["differing"] == ["dashboard_prefix", "pid_file", "scheduler"]
    assert [flag for flag in found["unknown_flags"] if flag.startswith("--")] == []
    assert found["visible"] == "3,5"
    workers = found["workers"]
    assert {name: (w["visible"], w["device_limit"]) for name, w in workers.items()} == {
        "gpu-0": ("3,5", 2 * 10**9),
        "gpu-1": ("5,3", 3 * 10**9),
    }
    # A library that cannot switch to the pool costs a warning, not the worker.
    assert workers["gpu-0"]["allocators"] == ["rmm", "rmm"]
    assert workers["gpu-1"]["allocators"] == ["rmm", None]
    assert log.count("torch cannot use RMM's pool") == 1
    for worker in workers.values():
        assert (worker["pool"], worker["unshared"]) == (2**30, [False, True])
        assert (worker["at_birth"], worker["lifetime"]) == (worker["visible"], 3600)
        assert worker["has_context"]  # dask-cuda's preload got its argument
        assert (worker["threads"], worker["memory"], worker["own"]) == (1, 10**9, "1")
        assert (worker["resources"], worker["hosts"]) == ({"GPU": 1}, ["127.0.0.1"])
        assert "dask_cuda" in worker["packages"]  # by which its own workers are recognised
