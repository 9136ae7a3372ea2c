"""A cached step behind the readers of Dask, xarray and dask-image."""

import os
from functools import partial

import dask
import dask.array as da
import dask.bag as db
import dask.dataframe as dd
import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from PIL import Image

import dask_hybrid as dh
from tests.optimizer.resultcache.runs import assert_never_stored, assert_notices, hits, rewrite
from tests.optimizer.steps import called

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")
FRAME = pd.DataFrame({"a": [1, 2]})
DATASET = xr.Dataset({"v": ("x", [1.0, 2.0], {"scale_factor": 2})})
WRITERS = {
    "csv": lambda: FRAME.to_csv("a.csv"),
    "parquet": lambda: FRAME.to_parquet("a.parquet"),
    "zarr/v/c/0": lambda: DATASET.to_zarr("a.zarr"),
    "nc": lambda: DATASET.to_netcdf("a.nc", engine="h5netcdf"),
    "cdf": lambda: DATASET.to_netcdf("a.cdf", engine="scipy"),
    "tif": lambda: Image.new("L", (2, 2)).save("a.tif"),
}


def with_netcdf4():
    pytest.importorskip("netCDF4")
    return xr.open_dataset("a.nc", engine="netcdf4", chunks={}).v.data


READERS = {
    "read_text": ("csv", lambda: db.read_text("*.csv")),
    "read_text in blocks": ("csv", lambda: db.read_text("a.csv", blocksize=100)),
    "read_csv": ("csv", lambda: dd.read_csv("a.csv")),
    "read_parquet": ("parquet", lambda: dd.read_parquet("a.parquet")),
    "read_parquet by arrow": (
        "parquet",
        lambda: dd.read_parquet(os.path.abspath("a.parquet"), filesystem="arrow"),
    ),
    "from_zarr": ("zarr/v/c/0", lambda: da.from_zarr("a.zarr", "v")),
    "open_zarr": ("zarr/v/c/0", lambda: xr.open_zarr("a.zarr").v.data),
    "open_dataset": ("nc", lambda: xr.open_dataset("a.nc", engine="h5netcdf", chunks={}).v.data),
    "open_mfdataset": ("nc", lambda: xr.open_mfdataset("*.nc", engine="h5netcdf").v.data),
    "open_dataset by scipy": ("cdf", lambda: xr.open_dataset("a.cdf", chunks={}).v.data),
    "open_dataset by netCDF4": ("nc", with_netcdf4),
    "rolling mean": ("zarr/v/c/0", lambda: xr.open_zarr("a.zarr").v.rolling(x=2).mean().data),
    "h5py": ("nc", lambda: da.from_array(h5py.File("a.nc")["v"], lock=True)),
    "dask-image": ("tif", lambda: pytest.importorskip("dask_image.imread").imread("a.tif")),
}


@partial(dh.step, cache=True)
def same(partition):
    called("same")
    return partition


def through_step(collection):
    if isinstance(collection, da.Array):
        return collection.map_blocks(same, meta=collection._meta)
    if isinstance(collection, db.Bag):
        return collection.map_partitions(same)
    return collection.map_partitions(same, meta=collection._meta)


@pytest.mark.parametrize(("kind", "read"), READERS.values(), ids=READERS)
def test_a_step_behind_a_reader_hits_until_the_file_is_rewritten(kind, read, calls):
    def runs():
        calls.clear()
        dh.optimize(through_step(read()))[0].compute()
        return calls["same"]

    WRITERS[kind]()
    assert [runs(), runs()] == [1, 0]
    assert os.path.abspath(f"a.{kind}") in dh.explain(through_step(read())).files
    rewrite(f"a.{kind}")
    assert [runs(), runs()] == [1, 0]


@pytest.mark.parametrize("layout", [{}, {"zarr_format": 2}, {"shards": (4, 2)}], ids=str)
def test_a_slice_of_a_zarr_array_depends_on_the_chunks_that_it_reads(layout):
    array = zarr.create_array("a.zarr", name="v", shape=(8, 2), chunks=(2, 2), dtype=int, **layout)
    top = lambda array: array[:3]  # noqa: E731
    assert_notices(partial(array.__setitem__, 2, 1), top, array)
    array[4:] = 1
    assert hits(top, array)


@pytest.mark.parametrize("store", ["a.zarr", "memory://watched.zarr", {}], ids=str)
def test_a_rewritten_zarr_chunk_counts(store):
    array = zarr.create_array(store, shape=(4,), chunks=(2,), dtype=int, overwrite=True)
    array[:] = 1
    assert_notices(partial(array.__setitem__, 3, 2), lambda: array[:])


def test_the_sources_of_a_virtual_hdf5_dataset_count():
    with h5py.File("source.h5", "w") as source, h5py.File("view.h5", "w") as view:
        layout = h5py.VirtualLayout((2,), int)
        layout[:] = h5py.VirtualSource(source.create_dataset("v", data=[1, 2]))
        dataset = view.create_virtual_dataset("v", layout)
        assert "open for writing" in str(dh.explain(dask.delayed(same)(dataset)))
    with h5py.File("view.h5") as view:
        assert_notices(lambda: rewrite("source.h5"), np.sum, view["v"])


def test_an_open_handle_on_a_replaced_file_is_not_trusted(caplog):
    WRITERS["nc"]()
    with xr.open_dataset("a.nc", engine="h5netcdf", chunks={}) as old:
        os.unlink("a.nc")
        WRITERS["nc"]()
        assert_never_stored(caplog, "still has an input open", np.sum, old.v.data)
