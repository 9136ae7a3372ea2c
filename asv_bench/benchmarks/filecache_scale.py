"""What the cache costs when it holds many entries, or copies a huge one."""

import subprocess
import sys
import tempfile
from pathlib import Path

import fsspec

from dask_hybrid.core.storage.store import Blobs

from .scale import QUICK
from .slow_server import slow_server

FEW, MANY = (100, 1000) if QUICK else (1000, 100_000)
HUGE = 50_000_000 if QUICK else 2_000_000_000
SAMPLE = 50 if QUICK else 500

# A fresh process, so that nothing is remembered: seconds to open the cache, and for a first hit.
HITS = """
import statistics, sys, time, fsspec
folder, *paths = sys.argv[1:]
fsspec.get_filesystem_class("ssdcache")
times = [time.perf_counter()]
fs = fsspec.filesystem("ssdcache", target_protocol="file", cache_storage=folder, check="never")
for path in paths:
    assert fs.cat_file(path) == b"cached"
    times.append(time.perf_counter())
print(times[1] - times[0], statistics.median(b - a for a, b in zip(times[1:], times[2:])))
"""

COPY = """
import sys, fsspec
fs = fsspec.filesystem("ssdcache", target_protocol="http", cache_storage=sys.argv[1])
assert fs.prefetch(sys.argv[2]).wait() and fs.is_cached(sys.argv[2])
print(next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1])
"""


def run(script, *arguments):
    output = subprocess.check_output([sys.executable, "-c", script, *map(str, arguments)])
    return [float(word) for word in output.split()]


def growth():
    """Opening the cache, and a hit, with many entries over the same with few."""
    with tempfile.TemporaryDirectory() as scratch:
        paths = [Path(scratch, f"{number}.bin") for number in range(SAMPLE)]
        folders = {count: Path(scratch, f"cache-{count}") for count in (FEW, MANY)}
        for path in paths:
            path.write_bytes(b"cached")
        for count, folder in folders.items():
            # Results are entries like any other, and far quicker to make than files.
            blobs = Blobs(folder)
            fs = fsspec.filesystem("ssdcache", target_protocol="file", cache_storage=folder)
            for number in range(count):
                if number % (count // SAMPLE):
                    blobs.put(str(number), [b""])
                else:
                    fs.cat_file(paths[number // (count // SAMPLE)])
            assert fs.stats()["files"] + fs.stats()["results"] == count
        for path in paths:  # A miss would now show.
            path.unlink()
        rounds = [
            [run(HITS, folder, *paths) for folder in folders.values()]
            for _ in range(1 if QUICK else 11)
        ]
    few, many = zip(*rounds, strict=True)
    # The best of each, since one slice of the scheduler outweighs what is measured.
    return [min(times[i] for times in many) / min(times[i] for times in few) for i in range(2)]


def peak_memory():
    """Megabytes of the whole process, at most, while it copies the huge object."""
    with tempfile.TemporaryDirectory() as scratch, slow_server(scratch, 0, 1e10, 1e10) as server:
        with Path(scratch, "huge").open("wb") as file:
            file.truncate(HUGE)
        return run(COPY, Path(scratch, "cache"), f"{server.url}/huge")[0] * 1024 / 1e6


class Growth:
    unit = "ratio"
    timeout = 600

    def setup_cache(self):
        return growth()

    def track_opening(self, ratios):
        """Target: 1."""
        return ratios[0]

    def track_hit(self, ratios):
        """Target: 1."""
        return ratios[1]


class Memory:
    unit = "MB"
    timeout = 300

    def track_peak_while_copying(self):
        """Target: under 200."""
        return peak_memory()


if __name__ == "__main__":
    opening, hit = growth()
    print(f"{MANY:,} entries over {FEW:,}: opening {opening:.2f}, a hit {hit:.2f}")
    print(f"peak memory while copying {HUGE / 1e9:g} GB: {peak_memory():.0f} MB")
