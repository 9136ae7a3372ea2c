"""Headless Chromium, driven through its DevTools protocol on loopback."""

import asyncio
import base64
import itertools
import os
import shutil
import signal
import subprocess
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import aiohttp

from tests.servers import until

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser"])), None)
FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --hide-scrollbars --remote-debugging-port=0"
)


@contextmanager
def chromium(profile):
    """The address of a new browser's DevTools."""
    root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = [CHROMIUM, *FLAGS.split(), *root, f"--user-data-dir={profile}", "about:blank"]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, start_new_session=True, **quiet) as process:
        try:
            announced = Path(profile, "DevToolsActivePort")

            def has_started():
                assert process.poll() is None, "Chromium did not start"
                return announced.exists() and "\n" in announced.read_text()

            until(has_started)
            yield f"http://127.0.0.1:{announced.read_text().split()[0]}"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


class Tab:
    def __init__(self, socket):
        self.socket = socket
        self.requests, self.errors = [], []
        self._ids = itertools.count()

    async def call(self, method, **params):
        await self.socket.send_json(
            {"id": (id := next(self._ids)), "method": method, "params": params}
        )
        while (message := await self.socket.receive_json()).get("id") != id:
            if message.get("method") == "Network.requestWillBeSent":
                self.requests.append(message["params"]["request"]["url"])
            elif message.get("method") == "Runtime.exceptionThrown":
                self.errors.append(message["params"])
        return message.get("result", {})

    async def value(self, expression):
        reply = await self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        return reply.get("result", {}).get("value")

    async def until(self, expression):
        async with asyncio.timeout(60):
            while not await self.value(expression):
                await asyncio.sleep(0.05)

    async def resize(self, width, height=900):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        await self.call("Emulation.setDeviceMetricsOverride", **size)

    async def screenshot(self):
        return base64.b64decode((await self.call("Page.captureScreenshot"))["data"])


@asynccontextmanager
async def tab(devtools, url):
    async with aiohttp.ClientSession() as session:
        async with session.put(f"{devtools}/json/new") as reply:
            target = await reply.json()
        async with session.ws_connect(target["webSocketDebuggerUrl"], max_msg_size=0) as socket:
            opened = Tab(socket)
            for domain in ("Network", "Runtime"):
                await opened.call(f"{domain}.enable")
            await opened.resize(1280)
            await opened.call("Page.navigate", url=url)
            await opened.until(
                "location.href != 'about:blank' && document.readyState == 'complete'"
            )
            yield opened
        (await session.get(f"{devtools}/json/close/{target['id']}")).release()
