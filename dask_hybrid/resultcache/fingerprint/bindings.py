"""Checking, where and when a task runs, that its code is still the code that was fingerprinted.

A worker may have imported a module before it was edited, and a constant may be assigned
between planning and running. Either would file one program's result under another's digest.
"""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

from dask_hybrid.resultcache.fingerprint import distributions
from dask_hybrid.resultcache.fingerprint.outlines import outline

#: Stands for a name's value when the whole module is meant: the version of a library.
LIBRARY = "<library>"
#: Marks a name that the code itself assigns to, such as a model loaded on first use.
MUTATED = ""


class Binding(NamedTuple):
    module: str
    name: str
    outline: str
    namespace: dict[str, Any] | None = None  # only in the process that planned

    @classmethod
    def of(cls, namespace: dict[str, Any], name: str) -> Binding:
        return cls(str(namespace.get("__name__")), name, _outline_of(namespace, name), namespace)

    def change(self) -> str | None:
        namespace = self.namespace
        if namespace is None:
            if self.module not in sys.modules:
                return None
            namespace = vars(sys.modules[self.module])
        if self.name == LIBRARY:
            if str(distributions.version(self.module)) != self.outline:
                return f"{self.module} is not installed here as it is on the client"
        elif _outline_of(namespace, self.name) != self.outline:
            return (
                f"{self.module}.{self.name} is not what it was when the graph was planned; plan"
                " again, and restart any process that imported it before an edit"
            )
        return None


class Snapshot:
    """A guard over an object that travels by value, and may be altered until it is pickled."""

    def __init__(self, label: str, value: Any) -> None:
        self.label, self.value, self.outline = label, value, outline(value)

    def change(self) -> str | None:
        if outline(self.value) == self.outline:
            return None
        return f"{self.label} was altered after the graph was planned; plan again"

    def __reduce__(self) -> tuple[Any, ...]:
        return Bindings, ((), self.change())


class Bindings:
    """A guard over the global names that one function or class reads."""

    def __init__(self, bindings: Iterable[Binding], broken: str | None = None) -> None:
        unique = {(each.module, each.name, each.outline): each for each in bindings}
        mutated = {each.name for each in unique.values() if each.outline == MUTATED}
        self.bindings = [each for each in unique.values() if each.name not in mutated]
        self.broken = broken

    def change(self) -> str | None:
        return self.broken or next(filter(None, map(Binding.change, self.bindings)), None)

    def __reduce__(self) -> tuple[Any, ...]:
        # What is in `__main__` travels by value, as it is at this moment.
        importable = [
            each._replace(namespace=None)
            for each in self.bindings
            if each.module != "__main__" and (each.namespace is None or _is_imported(each))
        ]
        return Bindings, (importable, self.change())


@dataclasses.dataclass(frozen=True)
class Uninstalled:
    """Packages that the code imports and the client lacks, such as CuPy."""

    packages: tuple[str, ...]

    def versions_here(self) -> list[str]:
        return [
            f"{name} {found}" for name in self.packages if (found := distributions.version(name))
        ]

    def change(self) -> str | None:
        for name in self.packages:
            if distributions.location(name) and not distributions.version(name):
                return f"the module {name} is not on the client, so edits to it would go unnoticed"
        return None


def _is_imported(binding: Binding) -> bool:
    return getattr(sys.modules.get(binding.module), "__dict__", None) is binding.namespace


def _outline_of(namespace: dict[str, Any], name: str) -> str:
    return outline(namespace[name]) if name in namespace else "unset"
