"""Hybrid functions for the tests to watch."""

import time
from contextlib import asynccontextmanager

from distributed import Event

import dask_hybrid as dh
from tests.clusters import until

SCRIPT = "x<script>window.ran=1</script><img src=x onerror='window.ran=1'>"


def timed(name, cpu, gpu):
    def body(seconds):
        def run(x):
            time.sleep(seconds)
            return x

        run.__name__ = run.__qualname__ = name
        return run

    return dh.hybrid(cpu=body(cpu), gpu=body(gpu))


def replace_durations(made, **seconds):
    """Make the plugin forget what it measured, and learn these `seconds` for each pool instead."""
    durations = made.plugin.manager.policy.state.durations
    for signature, curves in list(durations.curves.items()):
        nbytes = durations.typical_size(signature)
        for hardware in list(curves):
            curves[hardware].points.clear()
            durations.record(signature, hardware, nbytes, seconds[hardware.pool])


@dh.hybrid
def blocked(x, event="go"):
    Event(event).wait()
    return x


@asynccontextmanager
async def backlog(made, tasks=30, **options):
    """Futures, of which the first occupy every slot and the rest are held until leaving."""
    futures = made.client.map(blocked, range(tasks), **options)
    workers = made.cpus + made.gpus
    await until(lambda: made.scheduler.unrunnable and all(w.state.executing for w in workers))
    try:
        yield futures
    finally:
        await Event("go", made.client).set()
    await made.client.gather(futures)
