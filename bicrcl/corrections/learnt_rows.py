"""Get back the rows that images gave to the sums: unseal them, or else compute them again."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from bicrcl.data.imageset import ImageSet
from bicrcl.data.sample import Sample
from bicrcl.history.holdings import Place
from bicrcl.learning.features import FeatureExtractor
from bicrcl.learning.ledger import Page, pages
from bicrcl.learning.ridge import CHUNK
from bicrcl.learning.rows import Rows, hidden_of
from bicrcl.learning.state import RunState
from bicrcl.learning.statistics import FIT, HELD_OUT, Statistics
from bicrcl.nn.gram import Unsolvable
from bicrcl.nn.heads import AnalyticHeads
from bicrcl.utils.iterators import chunks

AGREEMENT = 1e-4  # of a sum's length. Another precision is a hundred times as far off
LEVERAGE_TOLERANCE = 0.02


class LearntRows(NamedTuple):
    """Those of some images of one task."""

    task: int
    images: list[int]  # their places among those that were asked for
    rows: Rows  # its owners are indices of `images`
    hidden: Tensor  # float64 [rows, 1 or 2 learners, width]


def learnt_rows(
    heads: AnalyticHeads,
    state: RunState,
    found: dict[Place, int],
    images: ImageSet,
    spare: FeatureExtractor | None = None,
) -> Iterator[LearntRows]:
    """`found` has the image at each place. A page with no sealed rows needs a `spare` extractor."""
    for task, page in pages(state).items():
        for places in chunks([at for number, at in found if number == task], CHUNK // 2):
            own = images.take(asked := [found[task, at] for at in places])
            rows = Rows.of(page.entries(places))
            if page.is_sealed:
                rounded = torch.cat(page.unseal(places, own.keys))
                rounded = rounded.view(len(rows.owners), -1, len(heads.projection) + 4)
                hidden = hidden_of(heads, rounded[rows.owners.argsort(stable=True).argsort()])
            else:
                assert spare is not None
                hidden = heads.project(_features(spare, page, rows.samples(own))).double()
            yield LearntRows(task, asked, rows.take(slice(None), hidden.device), hidden)


def _features(spare: FeatureExtractor, page: Page, samples: list[Sample]) -> Tensor:
    """With the adapters that the page's task had, which this gives to the extractor's encoder."""
    for learner, stored in enumerate(page.adapters):
        matrices = spare.encoder.adapter(learner)
        values = stored.split([matrix.numel() for matrix in matrices])
        for matrix, value in zip(matrices, values, strict=True):
            matrix.data = value.view_as(matrix).to(matrix.device, copy=True)
    running = [*range(len(page.adapters))]
    return torch.cat(list(spare.features(samples, running, "computing features again")))


def are_in(sums: Statistics, hidden: Tensor, rows: Rows, compact: bool) -> bool:
    """Whether the sums show that these very rows, h [N, width], were added to them.

    They do if the rows add up to all that a class has in a fold. They also do while there are fewer
    images than h is wide: each row then has a direction to itself, so its leverage is exactly 1,
    and the least change to the row makes that far larger. `compact` sums may have been in float32.
    """
    for fold in (FIT, HELD_OUT):
        doubtful = rows.folds == fold
        for target in rows.targets[doubtful].unique():
            own, whole = doubtful & (rows.targets == target), sums.cross[fold][:, target]
            if (rows.weights[own] @ hidden[own] - whole).norm() <= AGREEMENT * whole.norm():
                doubtful = doubtful & ~own
        gram, weighted = sums.gram[fold], (hidden * rows.weights.sqrt()[:, None])[doubtful]
        for some in weighted.split(CHUNK) if len(weighted) else ():
            rounding = 6e-8 * gram.trace * (compact and not sums.factored)
            ridge = max(1e-6 * float(some.square().sum(1).mean()), rounding)
            try:
                leverage = some @ gram.solve(some.T, ridge)
            except Unsolvable:
                return False
            # Copies of an image share their direction, so it is a projection and not always I.
            error = (leverage @ leverage - leverage).abs().max()
            if not (error < LEVERAGE_TOLERANCE and leverage.diagonal().min() > 0.1):
                return False
    return True
