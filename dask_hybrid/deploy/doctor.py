"""The checks behind ``dask-hybrid doctor``, each of which gives findings with their remedies.

`examine_here` looks at this process. `examine_cluster` has the scheduler and each worker look at
their own, and compares them.
"""

from __future__ import annotations

import asyncio
import os
import platform
import re
import shutil
from collections import Counter, defaultdict
from collections.abc import Awaitable, Iterator
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, NamedTuple

import dask.config
from dask.utils import format_bytes
from distributed import Client

from dask_hybrid.core import allocator, config
from dask_hybrid.core.display import counted
from dask_hybrid.core.storage import mounts
from dask_hybrid.deploy import machine, nannies
from dask_hybrid.deploy.machine import VISIBLE, find_gpus
from dask_hybrid.devices.current import local_gpu, worker_device
from dask_hybrid.scheduler.plugin import active_plugin

if TYPE_CHECKING:
    from distributed import Scheduler, Worker

OK, NOTE, PROBLEM = "ok", "note", "problem"
PRELOAD = "--preload dask_hybrid.preload"
_GPU_WORKERS = "`dask-hybrid worker`, `dask cuda worker` or `dask worker --resources GPU=1`"


class Finding(NamedTuple):
    level: str
    text: str
    remedy: str = ""


def examine_here() -> list[Finding]:
    """This machine, as the workers that would be started here will find it."""
    if faults := list(_settings()):
        return faults
    valid = Finding(OK, "The hybrid.* settings are valid.")
    return [valid, *_gpus_here(), *_cache(), *_allocator_here()]


async def examine_worker(dask_worker: Worker) -> dict[str, Any]:
    """Plain data, as the two ends may have different releases. Disks and GPUs may be slow."""
    return await asyncio.to_thread(_examine_worker, dask_worker)


def examine_scheduler(dask_scheduler: Scheduler) -> dict[str, Any]:
    findings = [*_settings(), *_plugin(dask_scheduler)]
    return {"version": version("dask-hybrid"), "findings": list(map(tuple, findings))}


def _examine_worker(worker: Worker) -> dict[str, Any]:
    report: dict[str, Any] = {"version": version("dask-hybrid"), "host": worker.ip}
    if not (findings := list(_settings())):
        device = worker_device(worker)
        findings = [*_cache(), *_allocator(dict(os.environ), allocator.tuned)]
        if device.problem:
            findings.append(Finding(PROBLEM, f"It {device.problem}"))
        elif device.pool == "cpu":
            findings += _misnamed_resource(worker.state.total_resources)
        if nannies.has_unshared_rmm_pool(worker):
            text = "CuPy and PyTorch cannot use the GPU memory that RMM's pool has reserved."
            remedy = "Give `dask cuda worker` --set-rmm-allocator-for-libs cupy, or cupy,torch."
            findings.append(Finding(NOTE, text, remedy))
        report |= {
            "pool": device.pool,
            "model": device.model,
            "emulated": device.emulated,
            "broken": bool(device.problem),
            "gpus": [] if device.emulated else list(find_gpus()),
        }
    return report | {"findings": list(map(tuple, findings))}


def _settings() -> Iterator[Finding]:
    try:
        config.check()
    except ValueError as error:
        where = "Correct it in Dask's YAML files or the DASK_HYBRID__* variables."
        yield Finding(PROBLEM, str(error), where)


def _plugin(scheduler: Scheduler) -> Iterator[Finding]:
    plugin = active_plugin(scheduler)
    register = "client.register_plugin(dh.HybridScheduler())"
    if plugin and plugin.failure:
        text = f"The plugin failed with {plugin.failure!r}, so Dask places all tasks itself."
        yield Finding(PROBLEM, text, f"Its log has the traceback. To resume, call {register}.")
    elif not (plugin and plugin.manager):
        text = "The plugin is not installed, so tasks are placed without regard to their speed."
        yield Finding(PROBLEM, text, f"Call {register}, or start the scheduler with {PRELOAD}.")
    else:
        yield Finding(OK, "The plugin is running.")
        for kind, reason in plugin.manager.stranded.items():
            yield Finding(PROBLEM, f"{kind.signature.prefix!r} tasks are waiting: {reason}")


def _misnamed_resource(resources: dict[str, float]) -> Iterator[Finding]:
    for name, amount in resources.items():
        if amount > 0 and any(word in name.lower() for word in ("gpu", "cuda")):
            text = f"It counts as a CPU worker, as its resource is called {name!r}."
            yield Finding(PROBLEM, text, "Give it a resource called GPU: --resources GPU=1.")


