import logging
from collections import Counter

import dask
import pytest
from distributed import Client, LocalCluster

from dask_hybrid.optimizer.resultcache import cache


@pytest.fixture
def calls():
    """How often each of the steps in `steps.py` has run. It also makes Dask run in this thread."""
    cache._warned.clear()
    counts = Counter()
    handler = logging.Handler()
    handler.emit = lambda record: counts.update([record.msg])
    log = logging.getLogger("calls")
    log.setLevel(logging.INFO)
    log.propagate = False
    log.addHandler(handler)
    # A loaded machine must not run out of budget.
    with dask.config.set({"scheduler": "sync", "hybrid.optimizer.profile-budget": "30s"}):
        yield counts
    log.removeHandler(handler)


@pytest.fixture
def auto():
    """The optimizer may choose cache points."""
    with dask.config.set({"hybrid.optimizer.cache": "auto"}):
        yield


@pytest.fixture
def unmeasured(calls):
    """Nothing is profiled, so only steps with ``cache=True`` are cached, on any machine."""
    with dask.config.set({"hybrid.optimizer.profile-budget": 0}):
        yield


@pytest.fixture
def client(calls):
    """A blocking client of two workers in this process. Worker 1 has a "LICENSE" resource."""
    settings = {"distributed.worker.profile.enabled": False}
    options = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}
    with (
        dask.config.set(settings),
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            processes=False,
            scheduler_kwargs={"dashboard": False},
            **options,
        ) as it,
        Client(it) as client,
    ):
        client.sync(it.workers[1].set_resources, LICENSE=1)
        yield client
