import dask.array as da
import dask.bag as db
import numpy as np
import pytest

import dask_hybrid as dh
from tests.stream.pipelines import flat

BAG = db.range(8, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size is 0; it must be a whole number from 1"),
        ({"batch_size": 2.5}, "batch_size is 2.5"),
        ({"batch_size": True}, "batch_size is True"),
        ({"batch_size": "inf"}, "batch_size is 'inf'"),
        ({"seed": None}, "seed is None"),
        ({"shuffle": "no"}, "shuffle= must be True or False"),
        ({"rank": 2, "world_size": 2}, "below world_size"),
        ({"world_size": 2}, "Give both"),
        ({"rank": 1}, "Give both"),
        ({"batches_per_epoch": 0}, "batches_per_epoch is 0"),
        ({"collate": "list"}, "collate= takes a function"),
        ({"on_error": "ignore"}, '"raise" or "skip"'),
        ({"pad": False, "batches_per_epoch": 2}, "only one of the two"),
        ({"output": "jax"}, '"numpy" or "torch"'),
        ({"output": "numpy", "device": "cpu"}, 'device= needs output="torch"'),
        ({"dim": "time"}, "need named dimensions"),
        ({"dim": ["time"]}, "one dimension"),
        ({"dim": "time", "window": {"x": 2}}, "not both"),
        ({"window": 2}, "sizes by dimension"),
        ({"window": {"x": 0}}, r"window\['x'\] is 0"),
        ({"stride": {"x": 1}}, "needs window="),
        ({"window": {"x": 2}, "stride": {"y": 1}}, "'y', which window= lacks"),
        ({"memory_limit": "lots"}, "memory_limit is 'lots'"),
    ],
)
def test_a_bad_argument_is_named_at_once(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        dh.stream(BAG, **options)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (iter([1, 2]), "from_sequence"),
        ("data.csv", "read_text"),
        ([BAG, BAG], "Pass a tuple"),
        ((1, 2), "Pass samples in a list"),
        ({}, "empty dict"),
        (da.ones(3).sum(), "no dimensions"),
    ],
)
def test_what_is_not_a_collection_of_samples_gets_a_remedy(source, message):
    with pytest.raises((TypeError, ValueError), match=message):
        dh.stream(source)


def test_ordinary_spellings_work():
    loader = dh.stream(BAG, np.int64(4), seed=np.uint8(1), shuffle=0, memory_limit="10 MB")
    assert flat(loader) == list(range(8))
    assert type(loader.state_dict()["settings"]["seed"]) is int
    assert dh.stream(BAG, 4.0, seed=str(2**60 + 1)).state_dict()["settings"]["seed"] == 2**60 + 1
