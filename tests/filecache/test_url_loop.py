"""Loops that open each file by its URL, and keep no filesystem."""

import os
import time

import fsspec
import pytest

from dask_hybrid.filecache import url_loop
from dask_hybrid.filecache.download.downloader import Downloader, get_downloader
from tests.servers import until

COUNT = 40
AHEAD = url_loop._SHORT_RUN + 1  # openings after which the rest are checked in the background


def read(url):
    with fsspec.open(f"ssdcache::{url}") as file:
        return file.read()


@pytest.fixture
def urls(web, monkeypatch):
    monkeypatch.setattr(url_loop, "_PAUSE", 600)
    earlier = set(get_downloader()._tasks)
    yield [web.put(str(number), b"old") for number in range(COUNT)]
    until(lambda: get_downloader()._tasks <= earlier)  # or they would outlive the server


@pytest.fixture
def pause(monkeypatch):
    def go_forward():
        now = time.time
        monkeypatch.setattr(time, "time", lambda: now() + 601)

    return go_forward


@pytest.mark.parametrize("changed", [0, 20, COUNT - 1])
@pytest.mark.parametrize("order", [1, -1], ids=["same order", "reversed"])
def test_each_pass_reads_every_file_as_it_was_when_the_pass_began(web, urls, changed, order):
    for data in (b"old", b"new", b"appended to"):
        web.put(str(changed), data)
        assert list(map(read, urls)) == [web.objects[url.rpartition("/")[2]] for url in urls]
        urls = urls[::order]


@pytest.fixture
def checked_ahead(monkeypatch):
    """The paths whose check in the background has ended."""
    paths, check = [], Downloader.check

    async def recorded(self, remote):
        await check(self, remote)
        paths.append(remote.path)

    monkeypatch.setattr(Downloader, "check", recorded)
    return paths


@pytest.mark.parametrize("first_pass", ["read", "prefetched"])
def test_a_pass_is_checked_ahead_of_its_reader(web, urls, checked_ahead, pause, first_pass):
    if first_pass == "read":
        list(map(read, urls))
    else:
        assert fsspec.url_to_fs(f"ssdcache::{web.url}")[0].prefetch(urls).wait()
    pause()
    list(map(read, urls[:AHEAD]))
    until(lambda: len(checked_ahead) == COUNT - AHEAD)
    assert (web.count("GET"), web.count("HEAD")) == (COUNT, COUNT)
    assert list(map(read, urls[AHEAD:])) == [b"old"] * (COUNT - AHEAD)
    assert len(web.requests) == 2 * COUNT


def test_a_pause_voids_the_checks_that_were_made_ahead(web, urls, checked_ahead, pause):
    list(map(read, urls + urls[:AHEAD]))
    until(lambda: len(checked_ahead) == COUNT - AHEAD)
    web.put(str(COUNT - 1), b"new")
    pause()
    assert list(map(read, urls[AHEAD:]))[-1] == b"new"


def test_a_few_urls_set_off_no_checks_of_others(web, urls, checked_ahead):
    list(map(read, urls + urls[: AHEAD - 1] * 3))
    assert web.count("HEAD") == 3 * (AHEAD - 1) and not checked_ahead


def test_a_loop_that_keeps_pausing_does_not_have_everything_checked_each_time(monkeypatch, pause):
    loop, paths, due = url_loop.UrlLoop(None), [str(number) for number in range(1000)], []
    monkeypatch.setattr(loop, "_check_ahead", lambda _: due.extend(loop._due(paths, loop._began)))
    for number, path in enumerate(paths * 2):
        if number % 50 == 0:
            pause()
        loop.step(path)
    assert len(paths) < len(due) <= 4 * len(paths)


def announce(urls, token):
    return url_loop.announce([f"ssdcache::{url}" for url in urls], token)


def test_announced_urls_are_checked_together_from_the_first_and_once_a_pass(
    web, urls, checked_ahead
):
    list(map(read, urls))
    token, own = os.urandom(8), urls[::2]
    with announce(own, token):
        read(own[0])
        until(lambda: len(checked_ahead) == len(own) - 1)
        assert web.count("HEAD") == len(own)
        list(map(read, own[1:]))
    with announce(own, token):
        list(map(read, own))
    assert web.count("HEAD") == len(own)


@pytest.mark.parametrize("changed", [0, 1, COUNT - 1])
def test_an_announced_pass_reads_every_file_as_it_was_when_the_pass_began(web, urls, changed):
    for data in (b"old", b"new", b"appended to"):
        web.put(str(changed), data)
        with announce(urls, os.urandom(8)):
            assert list(map(read, urls)) == [web.objects[str(n)] for n in range(COUNT)]


def test_an_announcement_covers_only_the_first_opening_of_its_own_urls(web, urls):
    with announce(urls[:1], os.urandom(8)):
        for data in (b"old", b"new", b"newer"):
            web.put("0", data), web.put("1", data)
            assert [read(urls[0]), read(urls[1])] == [data, data]


def test_an_announcement_does_not_relax_check_always(web, urls):
    token = os.urandom(8)
    for data in (b"old", b"new"):
        web.put("0", data)
        with announce(urls, token), fsspec.open(f"ssdcache::{urls[0]}", check="always") as file:
            assert file.read() == data
