import json
import math
import time

import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster, wait

import dask_hybrid as dh
from dask_hybrid.core.display import duration
from dask_hybrid.scheduler.diagnostics.status import Status, find_causes
from simulation.standins import cupy_standin
from tests.clusters import LOCAL, cluster, until
from tests.scheduler.diagnostics.work import SCRIPT, backlog, replace_durations, timed


async def causes_of(client):
    return {(c["cause"], c["prefix"]) for c in (await dh.status(client)).to_dict()["causes"]}


async def test_status_gives_the_learned_speedup_and_the_true_split():
    async with cluster(cpus=2, gpus=1) as made:
        await made.client.gather(made.client.map(timed("blur", 0.03, 0.01), range(30)))
        (measured,) = (await dh.status(made.client)).to_dict()["prefixes"]
        replace_durations(made, cpu=1.5, gpu=0.25)
        status = await dh.status(made.client)
        state = status.to_dict()
        ran = {
            "cpu": sum(worker.state.executed_count for worker in made.cpus),
            "gpu": made.gpus[0].state.executed_count,
        }
    (row,) = state["prefixes"]
    assert (row["prefix"], row["tasks"]) == ("blur", ran)
    assert measured["seconds"]["cpu"] >= 0.03 and measured["seconds"]["gpu"] >= 0.01
    assert (row["seconds"], row["speedup"]) == ({"cpu": 1.5, "gpu": 0.25}, 6)
    assert {
        name: (p["slots"], p["tasks"], p["finish_in"]) for name, p in state["pools"].items()
    } == {
        "cpu": (2, ran["cpu"], None),
        "gpu": (1, ran["gpu"], None),
    }
    assert json.loads(json.dumps(state, allow_nan=False)) == state
    for shown in (str(status), status._repr_html_()):
        assert "emulated" in shown and f"{ran['cpu']} / {ran['gpu']}" in shown


async def test_a_running_job_shows_its_held_tasks_and_each_pools_finish():
    async with cluster() as made, backlog(made, 30):
        status = await dh.status(made.client)
        state, held = status.to_dict(), len(made.scheduler.unrunnable)
        (row,), (job,) = state["prefixes"], state["queue"]["jobs"]
        assert state["queue"]["held"] == row["held"] == job["held"] >= held > 0
        assert row["held"] + row["sent"] == job["left"] == 30
        assert sum(row["planned"].values()) == pytest.approx(row["held"], abs=3)
        assert all(
            p["finish_in"] > 0 and p["running"] == p["slots"] for p in state["pools"].values()
        )
        assert "no-worker" in str(status)
        json.dumps(state, allow_nan=False)


@pytest.mark.filterwarnings("ignore:Scheduler already contains a plugin")
async def test_a_missing_unregistered_or_failed_plugin_is_named_with_its_remedy(tmp_path):
    async def refused(why):
        for call in (dh.status, lambda c: dh.story(c, "x"), lambda c: dh.report(c, tmp_path / "r")):
            with pytest.raises(RuntimeError, match=f"{why}.*register_plugin"):
                await call(made.client)

    async with cluster(1, 0, plugin=False) as made:
        await refused("is not registered")
        await made.client.register_plugin(dh.HybridScheduler())
        await made.client.unregister_scheduler_plugin("hybrid")
        await refused("was unregistered")
        await made.client.register_plugin(dh.HybridScheduler())
        with pytest.warns(UserWarning, match="failed"):
            made.plugin._guarded(lambda: 1 / 0)
            await refused("failed with ZeroDivisionError")
            await made.client.submit(int)
        await made.client.register_plugin(dh.HybridScheduler())
        assert (await dh.status(made.client)).to_dict()["pools"]["cpu"]["workers"] == 1
    assert not list(tmp_path.iterdir())


def test_a_blocking_client_gets_answers_at_once(tmp_path):
    options = {"n_workers": 1, "processes": False, "protocol": "tcp", **LOCAL}
    with LocalCluster(**options | {"dashboard_address": None}) as local, Client(local) as client:
        client.register_plugin(dh.HybridScheduler())
        future = client.submit(timed("blur", 0, 0), 1)
        future.result()
        assert "emulated" not in str(dh.status()) and "blur" in str(dh.status(client))
        assert "Sent to CPU worker" in str(dh.story(client, future))
        assert "blur" in dh.report(client, tmp_path / "run.html").read_text()
        with pytest.raises(TypeError, match=r"must be a distributed\.Client, not LocalCluster"):
            dh.status(local)
    with pytest.raises(RuntimeError, match="closed"):
        dh.status(client)


