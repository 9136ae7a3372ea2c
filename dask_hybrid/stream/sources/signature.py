"""Telling whether a saved state is of this data.

A result's fingerprint would be too strict here. It covers all that a function can reach, such as
the log that it writes, and a state must still load after those have changed. So the user's
functions count by their code and their plain arguments, and only Dask's readers by their files.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Mapping
from functools import partial
from typing import Any

from dask_hybrid._compat import Alias, GraphNode, Task, TaskRef
from dask_hybrid.functions.step import name_of, wrappers
from dask_hybrid.graph.reading import Block, Bound, Rejects
from dask_hybrid.graph.unfusing import is_fused
from dask_hybrid.hashing.code import closed_over, code_digest
from dask_hybrid.pipeline.callees import PurityScanner
from dask_hybrid.resultcache.legacy import LegacyDigests
from dask_hybrid.stream.sources.dataset import Dataset
from dask_hybrid.stream.stages.blocks import Key

_PLAIN = frozenset({str, bytes, int, float, bool, complex, type(None), range, slice})
_DEPTH = 12


def signature(dataset: Dataset) -> dict[str, Any]:
    outliner = _Outliner()
    if dataset.elements is not None:
        source = hashlib.blake2b(digest_size=8)
        for start in range(0, len(dataset.elements), 1024):
            source.update(ascii(outliner.of(list(dataset.elements[start : start + 1024]))).encode())
        digest = source.hexdigest()
    else:
        digest = _graph_digest(dataset, outliner)
    return {
        "kind": dataset.kind,
        "samples": None if dataset.sizes is None else int(sum(dataset.sizes)),
        "pieces": _digest(dataset.count, [int(size) for size in dataset.sizes or ()]),
        "steps": [op.name for op in dataset.ops],
        "code": _digest([(op.kind, outliner.of(op.call)) for op in dataset.ops]),
        "source": digest,
    }


def _graph_digest(dataset: Dataset, outliner: _Outliner) -> str:
    upstream, scanner = dataset.upstream, PurityScanner()
    files = outliner.digests.files(
        (key, task)
        for key in upstream.order
        if (task := upstream.tasks.get(key)) is not None and not scanner.has_user_code(task)
    )
    found: dict[Key, str] = {}
    for key in upstream.order:
        if (task := upstream.tasks.get(key)) is None:
            found[key] = str(key)  # held by the cluster, under a name that its graph gave it
        else:
            found[key] = _digest(outliner.of(task, found), files.get(key, []))
    return _digest([found[key] for key in upstream.keys])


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
