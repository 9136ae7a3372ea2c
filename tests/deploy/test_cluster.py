"""A cluster of real processes on this machine."""

import os
import platform
import resource
import subprocess

import dask.config
import numpy as np
import psutil
import pytest
from distributed import Client
from distributed.core import Status

import dask_hybrid as dh
from dask_hybrid.core import config
from dask_hybrid.deploy.machine import find_machine
from dask_hybrid.scheduler.plugin import active_plugin
from tests.deploy.processes import by_name, facts, listening, worker_name
from tests.servers import until

EMPTY = {"cpu": 0, "gpu": 0, "dashboard_address": None, "asynchronous": True}


def page_faults():
    """Of making and freeing the same array again and again."""
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for _ in range(100):
        np.ones(2**17)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    settings = {"hybrid.emulate-gpu": True, "hybrid.directory": str(tmp_path_factory.mktemp("h"))}
    gpu = {"devices": "4,5", "resources": {"nvlink": 1}, "rmm_pool_size": "1 GB"}
    gpu["env"] = {"OMP_NUM_THREADS": 3}
    others = listening()
    with dask.config.set(settings):
        cluster = dh.HybridCluster(cpu=1, gpu=gpu, dashboard_address=":0")
    with cluster, Client(cluster, set_as_default=False) as client:
        client.others = others
        yield client


def test_each_gpu_gets_a_worker_and_cpu_workers_see_none(client):
    workers = by_name(client.run(facts))
    visible = {name: worker["visible"] for name, worker in workers.items()}
    assert visible == {"cpu-0": "", "gpu-0": "4", "gpu-1": "5"}
    assert workers["gpu-0"]["resources"] == {"GPU": 1, "nvlink": 1}
    assert workers["cpu-0"]["threads"] == max(find_machine().cores - 2, 1)
    assert {worker["memory"] for worker in workers.values()} == {find_machine().memory // 3}


def environment_at_birth(dask_worker):
    """What the kernel gave the process, and so what the user's script saw as it was imported."""
    environ = psutil.Process().environ()
    return dask_worker.name, environ["CUDA_VISIBLE_DEVICES"], environ["OMP_NUM_THREADS"] == "3"


def test_a_worker_has_its_environment_from_birth_also_after_a_restart(client):
    expected = [("cpu-0", "", False), *((f"gpu-{n}", str(4 + n), True) for n in range(2))]
    assert sorted(client.run(environment_at_birth).values()) == expected
    client.restart_workers(["gpu-1"])
    assert sorted(client.run(environment_at_birth).values()) == expected
    # Nothing is left behind for our other children to inherit.
    inherited = subprocess.check_output(["env", "-0"], text=True).split("\0")
    for name in ("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "MALLOC_TRIM_THRESHOLD_"):
        ours = [f"{name}={os.environ[name]}"] if name in os.environ else []
        assert [line for line in inherited if line.startswith(f"{name}=")] == ours


def test_the_plugin_places_hybrid_functions(client):
    where = dh.hybrid(worker_name)
    assert client.submit(where.on("cpu")).result() == "cpu-0"
    assert client.submit(where.on("gpu")).result().startswith("gpu-")
    active_plugin(client.cluster.scheduler).validate()


def test_nothing_listens_beyond_loopback(client):
    addresses = listening() - client.others
    for worker in client.run(facts).values():
        addresses |= listening(worker["pid"])
    assert {address.ip for address in addresses} == {"127.0.0.1"}
    assert client.cluster.scheduler.services["dashboard"].port in {a.port for a in addresses}


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_workers_reuse_freed_arrays(client):
    # With the nanny's setting, each array's 256 pages are faulted in anew.
    assert client.submit(page_faults).result() < 100 * 256 / 10


def test_it_is_an_ordinary_cluster(client):
    cluster = client.cluster
    assert repr(cluster).startswith("HybridCluster(")
    assert "HybridCluster" in cluster._repr_html_()
    assert cluster.plan == cluster.requested == cluster.observed
    with pytest.raises(ValueError, match="submits no jobs"):
        cluster.job_script()


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("scale", {}, "cpu= and gpu="),
        ("scale", {"n": 1, "gpu": 1}, "or else a total"),
        ("scale", {"cpu": 9, "gpu": -1}, "gpu is -1"),
        ("adapt", {"gpu": (2, 1)}, r"gpu is \(2, 1\)"),
        ("adapt", {"maximum_jobs": 2}, "maximum_jobs is not an option"),
    ],
)
def test_a_bad_size_changes_nothing(client, method, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        getattr(client.cluster, method)(**options)
    assert client.cluster.plan == client.cluster.observed


def test_scaling_a_pool_keeps_its_results_and_frees_its_devices(client):
    cluster = client.cluster
    # Scattered data cannot be computed again.
    data = [client.scatter(f"on {n}", workers=[f"gpu-{n}"], hash=False) for n in range(2)]
    cluster.scale(gpu=0)
    until(lambda: set(cluster.workers) == {"cpu-0"})
    assert client.gather(data) == ["on 0", "on 1"]

    cluster.scale(cpu=0, gpu=1)
    until(lambda: set(cluster.workers) == {"gpu-2"})
    assert client.gather(data) == ["on 0", "on 1"]
    assert by_name(client.run(facts))["gpu-2"]["visible"] == "4"
    # It has the settings under which the cluster was made.
    assert client.run(config.get, "emulate-gpu").popitem()[1] is True

    cluster.scale(0)
    until(lambda: not cluster.workers)


async def test_the_plugin_can_be_chosen_or_left_out():
    plugin = dh.HybridScheduler(queue="fifo")
    async with dh.HybridCluster(plugin=plugin, **EMPTY) as cluster:
        assert active_plugin(cluster.scheduler) is plugin and plugin.manager
    async with dh.HybridCluster(plugin=False, **EMPTY) as cluster:
        assert active_plugin(cluster.scheduler) is None
    with pytest.raises(TypeError, match=r"dh.HybridScheduler\(\) or False"):
        dh.HybridCluster(plugin=dh.HybridScheduler, **EMPTY)


async def test_pools_come_from_the_settings_only_if_none_is_given():
    def plan(**pools):
        cluster = dh.HybridCluster(asynchronous=True, **pools)
        cluster.status = Status.closed  # it was never started
        return sorted(cluster.plan)

    with dask.config.set({"hybrid.cluster": {"cpu": {"n-workers": 1}, "gpu": 1}}):
        assert plan(cpu=2) == ["cpu-0", "cpu-1"]
        with pytest.raises(ValueError, match="sees no GPUs"):
            plan()
        with dask.config.set({"hybrid.emulate-gpu": True}):
            assert plan() == ["cpu-0", "gpu-0"]
    with dask.config.set({"hybrid.emulate-gpus": 1}), pytest.raises(ValueError, match="mean"):
        plan()
    with pytest.raises(ValueError, match="cpu is 'all'"):
        plan(cpu="all")
