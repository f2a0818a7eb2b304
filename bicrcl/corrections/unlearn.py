"""Take images out of the sums, and solve the heads as if they had never come."""

from collections import Counter
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from bicrcl.config import Config
from bicrcl.corrections.learnt_rows import LearntRows, are_in, learnt_rows
from bicrcl.corrections.relabel import move_classes
from bicrcl.data.imageset import ImageSet
from bicrcl.data.receipts import ANY_LABEL
from bicrcl.errors import BicrclError, listing
from bicrcl.history.holdings import Place
from bicrcl.history.labels import follow, label_changes
from bicrcl.history.records import image_counts
from bicrcl.learning.features import FeatureExtractor
from bicrcl.learning.ledger import find, look_up, pages
from bicrcl.learning.ridge import feeds, refit
from bicrcl.learning.rows import Rows
from bicrcl.learning.state import RunState
from bicrcl.learning.statistics import Statistics, unpacked
from bicrcl.nn.network import Network
from bicrcl.utils.progress import log

UNPROVEN = (
    "--forget: nothing was changed. These images were learnt in format 3, which did not keep what "
    "they added, and what they give here cannot be shown to be the same. Go back to a run from "
    "before their task, and learn that again without them. Or, on the kind of machine that learnt "
    "them, give --forget all the images of their class, and learn the others again as DATA:"
)


def forget(
    network: Network,
    state: RunState,
    images: ImageSet,
    spares: Iterable[FeatureExtractor],
    config: Config,
) -> None:
    """`spares` compute, each in its own precision, the rows that the ledger has not sealed."""
    found, causes = find(state, images)
    if problems := _problems(state, images, causes):
        raise BicrclError(f"--forget: nothing was changed, because{listing(problems, 1000)}")
    known, before = pages(state), state.classes
    sealed = {place: at for place, at in found.items() if known[place[0]].is_sealed}
    sums = unpacked(state.statistics, network.device)
    _subtract(learnt_rows(network.heads, state, sealed, images), sums, state, config)
    if unsealed := {place: at for place, at in found.items() if place not in sealed}:
        tries = ([*learnt_rows(network.heads, state, unsealed, images, one)] for one in spares)
        parts = next((parts for parts in tries if _are_proven(parts, sums, config)), None)
        if parts is None:
            raise BicrclError(
                UNPROVEN + listing([str(images.samples[at]) for at in unsealed.values()])
            )
        _subtract(parts, sums, state, config)
    # An image that was also learnt in a class that is now retired leaves no entry there either.
    retired = (p for learnt in look_up(state, images.samples) for p in learnt if not learnt[p])
    _strike_out(state, [*found, *dict.fromkeys(retired)])
    if not state.classes:
        raise BicrclError("--forget would leave no image; train a new run instead")
    places = [state.classes.index(name) if name in state.classes else -1 for name in before]
    merge = move_classes(network, state, places).double()
    for learnt in sums.values():
        learnt.regroup(merge)
    refit(network, state, sums, config)
    log.info("Forgot %d images", len(found))
    if gone := [name for name in before if name not in state.classes]:
        log.warning("no image is left of %s, which the model no longer knows", ", ".join(gone))


def _problems(state: RunState, images: ImageSet, causes: dict[int, str]) -> list[str]:
    """Not every tile of a whole slide was learnt, nor a stack's blank frames. Some part must be."""
    problems, wholes = [], dict[object, bool]()
    for at, learnt in enumerate(look_up(state, images.samples)):
        sample = images.samples[at]
        whole = sample.slide or str(sample)
        wholes[whole] = wholes.get(whole, False) or bool(learnt)
        optional = sample.blank or (sample.slide and images.labels[at] == ANY_LABEL)
        if at in causes and (learnt or not optional):
            problems.append(f"{sample}: {causes[at]}")
            wholes[whole] = True
    unknown = "no part of it was learnt, at this scale, or it is forgotten already"
    return problems + [f"{whole}: {unknown}" for whole, known in wholes.items() if not known]


def _fed(
    parts: Iterable[LearntRows], sums: dict[str, Statistics], config: Config
) -> Iterator[tuple[int, str, Tensor, Rows]]:
    """Each part's task, with each of the sums that its rows went into."""
    for part in parts:
        for name, learner in feeds(config, part.hidden.shape[1] > 1, "radical" in sums):
            yield part.task, name, part.hidden[:, learner], part.rows


def _subtract(
    parts: Iterable[LearntRows], sums: dict[str, Statistics], state: RunState, config: Config
) -> None:
    increments: dict[str, Statistics] = {}
    for task, name, hidden, rows in _fed(parts, sums, config):
        sums[name].remove(hidden, rows.targets, rows.weights, rows.folds)
        if (key := f"{state.tasks[task].id}/{name}") in state.increments:
            if key not in increments:
                increments[key] = Statistics.unpack(state.increments[key], hidden.device)
            increments[key].remove(hidden, rows.targets, rows.weights, rows.folds)
    state.increments = {**state.increments, **{key: own.pack() for key, own in increments.items()}}


def _are_proven(parts: list[LearntRows], sums: dict[str, Statistics], config: Config) -> bool:
    fed = list(_fed(parts, sums, config))
    for name, learnt in sums.items():
        hidden, rows = zip(*((h, rows) for _, to, h, rows in fed if to == name), strict=True)
        joined = Rows._make(map(torch.cat, zip(*rows, strict=True)))
        if not are_in(learnt, torch.cat(hidden), joined, config.compact_sums):
            return False
    return True


def _strike_out(state: RunState, places: list[Place]) -> None:
    """From the ledger and from the tasks' records."""
    tasks, classes, known = state.tasks, state.classes, pages(state)
    for number in sorted({number for number, _ in places}):
        task, page, since = tasks[number], known[number], label_changes(tasks[number:])
        going = [at for own, at in places if own == number]
        state.ledger = {**state.ledger, task.id: page.without(going)._asdict()}
        # By their first places a bundle tells whether one version holds what another forgot.
        first = sorted(
            {*range(len(page.ids) + len(task.forgotten_places))} - {*task.forgotten_places}
        )
        task.forgotten_places = sorted([*task.forgotten_places, *(first[at] for at in going)])
        task.forgotten += len(going)
        for target, count in Counter(page.targets[going].tolist()).items():
            if target >= 0:
                task.images[name := classes[target]] -= count
                task.curve.pop(name, None)
                others = task.fingerprints.items()
                task.fingerprints = {k: v for k, v in others if follow(k, since) != name}
        task.grouped_images = min(task.grouped_images, max(sum(task.images.values()) - 1, 0))
    counts = image_counts(tasks)
    for task in tasks:
        task.new_classes = [name for name in task.new_classes if counts[name]]
        task.images = {name: count for name, count in task.images.items() if counts[name]}
    tasks[-1].amended, tasks[-1].evaluation = True, None
