"""Learned durations on disk, so that a new cluster starts warm.

Each model has one small JSON record for each class of device.
"""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from dask_hybrid.core import config
from dask_hybrid.core.durations import Curve, Hardware, Point, Signature, size_class
from dask_hybrid.core.storage.records import RecordFolder

VERSION = 1
MOST_FILES = 4000
_DETAILS = "kernel", "delay", "output"  # optional


class Learned(NamedTuple):
    signature: Signature
    hardware: Hardware
    curve: Curve


def folder() -> Path:
    return config.directory() / "history"


def load(home: Path) -> list[Learned]:
    """All that is readable, oldest first."""
    return _records(home).values()


def encode(model: Signature, hardware: Hardware, curve: Curve) -> dict[str, Any]:
    return {
        "model": {"prefix": model.prefix, "functions": list(model.functions)},
        "hardware": hardware._asdict() | {"libraries": sorted(hardware.libraries, key=str)},
        "setup": curve.setup,
        "tasks": curve.tasks,
        "points": [
            {"nbytes": p.nbytes, "warm": list(p.warm), "first_calls": list(p.first_calls)}
            | {name: getattr(p, name) for name in _DETAILS}
            for p in curve.points.values()
        ],
        "overflows": {},  # what did not fit today may fit in a later run
    }


def save(home: Path, records: Iterable[dict[str, Any]]) -> None:
    """Write encoded curves. Raises OSError if the folder cannot be written."""
    folder, merged = _records(home), {}
    for record in records:
        identity = json.dumps([record["model"], record["hardware"]])
        name = hashlib.sha256(identity.encode()).hexdigest()[:32]
        # Another scheduler may have measured sizes that this one has not.
        theirs = encode(*old)["points"] if (old := folder.get(name)) else []
        ours = {size_class(point["nbytes"]) for point in record["points"]}
        more = [point for point in theirs if size_class(point["nbytes"]) not in ours]
        merged[name] = record | {"points": record["points"] + more}
    folder.put(merged)


def clear(home: Path) -> int:
    """Delete the history; how many curves it held."""
    return _records(home).clear()


def _records(home: Path) -> RecordFolder[Learned]:
    return RecordFolder(home, VERSION, _decode, MOST_FILES)


def _decode(record: dict[str, Any]) -> Learned:
    curve = Curve()
    curve.tasks = int(record["tasks"])
    curve.setup = None if record["setup"] is None else _amount(record["setup"])
    curve.overflows = {int(size): (int(n), 0.0) for size, n in record["overflows"].items()}
    for saved in record["points"]:
        point = Point(_amount(saved["nbytes"]))
        point.warm.extend(map(_amount, saved["warm"]))
        point.first_calls.extend(map(_amount, saved["first_calls"]))
        point.kernel, point.delay, point.output = (_amount(saved.get(n, 0)) for n in _DETAILS)
        if point.warm or point.first_calls:
            curve.points[size_class(point.nbytes)] = point
    model, device = record["model"], record["hardware"]
    return Learned(
        Signature(str(model["prefix"]), tuple(map(str, model["functions"]))),
        Hardware(
            str(device["pool"]),
            str(device["model"]),
            bool(device["emulated"]),
            frozenset(device["libraries"]),
        ),
        curve,
    )


def _amount(value: Any) -> float:
    if not 0 <= float(value) < math.inf:
        raise ValueError(value)
    return float(value)
