"""A real scheduler, workers and client in the test's own process, on loopback."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field

import dask.config
from distributed import Client, Scheduler, Worker, get_worker

import dask_hybrid as dh

LOCAL = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}


@dataclass
class Cluster:
    scheduler: Scheduler
    stack: AsyncExitStack
    client: Client = None
    cpus: list = field(default_factory=list)
    gpus: list = field(default_factory=list)

    @property
    def plugin(self):
        return self.scheduler.plugins.get("hybrid")

    async def add(self, pool, nthreads=1, resources=None, **options):
        resources = {**({"GPU": 1} if pool == "gpu" else {}), **(resources or {})}
        worker = Worker(
            self.scheduler.address, nthreads=nthreads, resources=resources, **LOCAL, **options
        )
        (self.gpus if pool == "gpu" else self.cpus).append(worker)
        await self.stack.enter_async_context(worker)
        # It says that it runs in a message of its own, and gets no task until that has come.
        await until(lambda: any(ws.address == worker.address for ws in self.scheduler.running))
        return worker

    async def connect(self):
        # A running task's Event would pick up a new default client before it has connected.
        first = self.client is None
        client = Client(self.scheduler.address, asynchronous=True, set_as_default=first)
        return await self.stack.enter_async_context(client)


@asynccontextmanager
async def cluster(cpus=2, gpus=1, *, nthreads=1, plugin=True, emulate=True, config=None):
    """A validating cluster. `plugin` is True, False, or the HybridScheduler to register.

    On leaving, the plugin must not have failed and its state must match the scheduler's.
    """
    settings = {
        "hybrid.emulate-gpu": emulate,
        "distributed.worker.profile.enabled": False,
        "distributed.worker.validate": True,
        "distributed.worker.memory.pause": False,
        "distributed.worker.memory.spill": False,
        **(config or {}),
    }
    async with AsyncExitStack() as stack:
        stack.enter_context(dask.config.set(settings))
        scheduler = Scheduler(dashboard=False, validate=True, **LOCAL)
        made = Cluster(await stack.enter_async_context(scheduler), stack)
        for pool in ["cpu"] * cpus + ["gpu"] * gpus:
            await made.add(pool, nthreads)
        made.client = await made.connect()
        if plugin:
            await made.client.register_plugin(dh.HybridScheduler() if plugin is True else plugin)
        yield made
        scheduler.validate_state()
        if made.plugin is not None:
            made.plugin.validate()


async def until(condition, timeout=30):
    """Wait for a state that no event announces."""
    async with asyncio.timeout(timeout):
        while not condition():
            await asyncio.sleep(0.005)


def pool_here():
    """The pool that the worker running this task advertises."""
    return "gpu" if "GPU" in get_worker().state.total_resources else "cpu"
