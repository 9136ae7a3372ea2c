"""`dh.status`: what the plugin has learned and plans. The report and the dashboard show it too."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from dask.utils import format_bytes

from dask_hybrid.core.display import (
    EMULATED,
    Remarks,
    Summary,
    Table,
    counted,
    duration,
    label,
    ratio,
)
from dask_hybrid.scheduler.acceleration import ARRAY_OPERATIONS
from dask_hybrid.scheduler.diagnostics import snapshot
from dask_hybrid.scheduler.diagnostics.snapshot import ask_scheduler

if TYPE_CHECKING:
    from distributed import Client, Scheduler

VERSION = 1
MAX_ROWS = 20
MOVES = {"upload": "To a GPU", "download": "From a GPU", "transfer": "Between workers"}

MANY_CALLS = 20  # in one task
SHORT_SECONDS = 0.005  # below it, launching and copying, or Dask's overhead, outweigh the work
MIN_SPEEDUP = 1.1  # anything less counts as no speedup

# What to say of a pool without workers.
_MISSING = {
    "cpu": "There is no CPU pool, so nothing shares the GPUs' work. Start workers on the spare "
    "cores with `dask worker`, or use dh.HybridCluster().",
    "gpu": "There is no GPU pool. Start workers with `dask cuda worker` or "
    "`dask worker --resources GPU=1`.",
}
_EXPECTED = {
    "cpu": "There is no CPU pool yet. The cluster has asked for a CPU worker, or will when one "
    "would shorten the work.",
    "gpu": "There is no GPU pool yet. The cluster has asked for a GPU worker, or will when tasks "
    "need one.",
}


def status(client: Client | None = None) -> Any:
    """The GPUs' share, each prefix's speedup, each pool's finish, and what limits the gain.

    Parameters
    ----------
    client : distributed.Client, optional
        By default the current one. Await the result if it is asynchronous.

    Returns
    -------
    Status
        It prints as text, shows as HTML in a notebook, and has ``to_dict()``.

    Raises
    ------
    RuntimeError
        If `HybridScheduler` is not registered or has failed.

    Examples
    --------
    >>> print(dh.status(client))
    >>> dh.status(client).to_dict()["prefixes"][0]["speedup"]
    """
    return ask_scheduler(client, read_fresh_status, then=Status)


async def read_status(scheduler: Scheduler) -> dict[str, Any]:
    """The data of `Status.to_dict`. It runs on the scheduler."""
    overview = snapshot.overview(scheduler)
    return {"version": VERSION, **overview, "causes": find_causes(overview)}


async def read_fresh_status(scheduler: Scheduler) -> dict[str, Any]:
    await snapshot.refresh_metrics(scheduler)
    return await read_status(scheduler)


class Status(Summary):
    """The plugin's state at one moment."""

    def _blocks(self) -> Iterator[str | Table | Remarks]:
        state = self._data
        yield self._share()
        if state["emulated"]:
            yield EMULATED
        yield from self._tables()
        if lines := alarms(state):
            yield Remarks("Needs attention", lines)
        if (held := state["queue"]["held"]) and not state["stranded"]:
            line = f"{counted(held, 'task')}, which Dask shows as no-worker, wait for a slot."
            yield Remarks("Held", [line])
        if state["causes"]:
            yield Remarks("What limits the gain", [cause["message"] for cause in state["causes"]])

    def _share(self) -> str:
        rows = self._data["prefixes"]
        tasks = (self._data["acceleration"] or {}).get("tasks") or {
            pool: sum(row["tasks"][pool] for row in rows) for pool in ("cpu", "gpu")
        }
        return (
            f"{self._data['gpu_share']:.0%} of the work ran on a GPU, in {tasks['gpu']:,} of "
            f"{counted(tasks['cpu'] + tasks['gpu'], 'task')}."
        )

    def _tables(self) -> list[Table]:
        state = self._data
        pools = [
            [
                name.upper(),
                ", ".join(pool["devices"]) or "none",
                *(pool[figure] for figure in ("workers", "slots", "running", "tasks")),
                duration(pool["finish_in"]),
            ]
            for name, pool in state["pools"].items()
        ]
        prefixes = [
            [
                label(row["prefix"], row["functions"]),
                *map(duration, row["seconds"].values()),
                ratio(row["speedup"]) if row["functions"] else "plain",
                ratio(row["kernel_speedup"]),
                "{cpu:,} / {gpu:,}".format(**row["tasks"]),
                "{cpu:,} / {gpu:,}".format(**row["planned"]),
                row["held"],
                row["failed"],
            ]
            for row in state["prefixes"][:MAX_ROWS]
        ]
        if more := len(state["prefixes"][MAX_ROWS:]):
            prefixes.append([f"and {more} more in to_dict()", *[""] * 8])
        jobs = [
            [
                f"{rank}. {', '.join(job['prefixes'])}",
                f"{job['left']:,} of {job['tasks']:,}",
                job["held"],
                duration(job["age"]),
                f"~{duration(job['seconds_left'])}",
            ]
            for rank, job in enumerate(state["queue"]["jobs"], 1)
        ]
        copies = [
            [host, f"{done['files_done']:,} of {done['files']:,}", format_bytes(done["bytes_done"])]
            for host, done in state["copies"].items()
        ]
        on_host = [
            [textwrap.shorten(row["operation"], 32), row["reason"], duration(row["seconds"])]
            for row in (state["acceleration"] or {}).get("on_host", ())[:MAX_ROWS]
        ]
        split = ["Done CPU / GPU", "Planned CPU / GPU"]
        speeds = ["On CPU", "On GPU", "Speedup", "Kernel's"]
        tables = [
            Table(
                ["Pool", "Device", "Workers", "Slots", "Busy", "Done", "Finishes in"],
                pools,
                text_columns=2,
            ),
            Table(["Prefix", *speeds, *split, "Held", "Failed"], prefixes),
            *data_tables(state),
            Table(["On the host", "Why", "Time"], on_host, text_columns=2),
            Table(["Job", "Tasks left", "Held", "Age", "Work left"], jobs),
            Table(["Cache of", "Files copied", "Size"], copies),
        ]
        return [each for each in tables if each.rows]


def data_tables(state: dict[str, Any]) -> list[Table]:
    """The copies made so far, and what each GPU holds."""
    moved = [
        [MOVES[way], format_bytes(int(total["bytes"])), duration(total["seconds"])]
        for way, total in state["moved"].items()
        if total["seconds"]
    ]
    memory = [
        [
            gpu["worker"],
            format_bytes(gpu["resident_bytes"]),
            "-" if gpu["budget_bytes"] is None else format_bytes(int(gpu["budget_bytes"])),
            gpu["evictions"],
        ]
        for gpu in state["device_memory"][:MAX_ROWS]
    ]
    tables = [
        Table(["Copied", "Size", "Time"], moved),
        Table(["Device memory of", "Resident", "Budget", "Evictions"], memory),
    ]
    return [each for each in tables if each.rows]


def alarms(state: dict[str, Any]) -> list[str]:
    """The problems in a status that last until the user acts."""
    return [
        *(f"{row['prefix']!r} tasks are waiting: {row['reason']}" for row in state["stranded"]),
        *(f"Worker {address} {problem}" for address, problem in state["problems"].items()),
    ]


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
    missing = [name for name, pool in overview["pools"].items() if not pool["workers"]]
    if len(missing) == 2:
        yield "no-workers", "The cluster has no workers, or none has yet said what device it has."
    elif missing:
        (pool,) = missing
        yield f"no-{pool}-pool", (_EXPECTED if overview[f"expects_{pool}"] else _MISSING)[pool]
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
