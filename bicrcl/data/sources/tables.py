"""Tables of images and labels. A file of any kind and a DataFrame go through the one reader."""

import csv
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bicrcl.data.checks.labels import MISSING, NO_LABEL
from bicrcl.data.folders import Finder, find_images
from bicrcl.data.imageset import Entry
from bicrcl.data.options import Reading
from bicrcl.data.sample import TILE, Region, Sample
from bicrcl.data.sources import columns, sheets
from bicrcl.data.sources.columns import HELD, Table
from bicrcl.data.sources.findings import finding_reader
from bicrcl.data.sources.parquet import parquet_table
from bicrcl.data.sources.unpacking import Scratch
from bicrcl.errors import BicrclError, listing
from bicrcl.images.files import head_of
from bicrcl.images.formats import kind_of_document
from bicrcl.slides.slide import Slide, naming
from bicrcl.utils.blame import blaming
from bicrcl.utils.progress import log
from bicrcl.utils.text import read_text

TABLES = (".csv", ".tsv", ".xlsx", ".jsonl", ".json", ".parquet")
UNASKED = "?"  # the label of a row that is to be predicted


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
    """Its rows, each with its image found. A row that names a folder gives one for each image."""
    found, problems, missing, blank = [], [], dict[str, Entry](), []
    with _naming(where):
        rows = [(line, _tile(row, finder) or row) for line, row in _entries(table, reading)]
        names = {r.image for _, r in rows if isinstance(r.image, str) and r.label != NO_LABEL}
        files, folders = _places(names - {""}, finder)
        for line, entry in rows:
            if entry.group is not None and entry.group.casefold() in MISSING:
                blank.append(line)
                entry = entry._replace(group="")
            gaps = len(missing)
            if not (image := entry.image) and reading.to_predict:
                missing[image := f"(line {line} names no image)"] = entry
            elif not image or not entry.label:
                problems.append(f"line {line}: expected an image and a label")
            elif isinstance(image, Sample) or entry.label == NO_LABEL:
                found.append(entry)
            elif len(places := folders.get(image) or files[image]) > 1:
                problems.append(f"line {line}: {image!r} could be {places[0]} or {places[1]}")
            elif not places:
                missing[f"line {line}: {image[:200]!r} not found in {finder.root}"] = entry
            elif image not in folders:
                found.append(entry._replace(image=places[0]))
            elif inside := find_images(Path(places[0])):
                reading.note("the images in each row's folder")
                if reading.group_by is None or entry.group == "":
                    entry = entry._replace(group=places[0])
                found += (entry._replace(image=file) for file in inside)
            else:
                missing[f"line {line}: {places[0]} holds no images"] = entry
            if reading.to_predict and len(missing) > gaps:  # its answer will be the error
                found.append(entry._replace(image=str(finder.root / str(image))))
        if reading.to_predict and len(missing) < len(found):
            missing = {}
        _check_rows(problems, missing, found, reading)
    reading.leave_out(where, [*missing], "not found")
    if blank:
        log.warning(
            "%s: %d rows, from line %d, have nothing under %r, so each is a group of its own",
            *(where, len(blank), blank[0], reading.group_by),
        )
    return found


def _places(names: set[str], finder: Finder) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
    """The files that each name fits, and the folders of those names that stand for one."""
    files = {name: finder.find(name) for name in names}
    folders = {n: fit for n in names if len(files[n]) != 1 and (fit := finder.find(n, True))}
    # The series "3" also fits a slice "3.dcm". The other rows show which the table means.
    if folders and all(finder.find(name, True) for name in names if files[name]):
        return files, {name: fit for name in names if (fit := finder.find(name, True))}
    return files, {name: fit for name, fit in folders.items() if not files[name]}


def _check_rows(
    problems: list[str], missing: dict[str, Entry], found: list[Entry], reading: Reading
) -> None:
    if problems or (missing and not (found and reading.skip_unreadable)):
        way = "mend or remove them"
        if not problems and (reading.to_predict or not found):
            way = "--images names the folder that holds the images"
        elif not problems:
            way += ", or train with --skip-unreadable"
        lines = [*problems, *missing]
        raise BicrclError(f"{len(lines)} rows cannot be used; {way}{listing(lines, 5)}")
    lost = {(r.part, r.label) for r in missing.values()} - {(r.part, r.label) for r in found}
    classes = sorted(label for part, label in lost if part in ("all", "train"))
    if classes and not reading.multi_label:  # there, a label is only one mix of findings
        raise BicrclError(f"no image of {', '.join(classes)} is found{listing([*missing], 5)}")


def _tile(entry: Entry, finder: Finder) -> Entry | None:
    """A row may name a tile of a slide, as the tables of maps and suspects do."""
    named = TILE.fullmatch(str(entry.image))
    if not named or entry.label == NO_LABEL or len(files := finder.find(named[1])) != 1:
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
    asking = reading.to_predict
    image, group = columns.image_column(table, reading), columns.group_column(table, reading)
    labels = None if reading.multi_label or asking else columns.label_column(table, reading)
    part = None if asking else columns.part_column(table, reading, {image, labels})
    reading.note(f"images from column {table.header[image]!r}")
    reader = finding_reader if reading.multi_label else columns.label_reader
    label_of = (lambda _: UNASKED) if asking else reader(table, reading, {image, group, part})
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
