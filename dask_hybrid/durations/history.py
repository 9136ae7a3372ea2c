"""Learned durations on disk, so that a new cluster starts warm.

Each model has one small JSON file for each class of device, replaced atomically. Damage, or two
schedulers writing at once, can therefore cost at most one curve's latest samples.
"""

from __future__ import annotations

import hashlib
import json
import math
import os
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from dask_hybrid import config
from dask_hybrid.durations.curves import Curve, Hardware, Point, Signature, size_class

VERSION = 1
MOST_FILES = 4000


class Learned(NamedTuple):
    model: Signature
    hardware: Hardware
    curve: Curve


def folder() -> Path:
    return config.directory() / "history"


def load(home: Path) -> list[Learned]:
    """All that is readable, oldest first."""
    learned = []
    for path in _by_age(home)[-MOST_FILES:]:
        with suppress(OSError, ValueError, TypeError, KeyError, AttributeError, OverflowError):
            record = json.loads(path.read_bytes())
            if record["version"] == VERSION:
                learned.append(_decode(record))
    return learned


def encode(model: Signature, hardware: Hardware, curve: Curve) -> dict[str, Any]:
    return {
        "version": VERSION,
        "model": {"prefix": model.prefix, "functions": list(model.functions)},
        "hardware": hardware._asdict() | {"libraries": sorted(hardware.libraries, key=str)},
        "setup": curve.setup,
        "tasks": curve.tasks,
        "points": [
            {"nbytes": p.nbytes, "warm": list(p.warm), "first_calls": list(p.first_calls)}
            for p in curve.points.values()
        ],
        "overflows": {str(size): times for size, (times, _) in curve.overflows.items()},
    }


def save(home: Path, records: Iterable[dict[str, Any]]) -> None:
    """Write encoded curves. Raises OSError if the folder cannot be written."""
    home.mkdir(parents=True, exist_ok=True)
    for record in records:
        name = hashlib.sha256(json.dumps([record["model"], record["hardware"]]).encode())
        path = home / f"{name.hexdigest()[:32]}.json"
        with suppress(OSError, ValueError, TypeError, KeyError, AttributeError, OverflowError):
            old = json.loads(path.read_bytes())
            if old["version"] > VERSION:
                continue
            _decode(old)
            # Another scheduler may have measured sizes that this one has not.
            ours = {size_class(point["nbytes"]) for point in record["points"]}
            record["points"] += [p for p in old["points"] if size_class(p["nbytes"]) not in ours]
        handle, draft = tempfile.mkstemp(".tmp", dir=home)
        try:
            with open(handle, "w") as file:
                json.dump(record, file)
            os.replace(draft, path)
        finally:
            Path(draft).unlink(missing_ok=True)
    for path in _by_age(home)[:-MOST_FILES]:
        path.unlink(missing_ok=True)


def clear(home: Path) -> int:
    """Delete the history; how many curves it held."""
    paths = _by_age(home)
    for path in [*paths, *home.glob("tmp*.tmp")]:
        path.unlink(missing_ok=True)
    return len(paths)


def _by_age(home: Path) -> list[Path]:
    ages = {}
    with suppress(OSError):
        for path in home.glob("[0-9a-f]" * 32 + ".json"):
            with suppress(OSError):
                ages[path] = path.stat().st_mtime
    return sorted(ages, key=ages.__getitem__)


def _decode(record: dict[str, Any]) -> Learned:
    curve = Curve()
    curve.tasks = int(record["tasks"])
    curve.setup = None if record["setup"] is None else _amount(record["setup"])
    curve.overflows = {int(size): (int(n), 0.0) for size, n in record["overflows"].items()}
    for saved in record["points"]:
        point = Point(_amount(saved["nbytes"]))
        point.warm.extend(map(_amount, saved["warm"]))
        point.first_calls.extend(map(_amount, saved["first_calls"]))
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
