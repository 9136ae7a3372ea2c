"""The digests of data and files that a stream's state of version 1 holds."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from dask_hybrid._compat import DataNode, GraphNode
from dask_hybrid.graph.protocols import Key
from dask_hybrid.resultcache.cached import fingerprint_task
from dask_hybrid.resultcache.fingerprint import Fingerprinter, Unfingerprintable


class LegacyDigests:
    """Digests for one signature."""

    def __init__(self) -> None:
        self._taker = Fingerprinter()

    def of_value(self, value: Any) -> str:
        """The digest of data such as an array or a table, or else the name of its type."""
        try:
            return self._taker.of(value, files=False).digest
        except Unfingerprintable:
            return type(value).__name__

    def files(self, readers: Iterable[tuple[Key, GraphNode]]) -> dict[Key, list[Any]]:
        """For each of Dask's own tasks, in order, the files behind it, with their versions."""
        tasks = dict(readers)
        self._taker.look_ahead(task for task in tasks.values() if not task.dependencies)
        prints: dict[Key, Any] = {}
        found = {}
        for key, task in tasks.items():
            if all(need in prints for need in task.dependencies):
                with suppress(Unfingerprintable):
                    prints[key] = fingerprint_task(task, prints, self._taker)
                    if not isinstance(task, DataNode):
                        found[key] = [(each.url, each.version) for each in prints[key].inputs]
        return found
