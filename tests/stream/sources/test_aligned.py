from collections import Counter, namedtuple
from itertools import product

import dask.array as da
import dask.bag as db
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import dask_hybrid as dh
from dask_hybrid.stream.sources import aligned
from tests.stream.pipelines import flat, lazy_bag, saved

Pair = namedtuple("Pair", "x y")
NUMBERS = np.arange(23)
TABLE = pd.DataFrame({"a": NUMBERS, "b": -NUMBERS})
PARTS = {
    "array": da.from_array(NUMBERS, chunks=4),
    "one chunk": da.from_array(NUMBERS, chunks=-1),
    "empty chunk": da.from_array(NUMBERS, chunks=((7, 0, 16),)),
    "series": dd.from_pandas(TABLE, npartitions=4).a,
    "bag": db.from_sequence(range(23), 6).map(lambda number: number),
    "numpy": NUMBERS,
    "pandas": TABLE.a,
    "list": NUMBERS.tolist(),
}


class Counted:
    """An array in a store, which counts the reads of each chunk."""

    def __init__(self, shape):
        self.values = np.arange(np.prod(shape)).reshape(shape)
        self.shape, self.dtype, self.ndim = shape, self.values.dtype, len(shape)
        self.reads = Counter()

    def __getitem__(self, index):
        self.reads[str(index)] += 1
        return self.values[index]

    def chunked(self, chunks):
        return da.from_array(self, chunks, name=False, meta=np.empty((0,) * self.ndim, int))


@pytest.mark.parametrize("name", PARTS)
@pytest.mark.parametrize("shuffle", [False, True])
def test_parts_stay_aligned_whatever_their_kinds_and_chunks(name, shuffle):
    wide = da.from_array(NUMBERS[:, None] * np.ones(4, int), chunks=(5, 3))
    loader = dh.stream(Pair(wide, {"label": PARTS[name]}), 6, shuffle=shuffle)
    batches = list(loader)
    assert len(batches) == len(loader) == 4
    for batch in batches:
        assert_array_equal(batch.x, batch.y["label"][:, None] * np.ones(4))
    labels = np.concatenate([batch.y["label"] for batch in batches]).tolist()
    assert (sorted(labels), labels == sorted(labels)) == (list(range(23)), not shuffle)


def test_a_table_among_the_parts_is_a_dict_and_collate_gets_whole_samples():
    parts = dd.from_pandas(TABLE, npartitions=3), db.from_sequence([[0] * n for n in range(23)], 5)
    assert next(iter(dh.stream(parts, 2, collate=list))) == [
        ({"a": 0, "b": 0}, []),
        ({"a": 1, "b": -1}, [0]),
    ]


def test_parts_of_one_random_step_get_the_same_draws():
    noisy = dh.step(lambda block: dh.rng().random(block.shape), random=True)
    x = da.zeros(12, chunks=4).map_blocks(noisy, dtype=float)
    frame = dd.from_pandas(TABLE, npartitions=3)
    frame = frame.map_partitions(
        lambda t: t.assign(a=(a := noisy(t.a)), b=-a), meta={"a": float, "b": float}
    )
    for parts in ((x, -x.rechunk(5)), (frame.a, frame.b)):
        for first, second in dh.stream(parts, 5, shuffle=True):
            assert_array_equal(first, -second)


def test_a_chunk_of_a_smaller_part_is_read_at_most_twice():
    stores = Counted((60, 8)), Counted((60, 2)), Counted((60,))
    parts = tuple(
        store.chunked((rows, -1)[: store.ndim])
        for store, rows in zip(stores, (5, 7, 60), strict=True)
    )
    list(dh.stream(parts, 4, shuffle=True))
    assert [max(store.reads.values()) for store in stores] == [1, 2, 1]


