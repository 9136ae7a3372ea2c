"""What `explain` returns: the plan and its reasons, as text and as a picture."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from typing import Any, NamedTuple

from dask.utils import format_bytes

from dask_hybrid.core.display import counted, duration, listing, printable, render
from dask_hybrid.optimizer.driver import Optimization
from dask_hybrid.optimizer.passes.caching import CacheFacts, facts_of
from dask_hybrid.optimizer.persisting import cached_layers
from dask_hybrid.optimizer.pipeline.caching import entries_of_streams
from dask_hybrid.optimizer.pipeline.measurement import OUT_OF_BUDGET
from dask_hybrid.optimizer.pipeline.ops import extract, name_of_collection
from dask_hybrid.optimizer.pipeline.planner import PlanReason, share
from dask_hybrid.optimizer.planning import ChainDecision, GraphPlan
from dask_hybrid.optimizer.resultcache.cache import CachedTask, Recipe, current_records
from dask_hybrid.optimizer.resultcache.entries import Location
from dask_hybrid.optimizer.resultcache.fingerprints import Fingerprinter
from dask_hybrid.optimizer.stages import Stage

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
            return ["dh.install() and dh.optimize apply the array rewrites.", facts, *cached]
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


_TASK = 0.5e-3  # seconds that Dask spends on one: less with threads, more on a cluster


def build_explanation(outcome: Optimization, collections: Sequence[Any]) -> Explanation:
    off = (name for name, is_on in outcome.switches.items() if not is_on)
    notes = [*(PlanReason(name, False, "switched off") for name in off), *outcome.notes]
    layouts = [each.laid_out(each.get_output_keys())[1] for each in cached_layers(collections)]
    ours = facts_of(filter(None, (*layouts, outcome.cache_layout)), Fingerprinter())
    if (plan := outcome.plan) is None:
        files = tuple(sorted(ours.files))
        return Explanation((), tuple(notes), files, planned_entries=ours.entries, hits=ours.lines)
    decisions = {each.stages[0]: each for each in plan.decisions.values()}
    runs = plan.stages.runs()
    chains = [
        _chain(outcome, plan, run, [decisions[s] for s in run if s in decisions]) for run in runs
    ]
    before = sum(chain.partitions * (chain.before[-1].task + 1) for chain in chains)
    after = len(outcome.rewritten.tasks) if outcome.rewritten else before
    if outcome.arrays:
        before, after = outcome.arrays.counts
    shown = [
        chain
        for chain, run in zip(chains, runs, strict=True)
        if any(map(_runs_user_code, run)) or any(r.made for r in chain.reasons)
    ]
    streams = _facts_of_streams(collections)
    return Explanation(
        chains=tuple(_merge_alike(shown)),
        notes=tuple(notes),
        files=tuple(sorted(ours.files | streams.files)),
        tasks=(before, after),
        seconds=_predicted_seconds(plan, before, after),
        planned_entries=ours.entries,
        hits=ours.lines,
        stream_entries=streams.entries,
        changed=bool(outcome.rewritten or outcome.arrays),
        rewrites_only_arrays=bool(outcome.arrays),
    )


def _runs_user_code(stage: Stage) -> bool:
    is_cached = isinstance(getattr(stage.task, "func", None), CachedTask | Recipe)  # by dh.cache
    return stage.callees.has_user_code and not is_cached


def _predicted_seconds(plan: GraphPlan, before: int, after: int) -> tuple[float, float, float]:
    planned = {stage for each in plan.decisions.values() for stage in each.stages}
    rest = sum(
        s.profile.seconds * s.size for s in plan.stages.all if s.profile and s not in planned
    )
    chains = [(each.plan, each.stages[0].size) for each in plan.decisions.values()]
    return (
        rest + before * _TASK + sum(chain.written_seconds * size for chain, size in chains),
        rest + after * _TASK + sum(chain.first_seconds * size for chain, size in chains),
        rest + after * _TASK + sum(chain.later_seconds * size for chain, size in chains),
    )


def _facts_of_streams(collections: Sequence[Any]) -> CacheFacts:
    digests = [
        digest
        for each in collections
        if (name := name_of_collection(each))
        for digest in entries_of_streams(name, lambda: extract(each).ops)  # noqa: B023
    ]
    if not digests:
        return CacheFacts()
    records = current_records(dict.fromkeys(digests, True), Location().entries())
    files = frozenset(file for record in records.values() for file in record.files)
    return CacheFacts((len(digests), len(records)), files)


def _merge_alike(chains: Iterable[Chain]) -> Iterator[Chain]:
    """Chains of the same operations with the same plan are shown once, with the first's costs."""
    alike: dict[Any, list[Chain]] = defaultdict(list)
    for chain in chains:
        rows = tuple((r.name, r.written, r.task, r.gpu, r.cached, r.label) for r in chain.after)
        moves = tuple(reason.text.partition(":")[0] for reason in chain.reasons)
        alike[rows, moves].append(chain)
    for first, *others in alike.values():
        partitions = first.partitions + sum(each.partitions for each in others)
        yield replace(first, partitions=partitions, copies=1 + len(others))


