"""Under ``check="never"``, what has been read is read again while its source is down."""

import re

import aiohttp
import dask.config
import dask.dataframe as dd
import fsspec
import numpy as np
import pandas as pd
import pytest
import xarray as xr

from tests.servers import web_store

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")

OFFLINE = {"check": "never", "retries": 0}
VALUES = np.array([1, 2, np.nan, np.nan, 5, 6])  # The second chunk is never written.


@pytest.fixture
def url(web, tmp_path):
    data = xr.Dataset({"t": ("x", VALUES)}).chunk(2)
    data.to_zarr(tmp_path / "data/grid.zarr")
    table = dd.from_pandas(pd.DataFrame({"t": VALUES}), npartitions=3)
    table.to_parquet(tmp_path / "data/table")
    table.to_csv(tmp_path / "data/text/*.csv")
    for path in filter(lambda path: path.is_file(), tmp_path.glob("data/**/*")):
        web.put(str(path.relative_to(tmp_path)), path.read_bytes())
    with dask.config.set(scheduler="sync"):
        yield f"ssdcache::{web.url}/data"


def go_down(web):
    web.route = lambda handler, name: setattr(handler, "close_connection", True)


READERS = {
    "zarr": lambda url, **given: xr.open_zarr(f"{url}/grid.zarr", **given).t,
    "listed zarr": lambda url, **given: (
        xr.open_zarr(f"{url}/grid.zarr", consolidated=False, **given).t
    ),
    "parquet": lambda url, **given: dd.read_parquet(f"{url}/table", **given).t,
    "csv": lambda url, **given: dd.read_csv(f"{url}/text/*.csv", **given).t,
}


@pytest.mark.parametrize("filled_by", ["reading", "prefetch"])
@pytest.mark.parametrize("reader", READERS)
def test_a_cached_data_set_opens_without_its_server(web, url, reader, filled_by):
    if filled_by == "reading":
        READERS[reader](url).compute()
    else:
        assert fsspec.url_to_fs(url)[0].prefetch(f"{url}/").wait()
    go_down(web)
    with dask.config.set({"hybrid.cache.retries": 0}):  # The filesystem is then made anew.
        data, expected = READERS[reader](url, storage_options=OFFLINE), VALUES
        if filled_by == "prefetch" and "zarr" in reader:  # Nobody has asked for the second chunk.
            data, expected = data[4:], VALUES[4:]
        np.testing.assert_array_equal(data.compute(), expected)


def test_a_chunk_that_a_web_page_leaves_out_is_an_error_and_not_an_empty_one(web, url):
    del web.objects["data/grid.zarr/t/c/2"]  # to the listing, it is all the same
    assert fsspec.url_to_fs(url)[0].prefetch(f"{url}/").wait()
    go_down(web)
    data = READERS["zarr"](url, storage_options=OFFLINE)
    assert data[:2].values.tolist() == [1, 2]
    with pytest.raises(aiohttp.ClientConnectionError):
        data[4:].compute()


@pytest.mark.parametrize("is_appended", [False, True])
def test_s3s_listing_shows_which_chunks_are_empty_unless_the_array_has_changed(
    bucket, s3_options, monkeypatch, is_appended
):
    direct = {"storage_options": {**s3_options, "skip_instance_cache": True}}
    options = {"storage_options": {"ssdcache": OFFLINE, "s3": s3_options}}
    url, data = f"ssdcache::s3://{bucket}/z", xr.Dataset({"t": ("x", VALUES)})
    data.to_zarr(f"s3://{bucket}/z", encoding={"t": {"chunks": 2}}, **direct)
    fs, path = fsspec.url_to_fs(url, **options["storage_options"])
    if is_appended:
        fs.find(path)
        data.to_zarr(f"s3://{bucket}/z", append_dim="x", **direct)
        xr.open_zarr(url, **options)
    else:
        assert fs.prefetch(f"{path}/").wait()

    async def refuse(*args, **kwargs):
        raise ConnectionRefusedError

    monkeypatch.setattr("s3fs.S3FileSystem._call_s3", refuse)
    data = xr.open_zarr(url, chunks=None, **options).t
    if is_appended:
        with pytest.raises(ConnectionRefusedError):
            data[6:8].load()
    else:
        np.testing.assert_array_equal(data, VALUES)