def test_parts_of_unknown_length_are_paired_by_partition():
    frame = dd.from_pandas(TABLE, npartitions=3)
    frame = frame[frame.a % 2 == 0]
    ((x, y),) = dh.stream((frame[["a", "b"]].to_dask_array(), frame.b))
    assert (x[:, 0].tolist(), (-y).tolist()) == (list(range(0, 23, 2)),) * 2
    with pytest.raises(ValueError, match=r"not aligned: in partition 0 they have \[2, 1\] rows"):
        list(dh.stream((lazy_bag([[1, 2], [3]]), lazy_bag([[1], [2, 3]]))))
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        dh.stream((frame.a, da.arange(12)))


def test_parts_of_other_lengths_are_refused():
    with pytest.raises(ValueError, match=r"one length, but theirs are \[4, 5\]"):
        dh.stream((da.ones(4), np.ones(5)))


def test_a_state_tells_parts_apart():
    state = saved(dh.stream((PARTS["array"], NUMBERS)))
    dh.stream((PARTS["array"], NUMBERS.copy())).load_state_dict(state)
    for parts in ((PARTS["array"] + 1, NUMBERS), (PARTS["array"], NUMBERS + 1)):
        with pytest.raises(ValueError, match="other data"):
            dh.stream(parts).load_state_dict(state)


def test_data_in_memory_or_in_a_file_needs_no_dask_collection(tmp_path):
    zarr = pytest.importorskip("zarr")
    stored = zarr.create_array(tmp_path, data=NUMBERS, chunks=(5,))
    for source in (NUMBERS, TABLE.a, stored):
        assert flat(dh.stream(source, 5)) == NUMBERS.tolist()
    assert list(dh.stream((np.ones(0), da.ones(0)))) == []


@pytest.fixture(scope="module")
def weather():
    values = np.arange(7 * 6 * 5).reshape(7, 6, 5)
    return xr.Dataset(
        {
            "heat": (("time", "lat", "lon"), values),
            "wind": (("lat", "time"), -values[..., 0].T),
            "height": (("lat", "lon"), values[0]),
            "level": 850,
        },
        coords={"time": pd.date_range("2020-01-01", periods=7)},
    )


