"""CPU/GPU scheduler, a local-SSD file cache and a graph optimizer for Dask."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

# Not lazily: importing the subpackage later would bind its name here, and hide the function.
from dask_hybrid.stream import mix as mix
from dask_hybrid.stream import stream as stream

if TYPE_CHECKING:
    from dask_hybrid.deploy.cluster import HybridCluster as HybridCluster
    from dask_hybrid.devices.current import device as device
    from dask_hybrid.functions.check import check as check
    from dask_hybrid.functions.hybrid import hybrid as hybrid
    from dask_hybrid.functions.step import rng as rng
    from dask_hybrid.functions.step import step as step
    from dask_hybrid.optimizer import explain as explain
    from dask_hybrid.optimizer import optimize as optimize
    from dask_hybrid.optimizer.installation import install as install
    from dask_hybrid.optimizer.persisting import cache as cache
    from dask_hybrid.scheduler.diagnostics.report import report as report
    from dask_hybrid.scheduler.diagnostics.status import status as status
    from dask_hybrid.scheduler.diagnostics.story import story as story
    from dask_hybrid.scheduler.plugin import HybridScheduler as HybridScheduler

# Names load on first use, so that `ssdcache::` never imports `distributed`.
_HOMES = {
    "HybridCluster": "deploy.cluster",
    "HybridScheduler": "scheduler.plugin",
    "cache": "optimizer.persisting",
    "check": "functions.check",
    "device": "devices.current",
    "explain": "optimizer",
    "hybrid": "functions.hybrid",
    "install": "optimizer.installation",
    "optimize": "optimizer",
    "report": "scheduler.diagnostics.report",
    "rng": "functions.step",
    "status": "scheduler.diagnostics.status",
    "step": "functions.step",
    "story": "scheduler.diagnostics.story",
}
__all__ = sorted([*_HOMES, "mix", "stream"])


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("dask-hybrid")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
