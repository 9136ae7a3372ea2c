"""``dask-hybrid worker``: start both pools' workers on this machine."""

from __future__ import annotations

import asyncio
import logging
import os
import socket
from typing import Any

import click
import dask.config
from dask.utils import format_bytes
from distributed import Security
from distributed.comm import get_address_host
from distributed.config import get_loop_factory
from distributed.utils import import_term

from dask_hybrid.core import config
from dask_hybrid.deploy.node.command_line import OPTIONS, plan_node
from dask_hybrid.deploy.node.machine import LOOPBACK, find_machine
from dask_hybrid.deploy.node.pools import LocalPool
from dask_hybrid.deploy.node.runner import run_node
from dask_hybrid.deploy.node.scratch import expand_folder, place_cache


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
    logging.getLogger("dask_hybrid.deploy").setLevel(logging.INFO)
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
