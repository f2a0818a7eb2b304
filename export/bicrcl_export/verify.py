"""Compare a new bundle with its run before it is published: its graphs, then its recall."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from bicrcl.data.datasets import Dataset
from bicrcl.data.imageset import ImageSet, known_images
from bicrcl.data.scanning import read_whole
from bicrcl.data.targets import PRESENT
from bicrcl.decisions.scores import Scores
from bicrcl.errors import BicrclError, CheckFailed
from bicrcl.evaluation.comparison import recall_change
from bicrcl.evaluation.scoring import under_current_names
from bicrcl.history.holdings import are_learnt, without
from bicrcl.metrics.classification import (
    accuracy,
    aurocs,
    balanced_accuracy,
    confusion_matrix,
    mean_of,
)
from bicrcl.nn.heads import AnalyticHeads
from bicrcl.nn.int8 import in_int8
from bicrcl.run.model import Model
from bicrcl.runtime.bundle import Bundle
from bicrcl.runtime.predictor import LocalPredictor
from bicrcl.runtime.sessions import Session
from bicrcl.runtime.versions import Version
from bicrcl.utils.hardware import cores
from bicrcl.utils.progress import log
from bicrcl_export.bundle.probes import FEATURE_TOLERANCE, feature_error, generated_images

TOLERANCE = 1e-3  # in a logit or a probability, wherever nothing was rounded
HEAD_TOLERANCE = {"fp32": TOLERANCE, "fp16": 0.01, "int8": 0.1}  # the projection is stored rounded
BATCH_SIZES = (1, 3, 8)
CLASS_ALLOWANCE = 4  # times --max-drop: one class has fewer images than the whole, so more noise
# What --max-drop bounds, of those that the model's kind has: its title, and the points in its unit.
FIGURES = {
    "accuracy": ("accuracy", 1),
    "balanced_accuracy": ("balanced accuracy", 1),
    "auroc": ("mean AUROC", 100),
}


class GraphCheck:
    """Each graph against its module, on generated images. It says nothing of accuracy."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.pixels = generated_images(max(BATCH_SIZES), model.image_size)
        self.learner = np.tile(np.array(model.running, np.int32), (len(self.pixels), 1))
        with torch.inference_mode():
            features = model.extractor.encode(torch.from_numpy(self.pixels), model.running)
            logits, probabilities, *_ = model.network(features, model.running)
        self.features, self.logits = features.numpy(), logits.numpy()
        self.probabilities = probabilities.numpy()

    def encode(self, version: Version, sizes: Sequence[int] = BATCH_SIZES) -> list[np.ndarray]:
        """The graph's features, for batches of these sizes. Each is one pass, as on a GPU."""
        encoder = Session(version.graph("encoder"), cores())
        return [
            encoder.run({"pixels": self.pixels[:n], "learner": self.learner[:n]})[0] for n in sizes
        ]

    @torch.inference_mode()
    def _rounded(self, spared: list[str]) -> np.ndarray:
        """The features in int8. Generated images lie far outside the recorded ranges, and what
        those cut off says nothing of the graph."""
        encoder = in_int8(self.model.network.encoder, self.model.state.ranges, spared)
        return encoder(torch.from_numpy(self.pixels), torch.from_numpy(self.learner)).numpy()

    def __call__(self, bundle: Bundle, heads: AnalyticHeads, spared: list[str]) -> dict[str, Any]:
        """What was found. Raises `CheckFailed` on NaN or a difference beyond the tolerance."""
        precision, learner = bundle.manifest.precision, self.learner
        batches = self.encode(bundle.version)
        logits = [bundle.run("heads", features=f, learner=learner[: len(f)])[0] for f in batches]
        if not all(np.isfinite(values).all() for values in (self.logits, *logits)):
            raise CheckFailed("the model gives NaN or infinite values")
        if precision == "fp32":
            for found in logits:
                within("logits", self.logits[: len(found)], found, TOLERANCE)
        integer = (precision, bundle.manifest.backend.int8) == ("int8", "integer")
        features = self._rounded(spared) if integer else self.features
        error = max(feature_error(features[: len(found)], found) for found in batches)
        if not error <= FEATURE_TOLERANCE[precision]:
            raise CheckFailed(
                f"the features differ from the run's by {error:.1%}, "
                f"and {precision} allows {FEATURE_TOLERANCE[precision]:.1%}"
            )
        from_exact, unfamiliarity = bundle.run("heads", features=self.features, learner=learner)
        size = max(float(np.abs(self.logits).max()), 1)
        within("heads' logits", self.logits, from_exact, HEAD_TOLERANCE[precision] * size)
        with torch.inference_mode():
            _, wanted = heads(torch.tensor(self.features), torch.tensor(learner))
        # It spans many powers of ten, and goes with the fourth power of the projection's scale.
        expected, found = (np.log1p(x) for x in (wanted.numpy(), unfamiliarity))
        within("unfamiliarities' logs", expected, found, 10 * HEAD_TOLERANCE[precision] * size)
        # The gate is a step, so fusion is compared on the very same logits.
        probabilities, _ = bundle.run("fusion", logits=self.logits)
        within("probabilities", self.probabilities, probabilities, TOLERANCE)
        return {
            "batch_sizes": list(BATCH_SIZES),
            "feature_error": error,
            "feature_tolerance": FEATURE_TOLERANCE[precision],
            "largest_logit_difference": float(np.abs(self.logits - logits[-1]).max()),
        }


