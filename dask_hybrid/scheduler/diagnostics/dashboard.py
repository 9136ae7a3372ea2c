"""The "Hybrid" page of Dask's dashboard, which `HybridScheduler` installs when it starts.

It is plain HTML, so it works without bokeh too. The scheduler's state is read on the event loop,
and the page is rendered in a thread.
"""

from __future__ import annotations

import asyncio
import logging
import os
import pickle
import re
import sys
from collections import defaultdict
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING, Any

from tornado.web import RequestHandler

from dask_hybrid.core.display import render
from dask_hybrid.core.storage.store import stores_in_use
from dask_hybrid.scheduler.diagnostics import snapshot
from dask_hybrid.scheduler.diagnostics.report import (
    assign_colours,
    build_timeline,
    render_report,
    slots_chart,
)
from dask_hybrid.scheduler.diagnostics.snapshot import Recording
from dask_hybrid.scheduler.diagnostics.status import alarms, data_tables, read_status

if TYPE_CHECKING:
    from distributed import Scheduler, Worker

logger = logging.getLogger(__name__)

ROUTE = "hybrid"
CACHE_SECONDS = 0.5  # for which every viewer gets the same rendering
SHOWN_TASKS = 1000

# For the statistics of each node's cache, which are gathered while somebody watches.
OPERATION = "dask_hybrid_caches"
REFRESH_SECONDS = 2.0
TIMEOUT_SECONDS = 5.0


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
        self._colours = assign_colours(run.tasks if run else (), previous=self._colours)
        return render(
            "live.html",
            state=state,
            alarms=alarms(state),
            data_tables=data_tables(state),
            run=run,
            colours=self._colours,
            slots=run and slots_chart(run),
            caches=caches,
        )


class _PageHandler(RequestHandler):
    def initialize(self, page: DashboardPage) -> None:
        self._parts = {None: page.whole, "live": page.live, "report": page.report}

    async def get(self, part: str | None) -> None:
        html = await self._parts[part]()
        self.set_header("Cache-Control", "no-store")
        self.write(html.encode(errors="backslashreplace"))


class CacheStatsCollector:
    """A node's workers share its cache, so they are asked one at a time, in turn."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self._reported: dict[str, list[dict[str, Any]]] = {}  # by worker, the latest last
        self._refreshing: asyncio.Task[None] | None = None
        self._refresh_at = 0.0

    def latest(self) -> list[dict[str, Any]]:
        """What is known now. It starts the next round, but never waits for a worker."""
        if monotonic() >= self._refresh_at and (
            self._refreshing is None or self._refreshing.done()
        ):
            self._refresh_at = monotonic() + REFRESH_SECONDS
            self._refreshing = asyncio.create_task(self._refresh())
        workers = self.scheduler.workers
        self._reported = {a: found for a, found in self._reported.items() if a in workers}
        caches = {
            (workers[address].host, cache["directory"]): cache
            for address, found in self._reported.items()
            for cache in found
        }
        return [{"host": host, **caches[host, directory]} for host, directory in sorted(caches)]

    async def _refresh(self) -> None:
        order = {address: turn for turn, address in enumerate(self._reported)}
        nodes = defaultdict(list)
        for address, worker in self.scheduler.workers.items():
            nodes[worker.host].append(address)
        asked: set[str] = set()
        for addresses in nodes.values():
            addresses.sort(key=lambda address: order.get(address, -1))
            cache_users = [address for address in addresses if self._reported.get(address)]
            # The one asked longest ago, and one that is known to use a cache.
            asked.update(addresses[:1], cache_users[:1])
        await asyncio.gather(*map(self._ask, asked))

    async def _ask(self, address: str) -> None:
        # A worker that is leaving or stuck has nothing to show, and Dask reports that itself.
        with suppress(Exception):
            async with asyncio.timeout(TIMEOUT_SECONDS):
                if address not in self._reported:
                    await self._send(address, op="run", function=pickle.dumps(_add_handler))
                found = await self._send(address, op=OPERATION)
                self._reported.pop(address, None)
                self._reported[address] = list(found)

    async def _send(self, address: str, **message: Any) -> Any:
        return (await self.scheduler.broadcast(msg=message, workers=[address]))[address]


def _add_handler(dask_worker: Worker) -> None:
    """Give the worker an operation of ours, as each ``run`` would add a line to its log."""
    dask_worker.handlers[OPERATION] = _handle


async def _handle() -> list[dict[str, Any]]:
    return await asyncio.to_thread(_read_stats)


def _read_stats() -> list[dict[str, Any]]:
    found = []
    for store in stores_in_use():
        if store.index.home and os.path.exists(store.index.home):
            with suppress(Exception):
                found.append({"directory": store.directory, **store.stats()})
    return found
