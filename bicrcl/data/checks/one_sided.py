"""A finding is learnt from images with it and images without it, and both must come together.

Where the positives come from one source and the negatives from another, the source is what tells
them apart, and the model learns that.
"""

import math
from collections.abc import Collection, Sequence

from bicrcl.data.imageset import ImageSet
from bicrcl.data.targets import Findings
from bicrcl.errors import BicrclError, listing
from bicrcl.utils.progress import log

NEARLY_ALL, USUAL = 0.9, 0.8  # shares of positives: of the new images, and the most of earlier ones
CHANCE = 1 / 500  # that images like the earlier ones would be so one-sided


def two_sided(images: ImageSet, earlier: Sequence[Findings], name: object) -> ImageSet:
    """Refuses positives with no negatives. `earlier` are the labels of the learnt images."""
    known, counts = {finding for label in earlier for finding in label.present}, images.counts
    if idle := [x for x in images.classes if x not in known and not counts[x]]:
        log.warning("%s: leaving out findings that no image has: %s", name, ", ".join(idle))
        if not (images := images.of({*images.classes} - {*idle})) and not known:
            raise BicrclError(f"{name}: no image has a finding, so there is none to learn")
    problems = []
    for finding in images.classes:
        having, labelled = _tally(images.findings, {finding})
        if _stands_out(images.findings, earlier, {finding}) or (
            finding not in known and having == labelled
        ):
            problems.append(f"{finding}: {having} of the {labelled} images labelled for it have it")
    if not problems and _stands_out(images.findings, earlier, known):
        problems.append(
            "{} of {} images have a known finding".format(*_tally(images.findings, known))
        )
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


def _stands_out(new: Sequence[Findings], earlier: Sequence[Findings], names: set[str]) -> bool:
    having, labelled = _tally(new, names)
    if having <= NEARLY_ALL * labelled or not (before := _tally(earlier, names))[0]:
        return False
    usual = before[0] / before[1]
    return usual <= USUAL and having * math.log(usual * labelled / having) < math.log(CHANCE)
