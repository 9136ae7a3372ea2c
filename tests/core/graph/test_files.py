from functools import partial

import dask
import dask.array as da
import dask.bag as db
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from dask._task_spec import convert_legacy_graph
from dask.base import collections_to_expr

import dask_hybrid as dh
from dask_hybrid.core.graph.files import reads_of

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")


def reads(collection):
    """For each task of the optimised graph that reads anything, what it reads."""
    graph = dict(collections_to_expr([collection]).optimize().__dask_graph__())
    graph = convert_legacy_graph(graph)
    return [found for task in graph.values() if (found := reads_of(task, graph.get))]


def names(collection, folder):
    return sorted(sorted(r.path.split(f"{folder}/")[1] for r in task) for task in reads(collection))


def load(*args, **kwargs):
    raise AssertionError("finding reads must run nothing")


@pytest.fixture
def url(tmp_path):
    return f"ssdcache::file://{tmp_path}"


def test_urls_are_found_in_arguments_containers_and_partials(url, tmp_path):
    task = dask.delayed(partial(load, f"{url}/a"))(f"{url}/b", {"more": [f"{url}/c"]}, x=f"{url}/d")
    assert names(task, tmp_path) == [["a", "b", "c", "d"]]


def test_reads_are_found_inside_tasks_that_the_optimizer_fused(url, tmp_path):
    chains = [dask.delayed(load)(dask.delayed(load)(f"{url}/{name}")) for name in "ab"]
    (fused,) = dh.optimize(dask.delayed(load)(*chains))
    assert len(fused.dask) == 3
    assert names(fused, tmp_path) == [["a"], ["b"]]


def test_other_urls_and_globs_are_not_reads(url):
    assert reads(dask.delayed(load)("s3://bucket/key", f"{url}/*.csv", "about ssdcache::")) == []


def test_a_urls_storage_options_go_with_it(url):
    ((read,),) = reads(dask.delayed(load)(f"{url}/a", storage_options={"max_size": "1 GB"}))
    assert read.options == (("max_size", "1 GB"),)


def test_each_partition_of_a_bag_of_urls_reads_its_own(url, tmp_path):
    bag = db.from_sequence([f"{url}/{i:02}" for i in range(24)], npartitions=2).map(load)
    assert names(bag, tmp_path) == [[f"{i:02}" for i in range(n, n + 12)] for n in (0, 12)]


@pytest.mark.parametrize("reader", [dd.read_csv, db.read_text, partial(db.read_text, blocksize=99)])
def test_text_readers_name_their_files(reader, url, tmp_path):
    for name in ("0.csv", "1.csv"):
        (tmp_path / name).write_text("a,b\n1,2\n")
    assert names(reader(f"{url}/*.csv"), tmp_path) == [["0.csv"], ["1.csv"]]


def test_parquet_files_are_named_and_a_few_columns_are_a_partial_read(url, tmp_path):
    dd.from_pandas(pd.DataFrame(np.ones((6, 5)), columns=list("abcde")), 2).to_parquet(tmp_path)
    table = dd.read_parquet(url)
    assert names(table, tmp_path) == [["part.0.parquet"], ["part.1.parquet"]]
    assert {read.is_partial for task in reads(table) for read in task} == {False}
    assert {read.is_partial for task in reads(table[["a"]]) for read in task} == {True}


def test_a_slice_of_a_zarr_array_reads_the_chunks_under_it(url, tmp_path):
    da.ones((4, 4), chunks=2).to_zarr(tmp_path)
    rows = da.from_zarr(url, chunks=(2, 4)) + 1
    assert names(rows, tmp_path) == [["c/0/0", "c/0/1"], ["c/1/0", "c/1/1"]]


def test_xarray_reads_the_chunks_of_its_variable(url, tmp_path):
    xr.Dataset({"v": ("x", np.ones(4)), "w": ("x", np.ones(4))}).chunk(2).to_zarr(tmp_path)
    assert names(xr.open_zarr(url).v.data + 1, tmp_path) == [["v/c/0"], ["v/c/1"]]
