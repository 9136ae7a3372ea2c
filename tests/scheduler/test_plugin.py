"""The plugin on a cluster that changes under it."""

import gc
import time
import warnings
from itertools import product

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import Event, LocalCluster, Scheduler, SchedulerPlugin, wait

import dask_hybrid as dh
from dask_hybrid.core import history
from dask_hybrid.devices.current import send
from dask_hybrid.scheduler.policy.work import Task
from tests.clusters import cluster, pool_here, until
from tests.scheduler.tasks import address, blocked, settled, states, timed, wait_for, where


def learned(c, prefix):
    models = c.plugin.manager.policy.state.durations.curves
    (curves,) = [curves for model, curves in models.items() if model.prefix == prefix]
    return {hardware.pool: curve.predict(0) for hardware, curve in curves.items()}


def order_sent(c):
    """Each key once, although a stall may have had it taken back and sent again."""
    return list(dict.fromkeys(entry.key for entry in c.plugin.manager.policy.journal.decisions))


async def test_each_kind_goes_to_the_pool_where_it_gains_most():
    seconds = {"convolve": {"cpu": 1000, "gpu": 10}, "parse": {"cpu": 100, "gpu": 600}}
    async with cluster(3, 1) as c:
        state = c.plugin.manager.policy.state
        await Event("go").set()
        await wait([c.client.submit(blocked, "go", key=name) for name in seconds])
        for signature in list(state.durations.curves):
            del state.durations.curves[signature]
            for hardware in state.hardware:
                duration = seconds[signature.prefix][hardware.pool]
                state.durations.record(signature, hardware, 0, duration)
        tasks = [
            dask.delayed(blocked)("later", dask_key_name=(name, i))
            for i in range(12)
            for name in seconds
        ]
        await settled(c, futures := c.client.compute(tasks), processing=4)
        workers = [c.scheduler.workers[worker.address] for worker in c.cpus + c.gpus]
        running = [ts.prefix.name for worker in workers for ts in worker.processing]
        await Event("later").set()
        await wait(futures)
    assert running == ["parse"] * 3 + ["convolve"]


@pytest.mark.parametrize(("cpus", "gpus", "pool"), [(2, 0, "cpu"), (0, 2, "gpu")])
async def test_one_pool_is_enough(cpus, gpus, pool):
    async with cluster(cpus, gpus) as c:
        assert await c.client.gather(c.client.map(timed(), range(10))) == [pool] * 10


async def test_it_works_on_a_cluster_that_does_not_serialize_its_messages():
    options = {"processes": False, "asynchronous": True, "dashboard_address": "127.0.0.1:0"}
    async with LocalCluster(n_workers=1, **options) as local, local.get_client() as client:
        await client.register_plugin(dh.HybridScheduler())
        assert await client.gather(client.map(timed(), range(3))) == ["cpu"] * 3


async def test_every_thread_of_a_worker_is_a_slot():
    async with cluster(1, 1, nthreads=3) as c:
        futures = c.client.map(blocked, ["go"] * 20, range(20))
        await settled(c, futures, processing=6)
        await until(lambda: [w.state.executing_count for w in c.cpus + c.gpus] == [3, 3])
        await Event("go").set()
        await c.client.gather(futures)


async def test_a_worker_that_joins_takes_held_tasks():
    async with cluster(1, 0) as c:
        futures = c.client.map(blocked, ["go"] * 4, range(4))
        await settled(c, futures, processing=1)
        await c.add("gpu")
        await settled(c, futures, processing=2)
        await Event("go").set()
        assert "gpu" in await c.client.gather(futures)


@pytest.mark.parametrize(("lost", "left"), [("gpus", "cpu"), ("cpus", "gpu")])
async def test_the_loss_of_a_whole_pool_loses_no_task_and_no_result(lost, left):
    async with cluster(2, 2) as c:
        done = c.client.map(timed(), range(8))
        await wait(done)
        futures = c.client.map(blocked, ["go"] * 8, range(8))
        await settled(c, futures, processing=4)
        for worker in getattr(c, lost):
            await worker.close(executor_wait=False)
        await Event("go").set()
        assert await c.client.gather(futures) == [left] * 8
        assert await c.client.gather(done) == [left] * 8


