import asyncio
import gc
import itertools
import pickle
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import dask.array as da
import numpy as np
import pytest

import dask_hybrid as dh
from dask_hybrid.functions import setups
from tests.clusters import cluster, pool_here, until
from tests.devices.gpus import real_cupy

LOADS = []
MODELS = weakref.WeakSet()
MAY_FINISH = threading.Event()


class Model:
    def __init__(self, device):
        self.device = device
        MODELS.add(self)


def load(device):
    assert device == dh.device()
    LOADS.append(device)
    assert MAY_FINISH.wait(30)
    return Model(device)


def predict(model, x):
    return model.device


@pytest.fixture(autouse=True)
def nothing_loaded():
    LOADS.clear()
    MODELS.clear()
    MAY_FINISH.set()
    setups._shelves.clear()


def travelled(function):
    return pickle.loads(pickle.dumps(function))


def test_threads_and_copies_share_one_load():
    function = dh.hybrid(lambda model: model, setup=load)
    MAY_FINISH.clear()
    with ThreadPoolExecutor(4) as threads:
        calls = [threads.submit(travelled(function)) for _ in range(4)]
        while not (LOADS and all(call.running() for call in calls)):
            time.sleep(0.001)
        MAY_FINISH.set()
    assert len({id(call.result()) for call in calls}) == len(LOADS) == 1


def test_a_failed_setup_raises_and_the_next_call_tries_again():
    answers = [None, OSError("weights.pt is missing")]

    def flaky(device):
        if isinstance(answer := answers.pop(), Exception):
            raise answer

    function = dh.hybrid(lambda model: model, setup=flaky)
    with pytest.raises(OSError, match=r"weights\.pt"):
        function()
    assert function() is function() is None


def test_a_setup_that_reads_other_values_loads_anew():
    settings = {"path": "a"}
    function = dh.hybrid(lambda model: model, setup=lambda device: [settings["path"]])
    first = travelled(function)()
    assert travelled(function)() is first
    settings["path"] = "b"
    assert (second := travelled(function)()) == ["b"]
    function.release()
    assert travelled(function)() is not second
    settings["path"] = "a"
    assert travelled(function)() is not first


class Restless:
    count = itertools.count()

    def __call__(self, device):
        return load(device)

    def __getstate__(self):
        return {"pickled": next(self.count)}


def test_a_setup_that_never_pickles_the_same_still_loads_once():
    function = dh.hybrid(predict, setup=Restless())
    assert [travelled(function)(1), travelled(function)(1)] == ["cpu", "cpu"]
    assert LOADS == ["cpu"]


def test_a_setup_may_mention_its_own_function():
    function = dh.hybrid(lambda model: model, setup=lambda device: function.__name__)
    assert travelled(function)() == "lambda"


def test_a_model_goes_when_it_is_released_or_its_function_goes():
    function = dh.hybrid(lambda model: weakref.ref(model), setup=load)
    first = function()
    function.release()
    assert first() is None and (second := function())() is not None
    del function
    gc.collect()
    assert second() is None


def test_the_client_loads_nothing_when_dask_is_told_the_dtype():
    function, x = dh.hybrid(lambda model, x: x > 0, setup=load), da.ones(4, chunks=2)
    assert x.map_blocks(function, dtype=bool).dtype == bool
    assert not LOADS
    assert da.blockwise(function, "i", x, "i").dtype == x.map_blocks(function).dtype == bool


@pytest.mark.gpu
async def test_each_device_has_its_own_copy_which_can_be_released_alone():
    real_cupy()
    function = dh.hybrid(predict, setup=load)
    async with cluster(emulate=False) as c:

        async def run_on_both():
            for pool, device in ("cpu", "cpu"), ("gpu", "cuda"):
                calls = c.client.map(function.on(pool), [np.ones(1)] * 3, pure=False)
                assert await c.client.gather(calls) == [device] * 3

        await run_on_both()
        await function.release(pool="gpu")
        loaded = c.plugin.manager.policy.state.loaded
        await until(lambda: [pool for _, pool in loaded[function.setup.token]] == ["cpu"])
        await run_on_both()
    assert LOADS == ["cpu", "cuda", "cuda"]


MODULE = """
import dask_hybrid as dh

predict = dh.hybrid(lambda model: model, setup=lambda device: open(PATH).read())

def process():
    return predict()
"""
SCRIPT = """
import sys, retrained
from distributed import Client

with Client(sys.argv[1]) as client:
    print(*client.gather([client.submit(getattr(retrained, name)) for name in sys.argv[2:]]))
"""


