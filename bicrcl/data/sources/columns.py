"""Which columns of a table hold the images, the labels, the parts and the groups."""

import re
import unicodedata
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from bicrcl.data.checks.labels import MISSING, ONE_CLASS, PART_NAMES, parts_named
from bicrcl.data.grouping import Grouping
from bicrcl.data.options import Reading
from bicrcl.data.sample import Stack
from bicrcl.errors import BicrclError, suggestion
from bicrcl.images import SUFFIXES
from bicrcl.utils.names import words

Row = tuple[int, list[str]]  # its line number, and its cells
HELD = "\0"  # the cell of an image that the table holds itself
# The first of each is ours, and wins over the others.
IMAGE_NAMES = ["image", "imageid", "imagename", "imagefile", "imagepath", "imageindex", "img"]
IMAGE_NAMES += ["imgid", "imgpath", "isicid", "file", "filename", "filepath", "path"]
LABEL_NAMES = ("label", "labels", "dx", "diagnosis", "class", "classname", "category", "target")
RARER_LABEL_NAMES = ("findinglabels", "findings", "finding", "choice")  # if nothing else fits
SPLIT_NAMES = ("split", "subset", "partition")
# Besides `PART_NAMES`. A folder with such a name may well be a class.
PART_VALUES = dict.fromkeys(("tr", "trn", "trainval"), "train")
PART_VALUES |= dict.fromkeys(("va", "dev", "devel", "development", "tune", "tuning"), "val")
PART_VALUES |= dict.fromkeys(
    ("te", "ts", "tst", "holdout", "heldout", "eval", "evaluation"), "test"
)
MOST_PARTS = 50  # different values in a column that gives the parts
ONE = re.compile(r"1([.,]0*)?(e[+-]?0+)?|true", re.I)
ZERO = re.compile(r"0([.,]0*)?(e[+-]?0+)?|false|", re.I)


@dataclass(frozen=True)
class Table:
    """Every form of table comes to this: text, with a cell under each title in each row."""

    header: list[str]
    rows: list[Row]
    held: dict[int, Stack] = field(default_factory=dict)  # by column; a row's frame is its index
    image: int | None = None  # the column of images, where no title has to say
    titled: bool = True  # if not, a lone column beside the images is the labels

    def values(self, column: int) -> set[str]:
        return {cells[column] for _, cells in self.rows}


def plain(title: str) -> str:
    return re.sub(r"[\s_-]", "", title.casefold())


def is_header(cells: Sequence[str], reading: Reading) -> bool:
    wanted = IMAGE_NAMES if reading.image_column is None else [plain(reading.image_column)]
    if any(cell.lower().endswith(tuple(SUFFIXES)) for cell in cells):
        return False  # a row, though another of its cells says "image"
    wide = reading.to_predict or sum(map(bool, cells)) > 1
    return wide and any(plain(cell) in wanted for cell in cells)


def find_column(
    header: list[str], asked: str | None, usual: Sequence[str], flag: str
) -> int | None:
    titles = [plain(title) for title in header]
    names = (
        [plain(asked)] if asked is not None else usual[:1] if set(usual[:1]) & {*titles} else usual
    )
    found = [index for index, title in enumerate(titles) if title in names]
    if len(found) > 1:
        choices = " or ".join(repr(header[index]) for index in found)
        raise BicrclError(f"the column could be {choices}; rename one, or choose with {flag} NAME")
    if asked is not None and not found:
        raise BicrclError(f"{flag}: no column {asked!r}; {suggestion(asked, header)}")
    return found[0] if found else None


def image_column(table: Table, reading: Reading) -> int:
    if reading.to_predict and reading.image_column is None and len(table.header) == 1:
        return 0
    if reading.image_column is None:
        named = [at for at in table.held if plain(table.header[at]) in IMAGE_NAMES]
        if len(named) == 1 or table.image is not None:
            return named[0] if table.image is None else table.image
    found = find_column(table.header, reading.image_column, IMAGE_NAMES, "--image-column")
    if found is None and len(table.held) != 1:
        raise BicrclError(
            f"no column of images among {_titles(table)}; choose with --image-column NAME"
        )
    return next(iter(table.held)) if found is None else found


def group_column(table: Table, reading: Reading) -> int | None:
    """A column wins over a DICOM keyword or a pattern that is spelt like its title."""
    if (asked := reading.group_by) is None:
        return None
    if not Grouping(asked).is_word and plain(asked) not in map(plain, table.header):
        return None
    return find_column(table.header, asked, (), "--group-by")


def part_of(value: str) -> str | None:
    """The part that a cell names, as "TRAIN", "test_2" and "Validation set" do."""
    value = unicodedata.normalize("NFKC", value[:40])
    said = [word for word in words(value) if not word.isdecimal()]
    joined = re.sub("(data|set|split|images|list)+$", "", "".join(said))
    if not (named := parts_named(value)) or joined in PART_VALUES:
        return PART_NAMES.get(joined) or PART_VALUES.get(joined)
    return "train" if "train" in named else min(named)


