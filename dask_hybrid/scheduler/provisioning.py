"""How a cluster manager tells the scheduler plugin that GPU workers are on their way.

`HybridCluster` implements it, so that tasks which wait for a queued GPU job raise no warning.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol, runtime_checkable

if TYPE_CHECKING:
    from distributed import Scheduler


@runtime_checkable
class GpuProvisioner(Protocol):
    """A scheduler plugin that starts GPU workers."""

    def expects_gpu(self) -> bool:
        """Whether a GPU worker has been asked for, or would be if tasks needed one."""


def is_gpu_expected(scheduler: Scheduler) -> bool:
    """Whether any of the scheduler's plugins expects a GPU worker."""
    return any(
        isinstance(plugin, GpuProvisioner) and plugin.expects_gpu()
        for plugin in scheduler.plugins.values()
    )
