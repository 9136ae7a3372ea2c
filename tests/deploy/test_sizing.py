import math

import pytest

from dask_hybrid.deploy.adaptive import PoolRange, Work, pool_sizes


def offers(cpu=(0, math.inf), gpu=(0, math.inf), spare=0):
    return {"cpu": PoolRange({"cpu": 4}, *cpu), "gpu": PoolRange({"gpu": 1, "cpu": spare}, *gpu)}


def both(tasks, speedup, seconds=10.0):
    return Work(tasks, {"cpu": seconds, "gpu": seconds / speedup})


@pytest.mark.parametrize(
    ("work", "offered", "cpu", "gpu"),
    [
        pytest.param([], offers(), 0, 0, id="no work"),
        pytest.param([], offers((2, 5), (1, 5)), 2, 1, id="minimums"),
        pytest.param([both(3, 50)], offers(), 1, 0, id="too little for a GPU"),
        pytest.param([both(3000, 50)], offers((0, 9), (0, 20)), 1, 10, id="GPUs gain more"),
        pytest.param([both(80, 3)], offers(), 4, 0, id="four cores gain more"),
        pytest.param([both(80, 3)], offers((0, 1)), 1, 4, id="the next best when one is full"),
        pytest.param([both(999, 1.2)], offers((0, 2), spare=8), 2, 0, id="no GPU for its cores"),
        pytest.param([Work(999, {"cpu": 1})], offers((0, 2), spare=8), 2, 0, id="plain work"),
        pytest.param([Work(1, {"gpu": 1})], offers(), 0, 1, id="only a GPU will do"),
        pytest.param([Work(3, {"gpu": 999})], offers(), 0, 3, id="no more slots than tasks"),
        pytest.param([Work(8, {"cpu": 1})], offers(gpu=(1, 1), spare=8), 0, 1, id="spare cores"),
        pytest.param([Work(8, {"cpu": 1})], offers((0, 0)), 0, 1, id="there is no CPU pool"),
        pytest.param([Work(8, {"gpu": 1})], offers(gpu=(0, 0)), 0, 0, id="nothing can run it"),
        pytest.param(
            [Work(8, {"cpu": 99}), Work(2, {"gpu": 99})], offers(), 2, 2, id="both end last"
        ),
    ],
)
def test_the_pool_that_shortens_the_work_most_grows(work, offered, cpu, gpu):
    assert pool_sizes(work, offered, target=61) == {"cpu": cpu, "gpu": gpu}


def test_the_total_is_capped_and_goes_to_the_better_pool():
    assert pool_sizes([both(9999, 50)], offers(), target=5, max_total=3) == {"cpu": 1, "gpu": 2}
    assert pool_sizes([both(9999, 50)], offers(), target=5, max_total=0) == {"cpu": 0, "gpu": 0}
