"""A lesson made ready to learn: its images read once, its test images settled, its risks named."""

from dataclasses import dataclass

from bicrcl.datasets import ImageSet
from bicrcl.errors import BicrclError
from bicrcl.evaluation import known_images
from bicrcl.holdout import hold_out
from bicrcl.metrics import Task
from bicrcl.names import check_names
from bicrcl.progress import log
from bicrcl.survey import Surveyed, survey, warn_of_copies, warn_of_oddities
from bicrcl.tasks import Lesson


@dataclass(frozen=True)
class Course:
    tasks: list[list[str]]
    train: Surveyed
    test: Surveyed  # may be empty


def prepare(lesson: Lesson, earlier: list[Task]) -> Course:
    """`earlier` is what the model had learnt before this lesson."""
    known = [name for task in earlier for name in task.new_classes]
    classes = list(dict.fromkeys([*known, *lesson.train.classes]))
    check_names(classes, f"{lesson.name}, with the classes already learnt")
    scored = ImageSet([], [])
    if lesson.test is not None:
        scored = known_images(lesson.test, classes, lesson.test_name)
    train, test = survey([lesson.train, scored], lesson.options.skip_unreadable)
    if lost := sorted(set(lesson.train.labels) - set(train.labels)):
        raise BicrclError(f"{lesson.name}: no image of {', '.join(lost)} can be read")
    warn_of_copies(train, test)
    groups = lesson.groups
    if lesson.holdout:
        related = [groups[source] for source in train.sources] if groups else []
        train, test = hold_out(train, lesson.holdout, lesson.seed, train.digests, related)
        log.info("Holding out %d images to score on", len(test))
    elif groups and (
        shared := {groups[s] for s in train.sources} & {groups[s] for s in test.sources}
    ):
        log.warning(
            "%d groups have both training and test images, which flatters the scores", len(shared)
        )
    if test and (lacking := sorted(set(classes) - set(test.labels))):
        log.warning(
            "%s: no test image, and so no score, for %s", lesson.test_name, ", ".join(lacking)
        )
    if not test:
        log.info("There are no test images. To score on some of these, pass --holdout 0.2")
    warn_of_oddities(train, lesson.tasks, earlier)
    log.info("Known classes: %s", ", ".join(known) or "none")
    for number, names in enumerate(lesson.tasks, len(earlier) + 1):
        new = ", ".join(name for name in names if name not in known) or "none"
        again = ", ".join(name for name in names if name in known) or "none"
        log.info(
            "Task %d, %d images. New: %s. Known: %s.", number, len(train.of(names)), new, again
        )
    return Course(lesson.tasks, train, test)
