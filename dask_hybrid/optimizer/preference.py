"""Which stages belong on a GPU."""

from __future__ import annotations

from typing import TYPE_CHECKING

from dask_hybrid.optimizer.stages import Stage

if TYPE_CHECKING:
    from distributed import Client


class Preference:
    def __init__(self, client: Client | None) -> None:
        self._known: dict[Stage, str | None] = {}

    def device(self, stage: Stage) -> str | None:
        if stage not in self._known:
            self._known[stage] = self._examine(stage)
        return self._known[stage]

    def _examine(self, stage: Stage) -> str | None:
        if stage.is_data:
            return None
        if not any(each.has_gpu_body for each in stage.traits.hybrids):
            return "cpu"
        return "gpu" if stage.op.hybrid and stage.op.kind in ("map", "block") else "mixed"
