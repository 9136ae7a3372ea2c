import json

import dask
import dask.array as da
import dask.bag as db
import dask.dataframe as dd
import pytest
from distributed import wait

import dask_hybrid as dh
from dask_hybrid.scheduler.policy.placement import Reason
from tests.clusters import cluster, until
from tests.devices.gpus import shared_cluster
from tests.scheduler.diagnostics.work import backlog, blocked, timed


async def tasks_of(client, *keys):
    state = (await dh.story(client, *keys)).to_dict()
    assert json.loads(json.dumps(state, allow_nan=False)) == state
    return state["tasks"]


def runs(task):
    """Its attempts, but for those that were taken back from a stalled worker before they began."""
    return [attempt for attempt in task["attempts"] if attempt["outcome"] != "released"]


async def told(client, key):
    (task,) = await tasks_of(client, key)
    return " ".join(task["explanation"])


async def test_a_story_names_the_worker_that_ran_the_task_and_why():
    async with cluster() as made:
        futures = made.client.map(timed("blur", 0.03, 0.01), range(20))
        await wait(futures)
        holders = await made.client.who_has(futures)
        tasks = await tasks_of(made.client, futures)
        assert [task["key"] for task in tasks] == [future.key for future in futures]
        for task in tasks:
            (attempt,) = runs(task)
            assert [attempt["worker"]] == list(holders[task["key"]])
            assert (attempt["pool"] == "gpu") == (attempt["worker"] == made.gpus[0].address)
            assert attempt["seconds"] >= 0.01 and "It took" in task["explanation"][-1]
        text = str(await dh.story(made.client, *futures))
        assert str(Reason.TRIAL) in " ".join(text.split()) and "emulated" in text


async def test_a_story_says_why_a_task_has_not_run_yet():
    async with cluster() as made, backlog(made) as futures:
        after = made.client.submit(blocked, futures[-1], "never")
        await until(lambda: after.key in made.scheduler.tasks)
        held = await told(made.client, futures[-1])
        assert "Held by the plugin, which Dask shows as no-worker" in held and "plan gives" in held
        assert "It has not finished yet" in await told(made.client, futures[0])
        assert "waiting for 1 input" in await told(made.client, after)
        await after.cancel()


async def test_a_story_says_why_a_task_was_left_to_dask():
    async with cluster(plugin=False) as made:
        client, blur, address = made.client, timed("blur", 0, 0), made.cpus[0].address
        early = client.submit(blur, 0)
        await early
        await client.register_plugin(dh.HybridScheduler())
        pinned, plain = client.submit(blur, 1, workers=address), client.submit(abs, 1)
        await wait([pinned, plain])
        assert "before the plugin was registered" in await told(client, early)
        assert "pins it" in (text := await told(client, pinned)) and address in text
        assert "no hybrid function" in await told(client, plain)
        assert "data that a client sent" in await told(client, await client.scatter(b"bytes"))
        assert "knows this key" in await told(client, "nonsense")


async def test_a_retry_is_a_second_attempt():
    @dh.hybrid
    def fails():
        raise ValueError

    async with cluster() as made:
        await wait(future := made.client.submit(fails, retries=1))
        (task,) = await tasks_of(made.client, future)
        assert len(task["attempts"]) == 2 and "raised an error" in task["explanation"][1]


async def test_tasks_can_be_named_in_every_ordinary_way_even_once_forgotten():
    async with cluster() as made:
        client, blur = made.client, timed("blur", 0, 0)
        array = client.persist(da.ones(8, chunks=1).map_blocks(blur, dtype=float))
        lazy = dask.delayed(blur)(1, dask_key_name="lazy")
        await wait(array)
        await client.compute(lazy)
        key = array.name, 3
        await until(lambda: "lazy" not in made.scheduler.tasks)
        for name, count in [(array, 8), (key, 1), (str(key), 1), ([key, lazy], 2), ("blur", 5)]:
            tasks = await tasks_of(client, name)
            assert [len(runs(task)) for task in tasks] == [1] * count, name
        assert str(await dh.story(client, [])) == "No tasks."
        with pytest.raises(TypeError, match="Expected a key, a future"):
            dh.story(client, None)


@pytest.mark.parametrize("kind", ["array", "bag", "dataframe", "delayed"])
def test_a_collection_that_was_just_computed_has_a_story(kind):
    double = dh.hybrid(lambda x: x * 2)
    collection = {
        "array": lambda: da.ones(8, chunks=2).map_blocks(double, dtype=float).sum(),
        "bag": lambda: db.range(8, npartitions=4).map(double).sum(),
        "dataframe": lambda: dd.from_dict({"a": range(8)}, 4).map_partitions(double).a.sum(),
        "delayed": lambda: dask.delayed(sum)([dask.delayed(double)(i) for i in range(4)]),
    }[kind]()
    with shared_cluster(cpus=1, emulate=True) as client:
        collection.compute()
        tasks = dh.story(client, collection).to_dict()["tasks"]
    assert sum(attempt["hybrid"] for task in tasks for attempt in runs(task)) == 4
