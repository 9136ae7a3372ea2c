"""The task at a cache point: it loads its result, or else computes and stores it."""

from __future__ import annotations

import logging
import socket
from collections import ChainMap
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from dask_hybrid import config
from dask_hybrid._compat import Alias, DataNode, GraphNode
from dask_hybrid.devices.calls import to_host
from dask_hybrid.devices.current import current_worker
from dask_hybrid.functions.fused import DeviceSubgraph
from dask_hybrid.functions.hybrid import Hybrid
from dask_hybrid.graph.reading import rewired
from dask_hybrid.graph.subgraph import Subgraph, evaluate
from dask_hybrid.resultcache import results
from dask_hybrid.resultcache.fingerprint import Fingerprint, Fingerprinter, Unfingerprintable

logger = logging.getLogger(__name__)

Key = Hashable


@dataclass(frozen=True)
class Location:
    """The cache settings of the process that planned. Those that it starts may not have them."""

    host: str = field(default_factory=socket.gethostname)
    directory: Path = field(default_factory=config.cache_directory)
    max_size: int | None = field(default_factory=lambda: config.get("cache.max-size"))

    def here(self, *, on_worker: bool) -> dict[str, Any]:
        """Keywords for `results`. A worker's own settings come first."""
        if self.host != socket.gethostname() or (on_worker and config.get("cache.directory")):
            return {}
        return {"directory": self.directory, "max_size": self.max_size}


@dataclass(eq=False)
class Recipe:
    """Upstream tasks that were left out of the graph because a hit is expected."""

    tasks: dict[Key, GraphNode]


@dataclass(eq=False)
class Cached:
    """`program`, through the result cache.

    Its fingerprint is taken where and when it runs, so it is true of the code, the data and the
    files as they are then. Only inputs that other tasks make have one from planning, in `known`,
    and `load_or_compute` checks that those still hold.

    With a `recipe`, the inputs in `known` are not passed but made on a miss. The last argument is
    then a second recipe, with the tasks that several partitions share.
    """

    hybrids: tuple[Hybrid, ...]  # for the scheduler to find
    program: Subgraph
    known: dict[Key, Fingerprint]
    location: Location
    recipe: Recipe | None = None

    @property
    def __name__(self) -> str:
        return f"cached-{self.program.__name__}"

    @property
    def arguments(self) -> list[Key]:
        return [key for key in self.program.inputs if not (self.recipe and key in self.known)]

    def __call__(self, *values: Any) -> Any:
        inputs = dict(zip(self.arguments, values, strict=False))

        def compute() -> Any:
            if self.recipe:
                tasks = ChainMap(self.recipe.tasks, values[-1].tasks)
                inputs.update(zip(self.known, evaluate(tasks, list(self.known)), strict=True))
            value = self.program(*(inputs[key] for key in self.program.inputs))
            # The entry may be read by a worker that has no GPU.
            return to_host(value) if isinstance(self.program, DeviceSubgraph) else value

        fingerprinter = Fingerprinter()
        try:
            data = {
                key: fingerprinter.of(DataNode("", value))
                for key, value in inputs.items()
                if key not in self.known
            }
            fingerprint = self.fingerprint(data, fingerprinter)
        except Unfingerprintable as refusal:
            _report(self.program.names[self.program.output], str(refusal))
            return compute()
        where = self.location.here(on_worker=current_worker() is not None)
        return results.load_or_compute(fingerprint, compute, **where)

    def fingerprint(
        self, inputs: Mapping[Key, Fingerprint], fingerprinter: Fingerprinter
    ) -> Fingerprint:
        found = {key: self.known.get(key) or inputs[key] for key in self.program.inputs}
        for key, task in self.program.tasks.items():
            found[key] = fingerprint_task(task, found, fingerprinter)
        return found[key]


def fingerprint_task(
    task: GraphNode, inputs: Mapping[Key, Fingerprint], fingerprinter: Fingerprinter
) -> Fingerprint:
    """The fingerprint of a task's result, given those of its inputs. Its keys play no part.

    A result has one fingerprint however the tasks behind it are grouped or cached.
    """
    if isinstance(cached := getattr(task, "func", None), Cached):
        return cached.fingerprint(inputs, fingerprinter)
    stand_ins = {key: DataNode("", inputs[key]) for key in task.dependencies}
    if isinstance(task, Alias):
        return inputs[task.target]
    return fingerprinter.of(rewired(task, None, stand_ins) if stand_ins else task)


def present(digests: list[str], location: Location, dask_worker: Any = None) -> list[str]:
    """Those of `digests` that this node has."""
    where = location.here(on_worker=dask_worker is not None)
    return [digest for digest in digests if results.contains(digest, **where)]


@lru_cache(maxsize=32)
def _report(name: str, reason: str) -> None:
    logger.warning("%s was computed but not cached: %s", name, reason)
