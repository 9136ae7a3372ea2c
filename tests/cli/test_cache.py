import json

import pytest
from click.testing import CliRunner

from dask_hybrid.cli import main
from dask_hybrid.core.storage.store import Blobs
from tests.filecache.origins import respond
from tests.servers import web_store


@pytest.fixture
def web():
    with web_store() as store:
        for number in range(4):
            store.put(f"d/{number}", bytes(1000))
        yield store


def run(*arguments):
    return CliRunner().invoke(main, ["cache", *map(str, arguments)], catch_exceptions=False)


def figures(*arguments):
    return json.loads(run("stats", "--json", *arguments).stdout)


def test_fetch_stats_and_clear_cover_files_and_results(web, tmp_path):
    (tmp_path / "mounted").write_bytes(bytes(500))
    done = run("fetch", f"{web.url}/d/[012]", f"ssdcache::{web.url}/d/3", tmp_path / "mounted")
    assert done.exit_code == 0 and "5 of 5 files" in done.stdout
    Blobs().put("result", [bytes(100)])
    assert [figures()[name] for name in ("files", "results", "bytes")] == [5, 1, 4600]
    assert "5 whole" in run("stats").stdout
    with Blobs().open("result"):
        assert "Freed 4.39 kiB.\n100 B is in use" in run("clear").stdout
    assert figures()["bytes"] == 0


def test_fetch_reports_each_failure_and_keeps_the_rest(web, tmp_path):
    done = run("fetch", f"{web.url}/missing", f"{web.url}/d/0", "--directory", tmp_path)
    assert done.exit_code == 1 and f"{web.url}/missing: no such file" in done.output
    assert (figures("--directory", tmp_path)["files"], figures()["files"]) == (1, 0)


def test_fetch_takes_a_web_folder_without_its_closing_slash(web):
    def route(handler, name):
        return respond(handler, {}, 301, Location="/d/") if handler.path == "/d" else name

    web.route = route
    assert "4 of 4 files" in run("fetch", f"{web.url}/d").stdout


def test_fetch_stops_when_the_rest_do_not_fit(web):
    done = run("fetch", f"{web.url}/d/", "--max-size", "10 kB")
    assert done.exit_code == 1
    assert "2 of 4 files" in done.output and "do not fit" in done.output


def test_options_reach_the_source(web):
    def route(handler, name):
        return name if handler.headers["X-Token"] == "t" else respond(handler, {}, 403)

    web.route = route
    assert run("fetch", f"{web.url}/d/0").exit_code == 1
    assert run("fetch", f"{web.url}/d/0", "-o", 'headers={"X-Token": "t"}').exit_code == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["fetch", "a", "--max-size", "big"], "--max-size is 'big'"),
        (["fetch", "a", "-o", "anon"], "NAME=VALUE"),
        (["fetch", "nosuch://a"], "nosuch"),
        (["stats", "--directory", f"{__file__}/cache"], "cannot be used"),
        (["clear", "--directory", f"{__file__}/cache"], "cannot be used"),
    ],
)
def test_bad_input_gets_a_plain_error(arguments, message):
    done = run(*arguments)
    assert done.exit_code == 1 and message in done.output


def test_a_folder_is_fetched_by_its_bare_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    (tmp_path / "data/a").write_bytes(b"data")
    assert "1 of 1 files are cached" in run("fetch", "data").stdout
