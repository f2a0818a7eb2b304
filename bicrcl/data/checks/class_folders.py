"""Whether a tree's top folders are its classes. Where another level could be, the user must say."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection
from pathlib import Path

from bicrcl.data.checks.labels import CONTAINERS, PART_NAMES, meaning_no_label
from bicrcl.data.checks.masks import FILLER, MASK
from bicrcl.data.folders import are_copies, below_common_folder
from bicrcl.data.imageset import ImageSet
from bicrcl.data.options import Reading
from bicrcl.errors import BicrclError
from bicrcl.utils.names import composed, words
from bicrcl.utils.progress import log

Tree = dict[tuple[str, ...], list[str]]  # each folder's images, by the names that lead to it
NEARLY_ALL = 0.9
INSIST = "or pass --class-level 1 if it is a class"
_PERSON = re.compile(r"(patient|pat|pt|subject|subj|sub|case|participant)[\W_]*(id)?[\W_]*\d", re.I)
_SOURCE = re.compile(
    r"(study|series|slide|scan|exam|visit|session|sample|id|day|fold)[\W_]*\d", re.I
)
_CLASS = re.compile(r"class|label|grade|stage|type|category", re.I)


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


def without_copies(path: Path, tree: Tree, reading: Reading) -> Tree:
    """A folder that holds only folders named as its neighbours is the tree again, not a class."""
    tops = _by_top(tree)
    for top, inner in tops.items():
        starts = [next((at for at, n in enumerate(f) if n != top and n in tops), 0) for f in inner]
        if not all(starts) or top.isdecimal() or MASK.intersection(words(top)):
            continue
        twins = {
            file: path.joinpath(*folders[start:], Path(file).name)
            for folders, start in zip(inner, starts, strict=True)
            for file in tree[folders]
        }
        if not all(are_copies(*pair) for pair in twins.items()):
            raise BicrclError(
                f"{path / top}: holds the same classes as {path}, with other images; give it as "
                f"DATA, or move it out to read the rest, {INSIST}"
            )
        reading.leave_out(path, [*twins], f"in {top}/, which is a copy")
        tree = {folders: found for folders, found in tree.items() if folders[0] != top}
    return tree


def _by_top(tree: Tree) -> dict[str, list[tuple[str, ...]]]:
    tops = defaultdict(list)
    for folders in tree:
        tops[folders[0]].append(folders)
    return tops


def check_level(path: Path, tree: Tree) -> None:
    """Refuse a tree whose top folders may be patients, organs or sites, and not the classes."""
    tops = _by_top(tree)
    others = meaning_no_label(tops) | {top for top in tops if top.lower() in MASK}
    tree = {folders: found for folders, found in tree.items() if folders[0] not in others}
    if len(tops := _by_top(tree)) < 2:
        return  # `check_lone_class` knows more
    total = sum(map(len, tree.values()))
    for level in range(2, max(map(len, tree)) + 1):
        deep = [folders for folders in tree if len(folders) >= level]
        if sum(len(tree[folders]) for folders in deep) < NEARLY_ALL * total:
            break
        if rivals := _rivals({(folders[0], folders[level - 1]) for folders in deep}):
            raise BicrclError(
                f"{path}: can be read in two ways; pass --class-level 1 if the classes are "
                f"{_some(tops)}, or --class-level {level} if they are {_some(rivals)}"
            )
    if all(map(_PERSON.match, tops)):
        raise BicrclError(
            f"{path}: the folders {_some(tops)} are named as patients, not classes; give a table "
            "of images and labels as DATA, or pass --class-level 1 if they are classes"
        )


def _rivals(pairs: set[tuple[str, str]]) -> list[str]:
    """A level's names, if they could be other classes. Each pair is a top folder and a name."""
    tops = Counter(name for _, name in pairs)
    recurring = len(tops) < len(pairs)
    shapes = Counter(re.sub(r"\d+", "0", name) for name in tops)

    def could_be_a_class(name: str) -> bool:
        said = {word for word in words(name) if not word.isdecimal()}
        if said & MASK - {"seg"} or (said and said <= {*CONTAINERS, *PART_NAMES, *FILLER}):
            return False
        if _is_id(name):
            return False
        # Numbered folders are classes only if they recur, as 0 and 1 do under every patient.
        return bool(_CLASS.search(name)) or shapes[re.sub(r"\d+", "0", name)] == 1 or recurring

    names = set(filter(could_be_a_class, tops))
    kept = [top for top, name in pairs if name in names]
    alike = len(kept) == len(set(kept)) == len(names)
    least = 1 if all(_is_id(top) for top, _ in pairs) else 2
    return [] if len(names) < least or alike or 2 * len(names) < len(tops) else sorted(names)


def _is_id(name: str) -> bool:
    numbered = _PERSON.match(name) or _SOURCE.match(name) or re.search(r"\d{3}", name)
    return bool(numbered) and not _CLASS.search(name)


def _some(names: Collection[str]) -> str:
    return ", ".join(sorted(names)[:6]) + f" and {len(names) - 6} more" * (len(names) > 6)