async def test_missing_pools_and_stranded_tasks_are_named():
    async with cluster(0, 0) as made:
        assert await causes_of(made.client) == {("no-workers", None), ("no-hybrid-tasks", None)}
        await made.add("cpu")
        with pytest.warns(UserWarning, match="need a GPU worker"):
            future = made.client.submit(timed("blur", 0, 0).on("gpu"), 1)
            await until(lambda: made.plugin.manager.stranded)
            assert "'blur' tasks are waiting: they need a GPU" in str(await dh.status(made.client))
            assert "they need a GPU" in " ".join(str(await dh.story(made.client, future)).split())
            assert await causes_of(made.client) == {("no-gpu-pool", None)}
            await made.add("gpu")
            await future
        await made.cpus[0].close()
        await until(lambda: len(made.scheduler.workers) == 1)
        assert ("no-cpu-pool", None) in await causes_of(made.client)


async def test_each_mistake_is_named_for_its_own_prefix_alone():
    @dh.hybrid
    def double(x):
        return 2 * x

    def load_and_double(x):
        time.sleep(0.05)
        return double(np.arange(x))

    each = np.vectorize(double)
    with cupy_standin.installed():
        async with cluster(1, 1, emulate=False) as made:
            submit, on_gpu = made.client.submit, {"resources": {"GPU": 1}}
            await made.client.gather(
                [
                    submit(double, np.arange(3), key="fine"),
                    submit(double.on("gpu"), np.arange(3), key="kept"),
                    submit(double, "a path", key="unfed", **on_gpu),
                    submit(each, np.arange(200), key="each", **on_gpu),
                    submit(load_and_double, 3, key="fused", **on_gpu),
                ]
            )
            state = (await dh.status(made.client)).to_dict()
    rows = {row["prefix"]: row for row in state["prefixes"]}
    fused = rows["fused"]["counts"]
    assert fused["host_seconds"] >= 0.05
    # The calls and placements are the real ones. The times are given: only "fused" is slow.
    for prefix, row in rows.items():
        row["counts"] |= {"kernel_seconds": 0.1, "upload_seconds": 0, "download_seconds": 0}
        row["counts"]["host_seconds"] = 1.0 if prefix == "fused" else 0.1
        row["speedup"] = None
    state["causes"] = find_causes(state)
    assert {cause["prefix"]: cause["cause"] for cause in state["causes"]} == {
        "kept": "one-pool",
        "unfed": "no-device-data",
        "each": "call-per-element",
        "fused": "fused-io",
    }
    text = " ".join(str(Status(state)).split())
    assert "vectorize=True" in text and "dh.optimize separates it" in text
    assert "emulated" not in text


@pytest.mark.parametrize(
    ("cpu", "gpu", "counts", "expected"),
    [
        (1.0, 0.1, {}, []),
        (1.0, 2.0, {}, ["no-speedup"]),
        (0.002, 0.001, {}, ["short-tasks"]),
        (1.0, 2.0, {"out_of_memory": 1}, ["out-of-memory"]),
        (1.0, 2.0, {"failed": 1}, ["failed"]),
        (1.0, 2.0, {"kernel_seconds": 0.5}, ["copies"]),
        (1.0, 0.1, {"kernel_seconds": 0.1, "host_seconds": 1.0}, ["fused-io"]),
        (1.0, 0.1, {"kernel_seconds": 0.1, "setup": 0.9}, []),
    ],
)
def test_a_cause_is_named_only_on_evidence(cpu, gpu, counts, expected):
    counts = {"gpu_calls": 10, "fed_calls": 10, "kernel_seconds": 10 * gpu} | counts
    row = {
        "prefix": "f",
        "functions": ["f"],
        "seconds": {"cpu": cpu, "gpu": gpu},
        "speedup": cpu / gpu,
        "kernel_speedup": 10 * cpu / counts["kernel_seconds"],
        "fails_on_gpu": False,
        "tasks": {"cpu": 10, "gpu": 10},
        "busy_seconds": {"cpu": 10 * cpu, "gpu": 10 * gpu},
        "offered": ["cpu", "gpu"],
        "counts": counts,
    }
    pools = {"cpu": {"workers": 1}, "gpu": {"workers": 1}}
    rows = [row, row | {"prefix": "f-fused"}]
    assert [c["cause"] for c in find_causes({"pools": pools, "prefixes": rows})] == expected


