"""The hasher's rules for code: functions, classes and modules.

A library's count by its version. The user's count by their contents, with the names that they use
in their own module and in others.
"""

from __future__ import annotations

import importlib
import importlib.machinery
import importlib.util
import inspect
import os
import re
import sys
from contextlib import suppress
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any

from dask_hybrid.core.hashing import UnhashableError, distributions
from dask_hybrid.core.hashing.code import Analysis, Dotted, Import, analyse, closed_over
from dask_hybrid.core.hashing.hasher import READS_DOCSTRINGS, Hasher

_CONSTRUCTORS = ("__init__", "__post_init__", "__setstate__")
_EXTENSIBLE = {"pandas": ("DataFrame", "Series", "Index"), "xarray": ("DataArray", "Dataset")}
# These reach code by a name that is known only at run time.
_DYNAMIC_BUILTINS = {"eval", "exec", "globals", "__import__"}
_DYNAMIC = {
    "import_module",
    "spec_from_file_location",
    "run_path",
    "run_module",
    "__subclasses__",
    "__globals__",
    "f_globals",
}


def add_function(hasher: Hasher, function: FunctionType) -> None:
    namespace = function.__globals__
    library = distributions.version_of_namespace(namespace)
    # `functools.wraps` gives a library's wrapper the name of the user's function, and the
    # user's wrapper that of a library's, so the name alone does not say whose code this is.
    if library and add_by_name(hasher, function):
        return
    if library and "registry" in vars(function) and "dispatch" in vars(function):
        hasher.tag("singledispatch")
        hasher.add(dict(function.registry))  # type: ignore[attr-defined]
        return
    code = function.__code__
    analysis = analyse(code)
    hasher.tag(f"function {function.__name__} {library}")
    hasher.raw(analysis.digest)
    hasher.add(function.__defaults__)
    hasher.add(function.__kwdefaults__)
    hasher.add(vars(function) or None)
    for name, value in closed_over(function).items():
        for dotted in sorted(each for each in analysis.variables if each[0] == name) or [(name,)]:
            _add_reference(hasher, function, dotted, value)
    if library:
        hasher.note("callables", function)
    else:
        add_annotations(hasher, function, namespace)
        _add_surroundings(hasher, function, analysis)


def _add_surroundings(hasher: Hasher, function: FunctionType, analysis: Analysis) -> None:
    namespace = function.__globals__
    used = analysis.attributes | {dotted[0] for dotted in analysis.globals}
    used |= {member for each in analysis.imports for member in each.path}
    builtins = {dotted[0] for dotted in analysis.globals if dotted[0] not in namespace}
    dynamic = used & _DYNAMIC | builtins & _DYNAMIC_BUILTINS
    if dynamic or any(dotted[:2] == ("sys", "modules") for dotted in analysis.globals):
        raise UnhashableError(
            f"{function.__qualname__} uses {min(dynamic, default='sys.modules')}, so the code that"
            " it runs cannot be followed; refer to that code by name, or pass it as an argument"
        )
    for text in analysis.strings:
        hasher.note_string(text)
    hasher.note("functions", (function.__qualname__, analysis.digest))
    hasher.note("names", used)
    if "getattr" in used:  # as in ``getattr(pd, f"read_{kind}")``
        hasher.note("names", {text for text in analysis.strings if text.startswith("read_")})
    if not used.isdisjoint({"query", "eval", "evaluate"}):
        hasher.note("scopes", set(namespace).difference(function.__code__.co_varnames))
    hasher.note("environment", analysis.environment)
    if function.__name__ not in _CONSTRUCTORS:
        hasher.note("assigned", analysis.assigned)
        if analysis.assigned & analysis.tested:
            hasher.note("lazy_loaders", function.__code__)
    if "__doc__" in used:
        hasher.add(function.__doc__)
    if not used.isdisjoint({"__doc__", "getdoc"}):
        hasher.mark(READS_DOCSTRINGS)
    _note_docstring(hasher, function)
    add_extensions_of_libraries(hasher, analysis.attributes)

    for dotted in sorted(analysis.globals):
        scope = namespace if dotted[0] in namespace else function.__builtins__  # type: ignore[attr-defined]
        if dotted[0] in scope:
            _add_reference(hasher, function, dotted, scope[dotted[0]])
    for statement in analysis.imports:
        _add_import(hasher, function, statement, analysis)


def _note_docstring(hasher: Hasher, owner: Any) -> None:
    # A dataclass without one is given its signature, which may show addresses.
    if isinstance(owner.__doc__, str) and not re.fullmatch(r"\w+\(.*\)", owner.__doc__):
        hasher.note("docstrings", (owner.__qualname__, owner.__doc__))


