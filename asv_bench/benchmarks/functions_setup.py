"""A 1 s setup and 200 short tasks on worker processes, against a hand-written worker plugin.

Devices are emulated: loading and the tasks sleep. Each time runs from before the load to the last
result. "Cold" is a function that the scheduler has never seen; "warm" is the same one again, after
its models were released.
"""

import logging
import time
from collections import Counter
from statistics import median

import dask
from distributed import Client, Nanny, Scheduler, SpecCluster, WorkerPlugin, get_worker

import dask_hybrid as dh

from .emulated import LOOPBACK, SETTINGS, pool
from .figures import main, tracked
from .scale import QUICK

LOADING, TASKS, CPUS, REPEATS = (0.1, 20, 1, 1) if QUICK else (1.0, 200, 4, 3)
SECONDS = {"GPU 5x": {"cpu": 0.05, "gpu": 0.01}, "GPU 40x": {"cpu": 0.2, "gpu": 0.005}}


def load(device):
    time.sleep(LOADING)
    return time.time_ns()  # tells one load from another


def predict(model, i, seconds):
    time.sleep(seconds[pool()])
    return get_worker().address, model


class Loader(WorkerPlugin):
    name = "loader"

    def setup(self, worker):
        self.model = load("cpu")


def predict_by_hand(i, seconds):
    return predict(get_worker().plugins["loader"].model, i, seconds)


def import_everything():
    """Running this on the workers keeps imports out of the first timing."""
    dh.hybrid(pool)


def run(client, function, seconds, plugin=None):
    """Seconds for the job, and the most loads that one process made."""
    start = time.perf_counter()
    if plugin:
        client.register_plugin(plugin)
    results = client.gather(client.map(function, range(TASKS), seconds=seconds, pure=False))
    elapsed = time.perf_counter() - start
    return elapsed, max(Counter(worker for worker, _ in set(results)).values())


def compare(client, seconds):
    stock, _ = run(client, predict_by_hand, seconds, Loader())
    client.unregister_worker_plugin("loader")
    client.register_plugin(dh.HybridScheduler())
    function, figures = dh.hybrid(predict, setup=load), {}
    for start in ("cold", "warm"):
        figures[start] = run(client, function, seconds)
        function.release()
    client.unregister_scheduler_plugin("hybrid")
    time.sleep(0.3)  # until it has noticed, or the next one would inherit what it learned
    return {start: (elapsed / stock, loads) for start, (elapsed, loads) in figures.items()}


def loading():
    logging.disable(logging.WARNING)
    common = {"nthreads": 1, "host": "127.0.0.1", "silence_logs": logging.ERROR}
    workers = {
        i: {"cls": Nanny, "options": common | {"resources": resources}}
        for i, resources in enumerate([{}] * CPUS + [{"GPU": 1}])
    }
    figures, loads = {}, []
    with (
        dask.config.set(SETTINGS),
        SpecCluster(workers, {"cls": Scheduler, "options": LOOPBACK}) as cluster,
        Client(cluster) as client,
    ):
        client.run(import_everything)
        for name, seconds in SECONDS.items():
            rounds = [compare(client, seconds) for _ in range(REPEATS)]
            for start in ("cold", "warm"):
                figures[f"{name}, {start}: time over stock"] = median(r[start][0] for r in rounds)
                loads += [r[start][1] for r in rounds]
    return figures | {"most loads in one process": max(loads)}


NAMES = [f"{name}, {start}: time over stock" for name in SECONDS for start in ("cold", "warm")]
Loading = tracked(loading, [*NAMES, "most loads in one process"])

if __name__ == "__main__":
    main(Loading)
