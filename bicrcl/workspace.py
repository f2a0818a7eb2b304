"""A run's folder while it is being trained: one writer, and always a state to go on from.

`OUT/unfinished/` holds `plan.json`, the run as it was after the last whole task (`after-N/`),
and the journal of the task under way (`task-N/`). The run is finished once `OUT/run.json` exists.
"""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bicrcl.errors import BicrclError
from bicrcl.storage import RUN_FORMAT, RUN_MANIFEST, flush_tree, manifest, write_manifest

if TYPE_CHECKING:
    from bicrcl.journal import Journal
    from bicrcl.model import Model

UNFINISHED, PLAN = "unfinished", "plan.json"
MEND = "mend that, and go on with --resume"


def check_destination(out: Path, resume: bool) -> None:
    """Before the work starts."""
    if out.exists() and not out.is_dir():
        raise BicrclError(f"{out}: already exists; choose another output folder, or remove it")
    if (out / UNFINISHED).is_dir() or (out / RUN_MANIFEST).is_file():
        if resume:
            return
        if not (out / RUN_MANIFEST).is_file():
            raise BicrclError(
                f"{out}: already holds an unfinished run; go on with --resume, or remove it"
            )
    if out.exists() and any(out.iterdir()):
        raise BicrclError(f"{out}: already exists; choose another output folder, or remove it")


def begun_with(out: Path) -> dict[str, Any] | None:
    """The `config`, `options` and `from_run` of the call that began it, as far as they are kept."""
    if (out / RUN_MANIFEST).is_file():
        with manifest(out / RUN_MANIFEST, RUN_FORMAT) as run:
            return {"config": run["config"], "options": {}, "from_run": None}
    if (out / UNFINISHED / PLAN).is_file():
        with manifest(out / UNFINISHED / PLAN, RUN_FORMAT) as plan:
            return plan["call"]
    return None


@contextlib.contextmanager
def claimed(out: Path, resume: bool) -> Iterator[None]:
    """Be the only writer of `out`. If nothing comes of it, nothing is left."""
    existed = out.exists()
    with contextlib.ExitStack() as stack:
        try:
            out.mkdir(parents=True, exist_ok=True)
            stack.callback(os.close, descriptor := os.open(out, os.O_RDONLY))
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BicrclError(f"{out}: another bicrcl-train is writing to it") from None
        except OSError as error:
            raise BicrclError(f"{out}: cannot be written: {error.strerror}") from error
        check_destination(out, resume)
        try:
            yield
        except OSError as error:
            cause = error.strerror or error
            raise BicrclError(f"{out}: cannot be written: {cause}; {MEND}") from error
        finally:
            state = out / UNFINISHED
            if not any(state.glob("*-[0-9]*/[!.]*")):
                shutil.rmtree(state, ignore_errors=True)
            if not existed:
                with contextlib.suppress(OSError):
                    out.rmdir()


class Workspace:
    """With no `out`, nothing is saved. Of several processes, only one `writes`."""

    def __init__(self, out: Path | None, writes: bool) -> None:
        self.used, self.writes = out is not None, writes and out is not None
        self.out = out or Path()
        self.state = self.out / UNFINISHED

    @property
    def finished(self) -> bool:
        return self.used and (self.out / RUN_MANIFEST).is_file()

    def latest(self) -> Path | None:
        """The run as it was after its last whole task."""
        saved = self.state.glob("after-[0-9]*") if self.used else []
        last = max(saved, key=lambda path: int(path.name.removeprefix("after-")), default=None)
        return self.out if self.finished else last

    def journal(self, task: int) -> "Journal":
        from bicrcl.journal import Journal  # it needs PyTorch, which a refusal should not wait for

        return Journal(self.state / f"task-{task}" if self.used else None, self.writes)

    def begin(self, plan: dict[str, Any], call: dict[str, Any]) -> None:
        """`plan` holds all that the result depends on, so a resumed run must have the same."""
        path = self.state / PLAN
        if self.used and path.exists():
            with manifest(path, RUN_FORMAT) as begun:
                before = {"resize": "pillow"} | begun  # a plan from before that setting
                if changed := [key for key in plan if before.get(key) != plan[key]]:
                    raise BicrclError(
                        f"{self.out}: was begun with other {', '.join(changed)}; "
                        "resume with the same command and data, or remove it"
                    )
        elif self.writes:
            self.state.mkdir(exist_ok=True)
            write_manifest(path, {"format": RUN_FORMAT, **plan, "call": call})
        if self.writes:
            for draft in self.state.glob(".*.partial"):
                shutil.rmtree(draft, ignore_errors=True)

    def save_task(self, model: "Model", last: bool) -> None:
        if self.writes:
            try:
                model.save(saved := self.state / f"after-{len(model.tasks)}", report=last)
            except BicrclError as error:
                raise BicrclError(f"{error}; {MEND}") from error
            for folder in self.state.glob("*-[0-9]*"):
                if folder != saved:
                    shutil.rmtree(folder)

    def finish(self) -> None:
        """Give the last task's files their place, the manifest last. The state stays whole."""
        if self.writes:
            if not self.finished:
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
            shutil.rmtree(self.state, ignore_errors=True)
