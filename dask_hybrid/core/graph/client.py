"""The Dask client that would run a graph. This module imports neither it nor much else."""

from __future__ import annotations

import sys
from contextlib import suppress
from typing import TYPE_CHECKING

import dask.config

if TYPE_CHECKING:
    from distributed import Client


def current_client() -> Client | None:
    """The client that `dask.compute` would use, blocking or not; None with a local scheduler."""
    distributed = sys.modules.get("distributed")
    if distributed is None:
        return None
    chosen = dask.config.get("scheduler", None)
    if isinstance(owner := getattr(chosen, "__self__", chosen), distributed.Client):
        return owner
    if not chosen or str(chosen).lower() in ("distributed", "dask.distributed"):
        with suppress(ValueError):
            return distributed.get_client()
    return None
