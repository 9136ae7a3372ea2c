"""What `explain` returns, and its text."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from dask.utils import format_bytes

from dask_hybrid.core.display.formatting import counted, duration, printable
from dask_hybrid.core.display.templating import render
from dask_hybrid.optimizer.pipeline.planning.reasons import PlanReason, share

MOST_CHAINS, MOST_ROWS, MOST_FILES = 12, 40, 20


class Row(NamedTuple):
    """One operation in one plan, with its costs for one partition."""

    name: str
    written: int  # its position as written
    task: int  # equal for neighbours that run as one task
    seconds: float | None = None
    size: float | None = None  # bytes that come out
    selectivity: float | None = None
    at_least: bool = False  # it outran the profile budget
    gpu: bool = False
    cached: bool = False
    label: str = ""  # what was declared

    @property
    def cost(self) -> str:
        if self.seconds is None:
            return ""
        return f"{'over ' if self.at_least else ''}{duration(self.seconds)}"

    @property
    def output(self) -> str:
        if self.selectivity is not None:
            return f"keeps {share(self.selectivity)}"
        return "" if self.size is None or self.at_least else format_bytes(round(self.size))


@dataclass(frozen=True)
class Chain:
    """Operations that follow each other one to one, in each of `partitions`."""

    partitions: int
    before: tuple[Row, ...]
    after: tuple[Row, ...]
    reasons: tuple[PlanReason, ...]
    copies: int = 1  # how many like chains it stands for, whose partitions are summed

    @property
    def title(self) -> str:
        ends = dict.fromkeys([self.before[0].name, self.before[-1].name])
        title = f"{' to '.join(ends)}, {counted(self.partitions, 'partition')}"
        return title if self.copies == 1 else f"{title} in {self.copies:,} like chains"


@dataclass(frozen=True, repr=False)
class Explanation:
    """The plan before and after, with the reason for each move made or refused.

    Attributes
    ----------
    chains : tuple
        Each has ``before`` and ``after``, whose rows have a ``name``, and ``reasons``.
    files : tuple of str
        The inputs whose change makes a cached result be computed again: those that its run read,
        or, until it has run, those that are named.
    tasks : tuple of int
        How many there are before and after.
    seconds : tuple of float
        The predicted work, summed over all tasks: as written, in the first run, and in later ones.
        It covers what was measured, and the scheduler's time for each task.
    planned_entries, stream_entries : tuple of int
        How many cache entries the plan has, or streams of these collections have stored, and how
        many of them this node holds and are current. `entries` gives the pair that is in use.
    hits : tuple of str
        For each cached result, how many of its chunks this node holds, and why the others miss.
    changed : bool
        False if `optimize` would return the collections as they are.
    """

    chains: tuple[Chain, ...] = ()
    notes: tuple[PlanReason, ...] = ()  # about the graph as a whole
    files: tuple[str, ...] = ()
    tasks: tuple[int, int] = (0, 0)
    seconds: tuple[float, float, float] = (0.0, 0.0, 0.0)
    planned_entries: tuple[int, int] = (0, 0)
    stream_entries: tuple[int, int] = (0, 0)
    hits: tuple[str, ...] = ()
    changed: bool = False
    rewrites_only_arrays: bool = False

    @property
    def reasons(self) -> tuple[PlanReason, ...]:
        return (*(reason for chain in self.chains for reason in chain.reasons), *self.notes)

    @property
    def entries(self) -> tuple[int, int]:
        only_streamed = self.stream_entries[1] and not self.planned_entries[1]
        return self.stream_entries if only_streamed else self.planned_entries

    @property
    def summary(self) -> list[str]:
        streamed = "Entries that dh.stream stored: {:,}, of which this node holds {:,}."
        cached = [streamed.format(*self.stream_entries)] if self.stream_entries[0] else []
        cached += (f"{line}." for line in self.hits)
        if not self.changed:
            return ["Nothing to gain: dh.optimize returns this graph as it is.", *cached]
        written, first, later = self.seconds
        total, stored = self.planned_entries
        gain = f"Predicted gain: {_times(written, first)}"
        work = f"Work: {duration(written)} as written, {duration(first)} as planned"
        facts = f"Tasks: {self.tasks[0]:,} as written, {self.tasks[1]:,} as planned."
        if self.rewrites_only_arrays:  # They are made without measuring anything.
            return ["The array rewrites apply, here and under dh.install().", facts, *cached]
        if total:
            gain += f" while the cache fills, then {_times(written, later)}"
            work += f", {duration(later)} from the cache"
            facts += f" Cache entries: {total:,}, of which this node holds {stored:,}."
        return [f"{gain}.", f"{work}.", facts, *cached]

    def __str__(self) -> str:
        lines = list(self.summary)
        for chain in self.chains[:MOST_CHAINS]:
            lines += ["", chain.title, *_table(chain), *map(_line, chain.reasons)]
        if len(self.chains) > MOST_CHAINS:
            lines += ["", f"... and {len(self.chains) - MOST_CHAINS:,} more in .chains"]
        if self.notes:
            lines += ["", *map(_line, self.notes)]
        if self.files:
            lines += ["", "Files tracked:", *(f"  {url}" for url in self.files[:MOST_FILES])]
        if len(self.files) > MOST_FILES:
            lines.append(f"  ... and {len(self.files) - MOST_FILES:,} more in .files")
        return "\n".join(map(printable, lines))

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return render(
            "explanation.html",
            explanation=self,
            most_chains=MOST_CHAINS,
            most_rows=MOST_ROWS,
            most_files=MOST_FILES,
        )


def _times(before: float, after: float) -> str:
    ratio = before / after if after else 1.0
    return f"{ratio:,.0f}x" if ratio >= 10 else f"{ratio:.1f}x"


def _line(reason: PlanReason) -> str:
    return f"  {'+' if reason.made else '-'} {reason.topic}: {reason.text}"


def _table(chain: Chain) -> Iterator[str]:
    left, right = _column("as written", chain.before), _column("planned", chain.after)
    width = max(map(len, left))
    for old, new in zip(left, right, strict=True):
        yield f"  {old:{width}}    {new}".rstrip()
    if len(chain.before) > MOST_ROWS:
        yield f"  ... and {len(chain.before) - MOST_ROWS:,} more"


def _column(heading: str, rows: Sequence[Row]) -> list[str]:
    rows = rows[:MOST_ROWS]
    brackets: list[str] = []
    for _, group in groupby(rows, lambda row: row.task):
        length = len(list(group))
        brackets += ["-"] if length == 1 else ["/", *"|" * (length - 2), "\\"]
    cells = [(row.name, row.cost, row.output) for row in rows]
    a, b, c = (max(map(len, column)) for column in zip(*cells, strict=True))
    lines = [heading]
    for bracket, row in zip(brackets, rows, strict=True):
        marks = " gpu" * row.gpu + " cached" * row.cached
        lines.append(
            f"{bracket} {row.name:{a}}  {row.cost:>{b}}  {row.output:>{c}}{marks}".rstrip()
        )
    return lines
