"""Numbers as people write them: 1234.5, 1,234.5, 1.234,5, 1 234,5, (12), 12%, $5.

`tables` reads a CSV's columns with these. Nothing says in which locale a file was written, so the
decimal mark is worked out from the values.
"""

from __future__ import annotations

import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np

from dask_hybrid.cli.demo.errors import DemoError

_MISSING = frozenset(
    {"", "-", "--", "\N{EN DASH}", "\N{EM DASH}", "?", ".", "na", "n/a", "n.a.", "nan", "<na>"}
    | {"null", "none", "nil", "\\n", "#n/a", "#div/0!", "#value!", "#num!", "#ref!"}
    | {"inf", "+inf", "-inf", "infinity", "-infinity"}
)
_SPACING = " '\N{RIGHT SINGLE QUOTATION MARK}"
_PATTERNS = {
    mark: re.compile(
        rf"[-+]?((\d+|[1-9]\d{{0,2}}([{group}{_SPACING}]\d{{2,3}})*[{group}{_SPACING}]\d{{3}})"
        rf"([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?"
    )
    for mark, group in (".,", ",.")
}
_DECORATION = re.compile(r"""^'|^="|"$| ?[$€£¥] ?|[\u200b\u200e\u200f]""")


def is_missing(cell: str) -> bool:
    return cell.lower() in _MISSING


def is_number(cell: str) -> bool:
    return any(_parse(cell, mark) is not None for mark in _PATTERNS)


def _parse(cell: str, mark: str) -> float | None:
    """The value of `cell` if `mark` is the decimal mark."""
    text = _DECORATION.sub("", unicodedata.normalize("NFKC", cell))
    text = text.replace("\N{MINUS SIGN}", "-").replace("\N{EN DASH}", "-")
    divisor = 100 if text.endswith("%") else 1
    text = text.removesuffix("%").strip()
    if text.startswith("(") and text.endswith(")"):
        text = f"-{text[1:-1]}"
    elif text.endswith("-"):
        text = f"-{text[:-1]}"
    if not _PATTERNS[mark].fullmatch(text):
        return None
    return float(re.sub(rf"[^-+\deE{mark}]", "", text).replace(",", ".")) / divisor


def read_columns(
    columns: Mapping[int, Sequence[str]],
    names: Sequence[str],
    lines: Sequence[int],
    *,
    comma_delimited: bool,
) -> dict[int, np.ndarray]:
    """Each column's values, with NaN for those that are missing.

    A column keeps to one decimal mark. If its own values do not show which, the others' may.
    """
    values, readings = {}, {}
    shown = set()  # the decimal marks that some column is certain to use
    for i, cells in columns.items():
        # Nearly every column is plain, and reading it at once is many times faster.
        with suppress(ValueError):
            if comma_delimited and "_" not in "".join(cells):
                values[i] = np.array(cells, dtype=np.float64)
                if np.any(np.modf(values[i])[0] != 0, where=np.isfinite(values[i])):
                    shown.add(".")
                continue
        readings[i] = _readings(cells, names[i], lines)
        if len(readings[i]) == 1:
            shown |= set(readings[i])
    for i, options in readings.items():
        alternatives = list(options.values())
        first, last = alternatives[0], alternatives[-1]
        differing = np.flatnonzero((first != last) & ~np.isnan(first))
        if not len(differing):
            values[i] = first
        elif len(shown) == 1:
            values[i] = options[next(iter(shown))]
        elif "," not in "".join(columns[i]) and not shown:
            values[i] = options["."]  # with no comma anywhere, 1.234 is what it seems
        else:
            row = differing[0]
            raise DemoError(
                f"{columns[i][row]!r} on line {lines[row]} ({names[i]}) may mean {first[row]:g} "
                f"or {last[row]:g}. Save it with a decimal point and no thousands separator."
            )
    return dict(sorted(values.items()))


def _readings(cells: Sequence[str], name: str, lines: Sequence[int]) -> dict[str, np.ndarray]:
    """The column under each decimal mark that suits all of it."""
    found, reached = {}, 0
    for mark in _PATTERNS:
        values = []
        for cell in cells:
            if (value := math.nan if is_missing(cell) else _parse(cell, mark)) is None:
                break
            values.append(value)
        else:
            found[mark] = np.array(values)
        reached = max(reached, len(values))
    if not found:
        cell = cells[reached]
        fault = (
            "has another decimal mark than those above" if is_number(cell) else "is not a number"
        )
        raise DemoError(
            f"{cell[:40]!r} on line {lines[reached]} ({name}) {fault}. "
            "Correct it, or leave the cell empty."
        )
    return found
