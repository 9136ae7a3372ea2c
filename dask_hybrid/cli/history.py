"""``dask-hybrid history``: the durations that schedulers on this machine have learned."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import click
from dask.utils import format_bytes

from dask_hybrid.cli import plain_errors
from dask_hybrid.core import config
from dask_hybrid.core import history as stored
from dask_hybrid.core.display import NOTHING, counted, duration, label, printable, ratio, table
from dask_hybrid.core.durations import size_class

_json = click.option("--json", "as_json", is_flag=True, help="Print JSON, with times in seconds.")


@click.group(invoke_without_command=True)
@_json
@click.pass_context
def history(context: click.Context, as_json: bool) -> None:
    """Show or clear the learned durations, with which a new scheduler starts warm."""
    if context.invoked_subcommand is None:
        context.invoke(show, as_json=as_json)


@history.command()
@click.argument("text", default="")
@_json
def show(text: str, as_json: bool) -> None:
    """List the durations, or those whose prefix or function contains TEXT."""
    folder = _folder()
    rows = [
        row
        for row in _rows(stored.load(folder))
        if text.lower() in " ".join([row["prefix"], *row["functions"]]).lower()
    ]
    if as_json:
        return click.echo(json.dumps(rows, indent=2))
    if rows:
        header = ["Prefix", "Code", "Device", "Input", "A task", "Speedup", "Setup", "Tasks"]
        click.echo(table(header, map(_cells, rows), text_columns=3) + "\n")
        click.echo(f"Stored in {folder}.")
    else:
        click.echo(f"{folder} has no durations{f' for {printable(text)!r}' if text else ''}.")
    if not config.get("history"):
        click.echo("hybrid.history is false, so schedulers neither read nor write them.")


@history.command()
def clear() -> None:
    """Delete the learned durations, and nothing else. A running scheduler keeps its own."""
    folder = _folder()
    try:
        click.echo(f"Deleted {counted(stored.clear(folder), 'record')} from {folder}.")
    except OSError as error:
        raise click.ClickException(f"Cannot clear {folder}: {error.strerror}.") from None


def _folder() -> Path:
    with plain_errors():
        config.check()
    return stored.folder()


def _rows(learned: list[stored.Learned]) -> list[dict[str, Any]]:
    """One for each prefix, device and size of input. The speedup is over the latest CPU."""
    cpus = {
        (x.signature, x.hardware.emulated): x.curve for x in learned if x.hardware.pool == "cpu"
    }
    rows = []
    for signature, hardware, curve in sorted(learned, key=lambda x: (x.signature, x.hardware[:3])):
        cpu = cpus.get((signature, hardware.emulated)) if hardware.pool == "gpu" else None
        for _, point in sorted(curve.points.items()):
            base = (
                cpu.predict(point.nbytes) if cpu and cpu.knows(size_class(point.nbytes)) else None
            )
            rows.append(
                {
                    "prefix": signature.prefix,
                    "functions": [function.rpartition(":")[0] for function in signature.functions],
                    "code": [function.rpartition(":")[2] for function in signature.functions],
                    "pool": hardware.pool,
                    "device": hardware.model,
                    "emulated": hardware.emulated,
                    "nbytes": round(point.nbytes),
                    "seconds": point.seconds,
                    "speedup": base / point.seconds if base and point.seconds else None,
                    "setup": curve.setup,
                    "tasks": curve.tasks,
                }
            )
    return rows


def _cells(row: dict[str, Any]) -> list[Any]:
    unlabelled = row["emulated"] and "emulated" not in row["device"]
    return [
        label(row["prefix"], row["functions"]),
        "+".join(digest[:6] for digest in row["code"]),
        f"{row['pool'].upper()}: {row['device']}{' (emulated)' * unlabelled}",
        format_bytes(row["nbytes"]) if row["nbytes"] else NOTHING,
        duration(row["seconds"]),
        ratio(row["speedup"]),
        duration(row["setup"]),
        row["tasks"],
    ]
