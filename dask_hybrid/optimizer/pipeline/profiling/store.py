"""Profiles and trials, kept between runs: one small record a step."""

from __future__ import annotations

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dask_hybrid.core.storage.records import RecordFolder
from dask_hybrid.devices.current import current_worker
from dask_hybrid.optimizer.pipeline.planning.costs import Profile, Rule
from dask_hybrid.optimizer.pipeline.planning.search import segments
from dask_hybrid.optimizer.pipeline.profiling.measurement import OUT_OF_BUDGET
from dask_hybrid.optimizer.pipeline.profiling.survey import Findings, Order

if TYPE_CHECKING:
    from distributed import Client

logger = logging.getLogger(__name__)

_VERSION = 3
_TOPIC = "dask-hybrid-profiles"
_MOST = 4096


@dataclass(frozen=True)
class ProfileRecord:
    """What is known about one step in one place of a pipeline."""

    profile: Profile | None = None
    source_seconds: float | None = None  # if it is the first of its chain
    #: For the last of a run of movable steps: its orders, counted from its start, and their faults.
    trials: dict[Order, str | None] = field(default_factory=dict)
    problem: str | None = None  # why a sample that starts here is not worth taking again
    budget: float = 0.0  # the one that ran out, if that is the problem

    def encode(self) -> dict[str, Any]:
        fields = asdict(self) | {"trials": list(self.trials.items())}
        if self.problem != OUT_OF_BUDGET:  # Any other cause, such as a missing file, may pass.
            fields["problem"] = None
        return fields

    @classmethod
    def decode(cls, fields: dict[str, Any]) -> ProfileRecord:
        profile = Profile(**fields["profile"]) if fields["profile"] else None
        amounts = [profile.seconds, profile.size_in, profile.size_out] if profile else []
        if not all(0 <= amount < 1e30 for amount in (*amounts, fields["source_seconds"] or 0)):
            raise ValueError("not a measurement")
        trials = {tuple(order): fault for order, fault in fields["trials"]}
        budget = float(fields["budget"])
        return cls(profile, fields["source_seconds"], trials, fields["problem"], budget)


class ProfileStore:
    """The records in a folder. One that is damaged is absent, and a failure to write is logged."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._folder = RecordFolder(path, _VERSION, ProfileRecord.decode, _MOST)
        self._known: dict[str, ProfileRecord] = {}

    def get(self, name: str) -> ProfileRecord:
        if name not in self._known:
            self._known[name] = self._folder.get(name) or ProfileRecord()
        return self._known[name]

    def put(self, records: Mapping[str, ProfileRecord]) -> None:
        """Add to what is known. A finished profile is never replaced, so that plans stay put."""
        for name, new in records.items():
            old = self.get(name)
            settled = old.profile and (old.profile.finished or not new.profile)
            self._known[name] = ProfileRecord(
                old.profile if settled else new.profile,
                old.source_seconds if settled and old.source_seconds else new.source_seconds,
                old.trials | new.trials,
                new.problem,
                new.budget,
            )
        try:
            self._folder.put({name: self._known[name].encode() for name in records})
        except OSError as error:
            logger.info("Cannot keep profiles in %s: %s", self.path, error)

    def listen(self, client: Client) -> None:
        """Keep what `client`'s workers `publish`, since they may not see this folder."""
        path = self.path

        def receive(event: tuple[float, dict[str, Any]]) -> None:
            sent = json.loads(event[1]["records"])
            names = filter(str.isalnum, sent)
            ProfileStore(path).put({name: ProfileRecord.decode(sent[name]) for name in names})

        client.subscribe_topic(_TOPIC, receive)


def publish(records: Mapping[str, ProfileRecord], folder: Path) -> None:
    """Send `records` from a running task to the store of the process that planned it."""
    if worker := current_worker():
        encoded = {name: record.encode() for name, record in records.items()}
        worker.log_event(_TOPIC, {"records": json.dumps(encoded)})
    if worker is None or folder.parent.is_dir():
        ProfileStore(folder).put(records)


def to_records(
    findings: Findings, rules: Sequence[Rule], budget: float, *, first: bool
) -> list[ProfileRecord]:
    """One record a step. `first` says that these steps start their chain."""
    records = [ProfileRecord(profile) for profile in findings.profiles]
    runs = segments([rule.movable for rule in rules])
    for order, fault in findings.trials.items():
        moved = {run: part for run in runs if (part := part_of(order, run))}
        for run, part in moved.items():
            if len(moved) == 1 or fault is None:
                records[run.stop - 1].trials[part] = fault
    for order, fault in findings.trials.items():  # Orders that pass alone may fail together.
        moved = {run: part for run in runs if (part := part_of(order, run))}
        if fault and not any(records[run.stop - 1].trials.get(p) for run, p in moved.items()):
            for run, part in moved.items():
                records[run.stop - 1].trials[part] = fault
    if first:
        records[0] = replace(records[0], source_seconds=findings.source_seconds)
    if None in findings.profiles:
        gap = findings.profiles.index(None)
        # If the first run of steps was finished, the next sample can start behind it.
        if gap in runs[0] or findings.problem != OUT_OF_BUDGET:
            start = next(run.start for run in runs if gap in run)
            records[start] = replace(records[start], problem=findings.problem, budget=budget)
    return records


def part_of(order: Order, run: range) -> Order | None:
    """The order of one run of movable steps, counted from its start; None if as written."""
    part = tuple(index - run.start for index in order[run.start : run.stop])
    return None if part == tuple(range(len(run))) else part
