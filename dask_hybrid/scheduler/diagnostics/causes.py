"""Finds why the plugin gains nothing, or less than it could. `status` lists the causes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

from dask_hybrid.core.display.formatting import counted, duration, ratio
from dask_hybrid.scheduler.acceleration import ARRAY_OPERATIONS

MANY_CALLS = 20  # in one task
SHORT_SECONDS = 0.005  # below it, launching and copying, or Dask's overhead, outweigh the work
MIN_SPEEDUP = 1.1  # anything less counts as no speedup


def find_causes(overview: dict[str, Any]) -> list[dict[str, Any]]:
    """Each is a ``cause`` for programs, the ``prefix`` it concerns if any, and a ``message``."""
    found = [(None, *cause) for cause in _cluster_causes(overview)]
    has_both_pools = all(pool["workers"] for pool in overview["pools"].values())
    named = set()  # fusion gives one function several prefixes
    for row in overview["prefixes"]:
        is_users = set(row["functions"]) - {ARRAY_OPERATIONS}  # those have a table of their own
        cause = next(_prefix_causes(row, has_both_pools), None) if is_users else None
        if cause and (cause[0], *row["functions"]) not in named:
            named.add((cause[0], *row["functions"]))
            found.append((row["prefix"], *cause))
    return [{"cause": cause, "prefix": prefix, "message": text} for prefix, cause, text in found]


def _cluster_causes(overview: dict[str, Any]) -> Iterator[tuple[str, str]]:
    cpu, gpu = (overview["pools"][pool]["workers"] for pool in ("cpu", "gpu"))
    if not cpu and not gpu:
        yield "no-workers", "The cluster has no workers, or none has yet said what device it has."
    elif not cpu:
        yield (
            "no-cpu-pool",
            "There is no CPU pool, so nothing shares the GPUs' work. Start workers on the spare "
            "cores with `dask worker`, or use dh.HybridCluster().",
        )
    elif not gpu:
        yield (
            "no-gpu-pool",
            "There is no GPU pool. Start workers with `dask cuda worker` or "
            "`dask worker --resources GPU=1`.",
        )
    if not (any(row["functions"] for row in overview["prefixes"]) or overview["acceleration"]):
        yield (
            "no-hybrid-tasks",
            "No task with a hybrid function has been seen yet. Mark the functions that can use a "
            "GPU with @dh.hybrid, or let Dask's own array operations use it with "
            "dh.HybridScheduler(accelerate=True). Dask places all other tasks as usual.",
        )


def _prefix_causes(row: dict[str, Any], has_both_pools: bool) -> Iterator[tuple[str, str]]:
    """Each of these can bring about the evidence for later ones, so only the first is named."""
    name, counts, speedup = repr(row["prefix"]), Counter(row["counts"]), row["speedup"]
    if failed := counts["failed"]:
        yield (
            "failed",
            f"{name} had {counted(failed, 'task')} that raised an error. A future's result() "
            "shows it.",
        )
    if overflowed := counts["out_of_memory"]:
        yield (
            "out-of-memory",
            f"{name} ran out of GPU memory {counted(overflowed, 'time')}, and moved to the CPU. "
            "Use smaller chunks.",
        )
    if row["fails_on_gpu"]:
        yield (
            "gpu-error",
            f"{name} raised an error on the GPU that it does not raise on the CPU, and stays on "
            "the CPU. Run dh.check on its function to see the error.",
        )
    yield from _gpu_body_causes(name, row, counts)
    if pinned := counts["pinned"]:
        yield (
            "pinned",
            f"{name} had {counted(pinned, 'task')} pinned by workers= or resources=, which the "
            "plugin respects. Remove the restriction to let it choose.",
        )
    if has_both_pools and len(row["offered"]) == 1:
        yield (
            "one-pool",
            f"{name} is pinned to the {row['offered'][0].upper()} pool: by .on(), by a missing "
            "body, by a restriction, or by where its input fits.",
        )
    if speedup is None:
        return
    if max(row["seconds"].values()) < SHORT_SECONDS:
        yield (
            "short-tasks",
            f"{name} takes under {duration(SHORT_SECONDS)} on either pool, so Dask's own overhead "
            "decides its speed. Use larger chunks.",
        )
    if row["kernel_speedup"] < MIN_SPEEDUP:
        yield (
            "no-speedup",
            f"The kernel of {name} runs at {ratio(row['kernel_speedup'])} the CPU's speed, so a "
            "GPU counts for no more than a core. Give it whole arrays to work on, or larger ones.",
        )
    if speedup < MIN_SPEEDUP:
        yield (
            "copies",
            f"The kernel of {name} runs at {ratio(row['kernel_speedup'])} the CPU's speed, but "
            f"at {ratio(speedup)} with its copies. Persist its input, chain hybrid steps, or give "
            "each task more work for its bytes.",
        )


def _gpu_body_causes(
    name: str, row: dict[str, Any], counts: Counter[str]
) -> Iterator[tuple[str, str]]:
    calls, tasks = counts["gpu_calls"], row["tasks"]["gpu"]
    if not calls or not tasks:
        return
    kernel, host = counts["kernel_seconds"], counts["host_seconds"]
    if calls >= MANY_CALLS * tasks and kernel < SHORT_SECONDS * calls:
        yield (
            "call-per-element",
            f"{name} calls its GPU body {round(calls / tasks):,} times a task, once for every "
            "element, as under vectorize=True or Bag.map. Give the function whole chunks.",
        )
    if 2 * counts["fed_calls"] < calls:
        yield (
            "no-device-data",
            f"The GPU body of {name} received no device data in {calls - counts['fed_calls']:,} of "
            f"{counted(calls, 'call')}, so it probably computes on the host. Pass it arrays, not "
            "paths or other objects, and check that arrays= names their library.",
        )
    if host > kernel and host > 2 * SHORT_SECONDS * tasks:
        yield (
            "fused-io",
            f"The GPU waits while its worker spends {duration(host / tasks)} a task of {name} "
            "on I/O or other work that is fused into it. dh.optimize separates it.",
        )