async def test_a_task_kept_to_the_cpu_runs_its_cpu_body_when_only_gpus_are_left():
    function = dh.hybrid(cpu=lambda: "cpu body", gpu=lambda: "gpu body").on("cpu")
    async with cluster(0, 1) as c:
        assert await c.client.submit(function) == "cpu body"


async def test_a_gpu_only_task_waits_for_a_gpu_and_its_client_is_told_once():
    async with cluster(1, 0) as c:
        with warnings.catch_warnings(record=True) as told:
            warnings.simplefilter("always")
            futures = c.client.map(timed("infer", cpu=None), range(3))
            await until(lambda: any("need a GPU worker" in str(w.message) for w in told))
            c.plugin.manager.tick()
            assert await c.client.submit(timed()) == "cpu"
        assert ["'infer'" in str(w.message) for w in told if "waiting" in str(w.message)] == [True]
        assert states(c, futures) == ["no-worker"] * 3
        await c.add("gpu")
        assert await c.client.gather(futures) == ["gpu"] * 3


@pytest.mark.parametrize("function", [where, address], ids=["hybrid", "plain"])
async def test_a_task_that_is_pinned_to_a_resource_that_nobody_has_is_reported_once(function):
    async with cluster(1, 0) as c:
        with warnings.catch_warnings(record=True) as told:
            warnings.simplefilter("always")
            future = c.client.submit(function, resources={"GPU": 1})
            await until(lambda: any("--resources GPU=1" in str(w.message) for w in told))
            c.plugin.manager.tick()
            assert "resources GPU=1" in " ".join(str(await dh.status(c.client)).split())
            await c.client.submit(int)
        assert sum("'address' tasks are waiting" in str(w.message) for w in told) == 1
        assert (await c.add("gpu")).address == await future
        await until(lambda: not c.plugin.manager.stranded)


async def test_a_held_tasks_warning_names_the_resource_that_nobody_has():
    async with cluster(1, 1) as c:
        with warnings.catch_warnings(record=True) as told:
            warnings.simplefilter("always")
            future = c.client.submit(where, resources={"TPU": 1})
            await until(lambda: any("--resources TPU=1" in str(w.message) for w in told))
        assert not future.done()


class Provisioner(SchedulerPlugin):
    def expects_gpu(self):
        return True


async def test_a_gpu_worker_that_is_on_its_way_is_no_cause_for_a_warning_or_for_advice():
    async with cluster(1, 0) as c:
        c.scheduler.add_plugin(Provisioner())
        future = c.client.submit(address, resources={"GPU": 2})
        await until(lambda: c.plugin.manager.stranded)
        assert "dask worker" not in " ".join(str(await dh.status(c.client)).split())
        with pytest.warns(UserWarning, match="resources GPU=2") as told:
            await c.add("gpu")  # it has too little, and so would the next
            await until(lambda: any("GPU=2" in str(each.message) for each in told))
        assert not future.done()


async def test_cancelling_empties_the_policy_and_later_work_runs():
    async with cluster(1, 1) as c:
        futures = c.client.map(blocked, ["go"] * 6, range(6))
        after = c.client.map(where, futures)
        await settled(c, futures, processing=2)
        await c.client.cancel(futures + after)
        await until(lambda: not c.scheduler.tasks)
        manager = c.plugin.manager
        assert not manager.records and not manager.policy.state.queue.jobs
        await Event("go").set()
        assert len(await c.client.gather(c.client.map(timed(), range(4)))) == 4


async def test_a_restart_forgets_the_tasks_and_keeps_what_was_learned():
    async with cluster(1, 0) as c:
        await c.client.submit(timed("earlier"))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            futures = c.client.map(timed(cpu=None), range(4))
            await settled(c, futures, processing=0)
            await c.client.restart(wait_for_workers=False)
        assert not c.plugin.manager.records
        await until(futures[0].cancelled)  # That message would cancel later futures too.
        await c.add("gpu")
        assert await c.client.submit(timed()) == "gpu"
        assert "cpu" in learned(c, "earlier")


async def test_registering_in_the_middle_of_a_job_adopts_queued_and_waiting_tasks():
    async with cluster(1, 1, plugin=False) as c:
        first = c.client.map(blocked, ["go"] * 12, range(12))
        second = c.client.map(timed(cpu=None), first)
        await until(lambda: c.scheduler.queued and "waiting" in states(c, second))
        await c.client.register_plugin(dh.HybridScheduler())
        assert not c.scheduler.queued
        await Event("go").set()
        assert await c.client.gather(second) == ["gpu"] * 12


