"""Fill in a Jinja template: a report, a model card or a Triton config."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jinja2

from bicrcl.utils.formatting import number


def fill(template: Path, values: Mapping[str, Any], **filters: Callable[..., str]) -> str:
    """A missing value is an error. In HTML, every value is escaped."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(template.parent),
        autoescape=".html" in template.suffixes,
        undefined=jinja2.StrictUndefined,
        keep_trailing_newline=True,
        trim_blocks=True,
    )
    environment.filters.update(filters, number=number)
    return environment.get_template(template.name).render(values)
