"""An asv benchmark made from one function that measures several named figures side by side."""

from __future__ import annotations

import sys

from .scale import QUICK


def tracked(measure, names, unit="ratio", timeout=120 if QUICK else 1800):
    """A benchmark class that calls `measure()` once, and tracks each of `names` in its result."""

    class Benchmark:
        params, param_names = [list(names)], ["figure"]

        def setup_cache(self):
            return measure()

        def track_figure(self, figures, name):
            return figures[name]

    # asv tells caches apart by where setup_cache is written, which must then be `measure`.
    Benchmark.setup_cache.__wrapped__ = measure
    Benchmark.setup_cache.timeout = Benchmark.timeout = timeout
    Benchmark.track_figure.unit = unit
    Benchmark.measure = staticmethod(measure)
    Benchmark.__name__ = Benchmark.__qualname__ = measure.__name__.title().replace("_", "")
    Benchmark.__module__ = measure.__module__
    return Benchmark


def main(*benchmarks):
    """Print the figures of the benchmarks named on the command line, or of all."""
    for benchmark in benchmarks:
        if (
            benchmark.__name__.lower() in [word.lower() for word in sys.argv[1:]]
            or not sys.argv[1:]
        ):
            for name, value in benchmark.measure().items():
                print(f"{benchmark.__name__:12} {name:52} {value:9.3f}", flush=True)
