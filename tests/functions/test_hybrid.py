import copy
import inspect
import pickle
import pickletools
import subprocess
import threading
import uuid

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from dask.tokenize import tokenize

import dask_hybrid as dh
from dask_hybrid.devices.current import Device


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setattr("dask_hybrid.functions.hybrid.local_gpu", lambda: Device("cpu", "any"))


@dh.hybrid
def which(x, scale=1):
    """Name the body."""
    return "cpu"


@which.gpu
def _(x, scale=1):
    return "gpu"


def test_it_is_an_ordinary_function_without_a_cluster():
    assert which(1) == "cpu"
    assert (which.__name__, which.__doc__, which.__module__) == (
        "which",
        "Name the body.",
        __name__,
    )
    assert str(inspect.signature(which)) == "(x, scale=1)"
    assert copy.deepcopy(which) is which


@pytest.mark.parametrize("scheduler", ["sync", "threads"])
def test_it_runs_under_the_local_schedulers(scheduler):
    total = da.ones(6, chunks=2).map_blocks(dh.hybrid(lambda x: x * 2)).sum()
    assert total.compute(scheduler=scheduler) == 12


def test_without_a_cluster_nothing_of_it_needs_to_be_pickled():
    lock, x = threading.Lock(), da.ones(2)

    def adder(n):
        return dh.hybrid(lambda x: x + n + lock.locked())

    loading = dh.hybrid(lambda model, x: x + model, setup=lambda device: 3 + lock.locked())
    sums = [x.map_blocks(function, dtype=float) for function in (adder(1), adder(2), loading)]
    assert [each[0] for each in dask.compute(*sums)] == [2, 3, 4]
    loading.release()


def test_it_can_be_a_method():
    class Scaler:
        by = 3

        @dh.hybrid
        def scale(self, x):
            return x * self.by

    assert Scaler().scale(2) == 6


def test_on_leaves_the_original_free_and_takes_any_spelling():
    assert (which.on(" GPU").pool, which.on("cuda").pool, which.pool) == ("gpu", "gpu", None)


def test_kept_to_an_absent_gpu_it_runs_the_cpu_body_with_one_warning(caplog):
    function = which.on("gpu")
    function.__name__ = uuid.uuid4().hex  # A process warns once of each name.
    assert [function(1), function(1)] == ["cpu", "cpu"]
    assert caplog.text.count("Its CPU body runs instead") == 1


def test_an_emulated_gpu_runs_the_gpu_body_and_nested_calls_follow_it():
    outer = dh.hybrid(lambda x: (which(x), which.on("cpu")(x), dh.device()))
    with dask.config.set({"hybrid.emulate-gpu": True}):
        assert outer.on("gpu")(1) == ("gpu", "cpu", "cpu")


def test_a_gpu_only_function_says_that_it_needs_a_gpu():
    with pytest.raises(RuntimeError, match=r"abs is for the GPU.*cluster with a GPU worker"):
        dh.hybrid(cpu=None, gpu=abs)(1)


