"""The package's outline: its public names, and its contact with Dask's private ones."""

import ast
import subprocess
import sys
from pathlib import Path

import dask_hybrid


def test_importing_the_stream_package_does_not_hide_the_function():
    code = "import dask_hybrid.stream.options, dask_hybrid as dh; assert callable(dh.stream)"
    subprocess.run([sys.executable, "-c", code], check=True)


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            origin = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (origin + alias.name for alias in node.names)


def test_only_one_module_imports_dasks_private_names():
    importers = {
        path.name
        for path in Path(dask_hybrid.__file__).parent.rglob("*.py")
        for name in imported_names(path)
        if name.partition(".")[0] in ("dask", "distributed") and "._" in name
    }
    assert importers == {"_compat.py"}


def test_no_package_imports_its_own_modules_as_it_loads():
    """Two threads that enter such a package by different modules can each get half of one."""
    root = Path(dask_hybrid.__file__).parent
    eager = {
        path.parent.name
        for path in root.rglob("__init__.py")
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.ImportFrom) and node.module.startswith("dask_hybrid")
    }
    assert eager == {"dask_hybrid"}  # for the names `stream` and `mix`, at the very start
