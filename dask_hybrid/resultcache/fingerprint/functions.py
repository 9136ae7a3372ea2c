"""Functions, with the names that they use in their own module and in others."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from pathlib import Path
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

from dask_hybrid.resultcache.fingerprint import distributions, modules, names, templates
from dask_hybrid.resultcache.fingerprint.bindings import MUTATED, Binding, Snapshot
from dask_hybrid.resultcache.fingerprint.bytecode import Analysis, Chain, Import, analyse
from dask_hybrid.resultcache.fingerprint.loaders import evidently_loads
from dask_hybrid.resultcache.fingerprint.mentions import (
    CONFIGURES_STORAGE,
    LISTS_FOLDERS,
    READS_ENVIRONMENT,
    STORAGE_SETTINGS,
)
from dask_hybrid.resultcache.fingerprint.refusal import Unfingerprintable

if TYPE_CHECKING:
    from dask_hybrid.resultcache.fingerprint.walker import Walker

_LISTING = {"listdir", "scandir", "walk", "glob", "iglob", "rglob", "iterdir"}
_ENVIRONMENT = {"environ", "environb", "getenv"}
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


def add_function(walker: Walker, function: FunctionType) -> None:
    namespace = function.__globals__
    library = distributions.version_of_namespace(namespace)
    # `functools.wraps` gives a library's wrapper the name of the user's function, and the
    # user's wrapper that of a library's, so the name alone does not say whose code this is.
    if library and modules.add_by_name(walker, function):
        return
    if library and "registry" in vars(function) and "dispatch" in vars(function):
        walker.tag("singledispatch")
        walker.add(dict(function.registry))  # type: ignore[attr-defined]
        return
    code = function.__code__
    analysis = analyse(code)
    walker.tag(f"function {function.__name__} {library}")
    walker.raw(analysis.digest)
    walker.add(function.__defaults__)
    walker.add(function.__kwdefaults__)
    walker.add(vars(function) or None)
    for name, value in _enclosing(function).items():
        for chain in sorted(chain for chain in analysis.variables if chain[0] == name) or [(name,)]:
            _add_reference(walker, function, chain, value)
    if library:
        modules.guard_library(walker, namespace["__name__"], library)
    else:
        _add_surroundings(walker, function, analysis)


def _enclosing(function: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            values[name] = cell.cell_contents
    return values


def _add_surroundings(walker: Walker, function: FunctionType, analysis: Analysis) -> None:
    namespace, mentions = function.__globals__, walker.mentions
    used = analysis.attributes | {chain[0] for chain in analysis.globals}
    used |= {member for each in analysis.imports for member in each.path}
    builtins = {chain[0] for chain in analysis.globals if chain[0] not in namespace}
    dynamic = used & _DYNAMIC | builtins & _DYNAMIC_BUILTINS
    if dynamic or any(chain[:2] == ("sys", "modules") for chain in analysis.globals):
        raise Unfingerprintable(
            f"{function.__qualname__} uses {min(dynamic, default='sys.modules')}, so the code that"
            " it runs cannot be followed; refer to that code by name, or pass it as an argument"
        )
    mentions.strings |= _paths(function, analysis, used)
    mentions.loads |= evidently_loads(used | analysis.keywords & {"pretrained"})
    mentions.suffixes.update(filter(names.is_suffix, analysis.keywords))
    if used & _LISTING:
        mentions.habits.add(LISTS_FOLDERS)
    if used & _ENVIRONMENT:
        mentions.habits.add(READS_ENVIRONMENT)
    if analysis.keywords & STORAGE_SETTINGS:
        mentions.habits.add(CONFIGURES_STORAGE)
    if "__doc__" in used:
        walker.add(function.__doc__)
    mentions.bindings += [Binding("", name, MUTATED) for name in analysis.mutated]
    modules.guard_definition(walker, function)
    if enclosing := function.__code__.co_freevars:
        label = f"what {function.__qualname__} closes over ({', '.join(enclosing)})"
        mentions.guards.append(Snapshot(label, function))
    _add_extensions_of_libraries(walker, analysis.attributes)

    for chain in sorted(analysis.globals):
        if chain[0] in namespace:
            mentions.bindings.append(Binding.of(namespace, chain[0]))
            _add_reference(walker, function, chain, namespace[chain[0]])
        elif chain[0] in function.__builtins__:  # type: ignore[attr-defined]
            _add_reference(walker, function, chain, function.__builtins__[chain[0]])  # type: ignore[attr-defined]
    for statement in analysis.imports:
        _add_import(walker, function, statement, analysis)
    kept = analysis.mutated & analysis.tested & namespace.keys()
    if kept and walker.has_seen_loading:
        raise Unfingerprintable(
            f"{function.__qualname__} keeps what it loads in the global {min(kept)}, which would"
            " outlive a change to the file; use functools.cache or dh.hybrid's setup= instead"
        )


def _paths(function: FunctionType, analysis: Analysis, used: set[str]) -> set[str]:
    """The strings in the code, also as paths from the folders that it may join them to."""
    strings = set(analysis.strings)
    if analysis.joined:
        strings.update(
            templates.patterns(analysis.joined, function.__globals__ | _enclosing(function))
        )
    if used & {"cwd", "getcwd"}:
        strings.add(".")
    folders: list[str] = []
    if "__file__" in used and (file := function.__globals__.get("__file__")):
        folders += map(str, Path(file).absolute().parents[:3])
    if "home" in used or "~" in strings:
        folders.append(os.path.expanduser("~"))
    if ".." in strings or "pardir" in used:
        folders += ["..", "../.."]
    relative = [text for text in strings if names.has_word(text) and not names.is_url(text)]
    return strings.union(os.path.join(folder, text) for folder in folders for text in relative)


def _add_extensions_of_libraries(walker: Walker, attributes: set[str]) -> None:
    """The user's accessors and patches, which the code reaches as `frame.mine`."""
    for module, kinds in _EXTENSIBLE.items():
        for kind in kinds if module in sys.modules else ():
            members = vars(getattr(sys.modules[module], kind, object))
            for name in sorted(attributes & members.keys()):
                member = getattr(members[name], "_accessor", members[name])
                if isinstance(member, type | FunctionType):
                    home = getattr(member, "__globals__", {}).get("__name__", member.__module__)
                    if home in sys.modules and not distributions.version(home):
                        walker.add(member)


