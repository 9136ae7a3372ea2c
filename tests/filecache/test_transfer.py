import time

import aiohttp
import pytest

MB = 1 << 20
LACKS = {
    "ranges": {"ranges": False},
    "lengths": {"lengths": False},
    "etags": {"etags": False},
    "all three": {"ranges": False, "lengths": False, "etags": False},
    "head": {"head": False},
    "plain bodies": {"compress": True},
}


@pytest.mark.parametrize("fault", [408, 429, 500, 503, "cut", "silent"])
def test_passing_faults_are_retried(web, cached, noise, fault):
    url, fs = web.put("a", noise(MB)), cached(timeout=0.2 if fault == "silent" else 30, retries=50)
    web.faults = [fault, None, fault]  # in the first request, and in a later range
    assert fs.cat_file(url) == noise(MB)
    assert not web.faults


def test_a_cut_off_range_resumes_where_it_ended(web, cached, noise):
    url, fs = web.put("a", noise(MB)), cached(retries=1)
    web.faults = [None, "cut", "cut", "cut"]
    assert fs.cat_file(url) == noise(MB)
    starts = [start for _, _, start in web.requests]
    assert starts == sorted(starts) and web.sent < 1.9 * MB


def test_retries_run_out_with_the_servers_error_and_never_as_a_missing_file(web, cached):
    url, fs = web.put("a", b"data"), cached(retries=2, check="always")
    for _ in ("a miss", "a check"):
        web.faults = [503] * 3
        with pytest.raises(aiohttp.ClientResponseError, match="503"):
            fs.cat_file(url)
        assert not web.faults
        assert fs.cat_file(url) == b"data"


def test_silence_ends_in_an_error_that_names_the_setting(web, cached):
    web.faults = ["silent"]
    with pytest.raises(TimeoutError, match=r"hybrid\.cache\.timeout"):
        cached(retries=0, timeout="50ms").cat_file(web.put("a", b"data"))


@pytest.mark.parametrize("earlier", [0, 1])  # After one plain reply, requests take the fast path.
@pytest.mark.parametrize(
    ("status", "error"), [(403, aiohttp.ClientResponseError), (404, FileNotFoundError)]
)
def test_refusals_surface_at_once(web, cached, status, error, earlier):
    fs = cached()
    for _ in range(earlier):
        fs.cat_file(web.put("first", b"data"))
    web.faults = [status]
    with pytest.raises(error, match=f"{web.url}/a"):
        fs.open(web.put("a", b"data"))
    assert len(web.requests) == earlier + 1


@pytest.mark.parametrize("size", [0, 1000, MB + 1])
@pytest.mark.parametrize("lack", LACKS)
def test_servers_that_lack_a_feature_are_cached_and_checked(web, cached, noise, lack, size):
    vars(web).update(LACKS[lack])
    url, fs = web.put("a", noise(size)), cached()
    web.faults = ["cut"] if size else []
    assert fs.cat_file(url, -5) == noise(size)[-5:]
    assert fs.cat_file(url) == noise(size)
    assert fs.is_cached(url) and fs.stats()["bytes"] == size
    web.put("a", noise(size, 1))
    assert cached(check="always").cat_file(url) == noise(size, 1)


@pytest.mark.parametrize("lack", ["ranges", "all three"])
def test_such_servers_are_read_through_when_the_object_is_too_large(web, cached, noise, lack):
    vars(web).update(LACKS[lack])
    fs = cached(max_size=MB)
    assert fs.cat_file(web.put("a", noise(3 * MB))) == noise(3 * MB)
    assert fs.stats()["bytes"] == 0


def test_a_time_of_modification_is_a_version_only_once_it_is_past(web, cached):
    web.etags, web.modified = False, time.time() + 3600
    url, fs = web.put("a", b"old"), cached(check="always")
    fs.cat_file(url)
    web.put("a", b"new")
    assert fs.cat_file(url) == b"new"
    web.modified = time.time() - 3600
    fs.cat_file(url)
    sent = web.sent
    assert (fs.cat_file(url), web.sent) == (b"new", sent)


def test_a_server_that_stops_honouring_ranges_is_still_read_rightly(web, cached, noise):
    url, fs = web.put("a", noise(2 * MB)), cached()
    fs.cat_file(url, 0, 1)
    web.ranges = False
    assert fs.cat_file(url, MB, MB + 10) == noise(2 * MB)[MB : MB + 10]