async def test_it_starts_by_itself_when_added_to_a_running_scheduler():
    async with cluster(2, 1, plugin=False) as c:
        c.scheduler.add_plugin(dh.HybridScheduler())
        assert await c.client.gather(c.client.map(timed(cpu=None), range(4))) == ["gpu"] * 4


async def test_a_task_runs_where_its_large_input_is():
    async with cluster(3, 0, config={"distributed.scheduler.bandwidth": 1e6}) as c:
        homes = [worker.address for worker in c.cpus] * 3
        inputs = [await c.client.scatter(np.full(10**6, i), [home]) for i, home in enumerate(homes)]
        assert await c.client.gather(c.client.map(where, inputs)) == homes


async def test_the_users_priority_comes_before_the_length_of_a_job():
    async with cluster(0, 1) as c:
        running = c.client.submit(blocked, "go")
        await settled(c, [running], processing=1)
        other = await c.connect()
        short = c.client.map(where, range(2))
        long = other.map(where, range(2, 10), priority=1)
        await settled(c, short + long, processing=0)
        await Event("go").set()
        await wait(short)
        order = order_sent(c)
    assert set(order[-2:]) == {future.key for future in short}


async def test_a_high_priority_goes_ahead_of_a_backlog_of_plain_tasks():
    async with cluster(0, 1) as c:
        backlog = c.client.map(time.sleep, [0.1] * 200, pure=False, resources={"GPU": 1})
        await until(lambda: backlog[-1].key in c.scheduler.tasks)
        urgent = c.client.submit(timed(), priority=10)
        assert await urgent == "gpu"
        assert states(c, backlog).count("processing") > 50


async def test_queued_plain_tasks_of_a_higher_priority_go_first():
    async with cluster(0, 1) as c:
        plain = c.client.map(wait_for, ["go"] * 10, range(10), priority=1)
        await until(lambda: c.scheduler.queued)
        held = c.client.map(timed(), range(3))
        await settled(c, held, processing=0)
        await Event("go").set()
        await wait(held[0])
        assert not c.scheduler.queued
        await wait(plain + held)


async def test_keys_that_each_have_a_name_of_their_own_are_learned_together():
    async with cluster(1, 1) as c:
        names = ["".join(letters) + "_sample" for letters in product("xyz", repeat=4)]
        tasks = [dask.delayed(timed("measure"))(i, dask_key_name=n) for i, n in enumerate(names)]
        await wait(c.client.compute(tasks))
        assert len(c.plugin.manager.policy.state.durations.curves) < 20
        assert learned(c, "measure")  # by the function's name, on whichever pool was free


@pytest.mark.parametrize(("queue", "overtakes"), [("tqdp", True), ("FIFO", False)])
async def test_a_short_job_overtakes_another_clients_loop_of_submits(queue, overtakes):
    async with cluster(0, 1, plugin=dh.HybridScheduler(queue=queue)) as c:
        long = [c.client.submit(blocked, "go", i) for i in range(40)]
        await settled(c, long, processing=1)
        # On a loaded machine the loop may have been split into several jobs.
        jobs = c.plugin.manager.policy.state.queue.jobs
        longest = max(jobs, key=lambda job: job.left)
        behind = {key for key, r in c.plugin.manager.records.items() if r.job is longest}
        other = await c.connect()
        short = other.submit(blocked, "go", -1)
        await settled(c, [short], processing=0)
        await Event("go").set()
        await wait(long)
        await short
        order = order_sent(c)
    assert (order.index(short.key) < max(map(order.index, behind))) == overtakes


async def test_a_new_cluster_starts_with_what_the_last_one_learned():
    async with cluster(1, 1) as c:
        await wait(c.client.map(timed("blur", cpu=0.03, gpu=0.01), range(10)))
        before = learned(c, "blur")
    async with cluster(1, 1) as c:
        assert learned(c, "blur") == before
        assert set(before) == {"cpu", "gpu"}
    async with cluster(1, 1, config={"hybrid.history": False}) as c:
        assert not c.plugin.manager.policy.state.durations.curves
        await c.client.submit(timed("other"))
    assert {entry.signature.prefix for entry in history.load(history.folder())} == {"blur"}


