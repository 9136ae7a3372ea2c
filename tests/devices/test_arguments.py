"""A body's arguments are its own on either pool, and a second attempt gets them as they were."""

import random
import threading
from types import SimpleNamespace

import dask.array as da
import dask.bag as db
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from dask import delayed

import dask_hybrid as dh
from tests.devices.gpus import shared_cluster

pytestmark = pytest.mark.filterwarnings("ignore:.*failed on the GPU")


@pytest.fixture(scope="module")
def client(emulate):
    with shared_cluster(cpus=1, emulate=emulate) as client:
        yield client


def double_in_place(x):
    x = x["a"] if isinstance(x, dict) else x
    x *= 2
    return float(np.sum(x.data if isinstance(x, xr.DataArray) else x))


INPUTS = {
    "array": lambda: np.ones(10),
    "read-only": lambda: np.broadcast_to(1.0, 10),
    "masked": lambda: np.ma.masked_equal([1.0] * 10 + [7], 7),
    "nested": lambda: {"a": np.ones(10)},
    "xarray": lambda: xr.DataArray(np.ones(10)),
    "pandas": lambda: pd.Series(np.ones(10)),
}


@pytest.mark.parametrize("arrays", ["cupy", None])
@pytest.mark.parametrize("pool", ["cpu", "gpu"])
@pytest.mark.parametrize("name", INPUTS)
def test_a_body_that_writes_into_its_argument_leaves_the_persisted_value(
    client, name, pool, arrays
):
    function = dh.hybrid(double_in_place, arrays=arrays).on(pool)
    value = client.submit(INPUTS[name], workers=f"{pool}-0", pure=False)
    assert [client.submit(function, value, pure=False).result() for _ in range(2)] == [20, 20]


@pytest.mark.parametrize("pool", ["cpu", "gpu"])
def test_so_does_one_that_writes_into_the_elements_of_a_lazy_partition(client, pool):
    totals = dh.hybrid(lambda part: [double_in_place(x) for x in part]).on(pool)
    bag = db.from_sequence([10], npartitions=1).map(np.ones).persist(workers=f"{pool}-0")
    assert [bag.filter(len).map_partitions(totals).compute() for _ in range(2)] == [[20], [20]]


@pytest.mark.parametrize("pool", ["cpu", "gpu"])
def test_a_result_survives_the_reuse_of_the_buffer_that_the_body_returned(client, pool):
    def fill(buffers, x):
        buffer = buffers.setdefault(pool, x)
        buffer[:] = x
        return buffer

    function = dh.hybrid(fill, setup=lambda device: {}).on(pool)
    results = client.map(function, [np.full(4, i) for i in range(3)])
    assert [result[0] for result in client.gather(results)] == [0, 1, 2]


def test_with_no_cluster_it_is_an_ordinary_function():
    dh.hybrid(double_in_place)(x := np.ones(2))
    assert x.tolist() == [2, 2]


@pytest.mark.parametrize("pool", ["cpu", "gpu"])
def test_a_body_gets_c_order_wherever_its_input_was(client, pool):
    is_in_order = dh.hybrid(lambda x: np.full((1, 1), x.flags.c_contiguous)).on(pool)
    host = da.ones((16, 12), chunks=-1).map_blocks(lambda block: block + np.arange(12))
    resident = host.map_blocks(dh.hybrid(lambda x: x + 1).on("gpu"), meta=host._meta)
    for x in host.T, host.T.persist(), resident.T, resident.persist().T, resident[:, ::2]:
        for _ in range(2):
            assert x.map_blocks(is_in_order, chunks=(1, 1), meta=np.empty((0, 0), bool)).compute()


def half_way(body, error, **options):
    """`body`, which on the GPU fails once it has done its work."""

    def fail(*args):
        body(*args)
        raise error

    return dh.hybrid(cpu=lambda *args: body(*args), gpu=fail, **options)


def add_metres(x, table):
    table["km"] *= 1000
    return float(x[0]) + table["km"].sum()


def labelled():
    return xr.Dataset({"a": ("x", np.ones(2))}, {"x": [1, 2]})


ERRORS = [TypeError("Unsupported type"), RuntimeError("CUDA error: out of memory")]
STATES = {
    "Generator": (lambda x, rng: rng.normal(), lambda: np.random.default_rng(0)),
    "RandomState": (lambda x, rng: rng.normal(), lambda: np.random.RandomState(0)),
    "Random": (lambda x, rng: rng.random(), lambda: random.Random(0)),
    "inside": (lambda x, o: o.rng.normal(), lambda: SimpleNamespace(rng=np.random.default_rng(0))),
    "frame": (add_metres, lambda: pd.DataFrame({"km": [1.0, 2.0]})),
    "array": (lambda x, y: double_in_place(y), lambda: np.ones(3)),
    "DataArray": (lambda x, a: double_in_place(a.sel(x=[2])), lambda: labelled().a),
    "Dataset": (lambda x, data: double_in_place(data.sel(x=[2]).a), labelled),
    "unchanged": (lambda x, options: options.n, lambda: SimpleNamespace(n=3, f=lambda: 0)),
}


def on_the_gpu_worker(client, function, make):
    """Under a new plugin, which holds nothing against the function."""
    client.unregister_scheduler_plugin("hybrid")
    client.register_plugin(dh.HybridScheduler())
    return client.compute(delayed(function)(np.zeros(2), delayed(make)()), workers="gpu-0").result()


@pytest.mark.parametrize("error", ERRORS, ids=["error", "out of memory"])
@pytest.mark.parametrize("name", STATES)
def test_the_cpu_body_starts_from_the_original_arguments(client, name, error):
    body, make = STATES[name]
    assert on_the_gpu_worker(client, half_way(body, error), make) == body(np.zeros(2), make())


@pytest.mark.parametrize("error", ERRORS, ids=["error", "out of memory"])
@pytest.mark.parametrize(
    ("body", "make"),
    [
        (lambda x, items: items.pop(), lambda: [1, 2]),
        (lambda x, o: setattr(o, "n", o.n + 1), lambda: SimpleNamespace(n=0)),
        (lambda x, items: next(items), lambda: iter(range(3))),
        (lambda x, lock: 1, threading.Lock),
    ],
    ids=["list", "object", "iterator", "no pickle"],
)
def test_it_is_not_tried_on_an_argument_that_may_have_changed(client, body, make, error):
    function = half_way(body, error)
    with pytest.raises(type(error), match="CPU body was not tried"):
        on_the_gpu_worker(client, lambda x, _: function(x, make()), int)


class Model:
    pickled = 0

    def __getstate__(self):
        Model.pickled += 1
        return bytes(2**21)


def test_a_large_argument_is_pickled_for_one_call_only(client):
    predict = dh.hybrid(lambda x, model: x)
    before = Model.pickled
    calls = client.submit(lambda: [predict(1, Model()) for _ in range(3)], workers="gpu-0")
    assert calls.result() == [1] * 3 and Model.pickled - before <= 1
