"""What this package's own task functions show of themselves to the scheduler and the optimizer.

A class declares one of these by naming it as a base.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Protocol

from dask_hybrid.core._compat import GraphNode

Key = Hashable


def family(key: Any) -> Any:
    """The name that the keys of one collection share."""
    return key[0] if type(key) is tuple and key else key


class RunsTasks(Protocol):
    """A task's function that runs other tasks, whose files the scheduler should prefetch."""

    def subgraph(self) -> tuple[Mapping[Key, GraphNode], Sequence[Key]]:
        """The tasks, and the keys under which they read the function's arguments."""


class HoldsHybrids(Protocol):
    """A task's function that lists the hybrid functions it calls, so it need not be searched."""

    hybrids: tuple[Any, ...]


class TakesDeviceArrays(Protocol):
    """A task's function that a GPU worker may give `DeviceArray`s, and that may return such."""

    def takes_device_arrays(self) -> bool:
        return True


class HasNoSideEffects(Protocol):
    """A function whose author has promised that it may run an extra time."""


class ReadsCollection(Protocol):
    """A stream, which `explain` takes in place of what it reads."""

    def collection(self) -> Any: ...


def declares(value: object, protocol: type) -> bool:
    """Whether `value`'s class names `protocol` as a base. It is far quicker than `isinstance`."""
    return protocol in type(value).__mro__