@pytest.mark.parametrize("chunks", [None, {"time": 3, "lat": 4}])
def test_an_xarray_object_has_its_samples_along_a_dimension(weather, chunks):
    source = weather.chunk(chunks) if chunks else weather
    first, _ = loader = dh.stream(source, 4, dim="time")
    assert len(loader) == 2
    for name, expected in weather.isel(time=slice(4)).items():
        expected = expected if "time" in expected.dims else expected.expand_dims(time=4)
        assert_array_equal(first[name], expected.transpose("time", ...))
    heat, wind = next(iter(dh.stream((source.heat, source.wind), 6, dim="lat")))
    assert (heat.shape, wind.tolist()) == ((6, 7, 5), weather.wind.values.tolist())


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.data())
def test_windows_are_those_that_slicing_gives(weather, data):
    dims = data.draw(st.lists(st.sampled_from(["time", "lat", "lon"]), min_size=1, unique=True))
    window, stride, chunks = ({dim: data.draw(st.integers(1, 4)) for dim in dims} for _ in range(3))
    starts = [range(0, weather.sizes[dim] - window[dim] + 1, stride[dim]) for dim in dims]
    expected = {}
    for corner in product(*starts):
        patch = weather.isel(
            {d: slice(at, at + window[d]) for d, at in zip(dims, corner, strict=True)}
        )
        expected[patch.heat.item(0)] = {name: each.values.tolist() for name, each in patch.items()}
    shuffle = data.draw(st.booleans())
    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(aligned, "_LARGEST_SLICE", data.draw(st.sampled_from([0, 10**9])))
        loader = dh.stream(weather.chunk(chunks), 5, window=window, stride=stride, shuffle=shuffle)
    found = [
        {name: batch[name][n].tolist() for name in batch}
        for batch in loader
        for n in range(len(batch["heat"]))
    ]
    assert sorted(found, key=lambda patch: patch["heat"]) == [
        expected[key] for key in sorted(expected)
    ]
    assert len(loader) == -(-len(expected) // 5)


def test_windows_touch_by_default_and_come_in_order(weather):
    (batch,) = dh.stream(weather.heat.chunk(2), window={"lat": 3, "time": 3})
    assert (batch.shape, batch[:, 0, 0, 0].tolist()) == ((4, 3, 3, 5), [0, 15, 90, 105])


@pytest.mark.parametrize("chunks", [(1, 16, 16), (4, 4, 4), (24, 4, 16)])
@pytest.mark.parametrize("is_large", [False, True])
def test_a_shuffled_epoch_of_windows_reads_each_chunk_about_twice(chunks, is_large, monkeypatch):
    if is_large:
        monkeypatch.setattr(aligned, "_LARGEST_SLICE", 0)
    store = Counted((24, 16, 16))
    array = xr.DataArray(store.chunked(chunks), dims=("time", "lat", "lon"))
    window, stride = {"time": 5, "lat": 6, "lon": 6}, {"time": 1, "lat": 2, "lon": 2}
    loader = dh.stream(array, 64, window=window, stride=stride, shuffle=True, memory_limit="1 MB")
    assert len({corner for batch in loader for corner in batch[:, 0, 0, 0]}) == 20 * 6 * 6
    assert store.reads.total() <= 2 * len(store.reads)
    assert is_large or max(store.reads.values()) <= 2


def test_overlapping_windows_are_not_copied_out_ahead():
    array = xr.DataArray(da.zeros((400, 1000), chunks=(100, -1)), dims=("time", "x"))
    loader = dh.stream(
        array, 2, window={"time": 100}, stride={"time": 1}, shuffle=True, memory_limit="20 MB"
    )
    assert max(loader.stats()["buffered"] for _ in loader) < 20e6  # All windows take 240 MB.


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "with dim=.*It has 'time', 'lat', 'lon'"),
        ({"dim": "day"}, "no dimension 'day', only 'time', 'lat', 'lon'"),
        ({"window": {"time": 8}}, "time=8, but the data only 7"),
    ],
)
def test_a_wrong_dimension_is_refused_with_the_right_ones(weather, options, message):
    with pytest.raises(ValueError, match=message):
        dh.stream(weather, **options)


@pytest.mark.parametrize("chunks", [None, {}], ids=["lazy", "with Dask"])
def test_a_stores_own_chunks_are_read_at_most_twice(chunks, tmp_path, monkeypatch):
    store = pytest.importorskip("zarr.storage").LocalStore
    heat = np.arange(24 * 4 * 6).reshape(24, 4, 6)
    weather = xr.Dataset({"heat": (("time", "lat", "lon"), heat)})
    weather.chunk(time=8, lon=3).to_zarr(tmp_path, consolidated=False)
    weather = xr.open_zarr(tmp_path, chunks=chunks, consolidated=False)
    reads, get = Counter(), store.get
    monkeypatch.setattr(aligned, "_IN_MEMORY_CHUNK", 100)
    monkeypatch.setattr(
        store, "get", lambda self, key, **kw: reads.update([key]) or get(self, key, **kw)
    )
    loader = dh.stream(weather, 5, window={"time": 2}, stride={"time": 1}, shuffle=True)
    corners = [corner for batch in loader for corner in batch["heat"][:, 0, 0, 0]]
    assert sorted(corners) == heat[:-1, 0, 0].tolist()
    assert len(reads) == 6 and max(reads.values()) <= 2


def test_an_index_may_be_a_part_and_batches_are_contiguous():
    times = pd.date_range("2000-01-01", periods=6)
    heat = xr.DataArray(da.arange(24).reshape(2, 2, 6), dims=("lat", "lon", "time"))
    heat = heat.transpose("lon", "lat", "time").assign_coords(time=times)
    ((values, when),) = dh.stream((heat, heat.time), 6, dim="time")
    assert_array_equal(values, heat.transpose("time", ...))
    assert_array_equal(when, times)
    assert values.flags.c_contiguous
