"""Finds the table of numbers in a CSV, as people and spreadsheets save one. `files` calls it.

Numbers may be written 1234.5, 1,234.5, 1.234,5, 1 234,5, (12), 12% or $5. Nothing says in which
locale a file was written, so the decimal mark is worked out from the values.
"""

from __future__ import annotations

import csv
import io
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from math import inf
from typing import NamedTuple

import numpy as np
from charset_normalizer import from_bytes

from dask_hybrid.cli.demo import DemoError
from dask_hybrid.core.display import abridged

DELIMITERS = "\t;|, "  # the likelier meaning comes first: a comma may also be a decimal mark
SAMPLE_ROWS = 300  # rows that show a table's layout
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"]  # the last takes any bytes
_TOTAL = re.compile(r"(grand |sub-?)?totals?:?|sum(me)?:?|mean:?|average:?|gesamt:?", re.I)
_IDENTIFIER = re.compile(r"|#|id|index|row|no\.?|unnamed: 0|.*[ _]id", re.I)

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


class CsvRow(NamedTuple):
    line: int
    cells: list[str]


@dataclass
class CsvTable:
    delimiter: str
    header: list[str]
    rows: list[list[str]]
    lines: list[int]
    columns: list[str]  # those that hold coordinates
    numbers: np.ndarray  # NaN where a value is missing
    notes: list[str]


def read_table(content: bytes) -> CsvTable:
    text = _decode(content)
    if declared := re.match(r'"?sep=(.)"?\n', text):  # Excel's hint
        text, delimiter = text[declared.end() - 1 :], declared[1]
    else:
        delimiter = max(DELIMITERS, key=lambda delimiter: _delimiter_score(text, delimiter))
    notes: list[str] = []
    header, body = _header_and_body(_split_rows(text, delimiter), notes)
    lines, rows = [line for line, _ in body], [cells for _, cells in body]
    names = [name or f"column {i}" for i, name in enumerate(header, 1)]
    columns = dict(enumerate(zip(*rows, strict=True)))
    used = {i: cells for i, cells in columns.items() if not all(map(is_missing, cells))}
    numeric = {i: cells for i, cells in used.items() if _is_numeric(cells)}
    values = read_columns(numeric, names, lines, comma_delimited=delimiter == ",")
    if blank := [header[i] for i in columns if i not in used and header[i]]:
        notes.append(f"Left out, as they are empty: {abridged(blank)}.")
    if words := [names[i] for i in used if i not in numeric]:
        notes.append(f"Left out, as they are not numbers: {abridged(words)}.")
    for i in list(values):
        if len(values) > 1 and _is_identifier(header[i], values[i], is_first=i == min(used)):
            notes.append(f"Left out, as it only identifies the rows: {names[i]}.")
            del values[i]
    if not values:
        raise DemoError("none of its columns is made of numbers.")
    numbers = np.column_stack(list(values.values()))
    written = "," if delimiter == " " else delimiter
    return CsvTable(written, header, rows, lines, [names[i] for i in values], numbers, notes)


def _decode(content: bytes) -> str:
    # Numbers are not prose, so it must go by what decodes, and not by how a sample of it reads.
    matches = from_bytes(content, cp_isolation=_ENCODINGS, steps=1, chunk_size=1, threshold=inf)
    text = str(matches.best())
    # Padding at the end, and what UTF-16 without a byte-order mark has between its characters.
    text = re.sub(r"(?<!\0)\0(?!\0)", "", text.rstrip("\0\x1a"))
    if len(re.findall(r"[\0-\x08\x0e-\x1a]", text[:4096])) > 2:
        raise DemoError("it is not text. Give a .npy file, a CSV of numbers, or a photograph.")
    if re.match(r'\s*(\[\s*[\[{]|\{\s*"|<[!?a-z]+[\s>])', text, re.I):
        raise DemoError("it is JSON, XML or HTML. Save its numbers as CSV or .npy.")
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\ufeff", "")


