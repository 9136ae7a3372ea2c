"""An asv benchmark made from one function that measures several named figures side by side."""

from __future__ import annotations

import argparse
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from statistics import median

from .scale import QUICK


def tracked(measure, names, unit="ratio", timeout=120 if QUICK else 1800):
    """A benchmark class that calls `measure()` once, and tracks each of `names` in its result."""

    class Benchmark:
        params, param_names = [list(names)], ["figure"]

        def setup_cache(self):
            return measure()

        def track_figure(self, figures, name):
            return figures[name]

    # asv tells caches apart by setup_cache's module and line, which must then be `measure`'s.
    Benchmark.setup_cache.__wrapped__ = measure
    Benchmark.setup_cache.__module__ = measure.__module__
    Benchmark.setup_cache.timeout = Benchmark.timeout = timeout
    Benchmark.track_figure.unit = unit
    Benchmark.measure = staticmethod(measure)
    Benchmark.__name__ = Benchmark.__qualname__ = measure.__name__.title().replace("_", "")
    Benchmark.__module__ = measure.__module__
    return Benchmark


def in_new_process(function, *args):
    """`function`'s result in a process that has yet to import or compute anything for it."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def main(*benchmarks):
    """Print the figures of the benchmarks named on the command line, or of all."""
    by_name = {benchmark.__name__.lower(): benchmark for benchmark in benchmarks}
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*", type=str.lower, help=f"of: {', '.join(by_name)}")
    parser.add_argument("--runs", type=int, default=1, help="print their median and range")
    options = parser.parse_args()
    if unknown := set(options.names) - set(by_name):
        parser.error(f"no benchmark is named {', '.join(unknown)}")
    for benchmark in map(by_name.get, options.names or by_name):
        runs = [benchmark.measure() for _ in range(options.runs)]
        for name in runs[0]:
            values = [run[name] for run in runs]
            spread = f"  ({min(values):.3f} to {max(values):.3f})" if options.runs > 1 else ""
            print(f"{benchmark.__name__:12} {name:52} {median(values):9.3f}{spread}", flush=True)
