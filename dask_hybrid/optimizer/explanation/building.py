"""Turning what the passes did into an `Explanation`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby, pairwise
from typing import Any

from dask_hybrid.core.display.formatting import listing
from dask_hybrid.optimizer.driver import Outcome
from dask_hybrid.optimizer.explanation.text import Chain, Explanation, Row
from dask_hybrid.optimizer.passes.hits import CacheFacts, facts_of
from dask_hybrid.optimizer.persisting import cached_layers
from dask_hybrid.optimizer.pipeline.caching import entries_of_streams
from dask_hybrid.optimizer.pipeline.chain import extract, name_of_collection
from dask_hybrid.optimizer.pipeline.planning.reasons import PlanReason
from dask_hybrid.optimizer.pipeline.profiling.measurement import OUT_OF_BUDGET
from dask_hybrid.optimizer.planning import ChainDecision, GraphPlan
from dask_hybrid.optimizer.resultcache.cache import current_records
from dask_hybrid.optimizer.resultcache.entries import Location
from dask_hybrid.optimizer.resultcache.fingerprints import Fingerprinter
from dask_hybrid.optimizer.resultcache.task import CachedTask, Recipe
from dask_hybrid.optimizer.stages import Stage

_TASK = 0.5e-3  # seconds that Dask spends on one: less with threads, more on a cluster


def build_explanation(outcome: Outcome, collections: Sequence[Any]) -> Explanation:
    off = (name for name, is_on in outcome.switches.items() if not is_on)
    notes = [*(PlanReason(name, False, "switched off") for name in off), *outcome.notes]
    ours = _facts_of_results(outcome, collections)
    if (plan := outcome.plan) is None:
        files = tuple(sorted(ours.files))
        return Explanation((), tuple(notes), files, planned_entries=ours.entries, hits=ours.lines)
    decisions = {each.stages[0]: each for each in plan.decisions}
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
    planned = {stage for each in plan.decisions for stage in each.stages}
    rest = sum(seconds * s.size for s, seconds in plan.seconds.items() if s not in planned)
    chains = [(each.plan, each.stages[0].size) for each in plan.decisions]
    return (
        rest + before * _TASK + sum(chain.written_seconds * size for chain, size in chains),
        rest + after * _TASK + sum(chain.first_seconds * size for chain, size in chains),
        rest + after * _TASK + sum(chain.later_seconds * size for chain, size in chains),
    )


def _facts_of_results(outcome: Outcome, collections: Sequence[Any]) -> CacheFacts:
    layouts = [each.laid_out(each.get_output_keys())[1] for each in cached_layers(collections)]
    facts, fingerprinter = CacheFacts(), Fingerprinter()
    for layout in filter(None, (*layouts, outcome.cache_layout)):
        facts = facts.joined(facts_of(layout, fingerprinter))
    return facts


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
    outcome: Outcome, plan: GraphPlan, run: Sequence[Stage], decisions: Sequence[ChainDecision]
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
    gpu = plan.device(stage) in ("gpu", "mixed")
    row = Row(stage.op.name, position, 0, gpu=gpu, label=label.replace("step, ", "") or "Dask")
    if profile := plan.profiles.get(stage):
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
    outcome: Outcome, plan: GraphPlan, run: Sequence[Stage], decisions: Sequence[ChainDecision]
) -> Iterator[PlanReason]:
    untrusted: dict[str, list[Stage]] = defaultdict(list)
    for stage in run:
        if not stage.op.trusted:
            untrusted[stage.op.untrusted_because].append(stage)
    for why, stages in untrusted.items():
        names = listing(list(dict.fromkeys(stage.op.name for stage in stages)))
        text = f"{names}: {why.removeprefix('is ')}; never sampled, moved or cached"
        untimed = any(stage in plan.timed and stage not in plan.profiles for stage in stages)
        if outcome.rewritten and plan.profiler.budget and untimed:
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
