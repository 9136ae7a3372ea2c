import contextlib
import os
import sqlite3
import subprocess
import sys
import textwrap
from functools import partial

import cloudpickle
import dask
import dask.array as da
import dask.bag as db
import numpy as np
import pytest
from dask.callbacks import Callback

import dask_hybrid as dh
from tests.optimizer.steps import called, chain, expensive, undeclared

pytestmark = pytest.mark.usefixtures("calls", "auto")
kept = dh.step(cache=True)
META = np.empty(0)
FACTOR = 2


def run(*collections, **switches):
    return dask.compute(*dh.optimize(*collections, **switches))


@dh.step
def read(path):
    called("read")
    with open(path) as file:
        return int(file.read())


@kept
def scaled(x):
    called("scaled")
    return x * FACTOR


@pytest.mark.parametrize(
    "make",
    [
        lambda: chain(3, expensive),
        lambda: db.from_sequence([1, 2, 3]).map(expensive),
        lambda: db.from_sequence([1, 2, 3]).map(expensive).sum(),
        lambda: (da.arange(4, chunks=2) + 1).map_blocks(expensive, meta=META) + 1,
        lambda: da.random.default_rng(0).random(4, chunks=2).map_blocks(expensive, meta=META),
        lambda: da.arange(4, chunks=2).map_overlap(expensive, 1, meta=META),
        lambda: dask.delayed(np.sum)(da.arange(4, chunks=2).map_blocks(expensive, meta=META)),
    ],
)
def test_an_expensive_step_runs_once(calls, make):
    expected = make().compute()
    np.testing.assert_array_equal(run(make())[0], expected)
    calls.clear()
    np.testing.assert_array_equal(run(make())[0], expected)
    assert not calls


@pytest.mark.parametrize("streamed", [False, True])
def test_nothing_is_stored_unless_someone_asks(streamed, calls):
    def runs(**options):
        bag = db.range(4, npartitions=2).map(expensive)
        for _ in range(2):
            calls.clear()
            list(dh.stream(bag, **options)) if streamed else run(bag, **options)
        return calls["expensive"]

    with dask.config.set({"hybrid.optimizer.cache": True}):  # the default
        assert (runs(), runs(cache=True), runs(cache="auto"), runs()) == (4, 4, 0, 4)
        with pytest.raises(ValueError, match="auto"):
            runs(cache="always")


def test_a_cheap_step_is_cached_only_if_forced(calls):
    large = da.zeros(2_000_000).map_blocks(dh.step(lambda x: x), meta=META)
    assert dh.optimize(large)[0] is large
    run(chain(1, scaled))
    calls.clear()
    assert run(chain(1, scaled)) == (2,)
    assert not calls


class SlowToHash:
    def __reduce__(self):
        called("hashed", 1.0)
        return SlowToHash, ()


def test_a_step_is_not_cached_unasked_if_its_fingerprint_costs_more_than_its_work():
    step = dh.step(lambda x, model: expensive(x))
    assert dh.explain(dask.delayed(step)(1, None)).entries == (1, 0)
    assert dh.explain(dask.delayed(step)(1, SlowToHash())).entries == (0, 0)


@pytest.mark.parametrize(
    ("first", "why"),
    [
        (dh.step(abs, random=True), "abs is random"),
        (dh.step(abs, cache=False), "abs has cache=False"),
        (undeclared, "undeclared is not declared"),
        (
            dh.step(partial(lambda x, db: x, db=sqlite3.connect(":memory:"))),
            "cannot be fingerprinted",
        ),
    ],
)
@pytest.mark.parametrize("branches", [1, 2])
def test_nothing_is_cached_at_or_after(calls, caplog, first, why, branches):
    source = chain(1, first)
    ends = [chain(source + n if branches > 1 else source, scaled) for n in range(branches)]
    run(*ends)
    calls.clear()
    run(*ends)
    assert calls["scaled"] == branches
    assert why in str(dh.explain(*ends))
    assert "cache=True cannot be honoured" in caplog.text


def test_what_comes_before_a_random_step_is_cached_and_its_draws_are_fresh(calls):
    noisy = chain(1, expensive, dh.step(lambda x: x + dh.rng().random(), random=True))
    first = run(noisy)
    calls.clear()
    assert run(noisy) != first
    assert not calls


def test_the_pass_can_be_switched_off(calls):
    run(chain(1, scaled))
    calls.clear()
    run(chain(1, scaled), cache=False)
    assert calls == {"scaled": 1}


@pytest.mark.parametrize("later", [lambda x: x + 1, lambda x: called("other", 0.02) or x + 1])
def test_editing_a_later_step_keeps_the_expensive_start(calls, later):
    start = db.from_sequence([1, 2]).map(expensive)
    run(start.map(dh.step(lambda x: called("other", 0.002) or x)))
    calls.clear()
    assert run(start.map(dh.step(later))) == ([3, 5],)
    assert calls["expensive"] == 0


