"""Files and folders that appear whole or not at all, and scratch folders that do not pile up."""

import filecmp
import itertools
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from bicrcl.errors import BicrclError
from bicrcl.utils.blame import blaming

LOCK, MARK = ".bicrcl-lock", ".bicrcl-scratch"


def check_output(folder: Path) -> None:
    """Refuse a destination that holds something or cannot be written, before the work starts."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise BicrclError(f"{folder}: already exists; choose another output folder, or remove it")
    parent = next(p for p in folder.resolve().parents if p.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise BicrclError(f"{folder}: cannot be written, since {parent} is not a writable folder")
    if folder.resolve() == Path.cwd() or os.path.ismount(folder):
        raise BicrclError(f"{folder}: cannot be replaced in one step; name a folder inside it")


def check_output_file(path: Path, suffix: str) -> None:
    """It may replace a file, so the suffix keeps a slip of the hand from costing data."""
    if path.suffix.lower() != suffix or path.is_dir():
        raise BicrclError(f"{path}: name a file that ends in {suffix}")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise BicrclError(f"{path}: cannot be written, as {path.parent} is not a writable folder")


def keep_apart(name: str, path: str | os.PathLike[str], others: Iterable[object]) -> None:
    """Refuse a `path` that lies inside any of the `others` that are paths."""
    for other in others:
        if isinstance(other, str | os.PathLike) and Path(path).resolve().is_relative_to(
            Path(other).resolve()
        ):
            raise BicrclError(f"{name}: lies inside {other}; keep it apart")


def write_output_file(path: Path, content: bytes, private: bool = False) -> None:
    with blaming(f"{path}: cannot be written"):
        replace_file(path, content, path.parent, private)


@contextmanager
def atomic_folder(folder: Path) -> Iterator[Path]:
    """Yield a draft folder, which takes the name `folder` once the block has finished."""
    check_output(folder)
    target = folder.resolve()
    with blaming(f"{folder}: cannot be written"):
        target.parent.mkdir(parents=True, exist_ok=True)
        remove_abandoned(".*.partial", target.parent)
        with scratch_folder(f".{target.name}.", ".partial", target.parent) as scratch:
            (draft := scratch / "draft").mkdir()
            yield draft
            flush_tree(draft)
            draft.rename(target)
        _flush(target.parent)


def replace_file(path: Path, content: bytes, scratch: Path, private: bool = False) -> None:
    """A reader finds the old content or the new. The draft is made in the folder `scratch`."""
    draft = scratch / f".{uuid.uuid4().hex[:8]}.partial"
    try:
        draft.touch(0o600 if private else 0o666)
        draft.write_bytes(content)
        _flush(draft)
        draft.replace(path)
        _flush(path.parent)
    finally:
        draft.unlink(missing_ok=True)


def flush_tree(folder: Path) -> None:
    for path in [*folder.rglob("*"), folder]:
        _flush(path)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, indent=2, allow_nan=False) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    with blaming(path), blaming(f"{path}: not valid JSON", ValueError, RecursionError):
        content = json.loads(path.read_bytes())
    if not isinstance(content, dict):
        raise BicrclError(f"{path}: expected a JSON object")
    return content


def writable_folder(folder: Path) -> Path:
    with blaming(f"{folder}: cannot be made a folder"):
        folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise BicrclError(f"{folder}: is not writable")
    return folder


def numbered_paths(folder: Path, stem: str, suffix: str) -> Iterator[Path]:
    """NAME, NAME-2, NAME-3 and so on. None is hidden, since training passes over hidden files."""
    for number in itertools.count(1):
        yield folder / f"{stem.lstrip('.')}{f'-{number}' * (number > 1)}{suffix}"


def copy_once(file: Path, folder: Path) -> None:
    """Nothing is overwritten, and a file that an earlier call copied is not added again."""
    with blaming(f"{file}: cannot be copied into {folder}"):
        for copy in numbered_paths(folder, file.stem, file.suffix):
            if not os.path.lexists(copy):
                replace_file(copy, file.read_bytes(), folder)
                return
            if copy.is_file() and filecmp.cmp(file, copy, shallow=False):
                return


@contextmanager
def scratch_folder(prefix: str, suffix: str = "", parent: Path | None = None) -> Iterator[Path]:
    """A private folder, in the system's temporary one unless `parent` is given."""
    import filelock  # it is slow to import

    folder = Path(tempfile.mkdtemp(suffix, prefix, parent))
    try:
        with filelock.FileLock(folder / LOCK):
            (folder / MARK).touch()  # only now, so that no one finds it marked and unlocked
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def remove_abandoned(
    pattern: str, parent: Path | None = None, first: Callable[[Path], None] | None = None
) -> None:
    """A lock ends with its process. A folder with no mark is not ours, whatever its name."""
    import filelock

    for folder in (parent or Path(tempfile.gettempdir())).glob(pattern):
        with suppress(OSError):  # in use, or another user's
            if not folder.is_symlink() and (folder / MARK).is_file():
                with filelock.FileLock(folder / LOCK, timeout=0):
                    if first:
                        first(folder)
                shutil.rmtree(folder)
