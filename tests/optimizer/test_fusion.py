import asyncio
import pickle
import random

import cloudpickle
import dask
import dask.array as da
import dask.bag as db
import numpy as np
import pytest
from dask.base import DaskMethodsMixin
from distributed import get_worker

import dask_hybrid as dh
from dask_hybrid.core import history
from dask_hybrid.core.durations import Curve, Hardware, Point, Signature, size_class
from dask_hybrid.core.graph.fused import Subgraph
from dask_hybrid.functions.hybrid import hybrids_in
from dask_hybrid.optimizer.passes.fusion import host_marker
from simulation.standins import cupy_standin
from tests.clusters import cluster, pool_here
from tests.optimizer.steps import called, chain, tasks_of, undeclared
from tests.servers import until

META = np.empty(0)
double, plus_one, square = (
    dh.hybrid(body) for body in (lambda x: x * 2, lambda x: x + 1, lambda x: x * x)
)


def blocks(x, *functions):
    for function in functions:
        x = x.map_blocks(function, meta=META)
    return x


def hybrids_by_task(*collections):
    found = (hybrids_in(task) for task in tasks_of(*collections).values())
    return sorted(len(each) for each in found if each and each != (host_marker(),))


def test_a_chain_of_delayed_tasks_becomes_one_and_keeps_its_key(calls):
    ends = [chain(n, *[undeclared] * 10) for n in range(5)]
    (fast,) = dh.optimize(ends)
    assert set(tasks_of(*fast)) == {end.key for end in ends}
    assert dask.compute(*fast) == (10, 11, 12, 13, 14)
    assert dh.optimize(ends, fuse=False)[0][0] is ends[0]


def test_requested_keys_and_shared_results_survive_and_run_once(calls):
    # a - b - shared - c - wanted - d
    #               \- e - f
    shared = chain(0, undeclared, undeclared, undeclared)
    wanted = chain(shared, undeclared, undeclared)
    ends = wanted, chain(wanted, undeclared), chain(shared, undeclared, undeclared)
    fast = dh.optimize(*ends)
    assert set(tasks_of(*fast)) == {shared.key, *(end.key for end in ends)}
    assert (dask.compute(*fast), calls["undeclared"]) == ((5, 6, 5), 8)


@dh.step(cache=True)
def stored(x):
    return x + 1


def draw(like=0):
    return like * 0 + random.random()


@pytest.mark.parametrize(
    "make",
    [
        lambda: (first := dask.delayed(draw)(), -first),
        lambda: (first := chain(0, dh.step(draw, random=True)), -chain(first, dh.step(abs))),
        lambda: (first := chain(0, draw, dh.step(abs)), -first),
        lambda: (+(first := dask.delayed(draw)()), -first),
        lambda: (dask.delayed(sum)([first := chain(0, draw, abs)]), dask.delayed(sum)([-first])),
        lambda: (
            first := db.range(1, npartitions=1).map(draw),
            first.map(double).map(np.negative).map(lambda x: x / 2),
        ),
        lambda: (first := blocks(da.ones(1), draw), -first * 1),
        lambda: (first := blocks(da.ones(1), draw) * 2, blocks(-first * 2, double, double) / 8),
        lambda: ((first := blocks(da.ones(1), draw) * 3) + 0, -first * 1),
        lambda: ((first := blocks(da.ones(1), draw)) + 0, blocks(-first, double, double) / 4),
        lambda: (first := chain(0, stored, draw), -chain(first, abs)),
        lambda: ((first := blocks(da.ones(1), stored, draw)) + 0, -first * 1),
        lambda: (first := chain(0, draw), -dh.optimize(chain(first, abs, abs, abs))[0]),
    ],
    ids=[
        *("delayed", "random-step", "behind-a-step", "siblings", "lists", "bag", "array"),
        *("inside-a-formula", "array-siblings", "siblings-with-hybrids"),
        *("after-a-cache", "array-after-a-cache", "twice"),
    ],
)
def test_a_result_that_another_collection_holds_is_not_fused_away(calls, make):
    original, negated = make()
    (fast,) = dh.optimize(negated)
    for pair in ((original, fast), (fast, original)):
        first, second = dask.compute(*pair)
        assert np.ravel(first) == -np.ravel(second)


