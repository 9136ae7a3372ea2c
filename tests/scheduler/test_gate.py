"""The traps of holding tasks in no-worker, each on a validating scheduler."""

import asyncio

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import Event, Status, get_worker, secede, wait, worker_client
from distributed.scheduler import NoValidWorkerError

import dask_hybrid as dh
from tests.clusters import cluster, pool_here, until
from tests.scheduler.tasks import (
    UNRESTRICTED,
    blocked,
    restrictions,
    settled,
    states,
    timed,
    wait_for,
    where,
)


async def test_held_tasks_are_bound_only_when_a_slot_is_free_and_come_back_unrestricted():
    async with cluster(2, 1) as c:
        futures = c.client.map(blocked, ["go"] * 9, range(9))
        await settled(c, futures, processing=3)
        await Event("go").set()
        assert set(await c.client.gather(futures)) == {"cpu", "gpu"}
        assert {restrictions(c.scheduler.tasks[f.key]) for f in futures} == {UNRESTRICTED}


async def test_keys_submitted_again_while_running_finish_once():
    async with cluster(1, 1) as c:
        tasks = [dask.delayed(blocked, pure=True)("go", i) for i in range(6)]
        first = c.client.compute(tasks)
        await settled(c, first, processing=2)
        other = await c.connect()
        second = other.compute(tasks)
        await until(lambda: all(len(c.scheduler.tasks[f.key].who_wants) == 2 for f in first))
        await Event("go").set()
        assert await other.gather(second) == await c.client.gather(first)
        assert sum(w.state.executed_count for w in c.cpus + c.gpus) == 6


attempts = []


def fail_twice():
    attempts.append(pool_here())
    if len(attempts) < 3:
        raise OSError("not yet")
    return attempts[-1]


async def test_a_retry_is_placed_like_the_first_attempt():
    attempts.clear()
    async with cluster(3, 1) as c:
        await c.client.submit(dh.hybrid(cpu=None, gpu=fail_twice), retries=2)
    assert attempts == ["gpu"] * 3


async def test_a_failed_task_is_placed_again_when_the_user_retries_it():
    attempts[:] = ["gpu"]
    async with cluster(3, 1) as c:
        future = c.client.submit(dh.hybrid(cpu=None, gpu=fail_twice))
        with pytest.raises(OSError, match="not yet"):
            await future
        await future.retry()
        assert await future == "gpu"


async def test_unregistering_releases_held_tasks_with_their_own_restrictions():
    async with cluster(0, 1) as c:
        await c.add("cpu", resources={"DISK": 1})
        free = c.client.map(blocked, ["go"] * 5, range(5))
        await settled(c, free, processing=2)
        limited = c.client.submit(blocked, "go", -1, resources={"DISK": 1})
        after = c.client.submit(where, limited)
        await until(lambda: states(c, [limited, after]) == ["no-worker", "waiting"])
        await c.client.unregister_scheduler_plugin("hybrid")
        await until(lambda: not c.scheduler.unrunnable)
        assert restrictions(c.scheduler.tasks[limited.key]) == (None, None, {"DISK": 1}, False)
        assert restrictions(c.scheduler.tasks[after.key]) == UNRESTRICTED
        await Event("go").set()
        await c.client.gather([*free, after])
        assert await limited == "cpu"


@pytest.mark.filterwarnings("ignore:Scheduler already contains a plugin")
async def test_a_replacement_takes_over_the_held_tasks_and_what_was_learned():
    async with cluster(1, 1) as c:
        await c.client.submit(timed("earlier"))
        futures = c.client.map(blocked.on("gpu"), ["go"] * 5, range(5))
        await settled(c, futures, processing=1)
        former = c.plugin
        await c.client.register_plugin(dh.HybridScheduler(queue="fifo"))
        assert former.manager is None
        assert "earlier" in {m.prefix for m in c.plugin.manager.policy.state.durations.curves}
        await Event("go").set()
        assert await c.client.gather(futures) == ["gpu"] * 5
        assert {restrictions(c.scheduler.tasks[f.key]) for f in futures} == {UNRESTRICTED}


