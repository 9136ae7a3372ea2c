"""Code that loads a file once and keeps it, and so could compute from a version long gone."""

from __future__ import annotations

import os
import pkgutil
import re
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from dask_hybrid.resultcache.fingerprint.inputs import Input
from dask_hybrid.resultcache.fingerprint.mentions import Mentions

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
    """Empties an ``lru_cache`` that loads files, if it may hold an older version of an input."""

    function: Any  # or its name

    def change(self) -> None:
        """Nothing: it needs the inputs, and gets them through `refresh`."""

    def refresh(self, inputs: Sequence[Input]) -> None:
        function = self._here()
        if not hasattr(function, "cache_clear"):
            return
        with _lock:
            emptied, seen = _loaded_for.get(function, (None, {}))
            if emptied is None or any(_is_newer(each, seen, emptied) for each in inputs):
                emptied, seen = time.time(), {}
                function.cache_clear()
            seen.update((each.url, each.version) for each in inputs)
            _loaded_for[function] = emptied, seen

    def _here(self) -> Any:
        if not isinstance(self.function, str):
            return self.function
        if self.function.partition(":")[0] in sys.modules:
            with suppress(AttributeError, ValueError):
                return pkgutil.resolve_name(self.function)
        return None

    def __reduce__(self) -> tuple[Any, ...]:
        name = self.function
        if not isinstance(name, str):
            name = f"{name.__module__}:{name.__qualname__}"
        return FreshMemo, (name,)


def _is_newer(each: Input, seen: dict[str, str | None], emptied: float) -> bool:
    if each.url in seen:
        return seen[each.url] != each.version
    # A call from outside the optimizer may have loaded it since.
    return os.path.isfile(each.url) and os.path.getctime(each.url) >= emptied
