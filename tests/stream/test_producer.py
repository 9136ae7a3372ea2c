import gc
import threading

import dask
import dask.array as da
import dask.bag as db
import numpy as np
import pytest

import dask_hybrid as dh
from dask_hybrid.stream import producer, stage
from tests.servers import until
from tests.stream.pipelines import flat, lazy_bag


def producers():
    return [each for each in threading.enumerate() if each.name == "dask-hybrid-stream"]


@pytest.mark.parametrize(("limit", "most"), [("3.5 MB", 3), ("1 kB", 3)])
def test_batches_are_prepared_ahead_within_the_memory_limit(limit, most, caplog):
    made = []
    bag = db.range(40, 40).map(lambda x: made.append(x) or np.zeros(10**6, "u1"))
    with dask.config.set({"hybrid.stream.memory-limit": limit}):
        loader = dh.stream(bag, 1)
    for consumed, _ in enumerate(loader, 1):
        until(lambda: len(made) > consumed or consumed == 40)  # noqa: B023
        assert len(made) - consumed <= most
    assert ("Use smaller partitions" in caplog.text) == (limit == "1 kB")


def test_a_mixture_that_is_short_of_memory_holds_one_piece_of_each_source(caplog):
    made = []
    bag = lazy_bag([range(10)] * 3).map(lambda x: made.append(x) or np.zeros(1000, "u1"))
    batches = iter(loader := dh.stream(dh.mix([bag] * 5), 5, memory_limit="20 kB"))
    next(batches)
    until(lambda: not loader.stats()["running"])
    assert len(made) == 50
    assert caplog.text.count("memory limit is 19.53 kiB") == 1


@pytest.mark.parametrize("shuffle", [False, True])
def test_the_memory_limit_holds_when_samples_grow(shuffle):
    """Of 25 MB in all. The half on top is for a shuffle's copies, of about 1 MB at a time."""
    made = []

    def grow(number):
        made.append(number)
        return np.full(10 if len(made) <= 100 else 50_000, number, "u2")

    loader = dh.stream(
        lazy_bag([[n] for n in range(350)]).map(grow), 1, shuffle=shuffle, memory_limit="8 MB"
    )
    seen, large = [], 0
    for batch in loader:
        seen.append(int(batch[0, 0]))
        large += batch.size > 10
        until(lambda: not loader.stats()["running"])
        assert len(made) - 100 - large <= 100
        assert loader.stats()["buffered"] <= 12e6
    assert (sorted(seen) if shuffle else seen) == list(range(350))


def test_a_large_partition_of_small_elements_is_not_made_all_at_once():
    made = []
    bag = db.range(10_000, 1).map(lambda x: made.append(x) or np.zeros(10**4, "u1"))
    next(iter(dh.stream(bag, 32, memory_limit="2 MB")))
    until(lambda: not producers())
    assert len(made) <= 300


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("limit", [1, "1 GB"])
def test_out_of_order_one_slow_sample_stalls_no_other(shuffle, limit):
    release = threading.Event()
    bag = lazy_bag([[i] for i in range(20)]).map(lambda x: (x == 3 and release.wait(60), x)[1])
    seen = []
    for batch in dh.stream(bag, 1, ordered=False, shuffle=shuffle, memory_limit=limit):
        seen += batch.tolist()
        if len(seen) == 19:
            release.set()
    assert seen[-1] == 3
    assert sorted(seen) == list(range(20))


def test_leaving_the_loop_or_dropping_the_iterator_ends_the_thread():
    loader = dh.stream(db.range(10_000, 100).map(abs), 1)
    for _ in loader:
        assert producers()
        break
    until(lambda: not producers())
    batches = iter(loader)
    next(batches)
    del batches, loader
    gc.collect()
    until(lambda: not producers())


def test_a_pass_that_another_has_ended_says_so():
    loader = dh.stream(db.range(8, 2), 2)
    first = iter(loader)
    next(first)
    assert flat(loader) == list(range(8))
    with pytest.raises(RuntimeError, match="make two streams"):
        next(first)


def test_stats_name_the_step_that_the_consumer_waited_on(monkeypatch):
    clock = threading.local()  # Only one step moves it.
    for module in (stage, producer):
        monkeypatch.setattr(module, "perf_counter", lambda: getattr(clock, "now", 0))

    def slow(x):
        clock.now = getattr(clock, "now", 0) + 1
        return x

    loader = dh.stream(db.range(8, 4).map(abs).map(slow).map(abs), 2)
    assert loader.stats()["waited_on"] is None
    list(loader)
    stats = loader.stats()
    assert (stats["waited_on"], stats["batches"], stats["samples"]) == ("slow", 4, 8)
    assert stats["steps"]["slow"]["seconds"] == 8
    assert stats["waited"] == pytest.approx(sum(row["waited"] for row in stats["steps"].values()))
    assert {"abs", "abs #2"} < stats["steps"].keys()


def test_what_several_partitions_need_is_computed_once_an_epoch():
    calls = []

    def table():
        calls.append(None)
        return len(calls)

    loader = dh.stream(db.range(6, 3).map(lambda x, n: x * n, dask.delayed(table)()))
    assert (flat(loader), flat(loader)) == (list(range(6)), list(range(0, 12, 2)))


@pytest.mark.parametrize(
    "build",
    [
        lambda x: (x - x.mean()) / x.std(),
        lambda x: x.cumsum(axis=0),
        lambda x: x.rechunk(7)[::-1],
        lambda x: da.concatenate([x, x]),
        lambda x: x.map_overlap(lambda block: np.roll(block, 1), depth=1, boundary="periodic"),
    ],
)
def test_any_graph_gives_what_compute_does(build):
    array = build(da.arange(30.0, chunks=4))
    assert flat(dh.stream(array, 4)) == array.compute().tolist()
