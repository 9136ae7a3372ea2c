"""How chunks that are read round after round are spread over the workers."""

from collections import Counter

from dask_hybrid.scheduler.locations import plan_moves
from dask_hybrid.scheduler.policy.plan import ChunkRate, quotas

CPU, GPU = ChunkRate(threads=4, seconds=0.25), ChunkRate(threads=1, seconds=0.01)


def test_each_worker_holds_what_it_gets_through_in_the_shortest_round():
    assert quotas({"a": CPU, "b": CPU, "gpu": GPU}, 66) == {"a": 8, "b": 8, "gpu": 50}


def test_cores_take_more_when_the_gpu_would_have_to_upload_it_every_round():
    small = GPU._replace(resident=10, uploading=0.1)
    assert quotas({"a": CPU, "gpu": GPU}, 30) == {"a": 4, "gpu": 26}
    assert quotas({"a": CPU, "gpu": small}, 30) == {"a": 12, "gpu": 18}


def test_no_worker_is_given_more_than_its_memory_holds():
    assert quotas({"a": CPU, "gpu": GPU._replace(most=10)}, 30) == {"a": 20, "gpu": 10}


def test_chunks_move_from_each_slow_worker_to_both_gpus():
    rates = {"a": CPU, "b": CPU, "gpu0": GPU, "gpu1": GPU}
    moves = plan_moves(rates, {"a": 20, "b": 20}, least_gain=0.1)
    assert Counter(target for _, target in moves) == {"gpu0": 20, "gpu1": 20}
    assert {source for source, _ in moves[:2]} == {"a", "b"}


def test_nothing_moves_for_a_gain_that_could_be_noise():
    assert plan_moves({"a": GPU, "b": GPU}, {"a": 21, "b": 19}, least_gain=0.1) == []
