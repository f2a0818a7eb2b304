"""Take images out of the sums, and solve the heads as if they had never come."""

from collections import Counter
from collections.abc import Iterable

from bicrcl.config import Config
from bicrcl.corrections.learnt_rows import LearntRows, exact_rows
from bicrcl.corrections.relabel import move_classes
from bicrcl.data.imageset import ImageSet
from bicrcl.data.receipts import ANY_LABEL
from bicrcl.data.targets import ABSENT, Findings
from bicrcl.errors import BicrclError, listing
from bicrcl.history.holdings import Holdings, Place
from bicrcl.history.labels import Changes, drop_fingerprint
from bicrcl.history.records import image_counts
from bicrcl.learning.features import FeatureExtractor
from bicrcl.learning.ledger import find, pages
from bicrcl.learning.ridge import refit
from bicrcl.learning.state import RunState
from bicrcl.learning.statistics import Statistics, packed, unpacked
from bicrcl.nn.network import Network
from bicrcl.utils.progress import log


def forget(
    network: Network,
    state: RunState,
    images: ImageSet,
    spares: Iterable[FeatureExtractor],
    config: Config,
) -> None:
    """`spares` compute, each in its own precision, the rows that the ledger lacks."""
    found, causes = find(state, images)
    if problems := _problems(state, images, causes):
        raise BicrclError(f"--forget: nothing was changed, because{listing(problems, 1000)}")
    before, sums = state.classes, unpacked(state.statistics, network.device)
    parts = exact_rows(network.heads, state, found, images, spares, sums, config)
    _subtract(parts, sums, state, config)
    # An image that was also learnt in a class that is now retired leaves no entry there either.
    held = enumerate(map(state.holdings.places, images.samples))
    retired = {place: at for at, learnt in held for place in learnt if not learnt[place]}
    _strike_out(state, {place: images.samples[at].key for place, at in (found | retired).items()})
    if not state.classes:
        raise BicrclError("--forget would leave no image; train a new run instead")
    places = [state.classes.index(name) if name in state.classes else -1 for name in before]
    merge = move_classes(network, state, places)
    for learnt in sums.values():
        learnt.regroup(merge)
    refit(network, state, sums, config)
    log.info("Forgot %d images", len(set(found.values())))
    if gone := [name for name in before if name not in state.classes]:
        log.warning("no image is left of %s, which the model no longer knows", ", ".join(gone))


def check_corrections(
    before: Holdings, images: ImageSet, after: Holdings, changes: Changes
) -> ImageSet:
    """An image that is forgotten and taught in one call must not lose its other findings."""
    if not images.multi_label:
        return images
    lacking = []
    for sample, label in zip(images.samples, images.findings, strict=True):
        if isinstance(old := before.label(sample), Findings) and not after.places(sample):
            others = [x for x in old.known if changes.get(x, x) not in (None, *label.known)]
            lacking += [f"{sample}: {old.only(others)}"] if others else []
    if lacking:
        raise BicrclError(
            "nothing was changed: --forget takes out all of an image's findings, and DATA does not "
            "give these again. Add them; or to drop them, forget in a call of its own:"
            + listing(lacking)
        )
    return images


def _problems(state: RunState, images: ImageSet, causes: dict[int, str]) -> list[str]:
    """Not every tile of a whole slide was learnt, nor a stack's blank frames. Some part must be."""
    problems, wholes = [], dict[object, bool]()
    for at, learnt in enumerate(map(state.holdings.places, images.samples)):
        sample = images.samples[at]
        whole = sample.slide or str(sample)
        wholes[whole] = wholes.get(whole, False) or bool(learnt)
        optional = sample.blank or (sample.slide and images.labels[at] == ANY_LABEL)
        if at in causes and (learnt or not optional):
            problems.append(f"{sample}: {causes[at]}")
            wholes[whole] = True
    unknown = "no part of it was learnt, at this scale, or it is forgotten already"
    return problems + [f"{whole}: {unknown}" for whole, known in wholes.items() if not known]


def _subtract(
    parts: Iterable[LearntRows], sums: dict[str, Statistics], state: RunState, config: Config
) -> None:
    increments: dict[str, Statistics] = {}
    for part in parts:
        about = part.rows.targets, part.rows.weights, part.rows.folds
        for name, hidden in part.fed_to(sums, config):
            sums[name].remove(hidden, *about)
            if (key := f"{state.tasks[part.task].id}/{name}") in state.increments:
                if key not in increments:
                    increments[key] = Statistics.unpack(state.increments[key], hidden.device)
                increments[key].remove(hidden, *about)
    state.increments = {**state.increments, **packed(increments)}


def _strike_out(state: RunState, places: dict[Place, bytes]) -> None:
    """From the ledger and from the tasks' records. `places` has the key of the image at each."""
    tasks, classes, known = state.tasks, state.classes, pages(state)
    for number in sorted({number for number, _ in places}):
        task, page = tasks[number], known[number]
        going = [at for own, at in places if own == number]
        keys = [places[number, at] for at in going]
        state.ledger = {**state.ledger, task.id: page.without(going, keys)._asdict()}
        # By their first places a bundle tells whether one version holds what another forgot. An
        # image that only got more findings here has its place in an earlier task.
        counted = page.first.nonzero()[:, 0].tolist() if len(page.again) else range(len(page.ids))
        ever = {*range(len(counted) + len(task.forgotten_places))}
        first = dict(zip(counted, sorted(ever - {*task.forgotten_places}), strict=False))
        task.forgotten_places = sorted(
            [*task.forgotten_places, *(first[x] for x in going if x in first)]
        )
        task.forgotten += len(going)
        if task.added_images is not None:
            task.added_images -= int(page.first[going].sum())
            for name, count in zip(classes, (page.targets[going] == ABSENT).sum(0), strict=False):
                task.negatives[name] = task.negatives.get(name, 0) - int(count)
        _, targets = page.entries(going).targets.present()
        for target, count in Counter(targets.tolist()).items():
            if target >= 0:
                task.images[name := classes[target]] -= count
                task.curve.pop(name, None)
                drop_fingerprint(tasks[number:], name)
        task.grouped_images = min(task.grouped_images, max(task.size - 1, 0))
    counts = image_counts(tasks)
    for task in tasks:
        task.new_classes = [name for name in task.new_classes if counts[name]]
        task.images = {name: count for name, count in task.images.items() if counts[name]}
        task.negatives = {name: n for name, n in task.negatives.items() if n and counts[name]}
    tasks[-1].amended, tasks[-1].evaluation = True, None
