import sys

import dask.dataframe as dd
import pandas as pd
import pytest

import dask_hybrid as dh
from simulation.standins import cudf_standin, cupy_standin
from tests.devices.gpus import memory_limit, on_gpu, real_cupy, shared_cluster

TABLE = pd.DataFrame({"a": [1.0, 2.0, 3.0, 4.0], "word": list("wxyz")}, index=[3, 4, 5, 6])


@pytest.fixture(scope="module", params=["stand-in", pytest.param("cudf", marks=pytest.mark.gpu)])
def cudf(request):
    if request.param == "cudf":
        real_cupy()
        yield pytest.importorskip("cudf")
        return
    with cupy_standin.installed(), cudf_standin.installed() as module:
        yield module


@pytest.fixture(scope="module")
def client(cudf):
    with shared_cluster(cpus=1) as client:
        yield client


@dh.hybrid(arrays="cudf")
def double(df):
    return df.assign(a=df["a"] * 2, on_device=not isinstance(df, pd.DataFrame))


def doubled(on_device):
    return TABLE.assign(a=TABLE.a * 2, on_device=on_device)


def through_cudf(function):
    return function(sys.modules["cudf"].from_pandas(TABLE)).to_pandas()


@pytest.mark.parametrize("pool", ["cpu", "gpu"])
def test_pandas_partitions_become_cudf_on_the_gpu_and_come_back_as_pandas(client, pool):
    result = dd.from_pandas(TABLE, 2).map_partitions(double.on(pool)).compute()
    pd.testing.assert_frame_equal(result, doubled(pool == "gpu"), check_dtype=False)


@pytest.mark.parametrize("pool", ["cpu", "gpu"])
def test_cudf_that_comes_in_goes_out_whichever_body_runs(client, pool):
    result = on_gpu(client, through_cudf, double.on(pool))
    pd.testing.assert_frame_equal(result, doubled(pool == "gpu"), check_dtype=False)


def test_series_indexes_and_their_cupy_values_come_back_too(client):
    parts = dh.hybrid(lambda s, note: (s + 1, s.index, s.values, note), arrays="cudf")
    series, index, values, note = on_gpu(client, parts, TABLE.a, "text")
    pd.testing.assert_series_equal(series, TABLE.a + 1)
    assert (index.tolist(), values.tolist(), note) == ([3, 4, 5, 6], [1, 2, 3, 4], "text")
    assert type(values).__module__ == "numpy"


def test_rmm_running_out_falls_back_to_pandas(client, cudf):
    if cudf.DataFrame is not cudf_standin.DataFrame:
        pytest.skip("RMM has no limit that a test can set and lift")
    with memory_limit(sys.modules["cupy"], 16):
        pd.testing.assert_frame_equal(on_gpu(client, double, TABLE), doubled(False))


@pytest.mark.filterwarnings("ignore:halve failed on the GPU")
def test_a_partition_with_a_dtype_that_cudf_lacks_runs_on_pandas(client):
    @dh.hybrid(arrays="cudf")
    def halve(df):
        return df.assign(a=df["a"] / 2)

    table = TABLE.astype({"a": "float16"})
    pd.testing.assert_frame_equal(on_gpu(client, halve, table), table.assign(a=table.a / 2))


def test_a_body_gives_pandas_rows_in_pandas_order_and_leaves_cudfs_mode_as_it_was(client, cudf):
    def joined(df):
        return df[df["a"] != 1].merge(df, on="word")

    table = TABLE.assign(a=[1.0, float("nan"), 3.0, 2.0])
    result = on_gpu(client, dh.hybrid(joined, arrays="cudf").on("gpu"), table)
    pd.testing.assert_frame_equal(result, joined(table), check_dtype=False)
    assert not cudf.get_option("mode.pandas_compatible")