@pytest.mark.parametrize("times", [1, 2])
@pytest.mark.parametrize("start", [undeclared, stored])
@pytest.mark.parametrize("then", [lambda x: (x + 0) * 1, lambda x: blocks(x, double, double) / 4])
def test_a_part_of_a_shared_array_has_its_draws_and_makes_no_others(calls, then, start, times):
    first = blocks(da.ones(40, chunks=2), start, undeclared, draw)
    other, fast = first * 1, then(first[:4])
    for _ in range(times):
        (fast,) = dh.optimize(fast)
    calls.clear()
    fast.compute()
    assert calls["undeclared"] == (4 if start is undeclared else 2)
    whole, part = dask.compute(other, fast)
    np.testing.assert_array_equal(whole[:4], part)


def test_a_result_that_was_optimized_too_is_not_fused_into_another_array(calls):
    first = blocks(da.ones(1), draw)
    _, negated = dh.optimize(first, -first * 1)
    assert (negated + (first + 0)).compute() == 0


def test_parallel_inputs_stay_parallel(calls):
    total = dask.delayed(sum)([chain(n, undeclared, undeclared) for n in range(4)])
    assert len(tasks_of(*dh.optimize(total))) == 5


def test_tasks_that_the_first_run_found_long_are_left_apart(calls):
    end = chain(0, *[lambda x: called("long", 0.1) or x] * 2)
    dh.optimize(end)[0].compute()
    assert dh.optimize(end)[0] is end
    assert "each takes over 100 ms" in str(dh.explain(end))


@pytest.mark.parametrize(
    "make",
    [
        lambda: da.ones(10, chunks=2) + 1,
        lambda: blocks(da.ones(10, chunks=2), undeclared, undeclared),
        lambda: db.range(10, npartitions=2).map(undeclared).filter(bool),
        lambda: dask.delayed(sum)([chain(n, undeclared) for n in range(4)]),
        lambda: (da.ones(10, chunks=2) + 1).to_delayed()[0],
        lambda: chain(1, dh.step(abs, random=True)),
        lambda: "not a collection",
    ],
)
def test_a_graph_with_nothing_to_gain_comes_back_unchanged(calls, make):
    collection = make()
    assert dh.optimize(collection)[0] is collection


def test_arguments_come_back_in_their_shape(calls):
    end = chain(0, undeclared, undeclared)
    fast = dh.optimize({"a": [end, 1], "b": da.ones(2)}, end, dask.delayed(abs))
    assert fast[2](-1).compute() == 1
    values = dask.compute(fast[0]["a"], fast[1])
    assert (values, type(fast[0]["b"].compute())) == (([2, 1], 2), np.ndarray)


def test_optimized_and_plain_collections_come_back_from_compute_in_order(calls):
    x, y = dh.optimize(blocks(da.ones(1), double), blocks(da.ones(1), plus_one, square))
    assert np.concatenate(dask.compute(x, da.zeros(1), y)).tolist() == [2, 0, 4]


def test_the_result_can_be_built_upon_mixed_with_the_original_and_optimized_again(calls):
    x = blocks(da.arange(4.0, chunks=2), undeclared, double, square)
    (fast,) = dh.optimize(x)
    expected = x.compute()
    copied = pickle.loads(cloudpickle.dumps(fast))
    for variant in (fast + x - x, x + fast - fast, fast.persist(), copied, dh.optimize(fast)[0]):
        np.testing.assert_array_equal(variant.compute(), expected)
    assert fast[3].compute() == expected[3]


@pytest.mark.parametrize("kind", ["delayed", "bag"])
def test_an_exception_names_the_step(calls, kind):
    def fragile(x):
        raise KeyError(x)

    steps = dh.step(abs, cache=True), undeclared, fragile, undeclared
    collection = chain(1, *steps)
    if kind == "bag":
        collection = db.from_sequence([1])
        for each in steps:
            collection = collection.map(each)
    for _ in range(2):  # while it is being measured, and after
        with pytest.raises(KeyError, match="Raised by the step fragile"):
            dh.optimize(collection)[0].compute()


