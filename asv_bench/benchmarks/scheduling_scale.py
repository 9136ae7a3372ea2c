"""What the plugin costs when tasks do nothing, on a scheduler with two worker processes."""

import gc
import logging
import time
import tracemalloc
from collections import Counter
from contextlib import contextmanager
from statistics import median
from threading import get_ident

import dask
from distributed import Client, Nanny, Scheduler, SpecCluster, wait

import dask_hybrid as dh

from .emulated import LOOPBACK, SETTINGS
from .figures import main, tracked
from .scale import QUICK

FEW, MANY = (200, 400) if QUICK else (10_000, 100_000)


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
    stock, ours = [], []
    with connected() as client:
        for _ in range(1 if QUICK else 3):
            stock.append(seconds_a_task(client, nothing, FEW))
            register(client)
            ours.append(seconds_a_task(client, dh.hybrid(nothing), FEW))
            client.unregister_scheduler_plugin("hybrid")
    return {"time over stock": median(ours) / median(stock)}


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
Unused = tracked(unused, ["share of a plain job's time"])
Memory = tracked(memory, ["MB held", "held after twice the jobs"], "see the figure")

if __name__ == "__main__":
    main(EmptyTasks, ManyTasks, Unused, Memory)
