"""An explanation as a picture: each chain as written, beside the chain as planned."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from html import escape
from itertools import groupby

from dask_hybrid.optimizer.explanation.text import (
    MOST_CHAINS,
    MOST_FILES,
    MOST_ROWS,
    Chain,
    Explanation,
    Row,
    count,
)
from dask_hybrid.pipeline.planner import PlanReason

_INK, _MUTED, _LINE, _PANEL = "#1c2430", "#5d6878", "#c5ccd6", "#f1f3f6"
_CPU, _GPU, _MOVED, _CACHE = "#3f7fd0", "#2b9a62", "#d9730d", "#7a4fd0"
_COLUMN, _GUTTER, _ROW, _TOP, _GAP, _PAD = 320, 90, 42, 26, 18, 5
_FONT = "font-family:system-ui,'Segoe UI','DejaVu Sans',sans-serif"


def to_html(explanation: Explanation) -> str:
    """It has its own background, so that it reads the same in a dark notebook."""
    headline, *facts = map(escape, explanation.summary)
    parts = [f'<div style="font-size:15px;font-weight:600">{headline}</div>']
    parts += [f'<div style="color:{_MUTED}">{fact}</div>' for fact in facts]
    for chain in explanation.chains[:MOST_CHAINS]:
        parts.append(f'<div style="font-weight:600;margin:16px 0 6px">{escape(chain.title)}</div>')
        parts += [to_svg(chain), *map(_reason, chain.reasons)]
    if (hidden := len(explanation.chains) - MOST_CHAINS) > 0:
        parts.append(f"<p>... and {hidden:,} more in <code>.chains</code></p>")
    parts += map(_reason, explanation.notes)
    if files := explanation.files:
        more = [f"... and {len(files) - MOST_FILES:,} more in .files"] * (len(files) > MOST_FILES)
        listing = "<br>".join(map(escape, [*files[:MOST_FILES], *more]))
        parts.append(
            f'<details style="margin-top:10px"><summary>{count(len(files), "file")} tracked'
            f'</summary><div style="font-family:monospace">{listing}</div></details>'
        )
    style = (
        f"{_FONT};font-size:13px;line-height:1.5;color:{_INK};background:#fff;padding:14px 16px;"
        f"border:1px solid {_LINE};border-radius:8px;max-width:{2 * _COLUMN + _GUTTER}px"
    )
    # Without these classes a notebook would typeset what lies between two dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore" style="{style}">{"".join(parts)}</div>'


def _reason(reason: PlanReason) -> str:
    colour = {"reorder": _MOVED, "cache": _CACHE, "fuse": _CPU}.get(reason.topic, _MUTED)
    sign, ink = ("&#10003;", _INK) if reason.made else ("&#8211;", _MUTED)
    return (
        f'<div style="display:flex;color:{ink}"><span style="flex:0 0 84px;'
        f'color:{colour if reason.made else _MUTED}">{sign} {reason.topic}</span>'
        f'<span style="flex:1">{escape(reason.text)}</span></div>'
    )


def to_svg(chain: Chain) -> str:
    before, after = chain.before[:MOST_ROWS], chain.after[:MOST_ROWS]
    longest = max(row.seconds or 0 for row in (*before, *after)) or 1
    left, right = _tops(before), _tops(after)
    x = _COLUMN + _GUTTER
    shapes = [*_column("As written, measured", before, left, 0, longest)]
    shapes += _column("Planned, predicted", after, right, x, longest)
    for place, (row, top) in enumerate(zip(after, right, strict=True)):
        if row.written < len(left):
            y1, y2, middle = left[row.written] + _ROW / 2, top + _ROW / 2, _COLUMN + _GUTTER / 2
            colour, width = (_MOVED, 2) if row.written > place else (_LINE, 1.2)
            shapes.append(
                f'<path d="M{_COLUMN} {y1}C{middle} {y1} {middle} {y2} {x - 6} {y2}" fill="none" '
                f'stroke="{colour}" stroke-width="{width}"/>'
                f'<path d="M{x} {y2}l-7 -4v8z" fill="{colour}"/>'
            )
    height = max(left[-1], right[-1]) + _ROW + _PAD + 8
    if len(chain.before) > MOST_ROWS:
        height += 18
        shapes.append(_text(0, height - 8, f"... and {len(chain.before) - MOST_ROWS:,} more"))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {x + _COLUMN} {height}" role="img" '
        f'width="{x + _COLUMN}" height="{height}" style="{_FONT};max-width:100%">'
        f"<title>{escape(chain.title)}</title>{''.join(shapes)}</svg>"
    )


def _tops(rows: Sequence[Row]) -> list[int]:
    return [_TOP + _PAD + i * _ROW + (row.task - rows[0].task) * _GAP for i, row in enumerate(rows)]


def _column(
    heading: str, rows: Sequence[Row], tops: Sequence[int], x: int, longest: float
) -> Iterator[str]:
    tasks = [list(group) for _, group in groupby(range(len(rows)), lambda i: rows[i].task)]
    yield _text(x + 2, 15, heading, size=12, colour=_INK)
    yield _text(x + _COLUMN - 2, 15, f"{count(len(tasks), 'task')} a partition", end=True)
    for task in tasks:
        gpu = all(rows[i].gpu for i in task)
        fill, stroke = ("#e7f6ee", _GPU) if gpu else (_PANEL, _LINE)
        yield (
            f'<rect x="{x + 0.5}" y="{tops[task[0]] - _PAD + 0.5}" width="{_COLUMN - 1}" rx="7" '
            f'height="{len(task) * _ROW + 2 * _PAD}" fill="{fill}" stroke="{stroke}"/>'
        )
    for row, top in zip(rows, tops, strict=True):
        yield from _row(row, x + 12, top, _COLUMN - 24, longest)


def _row(row: Row, x: int, top: int, width: int, longest: float) -> Iterator[str]:
    name = row.name if len(row.name) <= 22 else f"{row.name[:21]}…"
    label = ", ".join(filter(None, ("GPU" * row.gpu, row.label)))
    yield f"<g><title>{escape(row.name)}</title>"
    yield _text(x, top + 15, name, size=13, colour=_INK, bold=True)
    yield _text(x + width, top + 15, row.cost, size=12, colour=_INK, end=True)
    yield _text(x, top + 29, label)
    yield _text(x + width, top + 29, row.output, end=True)
    if row.seconds is not None:
        bar = max(width * row.seconds / longest, 2)
        yield (
            f'<rect x="{x}" y="{top + 34}" width="{bar:.1f}" height="4" rx="2" '
            f'fill="{_GPU if row.gpu else _CPU}"/>'
        )
    if row.cached:
        yield (
            f'<rect x="{x + width - 124}" y="{top + 3}" width="54" height="16" rx="8" '
            f'fill="{_CACHE}"/><text x="{x + width - 97}" y="{top + 15}" font-size="11" '
            'fill="#fff" text-anchor="middle">cached</text>'
        )
    yield "</g>"


def _text(
    x: float,
    y: float,
    text: str,
    *,
    size: int = 11,
    colour: str = _MUTED,
    end: bool = False,
    bold: bool = False,
) -> str:
    extra = ' text-anchor="end"' * end + ' font-weight="600"' * bold
    return f'<text x="{x}" y="{y}" font-size="{size}" fill="{colour}"{extra}>{escape(text)}</text>'
