"""Trials and their backups on a validating cluster. Each body waits until the test lets it go."""

import threading
from collections import Counter, defaultdict
from contextlib import asynccontextmanager
from functools import partial

import dask
import dask.array as da
import numpy as np
import pytest
from dask.task_spec import Task, TaskRef
from distributed import wait

import dask_hybrid as dh
from dask_hybrid.scheduler.trials import is_pure
from tests.clusters import cluster, pool_here, until

OTHER = {"cpu": "gpu", "gpu": "cpu"}
began, doors = Counter(), defaultdict(threading.Event)


def enter(pool):
    """A function of its own, as a body may be pickled by value and would count in a copy."""
    began[pool] += 1
    assert doors[pool].wait(60)


def body(data=None, fails_on=()):
    enter(pool := pool_here())
    if pool in fails_on:
        raise OSError(f"on the {pool}")
    return pool


step = dh.step(dh.hybrid(body))


@asynccontextmanager
async def racing(function=step, **options):
    """A cluster, and a future whose task is running on both of its workers."""
    async with closed_doors() as c:
        data = c.client.submit(np.ones, 10, key="data")
        future = c.client.submit(function, data, **options)
        del data
        await until(lambda: began == {"cpu": 1, "gpu": 1})
        yield c, future


@asynccontextmanager
async def closed_doors():
    began.clear()
    doors.update(cpu=threading.Event(), gpu=threading.Event())
    async with cluster(
        1, 1, config={"distributed.scheduler.active-memory-manager.start": False}
    ) as c:
        try:
            yield c
        finally:
            for door in doors.values():
                door.set()
        await until(lambda: not stand_ins(c))


def stand_ins(c):
    return {key for key in c.scheduler.tasks if isinstance(key, tuple)}


def worker_of(c, pool):
    return (c.cpus if pool == "cpu" else c.gpus)[0]


@pytest.mark.parametrize(
    ("winner", "function"), [("cpu", step), ("gpu", dh.hybrid(dh.step(body)))], ids=["cpu", "gpu"]
)
async def test_the_first_result_counts_and_the_loser_is_known_to_be_busy(winner, function):
    async with racing(function) as (c, future):
        doors[winner].set()
        assert await future == winner
        loser = worker_of(c, OTHER[winner])
        assert c.scheduler.workers[loser.address].processing
        await until(lambda: not c.scheduler.workers[worker_of(c, winner).address].processing)
        for i in range(3):
            assert await c.client.submit(dh.hybrid(lambda i: pool_here()), i) == winner
        # The loser's worker has the winner's result too, while it is still computing its own.
        c.scheduler.request_acquire_replicas(loser.address, [future.key], stimulus_id="test")
        await until(lambda: future.key in loser.data)
        doors[OTHER[winner]].set()
        await until(lambda: not stand_ins(c))
        assert await future == loser.data[future.key] == winner
        (task,) = (await dh.story(c.client, future)).to_dict()["tasks"]
        outcomes = {attempt["pool"]: attempt["outcome"] for attempt in task["attempts"]}
        assert outcomes == {winner: "finished", OTHER[winner]: "overtaken"}
        await until(lambda: not any(w.sent for w in c.plugin.manager.tracker.workers.values()))
        rows = (await dh.status(c.client)).to_dict()["prefixes"]
        assert all(next(row for row in rows if row["prefix"] == "body")["seconds"].values())


async def test_a_losers_error_is_never_seen_and_it_keeps_no_input_alive():
    async with racing(fails_on=["gpu"]) as (c, future):
        doors["cpu"].set()
        assert await future == "cpu"
        await until(lambda: c.scheduler.tasks["data"].state == "released")
        doors["gpu"].set()
        await until(lambda: not stand_ins(c))
        assert await future == "cpu" and began.total() == 2


async def test_an_error_on_both_pools_is_the_tasks_own():
    async with racing(fails_on=["cpu", "gpu"]) as (_, future):
        doors["cpu"].set()
        doors["gpu"].set()
        with pytest.raises(OSError, match="on the"):
            await future


@pytest.mark.parametrize("killed", ["cpu", "gpu"])
@pytest.mark.parametrize("moment", ["racing", "won", "lost"])
async def test_a_worker_may_die_at_any_point(killed, moment):
    async with racing() as (c, future):
        if moment != "racing":
            doors[killed if moment == "won" else OTHER[killed]].set()
            await wait(future)
        await worker_of(c, killed).close(executor_wait=False)
        await until(lambda: len(c.scheduler.workers) == 1)
        c.scheduler.validate_state()
        doors[OTHER[killed]].set()
        await until(lambda: c.scheduler.tasks[future.key].state == "memory")
        assert await c.client.submit(str, future) == OTHER[killed]


@pytest.mark.parametrize("mishap", ["cancel", "death", "unregister", "unseen release"])
async def test_the_moment_between_a_win_and_its_key_is_safe(mishap):
    async with racing() as (c, future):
        cpu, ts, unheard = c.cpus[0], c.scheduler.tasks[future.key], []
        # The worker never hears that it should hand the result over.
        cpu.stream_handlers["compute-task"] = lambda **message: unheard.append(message["key"])
        doors["cpu"].set()
        await until(lambda: future.key in unheard)
        c.scheduler.validate_state()
        if mishap == "cancel":
            await future.cancel()
            await until(lambda: "data" not in c.scheduler.tasks)
            return
        if mishap == "unseen release":
            c.scheduler.remove_plugin("hybrid")
            c.scheduler.client_releases_keys([future.key], c.client.id)
            await until(lambda: not any("trial" in str(key) for key in c.scheduler.tasks))
            return
        if mishap == "death":
            await cpu.close()
        else:
            await c.client.unregister_scheduler_plugin("hybrid")
            await until(lambda: len(ts.dependencies) == 1)
            await cpu.close()
        doors["gpu"].set()
        assert await future == "gpu"


