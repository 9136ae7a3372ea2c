"""What every source must do, and what is particular to some."""

import io
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from dask_hybrid.filecache.sources import generic
from dask_hybrid.filecache.sources.base import info_tag
from tests.filecache.origins import CLOUDS, ORIGINS, cases, respond, tar_of

MB = 1 << 20
SIZES = {"empty": 0, "small": 1000, "medium": 300_000, "large": 3 * MB + 7, "larger": 4 * MB}


@pytest.fixture
def origin(request, tmp_path, monkeypatch):
    monkeypatch.setattr(generic, "_IN_ONE_CALL", MB)
    (tmp_path / "origin").mkdir()
    with ORIGINS[request.param](tmp_path / "origin", request) as made:
        yield made


def open_url(origin, name, **options):
    return fsspec.url_to_fs(f"ssdcache::{origin.url(name)}", **origin.options, **options)


def read(origin, name, **options):
    fs, path = open_url(origin, name, **options)
    return fs.cat_file(path)


@pytest.mark.parametrize("origin", cases(*ORIGINS), indirect=True)
def test_every_source_gives_the_right_bytes(origin, noise):
    objects = {name: noise(size, size) for name, size in SIZES.items()}
    origin.put(objects)
    fs, paths = open_url(origin, "small")[0], {name: open_url(origin, name)[1] for name in objects}

    def read_at_random(seed):
        rng = random.Random(seed)
        for name in rng.sample(list(objects), len(objects)):
            data = objects[name]
            start, stop = sorted(rng.randint(0, len(data)) for _ in range(2))
            assert fs.cat_file(paths[name], start, stop) == data[start:stop]
            with fs.open(paths[name]) as file:
                assert file.seek(-start, 2) == len(data) - start
                assert file.read() == data[len(data) - start :]
        assert fs.size(paths["medium"]) == SIZES["medium"]

    def read_all():
        return all(read(origin, name) == data for name, data in objects.items())

    # A footer does not bring the whole object, where ranges can be joined.
    assert fs.cat_file(paths["larger"], -8) == objects["larger"][-8:]
    assert fs.is_cached(paths["larger"]) != origin.has_ranges

    # Threads, ranges and a prefetch, all at once.
    handle = fs.prefetch(paths.values())
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(read_at_random, range(6)))
    assert handle.wait() and not handle.errors
    with pytest.raises(FileNotFoundError):
        read(origin, "missing")

    # What was stored is right, and serves a later run if the source has versions.
    fetched = fs.stats()["bytes_fetched"]
    assert read_all()
    assert (fs.stats()["bytes_fetched"] == fetched) == origin.has_versions

    # Opened again, it is new, even at its old size.
    objects = {name: noise(size + (name == "medium"), size + 1) for name, size in SIZES.items()}
    origin.put(objects)
    again, path = open_url(origin, "medium")
    assert again.size(path) == len(objects["medium"])
    assert read_all()

    # Without a cache to store it in.
    assert read(origin, "large", max_size=0, cache_storage="TMP") == objects["large"]


@pytest.mark.parametrize("origin", ["tar", "zip", "ftp"], indirect=True)
def test_forked_readers_do_not_share_a_position_or_a_connection(origin, noise, fork):
    objects = {str(number): noise(2 * MB, number) for number in range(4)}
    origin.put(objects)
    fs, paths = open_url(origin, "0")[0], {name: open_url(origin, name)[1] for name in objects}
    assert fs.cat_file(paths["0"]) == objects["0"]
    children = {name: fork(partial(fs.cat_file, paths[name])) for name in "123"}
    assert all(child.result() == objects[name] for name, child in children.items())


@pytest.mark.parametrize("origin", cases("http", *CLOUDS), indirect=True)
def test_a_large_object_takes_little_more_than_the_requests_of_its_ranges(origin, noise):
    origin.put({"a": noise(16 * MB)})
    assert read(origin, "a") == noise(16 * MB)
    ranges = {start for _, _, start in origin.web.requests}
    assert 1 < len(ranges) <= len(origin.web.requests) <= len(ranges) + 2


@pytest.mark.parametrize("origin", cases(*CLOUDS), indirect=True)
def test_a_clouds_folder_is_listed_and_copied_ahead(origin, noise):
    objects = {f"{number}.bin": noise(1000, number) for number in range(3)}
    origin.put(objects)
    fs, pattern = open_url(origin, "*.bin")
    assert len(list(fs.prefetch(pattern))) == 3
    assert list(fs.cat(pattern).values()) == list(objects.values())
    assert fs.stats()["bytes_fetched"] == 3000