async def test_copies_device_memory_and_host_work_show_as_soon_as_a_job_ends(tmp_path):
    async with cluster(cpus=1, gpus=1) as made:
        client, (cpu,), (gpu,) = made.client, made.cpus, made.gpus
        chunk = client.submit(np.ones, 2**17, workers=cpu.address)
        result = client.submit(dh.hybrid(np.sqrt).on("gpu"), chunk)
        await client.submit(np.sum, result, workers=gpu.address)
        status = await dh.status(client)
        page = (await dh.report(client, tmp_path / "run.html")).read_text()
    state = status.to_dict()
    assert state["moved"]["upload"]["bytes"] == state["moved"]["download"]["bytes"] == 2**20
    assert state["moved"]["transfer"]["bytes"] >= 2**20
    assert all(total["seconds"] > 0 for total in state["moved"].values())
    assert state["device_memory"][0]["resident_bytes"] == 2 * 2**20
    assert state["pools"]["gpu"]["tasks"] == 1
    for shown in (str(status), status._repr_html_(), page):
        assert "To a GPU" in shown and "Between workers" in shown and "2.00 MiB" in shown
    assert "On the host of a GPU worker" in page


async def test_it_begins_with_the_share_that_ran_on_a_gpu():
    async with cluster(cpus=1) as made:
        await made.client.submit(timed("blur", 0, 0.02).on("gpu"), 1)
        assert str(await dh.status(made.client)).startswith(
            "100% of the work ran on a GPU, in 1 of"
        )
        await made.client.submit(timed("sort", 0.02, 0).on("cpu"), 1)
        status = await dh.status(made.client)
    assert 0 < (share := status.to_dict()["gpu_share"]) < 1
    for shown in str(status), status._repr_html_():
        assert shown.index(f"{share:.0%} of the work ran on a GPU, in 1 of 2") < shown.index("Pool")


async def test_a_slow_gpu_gets_no_larger_share_for_being_slow():
    blur = timed("blur", 0.01, 0.3)
    async with cluster(cpus=1) as made:
        for i, worker in enumerate([*made.cpus * 3, *made.gpus]):
            await made.client.submit(blur, i, workers=worker.address)
        assert 0 < (await dh.status(made.client)).to_dict()["gpu_share"] < 0.5


async def test_loading_a_model_inside_a_plain_function_is_no_work_of_the_hosts():
    embed = dh.hybrid(lambda model, x: x, setup=lambda device: time.sleep(0.3))
    async with cluster(cpus=0) as made:
        await (future := made.client.submit(lambda x: embed(x), np.ones(1)))
        group = made.scheduler.tasks[future.key].group
        (row,) = (await dh.status(made.client)).to_dict()["prefixes"]
    counts = row["counts"]
    # However long either took, the two are parts of the task that do not overlap.
    assert counts["setup"] >= 0.3
    assert counts["host_seconds"] + counts["setup"] <= group.duration + 0.01


async def test_checking_a_function_leaves_nothing_in_the_status():
    async with cluster(plugin=dh.HybridScheduler(accelerate=True, plain="cpu")) as made:
        assert await dh.check(dh.hybrid(np.negative), np.ones(3), client=made.client)
        state = (await dh.status(made.client)).to_dict()
    assert not state["prefixes"] and not state["acceleration"]["on_host"]


async def test_a_reader_that_the_optimizer_split_off_is_plain_and_not_pinned():
    def read(block_id):
        time.sleep(0.02)
        return np.ones(2)

    x = da.map_blocks(dh.step(read), chunks=((2,) * 4,), meta=np.empty(0))
    x = x.map_blocks(dh.hybrid(np.negative), meta=x._meta)
    async with cluster() as made:
        await made.client.compute(dh.optimize(x, cache=False)[0])
        state = (await dh.status(made.client)).to_dict()
    (row,) = (row for row in state["prefixes"] if row["prefix"] == "read")
    assert row["offered"] == ["cpu"] and not row["functions"]
    assert "read" not in [cause["prefix"] for cause in state["causes"]]


async def test_hybrid_tasks_that_all_fail_show_as_failed():
    async with cluster() as made:
        await wait(futures := made.client.map(dh.hybrid(math.log), [0, -1, -2]))
        (row,) = (await dh.status(made.client)).to_dict()["prefixes"]
        assert row["failed"] == len(futures) and row["tasks"] == {"cpu": 0, "gpu": 0}
        assert await causes_of(made.client) == {("failed", "log")}


async def test_a_tasks_name_stays_text_in_a_notebook_and_a_terminal():
    async with cluster(1, 0) as made:
        future = made.client.submit(timed("f", 0, 0), 1, key=f"\x1b[2J{SCRIPT}")
        await future
        for shown in (await dh.status(made.client), await dh.story(made.client, future)):
            assert "&lt;script&gt;" in shown._repr_html_() and "<script" not in shown._repr_html_()
            assert "<script>" in str(shown) and "\x1b" not in str(shown)


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(0.00123, "1.2 ms"), (0.9996, "1.00 s"), (12.34, "12.3 s"), (119.7, "2 min 0 s")],
)
def test_durations_round_into_the_next_unit(seconds, text):
    assert duration(seconds) == text
