"""The "Hybrid" page of Dask's dashboard, which `HybridScheduler` installs when it starts.

It is plain HTML, so it works without bokeh too. The scheduler's state is read on the event loop,
and the page is rendered in a thread.
"""

from __future__ import annotations

import asyncio
import logging
import re
import sys
from time import monotonic
from typing import TYPE_CHECKING, Any

from tornado.web import RequestHandler

from dask_hybrid.core.display.templating import render
from dask_hybrid.scheduler.diagnostics import charts, snapshot
from dask_hybrid.scheduler.diagnostics.cache_stats import CacheStatsCollector
from dask_hybrid.scheduler.diagnostics.report import render_report
from dask_hybrid.scheduler.diagnostics.status import alarms, data_tables, read_status
from dask_hybrid.scheduler.diagnostics.timeline import Recording, build_timeline

if TYPE_CHECKING:
    from distributed import Scheduler

logger = logging.getLogger(__name__)

ROUTE = "hybrid"
CACHE_SECONDS = 0.5  # for which every viewer gets the same rendering
SHOWN_TASKS = 1000


def install(scheduler: Scheduler) -> None:
    """Add the page, and its link in the navigation bar, unless they are there."""
    try:
        application = scheduler.http_application
        if ROUTE in application.settings:
            return
        page = application.settings[ROUTE] = DashboardPage(scheduler, _add_link(scheduler))
        pattern = re.escape(_http_prefix(application) + ROUTE) + "(?:/(live|report))?"
        application.add_handlers(".*", [(pattern, _PageHandler, {"page": page})])
    except Exception:
        # Scheduling does not depend on it.
        logger.warning("The dashboard has no Hybrid page", exc_info=True)


def _http_prefix(application: Any) -> str:
    """The scheduler does not keep its ``http_prefix``, but its routes begin with it."""
    for rule in application.wildcard_router.rules:
        before, found, _ = rule.matcher.regex.pattern.partition("statics/")
        if found:
            return before
    return "/"


def _add_link(scheduler: Scheduler) -> dict[str, Any]:
    """Join the navigation bar, and return the variables that Dask's base template draws it from."""
    dashboard = sys.modules.get("distributed.dashboard.scheduler")
    apps = scheduler.http_application.applications
    if dashboard is None or not any(hasattr(app, "app_paths") for app in apps):
        return {"pages": [ROUTE, "info"], "plots": []}
    variables = dashboard.template_variables(scheduler)  # memoized: all pages share its lists
    variables["pages"].insert(-1, ROUTE)
    return variables


class DashboardPage:
    """Renders the page of one scheduler. It does nothing while nobody asks for it."""

    def __init__(self, scheduler: Scheduler, navigation: dict[str, Any]) -> None:
        self.scheduler = scheduler
        self._navigation = navigation
        self._cache_stats = CacheStatsCollector(scheduler)
        self._colours: dict[str, str] = {}
        self._lock = asyncio.Lock()
        self._content = ""
        self._stale_at = 0.0

    async def whole(self) -> str:
        """The live part, within Dask's navigation bar and the script that refreshes it."""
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
                except snapshot.PluginUnavailableError as error:
                    return render("live.html", error=str(error))
                recording = snapshot.recording(self.scheduler, SHOWN_TASKS)
                caches = self._cache_stats.latest()
                self._content = await asyncio.to_thread(self._render, state, recording, caches)
                self._stale_at = monotonic() + CACHE_SECONDS
            return self._content

    async def report(self) -> str:
        """The page that `dh.report` would write now."""
        try:
            state = await read_status(self.scheduler)
        except snapshot.PluginUnavailableError as error:
            return render("live.html", error=str(error))
        return await asyncio.to_thread(render_report, state, snapshot.recording(self.scheduler))

    def _render(self, state: dict[str, Any], recording: Recording, caches: list[Any]) -> str:
        run = build_timeline(recording)
        # A prefix keeps its colour for as long as it is in the picture.
        self._colours = charts.assign_colours(run.tasks if run else (), previous=self._colours)
        return render(
            "live.html",
            state=state,
            alarms=alarms(state),
            data_tables=data_tables(state),
            run=run,
            colours=self._colours,
            slots=run and charts.slots_chart(run),
            caches=caches,
        )


class _PageHandler(RequestHandler):
    def initialize(self, page: DashboardPage) -> None:
        self._parts = {None: page.whole, "live": page.live, "report": page.report}

    async def get(self, part: str | None) -> None:
        html = await self._parts[part]()
        self.set_header("Cache-Control", "no-store")
        self.write(html.encode(errors="backslashreplace"))
