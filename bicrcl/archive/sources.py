"""The files that a list or a folder names, as a stream: nothing is sorted or held in memory."""

# pathlib would rewrite the paths, and is several times as slow.
# ruff: noqa: PTH112, PTH116, PTH117, PTH118, PTH120

import codecs
import io
import os
import re
import reprlib
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from bicrcl.data.folders import Finder, files_under, visible
from bicrcl.data.sample import Sample
from bicrcl.errors import BicrclError
from bicrcl.utils.blame import blaming
from bicrcl.utils.validation import local

STDIN = "-"
TRIED = 1000  # lines, of which one must name a file that exists
MOST_SEARCHED = 250_000  # files; one missing line must not put a whole archive in memory
UNKNOWN, MISSING = 0, 1  # stamps
LONGEST_LINE = 2**16
MARKS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF32_BE: "utf-32"}
MARKS |= {codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}


class File(NamedTuple):
    path: str
    found: bool = False  # in a folder, so it need not be an image
    frame: int | None = None
    frames: int = 0  # how many the file has, if this is one of them
    stamp: int = UNKNOWN  # as it was before it was read

    def at_frame(self, frame: int | None) -> "File":
        return self._replace(frame=frame)


Frames = tuple[File, Sequence[int | None]]  # some of one file's. None is the file as a whole


def paths_in(images: Any, list_file: str | os.PathLike[str] | None) -> Iterator[str]:
    """`images` is a path or any iterable of paths. Those of the list follow them."""
    several = isinstance(images, Iterable) and not isinstance(images, str | bytes)
    paths, first = map(_as_path, images if several else [images]), []
    for path in islice(paths, TRIED):
        first.append(path)
        if os.path.lexists(path):
            break
    else:
        if first:
            raise BicrclError(f"{first[0]}: no such file or folder")
        if list_file is None:
            raise BicrclError("name some images or folders, or a list of them with --list FILE")
    return chain(first, paths, () if list_file is None else read_list(list_file))


def _as_path(image: object) -> str:
    image = image.file if isinstance(image, Sample) and image.is_file else image  # a table's row
    if not isinstance(image, str | os.PathLike) or "\0" in (path := os.fsdecode(image)):
        raise BicrclError(
            f"an archive's images are given by their paths, not {reprlib.repr(image)}"
        )
    return local(path)


def read_list(source: str | os.PathLike[str]) -> Iterator[str]:
    """One path a line. Relative ones start from the working folder, or else from the list's.

    A list that names nothing real is refused now, before it can become a million errors.
    """
    name = "standard input" if source == STDIN else os.fspath(local(source))
    paths, first = _paths(source, name), []
    for path in islice(paths, TRIED):
        first.append(path)
        if os.path.lexists(path):
            return chain(first, paths)
    if not first:
        raise BicrclError(f"{name}: lists no files")
    local(first[0])
    raise BicrclError(
        f"{name}: none of its first {len(first)} lines names a file that exists, such as "
        f"{first[0][:200]!r}; a list has one path a line, and nothing else"
    )


class _Places:
    """Where a list's lines lead. One that names nothing as it stands is looked for as a table's."""

    def __init__(self, beside: str) -> None:
        self._finders = {at: Finder(Path(at), MOST_SEARCHED) for at in ("", beside)}
        self._made_here = False

    def as_written(self, path: str) -> str | None:
        """The first relative path that exists settles where all the later ones start from."""
        for start, finder in self._finders.items():
            if os.path.lexists(whole := os.path.join(start, path)):
                if os.path.isabs(path):
                    self._made_here = True
                else:
                    self._finders = {start: finder}
                return whole
        return None

    def find(self, path: str) -> list[str]:
        """A missing file stands for itself, and gets a row that says so."""
        if whole := self.as_written(path) or self.as_written(path.replace("\\", "/")):
            return [whole]
        if not (self._made_here and os.path.isabs(path)):
            for finder in reversed(self._finders.values()):
                if found := finder.find(path) or finder.find(path, folder=True):
                    return found
        return [os.path.join(next(iter(self._finders)), path)]


def _paths(source: str | os.PathLike[str], name: str) -> Iterator[str]:
    foreign, places = False, _Places("" if source == STDIN else os.path.dirname(source))
    for number, line in enumerate(_lines(source, name), 1):
        if "\0" in line or len(line) >= LONGEST_LINE:
            raise BicrclError(
                f"{name}: line {number} is not a path; a list is UTF-8 text with one path a line"
            )
        line = line.removesuffix("\n").removeprefix("\ufeff")
        path = line.strip()
        if len(path) > 1 and path[0] == path[-1] == '"':  # as Windows and spreadsheets copy them
            path = path[1:-1].replace('""', '"')
        if not path:
            continue
        path, *others = places.find(line if path != line and places.as_written(line) else path)
        if others:
            raise BicrclError(f"{name}: line {number} could be {path} or {others[0]}")
        if not foreign and as_text(line) != line:
            # Old file systems have such names. If the first is not one, the encoding is wrong.
            if not os.path.lexists(path):
                raise BicrclError(f"{name}: line {number} is not UTF-8; save the list as UTF-8")
            foreign = True
        yield path


def _lines(source: str | os.PathLike[str], name: str) -> Iterator[str]:
    try:
        with blaming(name), _opened(source) as file:
            head = file.peek(4)
            encoding = MARKS.get(head[:4]) or MARKS.get(head[:2], "utf-8")
            text = io.TextIOWrapper(file, encoding, "surrogateescape")
            yield from iter(lambda: text.readline(LONGEST_LINE), "")
    except UnicodeError:
        raise BicrclError(f"{name}: damaged {encoding} text; save the list as UTF-8") from None


def _opened(source: str | os.PathLike[str]) -> io.BufferedReader:
    if source != STDIN:
        return Path(source).open("rb")
    try:  # a reader of its own, as Python cannot exit while a thread waits on `sys.stdin`
        return open(sys.stdin.fileno(), "rb", closefd=False)
    except io.UnsupportedOperation:  # a program has replaced it
        return io.BufferedReader(sys.stdin.buffer)  # type: ignore[arg-type]


def as_text(name: str) -> str:
    """Parquet holds only valid text, so a byte that is none is written as it would be printed."""
    return name if name.isascii() else name.encode(errors="backslashreplace").decode()


def from_text(text: str) -> str:
    return re.sub(r"\\u(dc[89a-f][0-9a-f])", lambda found: chr(int(found[1], 16)), text)


def files_in(paths: Iterable[str], unreadable: Callable[[OSError], None]) -> Iterator[File]:
    """A folder stands for the files under it. One that cannot be read does not stop the job."""

    def listed(folder: str) -> Iterator[os.DirEntry[str]]:
        try:
            yield from visible(folder)
        except OSError as error:
            unreadable(error)

    for path in paths:
        if os.path.isdir(path):
            yield from (File(f, True, stamp=stamp_of(f)) for f in files_under(Path(path), listed))
        else:
            yield File(path, stamp=stamp_of(path))


def stamp_of(path: str) -> int:
    """A number that changes with the file's length or its time of modification."""
    try:
        status = os.stat(path)
    except OSError:
        return MISSING
    return MISSING + 1 + (status.st_mtime_ns ^ status.st_size << 20) % 2**62


def has_changed(path: str, stamp: int) -> bool:
    """A file that is gone has not: its row stays."""
    return stamp != UNKNOWN and stamp_of(path) not in (stamp, MISSING)
