"""Turning what the passes did into an `Explanation`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise

from dask_hybrid.optimizer.driver import Passes
from dask_hybrid.optimizer.explanation.text import Chain, Explanation, Row
from dask_hybrid.optimizer.planning import Decision
from dask_hybrid.optimizer.stages import Stage
from dask_hybrid.pipeline.planning.planner import PlanReason

_TASK = 0.5e-3  # seconds that Dask spends on one: less with threads, more on a cluster


def account_for(passes: Passes) -> Explanation:
    notes = [PlanReason(name, False, "switched off") for name, on in passes.on.items() if not on]
    notes += passes.frames.reasons if passes.frames else []
    if passes.planning is None:
        return Explanation(notes=tuple(notes))
    decisions = {each.stages[0]: each for each in passes.planning.decisions}
    runs = passes.stages.runs()
    chains = [_chain(passes, run, [decisions[s] for s in run if s in decisions]) for run in runs]
    before = sum(chain.partitions * (chain.before[-1].task + 1) for chain in chains)
    after = len(passes.draft.tasks) if passes.draft else before

    planned = {stage for each in decisions.values() for stage in each.stages}
    rest = sum(p.seconds * s.size for s, p in passes.profiles.items() if s not in planned)
    plans = [(each.plan, each.stages[0].size) for each in decisions.values()]
    seconds = (
        rest + before * _TASK + sum(plan.written_seconds * size for plan, size in plans),
        rest + after * _TASK + sum(plan.first_seconds * size for plan, size in plans),
        rest + after * _TASK + sum(plan.later_seconds * size for plan, size in plans),
    )
    files, entries = _cache_facts(passes, notes)
    shown = [
        chain
        for chain, run in zip(chains, runs, strict=True)
        if any(stage.callees.has_user_code for stage in run) or any(r.made for r in chain.reasons)
    ]
    changed = passes.draft is not None
    return Explanation(
        tuple(shown), tuple(notes), files, (before, after), seconds, entries, changed
    )


def _cache_facts(
    passes: Passes, notes: list[PlanReason]
) -> tuple[tuple[str, ...], tuple[int, int]]:
    if not passes.caching:
        return (), (0, 0)
    from dask_hybrid.resultcache.cached import Location, present
    from dask_hybrid.resultcache.fingerprint import Unfingerprintable

    found, refusals = [], list(passes.caching.refusals)
    for key in passes.caching.keys:
        try:
            found.append(passes.caching.fingerprints.of(key))
        except Unfingerprintable as refusal:
            refusals.append(str(refusal))
    for why in list(dict.fromkeys(refusals))[:5]:
        notes.append(PlanReason("cache", False, f"a partition is not cached: {why}"))
    files = sorted({each.url for fingerprint in found for each in fingerprint.inputs})
    stored = present([fingerprint.digest for fingerprint in found], Location())
    return tuple(files), (len(found), len(stored))


def _chain(passes: Passes, run: Sequence[Stage], decisions: Sequence[Decision]) -> Chain:
    place = {stage: i for i, stage in enumerate(run)}
    before = [_row(passes, stage, i) for i, stage in enumerate(run)]
    after, order = list(before), list(run)
    reasons = list(_profile_reasons(passes, run, decisions))
    cached = 0
    for decision in decisions:
        start, plan = place[decision.stages[0]], decision.plan
        first, reading = decision.findings.profiles[0], decision.findings.source_seconds
        if start and first and reading and all(row.seconds is None for row in before[:start]):
            source = before[start - 1]._replace(seconds=reading, size=first.size_in)
            before[start - 1] = after[start - 1] = source
        for n, (index, (seconds, size)) in enumerate(zip(plan.order, plan.predicted, strict=True)):
            row = before[start + index]._replace(cached=n + 1 in plan.cached)
            if decision.findings.profiles[index]:
                row = row._replace(seconds=seconds, size=size)
            after[start + n], order[start + n] = row, decision.stages[index]
        cached = start + plan.cached[-1] if plan.cached else cached
        reasons += plan.reasons

    fusion, fuses = passes.fusion, passes.on["fuse"]
    as_written = [fusion.dask_fuses(*pair) for pair in pairwise(run)]
    refusals = [fusion.reason(*pair) for pair in pairwise(order)]
    planned = as_written
    if passes.draft:
        planned = [
            refusal is None if fuses or i + 1 < cached else as_written[i]
            for i, refusal in enumerate(refusals)
        ]
    before, after = _numbered(before, as_written), _numbered(after, planned)
    if fuses:
        reasons += _fuse_reasons(before, after, run[-1])
        reasons += [r for r, joined in zip(refusals, planned, strict=True) if r and not joined]
    return Chain(run[0].size, tuple(before), tuple(after), tuple(reasons))


def _row(passes: Passes, stage: Stage, position: int) -> Row:
    steps = stage.callees.steps
    words = {
        "undeclared": not stage.op.trusted,
        "step": bool(steps) and stage.op.trusted,
        "movable": any(step.movable for step in steps),
        "random": any(step.random for step in steps),
    }
    label = ", ".join(word for word, applies in words.items() if applies)
    gpu = passes.device(stage) in ("gpu", "mixed")
    row = Row(stage.op.name, position, 0, gpu=gpu, label=label.replace("step, ", "") or "Dask")
    if profile := passes.profiles.get(stage):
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
    passes: Passes, run: Sequence[Stage], decisions: Sequence[Decision]
) -> Iterator[PlanReason]:
    strangers = [stage for stage in run if not stage.op.trusted]
    if names := list(dict.fromkeys(stage.op.name for stage in strangers)):
        text = f"{_listing(names)}: not declared with dh.step, so never sampled, moved or cached"
        if passes.draft and not all(stage in passes.profiles for stage in strangers):
            text += "; the first real run measures the time"
        yield PlanReason("profile", False, text)
    for decision in decisions:
        pairs = zip(decision.stages, decision.findings.profiles, strict=True)
        if names := [stage.op.name for stage, profile in pairs if profile is None]:
            why = decision.findings.problem or "no sample can be had ahead of the run"
            later = (
                "; the first real run measures it" if decision.owed or decision.wants_times else ""
            )
            yield PlanReason("profile", False, f"{_listing(names)}: not measured, as {why}{later}")


def _fuse_reasons(before: Sequence[Row], after: Sequence[Row], last: Stage) -> Iterator[PlanReason]:
    for _, group in groupby(after, lambda row: row.task):
        rows = list(group)
        text = f"{_listing([row.name for row in rows])} run as one task"
        if sum(row.gpu for row in rows) > 1:
            yield PlanReason("fuse", True, f"{text} on the GPU, with one upload and one download")
        elif len({before[row.written].task for row in rows}) > 1:
            yield PlanReason("fuse", True, f"{text}, which saves scheduling {len(rows) - 1} more")
    if last.consumers and (last.requested or len(last.consumers) > 1):
        why = "requested" if last.requested else "shared"
        yield PlanReason("fuse", False, f"{after[-1].name} ends its task: its result is {why}")


def _listing(names: Sequence[str]) -> str:
    if len(names) > 6:
        return f"{', '.join(names[:4])} and {len(names) - 4:,} more"
    return " and ".join(filter(None, (", ".join(names[:-1]), names[-1])))