@pytest.mark.parametrize("winner", ["cpu", "gpu"])
async def test_a_released_result_is_computed_again_on_the_worker_that_won(winner):
    async with racing(key="result") as (c, future):
        worker = worker_of(c, winner)
        doors[winner].set()
        # As an input of a result that it keeps, the worker remembers the key.
        await wait(kept := c.client.submit(str, future, workers=worker.address))
        await worker_of(c, OTHER[winner]).close(executor_wait=False)
        future.release()
        await until(lambda: "result" not in worker.data and len(c.scheduler.workers) == 1)
        again = c.client.submit(step, c.client.submit(np.ones, 10, key="data"), key="result")
        assert await again == await kept == winner
        assert not any(isinstance(key, tuple) for key in worker.state.tasks)


@pytest.mark.parametrize("ending", ["cancel", "release"])
async def test_a_task_that_is_no_longer_wanted_leaves_only_its_busy_workers(ending):
    async with racing() as (c, future):
        await future.cancel() if ending == "cancel" else future.release()
        await until(lambda: c.scheduler.tasks.keys() == stand_ins(c))
        assert all(worker.processing for worker in c.scheduler.workers.values())
        c.scheduler.validate_state()
        c.plugin.validate()


@pytest.mark.filterwarnings("ignore:Scheduler already contains a plugin")
@pytest.mark.parametrize("successor", [True, False])
async def test_the_plugin_may_leave_during_a_race(successor):
    async with racing() as (c, future):
        former = c.plugin
        if successor:
            await c.client.register_plugin(dh.HybridScheduler())
        else:
            await c.client.unregister_scheduler_plugin("hybrid")
        await until(lambda: former.manager is None)
        doors["cpu"].set()
        doors["gpu"].set()
        assert await future in OTHER and former.failure is None


async def test_a_function_that_is_not_declared_never_runs_twice():
    async with closed_doors() as c:
        future = c.client.submit(dh.hybrid(body))
        await until(began.total)
        (pool,) = began
        manager = c.plugin.manager
        manager.policy.dispatch(manager.records[future.key].task.start + 3600)
        assert not stand_ins(c) and sum(job.left for job in manager.policy.state.queue.jobs) == 1
        doors[pool].set()
        assert await future == pool and began.total() == 1


def increment(x):
    x += 1
    return x


class Tally:
    pass


@pytest.mark.parametrize("hazard", ["writer", "actor", "list"])
async def test_a_step_that_could_change_its_input_never_runs_twice(hazard):
    async with closed_doors() as c:
        holder = {"workers": c.gpus[0].address}
        if hazard == "actor":
            future = c.client.submit(step, c.client.submit(Tally, actor=True, **holder))
        elif hazard == "list":  # of which a body gets no copy
            future = c.client.submit(step, c.client.submit(list, "ab", **holder))
        else:  # a backup would fetch what the trial has written
            data = c.client.submit(np.zeros, 3, **holder)
            fused = Task("fused", step, Task(None, dh.step(increment), TaskRef(data.key)))
            future = c.client.get({"fused": fused}, "fused", sync=False)
        await until(began.total)
        assert not stand_ins(c)
        for door in doors.values():
            door.set()
        await future
        assert began.total() == 1


async def test_a_loser_that_ends_with_the_winner_is_not_counted():
    async with racing() as (c, future):
        handlers, reports = c.scheduler.stream_handlers, []
        handle = handlers["task-finished"]
        handlers["task-finished"] = lambda **report: reports.append(report)
        for door in doors.values():
            door.set()
        await until(lambda: len(reports) == 2)
        handlers["task-finished"] = handle
        for report in reports:
            handle(**report)
        await future
        rows = (await dh.status(c.client)).to_dict()["prefixes"]
        counts = {row["prefix"]: sum(row["tasks"].values()) for row in rows}
        counts.pop("data", None)  # It may have ended before the plugin had anything to watch.
        assert counts == {"body": 1}


def log(x):
    return x


ARRAY = da.ones(4, chunks=4)


@pytest.mark.parametrize(
    ("collection", "expected"),
    [
        (np.exp(ARRAY) + 1, True),
        (ARRAY.map_blocks(dh.step(dh.hybrid(log))), True),
        (ARRAY.map_blocks(partial(dh.hybrid(dh.step(log)))), True),
        (ARRAY.map_blocks(dh.hybrid(log)), False),
        (ARRAY.map_blocks(dh.hybrid(np.sqrt)), False),
        (ARRAY.map_blocks(dh.step(dh.hybrid(log))).map_blocks(log), False),
        (da.store(np.exp(ARRAY), np.empty(4), compute=False), False),
        (dask.delayed(dh.step(dh.hybrid(log)))(partial(next, iter([1]))), False),
        (dask.delayed(np.sqrt)(4), False),
    ],
    ids=lambda value: value if isinstance(value, bool) else "",
)
def test_only_steps_and_dasks_own_array_tasks_may_repeat(collection, expected):
    class Spec:
        def __init__(self, key, run_spec):
            self.key, self.run_spec, self.dependencies = key, run_spec, ()

    graph = dask.base.collections_to_expr([collection]).optimize().__dask_graph__()
    assert all(is_pure(Spec(*item)) for item in graph.items()) == expected
