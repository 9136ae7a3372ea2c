"""Crashes, late restrictions, long queues and many names must not harm other work."""

import os
import random

import dask
import pytest
from distributed import Client, Event, LocalCluster, wait

import dask_hybrid as dh
from dask_hybrid.scheduler.policy.cluster import Timings
from dask_hybrid.scheduler.policy.work import JobQueue
from simulation.simulator import Item, Simulation
from tests.clusters import LOCAL, cluster, until
from tests.scheduler.tasks import blocked, settled, wait_for, where


@pytest.mark.parametrize("allowed", [0, 1])
def test_a_task_that_kills_its_worker_fails_alone(allowed):
    def crash_at_fifty(i):
        if i == 50:
            os._exit(1)

    with (
        dask.config.set({"distributed.scheduler.allowed-failures": allowed}),
        LocalCluster(n_workers=1, threads_per_worker=1, **LOCAL) as local,
        Client(local) as client,
    ):
        client.register_plugin(dh.HybridScheduler())
        wait(futures := client.map(dh.hybrid(crash_at_fifty), range(100)))
        assert [i for i, future in enumerate(futures) if future.status == "error"] == [50]


@pytest.mark.parametrize("state", ["waiting", "no-worker"])
async def test_restrictions_that_reach_a_held_task_are_honoured(state):
    async with cluster(2, 1) as c:
        if state == "waiting":
            ahead = [c.client.submit(wait_for, "go")]
            futures = c.client.map(where, ahead * 9, range(9))
        else:
            ahead = c.client.map(blocked, ["go"] * 3, range(3))
            await settled(c, ahead, processing=3)
            futures = c.client.map(where, range(9))
        tasks = c.scheduler.tasks
        await until(lambda: all(f.key in tasks and tasks[f.key].state == state for f in futures))
        chosen = c.cpus[1].address
        c.scheduler.set_restrictions({future.key: {chosen} for future in futures})
        await Event("go", c.client).set()
        assert set(await c.client.gather(futures)) == {chosen}


@pytest.mark.parametrize("seed", range(8))
def test_no_amount_of_work_that_cannot_run_starves_work_that_can(seed):
    rng = random.Random(seed)
    simulation = Simulation(rng.randint(1, 3), 0, queue=JobQueue(rng.choice(["tqdp", "fifo"])))
    jobs, kinds = rng.choice([(600, 1), (300, 2), (40, 30), (1, 700)])
    stuck = [
        [Item(f"stuck{j % 7}-{k}", 1, 0.1, pool="gpu", priority=j % 2) for k in range(kinds)]
        for j in range(jobs)
    ]
    runnable = [Item(f"work{i}", 0.1, 0.1, pool=rng.choice([None, "cpu"])) for i in range(6)]
    for item in runnable[:3]:
        job = rng.choice(stuck)
        job.insert(rng.randint(0, len(job)), item)
    for item in runnable[3:]:
        stuck.insert(rng.randint(0, len(stuck)), [item])
    for number, job in enumerate(stuck):
        simulation.submit(job, client=str(number))
    simulation.run(until=2)
    assert [item.runs for item in runnable] == [1] * 6


def test_the_work_for_a_task_does_not_grow_with_the_number_of_names(monkeypatch):
    predict, calls = Timings._predict, []
    monkeypatch.setattr(Timings, "_predict", lambda *args: calls.append(1) or predict(*args))

    def predictions_a_task(names):
        calls.clear()
        items = [Item(f"kind{i}", 0.002, 0.001) for i in range(names) for _ in range(3)]
        Simulation(2, 1).run(items)
        return len(calls) / len(items)

    assert predictions_a_task(600) < 1.2 * predictions_a_task(200)
