"""Has each node copy the ``ssdcache::`` files of the tasks that it is about to run.

A reader that becomes ready first waits here. If a node already has its files, that is its home.
Otherwise it is dealt to a node whose short list of coming readers has room, so a faster node is
dealt more. The policy gets it, with that node as its home, once the node has taken the order:
its files are then checked after it became ready, and not for an earlier job.
"""

from __future__ import annotations

import asyncio
import heapq
import logging
import uuid
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from itertools import chain, count
from typing import TYPE_CHECKING, Any

from distributed import Status

from dask_hybrid.core.graph.files import Read
from dask_hybrid.filecache.prefetch import Prefetch, announce, are_cached
from dask_hybrid.scheduler.policy.cluster import PolicyState, WorkerModel
from dask_hybrid.scheduler.policy.work import Priority, Task, TaskSet
from dask_hybrid.scheduler.workers import WorkerError, run_on

if TYPE_CHECKING:
    from distributed import Scheduler, Worker

logger = logging.getLogger(__name__)

AHEAD, AHEAD_A_SLOT = 48, 4  # readers of one kind that a node copies for
ASKED_AT_ONCE = 512  # files in one question to the nodes
ANSWER_WITHIN = 2.0  # seconds, after which tasks go ahead without a node's answer
FETCH = 0.05  # seconds that a task is thought to lose on a node that lacks its files
AGENT = "hybrid-prefetch"  # the name of `_Agent` among a worker's plugins


@dataclass(eq=False)
class NodePrefetch:
    """Files that one node was told to copy together.

    It vouches for their checks until it ends. So its `agent`, the node's worker that took it, must
    hear of that end, even if it has been paused since.
    """

    agent: WorkerModel
    name: str = field(default_factory=lambda: uuid.uuid4().hex)
    readers: int = 0  # unfinished
    unposted: list[ReadingTask] = field(default_factory=list)


@dataclass(eq=False)
class ReadingTask:
    task: Task
    reads: list[Read]
    ready: Callable[[tuple[str, ...]], None]  # hands it to the policy, with its homes
    is_repeat: bool  # its files were counted in an earlier attempt
    homes: tuple[str, ...] = ()
    order: NodePrefetch | None = None


@dataclass
class ReaderQueue:
    """One task set's readers."""

    waiting: list[tuple[Priority, int, ReadingTask]] = field(default_factory=list)
    dealt: Counter[str] = field(default_factory=Counter)  # unfinished, by node
    nodes: dict[Hashable, str] = field(default_factory=dict)  # where each file was sent


