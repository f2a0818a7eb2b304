"""How two histories are related: the tasks that they share, and what one did since the other."""

import copy
import hashlib
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from bicrcl.history.accuracy import clear_scores
from bicrcl.history.labels import follow, label_changes
from bicrcl.history.records import Contradiction, TaskRecord, image_counts


def joined_history(runs: Sequence[Sequence[TaskRecord]]) -> list[TaskRecord]:
    """Every task once, in the order of their ids. All the runs have changed their labels alike."""
    records: dict[str, TaskRecord] = {}
    for tasks in runs:
        for task in tasks:
            records.setdefault(task.id, copy.deepcopy(task))
    shared = set.intersection(*({task.id for task in tasks} for tasks in runs))
    placed: set[str] = set()
    for identity, task in sorted(records.items()):
        task.new_classes = [name for name in task.new_classes if name not in placed]
        placed |= set(task.new_classes)
        task.evaluation, task.relabelled = None, task.relabelled * (identity in shared)
    tasks = [records[identity] for identity in sorted(records)]
    tasks[-1].relabelled += label_changes(runs[0])[len(label_changes(tasks)) :]
    tasks[-1].merged_runs = len(runs)
    # Each site's scores are of its own model, and for its own order of classes.
    clear_scores(tasks, keep_last=False)
    return tasks


def tag_of(*facts: object) -> str:
    """A task's tag. The `facts` must be ones that its bundle states anyway."""
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def name_task(tasks: Sequence[TaskRecord], sums: bytes) -> None:
    """Give the last its tag and its id. Neither is of its images' hashes, which it may forget."""
    *earlier, last = tasks
    last.tag = tag_of([task.tag for task in earlier], last.images, last.ridge, last.losses)
    digest = tag_of([task.id for task in earlier], last.images, hashlib.sha256(sums).digest())
    last.id = f"{len(tasks):06}-{digest}"


def run_digest(tasks: Sequence[TaskRecord]) -> str:
    """It is the same for a run and for every export of it."""
    return tag_of(*((t.tag, t.images, t.ridge, t.relabelled, t.forgotten_places) for t in tasks))


class Classifier(Protocol):
    """A run, a version of a bundle, or a server, which does not tell its tasks."""

    @property
    def classes(self) -> list[str]: ...

    @property
    def tasks(self) -> list[TaskRecord]: ...


def successors(old: Classifier, new: Classifier) -> dict[str, str | None]:
    """What `new` calls each class of `old`, or None if it was retired or wholly forgotten."""
    earlier, steps = label_changes(old.tasks), label_changes(new.tasks)
    # Where `new` did not go on from `old`, a name that both know is taken as one class.
    descends = bool(old.tasks) and steps[: len(earlier)] == earlier
    steps = steps[len(earlier) :] if descends else steps
    names = {name: follow(name, steps) for name in old.classes}
    for name, now in names.items():
        if name in new.classes and (now is None or not descends):
            names[name] = name
        elif now not in new.classes and _was_forgotten(name, old.tasks, new.tasks):
            names[name] = None
    return names


def _was_forgotten(name: str, old: Sequence[TaskRecord], new: Sequence[TaskRecord]) -> bool:
    """Whether each task that had the class has since lost that many images."""
    forgotten = {task.tag: task.forgotten for task in new}
    having = [task for task in old if task.images.get(name)]
    return bool(having) and all(
        forgotten.get(task.tag, 0) - task.forgotten >= task.images[name] for task in having
    )


def lost_classes(old: Classifier, new: Classifier) -> list[str]:
    """The classes of `old` that `new` lacks, and that were not retired, renamed or forgotten.

    `new` may be the earlier of the two, and know a class by its name from before a renaming.
    """
    known = {None, *new.classes}
    renamed = set(successors(new, old).values())
    return [n for n, now in successors(old, new).items() if now not in known and n not in renamed]


def still_held(forgetter: Sequence[TaskRecord], other: Sequence[TaskRecord]) -> int:
    """How many of the images that `forgetter` has forgotten are in the sums of `other`."""
    theirs = {task.tag: {*task.forgotten_places} for task in other}
    return sum(len({*t.forgotten_places} - theirs[t.tag]) for t in forgetter if t.tag in theirs)


class News(NamedTuple):
    learnt: dict[str, int]  # images of each class
    forgot: int


def news(old: Sequence[TaskRecord], new: Sequence[TaskRecord]) -> News:
    learnt = Counter[str]()
    for task in _only_in(new, old):  # a finding may have been labelled, and only as absent
        learnt.update(+Counter(task.images) if task.added_images is None else task.images)
    return News(dict(learnt), still_held(new, old))


def lacking_images(old: Sequence[TaskRecord], new: Sequence[TaskRecord]) -> int:
    """How many images `old` has from tasks that `new` never learnt, by their histories alone.

    A run that began afresh may have learnt the same images, so then only the counts can tell.
    """
    if len(_only_in(old, new)) < len(old):
        return sum(_fewest_labelled(task) for task in _only_in(old, new))
    return (Counter(image_counts(old)) - Counter(image_counts(new))).total()


def contradictions(old: Sequence[TaskRecord], new: Sequence[TaskRecord]) -> list[Contradiction]:
    """Those that `new` has learnt since `old`, and of whose images it still holds over half.

    Where the history of `old` is not known, only the newest task counts.
    """
    added = _only_in(new, old) if old else new[-1:]
    return [
        found
        for at, task in enumerate(new)
        for found in task.contradicted * (task in added)
        if 2 * task.images.get(follow(found.label, label_changes(new[at:])) or "", 0) > found.images
    ]


def _fewest_labelled(task: TaskRecord) -> int:
    """A task of findings may label images that it does not add."""
    return max([task.size, *(Counter(task.images) + Counter(task.negatives)).values()])


def _only_in(ours: Sequence[TaskRecord], theirs: Sequence[TaskRecord]) -> list[TaskRecord]:
    tags = {task.tag for task in theirs}
    return [task for task in ours if task.tag not in tags]
