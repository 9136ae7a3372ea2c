"""The libraries that people read with, over each kind of source."""

import threading

import dask.array as da
import dask.bag as db
import dask.config
import dask.dataframe as dd
import fsspec
import numpy as np
import pandas as pd
import pytest
import s3fs
import xarray as xr
import zarr
from dask.bytes import read_bytes
from distributed import Client

from dask_hybrid.filecache import prefetch
from dask_hybrid.filecache.version_lookup import listed_version
from tests.filecache.conftest import current_version
from tests.servers import until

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


@pytest.fixture(params=["file", pytest.param("s3", marks=pytest.mark.slow)])
def writable(request, tmp_path):
    """A folder's URL and options, without the cache and with it."""
    if request.param == "file":
        return str(tmp_path), {}, f"ssdcache::file://{tmp_path}", {}
    url = f"s3://{request.getfixturevalue('bucket')}/data"
    options = request.getfixturevalue("s3_options")
    # The writer must not share its listings with the cache's target.
    direct = {"storage_options": {**options, "skip_instance_cache": True}}
    return url, direct, f"ssdcache::{url}", {"storage_options": {"s3": options}}


def rewrite_zarr(writable, value, length):
    url, direct, cached_url, cached = writable
    data = xr.Dataset({"t": ("time", np.full(length, value))})
    data.to_zarr(url, mode="w", encoding={"t": {"chunks": 2}}, zarr_format=2, **direct)
    return xr.open_zarr(cached_url, zarr_format=2, **cached).t.data


