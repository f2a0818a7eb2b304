"""What the folders of DATA are: wrappers, parts, or the place of a label file or of classes."""

import os
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from bicrcl.data.columns import part_of
from bicrcl.data.folders import (
    below_common_folder,
    entries,
    files_under,
    find_images,
    holds_images,
    is_folder,
)
from bicrcl.data.grouping import Grouping
from bicrcl.data.imageset import ImageSet
from bicrcl.data.labels import CONTAINERS, PART_NAMES, meaning_no_label, parts_named
from bicrcl.data.options import Reading
from bicrcl.data.parquet import Scratch
from bicrcl.data.tables import Entry, as_parts, read_table
from bicrcl.data.trees import is_container, read_tree
from bicrcl.errors import BicrclError
from bicrcl.images import looks_like_an_image
from bicrcl.utils.names import composed, words
from bicrcl.utils.progress import log

# Roboflow's, Hugging Face's and FiftyOne's.
LABEL_FILES = ("_classes.csv", "metadata.csv", "metadata.jsonl", "metadata.parquet", "labels.json")
TABLES = (".csv", ".tsv", ".xlsx", ".jsonl", ".json", ".parquet")
ARCHIVES = (".zip", ".tar", ".gz", ".tgz", ".7z", ".rar")
INSIST = "or pass --literal-labels if it is a class"


def read_folder(path: Path, reading: Reading) -> dict[str, ImageSet]:
    if shards := _shards(path):
        return _read_shards(path, shards, reading)
    path = path if reading.literal_labels else _unwrapped(path, reading)
    parts: dict[str, Path] = {}
    others = []
    for folder in _folders(path):
        if (name := PART_NAMES.get(folder.name.lower())) is None:
            others.append(folder.name)
        elif parts.setdefault(name, folder) != folder:
            raise BicrclError(f"{path}: has both {parts[name].name}/ and {folder.name}/; keep one")
    if not parts:
        rows = _listed(path, path, reading)
        return as_parts(rows) if rows else _read_classes(path, "all", reading)
    reading.note(f"parts from the folders {', '.join(folder.name for folder in parts.values())}")
    if others:
        log.warning("%s: reading only %s, not %s", path, ", ".join(parts), ", ".join(others))
        reading.note(f"nothing from {', '.join(others[:5])}")
    found: dict[str, ImageSet] = {}
    for name, folder in parts.items():
        folder = folder if reading.literal_labels else _unwrapped(folder, reading, is_part=True)
        rows = [row._replace(part=name) for row in _listed(folder, path, reading)]
        found |= as_parts(rows) if rows else _read_classes(folder, name, reading)
    return found


def check_lone_class(images: ImageSet, known: Collection[str]) -> None:
    """One class in several folders may be its patients, or a wrapper around the real classes."""
    common, paths = below_common_folder(images.samples)
    label, *more = images.classes
    if more or label in known:
        return
    inner = sorted({composed(path.partition("/")[0]) for path in paths if "/" in path})
    if not all("/" in path for path in paths):
        inner = [name for name in [composed(Path(common).name)] if name not in (label, *CONTAINERS)]
    shown = ", ".join(inner[:5])
    numbered = any(letter.isdecimal() for name in inner for letter in name)
    if len(inner) > 1 and (set(inner) & set(known) or not (known and numbered)):
        raise BicrclError(
            f"{common}: {label!r} would be the only class; if the classes are {shown}, give the "
            f"folder that holds them as DATA, {INSIST}"
        )
    if inner:
        log.warning("%s: the one class is %r, not the folders below it (%s)", common, label, shown)


def _shards(path: Path) -> list[Path]:
    """The Parquet files of a folder that has no other labels, such as a Hugging Face download."""
    if _label_file(path) or (rivals := sum(map(holds_images, _folders(path)))) > 1:
        return []
    found = [Path(file) for file in sorted(files_under(path)) if file.endswith(".parquet")]
    named = all(parts_named(str(file.relative_to(path))) for file in found)
    return found if (named or not rivals) and not any(map(_is_label_file, found)) else []


def _read_shards(path: Path, shards: list[Path], reading: Reading) -> dict[str, ImageSet]:
    """Each belongs to the part in its name or its folder's, as in train-00000-of-00002.parquet."""
    parts, sets = {}, dict[tuple[str, ...], Path]()
    for shard in shards:
        names = [*shard.parent.relative_to(path).parts, re.sub(r"-\d+-of-.*", "", shard.stem)]
        parts[shard] = next(filter(None, map(part_of, names[::-1])), "all")
        rest = (w for name in names if not part_of(name) for w in words(name) if not w.isdecimal())
        sets.setdefault((*rest,), shard)
    if len(sets) > 1 or ("all" in parts.values() and len(set(parts.values())) > 1):
        first, *others = sets.values() if len(sets) > 1 else shards
        raise BicrclError(
            f"{path}: {first} and {others[-1]} seem to be of different data sets; give one file "
            "as DATA, or a folder that holds the files of only one"
        )
    reading.note(f"{len(shards)} Parquet files")
    scratch = Scratch()
    return as_parts(
        [
            row if part == "all" else row._replace(part=part)
            for shard, part in parts.items()
            for row in read_table(shard, reading, scratch)
        ]
    )


def _folders(path: Path) -> list[Path]:
    return [Path(entry) for entry in entries(path) if is_folder(entry)]


