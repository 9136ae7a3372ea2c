"""What the releases stored still opens. `write_samples.py` says where it came from."""

import json
import os
import shutil
import sys
import tarfile
from pathlib import Path

import dask
import fsspec
import numpy as np
import pytest
from click.testing import CliRunner

import dask_hybrid as dh
from dask_hybrid.cli import main
from dask_hybrid.stream.old_states import legacy_signature
from dask_hybrid.stream.sources.collections import array_source, frame_source
from tests.clusters import cluster
from tests.released import programs

SAMPLES = Path(__file__).parent / "samples" / "v1"

same_bytecode = pytest.mark.skipif(
    sys.version_info[:2] != (3, 11), reason="the samples hold digests of Python 3.11's bytecode"
)


@pytest.fixture
def cache(hybrid_directory):
    with tarfile.open(SAMPLES / "cache.tar.gz") as tar:
        tar.extractall(hybrid_directory / "cache", filter="data")
    (hybrid_directory / "cache/root").rename(hybrid_directory / f"cache/ssdcache-v1-{os.getuid()}")


def command(*arguments):
    result = CliRunner().invoke(main, arguments)
    assert result.exit_code == 0, result.output
    return result.output


def test_the_history_opens_whole(hybrid_directory):
    shutil.copytree(SAMPLES / "history", hybrid_directory / "history")
    rows = json.loads(command("history", "--json"))
    assert sorted((row["prefix"], row["tasks"]) for row in rows) == [
        *2 * [("blur", 3)],
        *2 * [("scale", 3)],
    ]


@same_bytecode
@pytest.mark.parametrize("name", programs.HYBRIDS)
async def test_the_history_is_found_by_its_function(hybrid_directory, name):
    shutil.copytree(SAMPLES / "history", hybrid_directory / "history")
    async with cluster(1, 1) as made:
        durations = made.plugin.manager.policy.state.durations
        saved = set(durations.curves)
        await made.client.submit(programs.HYBRIDS[name], np.ones(4))
        assert set(durations.curves) == saved


def test_copies_are_read_without_their_source(cache):
    with dask.config.set({"hybrid.cache.check": "never"}):
        for name, data in programs.COPIES.items():
            with fsspec.open(programs.url_of(name)) as file:
                assert file.read() == data


def test_results_are_counted_and_cleared(cache):
    before = json.loads(command("cache", "stats", "--json"))
    assert (before["files"], before["results"]) == (2, 2)
    command("cache", "clear")
    after = json.loads(command("cache", "stats", "--json"))
    assert (after["files"], after["results"]) == (0, 0)


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_old_results_are_listed_computed_again_and_cleared_alone(version, hybrid_directory):
    folder = hybrid_directory / "cache"
    with tarfile.open(SAMPLES.parent / version / "cache.tar.gz") as tar:
        tar.extractall(folder, filter="data")
    (folder / "root").rename(folder / f"ssdcache-v1-{os.getuid()}")
    shutil.copytree(SAMPLES.parent / version / "profiles", hybrid_directory / "profiles")
    (row,) = json.loads(command("cache", "results", "--json"))
    assert (row["name"], row["chunks"]) == ("(older release)", 2)
    assert dh.explain(programs.squares()).entries == (2, 0)
    command("cache", "clear", "--results")
    after = json.loads(command("cache", "stats", "--json"))
    assert (after["files"], after["results"]) == (2, 0)


def test_old_results_are_evicted_to_make_room(cache):
    before = json.loads(command("cache", "stats", "--json"))
    assert before["results"] == 2
    fill = dh.step(lambda n: bytes(20_000 + n), cache=True)
    with dask.config.set({"scheduler": "sync", "hybrid.cache.max-size": "30 kB"}):
        for n in range(2):
            dh.optimize(dask.delayed(fill)(n))[0].compute()
    assert json.loads(command("cache", "stats", "--json"))["results"] == 1


def test_a_program_gives_its_values_beside_old_profiles_and_results(cache, hybrid_directory):
    shutil.copytree(SAMPLES / "profiles", hybrid_directory / "profiles")
    with dask.config.set(scheduler="threads"):
        (samples,) = dask.compute(*dh.optimize(programs.squares()))
    np.testing.assert_allclose([sample.mean() for sample in samples], np.arange(6) ** 2, atol=4)


@same_bytecode
@pytest.mark.parametrize("version", ["v1", "v2-old-digests", "v2"])
@pytest.mark.parametrize("name", programs.STREAMS)
def test_a_saved_stream_resumes_with_the_very_same_batches(name, version):
    saved = json.loads((SAMPLES.parent / version / "streams.json").read_text())[name]
    with dask.config.set(scheduler="threads"), programs.stream(name) as stream:
        if version != "v2" and name in ("array", "frame"):
            # The old digest of a dtype or a table also covers the installed libraries, so it
            # holds only where it was written.
            make_source = array_source if name == "array" else frame_source
            source = make_source(programs.STREAMS[name][0]())
            saved["state"]["data"]["source"] = legacy_signature(source, 1)["source"]
        stream.load_state_dict(saved["state"])
        assert [programs.as_lists(batch) for batch in stream] == saved["rest"]
