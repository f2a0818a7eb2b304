"""One writer at a time for a bundle, who first clears up after any that was killed."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock

from bicrcl.errors import BicrclError
from bicrcl.runtime.versions import Version, read_index, version_numbers
from bicrcl.utils.progress import log
from bicrcl.utils.storage import replace_file
from bicrcl_export.bundle.configs import entries, published_entries
from bicrcl_export.bundle.publishing import publish, shelve_all_but
from bicrcl_export.bundle.repository import CARD, render_card


@contextlib.contextmanager
def writing(bundle: Path) -> Iterator[None]:
    """Be the bundle's only writer, once it is mended of what a killed one left."""
    read_index(bundle)
    try:
        with filelock.FileLock(bundle / ".lock", timeout=0):
            _recover(bundle)
            yield
    except filelock.Timeout as error:
        raise BicrclError(f"{bundle}: another command is changing it; wait for that") from error
    except OSError as error:
        raise BicrclError(f"{bundle}: cannot be written: {error.strerror or error}") from error


def recover_if_possible(bundle: Path) -> None:
    """For a command that only reads. It leaves a sound, busy or read-only bundle untouched."""
    with contextlib.suppress(OSError, BicrclError):
        if _leftovers(bundle) or not _is_published(Version.find(bundle)):
            with writing(bundle):
                pass


def _recover(bundle: Path) -> None:
    """`bundle.json` is written after the ensembles, so it decides: what came before is undone."""
    for path in _leftovers(bundle):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    if not _is_published(live := Version.find(bundle)):
        # A damaged version must not block its replacement.
        with contextlib.suppress(BicrclError, FileNotFoundError):
            replace_file(bundle / CARD, render_card(live), live.shelf)
            publish(live)
            shelve_all_but(live, read_index(bundle).history[-1:])
            log.warning("%s: a command was cut short; version %d is live", bundle, live.number)


def _leftovers(bundle: Path) -> list[Path]:
    """Drafts, and the shelves of versions that never got their manifest or have lost it."""
    shelves = [path for path in bundle.glob("versions/*") if path.name.isdecimal()]
    index = read_index(bundle)
    known = {*version_numbers(bundle), index.live, *index.history}
    drafts = [*bundle.glob(".draft")]
    for folder in (bundle, bundle / "versions", *(s for s in shelves if int(s.name) in known)):
        drafts += folder.glob(f".{'[0-9a-f]' * 8}.partial")
        drafts += folder.glob("*.draft") if folder in shelves else []
    return drafts + [shelf for shelf in shelves if int(shelf.name) not in known]


def _is_published(live: Version) -> bool:
    """Whether both ensembles name its steps, with those of at most one old version beside them."""
    newest = read_index(live.bundle).newest
    loaded = [v.number for v in live.siblings() if any(live.repository.glob(v.step("*")))]
    agree = published_entries(live).keys() == entries(live.name).keys()
    return agree and len(loaded) <= 2 and all(number <= newest for number in loaded)
