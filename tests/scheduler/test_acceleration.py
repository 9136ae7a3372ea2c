"""Which tasks the policy places under ``accelerate=True``, and what the status says of them."""

import threading

import dask.array as da
import numpy as np
import pytest
from distributed import Event, wait

import dask_hybrid as dh
from dask_hybrid.core.durations import Signature
from dask_hybrid.scheduler.acceleration import NO_GAIN, NO_GPU, is_accelerated
from dask_hybrid.scheduler.policy.work import TaskKind
from tests.clusters import cluster, until

VALUES = np.linspace(0, 1, 8 * 2**14).reshape(8, -1)
PLAIN = TaskKind(Signature("plain"))


def accelerating(cpus=1, gpus=1, **options):
    return cluster(cpus, gpus, plugin=dh.HybridScheduler(accelerate=True, **options))


def rows():
    return da.from_array(VALUES, (1, -1), name=False)


def centred(x):
    return np.exp(x - x.mean(axis=0)).sum(axis=0)


def placed(c):
    """The signatures of the array tasks that the policy has placed since the last call."""
    decisions = c.plugin.manager.policy.journal.decisions
    signatures = {each.signature for each in decisions if is_accelerated(each.signature)}
    decisions.clear()
    return signatures


async def teach(c, seconds):
    """Replace what was measured. `seconds` gives a signature's time on the CPU and on the GPU."""
    state = c.plugin.manager.policy.state
    await until(lambda: not any(worker.sent for worker in state.workers.values()))  # a loser
    for signature in list(filter(is_accelerated, state.durations.curves)):
        del state.durations.curves[signature]
        for hardware in state.hardware:
            duration = seconds(signature)[hardware.pool == "gpu"]
            point = state.durations.record(signature, hardware, VALUES[0].nbytes, duration)
            point.add_details(kernel=duration, delay=0.0, output=VALUES[0].nbytes)


async def acceleration(c):
    return (await dh.status(c.client)).to_dict()["acceleration"]


async def test_it_is_off_by_default_and_the_status_points_to_it():
    async with cluster() as c:
        await c.client.compute(centred(rows()))
        status = await dh.status(c.client)
        assert not placed(c) and status.to_dict()["acceleration"] is None
        assert "accelerate=True" in repr(status)


async def test_a_region_with_one_costly_step_moves_as_a_whole():
    async with accelerating() as c:
        await c.client.compute(centred(rows()))
        chain = placed(c)
        await teach(
            c, lambda signature: (1.0, 0.01) if signature.prefix == "sum" else (0.001, 0.002)
        )
        np.testing.assert_allclose(await c.client.compute(centred(rows())), centred(VALUES))
        assert placed(c) == chain and len(chain) > 2


async def test_a_region_that_gains_nothing_is_left_to_dask():
    async with accelerating() as c:
        await c.client.compute(centred(rows()))
        assert placed(c)
        await teach(c, lambda signature: (1.0, 1.0))
        uploaded = c.gpus[0].plugins["dask-hybrid"].gpu.link.totals.copy()
        np.testing.assert_allclose(await c.client.compute(centred(rows())), centred(VALUES))
        assert not placed(c) and c.gpus[0].plugins["dask-hybrid"].gpu.link.totals == uploaded
        assert NO_GAIN in [row["reason"] for row in (await acceleration(c))["on_host"]]


@pytest.mark.parametrize(("persisted", "moves"), [(False, False), (True, True)])
async def test_an_upload_counts_against_a_region_unless_its_input_is_persisted(persisted, moves):
    async with accelerating() as c:
        x = rows().map_blocks(lambda block: block)
        x = c.client.persist(x) if persisted else x
        await wait(c.client.persist([x * 2, x + 2], optimize_graph=False))
        assert placed(c)
        await teach(c, lambda signature: (1.0, 0.1))
        c.plugin.manager.policy.state.link_rate = VALUES[0].nbytes / 2
        await wait(c.client.persist([x * 3, x + 3], optimize_graph=False))
        assert bool(placed(c)) == moves