def _gpus_here() -> Iterator[Finding]:
    if config.get("emulate-gpu"):
        text = "GPUs are emulated: GPU workers compute on the host."
        yield Finding(NOTE, text, "For real GPUs, set hybrid.emulate-gpu to false.")
        return
    if not (gpus := find_gpus()):
        hidden = f"{VISIBLE} is {os.environ[VISIBLE]!r}" if VISIBLE in os.environ else None
        remedy = f"If this machine has one, check {'why ' + hidden if hidden else 'nvidia-smi'}."
        yield Finding(NOTE, "No GPU is visible, so workers started here are CPU workers.", remedy)
        return
    if (device := local_gpu()).problem:
        yield Finding(PROBLEM, f"A worker started here {device.problem}")
    else:
        libraries = ", ".join(sorted(filter(None, device.libraries)))
        yield Finding(OK, f"{len(gpus)} x {device.model}, usable with {libraries}.")
    if not find_spec("dask_cuda"):
        text = "dask-cuda is not installed, so GPU workers cannot spill the GPU's memory."
        yield Finding(NOTE, text, "If they need to: pip install dask-cuda")
        return
    try:
        import_module("dask_cuda")
    except Exception as error:
        text = f"dask-cuda cannot be imported ({type(error).__name__}: {error})."
        yield Finding(PROBLEM, text, "Reinstall it, or uninstall it to get plain GPU workers.")


def _cache() -> Iterator[Finding]:
    path = config.cache_directory()
    remedy = "Set hybrid.cache.directory to a folder on the node's own SSD."
    subject, kind = f"The cache folder {path}", mounts.filesystem(path)
    if variable := machine.unset_variable(path):
        yield Finding(PROBLEM, f"{subject} uses ${variable}, which is not set.", remedy)
    elif mounts.is_network(path):
        yield Finding(PROBLEM, f"{subject} is on a network disk ({kind}).", remedy)
    elif not machine.is_writable(path):
        yield Finding(PROBLEM, f"{subject} cannot be written.", remedy)
    elif shutil.disk_usage(machine.nearest_existing(path)).free < 0.9 * (
        reserve := config.get("cache.min-free")
    ):  # a full cache sits right at the limit
        text = f"{subject} has less than hybrid.cache.min-free ({format_bytes(reserve)}) free."
        yield Finding(PROBLEM, text, "Free some of that disk, or lower the setting.")
    elif kind in machine.IN_MEMORY:
        yield Finding(
            NOTE, f"{subject} is in memory ({kind}), which the workers then lack.", remedy
        )
    else:
        yield Finding(OK, f"{subject} is on a local disk.")


def _allocator_here() -> Iterator[Finding]:
    nanny = dask.config.get("distributed.nanny.pre-spawn-environ", {})
    environ = {name: str(value) for name, value in nanny.items() if value is not None}
    environ |= os.environ
    if environ.get(allocator.TRIM) == allocator.NANNY_DEFAULT and allocator.MMAP not in environ:
        yield Finding(
            NOTE,
            f"Dask's nanny sets {allocator.TRIM}={allocator.NANNY_DEFAULT}, slowing array work.",
            f"HybridCluster and `dask-hybrid worker` undo that; give other workers {PRELOAD}.",
        )
    else:
        yield from _allocator(environ, tuned=False)


def _allocator(environ: dict[str, str], tuned: bool) -> Iterator[Finding]:
    names = allocator.TRIM, allocator.MMAP
    given = {name: environ[name] for name in names if name in environ}
    replaced = any(name in environ.get("LD_PRELOAD", "") for name in ("malloc", "tbb"))
    # Either variable freezes the other threshold too, at 128 kB.
    values = (given.get(name, "0") for name in names)
    is_low = given and any(value.isdecimal() and int(value) < 2**22 for value in values)
    if tuned or replaced or not is_low or platform.libc_ver()[0] != "glibc":
        yield Finding(OK, "The allocator reuses freed arrays.")
        return
    setting = " ".join(f"{name}={value}" for name, value in given.items())
    better = f"{allocator.TRIM}={allocator.MOST_KEPT} {allocator.MMAP}={allocator.LARGEST_REUSED}"
    is_default = given == {allocator.TRIM: allocator.NANNY_DEFAULT}
    yield Finding(
        PROBLEM,
        f"{setting} makes every large array ask the kernel for fresh memory, which is slow.",
        f"Start workers with {f'{PRELOAD}, or with ' * is_default}{better}.",
    )


