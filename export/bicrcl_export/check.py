"""Compare a new bundle with its run in PyTorch, before the bundle is published."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from bicrcl.analytic import AnalyticHeads
from bicrcl.bundle import Bundle
from bicrcl.errors import CheckFailed
from bicrcl.machine import cores
from bicrcl.model import Model
from bicrcl.sessions import Session
from bicrcl.versions import Version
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
            logits, _ = model.learners.heads(features, learner)
            probabilities, _ = model.learners.fusion(logits)
        self.features, self.logits = features.numpy(), logits.numpy()
        self.probabilities = probabilities.numpy()

    def encode(self, version: Version, sizes: Sequence[int] = BATCH_SIZES) -> list[np.ndarray]:
        """The graph's features, for batches of these sizes. Each is one pass, as on a GPU."""
        encoder = Session(version.graph("encoder"), cores())
        return [
            encoder.run({"pixels": self.pixels[:n], "learner": self.learner[:n]})[0] for n in sizes
        ]

    def __call__(self, bundle: Bundle, heads: AnalyticHeads) -> dict[str, Any]:
        """What was found. Raises `CheckFailed` on NaN or a difference beyond the tolerance."""
        precision, learner = bundle.description["precision"], self.learner
        batches = self.encode(bundle.version)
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