def part_column(table: Table, reading: Reading, taken: Collection[int | None]) -> int | None:
    """Found by its values, whatever its title: training rows, and others beside them."""
    if (asked := reading.split_column) is not None:
        unwanted = asked in ("none", "folders")
        return None if unwanted else find_column(table.header, asked, (), "--split-column")
    free = [at for at in range(len(table.header)) if at not in taken]
    found = [at for at in free if table.header[at].lower() in SPLIT_NAMES][:1]
    found = found or [at for at in free if _divides(table, at)]
    readings = {(*map(parts_in(table, at).get, (c[at] for _, c in table.rows)),) for at in found}
    # "is_valid" may be fastai's validation rows, or say that an image is fit for use.
    doubtful = any("valid" in words(table.header[at]) and _flag(table, at) for at in found)
    if len(readings) > 1 or doubtful:
        choices = " or ".join(repr(table.header[at]) for at in found[:5])
        raise BicrclError(
            f"the parts could be given by {choices}; pass --split-column NAME to use that "
            "column, or --split-column none to read all rows as one"
        )
    return found[0] if found else None


def parts_in(table: Table, column: int) -> dict[str, str | None]:
    """The part that each of a column's values stands for."""
    if marked := _flag(table, column):
        rest = "test" if marked == "train" else "train"
        return {value: marked if ONE.fullmatch(value) else rest for value in table.values(column)}
    return {value: part_of(value) for value in table.values(column)}


def _flag(table: Table, column: int) -> str | None:
    """The part whose rows a column such as "is_test" marks with 1 or True."""
    said = [w for w in words(table.header[column]) if w not in ("is", "in", "for", "set", "data")]
    return PART_NAMES.get("".join(said)) if _is_binary(table, column) else None


def _is_binary(table: Table, column: int) -> bool:
    return all(ONE.fullmatch(c[column]) or ZERO.fullmatch(c[column]) for _, c in table.rows)


def _divides(table: Table, column: int) -> bool:
    if len(table.values(column)) > MOST_PARTS:
        return False
    parts = parts_in(table, column)
    if None in parts.values():  # "TR" may be a country, and a note may mention a test
        whole = {PART_NAMES.get(value.lower()) for value in parts}
        arms = any("control" in words(value) for value in parts)  # of a trial
        return "train" in whole or ("test" in whole and len(parts) <= 4 and not arms)
    return len(set(parts.values())) > 1


def label_column(table: Table, reading: Reading) -> int | None:
    return find_column(table.header, reading.label_column, LABEL_NAMES, "--label-column")


def label_reader(table: Table, reading: Reading, taken: set[int | None]) -> Callable[[Row], str]:
    """Labels from their own column, or from one column per class, as ISIC gives them."""
    header, column = table.header, label_column(table, reading)
    free = [at for at, title in enumerate(header) if column is None and title and at not in taken]
    classes = [at for at in free if table.image is None and _is_binary(table, at)]
    if column is None and len(classes) < 2:
        column = find_column(header, None, RARER_LABEL_NAMES, "--label-column")
        if column is None and not table.titled:
            column = lone_column(table, free)
    if column is not None:
        reading.note(f"labels from column {header[column]!r}")
        return lambda row: row[1][column]
    if len(classes) < 2:
        raise BicrclError(
            f"no column of labels among {_titles(table)}; choose one with --label-column NAME, or "
            "if it has a column for each finding, train a new model with --multi-label"
        )
    reading.note(f"labels from the 1 under {', '.join(header[at] for at in classes[:10])}")

    def label(row: Row) -> str:
        marked = [header[index] for index in classes if ONE.fullmatch(row[1][index])]
        if not marked or (len(marked) > 1 and not reading.literal_labels):
            raise BicrclError(
                f"line {row[0]} has a 1 under {' and '.join(marked) or 'no class'}, but "
                f"{ONE_CLASS}; if one column holds the labels, use --label-column NAME"
                + "; --literal-labels makes a class of each set"
                * bool(marked)
            )
        return "|".join(marked)

    return label


def lone_column(table: Table, free: list[int]) -> int | None:
    """In a list, neither a column of ids nor an empty one can be the labels."""
    if table.image is None:
        return free[0] if len(free) == 1 else None
    values = {at: {value.casefold() for value in table.values(at)} for at in free}
    free = [at for at in free if values[at] - MISSING and len(values[at]) < len(table.rows)]
    if len(free) == 1 and "" not in values[free[0]]:
        return free[0]
    if any("" in values[at] for at in free):
        raise BicrclError(
            "its lines have unlike numbers of columns; put a tab between columns and fill each, "
            "choose one with --label-column NUMBER, or pass --literal-labels if all that follows "
            "the path is the class"
        )
    first = ", ".join(f"{at} is {cell[:40]!r}" for at, cell in enumerate(table.rows[0][1][:9], 1))
    raise BicrclError(
        f"is a list of several columns, where {first}; choose the labels by number, as in "
        f"--label-column {(free or [1])[0] + 1}"
        + ", or pass --literal-labels if all that follows the path is the class"
        * (not table.image)
    )


def _titles(table: Table) -> str:
    return ", ".join(repr(title) for title in table.header[:30] if title)
