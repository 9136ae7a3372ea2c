"""One object to be read, and the settings under which to read it."""

from __future__ import annotations

from typing import NamedTuple

from dask_hybrid.filecache.sources.base import Source
from dask_hybrid.filecache.space import Room
from dask_hybrid.filecache.store import Store


class Settings(NamedTuple):
    store: Store
    room: Room
    check: str | float
    connections: int
    retries: int
    timeout: float


class Remote(NamedTuple):
    source: Source
    path: str
    key: bytes
    settings: Settings
