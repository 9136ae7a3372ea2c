"""GPU workers that are not emulated: plain ones, and dask-cuda's wherever that is installed."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec

import dask.config
import pytest

from dask_hybrid.deploy.node import nannies
from tests.deploy.processes import ROOT

# NVIDIA's libraries, as far as dask-cuda uses them to start a worker.
STAND_INS = {
    "rmm.py": "",
    "cuda/__init__.py": "",
    "cuda/core.py": "class Device:\n    def set_current(self): pass",
    "pynvml.py": """
from types import SimpleNamespace
class NVMLError(Exception): pass
class NVMLError_NotSupported(NVMLError): pass
def nvmlInit(): pass
def nvmlDeviceGetCount(): return 8
def nvmlDeviceGetHandleByIndex(index): return index
def nvmlDeviceGetMemoryInfo(handle): return SimpleNamespace(total=(handle + 1) * 10**9)
def nvmlDeviceGetCpuAffinity(handle, words): return [2**64 - 1] * words
""",
}
SCRIPT = """
import asyncio, json, os
import dask_cuda
import dask_hybrid as dh
from dask_hybrid.deploy.node.nannies import gpu_nanny
from dask_hybrid.deploy.options import CUDA_OPTIONS, argument_names
from distributed import Client, Nanny, Worker
from tests.deploy.processes import by_name, facts, listening

def more(dask_worker):
    return facts(dask_worker) | {
        "packages": [type(p).__module__.split(".")[0] for p in dask_worker.plugins.values()],
        "device_limit": dask_worker.data.device_buffer.n,
        "own": os.environ["OWN"],
        "hosts": sorted({address.ip for address in listening()}),
    }

async def main():
    own = argument_names(dask_cuda.CUDAWorker) - argument_names(Nanny, Worker)
    nanny = gpu_nanny("tcp://127.0.0.1:1", devices=("5",), emulated=False, rmm_pool_size="1 GB")
    plugins = nanny.worker_kwargs["plugins"]
    gpu = {"device_memory_limit": 0.5, "memory_limit": "1 GB", "env": {"OWN": 1}}
    async with dh.HybridCluster(0, gpu, dashboard_address=None, asynchronous=True) as cluster:
        async with Client(cluster, asynchronous=True) as client:
            workers = by_name(await client.run(more))
    print(json.dumps({
        "differing": sorted(own ^ CUDA_OPTIONS),
        "pool": [p.initial_pool_size for p in plugins if hasattr(p, "initial_pool_size")],
        "workers": workers,
        "visible": os.environ["CUDA_VISIBLE_DEVICES"],
    }))

asyncio.run(main())
"""


async def test_without_dask_cuda_a_plain_worker_sees_only_its_gpu(monkeypatch):
    monkeypatch.setattr(nannies, "find_spec", lambda name: None)
    site = {"preload": ["site_a", "site_b"], "preload-argv": [["-a"], ["-b"]]}
    with dask.config.set({f"distributed.worker.{key}": value for key, value in site.items()}):
        nanny = nannies.gpu_nanny("tcp://127.0.0.1:1", devices=("5", "4"), emulated=False)
    await nanny.close()
    assert (nanny.env["CUDA_VISIBLE_DEVICES"], nanny.resources) == ("5", {"GPU": 1})
    assert nanny.preload == ["site_a", "site_b", "dask_hybrid.deploy.node.allocator"]
    assert nanny.preload_argv == [["-a"], ["-b"], []]


@pytest.mark.skipif(not find_spec("dask_cuda"), reason="dask-cuda is not installed")
def test_dask_cuda_starts_one_worker_for_each_gpu_as_we_assume(tmp_path):
    for name, text in STAND_INS.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    env = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT), *sys.path]),
        "CUDA_VISIBLE_DEVICES": "3,5",
        "DASK_DISTRIBUTED__DIAGNOSTICS__NVML": "False",
    }
    done = subprocess.run([sys.executable, "-c", SCRIPT], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert found["differing"] == ["dashboard_prefix", "pid_file", "scheduler"]
    assert (found["pool"], found["visible"]) == (["1 GB"], "3,5")
    workers = found["workers"]
    assert {name: (w["visible"], w["device_limit"]) for name, w in workers.items()} == {
        "gpu-0": ("3,5", 2 * 10**9),
        "gpu-1": ("5,3", 3 * 10**9),
    }
    for worker in workers.values():
        assert (worker["threads"], worker["memory"], worker["own"]) == (1, 10**9, "1")
        assert (worker["resources"], worker["hosts"]) == ({"GPU": 1}, ["127.0.0.1"])
        assert "dask_cuda" in worker["packages"]  # by which its own workers are recognised
