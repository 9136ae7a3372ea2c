"""The names under which profiles are kept."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any

from dask_hybrid.core.hashing.code import code_digest
from dask_hybrid.optimizer.pipeline.ops import Op, without_keys

if TYPE_CHECKING:
    from dask_hybrid.optimizer.resultcache.fingerprints import Fingerprinter


class ProfileNamer:
    """Names the operations of one plan, and hashes each object that they share once."""

    @cached_property
    def fingerprinter(self) -> Fingerprinter:
        # A graph with no step is planned without the time that this takes to import.
        from dask_hybrid.optimizer.resultcache.fingerprints import Fingerprinter

        return Fingerprinter()

    def name(self, op: Op, subject: Any, inputs: Iterable[str]) -> tuple[str, str | None]:
        """A name that changes with the code and arguments in `subject`, and with its `inputs`.

        The second value says why the result of `op` has no fingerprint, if so.
        """
        if not op.trusted:
            return rough_name(op.name, [op.function, *op.inner], inputs), None
        digest, _, refusal = self.fingerprinter.of(without_keys(subject))
        if digest is None:
            refusal = f"{op.name} cannot be fingerprinted: {refusal}"
            return rough_name(op.name, op.inner, inputs), refusal
        return _hash(digest, sorted(inputs)), None


def rough_name(name: str, functions: Iterable[Any], inputs: Iterable[str]) -> str:
    """An undeclared function's state may change with every call, so only its code counts."""
    return _hash(name, code_digest(*functions), sorted(inputs))


def _hash(*parts: Any) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=16).hexdigest()
