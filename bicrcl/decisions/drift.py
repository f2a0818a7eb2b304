"""Does a batch of images look like those that the model learnt from? Pooled figures tell."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from bicrcl.decisions.answers import Batch
from bicrcl.metrics.classification import share
from bicrcl.metrics.intervals import wilson

LEAST_IMAGES = 10
LEAST_CLASS = 10  # images, so that no direction of a profile stands for one patient
MOST_DIRECTIONS = 64
SHIFT = 0.05  # of the images' variance: a shift that int8 or another sample stays well under
MANY_FLAGS = 0.15  # three times the share that `unfamiliar` is set to flag


class Profile(NamedTuple):
    """Where the training images lie, in any mix of their classes."""

    mean: np.ndarray  # of φ
    spread: np.ndarray  # its unit in each dimension
    mixes: np.ndarray  # [directions, width], orthonormal: a change of mix moves the mean in these
    error: np.ndarray  # that mean's own, as a share of the images' variance

    @classmethod
    def of(
        cls, means: np.ndarray, counts: np.ndarray, centre: np.ndarray, spread: np.ndarray
    ) -> "Profile | None":
        """From each class's images and its mean φ, which `centre` and `spread` standardised."""
        if not (large := counts >= LEAST_CLASS).any():
            return None
        means, counts = means[large], counts[large]
        mean = counts / counts.sum() @ means
        directions = np.linalg.svd(means - mean, full_matrices=False)[2]
        mixes = directions[: min(len(means) - 1, MOST_DIRECTIONS)]
        parts = centre + spread * mean, spread, mixes, 1 / np.quantile(counts, 0.5, method="lower")
        return cls(*(np.asarray(part, np.float32) for part in parts))

    def residuals(self, features: np.ndarray) -> np.ndarray:
        """Each of length 1, so that one odd image cannot decide."""
        centred = (features - self.mean) / self.spread
        residuals = (centred - centred @ self.mixes.T @ self.mixes).astype(float)
        return residuals / np.linalg.norm(residuals, axis=1, keepdims=True).clip(1e-30)

    def limit(self, images: int) -> float:
        """Of their shift."""
        return SHIFT + 2 * float(self.error) + 1 / math.sqrt(images * (images - 1))

    def is_shifted(self, features: np.ndarray) -> bool:
        units = self.residuals(features)
        sums = Sums(len(units), energy=float((units**2).sum()), total=units.sum(0))
        return sums.shift > self.limit(len(units))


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

    @classmethod
    def of(cls, batch: Batch, profile: Profile | None) -> "Sums":
        scores, decisions = batch.scores, batch.scores.decisions
        units = profile.residuals(scores.features) if profile and len(scores) else np.zeros((0, 1))
        return cls(
            images=len(scores),
            failed=len(batch.errors),
            unfamiliar=int(decisions.unfamiliar.sum()),
            referred=int(np.count_nonzero(batch.reasons())),
            labels=Counter(batch.classes[index] for index in decisions.label),
            confidence=float(decisions.confidence.sum(dtype=float)),
            energy=float((units**2).sum()),
            total=units.sum(0),
        )

    def __add__(self, other: "Sums") -> "Sums":
        mine, theirs = (vars(sums) | {"labels": Counter(sums.labels)} for sums in (self, other))
        added: dict[str, Any] = {name: mine[name] + theirs[name] for name in mine}
        return Sums(**added)

    @property
    def shift(self) -> float:
        """The mean cosine between two images' residuals. A shift that they share raises it."""
        return float((self.total @ self.total - self.energy) / (self.images * (self.images - 1)))


def many_are_flagged(flagged: int, images: int) -> bool:
    """Clearly more than `MANY_FLAGS` of them."""
    return images > 0 and wilson(flagged, images)[0] > MANY_FLAGS


def summary(
    sums: Sums, model: Batch, learnt: dict[str, int], profile: Profile | None, passed_over: int
) -> dict[str, Any]:
    """What `--summary` prints. `model` is any of the batches; `learnt` has each class's images."""
    count, shift, limit, warnings = sums.images, None, None, []
    if profile and count >= LEAST_IMAGES:
        shift, limit = sums.shift, profile.limit(count)
        if shift > limit:
            warnings.append(
                f"these images differ from the training images in a way that they share (shift "
                f"{shift:.2f}, limit {limit:.2f}), as after a change of scanner or stain"
            )
    if many_are_flagged(sums.unfamiliar, count):
        warnings.append(
            f"{sums.unfamiliar} of {count} images are unfamiliar, where about 5% is usual"
        )
    total, labels = sum(learnt.values()), Counter(sums.labels)
    return {
        "images": count,
        "failed": sums.failed,
        "passed_over": passed_over,
        "labels": {name: share(labels[name], count) for name in learnt | labels},
        "training_labels": {name: share(n, total) for name, n in learnt.items()},
        "confidence": sums.confidence / count if count else None,
        "unfamiliar": share(sums.unfamiliar, count),
        "referred": share(sums.referred, count + sums.failed) if model.screening else None,
        "shift": shift,
        "shift_limit": limit,
        "drift": bool(warnings),
        "warnings": warnings,
    } | ({} if model.version is None else {"version": model.version})
