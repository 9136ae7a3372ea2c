"""The names under which profiles are kept."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from typing import Any

from dask_hybrid._compat import DataNode
from dask_hybrid.graph.reading import rewired
from dask_hybrid.hashing.code import code_digest
from dask_hybrid.pipeline.ops import Op


class ProfileNamer:
    """Names the operations of one plan, and digests each object that they share once."""

    def __init__(self) -> None:
        from dask_hybrid.resultcache.fingerprint import Fingerprinter

        self._fingerprinter = Fingerprinter()

    def name(self, op: Op, subject: Any, inputs: Iterable[str]) -> tuple[str, str | None]:
        """A name that changes with the code and arguments in `subject` and with its `inputs`.

        The second value says why its result has no fingerprint, if so.
        """
        from dask_hybrid.resultcache.fingerprint import Unfingerprintable

        digest, refusal = op.name + code_digest(*op.inner), None
        if op.trusted:
            if needs := getattr(subject, "dependencies", None):
                subject = rewired(subject, None, dict.fromkeys(needs, DataNode("", None)))
            try:
                digest = self._fingerprinter.of(subject, files=False).digest
            except Unfingerprintable as error:
                refusal = f"{op.name} cannot be fingerprinted: {error}"
        text = repr((digest, sorted(inputs)))
        return hashlib.blake2b(text.encode(), digest_size=16).hexdigest(), refusal
