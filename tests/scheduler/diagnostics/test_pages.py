"""The report and the dashboard's page, over HTTP and in a real browser."""

import asyncio
import io
import itertools
from contextlib import AsyncExitStack, asynccontextmanager

import aiohttp
import dask.config
import fsspec
import pytest
from distributed import Event, Scheduler
from PIL import Image

import dask_hybrid as dh
from dask_hybrid.scheduler.diagnostics import dashboard, report
from tests.clusters import LOCAL, Cluster, cluster, until
from tests.scheduler.diagnostics import browser
from tests.scheduler.diagnostics.work import SCRIPT, backlog, timed

TEXT = "document.body.innerText"


@pytest.fixture(scope="module")
def devtools(tmp_path_factory):
    if browser.CHROMIUM is None:
        pytest.skip("Chromium is not on PATH")
    with browser.chromium(tmp_path_factory.mktemp("chromium")) as address:
        yield address


@asynccontextmanager
async def with_dashboard(prefix):
    async with AsyncExitStack() as stack:
        stack.enter_context(dask.config.set({"hybrid.emulate-gpu": True}))
        scheduler = Scheduler(dashboard=True, validate=True, http_prefix=prefix, **LOCAL)
        made = Cluster(await stack.enter_async_context(scheduler), stack)
        for pool in ("cpu", "gpu"):
            await made.add(pool)
        made.client = await made.connect()
        for _ in range(2):
            await made.client.register_plugin(dh.HybridScheduler())
        yield made


def url(made, path):
    return f"http://127.0.0.1:{made.scheduler.http_server.port}{path}"


async def get(made, path):
    async with aiohttp.ClientSession() as session, session.get(url(made, path)) as reply:
        return reply.status, await reply.text()


@pytest.mark.slow
async def test_the_report_draws_every_slot_from_one_file(devtools, tmp_path):
    async with cluster(2, 1, nthreads=2) as made:
        futures = made.client.map(timed("blur", 0.06, 0.02), range(24))
        futures += made.client.map(timed("f", 0.02, 0.02), range(6), key=SCRIPT)
        await made.client.gather(futures)
        path = await dh.report(made.client, str(tmp_path / "new folder" / "run.html"))
    async with browser.tab(devtools, path.as_uri()) as tab:
        text = await tab.value(TEXT)
        for words in ("30 tasks on 6 slots", "lower bound", "% idle", "emulated", "x<script>"):
            assert words in text
        assert await tab.value("document.querySelectorAll('.lane').length") == 6
        assert await tab.value("document.querySelectorAll('.projection').length") == 2
        assert await tab.value("document.querySelectorAll('script, img').length") == 0
        assert await tab.value("window.ran") is None
        picture = Image.open(io.BytesIO(await tab.screenshot())).convert("RGB")
        painted = {"#{:02x}{:02x}{:02x}".format(*rgb): n for n, rgb in picture.getcolors(1 << 20)}
        assert all(painted[colour] > 500 for colour in report.PALETTE[:2])
        await tab.resize(400)
        assert await tab.value("document.documentElement.scrollWidth") <= 400
        assert [u for u in tab.requests if not u.startswith("data:")] == [path.as_uri()]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Scheduler already contains a plugin")
async def test_the_dashboard_page_follows_a_job_without_reloading(devtools, tmp_path):
    (source := tmp_path / "shared.bin").write_bytes(bytes(1000))

    def read():
        options = {"ssdcache": {"cache_storage": str(tmp_path / "ssd")}}
        with fsspec.open(f"ssdcache::file://{source}", **options) as file:
            return len(file.read())

    pytest.importorskip("bokeh")
    async with (
        with_dashboard("/a/b") as made,
        browser.tab(devtools, url(made, "/a/b/hybrid")) as tab,
    ):
        links = await tab.value("[...document.querySelectorAll('.navbar a')].map(a => a.text)")
        assert links.count("Hybrid") == 1 and "Workers" in links
        assert "No job is waiting" in await tab.value(TEXT)
        assert await made.client.submit(read) == 1000
        async with backlog(made, key=SCRIPT):
            await tab.until(f"{TEXT}.includes('0 / 30') && {TEXT}.includes('Fetched')")
            text = await tab.value(TEXT)
            for words in ("projected finish", "no-worker", "emulated", "x<script>", "GPU queue"):
                assert words in text
        await tab.until("document.querySelectorAll('.lane').length == 2")
        assert await tab.value("document.querySelectorAll('#live :is(script, img)').length") == 0
        assert await tab.value("window.ran") is None and not tab.errors
        assert all(request.startswith(url(made, "/")) for request in tab.requests)
        assert (await get(made, "/a/b/status"))[1].count('href="hybrid"') == 1
        assert "Every slot" in (await get(made, "/a/b/hybrid/report"))[1]
        made.scheduler.http_server.stop()
        await made.scheduler.http_server.close_all_connections()
        await tab.until(f"{TEXT}.includes('does not answer')")


def read_when_told(path):
    Event("go").wait()
    with fsspec.open(path) as file:
        return len(file.read())


async def test_without_bokeh_the_page_still_shows_the_copies_or_why_it_is_empty(tmp_path):
    for i in range(100):
        (tmp_path / f"{i}.bin").write_bytes(b"x")
    async with cluster(1, 0) as made:
        paths = [f"ssdcache::file://{tmp_path}/{i}.bin" for i in range(100)]
        futures = made.client.map(read_when_told, paths)
        try:
            await until(made.plugin.manager.prefetcher.progress)
            (done,) = (await dh.status(made.client)).to_dict()["copies"].values()
            status, page = await get(made, "/hybrid")
            story = str(await dh.story(made.client, futures[-1]))
        finally:
            await Event("go").set()
        await made.client.gather(futures)
        assert 0 < done["files"] < 100
        assert status == 200 and "Copying to" in page and f"/ {done['files']}<" in page
        assert "until a node is told to copy" in story
        await made.client.unregister_scheduler_plugin("hybrid")
        assert "was unregistered" in (await get(made, "/hybrid/report"))[1]
        assert (await get(made, "/sitemap.json"))[0] == 200


async def test_a_worker_that_restarts_on_its_port_is_asked_about_its_caches_again(monkeypatch):
    clock = itertools.count(step=dashboard.REFRESH_SECONDS)
    monkeypatch.setattr(dashboard, "monotonic", lambda: next(clock))
    async with cluster(1, 0) as made:
        port = 0
        for _ in range(2):
            await made.cpus[-1].close()
            worker = await made.add("cpu", port=port)
            port = worker.port
            async with asyncio.timeout(10):
                while dashboard.OPERATION not in worker.handlers:
                    await get(made, "/hybrid/live")


async def test_a_report_of_nothing_says_so_and_bad_arguments_are_named(tmp_path):
    async with cluster(1, 0) as made:
        path = await dh.report(made.client, tmp_path / "run.html", last="5 minutes")
        assert "Nothing to show" in path.read_text()
        with pytest.raises(IsADirectoryError, match="is a folder"):
            dh.report(made.client, tmp_path)
        with pytest.raises(ValueError, match="last is 'soon'"):
            dh.report(made.client, path, last="soon")