def add_extensions_of_libraries(hasher: Hasher, attributes: set[str]) -> None:
    """The user's accessors and patches, which the code reaches as `frame.mine`."""
    for module, kinds in _EXTENSIBLE.items():
        for kind in kinds if module in sys.modules else ():
            members = vars(getattr(sys.modules[module], kind, object))
            for name in sorted(attributes & members.keys()):
                member = getattr(members[name], "_accessor", members[name])
                if isinstance(member, type | FunctionType):
                    home = getattr(member, "__globals__", {}).get("__name__", member.__module__)
                    if distributions.is_local(home):
                        hasher.add(member)


def _add_import(
    hasher: Hasher, function: FunctionType, statement: Import, analysis: Analysis
) -> None:
    """A module of the user's is imported. Any other is added without that."""
    name = statement.absolute(function.__globals__.get("__package__"))
    if _add_if_foreign(hasher, name):
        return
    try:
        __import__(name, fromlist=statement.path)
    except Exception:  # it may need a GPU
        add_source(hasher, name, statement.path)
        return
    module = sys.modules[name.partition(".")[0] if statement.binds_package else name]
    variable = statement.variable
    uses = {c[1:] for c in analysis.variables | analysis.globals if c[0] == variable}
    for use in sorted(uses) or [()]:
        _add_reference(hasher, function, (name, *statement.path, *use), module)


def _add_reference(hasher: Hasher, function: FunctionType, dotted: Dotted, value: Any) -> None:
    """Add what `dotted` leads to, given the value of its first name."""
    hasher.tag(".".join(dotted))
    if type(value) is list and dotted[1:] == ("append",):
        return  # What a log already holds does not reach the result.
    if dotted[0] in hasher.skipped:
        return
    try:
        for at, attribute in enumerate(dotted[1:], 1):
            if not isinstance(value, ModuleType):
                if attribute == "__doc__":
                    hasher.add(value.__doc__)
                break
            if library := distributions.version_of_namespace(vars(value)):
                hasher.note("libraries", value.__name__)
                hasher.note("members", (value.__name__, *dotted[at:]))
                hasher.tag(f"{value.__name__} {library}")
                hasher.add(_beyond_version(value, dotted[at:]))
                return
            if attribute in hasher.skipped:
                return
            value = getattr(value, attribute, None)
        # The source is covered as code. As a file, it would change with every comment.
        if dotted[-1] == "__file__":
            hasher.add_quietly(value)
            hasher.note("homes", os.path.dirname(str(value)))
        elif dotted != ("__name__",):  # "__mp_main__" in a child process
            hasher.add(value)
    except UnhashableError as refusal:
        raise UnhashableError(f"{function.__qualname__} uses {dotted[0]}: {refusal}") from None


def _beyond_version(value: Any, attributes: Dotted) -> Any:
    """What a library's attributes lead to, if it is not the library's: a patch, or `sys.argv`."""
    for name in attributes:
        # Not getattr, which may import a submodule or warn.
        value = getattr(value, "__dict__", {}).get(name)
        if value is sys.argv:
            return value[1:]
    if isinstance(value, FunctionType):
        owner = value.__globals__.get("__name__")
        return value if distributions.is_local(owner) else None
    return None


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


def add_by_name(hasher: Hasher, value: Any) -> bool:
    """Add `value` by its name and its library's version, if that is all there is to it."""
    module = getattr(value, "__module__", None)
    name = getattr(value, "__qualname__", None) or getattr(value, "__name__", None)
    if not (isinstance(module, str) and isinstance(name, str) and _look_up(module, name) is value):
        return False
    library = distributions.version(module)
    if library:
        add_library_name(hasher, module, name, library)
        hasher.note("callables", value)
        hasher.mark_fixed()
    return library is not None


def add_library_name(hasher: Hasher, module: str, name: str, library: str) -> None:
    hasher.tag(f"library {module}:{name} {hasher.counted_version(module, library)}")
    hasher.note("libraries", module)


