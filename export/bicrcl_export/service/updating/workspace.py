"""The `--work` folder: the runs that updates made, of which it keeps those that a version needs."""

import contextlib
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

import filelock

from bicrcl.errors import BicrclError
from bicrcl.history.holdings import StoredRun, id_of
from bicrcl.runtime.provenance import run_of, stored_run
from bicrcl.runtime.verdicts import own_verdict
from bicrcl.runtime.versions import Version, live_version, read_index
from bicrcl.utils.progress import log
from bicrcl.utils.storage import keep_apart, numbered_paths, write_output_file
from bicrcl.utils.text import read_text
from bicrcl_export.bundle import releases
from bicrcl_export.bundle.admission import withdrawn_images
from bicrcl_export.bundle.locking import recover_if_possible

if TYPE_CHECKING:
    from bicrcl.run.run import Run

DATABASE = "review.sqlite"  # the review page's
FORGOTTEN = "forgotten.txt"
OWNER = ".bundle"  # it holds the path to the bundle whose runs are here
OUR_RUNS = re.compile(r"[0-9][0-9-]*")
OUR_DRAFTS = ".*.partial"


class Workspace:
    def __init__(self, bundle: Path, run: Path, work: Path, *inputs: object) -> None:
        """`run` is the user's, and is never changed. `work` must lie outside the `inputs`."""
        self.bundle, self.given, self.folder, self.runs = bundle, run, work, work / "runs"
        self.answers = work / "answers"  # a file for each version
        live_version(bundle)
        keep_apart(f"--work {work}", work, [bundle, run, *inputs])
        try:
            self._adopt()
        except OSError as error:
            raise BicrclError(f"--work {work}: cannot be written: {error.strerror}") from error
        recover_if_possible(bundle)

    @property
    def live(self) -> Version:
        return Version.find(self.bundle)

    def run_of(self, version: Version) -> StoredRun | None:
        return run_of(version, [self.given, *self._own_runs()])

    def runs_at_hand(self) -> list[StoredRun]:
        """The given one, those in this folder, and those that the versions were exported from."""
        found = [*map(stored_run, [self.given, *self._own_runs()])]
        found += map(self.run_of, self.live.siblings())
        return [*{run.folder.resolve(): run for run in found if run}.values()]

    def live_run(self) -> StoredRun:
        """The given run may have been deleted since the first update, but may not be a stranger."""
        run, given = self.run_of(live := self.live), stored_run(self.given)
        if given is None and (self.given.exists() or not (run and self._own_runs())):
            StoredRun(self.given)  # which says what is wrong with it
        if run is None or (given and given.tasks[0].id != run.tasks[0].id):
            raise BicrclError(
                f"{self.given}: is not the run of the live version, {live}, nor does it lead to "
                "that; set --run to the run that it was exported from"
            )
        return run

    def new_run(self) -> Path:
        """Named for the time, so that a name in a log or a backup means one run."""
        time = f"{datetime.now(UTC):%Y-%m-%d-%H%M%S}"
        return next(path for path in numbered_paths(self.runs, time, "") if not path.exists())

    def save(self, run: "Run", folder: Path) -> "Run":
        """Only runs that updates made share files, as the user may shred or overwrite any other."""
        run.save(folder, report=False, linking=self.runs)
        return run.stored_in(folder)

    def forgotten(self) -> set[str]:
        """The ids of the images that updates have forgotten, in hex. No run keeps those."""
        file = self.folder / FORGOTTEN
        return set(read_text(file).split()) if file.exists() else set()

    def keep_out(self, keys: Iterable[bytes], out: bool = True) -> None:
        """Add these images to the `forgotten` ones, or take them off that list."""
        named = {id_of(key).hex() for key in keys}
        with filelock.FileLock(self.folder / ".forgotten-lock"):  # the review page writes it too
            listed = self.forgotten()
            if (ids := listed | named if out else listed - named) != listed:
                content = "\n".join(sorted(ids)).encode()
                write_output_file(self.folder / FORGOTTEN, content, private=True)

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Be the only one to change its runs. What is half done or spare goes before and after."""
        try:
            lock = filelock.FileLock(self.folder / ".update-lock", timeout=0).acquire()
        except filelock.Timeout as error:
            raise BicrclError(
                f"{self.folder}: another update is using it; wait for that"
            ) from error
        with lock:
            self._tidy()
            try:
                yield
            finally:
                self._tidy()

    def discard_staged(self, chosen: Callable[[Version], bool]) -> None:
        """Of the versions that updates made in this folder, and that never went live."""
        numbers, states = [], releases.states(self.bundle)
        for version in self.live.siblings():
            made = version.sound_manifest and version.sound_manifest.provenance
            if states[version.number] == "staged" and made and made.by_update and chosen(version):
                ours = (self.bundle / str(made.run)).resolve().parent == self.runs.resolve()
                numbers += [version.number] * ours
        if numbers:
            releases.discard(self.bundle, numbers)

    def discard_withdrawn(self) -> None:
        """The earlier versions that hold images which have since been forgotten."""
        earlier = map(self.live.sibling, read_index(self.bundle).history)
        if numbers := [version.number for version in earlier if withdrawn_images(version)]:
            releases.discard(self.bundle, numbers)

    def _tidy(self) -> None:
        try:
            self.discard_staged(lambda version: own_verdict(version) is None)
            self._delete_spare_runs()
            needed = {str(version.number) for version in self.live.siblings()}
            for file in self.answers.glob("*"):
                if file.stem not in needed:
                    file.unlink()
        except (BicrclError, OSError) as error:
            log.warning("%s: spare runs and versions are left for later: %s", self.folder, error)

    def _own_runs(self) -> list[Path]:
        return sorted(path for path in self.runs.glob("*") if OUR_RUNS.fullmatch(path.name))

    def _delete_spare_runs(self) -> None:
        needed = {version: self.run_of(version) for version in self.live.siblings()}
        if (live := needed.get(self.live)) is None:  # then it cannot tell what else is needed
            return
        spared = {
            path.resolve() for path in (self.given, *(r.folder for r in needed.values() if r))
        }
        for folder in self._own_runs():
            run = stored_run(folder)
            if run and run.tasks[0].id == live.tasks[0].id and folder.resolve() not in spared:
                folder.rename(self.runs / f".{folder.name}.partial")  # so it goes in one step
        for draft in self.runs.glob(OUR_DRAFTS):
            shutil.rmtree(draft, ignore_errors=True)

    def _adopt(self) -> None:
        """One bundle's updates would delete another's runs, so a folder serves only one."""
        work, bundle = self.folder, self.bundle.resolve()
        if (work / OWNER).is_file():
            owner = (work / os.fsdecode((work / OWNER).read_bytes())).resolve()
            if owner == bundle:
                return
            if owner.exists():
                raise BicrclError(
                    f"--work {work}: holds the runs of {owner}; name a new folder for this bundle"
                )
        elif not (work / DATABASE).exists() and any(work.glob("[!.]*")):
            raise BicrclError(f"--work {work}: holds other files; name a new or empty folder")
        work.mkdir(0o700, parents=True, exist_ok=True)
        write_output_file(work / OWNER, os.fsencode(os.path.relpath(bundle, work.resolve())))