def test_other_arguments_recompute():
    subtract = kept(lambda a, b: a - b)
    one, two = chain(1, scaled), chain(2, scaled)
    calls = [(1, 2), (2, 1), (one, two), (two, one)]
    assert [run(dask.delayed(subtract)(*pair))[0] for pair in calls] == [-1, 1, -2, 2]
    assert [run(dask.delayed(subtract)(b=a, a=b))[0] for a, b in calls] == [1, -1, 2, -2]


def shapes(source):
    """Graphs in which `source` is private to the cache point, and shared by two of them."""
    return [chain(source, scaled)], [chain(source, scaled), chain(source + 1, scaled)]


@pytest.mark.parametrize("shape", [0, 1])
def test_a_hit_runs_nothing_upstream(calls, tmp_path, shape):
    (tmp_path / "n").write_text("1")
    ends = shapes(chain(tmp_path / "n", read))[shape]
    first = run(*ends)
    calls.clear()
    assert run(*ends) == first
    assert not calls


@pytest.mark.parametrize("shape", [0, 1])
@pytest.mark.parametrize("warm", [False, True])
def test_a_graph_computed_again_sees_a_changed_file_or_constant(tmp_path, monkeypatch, shape, warm):
    path = tmp_path / "n"
    path.write_text("1")
    ends = shapes(chain(str(path), read))[shape]
    if warm:
        run(*ends)
    fast = dh.optimize(*ends)
    assert dask.compute(*fast)[0] == 2
    path.write_text("3")
    assert dask.compute(*fast)[0] == run(*ends)[0] == 6
    monkeypatch.setitem(globals(), "FACTOR", 10)
    assert dask.compute(*fast)[0] == run(*ends)[0] == 30
    monkeypatch.setitem(globals(), "FACTOR", 2)
    assert dask.compute(*fast)[0] == run(*ends)[0] == 6


def test_a_graph_computed_again_sees_a_changed_constant_of_a_shared_step(monkeypatch):
    ends = shapes(chain(1, dh.step(lambda x: x * FACTOR)))[1]
    run(*ends)
    fast = dh.optimize(*ends)
    monkeypatch.setitem(globals(), "FACTOR", 10)
    assert dask.compute(*fast) == (100, 110)


@pytest.mark.parametrize("shape", [0, 1])
@pytest.mark.parametrize("travels", [False, True])
@pytest.mark.parametrize("make", [np.ones, lambda length: [1] * length])
def test_a_graph_computed_again_sees_an_argument_changed_in_place(shape, travels, make):
    numbers = make(5000)
    ends = shapes(chain(numbers, dh.step(np.sum)))[shape]
    cold = dh.optimize(*ends)
    run(*ends)
    warm = dh.optimize(*ends)
    numbers[-2] = 8
    for fast in cloudpickle.loads(cloudpickle.dumps((cold, warm))) if travels else (cold, warm):
        assert dask.compute(*fast) == dask.compute(*ends)
    numbers[-2] = 1
    assert run(*ends) == dask.compute(*ends)


@pytest.mark.parametrize("first", [undeclared, dh.step(np.copy, random=True)])
def test_a_step_that_moves_to_the_front_is_still_not_cached_behind_an_obstacle(calls, first):
    slow = dh.step(lambda x: called("slow", x.size * 2e-5) or x, movable=True)
    crop = dh.step(lambda x: called("crop") or x[:5], movable=True, cache=True)
    source = chain(np.ones(1000), first)
    ends = chain(source, slow, crop), source
    run(*ends)
    assert dh.explain(*ends).entries == (0, 0)
    run(*ends)
    calls.clear()
    run(*ends)
    assert calls["crop"] == 1


def test_only_the_partition_whose_file_changed_is_computed_again(calls, tmp_path):
    paths = [tmp_path / f"{n}.txt" for n in range(3)]
    for path in paths:
        path.write_text("1")
    bag = db.read_text(paths).map(int).map(scaled)
    run(bag)
    assert dh.explain(bag).files == tuple(map(str, paths))
    paths[1].write_text("5")
    calls.clear()
    assert run(bag) == ([2, 10, 2],)
    assert calls["scaled"] == 1


def test_nothing_is_stored_if_an_input_changes_during_the_run(tmp_path):
    path = tmp_path / "n"

    @kept
    def overtaken(name):
        value = read(name)
        with open(name, "w") as file:
            file.write(str(value + 1))
        return value

    path.write_text("1")
    (fast,) = dh.optimize(chain(str(path), overtaken))
    assert fast.compute() + 1 == fast.compute()
    assert dh.explain(chain(str(path), overtaken)).entries == (1, 0)


