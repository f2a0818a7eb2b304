"""What the folders of DATA are: wrappers, parts, or the place of a label file or of classes."""

import os
import re
from collections import defaultdict
from functools import cache
from pathlib import Path

from bicrcl.data.checks.class_folders import INSIST, Tree, check_level, without_copies
from bicrcl.data.checks.labels import (
    PART_NAMES,
    is_container,
    meaning_no_label,
    part_among,
    parts_named,
)
from bicrcl.data.folders import entries, files_under, find_images, holds_images, is_folder
from bicrcl.data.grouping import Grouping
from bicrcl.data.imageset import Entry
from bicrcl.data.options import Reading
from bicrcl.data.sources.columns import part_of
from bicrcl.data.sources.tables import TABLES, read_table
from bicrcl.data.sources.unpacking import Scratch
from bicrcl.errors import BicrclError
from bicrcl.images import looks_like_an_image
from bicrcl.images.files import head_of
from bicrcl.utils.names import words
from bicrcl.utils.progress import log

# Roboflow's, Hugging Face's and FiftyOne's.
LABEL_FILES = ("_classes.csv", "metadata.csv", "metadata.jsonl", "metadata.parquet", "labels.json")
NEEDS_A_TABLE = (
    "gives each image one class, and so does not say which other findings it lacks; with "
    "--multi-label, DATA is a table with a row such as `a.png,Effusion|Mass` under `image,labels`"
)
ARCHIVES = (".zip", ".tar", ".gz", ".tgz", ".7z", ".rar")


def read_folder(path: Path, reading: Reading) -> list[Entry]:
    if shards := _shards(path):
        return _read_shards(path, shards, reading)
    path = _unwrapped(path, reading)
    parts: dict[str, Path] = {}
    others = []
    for folder in _folders(path):
        if (name := PART_NAMES.get(folder.name.lower())) is None:
            others.append(folder.name)
        elif parts.setdefault(name, folder) != folder:
            raise BicrclError(f"{path}: has both {parts[name].name}/ and {folder.name}/; keep one")
    if not parts:
        return _listed(path, path, reading) or _read_classes(path, "all", reading)
    reading.note(f"parts from the folders {', '.join(folder.name for folder in parts.values())}")
    if others:
        log.warning("%s: reading only %s, not %s", path, ", ".join(parts), ", ".join(others))
        reading.note(f"nothing from {', '.join(others[:5])}")
    found: list[Entry] = []
    for name, folder in parts.items():
        folder = _unwrapped(folder, reading, is_part=True)
        rows = _listed(folder, path, reading) or _read_classes(folder, name, reading)
        found += (row._replace(part=name) for row in rows)
    return found


def _shards(path: Path) -> list[Path]:
    """The Parquet files of a folder that has no other labels, such as a Hugging Face download."""
    if _label_file(path) or (rivals := sum(map(holds_images, _folders(path)))) > 1:
        return []
    found = [Path(file) for file in sorted(files_under(path)) if file.endswith(".parquet")]
    named = all(parts_named(str(file.relative_to(path))) for file in found)
    return found if (named or not rivals) and not any(map(_is_label_file, found)) else []


def _read_shards(path: Path, shards: list[Path], reading: Reading) -> list[Entry]:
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
    return [
        row if part == "all" else row._replace(part=part)
        for shard, part in parts.items()
        for row in read_table(shard, reading, scratch)
    ]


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
    if table is None:
        return False
    sign = (
        rb'"labels"\s*:\s*{' if table.suffix == ".json" else rb"(?s)^PAR1|^.{,4096}\bfile_?name\b"
    )
    return bool(re.search(sign, head_of(table, 2**20).replace(b"\0", b"")))


def _unwrapped(path: Path, reading: Reading, is_part: bool = False) -> Path:
    """Past the lone folders that unpacking an archive leaves, where they cannot be a class."""
    found = current = path
    while not _label_file(current) and (current == path or _only_folders_in(current)):
        inner = list(filter(holds_images, _folders(current)))
        if len(inner) != 1 or (inner[0].name.lower() in PART_NAMES and not is_part):
            break
        (current,) = inner
        wraps = is_container(current.name) and _only_folders_in(current)
        # Parts with no folders inside them may lie in the one class.
        parts = [p for p in _parts_in(current) if _folders(p) or not reading.class_level]
        if wraps or parts or _is_export(_label_file(current)):
            found = current
    if found != path:
        reading.note(f"from inside {found.relative_to(path.parent if is_part else path)}")
    return found


def _listed(folder: Path, root: Path, reading: Reading) -> list[Entry]:
    """Its rows in its own label file or the root's. None where class folders give the labels."""
    if (table := _label_file(folder) or _label_file(root)) is None:
        return []
    named = reading.names_columns or reading.multi_label or Grouping(reading.group_by or "").is_word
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


def _read_classes(path: Path, part: str, reading: Reading) -> list[Entry]:
    if reading.names_columns:
        raise BicrclError(f"{path}: is not a table, so it has no columns to name{_hint(path)}")
    if reading.multi_label:
        raise BicrclError(f"{path}: {NEEDS_A_TABLE}{_hint(path)}")
    files, loose = [], []
    for entry in entries(path):
        if is_folder(entry):
            files += (found := find_images(Path(entry)))
            if not found:
                log.warning("%s: holds no images, so it is not a class", entry.path)
            elif not reading.class_level:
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
    return _read_tree(path, files, part, reading)


def _read_tree(path: Path, files: list[str], part: str, reading: Reading) -> list[Entry]:
    """`files` lie in folders under `path`. Undivided data may have parts within its classes."""
    tree: Tree = defaultdict(list)
    folders_of = cache(lambda folder: Path(folder).relative_to(path).parts)
    for file in files:
        tree[folders_of(file.rpartition(os.sep)[0])].append(file)
    if not reading.class_level:
        tree = without_copies(path, tree, reading)
        check_level(path, tree)
    level = reading.class_level or 1
    if not (deep := [folders for folders in tree if len(folders) >= level]):
        raise BicrclError(f"{path}: has no images in folders as deep as --class-level {level}")
    above = [file for folders, found in tree.items() if len(folders) < level for file in found]
    reading.leave_out(path, above, "in no class folder")
    reading.note(f"classes from the folders at level {level}")
    sides = {f: part_among(f[: level - 1] + f[level:]) or "train" for f in deep}
    if part != "all" or reading.split_column == "none" or {*sides.values()} == {"train"}:
        sides = dict.fromkeys(deep, part)
    else:
        reading.note("parts from the folders within")
    rows = {file: Entry(file, f[level - 1], sides[f]) for f in deep for file in tree[f]}
    return [rows[file] for file in files if file in rows]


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
