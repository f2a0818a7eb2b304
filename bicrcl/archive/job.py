"""One call of `bicrcl-predict --out`: from paths to parts, and from those to a summary."""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

from bicrcl.archive.backlog import Backlog, scratch_database
from bicrcl.archive.cluster import Cluster
from bicrcl.archive.labeller import Labeller
from bicrcl.archive.options import ArchiveOptions
from bicrcl.archive.parts import begun_with, open_parts
from bicrcl.archive.rows import Rows, Settings
from bicrcl.archive.series import grouped_rows
from bicrcl.archive.sources import files_in
from bicrcl.data.grouping import ListedGroups
from bicrcl.decisions.answers import with_frame
from bicrcl.decisions.drift import Sums
from bicrcl.decisions.groups import group_predictions
from bicrcl.errors import BicrclError
from bicrcl.runtime.bundle import Bundle
from bicrcl.runtime.pictures import report_passed_over
from bicrcl.runtime.predictor import LocalPredictor
from bicrcl.runtime.versions import Version, split_version
from bicrcl.utils.checksums import BUNDLE_MANIFEST
from bicrcl.utils.formatting import for_terminal
from bicrcl.utils.progress import log, progress_bar
from bicrcl.utils.validation import PathLike

MOST_WARNINGS = 20  # about single files; the rows have every cause


def model_to_go_on_with(path: PathLike, folder: Path) -> PathLike:
    """A bundle stands for the version that began the job, whichever is live by now."""
    (bundle, number), begun = split_version(path), begun_with(folder)
    if begun and number is None and (bundle / BUNDLE_MANIFEST).is_file():
        live = Version.find(path)
        for version in [live, *live.siblings()]:
            if (manifest := version.sound_manifest) and manifest.digest == begun[0].model:
                if version != live:
                    log.info("Going on with %s, which began this job", version)
                return str(version)
    return path


class Archive:
    """A folder of rows, and the model that answers for it. Made by `bicrcl.label_archive`."""

    def __init__(self, model: Any, folder: Path, asked: ArchiveOptions) -> None:
        if not isinstance(model, LocalPredictor):
            raise BicrclError("--out needs a run or a bundle; a server could change its model")
        if model.checksum is None:
            raise BicrclError(
                "rows name their model by its checksum: save the run, and give its path"
            )
        if asked.ray is not None and not isinstance(model, Bundle):
            raise BicrclError("--ray needs a bundle; bicrcl-export makes one from a run")
        asked.check_groups()
        self.model, self.folder, self._asked = model, folder, asked
        self._rule = asked.rule(model.answer([], []), asked.aggregate, asked.group_by is not None)
        screening = self._rule.blank.screening
        referral = (screening.positive, screening.threshold) if screening else (None, None)
        self._settings = Settings(model.checksum, asked.frame, asked.group_by, *referral)
        self.unread_folders = self._not_images = self._warnings = 0

    def label(
        self, paths: Iterable[str], device: str = "auto", column: ListedGroups | None = None
    ) -> "Archive":
        """Give a row to each of these images that has none yet. `device` is for Ray's workers."""
        if pattern := None if column else self._settings.pattern:
            pattern.check(file.path for file in files_in(paths, self._unreadable))
        with ExitStack() as stack:
            parts = self._parts = stack.enter_context(open_parts(self.folder, self._settings))
            parts.regroup(column)
            workers = stack.enter_context(closing(self._workers(parts.base, device)))
            if again := parts.take_back(failures=bool(self._asked.retry)):
                log.info("%d files have changed or failed, and get new rows", len(again))
            if parts.base != str(Path.cwd()):  # a relative path must mean one file in every row
                paths = (str(Path(path).absolute()) for path in paths)
                again = [str(Path(parts.base, path)) for path in again]
            backlog = Backlog(stack.enter_context(scratch_database()), parts.base, parts.files())
            if backlog.done:
                log.info("%s: going on after %d files", self.folder, backlog.done)
            backlog.add(parts.lacking_frames())
            stack.enter_context(backlog.filling(files_in(chain(again, paths), self._unreadable)))
            with progress_bar("labelling", None, "image") as bar:
                bar.smoothing = 0.05  # rows come in bursts
                rounds = backlog.rounds(workers.largest_chunk, workers.count)
                for rows in chain.from_iterable(map(workers.stream, rounds)):
                    backlog.returned(rows.rest)
                    parts.add(rows.grouped(column or pattern, parts.base))
                    self._report(rows)
                    bar.total = backlog.length if backlog.complete else None
                    bar.update(rows.files)
        if pattern:
            files = (
                f for part in parts.paths() for f in parts.read(part, ["path"]).paths(parts.base)
            )
            pattern.check_spread(files, self.model.classes)
        if self._not_images:
            log.warning("passed over %d files that are not images", self._not_images)
        report_passed_over(self.summary["passed_over"])
        if not self.summary["images"] + self.summary["failed"]:
            raise BicrclError("there are no images among these files")
        return self

    @cached_property
    def summary(self) -> dict[str, Any]:
        """Of all the folder's rows, whichever call wrote them, as `--summary` prints it."""
        sums, passed_over = Sums(), 0
        for path in self._parts.paths():
            rows = self._parts.read(path, [])
            sums, passed_over = sums + rows.sums, passed_over + len(rows.passed_over)
        return self.model.summary_of(sums, self._rule.blank, passed_over)

    def groups(self) -> Iterator[dict[str, Any]]:
        """One answer for each group in the folder, by name, as `--group-by` prints."""
        if self._asked.group_by is None:
            raise BicrclError("this job has no groups; give it group_by")
        grouped, rule = 0, self._rule
        for name, batch in grouped_rows(self._parts, rule.blank):
            grouped += len(batch.images)
            names = [name] * len(batch.images)
            yield from group_predictions(batch, names, rule.pooling, rule.positive)
        if rest := self.summary["images"] + self.summary["failed"] - grouped:
            log.warning("%d images are in no group; their rows have no `group`", rest)

    def _workers(self, base: str, device: str) -> Labeller | Cluster:
        asked, model = self._asked, self.model
        arguments = self._settings, base, asked.timeout, asked.batch_size
        if asked.ray is None:
            return Labeller(model, *arguments)
        assert isinstance(model, Bundle)
        return Cluster(asked.ray, model, device, arguments)

    def _report(self, rows: Rows) -> None:
        self._not_images += rows.not_images
        failed = (f"{with_frame(r['path'], r.get('frame'))}: {r['error']}" for r in rows.failures())
        for warning in [*failed, *rows.warnings]:
            self._warnings += 1
            if self._warnings <= MOST_WARNINGS:
                log.warning("%s", for_terminal(warning))
            elif self._warnings == MOST_WARNINGS + 1:
                log.warning(
                    "no more files are named here; each failed one has its cause in its row"
                )

    def _unreadable(self, error: OSError) -> None:
        self.unread_folders += 1
        log.warning("%s: %s", for_terminal(os.fsdecode(error.filename or "")), error.strerror)