def test_a_bags_elements_still_flow_one_at_a_time(calls):
    order = []
    bag = db.range(2, npartitions=1).map(dh.step(abs, cache=True))
    bag = bag.map(lambda n: order.append("a") or n).map(lambda n: order.append("b") or n)
    dh.optimize(bag)[0].compute()  # measures
    order.clear()
    dh.optimize(bag)[0].compute()
    assert order == ["a", "b", "a", "b"]


def where(x):
    return x * 0 + get_worker().name


@pytest.mark.parametrize("kind", ["delayed", "bag", "array"])
def test_annotations_reach_the_scheduler(client, kind):
    value = {
        "delayed": chain(1, abs),
        "bag": db.range(4, npartitions=4),
        "array": da.ones(4, chunks=1),
    }[kind]

    def apply(function):
        if kind == "delayed":
            return chain(value, function)
        return value.map(function) if kind == "bag" else blocks(value, function)

    value = apply(undeclared)
    with dask.annotate(resources={"LICENSE": 1}, retries=3, priority=lambda key: 7, workers=[1]):
        value = apply(where)
    (fast,) = dh.optimize(value)
    assert set(np.ravel(fast.compute())) == {1}
    held = fast.persist()
    assert set(np.ravel(held.compute())) == {1}
    states = client.cluster.scheduler.tasks
    for key in dask.core.flatten(fast.__dask_keys__()):
        state = states[key]
        assert (state.resource_restrictions, state.retries) == ({"LICENSE": 1}, 3)
        assert (state.priority[0], state.worker_restrictions) == (
            -7,
            {client.cluster.workers[1].address},
        )
        assert not any(each.resource_restrictions for each in state.dependencies)


def test_annotations_reach_the_scheduler_when_one_result_feeds_another(client):
    with dask.annotate(resources={"LICENSE": 1}):
        first = blocks(da.ones(8, chunks=1), where)
    results = dask.compute(*dh.optimize(first, -first))
    assert [set(each) for each in results] == [{1}, {-1}]


def test_a_retry_does_not_run_an_undeclared_function_again(client, calls, tmp_path):
    def flaky(x):
        if not marker.exists():
            marker.touch()
            raise OSError
        return x

    marker = tmp_path / "failed"
    with dask.annotate(retries=1):
        end = chain(0, undeclared, flaky)
    assert dh.optimize(end)[0].compute() == 1
    assert calls["undeclared"] == 1


def test_many_small_chains_are_not_queued_and_may_still_run_anywhere(client):
    fast = dh.optimize(*(chain(n, undeclared, undeclared) for n in range(40)))
    futures = client.compute(fast)
    assert client.gather(futures) == list(range(2, 42))
    scheduler = client.cluster.scheduler
    # A restriction to today's workers would leave the tasks waiting once those are replaced.
    assert not any(state.worker_restrictions for state in scheduler.tasks.values())
    queued = {entry.key for entry in scheduler.transition_log if entry.finish == "queued"}
    assert queued.isdisjoint(future.key for future in futures)


def test_small_chains_run_on_the_workers_that_replace_todays(client):
    fast = dh.optimize(*(chain(n, undeclared, undeclared) for n in range(40)))
    client.cluster.scale(0)
    until(lambda: not client.cluster.scheduler.workers)
    futures = client.compute(fast)
    until(lambda: futures[0].key in client.cluster.scheduler.tasks)
    client.cluster.scale(1)
    assert [future.result(timeout=30) for future in futures] == list(range(2, 42))


def test_a_custom_collection_comes_back_as_it_is(calls):
    class Pair(DaskMethodsMixin):
        __dask_scheduler__ = staticmethod(dask.get)
        __dask_optimize__ = staticmethod(lambda graph, keys: graph)

        def __dask_graph__(self):
            return {("p", i): (dh.step(abs, cache=True), -i) for i in range(2)}

        def __dask_keys__(self):
            return [("p", 0), ("p", 1)]

        def __dask_postcompute__(self):
            return tuple, ()

        def __dask_tokenize__(self):
            return "p"

    pair, end = Pair(), chain(0, undeclared, undeclared)
    same, fast = dh.optimize(pair, end)
    assert (same is pair, fast is end) == (True, False)
    assert (same.compute(), fast.compute()) == ((0, 1), 2)
    assert "Nothing to gain" in str(dh.explain(pair))


