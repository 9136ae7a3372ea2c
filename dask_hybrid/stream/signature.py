"""The digests by which a checkpoint tells whether a saved state is of this data.

They come from the project's hasher, under looser rules than a result's fingerprint. That covers
all that a function can reach, such as the log that it writes, and the versions of its libraries.
A state must still load after those have changed. So the user's functions count by their code and
their plain arguments, and only Dask's readers by their files.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from dask_hybrid.core._compat import Alias, DataNode, GraphNode, TaskRef
from dask_hybrid.core.graph.files import zarr_slices
from dask_hybrid.core.graph.fused import toposort
from dask_hybrid.core.graph.protocols import Key
from dask_hybrid.core.graph.reading import Block, Bound, Rejects
from dask_hybrid.core.hashing import UnhashableError, objects, redact
from dask_hybrid.core.hashing.code import closed_over, code_digest
from dask_hybrid.core.hashing.hasher import Hasher, Inline, Rule, gather
from dask_hybrid.functions.step import name_of, wrappers
from dask_hybrid.optimizer.pipeline.callees import PurityScanner
from dask_hybrid.optimizer.resultcache import filesystems
from dask_hybrid.optimizer.resultcache.fingerprints import rule_for
from dask_hybrid.optimizer.resultcache.input_versions import (
    FOLDER,
    PATH,
    TREE,
    InputSource,
    NoVersionError,
    concurrently,
    current_version,
)
from dask_hybrid.optimizer.resultcache.reach import is_url, local_paths, locate
from dask_hybrid.stream.sources.source import Source

#: Raise it when equal data stops having equal digests. Scheme 1 is in `old_states`.
SCHEME = 2
PLAIN = frozenset({str, bytes, int, float, bool, complex, type(None), range, slice})
_ELEMENTS_AT_ONCE = 1024  # A hasher remembers all that it has seen.
Place = tuple[Any, str]  # a filesystem, where None is the local one, and a path
NamedVersion = tuple[str, str]


def signature(source: Source) -> dict[str, Any]:
    sizes = [int(size) for size in source.sizes or ()]
    return {
        "scheme": SCHEME,
        "kind": source.kind,
        "samples": None if source.sizes is None else sum(sizes),
        "pieces": _digest(len(source.graph.keys), sizes),
        "steps": [op.name for op in source.ops],
        "code": _digest([(op.kind, op.call) for op in source.ops]),
        "source": _of_graph(source) if source.elements is None else _of_elements(source.elements),
    }


def outline_of_function(function: Any) -> tuple[Any, ...]:
    """Its name, its code unless that is Dask's, NumPy's or pandas', and its fixed arguments."""
    layers = list(wrappers(function))
    given = [fixed_arguments(f.args, f.keywords) for f in layers if type(f) is partial]
    body = layers[-1]
    own = not str(getattr(body, "__module__", "")).startswith(("dask.", "numpy", "pandas"))
    held = closed_over(body).values() if own and hasattr(body, "__closure__") else []
    return name_of(function), code_digest(body) if own else None, given, fixed_arguments(held, {})


def fixed_arguments(args: Iterable[Any], keywords: Mapping[str, Any]) -> Any:
    """The arguments that cannot change while the stream runs, and the types of the others."""

    def fixed(value: Any) -> Any:
        if type(value) is tuple:
            return list(map(fixed, value))
        return value if type(value) in PLAIN else type(value).__name__

    return list(map(fixed, args)), sorted((k, fixed(v)) for k, v in keywords.items())


def _digest(*values: Any) -> str:
    return _SignatureHasher().of(*values)[:8].hex()


def _of_elements(elements: Sequence[Any]) -> str:
    starts = range(0, len(elements), _ELEMENTS_AT_ONCE)
    return _digest([_digest(list(elements[i : i + _ELEMENTS_AT_ONCE])) for i in starts])


def _of_graph(source: Source) -> str:
    graph, hasher = source.graph, _SignatureHasher()
    keys, *others = source.identity or [graph.keys]
    tasks = {key: graph.tasks.get(key) for key in toposort(keys, graph.inputs_of)}
    files = file_versions(tasks, Hasher(rule_for), _named_version)
    found: dict[Key, bytes] = {}
    hasher.references = found
    for key, task in tasks.items():
        # Without a task, it is held by the cluster, under a name that its graph gave it.
        found[key] = hasher.of(str(key) if task is None else task, files.get(key, []))
    return _digest([found[key] for key in keys], *others)


