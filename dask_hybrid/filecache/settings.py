"""One object to be read, and the settings under which to read it."""

from __future__ import annotations

from typing import NamedTuple

from dask_hybrid.filecache.sources.base import Source
from dask_hybrid.storage.space import SpaceBudget
from dask_hybrid.storage.store import Store


class Settings(NamedTuple):
    store: Store
    room: SpaceBudget
    check: str | float
    connections: int
    retries: int
    timeout: float


class Remote(NamedTuple):
    source: Source
    path: str
    key: bytes
    settings: Settings