class FilePrefetcher:
    def __init__(self, scheduler: Scheduler, state: PolicyState, wake: Callable[[], None]) -> None:
        self.scheduler = scheduler
        self.state = state
        self.readers: dict[Task, ReadingTask] = {}
        self._wake = wake
        self._unlocated: list[tuple[Priority, int, ReadingTask]] = []
        self._lines: dict[TaskSet, ReaderQueue] = defaultdict(ReaderQueue)
        # Each agent's new and ended orders.
        self._mail: dict[WorkerModel, tuple[list[NodePrefetch], list[str]]] = {}
        self._calls: dict[WorkerModel | None, asyncio.Task[None]] = {}  # None's is to locate
        self._progress: dict[str, dict[str, int]] = {}
        self._numbers = count()

    def progress(self) -> dict[str, dict[str, int]]:
        """By node: ``files`` asked for, ``files_done`` and ``bytes_done``."""
        return {node: done for node, done in self._progress.items() if node in self.state.places}

    def add(self, reader: ReadingTask) -> None:
        self.readers[reader.task] = reader
        heapq.heappush(self._unlocated, (reader.task.priority, next(self._numbers), reader))

    def remove(self, task: Task) -> None:
        reader = self.readers.pop(task, None)
        if reader is None or (order := reader.order) is None:
            return
        if line := self._lines.get(task.task_set):
            line.dealt[order.agent.node] -= 1
        order.readers -= 1
        if not order.readers:
            self._mail.setdefault(order.agent, ([], []))[1].append(order.name)

    def transfer(self, task: Task, worker: WorkerModel) -> float:
        reader = self.readers.get(task)
        at_home = not reader or not reader.homes or worker.node in reader.homes
        return 0.0 if at_home else FETCH

    def advance(self) -> None:
        if not (self.readers or self._lines or self._mail or self._unlocated):
            return
        nodes: dict[str, list[WorkerModel]] = {}
        for worker in self.state.workers.values():
            nodes.setdefault(worker.node, []).append(worker)
        if nodes and self._unlocated and None not in self._calls:
            self._calls[None] = asyncio.create_task(self._locate(nodes))
        for task_set, line in list(self._lines.items()):
            if not task_set.left:
                del self._lines[task_set]
            elif line.waiting:
                self._deal(task_set, line, nodes)
        for agent in self._mail.keys() - self._calls.keys():
            self._calls[agent] = asyncio.create_task(self._post(agent, *self._mail.pop(agent)))

    def close(self) -> None:
        """Withdraw all orders. The readers are the gate's to release."""
        for task in list(self.readers):
            self.remove(task)
        self._unlocated.clear()
        self._lines.clear()
        self._wake = self.advance
        self.advance()

    async def _locate(self, nodes: dict[str, list[WorkerModel]]) -> None:
        """Find the homes of the next readers, and line them up to be dealt."""
        readers, files = [], 0
        while self._unlocated and files < ASKED_AT_ONCE:
            readers.append(heapq.heappop(self._unlocated)[2])
            files += len(readers[-1].reads)
        # A task's first file stands for all of them.
        firsts = [reader.reads[0] for reader in readers]
        held: dict[str, Any] = {}
        try:
            if len(nodes) > 1:
                questions = (self._call(workers[0], _holds, firsts) for workers in nodes.values())
                held = dict(zip(nodes, await asyncio.gather(*questions), strict=True))
        finally:
            del self._calls[None]
            for i, reader in enumerate(readers):
                if (task := reader.task) in self.readers:
                    reader.homes = tuple(node for node, has in held.items() if has and has[i])
                    waiting = self._lines[task.task_set].waiting
                    heapq.heappush(waiting, (task.priority, next(self._numbers), reader))
            self._wake()

    def _deal(
        self, task_set: TaskSet, line: ReaderQueue, nodes: dict[str, list[WorkerModel]]
    ) -> None:
        state, kind = self.state, task_set.kind
        room = {}
        for node, workers in nodes.items():
            able = [w for w in workers if state.can_run_on(kind, w)]
            if able:
                room[node] = AHEAD + AHEAD_A_SLOT * sum(worker.threads for worker in able)
        # Wait for a fair gap, so that orders are few and large.
        if room and all(line.dealt[node] > 0.75 * most for node, most in room.items()):
            return
        orders: dict[str, NodePrefetch] = {}
        for _ in range(min(len(line.waiting), ASKED_AT_ONCE)):
            emptiest = min(room, key=lambda node: line.dealt[node] / room[node], default=None)
            if emptiest is not None and line.dealt[emptiest] >= room[emptiest]:
                return
            reader = heapq.heappop(line.waiting)[2]
            if reader.task not in self.readers:
                continue
            if emptiest is None:
                reader.ready(())  # nobody can run it, which the policy will report
                continue
            holders = [
                n for n in (*reader.homes, line.nodes.get(reader.reads[0].name)) if n in room
            ]
            node = min(holders, key=line.dealt.__getitem__, default=emptiest)  # type: ignore[arg-type]
            assert node is not None
            if node not in orders:
                orders[node] = NodePrefetch(nodes[node][0])
                self._mail.setdefault(orders[node].agent, ([], []))[0].append(orders[node])
            self._assign(reader, orders[node], line, alone=len(nodes) == 1)
        if line.waiting:
            self._wake()

    def _assign(
        self, reader: ReadingTask, order: NodePrefetch, line: ReaderQueue, alone: bool
    ) -> None:
        reader.order = order
        order.readers += 1
        line.dealt[order.agent.node] += 1
        if len(line.nodes) > 10 * ASKED_AT_ONCE:
            line.nodes.clear()
        line.nodes[reader.reads[0].name] = order.agent.node
        # Files that the node has are ordered too: that checks them ahead, and keeps them.
        order.unposted.append(reader)
        reader.homes = () if alone else tuple({order.agent.node, *reader.homes})

    async def _post(self, agent: WorkerModel, new: list[NodePrefetch], ended: list[str]) -> None:
        orders = {o.name: [read for reader in o.unposted for read in reader.reads] for o in new}
        repeats = sum(len(reader.reads) for o in new for reader in o.unposted if reader.is_repeat)
        try:
            if progress := await self._call(agent, _copy, orders, ended, repeats):
                self._progress = self.progress() | {agent.node: progress}
        finally:
            del self._calls[agent]
            for order in new:
                for reader in order.unposted:
                    if reader.task in self.readers:
                        reader.ready(reader.homes)
                order.unposted.clear()
            if new or agent in self._mail:
                self._wake()

    async def _call(self, worker: WorkerModel, function: Any, *args: Any) -> Any:
        """Run on `worker`; None if that fails, as tasks read their files regardless."""
        if (address := worker.address) not in self.scheduler.workers:
            return None
        try:
            async with asyncio.timeout(ANSWER_WITHIN):
                # The call goes on, as a busy worker too must hear of the end of its orders.
                return await asyncio.shield(run_on(self.scheduler, address, function, *args))
        except (OSError, WorkerError) as error:
            logger.info("Worker %s did not answer about its cache: %r", address, error)
            return None