@pytest.mark.filterwarnings("ignore:.*tasks are waiting")
async def test_the_no_workers_timeout_fails_only_tasks_that_nobody_can_run():
    async with cluster(1, 0, config={"distributed.scheduler.no-workers-timeout": "1 hour"}) as c:
        futures = c.client.map(blocked, ["go"] * 3, range(3))
        await settled(c, futures, processing=1)
        # This one came later, so the others have waited longer when it fails.
        await settled(c, [stranded := c.client.submit(timed(cpu=None))], processing=0)
        for _ in range(2):  # Each time, three quarters of an hour pass.
            c.plugin.manager.tick()
            for ts in c.scheduler.unrunnable:
                c.scheduler.unrunnable[ts] -= 45 * 60
        with pytest.raises(NoValidWorkerError):
            await stranded
        await Event("go").set()
        assert await c.client.gather(futures) == ["cpu"] * 3


async def test_work_submitted_to_an_empty_cluster_runs_when_a_worker_joins():
    async with cluster(0, 0) as c:
        futures = c.client.map(timed(), range(4))
        await settled(c, futures, processing=0)
        assert c.scheduler.adaptive_target() >= 1
        await c.add("cpu")
        assert await c.client.gather(futures) == ["cpu"] * 4


async def test_a_paused_worker_gets_nothing_until_it_runs_again():
    async with cluster(0, 1) as c:
        c.gpus[0].status = Status.paused
        await until(lambda: not c.scheduler.running)
        futures = c.client.map(timed(), range(4))
        await settled(c, futures, processing=0)
        c.gpus[0].status = Status.running
        assert await c.client.gather(futures) == ["gpu"] * 4


@dh.hybrid
def fibonacci(n):
    if n < 2:
        return n
    with worker_client() as client:
        return sum(client.gather([client.submit(fibonacci, n - i) for i in (1, 2)]))


@dh.hybrid
def secede_and_wait():
    secede()
    return wait_for("go")


async def test_tasks_that_submit_tasks_do_not_deadlock_one_slot():
    async with cluster(0, 1) as c:
        assert await c.client.submit(fibonacci, 4) == 3


async def test_a_seceded_task_frees_its_slot():
    async with cluster(0, 1) as c:
        seceded = c.client.submit(secede_and_wait)
        await until(lambda: c.gpus[0].state.long_running)
        assert await c.client.submit(timed()) == "gpu"
        await Event("go").set()
        await seceded


def mark_pool(block):
    return block + (pool_here() == "gpu")


@pytest.mark.parametrize("pool", [None, "gpu"])
async def test_a_hybrid_function_after_a_p2p_shuffle_finishes_in_its_pool(pool):
    function = dh.hybrid(mark_pool).on(pool) if pool else dh.hybrid(mark_pool)
    async with cluster(2, 1) as c:
        x = da.zeros((12, 12), chunks=(2, 12)).rechunk((12, 2), method="p2p")
        result = await c.client.compute(x.map_blocks(function, meta=np.empty((0, 0))))
    assert set(result.flat) <= ({1} if pool else {0, 1})


class Holder:
    def __init__(self, function):
        self.function = function

    def call(self):
        return self.function(1)


async def test_an_actor_that_holds_a_hybrid_function_is_left_to_dask():
    async with cluster(1, 1) as c:
        actor = await c.client.submit(Holder, dh.hybrid(abs), actor=True)
        assert await actor.call() == 1


async def test_a_choice_of_workers_is_respected_and_restored():
    async with cluster(3, 1) as c:
        allowed = {c.cpus[0].address, c.gpus[0].address}
        futures = c.client.map(where, range(20), workers=list(allowed))
        assert set(await c.client.gather(futures)) == allowed
        assert restrictions(c.scheduler.tasks[futures[0].key]) == (allowed, None, None, False)


async def test_a_resource_of_the_users_own_is_respected_and_given_back_to_the_worker():
    async with cluster(2, 1) as c:
        rich = await c.add("cpu", resources={"MEMORY": 10})
        futures = c.client.map(where, range(8), resources={"MEMORY": 6})
        assert set(await c.client.gather(futures)) == {rich.address}
        assert c.scheduler.workers[rich.address].used_resources == {"MEMORY": 0}


async def test_allow_other_workers_does_not_escape_the_hold():
    async with cluster(2, 1) as c:
        options = {"workers": ["tcp://127.0.0.1:1"], "allow_other_workers": True}
        futures = c.client.map(blocked.on("gpu"), ["go"] * 4, range(4), **options)
        await settled(c, futures, processing=1)
        await Event("go").set()
        assert await c.client.gather(futures) == ["gpu"] * 4
        assert c.scheduler.tasks[futures[0].key].loose_restrictions


