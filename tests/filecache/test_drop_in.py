"""What a program that was written for fsspec's ``simplecache`` or ``filecache`` relies on."""

import asyncio
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import fsspec
import numpy as np
import pytest
import xarray as xr
import zarr
from fsspec.asyn import get_loop, sync

MB = 1 << 20
MANUAL = Path(__file__).parents[2] / "docs/file-cache.md"


def test_check_files_and_expiry_time_say_when_to_check(web, cached, monkeypatch):
    url, expiring = web.put("a", b"old"), cached(expiry_time=60, cache_check=5, check_files=False)
    expiring.cat_file(url)
    web.put("a", b"new")
    assert expiring.cat_file(url) == b"old"
    assert cached(check_files=True, expiry_time=60).cat_file(url) == b"new"
    web.put("a", b"3rd")
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() + 61)
    assert expiring.cat_file(url) == b"3rd"


def test_a_temporary_cache_goes_with_its_process(web, tmp_path):
    script = (
        "import sys, fsspec\n"
        "fs, path = fsspec.url_to_fs(sys.argv[1], cache_storage='TMP')\n"
        "fs.cat_file(path)\n"
        "print(fs.is_cached(path), fs.stats()['directory'])"
    )
    command = [sys.executable, "-c", script, f"ssdcache::{web.put('a', b'data')}"]
    is_cached, directory = subprocess.check_output(command, cwd=tmp_path, text=True).split()
    assert is_cached == "True" and not os.path.exists(directory) and not os.listdir(tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"same_names": True}, "same_names.*open_local"),
        ({"cache_mapper": str}, "cache_mapper.*local_path"),
        ({"compression": "gzip"}, "compression.*fsspec.open"),
        ({"cache_storage_mode": 0o755}, "cache_storage_mode.*0o700"),
        ({"cache_storage": ["a", "b"]}, "cache_storage.*one folder"),
        ({"simplecache": {"cache_storage": "a"}}, 'simplecache.*under "ssdcache"'),
        ({"check": "never", "check_files": True}, "check and check_files"),
        ({"expiry_time": "soon"}, "expiry_time is 'soon'"),
    ],
)
def test_what_cannot_work_is_refused_by_name_with_the_remedy(cached, options, message):
    with pytest.raises(ValueError, match=message):
        cached(**options)


def test_those_options_are_accepted_at_values_that_ask_for_nothing(web, cached, tmp_path):
    options = {"same_names": False, "compression": None, "cache_storage_mode": 0o700}
    fs = cached(cache_storage=[tmp_path / "only"], expiry_time=False, **options)
    assert fs.cat_file(web.put("a", b"data")) == b"data" and (tmp_path / "only").exists()


def test_copies_are_measured_and_deleted_by_the_same_methods(web, cached, monkeypatch):
    fs, urls = cached(expiry_time=60), [web.put(name, b"data") for name in "abc"]
    fs.cat(urls[:2])
    fs.pop_from_cache(urls[0])
    assert fs.cache_size() == 4
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() + 61)
    fs.cat_file(urls[2])
    fs.clear_expired_cache()
    assert list(map(fs.is_cached, urls)) == [False, False, True]
    fs.clear_cache()
    assert fs.cache_size() == 0


async def test_an_asynchronous_instance_is_awaited(cached, tmp_path):
    fs, path = cached("file", asynchronous=True), str(tmp_path / "d/a")
    assert fs.async_impl and fs.asynchronous
    await fs._makedirs(str(tmp_path / "d"))
    await fs._pipe_file(path, b"data")
    assert await fs._cat_file(path, 1, 3) == b"at" and fs.is_cached(path)
    assert await fs._cat_ranges([path], [0], [2]) == [b"da"]
    assert (await fs._info(path))["size"] == await fs._size(path) == 4
    assert await fs._glob(f"{tmp_path}/d/*") == await fs._ls(str(tmp_path / "d")) == [path]
    assert [files async for _, _, files in fs._walk(str(tmp_path / "d"))] == [["a"]]
    async with await fs.open_async(path) as file:
        file.seek(2)
        assert await file.read() == b"ta"
    await fs._rm(path)
    assert not await fs._exists(path)
    with pytest.raises(FileNotFoundError):
        await fs._cat_file(path)


async def test_awaited_reads_overlap_and_leave_the_loop_free(web, cached):
    fs, holds = cached(asynchronous=True), [web.hold(str(number)) for number in range(12)]
    reads = asyncio.gather(*(fs._cat_file(web.put(hold.name, b"data")) for hold in holds))
    assert await asyncio.to_thread(lambda: all(hold.reached.wait(30) for hold in holds))
    for hold in holds:
        hold.release.set()
    assert await reads == [b"data"] * 12


def test_zarr_and_fsspecs_own_loop_can_await_it(web, cached, tmp_path):
    assert sync(get_loop(), cached(asynchronous=True)._cat_file, web.put("a", b"data")) == b"data"
    zarr.save_array(tmp_path / "a.zarr", np.arange(4))
    store = zarr.storage.FsspecStore(cached("file", asynchronous=True), path=f"{tmp_path}/a.zarr")
    assert zarr.open_array(store, mode="r")[:].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("target", ["file", "memory", "s3"])