def test_a_coroutine_is_still_awaited(client):
    async def later(x):
        await asyncio.sleep(0)
        return x

    assert dh.optimize(chain(0, undeclared, undeclared, later, undeclared))[0].compute() == 3


def test_gpu_steps_form_one_task_that_holds_nothing_else(calls):
    x = blocks(da.ones(4, chunks=2), undeclared, double, plus_one, square, undeclared)
    assert len(tasks_of(x)) < len(tasks_of(*dh.optimize(x))) == 6
    (fast,) = dh.optimize(x)
    for collection in (fast, (fast + 1).sum()):
        gpu = [task for task in tasks_of(collection).values() if double in hybrids_in(task)]
        assert [len(task.func.tasks) for task in gpu] == [3, 3]


def test_a_step_kept_to_the_cpu_or_wrapped_in_host_code_splits_the_gpu_task(calls):
    x = da.ones(2)
    assert hybrids_by_task(*dh.optimize(blocks(x, double, plus_one.on("cpu"), square))) == [1, 1, 1]
    wrapped = blocks(x, double, plus_one, lambda block: np.asarray(square(block)))
    assert hybrids_by_task(*dh.optimize(wrapped)) == [1, 2]


def test_a_function_that_takes_its_arguments_as_they_are_gets_host_arrays(calls):
    as_is = dh.hybrid(lambda x: x, arrays=None)
    (task,) = tasks_of(*dh.optimize(chain(1, double, as_is))).values()
    assert (len(task.func.tasks), type(task.func)) == (2, Subgraph)


def test_parallel_gpu_work_is_not_put_in_one_task(calls):
    add = dh.hybrid(np.add)
    parallel = dask.delayed(add)(chain(1, double), chain(2, double))
    assert hybrids_by_task(*dh.optimize(parallel)) == [1, 1, 1]
    serial = dask.delayed(add)(chain(1, double), chain(3, undeclared))
    assert hybrids_by_task(*dh.optimize(serial)) == [2]


def test_a_function_that_was_slower_on_the_gpu_stays_out_of_the_gpu_task(calls):
    model = Signature("any", (f"{square.__name__}:{square.code}",))
    for pool, seconds in (("cpu", 0.1), ("gpu", 1.0)):
        curve = Curve()
        curve.points[size_class(1e6)] = point = Point(1e6)
        point.add(1e6, seconds, False)
        history.save(history.folder(), [history.encode(model, Hardware(pool), curve)])
    assert hybrids_by_task(*dh.optimize(blocks(da.ones(2), double, plus_one, square))) == [1, 2]


def on_host(x):
    called(f"host step on {pool_here()}")
    return np.asarray(x)


@pytest.mark.parametrize("kind", ["array", "bag", "delayed", "cached"])
async def test_intermediates_stay_on_the_device(calls, kind):
    last = dh.step(square.on("gpu"), cache=True) if kind == "cached" else square.on("gpu")
    steps = [on_host, double.on("gpu"), plus_one, last, on_host]
    if kind == "cached":
        steps[:3] = map(dh.step, steps[:3])
    chunks = [np.ones(2)] * 3
    if kind == "bag":
        collection = db.from_sequence(chunks)
        for each in steps:
            collection = collection.map(each)
    elif kind == "delayed":
        collection = dask.delayed(list)([chain(chunk, *steps) for chunk in chunks])
    else:
        collection = blocks(da.arange(6.0, chunks=2), *steps)
    with dask.config.set({"hybrid.optimizer.profile-budget": 0}):
        (fast,) = dh.optimize(collection)
    with cupy_standin.installed() as gpu:
        async with cluster(1, 1, emulate=False) as made:
            gpu.uploads.clear(), gpu.downloads.clear()  # the worker's test of its device
            result = await made.client.compute(fast)
            assert (len(gpu.uploads), len(gpu.downloads)) == (3, 3)
    source = np.ones(6) if kind in ("bag", "delayed") else np.arange(6.0)
    np.testing.assert_array_equal(np.ravel(result), (source * 2 + 1) ** 2)
    assert calls == {"host step on cpu": 6}
