"""A folder behind an emulated remote link: HTTP on loopback, from a process of its own.

with slow_server(folder, latency=0.02) as server:
    fsspec.open(f"{server.url}/name")
    server.sent  # bytes of bodies so far
"""

from __future__ import annotations

import asyncio
import os
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from urllib.parse import quote

SLICE = 256 * 1024


@dataclass(frozen=True)
class Server:
    url: str

    @property
    def sent(self) -> int:
        """Bytes of bodies sent so far."""
        return self._counts()[0]

    @property
    def requests(self) -> int:
        return self._counts()[1]

    def _counts(self) -> list[int]:
        with urllib.request.urlopen(f"{self.url}/.counts") as reply:
            return [int(count) for count in reply.read().split()]


@contextmanager
def slow_server(
    root: str | os.PathLike[str],
    latency: float = 0.02,
    stream_rate: float = 25e6,
    link_rate: float = 200e6,
) -> Iterator[Server]:
    """Serve `root`, with ranges and ETags, and its folders as pages of links or as S3 buckets.

    Each request waits `latency` seconds. A body then flows at `stream_rate` bytes a second at
    most, and all bodies together at `link_rate`.
    """
    # Not multiprocessing, which asv's own processes may not use.
    command = [sys.executable, __file__, *map(str, (root, latency, stream_rate, link_rate))]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield Server(f"http://127.0.0.1:{int(process.stdout.readline())}")
        finally:
            process.kill()


def _etag(status: os.stat_result) -> str:
    return f'"{status.st_mtime_ns}-{status.st_ino}"'


@cache
def _keys(bucket: Path) -> list[tuple[str, str]]:
    """Each key and its XML, as at the first listing, which spares the clients' cores."""
    files = ((str(p.relative_to(bucket)), p.stat()) for p in bucket.rglob("*") if p.is_file())
    return sorted(
        (
            key,
            f"<Contents><Key>{key}</Key><Size>{status.st_size}</Size><ETag>{_etag(status)}</ETag>"
            "<LastModified>2024-01-01T00:00:00.000Z</LastModified></Contents>",
        )
        for key, status in files
    )


def _list_bucket(bucket: Path, query: Mapping[str, str]) -> str:
    """A page of S3's ListObjectsV2, with no regard for a delimiter."""
    after = query.get("continuation-token") or query.get("start-after", "")
    prefix, most = query.get("prefix", ""), int(query.get("max-keys", 1000))
    found = [each for each in _keys(bucket) if each[0] > after and each[0].startswith(prefix)]
    page = found[:most]
    body = f"<KeyCount>{len(page)}</KeyCount>" + "".join(xml for _, xml in page)
    if len(found) > most:
        body += "<IsTruncated>true</IsTruncated>"
        body += f"<NextContinuationToken>{page[-1][0]}</NextContinuationToken>"
    return f"<ListBucketResult>{body}</ListBucketResult>"


async def _serve(root: Path, latency: float, stream_rate: float, link_rate: float) -> None:
    from aiohttp import web

    sent = requests = 0
    link_busy_until = 0.0

    async def answer(request: web.BaseRequest) -> web.StreamResponse:
        nonlocal sent, requests, link_busy_until
        if request.path == "/.counts":
            return web.Response(text=f"{sent} {requests}")
        requests += 1
        await asyncio.sleep(latency)
        path = (root / request.path.lstrip("/")).resolve()
        if not (path.is_relative_to(root) and path.exists()):
            return web.Response(status=404)
        if "list-type" in request.query:
            return web.Response(text=_list_bucket(path, request.query), content_type="text/xml")
        if path.is_dir() and "Authorization" in request.headers:  # S3 has no folders.
            return web.Response(status=404)
        if path.is_dir():
            names = (quote(child.name) + "/" * child.is_dir() for child in sorted(path.iterdir()))
            page = "".join(f'<a href="{name}"></a>' for name in names)
            return web.Response(text=page, content_type="text/html")
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            start, stop, _ = request.http_range.indices(status.st_size)
            reply = web.StreamResponse(headers={"ETag": _etag(status)})
            if "Range" in request.headers:
                if start >= stop:
                    return web.Response(status=416)
                reply.set_status(206)
                reply.headers["Content-Range"] = f"bytes {start}-{stop - 1}/{status.st_size}"
            reply.content_length = stop - start
            with suppress(ConnectionError):  # Clients hang up in mid-body.
                await reply.prepare(request)
                for at in range(start, stop if request.method == "GET" else start, SLICE):
                    data = os.pread(file.fileno(), min(SLICE, stop - at), at)
                    now = time.monotonic()
                    link_busy_until = max(link_busy_until, now) + len(data) / link_rate
                    await asyncio.sleep(max(link_busy_until - now, len(data) / stream_rate))
                    sent += len(data)
                    await reply.write(data)
            return reply

    loop = asyncio.get_running_loop()
    server = await loop.create_server(
        web.Server(answer, access_log=None), "127.0.0.1", 0, backlog=1024
    )
    print(server.sockets[0].getsockname()[1], flush=True)
    await loop.run_in_executor(None, sys.stdin.read)  # It ends when its parent does.


if __name__ == "__main__":
    del sys.path[0]  # The neighbouring benchmarks must not shadow anything.
    asyncio.run(_serve(Path(sys.argv[1]).resolve(), *map(float, sys.argv[2:])))
