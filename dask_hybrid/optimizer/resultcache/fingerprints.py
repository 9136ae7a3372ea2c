"""The fingerprint of a task's result: a digest of its code, its arguments and its inputs.

It is taken where and when the task runs, so it is true of the code and the data as they are then.
Dask's keys play no part in it, and nor do the contents of files.
"""

from __future__ import annotations

import copy
import re
from collections.abc import Mapping, Sequence
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple

from dask_hybrid.core._compat import (
    Alias,
    DataNode,
    Dict,
    GraphNode,
    NestedContainer,
    TaskRef,
    _execute_subgraph,
)
from dask_hybrid.core.graph.protocols import Key
from dask_hybrid.core.graph.subgraph import upstream
from dask_hybrid.core.hashing import distributions, modules, objects, rules
from dask_hybrid.core.hashing.errors import UnhashableError
from dask_hybrid.core.hashing.hasher import LONG, Hasher, Inline, Rule
from dask_hybrid.core.hashing.mentions import Declared, Notes
from dask_hybrid.optimizer.resultcache import stored_data

# Raise the number when equal digests stop meaning what they meant.
_SCHEME = f"3 {distributions.PYTHON}".encode()
_LENGTH = 32  # of a digest. A stored array's has two: one without its shape, and one with it.
_STORED_ARRAYS = ("Array", "ImplicitToExplicitIndexingAdapter")
_SHUFFLING = re.compile(r"(dask|distributed)\..*(_transfer|_unpack|p2p_barrier)")
_SHUFFLE_ID = re.compile("[0-9a-f]{32}")


class Fingerprint(NamedTuple):
    """The identity of a result. Without a digest, `refusal` says why it has none."""

    digest: bytes | None
    notes: Notes = []  # noqa: RUF012
    refusal: str | None = None


class _ExactHasher(Hasher):
    is_exact = True


class Fingerprinter:
    """Takes the fingerprints of one task or one plan, and hashes each shared object once."""

    def __init__(self) -> None:
        self._hasher, self._unsized = _ExactHasher(rule_for), _ExactHasher(_unsized_rule_for)

    def of(self, *values: Any, inputs: Mapping[Key, Fingerprint] = {}) -> Fingerprint:
        """The fingerprint of functions, data or tasks. `inputs` are those that tasks refer to."""
        references = {}
        for key, each in inputs.items():
            if each.digest is None:
                return Fingerprint(None, refusal=each.refusal)
            references[key] = each.digest
        self._hasher.references = references
        try:
            return Fingerprint(*self._hasher.hash(*values, salt=_SCHEME))
        except UnhashableError as error:
            return Fingerprint(None, refusal=str(error))

    def of_data(self, value: Any) -> Fingerprint:
        found = self.of(DataNode(None, value))
        if found.digest and type(value).__name__ in _STORED_ARRAYS and hasattr(value, "shape"):
            unsized = self._unsized.hash(value, salt=_SCHEME).digest
            return found._replace(digest=unsized + found.digest)
        return found

    def combined(self, label: str, parts: Sequence[Fingerprint]) -> Fingerprint:
        """That of a result which `parts` decide together."""
        refused = next((each for each in parts if each.digest is None), None)
        return refused or self.of(label, *(each.digest for each in parts))

    def of_tasks(
        self, tasks: Mapping[Key, GraphNode], inputs: Mapping[Key, Fingerprint]
    ) -> Fingerprint:
        """That of the last of `tasks`, which are in order, with the notes on them all.

        A result has one digest however the tasks behind it are grouped.
        """
        found: dict[Key, Fingerprint] = {}
        for key, task in tasks.items():
            needs = {need: found.get(need) or inputs[need] for need in task.dependencies}
            if isinstance(task, Alias):
                found[key] = needs[task.target]._replace(notes=[])
            elif isinstance(task, DataNode):
                found[key] = self.of_data(task.value)
            else:
                found[key] = self.of(task, inputs=needs)
        return found[key]._replace(notes=[each.notes for each in found.values()])


def _add_task(hasher: Hasher, task: Any) -> None:
    if task.func is _execute_subgraph:
        _add_fused(hasher, *task.args)
        return
    if hasher.is_exact and isinstance(task, NestedContainer) and len(task.args) >= LONG:
        # Dask spells out a table that a step is given, whose strings are not this task's files.
        hasher.tag(type(task).__name__)
        if hasher.add_at_once(list(map(_literal, task.args))):
            return
    arguments, keywords = task.args, list(task.kwargs.items())
    if isinstance(task, Dict):
        arguments, keywords = (), list(zip(arguments[::2], arguments[1::2], strict=True))
    hasher.tag(f"task {isinstance(task, Dict)} {len(arguments)} {len(keywords)}")
    hasher.add(_as_it_runs(task.func) if hasher.is_exact else task.func)
    if hasher.is_exact and type(task.func) is FunctionType:
        arguments = _arguments_that_count(hasher, task)
    for argument in arguments:
        hasher.add(argument)
    for name, value in keywords:
        hasher.add(name)
        is_options = isinstance(name, str) and name == "storage_options"
        objects.add_keyword(hasher, name, _literal(value) if is_options else value)


