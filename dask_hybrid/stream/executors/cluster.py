"""Running legs on a Dask cluster."""

from __future__ import annotations

import asyncio
import logging
import pickle
import uuid
from collections import defaultdict
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic, perf_counter
from typing import Any, TypeVar

from dask.delayed import Delayed
from dask.utils import key_split
from distributed import Client, Scheduler
from distributed.comm import get_address_host

from dask_hybrid._compat import GraphNode
from dask_hybrid.devices.current import is_gpu_resource
from dask_hybrid.functions.find import hybrids_in
from dask_hybrid.graph.reading import rewired
from dask_hybrid.stream.executors.shipping import Shipped
from dask_hybrid.stream.sources.readahead import Reads, copy_ahead
from dask_hybrid.stream.stages.blocks import TRANSFER, Key, Load
from dask_hybrid.stream.stages.stage import PipelineStage

logger = logging.getLogger(__name__)

T = TypeVar("T")
_HEAVY = 200_000  # bytes of pickled steps that are better sent once
_STALE = 1.0  # seconds after which to ask again which workers there are
_DETOUR_AFTER = 2.0  # seconds after which to fetch through the scheduler as well
_ADAPTIVE_MOST = 1024
_CLOSED = "The stream's Dask client was closed. state_dict() still has its place."
_copying: dict[str, Callable[[], None]] = {}  # on a worker


@dataclass
class _Stage:
    function: Shipped
    name: str
    placement: dict[str, Any]
    held: list[Any]  # the future of a heavy leg


