"""``dask-hybrid worker``: start both pools' workers on this machine.

They run until the scheduler, a signal or the job's time ends them.
"""

from __future__ import annotations

import asyncio
import logging
import math
import os
import signal
import socket
from collections.abc import Iterable
from contextlib import suppress
from time import time
from typing import Any

import click
import dask.config
import psutil
from dask.utils import format_bytes
from distributed import Nanny, Security
from distributed.comm import get_address_host
from distributed.config import get_loop_factory
from distributed.core import Status, rpc
from distributed.utils import import_term

from dask_hybrid.core import config
from dask_hybrid.deploy.command_line import OPTIONS, plan_node
from dask_hybrid.deploy.machine import LOOPBACK, expand_folder, find_machine, place_cache
from dask_hybrid.deploy.pools import LocalPool
from dask_hybrid.deploy.retirement import TOPIC, default_handover, retire

logger = logging.getLogger(__name__)

GRACE = 10.0  # seconds for handing results over after a signal
RETRY = 1.0


@click.command(params=list(OPTIONS))
@click.argument("address", required=False)
def worker(address: str | None, **given: Any) -> None:
    """Start a worker for each GPU here, and CPU workers on the other cores.

    One core is left to drive each GPU, the memory is divided, and the CPU workers see no GPU.
    Under srun or in a job, only what the job was given is used. Beside the options below, it takes
    those of `dask worker` and `dask cuda worker`, such as --lifetime and --worker-port.

    \b
        dask-hybrid worker tcp://head:8786
        srun --gres=gpu:4 -c 32 dask-hybrid worker tcp://head:8786 --rmm-pool-size 20GB
    """
    address = address or dask.config.get("scheduler-address", None)
    if not (address or given["scheduler_file"]):
        raise click.UsageError("Give the scheduler's address, such as tcp://head:8786.")
    logging.basicConfig(format="%(asctime)s - %(name)s - %(levelname)s - %(message)s")
    logger.setLevel(logging.INFO)
    name = given["name"] or f"{socket.gethostname()}-{os.getpid()}"
    try:
        dask.config.set(given["settings"])
        config.check()
        given |= _resolve_here(address, given)
        place_cache(given["local_directory"])
        pools = plan_node(given, find_machine(), emulated=config.get("emulate-gpu"))
        click.echo(_describe(pools), err=True)
        with asyncio.Runner(loop_factory=get_loop_factory()) as runner:
            runner.run(run_node(address, pools, name, given["walltime"], given["handover"]))
    except (ValueError, ImportError) as error:
        raise click.ClickException(str(error)) from None
    except (OSError, RuntimeError) as error:
        cause: BaseException = error
        while cause.__cause__ and not isinstance(cause, OSError):
            cause = cause.__cause__
        if not isinstance(cause, OSError):
            raise click.ClickException(f"A worker could not start: {cause}") from None
        raise click.ClickException(
            f"The workers could not join {address or given['scheduler_file']} "
            f"({type(cause).__name__}: {cause}). Check the address, and --interface."
        ) from None


def _resolve_here(address: str | None, given: dict[str, Any]) -> dict[str, Any]:
    """The options that depend on this node's variables, files and packages."""
    resolved: dict[str, Any] = {}
    is_local = address and get_address_host(address) in ("localhost", LOOPBACK)
    if is_local and not (given["host"] or given["interface"]):
        resolved["host"] = LOOPBACK
    if given["local_directory"]:
        resolved["local_directory"] = expand_folder(given["local_directory"])
    if given["worker_class"]:
        resolved["worker_class"] = import_term(given["worker_class"])
    if tls := {name: value for name, value in given.items() if name.startswith("tls") and value}:
        resolved["security"] = Security(**tls)
    return resolved


def _describe(pools: list[LocalPool]) -> str:
    lines = []
    for pool in filter(lambda pool: pool.count, pools):
        kind = "emulated GPU" if pool.options.get("emulated") else pool.name.upper()
        threads = sum(pool.spec(index)["options"]["nthreads"] for index in range(pool.count))
        memory = format_bytes(pool.memory) if pool.memory else "unlimited"
        lines.append(f"{kind} workers: {pool.count} (threads: {threads}; memory: {memory} each)")
    return "\n".join([*lines, f"Cache: {config.cache_directory()}"])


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
            for nanny in (running := _running(nannies)):
                nanny.close_gracefully()  # the signal may have reached the workers too
            with suppress(TimeoutError):
                await asyncio.wait_for(_retire(running), GRACE)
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
        await _retire(_running(nannies), timeout=end - handover / 8 - time())
        await asyncio.sleep(RETRY * max(handover / 100, 1))


def _end_of_job(started: float, walltime: float | None) -> float:
    # SLURM, from 23.02 on, also counts what the job did before this process began.
    told = os.environ.get("SLURM_JOB_END_TIME", "")
    end = float(told) if told.isdecimal() and float(told) > started else math.inf
    return min(end, started + (walltime or math.inf))


async def _retire(nannies: list[Nanny], timeout: float = 0.0) -> None:
    if addresses := [nanny.worker_address for nanny in nannies]:
        with suppress(OSError):
            async with _connect(nannies[0]) as scheduler:
                await retire(scheduler, addresses, timeout=timeout)


def _connect(nanny: Nanny) -> rpc:
    """The nanny's own connections close with its worker."""
    return rpc(nanny.scheduler_addr, connection_args=nanny.connection_args)


def _running(nannies: list[Nanny]) -> list[Nanny]:
    return [nanny for nanny in nannies if nanny.status == Status.running and nanny.worker_address]
