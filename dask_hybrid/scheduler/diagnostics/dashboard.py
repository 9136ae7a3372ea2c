"""The "Hybrid" page of Dask's dashboard, which `HybridScheduler` installs when it starts.

It is plain HTML, so it works without bokeh too. The scheduler's state is read on the event loop,
and the page is rendered in a thread.
"""

from __future__ import annotations

import asyncio
import logging
import os
import re
import sys
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING, Any

from tornado.web import RequestHandler

from dask_hybrid.core.display import render
from dask_hybrid.core.storage.store import stores_in_use
from dask_hybrid.scheduler.diagnostics import snapshot
from dask_hybrid.scheduler.diagnostics.report import build_timeline, page_values, report_page
from dask_hybrid.scheduler.diagnostics.snapshot import Recording
from dask_hybrid.scheduler.diagnostics.status import read_status
from dask_hybrid.scheduler.workers import run_on

if TYPE_CHECKING:
    from distributed import Scheduler, Worker

logger = logging.getLogger(__name__)

ROUTE = "hybrid"
CACHE_SECONDS = 0.5  # for which every viewer gets the same rendering
SHOWN_TASKS = 1000

# For the statistics of each node's cache, which are gathered while somebody watches.
OPERATION = "dask_hybrid_caches"
REFRESH_SECONDS = 2.0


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
            try:
                snapshot.manager_of(self.scheduler)
            except snapshot.PluginUnavailableError as error:
                return render("live.html", error=str(error))
            if monotonic() >= self._stale_at:
                state = await read_status(self.scheduler)
                recording = snapshot.recording(self.scheduler, SHOWN_TASKS)
                caches = self._cache_stats.latest()
                self._content = await asyncio.to_thread(self._render, state, recording, caches)
                self._stale_at = monotonic() + CACHE_SECONDS
            return self._content

    def _render(self, state: dict[str, Any], recording: Recording, caches: list[Any]) -> str:
        values = page_values(state, build_timeline(recording), self._colours)
        self._colours = values["colours"]  # a prefix keeps its own while it is in the picture
        return render("live.html", **values, caches=caches)


class _PageHandler(RequestHandler):
    def initialize(self, page: DashboardPage) -> None:
        self._page = page

    async def get(self, part: str | None) -> None:
        self.set_header("Cache-Control", "no-store")
        if part == "report":
            with suppress(snapshot.PluginUnavailableError):  # The live part says so.
                return self.write(await report_page(self._page.scheduler))
        html = await (self._page.live() if part else self._page.whole())
        self.write(html.encode(errors="backslashreplace"))


class CacheStatsCollector:
    """A node's workers share its cache, so they are asked one at a time, in turn."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self._caches: dict[tuple[str, str], dict[str, Any]] = {}  # by host and folder
        self._introduced: set[str] = set()  # by id, as a restarted worker may keep its address
        self._asking: dict[str, asyncio.Task[None]] = {}  # by host
        self._round, self._round_at = 0, 0.0

    def latest(self) -> list[dict[str, Any]]:
        """What is known now. It starts the next round, but never waits for a worker."""
        nodes = {host: info["addresses"] for host, info in self.scheduler.host_info.items()}
        if monotonic() >= self._round_at:
            self._round, self._round_at = self._round + 1, monotonic() + REFRESH_SECONDS
            for host, addresses in nodes.items():
                address = sorted(addresses)[self._round % len(addresses)]
                self._asking[host] = asyncio.create_task(self._ask(host, address))
        return [cache for (host, _), cache in sorted(self._caches.items()) if host in nodes]

    async def _ask(self, host: str, address: str) -> None:
        # A worker that is leaving or stuck has nothing to show, and Dask reports that itself.
        with suppress(Exception):
            async with asyncio.timeout(REFRESH_SECONDS):
                if (worker := self.scheduler.workers[address].server_id) not in self._introduced:
                    await run_on(self.scheduler, address, _add_handler)
                    self._introduced.add(worker)
                for cache in await getattr(self.scheduler.rpc(address), OPERATION)():
                    self._caches[host, cache["directory"]] = {"host": host, **cache}


def _add_handler(dask_worker: Worker) -> None:
    """Give the worker an operation of ours, as each ``run`` would add a line to its log."""

    async def handle() -> list[dict[str, Any]]:
        return await asyncio.to_thread(_read_stats)

    dask_worker.handlers[OPERATION] = handle


def _read_stats() -> list[dict[str, Any]]:
    found = []
    for store in stores_in_use():
        if store.index.home and os.path.exists(store.index.home):
            with suppress(Exception):
                found.append({"directory": store.directory, **store.stats()})
    return found