class ClusterExecutor:
    apart = True

    def __init__(self, client: Client) -> None:
        self.client = client
        self.speed = 0.5e9
        self._loop = client.loop.asyncio_loop  # type: ignore[union-attr]
        self._nodes: list[list[str]] = []  # for each CPU worker, those of its host
        self._steered = False
        self._threads, self._asked = 1, monotonic()
        self._placement: dict[str, Any] = {}
        self._direct = client.direct_to_workers
        self._on_loop(self._look()).result()

    def _on_loop(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        if self.client.status not in ("running", "connecting"):
            coroutine.close()
            raise RuntimeError(_CLOSED)
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    async def _look(self) -> None:
        workers = (await self.client.scheduler.identity(n_workers=-1))["workers"]  # type: ignore[union-attr]
        hosts: defaultdict[str, list[str]] = defaultdict(list)
        for address, about in sorted(workers.items()):
            if not any(is_gpu_resource(name) and n for name, n in about["resources"].items()):
                hosts[get_address_host(address)].append(address)
        self._nodes = [addresses for addresses in hosts.values() for _ in addresses]
        self._steered = bool(hosts) and (len(hosts) > 1 or len(self._nodes) < len(workers))
        self._hosts = {get_address_host(address): address for address in workers}
        self._threads = max(1, sum(about["nthreads"] for about in workers.values()))
        if self._direct is None:
            # Only then is it sure that this process can reach the workers.
            here = isinstance(getattr(self.client.cluster, "scheduler", None), Scheduler)
            self._direct = here or self._hosts.keys() == {"127.0.0.1"}

    def capacity(self) -> tuple[int, int]:
        if monotonic() - self._asked > _STALE:
            self._asked = monotonic()
            self._on_loop(self._look())
        # An adaptive cluster grows only if it sees more work than it has threads for.
        adaptive = getattr(self.client.cluster, "_adaptive", None) is not None
        return 2 * self._threads, _ADAPTIVE_MOST if adaptive else 2 * self._threads

    def prepare(self, legs: Sequence[PipelineStage], placement: dict[str, Any]) -> list[_Stage]:
        self._placement = placement
        stages = []
        for leg in legs:
            found = {
                each: None for _, op in leg.steps for each in hybrids_in(op.function or op.call)
            }
            function = Shipped(leg, tuple(found))
            names = [op.name.strip("<>").replace("-", "_") for _, op in leg.steps] or ["read"]
            name = "_".join(["stream", *dict.fromkeys([names[0], names[-1]])])
            held = []
            if len(function.pickled or b"") > _HEAVY:
                key = f"stream_steps-{function.token}"
                held.append(
                    self.client.submit(pickle.loads, function.pickled, key=key, **placement)
                )
                function.pickled = None
            stages.append(_Stage(function, name, placement, held))
        return stages

    def submit(self, legs: list[_Stage], load: Load, inputs: Sequence[Any]) -> Future[Load]:
        if self.client.status not in ("running", "connecting"):
            raise RuntimeError(_CLOSED)
        arguments: list[Any] = [load, *inputs]
        for stage in legs:
            placement = stage.placement
            if self._steered and not (placement or stage.function.hybrids or inputs):
                placement = self._cpu_pool(load.parcels[0].ticket.share.piece)
            elif stage.held and not (placement or stage.function.hybrids or inputs) and self._nodes:
                # Dask would run them all where the steps are.
                node = self._nodes[0]
                chosen = node[load.parcels[0].ticket.number % len(node)]
                placement = {"workers": [chosen], "allow_other_workers": True}
            function: Any = stage.function
            if stage is legs[0] and (found := _hybrids_of(load)):
                function = _Carrying(function, found)
            key = f"{stage.name}-{uuid.uuid4().hex}"
            # Without a timeout, Dask runs them in the order submitted.
            future = self.client.submit(
                function, *arguments, *stage.held, key=key, fifo_timeout=0, **placement
            )
            arguments = [future]
        return self._on_loop(self._fetch(arguments))

    def _cpu_pool(self, piece: int) -> dict[str, Any]:
        """A piece goes to the same node in every epoch, since that has its files and results."""
        nodes = self._nodes
        return {"workers": nodes[piece % len(nodes)], "allow_other_workers": True} if nodes else {}

    async def _fetch(self, futures: list[Any]) -> Load:
        future, client = futures.pop(), self.client
        attempts: list[asyncio.Future[Load]] = []
        try:
            await future.exception()  # waits without fetching
            began = perf_counter()
            for direct in (True, False) if self._direct else (False,):
                attempts.append(asyncio.ensure_future(client.gather(future, direct=direct)))
                # A worker that has just died would be tried until the connection times out.
                done, _ = await asyncio.wait(
                    attempts,
                    timeout=_DETOUR_AFTER if direct else None,
                    return_when=asyncio.FIRST_COMPLETED,
                )
                if done:
                    break
            load = done.pop().result()
        finally:
            # Cutting a transfer off would make its worker log an error.
            ended = asyncio.gather(*attempts, return_exceptions=True)
            if not any(attempt.done() for attempt in attempts):
                ended.add_done_callback(lambda _: future.release())
            else:
                future.release()
        seconds = perf_counter() - began
        load = load.fresh()  # A worker in this process hands over its own object.
        load.costs.spend(TRANSFER, seconds)
        if load.nbytes > 1e6:  # Waiting for a busy worker or a lock is not the link's doing.
            self.speed = max(load.nbytes / seconds, 0.9 * self.speed)
        return load

    def start_hub(self, tasks: dict[Key, GraphNode], inputs: dict[Key, Any]) -> Any:
        # Under their own keys, they might be handed the last epoch's results.
        token = uuid.uuid4().hex
        keys = {key: (f"{key_split(key)}-{token}", n) for n, key in enumerate(tasks)}
        names = keys | {key: future.key for key, future in inputs.items()}
        graph = {
            keys[key]: rewired(task, keys[key], {need: names[need] for need in task.dependencies})
            for key, task in tasks.items()
        }
        return self.client.get(graph, next(reversed(graph)), sync=False, **self._placement)

    def start_all(self, partitions: list[Delayed]) -> list[Any]:
        return self.client.compute(partitions, optimize_graph=False)

    def read_ahead(self, reads: Sequence[tuple[int, Reads]]) -> Callable[[], None]:
        """One worker on each node copies, with the settings that its readers have."""
        by_worker: defaultdict[str, Reads] = defaultdict(list)
        for piece, each in reads:
            node = self._cpu_pool(piece).get("workers", [])
            for address in node[:1] or self._hosts.values():
                by_worker[address] += each
        token = uuid.uuid4().hex

        async def tell(function: Any, address: str, *arguments: Any) -> None:
            try:
                await self.client.run(function, token, *arguments, workers=[address])
            except Exception as error:
                logger.info("Cannot copy files ahead on %s: %r", address, error)

        started = [self._on_loop(tell(_start_copying, *each)) for each in by_worker.items()]

        def stop() -> None:
            def then(address: str) -> Callable[[Any], None]:
                def send(_: Any) -> None:
                    with suppress(RuntimeError):  # The client has closed.
                        self._on_loop(tell(_stop_copying, address))

                return send

            for address, future in zip(by_worker, started, strict=True):
                future.add_done_callback(then(address))

        return stop

    def close(self) -> None:
        """The client is the user's."""


@dataclass
class _Carrying:
    """A leg whose source calls hybrid functions, with those where the scheduler finds them."""

    function: Shipped
    hybrids: tuple[Any, ...]

    def __call__(self, *arguments: Any) -> Load:
        return self.function(*arguments)


def _hybrids_of(load: Load) -> tuple[Any, ...]:
    piece = load.parcels[0].piece
    return () if piece.origins is not None else hybrids_in(list(piece.tasks.values()))


async def _start_copying(token: str, reads: Reads) -> None:
    _copying[token] = await asyncio.to_thread(copy_ahead, reads)


def _stop_copying(token: str) -> None:
    if stop := _copying.pop(token, None):
        stop()
