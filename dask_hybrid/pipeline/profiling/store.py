"""Profiles and trials, kept between runs: one small JSON file a step."""

from __future__ import annotations

import json
import logging
import os
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dask_hybrid.devices.current import current_worker
from dask_hybrid.pipeline.planning.costs import Profile, Rule
from dask_hybrid.pipeline.planning.search import segments
from dask_hybrid.pipeline.profiling.measurement import OUT_OF_BUDGET
from dask_hybrid.pipeline.profiling.survey import Findings, Order

if TYPE_CHECKING:
    from distributed import Client

logger = logging.getLogger(__name__)

_VERSION = 1
_TOPIC = "dask-hybrid-profiles"
_MOST = 4096  # files; beyond that the older half goes


@dataclass(frozen=True)
class ProfileRecord:
    """What is known about one step in one place of a pipeline."""

    profile: Profile | None = None
    source_seconds: float | None = None  # if it is the first of its chain
    #: For the last of a run of movable steps: its orders, counted from its start, and their faults.
    trials: dict[Order, str | None] = field(default_factory=dict)
    problem: str | None = None  # why a sample that starts here is not worth taking again

    def encode(self) -> str:
        fields = asdict(self) | {"trials": list(self.trials.items())}
        if self.problem != OUT_OF_BUDGET:  # Any other cause, such as a missing file, may pass.
            fields["problem"] = None
        return json.dumps({"version": _VERSION, **fields})

    @classmethod
    def decode(cls, text: str) -> ProfileRecord:
        fields = json.loads(text)
        if fields["version"] != _VERSION:
            raise ValueError("another version")
        profile = fields["profile"] and Profile(**fields["profile"])
        amounts = [profile.seconds, profile.size_in, profile.size_out] if profile else []
        if not all(0 <= amount < 1e30 for amount in (*amounts, fields["source_seconds"] or 0)):
            raise ValueError("not a measurement")
        trials = {tuple(order): fault for order, fault in fields["trials"]}
        return cls(profile or None, fields["source_seconds"], trials, fields["problem"])


class ProfileStore:
    """The records in `folder`. One that is damaged is absent, and a failure to write is logged."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._known: dict[str, ProfileRecord] = {}

    def get(self, name: str) -> ProfileRecord:
        if name not in self._known:
            try:
                self._known[name] = ProfileRecord.decode((self.folder / f"{name}.json").read_text())
            except (OSError, ValueError, KeyError, TypeError):
                self._known[name] = ProfileRecord()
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
            )
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            for name in records:
                draft = self.folder / f"{uuid.uuid4().hex}.part"
                draft.write_text(self._known[name].encode())
                draft.replace(self.folder / f"{name}.json")
            self._trim()
        except OSError as error:
            logger.info("Cannot keep profiles in %s: %s", self.folder, error)

    def _trim(self) -> None:
        if len(os.listdir(self.folder)) > _MOST:
            with suppress(FileNotFoundError):  # another process is at it
                files = sorted(self.folder.iterdir(), key=lambda file: file.stat().st_mtime)
                for file in files[: -_MOST // 2]:
                    file.unlink()

    def listen(self, client: Client) -> None:
        """Keep what `client`'s workers `publish`, since they may not see this folder."""
        folder = self.folder

        def receive(event: tuple[float, dict[str, Any]]) -> None:
            texts = event[1]["records"]
            names = filter(str.isalnum, texts)
            ProfileStore(folder).put({name: ProfileRecord.decode(texts[name]) for name in names})

        client.subscribe_topic(_TOPIC, receive)


def publish(records: Mapping[str, ProfileRecord], folder: Path) -> None:
    """Send `records` from a running task to the ledger of the process that planned it."""
    if worker := current_worker():
        worker.log_event(_TOPIC, {"records": {n: each.encode() for n, each in records.items()}})
    if worker is None or folder.parent.is_dir():
        ProfileStore(folder).put(records)


def to_records(findings: Findings, rules: Sequence[Rule], *, first: bool) -> list[ProfileRecord]:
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
            records[start] = replace(records[start], problem=findings.problem)
    return records


def part_of(order: Order, run: range) -> Order | None:
    """The order of one run of movable steps, counted from its start; None if as written."""
    part = tuple(index - run.start for index in order[run.start : run.stop])
    return None if part == tuple(range(len(run))) else part
