"""The fingerprint itself: a digest, and the state of the world in which it is true."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Protocol

from dask_hybrid.resultcache.fingerprint.bindings import Uninstalled
from dask_hybrid.resultcache.fingerprint.inputs import Input, first_change
from dask_hybrid.resultcache.fingerprint.loaders import FreshMemo
from dask_hybrid.resultcache.fingerprint.mentions import Mentions


class Guard(Protocol):
    """An assumption, other than a file's version, that can fail after planning."""

    def change(self) -> str | None:
        """What is no longer as it was, if anything."""


@dataclass(frozen=True)
class Fingerprint:
    """The identity of a result.

    Attributes
    ----------
    digest : str
        Covers the objects and the versions of `inputs`.
    inputs : tuple of Input
        The files and folders that the objects name and that exist.
    """

    digest: str
    inputs: tuple[Input, ...] = ()
    guards: tuple[Guard, ...] = field(default=(), repr=False, compare=False)
    # For chaining: one fingerprint may hold a filesystem, and another the paths on it.
    mentions: tuple[Mentions, ...] = field(default=(), repr=False, compare=False)
    surveyed: bool = field(default=True, repr=False, compare=False)
    # Of a single object: a task that slices it then need not watch all of it.
    subject: Any = field(default=None, repr=False, compare=False)

    @property
    def local_digest(self) -> str:
        """`digest`, and the versions in this process of the libraries that the client lacks."""
        lacking = (guard for guard in self.guards if isinstance(guard, Uninstalled))
        versions = sorted({version for guard in lacking for version in guard.versions_here()})
        if not versions:
            return self.digest
        return hashlib.sha256(ascii((self.digest, versions)).encode()).hexdigest()

    def change(self) -> str | None:
        """What differs here and now from what the digest describes, or None if nothing does."""
        for guard in self.guards:
            if isinstance(guard, FreshMemo):
                guard.refresh(self.inputs)
            elif reason := guard.change():
                return reason
        return first_change(self.inputs)

    def __reduce__(self) -> tuple[Any, ...]:
        return Fingerprint, (self.digest, self.inputs, self.guards)

    def __dask_tokenize__(self) -> str:
        return self.digest


class Deferred(Fingerprint):
    """Taken on first use, which never comes if tasks use only slices of `subject`."""

    def __init__(self, subject: Any, take: Callable[[], Fingerprint]) -> None:
        vars(self).update(subject=subject, _take=cache(take))

    def __getattribute__(self, name: str) -> Any:
        if name in ("digest", "inputs", "guards", "mentions"):
            return getattr(self._take(), name)
        return super().__getattribute__(name)
