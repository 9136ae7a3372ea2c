import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import zarr

import dask_hybrid as dh
from tests.stream.pipelines import flat, saved

TABLE = pd.DataFrame({"a": range(10), "b": list("abcdefghij"), "c": 0.5})


class Squares:
    def __init__(self, count=70):
        self.count, self.asked = count, []

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.asked.append(index)
        return 1 // (index != 99) * index**2


def test_a_list_is_its_samples():
    records = [{"n": n} for n in range(70)]
    loader = dh.stream(records, 32, shuffle=True)
    records.clear()
    assert (len(loader), sorted(n for batch in loader for n in batch["n"])) == (3, list(range(70)))
    assert (flat(dh.stream(range(3, 6))), list(dh.stream([]))) == ([3, 4, 5], [])


def test_a_dataset_is_asked_only_for_what_a_rank_has_yet_to_consume():
    datasets = Squares(), Squares()
    first, second = (dh.stream(each, 5, shuffle=True, rank=1, world_size=2) for each in datasets)
    next(running := iter(first))
    second.load_state_dict(saved(first))
    rest = flat(second)
    assert (len(second), rest) == (7, flat(running))
    assert sorted(index**2 for index in datasets[1].asked) == sorted(rest)


def test_a_datasets_failure_names_the_index():
    with pytest.raises(ZeroDivisionError, match=r"Squares.__getitem__ failed.*position 99"):
        list(dh.stream(Squares(100)))


@pytest.fixture(scope="module")
def parquet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parquet")
    dd.from_pandas(TABLE, npartitions=3).to_parquet(folder, row_group_size=2)
    return str(folder)


@pytest.mark.parametrize(
    "read",
    [
        lambda _: dd.from_pandas(TABLE, npartitions=3),
        dd.read_parquet,
        lambda folder: dd.read_parquet(folder, split_row_groups=True),
        lambda folder: dd.read_parquet(folder, filesystem="arrow"),
    ],
)
def test_a_bag_of_a_dataframe_keeps_its_length_unless_rows_may_go(parquet, read):
    frame = read(parquet)
    for source in (
        frame.to_bag().pluck(0),
        (frame.a * 2 - frame.a).to_bag(),
        frame.a,
        frame.assign(d=frame.a + 1).astype({"c": "f4"}).to_bag(format="dict").pluck("a"),
    ):
        loaders = [dh.stream(source, 2, shuffle=True, rank=rank, world_size=2) for rank in (0, 1)]
        assert list(map(len, loaders)) == [3, 3]
        assert sorted(flat(loaders[0]) + flat(loaders[1])) == list(range(10))
    masked = frame[frame.a > 3]
    for fewer in (
        masked,
        masked.a + frame.a,
        frame.dropna(),
        frame.map_partitions(lambda t: t[1:]),
    ):
        with pytest.raises(TypeError, match="not known"):
            len(dh.stream(fewer.to_bag()))


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: (x,)], ids=["array", "aligned"])
def test_the_array_rewrites_apply_and_change_neither_samples_nor_states(wrap, tmp_path):
    values = np.random.default_rng(0).random((12, 40))
    stored = zarr.create_array(tmp_path, data=values, chunks=(12, 10))
    x = np.sqrt((da.from_array(stored, (4, -1)) * 2)[:, :5]) + 1

    def opened(**options):
        return dh.stream(wrap(x), batch_size=4, shuffle=True, seed=1, **options)

    with opened(optimize=False) as written:
        batches = iter(written)
        next(batches)
        state, rest = written.state_dict(), list(batches)
    with opened() as resumed:
        resumed.load_state_dict(state)
        np.testing.assert_array_equal(list(resumed), rest)
    (tmp_path / "c/0/3").write_bytes(b"only a selection that is made first avoids this")
    with opened() as fused:
        assert len(list(fused)) == 3
