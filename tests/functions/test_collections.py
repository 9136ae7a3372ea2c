"""Every way to call a hybrid function, with Dask's default optimisation and the plugin on."""

from functools import partial

import dask
import dask.array as da
import dask.bag as db
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from dask.graph_manipulation import clone
from distributed import default_client, get_worker

import dask_hybrid as dh
from tests.devices.gpus import KINDS, is_emulated, shared_cluster

CLIENT, CPU, GPU = 0, 1, 2
N = 6


@pytest.fixture(scope="module", params=KINDS)
def client(request):
    with shared_cluster(emulate=is_emulated(request.param)) as client:
        yield client


def mark(x, offset=0):
    """`x` with each value replaced by the pool of the worker that it is on."""
    try:
        pool = GPU if "GPU" in get_worker().state.total_resources else CPU
    except ValueError:
        pool = CLIENT
    data = x["a"] if isinstance(x, xr.Dataset) else x
    data = data.data if isinstance(data, xr.DataArray) else data
    if dh.device() == "cuda" and isinstance(data, np.ndarray):
        raise TypeError("a host array reached the GPU body")
    return x * 0 + pool + offset


def array():
    return da.ones((N * 2, 2), chunks=(2, 2)) + 1


def labelled():
    # New keys. Those of xarray's map_blocks tell functions apart by name alone, so a call could
    # get the previous one's result before the scheduler has released it.
    data = clone(array())
    return xr.DataArray(data, dims=("t", "y"), coords={"t": np.arange(N * 2)}, name="a")


def frame():
    return dd.from_pandas(pd.DataFrame({"a": np.arange(N * 2.0), "k": [0, 1] * N}), npartitions=N)


def bag():
    return db.from_sequence([np.ones(2)] * N, npartitions=N).map(np.negative)


def blocks():
    return [np.full(2, float(i)) for i in range(N)]


def gathered(futures):
    return default_client().gather(futures)


def each(f, partition):
    return [f(x) for x in partition]


STYLES = {
    "submit": lambda f: gathered([default_client().submit(f, x) for x in blocks()]),
    "map": lambda f: gathered(default_client().map(f, blocks(), offset=0)),
    "partial": lambda f: gathered(default_client().map(partial(f, offset=0), blocks())),
    "closure": lambda f: gathered(default_client().map(lambda x: f(x), blocks())),
    "step": lambda f: dask.compute(*map(dask.delayed(dh.step(f)), blocks())),
    "delayed": lambda f: dask.compute(*(dask.delayed(f)(x) + 0 for x in blocks())),
    "delayed partial": lambda f: dask.compute(*map(dask.delayed(partial(f, offset=0)), blocks())),
    "map_blocks": lambda f: (array().map_blocks(f) * 1).compute(),
    "map_blocks, reduced": lambda f: array().map_blocks(f, offset=0).mean(axis=1).compute(),
    "map_blocks, rechunked": lambda f: (
        array().rechunk((4, 1), method="tasks").map_blocks(f).compute()
    ),
    # New keys, or the shuffle of the previous call might still be there, with its workers.
    "map_blocks after P2P": lambda f: (
        clone(array()).rechunk((N * 2, 1), method="p2p").map_blocks(f).compute()
    ),
    "map_overlap": lambda f: array().map_overlap(f, depth=1, boundary="reflect").compute(),
    "blockwise": lambda f: da.blockwise(f, "ij", array(), "ij", dtype=float).compute(),
    "apply_gufunc": lambda f: da.apply_gufunc(f, "(i)->(i)", array()).compute(),
    "bag.map": lambda f: bag().map(f).map(np.abs).compute(),
    "bag.map with keywords": lambda f: bag().map(f, offset=0).compute(),
    "bag.starmap": lambda f: bag().map(lambda x: (x, 0)).starmap(f).compute(),
    "bag.map_partitions": lambda f: bag().map_partitions(partial(each, f)).compute(),
    "bag, reduced": lambda f: bag().map(f).map(np.mean).mean().compute(),
    "map_partitions": lambda f: ((frame() + 1).map_partitions(f) * 1).compute(),
    "map_partitions, reduced": lambda f: frame().map_partitions(f, offset=0).a.mean().compute(),
    "frame.map_overlap": lambda f: frame().map_overlap(f, 1, 1).compute(),
    "series.apply": lambda f: frame().a.apply(f, meta=("a", float)).compute(),
    "groupby.apply": lambda f: frame().groupby("k").a.apply(f, meta=("a", float)).compute(),
    "apply_ufunc": lambda f: xr.apply_ufunc(f, labelled(), dask="parallelized").compute(),
    "apply_ufunc, vectorized": lambda f: xr.apply_ufunc(
        f,
        labelled(),
        input_core_dims=[["y"]],
        output_core_dims=[["y"]],
        dask="parallelized",
        vectorize=True,
        output_dtypes=[float],
    ).compute(),
    "xarray.map_blocks": lambda f: xr.map_blocks(f, labelled()).compute(),
    "dataset.map_blocks": lambda f: labelled().to_dataset().map_blocks(f).a.compute(),
}


@pytest.mark.parametrize("style", STYLES)
def test_the_plugin_finds_the_function_and_keeps_it_to_its_pool(client, style):
    both, gpu_only = dh.hybrid(mark), dh.hybrid(cpu=None, gpu=mark)
    for function, pool in [(both.on("gpu"), GPU), (both.on("cpu"), CPU), (gpu_only, GPU)]:
        assert np.unique(np.asarray(STYLES[style](function))).tolist() == [pool], function


def test_both_pools_give_the_serial_result(client):
    @dh.hybrid
    def scale(x, weights):
        return np.sqrt(x) @ weights

    x, weights = np.arange(400.0).reshape(200, 2), np.array([[1.0, 2.0], [3.0, 4.0]])
    result = da.from_array(x, chunks=(5, 2)).map_blocks(scale, weights=weights, dtype=float)
    np.testing.assert_allclose(result.compute(), np.sqrt(x) @ weights)


def test_dask_passes_block_and_partition_details_to_a_gpu_only_body(client):
    def number(x, block_id=None):
        return x * 0 + block_id[0]

    def numbered(df, partition_info=None):
        return df.assign(a=partition_info["number"])

    blocks = array().map_blocks(dh.hybrid(cpu=None, gpu=number), dtype=float)
    assert blocks.compute()[::2, 0].tolist() == list(range(N))
    partitions = frame().map_partitions(
        dh.hybrid(cpu=None, gpu=numbered), meta={"a": int, "k": int}
    )
    assert partitions.compute().a.tolist()[::2] == list(range(N))


def test_a_body_named_by_a_string_runs_on_the_gpu(client):
    from scipy import ndimage

    if dask.config.get("hybrid.emulate-gpu"):
        pytest.skip("an emulated GPU has no cupyx")
    blur = dh.hybrid(cpu=ndimage.gaussian_filter, gpu="cupyx.scipy.ndimage:gaussian_filter")
    image = np.random.default_rng(0).random((32, 32))
    result = da.from_array(image, chunks=16).map_overlap(blur.on("gpu"), depth=4, sigma=1)
    np.testing.assert_allclose(result.compute(), ndimage.gaussian_filter(image, 1))
