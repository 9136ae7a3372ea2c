"""The digests by which a checkpoint tells whether a saved state is of this data.

A result's fingerprint would be too strict here. It covers all that a function can reach, such as
the log that it writes, and a state must still load after those have changed. So the user's
functions count by their code and their plain arguments, and only Dask's readers by their files.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from dask_hybrid._compat import Alias, GraphNode, Task, TaskRef
from dask_hybrid.functions.step import name_of, wrappers
from dask_hybrid.graph.protocols import Key
from dask_hybrid.graph.reading import Block, Bound, Rejects
from dask_hybrid.graph.subgraph import toposort
from dask_hybrid.graph.unfusing import is_fused
from dask_hybrid.hashing.code import closed_over, code_digest
from dask_hybrid.pipeline.callees import PurityScanner
from dask_hybrid.resultcache.legacy import LegacyDigests
from dask_hybrid.stream.sources.source import Pieces, Source

_PLAIN = frozenset({str, bytes, int, float, bool, complex, type(None), range, slice})
_DEPTH = 12


def signature(source: Source) -> dict[str, Any]:
    outliner = _Outliner()
    if source.elements is not None:
        elements = hashlib.blake2b(digest_size=8)
        for start in range(0, len(source.elements), 1024):
            outline = outliner.of(list(source.elements[start : start + 1024]))
            elements.update(ascii(outline).encode())
        digest = elements.hexdigest()
    else:
        digest = _graph_digest(source, outliner)
    return {
        "kind": source.kind,
        **_partitioning(len(source.graph.keys), source.sizes),
        "steps": [op.name for op in source.ops],
        "code": _digest([(op.kind, outliner.of(op.call)) for op in source.ops]),
        "source": digest,
    }


def as_of_version_1(current: dict[str, Any], pieces: Pieces) -> dict[str, Any]:
    """A state of version 1 describes the pieces, which depend on the batch size."""
    return current | _partitioning(len(pieces), pieces.sizes)


def _partitioning(count: int, sizes: Sequence[int] | None) -> dict[str, Any]:
    samples = None if sizes is None else int(sum(sizes))
    return {"samples": samples, "pieces": _digest(count, [int(size) for size in sizes or ()])}


def _graph_digest(source: Source, outliner: _Outliner) -> str:
    graph, scanner = source.graph, PurityScanner()
    keys, *others = source.identity or [graph.keys]
    tasks = {key: graph.tasks.get(key) for key in toposort(keys, graph.inputs_of)}
    files = outliner.digests.files(
        (key, task)
        for key, task in tasks.items()
        if task is not None and not scanner.has_user_code(task)
    )
    found: dict[Key, str] = {}
    for key, task in tasks.items():
        if task is None:
            found[key] = str(key)  # held by the cluster, under a name that its graph gave it
        else:
            found[key] = _digest(outliner.of(task, found), files.get(key, []))
    return _digest([found[key] for key in keys], *map(outliner.of, others))


class _Outliner:
    """Reduces a value to plain data that is equal in every process."""

    def __init__(self) -> None:
        self.digests = LegacyDigests()
        self._functions: dict[int, tuple[Any, Any]] = {}

    def of(self, value: Any, known: Mapping[Key, Any] = {}, depth: int = _DEPTH) -> Any:
        if type(value) in _PLAIN:
            return value
        if not depth:
            return type(value).__name__
        each = partial(self.of, known=known, depth=depth - 1)
        if isinstance(value, GraphNode | TaskRef):
            return self._of_node(value, known, depth)
        if isinstance(value, list | tuple):
            return list(value) if _PLAIN.issuperset(map(type, value)) else list(map(each, value))
        if isinstance(value, dict):
            return sorted(ascii((each(key), each(item))) for key, item in value.items())
        if isinstance(value, os.PathLike):
            return getattr(value, "path", None) or os.fspath(value)
        if isinstance(value, Block):
            return each(value.task)
        if isinstance(value, Rejects):
            return "not", each(value.predicate)
        if isinstance(value, Bound):
            return each(value.function), self._settings(
                [*value.before, *value.after], value.keywords
            )
        if callable(value):
            return self._of_function(value)
        return self.digests.of_value(value)

    def _of_node(self, node: Any, known: Mapping[Key, Any], depth: int) -> Any:
        if isinstance(node, Alias | TaskRef):
            return known.get(node.target if isinstance(node, Alias) else node.key)
        if not isinstance(node, Task):
            return self.of(node.value, known, depth)
        if not is_fused(node):
            return self.of([node.func, node.args, node.kwargs], known, max(depth, 6))
        # Keys often hold a random token, so they must not count.
        inner, output, names = node.args[:3]
        done = {name: self.of(arg, known) for name, arg in zip(names, node.args[3:], strict=True)}
        left = dict(inner)
        while output not in done:
            ready = [k for k, t in left.items() if left.keys().isdisjoint(t.dependencies - {k})]
            done.update((key, _digest(self.of(left.pop(key), done))) for key in ready)
        return done[output]

    def _of_function(self, function: Any) -> Any:
        if id(function) not in self._functions:
            layers = list(wrappers(function))
            given = [self._settings(f.args, f.keywords) for f in layers if type(f) is partial]
            body = layers[-1]
            own = not str(getattr(body, "__module__", "")).startswith(("dask.", "numpy", "pandas"))
            held = closed_over(body).values() if own and hasattr(body, "__closure__") else []
            code = code_digest(body) if own else None
            outline = name_of(function), code, given, self._settings(held, {})
            self._functions[id(function)] = function, outline
        return self._functions[id(function)][1]

    def _settings(self, args: Any, keywords: Mapping[str, Any]) -> Any:
        """The arguments that cannot change while the stream runs."""

        def fixed(value: Any) -> Any:
            if type(value) is tuple:
                return list(map(fixed, value))
            return value if type(value) in _PLAIN else type(value).__name__

        return list(map(fixed, args)), sorted((k, fixed(v)) for k, v in keywords.items())


def _digest(*parts: Any) -> str:
    return hashlib.blake2b(ascii(parts).encode(), digest_size=8).hexdigest()