# For each finding, the workers that it is about; none if it is about all together.
Findings = dict[Finding, list[str]]
Reports = dict[str, dict[str, Any]]


async def examine_cluster(client: Client, timeout: float) -> dict[str, Findings]:
    """Findings about the scheduler and the workers. It changes nothing on either."""
    names = {
        address: f"{worker['name']}"
        for address, worker in (await client.scheduler.identity(n_workers=-1))["workers"].items()
    }

    async def ask(address: str) -> dict[str, Any]:
        return (await client.run(examine_worker, workers=[address]))[address]

    scheduler, *replies = await asyncio.gather(
        _report_or_failure(client.run_on_scheduler(examine_scheduler), timeout),
        *(_report_or_failure(ask(address), timeout) for address in names),
    )
    reports = dict(zip(names.values(), replies, strict=True))
    workers: Findings = defaultdict(list)
    workers[_count_workers(reports)] = []
    for name, report in reports.items():
        for finding in _findings_of(report):
            workers[finding].append(name)
    for finding, concerned in _across_workers(reports):
        workers[finding] += concerned
    return {
        "Scheduler": {finding: [] for finding in _findings_of(scheduler)},
        "Workers": dict(workers),
    }


async def _report_or_failure(answer: Awaitable[Any], timeout: float) -> dict[str, Any]:
    try:
        return await asyncio.wait_for(answer, timeout)
    except TimeoutError:
        text = f"It did not answer within {timeout:g} s."
        finding = Finding(PROBLEM, text, "Look at its log, or try a longer --timeout.")
    except Exception as error:
        text = f"It could not be examined ({type(error).__name__}: {error})."
        finding = Finding(PROBLEM, text, "Look at its log.")
        # Dask passes some errors on only as text.
        if re.search(r"No module named \W*dask_hybrid", str(error)):
            remedy = f"Install dask-hybrid {version('dask-hybrid')} in its environment."
            finding = Finding(PROBLEM, "dask-hybrid is not installed there.", remedy)
    return {"findings": [finding]}


def _findings_of(report: dict[str, Any]) -> Iterator[Finding]:
    yield from map(Finding._make, report["findings"])
    if (theirs := report.get("version")) not in (None, ours := version("dask-hybrid")):
        text = f"It has dask-hybrid {theirs}, and this machine has {ours}."
        yield Finding(PROBLEM, text, "Install the same release everywhere.")


def _count_workers(reports: Reports) -> Finding:
    if not reports:
        return Finding(NOTE, "There are none.", "Start some with `dask-hybrid worker ADDRESS`.")
    kinds = Counter(
        {"cpu": "CPU", "gpu": report.get("model")}.get(report.get("pool", ""), "unknown")
        for report in reports.values()
    )
    text = ", ".join(f"{count} x {kind}" for kind, count in sorted(kinds.items()))
    if any(report.get("pool") == "gpu" for report in reports.values()):
        return Finding(OK, f"{text}.")
    return Finding(NOTE, f"{text}. With no GPU worker, hybrid functions run their CPU bodies.")


def _across_workers(reports: Reports) -> Iterator[tuple[Finding, list[str]]]:
    hosts: dict[str, Reports] = defaultdict(dict)
    for name, report in reports.items():
        if "pool" in report:
            hosts[report["host"]][name] = report
    for here in hosts.values():
        seen = {gpu for report in here.values() for gpu in report["gpus"]}
        drivers = {n: r for n, r in here.items() if r["pool"] == "gpu" or r["broken"]}
        if seen and not drivers:
            gpus = counted(len(seen), "GPU")
            text = f"It sees {gpus}, but no worker there counts as a GPU worker."
            remedy = f"Start the workers of that machine with {_GPU_WORKERS}."
            yield Finding(PROBLEM, text, remedy), [name for name in here if here[name]["gpus"]]
        used = [report["gpus"][0] for report in drivers.values() if report["gpus"]]
        if len(set(used)) < min(len(used), len(seen)):
            text = "They share a GPU while another on their machine is unused."
            remedy = "Give each its own CUDA_VISIBLE_DEVICES, as `dask-hybrid worker` does."
            yield Finding(PROBLEM, text, remedy), list(drivers)
    if emulated := [n for n, r in reports.items() if r.get("pool") == "gpu" and r["emulated"]]:
        remedy = "For real GPUs, set hybrid.emulate-gpu to false."
        yield Finding(NOTE, "Its GPU is emulated, and computes on the host.", remedy), emulated
