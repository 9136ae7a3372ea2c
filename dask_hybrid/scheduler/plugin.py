"""`HybridScheduler`, the plugin that users register: task placement and its dashboard page.

The page reads the state that `lifecycle` holds, so the two are joined here, above both.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from dask_hybrid.scheduler.diagnostics import dashboard
from dask_hybrid.scheduler.lifecycle import PlacementPlugin

if TYPE_CHECKING:
    from distributed import Scheduler


class HybridScheduler(PlacementPlugin):
    """Places hybrid functions on CPU and GPU workers so that both pools finish together.

    If it fails or is unregistered, tasks get their own restrictions back and Dask schedules them.

    Parameters
    ----------
    queue : "tqdp" or "fifo", optional
        The order of jobs: short ones first, with ageing, or by arrival.
        By default ``hybrid.scheduler.queue``.
    plain : "any", "cpu" or "gpu", optional
        Where tasks without a hybrid function may run. By default ``hybrid.scheduler.plain``.
    accelerate : bool, optional
        Let Dask's own array tasks, and so xarray's, use the GPU where that is faster. Results may
        then differ by rounding. By default ``hybrid.scheduler.accelerate``, which is off.

    Examples
    --------
    >>> client.register_plugin(dh.HybridScheduler())
    >>> x.map_blocks(dh.hybrid(f)).compute()
    >>> dh.status(client)
    """

    def on_started(self, scheduler: Scheduler) -> None:
        dashboard.install(scheduler)
