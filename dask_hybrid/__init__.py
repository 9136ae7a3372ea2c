"""CPU/GPU scheduling, a local-SSD file cache and a graph optimizer for Dask."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dask_hybrid.declare.check import check
    from dask_hybrid.declare.hybrid import hybrid
    from dask_hybrid.declare.step import rng, step
    from dask_hybrid.deploy import HybridCluster
    from dask_hybrid.devices.current import device
    from dask_hybrid.loader import stream
    from dask_hybrid.observe.report import report
    from dask_hybrid.observe.status import status
    from dask_hybrid.observe.story import story
    from dask_hybrid.optimizer import explain, optimize
    from dask_hybrid.scheduling.plugin import HybridScheduler

__all__ = [
    "HybridCluster",
    "HybridScheduler",
    "check",
    "device",
    "explain",
    "hybrid",
    "optimize",
    "report",
    "rng",
    "status",
    "step",
    "story",
    "stream",
]

# Names load on first use, so that `ssdcache::` never imports `distributed`.
_HOMES = {
    "HybridCluster": "deploy",
    "HybridScheduler": "scheduling.plugin",
    "check": "declare.check",
    "device": "devices.current",
    "explain": "optimizer",
    "hybrid": "declare.hybrid",
    "optimize": "optimizer",
    "report": "observe.report",
    "rng": "declare.step",
    "status": "observe.status",
    "step": "declare.step",
    "story": "observe.story",
    "stream": "loader",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("dask-hybrid")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