def test_a_rewritten_zarr_chunk_is_seen_and_the_output_is_written_each_time(calls, tmp_path):
    zarr = pytest.importorskip("zarr")
    da.ones(4, chunks=2).to_zarr(tmp_path / "in")

    def copy(name):
        x = da.from_zarr(tmp_path / "in").map_blocks(scaled, meta=META)
        run(x.to_zarr(tmp_path / name, compute=False))
        return zarr.open_array(tmp_path / name)[:].tolist()

    assert copy("first") == [2] * 4
    calls.clear()
    assert (copy("second"), calls) == ([2] * 4, {})
    zarr.open_array(tmp_path / "in")[3] = 5
    assert copy("third") == [2, 2, 2, 10]


@pytest.mark.parametrize("shape", [0, 1])
def test_a_damaged_entry_is_a_miss_even_where_a_hit_was_expected(calls, hybrid_directory, shape):
    ends = shapes(chain(np.arange(1000), dh.step(np.copy)))[shape]
    expected = run(*ends)
    fast = dh.optimize(*ends)
    files = [
        f for f in hybrid_directory.rglob("*") if f.is_file() and f.read_bytes()[:8] == b"DHRESULT"
    ]
    for file in files:
        file.chmod(0o600)
        file.write_bytes(file.read_bytes()[:-100] + bytes(100))
    calls.clear()
    np.testing.assert_array_equal(dask.compute(*fast), expected)
    assert calls["scaled"] == len(files) == len(ends)


@pytest.mark.usefixtures("unmeasured")
@pytest.mark.parametrize("kind", ["delayed", "array"])
def test_the_inputs_of_a_cached_reduction_run_side_by_side(calls, kind):
    source = dh.step(lambda x: called("source") or x)
    if kind == "delayed":
        total = dask.delayed(kept(np.sum))([chain(i, source) for i in range(4)])
    else:
        x = da.arange(4, chunks=1).map_blocks(source, meta=META)
        total = x.rechunk(4).map_blocks(kept(np.cumsum), meta=META)[-1]
    (fast,) = dh.optimize(total)
    per_task = []
    with Callback(
        pretask=lambda *_: calls.clear(), posttask=lambda *_: per_task.append(calls["source"])
    ):
        assert fast.compute() == 6
    assert [count for count in per_task if count] == [1, 1, 1, 1]
    calls.clear()
    assert run(total) == (6,)
    assert not calls


def test_a_node_without_the_entry_recomputes_it(client, calls, tmp_path):
    x = da.arange(8.0, chunks=2).map_blocks(dh.step(lambda x: called("source") or x), meta=META)
    y = (x - x.mean()).map_blocks(scaled, meta=META)
    expected = run(y)
    calls.clear()
    (fast,) = dh.optimize(y)
    np.testing.assert_array_equal([fast.compute()], expected)
    assert not calls
    with dask.config.set({"hybrid.cache.directory": tmp_path}):  # the workers' own, empty disk
        np.testing.assert_array_equal([fast.compute()], expected)
    assert calls["scaled"] == 4


def test_a_result_persisted_before_a_file_changed_is_not_stored_as_new(client, tmp_path):
    (tmp_path / "n").write_text("1")
    source = chain(str(tmp_path / "n"), read)
    old = source.persist()
    assert old.compute() == 1
    (tmp_path / "n").write_text("3")
    assert run(*shapes(source)[1]) == (6, 8)


def test_a_persisted_result_that_follows_a_cached_one_does_not_hide_a_change(client, tmp_path):
    (tmp_path / "n").write_text("1")
    value = chain(str(tmp_path / "n"), read, kept(lambda x: x * 2), undeclared)
    old = dh.optimize(value)[0].persist()
    assert old.compute() == 3
    (tmp_path / "n").write_text("30")
    assert run(value) == (61,)


def test_a_step_that_failed_on_the_sample_is_cached_once_it_works(calls, tmp_path):
    value = chain(str(tmp_path / "n"), read, expensive)
    dh.optimize(value)
    (tmp_path / "n").write_text("1")
    run(value)
    calls.clear()
    assert (run(value), calls) == ((2,), {})


def test_a_step_that_wrote_a_file_only_once_is_stored_when_asked(calls, tmp_path):
    @kept
    def download(folder):
        called("download")
        with contextlib.suppress(FileNotFoundError):
            return (folder / "a").read_text()
        return str((folder / "a").write_text("1"))

    for _ in range(2):
        calls.clear()
        assert run(chain(tmp_path, download)) == ("1",)
    assert not calls


