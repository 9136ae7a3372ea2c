"""What the plugin costs when tasks do nothing, on a scheduler with two worker processes."""

import gc
import logging
import time
import tracemalloc
import uuid
from collections import Counter
from contextlib import contextmanager
from itertools import islice, product
from threading import get_ident

import dask
from distributed import Client, Nanny, Scheduler, SpecCluster, wait

import dask_hybrid as dh

from .emulated import LOOPBACK, SETTINGS
from .figures import main, tracked
from .scale import QUICK

FEW, MANY = (200, 400) if QUICK else (10_000, 100_000)
PREFIXES = (30, 60) if QUICK else (1000, 5000)


def nothing(i):
    return None


@contextmanager
def connected():
    logging.disable(logging.WARNING)
    common = {"nthreads": 2, "host": "127.0.0.1", "silence_logs": logging.ERROR}
    workers = {r: {"cls": Nanny, "options": common | {"resources": {r: 1}}} for r in ("CPU", "GPU")}
    with (
        dask.config.set(SETTINGS),
        SpecCluster(workers, {"cls": Scheduler, "options": LOOPBACK}) as cluster,
        Client(cluster) as client,
    ):
        seconds_a_task(client, nothing, 100)
        yield client


def seconds_a_task(client, function, tasks):
    start = time.perf_counter()
    futures = client.map(function, range(tasks), pure=False)
    wait(futures)
    seconds = time.perf_counter() - start
    del futures
    while client.cluster.scheduler.tasks:
        time.sleep(0.01)
    return seconds / tasks


class Stopwatch:
    """Times the plugin's calls in their thread's CPU time, less garbage collection."""

    def __init__(self, plugin, names):
        self.total = self.longest = 0.0
        self._collecting = Counter()  # by thread, as each has a clock of its own
        gc.callbacks.append(self._collection)
        for name in names:
            setattr(plugin, name, self._timed(getattr(plugin, name)))

    def _collection(self, phase, details):
        self._collecting[get_ident()] += time.thread_time() * (1 if phase == "stop" else -1)

    def _timed(self, method):
        def timed(*args, **kwargs):
            start = time.thread_time() - self._collecting[get_ident()]
            method(*args, **kwargs)
            seconds = time.thread_time() - self._collecting[get_ident()] - start
            self.total += seconds
            self.longest = max(self.longest, seconds)

        return timed

    def stop(self):
        gc.callbacks.remove(self._collection)


def register(client):
    client.register_plugin(dh.HybridScheduler())
    return client.cluster.scheduler.plugins["hybrid"]


def empty_tasks():
    with connected() as client:
        stock = seconds_a_task(client, nothing, FEW)
        register(client)
        return {"time over stock": seconds_a_task(client, dh.hybrid(nothing), FEW) / stock}


def seconds_for_prefixes(client, function, prefixes):
    # Dask takes a key's prefix to end at its first digit.
    names = ["".join(letters) for letters in islice(product("ghijklmnop", repeat=4), prefixes)]
    call, run = dask.delayed(function), uuid.uuid4().hex
    tasks = [call(i, dask_key_name=(f"{name}-{run}", i)) for name in names for i in range(3)]
    start = time.perf_counter()
    wait(client.compute(tasks, optimize_graph=False))
    return time.perf_counter() - start


def many_prefixes():
    """Three tasks of each prefix, on a new cluster each time, as Dask never forgets a prefix.

    Stock Dask needs minutes for the larger number, so that is compared with our own smaller one.
    """
    with connected() as client:
        stock = seconds_for_prefixes(client, nothing, PREFIXES[0])
    ours = []
    for prefixes in PREFIXES:
        with connected() as client:
            register(client)
            ours.append(seconds_for_prefixes(client, dh.hybrid(nothing), prefixes))
    growth = ours[1] / ours[0] * PREFIXES[0] / PREFIXES[1]
    return {"time over stock": ours[0] / stock, "cost a task, many over few": growth}


def many_tasks():
    with connected() as client:
        watch = Stopwatch(register(client), ["_run", "transition"])
        few, many = (seconds_a_task(client, dh.hybrid(nothing), tasks) for tasks in (FEW, MANY))
        watch.stop()
    return {"cost a task, many over few": many / few, "longest call, ms": 1000 * watch.longest}


def unused():
    """Wall times vary by more than the 2% in question, so the plugin's own calls are timed."""
    with connected() as client:
        watch = Stopwatch(register(client), ["_run", "transition", "update_graph", "log_event"])
        seconds = seconds_a_task(client, nothing, FEW) * FEW
        watch.stop()
    return {"share of a plain job's time": watch.total / seconds}


def memory():
    """What the package's own code still holds, once its bounded logs are full."""

    def held_after(jobs):
        for _ in range(jobs):
            seconds_a_task(client, dh.hybrid(nothing), FEW // 10)
        gc.collect()
        ours = tracemalloc.Filter(True, "*dask_hybrid*")
        return sum(trace.size for trace in tracemalloc.take_snapshot().filter_traces([ours]).traces)

    with connected() as client:
        register(client)
        tracemalloc.start()
        first, second = (held_after(2 if QUICK else 22) for _ in range(2))
        tracemalloc.stop()
    return {"MB held": second / 1e6, "held after twice the jobs": second / first}


EmptyTasks = tracked(empty_tasks, ["time over stock"])
ManyTasks = tracked(
    many_tasks, ["cost a task, many over few", "longest call, ms"], "see the figure"
)
ManyPrefixes = tracked(many_prefixes, ["time over stock", "cost a task, many over few"])
Unused = tracked(unused, ["share of a plain job's time"])
Memory = tracked(memory, ["MB held", "held after twice the jobs"], "see the figure")

if __name__ == "__main__":
    main(EmptyTasks, ManyTasks, ManyPrefixes, Unused, Memory)
