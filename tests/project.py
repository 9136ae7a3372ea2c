"""A user's project on disk, which tests edit and import again."""

import importlib
import sys
import textwrap

import pytest

from dask_hybrid.core.hashing.hasher import Hasher
from dask_hybrid.optimizer.resultcache.fingerprints import rule_for


def digest(*values):
    return Hasher(rule_for).hash(*values).digest


class Project:
    def __init__(self, root):
        self.root = root

    def write(self, **modules):
        """Write modules; ``pkg__mod`` is pkg/mod.py."""
        for name, source in modules.items():
            file = self.root / f"{name.replace('__', '/')}.py".replace("/init.py", "/__init__.py")
            file.parent.mkdir(exist_ok=True)
            file.write_text(textwrap.dedent(source))

    def edit(self, old, new):
        (file,) = [file for file in self.root.rglob("*.py") if old in file.read_text()]
        file.write_text(file.read_text().replace(old, new))

    def forget(self):
        mine = {entry.stem for entry in self.root.iterdir()}
        for name in [name for name in sys.modules if name.partition(".")[0] in mine]:
            del sys.modules[name]
        for folder in [key for key in sys.path_importer_cache if key.startswith(str(self.root))]:
            del sys.path_importer_cache[folder]

    def load(self, name="job"):
        """The module as a new process would import it."""
        self.forget()
        return importlib.import_module(name)

    def digest(self):
        return digest(self.load().step)


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A project in code/, with the working directory beside it."""
    for folder in ("code", "work"):
        (tmp_path / folder).mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setattr(sys, "path", [str(tmp_path / "code"), *sys.path])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    made = Project(tmp_path / "code")
    yield made
    made.forget()
