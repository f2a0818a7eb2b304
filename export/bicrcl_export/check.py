"""Compare a new bundle with its run in PyTorch, before the bundle is published."""

from typing import Any

import numpy as np

from bicrcl.bundle import Bundle
from bicrcl.datasets import Dataset, ImageSet
from bicrcl.errors import CheckFailed
from bicrcl.evaluation import known_images
from bicrcl.images import decode
from bicrcl.loading import check_readable, chunks, pixel_batches
from bicrcl.model import Model
from bicrcl.predictor import Scores
from bicrcl.progress import log, progress_bar

TOLERANCE = 1e-3
BATCH_SIZES = (1, 3, 8)


def generated_images(count: int, size: int) -> np.ndarray:
    """Colour noise, from coarse to fine. uint8 [count, size, size, 3]."""
    random = np.random.default_rng(0)
    sides = np.geomspace(2, size, count).astype(int)
    return np.stack([decode(random.integers(0, 256, (n, n, 3), np.uint8), size) for n in sides])


def images_to_check(dataset: Dataset, classes: list[str]) -> ImageSet:
    images = known_images(dataset.part("val", "train", "test"), classes, dataset.path)
    if lacking := [name for name in classes if name not in images.classes]:
        log.warning("%s: has no image to check for %s", dataset.path, ", ".join(lacking))
    check_readable(images.sources)
    return images


def check_bundle(model: Model, bundle: Bundle, real: ImageSet | None) -> dict[str, Any]:
    """What was found. Raises `CheckFailed` on NaN or a difference beyond the tolerance."""
    log.info("Checking the bundle against PyTorch")
    pixels = generated_images(max(BATCH_SIZES), model.image_size)
    expected = model.scores(pixels)
    # Triton runs a batch in one pass, so the graph must be right for that too.
    gaps = [_compare(expected, bundle.scores(pixels[:count], split=False)) for count in BATCH_SIZES]
    # The gate is a step, so fusion is compared on the very same logits.
    probabilities, _ = bundle.run("fusion", logits=expected.logits)
    _within_tolerance("probabilities", expected.probabilities, probabilities)
    found: dict[str, Any] = {"batch_sizes": list(BATCH_SIZES), "tolerance": TOLERANCE, "data": None}
    if real is not None:
        labels = []
        with progress_bar("checking", len(real)) as bar:
            for pixels in pixel_batches(
                list(chunks(real.sources, model.batch_size)), model.image_size
            ):
                both = model.scores(pixels), bundle.scores(pixels)
                gaps.append(_compare(*both))
                labels.append([scores.probabilities.argmax(1) for scores in both])
                bar.update(len(pixels))
        by_run, by_bundle = np.concatenate(labels, axis=1)
        truth = real.targets(model.classes)
        found["data"] = {
            "images": len(real),
            "same_label": int((by_run == by_bundle).sum()),
            "run_accuracy": 100 * float((by_run == truth).mean()),
            "bundle_accuracy": 100 * float((by_bundle == truth).mean()),
        }
    return {**found, "largest_logit_difference": max(gaps)}


def _compare(expected: Scores, found: Scores) -> float:
    if not all(np.isfinite(values).all() for values in (*expected, *found)):
        raise CheckFailed("the model gives NaN or infinite values; no bundle was written")
    return _within_tolerance("logits", expected.logits[: len(found.logits)], found.logits)


def _within_tolerance(name: str, expected: np.ndarray, found: np.ndarray) -> float:
    gap = float(np.abs(expected - found).max())
    if not gap <= TOLERANCE:  # NaN fails too
        raise CheckFailed(
            f"in a batch of {len(found)}, the bundle's {name} differ from the run's by {gap:.2g} "
            f"(at most {TOLERANCE:g} is allowed); no bundle was written"
        )
    return gap
