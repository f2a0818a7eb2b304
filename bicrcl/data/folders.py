"""Find image files: under a folder, or by the name that a table gives them."""

# pathlib would rewrite the paths, raises for odd names, and is several times as slow.
# ruff: noqa: PTH100, PTH112, PTH118, PTH122

import filecmp
import os
import re
from bisect import insort
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any
from urllib.parse import unquote

from bicrcl.errors import BicrclError, listing
from bicrcl.images import SUFFIXES, looks_like_an_image
from bicrcl.utils.blame import blaming
from bicrcl.utils.names import composed
from bicrcl.utils.progress import log

SYSTEM = {"__macosx", "__pycache__", "thumbs.db", "ehthumbs.db", "desktop.ini", "dicomdir"}
SYSTEM |= {"icon\r", "@eadir", "$recycle.bin", "system volume information", "lost+found"}
MAX_DEPTH = 32  # of a path that is looked for by its ending
PADDING = re.compile(r"(?<![^/])0+(?=\d)")  # a spreadsheet turns the id 00007 into 7
# Label Studio's address for a file. It puts eight random digits before an upload's name.
LABEL_STUDIO = re.compile(r"/data/(?:upload/\d+/|local-files/\?d=)((?:[0-9a-f]{8}-)?(.+))")
Listing = Callable[[str], Iterable[os.DirEntry[str]]]


def visible(folder: str | Path) -> Iterator[os.DirEntry[str]]:
    """Without the hidden and system ones, in no order. It raises `OSError`."""
    with os.scandir(folder) as found:
        yield from (e for e in found if not e.name.startswith(".") and e.name.lower() not in SYSTEM)


def entries(folder: str | Path) -> list[os.DirEntry[str]]:
    """The visible ones, sorted by name."""
    with blaming(folder):
        return sorted(visible(folder), key=lambda entry: entry.name)


def is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link that leads to itself
        return False


def find_images(folder: Path) -> list[str]:
    """Image files at any depth, sorted by path. Other visible files get a warning."""
    found: list[str] = []
    others: list[str] = []
    for file in files_under(folder):
        (found if looks_like_an_image(file) else others).append(file)
    if others:
        log.warning("%s: passing over files that are not images:%s", folder, listing(others, 3))
    return sorted(found)


def expand_folder(image: Any) -> Sequence[Any]:
    """A folder's images. Anything else stands for itself."""
    if not (isinstance(image, str | os.PathLike) and os.path.isdir(image)):
        return [image]
    if not (found := find_images(Path(image))):
        raise BicrclError(f"{image}: holds no images")
    return found


def holds_images(folder: Path) -> bool:
    return any(map(looks_like_an_image, files_under(folder)))


def below_common_folder(files: Iterable[object]) -> tuple[str, list[str]]:
    """The deepest folder that holds them all, and their paths from there."""
    paths = [str(file).replace(os.sep, "/") for file in files]
    start = os.path.commonprefix(paths).rfind("/") + 1  # noqa: RUF071 (cut at a whole folder)
    return paths[0][:start], [path[start:] for path in paths]


def _files_first(folder: str) -> list[os.DirEntry[str]]:
    return sorted(entries(folder), key=is_folder)


def _readable(folder: str) -> Iterator[os.DirEntry[str]]:
    with suppress(OSError):
        yield from visible(folder)


def files_under(top: Path, listed: Listing = _files_first) -> Iterator[str]:
    """Each folder is read once, however many links lead to it, and no link leads back up.

    It remembers only where it began and where links have led it, so memory stays flat.
    """
    roots: set[str] = set()
    links, above = [str(top)], {*top.resolve().parents, *Path(os.path.abspath(top)).parents}

    def walk(folder: str, real: str) -> Iterator[str]:
        for entry in listed(folder):
            if not is_folder(entry):
                yield entry.path
            elif entry.is_symlink():
                insort(links, entry.path)  # so that every walk takes them in the same order
            elif (inner := os.path.join(real, entry.name)) not in roots:
                yield from walk(entry.path, inner)

    while links:
        real = Path(link := links.pop()).resolve()
        if real not in above and roots.isdisjoint(map(str, [real, *real.parents])):
            roots.add(str(real))
            yield from walk(link, str(real))


