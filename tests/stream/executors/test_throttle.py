import heapq

from dask_hybrid.stream.executors.throttle import TaskCounts, Throttle


def simulate(throttle, task_seconds, step_seconds, batches):
    """One task a batch, on as many workers as it asks for. The waits, and the tasks in flight."""
    now, running, finished, waits, widths = 0.0, [], 0, [], []

    def pump():
        while throttle.admits(1, TaskCounts(len(running), finished), 0, for_shuffle=False):
            heapq.heappush(running, now + task_seconds)

    def advance(until):
        nonlocal now, finished
        while running and running[0] <= until:
            now, finished = heapq.heappop(running), finished + 1
            pump()
        now = until

    throttle.on_measured(1, task_seconds)
    for _ in range(batches):
        began = now
        if not finished:
            throttle.on_starved()
            pump()
            advance(running[0])
        waits.append(now - began)
        finished -= 1
        throttle.on_taken(TaskCounts(len(running), finished))
        pump()
        widths.append(len(running))
        advance(now + step_seconds)
    return waits, widths


def test_parallelism_falls_to_what_the_consumer_needs_and_rises_with_its_pace():
    throttle = Throttle(10**9)
    throttle.fit(most=64, start=64)
    for step_seconds, needed in ((2.0, 1), (0.1, 10), (0.25, 4)):
        waits, widths = simulate(throttle, 1.0, step_seconds, 600)
        assert sum(waits[300:]) < 0.02 * 300 * step_seconds
        assert throttle.parallelism <= needed + 3
        assert max(widths[300:]) <= needed + 3


def test_small_blocks_share_a_task_as_far_as_memory_and_the_epochs_end_allow():
    throttle = Throttle(10**9)
    throttle.fit(4, 4)
    assert throttle.blocks_per_task(1000) == 1
    throttle.on_measured(100, 0.001)
    assert (throttle.blocks_per_task(1000), throttle.blocks_per_task(20)) == (100, 5)
    assert [throttle.blocks_per_task(left) for left in (7, 5, 4)] == [2, 2, 1]
    throttle.on_measured(10**8, 0.001)
    assert throttle.blocks_per_task(1000) == 1


def test_an_epoch_begins_with_short_tasks_and_goes_on_with_longer_ones():
    throttle = Throttle(10**9)
    throttle.fit(4, 4)
    throttle.on_measured(100, 0.125)
    assert [throttle.blocks_per_task(1000, started) for started in (0, 2, 4, 500)] == [1, 2, 3, 6]