async def test_a_history_that_cannot_be_written_costs_one_warning(hybrid_directory, caplog):
    (hybrid_directory / "history").write_text("a file in the folder's place")
    async with cluster(1, 0) as c:
        assert await c.client.submit(timed()) == "cpu"
    assert caplog.text.count("Learned durations are not saved") == 1


async def test_nothing_is_kept_of_finished_jobs():
    async with cluster(2, 1) as c:
        for _ in range(3):
            x = da.random.random((8, 20_000), chunks=(1, -1))
            await c.client.compute((x.map_blocks(dh.hybrid(np.sqrt)) + x.mean()).sum())
        await until(lambda: not c.scheduler.tasks)
        manager = c.plugin.manager
        await until(lambda: manager.policy.snapshot is None)
        gc.collect()
        jobs = [t.job for t in gc.get_objects() if type(t) is Task]
        assert not [job for job in jobs if job.client == c.client.id]
        assert not manager.is_watching and not manager.policy.backpressure.pieces


async def test_nothing_is_kept_of_device_data_that_is_reported_after_its_key_has_gone():
    async with cluster(0, 1) as c:
        send(c.gpus[0], "on-device", key="cancelled-as-it-ended")
        await c.client.submit(int)  # whose result follows that message
        assert not c.plugin.manager.on_device


async def test_a_cluster_without_hybrid_functions_is_left_alone():
    async with cluster(1, 1) as c:
        futures = c.client.map(wait_for, ["go"] * 8, range(8))
        await until(lambda: states(c, futures).count("queued") == 4)
        assert not c.plugin.manager.records
        await Event("go").set()
        await wait(futures)


async def test_a_worker_that_cannot_describe_itself_is_named_and_gets_no_hybrid_task(monkeypatch):
    async with cluster(1, 0) as c:
        monkeypatch.setattr("dask_hybrid.devices.worker_plugin.worker_device", lambda worker: 1 / 0)
        with pytest.warns(UserWarning, match="gets no hybrid tasks.*ZeroDivisionError"):
            await c.add("cpu")
            await until(lambda: c.plugin.manager.tracker.problems)
            places = await c.client.gather(c.client.map(where, range(6)))
        assert set(places) == {c.cpus[0].address}


async def test_a_worker_that_leaves_during_registration_does_not_silence_warnings(monkeypatch):
    async def leave_unasked(*args):
        monkeypatch.undo()
        await c.gpus[0].close()
        await until(lambda: not c.scheduler.workers)
        raise OSError

    async with cluster(0, 1, plugin=False) as c:
        monkeypatch.setattr("dask_hybrid.scheduler.workers.run_on", leave_unasked)
        await c.client.register_plugin(dh.HybridScheduler())
        with pytest.warns(UserWarning, match="need a GPU worker"):
            future = c.client.submit(timed(cpu=None))
            await until(lambda: c.plugin.manager.stranded)
            await c.add("gpu")
            assert await future == "gpu"


async def test_registering_on_a_dask_that_lacks_an_internal_says_so(monkeypatch):
    async with cluster(1, 0, plugin=False) as c:
        monkeypatch.delattr(Scheduler.__mro__[1], "get_comm_cost")
        with pytest.raises(RuntimeError, match=r"lacks Scheduler\.get_comm_cost"):
            await c.client.register_plugin(dh.HybridScheduler())
        monkeypatch.undo()
        assert await c.client.submit(address) and await c.client.submit(pool_here) == "cpu"


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({}, {"queue": "lifo"}, "queue is 'lifo'; it must be tqdp or fifo"),
        ({}, {"plain": "tpu"}, "plain is 'tpu'; it must be any or cpu or gpu"),
        ({"hybrid.scheduler.ageing": 2}, {}, "hybrid.scheduler.ageing is 2"),
        ({"hybrid.emulate-gpus": True}, {}, "Did you mean hybrid.emulate-gpu"),
    ],
)
def test_a_bad_setting_is_named_before_anything_is_registered(settings, arguments, message):
    with dask.config.set(settings), pytest.raises(ValueError, match=message):
        dh.HybridScheduler(**arguments)
