"""Files that prove themselves whole: checksums, and the manifests of runs and bundles."""

import hashlib
import json
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from bicrcl.errors import BicrclError
from bicrcl.migrations import FORMAT, upgraded_run
from bicrcl.utils.blame import blaming
from bicrcl.utils.storage import read_json, replace_file
from bicrcl.utils.validation import Invalid

RUN_MANIFEST, BUNDLE_MANIFEST = "run.json", "bundle.json"
DAMAGED = "damaged or edited, as its checksum differs; restore it from a copy"


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def verify_file(path: Path, expected: str) -> None:
    with suppress(OSError):
        if checksum(path) == expected:
            return
    read_verified(path, expected)


def read_verified(path: Path, expected: str) -> bytes:
    """Text may have either kind of line end: git's `autocrlf` changes them, and no meaning."""
    with blaming(f"{path}: is missing or unreadable"):
        forms = [content := path.read_bytes()]
    if path.suffix in (".py", ".json"):
        forms += [unix := content.replace(b"\r\n", b"\n"), unix.replace(b"\n", b"\r\n")]
    if any(hashlib.sha256(form).hexdigest() == expected for form in forms):
        return content
    if content.startswith(b"version https://git-lfs"):
        raise BicrclError(f"{path}: is only a Git LFS pointer; `git lfs pull` fetches the file")
    raise BicrclError(f"{path}: {DAMAGED}")


def with_checksum(content: bytes) -> bytes:
    return hashlib.sha256(content).digest() + content


def without_checksum(data: bytes) -> bytes:
    if with_checksum(content := data[32:]) != data:
        raise ValueError(DAMAGED)
    return content


def write_manifest(path: Path, content: dict[str, Any]) -> None:
    """JSON that carries its format and its own checksum, replaced in one step."""
    content = json.loads(json.dumps({"format": FORMAT} | content, allow_nan=False))
    text = json.dumps(content | {"checksum": _content_checksum(content)}, indent=2) + "\n"
    replace_file(path, text.encode(), path.parent)


@contextmanager
def manifest(path: Path) -> Iterator[dict[str, Any]]:
    """Yield a run's or bundle's description. A field that the block misses counts as damage."""
    content = read_json(path)
    if content.get("format") not in range(1, FORMAT + 1):
        raise BicrclError(
            f"{path}: has format {content.get('format')!r}, but this release reads formats "
            f"1 to {FORMAT}; if a newer release wrote it, upgrade bicrcl"
        )
    if content.get("checksum") != _content_checksum(content):
        raise BicrclError(f"{path}: {DAMAGED}")
    try:
        yield content
    except (KeyError, TypeError, Invalid) as error:
        raise BicrclError(
            f"{path.parent}: damaged; a field is missing or wrong: {error}"
        ) from error


def read_run_manifest(run: Path) -> dict[str, Any]:
    if not (run / RUN_MANIFEST).is_file():
        raise BicrclError(
            f"{run}: not a run, as it holds no {RUN_MANIFEST}; bicrcl-train makes one"
        )
    with manifest(run / RUN_MANIFEST) as content:
        if lacking := {"classes", "config", "backbone_sha256", "tasks"} - content.keys():
            raise KeyError(min(lacking))
        return upgraded_run(content)


def _content_checksum(content: dict[str, Any]) -> str:
    """Of the meaning, so that a tool which changes the line ends does no harm."""
    rest = {key: value for key, value in content.items() if key != "checksum"}
    return hashlib.sha256(json.dumps(rest, sort_keys=True).encode()).hexdigest()


class _UnnamedCopy:
    """It has no name in any folder, so the system frees it even if the process is killed."""

    def __init__(self, path: Path) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        shutil.copyfile(path, self)

    def __fspath__(self) -> str:
        return f"/proc/self/fd/{self._file.fileno()}"


def snapshot(path: Path, sha256: str) -> os.PathLike[str] | bytes:
    """On disk where that can be, as ONNX Runtime holds on to bytes beside its own weights.

    Keeping `path` itself open would not do: `cp` writes over a file in place.
    """
    with suppress(OSError):  # not Linux, or no room in the temporary folder
        if checksum(Path(copy := _UnnamedCopy(path))) == sha256:
            return copy
    return read_verified(path, sha256)
