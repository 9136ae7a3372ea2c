"""`dh.report`: a run as one self-contained HTML file. The dashboard serves the same page."""

from __future__ import annotations

import os
from datetime import datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dask.utils import parse_timedelta

from dask_hybrid.core.display.formatting import label
from dask_hybrid.core.display.templating import render
from dask_hybrid.scheduler.diagnostics import charts, snapshot
from dask_hybrid.scheduler.diagnostics.query import ask_scheduler, pack, unpack
from dask_hybrid.scheduler.diagnostics.status import alarms, data_tables, read_fresh_status
from dask_hybrid.scheduler.diagnostics.timeline import Recording, build_timeline

if TYPE_CHECKING:
    from distributed import Client, Scheduler

BATCH_SIZE = 1000  # tasks sent in one turn of the scheduler's event loop


def report(
    client: Client | None = None,
    path: str | os.PathLike[str] = "dask-hybrid-report.html",
    *,
    last: str | float | timedelta | None = None,
) -> Any:
    """Write what every slot did, its idle time, and the run's distance from the lower bound.

    Call it after computing. The file needs no network and runs no script.

    Parameters
    ----------
    client : distributed.Client, optional
        By default the current one. Await the result if it is asynchronous.
    path : str or Path
        Where to write, on the client. Missing folders are made.
    last : duration, optional
        Only the tasks that ended this recently, such as ``"5 minutes"``. By default, all since
        the plugin was registered, up to the 20,000 that it remembers.

    Returns
    -------
    Path
        The file.

    Examples
    --------
    >>> x.map_blocks(f).compute()
    >>> dh.report(client, "run.html")
    """
    target = Path(path).expanduser()
    if target.is_dir():
        raise IsADirectoryError(
            f"{target} is a folder. Name a file, such as {target / 'run.html'}."
        )

    seconds = None if last is None else _parse_last(last)

    def write(reply: bytes) -> Path:
        state, recording, *spans = unpack(reply)
        page = render_report(state, recording._replace(spans=spans), seconds)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(page, encoding="utf-8", errors="backslashreplace")
        return target

    return ask_scheduler(client, _read_report, then=write)


def _parse_last(last: str | float | timedelta) -> float:
    try:
        if (seconds := float(parse_timedelta(last))) > 0:
            return seconds
    except (ValueError, KeyError, TypeError, IndexError):
        pass
    raise ValueError(f'last is {last!r}; it must be a duration such as "5 minutes".')


async def _read_report(scheduler: Scheduler) -> bytes:
    state, recording = await read_fresh_status(scheduler), snapshot.recording(scheduler)
    return await pack([state, recording._replace(spans=()), *recording.spans], BATCH_SIZE)


def render_report(state: dict[str, Any], recording: Recording, last: float | None = None) -> str:
    """The page for a status from `read_status`, and the tasks of the `last` seconds."""
    run = build_timeline(recording, last)
    colours = charts.assign_colours(run.tasks if run else ())
    learned = {label(row["prefix"], row["functions"]): row for row in reversed(state["prefixes"])}
    return render(
        "report.html",
        state=state,
        alarms=alarms(state),
        data_tables=data_tables(state),
        run=run,
        colours=colours,
        learned=learned,
        slots=run and charts.slots_chart(run),
        projections=run and charts.projections_chart(run),
        written=datetime.now().astimezone().strftime("%Y-%m-%d %H:%M %Z"),
    )
