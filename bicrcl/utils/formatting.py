"""Text for people: figures, tables, templates, and names that stay text wherever they are shown."""

import re
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path, PurePath
from typing import Any

# Control characters, line breaks, and the marks that turn the direction of writing round.
UNSAFE = "\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff"


def for_terminal(text: object, lines: bool = False) -> str:
    """With `lines`, line feeds stay."""
    pattern = f"[{UNSAFE}]" if lines else f"[{UNSAFE}\n]"
    return re.sub(pattern, lambda found: ascii(found[0])[1:-1], str(text))


def for_csv(text: str) -> str:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    text = for_terminal(text)
    return f"'{text}" if re.match(r"\s*[=+\-@]", text) else text


def for_markdown(text: object) -> str:
    """An underscore within a word means nothing, and is common in names, so it stays."""
    marks = r"[\\`*\[\]<>|&~#!$@]|:(?=/)|(?<![^\W_])_|_(?![^\W_])"
    entities = {"<": "&lt;", ">": "&gt;", "&": "&amp;"}
    return re.sub(marks, lambda found: entities.get(found[0], "\\" + found[0]), for_terminal(text))


def short_name(backbone: str) -> str:
    """For a page that gets passed around: a folder's path is nobody else's business."""
    return path.name if (path := PurePath(backbone)).is_absolute() else backbone


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def number(value: float | None, digits: int = 2) -> str:
    return "-" if value is None else f"{value:.{digits}f}"


def ranged(figures: Mapping[str, Any], key: str, digits: int = 1) -> str:
    """A figure with its interval."""
    ends = " to ".join(number(end, digits) for end in figures.get(f"{key}_interval") or ())
    return number(figures[key], digits) + (f" ({ends})" if ends else "")


def tally(counts: Mapping[str, int]) -> str:
    """As in "MEL (5), NV (2)", the largest first."""
    ranked = sorted(counts.items(), key=lambda item: -item[1])
    return ", ".join(f"{name} ({count:,})" for name, count in ranked)


def natural(name: str) -> list[object]:
    """A key that sorts "grade 2" before "Grade 10"."""
    parts = re.split(r"([0-9]{1,100})", name.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def table(rows: Sequence[Sequence[object]]) -> str:
    """Plain columns: the first flush left, the rest flush right."""
    cells = [[for_terminal(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]).rstrip()
        for first, *rest in cells
    )


def fill(template: Path, values: Mapping[str, Any], **filters: Callable[..., str]) -> str:
    """A missing value is an error. In HTML, every value is escaped."""
    return _compiled(template, **filters).render(values)


@lru_cache(maxsize=32)
def _compiled(template: Path, **filters: Callable[..., str]) -> Any:
    import jinja2  # predicting starts sooner without it

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(template.parent),
        autoescape=".html" in template.suffixes,
        undefined=jinja2.StrictUndefined,
        keep_trailing_newline=True,
        trim_blocks=True,
    )
    environment.filters.update(filters, number=number)
    return environment.get_template(template.name)
