"""Finds why the plugin gains nothing, or less than it could. `status` lists the causes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

from dask_hybrid.display.formatting import counted, duration, ratio

MANY_CALLS = 20  # in one task
SHORT_SECONDS = 0.005  # below it, launching and copying, or Dask's overhead, outweigh the work
MIN_SPEEDUP = 1.1  # anything less counts as no speedup


def find_causes(overview: dict[str, Any]) -> list[dict[str, Any]]:
    """Each is a ``cause`` for programs, the ``prefix`` it concerns if any, and a ``message``."""
    found = [(None, *cause) for cause in _cluster_causes(overview)]
    has_both_pools = all(pool["workers"] for pool in overview["pools"].values())
    for row in overview["prefixes"]:
        if row["functions"]:
            found += [(row["prefix"], *cause) for cause in _prefix_causes(row, has_both_pools)]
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
    if not any(row["functions"] for row in overview["prefixes"]):
        yield (
            "no-hybrid-tasks",
            "No task with a hybrid function has been seen yet. Mark the functions that can use a "
            "GPU with @dh.hybrid; Dask places all others as usual.",
        )


def _prefix_causes(row: dict[str, Any], has_both_pools: bool) -> Iterator[tuple[str, str]]:
    name, counts, speedup = repr(row["prefix"]), Counter(row["counts"]), row["speedup"]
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
    if failed := counts["out_of_memory"]:
        yield (
            "out-of-memory",
            f"{name} ran out of GPU memory {counted(failed, 'time')}, and moved to the CPU. "
            "Use smaller chunks.",
        )
    wasted = list(_gpu_body_causes(name, row, counts))
    yield from wasted
    if wasted or speedup is None:
        return
    if max(row["seconds"].values()) < SHORT_SECONDS:
        yield (
            "short-tasks",
            f"{name} takes under {duration(SHORT_SECONDS)} on either pool, so Dask's own overhead "
            "decides its speed. Use larger chunks.",
        )
    elif speedup < MIN_SPEEDUP:
        yield (
            "no-speedup",
            f"{name} runs at {ratio(speedup)} the CPU's speed on a GPU, transfers included, so "
            "a GPU counts for no more than a core. Give each task more work for its bytes.",
        )


def _gpu_body_causes(
    name: str, row: dict[str, Any], counts: Counter[str]
) -> Iterator[tuple[str, str]]:
    calls, tasks = counts["gpu_calls"], row["tasks"]["gpu"]
    if not calls or not tasks:
        return
    if 2 * counts["fed_calls"] < calls:
        yield (
            "no-device-data",
            f"The GPU body of {name} received no device data in {calls - counts['fed_calls']:,} of "
            f"{counted(calls, 'call')}, so it probably computes on the host. Pass it arrays, not "
            "paths or other objects, and check that arrays= names their library.",
        )
    in_body = sum(counts[f"{part}_seconds"] for part in ("kernel", "upload", "download"))
    busy = counts["host_seconds"]
    outside = busy - in_body
    if calls >= MANY_CALLS * tasks and in_body < SHORT_SECONDS * calls:
        yield (
            "call-per-element",
            f"{name} calls its GPU body {round(calls / tasks):,} times a task, once for every "
            "element, as under vectorize=True or Bag.map. Give the function whole chunks.",
        )
    elif outside > in_body and outside > 2 * SHORT_SECONDS * tasks and not counts["fallback"]:
        yield (
            "fused-io",
            f"GPU slots spend {outside / busy:.0%} of {name} outside its GPU body, on I/O or "
            "other work that is fused into the task. dh.optimize separates it.",
        )
