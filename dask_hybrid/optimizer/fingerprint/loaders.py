"""Code that loads a file once and keeps it, and so could compute from a version long gone."""

from __future__ import annotations

import pkgutil
import re
import sys
import threading
from dataclasses import dataclass
from typing import Any, NamedTuple

from dask_hybrid.optimizer.fingerprint.mentions import Mentions

_LOADING = re.compile(
    r"(open|load|read|fetch|download|get_object|urlopen|imread|memmap)(_.*|txt)?|from_pretrained"
    r"|genfromtxt|fromfile|File|Dataset|InferenceSession|pipeline|create_model|SentenceTransformer"
    r"|.*_Weights|pretrained"
)
_lock = threading.Lock()
_loaded_for: dict[Any, Any] = {}


def evidently_loads(names: set[str]) -> bool:
    return any(map(_LOADING.fullmatch, names))


class SetupUse(NamedTuple):
    """A hybrid function's ``setup``, and what that alone mentions."""

    name: str
    setup: Any
    digest: bytes
    mentions: tuple[Mentions, ...]


@dataclass(frozen=True)
class FreshSetup:
    """Makes ``setup`` run again, unless its last run was of this code on these files."""

    setup: Any
    token: str
    state: str
    travelled: bool = False  # a copy that was pickled keeps its model apart

    def change(self) -> None:
        key = self.token, None if self.travelled else self.setup
        with _lock:
            if _loaded_for.get(key) != self.state:
                self.setup.release(("cpu", "cuda"))
                _loaded_for[key] = self.state

    def __reduce__(self) -> tuple[Any, ...]:
        return FreshSetup, (self.setup, self.token, self.state, True)


@dataclass(frozen=True)
class FreshMemo:
    """Empties an ``lru_cache`` that loads files, once in each process for each planning run."""

    function: Any  # or its name
    run: str

    def change(self) -> None:
        function = self.function
        if isinstance(function, str):
            if function.partition(":")[0] not in sys.modules:
                return
            try:
                function = pkgutil.resolve_name(function)
            except (AttributeError, ValueError):
                return
        with _lock:
            runs = _loaded_for.setdefault(function, set())
            if self.run not in runs and hasattr(function, "cache_clear"):
                function.cache_clear()
                runs.add(self.run)

    def __reduce__(self) -> tuple[Any, ...]:
        name = self.function
        if not isinstance(name, str):
            name = f"{name.__module__}:{name.__qualname__}"
        return FreshMemo, (name, self.run)