@pytest.mark.parametrize("origin", cases("gcs", "huggingface"), indirect=True)
def test_an_earlier_generation_or_revision_is_read_as_asked(origin):
    origin.put({"a": b"old"})
    origin.put({"a": b"new"})
    fs, path = open_url(origin, "a")
    earlier = {"generation": "1"} if "gs" in origin.options else {"revision": "v1"}
    assert fs.cat_file(path) == b"new"
    with fs.open(path, **earlier) as file:
        assert file.read() == fs.cat_file(path, **earlier) == b"old"
    assert fs.cat_file(path) == b"new"


@pytest.mark.parametrize("origin", cases(*CLOUDS), indirect=True)
def test_a_copy_with_the_tag_that_the_release_gave_it_is_confirmed(origin):
    origin.put({"a": b"old"})
    fs, path = open_url(origin, "a", check="always")
    fs.cat_file(path)
    with fs._target.settings.store.index.transaction() as db:
        db.execute("UPDATE entries SET tag = ?", (info_tag(fs.fs.info(path)),))
    assert fs.cat_file(path) == b"old" and fs.stats()["bytes_fetched"] == 3
    origin.put({"a": b"new"})
    assert fs.cat_file(path) == b"new"


@pytest.mark.parametrize("origin", cases("gcs", "azure"), indirect=True)
def test_an_object_that_is_stored_compressed_comes_whole(origin, noise):
    origin.put({"a": noise(MB)})
    origin.web.compress = True
    assert read(origin, "a") == noise(MB)


@pytest.mark.parametrize("origin", ["ftp"], indirect=True)
def test_a_time_of_modification_that_has_not_settled_is_no_version(origin, tmp_path):
    for data in (b"old", b"new"):
        (tmp_path / "origin/a").write_bytes(data)
        assert read(origin, "a", check="always") == data


@pytest.mark.parametrize("given_as", ["bytes", "open file"])
def test_archives_that_are_given_as_file_objects_share_no_copies(tmp_path, given_as):
    class Reallocated(io.BytesIO):
        def __repr__(self):
            return "<BytesIO object at 0x7f00>"

    for data in (b"old", b"new"):
        (tmp_path / "a.tar").write_bytes(packed := tar_of({"a": data}))
        with Reallocated(packed) if given_as == "bytes" else open(tmp_path / "a.tar", "rb") as file:
            fs = fsspec.filesystem("ssdcache", fs=fsspec.filesystem("tar", fo=file))
            assert fs.cat_file("a") == data and fs.is_cached("a")


def test_an_archive_that_was_replaced_after_it_was_opened_is_opened_again(tmp_path):
    (path := tmp_path / "a.tar").write_bytes(tar_of({"a": b"old"}))
    opened = fsspec.filesystem("tar", fo=str(path))
    (tmp_path / "new.tar").write_bytes(tar_of({"a": b"new"}))
    (tmp_path / "new.tar").replace(path)
    assert fsspec.filesystem("ssdcache", fs=opened).cat_file("a") == b"new"


@pytest.mark.parametrize("origin", cases("gcs"), indirect=True)
def test_a_token_that_expired_on_the_way_is_tried_again(origin):
    origin.put({"a": b"data"})
    refusals, route = [{"error": {"message": "Invalid Credentials"}}], origin.web.route
    origin.web.route = lambda handler, path: (
        respond(handler, refusals.pop(), 401) if refusals else route(handler, path)
    )
    assert read(origin, "a") == b"data" and not refusals


@pytest.mark.parametrize("origin", cases("gcs"), indirect=True)
def test_a_zonal_bucket_is_read_by_gcsfs_itself(origin, noise):
    import gcsfs

    class Zonal(gcsfs.GCSFileSystem):
        async def _uses_grpc_data_path(self, bucket):
            return True

        async def _cat_file(self, path, start, end, generation):
            return origin.web.objects[f"a#{generation}"][start:end]

    origin.web.extra_headers = lambda name: pytest.fail("The JSON API has no such object's bytes.")
    fs = fsspec.filesystem("ssdcache", fs=Zonal(**origin.options["gs"]))
    for data in (noise(3 * MB), noise(3 * MB, 1), b""):
        origin.put({"a": data})
        assert fs.cat_file("bucket/a") == fs.cat_file("bucket/a") == data
    assert fs.stats()["bytes_fetched"] == 6 * MB


