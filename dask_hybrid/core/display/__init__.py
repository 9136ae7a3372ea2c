"""Durations, counts, tables and pages as people read them, for commands, messages and reports."""

from __future__ import annotations

import copy
import textwrap
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import logging

    import jinja2

NOTHING = "-"
EMULATED = "GPUs are emulated: no figure here was measured on a real one."

_MOST_WARNINGS = 256  # from one logger
_warned: dict[str, set[Hashable]] = defaultdict(set)


def warn_once(logger: logging.Logger, message: str, topic: Hashable = None) -> None:
    """Log `message`, unless this process has warned `logger` of it, or of its `topic`, before."""
    topics, topic = _warned[logger.name], topic or message
    if topic not in topics and len(topics) < _MOST_WARNINGS:
        topics.add(topic)
        logger.warning("%s", message)


def duration(seconds: float | None) -> str:
    if seconds is None:
        return NOTHING
    if seconds == 0:
        return "0 s"
    if seconds < 0.9995:
        return f"{seconds * 1e3:.{0 if seconds >= 0.00995 else 1}f} ms"
    if seconds < 99.5:
        return f"{seconds:.{2 if seconds < 9.995 else 1}f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def ratio(times: float | None) -> str:
    if times is None:
        return NOTHING
    return f"{times:.{2 if times < 2 else 1 if times < 100 else 0}f}x"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def abridged(items: Sequence[str], most: int = 8) -> str:
    return ", ".join([*items[:most], "..."] if len(items) > most else items)


def printable(text: str) -> str:
    """`text` without the control characters that a terminal would obey."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def table(header: Sequence[str], rows: Iterable[Sequence[object]], *, text_columns: int = 1) -> str:
    """Aligned columns: text to the left, then figures to the right."""
    lines = [
        [f"{cell:,}" if isinstance(cell, int) else printable(str(cell)) for cell in row]
        for row in (header, *rows)
    ]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if i < text_columns else cell.rjust(width)
            for i, (cell, width) in enumerate(zip(line, widths, strict=True))
        ).rstrip()
        for line in lines
    )


class Table(NamedTuple):
    header: list[str]
    rows: list[list[Any]]
    text_columns: int = 1  # the first columns, which hold no figures

    def __str__(self) -> str:
        return table(self.header, self.rows, text_columns=self.text_columns)


class Remarks(NamedTuple):
    heading: str
    lines: list[str]

    def __str__(self) -> str:
        wrapper = textwrap.TextWrapper(96, initial_indent="- ", subsequent_indent="  ")
        items = (wrapper.fill(printable(line)) for line in self.lines)
        return "\n".join([f"{printable(self.heading)}:", *items])


class Summary:
    """Data that prints as text and shows as HTML, both from the same blocks."""

    def __init__(self, data: dict[str, Any]) -> None:
        self._data = data

    def to_dict(self) -> dict[str, Any]:
        """All of it, as data that ``json.dumps`` accepts. Times are in seconds."""
        return copy.deepcopy(self._data)

    def _blocks(self) -> Iterable[str | Table | Remarks]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return "\n\n".join(map(str, self._blocks()))

    def _repr_html_(self) -> str:
        return render("summary.html", blocks=self._blocks())


def label(prefix: str, functions: Sequence[str]) -> str:
    """A prefix, with those of its hybrid functions that fusion has left out of the name."""
    # Dask drops a name's digits and punctuation from its prefix.
    hidden = [name for name in functions if name.strip("<>_") not in prefix]
    return f"{prefix} ({', '.join(hidden)})" if hidden else prefix


def listing(names: Sequence[str]) -> str:
    if len(names) > 6:
        return f"{', '.join(names[:4])} and {len(names) - 4:,} more"
    return " and ".join(filter(None, (", ".join(names[:-1]), *names[-1:])))


def render(template: str, **values: Any) -> str:
    """A file in ``templates/``, filled in. Every value is escaped, so a user's text stays text."""
    return _environment().get_template(template).render(values)


@cache
def _environment() -> jinja2.Environment:
    import jinja2
    from dask.utils import format_bytes

    loaders = [
        jinja2.PackageLoader(__name__),
        # The dashboard's page extends Dask's own base.html.
        jinja2.PackageLoader("distributed", "http/templates"),
    ]
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader(loaders),
        autoescape=True,
        auto_reload=False,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "bytes": format_bytes,
        "counted": counted,
        "duration": duration,
        "number": "{:,}".format,
        "percent": "{:.0%}".format,
        "ratio": ratio,
    }
    environment.globals |= {"EMULATED": EMULATED, "label": label}
    return environment
