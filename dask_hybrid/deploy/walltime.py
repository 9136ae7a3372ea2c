"""Reads a job's time limit as its batch system does, so that the job can hand over before it."""

from __future__ import annotations

import re

# Seconds in the last field of a time with one, two and three fields.
_LAST_FIELD = {"slurm": (60, 1, 1), "lsf": (60, 60, 1), "oar": (3600, 60, 1)}


def parse_walltime(system: str, walltime: object) -> int | None:
    """Seconds, or None for no limit. "30" is minutes to SLURM and seconds to PBS."""
    text = str(walltime).strip()
    if walltime is None or text.lower() in ("infinite", "unlimited", "-1"):
        return None
    if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text)):
        raise ValueError(f'walltime is {walltime!r}; it must be a time such as "02:00:00".')
    days, fields = match[1], [int(field) for field in match[2].split(":")]
    last = (3600, 60, 1) if days else _LAST_FIELD.get(system, (1, 1, 1))
    value = sum(field * 60**place for place, field in enumerate(reversed(fields)))
    return int(days or 0) * 86400 + value * last[len(fields) - 1] or None


def default_handover(seconds: float) -> float:
    """How long before its end a job asks for a successor."""
    return min(max(seconds / 5, 30.0), 600.0, seconds / 2)
