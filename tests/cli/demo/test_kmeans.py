import asyncio

import numpy as np
import pytest
from distributed import Client

from dask_hybrid.cli.demo import DemoError, kmeans
from dask_hybrid.cli.demo.run import (
    PINNED,
    PLUGIN,
    STOCK,
    RunResult,
    Workload,
    _run,
    check,
    summary,
    warm_up,
)
from simulation.standins import cupy_standin
from tests.clusters import cluster
from tests.devices.gpus import shared_cluster

POINTS = np.array([[0.0, 0], [0, 2], [10, 0], [10, 4]])
CENTRES = np.array([[1.0, 0], [9, 0], [99, 99]])
NEXT = [[0, 1], [10, 2], [99, 99]]


async def test_an_iteration_is_the_same_on_a_gpu_on_a_cpu_and_in_plain_numpy(tmp_path):
    np.save(path := tmp_path / "points.npy", POINTS)
    with cupy_standin.installed() as gpu:
        async with cluster(1, 1, emulate=False, plugin=False) as made:
            submit, (on_cpu,), (on_gpu,) = made.client.submit, made.cpus, made.gpus
            kept = submit(kmeans.load_on_gpu, path, slice(1), workers=on_gpu.address)
            parts = [
                await submit(kmeans.assign_on_gpu, kept, CENTRES, workers=on_gpu.address),
                await submit(kmeans.assign, POINTS[1:3], CENTRES, workers=on_gpu.address),
                await submit(kmeans.assign, POINTS[3:], CENTRES, workers=on_cpu.address),
            ]
    assert [part.pool for part in parts] == ["gpu", "gpu", "cpu"]
    assert POINTS[:1].nbytes in gpu.uploads and POINTS[1:3].nbytes in gpu.uploads
    assert kmeans.combine(CENTRES, parts).centres.tolist() == NEXT
    assert kmeans.plain_kmeans(POINTS, CENTRES, 1).tolist() == NEXT


@pytest.mark.parametrize("way", [PINNED, PLUGIN])
def test_the_gpu_keeps_the_chunks_from_one_iteration_to_the_next(way, tmp_path):
    points = np.random.default_rng(0).normal(size=(4000, 2))
    np.save(path := tmp_path / "points.npy", points)
    workload = Workload(path, [slice(2000), slice(2000, 4000)], CENTRES, 3)
    with cupy_standin.installed() as gpu, shared_cluster(cpus=0) as client:
        result = _run(client, workload, way, ["gpu-0"] if way == PINNED else [])
    assert gpu.uploads.count(points.nbytes // 2) == 2
    check([result], points, CENTRES)


async def test_warming_up_happens_on_the_threads_that_run_tasks(tmp_path):
    np.save(path := tmp_path / "points.npy", POINTS)

    def blocking(address):
        with Client(address, set_as_default=False) as client:
            warm_up(client, Workload(path, [slice(3)], CENTRES, 1))

    with cupy_standin.installed() as gpu:
        async with cluster(1, 1, emulate=False, plugin=False) as made:
            await asyncio.to_thread(blocking, made.scheduler.address)
            assert [worker.state.executed_count for worker in made.cpus + made.gpus] == [1, 1]
    assert POINTS[:3].nbytes in gpu.uploads


def test_points_far_from_the_origin_get_their_nearest_centre():
    assert kmeans.nearest(POINTS + 1e12, CENTRES + 1e12).tolist() == [0, 0, 1, 1]


def test_there_are_no_more_centres_than_distinct_points():
    centres = kmeans.first_centres(np.tile(POINTS, (5, 1)), 8, np.random.default_rng(0))
    assert sorted(centres.tolist()) == POINTS.tolist()


def result(name, seconds, centres=NEXT, overruns=0):
    iterations = [kmeans.Iteration(np.array(centres), np.array([2, 2, 0]))]
    tasks = [kmeans.ChunkResult(None, None, "gpu", seconds, i < overruns) for i in range(10)]
    return RunResult(name, seconds, iterations, tasks, started=0)


def test_wrong_centres_fail_the_demo():
    with pytest.raises(DemoError, match="'dask-hybrid' differ from plain NumPy's in iteration 1"):
        check([result(STOCK, 1), result(PLUGIN, 1, CENTRES)], POINTS, CENTRES)


def test_a_loss_is_called_a_loss_and_a_busy_machine_is_admitted():
    results = [result(PINNED, 2), result(STOCK, 1, overruns=5), result(PLUGIN, 2)]
    text = summary(results, {"prefixes": [{"functions": ["f"], "speedup": None}]}, emulated=True)
    assert "1.00x, which is no gain" in text and "0.50x, which is a loss" in text
    assert "too busy" in text
