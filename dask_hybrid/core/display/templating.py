"""Renders the HTML and SVG in ``templates/``, for reports, the dashboard and notebooks.

Every value is escaped, so a user's text stays text.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import jinja2
from dask.utils import format_bytes

from dask_hybrid.core.display import formatting


def render(template: str, **values: Any) -> str:
    """The template with that file name, filled in with `values`."""
    return _environment().get_template(template).render(values)


@cache
def _environment() -> jinja2.Environment:
    loaders = [
        jinja2.PackageLoader("dask_hybrid.core.display"),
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
        "counted": formatting.counted,
        "duration": formatting.duration,
        "number": "{:,}".format,
        "percent": "{:.0%}".format,
        "ratio": formatting.ratio,
    }
    environment.globals |= {"EMULATED": formatting.EMULATED, "label": formatting.label}
    return environment
