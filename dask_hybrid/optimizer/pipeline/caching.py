"""The first steps of a linear chain, through the result cache. The stream calls this."""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from dask_hybrid.core import config
from dask_hybrid.core._compat import GraphNode
from dask_hybrid.core.graph.protocols import Key
from dask_hybrid.core.hashing.objects import settings_among, settings_digest
from dask_hybrid.core.hashing.snapshots import Snapshot
from dask_hybrid.optimizer.pipeline.ops import Op
from dask_hybrid.optimizer.resultcache.cache import Incomplete, Segment, Traced, load_or_compute
from dask_hybrid.optimizer.resultcache.entries import Location
from dask_hybrid.optimizer.resultcache.fingerprints import (
    Fingerprint,
    Fingerprinter,
    mentions_of,
    rule_for,
)

__all__ = ["ChainCache", "Incomplete", "entries_of_streams"]

logger = logging.getLogger(__name__)

_MOST_LISTS = 256  # of collections whose streams' entries are listed


class _OpFingerprints(NamedTuple):
    fingerprints: list[Fingerprint]
    assigned: set[str]
    snapshots: list[Snapshot]
    settings: bytes | None


@dataclass(eq=False)
class ChainCache:
    """One epoch's use of the cache by a chain. It travels to where the steps run.

    Parameters
    ----------
    ops
        The chain, in the order in which it runs.
    points
        The result of ``ops[:n]`` is cached, for each n here, in rising order.
    layout
        Names the form of the values, so that entries of another form are not found.
    name
        That of the collection, under which `entries_of_streams` finds what is stored.
    """

    ops: Sequence[Op]
    points: Sequence[int]
    layout: str
    name: str | None = None
    location: Location = field(default_factory=Location)
    home: Path = field(default_factory=config.directory)
    _known: _OpFingerprints | None = field(default=None, repr=False)

    def load_or_compute(
        self,
        tasks: Mapping[Key, GraphNode],
        inputs: Mapping[Key, Any],
        compute: Callable[[Any, int, int], Any],
    ) -> tuple[Any, bool]:
        """One piece of the source after ``ops[:points[-1]]``, and whether it was a hit.

        Parameters
        ----------
        tasks, inputs
            What makes the piece: tasks in order, and the values that they read from others.
        compute
            ``compute(value, start, stop)`` takes `value` through ``ops[start:stop]``, in this
            thread. With a `start` of 0 it first runs `tasks`, and `value` is None. It may wrap its
            result in `Incomplete`.
        """
        fingerprinter, of_ops = Fingerprinter(), self._fingerprints_of_ops()
        given = {key: fingerprinter.of_data(value) for key, value in inputs.items()}
        before = fingerprinter.of_tasks(tasks, given)
        notes = [before.notes, *(each.notes for each in given.values())]
        code: list[Any] = list(tasks.values())
        computed = []

        def run(start: int, stop: int, value: Any = None) -> Any:
            computed.append(stop)
            return compute(value, start, stop)

        segments: dict[Key, Segment] = {}
        for start, stop in zip([0, *self.points], self.points, strict=False):
            parts = [before, *of_ops[start:stop]]
            before = fingerprinter.combined(self.layout, parts)
            notes += [each.notes for each in parts[1:]]
            code += [op.subject for op in self.ops[start:stop]]
            needs = [start] if start else []
            fingerprint = before._replace(notes=notes)
            work, name = partial(run, start, stop), self.ops[stop - 1].name
            segments[stop] = Segment(fingerprint, needs, work, code, name)
            notes, code = [], []
        result = load_or_compute(segments, {}, self.location.entries())
        if computed:
            self._list(result, of_ops)
        return result.value, not computed

    def _fingerprints_of_ops(self) -> list[Fingerprint]:
        """Taken once an epoch, as a step may hold a large model, and again if a setting changes."""
        subjects, known = [op.subject for op in self.ops], self._known
        if (
            known is None
            or any(each.is_outdated for each in known.snapshots)
            or settings_digest(subjects, known.assigned, rule_for) != known.settings
        ):
            found = list(map(Fingerprinter().of, subjects))
            mentions = mentions_of(found)
            assigned: set[str] = set().union(*mentions.assigned)
            settings = settings_digest(subjects, assigned, rule_for)
            tables = settings_among(mentions.snapshots, subjects, assigned, rule_for)
            known = self._known = _OpFingerprints(found, assigned, tables, settings)
        return known.fingerprints

    def _list(self, result: Traced, of_ops: Sequence[Fingerprint]) -> None:
        if self.name is None or result.digest is None or result.record.refusal:
            return
        file = _list_file(self.home, self.name)
        line = " ".join([result.digest.hex(), *_short(of_ops[: self.points[-1]])])
        try:
            if not file.exists():
                file.parent.mkdir(parents=True, exist_ok=True)
                lists = sorted(file.parent.iterdir(), key=lambda each: each.stat().st_mtime)
                for old in lists[:-_MOST_LISTS]:
                    old.unlink()
            with file.open("a") as lines:  # Short appends by several processes do not mix.
                lines.write(f"{line}\n")
        except OSError as error:
            logger.debug("Cannot list an entry in %s: %s", file, error)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_known": None}  # They are true only of this process's code.


def entries_of_streams(name: str, ops: Callable[[], Iterable[Op]]) -> list[bytes]:
    """The digests that streams of the collection `name` stored, with its `ops` as they are now.

    A stream cuts a collection into pieces of its own, so `explain` cannot work these out.
    """
    with suppress(OSError, ValueError):
        rows = map(str.split, _list_file(config.directory(), name).read_text().splitlines())
        current = set(_short(map(Fingerprinter().of, (op.subject for op in ops() if op.trusted))))
        return list({bytes.fromhex(entry) for entry, *steps in rows if current.issuperset(steps)})
    return []


def _list_file(home: Path, name: str) -> Path:
    return home / "streams-v1" / hashlib.blake2b(name.encode(), digest_size=16).hexdigest()


def _short(fingerprints: Iterable[Fingerprint]) -> list[str]:
    return [each.digest[:6].hex() for each in fingerprints if each.digest]