def add_class(hasher: Hasher, cls: type) -> None:
    if add_by_name(hasher, cls):
        return
    library = distributions.version(cls.__module__)
    if cls.__flags__ & _IMMUTABLE_TYPE or not cls.__flags__ & _HEAP_TYPE:
        add_compiled(hasher, cls.__module__, cls.__qualname__)
        return
    hasher.tag(f"class {cls.__module__.replace('__mp_main__', '__main__')}:{cls.__qualname__}")
    hasher.add((library and distributions.PYTHON, type(cls), cls.__bases__))
    for name, member in sorted(vars(cls).copy().items()):
        slot = isinstance(member, GetSetDescriptorType | MemberDescriptorType)
        if not slot and not name.startswith(_DERIVED) and name not in hasher.skipped:
            hasher.tag(name)
            try:
                hasher.add(member)
            except UnhashableError as refusal:
                raise UnhashableError(f"{cls.__qualname__}.{name}: {refusal}") from None
    if library:
        add_library_name(hasher, cls.__module__, "", library)
    else:
        add_annotations(hasher, cls, getattr(sys.modules.get(cls.__module__), "__dict__", {}))
        _add_extension(hasher, cls.__module__)
        _note_docstring(hasher, cls)


def add_annotations(hasher: Hasher, owner: Any, namespace: dict[str, Any]) -> None:
    """Those of a function or a class, which code may convert or validate by."""
    annotations = {}
    with suppress(NameError):  # From Python 3.14 they are evaluated now, and may be undefined.
        annotations = inspect.get_annotations(owner) if hasher.is_exact else {}
    for name, annotation in annotations.items():
        text = getattr(annotation, "__forward_arg__", annotation)
        words = re.findall(r"(?<![\w.])\w+", text) if isinstance(text, str) else []
        # A function that was sent to a worker has lost the imports that only its annotations use.
        meant = [namespace[w] for w in words if w in namespace and not _is_import(w, namespace[w])]
        hasher.tag(name)
        with suppress(UnhashableError):
            hasher.raw(hasher.digest_of((annotation, meant), notes=[]))


def _is_import(name: str, value: Any) -> bool:
    if isinstance(value, ModuleType):
        return True
    home = getattr(value, "__module__", None)
    return getattr(value, "__name__", None) == name and distributions.version(home) is not None


def add_compiled(hasher: Hasher, module: str, name: str) -> None:
    """Add something that has no bytecode."""
    if library := distributions.version(module):
        add_library_name(hasher, module, name, library)
    elif _add_extension(hasher, module):
        hasher.tag(name)
    else:
        raise UnhashableError(
            f"{module}.{name} is compiled, and belongs to no installed distribution; install it"
            " with pip or conda"
        )


def add_module(hasher: Hasher, module: ModuleType) -> None:
    """A module that is passed around whole, so that any part of it may be used."""
    name = module.__name__
    if library := distributions.version_of_namespace(vars(module)):
        add_library_name(hasher, name, "", library)
        hasher.note("members", (name, "*"))
        return
    hasher.tag(f"module {name}")
    _add_extension(hasher, name)
    for attribute, value in sorted(vars(module).copy().items()):
        is_own = not attribute.startswith(("__", "@")) or attribute == "__getattr__"
        is_own |= hasher.is_exact and attribute in ("__version__", "__all__")
        if is_own and attribute not in hasher.skipped:
            hasher.tag(attribute)
            hasher.add(value)


def add_source(
    hasher: Hasher, name: str, members: tuple[str, ...] = (), seen: set[str] | None = None
) -> None:
    """Add all the code of a module, and of those that it imports, without running any."""
    seen = set() if seen is None else seen
    if _add_if_foreign(hasher, name):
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
            hasher.tag(distributions.binary_version(str(spec.origin)))
            continue
        analysis = analyse(code)
        hasher.tag(f"source {each}")
        hasher.raw(analysis.digest)
        for text in analysis.strings:
            hasher.note_string(text)
        hasher.note("names", analysis.attributes | {dotted[0] for dotted in analysis.globals})
        hasher.note("environment", analysis.environment)
        for statement in analysis.imports:
            add_source(hasher, statement.absolute(spec.parent), statement.path, seen)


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


def _add_if_foreign(hasher: Hasher, name: str) -> bool:
    top = name.partition(".")[0]
    if library := distributions.version(name):
        add_library_name(hasher, name, "", library)
        hasher.note("members", (name, "*"))
    elif top not in sys.modules and find(top) is None:
        hasher.tag(f"missing {name}")
    else:
        return False
    return True


def _add_extension(hasher: Hasher, module: str) -> bool:
    """Add the binary of a module that the user compiled in place."""
    file = distributions.location(module) or ""
    if not file.endswith(tuple(importlib.machinery.EXTENSION_SUFFIXES)):
        return False
    hasher.tag(distributions.binary_version(file))
    hasher.note("libraries", module)
    return True


def _look_up(module: str, name: str) -> Any:
    value: Any = sys.modules.get(module)
    for part in name.split("."):
        value = getattr(value, part, None)
    return value