def _chain(
    outcome: Optimization, plan: GraphPlan, run: Sequence[Stage], decisions: Sequence[ChainDecision]
) -> Chain:
    place = {stage: i for i, stage in enumerate(run)}
    before = [_row(plan, stage, i) for i, stage in enumerate(run)]
    after, order = list(before), list(run)
    reasons = list(_profile_reasons(outcome, plan, run, decisions))
    cached = 0
    for decision in decisions:
        start, chosen = place[decision.stages[0]], decision.plan
        first, reading = decision.findings.profiles[0], decision.findings.source_seconds
        if start and first and reading and all(row.seconds is None for row in before[:start]):
            source = before[start - 1]._replace(seconds=reading, size=first.size_in)
            before[start - 1] = after[start - 1] = source
        for n, (index, (seconds, size)) in enumerate(
            zip(chosen.order, chosen.predicted, strict=True)
        ):
            row = before[start + index]._replace(cached=n + 1 in chosen.cached)
            if decision.findings.profiles[index]:
                row = row._replace(seconds=seconds, size=size)
            after[start + n], order[start + n] = row, decision.stages[index]
        cached = start + chosen.cached[-1] if chosen.cached else cached
        reasons += chosen.reasons

    fusion, fuses = plan.fusion, outcome.switches["fuse"]
    as_written = [fusion.dask_fuses(*pair) for pair in pairwise(run)]
    refusals = [fusion.reason(*pair) for pair in pairwise(order)]
    planned = as_written
    if outcome.rewritten:
        planned = [
            refusal is None if fuses or i + 1 < cached else as_written[i]
            for i, refusal in enumerate(refusals)
        ]
    before, after = _numbered(before, as_written), _numbered(after, planned)
    if fuses:
        reasons += _fuse_reasons(before, after, run[-1])
        reasons += [r for r, joined in zip(refusals, planned, strict=True) if r and not joined]
    return Chain(run[0].size, tuple(before), tuple(after), tuple(reasons))


def _row(plan: GraphPlan, stage: Stage, position: int) -> Row:
    steps = stage.callees.steps
    words = {
        "undeclared": not stage.op.trusted,
        "step": bool(steps) and stage.op.trusted,
        "movable": any(step.movable for step in steps),
        "random": any(step.random for step in steps),
    }
    label = ", ".join(word for word, applies in words.items() if applies)
    gpu = plan.fusion.device(stage) in ("gpu", "mixed")
    row = Row(stage.op.name, position, 0, gpu=gpu, label=label.replace("step, ", "") or "Dask")
    if profile := stage.profile:
        return row._replace(
            seconds=profile.seconds,
            size=profile.size_out,
            selectivity=profile.selectivity,
            at_least=not profile.finished,
        )
    return row


def _numbered(rows: Sequence[Row], joined: Sequence[bool]) -> list[Row]:
    numbered = [rows[0]]
    for row, is_joined in zip(rows[1:], joined, strict=True):
        numbered.append(row._replace(task=numbered[-1].task + (not is_joined)))
    return numbered


def _profile_reasons(
    outcome: Optimization, plan: GraphPlan, run: Sequence[Stage], decisions: Sequence[ChainDecision]
) -> Iterator[PlanReason]:
    untrusted: dict[str, list[Stage]] = defaultdict(list)
    for stage in run:
        if not stage.op.trusted:
            untrusted[stage.op.untrusted_because].append(stage)
    for why, stages in untrusted.items():
        names = listing(list(dict.fromkeys(stage.op.name for stage in stages)))
        text = f"{names}: {why.removeprefix('is ')}; never sampled, moved or cached"
        if outcome.rewritten and plan.profiler.budget and not plan.timed.keys().isdisjoint(stages):
            text += "; the first real run measures the time"
        yield PlanReason("profile", False, text)
    for decision in decisions:
        pairs = zip(decision.stages, decision.findings.profiles, strict=True)
        if unmeasured := [stage.op.name for stage, profile in pairs if profile is None]:
            why = decision.findings.problem or "no sample can be had ahead of the run"
            if decision.pending or decision.wants_times:
                why += "; the first real run measures it"
            elif why == OUT_OF_BUDGET:
                why += "; raise hybrid.optimizer.profile-budget"
            yield PlanReason("profile", False, f"{listing(unmeasured)}: not measured, as {why}")


def _fuse_reasons(before: Sequence[Row], after: Sequence[Row], last: Stage) -> Iterator[PlanReason]:
    for _, group in groupby(after, lambda row: row.task):
        rows = list(group)
        text = f"{listing([row.name for row in rows])} run as one task"
        if sum(row.gpu for row in rows) > 1:
            yield PlanReason("fuse", True, f"{text} on the GPU, with one upload and one download")
        elif len({before[row.written].task for row in rows}) > 1:
            yield PlanReason("fuse", True, f"{text}, which saves scheduling {len(rows) - 1} more")
    if last.consumers and (last.requested or len(last.consumers) > 1):
        why = "requested" if last.requested else "shared"
        yield PlanReason("fuse", False, f"{after[-1].name} ends its task: its result is {why}")
