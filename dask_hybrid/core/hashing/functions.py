"""The rule for functions, with the names that they use in their own module and in others."""

from __future__ import annotations

import os
import sys
from types import FunctionType, ModuleType
from typing import Any

from dask_hybrid.core.hashing import distributions, modules
from dask_hybrid.core.hashing.bytecode import Analysis, Chain, Import, analyse
from dask_hybrid.core.hashing.code import closed_over
from dask_hybrid.core.hashing.errors import UnhashableError
from dask_hybrid.core.hashing.hasher import Hasher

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
    if library and modules.add_by_name(hasher, function):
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
        for chain in sorted(chain for chain in analysis.variables if chain[0] == name) or [(name,)]:
            _add_reference(hasher, function, chain, value)
    if library:
        hasher.note("callables", function)
    else:
        modules.add_annotations(hasher, function, namespace)
        _add_surroundings(hasher, function, analysis)


def _add_surroundings(hasher: Hasher, function: FunctionType, analysis: Analysis) -> None:
    namespace = function.__globals__
    used = analysis.attributes | {chain[0] for chain in analysis.globals}
    used |= {member for each in analysis.imports for member in each.path}
    builtins = {chain[0] for chain in analysis.globals if chain[0] not in namespace}
    dynamic = used & _DYNAMIC | builtins & _DYNAMIC_BUILTINS
    if dynamic or any(chain[:2] == ("sys", "modules") for chain in analysis.globals):
        raise UnhashableError(
            f"{function.__qualname__} uses {min(dynamic, default='sys.modules')}, so the code that"
            " it runs cannot be followed; refer to that code by name, or pass it as an argument"
        )
    for text in analysis.strings:
        hasher.note_string(text)
    hasher.note("functions", (function.__qualname__, analysis.digest))
    hasher.note("names", used)
    hasher.note("environment", analysis.environment)
    if function.__name__ not in _CONSTRUCTORS:
        hasher.note("assigned", analysis.assigned)
        if analysis.assigned & analysis.tested:
            hasher.note("lazy_loaders", function.__code__)
    if "__doc__" in used:
        hasher.add(function.__doc__)
    _add_extensions_of_libraries(hasher, analysis.attributes)

    for chain in sorted(analysis.globals):
        if chain[0] in namespace:
            _add_reference(hasher, function, chain, namespace[chain[0]])
        elif chain[0] in function.__builtins__:  # type: ignore[attr-defined]
            _add_reference(hasher, function, chain, function.__builtins__[chain[0]])  # type: ignore[attr-defined]
    for statement in analysis.imports:
        _add_import(hasher, function, statement, analysis)


def _add_extensions_of_libraries(hasher: Hasher, attributes: set[str]) -> None:
    """The user's accessors and patches, which the code reaches as `frame.mine`."""
    for module, kinds in _EXTENSIBLE.items():
        for kind in kinds if module in sys.modules else ():
            members = vars(getattr(sys.modules[module], kind, object))
            for name in sorted(attributes & members.keys()):
                member = getattr(members[name], "_accessor", members[name])
                if isinstance(member, type | FunctionType):
                    home = getattr(member, "__globals__", {}).get("__name__", member.__module__)
                    if home in sys.modules and not distributions.version(home):
                        hasher.add(member)


def _add_import(
    hasher: Hasher, function: FunctionType, statement: Import, analysis: Analysis
) -> None:
    name = modules.absolute(statement, function.__globals__.get("__package__"))
    module = modules.import_or_add(hasher, name, statement.path)
    if module is None:
        return
    if statement.binds_package:
        module = sys.modules[name.partition(".")[0]]
    variable = statement.variable
    uses = {c[1:] for c in analysis.variables | analysis.globals if c[0] == variable}
    for use in sorted(uses) or [()]:
        _add_reference(hasher, function, (name, *statement.path, *use), module)


def _add_reference(hasher: Hasher, function: FunctionType, chain: Chain, value: Any) -> None:
    """Add what `chain` leads to, given the value of its first name."""
    hasher.tag(".".join(chain))
    if type(value) is list and chain[1:] == ("append",):
        return  # What a log already holds does not reach the result.
    if chain[0] in hasher.skipped:
        return
    try:
        for at, attribute in enumerate(chain[1:], 1):
            if not isinstance(value, ModuleType):
                if attribute == "__doc__":
                    hasher.add(value.__doc__)
                break
            if library := distributions.version_of_namespace(vars(value)):
                hasher.note("libraries", value.__name__)
                hasher.note("members", (value.__name__, *chain[at:]))
                hasher.tag(f"{value.__name__} {library}")
                hasher.add(_beyond_version(value, chain[at:]))
                return
            if attribute in hasher.skipped:
                return
            value = getattr(value, attribute, None)
        # The source is covered as code. As a file, it would change with every comment.
        if chain[-1] == "__file__":
            hasher.add_quietly(value)
            hasher.note("homes", os.path.dirname(str(value)))
        elif chain != ("__name__",):  # "__mp_main__" in a child process
            hasher.add(value)
    except UnhashableError as refusal:
        raise UnhashableError(f"{function.__qualname__} uses {chain[0]}: {refusal}") from None


def _beyond_version(value: Any, attributes: Chain) -> Any:
    """What a library's attributes lead to, if it is not the library's: a patch, or `sys.argv`."""
    for name in attributes:
        # Not getattr, which may import a submodule or warn.
        value = getattr(value, "__dict__", {}).get(name)
        if value is sys.argv:
            return value[1:]
    if isinstance(value, FunctionType):
        owner = value.__globals__.get("__name__")
        return value if owner in sys.modules and not distributions.version(owner) else None
    return None
