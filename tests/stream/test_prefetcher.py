from dask_hybrid.stream.prefetcher import Throttle


def test_small_blocks_share_a_task_as_far_as_memory_and_the_epochs_end_allow():
    throttle = Throttle(10**9, parallelism=4)
    assert throttle.blocks_per_task(1000) == 1
    throttle.on_measured(100, 0.001)
    assert (throttle.blocks_per_task(1000), throttle.blocks_per_task(20)) == (100, 5)
    assert [throttle.blocks_per_task(left) for left in (7, 5, 4)] == [2, 2, 1]
    throttle.on_measured(10**8, 0.001)
    assert throttle.blocks_per_task(1000) == 1


def test_an_epoch_begins_with_short_tasks_and_goes_on_with_longer_ones():
    throttle = Throttle(10**9, parallelism=4)
    throttle.on_measured(100, 0.125)
    assert [throttle.blocks_per_task(1000, started) for started in (0, 2, 4, 500)] == [1, 2, 3, 6]
