"""A finding is learnt from images with it and images without it, and both must come together.

Where the positives come from one source and the negatives from another, the source is what tells
them apart, and the model learns that.
"""

import math
from collections.abc import Callable, Collection, Sequence

from bicrcl.data.imageset import ImageSet
from bicrcl.data.targets import Findings
from bicrcl.errors import BicrclError, listing
from bicrcl.utils.progress import log

NEARLY_ALL, USUAL = 0.9, 0.8  # shares of positives: of the new images, and the most of earlier ones
FOREIGN_ODDS = 5  # times the earlier odds of a finding, from which another source is one-sided
CHANCE = 0.01  # that images like the earlier ones would be so one-sided


def two_sided(
    images: ImageSet,
    earlier: Sequence[Findings],
    is_foreign: Callable[[ImageSet], bool],
    name: object,
) -> ImageSet:
    """Refuses positives with too few negatives. `earlier` are the labels of the learnt images.

    `is_foreign` says whether some images look unlike those. It may miss a source, so the most
    one-sided labels are refused without it.
    """
    known, counts = {finding for label in earlier for finding in label.present}, images.counts
    if idle := [x for x in images.classes if x not in known and not counts[x]]:
        log.warning("%s: leaving out findings that no image has: %s", name, ", ".join(idle))
        if not (images := images.of({*images.classes} - {*idle})) and not known:
            raise BicrclError(f"{name}: no image has a finding, so there is none to learn")

    def is_one_sided(names: set[str]) -> bool:
        (having, labelled), before = _tally(images.findings, names), _tally(earlier, names)
        if not (having and before[0]):
            return 0 < having == labelled
        share, usual = having / labelled, before[0] / before[1]
        if not usual < share or usual > USUAL or _chance(having, labelled, usual) > CHANCE:
            return False
        if share > NEARLY_ALL and _chance(having, labelled, usual) < CHANCE / len(images.classes):
            return True
        far_more = share * (1 - usual) > FOREIGN_ODDS * usual * (1 - share)
        return far_more and is_foreign(images.of(names))

    problems = [
        "{}: {} of the {} images labelled for it have it".format(x, *_tally(images.findings, {x}))
        for x in images.classes
        if is_one_sided({x})
    ]
    if not problems and is_one_sided(known):
        problems = ["{} of {} images have a known finding".format(*_tally(images.findings, known))]
    if problems:
        raise BicrclError(
            f"{name}: has too few negatives, so the model could take the source of these images "
            "for the finding. Add images from the same source that are labelled as not having it, "
            f"or leave the finding out with --unlabelled NAME:{listing(problems)}"
        )
    return images


def _tally(labels: Sequence[Findings], names: Collection[str]) -> tuple[int, int]:
    """How many have any of these findings, and how many are labelled for any."""
    having = sum(not label.present.isdisjoint(names) for label in labels)
    return having, sum(not label.known.isdisjoint(names) for label in labels)


def _chance(having: int, labelled: int, usual: float) -> float:
    """Chernoff's bound on that of so many positives or more. It is exact where all are."""
    sides = (having, usual), (labelled - having, 1 - usual)
    return math.exp(sum(n * math.log(share * labelled / n) for n, share in sides if n))