def _as_it_runs(function: Any) -> Any:
    """The first such task of flox's alters what they all share, so the digest starts from there."""
    inner = getattr(function, "func", None) if type(function) is partial else None
    if getattr(inner, "__name__", "") == "_reduce_blockwise" and "agg" in function.keywords:
        aggregation = copy.copy(function.keywords["agg"])
        aggregation.finalize = None
        return partial(function, agg=aggregation)
    return function


def _arguments_that_count(hasher: Hasher, task: Any) -> Sequence[Any]:
    name, arguments = f"{task.func.__module__}.{task.func.__name__}", task.args
    if name.startswith("dask.array.core.getter") and _is_within_bounds(arguments[1]):
        if len(digest := _referred_to(hasher, arguments[0]) or b"") > _LENGTH:
            return digest[:_LENGTH], *arguments[1:]
    elif _SHUFFLING.fullmatch(name):  # Its id comes from Dask's keys.
        spec = vars(getattr(task, "spec", task.func)) | {"id": None, "disk": None}
        values = map(_literal, arguments)
        return spec, *(v for v in values if not (type(v) is str and _SHUFFLE_ID.fullmatch(v)))
    return arguments


def _is_within_bounds(index: Any) -> bool:
    """Whether this is the index of one chunk, which a fused task gets by reference."""
    if isinstance(index, TaskRef | Alias):
        return True
    parts = _literal(index)
    if type(parts) is not tuple or not all(type(each) is slice for each in parts):
        return False
    return all(type(end) is int and end >= 0 for each in parts for end in (each.start, each.stop))


def _referred_to(hasher: Hasher, value: Any) -> bytes | None:
    if isinstance(value, TaskRef | Alias):
        return hasher.references.get(value.target if isinstance(value, Alias) else value.key)
    return None


def _add_fused(
    hasher: Hasher, tasks: dict[Key, Any], output: Key, keys: tuple[Key, ...], *values: Any
) -> None:
    """The keys inside a fused task, and the order of its inputs, differ from run to run."""
    inside = {
        key: (hasher.is_exact and _referred_to(hasher, value)) or hasher.digest_of(value)
        for key, value in zip(keys, values, strict=True)
    }
    outside, hasher.references = hasher.references, inside
    try:
        for key, task in upstream(tasks, [output]).items():
            inside[key] = hasher.digest_of(task)
    finally:
        hasher.references = outside
    hasher.tag("subgraph")
    hasher.raw(inside[output])


def _add_data(hasher: Hasher, node: Any) -> None:
    hasher.tag("data")
    hasher.add(node.value)


def _add_reference(hasher: Hasher, reference: Any) -> None:
    key = reference.target if isinstance(reference, Alias) else reference.key
    if key in hasher.references:
        hasher.raw(hasher.references[key])
    else:
        hasher.tag(f"key {key!r}")


def _literal(value: Any) -> Any:
    """Dask wraps the dicts among a task's arguments in tasks that build them."""
    if isinstance(value, Dict):
        return dict(zip(value.args[::2], map(_literal, value.args[1::2]), strict=True))
    return value.value if isinstance(value, DataNode) else value


def _add_step(hasher: Hasher, step: Any) -> None:
    # Where a step may move, and whether it asks to be cached, does not change what it returns.
    if step.forbids_caching:
        hasher.note("forbidding", step.forbids_caching)
        if hasher.is_exact:  # An entry from before it said so must not be found.
            hasher.tag("forbids caching")
    if step.inputs is None:
        hasher.add(step.__wrapped__)
    else:  # An entry from before they were declared has no record of them.
        hasher.add_under(Declared(), step.__wrapped__)
        hasher.add_under(Declared(), ("inputs", step.inputs))


def _add_hybrid(hasher: Hasher, hybrid: Any) -> None:
    cpu, gpu, *settings, load = hybrid.parts()
    hasher.tag("hybrid")
    hasher.add(cpu)
    hasher.add_quietly(settings)
    if isinstance(gpu, str):
        # It is never imported here, since it is named precisely so that a CPU node need not.
        hasher.tag(gpu)
        modules.add_source(hasher, gpu.partition(":")[0] if ":" in gpu else gpu.rpartition(".")[0])
    elif gpu is not None:
        try:
            body = hybrid.gpu_body
        except Exception:  # Importing can raise anything.
            body = "a GPU body that cannot run in this process"
        hasher.add(body)
    if load is not None:
        hasher.add(load)
        hasher.note("setups", hybrid.setup)


def _refuse_cached(hasher: Hasher, task: Any) -> None:
    raise UnhashableError(
        "its input is a cached result that was since optimized or converted, as by to_delayed;"
        " cache only one of the two"
    )


_RULES: dict[str, Rule | Inline] = {
    "dask.Task": Inline(_add_task),
    "dask.DataNode": Inline(_add_data),
    "dask.Alias": Inline(_add_reference),
    "dask.TaskRef": Inline(_add_reference),
    "dask_hybrid.Step": Inline(_add_step),
    "dask_hybrid.Hybrid": _add_hybrid,
    "dask_hybrid.CachedTask": _refuse_cached,
    "dask_hybrid.Recipe": _refuse_cached,
    **stored_data.RULES,
}
#: The rules of `dask_hybrid.core.hashing`, with those for tasks, steps and stored data.
rule_for = partial(rules.rule_for, more=_RULES)
_unsized_rule_for = partial(rules.rule_for, more=_RULES | stored_data.UNSIZED_RULES)
