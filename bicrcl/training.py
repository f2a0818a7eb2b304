"""One call of `bicrcl.train`: a lesson learnt task by task, and saved as it goes."""

import contextlib
import hashlib
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from bicrcl.config import Config
from bicrcl.course import Course, prepare
from bicrcl.errors import BicrclError, Diverged
from bicrcl.model import Model
from bicrcl.progress import log
from bicrcl.relabelling import Changes, history
from bicrcl.storage import RUN_MANIFEST, read_json
from bicrcl.survey import describe
from bicrcl.tasks import Lesson
from bicrcl.team import Team, joined
from bicrcl.workspace import PLAN, Workspace, claimed


def train_lesson(
    lesson: Lesson,
    changes: Changes,
    config: Config,
    out: Path | None,
    base: Path | None,
    device: str,
    resume: bool,
) -> Model:
    """`base` is the run to build on, once its labels have had their `changes`."""
    with joined(device) as team, contextlib.ExitStack() as stack:
        if out is not None and team.leads:
            stack.enter_context(claimed(out, resume))
        team.wait()
        space = Workspace(out, team.leads)
        if saved := space.latest():
            model = Model.open(saved, device, backbone=config.backbone)
        elif base is None:
            model = Model(config, device)
        else:
            model = Model.open(base, device, config=config)
            model.apply(changes)
        learners = model.learners
        learners.team = team
        stack.callback(setattr, learners, "team", Team())
        origin = {} if base is None else read_json(base / RUN_MANIFEST)
        before = len(origin.get("tasks", []))
        course, done = prepare(lesson, learners.tasks[:before]), len(learners.tasks) - before
        plan = _plan(course, lesson, config, model)
        plan |= {"--from": origin.get("checksum"), "--rename or --retire": changes or None}
        state = [plan, done, sorted(space.journal(before + done + 1).found)]
        if not team.agree(hashlib.sha256(json.dumps(state).encode()).hexdigest()):
            raise BicrclError("the processes see different data or settings, or do not share --out")
        if space.finished:
            _check_finished(model, course, changes, config, out)
            done = len(course.tasks)
        else:
            if resume and not (space.state / PLAN).exists():
                log.info("%s: holds nothing to resume, so this starts afresh", out)
            call = {"config": asdict(config), "options": lesson.options.as_json()}
            space.begin(
                plan, call | {"from_run": base and str(base.absolute()), "changes": changes}
            )
        if resume:
            log.info("Resuming with %d of %d tasks done", done, len(course.tasks))
        for number, classes in enumerate(course.tasks[done:], before + done + 1):
            journal = space.journal(number)
            team.wait()  # until all have seen what is on record
            try:
                model.learn_task(course, classes, journal)
            except Diverged:
                journal.discard()
                raise
            team.wait()  # until all have read it
            space.save_task(model, last=classes is course.tasks[-1])
        space.finish()
        team.wait()
        return model


def _plan(course: Course, lesson: Lesson, config: Config, model: Model) -> dict[str, Any]:
    """The data and settings that the result depends on. It names no image."""
    digest = hashlib.sha256()
    for part in (course.train, course.test):
        digest.update(part.facts.tobytes())
        digest.update("\n".join(part.labels).encode())
    plan = {
        "images": digest.hexdigest(),
        "tasks": course.tasks,
        "--frame": lesson.options.frame,
        **asdict(config),
        "backbone": model.backbone_sha256,
    }
    return json.loads(json.dumps(plan))


def _check_finished(
    model: Model, course: Course, changes: Changes, config: Config, out: object
) -> None:
    """A scheduler may run a job again that had just ended. That is no error if it is the same."""
    learnt = {pair for task in model.learners.tasks for pair in task.fingerprints.items()}
    given = describe(course.train, course.train.classes)[1].items()
    settled = {
        "backbone",
        *(k for k, v in asdict(config).items() if v in ("auto", "all", "two-thirds")),
    }
    same = all(getattr(model.config, k) == v for k, v in asdict(config).items() if k not in settled)
    if not same or not given <= learnt or changes not in [{}, *history(model.tasks)]:
        raise BicrclError(
            f"{out}: is a finished run with other data or settings; choose another output folder"
        )