def rewrite_csv(writable, value, length):
    url, direct, cached_url, cached = writable
    for number in range(2):
        frame = pd.DataFrame({"t": [value] * (length // 2)})
        frame.to_csv(f"{url}/{number}.csv", index=False, **direct)
    return dd.read_csv(f"{cached_url}/*.csv", **cached).t


def rewrite_parquet(writable, value, length):
    url, direct, cached_url, cached = writable
    for number in range(length // 2):  # A longer one has further files.
        pd.DataFrame({"t": [value] * 2}).to_parquet(f"{url}/{number}.parquet", **direct)
    return dd.read_parquet(cached_url, **cached).t


def rewrite_orc(writable, value, length):
    """Dask takes the new collection for the old one, and keeps that one's filesystem."""
    url, direct, cached_url, cached = writable
    with fsspec.open(f"{url}/a.orc", "wb", **direct.get("storage_options", {})) as file:
        file.write(pd.DataFrame({"t": [value] * length}).to_orc())
    return dd.read_orc(f"{cached_url}/a.orc", **cached).t


def rewrite_listed_files(writable, value, length):
    """fsspec makes the filesystem from the first URL, which stays the same."""
    url, direct, cached_url, cached = writable
    for name, text in {"first": "", "second": f"{value}\n" * length}.items():
        if text or value == 1:
            with fsspec.open(f"{url}/{name}", "wt", **direct.get("storage_options", {})) as file:
                file.write(text)
    return db.read_text([f"{cached_url}/first", f"{cached_url}/second"], **cached).map(int)


@pytest.mark.parametrize(
    "rewrite", [rewrite_zarr, rewrite_csv, rewrite_parquet, rewrite_orc, rewrite_listed_files]
)
def test_a_data_set_that_is_opened_again_is_new_on_workers_too(writable, client, rewrite):
    for value, length in [(1, 4), (2, 4), (3, 6)]:
        data = rewrite(writable, value, length)
        assert list(data.compute()) == [value] * length
        until(lambda: not client.who_has())  # Dask itself would reuse a task of the same name.


def test_a_zarr_store_is_new_when_its_mapper_is_opened_again(cached, tmp_path):
    mapper = cached("file").get_mapper(str(tmp_path / "a.zarr"))
    for value in (1, 2):
        zarr.create_array(tmp_path / "a.zarr", data=np.full(4, value), chunks=(2,), overwrite=True)
        assert zarr.open_array(mapper, mode="r")[:].tolist() == [value] * 4


@pytest.mark.parametrize(
    ("check", "ask"), [("always", "size"), ("once", "glob"), ("never", "ls"), ("never", "size")]
)
def test_a_size_and_the_bytes_are_of_one_version(cached, bucket, s3_options, check, ask):
    fs, path = cached("s3", check=check, **s3_options), f"{bucket}/a"
    writer = fsspec.filesystem("s3", skip_instance_cache=True, **s3_options)
    for data in (b"old", b"longer"):
        writer.pipe_file(path, data)
        size = {
            "size": lambda: fs.size(path),
            "ls": lambda: fs.ls(bucket, detail=True)[0]["size"],
            "glob": lambda: fs.glob(f"{bucket}/*", detail=True)[path]["size"],
        }[ask]()
        assert (size, fs.cat_file(path)) == (len(data), data)
        fs.ls(bucket)


def test_a_listing_answers_for_no_later_call(cached, bucket, s3_options):
    fs, paths = cached("s3", **s3_options), [f"{bucket}/{number}" for number in range(17)]
    writer = fsspec.filesystem("s3", skip_instance_cache=True, **s3_options)
    writer.pipe(dict.fromkeys(paths, b"old"))
    checksum = fs.checksum(paths[0])
    fs.ls(bucket, detail=True)
    writer.pipe_file(paths[0], b"longer")
    writer.rm_file(paths[1])
    assert not fs.exists(paths[1]) and not fs.isfile(paths[1])
    assert fs.size(paths[0]) == 6 and fs.checksum(paths[0]) != checksum


def test_rows_that_are_appended_just_after_a_listing_are_read(web):
    urls = [f"ssdcache::{web.put(f'd/{number}.csv', b'a')}" for number in range(17)]
    fs = fsspec.url_to_fs(urls[0])[0]
    fs.sizes(fs.glob(f"{web.url}/d/*")[1:])
    web.put("d/0.csv", b"a" + b"\n1" * 20)
    assert len(dd.read_csv(urls[0], blocksize=10).compute(scheduler="sync")) == 20


@pytest.fixture
def s3_calls(monkeypatch):
    """The names of the requests that any S3 filesystem makes."""
    calls, call = [], s3fs.S3FileSystem._call_s3
    monkeypatch.setattr(
        s3fs.S3FileSystem, "_call_s3", lambda *a, **kw: calls.append(a[1]) or call(*a, **kw)
    )
    return calls


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_a_readers_listing_answers_its_questions_about_each_file(
    bucket, s3_options, s3_calls, kind
):
    data = getattr(pd.DataFrame({"t": [1]}), f"to_{kind}")(index=False)
    files = {f"{bucket}/{number}.{kind}": data for number in range(12)}
    fsspec.filesystem("s3", **s3_options).pipe(
        {path: data.encode() for path in files} if kind == "csv" else files
    )
    s3_calls.clear()
    read = getattr(dd, f"read_{kind}")
    assert read(f"ssdcache::s3://{bucket}/*.{kind}", storage_options={"s3": s3_options}).npartitions
    assert len(s3_calls) < 12


def test_the_sizes_that_a_web_page_lacks_are_asked_for_together(web):
    names = [f"d/{size}" for size in range(1, 9)]
    web.objects = {name: bytes(int(name[2:])) for name in names}
    everyone = threading.Barrier(len(names), timeout=30)
    web.route = lambda handler, name: (name in names and everyone.wait(), name)[1]
    _, blocks = read_bytes(f"ssdcache::{web.url}/d/*", blocksize=1, sample=False)
    assert list(map(len, blocks)) == list(range(1, 9)) and not everyone.broken


@pytest.mark.parametrize("reader", [dd, pd])
def test_a_cached_table_on_the_web_is_not_sent_again(web, reader):
    url = f"ssdcache::{web.put('a.parquet', TABLE.to_parquet())}"
    for _ in ("cold", "warm"):
        before = web.sent
        table = reader.read_parquet(url)
        assert dask.compute(table.x.sum(), scheduler="sync") == (499500,)
    assert web.sent - before < 10


@pytest.mark.parametrize("name", ["d/a", "d/empty", "d", "d/", "missing", "forbidden"])
def test_a_web_server_gets_fsspecs_answers_about_what_is_there(web, cached, name):
    web.objects = {"d/a": b"data", "d/empty": b""}
    web.route = lambda handler, name: (
        handler.answer(403, {"Content-Length": 0}) if name == "forbidden" else name
    )
    for method in ("exists", "isfile", *["isdir"] * (name != "forbidden")):
        ours, theirs = (getattr(fs, method) for fs in (cached(), fsspec.filesystem("http")))
        assert ours(f"{web.url}/{name}") is theirs(f"{web.url}/{name}")


def test_many_copies_from_s3_are_checked_by_one_listing(
    cached, bucket, s3_options, s3_calls, monkeypatch
):
    monkeypatch.setattr(prefetch, "_LISTING_FIRST", 600)
    fs, paths = cached("s3", **s3_options), [f"{bucket}/c/{number}/0" for number in range(34)]
    fs.pipe(dict.fromkeys(paths, b"old"))
    fs.cat(paths)
    fs.fs.pipe_file(paths[5], b"new")
    s3_calls.clear()
    assert fs.prefetch(paths).wait()
    assert [fs.cat_file(path) for path in paths] == [b"old"] * 5 + [b"new"] + [b"old"] * 28
    assert s3_calls == ["list_objects_v2", "head_object", "get_object"]
