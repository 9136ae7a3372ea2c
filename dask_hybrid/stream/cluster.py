"""Running stages on a Dask cluster, for a stream that has a client."""

from __future__ import annotations

import asyncio
import io
import logging
import uuid
from collections import defaultdict
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from time import monotonic, perf_counter
from typing import Any, NamedTuple, TypeVar

from dask.delayed import Delayed
from dask.utils import key_split
from distributed import Client, Scheduler
from distributed.comm import get_address_host

from dask_hybrid.core._compat import GraphNode
from dask_hybrid.core.graph.protocols import Key
from dask_hybrid.core.graph.reading import rewired
from dask_hybrid.core.hashing import describe_error
from dask_hybrid.devices.current import is_gpu_resource
from dask_hybrid.functions.hybrid import hybrids_in
from dask_hybrid.stream.datasets import Copies, dump_with
from dask_hybrid.stream.order import BlockSpec
from dask_hybrid.stream.planning import hybrids_of
from dask_hybrid.stream.prefetcher import CLUSTER_BANDWIDTH, Placement, Submit
from dask_hybrid.stream.sources.source import Reads, copy_ahead
from dask_hybrid.stream.stage import TRANSFER, Payload, PipelineStage, StageTask, StageToken

logger = logging.getLogger(__name__)

T = TypeVar("T")
_LARGE_STAGE = 200_000  # bytes of pickled steps that are better sent once
_REFRESH_AFTER = 1.0  # seconds after which to ask again which workers there are
_DETOUR_AFTER = 2.0  # seconds after which to fetch through the scheduler as well
_MOST_IF_ADAPTIVE = 1024  # tasks in flight
_CLOSED = "The stream's Dask client was closed. state_dict() still has its place."
_stoppers: dict[str, Callable[[], None]] = {}  # on a worker, of the copies that it has begun


class _PreparedStage(NamedTuple):
    function: StageTask
    prefix: str  # of its tasks' keys
    sent_once: list[Any]  # the future of a large stage


class _Workers(NamedTuple):
    """What the stream needs to know of the cluster's workers."""

    threads: int
    one_per_host: list[str]
    cpu_nodes: list[list[str]]  # for each worker without a GPU, all such on its host
    needs_steering: bool  # there are several hosts, or workers with GPUs beside the others


