"""The plan knows where data is: it reads chunks where they are used, and moves persisted ones."""

import asyncio
import time
import uuid
from functools import partial

import dask
import dask.array as da
import numpy as np
import pytest
import zarr
from distributed import futures_of, get_worker, wait

import dask_hybrid as dh
from dask_hybrid.core.durations import Signature
from dask_hybrid.scheduler import gate, manager
from dask_hybrid.scheduler.policy.work import Inputs, TaskKind
from simulation import programs
from simulation.simulator import Item, Simulation
from tests.clusters import cluster, pool_here, until
from tests.scheduler.tasks import UNRESTRICTED, restrictions, settled

CHUNK = 2**17  # bytes
SLOW_NETWORK = {"distributed.scheduler.bandwidth": "1 MB"}  # no single task repays a move


def read(i):
    return np.full(CHUNK // 8, float(i))


@dh.hybrid
def step(chunk, keeps=False):
    time.sleep(0.05 if pool_here() == "cpu" else 0)
    return chunk + 1 if keeps else float(chunk[0])


@pytest.fixture
def unhurried(monkeypatch):
    """On any machine, the next graph comes in time."""
    monkeypatch.setattr(gate, "PAUSE", 60)


async def scattered(c, on_cpu):
    """That many chunks on the CPU worker, and one on each GPU worker."""
    homes = c.cpus * on_cpu + c.gpus
    chunks = [c.client.submit(read, i, workers=w.address) for i, w in enumerate(homes)]
    await wait(chunks)
    return chunks


def holders(c, futures):
    return {ws.address for future in futures for ws in c.scheduler.tasks[future.key].who_has}


@pytest.mark.parametrize("gpus", [1, 2])
async def test_chunks_that_are_read_round_after_round_move_to_the_pool_that_suits_them(gpus):
    async with cluster(1, gpus, config=SLOW_NETWORK) as c, asyncio.timeout(60):
        chunks = await scattered(c, on_cpu=2)
        while c.cpus[0].address in holders(c, chunks):
            results = await c.client.gather(c.client.map(step, chunks, pure=False))
            assert results == list(range(len(chunks)))


async def test_data_that_is_persisted_again_is_read_where_the_last_had_to_move(no_recalls):
    async with cluster(1, 1, config=SLOW_NETWORK) as c, asyncio.timeout(60):
        chunks = await scattered(c, on_cpu=2)
        while c.cpus[0].address in holders(c, chunks):
            await c.client.gather(c.client.map(step, chunks, pure=False))
        await wait(again := c.client.map(read, [10, 11, 12]))
        assert holders(c, again) == {c.gpus[0].address}


async def test_data_that_reaches_a_worker_after_it_has_retired_keeps_its_old_copy():
    unmanaged = {"distributed.scheduler.active-memory-manager.start": False}
    async with cluster(1, 1, config=SLOW_NETWORK | unmanaged) as c, asyncio.timeout(60):
        (cpu,), (gpu,), migrator = c.cpus, c.gpus, c.plugin.manager.locations.migrator
        chunks = await c.client.scatter([read(i) for i in range(3)], workers=cpu.address)
        (measured,) = await scattered(c, on_cpu=0)
        tick, migrator.tick = migrator.tick, lambda: None  # so that the copies come between ticks
        while not migrator._under_way:
            await wait(c.client.map(step, [*chunks, measured], pure=False))
            tick()
        moving = {chunk.parts[0].key for chunk in migrator._under_way}
        await until(lambda: all(len(c.scheduler.tasks[key].who_has) == 2 for key in moving))
        await c.scheduler.retire_workers([gpu.address], close_workers=False, remove=False)
        c.scheduler.add_keys(gpu.address, moving)  # as a transfer that ends only now would
        tick()
        await gpu.close()
        assert [x[0] for x in await c.client.gather(chunks)] == [0, 1, 2]


class Table:
    def __sizeof__(self):
        return CHUNK

    def size(self):
        return CHUNK


async def test_a_large_actor_that_is_used_round_after_round_stays_on_its_worker():
    use = dh.hybrid(lambda actor: time.sleep(0.05 if pool_here() == "cpu" else 0))
    async with cluster(1, 1, config=SLOW_NETWORK) as c, asyncio.timeout(60):
        homes = c.cpus * 3 + c.gpus
        actors = [c.client.submit(Table, actor=True, workers=w.address) for w in homes]
        for _ in range(10):
            await wait(c.client.map(use, actors, pure=False))
            c.plugin.manager.locations.migrator.tick()
        for actor, home in zip(actors, homes, strict=True):
            assert home.address in holders(c, [actor])
            assert await (await actor).size() == CHUNK


def chunks_from(source, count):
    """An array whose tasks make their chunks, or read them from something that they share."""
    if source == "made":
        return da.random.default_rng().random(count * CHUNK // 8, chunks=CHUNK // 8)
    stored = zarr.ones(count * CHUNK // 8, chunks=CHUNK // 8)
    return da.from_array(stored, chunks=stored.chunks, name=f"stored-{uuid.uuid4().hex}")


@pytest.mark.parametrize("source", ["made", "stored"])
async def test_a_first_persist_is_read_where_the_next_graph_uses_it(source, unhurried):
    async with cluster(2, 1, config={"distributed.scheduler.bandwidth": "1 kB"}) as c:
        for _ in range(2):  # the first shows how large a chunk is
            x, other = (c.client.persist(chunks_from(source, 8)) for _ in range(2))
            await settled(c, futures_of([x, other]), processing=0)
            await c.client.compute(x.map_blocks(step.on("gpu"), keeps=True, dtype=float).sum())
        assert holders(c, futures_of(x)) == {c.gpus[0].address}


async def test_a_first_persist_is_not_read_into_a_gpu_worker_that_lacks_the_memory(
    unhurried, no_recalls
):
    async with cluster(2, 0, config={"distributed.scheduler.bandwidth": "1 kB"}) as c:
        small = await c.add("gpu", memory_limit=8 * CHUNK)
        await until(lambda: c.plugin.manager.tracker.pool("gpu"))
        for pool in ("gpu", None):  # the first shows how large a chunk is
            x = c.client.persist(chunks_from("made", 24))
            await settled(c, futures_of(x), processing=0)
            function = step.on(pool) if pool else step
            await c.client.compute(x.map_blocks(function, keeps=True, dtype=float).sum())
        keys = {future.key for future in futures_of(x)}
        assert sum(key in keys and what == "compute-task" for key, what, *_ in small.state.log) <= 8


@pytest.mark.parametrize("is_unregistered", [False, True])
async def test_a_persist_that_nothing_uses_is_left_to_dask(is_unregistered, monkeypatch):
    async with cluster(2, 1) as c:
        monkeypatch.setattr(gate, "PAUSE", 60 if is_unregistered else gate.PAUSE)
        futures = futures_of(c.client.persist(chunks_from("made", 8)))
        if is_unregistered:
            await settled(c, futures, processing=0)
            await c.client.unregister_scheduler_plugin("hybrid")
        await wait(futures, timeout=30)
        assert {restrictions(c.scheduler.tasks[f.key]) for f in futures} == {UNRESTRICTED}


@pytest.mark.filterwarnings("ignore:HybridScheduler failed")
async def test_a_paused_persist_survives_the_plugins_failure(unhurried, monkeypatch):
    async with cluster(2, 1) as c:
        futures = futures_of(c.client.persist(chunks_from("made", 8)))
        await settled(c, futures, processing=0)
        monkeypatch.setattr(manager, "analyze_graph", None)
        await wait([*futures, c.client.submit(abs, 1)], timeout=30)
        assert isinstance(c.plugin.failure, TypeError)
        await c.client.unregister_scheduler_plugin("hybrid")


async def test_later_work_does_not_overtake_a_paused_persist(unhurried):
    async with cluster(1, 1) as c:
        futures = futures_of(c.client.persist(chunks_from("made", 2), priority=1))
        await settled(c, futures, processing=0)
        await wait(c.client.map(abs, range(8)))
        sent = [t.key for t in c.scheduler.transition_log if t.finish == "processing"]
        assert set(sent[:2]) == {future.key for future in futures}


async def test_state_that_each_round_replaces_moves_too():
    async with cluster(1, 1, config=SLOW_NETWORK) as c, asyncio.timeout(60):
        chunks, rounds = await scattered(c, on_cpu=2), 0
        while c.cpus[0].address in holders(c, chunks):
            await wait(chunks := c.client.map(step, chunks, keeps=True))
            rounds += 1
        assert [x[0] for x in await c.client.gather(chunks)] == [rounds + i for i in range(3)]


def test_a_move_is_sent_although_its_job_is_too_far_back_to_be_planned():
    simulation = Simulation(1, 1)
    for client in range(60):
        simulation.submit([Item("short", 0.1, 0.1) for _ in range(3)], str(client))
    policy, gpu = simulation.policy, simulation.workers[1]
    kind, job = TaskKind(Signature("long", ("long",))), policy.job_for("mover", 0)
    tasks = [policy.add(Item("long", 1, 1), kind, job, (0, i)) for i in range(100)]
    policy.ready(tasks[0], Inputs(destination=gpu.address))
    assert (tasks[0], gpu) in policy.dispatch(0)


def test_a_read_that_is_taken_back_is_sent_again_at_once():
    def program():
        read = partial(Item, "read", 0.002, 0.002, nbytes=CHUNK, plain=True, persisted=True)
        reads = [read() for _ in range(8)]
        return [i for each in reads for i in (each, Item("step", 0.05, 0.002, [each], pool="gpu"))]

    def give_the_last_back(task, worker):  # as `Gate.recall` has it done
        if task.key is not items[-2]:
            return arrive(task, worker)
        simulation._arrive = arrive
        policy.remove(task, simulation.now)
        again = policy.add(task.key, task.kind, task.job, task.priority, node=task.node)
        simulation._tasks[task.key] = again
        simulation._ready(task.key)

    simulation, items = Simulation(1, 1, bandwidth=1e3), program()
    simulation.run(program())  # shows how large a chunk is
    policy, arrive, simulation._arrive = simulation.policy, simulation._arrive, give_the_last_back
    assert simulation.run(items) < 1


async def test_a_task_that_is_taken_back_has_not_used_its_chunk_twice():
    async with cluster(1, 1) as c:
        chunk, *_ = await scattered(c, on_cpu=1)
        future = c.client.submit(dh.hybrid(cpu=None, gpu=len), chunk, resources={"absent": 1})
        await settled(c, [future], processing=0)
        c.scheduler.transitions({future.key: "released"}, "test")
        await settled(c, [future], processing=0)
        assert c.plugin.manager.locations.migrator.chunks[chunk.key].reads == 1


def test_a_gpus_trial_leaves_the_chunk_that_was_read_for_a_cpus():
    reads = [
        Item("read", 0.02, 0.03, nbytes=programs.CHUNK, plain=True, persisted=True)
        for _ in range(64)
    ]
    kernels = [Item("kernel", 0.25, 0.01, [read], 8) for read in reads]
    programs.node().run([item for pair in zip(reads, kernels, strict=True) for item in pair])
    first = min(reads, key=lambda read: read.stop)
    assert first.worker.pool == "cpu" and first.dependents[0].worker is first.worker


async def test_a_chunk_is_read_on_the_worker_that_will_use_it(unhurried):
    def read_here(i):
        return read(i), get_worker().address

    @dh.hybrid
    def is_local(chunk):
        return chunk[1] == get_worker().address

    async with cluster(2, 1, config={"distributed.scheduler.bandwidth": "1 kB"}) as c:
        use, load = dask.delayed(is_local.on("gpu")), dask.delayed(read_here)
        for count in (1, 12):  # the first shows how large a chunk is
            tasks = [use(load(i)) for i in range(count)]
            results = await c.client.gather(c.client.compute(tasks, optimize_graph=False))
        assert all(results)


async def test_dasks_memory_manager_drops_the_copy_that_is_not_on_a_device():
    async with cluster(1, 1) as c:
        chunk = c.client.submit(np.ones, 100, workers=c.cpus[0].address)
        # Dask would choose the worker that uses the most memory.
        ballast = c.client.submit(np.ones, 10**6, workers=c.gpus[0].address)
        await wait([ballast, c.client.submit(step.on("gpu"), chunk)])
        c.scheduler.extensions["amm"].run_once()
        await until(lambda: len(holders(c, [chunk])) == 1)
        assert holders(c, [chunk]) == {c.gpus[0].address}


async def test_a_kernels_time_is_learned_apart_from_its_copies():
    upload = 0.4
    async with cluster(0, 1, config={"hybrid.gpu.emulated-bandwidth": CHUNK / upload}) as c:
        await (future := c.client.submit(step, c.client.submit(read, 1)))
        state = c.plugin.manager.policy.state
        (signature,) = (each for each in state.durations.curves if each.functions)
        whole = c.scheduler.tasks[future.key].group.all_durations["compute"]
        assert state.durations.latest(signature).seconds < whole - 0.9 * upload
        (row, *_) = (await dh.status(c.client)).to_dict()["prefixes"]
        assert row["seconds"]["gpu"] >= upload
