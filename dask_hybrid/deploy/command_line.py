"""The options of ``dask-hybrid worker``, and the pools that they describe.

The command reads them on its node. A pool of batch jobs calls `dry_run` on the login node, so that
a mistake shows at once, and not after the job has queued.
"""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from typing import Any

import click
import dask.config
from distributed import Nanny, Worker
from distributed.cli.dask_worker import main as dask_worker
from distributed.comm import get_address_host_port
from distributed.utils import parse_ports

from dask_hybrid.core import config
from dask_hybrid.deploy.machine import Machine
from dask_hybrid.deploy.options import (
    CUDA_OPTIONS,
    CUDA_SWITCHES,
    RMM_USERS,
    PoolOptions,
    argument_names,
    parse_size,
)
from dask_hybrid.deploy.pools import LocalPool, plan_pools
from dask_hybrid.deploy.retirement import parse_walltime
from dask_hybrid.devices.current import is_gpu_resource

_DRY_RUN = object()  # the `obj` of a dry run's context

# An option with one of these names goes to every nanny as it is.
_FOR_NANNIES = argument_names(Nanny, Worker) - {"listen_address", "name", "nanny", "resources"}

# What `dask worker` or `dask cuda worker` takes and this command does not, with the reason.
_UNSUPPORTED = {
    "--no-nanny": "each worker needs a process of its own. To let tasks start processes, "
    "give --set distributed.worker.daemon=false",
    "--pid-file": "write the process's id from the script that starts it",
    "--dashboard-prefix": "Dask has deprecated it",
    "--multiprocessing-method": "give --set distributed.worker.multiprocessing-method=NAME",
}


class _Option(click.Option):
    """In a dry run it skips what only the node can judge: the shell's variables, and files."""

    def type_cast_value(self, ctx: click.Context, value: Any) -> Any:
        if ctx.obj is _DRY_RUN:
            if isinstance(value, list | tuple):
                value = [each for each in value if "$" not in each]
            elif "$" in str(value) or isinstance(self.type, click.Path):
                return None
        return super().type_cast_value(ctx, value)


