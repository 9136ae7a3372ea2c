"""What a body is given on a GPU worker, and what comes back."""

import sys
from functools import partial

import dask.bag as db
import numpy as np
import pytest
import xarray as xr
from scipy import ndimage

import dask_hybrid as dh
from dask_hybrid.devices.calls import keep_on_device
from tests.devices.gpus import gpu_in, on_gpu, shared_cluster


@pytest.fixture(scope="module")
def client(cupy):
    with shared_cluster(cpus=1, nthreads=2) as client:
        yield client


def package(value):
    return type(value).__module__.partition(".")[0]


def test_arrays_move_inside_containers_and_the_rest_is_left(client):
    @dh.hybrid
    def packages(pair, *, named):
        return [package(x) for x in (pair[0], pair[1][0], *named.values())]

    x = np.ones(2)
    named = {"x": x, "words": np.array(["a"]), "times": np.zeros(1, "M8[s]"), "n": 3}
    found = on_gpu(client, packages, (x, [x]), named=named)
    assert found == ["cupy", "cupy", "cupy", "numpy", "numpy", "builtins"]


def test_results_come_back_as_numpy_would_give_them(client):
    function = dh.hybrid(lambda x: {"all": [x + 1], "sum": x.sum(), "on": dh.device()})
    result = on_gpu(client, function, np.arange(3, dtype=">f4"))
    assert type(result["all"][0]) is np.ndarray and result["all"][0].tolist() == [1, 2, 3]
    assert (type(result["sum"]), result["sum"], result["on"]) == (np.float32, 3, "cuda")


def test_xarray_objects_move_and_come_back_whole(client):
    @dh.hybrid
    def weigh(dataset):
        assert package(dataset.a.data) == package(dataset.weight.data) == "cupy"
        return dataset.a * dataset.weight, dataset.a.sum(skipna=False)

    dataset = xr.Dataset({"a": ("x", [1.0, 2.0])}, {"x": [7, 8], "weight": ("x", [3.0, 4.0])})
    weighed, total = on_gpu(client, weigh, dataset)
    xr.testing.assert_identical(weighed, dataset.a * dataset.weight)
    assert type(weighed.data) is type(weighed.weight.data) is np.ndarray
    assert total.item() == 3


def test_a_generator_runs_on_the_device_and_yields_host_arrays(client):
    @dh.hybrid
    def described(partition):
        for x in partition:
            yield package(x), dh.device(), x + 1

    bag = db.from_sequence([np.ones(1)] * 2, npartitions=1).map(np.negative)
    for given, where, result in bag.map_partitions(described.on("gpu")).compute():
        assert (given, where, type(result), result[0]) == ("cupy", "cuda", np.ndarray, 0)


def test_a_masked_array_keeps_its_mask(client):
    masked = np.ma.array([1.0, 100.0], mask=[False, True])
    assert on_gpu(client, dh.hybrid(lambda x: x.sum()), masked) == 1


def test_with_arrays_none_nothing_moves(client):
    function = dh.hybrid(cpu=abs, gpu=lambda x: (package(x), dh.device()), arrays=None)
    assert on_gpu(client, function, np.ones(2)) == ("numpy", "cuda")


def test_a_cpu_body_gets_host_arrays_and_its_nested_calls_stay_on_the_cpu(client):
    inner = dh.hybrid(lambda x: (package(x), dh.device()))
    outer = dh.hybrid(lambda x: inner(x)).on("cpu")
    assert on_gpu(client, lambda: outer(sys.modules["cupy"].ones(2))) == ("numpy", "cpu")


def test_a_gpu_body_gets_device_arrays_back_from_a_call_kept_to_the_cpu(client):
    inner = dh.hybrid(lambda x: np.asarray(x) * 2).on("cpu")
    assert on_gpu(client, dh.hybrid(lambda x: x + inner(x)), np.ones(1)).tolist() == [3]


def test_kept_to_the_gpu_it_uses_this_process_s_own(cupy):
    inner = dh.hybrid(package)
    assert dh.hybrid(lambda x: inner(x)).on("gpu")(np.ones(2)) == "cupy"


def test_nested_and_chained_calls_cross_the_bus_once(client):
    inner = dh.hybrid(lambda x: x + 1)
    outer = dh.hybrid(lambda x: inner(inner(x)))
    totals = gpu_in(client.cluster.workers["gpu-0"]).link.totals
    totals.clear()
    result = on_gpu(client, keep_on_device, lambda x: inner(outer(x)), np.zeros(4))
    assert result.tolist() == [3] * 4
    assert totals["upload_bytes"] == totals["download_bytes"] == 32


def test_a_users_own_device_array_is_copied_in_its_order(cupy):
    def scale(x):
        x *= 2
        return x.flags.f_contiguous

    own = cupy.ones((2, 3), order="F")
    assert dh.hybrid(scale).on("gpu")(own) and own.sum() == 6


def test_the_scheduler_hears_of_transfers_and_of_bodies_that_got_no_device_data(client):
    def notes(*arguments):
        future = client.submit(dh.hybrid(lambda x: x), *arguments, workers="gpu-0", pure=False)
        future.result()
        key = future.key
        return client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.tasks[key].metadata)

    fed, unfed = notes(np.ones(1))["dask-hybrid"], notes("a path")["dask-hybrid"]
    assert (fed["gpu_calls"], fed["fed_calls"], unfed["fed_calls"]) == (1, 1, 0)
    assert fed["upload_bytes"] == 8 and "upload_bytes" not in unfed


@pytest.mark.parametrize("sigma_is_bound", [False, True])
def test_a_function_of_scipy_finds_its_twin_in_cupyx(cupy, sigma_is_bound):
    image, options = np.random.default_rng(0).random((8, 8)), {"sigma": 1.0}
    if sigma_is_bound:
        blur, options = dh.hybrid(partial(ndimage.gaussian_filter, **options)), {}
    else:
        blur = dh.hybrid(ndimage.gaussian_filter)
    result = blur.on("gpu")(image, **options)  # SciPy itself would raise for a device array
    np.testing.assert_allclose(result, ndimage.gaussian_filter(image, 1.0))
