"""A table's cells as text, from CSV with any usual separator, `.xlsx`, JSON or a plain list."""

import csv
import json
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from bicrcl.data.checks.labels import EMPTY_LIST, MISSING, NO_LABEL
from bicrcl.data.options import Reading
from bicrcl.data.sources.columns import IMAGE_NAMES, Row, Table, is_header, part_of, plain
from bicrcl.errors import BicrclError
from bicrcl.images import SUFFIXES
from bicrcl.utils.blame import blaming
from bicrcl.utils.text import text_rows

SEPARATORS = ",;\t|"
TITLE_ROWS = 20  # that may come before the header
MAX_UNPACKED_BYTES = 2**30
MAX_ROWS, MAX_COLUMNS = 2**20, 2**14  # Excel's own
MAX_CELLS = 2**27
NO_HEADER = (
    "no header row names a column of images, such as 'image' or 'image_id', beside any "
    "labels; add one, or name that column with --image-column NAME"
)
_END_OF_PATH = re.compile(f"({'|'.join(map(re.escape, SUFFIXES))})\\s", re.I)
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?")


def check_cells(rows: int, columns: int) -> None:
    if rows * columns > MAX_CELLS:
        raise BicrclError(f"{rows:,} rows of {columns:,} is over the limit of {MAX_CELLS:,} cells")


def as_text(value: Any) -> str:
    """A cell as a CSV file would have it. A list of one label is that label."""
    if isinstance(value, dict):  # as Label Studio, FiftyOne and Hugging Face wrap theirs
        value = value.get("choices", value.get("label", value.get("path")))
    if isinstance(value, list | tuple | set):
        items = (as_text(item) for item in value if not isinstance(item, list | tuple))
        return "|".join(items) if value else EMPTY_LIST
    if isinstance(value, float) and (value.is_integer() or value != value):
        return "" if value != value else str(int(value))
    return "" if value is None or isinstance(value, dict) else str(value).strip()


def csv_table(text: str, reading: Reading) -> Table | None:
    """By the separator that gives the last header, then the widest. None if none gives one."""
    headers = {}
    for separator in SEPARATORS:
        try:
            first = list(islice(text_rows(text[: 2**22], separator), TITLE_ROWS))
        except csv.Error:
            continue
        if (start := _header_at(first, reading)) is not None:
            headers[separator] = first[start][0], len(first[start][1])
    if not headers:
        return None
    return _below_header(list(text_rows(text, max(headers, key=headers.__getitem__))), reading)


def _header_at(rows: list[Row], reading: Reading) -> int | None:
    """A title can look like a header ("File, labels.csv"), so the last that does is taken."""
    found = [at for at, (_, cells) in enumerate(rows[:TITLE_ROWS]) if is_header(cells, reading)]
    # The same header again is from files that were joined, and has images above it.
    return next((at for at in found if rows[at][1] == rows[found[-1]][1]), None)


def _below_header(rows: list[Row], reading: Reading) -> Table | None:
    if (start := _header_at(rows, reading)) is None:
        return None
    header = rows[start][1]
    return _filled(Table(header, [row for row in rows[start:] if row[1] != header]))


def _filled(table: Table) -> Table:
    """With a cell under every title."""
    check_cells(len(table.rows), width := len(table.header))
    for line, cells in table.rows:
        if any(cells[width:]):
            raise BicrclError(f"line {line} has more cells than the header")
        if len(cells) < width and any("\n" in cell for cell in cells):
            raise csv.Error(f"a quote is left open at or before line {line}")
        cells += [""] * (width - len(cells))
    return table


def list_table(text: str, reading: Reading, is_found: Callable[[str], object]) -> Table:
    """Lines of `path label`, or else of columns, which are then titled by their numbers."""
    lines = [(at, line.strip()) for at, line in enumerate(text.split("\n"), 1) if line.strip()]
    if lines and is_header(header := _fields(lines[0][1]), reading):
        del lines[0]
        if len(header) > 2 and all(len(_fields(line)) == len(header) for _, line in lines):
            return Table(header, [(at, _fields(line)) for at, line in lines])
    if not all(name.isdecimal() for name in (reading.image_column, reading.label_column) if name):
        raise BicrclError(NO_HEADER)
    rows, image = [(at, _path_and_rest(line)) for at, line in lines], None
    if not any(rest for _, (_, rest) in rows) and any(mark in text for mark in SEPARATORS):
        raise BicrclError(NO_HEADER)
    if lines and not any(is_found(cells[0]) for _, cells in rows[:TITLE_ROWS]):
        first = _fields(lines[0][1])[:TITLE_ROWS]
        image = max(range(len(first)), key=lambda at: _fitness(first[at], is_found)) or None
    if image or reading.image_column not in (None, "1"):
        rows = [(at, _fields(line)) for at, line in lines]
    elif reading.label_column or _has_columns({cells[1] for _, cells in rows}, reading):
        rows = [(at, [path, *_fields(rest)]) for at, (path, rest) in rows]
    else:
        return Table(["image", "label"], rows)
    header = [str(n + 1) for n in range(max((len(cells) for _, cells in rows), default=0))]
    return _filled(Table(header, rows, image=image or 0, titled=False))


def _fitness(field: str, is_found: Callable[[str], object]) -> tuple[bool, bool]:
    """As a path. A bare id may be the name of some other image."""
    return (found := bool(is_found(field))), found and field.lower().endswith(tuple(SUFFIXES))


