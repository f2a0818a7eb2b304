"""Text for people: figures, tables, and names that stay text wherever they are shown."""

import re
from collections.abc import Sequence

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


def number(value: float | None, digits: int = 2) -> str:
    return "-" if value is None else f"{value:.{digits}f}"


def table(rows: Sequence[Sequence[object]]) -> str:
    """Plain columns: the first flush left, the rest flush right."""
    cells = [[for_terminal(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]).rstrip()
        for first, *rest in cells
    )
