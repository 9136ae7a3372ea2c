"""Taking fingerprints."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from typing import Any

from dask_hybrid._compat import DataNode
from dask_hybrid.graph.files import zarr_behind
from dask_hybrid.resultcache.fingerprint import distributions
from dask_hybrid.resultcache.fingerprint.discovery import Context, Survey
from dask_hybrid.resultcache.fingerprint.inputs import Input
from dask_hybrid.resultcache.fingerprint.record import Deferred, Fingerprint, Guard
from dask_hybrid.resultcache.fingerprint.refusal import Unfingerprintable
from dask_hybrid.resultcache.fingerprint.rules import rule_for
from dask_hybrid.resultcache.fingerprint.walker import Walker

# Raise this when equal digests stop meaning what they meant.
_SCHEME = f"1 {distributions.PYTHON}".encode()


class Fingerprinter:
    """Takes the fingerprints of one planning run, examining each object and file once.

    It does not notice changes made after it has seen a thing, so make a new one for each run.
    It is not thread-safe.
    """

    def __init__(self) -> None:
        self._walker = Walker(rule_for)
        self._survey = Survey()

    def of(self, *objects: Any, files: bool = True) -> Fingerprint:
        """See `fingerprint`. A `DataNode` of a zarr array is examined only once it is needed."""
        node = objects[0] if len(objects) == 1 else None
        if files and isinstance(node, DataNode) and zarr_behind(node.value) is not None:
            return Deferred(node, lambda: self._take(objects, files))
        return self._take(objects, files)

    def _take(self, objects: tuple[Any, ...], files: bool) -> Fingerprint:
        structure, own, chained = self._walker.walk(objects)
        digest = hashlib.sha256(_SCHEME + structure)
        mentions = tuple(dict.fromkeys([*own, *(m for link in chained for m in link.mentions)]))
        subject = objects[0] if len(objects) == 1 else None
        if not files:
            return Fingerprint(
                digest.hexdigest(), mentions=mentions, surveyed=False, subject=subject
            )

        inputs: dict[Input, None] = {}
        guards: dict[int, Guard] = {}
        for link in chained:
            inputs.update(dict.fromkeys(link.inputs))
            guards.update((id(guard), guard) for guard in link.guards)
        inherited = len(inputs)
        context = Context(mentions)
        settled = context.key is None and all(link.surveyed for link in chained)
        environment: set[tuple[str, str]] = set()
        for each in own if settled else mentions:
            found = self._survey.findings(each, context)
            inputs.update(dict.fromkeys(found.inputs))
            guards.update((id(guard), guard) for guard in found.guards)
            environment.update(found.environment)

        # The digests of the chained fingerprints already cover their inputs.
        versions = sorted((e.url, e.path, e.version) for e in list(inputs)[inherited:])
        if versions or environment:
            digest.update(ascii((versions, sorted(environment))).encode())
        ordered = tuple(sorted(inputs, key=lambda each: each.url))
        return Fingerprint(
            digest.hexdigest(), ordered, tuple(guards.values()), mentions, subject=subject
        )

    def look_ahead(self, objects: Iterable[Any]) -> None:
        """Look up concurrently the remote files that `objects` name, for later calls of `of`.

        Worth calling when there are many objects that name one URL each. Never refuses.
        """
        batch = []
        for each in objects:
            try:
                mentions = self.of(each, files=False).mentions
            except Unfingerprintable:
                continue
            context = Context(mentions)
            batch += [(found, context) for found in mentions]
        self._survey.look_ahead(batch)


def fingerprint(*objects: Any, files: bool = True) -> Fingerprint:
    """A digest of `objects`, of the code and constants that they use and the files that they name.

    Parameters
    ----------
    *objects
        Functions, data or Dask tasks. A `Fingerprint` among them contributes its digest and
        its inputs. A reference to another task counts only as its key, so chain the
        fingerprints of a task's dependencies.
    files : bool
        False leaves out files and the environment, and contacts nothing.

    Raises
    ------
    Unfingerprintable
        If something could change the result without changing the digest.

    Examples
    --------
    >>> fingerprint(lambda x: x + 1).digest == fingerprint(lambda x: x + 2).digest
    False
    """
    return Fingerprinter()._take(objects, files)