async def _holds(reads: list[Read]) -> list[bool]:
    return await asyncio.to_thread(are_cached, reads)


@dataclass
class _Agent:
    """A worker's orders. As its plugin, it ends them when the worker closes."""

    orders: dict[str, list[Prefetch]] = field(default_factory=dict)
    past: Counter[str] = field(default_factory=Counter)  # the totals of those that have ended
    overtaken: set[str] = field(default_factory=set)  # those whose end came before they did

    def end(self, name: str) -> None:
        if name not in self.orders:
            self.overtaken.add(name)
        for handle in self.orders.pop(name, ()):
            _, total, copied, _ = handle.progress()
            self.past.update(files_done=total, files=total, bytes_done=copied)
            handle.cancel()

    def teardown(self, worker: Worker) -> None:
        for name in list(self.orders):
            self.end(name)


async def _copy(
    orders: dict[str, list[Read]], ended: list[str], repeats: int, dask_worker: Any
) -> dict[str, int] | None:
    """Start `orders`, give up the `ended` ones, and tell how far all have come.

    Of the files in `orders`, `repeats` have been counted before.
    """
    if dask_worker.status in (Status.closing, Status.closed):
        return None
    agent = dask_worker.plugins.setdefault(AGENT, _Agent())
    orders = {name: reads for name, reads in orders.items() if name not in agent.overtaken}
    agent.orders |= {name: [] for name in orders}
    for name, reads in orders.items():
        for handle in await asyncio.to_thread(announce, reads):
            if name in agent.orders:
                agent.orders[name].append(handle)
            else:  # it was slow, and has been given up meanwhile
                handle.cancel()
    for name in ended:
        agent.end(name)
    agent.past.subtract(files_done=repeats, files=repeats)
    totals = agent.past.copy()
    for handle in chain.from_iterable(agent.orders.values()):
        done, total, copied, _ = handle.progress()
        totals.update(files_done=done, files=total, bytes_done=copied)
    return {name: max(totals[name], 0) for name in ("files_done", "files", "bytes_done")}
