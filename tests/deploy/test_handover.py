"""A job's end. Its workers run in the test's process, and the test tells it the time."""

import asyncio

import pytest
from distributed import Event
from distributed.core import Status

from dask_hybrid.cli import worker
from dask_hybrid.deploy.retirement import TOPIC
from tests.clusters import cluster, until
from tests.deploy.processes import worker_name


class AsNanny:
    connection_args = {}  # noqa: RUF012

    def __init__(self, worker):
        self.worker = worker
        self.worker_address, self.scheduler_addr = worker.address, worker.scheduler.address

    @property
    def status(self):
        return Status.closed if self.worker.status == Status.closed else Status.running


@pytest.fixture
def expire(monkeypatch):
    """Starts the end of a job that has 400 s left, of which it needs 1000 to hand over."""
    monkeypatch.setattr(worker, "time", lambda: 9600)
    monkeypatch.setattr(worker, "RETRY", 0.01)
    monkeypatch.setattr(worker, "_end_of_job", lambda started, walltime: 10_000)
    tasks = []

    def start(*workers):
        nannies = [AsNanny(worker) for worker in workers]
        tasks.append(asyncio.create_task(worker._hand_over_in_time(nannies, "a-job", 10_000, 1000)))

    yield start
    for task in tasks:
        task.cancel()


def blocked():
    Event("go").wait()
    return worker_name()


async def test_a_running_task_finishes_and_is_not_run_again(expire):
    async with cluster(cpus=2, gpus=1) as made:
        staying, *leaving = *made.cpus, *made.gpus
        future = made.client.submit(blocked, workers=[leaving[0].address], allow_other_workers=True)
        await until(lambda: leaving[0].state.executing_count)
        expire(*leaving)
        await until(lambda: len(made.scheduler.running) == 1)
        assert [message["job"] for _, message in made.scheduler.get_events(TOPIC)] == ["a-job"]
        await Event("go").set()
        await until(lambda: list(made.scheduler.workers) == [staying.address])
        assert await future == leaving[0].name
        assert staying.state.executed_count == 0


async def test_the_last_job_keeps_its_results_until_a_successor_comes(expire):
    async with cluster(cpus=1, gpus=1) as made:
        data = await made.client.scatter(["a", "b"])
        expire(*made.cpus, *made.gpus)
        events = made.scheduler.get_events
        await until(lambda: any(event.get("could-not-retire") for _, event in events("all")))
        successor = await made.add("cpu")
        await until(lambda: list(made.scheduler.workers) == [successor.address])
        assert await made.client.gather(data) == ["a", "b"]


def test_slurm_knows_best_when_the_job_ends(monkeypatch):
    assert worker._end_of_job(1000, 600) == 1600
    monkeypatch.setenv("SLURM_JOB_END_TIME", "1500")
    assert worker._end_of_job(1000, 600) == worker._end_of_job(1000, None) == 1500