def test_a_host_that_is_down_does_not_stand_for_another(web, cached):
    fs = cached(**OFFLINE)
    with web_store() as other:
        folders = [server.put("d/a", b"a")[:-2] for server in (web, other)]
        assert [len(fs.find(folder)) for folder in folders] == [1, 1]
        go_down(web)
        other.put("d/b", b"b")
        assert [len(fs.find(folder)) for folder in folders] == [1, 2]


def test_a_file_on_the_web_finds_itself(web, cached):
    assert cached().find(url := web.put("a", b"data")) == [url]


def test_a_chunk_that_is_not_cached_is_an_error_and_not_an_empty_one(web, url):
    READERS["zarr"](url)[:2].compute()
    go_down(web)
    data = READERS["zarr"](url, storage_options=OFFLINE)
    assert data[:2].values.tolist() == [1, 2]
    with pytest.raises(aiohttp.ClientConnectionError):
        data.compute()


def test_while_the_server_is_up_new_files_are_found(web, cached):
    fs, first, second = cached(check="never"), web.put("d/a", b"a"), f"{web.url}/d/b"
    assert fs.find(f"{web.url}/d") == [first] and not fs.exists(second)
    with pytest.raises(FileNotFoundError):
        fs.cat_file(second)
    assert fs.cat_file(web.put("d/b", b"b")) == b"b"
    assert fs.find(f"{web.url}/d") == [first, second]


def test_a_listing_does_not_deny_a_file_that_was_written_since(web, cached):
    fs = cached(**OFFLINE)
    fs.find(web.put("d/a", b"a")[:-2])
    fs.pop_from_cache(url := web.put("d/b", b"b"))  # as every write does
    go_down(web)
    with pytest.raises(aiohttp.ClientConnectionError):
        fs.cat_file(url)


def test_a_listing_does_not_deny_chunks_that_were_appended_since(web, url):
    handle = fsspec.url_to_fs(url)[0].prefetch(f"{url}/")
    assert handle.wait()
    handle.cancel()
    for name in ("data/grid.zarr/zarr.json", "data/grid.zarr/t/zarr.json"):
        web.put(name, re.sub(rb'("shape": \[\s*)6', rb"\g<1>8", web.objects[name]))
    web.put("data/grid.zarr/t/c/3", web.objects["data/grid.zarr/t/c/0"])
    assert READERS["zarr"](url).shape == (8,)
    go_down(web)
    with pytest.raises(aiohttp.ClientConnectionError):
        READERS["zarr"](url, storage_options=OFFLINE)[6:].compute()


def test_by_default_a_server_that_is_down_is_an_error(web, cached):
    url, fs = web.put("a", b"data"), cached(retries=0)
    fs.cat_file(url)
    go_down(web)
    with pytest.raises(aiohttp.ClientConnectionError):
        fs.cat_file(url)


def test_the_error_for_a_source_that_is_down_names_the_remedy(web, cached):
    url = web.put("a", b"data")
    cached().cat_file(url)
    go_down(web)
    with pytest.raises(aiohttp.ClientError, match=r'set hybrid\.cache\.check to "never"'):
        cached(retries=0).cat_file(url)
    with pytest.raises(aiohttp.ClientError, match="the cache lacks these bytes"):
        cached(**OFFLINE).cat_file(f"{web.url}/b")


@pytest.mark.parametrize("check", ["never", "1 hour"])
@pytest.mark.parametrize("scheduler", ["sync", "threads"])
def test_the_unread_chunks_of_a_mount_that_has_gone_are_not_empty(tmp_path, check, scheduler):
    data = xr.Dataset(dict.fromkeys(("read", "unread"), ("x", VALUES))).chunk(2)
    data.to_zarr(tmp_path / "mount/grid.zarr")

    def read(name):
        url = f"ssdcache::file://{tmp_path}/mount/grid.zarr"
        return xr.open_zarr(url, storage_options={"check": check})[name].compute(
            scheduler=scheduler
        )

    np.testing.assert_array_equal(read("read"), VALUES)
    (tmp_path / "mount").rename(tmp_path / "away")
    np.testing.assert_array_equal(read("read"), VALUES)
    for _ in range(2):  # The first failure must not be remembered as a miss.
        with pytest.raises(OSError, match="gone from the source"):
            read("unread")
    (tmp_path / "away").rename(tmp_path / "mount")
    np.testing.assert_array_equal(read("unread"), VALUES)
