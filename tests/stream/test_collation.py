from collections import namedtuple

import dask.array as da
import dask.bag as db
import dask.config
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

import dask_hybrid as dh

Pair = namedtuple("Pair", "image label")


def batches(samples, size, partition_size=3, **options):
    return list(dh.stream(db.from_sequence(samples, partition_size), size, **options))


def test_tuples_and_dicts_are_kept_around_stacked_arrays():
    samples = [Pair(np.full((2, 3), i, "u1"), {"id": i, "box": (i, 0.5)}) for i in range(7)]
    first, last = batches(samples, 5)
    assert (first.image.shape, first.image.dtype, last.image.shape) == ((5, 2, 3), "u1", (2, 2, 3))
    assert_array_equal(first.image[:, 0, 0], first.label["id"])
    assert [part.tolist() for part in last.label["box"]] == [[5, 6], [0.5, 0.5]]


def test_text_and_bytes_keep_their_exact_values():
    samples = [(f"{i}\0", b"\0" * i, [i, "a"], None) for i in range(5)]
    (batch,) = batches(samples, 5)
    assert list(zip(*(part.tolist() for part in batch), strict=True)) == samples


def test_a_batch_has_the_type_of_its_own_samples_wherever_partitions_end():
    for partition_size in (1, 3, 4):
        whole, mixed = batches([1, 2, 3, 4.5], 2, partition_size)
        assert (whole.dtype.kind, mixed.tolist()) == ("i", [3, 4.5])


@pytest.mark.parametrize("partition_size", [1, 2])
@pytest.mark.parametrize(
    ("samples", "problem"),
    [
        (
            [{"ids": [1]}, {"ids": [1, 2]}],
            r"sample\['ids'\] has different shapes \(\(1,\) and \(2,",
        ),
        ([{"a": 1}, {"b": 1}], "different keys"),
        ([(1,), (1, 2)], "different lengths"),
        ([{"a": 1}, None], "different types"),
    ],
)
def test_samples_that_do_not_stack_name_the_field_and_the_remedy(samples, problem, partition_size):
    with pytest.raises(ValueError, match=f"{problem}.*collate="):
        batches(samples, 2, partition_size)


def test_collate_gets_the_samples_as_they_were():
    samples = [[0] * i for i in range(5)]
    assert batches(samples, 2, collate=list) == [samples[:2], samples[2:4], samples[4:]]


def test_an_array_gives_whole_rows_however_it_is_chunked():
    data = np.arange(60).reshape(10, 2, 3)
    loader = dh.stream(da.from_array(data, chunks=(3, 1, 2)) + 1, 4)
    assert len(loader) == 3
    assert_array_equal(np.concatenate(list(loader)), data + 1)
    assert_array_equal(
        next(iter(dh.stream(da.from_array(data, 3), 4, collate=sum))), data[:4].sum(0)
    )


def test_masks_survive():
    data = np.ma.masked_equal(np.arange(6) % 2, 1)
    (batch,) = dh.stream(da.from_array(data, 4, asarray=False), 6)
    assert batch.mask.tolist() == data.mask.tolist()


def test_changing_a_batch_or_an_argument_in_place_does_not_reach_the_next_epoch():
    def doubled(sample):
        sample *= 2
        return sample

    for collection in (
        da.from_array(np.ones((4, 1)), 2).map_blocks(doubled, dtype=float),
        db.from_sequence([np.ones(1) for _ in range(4)], 2).map(doubled),
        da.from_array(np.full((4, 1), 2.0), 2),
    ):
        loader = dh.stream(collection, 2)
        for batch in (batch for _ in range(2) for batch in loader):
            assert batch.tolist() == [[2], [2]]
            batch[:] = 0


@pytest.mark.parametrize("dtype", [object, pd.ArrowDtype(pa.list_(pa.int64()))])
def test_a_dataframe_gives_a_dict_of_columns_with_lists_stacked(dtype):
    ids = pd.Series([[i, -i] for i in range(7)], dtype=dtype)
    with dask.config.set({"dataframe.convert-string": False}):
        frame = dd.from_pandas(pd.DataFrame({"ids": ids, "name": list("abcdefg")}), npartitions=3)
    first, _ = loader = dh.stream(frame, 4)
    assert len(loader) == 2
    assert (first["ids"].shape, first["ids"].dtype) == ((4, 2), np.int64)
    assert first["name"].tolist() == list("abcd")
    assert next(iter(dh.stream(frame.ids, 4))).tolist() == first["ids"].tolist()


@pytest.mark.parametrize("dtype", ["Int64", "UInt64", "int64[pyarrow]", "category"])
@pytest.mark.parametrize("shuffle", [False, True])
def test_a_null_masks_an_integer_column_and_changes_no_other_value(dtype, shuffle):
    values = [2**53 + 1, 2**53 + 3, None, 2**53 + 5]
    ids = pd.Series(values, dtype="Int64").astype(dtype)
    table = pd.DataFrame(
        {"id": ids, "whole": pd.array(range(4), "Int8"), "flag": ids.isna().astype("boolean")}
    )
    table.loc[0, "flag"] = None
    (batch,) = dh.stream(dd.from_pandas(table, npartitions=2), 4, shuffle=shuffle)
    order = batch["whole"].argsort()
    assert batch["id"][order].tolist() == values
    assert batch["id"].dtype == ("uint64" if dtype == "UInt64" else "int64")
    assert (type(batch["whole"]), batch["whole"].dtype) == (np.ndarray, "int8")
    assert batch["flag"][order].tolist() == [None, False, True, False]


def test_a_masked_column_stays_whole_beside_one_that_is_stacked_late():
    ids = pd.array([2**53 + 1, None, 3, 4], dtype="Int64")
    table = pd.DataFrame({"id": ids, "tokens": [[1], [2], [3, 4], [5, 6]]})
    first, second = dh.stream(table, 2)
    assert (first["id"].tolist(), first["id"].dtype) == ([2**53 + 1, None], "int64")
    assert second["tokens"].tolist() == [[3, 4], [5, 6]]


def test_lists_of_several_lengths_in_a_column_are_for_collate():
    with dask.config.set({"dataframe.convert-string": False}):
        frame = dd.from_pandas(pd.DataFrame({"ids": [[1], [2, 3]], "y": [0, 1]}), npartitions=1)
    assert list(dh.stream(frame, 2, collate=list)) == [
        [{"ids": [1], "y": 0}, {"ids": [2, 3], "y": 1}]
    ]
    with pytest.raises(ValueError, match=r"sample\['ids'\] has different shapes"):
        list(dh.stream(frame, 2))


@pytest.mark.parametrize("partition_size", [1, 3])
@pytest.mark.parametrize(
    ("numbers", "dtype"),
    [
        ([2**63 + 1, 2**53 + 1, 1], "uint64"),
        ([np.uint64(2**53 + 1), np.int64(-1), 1], "int64"),
        ([2**63 + 1, 2**53 + 1, -1], "object"),
    ],
)
def test_large_integers_never_become_floats(numbers, dtype, partition_size):
    exact = list(map(int, numbers))
    ((alone, listed),) = batches([(each, [each, 1]) for each in numbers], 3, partition_size)
    assert (alone.dtype, listed.dtype) == (dtype, dtype)
    assert alone.tolist() == listed[:, 0].tolist() == exact
