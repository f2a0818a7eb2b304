"""Keep `unfamiliar` at its rate of false flags when the encoder is rounded to int8."""

import copy

import numpy as np
import torch

from bicrcl.analytic import AnalyticHeads
from bicrcl.progress import log

# Generated images lie outside the recorded ranges. Rounding has added 2.7 to 4.6 times as much
# leverage to them as to real ones.
OVERSTATED = 4
NOTICEABLE = 0.5  # of the known classes' own leverage


@torch.no_grad()
def allow_for_rounding(heads: AnalyticHeads, exact: np.ndarray, found: np.ndarray) -> AnalyticHeads:
    """A copy whose typical leverage includes that of the rounding, which is noise on every image.

    `exact` and `found` are φ [N, features] of generated images, from the run and from its graph.
    """
    noise = heads.project(torch.tensor(found)) - heads.project(torch.tensor(exact))
    added = float(heads.familiarity.leverage(noise).median()) / OVERSTATED
    if added > NOTICEABLE and heads.familiarity.sensitivity:
        log.warning(
            "in int8 this model will flag fewer unfamiliar images; --precision fp32 keeps them"
        )
    allowing = copy.deepcopy(heads)
    allowing.familiarity.typical *= 1 + added
    return allowing
