"""``dask-hybrid worker``: start both pools' workers on this machine."""

from __future__ import annotations

import asyncio
import logging
import os
import socket
from contextlib import suppress
from dataclasses import replace
from typing import Any

import click
import dask.config
from dask.utils import format_bytes, parse_timedelta
from distributed import Security
from distributed.comm import get_address_host
from distributed.config import get_loop_factory

from dask_hybrid import config
from dask_hybrid.deploy.cluster import LOOPBACK
from dask_hybrid.deploy.node.machine import find_machine
from dask_hybrid.deploy.node.pools import LocalPool, plan_pools
from dask_hybrid.deploy.node.runner import run_node
from dask_hybrid.deploy.node.scratch import expand_folder, place_cache
from dask_hybrid.deploy.options import PoolOptions, parse_size
from dask_hybrid.deploy.walltime import parse_walltime


def _duration(ctx: click.Context, param: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    with suppress(ValueError, KeyError, IndexError):
        seconds = parse_walltime("slurm", text) if ":" in text else parse_timedelta(text)
        if seconds and seconds > 0 and any(map(str.isdigit, text)):
            return seconds
    raise click.BadParameter(f'{text!r} is not a duration such as "90s", "2h" or "02:00:00".')


def _pairs(ctx: click.Context, param: click.Parameter, texts: tuple[str, ...]) -> dict[str, Any]:
    pairs = {}
    for name, equals, value in (text.partition("=") for text in texts):
        if not (name and equals):
            raise click.BadParameter(f"{name + equals + value!r} is not NAME=VALUE.")
        words = {"true": True, "false": False}
        pairs[name] = words.get(value, dask.config.interpret_value(value))
    return pairs


_PAIR: dict[str, Any] = {"metavar": "NAME=VALUE", "multiple": True, "callback": _pairs}
_DURATION: dict[str, Any] = {"metavar": "DURATION", "callback": _duration}
_COUNT: dict[str, Any] = {"metavar": "N", "type": click.IntRange(0)}
_FILE = click.Path(exists=True, dir_okay=False)


@click.command()
@click.argument("address", required=False)
@click.option("--scheduler-file", metavar="FILE", help="In place of ADDRESS.")
@click.option("--gpu", **_COUNT, help="GPU workers.  [default: one for each GPU]")
@click.option("--cpu", **_COUNT, help="CPU worker processes, which share the other cores.")
# The second spellings are those that dask-jobqueue writes.
@click.option("--cores", "--nthreads", metavar="N", type=click.IntRange(1), help="Cores, in all.")
@click.option("--memory", "--memory-limit", metavar="SIZE", help="Memory, in all.")
@click.option("--rmm-pool-size", metavar="SIZE", help="For dask-cuda: each GPU's memory pool.")
@click.option("--gpu-option", **_PAIR, help="Any option of dask-cuda or Dask for GPU workers.")
@click.option("--cpu-option", **_PAIR, help="Any option of Dask for CPU workers.")
@click.option("--set", "settings", **_PAIR, help="A setting, such as hybrid.cache.max-size=1TB.")
@click.option("--local-directory", metavar="PATH", help="For spilling and, by default, the cache.")
@click.option("--walltime", **_DURATION, help="Hand all work over and leave within this time.")
@click.option("--handover", **_DURATION, help="How long before that to ask for a successor.")
@click.option("--name", help="What the workers' names begin with.")
@click.option("--host", help="The address to listen on.")
@click.option("--interface", help="The network interface to listen on, such as ib0.")
@click.option("--protocol", help="Such as tcp, tls or ucx.")
@click.option("--resources", metavar="TEXT", help='Of each worker, such as "licence=1".')
@click.option("--preload", metavar="MODULE", multiple=True, help="Run in each worker.")
@click.option(
    "--death-timeout", **_DURATION, default="60s", help="How long to wait for the scheduler."
)
@click.option("--tls-ca-file", type=_FILE, help="The CA's certificate.")
@click.option("--tls-cert", "tls_worker_cert", type=_FILE, help="The workers' certificate.")
@click.option("--tls-key", "tls_worker_key", type=_FILE, help="The workers' private key.")
def worker(address: str | None, **given: Any) -> None:
    """Start a worker for each GPU here, and CPU workers on the other cores.

    One core is left to drive each GPU, the memory is divided, and the CPU workers see no GPU.
    Under srun or in a job, only what the job was given is used.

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
        pools = _plan(address, given)
        click.echo(_describe(pools), err=True)
        with asyncio.Runner(loop_factory=get_loop_factory()) as runner:
            runner.run(run_node(address, pools, name, given["walltime"], given["handover"]))
    except (ValueError, ImportError) as error:
        raise click.ClickException(str(error)) from None
    except (OSError, RuntimeError) as error:
        cause: BaseException = error
        while cause.__cause__ and not isinstance(cause, OSError):
            cause = cause.__cause__
        raise click.ClickException(
            f"The workers could not join {address or given['scheduler_file']} "
            f"({type(cause).__name__}: {cause}). Check the address, and --interface."
        ) from None


def _plan(address: str | None, given: dict[str, Any]) -> list[LocalPool]:
    dask.config.set(given["settings"])
    config.check()
    is_local = address and get_address_host(address) in ("localhost", LOOPBACK)
    if is_local and not (given["host"] or given["interface"]):
        given = given | {"host": LOOPBACK}
    local_directory = given["local_directory"] and expand_folder(given["local_directory"])
    place_cache(local_directory)

    machine = find_machine()
    machine = replace(machine, cores=given["cores"] or machine.cores)
    if given["memory"] not in (None, "auto"):
        machine = replace(machine, memory=parse_size("--memory", given["memory"]))
    passed = "scheduler_file", "host", "interface", "protocol", "death_timeout", "preload"
    shared = {name: given[name] for name in passed if given[name]}
    shared |= {"local_directory": local_directory, "resources": _resources(given["resources"])}
    shared["dashboard_address"] = None  # their HTTP servers follow --host and --interface
    if tls := {name: value for name, value in given.items() if name.startswith("tls") and value}:
        shared["security"] = Security(**tls)
    cpu = {"n_workers": given["cpu"], **given["cpu_option"]}
    gpu = {"n_workers": given["gpu"], "rmm_pool_size": given["rmm_pool_size"]}
    pools = plan_pools(
        machine, PoolOptions("cpu", cpu), PoolOptions("gpu", gpu | given["gpu_option"]), shared
    )
    if not any(pool.count for pool in pools.values()):
        raise ValueError("There is no worker to start: --cpu is 0, and no GPU is in use.")
    return list(pools.values())


def _resources(text: str | None) -> dict[str, float]:
    try:
        pairs = (pair.split("=") for pair in (text or "").replace(",", " ").split())
        return {name: float(amount) for name, amount in pairs}
    except ValueError:
        raise ValueError(f'--resources is {text!r}; it must be like "disk=1,licence=2".') from None


def _describe(pools: list[LocalPool]) -> str:
    lines = []
    for pool in filter(lambda pool: pool.count, pools):
        kind = "emulated GPU" if pool.options.get("emulated") else pool.name.upper()
        threads = sum(pool.spec(index)["options"]["nthreads"] for index in range(pool.count))
        memory = format_bytes(pool.memory) if pool.memory else "unlimited"
        lines.append(f"{kind} workers: {pool.count} (threads: {threads}; memory: {memory} each)")
    return "\n".join([*lines, f"Cache: {config.cache_directory()}"])
