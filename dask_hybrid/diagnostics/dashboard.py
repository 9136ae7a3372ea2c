"""The "Hybrid" page of Dask's dashboard. It is plain HTML, so it works without bokeh too."""

from __future__ import annotations

import logging
import re
import sys
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any

from tornado.web import RequestHandler

if TYPE_CHECKING:
    from distributed import Scheduler

    from dask_hybrid.diagnostics.board import Board

logger = logging.getLogger(__name__)

PAGE = "hybrid"


def install(scheduler: Scheduler) -> None:
    """Add the page, and its link to the navigation bar, unless they are there."""
    try:
        application = scheduler.http_application
        if PAGE in application.settings:
            return
        navigation = _join_navigation(scheduler)

        @cache
        def board() -> Board:
            from dask_hybrid.diagnostics.board import Board

            return Board(scheduler, navigation)

        application.settings[PAGE] = board
        route = re.escape(_prefix(application) + PAGE) + "(?:/(live|report))?"
        application.add_handlers(".*", [(route, _Handler, {"board": board})])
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


class _Handler(RequestHandler):
    def initialize(self, board: Callable[[], Board]) -> None:
        self.board = board

    async def get(self, part: str | None) -> None:
        board = self.board()
        page = await {None: board.page, "live": board.live, "report": board.report}[part]()
        self.set_header("Cache-Control", "no-store")
        self.write(page.encode(errors="backslashreplace"))
