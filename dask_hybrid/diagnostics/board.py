"""What the dashboard's page shows. It is drawn in a thread, off the scheduler's event loop."""

from __future__ import annotations

import asyncio
from time import monotonic
from typing import TYPE_CHECKING, Any

from dask_hybrid.diagnostics import charts, snapshot
from dask_hybrid.diagnostics.caches import Caches
from dask_hybrid.diagnostics.pages import render
from dask_hybrid.diagnostics.report import report_page
from dask_hybrid.diagnostics.status import alarms, read_status
from dask_hybrid.diagnostics.timeline import Recording, timeline

if TYPE_CHECKING:
    from distributed import Scheduler

FRESH = 0.5  # seconds for which every viewer gets the same picture
SHOWN_TASKS = 1000


class Board:
    def __init__(self, scheduler: Scheduler, navigation: dict[str, Any]) -> None:
        self.scheduler = scheduler
        self._navigation = navigation
        self._caches = Caches(scheduler)
        self._colours: dict[str, str] = {}
        self._lock = asyncio.Lock()
        self._content, self._stale_at = "", 0.0

    async def page(self) -> str:
        content = await self.live()
        return await asyncio.to_thread(
            render, "dashboard.html", content=content, **self._navigation
        )

    async def live(self) -> str:
        """The part of the page that changes."""
        async with self._lock:
            if monotonic() >= self._stale_at:
                try:
                    state = await read_status(self.scheduler)
                except snapshot.Absent as absent:
                    return render("live.html", absent=str(absent))
                found = (
                    state,
                    snapshot.recording(self.scheduler, SHOWN_TASKS),
                    self._caches.latest(),
                )
                self._content = await asyncio.to_thread(self._draw, *found)
                self._stale_at = monotonic() + FRESH
            return self._content

    async def report(self) -> str:
        try:
            state = await read_status(self.scheduler)
        except snapshot.Absent as absent:
            return render("live.html", absent=str(absent))
        return await asyncio.to_thread(report_page, state, snapshot.recording(self.scheduler))

    def _draw(self, state: dict[str, Any], recording: Recording, caches: list[Any]) -> str:
        run = timeline(recording)
        # A prefix keeps its colour for as long as it is in the picture.
        self._colours = charts.colours(run.tasks if run else (), kept=self._colours)
        return render(
            "live.html",
            state=state,
            alarms=alarms(state),
            run=run,
            colours=self._colours,
            slots=run and charts.slots_chart(run, self._colours),
            caches=caches,
        )
