"""How many of a graph's results are stored on this node, and why the others are not.

`explain` asks, and so does `dh.cache` for its line in the log.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from dask_hybrid.core.display.formatting import counted, listing
from dask_hybrid.core.graph.protocols import Key
from dask_hybrid.core.hashing.mentions import gather
from dask_hybrid.core.storage.errors import StoreUnavailableError
from dask_hybrid.optimizer.passes.caching import CacheLayout
from dask_hybrid.optimizer.resultcache.cache import functions_in, look_up
from dask_hybrid.optimizer.resultcache.entries import Entries
from dask_hybrid.optimizer.resultcache.fingerprints import Fingerprinter
from dask_hybrid.optimizer.resultcache.recording.names import named_files

_MOST_REASONS = 3  # for one name


class CacheFacts(NamedTuple):
    entries: tuple[int, int] = (0, 0)  # how many there are, and how many this node holds
    files: frozenset[str] = frozenset()
    lines: tuple[str, ...] = ()  # one for each name: its hits, and the reasons for its misses

    def joined(self, other: CacheFacts) -> CacheFacts:
        entries = self.entries[0] + other.entries[0], self.entries[1] + other.entries[1]
        return CacheFacts(entries, self.files | other.files, (*self.lines, *other.lines))


def facts_of(layout: CacheLayout, fingerprinter: Fingerprinter) -> CacheFacts:
    entries, found = layout.location.entries(), layout.fingerprints(layout.points, fingerprinter)
    mentions = cache(lambda: gather([each.notes for each in found.values()]))
    digests = {key: digest for key in layout.points if (digest := found[key].digest)}
    wanted = dict.fromkeys(digests.values(), True)
    records = look_up(wanted, entries, lambda: mentions().possible_secrets())
    why_absent = cache(lambda name: _why_absent(name, functions_in(mentions()), entries))

    def why_missed(key: Key) -> str | None:
        if key not in digests:
            return found[key].refusal or "its input is on the cluster, so only the run can tell"
        record = records.get(digests[key])
        return record.refusal if record else why_absent(layout.points[key])

    outcomes: dict[str, Counter[str | None]] = defaultdict(Counter)
    for key, name in layout.points.items():
        outcomes[name][why_missed(key)] += 1
    held = sum(each[None] for each in outcomes.values())
    files = {file for record in records.values() if not record.refusal for file in record.files}
    files.update(named_files(mentions()) if held < len(digests) else ())
    lines = tuple(_line(name, counts) for name, counts in outcomes.items())
    return CacheFacts((len(digests), held), frozenset(files), lines)


def _why_absent(name: str, functions: Sequence[str], entries: Entries) -> str:
    """Judged by the entry of that name that was used last."""
    with suppress(StoreUnavailableError):
        for _, label in entries.labelled():
            if label and label.name == name and label.functions is not None:
                gone = {each.rpartition(" ")[0] for each in set(label.functions) - set(functions)}
                if edited := sorted(gone & {each.rpartition(" ")[0] for each in functions}):
                    return f"the code of {listing(edited)} changed"
                return "the chunk is new, or its code, data, constants or libraries differ"
    return "nothing is stored under this name"


def _line(name: str, counts: Counter[str | None]) -> str:
    parts = [f"{name}: {counts[None]:,} of {counted(counts.total(), 'chunk')} hit"]
    misses = [(why, count) for why, count in counts.most_common() if why]
    parts += [f"{count:,} missed, as {why}" for why, count in misses[:_MOST_REASONS]]
    if rest := sum(count for _, count in misses[_MOST_REASONS:]):
        parts.append(f"{rest:,} missed for other reasons")
    return "; ".join(parts)
