"""The doctor's checks of a running cluster: it examines every process, and compares them."""

from __future__ import annotations

import asyncio
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from importlib.metadata import version
from typing import Any

from distributed import Client

from dask_hybrid.deploy.doctor.process_checks import (
    NOTE,
    OK,
    PROBLEM,
    Finding,
    examine_scheduler,
    examine_worker,
    unused_gpus,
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
        _report_or_failure(lambda: client.run_on_scheduler(examine_scheduler), timeout),
        *(_report_or_failure(lambda address=address: ask(address), timeout) for address in names),  # type: ignore[misc]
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


async def _report_or_failure(question: Callable[[], Any], timeout: float) -> dict[str, Any]:
    try:
        return await asyncio.wait_for(question(), timeout)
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
            yield unused_gpus(len(seen)), [name for name in here if here[name]["gpus"]]
        used = [report["gpus"][0] for report in drivers.values() if report["gpus"]]
        if len(set(used)) < min(len(used), len(seen)):
            text = "They share a GPU while another on their machine is unused."
            remedy = "Give each its own CUDA_VISIBLE_DEVICES, as `dask-hybrid worker` does."
            yield Finding(PROBLEM, text, remedy), list(drivers)
    if emulated := [n for n, r in reports.items() if r.get("pool") == "gpu" and r["emulated"]]:
        remedy = "For real GPUs, set hybrid.emulate-gpu to false."
        yield Finding(NOTE, "Its GPU is emulated, and computes on the host.", remedy), emulated
