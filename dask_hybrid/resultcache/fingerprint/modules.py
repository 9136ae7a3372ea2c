"""Modules and classes: by version if they are a library's, else by their contents."""

from __future__ import annotations

import importlib
import importlib.machinery
import importlib.util
import sys
from types import GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import TYPE_CHECKING, Any

from dask_hybrid.resultcache.fingerprint import distributions, templates
from dask_hybrid.resultcache.fingerprint.bindings import LIBRARY, Binding
from dask_hybrid.resultcache.fingerprint.bytecode import Chain, Import, analyse
from dask_hybrid.resultcache.fingerprint.mentions import READS_ENVIRONMENT
from dask_hybrid.resultcache.fingerprint.refusal import Unfingerprintable

if TYPE_CHECKING:
    from dask_hybrid.resultcache.fingerprint.walker import Walker

_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9
# Positions in the source, and what Python and libraries derive from the rest as they go.
_DERIVED = (
    "__abstractmethods__",
    "__annotat",
    "__dataclass_params__",
    "__doc__",
    "__firstlineno__",
    "__module__",
    "__pydantic_core_schema__",
    "__pydantic_parent_namespace__",
    "__pydantic_serializer__",
    "__pydantic_setattr_handlers__",
    "__pydantic_validator__",
    "__signature__",
    "__slotnames__",
    "__static_attributes__",
    "_abc_impl",
    "_value2member_map_",
)


def add_by_name(walker: Walker, value: Any) -> bool:
    """Add `value` by its name and its library's version, if that is all there is to it."""
    module = getattr(value, "__module__", None)
    name = getattr(value, "__qualname__", None) or getattr(value, "__name__", None)
    if not (isinstance(module, str) and isinstance(name, str) and _look_up(module, name) is value):
        return False
    library = distributions.version(module)
    if library:
        add_library_name(walker, module, name, library)
    return library is not None


def add_library_name(walker: Walker, module: str, name: str, library: str) -> None:
    walker.tag(f"library {module}:{name} {library}")
    guard_library(walker, module, library)


def guard_library(walker: Walker, module: str, library: str | None) -> None:
    if library != distributions.PYTHON:
        top = module.partition(".")[0]
        name = top if distributions.version(top) == library else module
        walker.mentions.bindings.append(Binding(name, LIBRARY, str(library)))


def guard_definition(walker: Walker, value: Any) -> None:
    """Have workers check their own copy of a function or class that they import by name."""
    namespace = getattr(sys.modules.get(value.__module__), "__dict__", {})
    name = value.__qualname__.partition(".")[0]
    if name in namespace:
        walker.mentions.bindings.append(Binding.of(namespace, name))


def add_class(walker: Walker, cls: type) -> None:
    if add_by_name(walker, cls):
        return
    library = distributions.version(cls.__module__)
    if cls.__flags__ & _IMMUTABLE_TYPE or not cls.__flags__ & _HEAP_TYPE:
        add_compiled(walker, cls.__module__, cls.__qualname__)
        return
    walker.tag(f"class {cls.__module__.replace('__mp_main__', '__main__')}:{cls.__qualname__}")
    walker.add((library and distributions.PYTHON, type(cls), cls.__bases__))
    for name, member in sorted(vars(cls).items()):
        slot = isinstance(member, GetSetDescriptorType | MemberDescriptorType)
        if not slot and not name.startswith(_DERIVED):
            walker.tag(name)
            try:
                walker.add(member)
            except Unfingerprintable as refusal:
                raise Unfingerprintable(f"{cls.__qualname__}.{name}: {refusal}") from None
    if library:
        add_library_name(walker, cls.__module__, "", library)
    else:
        guard_definition(walker, cls)
        _add_extension(walker, cls.__module__)


def add_compiled(walker: Walker, module: str, name: str) -> None:
    """Add something that has no bytecode."""
    if library := distributions.version(module):
        add_library_name(walker, module, name, library)
    elif _add_extension(walker, module):
        walker.tag(name)
    else:
        raise Unfingerprintable(
            f"{module}.{name} is compiled, and belongs to no installed distribution; install it"
            " with pip or conda"
        )


def add_module(walker: Walker, module: ModuleType) -> None:
    """A module that is passed around whole, so that any part of it may be used."""
    name = module.__name__
    if library := distributions.version_of_namespace(vars(module)):
        add_library_name(walker, name, "", library)
        return
    walker.tag(f"module {name}")
    _add_extension(walker, name)
    for attribute, value in sorted(vars(module).items()):
        if not attribute.startswith(("__", "@")) or attribute == "__getattr__":
            walker.tag(attribute)
            walker.add(value)
            if not isinstance(value, ModuleType):
                walker.mentions.bindings.append(Binding.of(vars(module), attribute))


def absolute(statement: Import, package: str | None) -> str:
    return importlib.util.resolve_name("." * statement.level + statement.module, package)


def import_or_add(walker: Walker, name: str, members: Chain) -> ModuleType | None:
    """Import a module of the user's. Any other is added without being imported."""
    if _add_if_foreign(walker, name):
        return None
    try:
        __import__(name, fromlist=members)
    except Exception:  # it may need a GPU
        add_source(walker, name, members)
        return None
    return sys.modules[name]


def add_source(
    walker: Walker, name: str, members: Chain = (), seen: set[str] | None = None
) -> None:
    """Add all the code of a module, and of those that it imports, without running any."""
    seen = set() if seen is None else seen
    if _add_if_foreign(walker, name):
        return
    parts = name.split(".")
    packages = [".".join(parts[: end + 1]) for end in range(len(parts))]
    for each in [*packages, *(f"{name}.{member}" for member in members)]:
        spec = None if each in seen else find(each)
        seen.add(each)
        if spec is None or not spec.has_location:
            continue
        code = spec.loader.get_code(each)  # type: ignore[union-attr]
        if code is None:
            walker.mentions.places.append((None, str(spec.origin)))
            continue
        analysis = analyse(code)
        walker.tag(f"source {each}")
        walker.raw(analysis.digest)
        walker.mentions.strings |= analysis.strings | {*templates.patterns(analysis.joined, {})}
        if {"environ", "getenv"} & analysis.attributes:
            walker.mentions.habits.add(READS_ENVIRONMENT)
        for statement in analysis.imports:
            add_source(walker, absolute(statement, spec.parent), statement.path, seen)


def find(name: str) -> importlib.machinery.ModuleSpec | None:
    """Like `importlib.util.find_spec`, which would import the packages above the module."""
    package, dot, _ = name.rpartition(".")
    try:
        if not dot:
            return importlib.util.find_spec(name)
    except ValueError:
        return None
    parent = find(package)
    folders = parent and parent.submodule_search_locations
    return importlib.machinery.PathFinder.find_spec(name, list(folders)) if folders else None


def _add_if_foreign(walker: Walker, name: str) -> bool:
    top = name.partition(".")[0]
    if library := distributions.version(name):
        add_library_name(walker, name, "", library)
    elif top not in sys.modules and find(top) is None:
        walker.tag(f"missing {name}")
        walker.mentions.uninstalled.add(top)
    else:
        return False
    return True


def _add_extension(walker: Walker, module: str) -> bool:
    """Add the binary of a module that the user compiled in place."""
    file = distributions.location(module) or ""
    if not file.endswith(tuple(importlib.machinery.EXTENSION_SUFFIXES)):
        return False
    walker.tag(distributions.binary_version(file))
    return True


def _look_up(module: str, name: str) -> Any:
    value: Any = sys.modules.get(module)
    for part in name.split("."):
        value = getattr(value, part, None)
    return value
