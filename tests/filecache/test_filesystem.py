"""The libraries that people read with, over each kind of source."""

import dask.array as da
import dask.bag as db
import dask.config
import dask.dataframe as dd
import fsspec
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from distributed import Client

from dask_hybrid.filecache.versions import listed_version
from tests.filecache.conftest import current_version

MB = 1 << 20
TABLE = pd.DataFrame({"x": np.arange(1000), "y": np.arange(1000) * 0.5})
GRID = xr.Dataset({"t": (("a", "b"), np.arange(400.0).reshape(20, 20))})


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("files")
    dd.from_pandas(TABLE, npartitions=2).to_parquet(root / "table")
    TABLE.to_csv(root / "table.csv", index=False)
    TABLE.to_csv(root / "table.csv.gz", index=False)
    da.from_array(GRID.t.values, chunks=10).to_zarr(root / "array.zarr")
    GRID.chunk(10).to_zarr(root / "grid.zarr", zarr_format=2)
    GRID.to_netcdf(root / "grid.nc", engine="h5netcdf")
    return root


@pytest.fixture(scope="module")
def client():
    with Client(n_workers=1, threads_per_worker=2, dashboard_address=None, host="127.0.0.1") as c:
        yield c


@pytest.fixture(params=["file", "http", "s3"])
def source(request, files, tmp_path):
    options = {"cache_storage": str(tmp_path / "cache")}
    if request.param == "file":
        return f"ssdcache::file://{files}", options
    if request.param == "http":
        web = request.getfixturevalue("web")
        for path in filter(lambda path: path.is_file(), files.rglob("*")):
            web.put(str(path.relative_to(files)), path.read_bytes())
        return f"ssdcache::{web.url}", options
    bucket, s3 = request.getfixturevalue("bucket"), request.getfixturevalue("s3_options")
    fsspec.filesystem("s3", **s3).put(f"{files}/", bucket, recursive=True)
    return f"ssdcache::s3://{bucket}", {**options, "s3": s3}


def test_pandas_dask_and_xarray_read_through_it_on_worker_processes(source, client):
    root, options = source
    given = {"storage_options": options}
    frames = [
        pd.read_csv(f"{root}/table.csv.gz", compression="gzip", **given),
        dd.read_csv(f"{root}/table.csv", blocksize=4000, **given).compute(),
        dd.read_parquet(f"{root}/table/*.parquet", **given).compute(),
    ]
    for frame in frames:
        pd.testing.assert_frame_equal(frame.reset_index(drop=True), TABLE)
    assert pd.read_parquet(f"{root}/table/part.0.parquet", **given).x.sum() == sum(range(500))
    assert db.read_text(f"{root}/table.csv", blocksize=4000, **given).count().compute() == 1001
    np.testing.assert_array_equal(da.from_zarr(f"{root}/array.zarr", **given), GRID.t)
    xr.testing.assert_equal(xr.open_zarr(f"{root}/grid.zarr", zarr_format=2, **given).load(), GRID)
    with xr.open_dataset(f"{root}/grid.nc", engine="h5netcdf", chunks=10, **given) as grid:
        xr.testing.assert_equal(grid.compute(), GRID)
    with fsspec.open(f"{root}/grid.nc", **options) as file:
        xr.testing.assert_equal(xr.open_dataset(file, chunks=10).compute(), GRID)
    fs = fsspec.core.url_to_fs(root, **options)[0]
    for name in ("table/part.1.parquet", "table.csv", "array.zarr/c/1/1", "grid.zarr/t/0.1"):
        assert fs.is_cached(f"{root}/{name}")


def test_dask_writes_a_folder_through_it_and_reads_back_the_latest(bucket, s3_options):
    url, given = f"ssdcache::s3://{bucket}", {"storage_options": s3_options}
    with dask.config.set(scheduler="sync"):
        for factor in (1, 2):
            dd.from_pandas(TABLE * factor, npartitions=2).to_parquet(f"{url}/table", **given)
            assert dd.read_parquet(f"{url}/table", **given).x.sum().compute() == 499500 * factor
            array = da.full(4, factor, chunks=2)
            array.to_zarr(f"{url}/array", mode="w", **given)
            assert da.from_zarr(f"{url}/array", **given).sum().compute() == 4 * factor


def test_s3_objects_are_ranged_checked_and_missed(cached, bucket, s3_options, noise, fork):
    s3, fs = fsspec.filesystem("s3", **s3_options), cached("s3", **s3_options)
    s3.pipe({f"{bucket}/large": noise(3 * MB), f"{bucket}/empty": b""})
    assert fs.cat_file(f"s3://{bucket}/large", -9) == noise(3 * MB)[-9:]
    assert fs.stats()["bytes_fetched"] < MB
    assert sorted(fs.prefetch(bucket)) == fs.ls(bucket) == [f"{bucket}/empty", f"{bucket}/large"]
    assert fs.cat(f"{bucket}/*") == {f"{bucket}/large": noise(3 * MB), f"{bucket}/empty": b""}
    assert fs.stats()["bytes_fetched"] == 3 * MB

    version = current_version(f"s3://{bucket}/large", s3_options)
    assert listed_version(fs, fs.ls(bucket, detail=True)[1]) == version
    s3.call_s3("put_object", Bucket=bucket, Key="large", Body=noise(3 * MB, 1))  # unknown to `ls`
    assert current_version(f"s3://{bucket}/large", s3_options) != version
    assert fork(lambda: fs.cat_file(f"{bucket}/large")).result() == noise(3 * MB, 1)
    with pytest.raises(FileNotFoundError, match="missing"):
        fs.cat_file(f"{bucket}/missing")


def test_s3_faults_are_retried_and_refusals_are_not(web, cached, s3_options, noise):
    # The plain server speaks enough of S3 to serve an object, and it can misbehave.
    web.put("bucket/a", noise(MB))
    once = {"retries": {"total_max_attempts": 1}}
    fs = cached("s3", **{**s3_options, "endpoint_url": web.url}, config_kwargs=once)
    web.faults = [403]
    with pytest.raises(PermissionError):
        fs.cat_file("bucket/a")
    web.faults = [500, "cut", None, 429, "cut"]
    assert fs.cat_file("bucket/a") == noise(MB)
    assert len(web.requests) == 7
