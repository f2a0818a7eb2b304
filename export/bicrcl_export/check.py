"""Compare a new bundle with its run in PyTorch, before the bundle is published."""

from typing import Any

import numpy as np
import torch

from bicrcl.bundle import Bundle
from bicrcl.errors import CheckFailed
from bicrcl.machine import cores
from bicrcl.model import Model
from bicrcl.sessions import Session
from bicrcl_export.probes import FEATURE_TOLERANCE, feature_error, generated_images

TOLERANCE = 1e-3  # in a logit or a probability, wherever nothing was rounded
HEAD_TOLERANCE = {"fp32": TOLERANCE, "fp16": 0.01, "int8": 0.1}  # the projection is stored rounded
BATCH_SIZES = (1, 3, 8)


class GraphCheck:
    """Each graph against its module, on generated images. It says nothing of accuracy."""

    def __init__(self, model: Model) -> None:
        self.pixels = generated_images(max(BATCH_SIZES), model.image_size)
        self.learner = np.tile(np.array(model.learners.distinct(), np.int32), (len(self.pixels), 1))
        learner = torch.from_numpy(self.learner)
        with torch.inference_mode():
            features = model.learners.encoder(torch.from_numpy(self.pixels), learner)
            logits, unfamiliarity = model.learners.heads(features, learner)
            probabilities, _ = model.learners.fusion(logits)
        self.features, self.logits = features.numpy(), logits.numpy()
        self.probabilities, self.unfamiliarity = probabilities.numpy(), unfamiliarity.numpy()

    def __call__(self, bundle: Bundle) -> dict[str, Any]:
        """What was found. Raises `CheckFailed` on NaN or a difference beyond the tolerance."""
        precision, learner = bundle.description["precision"], self.learner
        # One pass for the whole batch, as on a GPU.
        encoder = Session(bundle.version.graph("encoder"), cores())
        batches = [
            encoder.run({"pixels": self.pixels[:n], "learner": learner[:n]})[0] for n in BATCH_SIZES
        ]
        logits = [bundle.run("heads", features=f, learner=learner[: len(f)])[0] for f in batches]
        if not all(np.isfinite(values).all() for values in (self.logits, *logits)):
            raise CheckFailed("the model gives NaN or infinite values")
        if precision == "fp32":
            for found in logits:
                within("logits", self.logits[: len(found)], found, TOLERANCE)
        error = max(feature_error(self.features[: len(found)], found) for found in batches)
        if not error <= FEATURE_TOLERANCE[precision]:
            raise CheckFailed(
                f"the features differ from the run's by {error:.1%}, "
                f"and {precision} allows {FEATURE_TOLERANCE[precision]:.1%}"
            )
        from_exact, unfamiliarity = bundle.run("heads", features=self.features, learner=learner)
        size = max(float(np.abs(self.logits).max()), 1)
        within("heads' logits", self.logits, from_exact, HEAD_TOLERANCE[precision] * size)
        # It spans many powers of ten, and goes with the fourth power of the projection's scale.
        expected, found = (np.log1p(x) for x in (self.unfamiliarity, unfamiliarity))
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
