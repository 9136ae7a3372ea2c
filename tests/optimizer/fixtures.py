import logging
import threading
from collections import Counter

import dask
import pytest
from distributed import Client, LocalCluster

from dask_hybrid.core import display
from dask_hybrid.optimizer.pipeline import measurement


@pytest.fixture
def calls(monkeypatch):
    """How often each of the steps in `steps.py` has run.

    It also makes Dask run in this thread, and has profiles go by the costs that steps report.
    """
    display._warned.clear()
    counts, clock = Counter(), threading.local()

    def now():
        return getattr(clock, "seconds", 0.0)

    def emit(record):
        counts.update([record.msg])
        clock.seconds = now() + getattr(record, "seconds", 0.0)

    monkeypatch.setattr(measurement, "clock", now)
    handler = logging.Handler()
    handler.emit = emit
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
