"""The array libraries that a hybrid function can use, each a small adapter."""

from __future__ import annotations

import logging
from typing import Any

from dask_hybrid.devices.libraries.base import Library
from dask_hybrid.devices.libraries.cudf import CuDF
from dask_hybrid.devices.libraries.cupy import CuPy
from dask_hybrid.devices.libraries.torch import Torch

logger = logging.getLogger(__name__)

LIBRARIES: dict[str | None, Library] = {
    library.name: library for library in (CuPy(), Torch(), CuDF(), Library())
}


def imported() -> list[Library]:
    """The libraries whose objects can exist in this process."""
    return [library for library in LIBRARIES.values() if library.imported()]


def on_device(value: Any) -> bool:
    return any(library.on_device(value) for library in imported())


def free_cached_blocks() -> None:
    """Have each library's memory pool give its unused blocks back to the device."""
    for library in imported():
        try:
            library.free()
        except Exception as error:  # it may be one that cannot use this GPU
            logger.debug("%s could not free its memory: %s", library.name, error)
