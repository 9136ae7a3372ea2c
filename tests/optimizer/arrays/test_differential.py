"""Random programs give what stock Dask gives."""

from contextlib import nullcontext

import dask
import pytest

import dask_hybrid as dh
from tests.optimizer.arrays.programs import LARGE, SMALL, outcome, program


def check(expected, got, arrays, seed):
    assert got[:2] == expected[:2], seed
    selects = any("getitem" in name for each in arrays for name in each.dask.layers)
    # Values that no one selects are not computed, and so give no warning.
    assert got[2] <= expected[2] if selects else got[2] == expected[2], seed


@pytest.mark.parametrize(
    ("shapes", "seeds"),
    [
        pytest.param(SMALL, range(150), id="small chunks"),
        pytest.param(LARGE, range(60), id="large chunks"),
        pytest.param(SMALL, range(150, 2000), id="many small", marks=pytest.mark.slow),
        pytest.param(LARGE, range(60, 600), id="many large", marks=pytest.mark.slow),
    ],
)
def test_install_changes_no_bit_no_call_and_no_warning(shapes, seeds):
    for seed in seeds:
        arrays, outcomes = program(seed, shapes), []
        for context in (nullcontext, dh.install):
            with context():
                outcomes.append(outcome(arrays, persist=seed % 4 == 0))
        check(*outcomes, arrays, seed)


def test_optimize_gives_the_same_arrays(unmeasured):
    for seed in range(60):
        arrays = program(seed, SMALL)
        fast = dh.optimize(*arrays)
        assert [(x.name, x.chunks, x.dtype) for x in fast] == [
            (x.name, x.chunks, x.dtype) for x in arrays
        ]
        assert outcome(fast)[0] == outcome(arrays)[0], seed


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:Casting complex")
def test_a_cluster_gives_the_same_values(client):
    # A view that is sent to another worker gets another layout, and so does the order of its sum.
    client.retire_workers([client.cluster.workers[1].address])
    for seed in range(25):
        arrays = program(seed, SMALL)
        with dask.config.set({"array.rechunk.method": "tasks"}):
            expected = outcome(arrays)[0]
            with dh.install():
                assert outcome(arrays, persist=seed % 2, scheduler=client)[0] == expected, seed
