"""Copying to local disk from nginx on loopback, against fsspec's `get` and obstore.

The link is not the limit there, so this shows what a copy costs the processor. It needs nginx on
PATH. obstore is a peer if it is installed.
"""

import asyncio
import importlib.util
import os
import shutil
import socket
import statistics
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import fsspec

from .scale import QUICK

# Files, and bytes in each.
WORKLOADS = {
    "small": (100 if QUICK else 5000, 20_000),
    "large": (2, 10_000_000) if QUICK else (6, 200_000_000),
}
ROUNDS = 1 if QUICK else 3
CONNECTIONS = 32
NGINX = shutil.which("nginx", path=f"{os.environ.get('PATH', '')}:/usr/sbin")
NGINX_CONF = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {{ worker_connections 2048; }}
http {{
    access_log off; sendfile on;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .;
    uwsgi_temp_path .; scgi_temp_path .;
    server {{ listen 127.0.0.1:{port}; root .; }}
}}
"""


@contextmanager
def nginx(root):
    """Serve `root`, and yield its URL."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    (root / "nginx.conf").write_text(NGINX_CONF.format(port=port))
    with subprocess.Popen([NGINX, "-p", root, "-c", "nginx.conf"]) as server:
        try:
            while server.poll() is None and not (root / "nginx.pid").exists():
                time.sleep(0.01)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


def with_ssdcache(url, names, folder):
    fs = fsspec.filesystem("ssdcache", target_protocol="http", cache_storage=folder, min_free=0)
    handle = fs.prefetch([f"{url}/{name}" for name in names])
    if not handle.wait() or handle.errors:
        raise AssertionError(f"The prefetch failed: {handle.errors}")


def with_fsspec(url, names, folder):
    urls, paths = [f"{url}/{name}" for name in names], [f"{folder}/{name}" for name in names]
    fsspec.filesystem("http").get(urls, paths, batch_size=CONNECTIONS)


def with_obstore(url, names, folder):
    from obstore.store import HTTPStore

    store, left = HTTPStore.from_url(url, client_options={"allow_http": True}), iter(names)

    async def work():
        for name in left:
            with open(f"{folder}/{name}", "wb") as file:
                async for piece in (await store.get_async(name)).stream(min_chunk_size=1 << 20):
                    file.write(piece)

    async def copy():
        await asyncio.gather(*(work() for _ in range(CONNECTIONS)))

    asyncio.run(copy())


def seconds(copy, url, names):
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        copy(url, names, folder)
        return time.perf_counter() - began


def rate_over_better_peer(workload):
    count, size = WORKLOADS[workload]
    names, data = [f"{number}.bin" for number in range(count)], os.urandom(size)
    copies = [with_ssdcache, with_fsspec]
    if importlib.util.find_spec("obstore"):
        copies.append(with_obstore)
    with tempfile.TemporaryDirectory() as root, nginx(Path(root)) as url:
        for name in names:
            Path(root, name).write_bytes(data)
        for copy in copies:  # Imports are not timed.
            seconds(copy, url, names[:1])
        rounds = [[seconds(copy, url, names) for copy in copies] for _ in range(ROUNDS)]
    ours, *peers = map(statistics.median, zip(*rounds, strict=True))
    return min(peers) / ours


class Download:
    params = (list(WORKLOADS),)
    param_names = ("workload",)
    unit = "ratio"
    timeout = 300

    def setup(self, workload):
        if not NGINX:
            raise NotImplementedError("nginx is not installed")  # asv then skips it.

    def track_rate_over_better_peer(self, workload):
        """Target: at least 1."""
        return rate_over_better_peer(workload)


if __name__ == "__main__":
    if not NGINX:
        raise SystemExit("This benchmark needs nginx on PATH.")
    for workload in WORKLOADS:
        print(f"{workload:6} {rate_over_better_peer(workload):.2f} of the better peer's rate")