async def test_plain_and_pinned_tasks_keep_their_restrictions_and_count_as_load():
    async with cluster(1, 1) as c:
        pinned = c.client.map(blocked, ["go"] * 3, range(3), resources={"GPU": 1})
        await settled(c, pinned, processing=3)
        assert restrictions(c.scheduler.tasks[pinned[0].key]) == (None, None, {"GPU": 1}, False)
        assert set(await c.client.gather(c.client.map(timed(), range(6)))) == {"cpu"}
        plain = c.client.submit(wait_for, "go")
        await settled(c, [plain], processing=1)
        assert restrictions(c.scheduler.tasks[plain.key]) == UNRESTRICTED
        await Event("go").set()
        assert await c.client.gather(pinned) == ["gpu"] * 3


calls = []


@dh.hybrid
def mostly_quick(i):
    calls.append(i)
    if i == 60:
        wait_for("go")


async def test_tasks_queued_behind_a_straggler_are_taken_back_and_run_once():
    calls.clear()
    async with cluster(2, 0) as c:
        futures = c.client.map(mostly_quick, range(200))
        await wait(futures[:60] + futures[61:])
        await Event("go").set()
        await wait(futures)
    assert sorted(calls) == list(range(200))


async def test_hybrid_tasks_get_turns_beside_a_flood_of_queued_plain_ones():
    async with cluster(1, 0) as c:
        flood = c.client.map(wait_for, ["go"] * 30, range(30))
        await until(lambda: c.scheduler.queued)
        hybrid = c.client.submit(timed())
        await until(lambda: hybrid.key in c.scheduler.tasks)
        await Event("go").set()
        await wait([*flood, hybrid])
        ended = [each.key for each in c.scheduler.transition_log if each.finish == "memory"]
    assert ended.index(hybrid.key) < 10


@pytest.mark.parametrize("broken", ["dispatch", "finished"])
async def test_a_fault_in_the_plugin_is_reported_and_dask_finishes_the_job(broken, monkeypatch):
    async with cluster(1, 1) as c:
        futures = c.client.map(blocked, ["go"] * 6, range(6))
        await settled(c, futures, processing=2)
        monkeypatch.setattr(c.plugin.manager.policy, broken, lambda *args, **kwargs: 1 / 0)
        with pytest.warns(UserWarning, match="HybridScheduler failed with ZeroDivisionError"):
            await Event("go").set()
            assert set(await c.client.gather(futures)) <= {"cpu", "gpu"}
        with pytest.raises(ZeroDivisionError):
            c.plugin.validate()
        await c.client.unregister_scheduler_plugin("hybrid")


alive = {"now": 0, "peak": 0}


class Chunk:
    """Says that it is 8 MB, and counts how many of its kind were made but not yet used."""

    def __init__(self, i):
        alive["now"] += 1
        alive["peak"] = max(alive.values())

    def __sizeof__(self):
        return 8_000_000


def use(chunk):
    timed(gpu=0.01).gpu_body()
    alive["now"] -= 1
    return get_worker().address


async def test_inputs_that_are_all_needed_at_once_do_not_wait_for_unrelated_gpu_work():
    async with cluster(2, 1, config={"distributed.scheduler.bandwidth": 1e11}) as c:
        with dask.annotate(priority=1):
            earlier = [dask.delayed(blocked.on("gpu"))("go", i) for i in range(3)]
        chunks = [dask.delayed(dh.hybrid(Chunk).on("cpu"))(i) for i in range(30)]
        count = dask.delayed(dh.hybrid(len).on("cpu"))(chunks)
        *waiting, counted = c.client.compute([*earlier, count], optimize_graph=False)
        assert await counted == 30
        await Event("go").set()
        await wait(waiting)


async def test_producers_do_not_run_ahead_of_a_slow_gpu(monkeypatch):
    # How many consumers are sent ahead would otherwise depend on their measured duration.
    monkeypatch.setattr("dask_hybrid.scheduler.policy.core.LEAD", 0)
    alive.update(now=0, peak=0)
    async with cluster(3, 1, config={"distributed.scheduler.bandwidth": 1e11}) as c:
        consume = dask.delayed(dh.hybrid(cpu=None, gpu=use))
        tasks = [consume(dask.delayed(Chunk)(i)) for i in range(40)]
        await asyncio.gather(*c.client.compute(tasks, optimize_graph=False))
    assert alive["peak"] <= 2 * 4 + 4  # twice the slots, and one being made in each
