"""A run's folder while it is being trained: one writer, and always a state to go on from.

`OUT/unfinished/` holds `plan.json`, the run as it was after the last whole task (`after-N/`), and
the checkpoint of the task under way (`task-N/`). The run is finished once `OUT/run.json` exists.
"""

import contextlib
import json
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bicrcl.errors import BicrclError
from bicrcl.migrations import upgraded_plan
from bicrcl.utils.blame import blaming
from bicrcl.utils.checksums import RUN_MANIFEST, manifest, read_run_manifest, write_manifest
from bicrcl.utils.progress import log
from bicrcl.utils.storage import flush_tree

if TYPE_CHECKING:
    from bicrcl.learning.checkpoint import TaskCheckpoint
    from bicrcl.run.job import Job
    from bicrcl.run.model import Model

UNFINISHED, PLAN, LOCK = "unfinished", "plan.json", "lock"
MEND = "mend that, and go on with --resume"


def check_destination(out: Path, resume: bool) -> None:
    """Before the work starts."""
    finished, begun = (out / RUN_MANIFEST).is_file(), (out / UNFINISHED).is_dir()
    if resume and (finished or begun):
        return
    if begun and not finished:
        raise BicrclError(
            f"{out}: already holds an unfinished run; go on with --resume, or remove it"
        )
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise BicrclError(f"{out}: already exists; choose another output folder, or remove it")


def begun_with(out: Path) -> dict[str, Any] | None:
    """`Job.call` of the job that began it, as far as that is kept."""
    if (out / RUN_MANIFEST).is_file():
        if not (run := read_run_manifest(out))["job"]:
            raise BicrclError(
                f"{out}: is a finished run that does not record the call that made it, so "
                "--resume cannot tell whether this is the same one; choose another output folder"
            )
        return {"config": run["config"], "options": {}, "from_run": None}
    if (out / UNFINISHED / PLAN).is_file():
        with manifest(out / UNFINISHED / PLAN) as stored:
            return upgraded_plan(stored, out / UNFINISHED)["call"]
    return None


class CheckpointManager:
    """All that resuming takes. With no `out`, nothing is saved. Only one process `writes`."""

    def __init__(self, out: Path | None, writes: bool) -> None:
        self.used, self.writes = out is not None, writes and out is not None
        self.out = out or Path()
        self.state = self.out / UNFINISHED

    @property
    def finished(self) -> bool:
        return self.used and (self.out / RUN_MANIFEST).is_file()

    @contextlib.contextmanager
    def claimed(self, resume: bool) -> Iterator[None]:
        """Be the only writer. If nothing comes of it, nothing is left."""
        import filelock  # it is slow to import

        if not self.writes or (self.finished and resume and not self.state.exists()):
            yield
            return
        existed, lock = self.out.exists(), filelock.FileLock(self.state / LOCK, timeout=0)
        check_destination(self.out, resume)
        with blaming(unwritable := f"{self.out}: cannot be written"):
            self.state.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except filelock.Timeout:
                raise BicrclError(f"{self.out}: another bicrcl-train is writing to it") from None
        try:
            with blaming(unwritable, advice=MEND):
                yield
        finally:
            lock.release()
            if self.finished or not any(self.state.glob("*-[0-9]*/[!.]*")):
                shutil.rmtree(self.state, ignore_errors=True)
            if not existed:
                with contextlib.suppress(OSError):
                    self.out.rmdir()

    def latest(self) -> Path | None:
        """The run as it was after its last whole task."""
        saved = self.state.glob("after-[0-9]*") if self.used else []
        last = max(saved, key=lambda path: int(path.name.removeprefix("after-")), default=None)
        return self.out if self.finished else last

    def checkpoint(self, task: int) -> "TaskCheckpoint":
        from bicrcl.learning.checkpoint import TaskCheckpoint  # a refusal should not wait for it

        return TaskCheckpoint(self.state / f"task-{task}" if self.used else None, self.writes)

    def tasks_before(self, job: "Job") -> int:
        """Those that were learnt before the job."""
        if self.finished:
            run = read_run_manifest(self.out)
            return len(run["tasks"]) - len(run["job"]["tasks"])
        return job.tasks_before

    def check(self, job: dict[str, Any]) -> None:
        """Refuse to go on if a part of this job differs from that of the one on record."""
        if self.finished:
            run = read_run_manifest(self.out)
            known = run["config"] | {"backbone": run["backbone_sha256"]} | run["job"]
            problem = "is a finished run with other {}; choose another output folder"
        elif self.used and (self.state / PLAN).exists():
            with manifest(self.state / PLAN) as plan:
                known = plan
            problem = "was begun with other {}; resume with the same command and data, or remove it"
        else:
            return
        job = json.loads(json.dumps(job))
        changed = [key for key in job if known.get(key, job[key]) != job[key]]
        if changed := [*dict.fromkeys(key.removeprefix("training ") for key in changed)]:
            raise BicrclError(f"{self.out}: {problem.format(', '.join(changed))}")

    def begin(self, job: "Job", digest: dict[str, Any], resume: bool) -> None:
        self.check(digest)
        if self.writes and not (self.state / PLAN).exists():
            if resume:
                log.info("%s: holds nothing to resume, so this starts afresh", self.out)
            write_manifest(self.state / PLAN, digest | {"call": job.call})

    def save(self, model: "Model", done: dict[str, Any] | None) -> None:
        """`done` is the job's digest, once this is the last that the job will save."""
        model.run = replace(model.run, job=done)
        if self.writes:
            try:
                model.save(saved := self.state / f"after-{len(model.tasks)}", report=bool(done))
            except BicrclError as error:
                raise BicrclError(f"{error}; {MEND}") from error
            for folder in self.state.glob("*-[0-9]*"):
                if folder != saved and not folder.name.startswith("."):
                    shutil.rmtree(folder)

    def finish(self) -> None:
        """Give the last task's files their place, the manifest last. The state stays whole."""
        if self.writes and not self.finished:
            saved = self.latest()
            assert saved is not None
            for file in sorted(saved.iterdir(), key=lambda file: file.name == RUN_MANIFEST):
                (draft := self.state / ".file").unlink(missing_ok=True)
                try:
                    draft.hardlink_to(file)
                except OSError:  # not every file system has links
                    shutil.copyfile(file, draft)
                flush_tree(draft)
                draft.replace(self.out / file.name)
            flush_tree(self.out)
