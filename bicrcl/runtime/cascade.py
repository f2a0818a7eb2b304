"""Run the radical learner only on the images about which the conservative one is unsure.

Export copies this file into the Triton repository, so it imports only NumPy.
"""

from collections.abc import Callable

import numpy as np

MARGIN = 0.1  # between the top two logits, whose targets are 1 and 0


def cascade(
    conservative: np.ndarray, radical: Callable[[np.ndarray], np.ndarray], margin: float
) -> tuple[np.ndarray, np.ndarray]:
    """Logits [N, 1, classes] → both learners' logits [N, 2, classes], and where both ran [N].

    `radical` gives that learner's logits for the rows in a mask. In the other rows the
    conservative learner stands for both, and fusing it with itself changes nothing.
    """
    top = np.sort(conservative[:, 0], -1)[:, -2:]
    unsure = top[:, -1] - top[:, 0] < margin
    logits = conservative.repeat(2, axis=1)
    if unsure.any():
        logits[unsure, 1:] = radical(unsure)
    return logits, unsure
