"""CPU/GPU scheduling, a local-SSD file cache and a graph optimizer for Dask."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dask_hybrid.declare.hybrid import hybrid
    from dask_hybrid.declare.step import rng, step
    from dask_hybrid.devices.current import device
    from dask_hybrid.observe.status import status
    from dask_hybrid.observe.story import story
    from dask_hybrid.optimizer import explain, optimize
    from dask_hybrid.scheduling.plugin import HybridScheduler

__all__ = [
    "HybridScheduler",
    "device",
    "explain",
    "hybrid",
    "optimize",
    "rng",
    "status",
    "step",
    "story",
]

# Names load on first use, so that `ssdcache::` never imports `distributed`.
_HOMES = {
    "HybridScheduler": "scheduling.plugin",
    "device": "devices.current",
    "explain": "optimizer",
    "hybrid": "declare.hybrid",
    "optimize": "optimizer",
    "rng": "declare.step",
    "status": "observe.status",
    "step": "declare.step",
    "story": "observe.story",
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
