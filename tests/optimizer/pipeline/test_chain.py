import dask.array as da
import dask.bag as db
import numpy as np
import pytest

import dask_hybrid as dh
from tests.optimizer.steps import crop, expensive, smooth, undeclared

pytestmark = pytest.mark.usefixtures("calls")
DATA = np.arange(1000.0)


def streamed(collection):
    with dh.stream(collection, 2, shuffle=False, collate=list) as stream:
        return [each for batch in stream for each in batch], stream.state_dict()["data"]["steps"]


def test_a_stream_runs_each_of_a_bags_operations_itself():
    bag = db.range(6, npartitions=2).map(divmod, 4).starmap(lambda a, b, k: {"v": [a, b + k]}, k=1)
    bag = bag.pluck("v").flatten().filter(bool).remove(lambda n: n == 2)
    values, steps = streamed(bag)
    assert (values, len(steps)) == (bag.compute(), 6)


def test_the_chain_starts_behind_an_operation_that_differs_by_partition():
    x = da.ones((4, 2), chunks=2).map_blocks(lambda x, block_id: x + block_id[0], meta=DATA)
    x = (x * 2).map_blocks(undeclared, meta=DATA)
    values, steps = streamed(x)
    assert steps == ["mul", "undeclared"]
    np.testing.assert_array_equal(values, x.compute())


def test_a_stream_caches_nothing_behind_a_source_that_has_no_fingerprint(client, caplog):
    bag = db.from_sequence([DATA] * 2).persist()
    bag = bag.map(dh.step(smooth, movable=True)).map(dh.step(crop, movable=True, cache=True))
    with dh.stream(bag) as stream:
        plan = stream.state_dict()["plan"]
    assert (list(plan["order"]), list(plan["cached"])) == ([1, 0], [])
    assert "held by the cluster" in caplog.text


def test_a_stream_samples_only_its_trusted_start_and_only_once(calls):
    bag = db.from_sequence([DATA] * 2).map(expensive).map(smooth).map(crop).map(undeclared)
    for is_first in (True, False):
        calls.clear()
        with dh.stream(bag, cache="auto") as stream:
            plan = stream.state_dict()["plan"]
        assert (list(plan["order"]), list(plan["cached"])) == ([0, 2, 1, 3], [1])
        assert set(calls) == ({"expensive", "smooth", "crop"} if is_first else set())
