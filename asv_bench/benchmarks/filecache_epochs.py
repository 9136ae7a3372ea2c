"""Training over remote files, as a multiple of the time that it takes on local disk.

The link and the training step, a sleep, are emulated. Every byte that is read is checked.
"""

import random
import sys
import tempfile
import time
import zlib
from functools import partial
from pathlib import Path

import fsspec

from .scale import QUICK
from .slow_server import slow_server

# Files, bytes in each, and seconds of training on each.
WORKLOADS = {
    "small": (20 if QUICK else 600, 110_000, 0.004),
    "large": (2, 2_000_000, 0.02) if QUICK else (24, 16_000_000, 0.1),
}
POLICIES = ["ssdcache", "ssdcache-by-url", "simplecache", "copy-first"]


def start(policy, sources, urls, folder):
    """Do what `policy` does before an epoch. The function that opens a file, and its paths."""
    if policy == "local":
        return open, sources
    if policy == "copy-first":
        copies = [str(folder / source.name) for source in sources]
        if not folder.exists():
            fsspec.filesystem("http").get(urls, copies)
        return open, copies
    if policy == "ssdcache-by-url":  # Each file is opened by its URL, with no filesystem kept.
        fsspec.url_to_fs(f"ssdcache::{urls[0]}", cache_storage=folder)[0].prefetch(urls)
        return partial(fsspec.open, cache_storage=folder), [f"ssdcache::{url}" for url in urls]
    fs = fsspec.filesystem(policy, target_protocol="http", cache_storage=str(folder))
    if policy == "ssdcache":
        fs.prefetch(urls)
    return fs.open, urls


def measure(workload, policies=POLICIES):
    """By policy: the first and the second epoch over local disk's, and the copies sent."""
    count, size, step = WORKLOADS[workload]
    results = {}
    with tempfile.TemporaryDirectory() as scratch, slow_server(scratch) as server:
        sources = [Path(scratch, f"{number}.bin") for number in range(count)]
        checksums = []
        for number, source in enumerate(sources):
            source.write_bytes(random.Random(number).randbytes(size))
            checksums.append(zlib.crc32(source.read_bytes()))
        urls = [f"{server.url}/{source.name}" for source in sources]
        fsspec.filesystem("http").info(urls[0])
        for policy in ("ssdcache", "simplecache"):  # Imports are not timed.
            fsspec.get_filesystem_class(policy)

        for policy in ["local", *policies]:
            sent, times = server.sent, []
            began = time.perf_counter()
            for _ in range(2):
                opener, paths = start(policy, sources, urls, Path(scratch, policy))
                for path, checksum in zip(paths, checksums, strict=True):
                    with opener(path, "rb") as file:
                        if zlib.crc32(file.read()) != checksum:
                            raise AssertionError(f"{policy} misread {path}")
                    time.sleep(step)
                times.append(time.perf_counter() - began - sum(times))
            results[policy] = *times, (server.sent - sent) / (count * size)
    local = min(results.pop("local")[:2])
    return {name: (a / local, b / local, copies) for name, (a, b, copies) in results.items()}


class Epochs:
    params = (list(WORKLOADS), POLICIES)
    param_names = ("workload", "policy")
    unit = "ratio"
    timeout = 300

    def setup_cache(self):
        return {workload: measure(workload) for workload in WORKLOADS}

    def track_first_epoch(self, results, workload, policy):
        """Target for ssdcache: at most 1.06."""
        return results[workload][policy][0]

    def track_second_epoch(self, results, workload, policy):
        """Target for ssdcache: at most 1.05."""
        return results[workload][policy][1]

    def track_copies_sent(self, results, workload, policy):
        """Target for ssdcache: at most 1.02."""
        return results[workload][policy][2]


if __name__ == "__main__":
    for workload in WORKLOADS:
        for policy, (first, second, copies) in measure(workload, sys.argv[1:] or POLICIES).items():
            print(
                f"{workload:6} {policy:15} first epoch {first:5.2f}, second {second:5.2f} "
                f"times local disk (emulated link); {copies:.2f} copies sent",
                flush=True,
            )