def test_a_transaction_makes_all_its_writes_at_its_end_or_none(request, tmp_path, target):
    options = {"s3": request.getfixturevalue("s3_options")} if target == "s3" else {}
    where = request.getfixturevalue("bucket") if target == "s3" else tmp_path / "root"
    url = f"ssdcache::{target}://{where}"
    fs, root = fsspec.url_to_fs(url, **options)
    fs.makedirs(root, exist_ok=True)
    before = {"old": b"old", "gone": b"gone", "moved": b"moved"}
    fs.pipe({f"{root}/{name}": data for name, data in before.items()})

    def contents():
        return {path.rpartition("/")[2]: fs.cat_file(path) for path in fs.find(root)}

    def write():
        with fsspec.open(f"{url}/opened", "wt", **options) as file:
            file.write("opened")
        fs.pipe_file(f"{root}/old", buffer := bytearray(b"new"))
        buffer[:] = b"???"
        fs.pipe(f"{root}/piped", b"piped")
        fs.touch(f"{root}/touched")
        (tmp_path / "local").write_bytes(b"put")
        fs.put(tmp_path / "local", f"{root}/put")
        (tmp_path / "local").unlink()
        fs.copy(f"{root}/piped", f"{root}/copied")
        fs.mv(f"{root}/moved", f"{root}/arrived")
        fs.rm(f"{root}/gone")
        assert contents() == before

    with pytest.raises(ZeroDivisionError), fs.transaction:
        write()
        raise ZeroDivisionError
    assert contents() == before
    with fs.transaction:
        write()
    after = {"opened": b"opened", "old": b"new", "piped": b"piped", "touched": b"", "put": b"put"}
    assert contents() == after | {"copied": b"piped", "arrived": b"moved"}


def test_a_folder_is_not_removed_by_an_abandoned_transaction(cached, tmp_path):
    (folder := tmp_path / "empty").mkdir()
    fs = cached("file")
    with pytest.raises(ZeroDivisionError), fs.transaction:
        fs.rmdir(folder)
        raise ZeroDivisionError
    assert folder.exists()


def test_small_files_are_charged_the_disk_blocks_that_they_take(web, cached, copies):
    fs = cached(max_size="100 kB")
    fs.cat([web.put(str(number), bytes(300)) for number in range(60)])
    assert sum(path.stat().st_blocks * 512 for path in copies()) <= 100_000
    assert [fs.stats()[name] for name in ("files", "bytes", "disk_bytes")] == [24, 7200, 24 * 4096]


def test_a_reader_that_wants_a_real_file_is_told_how_to_get_one(web, cached):
    with cached().open(web.put("a", b"data")) as file:
        with pytest.raises(OSError, match="local_path"):
            np.fromfile(file)
        with pytest.raises(AttributeError, match="local_path"):
            _ = file.name


def test_open_local_warns_once_when_it_holds_more_than_the_limit(web, noise, caplog):
    urls = [f"ssdcache::{web.put(str(number), noise(MB, number))}" for number in range(4)]
    paths = [fsspec.open_local(url, max_size=2 * MB) for url in urls]
    assert [Path(path).read_bytes() for path in paths] == [noise(MB, number) for number in range(4)]
    (warning,) = caplog.messages
    assert "open_local" in warning and "fs.local_path" in warning


def test_a_local_path_is_released_at_the_end_of_its_block(web, cached, noise, caplog):
    fs, name = cached(max_size=MB), 100 * "n" + "@2x.tif"
    for number in range(3):
        url = web.put(f"{number}/{name}", noise(MB, number)) + "?token=secret"
        with fs.local_path(url) as path:
            with fs.local_path(url) as again:
                assert again == path
            fs.cat_file(web.put("other", noise(MB)))
            assert Path(path).read_bytes() == noise(MB, number) and Path(path).name == name
            assert fs.is_cached(url)
        assert not os.path.exists(path)
    assert not caplog.messages


def test_local_paths_are_given_for_globs_and_lists_even_beyond_the_limit(web, cached, noise):
    fs, urls = cached(max_size=MB), [web.put(f"d/{i}.nc", noise(MB, i)) for i in range(3)]
    for given in (urls, f"ssdcache::{web.url}/d/*.nc"):
        with fs.local_path(given) as paths:
            assert [Path(path).read_bytes() for path in paths] == [noise(MB, i) for i in range(3)]
        assert not any(map(os.path.exists, paths))
    with pytest.raises(FileNotFoundError), fs.local_path(f"{web.url}/d/*.none"):
        pass


def recipe(needle):
    """The manual's one sample, among those for readers that want a path, that has `needle`."""
    section = MANUAL.read_text().partition("## Readers that want a path")[2].partition("\n## ")[0]
    (code,) = [each for each in re.findall(r"```python\n(.*?)```", section, re.S) if needle in each]
    return code


def run(code, web):
    names = {"fsspec": fsspec}
    exec(code.replace("https://example.org", web.url), names)
    return names


@pytest.mark.slow
def test_the_manuals_recipe_for_netcdf(web, tmp_path):
    pytest.importorskip("netCDF4")
    data = xr.Dataset({"t": ("time", np.arange(4.0))}, {"time": np.arange(4)})
    for number, part in enumerate([slice(0, 2), slice(2, 4)]):
        data.isel(time=part).to_netcdf(tmp_path / "part.nc")
        web.put(f"weather/{2024 + number}.nc", (tmp_path / "part.nc").read_bytes())
    assert run(recipe("open_mfdataset"), web)["mean"].t == 1.5


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Dataset has no geotransform")
def test_the_manuals_recipe_for_tiff(web, tmp_path):
    pytest.importorskip("rasterio")
    image = np.arange(12, dtype="uint8").reshape(3, 4)
    pytest.importorskip("PIL.Image").fromarray(image).save(tmp_path / "scene.tif")
    web.put("scene.tif", (tmp_path / "scene.tif").read_bytes())
    np.testing.assert_array_equal(run(recipe("import rasterio"), web)["image"], image)