class ClusterExecutor:
    separates_hybrids = True

    def __init__(self, client: Client) -> None:
        self.bandwidth = CLUSTER_BANDWIDTH
        self.copies: Copies = {}
        self._client = client
        self._loop = client.loop.asyncio_loop  # type: ignore[union-attr]
        self._fetches_directly = client.direct_to_workers
        self._refreshed = monotonic()
        self._on_loop(self._refresh_workers()).result()

    def begin_pass(self, on_consumer: Callable[[Callable[[], None]], None]) -> None:
        """All of its work is the workers'."""

    def capacity(self) -> int:
        if monotonic() - self._refreshed > _REFRESH_AFTER:
            self._refreshed = monotonic()
            self._on_loop(self._refresh_workers())
        # An adaptive cluster grows only if it sees more work than it has threads for.
        is_adaptive = getattr(self._client.cluster, "_adaptive", None) is not None
        return max(2 * self._workers.threads, _MOST_IF_ADAPTIVE * is_adaptive)

    def prepare(self, stages: Sequence[PipelineStage], placement: Placement, name: str) -> Submit:
        prepared = []
        for number, stage in enumerate(stages):
            hybrids = tuple({each: None for step in stage.steps for each in hybrids_of(step.op)})
            dump_with(self.copies, stage, file := io.BytesIO())
            token, pickled = StageToken.new(f"{name}-{number}"), file.getvalue()
            function, sent_once = StageTask(token, pickled, hybrids), []
            if len(pickled) > _LARGE_STAGE:
                key, function.pickled = f"stream_steps-{token.version}", None
                sent_once.append(self._client.submit(bytes, pickled, key=key, **placement))
            prepared.append(_PreparedStage(function, _key_prefix(stage), sent_once))
        return partial(self._submit, prepared, placement)

    def compute_shared(
        self, tasks: dict[Key, GraphNode], inputs: dict[Key, Any], placement: Placement
    ) -> Any:
        # Under their own keys, they might be handed the last epoch's results.
        token = uuid.uuid4().hex
        keys = {key: (f"{key_split(key)}-{token}", n) for n, key in enumerate(tasks)}
        names = keys | {key: future.key for key, future in inputs.items()}
        graph = {
            keys[key]: rewired(task, keys[key], {need: names[need] for need in task.dependencies})
            for key, task in tasks.items()
        }
        return self._client.get(graph, next(reversed(graph)), sync=False, **placement)

    def compute_whole(self, partitions: list[Delayed]) -> list[Any]:
        return self._client.compute(partitions, optimize_graph=False)

    def copy_ahead(self, reads: Sequence[tuple[int, Reads]], job: int) -> Callable[[], None]:
        """One worker on each node copies, with the settings that its readers have."""
        by_worker: defaultdict[str, Reads] = defaultdict(list)
        for piece, each in reads:
            for address in self._node_of(piece)[:1] or self._workers.one_per_host:
                by_worker[address] += each
        token = uuid.uuid4().hex
        started = {
            address: self._on_loop(self._run_on(address, _start_copying, token, each, job))
            for address, each in by_worker.items()
        }

        def stop_on(address: str, _: Future[None]) -> None:
            with suppress(RuntimeError):  # The client has closed.
                self._on_loop(self._run_on(address, _stop_copying, token))

        def stop() -> None:
            for address, future in started.items():
                future.add_done_callback(partial(stop_on, address))

        return stop

    def close(self) -> None:
        """The client is the user's."""

    def _submit(
        self,
        stages: Sequence[_PreparedStage],
        placement: Placement,
        payload: Payload,
        inputs: Sequence[Any],
    ) -> Future[Payload]:
        self._check_open()
        first_block, arguments = payload.blocks[0], [payload, *inputs]
        for stage in stages:
            function, where = stage.function, placement
            if not (placement or function.hybrids or inputs):
                where = self._preferred_workers(first_block.spec, stage)
            if stage is stages[0] and first_block.piece.data is None:
                in_source = hybrids_in(list(first_block.piece.tasks.values()))
                function = replace(function, hybrids=(*function.hybrids, *in_source))
            key = f"{stage.prefix}-{uuid.uuid4().hex}"
            # Without a timeout, Dask runs them in the order submitted.
            future = self._client.submit(
                function, *arguments, *stage.sent_once, key=key, fifo_timeout=0, **where
            )
            arguments = [future]
        return self._on_loop(self._fetch(arguments))

    def _preferred_workers(self, spec: BlockSpec, stage: _PreparedStage) -> Placement:
        workers = self._node_of(spec.split.piece)
        if not self._workers.needs_steering:
            if not (stage.sent_once and workers):
                return {}
            workers = [workers[spec.number % len(workers)]]  # or all would run where the stage is
        return {"workers": workers, "allow_other_workers": True}

    def _node_of(self, piece: int) -> list[str]:
        """A piece goes to the same node in every epoch, since that has its files and results."""
        nodes = self._workers.cpu_nodes
        return nodes[piece % len(nodes)] if nodes else []

    async def _fetch(self, futures: list[Any]) -> Payload:
        future = futures.pop()  # so that nothing else keeps the result on the cluster
        attempts: list[asyncio.Future[Payload]] = []
        try:
            await future.exception()  # waits without fetching
            began = perf_counter()
            for direct in (True, False) if self._fetches_directly else (False,):
                attempts.append(asyncio.ensure_future(self._client.gather(future, direct=direct)))
                # A worker that has just died would be tried until the connection times out.
                done, _ = await asyncio.wait(
                    attempts,
                    timeout=_DETOUR_AFTER if direct else None,
                    return_when=asyncio.FIRST_COMPLETED,
                )
                if done:
                    break
            payload = done.pop().result()
        finally:
            # Cutting a transfer off would make its worker log an error.
            ended = asyncio.gather(*attempts, return_exceptions=True)
            if any(attempt.done() for attempt in attempts):
                future.release()
            else:
                ended.add_done_callback(lambda _: future.release())
        seconds = perf_counter() - began
        payload = payload.copied()  # A worker in this process hands over its own object.
        payload.costs.spend(TRANSFER, seconds)
        if payload.nbytes > 1e6:  # Waiting for a busy worker or a lock is not the link's doing.
            self.bandwidth = max(payload.nbytes / seconds, 0.9 * self.bandwidth)
        return payload

    async def _refresh_workers(self) -> None:
        workers = (await self._client.scheduler.identity(n_workers=-1))["workers"]  # type: ignore[union-attr]
        hosts = {get_address_host(address): address for address in workers}
        cpu_hosts: defaultdict[str, list[str]] = defaultdict(list)
        for address, about in sorted(workers.items()):
            if not any(is_gpu_resource(name) and n for name, n in about["resources"].items()):
                cpu_hosts[get_address_host(address)].append(address)
        cpu_nodes = [addresses for addresses in cpu_hosts.values() for _ in addresses]
        self._workers = _Workers(
            threads=max(1, sum(about["nthreads"] for about in workers.values())),
            one_per_host=list(hosts.values()),
            cpu_nodes=cpu_nodes,
            needs_steering=len(cpu_hosts) > 1 or 0 < len(cpu_nodes) < len(workers),
        )
        if self._fetches_directly is None:
            # Only then is it sure that this process can reach the workers.
            is_here = isinstance(getattr(self._client.cluster, "scheduler", None), Scheduler)
            self._fetches_directly = is_here or hosts.keys() == {"127.0.0.1"}

    async def _run_on(self, address: str, function: Any, *arguments: Any) -> None:
        try:
            await self._client.run(function, *arguments, workers=[address])
        except Exception as error:
            logger.info("Cannot copy files ahead on %s: %s", address, describe_error(error))

    def _on_loop(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        try:
            self._check_open()
        except RuntimeError:
            coroutine.close()
            raise
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def _check_open(self) -> None:
        if self._client.status not in ("running", "connecting"):
            raise RuntimeError(_CLOSED)


def _key_prefix(stage: PipelineStage) -> str:
    names = [step.op.name.strip("<>").replace("-", "_") for step in stage.steps] or ["read"]
    return "_".join(["stream", *dict.fromkeys([names[0], names[-1]])])


async def _start_copying(token: str, reads: Reads, job: int) -> None:
    _stoppers[token] = await asyncio.to_thread(copy_ahead, reads, job)


def _stop_copying(token: str) -> None:
    if stop := _stoppers.pop(token, None):
        stop()