def _add_import(
    walker: Walker, function: FunctionType, statement: Import, analysis: Analysis
) -> None:
    name = modules.absolute(statement, function.__globals__.get("__package__"))
    module = modules.import_or_add(walker, name, statement.path)
    if module is None:
        return
    if statement.binds_package:
        module = sys.modules[name.partition(".")[0]]
    variable = statement.variable
    uses = {c[1:] for c in analysis.variables | analysis.globals if c[0] == variable}
    for use in sorted(uses) or [()]:
        _add_reference(walker, function, (name, *statement.path, *use), module)


def _add_reference(walker: Walker, function: FunctionType, chain: Chain, value: Any) -> None:
    """Add what `chain` leads to, given the value of its first name."""
    walker.tag(".".join(chain))
    if type(value) is list and chain[1:] == ("append",):
        return  # what a log already holds does not reach the result
    try:
        for at, attribute in enumerate(chain[1:], 1):
            if not isinstance(value, ModuleType):
                if attribute == "__doc__":
                    walker.add(value.__doc__)
                break
            if library := distributions.version_of_namespace(vars(value)):
                modules.guard_library(walker, value.__name__, library)
                walker.tag(f"{value.__name__} {library}")
                walker.add(_beyond_version(value, chain[at:]))
                return
            if not isinstance(vars(value).get(attribute, value), ModuleType):
                walker.mentions.bindings.append(Binding.of(vars(value), attribute))
            value = getattr(value, attribute, None)
        # The source is covered as code. As a file, it would change with every comment.
        if chain[-1] == "__file__" or chain[0] in analyse(function.__code__).logs:
            walker.add_quietly(value)
        elif chain != ("__name__",):  # "__mp_main__" in a child process
            walker.add(value)
    except Unfingerprintable as refusal:
        raise Unfingerprintable(f"{function.__qualname__} uses {chain[0]}: {refusal}") from None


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
