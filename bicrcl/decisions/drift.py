"""Do some images look like those that the model learnt from? Pooled figures tell.

`--summary` and the server judge by these rules. Triton runs a copy of this file, so it imports only
NumPy.
"""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from bicrcl.decisions.answers import Batch

LEAST_IMAGES = 10
LEAST_HIDDEN = 10  # images of a class or a task, so that no mean in a profile is one patient's
MOST_DIRECTIONS = 64  # for the classes, and as many for the sites
SHIFT = 0.05  # of the images' variance: a shift that int8 or another sample stays well under
MANY_FLAGS = 0.15  # three times the share that `unfamiliar` is set to flag
# Squared distances, in units of a task's variance: from the largest task, beyond which it is
# another site's; and from its own mean, within which nearly all of that site's images lie.
APART, REACH = 0.2, 3


class Cloud(NamedTuple):
    """The standardised φ of a class's or a task's images."""

    images: int
    mean: np.ndarray
    variance: float = 0  # summed over the dimensions; 0 if it is not known


class Profile(NamedTuple):
    """Where the training images lie, in any mix of their classes and their sites."""

    mean: np.ndarray  # of φ, at the main site
    spread: np.ndarray  # its unit in each dimension
    mixes: np.ndarray  # [directions, width], orthonormal: a change of mix moves the mean in these
    error: np.ndarray  # that mean's own, as a share of the images' variance
    sites: np.ndarray = np.zeros((0, 1))  # [other sites, width]: their offsets from it
    reaches: np.ndarray = np.zeros(0)  # the squared distance within which their images lie

    @classmethod
    def of(
        cls,
        classes: list[Cloud],
        tasks: list[Cloud],
        centre: np.ndarray,
        spread: np.ndarray,
        images: int | None = None,
    ) -> "Profile | None":
        """`centre` and `spread` standardised the clouds.

        A finding has two, of the images with and without it. Those overlap, so `images` says how
        many there are in all.
        """
        if not (large := [cloud for cloud in classes if cloud.images >= LEAST_HIDDEN]):
            return None
        counts, means = (np.array([cloud[part] for cloud in large]) for part in (0, 1))
        mean = counts / counts.sum() @ means
        mixes = _directions(means - mean, len(means) - 1)
        # Not every image is in a task that kept its sums. The classes' mean stands for the others.
        images = images or sum(cloud.images for cloud in classes)
        others = images - sum(task.images for task in tasks)
        if abs(others) >= LEAST_HIDDEN or not tasks:
            tasks = [*tasks, Cloud(others, mean)]
        main = max(tasks, key=lambda task: task.images)
        offsets = np.array([task.mean - main.mean for task in tasks])
        variances, apart = np.array([task.variance for task in tasks]), _without(mixes, offsets)
        is_site = (variances > 0) & (_squares(apart) > APART * variances)
        mixes = np.concatenate([mixes, _directions(apart, len(tasks) - 1)])
        error = 1 / np.quantile(counts, 0.5, method="lower")
        sites = offsets[is_site], REACH * variances[is_site]
        parts = centre + spread * main.mean, spread, mixes, error, *sites
        return cls(*(np.asarray(part, np.float32) for part in parts))

    def residuals(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """What no mix explains of each image, and whether it is from one of the other sites.

        Each has at most length 1, so that one odd image cannot decide. Another site's classes
        differ in directions of their own, so there it is taken as a share of the whole offset.
        """
        centred = (features - self.mean) / self.spread
        residuals, whole = _without(self.mixes, centred).astype(float), _squares(centred)
        elsewhere = np.zeros(len(features), bool)
        for site, reach in zip(self.sites, self.reaches, strict=True):
            elsewhere |= _squares(centred - site) < np.minimum(whole, reach)
        lengths = np.sqrt(np.where(elsewhere, whole, _squares(residuals))).clip(1e-30)
        return residuals / lengths[:, None], elsewhere


def _squares(rows: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", rows, rows)


def _without(directions: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return rows - rows @ directions.T @ directions


def _directions(rows: np.ndarray, most: int) -> np.ndarray:
    """Orthonormal ones in which the rows lie, the strongest first."""
    _, lengths, directions = np.linalg.svd(rows, full_matrices=False)
    return directions[lengths > 1e-4][: min(most, MOST_DIRECTIONS)]  # the rest are rounding


@dataclass(frozen=True)
class Sums:
    """All that a summary needs of some images, so that any number take the same memory."""

    images: int = 0
    failed: int = 0
    unfamiliar: int = 0
    referred: int = 0
    labels: Mapping[str, int] = field(default_factory=dict)
    confidence: float = 0.0
    energy: float = 0.0  # the squares of the residuals
    total: np.ndarray = field(default_factory=lambda: np.zeros(1))  # of those residuals
    elsewhere: int = 0  # the images from a learnt site other than the main one
    unfamiliar_elsewhere: int = 0

    @classmethod
    def of(cls, batch: "Batch", profile: Profile | None) -> "Sums":
        scores = batch.scores
        return replace(
            cls.for_alarms(scores.features, scores.unfamiliar, profile),
            failed=len(batch.errors),
            referred=int(np.count_nonzero(batch.reasons())),
            labels=Counter(batch.classes[index] for index in scores.answered.nonzero()[1]),
            confidence=0
            if scores.multi_label
            else float(scores.decisions.confidence.sum(dtype=float)),
        )

    @classmethod
    def for_alarms(cls, features: np.ndarray, flags: np.ndarray, profile: Profile | None) -> "Sums":
        """From each image's φ, and whether it is unfamiliar."""
        sums = cls(len(flags), unfamiliar=int(flags.sum()))
        if not (profile and len(flags)):
            return sums
        units, elsewhere = profile.residuals(features)
        return replace(
            sums,
            energy=float(_squares(units).sum()),
            total=units.sum(0),
            elsewhere=int(elsewhere.sum()),
            unfamiliar_elsewhere=int(flags[elsewhere].sum()),
        )

    def __add__(self, other: "Sums") -> "Sums":
        mine, theirs = (vars(sums) | {"labels": Counter(sums.labels)} for sums in (self, other))
        added: dict[str, Any] = {name: mine[name] + theirs[name] for name in mine}
        return Sums(**added)

    def shift(self, profile: Profile | None) -> tuple[float, float] | None:
        """The mean cosine between two images' residuals, and its limit; if it can be measured."""
        if not profile or self.images < LEAST_IMAGES:
            return None
        pairs = self.images * (self.images - 1)
        # Another site's mean may rest on only so many images.
        error = 2 * float(profile.error) + self.elsewhere / self.images / LEAST_HIDDEN
        return float(self.total @ self.total - self.energy) / pairs, SHIFT + error + pairs**-0.5

    def alarms(self, profile: Profile | None) -> dict[str, str]:
        """Those that these images raise, with their warnings."""
        alarms, (shift, limit) = {}, self.shift(profile) or (0, 0)
        if shift > limit:
            alarms["shift"] = (
                f"these images differ from the training images in a way that they share (shift "
                f"{shift:.2f}, limit {limit:.2f}), as after a change of scanner or stain"
            )
        # The threshold flags 5% of all training images together, and so far more of a small site's.
        if many_are_flagged(self.unfamiliar - self.unfamiliar_elsewhere, self.images):
            alarms["unfamiliar"] = (
                f"{self.unfamiliar} of {self.images} images are unfamiliar, where about 5% is usual"
            )
        return alarms


def many_are_flagged(flagged: int, images: int) -> bool:
    """More than `MANY_FLAGS` of them, by the score test at 2.5%."""
    expected = MANY_FLAGS * images
    return flagged > expected + 1.96 * math.sqrt(expected * (1 - MANY_FLAGS))


def summary(
    sums: Sums,
    model: "Batch",
    learnt: dict[str, float],
    profile: Profile | None,
    passed_over: int,
) -> dict[str, Any]:
    """What `--summary` prints. `model` is any of the batches.

    `learnt` has each class's or finding's % of the training images.
    """
    from bicrcl.metrics.classification import share

    count, warnings = sums.images, [*sums.alarms(profile).values()]
    shift, limit = sums.shift(profile) or (None, None)
    labels = Counter(sums.labels)
    return {
        "images": count,
        "failed": sums.failed,
        "passed_over": passed_over,
        "labels": {name: share(labels[name], count) for name in [*learnt, *labels]},
        "training_labels": learnt,
        "confidence": sums.confidence / count if count and not model.scores.multi_label else None,
        "unfamiliar": share(sums.unfamiliar, count),
        "referred": share(sums.referred, count + sums.failed) if model.screening else None,
        "shift": shift,
        "shift_limit": limit,
        "drift": bool(warnings),
        "warnings": warnings,
    } | ({} if model.version is None else {"version": model.version})