def _named_version(place: Place) -> NamedVersion | None:
    filesystem, path = place
    if filesystem is None:
        # A column may be called "logs", as a folder is that the run writes into.
        file = InputSource(PATH if path.isalnum() else TREE, path)
    else:
        is_web = "http" in filesystems.protocols(filesystems.origin(filesystem))
        file = InputSource(PATH if is_web else TREE, path, filesystems.describe(filesystem))
    try:
        version = current_version(file)
    except NoVersionError:
        return None
    return None if version is None or version == FOLDER else (redact(file.label), version)


class _LooseHasher(Hasher):
    def counted_version(self, module: str, version: str) -> str:
        return ""

    def of(self, *values: Any) -> bytes:
        """What cannot be hashed counts by its type."""
        try:
            return self.hash(*values).digest
        except UnhashableError:
            return self.hash([type(value).__name__ for value in values]).digest


class _SignatureHasher(_LooseHasher):
    """Walks tasks and containers. Each other value is hashed apart, so that it fails alone."""

    def __init__(self) -> None:
        super().__init__(self._rule)
        self._data = _LooseHasher(lambda cls: _loose_rule(cls) or rule_for(cls))

    def _rule(self, cls: type) -> Rule | Inline:
        if issubclass(cls, Alias | TaskRef):
            return Inline(_add_reference)
        if issubclass(cls, GraphNode):
            return rule_for(cls)
        if issubclass(cls, list | tuple):
            return objects.add_sequence
        if issubclass(cls, dict):
            return _add_unordered
        return _loose_rule(cls) or (lambda hasher, value: hasher.raw(self._data.of(value)))


def _loose_rule(cls: type) -> Rule | None:
    if issubclass(cls, os.PathLike):
        return lambda hasher, path: hasher.add(getattr(path, "path", None) or os.fspath(path))
    return _add_callable if any("__call__" in vars(base) for base in cls.__mro__) else None


def _add_callable(hasher: Hasher, function: Any) -> None:
    if isinstance(function, Block):
        hasher.add(function.task)
    elif isinstance(function, Rejects):
        hasher.add(("not", function.predicate))
    elif isinstance(function, Bound):
        arguments = fixed_arguments([*function.before, *function.after], function.keywords)
        hasher.add((function.function, arguments))
    else:
        hasher.add(outline_of_function(function))


def _add_reference(hasher: Hasher, reference: Any) -> None:
    # Keys often hold a random token, so they must not count.
    key = reference.target if isinstance(reference, Alias) else reference.key
    hasher.raw(hasher.references.get(key, b""))


def _add_unordered(hasher: Hasher, mapping: Mapping[Any, Any]) -> None:
    # A dict that was built from a set has another order in each process.
    keys = sorted(mapping, key=lambda key: key if type(key) is str else hasher.digest_of(key).hex())
    hasher.tag(f"dict {len(keys)}")
    for key in keys:
        hasher.add(key)
        hasher.add(mapping[key])


def file_versions(
    graph: Mapping[Key, GraphNode | None],
    hasher: Hasher,
    version_of: Callable[[Place], NamedVersion | None],
) -> dict[Key, list[NamedVersion]]:
    """For each task without user code, the versions of the files behind it. `graph` is in order."""
    scanner = PurityScanner()
    tasks = {k: t for k, t in graph.items() if t is not None and not scanner.has_user_code(t)}
    behind: dict[Key, dict[Place, None]] = {}
    for key, task in tasks.items():
        if all(need in behind for need in task.dependencies):
            with suppress(UnhashableError):
                inherited = (place for need in task.dependencies for place in behind[need])
                behind[key] = dict.fromkeys([*inherited, *_places(task, tasks, hasher)])
    places = list({place: None for each in behind.values() for place in each})
    versions = dict(zip(places, concurrently(version_of, places), strict=True))
    return {
        key: sorted({found for place in each if (found := versions[place])})
        for key, each in behind.items()
        if not isinstance(tasks[key], DataNode)
    }


def _places(task: GraphNode, tasks: dict[Key, GraphNode], hasher: Hasher) -> Iterator[Place]:
    mentions = gather(hasher.hash(task).notes)
    strings = mentions.all_strings()
    yield from mentions.handles
    for text in strings:
        if is_url(text):
            yield locate(text, mentions)
        elif "/" in text:
            yield from ((fs, fs._strip_protocol(text)) for fs in mentions.filesystems)
    words = (text for text in strings if text.isalnum())
    yield from ((None, path) for path in (*words, *local_paths(strings)))
    for array, keys in zarr_slices(task, tasks.get):
        store = array.store
        for name in (f"{array.path}/{key}".lstrip("/") for key in keys):
            if hasattr(store, "fs"):
                yield filesystems.underlying(store.fs, f"{store.path}/{name}")
            elif hasattr(store, "root"):
                yield None, str(store.root / name)
