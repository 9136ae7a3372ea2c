"""Telling installed libraries from the user's code, and the versions of the former."""

from __future__ import annotations

import hashlib
import importlib.util
import os
import platform
import re
import sys
import sysconfig
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import psutil

PYTHON = f"{sys.implementation.name} {platform.python_version()} {platform.machine()}"

_OWN = Path(__file__).parents[2]
_STANDARD = os.path.realpath(sysconfig.get_path("stdlib"))
_REQUIREMENT = re.compile(r"^Requires-Dist: *([\w.-]+)(.*)$", re.MULTILINE)
_BINARY = re.compile(r"^/?(\w+)[^,\n]*\.(?:so[.\d]*|dylib),", re.MULTILINE)
_FOR_DEVELOPERS = re.compile(r"""extra *== *['"][\w-]*(test|dev|doc|lint|typ|bench|all|complete)""")


def version(module: str | None) -> str | None:
    """The version of the library that holds `module`, and of all that it depends on.

    None for the user's own code, which includes editable installs, and for unknown modules.
    """
    top = (module or "").partition(".")[0]
    if not top or top in ("__main__", "__mp_main__"):
        return None
    return _version(top, location(module or top))


def is_local(module: Any) -> bool:
    """Whether the module of this name is loaded, and is the user's own and no installed library."""
    return module in sys.modules and version(module) is None


def version_of_namespace(namespace: dict[str, Any]) -> str | None:
    """As `version`. Code that was loaded from a path may bear a library's name by chance."""
    name = str(namespace.get("__name__"))
    if getattr(sys.modules.get(name), "__dict__", None) is namespace:
        return version(name)
    file = namespace.get("__file__")
    return _version(name.partition(".")[0], file) if isinstance(file, str) else None


@cache
def compiled_behind(package: str) -> frozenset[str]:
    """The packages with compiled code among `package` and all that its distribution requires."""
    file = location(package)
    if file is None or _version(package, file) == PYTHON:
        return frozenset()
    found = {package} if _BINARY.search(f"{file},") else set()
    for distribution in _closure(_owners_of_package(package, file)):
        # Debian ships no RECORD, so there any package may be.
        record = _read(distribution / "RECORD") or f"{distribution.name.partition('-')[0]}.so,"
        found.update(_BINARY.findall(record))
    return frozenset(found)


def location(module: str) -> str | None:
    """The file or folder of `module` or its package, found without importing anything."""
    top = module.partition(".")[0]
    for name in (module, top):
        if file := getattr(sys.modules.get(name), "__dict__", {}).get("__file__"):
            return str(file)
    try:
        spec = importlib.util.find_spec(top)
    except (ImportError, ValueError):
        return None
    if spec is None:
        return None
    return spec.origin or next(iter(spec.submodule_search_locations or ()), None)


@cache
def _version(top: str, file: str | None) -> str | None:
    if top == "dask_hybrid":
        return _own_version()
    if file is None:
        return None
    if file in ("built-in", "frozen"):
        return PYTHON
    path = Path(os.path.realpath(file))
    if path.is_relative_to(_STANDARD) and not {"site-packages", "dist-packages"} & {*path.parts}:
        return PYTHON
    owners = _owners_of_package(top, file)
    return _with_dependencies(owners) if owners else None


def _owners_of_package(top: str, file: str) -> tuple[Path, ...]:
    for entry in (Path(file), *Path(file).parents):
        if entry.name.partition(".")[0] == top and (owners := _owners(entry.parent, entry.name)):
            return owners
    return ()


@cache
def _own_version() -> str:
    # An editable checkout changes under one version number. Only these parts run inside a step.
    files = sorted(
        file for part in ("functions", "devices") for file in (_OWN / part).rglob("*.py")
    )
    source = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
    installed = _find("dask-hybrid")
    return f"{installed.name if installed else ''} {source}"


@cache
def _installed(folder: Path) -> dict[str, Path]:
    try:
        names = sorted(os.listdir(folder))
    except OSError:
        return {}
    records = (name for name in names if name.endswith((".dist-info", ".egg-info")))
    return {_normal(name.rpartition(".")[0].partition("-")[0]): folder / name for name in records}


@cache
def _owners(folder: Path, entry: str) -> tuple[Path, ...]:
    """The distributions that installed `entry`, a package or a module, in `folder`."""
    installed = _installed(folder)
    namesake = installed.get(_normal(entry))
    if namesake and (folder / entry / "__init__.py").exists() and _claims(namesake, entry):
        return (namesake,)
    return tuple(each for each in installed.values() if _claims(each, entry))


def _claims(distribution: Path, entry: str) -> bool:
    if record := _read(distribution / "RECORD"):
        return f"\n{entry}/" in f"\n{record}" or f"\n{entry}," in f"\n{record}"
    # Debian ships no RECORD. Outside site-packages, an egg-info marks an editable install.
    packaged = distribution.parent.name in ("site-packages", "dist-packages")
    return packaged and entry.partition(".")[0] in _read(distribution / "top_level.txt").split()


@cache
def _with_dependencies(owners: tuple[Path, ...]) -> str:
    return hashlib.sha256(" ".join(sorted(map(_release, _closure(owners)))).encode()).hexdigest()


def _closure(owners: tuple[Path, ...]) -> set[Path]:
    found, pending = set(owners), list(owners)
    while pending:
        distribution = pending.pop()
        for name, optional in _requirements(distribution):
            # Libraries use the optional packages that they find: pandas, for one, uses pyarrow.
            dependency = None if optional and distribution not in owners else _find(name)
            if dependency and dependency not in found:
                found.add(dependency)
                pending.append(dependency)
    return found


@cache
def _requirements(distribution: Path) -> list[tuple[str, bool]]:
    text = _read(distribution / "METADATA") or _read(distribution / "PKG-INFO")
    found = _REQUIREMENT.findall(text)
    return [(name, "extra" in rest) for name, rest in found if not _FOR_DEVELOPERS.search(rest)]


def _find(name: str) -> Path | None:
    folders = (_installed(Path(os.path.abspath(entry))) for entry in sys.path)
    return next(filter(None, (folder.get(_normal(name)) for folder in folders)), None)


@cache
def _release(distribution: Path) -> str:
    """The version, and the hashes of the files: `pip install .` changes only the latter."""
    lines = _read(distribution / "RECORD").splitlines()
    # The rest depends on the installer and on where the environment is.
    files = sorted(
        line for line in lines if "=" in line and line[0] != "." and ".dist-info/" not in line
    )
    content = hashlib.sha256("".join(files).encode()).hexdigest()
    return f"{distribution.name}:{content}:{_unless_older_than_process(distribution)}"


@cache
def binary_version(file: str) -> str:
    """The version of an extension module that no distribution owns."""
    content = hashlib.sha256(Path(file).read_bytes()).hexdigest()
    return f"{content}:{_unless_older_than_process(Path(file))}"


def _unless_older_than_process(path: Path) -> str:
    """A process may still run what was there before `path`, so its digests are for it alone."""
    started = _started()
    with suppress(OSError):
        if path.stat().st_mtime < started:
            return ""
    return f"{platform.node()}:{os.getpid()}:{started}"


@cache
def _started() -> float:
    # psutil counts from a boot time in whole seconds, which is up to a second out.
    roughly = psutil.Process().create_time()
    with suppress(OSError, AttributeError):
        ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
        age = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
        if abs(time.time() - age - roughly) < 2:
            return time.time() - age
    return roughly


def _normal(name: str) -> str:
    return re.sub(r"[-_.]+", "_", name).lower()


def _read(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""