async def coroutine():
    pass


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: dh.hybrid(cpu=None), "needs a body"),
        (lambda: dh.hybrid("gpu"), r"f\.on"),
        (lambda: dh.hybrid(gpu=abs)(np.ones(2)), "cpu=None"),
        (lambda: dh.hybrid(abs, gpu="no module"), "module:function"),
        (lambda: dh.hybrid(abs, gpu=3), "module:function"),
        (lambda: dh.hybrid(abs, arrays="jax"), "unknown"),
        (lambda: dh.hybrid(abs, setup="model.pt"), "function of the device"),
        (lambda: dh.hybrid(abs, cpu_copies=1), "needs setup"),
        (lambda: dh.hybrid(dask.delayed(abs)), r"delayed\(dh.hybrid"),
        (lambda: dh.hybrid(coroutine), "async"),
        (lambda: which.on("tpu"), "not a pool"),
        (lambda: dh.hybrid(cpu=None, gpu=abs).on("cpu"), "no CPU body"),
        (lambda: which.release(), "no setup"),
    ],
)
def test_a_wrong_declaration_names_the_remedy(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_result_types_are_inferred_with_no_gpu():
    def halve(x):
        return (x / 2).astype("float32")

    x, df = da.ones(4, chunks=2, dtype=int), dd.from_pandas(pd.DataFrame({"a": [1, 2]}), 1)
    absent = dh.hybrid(halve, gpu="no_such_package:halve")
    for function in absent, absent.on("gpu"), dh.hybrid(cpu=None, gpu=halve):
        assert x.map_blocks(function).dtype == "float32"
        assert df.map_partitions(function).dtypes["a"] == "float32"


def test_a_gpu_only_body_that_cannot_run_here_asks_for_the_dtype():
    function, x = dh.hybrid(cpu=None, gpu="no_such_package:f"), da.ones(4, chunks=2)
    with pytest.raises(ValueError, match="Pass dtype= or meta="):
        x.map_blocks(function)
    assert isinstance(x.map_blocks(function, dtype=int)._meta, np.ndarray)


def test_functions_that_differ_in_any_part_have_different_keys():
    def adder(n):
        return lambda x: x + n

    functions = [
        dh.hybrid(adder(1)),
        dh.hybrid(adder(2)),
        dh.hybrid(adder(1)).on("gpu"),
        dh.hybrid(adder(1), gpu=adder(1)),
        dh.hybrid(adder(1), gpu=adder(2)),
        dh.hybrid(adder(1), arrays=None),
        dh.hybrid(adder(1), setup=adder("a")),
        dh.hybrid(adder(1), setup=adder("b")),
    ]
    tokens = [tokenize(function, ensure_deterministic=True) for function in functions]
    assert len(set(tokens)) == len(functions)
    assert tokens == [tokenize(pickle.loads(pickle.dumps(function))) for function in functions]


def test_learned_durations_follow_the_code_and_not_the_values_closed_over():
    def adder(n):
        return dh.hybrid(lambda x: x + n)

    assert adder(1).code == adder(2).code != dh.hybrid(lambda x: x - 1).code


def test_an_importable_body_travels_by_reference():
    assert pickle.loads(pickle.dumps(which.on("gpu"))).cpu_body is which.cpu_body


def test_bodies_may_call_their_own_function():
    @dh.hybrid
    def count(n):
        return f"c{count(n - 1)}" if n else ""

    @count.gpu
    def _(n):
        return f"g{count(n - 1)}" if n else ""

    travelled = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(count))))
    assert travelled(2) == "cc"
    with dask.config.set({"hybrid.emulate-gpu": True}):
        assert travelled.on("gpu")(2) == "gg"


def test_unpickling_loads_no_body_and_keeps_the_parameters():
    function = dh.hybrid(lambda x, *, block_id=None: subprocess, gpu=lambda x: subprocess)
    pickled = pickle.dumps(function)
    assert "subprocess" not in [argument for _, argument, _ in pickletools.genops(pickled)]
    assert str(inspect.signature(pickle.loads(pickled))) == "(x, *, block_id)"


@pytest.mark.parametrize(
    "make",
    [da.from_array, dask.delayed, lambda x: xr.DataArray(x).chunk(), dd.from_array],
    ids=["array", "delayed", "xarray", "dataframe"],
)
def test_a_call_on_a_whole_collection_warns_the_caller_and_still_works(make):
    values = np.arange(3.0)
    with pytest.warns(UserWarning, match="whole Dask collection.*accelerate=True") as caught:
        result = dh.hybrid(lambda x: x + 1)(make(values))
    assert caught.pop(UserWarning).filename == __file__
    np.testing.assert_array_equal(result.compute(), values + 1)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_call_on_chunks_or_on_loaded_data_does_not_warn():
    assert which(xr.DataArray(np.ones(2))) == "cpu"
    assert da.ones(2).map_blocks(dh.hybrid(np.exp)).compute().shape == (2,)
