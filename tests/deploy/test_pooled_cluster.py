"""Jobs that are real processes, started by dask-jobqueue's local cluster."""

import os
import signal

import dask.config
import pytest
from dask_jobqueue.local import LocalCluster
from distributed import Client

import dask_hybrid as dh
from tests.clusters import until
from tests.deploy.processes import by_name, facts, python_path, worker_name

# dask-jobqueue leaves the pipes of its local jobs open.
pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")


async def test_jobs_of_two_pools_scale_apart_and_a_lost_one_is_replaced(monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONPATH", python_path())
    cpu = {"cores": 1, "memory": "1 GiB", "worker_extra_args": ["--lifetime", "1h"]}
    gpu = {"cores": 3, "memory": "2 GiB", "processes": 1, "cache_directory": "$NODE_SSD/c"}
    settings = {"hybrid.emulate-gpu": True, "distributed.deploy.lost-worker-timeout": "10ms"}
    options = {"system": LocalCluster, "dashboard_address": None, "asynchronous": True}
    with dask.config.set(settings):
        async with (
            dh.HybridCluster(cpu, gpu, **options) as cluster,
            Client(cluster, asynchronous=True) as client,
        ):
            monkeypatch.setenv("NODE_SSD", str(tmp_path))  # only the node has it
            cluster.scale(cpu=1, gpu=1)
            await client.wait_for_workers(3)
            workers = by_name(await client.run(facts))
            assert {name: (w["threads"], w["memory"]) for name, w in workers.items()} == {
                "cpu-job-0-cpu-0": (1, 2**30),
                "gpu-job-0-gpu-0": (1, 2**30),
                "gpu-job-0-cpu-0": (2, 2**30),
            }
            assert workers["cpu-job-0-cpu-0"]["lifetime"] == 3600
            assert workers["gpu-job-0-cpu-0"]["cache"] == str(tmp_path / "c")
            assert await client.submit(dh.hybrid(worker_name).on("gpu")) == "gpu-job-0-gpu-0"

            os.kill(int(cluster.workers["cpu-job-0"].job_id), signal.SIGKILL)
            await until(lambda: cluster.observed == {"gpu-job-0", "cpu-job-1"}, timeout=60)

            data = await client.scatter("kept", workers=["gpu-job-0-gpu-0"])
            cluster.scale(gpu=0)
            await cluster
            assert set(cluster.workers) == cluster.plan == {"cpu-job-1"}
            assert await data == "kept"
