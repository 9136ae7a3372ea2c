"""HTML from the templates. Every value is escaped, so a user's text stays text."""

from __future__ import annotations

from functools import cache
from pathlib import Path
from typing import Any

import distributed
import jinja2
from dask.utils import format_bytes

from dask_hybrid.diagnostics import formatting


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(values)


@cache
def _environment() -> jinja2.Environment:
    # The dashboard's page extends Dask's own base.html.
    folders = Path(__file__).with_name("templates"), Path(distributed.__path__[0], "http/templates")
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(folders),
        autoescape=True,
        auto_reload=False,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "bytes": format_bytes,
        "counted": formatting.counted,
        "duration": formatting.duration,
        "number": "{:,}".format,
        "percent": "{:.0%}".format,
        "ratio": formatting.ratio,
    }
    environment.globals |= {"EMULATED": formatting.EMULATED, "label": formatting.label}
    return environment