class Finder:
    """A table may leave out a name's extension, zeros or folders, or come from another machine."""

    def __init__(self, root: Path, most_files: int | None = None) -> None:
        """`most_files` is for a `root` that may hold anything. With more, it is not searched."""
        self.root, self._most = root, most_files
        self._endings: dict[tuple[int, bool], dict[str, list[str]]] = {}
        self._settled: dict[tuple[str, ...], list[str]] = {}
        # A path may start with the name of this folder, or of one above it.
        top = Path(os.path.abspath(root))  # it drops "..", and keeps links
        self._above = {folder.name: folder.parent for folder in [top, *top.parents][-2::-1]}

    def find(self, name: str, folder: bool = False) -> list[str]:
        """The files that it could mean, or the folders."""
        found = self._find(name, folder)
        if not found and re.fullmatch(r"\d+\.0", name):  # pandas' way with a column of ids
            return self._find(name[:-2], folder)
        if not found and not folder and (address := LABEL_STUDIO.search(name)):
            return self._find(unquote(address[1]), False) or self._find(unquote(address[2]), False)
        stem, suffix = os.path.splitext(name)
        # All may have been converted. While any has this suffix, a namesake could be its mask.
        if not found and not folder and _key(suffix) in SUFFIXES - self._suffixes:
            return self._find(stem, False)
        return found

    def _find(self, name: str, folder: bool) -> list[str]:
        written, exists = name.replace("\\", "/"), os.path.isdir if folder else os.path.isfile
        if exists(file := self.root / written):
            return [str(file)]
        above = self._above.get(written.removeprefix("./").partition("/")[0])
        if above and exists(file := above / written):
            return [str(file)]
        path = PureWindowsPath(name)
        parts = path.parts[bool(path.anchor) :]
        # Every folder that a relative path names must be there: train/1.png is not test/1.png.
        found = self._ending_in(parts, folder)
        if path.anchor:
            for start in range(len(parts))[-MAX_DEPTH:]:
                if not found and exists(file := self.root.joinpath(*parts[start:])):
                    return [str(file)]
                found = found or self._ending_in(("", *parts[start:]), folder)
        elif not found and above:
            inner = PureWindowsPath(os.path.relpath(above / written, self.root)).parts
            found = self._ending_in(("", *inner), folder)
        return found

    def _ending_in(self, parts: tuple[str, ...], folder: bool) -> list[str]:
        """The images whose paths end so, with any extension. A first part of "" is the root."""
        if not 0 < (depth := len(parts)) <= MAX_DEPTH + 1:
            return []
        if (depth, folder) not in self._endings:
            index = self._endings[depth, folder] = defaultdict(list)
            for path in self._folders() if folder else self._files:
                if len(own := _key(path).split("/")) >= depth:
                    whole = "/".join(own[-depth:])
                    for ending in {whole, whole if folder else os.path.splitext(whole)[0]}:
                        index[ending].append(path)
                        if (unpadded := PADDING.sub("", ending)) != ending:
                            index[f"\0{unpadded}"].append(path)
        known, ending = self._endings[depth, folder], _key("/".join(parts))
        paths = known.get(ending) or known.get(f"\0{ending}", [])  # or else without its zeros
        found = (str(self.root / path[1:]) for path in paths)
        if folder:
            return [*found]
        if len(paths) > 1 and parts not in self._settled:
            self._settled[parts] = _distinct(sorted(filter(looks_like_an_image, found)))
        return self._settled[parts] if len(paths) > 1 else [*filter(looks_like_an_image, found)]

    @cached_property
    def _files(self) -> list[str]:
        """Their paths from the root, each with a slash before it."""
        self.root = self.root.absolute()
        start = len(str(self.root).rstrip("/"))
        files = files_under(self.root, _readable if self._most else _files_first)
        found = [file[start:] for file in islice(files, self._most)]
        return [] if len(found) == self._most else found

    @cached_property
    def _suffixes(self) -> set[str]:
        return {_key(os.path.splitext(file)[1]) for file in self._files}

    def _folders(self) -> list[str]:
        inner = {file.rpartition("/")[0] for file in self._files}
        return sorted({str(above) for f in inner for above in PurePosixPath(f, "_").parents[:-1]})


def _distinct(files: list[str]) -> list[str]:
    """Some downloads hold every image twice."""
    return files[:1] if all(are_copies(files[0], other) for other in files[1:]) else files


def are_copies(first: str | Path, second: str | Path) -> bool:
    try:
        return filecmp.cmp(first, second, shallow=False)
    except OSError:
        return False


def _key(name: str) -> str:
    return composed(name).casefold()
