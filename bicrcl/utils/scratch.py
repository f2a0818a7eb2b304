"""Scratch folders that do not pile up: what a killed process leaves, the next one removes."""

import contextlib
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

LOCK, MARK = ".bicrcl-lock", ".bicrcl-scratch"


@contextlib.contextmanager
def scratch_folder(prefix: str, suffix: str = "", parent: Path | None = None) -> Iterator[Path]:
    """A private folder, in the system's temporary one unless `parent` is given."""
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
    for folder in (parent or Path(tempfile.gettempdir())).glob(pattern):
        with contextlib.suppress(OSError):  # in use, or another user's
            if not folder.is_symlink() and (folder / MARK).is_file():
                with filelock.FileLock(folder / LOCK, timeout=0):
                    if first:
                        first(folder)
                shutil.rmtree(folder)
