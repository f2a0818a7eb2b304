"""Label files: `image,label` tables and `path label` lists."""

import csv
import io
from collections.abc import Iterator
from pathlib import Path

from bicrcl.errors import BicrclError, listing
from bicrcl.images import SUFFIXES
from bicrcl.text import read_text

Row = tuple[int, str, str]  # line number, image, label


def read_table(path: Path, images: Path | None) -> tuple[list[str], list[str]]:
    """Image paths and labels. Relative paths start at `images`, or else beside the file."""
    text = read_text(path)
    try:
        rows = _table_rows(path, text)
    except csv.Error as error:
        raise BicrclError(f"{path}: not a valid table: {error}") from error
    root = images or path.parent
    files, labels, problems = [], [], []
    for line, image, label in _list_rows(text) if rows is None else rows:
        file = root / image.replace("\\", "/")
        if not image or not label:
            problems.append(f"line {line}: expected an image and a label")
        elif not _is_file(file):
            problems.append(f"line {line}: {file} not found")
        files.append(str(file))
        labels.append(label)
    if not files:
        raise BicrclError(f"{path}: lists no images")
    if problems:
        hint = "; --images names the folder that holds the images" * (len(problems) == len(files))
        raise BicrclError(
            f"{path}: {len(problems)} rows cannot be used{hint}{listing(problems, 5)}"
        )
    return files, labels


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # a name too long to be one
        return False


def _table_rows(path: Path, text: str) -> list[Row] | None:
    """The rows under a header that names `image` and `label`; None if the file is a list."""
    for separator in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        filled = ([cell.strip() for cell in row] for row in reader if "".join(row).strip())
        header = [name.lower() for name in next(filled, [])]
        if header.count("image") == header.count("label") == 1:
            image, label = header.index("image"), header.index("label")
            rows = []
            for cells in filled:
                if "\n" in "".join(cells[i] for i in (image, label) if i < len(cells)):
                    raise csv.Error(f"a quote is left open at or before line {reader.line_num}")
                if any(cells[len(header) :]):
                    raise BicrclError(
                        f"{path}: line {reader.line_num} has more cells than the header"
                    )
                cells += [""] * (len(header) - len(cells))
                rows.append((reader.line_num, cells[image], cells[label]))
            return rows
    if path.suffix.lower() in (".csv", ".tsv"):
        first = text.lstrip().partition("\n")[0][:80]
        raise BicrclError(
            f"{path}: the first row must name one column 'image' and one 'label'; found {first!r}"
        )
    return None


def _list_rows(text: str) -> Iterator[Row]:
    """Path and label may both hold spaces: the path ends at its image suffix, if it has one."""
    for number, line in enumerate(text.split("\n"), 1):
        line = line.strip()
        gaps = [at for at, character in enumerate(line) if character.isspace()]
        ends = [at for at in gaps if Path(line[:at]).suffix.lower() in SUFFIXES]
        at = ends[0] if ends else gaps[-1] if gaps else len(line)
        if line:
            yield number, line[:at].strip(), line[at:].strip()
