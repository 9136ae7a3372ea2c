"""Functions for the cluster tests. Each result says which body ran, and in which pool."""

import time

from distributed import Event, get_worker

import dask_hybrid as dh
from tests.clusters import pool_here, until


def timed(name="work", cpu=0.0, gpu=0.0):
    """A hybrid function that takes that long in each pool, and returns the pool."""

    def body(pool, seconds):
        def run(*args):
            assert pool_here() == pool, f"the {pool} body ran in the other pool"
            time.sleep(seconds)
            return pool

        run.__name__ = run.__qualname__ = name
        return run

    return dh.hybrid(cpu=None if cpu is None else body("cpu", cpu), gpu=body("gpu", gpu))


def wait_for(event, *args):
    Event(event).wait()
    return pool_here()


def address(*args):
    return get_worker().address


blocked = dh.hybrid(wait_for)
where = dh.hybrid(address)


def states(c, futures):
    return [getattr(c.scheduler.tasks.get(future.key), "state", None) for future in futures]


async def settled(c, futures, processing):
    """Wait until that many of `futures` are on workers and the others are held."""
    expected = ["no-worker"] * (len(futures) - processing) + ["processing"] * processing
    await until(lambda: sorted(states(c, futures), key=str) == expected)


def restrictions(ts):
    return (
        ts.worker_restrictions or None,
        ts.host_restrictions or None,
        ts.resource_restrictions or None,
        bool(ts.loose_restrictions),
    )


UNRESTRICTED = None, None, None, False