async def test_the_small_last_steps_of_a_reduction_run_where_their_input_is():
    async with accelerating() as c:
        await (total := c.client.compute(np.exp(rows()).sum(split_every=2)))
        decisions = c.plugin.manager.policy.journal.decisions
        reasons = {each.reason.name for each in decisions if "partial" in each.signature.prefix}
        assert "LOCAL" in reasons and await total == pytest.approx(np.exp(VALUES).sum())


async def test_plain_gpu_overrules_what_was_learned():
    async with accelerating(plain="gpu") as c:
        await c.client.compute(centred(rows()))
        await teach(c, lambda signature: (0.001, 1.0))
        await c.client.compute(centred(rows()))
        assert (await acceleration(c))["tasks"]["gpu"] > 2 * 8
        assert not c.cpus[0].state.executed_count


async def test_plain_cpu_keeps_only_the_other_tasks_off_the_gpu():
    async with accelerating(plain="cpu") as c:
        await c.client.compute(centred(rows()))
        decisions = c.plugin.manager.policy.journal.decisions
        on_gpu = [each for each in decisions if each.pool == "gpu" and each.reason.name != "LOCAL"]
        assert on_gpu and all(is_accelerated(each.signature) for each in on_gpu)


async def test_a_task_that_is_pinned_to_a_gpu_worker_uses_its_device():
    async with accelerating() as c:
        await c.client.compute(np.exp(rows()).sum(), resources={"GPU": 1})
        assert (await acceleration(c))["tasks"]["gpu"] >= 8


def once_set(block, event):
    event.wait()
    return block


async def test_a_gpu_that_joins_later_takes_part_in_the_running_job():
    async with accelerating(gpus=0) as c:
        await c.client.compute(centred(rows()))
        assert NO_GPU in [row["reason"] for row in (await acceleration(c))["on_host"]]
        go = Event(client=c.client)
        result = c.client.compute(centred(rows().map_blocks(once_set, go, meta=VALUES[:0, :0])))
        await until(lambda: c.cpus[0].state.executing)
        await c.add("gpu")
        await until(lambda: c.plugin.manager.records)
        await go.set()
        np.testing.assert_allclose(await result, centred(VALUES))
        assert placed(c)


async def test_a_region_that_was_left_to_dask_is_taken_up_when_its_tasks_grow():
    async with accelerating() as c:
        await c.client.compute(centred(rows()))
        await teach(c, lambda signature: (0.001, 0.001))
        placed(c)
        go, manager = Event(client=c.client), c.plugin.manager
        result = c.client.compute(centred(rows().map_blocks(once_set, go, meta=VALUES[:0, :0])))
        await until(lambda: c.cpus[0].state.executing)
        assert not manager.records
        key = next(key for key, batch in manager.accelerator.batches.items() if batch.signature)
        manager.accelerator.finished(c.scheduler.tasks[key], PLAIN, seconds=5.0)
        await until(lambda: manager.records)
        await go.set()
        np.testing.assert_allclose(await result, centred(VALUES))
        assert placed(c)


def smooth(block):
    threading.Event().wait(0.01)
    return block


async def test_the_status_gives_the_gpus_share_and_what_the_rest_waited_for():
    async with accelerating(plain="gpu") as c:
        await c.client.compute(np.exp(rows()).map_blocks(smooth, meta=VALUES[:0, :0]).sum())
        status = await dh.status(c.client)
    told = status.to_dict()["acceleration"]
    (row,) = (row for row in told["on_host"] if row["operation"] == "smooth")
    assert row["seconds"] >= 8 * 0.01 and "dh.hybrid" in row["reason"]
    assert 0 < told["gpu_share"] < 1
    for text in repr(status), status._repr_html_():
        assert f"{told['gpu_share']:.0%} of the work ran on a GPU" in text and "smooth" in text
    assert not status.to_dict()["causes"]


async def test_nothing_is_kept_of_tasks_that_are_forgotten():
    async with accelerating() as c:
        result = c.client.compute(centred(rows()))
        await result
        assert c.plugin.manager.accelerator.batches
        result.release()
        await until(lambda: not c.scheduler.tasks)
        assert not c.plugin.manager.accelerator.batches
