"""The "Hybrid" page of Dask's dashboard. It is plain HTML, so it works without bokeh too."""

from __future__ import annotations

import asyncio
import logging
import re
import sys
from time import monotonic
from typing import TYPE_CHECKING, Any

from tornado.web import RequestHandler

from dask_hybrid.observe.caches import Caches

if TYPE_CHECKING:
    from distributed import Scheduler

    from dask_hybrid.observe.timeline import Timeline

logger = logging.getLogger(__name__)

PAGE = "hybrid"
FRESH = 0.5  # seconds for which every viewer gets the same picture
SHOWN_TASKS = 1000


def install(scheduler: Scheduler) -> None:
    """Add the page, and its link to the navigation bar, unless they are there."""
    try:
        application = scheduler.http_application
        if PAGE in application.settings:
            return
        board = application.settings[PAGE] = _Board(scheduler)
        root = _prefix(application) + PAGE
        routes = {root: _Page, f"{root}/live": _Live, f"{root}/report": _Report}
        application.add_handlers(
            ".*", [(re.escape(url), handler, {"board": board}) for url, handler in routes.items()]
        )
    except Exception:
        # Scheduling does not depend on it.
        logger.warning("The dashboard has no Hybrid page", exc_info=True)


def _prefix(application: Any) -> str:
    """The scheduler does not keep its ``http_prefix``, but its routes begin with it."""
    for rule in application.wildcard_router.rules:
        before, found, _ = rule.matcher.regex.pattern.partition("statics/")
        if found:
            return before
    return "/"


def _join_navigation(scheduler: Scheduler) -> dict[str, Any]:
    """What Dask's base template needs to draw the navigation bar."""
    dashboard = sys.modules.get("distributed.dashboard.scheduler")
    apps = scheduler.http_application.applications
    if dashboard is None or not any(hasattr(app, "app_paths") for app in apps):
        return {"pages": [PAGE, "info"], "plots": []}
    variables = dashboard.template_variables(scheduler)  # memoized: all pages share its lists
    variables["pages"].insert(-1, PAGE)
    return variables


class _Board:
    """The page's content for one scheduler. Nothing is read or imported until somebody looks."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.navigation = _join_navigation(scheduler)
        self._caches = Caches(scheduler)
        self._colours: dict[str, str] = {}
        self._lock = asyncio.Lock()
        self._content, self._stale_at = "", 0.0

    async def content(self) -> str:
        from dask_hybrid.observe.pages import render
        from dask_hybrid.observe.report import read_report
        from dask_hybrid.observe.snapshot import Absent

        async with self._lock:
            if monotonic() >= self._stale_at:
                try:
                    state, run = await read_report(self.scheduler, most=SHOWN_TASKS)
                except Absent as absent:
                    return render("live.html", absent=str(absent))
                caches = self._caches.latest()
                self._content = await asyncio.to_thread(self._draw, state, run, caches)
                self._stale_at = monotonic() + FRESH
            return self._content

    def _draw(self, state: dict[str, Any], run: Timeline | None, caches: list[Any]) -> str:
        from dask_hybrid.observe import charts
        from dask_hybrid.observe.pages import render
        from dask_hybrid.observe.status import alarms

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


class _Handler(RequestHandler):
    def initialize(self, board: _Board) -> None:
        self.board = board
        self.set_header("Cache-Control", "no-store")

    def send(self, page: str) -> None:
        self.write(page.encode(errors="backslashreplace"))


class _Page(_Handler):
    async def get(self) -> None:
        from dask_hybrid.observe.pages import render

        content = await self.board.content()
        self.send(render("dashboard.html", content=content, **self.board.navigation))


class _Live(_Handler):
    async def get(self) -> None:
        self.send(await self.board.content())


class _Report(_Handler):
    async def get(self) -> None:
        from dask_hybrid.observe.pages import render
        from dask_hybrid.observe.report import read_report, report_page
        from dask_hybrid.observe.snapshot import Absent

        try:
            state, run = await read_report(self.board.scheduler)
        except Absent as absent:
            self.set_status(404)
            self.send(render("live.html", absent=str(absent)))
        else:
            self.send(await asyncio.to_thread(report_page, state, run))
