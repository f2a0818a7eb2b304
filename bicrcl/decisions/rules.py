"""The rules that decide which learners see an image, and its label, flag and referral.

Triton runs a copy of this file, so it imports only NumPy. The single ONNX file is traced from
`risk` and `referral`, so those use only operators that tensors have too.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

Array = Any  # NumPy's, or a tensor
# Why a case is referred, as indices of `REASONS`.
CLEARED, THRESHOLD, UNFAMILIAR, UNREADABLE = range(4)
REASONS = ("", "threshold", "unfamiliar", "unreadable")
MARGIN = 0.1  # the cascade's, between the top two logits, whose targets are 1 and 0


class Decisions(NamedTuple):
    """One value for each image."""

    label: np.ndarray  # the index of its class
    confidence: np.ndarray
    unfamiliar: np.ndarray


def cascade(
    conservative: np.ndarray, radical: Callable[[np.ndarray], np.ndarray], margin: float
) -> tuple[np.ndarray, np.ndarray]:
    """Run the radical learner only where the conservative one is unsure.

    Logits [N, 1, classes] → both learners' logits [N, 2, classes], and where both ran [N].

    `radical` gives that learner's logits for the rows in a mask. In the other rows the
    conservative learner stands for both, and fusing it with itself changes nothing.
    """
    top = np.sort(conservative[:, 0], -1)[:, -2:]
    unsure = top[:, -1] - top[:, 0] < margin
    logits = conservative.repeat(2, axis=1)
    if unsure.any():
        logits[unsure, 1:] = radical(unsure)
    return logits, unsure


def decide(probabilities: np.ndarray, unfamiliarity: np.ndarray) -> Decisions:
    """Eq. 12. [N, classes] and [N]."""
    return Decisions(probabilities.argmax(1), probabilities.max(1), is_unfamiliar(unfamiliarity))


def found(probabilities: Array, thresholds: Array) -> Array:
    """Which findings each image has. [N, findings] and [findings] → [N, findings]."""
    return probabilities >= thresholds


def is_unfamiliar(unfamiliarity: Array) -> Array:
    """The score has been divided by its threshold."""
    return unfamiliarity > 1


def learners_differ(logits: np.ndarray) -> np.ndarray:
    """[N, 1 or 2 learners, classes] → [N]."""
    return logits[:, 0].argmax(1) != logits[:, -1].argmax(1)


def positive_mask(classes: list[str], positive: list[str]) -> np.ndarray:
    """In float64, so that a risk comes out the same wherever it is summed."""
    return np.array([name in positive for name in classes], np.float64)


def risk(probabilities: Array, positive: Array) -> Array:
    """The probability of the positive classes together. [N, classes] and their mask → [N]."""
    return (probabilities * positive).sum(-1)


def referral(risks: Array, unfamiliar: Array, threshold: Array) -> Array:
    """Each image's reason. Only one that is familiar, and under the threshold, is cleared.

    The probabilities of an unfamiliar image say nothing about it, so that reason comes first.
    """
    return UNFAMILIAR * unfamiliar + THRESHOLD * (~unfamiliar & ~(risks < threshold))
