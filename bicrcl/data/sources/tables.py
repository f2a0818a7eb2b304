"""Tables of images and labels. A file of any kind and a DataFrame go through the one reader."""

import csv
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bicrcl.data.checks.labels import MISSING, NO_LABEL
from bicrcl.data.folders import Finder
from bicrcl.data.imageset import Entry, own_group
from bicrcl.data.options import Reading
from bicrcl.data.sample import TILE, Region, Sample
from bicrcl.data.sources import columns, sheets
from bicrcl.data.sources.columns import HELD, Table
from bicrcl.data.sources.parquet import parquet_table
from bicrcl.data.sources.unpacking import Scratch
from bicrcl.errors import BicrclError, listing
from bicrcl.images.files import head_of
from bicrcl.images.formats import kind_of_document
from bicrcl.slides.slide import Slide, naming
from bicrcl.utils.blame import blaming
from bicrcl.utils.progress import log
from bicrcl.utils.text import read_text


def read_table(path: Path, reading: Reading, scratch: Scratch | None = None) -> list[Entry]:
    """Relative paths start at `reading.images`, or else beside the file."""
    finder, suffix = Finder(Path(reading.images or path.parent)), path.suffix.lower()
    kind = kind_of_document(head_of(path))
    parquet = kind == "a Parquet file" or suffix == ".parquet"
    workbook = suffix in (".xlsx", ".xlsm")
    if suffix in (".xls", ".ods", ".numbers"):
        raise BicrclError(f"{path}: save it as .xlsx or .csv")
    if kind and not (parquet or workbook):
        way = (
            "unpack it, and give what it holds" if "archive" in kind else "give a table or folders"
        )
        raise BicrclError(f"{path}: is {kind}; {way} as DATA")
    text = "" if parquet or workbook else read_text(path, encoding=reading.encoding)
    with _naming(path):
        if parquet:
            table = parquet_table(path, reading, finder, scratch or Scratch())
        elif workbook:
            table = sheets.workbook_table(path, reading)
        elif suffix in (".json", ".jsonl", ".ndjson"):
            table = sheets.json_table(text, one_to_a_line=suffix != ".json")
        elif found := sheets.csv_table(text, reading):
            table = found
        elif suffix in (".csv", ".tsv"):
            raise BicrclError(sheets.NO_HEADER)
        else:
            table = sheets.list_table(text, reading, finder.find)
    return entries_of(table, reading, finder, path)


def entries_of(table: Table, reading: Reading, finder: Finder, where: object) -> list[Entry]:
    """Its rows, each with its image found."""
    found, problems, blank = [], [], []
    with _naming(where):
        for line, entry in _entries(table, reading):
            if entry.group is not None and entry.group.casefold() in MISSING:
                blank.append(line)
            if not (image := entry.image) or not entry.label:
                problems.append(f"line {line}: expected an image and a label")
            elif isinstance(image, Sample) or entry.label == NO_LABEL:
                found.append(entry)
            elif tile := _tile(entry, finder):
                found.append(tile)
            elif len(files := finder.find(image)) == 1:
                found.append(entry._replace(image=files[0]))
            elif files:
                problems.append(f"line {line}: {image!r} could be {files[0]} or {files[1]}")
            else:
                problems.append(f"line {line}: {image[:200]!r} not found in {finder.root}")
        if problems:
            lost = not found and "not found" in problems[0]
            way = (
                "--images names the folder that holds the images" if lost else "mend or remove them"
            )
            raise BicrclError(f"{len(problems)} rows cannot be used; {way}{listing(problems, 5)}")
    if blank:
        log.warning(
            "%s: %d rows, from line %d, have nothing under %r, so each is a group of its own",
            *(where, len(blank), blank[0], reading.group_by),
        )
    return [*map(_with_a_group, found)] if blank else found


def _with_a_group(row: Entry) -> Entry:
    is_blank = str(row.group).casefold() in MISSING
    return row._replace(group=own_group(row.image)) if is_blank else row


def _tile(entry: Entry, finder: Finder) -> Entry | None:
    """A row may name a tile of a slide, as the tables of maps and suspects do."""
    named = TILE.fullmatch(str(entry.image))
    if not named or len(files := finder.find(named[1])) != 1:
        return None
    with naming(files[0]):
        tile = Sample(Slide.at(Path(files[0])), region=Region(*map(int, named.groups()[1:])))
    return entry._replace(image=tile)


@contextmanager
def _naming(where: object) -> Iterator[None]:
    with blaming(where, BicrclError), blaming("not a valid table", csv.Error, RecursionError):
        yield


def _entries(table: Table, reading: Reading) -> Iterator[tuple[int, Entry]]:
    if not table.rows:
        raise BicrclError("lists no images")
    image, group = columns.image_column(table, reading), columns.group_column(table, reading)
    part = columns.part_column(table, reading, {image, columns.label_column(table, reading)})
    reading.note(f"images from column {table.header[image]!r}")
    label_of = columns.label_reader(table, reading, {image, group, part})
    parts, labelled = {}, {"all", "train"}  # a challenge's test rows come without their labels
    if part is not None:
        parts = _parts(table, part)
        reading.note(f"parts from column {table.header[part]!r}")
        labelled |= {parts[row[1][part]] for row in table.rows if label_of(row)}
    for index, row in enumerate(table.rows):
        line, cells = row
        name, label = cells[image], label_of(row)
        if "\n" in name or "\n" in label:
            raise csv.Error(f"line {line}: a line break, or an open quote, in the image or label")
        source = Sample(table.held[image], index) if name == HELD and image in table.held else name
        side = "all" if part is None else parts[cells[part]]
        label = label if side in labelled else NO_LABEL
        yield line, Entry(source, label, side, None if group is None else cells[group])


def _parts(table: Table, column: int) -> dict[str, str]:
    """The part for each of the column's values."""
    found = columns.parts_in(table, column)
    for line, cells in table.rows:
        if found[cells[column]] is None:
            raise BicrclError(
                f"line {line}: {table.header[column]!r} must be train, val or test, not "
                f"{cells[column][:60]!r}; mend or remove such rows, or pass --split-column none "
                "if that column means something else"
            )
    return {value: str(part) for value, part in found.items()}
