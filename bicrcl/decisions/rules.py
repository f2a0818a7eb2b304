"""The rules that decide which learners see an image, and its label or findings, flag and referral.

Triton runs a copy of this file, so it imports only NumPy. The single ONNX file is traced from
`found`, `risk` and `referral`, so those use only operators that tensors have too.

`thresholds` are those of a model's findings, or None for a model of single labels.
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
    conservative: np.ndarray,
    radical: Callable[[np.ndarray], np.ndarray],
    margin: float,
    multi_label: bool = False,
) -> tuple[np.ndarray, np.ndarray]:
    """Run the radical learner only where the conservative one is unsure.

    Logits [N, 1, classes] → both learners' logits [N, 2, classes], and where both ran [N].

    `radical` gives that learner's logits for the rows in a mask. In the other rows the
    conservative learner stands for both, and fusing it with itself changes nothing.
    """
    if multi_label:  # a finding has no rival but its own absence, and they are level at 0
        unsure = abs(conservative[:, 0]).min(1) < margin
    else:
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


def answered(probabilities: np.ndarray, thresholds: Array | None) -> np.ndarray:
    """A mask [N, classes] of each image's findings, or of its one label."""
    if thresholds is None:
        return probabilities.argmax(1)[:, None] == np.arange(probabilities.shape[1])
    return found(probabilities, thresholds)


def is_unfamiliar(unfamiliarity: Array) -> Array:
    """The score has been divided by its threshold."""
    return unfamiliarity > 1


def learners_differ(logits: np.ndarray, multi_label: bool = False) -> np.ndarray:
    """[N, 1 or 2 learners, classes] → [N]."""
    if multi_label:  # on whether some finding is likelier than usual
        return ((logits[:, 0] > 0) != (logits[:, -1] > 0)).any(1)
    return logits[:, 0].argmax(1) != logits[:, -1].argmax(1)


def positive_mask(classes: list[str], positive: list[str]) -> np.ndarray:
    """In float64, so that a risk comes out the same wherever it is summed."""
    return np.array([name in positive for name in classes], np.float64)


def risk(probabilities: Array, positive: Array, thresholds: Array | None = None) -> Array:
    """The probability of the positive classes together, or the number of positive findings.

    [N, classes] and their mask → [N].
    """
    evidence = probabilities if thresholds is None else found(probabilities, thresholds)
    return (evidence * positive).sum(-1)


def reaches(risks: Array, threshold: Array | None) -> Array:
    """Findings have met their own thresholds, so they need none here: one of them is enough."""
    return ~(risks < (1 if threshold is None else threshold))


def referral(risks: Array, unfamiliar: Array, threshold: Array | None) -> Array:
    """Each image's reason. Only one that is familiar, and under the threshold, is cleared.

    The probabilities of an unfamiliar image say nothing about it, so that reason comes first.
    """
    return UNFAMILIAR * unfamiliar + THRESHOLD * (~unfamiliar & reaches(risks, threshold))
