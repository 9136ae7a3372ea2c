"""Runs the workers of ``dask-hybrid worker``, until the scheduler, a signal or time ends them."""

from __future__ import annotations

import asyncio
import logging
import math
import os
import signal
from collections.abc import Iterable
from contextlib import suppress
from time import time

import psutil
from distributed import Nanny
from distributed.core import Status, rpc

from dask_hybrid.deploy.node.pools import LocalPool
from dask_hybrid.deploy.retirement import TOPIC, retire
from dask_hybrid.deploy.walltime import default_handover

logger = logging.getLogger(__name__)

GRACE = 10.0  # seconds for handing results over after a signal
RETRY = 1.0


async def run_node(
    address: str | None,
    pools: Iterable[LocalPool],
    name: str,
    walltime: float | None = None,
    handover: float | None = None,
) -> None:
    """Workers are called ``<name>-<pool>-<number>``. If one cannot start, none stays."""
    stopped = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopped.set)
    nannies: list[Nanny] = []
    for pool in pools:
        for index in range(pool.count):
            spec = pool.spec(index)
            options = {**spec["options"], "name": f"{name}-{pool.name}-{index}"}
            nannies.append(spec["cls"](address, **options))

    async def serve() -> None:
        await asyncio.gather(*nannies)
        await asyncio.gather(*(nanny.finished() for nanny in nannies))

    serving, stopping = asyncio.create_task(serve()), asyncio.create_task(stopped.wait())
    handing_over = asyncio.create_task(_hand_over_in_time(nannies, name, walltime, handover))
    try:
        await asyncio.wait([serving, stopping], return_when=asyncio.FIRST_COMPLETED)
        handing_over.cancel()
        if serving.done():
            serving.result()
        else:
            await _leave_at_once(nannies)
    finally:
        for task in (serving, stopping, handing_over):
            task.cancel()
        await asyncio.gather(*(nanny.close() for nanny in nannies), return_exceptions=True)


async def _hand_over_in_time(
    nannies: list[Nanny], name: str, walltime: float | None, handover: float | None
) -> None:
    """Ask for a successor `handover` before the end, and begin to leave half way from there."""
    started = psutil.Process().create_time()
    if (end := _end_of_job(started, walltime)) == math.inf:
        return
    handover = handover or default_handover(end - started)
    await asyncio.sleep(end - handover - time())
    logger.info("%.0f s are left, so this job will hand its work over.", end - time())
    while not _running(nannies):
        await asyncio.sleep(RETRY)
    with suppress(OSError):
        async with _connect(nannies[0]) as scheduler:
            await scheduler.log_event(topic=TOPIC, msg={"job": name})
    await asyncio.sleep(end - handover / 2 - time())
    # Workers with results that nobody can take yet go on working, and try again.
    while True:
        if running := _running(nannies):
            with suppress(OSError):
                async with _connect(nannies[0]) as scheduler:
                    timeout = end - handover / 8 - time()
                    await retire(scheduler, _addresses(running), timeout=timeout)
        await asyncio.sleep(RETRY * max(handover / 100, 1))


def _end_of_job(started: float, walltime: float | None) -> float:
    # SLURM, from 23.02 on, also counts what the job did before this process began.
    told = os.environ.get("SLURM_JOB_END_TIME", "")
    end = float(told) if told.isdecimal() and float(told) > started else math.inf
    return min(end, started + (walltime or math.inf))


async def _leave_at_once(nannies: list[Nanny]) -> None:
    if running := _running(nannies):
        for nanny in running:
            nanny.close_gracefully()  # the signal may have reached the workers too
        with suppress(OSError):
            async with asyncio.timeout(GRACE), _connect(nannies[0]) as scheduler:
                await retire(scheduler, _addresses(running))


def _connect(nanny: Nanny) -> rpc:
    """The nanny's own connections close with its worker."""
    return rpc(nanny.scheduler_addr, connection_args=nanny.connection_args)


def _running(nannies: list[Nanny]) -> list[Nanny]:
    return [nanny for nanny in nannies if nanny.status == Status.running and nanny.worker_address]


def _addresses(nannies: list[Nanny]) -> list[str]:
    return [nanny.worker_address for nanny in nannies]