def _split_rows(text: str, delimiter: str, most: int | None = None) -> list[CsvRow]:
    """The rows that are not blank, or the first `most` of them."""
    lines: Iterable[str] = io.StringIO(text)
    if delimiter == " ":
        lines = (line.replace("\t", " ").strip(" \n") + "\n" for line in lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        rows = (CsvRow(reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
        return list(islice((row for row in rows if any(row.cells)), most))
    except csv.Error as error:
        raise DemoError(f"line {reader.line_num} is not CSV ({error}). Check its quotes.") from None


def _delimiter_score(text: str, delimiter: str) -> tuple[float, bool]:
    """How well `delimiter` cuts the first rows into equally many numbers, and whether into several.

    `csv.Sniffer` knows nothing of numbers: it cuts at decimal commas, and gives up on titles.
    """
    try:
        rows = [cells for _, cells in _split_rows(text[:200_000], delimiter, SAMPLE_ROWS)]
    except DemoError:
        return -1.0, False
    numeric = [cells for cells in rows if any(map(is_number, cells))]
    if delimiter == " ":  # prose has spaces too
        numeric = [cells for cells in numeric if _is_numeric(cells)]
    if not numeric:
        return 0.0, False
    ((width, alike),) = Counter(map(len, numeric)).most_common(1)
    if width == 1:
        # One column. Commas in it are more often delimiters than decimal marks.
        return 0.9 * alike / len(rows), False
    # Cut at decimal commas, "1,5;2,5" leaves a piece with the true delimiter in it.
    cuts_numbers = any(
        re.fullmatch(r"\d+[;|\t ]+[-+]?\d+", cell) for row in numeric for cell in row
    )
    return (0.5 if cuts_numbers and delimiter == "," else 1) * alike / len(rows), True


def _header_and_body(rows: list[CsvRow], notes: list[str]) -> tuple[list[str], list[CsvRow]]:
    """The header and the equally long rows of data, without titles, comments and footers."""
    filled = [row for row in rows if not _is_comment(row.cells)]
    sample = [cells for _, cells in filled[:SAMPLE_ROWS] if any(map(is_number, cells))]
    if not sample:
        raise DemoError("it has no rows of numbers." if rows else "it is empty.")
    ((width, _),) = Counter(map(len, reversed(sample))).most_common(1)
    usual = [cells for cells in sample if len(cells) == width]
    numeric_columns = [i for i in range(width) if _is_numeric([cells[i] for cells in usual])]
    start, end = _data_range(filled, width, numeric_columns)
    heading = _header_row([row for row in rows if row.line < filled[start].line], width)
    if ignored := [str(row.line) for row in (*filled[:start], *filled[end:]) if row is not heading]:
        notes.append(f"Ignored as a title or a footer: line {abridged(ignored)}.")
    # Files that were joined repeat their header.
    body = [row for row in filled[start:end] if not heading or row.cells != heading.cells]
    header = _column_names(heading.cells, width) if heading else [f"x{i}" for i in range(width)]
    if len(header) == width - 1 and all(cells[-1] for _, cells in body):
        header = ["", *header]  # R leaves the row names without a heading
    width = max(width, len(header))
    for line, cells in body:
        if any(cells[width:]):
            raise DemoError(
                f"line {line} has {len(cells)} values where the others have {width}. "
                "Remove the extra ones, or quote a value that contains the delimiter."
            )
    return _padded(header, width), [CsvRow(line, _padded(cells, width)) for line, cells in body]


def _data_range(rows: list[CsvRow], width: int, numeric_columns: list[int]) -> tuple[int, int]:
    """Where the data starts and ends, given the indices of its numeric columns."""

    def is_data(cells: list[str]) -> bool:
        return 2 * len(cells) > width and any(
            is_number(cells[i]) for i in numeric_columns if i < len(cells)
        )

    def is_footer(cells: list[str]) -> bool:
        return not any(map(is_number, cells)) or bool(_TOTAL.fullmatch(cells[0]))

    def is_clean(cells: list[str]) -> bool:
        values = [cells[i] for i in numeric_columns if i < len(cells) and not is_missing(cells[i])]
        return is_data(cells) and all(map(is_number, values))

    # Titles may have numbers too, but the header parts them from the data.
    start, end = (
        next((i for i, row in enumerate(rows) if is_clean(row.cells)), len(rows)),
        len(rows),
    )
    while start and is_data(rows[start - 1].cells):
        start -= 1
    if start + 1 < end and _is_numeric_header(
        rows[start].cells, rows[start + 1 :], numeric_columns
    ):
        start += 1
    while end > start and is_footer(rows[end - 1].cells):
        end -= 1
    if start == end:
        raise DemoError("none of its columns is made of numbers.")
    return start, end


def _column_names(heading: list[str], width: int) -> list[str]:
    """``numpy.savetxt`` writes its header as a comment."""
    first, *rest = heading
    if first == "#":
        return rest if len(rest) == width else heading
    return [first.removeprefix("#").strip(), *rest]


def _padded(cells: list[str], width: int) -> list[str]:
    return cells if len(cells) == width else [*cells, *[""] * width][:width]


def _is_comment(cells: list[str]) -> bool:
    return (
        cells[0].startswith(("#", "//"))
        and not is_missing(cells[0])
        and not (
            re.fullmatch(r"#\w+", cells[0])
            and any(map(is_number, cells[1:]))  # a colour, or a rank
        )
    )


def _header_row(above: list[CsvRow], width: int) -> CsvRow | None:
    """The fullest of the rows that lead up to the data; the first, if units follow it."""
    near = [row for row in above[-2:] if 2 * sum(map(bool, row.cells)) >= width]
    near = [row for row in near if abs(len(row.cells) - width) <= 1 or not any(row.cells[width:])]
    if width == 1:
        return near[-1] if near else None
    return max(near, key=lambda row: min(width, sum(map(bool, row.cells))), default=None)


def _is_numeric_header(cells: list[str], below: list[CsvRow], numeric_columns: list[int]) -> bool:
    """pandas numbers unnamed columns from 0; other tables name some or all of them by numbers."""
    named = [cells[i] for i in numeric_columns if i < len(cells) and cells[i]]
    if 2 * sum(not (is_number(cell) or is_missing(cell)) for cell in named) > len(named):
        return True
    whole = all(
        row[i].isdigit() for _, row in below[:SAMPLE_ROWS] for i in numeric_columns if i < len(row)
    )
    counts_up = named == [str(i) for i in range(len(named))]
    return counts_up and (not cells[0] or (len(named) > 1 and not whole))


def _is_numeric(cells: Sequence[str]) -> bool:
    """Whether most of a column's values are numbers. The others are then mistakes."""
    sample = [cell for cell in cells[:: len(cells) // SAMPLE_ROWS + 1] if not is_missing(cell)]
    sample = sample or [cell for cell in cells if not is_missing(cell)]
    return 2 * sum(map(is_number, sample)) >= len(sample) > 0


def _is_identifier(name: str, values: np.ndarray, *, is_first: bool) -> bool:
    if not _IDENTIFIER.fullmatch(name) or not (name or is_first):
        return False
    return bool((values % 1 == 0).all()) and len(np.unique(values)) == len(values)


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
