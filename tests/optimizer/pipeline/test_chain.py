from functools import reduce

import dask.array as da
import dask.bag as db
import numpy as np
import pytest

import dask_hybrid as dh
from dask_hybrid.optimizer.pipeline.chain import extract, plan_for
from tests.optimizer.steps import crop, expensive, smooth, undeclared

pytestmark = pytest.mark.usefixtures("calls")
DATA = np.arange(1000.0)


def replay(chain):
    return [reduce(lambda x, op: op.apply(x), chain.ops, p.compute()) for p in chain.partitions]


def test_a_bags_operations_run_on_single_elements():
    bag = db.range(6, npartitions=2).map(divmod, 4).starmap(lambda a, b, k: {"v": [a, b + k]}, k=1)
    bag = bag.pluck("v").flatten().filter(bool).remove(lambda n: n == 2)
    chain = extract(bag)
    assert [op.kind for op in chain.ops] == ["map", "map", "map", "flatten", "filter", "filter"]
    assert [n for part in replay(chain) for n in part] == bag.compute()


def test_the_chain_starts_behind_an_operation_that_differs_by_partition():
    x = da.ones((4, 2), chunks=2).map_blocks(lambda x, block_id: x + block_id[0], meta=DATA)
    x = (x * 2).map_blocks(undeclared, meta=DATA)
    chain = extract(x)
    assert [(op.name, op.trusted) for op in chain.ops] == [("mul", True), ("undeclared", False)]
    np.testing.assert_array_equal(np.concatenate(replay(chain)), x.compute())


def test_nothing_is_cached_behind_a_source_that_has_no_fingerprint(client):
    bag = db.from_sequence([DATA] * 2).persist()
    bag = bag.map(dh.step(smooth, movable=True)).map(dh.step(crop, movable=True, cache=True))
    plan, _ = plan_for(extract(bag))
    assert (plan.order, plan.cached) == ((1, 0), ())


def test_a_plan_covers_the_whole_chain_and_samples_only_its_trusted_start(calls):
    bag = db.from_sequence([DATA] * 2).map(expensive).map(smooth).map(crop).map(undeclared)
    plan, findings = plan_for(extract(bag))
    assert (plan.order, plan.cached) == ((0, 2, 1, 3), (1,))
    assert (findings.profiles[-1], calls["undeclared"]) == (None, 0)
    calls.clear()
    assert (plan_for(extract(bag))[0], calls) == (plan, {})