def _label_file(folder: Path) -> Path | None:
    return next((Path(e) for e in entries(folder) if _is_label_file(e)), None)


def _parts_in(folder: Path) -> list[Path]:
    return [inner for inner in _folders(folder) if inner.name.lower() in PART_NAMES]


def _only_folders_in(folder: Path) -> bool:
    return not any(
        not is_folder(entry) and looks_like_an_image(entry.path) for entry in entries(folder)
    )


def _is_label_file(file: Path | os.DirEntry[str]) -> bool:
    name = file.name.lower()
    return name in LABEL_FILES and (name != "labels.json" or _is_export(Path(file)))


def _is_export(table: Path | None) -> bool:
    """By how those tools begin theirs. Other files have those names too."""
    if table is None or not table.is_file():
        return False
    sign = (
        rb'"labels"\s*:\s*{' if table.suffix == ".json" else rb"(?s)^PAR1|^.{,4096}\bfile_?name\b"
    )
    with suppress(OSError), table.open("rb") as file:
        return bool(re.search(sign, file.read(2**20).replace(b"\0", b"")))
    return False


def _unwrapped(path: Path, reading: Reading, is_part: bool = False) -> Path:
    """Past the lone folders that unpacking an archive leaves, where they cannot be a class."""
    found = current = path
    while not _label_file(current) and (current == path or _only_folders_in(current)):
        inner = list(filter(holds_images, _folders(current)))
        if len(inner) != 1 or (inner[0].name.lower() in PART_NAMES and not is_part):
            break
        (current,) = inner
        wraps = is_container(current.name) and _only_folders_in(current)
        if wraps or _parts_in(current) or _is_export(_label_file(current)):
            found = current
    if found != path:
        reading.note(f"from inside {found.relative_to(path.parent if is_part else path)}")
    return found


def _listed(folder: Path, root: Path, reading: Reading) -> list[Entry]:
    """Its rows in its own label file or the root's. None where class folders give the labels."""
    if (table := _label_file(folder) or _label_file(root)) is None:
        return []
    named = reading.names_columns or Grouping(reading.group_by or "").is_word
    classes = [f for f in _folders(folder) if holds_images(f) and not is_container(f.name)]
    if classes and not named and not _is_export(table):
        log.info("%s: the folders are the classes; to use %s, give it as DATA", folder, table)
        return []
    rivals = len(classes) > 1 and not named
    trial = reading.model_copy(update={"images": None, "choices": []})
    try:
        rows = read_table(table, trial)
    except BicrclError as error:
        if not rivals:
            raise
        log.warning("%s: the folders are taken as the classes, since %s", folder, error)
        return []
    top = folder.absolute()
    inside = [row for row in rows if Path(str(row.image)).absolute().is_relative_to(top)]
    if rivals and inside:
        pairs = {(Path(str(r.image)).absolute().relative_to(top).parts[0], r.label) for r in inside}
        if len(pairs) == len(dict(pairs)) == len({label for _, label in pairs}):
            return []  # they divide the images alike
        log.warning("%s: the labels are those of %s, not the folders' names", folder, table.name)
    for choice in [f"the table {table.name}", *trial.choices]:
        reading.note(choice)
    return rows if table.parent == folder else inside


def _read_classes(path: Path, part: str, reading: Reading) -> dict[str, ImageSet]:
    if reading.names_columns:
        raise BicrclError(f"{path}: is not a table, so it has no columns to name{_hint(path)}")
    files, loose = [], []
    for entry in entries(path):
        if is_folder(entry):
            files += (found := find_images(Path(entry)))
            if not found:
                log.warning("%s: holds no images, so it is not a class", entry.path)
            elif not (reading.literal_labels or reading.class_level):
                _check_class(Path(entry))
        elif entry.is_symlink() and not Path(entry).exists():
            raise BicrclError(f"{entry.path}: is a link that leads nowhere")
        elif looks_like_an_image(entry.path):
            loose.append(entry.name)
    if not files:
        raise BicrclError(
            f"{path}: no class folders with images; expected {path}/CLASS/IMAGE{_hint(path)}"
        )
    reading.leave_out(path, loose, "in no class folder")
    return read_tree(path, files, part, reading)


def _check_class(folder: Path) -> None:
    if meaning_no_label([folder.name]):
        return
    if parts_named(folder.name) and (is_container(folder.name) or _only_folders_in(folder)):
        raise BicrclError(
            f"{folder}: is named as a part of the data, not a class; give one part as DATA and "
            f"another as --test, or call them train, val and test, {INSIST}"
        )
    parts = filter(holds_images, _parts_in(folder))
    if is_container(folder.name) or any(_label_file(p) or _only_folders_in(p) for p in parts):
        inside = "if it holds the classes or parts, give it as DATA, " * any(
            map(holds_images, _folders(folder))
        )
        raise BicrclError(
            f"{folder}: looks like a folder of data, not a class{_hint(folder.parent)}; "
            f"{inside or 'put its images in a folder for each class, '}{INSIST}"
        )


def _hint(folder: Path) -> str:
    near = [folder, folder.parent] if parts_named(folder.name) else [folder]
    for ends, hint in (
        (TABLES, "if {} holds the labels, give that as DATA"),
        (ARCHIVES, "unpack {}"),
    ):
        if found := [e.path for at in near for e in entries(at) if e.name.lower().endswith(ends)]:
            return "; " + hint.format(found[0])
    return ""