def within(name: str, expected: np.ndarray, found: np.ndarray, tolerance: float) -> None:
    gap = float(np.abs(expected - found).max())
    if not gap <= tolerance:  # NaN fails too
        raise CheckFailed(
            f"in a batch of {len(found)}, the {name} differ from the run's by {gap:.2g}, "
            f"and at most {tolerance:.2g} is allowed"
        )


def images_to_check(dataset: Dataset, model: Model) -> ImageSet:
    images = under_current_names(dataset.part("val", "test", "train"), model)
    images = read_whole(known_images(images, model.classes, dataset.path))
    if not (images := without(images, are_learnt(images, model.holdings), dataset.path)):
        raise BicrclError(
            f"{dataset.path}: the run has learnt them all; --check needs other images"
        )
    if lacking := [name for name in model.classes if name not in images.classes]:
        log.warning("there is no image to check for %s", ", ".join(lacking))
    return images


def score_all(model: LocalPredictor, images: ImageSet, description: str) -> Scores:
    parts = list(model.score_all(images.samples, description))
    if not all(np.isfinite(part.probabilities).all() for part in parts):
        raise CheckFailed("the model gives NaN or infinite values")
    return Scores.join(parts)


def compare(run: Scores, bundle: Bundle, images: ImageSet) -> dict[str, Any]:
    found, classes = score_all(bundle, images, "checking"), bundle.classes
    if bundle.manifest.precision == "fp32":
        shared = slice(None) if bundle.manifest.learners == "both" else slice(1)
        within("logits", run.logits[:, shared], found.logits[:, shared], TOLERANCE)
    judge = _of_findings if bundle.multi_label else _of_labels
    return judge({"run": run, "bundle": found}, images.targets(classes), classes) | {
        "images": len(images),
        "same_label": int((run.answered == found.answered).all(1).sum()),
        "radical_ran": int(found.radical_ran.sum()),
        "run_unfamiliar": int(run.unfamiliar.sum()),
        "bundle_unfamiliar": int(found.unfamiliar.sum()),
    }


def _of_labels(sides: dict[str, Scores], truth: np.ndarray, classes: list[str]) -> dict[str, Any]:
    labels = [scores.decisions.label for scores in sides.values()]
    before, after = (confusion_matrix(truth, x, len(classes)) for x in labels)
    right = np.stack(labels, 1) == truth[:, None]
    changes = [recall_change([*map(tuple, right[truth == row])]) for row in range(len(classes))]
    return {
        "run_accuracy": accuracy(before),
        "bundle_accuracy": accuracy(after),
        "run_balanced_accuracy": balanced_accuracy(before),
        "bundle_balanced_accuracy": balanced_accuracy(after),
        "per_class": {
            name: {"images": c["images"], "run_recall": c["before"], "bundle_recall": c["after"]}
            for name, c in zip(classes, changes, strict=True)
        },
    }


def _of_findings(sides: dict[str, Scores], truth: np.ndarray, classes: list[str]) -> dict[str, Any]:
    """AUROC alone would miss a shift of all the logits, which takes them past their thresholds."""
    rows: list[dict[str, Any]] = [{"images": int(count)} for count in (truth == PRESENT).sum(0)]
    figures: dict[str, Any] = {"per_class": dict(zip(classes, rows, strict=True))}
    for side, scores in sides.items():
        areas = aurocs(scores.probabilities, truth)
        for row, area in zip(rows, areas, strict=True):
            row[f"{side}_auroc"] = area
        # The AUROC of answers that are only yes or no is their balanced accuracy.
        if (balanced := mean_of(aurocs(scores.answered, truth))) is None:
            raise BicrclError("--check needs a finding that some images have and others lack")
        figures |= {f"{side}_auroc": mean_of(areas), f"{side}_balanced_accuracy": 100 * balanced}
    return figures


def losses(found: dict[str, Any], max_drop: float) -> list[str]:
    """Each way in which the bundle loses too much. A gain elsewhere does not excuse a class."""
    problems = []
    for figure, (title, unit) in FIGURES.items():
        before, after = (unit * found.get(f"{side}_{figure}", 0) for side in ("run", "bundle"))
        if before - after > max_drop + 1e-9:
            problems.append(f"{title} falls from {before:.2f} to {after:.2f}")
    figure, title, unit = (
        ("auroc", "AUROC", 100) if "run_auroc" in found else ("recall", "recall", 1)
    )
    for name, row in found["per_class"].items():
        before, after = (unit * (row[f"{side}_{figure}"] or 0) for side in ("run", "bundle"))
        lost = round((before - after) * row["images"] / 100)
        if lost > 1 and before - after > CLASS_ALLOWANCE * max_drop + 1e-9:
            problems.append(f"the {title} of {name} falls from {before:.2f} to {after:.2f}")
    return problems