def test_a_step_that_cannot_be_sampled_is_timed_in_the_run_and_cached_later(calls):
    wide = dask.delayed(sum)([dask.delayed(abs)(n) for n in range(1100)])
    value = chain(wide, expensive)
    run(value), run(value), run(value)
    assert calls == {"expensive": 2}


def test_a_lazy_partition_is_cached_as_its_elements(calls):
    lazily = kept(lambda part: (scaled(n) for n in part))
    bag = db.from_sequence([1, 2], npartitions=1).map_partitions(lazily).map(str)
    assert run(bag) == (["2", "4"],)
    calls.clear()
    assert (run(bag), calls) == ((["2", "4"],), {})


SCRIPT = """
import sys, functools, logging
import dask, dask.bag as db, numpy as np, pandas as pd
from PIL import Image
import dask_hybrid as dh
import helper

def adder(n):
    return lambda x: helper.noted(x + n)

def power(x, by):
    return helper.noted(x**by)

def main():
    steps = [
        adder(1),
        functools.partial(power, by=2),
        lambda x: helper.noted(int(np.full(2, x).sum())),
        lambda x: helper.noted(int(pd.Series([x, x]).sum())),
        lambda x: helper.noted(Image.new("L", (x, 2)).resize((5, x)).height),
    ]
    bags = [db.from_sequence([3]).map(dh.step(each, cache=True)) for each in steps]
    print(dask.compute(*dh.optimize(*bags), scheduler=sys.argv[1], num_workers=1))

if __name__ == "__main__":
    main()
"""


@pytest.mark.slow
def test_a_new_process_hits_until_a_helper_is_edited(tmp_path):
    helper = "def noted(x):\n    print('ran', flush=True)\n    return x{}\n"

    def outcome(scheduler, edit, comment=""):
        (tmp_path / "helper.py").write_text(comment + helper.format(edit))
        (tmp_path / "main.py").write_text(comment + textwrap.dedent(SCRIPT))
        environment = os.environ | {
            "PYTHONHASHSEED": str(len(comment)),
            # What a loaded machine left unmeasured, the next process would run as a sample.
            "DASK_HYBRID__OPTIMIZER__PROFILE_BUDGET": "60s",
        }
        command = [sys.executable, "-B", "main.py", scheduler]
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert not done.stderr
        return "ran" in done.stdout, done.stdout.splitlines()[-1]

    assert outcome("processes", "") == (True, "([4], [9], [6], [6], [3])")
    assert outcome("sync", "", "# Lines move.\n\n") == (False, "([4], [9], [6], [6], [3])")
    assert outcome("sync", " + 1") == (True, "([5], [10], [7], [7], [4])")


def test_a_long_loop_over_a_cached_step_can_be_pickled_and_starts_from_its_last_entry(calls):
    advance = kept(lambda x: called("advance") or x + 1)
    with dask.config.set({"hybrid.optimizer.profile-budget": 0}):
        for rounds, made in ((250, 250), (260, 10)):
            (fast,) = dh.optimize(chain(0, *[advance] * rounds))
            calls.clear()
            assert (cloudpickle.loads(cloudpickle.dumps(fast)).compute(), calls["advance"]) == (
                rounds,
                made,
            )


@pytest.mark.parametrize("operation", ["map", "filter", "stream"])
def test_a_partition_that_stop_iteration_cut_short_is_an_error_and_is_not_stored(operation):
    bucket = kept(lambda price: next(edge for edge in (10, 50) if price < edge))
    prices = db.from_sequence([1, 99, 1], npartitions=1)
    bag = prices.filter(bucket) if operation == "filter" else prices.map(bucket)
    with pytest.raises(RuntimeError, match="raised StopIteration"):
        list(dh.stream(bag)) if operation == "stream" else run(bag)
    assert dh.explain(bag).entries[1] == 0


@pytest.mark.usefixtures("unmeasured")
@pytest.mark.parametrize("warm", [False, True])
def test_what_a_shared_step_read_counts_for_every_partition_behind_it(calls, tmp_path, warm):
    (tmp_path / "n").write_text("1")
    offset = dask.delayed(dh.step(lambda folder: read(f"{folder}/n")))(str(tmp_path))
    ends = [dask.delayed(kept(np.add))(offset, n) for n in range(2)]
    if warm:
        run(*ends)
    fast = dh.optimize(*ends)
    assert (dask.compute(*fast), calls["read"]) == ((1, 2), 1)
    (tmp_path / "n").write_text("5")
    assert dask.compute(*fast) == run(*ends) == (5, 6)


@pytest.mark.usefixtures("unmeasured")
def test_nothing_is_stored_behind_a_shared_step_that_was_seen_to_draw():
    noise = chain(0, dh.step(lambda _: np.random.rand()))
    ends = [dask.delayed(kept(np.add))(noise, n) for n in range(2)]
    assert run(*ends) != run(*ends)
