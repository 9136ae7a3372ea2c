"""Random graphs and random mishaps on a validating scheduler."""

import asyncio
import random
import time
from collections import Counter

import dask
import pytest
from distributed import Reschedule, Status, secede

import dask_hybrid as dh
from tests.clusters import cluster, pool_here, until

STEPS = 30
calls = Counter()


def is_first(tag):
    """A function of its own, as a body is pickled by value and would count in a copy."""
    calls[tag] += 1
    return calls[tag] == 1


def body(name, pool=None):
    def run(tag, quirk, seconds, *inputs):
        assert pool in (None, pool_here()), f"the {pool} body ran in the other pool"
        first = is_first(tag)
        if quirk == "secedes":
            secede()
        time.sleep(seconds)
        if quirk == "fails" or (quirk == "flaky" and first):
            raise OSError(quirk)
        if quirk == "reschedules" and first:
            raise Reschedule
        return 1 + sum(inputs)

    run.__name__ = run.__qualname__ = name
    return run


FUNCTIONS = [
    body("plain"),
    dh.hybrid(body("either")),
    dh.hybrid(cpu=body("both", "cpu"), gpu=body("both", "gpu")),
    *(dh.step(dh.hybrid(body(name))) for name in ("pure", "safe", "tidy")),
    dh.hybrid(cpu=None, gpu=body("only", "gpu")),
]
QUIRKS = [None] * 40 + ["fails", "flaky", "flaky", "reschedules", "secedes", "secedes"]


class Chaos:
    def __init__(self, c, seed):
        self.c, self.random = c, random.Random(seed)
        self.unregisters = seed % 3 == 2
        self.clients = [c.client]
        self.plugins = [c.plugin]
        self.nodes = []  # delayed values, each with its result, or None if it must fail
        self.futures = []  # likewise

    def workers(self):
        return [w for w in self.c.cpus + self.c.gpus if w.status in (Status.running, Status.paused)]

    def step(self, inputs):
        pick = self.random.choice
        quirk, results = pick(QUIRKS), [result for _, result in inputs]
        fails = quirk == "fails" or None in results
        arguments = self.random.random(), quirk, pick([0, 0, 0.002, 0.03]), *(x for x, _ in inputs)
        # Without the plugin, a function that has no CPU body fails wherever Dask puts it.
        return (
            pick(FUNCTIONS[:-1] if self.unregisters else FUNCTIONS),
            arguments,
            None if fails else 1 + sum(results),
        )

    def some(self, things, most):
        return self.random.sample(things, min(len(things), self.random.randint(0, most)))

    async def compute(self):
        for _ in range(self.random.randint(1, 25)):
            function, arguments, result = self.step(self.some(self.nodes[-30:], 2))
            key = f"{function.__name__}-{len(self.nodes)}"
            self.nodes.append((dask.delayed(function)(*arguments, dask_key_name=key), result))
        client = self.random.choice(self.clients)
        wanted = [self.nodes[-1], *self.some(self.nodes[-40:-1], 10)]
        futures = client.compute([node for node, _ in wanted], retries=2)
        self.futures += zip(futures, [result for _, result in wanted], strict=True)

    async def submit(self):
        client = self.random.choice(self.clients)
        for _ in range(self.random.randint(1, 8)):
            own = [pair for pair in self.futures if pair[0].client is client]
            function, arguments, result = self.step(self.some(own, 2))
            options = {"priority": self.random.randint(-1, 1), "retries": 2}
            if function is FUNCTIONS[1] and (workers := self.some(self.workers(), 2)):
                options |= {"workers": [w.address for w in workers], "allow_other_workers": True}
            self.futures.append((client.submit(function, *arguments, **options), result))

    async def release(self):
        self.random.shuffle(self.futures)
        del self.futures[:8]

    async def cancel(self):
        """Only fresh tasks: cancelling one with dependents trips an assertion in Dask itself."""
        steps = [self.step([]) for _ in range(8)]
        futures = [self.c.client.submit(function, *arguments) for function, arguments, _ in steps]
        await asyncio.sleep(0.01)
        await self.c.client.cancel(futures)

    async def disconnect(self):
        if len(self.clients) == 1:
            return
        client = self.clients.pop()
        self.futures = [pair for pair in self.futures if pair[0].client is not client]
        await client.close()

    async def join(self):
        await self.c.add(self.random.choice(["cpu", "gpu"]), self.random.randint(1, 2))

    async def die(self):
        for worker in self.some(self.workers(), 1):
            await worker.close()

    async def pause(self):
        for worker in self.some(self.workers(), 2):
            worker.status = Status.paused if worker.status == Status.running else Status.running

    async def register(self):
        if self.unregisters and self.c.plugin is not None:
            await self.c.client.unregister_scheduler_plugin("hybrid")
        else:
            await self.c.client.register_plugin(dh.HybridScheduler())
            self.plugins.append(self.c.plugin)

    async def run(self):
        self.clients += [await self.c.connect() for _ in range(2)]
        mishaps = [self.release, self.cancel, self.disconnect, self.join, self.die, self.pause]
        for _ in range(STEPS):
            await self.random.choice([self.compute, self.submit] * 3 + [*mishaps, self.register])()
            await asyncio.sleep(self.random.choice([0, 0.002, 0.02]))
            if self.c.plugin is not None:
                self.c.plugin.validate()


@pytest.mark.filterwarnings("ignore:Scheduler already contains a plugin", "ignore:.*are waiting")
@pytest.mark.parametrize("seed", range(3))
async def test_no_task_is_lost_or_stuck_whatever_happens(seed):
    calls.clear()
    settings = {"distributed.scheduler.allowed-failures": 100, "hybrid.gpu.on-error": "raise"}
    async with cluster(2, 1, config=settings) as c:
        chaos = Chaos(c, seed)
        await chaos.run()
        for worker in chaos.workers():
            worker.status = Status.running
        await c.add("gpu")
        await until(lambda: all(future.done() for future, _ in chaos.futures))
        for future, result in chaos.futures:
            if result is None:
                with pytest.raises(OSError, match="fails"):
                    await future
            else:
                assert await future == result
        assert [plugin.failure for plugin in chaos.plugins if plugin.failure] == []
