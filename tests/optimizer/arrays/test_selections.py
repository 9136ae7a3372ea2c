import dask
import dask.array as da
import h5py
import numpy as np
import pytest
import xarray as xr
import zarr
from dask.array.chunk import getitem
from dask.highlevelgraph import HighLevelGraph

import dask_hybrid as dh
from tests.optimizer.arrays.watching import compare, peak_bytes, run

VALUES = np.random.default_rng(0).random((20, 200, 300))


@pytest.mark.parametrize(
    "make",
    [
        lambda x: np.exp(x * 2)[:, 10:30, :20],
        lambda x: (x * x[0] + x[:, :1])[3:9, 7, ::30],
        lambda x: (x + 1).transpose(2, 0, 1)[:9, :, 5],
        lambda x: da.concatenate([x + 1, x * 2])[:, :5, :50],
        lambda x: da.stack([x + 1, x * 2], axis=1)[:, :, :5, 7],
        lambda x: (da.broadcast_to(x + 1, (2, *x.shape)) * 3)[:, :, 4:9],
        lambda x: (x * 2).rechunk((20, -1, -1))[:, 0, :40],
        lambda x: ((x - x.mean(0)) / x.std(0))[:, 5, 6],
        lambda x: (y := np.sqrt(x))[:, 3:5, :9] - y[:, 6:8, 2:11],
    ],
)
def test_only_what_is_selected_is_computed(make):
    selected = make(da.from_array(VALUES, (10, -1, -1), name=False))
    compare(selected)
    with dh.install():
        assert peak_bytes(selected) < VALUES.nbytes / 8


def test_a_selection_reads_only_its_part_of_a_zarr_store(tmp_path):
    field = xr.DataArray(VALUES, dims=("time", "y", "x"), name="t")
    field.to_zarr(tmp_path, encoding={"t": {"chunks": (20, 50, 300)}}, consolidated=False)
    for row in range(1, 4):
        (tmp_path / f"t/c/0/{row}/0").write_bytes(b"reading this is an error")
    expected = (np.log(VALUES) + 1)[:, 5:8].max(0)
    with dh.install():
        opened = xr.open_zarr(tmp_path, chunks=-1, consolidated=False).t
        got = (np.log(opened) + 1).max("time").isel(y=slice(5, 8))
        np.testing.assert_array_equal(got.compute(), expected)
        x = da.from_array(zarr.open_array(tmp_path / "t"), chunks=-1)
        np.testing.assert_array_equal((np.log(x) + 1)[:, 5:8].max(0).compute(), expected)


def test_a_selection_reads_only_its_part_of_an_hdf5_file(tmp_path):
    with h5py.File(tmp_path / "values.h5", "w") as file:
        file["values"] = VALUES
        selected = (da.from_array(file["values"], chunks=-1, lock=True) * 2 + 1)[2, 10:20, ::7]
        compare(selected)
        with dh.install():
            assert peak_bytes(selected) < VALUES.nbytes / 20


def test_the_users_function_and_reader_still_get_whole_chunks():
    asked = []

    class Reader:
        shape, dtype, ndim = VALUES.shape, VALUES.dtype, 3

        def __getitem__(self, index):
            asked.append(VALUES[index].shape)
            return VALUES[index]

    def centred(chunk):
        asked.append(chunk.shape)
        return chunk - chunk.mean()

    x = da.from_array(Reader(), chunks=-1, name=False, meta=np.empty(0))
    compare(((x * 2).map_blocks(centred, meta=x._meta) + x)[:2, :2, :2])
    assert asked == [VALUES.shape] * 4


def test_seeded_random_numbers_keep_their_values():
    compare((da.random.default_rng(3).normal(size=(400, 500), chunks=200) * 2)[190:210, 7])


def test_a_result_that_is_requested_too_stays_whole():
    y = da.from_array(VALUES, (10, -1, -1), name=False) * 2
    with dh.install():
        (whole, part), _ = run(y, (y + 1)[:, :3])
    np.testing.assert_array_equal(whole, VALUES * 2)
    np.testing.assert_array_equal(part, VALUES[:, :3] * 2 + 1)


@pytest.mark.parametrize("make", [lambda y: y - y.mean(0), lambda y: y.rechunk(-1)])
def test_a_graph_that_dask_has_optimized_is_selected_from_rightly(make):
    (x,) = dask.optimize(make(da.from_array(VALUES[0], (100, 150)) * 2))
    compare(x[:3])


def test_a_users_function_that_takes_a_reductions_keywords_is_no_reduction():
    def center(chunk, axis, keepdims):
        return chunk - chunk.mean(axis, keepdims=keepdims)

    x = da.from_array(VALUES[0], 100).map_blocks(center, axis=(0,), keepdims=True, dtype=float)
    compare((x * 2)[3:5])


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x.interp(x=[1.5, 20.2])[:2],
        lambda x: xr.apply_ufunc(
            np.sort, x, input_core_dims=[["x"]], output_core_dims=[["x"]], dask="parallelized"
        )[5:9, 200:210],
    ],
    ids=["interp", "apply_ufunc"],
)
def test_a_gufuncs_core_dimensions_are_selected_from_rightly(make):
    compare(make(xr.DataArray(VALUES[0], {"x": np.arange(300)}, ("y", "x")).chunk(y=100)).data)


def test_chunks_that_were_corrected_later_are_selected_from_rightly():
    x = da.from_array(VALUES[0, :, :3], 100).map_blocks(np.tile, 10, dtype=float)
    x._chunks = (100, 100), (30,)
    compare((x * 2)[:, 10:15])


@pytest.mark.parametrize("axes", [(-1, 0), np.array([1, 0])], ids=["negative", "array"])
def test_a_mapped_transpose_may_spell_its_axes_as_numpy_allows(axes):
    x = da.from_array(VALUES[0, :, :200]) * 2
    compare(x.map_blocks(np.transpose, axes=axes)[:3, 5:9])


def test_a_slice_in_a_hand_written_graph_may_count_from_the_end():
    x = da.from_array(VALUES[0]) * 2
    tasks = {("corner", 0): (getitem, (x.name, 0, 0), (-3, slice(-5, -1)))}
    compare(
        da.Array(HighLevelGraph.from_collections("corner", tasks, [x]), "corner", ((4,),), float)
    )


def test_a_function_may_add_an_axis_that_it_has_not_declared():
    x = da.from_array(VALUES[0, :24, :30])
    stacked = x.map_blocks(lambda chunk: np.stack([chunk] * 3, -1), meta=np.empty((0, 0)))
    compare((stacked * 2)[2:5, 3:9])


def test_optimized_selections_keep_their_values_beside_the_array_that_they_are_from():
    for offset in range(8):  # The names decide in which order Dask takes the layers.
        whole = da.from_array(VALUES[0, :2] + offset, (1, -1)) * 2
        parts = [whole[:, i : i + 2].map_blocks(lambda c: c.copy()) for i in (4, 5, 6)]
        with dask.annotate(priority=1):  # With this, a second call takes every task apart.
            marked = whole + 1
        expected = dask.compute(whole, marked, *parts)
        together = whole, marked, *dh.optimize(*parts)
        for collections in (together, dh.optimize(*together)):
            np.testing.assert_equal(dask.compute(*collections), expected)