def _duration(ctx: click.Context, param: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    with suppress(ValueError, KeyError, IndexError):
        seconds = parse_walltime("slurm", text) if ":" in text else config.seconds(text)
        if seconds is not None:
            return seconds
    raise click.BadParameter(f'{text!r} is not a duration such as "90s", "2h" or "02:00:00".')


def _pairs(ctx: click.Context, param: click.Parameter, texts: tuple[str, ...]) -> dict[str, Any]:
    pairs = {}
    for text in texts:
        name, equals, value = text.partition("=")
        if not (name and equals):
            raise click.BadParameter(f"{text!r} is not NAME=VALUE.")
        pairs[name] = dask.config.interpret_value(value)
    return pairs


def _refuse(ctx: click.Context, param: click.Parameter, value: Any) -> None:
    if value:
        raise click.UsageError(f"{param.opts[0]} is not supported: {_UNSUPPORTED[param.opts[0]]}.")


def _option(*names: str, help: str | None = None, **kind: Any) -> click.Option:
    """Without a `help`, it is left out of ``--help``."""
    return _Option(names, help=help, hidden=help is None, **kind)


def _dask_cudas_options() -> Iterator[click.Option]:
    """Those that ``--help`` does not list, as ``dask cuda worker`` spells them."""
    for name in sorted(CUDA_OPTIONS - {"rmm_pool_size"}):
        flag = name.replace("_", "-")
        if name in CUDA_SWITCHES:
            off = flag.replace("enable", "disable") if "enable" in flag else f"no-{flag}"
            yield _option(f"--{flag}/--{off}", default=None)
        elif name == RMM_USERS:
            yield _option("--set-rmm-allocator-for-libs", name)
        else:
            yield _option(f"--{flag}", type=dask.config.interpret_value)


_PAIR: dict[str, Any] = {"metavar": "NAME=VALUE", "multiple": True, "callback": _pairs}
_DURATION: dict[str, Any] = {"metavar": "DURATION", "callback": _duration}
_COUNT: dict[str, Any] = {"metavar": "N", "type": click.IntRange(0)}
_POSITIVE: dict[str, Any] = {"metavar": "N", "type": click.IntRange(1)}
_FILE = click.Path(exists=True, dir_okay=False)

OPTIONS = [
    _option("--scheduler-file", metavar="FILE", help="In place of ADDRESS."),
    _option("--gpu", **_COUNT, help="GPU workers.  [default: one for each GPU]"),
    _option("--cpu", "--nworkers", **_COUNT, help="CPU workers, which share the other cores."),
    # The second spellings are those with which dask-jobqueue describes the whole job.
    _option("--cores", "--nthreads", **_POSITIVE, help="Cores, in all."),
    _option("--memory", "--memory-limit", metavar="SIZE", help="Memory, in all."),
    _option("--threads-per-worker", **_POSITIVE, help="Of each CPU worker."),
    _option("--memory-per-worker", metavar="SIZE", help="Of each worker. 0 is no limit."),
    _option("--rmm-pool-size", metavar="SIZE", help="For dask-cuda: each GPU's memory pool."),
    _option("--gpu-option", **_PAIR, help="Any option of dask-cuda or Dask for GPU workers."),
    _option("--cpu-option", **_PAIR, help="Any option of Dask for CPU workers."),
    _option("--set", "settings", **_PAIR, help="A setting, such as hybrid.cache.max-size=1TB."),
    _option("--local-directory", metavar="PATH", help="For spilling and, by default, the cache."),
    _option("--walltime", **_DURATION, help="Hand all work over and leave within this time."),
    _option("--handover", **_DURATION, help="How long before that to ask for a successor."),
    _option("--name", help="What the workers' names begin with."),
    _option("--host", help="The address to listen on."),
    _option("--interface", help="The network interface to listen on, such as ib0."),
    _option("--protocol", help="Such as tcp, tls or ucx."),
    _option("--resources", metavar="TEXT", help='Of each worker, such as "licence=1".'),
    _option("--preload", metavar="MODULE", multiple=True, help="Run in each worker."),
    _option(
        "--death-timeout", **_DURATION, default="60s", help="How long to wait for the scheduler."
    ),
    _option("--tls-ca-file", type=_FILE, help="The CA's certificate."),
    _option("--tls-cert", "tls_worker_cert", type=_FILE, help="The workers' certificate."),
    _option("--tls-key", "tls_worker_key", type=_FILE, help="The workers' private key."),
    # As for `dask worker`.
    _option("--lifetime", **_DURATION),
    _option("--lifetime-stagger", **_DURATION),
    _option("--nanny-port", "port"),
    _option("--listen-address"),
    _option("--nanny", is_flag=True, expose_value=False),
    *_dask_cudas_options(),
    *(
        _option(flag, is_flag=flag == "--no-nanny", callback=_refuse, expose_value=False)
        for flag in _UNSUPPORTED
    ),
]
_DECLARED = {flag for option in OPTIONS for flag in option.opts}
# The rest of `dask worker`'s, without its defaults.
OPTIONS += [
    _option("/".join(each.opts + each.secondary_opts), multiple=each.multiple, default=None)
    for each in dask_worker.params
    if each.name in _FOR_NANNIES and each.opts[0].startswith("--") and each.opts[0] not in _DECLARED
]


def plan_node(given: Mapping[str, Any], machine: Machine, *, emulated: bool) -> list[LocalPool]:
    """The pools that the parsed `OPTIONS` ask for on `machine`. Raises ValueError for a mistake."""
    machine = replace(machine, cores=given["cores"] or machine.cores)
    if given["memory"] not in (None, "auto"):
        machine = replace(machine, memory=parse_size("--memory", given["memory"]))
    resources = _parse_resources(given["resources"])
    cpu = {
        "n_workers": given["cpu"],
        "threads_per_worker": given["threads_per_worker"],
        "memory_limit": given["memory_per_worker"],
        # Users of dask-jobqueue give GPU=1 to a whole GPU job, which here has CPU workers too.
        "resources": {name: n for name, n in resources.items() if not is_gpu_resource(name)},
    }
    gpu = {
        "n_workers": given["gpu"],
        "memory_limit": given["memory_per_worker"],
        **{name: given[name] for name in CUDA_OPTIONS},
    }
    shared = _nanny_options(given) | {"resources": resources}
    pools = plan_pools(
        machine,
        PoolOptions("cpu", cpu | given["cpu_option"]),
        PoolOptions("gpu", gpu | given["gpu_option"]),
        shared,
        emulated=emulated,
    )
    if not (workers := sum(pool.count for pool in pools.values())):
        raise ValueError("There is no worker to start: --cpu is 0, and no GPU is in use.")
    _check_addresses(given, workers)
    return list(pools.values())


def _nanny_options(given: Mapping[str, Any]) -> dict[str, Any]:
    options = {name: given[name] for name in _FOR_NANNIES if given.get(name) not in (None, ())}
    options.setdefault("dashboard_address", None)  # the HTTP servers follow --host and --interface
    if address := given["listen_address"]:
        host, options["worker_port"] = get_address_host_port(address, strict=True)
        options["host"] = f"[{host}]" if ":" in host else host
        options.setdefault("contact_address", address)
    if "host" in options and "interface" in options:
        raise ValueError("Give only one of --host, --listen-address and --interface.")
    if str(given["worker_class"]).endswith("CUDAWorker"):
        raise ValueError("Leave out --worker-class: GPU workers use dask-cuda if it is installed.")
    return options


def _check_addresses(given: Mapping[str, Any], workers: int) -> None:
    if workers > 1 and (given["listen_address"] or given["contact_address"]):
        raise ValueError(
            f"--listen-address and --contact-address suit one worker, and there are {workers}. "
            "Give --host and a range for --worker-port."
        )
    for flag, text in (("--worker-port", given["worker_port"]), ("--nanny-port", given["port"])):
        ports = parse_ports(text or 0)
        if 0 not in ports and len(ports) < workers:
            raise ValueError(
                f"{flag} is {text!r}, too few ports for {workers} workers. Give a range such as "
                "9000:9100."
            )


def _parse_resources(text: str | None) -> dict[str, float]:
    try:
        pairs = (pair.split("=") for pair in (text or "").replace(",", " ").split())
        return {name: float(amount) for name, amount in pairs}
    except ValueError:
        raise ValueError(f'--resources is {text!r}; it must be like "disk=1,licence=2".') from None


def dry_run(arguments: str, machine: Machine) -> dict[str, Any]:
    """Read a job script's options as its node will, and return them. Raises ValueError.

    What the shell has yet to expand is taken on trust.
    """
    words = shlex.split(re.sub(r"\$\([^)]*\)|`[^`]*`", "$OUTPUT", arguments))
    words = list(takewhile(lambda word: not re.match(r"\d?[<>]|[|&;]", word), words))
    command = click.Command("worker", params=list(OPTIONS), add_help_option=False)
    try:
        context = command.make_context("worker", words, obj=_DRY_RUN, allow_extra_args=True)
    except click.ClickException as error:
        raise ValueError(error.format_message()) from None
    if stray := [word for word in context.args if "$" not in word]:
        raise ValueError(f"{stray[0]!r} belongs to no option.")
    with dask.config.set(context.params["settings"]):
        config.check()
    plan_node(context.params, machine, emulated=True)  # the GPUs and dask-cuda are on the node
    return context.params
