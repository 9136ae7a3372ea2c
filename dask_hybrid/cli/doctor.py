"""``dask-hybrid doctor``: find the usual mistakes, and say what to do."""

from __future__ import annotations

import asyncio
import json
import shutil
import textwrap
import warnings
from pathlib import Path

import click
import dask.config
from distributed import Client

from dask_hybrid.core.display import listing
from dask_hybrid.deploy.doctor import (
    NOTE,
    OK,
    PROBLEM,
    Finding,
    Findings,
    examine_cluster,
    examine_here,
)

_COLOURS = {PROBLEM: "red", NOTE: "yellow", OK: "green"}


@click.command()
@click.argument("address", required=False)
@click.option(
    "--scheduler-file",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="In place of ADDRESS.",
)
@click.option(
    "--timeout",
    metavar="SECONDS",
    type=click.FloatRange(0, min_open=True),
    default=30,
    show_default=True,
    help="How long a worker may take to answer; connecting may take a third of it.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the findings as JSON.")
def doctor(address: str | None, scheduler_file: Path | None, timeout: float, as_json: bool) -> None:
    """Check this machine or, given a scheduler's ADDRESS, a running cluster.

    It looks for a missing plugin, GPU workers that are not recognised, a broken CuPy, a package
    missing on workers, a cache on a network disk, and allocator settings that slow array work.
    The exit status is 1 if there is a problem.
    """
    if scheduler_file:
        try:
            address = json.loads(scheduler_file.read_text())["address"]
        except (ValueError, KeyError, TypeError):
            raise click.UsageError(f"{scheduler_file} is not a scheduler file.") from None
    if address:
        sections = asyncio.run(_connect_and_examine(address, timeout))
    else:
        sections = {"This machine": {finding: [] for finding in examine_here()}}
    rows = [
        {"where": title, **finding._asdict(), "workers": names}
        for title, findings in sections.items()
        for finding, names in findings.items()
    ]
    problems = sum(row["level"] == PROBLEM for row in rows)
    if as_json:
        click.echo(json.dumps({"version": 1, "findings": rows}, indent=2))
    else:
        for title, findings in sections.items():
            _show(title, findings)
        click.echo(f"{problems or 'No'} problem{'s' * (problems != 1)} found.")
        if not address:
            click.echo("To check a running cluster: dask-hybrid doctor ADDRESS")
    raise SystemExit(int(problems > 0))


async def _connect_and_examine(address: str, timeout: float) -> dict[str, Findings]:
    client = None
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            with dask.config.set({"distributed.comm.timeouts.connect": timeout / 3}):
                client = Client(address, asynchronous=True, set_as_default=False)
                await asyncio.wait_for(client, timeout)
    except Exception as error:
        if client:
            await client.close()
        finding = Finding(
            PROBLEM,
            f"No scheduler answers at {address} ({str(error) or type(error).__name__}).",
            "Give the address that `dask scheduler` printed, not the dashboard's.",
        )
        return {"Scheduler": {finding: []}}
    async with client:
        sections = await examine_cluster(client, timeout)
    if any(warning.category.__name__ == "VersionMismatchWarning" for warning in caught):
        text = "This machine, the scheduler and the workers have different releases of packages."
        remedy = "client.get_versions(check=True) lists them."
        sections["Scheduler"][Finding(NOTE, text, remedy)] = []
    return sections


def _show(title: str, findings: Findings) -> None:
    click.secho(title, bold=True)
    margin, width = " " * 11, min(shutil.get_terminal_size((100, 0)).columns, 100)
    for finding in sorted(findings, key=lambda finding: -list(_COLOURS).index(finding.level)):
        names = sorted(findings[finding]) if finding.level != OK else []
        who = f"{listing(names)}: " if names else ""
        lines = [
            line
            for text in (who + finding.text, finding.remedy)
            for line in textwrap.wrap(
                text, max(width - len(margin), 20), break_long_words=False, break_on_hyphens=False
            )
        ]
        label = click.style(f"  {finding.level:<9}", fg=_COLOURS[finding.level])
        click.echo(label + f"\n{margin}".join(lines))
    click.echo()
