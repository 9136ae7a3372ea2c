"""Which stages belong on a GPU."""

from __future__ import annotations

from functools import cached_property

from dask_hybrid.core import config
from dask_hybrid.core.durations import history
from dask_hybrid.core.durations.curves import Curve
from dask_hybrid.functions.hybrid import Hybrid
from dask_hybrid.optimizer.stages import Stage

_LINK = 12e9  # bytes a second between host and device


class Preference:
    """A hybrid function prefers the GPU unless it is kept off it or has been slower there."""

    def __init__(self) -> None:
        self._known: dict[Stage, str | None] = {}

    def device(self, stage: Stage) -> str | None:
        """The stage's class, as `Fusion` describes them."""
        if stage not in self._known:
            self._known[stage] = self._examine(stage)
        return self._known[stage]

    def _examine(self, stage: Stage) -> str | None:
        if stage.is_data:
            return None
        if not any(map(self._prefers_gpu, stage.callees.hybrids)):
            return "cpu"
        # Only a bare call can be handed an array that is still on the device.
        return "gpu" if stage.op.hybrid and stage.op.kind in ("map", "block") else "mixed"

    def _prefers_gpu(self, function: Hybrid) -> bool:
        if function.pool:
            return function.pool == "gpu"
        name = f"{function.__name__}:{function.code}"
        cpu, gpu = self._curves.get((name, "cpu")), self._curves.get((name, "gpu"))
        if not (cpu and gpu and (sizes := cpu.points.keys() & gpu.points.keys())):
            return True
        on_cpu, on_gpu = cpu.points[max(sizes)], gpu.points[max(sizes)]
        # Fusing saves the upload and the download, so they do not count against it.
        return on_gpu.seconds - 2 * on_gpu.nbytes / _LINK <= on_cpu.seconds

    @cached_property
    def _curves(self) -> dict[tuple[str, str], Curve]:
        """The scheduler's latest durations for each hybrid function that ran with no other."""
        learned = history.load(history.folder()) if config.get("history") else []
        return {
            (model.functions[0], hardware.pool): curve
            for model, hardware, curve in learned
            if len(model.functions) == 1
        }
