"""A bundle's layout on disk. docs/formats.md draws it."""

import re
from collections.abc import Container
from dataclasses import asdict, dataclass
from functools import lru_cache
from pathlib import Path

from bicrcl.errors import BicrclError
from bicrcl.migrations import upgraded_version
from bicrcl.runtime.backends import builder_of
from bicrcl.runtime.manifest import Index, Manifest
from bicrcl.utils.checksums import BUNDLE_MANIFEST, manifest, verify_file, write_manifest
from bicrcl.utils.validation import PathLike, local, validated

GRAPH_FILE = "model.onnx"


def split_version(path: PathLike) -> tuple[Path, int | None]:
    """`BUNDLE@3` → the folder and 3. A folder that really has such a name is taken as it is."""
    path = Path(local(path))
    named = re.fullmatch(r"(.+)@([0-9]{1,9})", str(path))
    return (Path(named[1]), int(named[2])) if named and not path.exists() else (path, None)


def read_index(bundle: Path) -> Index:
    if not (bundle / BUNDLE_MANIFEST).is_file():
        raise BicrclError(f"{bundle}: not a bundle; bicrcl-export makes one from a run")
    with manifest(bundle / BUNDLE_MANIFEST) as content:
        return validated(Index, content)


@lru_cache(maxsize=32)
def _read_manifest(path: Path, stamp: object) -> Manifest:
    with manifest(path) as content:
        return validated(Manifest, upgraded_version(content))


def stamp(path: Path) -> tuple[int, ...] | None:
    """It changes whenever the file does."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_ctime_ns, status.st_size


def version_numbers(bundle: Path) -> list[int]:
    names = (path.stem for path in (bundle / "versions").glob("*.json"))
    return sorted(int(name) for name in names if name.isdecimal())


@dataclass(frozen=True)
class Version:
    """One version of a bundle. Its graphs and Python steps never change once written."""

    bundle: Path
    name: str
    number: int

    @classmethod
    def find(cls, path: PathLike) -> "Version":
        """The version that `BUNDLE@N` names, or else the live one."""
        bundle, number = split_version(path)
        index = read_index(bundle)
        if number is not None and number not in (numbers := version_numbers(bundle)):
            choices = ", ".join(map(str, numbers))
            raise BicrclError(f"{bundle}: has no version {number}; it has {choices}")
        return cls(bundle, index.name, index.live if number is None else number)

    def __str__(self) -> str:
        return f"{self.bundle}@{self.number}"

    def sibling(self, number: int) -> "Version":
        return Version(self.bundle, self.name, number)

    def siblings(self) -> list["Version"]:
        """Every version of its bundle, oldest first."""
        return [*map(self.sibling, version_numbers(self.bundle))]

    @property
    def repository(self) -> Path:
        return self.bundle / "triton"

    @property
    def shelf(self) -> Path:
        """Where its steps wait while Triton is not to load them."""
        return self.bundle / "versions" / str(self.number)

    @property
    def manifest_path(self) -> Path:
        return self.bundle / "versions" / f"{self.number}.json"

    @property
    def manifest(self) -> Manifest:
        return _read_manifest(self.manifest_path, stamp(self.manifest_path))

    @property
    def sound_manifest(self) -> Manifest | None:
        """None if it is damaged, which must not block the other versions."""
        try:
            return self.manifest
        except BicrclError:
            return None

    def save_manifest(self, manifest: Manifest) -> None:
        write_manifest(self.manifest_path, asdict(manifest))

    def step(self, step: str) -> str:
        """A Triton model's name. It holds the version, so that versions can never mix."""
        return f"{self.name}_{step}_v{self.number}"

    def folder(self, step: str) -> Path:
        served = self.repository / self.step(step)
        return served if served.exists() else self.shelf / self.step(step)

    def files(self, step: str) -> Path:
        return self.folder(step) / "1"

    def graph(self, step: str) -> Path:
        return self.files(step) / GRAPH_FILE

    def engine(self, step: str, builder: str) -> Path:
        """One that Triton cannot load stays outside its repository."""
        made = builder_of(builder)
        return (self.files(step) if made.platform else self.shelf) / made.file.format(step=step)

    def contents(self, manifest: Manifest) -> dict[str, bytes]:
        """The files that predict, by their paths in the bundle, to be written out elsewhere."""
        paths = [self.manifest_path]
        paths += [self.files(s) / name for s, names in manifest.sha256.items() for name in names]
        if built := manifest.engines:
            paths += [self.engine(step, built.builder) for step in built.sha256]
        try:
            return {path.relative_to(self.bundle).as_posix(): path.read_bytes() for path in paths}
        except OSError as error:
            raise BicrclError(f"{error.filename}: {error.strerror}") from error

    def verify(self, manifest: Manifest | None = None, but: Container[Path] = ()) -> None:
        """Compare every step's files with the checksums from their export."""
        for step, files in (manifest or self.manifest).sha256.items():
            for name, expected in files.items():
                if (path := self.files(step) / name) not in but:
                    verify_file(path, expected)


def live_version(bundle: Path) -> Version:
    """For a command that adds or follows versions, and so takes no `BUNDLE@N`."""
    if (live := Version.find(bundle)).bundle != bundle:
        raise BicrclError(f"{bundle}: this goes on from the live version, so name {live.bundle}")
    return live