@pytest.mark.parametrize("origin", cases("huggingface"), indirect=True)
@pytest.mark.parametrize("place", ["/api/", "/resolve/"])
def test_the_hubs_rate_limit_is_waited_out(origin, place):
    origin.put({"a": b"data"})
    route, resets = origin.web.route, []

    def limited(handler, path):
        if place in handler.path:
            resets[:] = resets or [time.monotonic() + 1]
            if time.monotonic() < resets[0]:
                return respond(handler, {}, 429, RateLimit='"resolvers";r=0;t=1')
        return route(handler, path)

    origin.web.route = limited
    assert read(origin, "a", retries=1) == b"data" and resets


@pytest.mark.parametrize("origin", cases("gcs"), indirect=True)
def test_credentials_that_are_objects_share_their_copies(origin):
    from google.auth.credentials import AnonymousCredentials

    origin.put({"a": b"data"})
    for credentials in (AnonymousCredentials(), AnonymousCredentials()):
        origin.options["gs"] |= {"token": credentials, "skip_instance_cache": True}
        assert read(origin, "a") == b"data"
    assert open_url(origin, "a")[0].stats()["bytes_fetched"] == 4


class OneAtATime(fsspec.AbstractFileSystem):
    """A filesystem that the cache knows nothing of, which can have one file open at a time."""

    def __init__(self):
        super().__init__()
        self.objects, self.busy = {}, threading.Lock()

    def info(self, path, **kwargs):
        return {"name": path, "type": "file", "size": len(self.objects[path]), "sha": "1"}

    def _open(self, path, **kwargs):
        assert self.busy.acquire(blocking=False), "two files are open at once"
        busy = self.busy

        class File(io.BytesIO):
            def __exit__(self, *exception):
                busy.release()

        return File(self.objects[path])


def test_an_unknown_filesystem_is_read_one_stream_at_a_time(noise, monkeypatch):
    monkeypatch.setattr(generic, "_IN_ONE_CALL", 0)
    objects = {str(number): noise(3 * MB, number) for number in range(4)}
    source = OneAtATime()
    source.objects = objects  # As an argument, fsspec would take seconds to tokenize them.
    fs = fsspec.filesystem("ssdcache", fs=source)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(fs.cat_file, objects)) == list(objects.values())


def test_a_keyword_that_is_not_known_to_be_harmless_goes_to_the_source(tmp_path):
    class Repository(MemoryFileSystem):
        def _open(self, path, mode="rb", edition="", **kwargs):
            return super()._open(path + edition, mode)

        def cat_file(self, path, start=None, end=None, edition="", **kwargs):
            return super().cat_file(path + edition, start, end)

    path, fs = str(tmp_path), fsspec.filesystem("ssdcache", fs=Repository())
    MemoryFileSystem().pipe({path: b"new", f"{path}@1": b"old"})
    assert fs.open(path, block_size=10, cache_type="none").read() == b"new" and fs.is_cached(path)
    assert fs.open(path, edition="@1").read() == fs.cat_file(path, edition="@1") == b"old"
    assert fs.cat(path, edition="@1") == b"old"
    assert fs.cat_ranges([path], [0], [2], edition="@1") == [b"ol"]
    fs.get(path, str(tmp_path / "saved"), edition="@1")
    assert (tmp_path / "saved").read_bytes() == b"old"
    assert fs.cat_file(path, edition=None) == b"new"


@pytest.mark.parametrize("target", ["http", "s3"])
def test_an_option_that_is_not_known_to_be_harmless_has_copies_of_its_own(
    target, web, cached, s3_options
):
    url = web.put("bucket/a", b"data")
    if target == "http":
        path, base = url, {}
        harmless, unknown = {"ssl": False, "block_size": 10}, {"skip_auto_headers": ["Accept"]}
    else:
        path, base = "bucket/a", {**s3_options, "endpoint_url": web.url}
        harmless, unknown = {"max_concurrency": 2}, {"s3_additional_kwargs": {"VersionId": "1"}}
    cached(target, **base).cat_file(path)
    assert cached(target, **base, **harmless).is_cached(path)
    assert not cached(target, **base, **unknown).is_cached(path)
