"""Get back the rows that images gave to the sums.

Only this module asks whether a page of the ledger has them. If not, they are computed again.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from bicrcl.config import Config
from bicrcl.data.imageset import ImageSet
from bicrcl.data.sample import Sample
from bicrcl.errors import BicrclError, listing
from bicrcl.history.holdings import Place
from bicrcl.learning.features import FeatureExtractor
from bicrcl.learning.ledger import Page, pages
from bicrcl.learning.ridge import CHUNK, feeds
from bicrcl.learning.rows import Rows, hidden_of
from bicrcl.learning.state import RunState
from bicrcl.learning.statistics import FIT, HELD_OUT, Statistics
from bicrcl.nn.gram import Unsolvable
from bicrcl.nn.heads import AnalyticHeads
from bicrcl.utils.iterators import chunks

AGREEMENT = 1e-4  # of a sum's length. Another precision is a hundred times as far off
LEVERAGE_TOLERANCE = 0.02
UNPROVEN = (
    "--forget: nothing was changed. The run did not keep what these images added, and what they "
    "give here cannot be shown to be the same. Go back to a run from before their task, and learn "
    "that again without them. Or, on the kind of machine that learnt them, give --forget all the "
    "images of their class, and learn the others again as DATA:"
)


class LearntRows(NamedTuple):
    """Those of some images of one task."""

    task: int
    images: list[int]  # their places among those that were asked for
    rows: Rows  # its owners are indices of `images`
    hidden: Tensor  # float64 [rows, 1 or 2 learners, width]

    def fed_to(self, sums: dict[str, Statistics], config: Config) -> list[tuple[str, Tensor]]:
        """The name of each of the sums that they went into, with the h [rows, width] that did."""
        fed = feeds(config, self.hidden.shape[1] > 1, "radical" in sums)
        return [(name, self.hidden[:, learner]) for name, learner in fed]


def learnt_rows(
    heads: AnalyticHeads,
    state: RunState,
    found: dict[Place, int],
    images: ImageSet,
    spare: FeatureExtractor | None = None,
) -> Iterator[LearntRows]:
    """`found` has the image at each place. A page with no rows needs a `spare` extractor."""
    for task, page in pages(state).items():
        for places in chunks([at for number, at in found if number == task], CHUNK // 2):
            own = images.take(asked := [found[task, at] for at in places])
            rows = Rows.of(page.entries(places))
            if _has_rows(page):
                rounded = torch.cat(page.unseal(places, own.keys))
                rounded = rounded.view(len(rows.owners), -1, len(heads.projection) + 4)
                hidden = hidden_of(heads, rows.arranged([rounded]))
            else:
                assert spare is not None
                hidden = heads.project(_features(spare, page, rows.samples(own))).double()
            yield LearntRows(
                task, asked, rows.take(torch.arange(len(hidden)), hidden.device), hidden
            )


def exact_rows(
    heads: AnalyticHeads,
    state: RunState,
    found: dict[Place, int],
    images: ImageSet,
    spares: Iterable[FeatureExtractor],
    sums: dict[str, Statistics],
    config: Config,
) -> Iterator[LearntRows]:
    """Those that the ledger has, and then the others, in a precision that the `sums` bear out.

    The caller takes each out of the sums as it comes, so a whole class's last rows are all it has.
    """
    known = pages(state)
    sealed = {place: at for place, at in found.items() if _has_rows(known[place[0]])}
    yield from learnt_rows(heads, state, sealed, images)
    if others := {place: at for place, at in found.items() if place not in sealed}:
        for spare in spares:
            parts = [*learnt_rows(heads, state, others, images, spare)]
            if _are_proven(parts, sums, config):
                yield from parts
                return
        raise BicrclError(UNPROVEN + listing([str(images.samples[at]) for at in others.values()]))


def _has_rows(page: Page) -> bool:
    return not len(page.adapters)


def _features(spare: FeatureExtractor, page: Page, samples: list[Sample]) -> Tensor:
    """With the adapters that the page's task had, which this gives to the extractor's encoder."""
    for learner, stored in enumerate(page.adapters):
        matrices = spare.encoder.adapter(learner)
        values = stored.split([matrix.numel() for matrix in matrices])
        for matrix, value in zip(matrices, values, strict=True):
            matrix.data = value.view_as(matrix).to(matrix.device, copy=True)
    running = [*range(len(page.adapters))]
    return torch.cat(list(spare.features(samples, running, "computing features again")))


def _are_proven(parts: list[LearntRows], sums: dict[str, Statistics], config: Config) -> bool:
    for name, learnt in sums.items():
        fed = [
            (h, part.rows) for part in parts for to, h in part.fed_to(sums, config) if to == name
        ]
        columns = zip(
            *((h, rows.classes, rows.weights, rows.folds) for h, rows in fed), strict=True
        )
        hidden, classes, weights, folds = map(torch.cat, columns)
        if not are_in(learnt, hidden, classes, weights, folds, config.compact_sums):
            return False
    return True


def are_in(
    sums: Statistics, hidden: Tensor, classes: Tensor, weights: Tensor, folds: Tensor, compact: bool
) -> bool:
    """Whether the sums show that these very rows, h [N, width], were added to them.

    They do if the rows add up to all that a class has in a fold. They also do while there are fewer
    images than h is wide: each row then has a direction to itself, so its leverage is exactly 1,
    and the least change to the row makes that far larger. `compact` sums may have been in float32.
    """
    for fold in (FIT, HELD_OUT):
        doubtful = folds == fold
        for target in classes[doubtful].unique():
            own, whole = doubtful & (classes == target), sums.cross[fold][:, target]
            if (weights[own] @ hidden[own] - whole).norm() <= AGREEMENT * whole.norm():
                doubtful = doubtful & ~own
        gram, weighted = sums.gram[fold], (hidden * weights.sqrt()[:, None])[doubtful]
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