def _fields(line: str) -> list[str]:
    return [field.strip() for field in line.split("\t" if "\t" in line else None)]


def _path_and_rest(line: str) -> list[str]:
    """Both may hold spaces: the path ends at its image suffix, if it has one."""
    if end := _END_OF_PATH.search(line):
        return [line[: end.end()].strip(), line[end.end() :].strip()]
    path, *rest = line.split("\t", 1) if "\t" in line else line.rsplit(None, 1)
    return [path.strip(), "".join(rest).strip()]


def _has_columns(rests: set[str], reading: Reading) -> bool:
    """Whether what follows the paths is several cells, and not names of several words."""
    if any("\t" in rest for rest in rests):
        return True
    if reading.literal_labels or not (rows := [rest.split() for rest in rests if rest]):
        return False
    later = {field.casefold() for row in rows for field in row[1:]}
    if later & MISSING or any(sum(map(_is_number, row)) > 1 for row in rows):
        return True
    if min(map(len, rows)) < 2:
        return False
    if None not in (parts := {part_of(row[-1]) for row in rows}) and len(parts) > 1:
        return True
    # "grade 1" and "grade 2" are names, and so are "big cell" and "small cell".
    firsts = len({row[0] for row in rows})
    varied = firsts < len(rows) and len(set(map(len, rows))) == 1
    numbered = all(_is_number(row[-1]) for row in rows)
    return (firsts > 1 and (varied or numbered)) or (numbered and len(rows) > TITLE_ROWS)


def _is_number(field: str) -> bool:
    return bool(_NUMBER.fullmatch(field))


def json_table(text: str, one_to_a_line: bool) -> Table:
    """Flat objects, in a list or one to a line; or FiftyOne's export."""
    decoder, values = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str), []
    start = re.compile(r"\S")
    found, line = start.search(text), 1
    try:
        while found:
            value, end = decoder.raw_decode(text, found.start())
            values.append((line, value))
            begun, found = found.start(), start.search(text, end)
            line += text.count("\n", begun, found.start() if found else end)
    except (ValueError, RecursionError) as error:
        raise BicrclError(
            "not a JSON list, or one JSON object to a line: "
            f"line {getattr(error, 'lineno', line)}: {getattr(error, 'msg', 'too deep')}"
        ) from error
    if len(values) == 1 and isinstance(whole := values[0][1], dict) and not one_to_a_line:
        values = [(1, _records(whole))]
    if len(values) == 1 and isinstance(values[0][1], list):
        values = list(enumerate(values[0][1], 1))
    if odd := [line for line, record in values if not isinstance(record, dict)]:
        raise BicrclError(f"line {odd[0]}: expected an object with an image and a label")
    header = list(dict.fromkeys(key for _, record in values for key in record))
    check_cells(len(values), len(header))
    return Table(header, [(at, [as_text(row.get(key)) for key in header]) for at, row in values])


def _records(whole: dict[str, Any]) -> list[Any]:
    """FiftyOne writes {"classes": [NAME], "labels": {IMAGE: NUMBER}}, or names for numbers."""
    if not isinstance(labels := whole.get("labels"), dict):
        if not any(plain(key) in IMAGE_NAMES for key in whole):
            raise BicrclError("is one JSON object; give a list of objects, one for each image")
        return [whole]
    classes = whole.get("classes")
    names = {str(n): name for n, name in enumerate(classes)} if isinstance(classes, list) else {}
    texts = {image: as_text(label) or NO_LABEL for image, label in labels.items()}
    for image, text in texts.items():
        if names and _is_number(text):
            if (number := re.sub(r"\.0+$", "", text)) not in names and text not in names.values():
                raise BicrclError(f'{image!r} has the label {text}, but "classes" has {len(names)}')
            texts[image] = names.get(number, text)
    return [{"image": image, "label": text} for image, text in texts.items()]


def workbook_table(path: Path, reading: Reading) -> Table:
    """The one visible sheet that lists images."""
    import openpyxl

    with blaming("cannot be read as an .xlsx workbook", Exception):  # openpyxl raises many types
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise ValueError(f"it unpacks to over {MAX_UNPACKED_BYTES:,} bytes")
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            sheets = {s.title: [*_rows(s)] for s in book.worksheets if s.sheet_state == "visible"}
    tables = {
        name: found for name, rows in sheets.items() if (found := _below_header(rows, reading))
    }
    if len(tables) > 1:
        raise BicrclError(f"the sheets {', '.join(tables)} all list images; keep one")
    if not tables:
        raise BicrclError(NO_HEADER)
    return tables.popitem()[1]


def _rows(sheet: Any) -> Iterator[Row]:
    sheet.reset_dimensions()  # some programs state a size that leaves rows out
    for number, row in enumerate(sheet.iter_rows(), 1):
        if number > MAX_ROWS or len(row) > MAX_COLUMNS:
            raise ValueError("it is larger than a sheet can be")
        if any(cells := [_shown(cell) for cell in row]):
            yield number, cells


def _shown(cell: Any) -> str:
    """As the spreadsheet shows it: 1 with the format 00 is the label 01."""
    value = cell.value
    if type(value) in (int, float) and float(value).is_integer():
        padded = re.fullmatch("0+", cell.number_format)
        return str(int(value)).zfill(len(cell.number_format) if padded else 0)
    return "" if value is None else str(value).strip()
