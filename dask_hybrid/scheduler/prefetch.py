"""Has each node copy the ``ssdcache::`` files of the tasks that it is about to run.

A reader that becomes ready first waits here. If a node already has its files, that is its home.
Otherwise it is dealt to a node whose short list of coming readers has room, so a faster node is
dealt more. Only then does the policy get it, with that node as its home.
"""

from __future__ import annotations

import asyncio
import heapq
import logging
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from itertools import count
from typing import TYPE_CHECKING, Any

from dask_hybrid.core.graph.files import Read
from dask_hybrid.filecache.prefetch import agent
from dask_hybrid.scheduler.policy.state import PolicyState
from dask_hybrid.scheduler.policy.tasks import Priority, Task, TaskSet
from dask_hybrid.scheduler.policy.workers import WorkerModel
from dask_hybrid.scheduler.rpc import WorkerError, run_on

if TYPE_CHECKING:
    from distributed import Scheduler

logger = logging.getLogger(__name__)

AHEAD, AHEAD_A_SLOT = 48, 4  # readers of one kind that a node copies for
ASKED_AT_ONCE = 512  # files in one question to the nodes
ANSWER_WITHIN = 2.0  # seconds, after which a node is taken to have none of them
FETCH = 0.05  # seconds that a task is thought to lose on a node that lacks its files


@dataclass(eq=False)
class NodePrefetch:
    """Files that one node was told to copy together."""

    name: str
    node: str
    readers: int = 0


@dataclass(eq=False)
class ReadingTask:
    task: Task
    reads: list[Read]
    ready: Callable[[tuple[str, ...]], None]  # hands it to the policy, with its homes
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
        self._lines: dict[TaskSet, ReaderQueue] = {}
        self._mail: dict[str, tuple[dict[str, list[Read]], list[str]]] = {}  # new and ended orders
        self._calls: dict[str | None, asyncio.Task[None]] = {}  # one a node, and one to locate
        self._progress: dict[str, dict[str, int]] = {}
        self._numbers = count()

    def progress(self) -> dict[str, dict[str, int]]:
        """By node: ``files`` asked for, ``files_done`` and ``bytes_done``."""
        return {node: done for node, done in self._progress.items() if node in self.state.places}

    def add(self, task: Task, reads: list[Read], ready: Callable[[tuple[str, ...]], None]) -> None:
        reader = self.readers[task] = ReadingTask(task, reads, ready)
        heapq.heappush(self._unlocated, (task.priority, next(self._numbers), reader))

    def remove(self, task: Task) -> None:
        reader = self.readers.pop(task, None)
        if reader is None or (order := reader.order) is None:
            return
        if line := self._lines.get(task.task_set):
            line.dealt[order.node] -= 1
        order.readers -= 1
        if not order.readers:
            self._mail.setdefault(order.node, ({}, []))[1].append(order.name)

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
        if len(nodes) == 1:
            self._line_up([(reader, ()) for reader in self._next_unlocated()])
        elif nodes and self._unlocated and None not in self._calls:
            self._calls[None] = asyncio.create_task(self._locate(nodes))
        for task_set, line in list(self._lines.items()):
            if not task_set.left:
                del self._lines[task_set]
            elif line.waiting:
                self._deal(task_set, line, nodes)
        for node in self._mail.keys() - self._calls.keys():
            mail = self._mail.pop(node)
            if node in nodes:
                self._calls[node] = asyncio.create_task(self._post(nodes[node], mail))
        if len(nodes) == 1 and self._unlocated:
            self._wake()

    def close(self) -> None:
        """Withdraw all orders. The readers are the gate's to release."""
        for task in list(self.readers):
            self.remove(task)
        self._unlocated.clear()
        self._lines.clear()
        self._wake = self.advance
        self.advance()

    def _next_unlocated(self) -> list[ReadingTask]:
        readers, files = [], 0
        while self._unlocated and files < ASKED_AT_ONCE:
            reader = heapq.heappop(self._unlocated)[2]
            files += len(reader.reads)
            readers.append(reader)
        return readers

    async def _locate(self, nodes: dict[str, list[WorkerModel]]) -> None:
        readers = self._next_unlocated()
        # A task's first file stands for all of them.
        firsts = [reader.reads[0] for reader in readers]
        held: dict[str, Any] = {}
        try:
            answers = await asyncio.gather(
                *(self._call(nodes[node], agent.holds, firsts) for node in nodes)
            )
            held = {node: answer for node, answer in zip(nodes, answers, strict=True) if answer}
        finally:
            del self._calls[None]
            self._line_up(
                [(r, tuple(node for node in held if held[node][i])) for i, r in enumerate(readers)]
            )
            self._wake()

    def _line_up(self, located: list[tuple[ReadingTask, tuple[str, ...]]]) -> None:
        for reader, homes in located:
            if self.readers.get(task := reader.task) is not reader:
                continue
            reader.homes = homes
            line = self._lines.get(task.task_set) or self._lines.setdefault(
                task.task_set, ReaderQueue()
            )
            heapq.heappush(line.waiting, (task.priority, next(self._numbers), reader))

    def _deal(
        self, task_set: TaskSet, line: ReaderQueue, nodes: dict[str, list[WorkerModel]]
    ) -> None:
        state, kind = self.state, task_set.kind
        room = {}
        for node, workers in nodes.items():
            able = [w for w in workers if state.suits(kind, w.hardware) and state.allows(kind, w)]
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
            if self.readers.get(reader.task) is not reader:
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
                orders[node] = NodePrefetch(
                    f"{self.scheduler.id}-{id(self)}-{next(self._numbers)}", node
                )
            self._assign(reader, orders[node], line, alone=len(nodes) == 1)
        if line.waiting:
            self._wake()

    def _assign(
        self, reader: ReadingTask, order: NodePrefetch, line: ReaderQueue, alone: bool
    ) -> None:
        reader.order = order
        order.readers += 1
        line.dealt[order.node] += 1
        if len(line.nodes) > 10 * ASKED_AT_ONCE:
            line.nodes.clear()
        line.nodes[reader.reads[0].name] = order.node
        # Files that the node has are ordered too: that checks them ahead, and keeps them.
        self._mail.setdefault(order.node, ({}, []))[0].setdefault(order.name, []).extend(
            reader.reads
        )
        reader.homes = () if alone else tuple({order.node, *reader.homes})
        reader.ready(reader.homes)

    async def _post(self, workers: list[WorkerModel], mail: tuple[Any, ...]) -> None:
        node = workers[0].node
        try:
            if progress := await self._call(workers, agent.copy, *mail):
                self._progress = self.progress() | {node: progress}
        finally:
            del self._calls[node]
            if node in self._mail:
                self._wake()

    async def _call(self, workers: list[WorkerModel], function: Any, *args: Any) -> Any:
        """Run on the node's agent; None if that fails, as tasks read their files regardless."""
        # The longest-serving worker stays the agent, and so hears of the end of its orders.
        address = workers[0].address
        try:
            async with asyncio.timeout(ANSWER_WITHIN if function is agent.holds else 60):
                return await run_on(self.scheduler, address, function, *args)
        except (OSError, WorkerError) as error:
            logger.info("Worker %s did not answer about its cache: %r", address, error)
            return None
