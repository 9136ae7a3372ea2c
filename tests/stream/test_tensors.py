from collections import UserDict

import dask.array as da
import dask.bag as db
import numpy as np
import pandas as pd
import pytest

import dask_hybrid as dh

torch = pytest.importorskip("torch")


def test_numbers_become_tensors_and_strings_lists():
    samples = [
        {"x": (np.full(2, n, ">f4"), n), "name": str(n), "day": np.datetime64(n, "D")}
        for n in range(3)
    ]
    (batch,) = dh.stream(samples, output="Torch")
    assert torch.equal(batch["x"][0], torch.tensor([[0.0, 0], [1, 1], [2, 2]]))
    assert (batch["x"][1].dtype, batch["name"], batch["day"].dtype) == (
        torch.int64,
        ["0", "1", "2"],
        "M8[D]",
    )


def test_a_packed_sequence_moves_as_its_own_to_does():
    def collate(samples):
        return {"text": torch.nn.utils.rnn.pack_sequence(list(map(torch.as_tensor, samples)))}

    (batch,) = dh.stream(np.ones((2, 3)), collate=collate, device="meta")
    assert (batch["text"].data.device.type, batch["text"].batch_sizes.tolist()) == ("meta", [2] * 3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float16])
@pytest.mark.parametrize("shuffle", [False, True])
def test_dtypes_that_numpy_lacks_keep_their_bits(dtype, shuffle):
    values = (torch.arange(80.0).reshape(40, 2) / 7).to(dtype)
    pairs = [(row, row[0], n) for n, row in enumerate(values)]
    for source in (db.from_sequence(pairs, 7), (values, values[:, 0], np.arange(40))):
        for rows, scalars, numbers in dh.stream(source, 9, shuffle=shuffle, output="torch"):
            assert rows.dtype == scalars.dtype == dtype
            assert torch.equal(rows.float(), values.float()[numbers])
            assert torch.equal(scalars.float(), rows.float()[:, 0])


def test_bfloat16_of_ml_dtypes_becomes_pytorchs():
    ml_dtypes = pytest.importorskip("ml_dtypes")
    (batch,) = dh.stream(da.arange(4, chunks=3).astype(ml_dtypes.bfloat16), output="torch")
    assert (batch.dtype, batch.tolist()) == (torch.bfloat16, [0, 1, 2, 3])


def test_what_an_output_cannot_hold_gets_a_remedy():
    with pytest.raises(TypeError, match=r'NumPy has no bfloat16\. Pass output="torch"'):
        list(dh.stream([torch.ones(2, dtype=torch.bfloat16)]))
    with pytest.raises(ValueError, match="fillna"):
        list(dh.stream(pd.Series([1, None], dtype="Int64"), output="torch"))


def test_a_device_gets_whatever_collate_made():
    def collate(samples):
        return UserDict(
            x=[np.array(samples)[::-1], torch.ones(1, requires_grad=True)], n=len(samples)
        )

    (batch,) = dh.stream([1, 2], collate=collate, device="meta")
    assert (type(batch), [each.device.type for each in batch["x"]], batch["n"]) == (
        UserDict,
        ["meta", "meta"],
        2,
    )


def test_pytorchs_datasets_stream():
    dataset = torch.utils.data.TensorDataset(torch.arange(10), torch.arange(10) * 2)
    ((x, y),) = dh.stream(torch.utils.data.Subset(dataset, [7, 1, 4]), output="torch")
    assert (x.tolist(), y.tolist()) == ([7, 1, 4], [14, 2, 8])


class Samples:
    def __init__(self, make):
        self.make = make

    def __len__(self):
        return 7

    def __getitem__(self, index):
        return self.make(index)


@pytest.mark.parametrize(
    "make",
    [
        lambda n: ([torch.full((3,), n), torch.full((3,), -n)], n),
        lambda n: [n, np.full((2, 2), n / 2)],
        lambda n: [n / 2, n],
        lambda n: {"crops": [[np.full(2, n)], [np.full(5, n)]], "boxes": [{"area": n}, (n, 0.5)]},
    ],
    ids=["two views", "label and picture", "two numbers", "nested"],
)
def test_a_datasets_list_is_batched_item_by_item_as_under_dataloader(make):
    expected = list(torch.utils.data.DataLoader(Samples(make), 3))
    batches = list(dh.stream(Samples(make), 3, output="torch"))
    torch.testing.assert_close(batches, expected, rtol=0, atol=0)


def test_only_a_list_of_numbers_stays_one_tensor_and_collate_gets_lists_as_they_are():
    dataset = Samples(lambda n: {"tokens": [n, 1], "grid": [[n], [2]], "captions": [str(n), "b"]})
    batch = next(iter(dh.stream(dataset, 3, output="torch")))
    assert (batch["tokens"].shape, batch["grid"].shape) == ((3, 2), (3, 2, 1))
    assert batch["captions"] == [["0", "1", "2"], ["b"] * 3]
    assert next(iter(dh.stream(dataset, 1, output="torch", collate=list))) == [dataset[0]]


def test_a_list_of_numbers_with_a_gap_stays_with_its_sample():
    dataset = Samples(lambda n: {"readings": [n / 2, None if n == 1 else 7.0], "tags": [None]})
    batch = next(iter(dh.stream(dataset, 3, output="torch")))
    assert batch["readings"] == [[0.0, 7.0], [0.5, None], [1.0, 7.0]]
    assert batch["tags"] == [[None] * 3]


def test_a_dataset_that_is_mixed_with_a_list_has_its_lists_stacked_too():
    dataset = Samples(lambda n: [np.full(3, n)] * 2)
    batch = next(iter(dh.stream(dh.mix([dataset, [dataset[0]] * 7]), 4, output="torch")))
    assert batch.shape == (4, 2, 3)


@pytest.mark.parametrize(("device", "message"), [("gpu0", "one of PyTorch's"), ("cuda:99", "sees")])
def test_a_device_that_is_not_there_is_refused_at_once(device, message):
    with pytest.raises(ValueError, match=message):
        dh.stream([1], device=device)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_batches_are_on_the_gpu_when_they_arrive():
    source = da.arange(64, chunks=8)[:, None] + da.zeros(100_000, dtype="f4")
    sums = [batch[:, -1].sum() for batch in dh.stream(source, 8, device="cuda")]
    assert all(each.is_cuda for each in sums)
    assert [each.item() for each in sums] == [28 + 64 * n for n in range(8)]