@pytest.mark.slow
@pytest.mark.parametrize("plugin", [True, False])
async def test_a_script_that_is_run_again_loads_its_model_again(plugin, tmp_path, monkeypatch):
    """Workers import `process`, and with it a setup that the script has never sent."""
    weights = tmp_path / "weights.txt"
    (tmp_path / "retrained.py").write_text(f"PATH = {str(weights)!r}{MODULE}")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "retrained", raising=False)
    monkeypatch.setattr(setups, "IDLE", 0)
    names = ["predict", "process"] if plugin else ["predict"]

    def held():
        return [shelf for shelf in setups._shelves.values() if shelf.values]

    async with cluster(cpus=1, gpus=0, plugin=plugin) as c:
        for version in "first", "second":
            weights.write_text(version)
            command = [sys.executable, "-c", SCRIPT, c.scheduler.address, *names]
            printed = await asyncio.to_thread(subprocess.check_output, command, cwd=tmp_path)
            assert printed.decode().split() == [version] * len(names)
            await until(lambda: len(held()) == (0 if plugin else 1))


async def test_a_model_stays_while_another_client_that_uses_it_is_there():
    function = dh.hybrid(predict, setup=load)
    async with cluster(cpus=1, gpus=0) as c:
        await c.client.submit(function, 1)
        await (other := await c.connect()).submit(function, 2)
        await other.close()
        await until(lambda: other.id not in c.scheduler.clients)
        await c.client.run(int)  # after anything that the scheduler has asked of the worker
        await c.client.submit(function, 3)
    assert LOADS == ["cpu"]


async def test_a_model_leaves_with_a_client_whose_tasks_came_before_the_plugin():
    function = dh.hybrid(predict, setup=load)
    async with cluster(cpus=1, gpus=0, plugin=False) as c:
        await (kept := (other := await c.connect()).submit(function, 1))
        await other.register_plugin(dh.HybridScheduler())
        await other.submit(function, kept)
        assert len(MODELS) == 1
        await other.close()
        await until(lambda: not MODELS)


async def test_loading_is_learned_apart_from_the_duration():
    function = dh.hybrid(lambda model, x: x, setup=lambda device: time.sleep(0.2))
    async with cluster(cpus=0) as c:
        future = c.client.submit(function, 1)
        await future
        (curves,) = c.plugin.manager.policy.state.durations.curves.values()
        (curve,) = curves.values()
        (point,) = curve.points.values()
        group = c.scheduler.tasks[future.key].group
        assert curve.setup >= 0.2
        assert point.seconds <= group.duration - 0.19


async def test_no_cpu_copies_keeps_a_function_off_the_cpu_workers():
    function = dh.hybrid(lambda model, x: pool_here(), setup=load, cpu_copies=0)
    async with cluster() as c:
        assert set(await c.client.gather(c.client.map(function, range(20)))) == {"gpu"}


def test_without_a_cluster_a_rebound_variable_loads_anew():
    gain, loads = 1, 0

    def load_gain(device):
        nonlocal loads
        loads += 1
        return gain

    function = dh.hybrid(lambda loaded: loaded, setup=load_gain)
    assert [function(), function(), loads] == [1, 1, 1]
    gain = 2
    assert [function(), function(), loads] == [2, 2, 2]


def test_without_a_cluster_the_next_graph_sees_an_edited_setting():
    settings, loads = {"gain": 1}, []

    def load_gain(device):
        loads.append(device)
        return settings["gain"]

    function = dh.hybrid(lambda gain, x: gain * x, setup=load_gain)
    found = []
    for settings["gain"] in (1, 1, 2, 2):
        found.append(da.ones(4, chunks=1).map_blocks(function, dtype=float).sum().compute())
    assert (found, len(loads)) == ([4, 4, 8, 8], 2)


def test_without_a_cluster_only_a_new_value_of_a_variable_that_it_reads_is_an_edit():
    script = {"dh": dh, "np": np, "loads": []}
    source = """
def load(device):
    loads.append(path)
    return [gain * np.ones(1).size for _ in "a"][0]

function, found = dh.hybrid(lambda loaded: loaded, setup=load), []
for size, gain in enumerate([1, 1, 1, 2]):
    path = "/".join(["models", "best"])
    found.append(function())
"""
    exec(source, script)
    assert (script["found"], len(script["loads"])) == ([1, 1, 1, 2], 2)


def test_setups_that_count_their_loads_together_do_not_undo_one_another():
    loads = 0

    def count(device):
        nonlocal loads
        loads += 1

    for function in 3 * [dh.hybrid(lambda loaded: 0, setup=count) for _ in range(2)]:
        function()
    assert loads == 2


def test_release_frees_what_a_setup_took_from_a_variable():
    model = np.ones(3)
    function, alive = dh.hybrid(len, setup=lambda device: model), weakref.ref(model)
    assert function() == 3
    model = None
    function.release()
    assert alive() is None


def test_threads_that_notice_one_edit_load_once():
    loads, meeting = [], threading.Barrier(2, timeout=30)
    has_loaded = threading.Event()

    class Path(str):
        def __eq__(self, other):  # holds one thread up until the other has loaded anew
            if len(loads) == 1 and meeting.wait():
                has_loaded.wait(30)
            return str(self) == str(other)

    path = Path("old")
    function = dh.hybrid(lambda loaded: has_loaded.set(), setup=lambda device: loads.append(path))
    function()
    has_loaded.clear()
    path = Path("new")
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda _: function(), range(2)))
    assert list(map(str, loads)) == ["old", "new"]
