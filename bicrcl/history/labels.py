"""Which classes to rename, combine or retire, and what that does to a run's history."""

from collections import Counter
from collections.abc import Mapping, Sequence

from bicrcl.errors import BicrclError, suggestion
from bicrcl.history.records import TaskRecord
from bicrcl.utils.names import check_names, composed
from bicrcl.utils.validation import Names, Renames

# Each old name's new one, or None if it is retired. All apply at once, so two names can swap.
Changes = dict[str, str | None]


def plan_changes(classes: list[str], rename: Renames | None, retire: Names | None) -> Changes:
    """`rename` maps old names to new ones, or lists them as OLD=NEW."""
    if isinstance(rename, Mapping):
        pairs = [(composed(str(old)), composed(str(new))) for old, new in rename.items()]
    else:
        pairs = [_split(composed(text), classes) for text in _several(rename)]
    changes: Changes = {}
    for old, new in [*pairs, *((composed(name), None) for name in _several(retire))]:
        flag = "--retire" if new is None else "--rename"
        if old not in classes:
            raise BicrclError(f"{flag}: the run has no class {old!r}; {suggestion(old, classes)}")
        if old in changes:
            raise BicrclError(f"{flag}: {old!r} is named more than once")
        if new is not None and new.strip() in ("", old):
            raise BicrclError(f"{flag}: {old!r} needs a new name")
        changes[old] = new and new.strip()
    remaining = [new for name in classes if (new := changes.get(name, name)) is not None]
    if not remaining:
        raise BicrclError("--retire would leave no class; train a new run instead")
    check_names(remaining, "--rename", known=[name for name in classes if name in remaining])
    return changes


def rewrite_history(tasks: list[TaskRecord], changes: Changes) -> None:
    """A combined class keeps the place of the part that has kept its name, or else of the first."""
    classes = [name for task in tasks for name in task.new_classes]
    placed = {None, *(name for name in classes if name not in changes)}
    for task in tasks:
        kept = []
        for name in task.new_classes:
            if (new := changes.get(name, name)) and (name not in changes or new not in placed):
                kept.append(new)
                placed.add(new)
        task.new_classes = kept
        task.images, task.negatives = (_renamed(x, changes) for x in (task.images, task.negatives))
        after = Counter(changes.get(name, name) for name in classes)  # a combined one has no curve
        curves = ((changes.get(name, name), curve) for name, curve in task.curve.items())
        task.curve = {new: curve for new, curve in curves if new and after[new] == 1}
    tasks[-1].relabelled.append(changes)
    for at in range(len(tasks)):
        drop_fingerprint(tasks[at:], None)


def _renamed(counts: dict[str, int], changes: Changes) -> dict[str, int]:
    renamed = Counter[str]()
    for name, count in counts.items():
        if new := changes.get(name, name):
            renamed[new] += count
    return dict(renamed)


def whole_classes(tasks: Sequence[TaskRecord]) -> dict[str, str]:
    """By the fingerprint of all its files in a task: a class's present name."""
    return {
        fingerprint: now
        for at, task in enumerate(tasks)
        for name, fingerprint in task.fingerprints.items()
        if (now := follow(name, label_changes(tasks[at:])))
    }


def drop_fingerprint(tasks: Sequence[TaskRecord], now: str | None) -> None:
    """From the first of these: that of the class which is `now` called so, or of retired ones."""
    task, since = tasks[0], label_changes(tasks)
    task.fingerprints = {k: v for k, v in task.fingerprints.items() if follow(k, since) != now}


def label_changes(tasks: Sequence[TaskRecord]) -> list[Changes]:
    return [changes for task in tasks for changes in task.relabelled]


def follow(name: str, steps: Sequence[Changes]) -> str | None:
    """What a class is called after these changes, or None if it was retired."""
    for changes in steps:
        if (new := changes.get(name, name)) is None:
            return None
        name = new
    return name


def _several(names: Names | None) -> list[str]:
    return [names] if isinstance(names, str) else [*map(str, names or ())]


def _split(text: str, classes: list[str]) -> tuple[str, str]:
    """Either name may hold an = of its own."""
    cuts = [(text[:at].strip(), text[at + 1 :]) for at, sign in enumerate(text) if sign == "="]
    if not cuts:
        raise BicrclError(f"--rename takes OLD=NEW, not {text!r}")
    if len(known := [cut for cut in cuts if cut[0] in classes]) > 1:
        raise BicrclError(
            f"--rename {text!r} could mean {known[0][0]!r} or {known[1][0]!r}; "
            "in Python, pass rename={OLD: NEW}"
        )
    return (known or cuts)[0]
