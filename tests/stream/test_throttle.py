import heapq

from dask_hybrid.stream.executors.throttle import Throttle


def simulate(throttle, task_seconds, step_seconds, batches):
    """One task a batch, on as many workers as it asks for. The waits, and the tasks in flight."""
    now, running, in_hand, waits, widths = 0.0, [], 0, [], []

    def pump():
        while throttle.admits(1, len(running), in_hand, 0):
            heapq.heappush(running, now + task_seconds)

    def advance(until):
        nonlocal now, in_hand
        while running and running[0] <= until:
            now, in_hand = heapq.heappop(running), in_hand + 1
            pump()
        now = until

    throttle.measured(1, 1)
    for _ in range(batches):
        began = now
        if not in_hand:
            throttle.starved()
            pump()
            advance(running[0])
        waits.append(now - began)
        in_hand -= 1
        throttle.taken(in_hand, len(running))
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
        assert throttle.width <= needed + 3
        assert max(widths[300:]) <= needed + 3


def test_small_shares_are_grouped_as_far_as_memory_and_the_epochs_end_allow():
    throttle = Throttle(10**9)
    throttle.fit(4, 4)
    assert throttle.group(1000) == 1
    throttle.measured(1, 100, 0.001)
    assert (throttle.group(1000), throttle.group(20)) == (100, 5)
    throttle.measured(1, 10**8, 0.001)
    assert throttle.group(1000) == 1
