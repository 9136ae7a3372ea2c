"""Hybrid calls that the optimizer joined in one task, so that their results stay on the GPU."""

from __future__ import annotations

from typing import Any

from dask_hybrid.core.graph.protocols import TakesDeviceArrays
from dask_hybrid.core.graph.subgraph import Subgraph
from dask_hybrid.devices.calls import keep_on_device


class DeviceSubgraph(Subgraph, TakesDeviceArrays):
    def __call__(self, *arguments: Any) -> Any:
        # The partitions of a cuDF collection are on the device, and must stay there.
        if any(type(each).__module__.startswith("cudf") for each in arguments):
            return super().__call__(*arguments)
        return keep_on_device(super().__call__, *arguments)
