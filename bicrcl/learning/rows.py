"""How images enter the sums: each has a weight and a fold, and gives a row for each view.

A row is rounded to 8 bits before it is added. Its h then comes out the same on any machine, so the
ledger can keep the row, and forgetting can subtract exactly what was added.
"""

import zlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bicrcl.config import Config
from bicrcl.data.imageset import ImageSet
from bicrcl.data.loading import pixel_batches
from bicrcl.data.sample import Sample
from bicrcl.data.targets import Targets
from bicrcl.data.views import FLIPS, View, class_views, is_changed
from bicrcl.images import Decoding
from bicrcl.learning.statistics import FIT, HELD_OUT
from bicrcl.nn.heads import AnalyticHeads

ONE_IN = 5  # images of a class, of which one is held out
# Of an image's weight, for its changed views together. Forgetting takes out what was added with
# it, so it must never change.
CHANGED_SHARE = 0.25
THUMBNAIL, THUMBNAILS = 8, 32  # px, and how many of a class show whether it has a right way up


class Entries(NamedTuple):
    """One value for each image. All but the first are fixed when it arrives."""

    targets: Targets
    weights: Tensor
    folds: Tensor
    views: list[list[View]]  # the first is the image as it is


class Rows(NamedTuple):
    """One value for each row: first the images as they are, in their order, then other views."""

    owners: Tensor  # each row's image
    views: list[View]
    targets: Targets
    weights: Tensor  # an image's is divided among its rows
    folds: Tensor

    @classmethod
    def of(cls, entries: Entries) -> "Rows":
        places = {view: place for place, view in enumerate(FLIPS)}
        pairs = [(owner, view) for owner, views in enumerate(entries.views) for view in views]
        pairs.sort(key=lambda pair: places.get(pair[1], len(places)))
        owners, views = torch.tensor([owner for owner, _ in pairs]), [view for _, view in pairs]
        weights = entries.weights[owners] * _shares(owners, views)
        targets = entries.targets.take(owners.numpy())
        return cls(owners, views, targets, weights, entries.folds[owners])

    @property
    def classes(self) -> Tensor:
        """Each row's one class."""
        return torch.as_tensor(self.targets.indices, device=self.owners.device)

    def by_image(self) -> tuple[Tensor, ...]:
        """The indices of each image's rows."""
        return self.owners.argsort(stable=True).split(torch.bincount(self.owners).tolist())

    def arranged(self, by_image: Sequence[Tensor]) -> Tensor:
        """Each image's rows together, in the order that they have here."""
        return torch.cat([*by_image])[self.owners.argsort(stable=True).argsort()]

    @property
    def plain(self) -> Tensor:
        """Which rows are of the images as they are."""
        return self.owners.new_tensor([not view for view in self.views], dtype=torch.bool)

    def take(self, rows: Tensor, device: torch.device | None = None) -> "Rows":
        """`rows` are indices, on the CPU."""
        owners, *rest = (c[rows].to(device) for c in (self.owners, self.weights, self.folds))
        views = [self.views[row] for row in rows.tolist()]
        return Rows(owners, views, self.targets.take(rows.numpy()), *rest)

    def samples(self, images: ImageSet) -> list[Sample]:
        pairs = zip(self.owners.tolist(), self.views, strict=True)
        return [replace(images.samples[owner], view=view) for owner, view in pairs]


def _shares(owners: Tensor, views: list[View]) -> Tensor:
    """Each row's, of its image's weight."""
    changed = torch.tensor([*map(is_changed, views)])
    theirs = owners.bincount(changed.double())[owners]
    others = (1 - CHANGED_SHARE * theirs.sign()) / (owners.bincount()[owners] - theirs)
    return torch.where(changed, CHANGED_SHARE / theirs, others)


def round_rows(standardised: Tensor) -> Tensor:
    """φ [..., features] → int8 [..., features + 4]: a row's steps, and the bytes of their size."""
    step = (standardised.abs().amax(-1, keepdim=True) / 127).clamp_min(1e-30)
    return torch.cat([(standardised / step).round().char(), step.view(torch.int8)], -1).cpu()


def unrounded(rounded: Tensor) -> Tensor:
    """Undo `round_rows`, as far as that can be."""
    return rounded[..., :-4] * _step(rounded)


def _step(rounded: Tensor) -> Tensor:
    return rounded[..., -4:].clone(memory_format=torch.contiguous_format).view(torch.float32)


def hidden_of(heads: AnalyticHeads, rounded: Tensor) -> Tensor:
    """Eq. 6 for rounded rows, → float64 [..., width]."""
    steps = rounded[..., :-4].to(heads.projection.device)
    exact = torch.float32 if heads.signs else torch.float64  # sums of whole numbers are exact
    projected = steps.to(exact) @ heads.projection.to(exact)
    return heads.activate(steps.double(), projected.double()).mul_(_step(rounded).to(steps.device))


class RowTable(NamedTuple):
    """A task's rows, with their rounded features."""

    heads: AnalyticHeads
    rows: Rows
    rounded: Tensor  # int8 [rows, 1 or 2 learners, features + 4], on the CPU

    @property
    def device(self) -> torch.device:
        return self.heads.projection.device

    def take(self, rows: Tensor) -> tuple[Rows, Tensor]:
        """Those at these indices, on the device, with their h [rows, learners, width]."""
        return self.rows.take(rows, self.device), hidden_of(self.heads, self.rounded[rows])


def plan_entries(
    images: ImageSet, counts: dict[str, int], config: Config, total: int = 0
) -> Entries:
    """`counts` gives each class's images in this task and earlier ones, and `total` all of them."""
    weighted = config.balance_classes is True
    weights = [1 / counts[label] if weighted else 1.0 for label in images.labels]
    classes, views = _classes(images), {}
    for name in set(classes):
        own = [sample for sample, x in zip(images.samples, classes, strict=True) if x == name]
        keys = [sample.key or str(sample).encode() for sample in own]  # a study's may have none
        size = counts.get(name, total)
        views[name] = iter(class_views(keys, size, partial(_thumbnails, own), config))
    return Entries(
        Targets.of(images.labels, [*counts]),
        torch.tensor(weights, dtype=torch.float64),
        torch.from_numpy(assign_folds(images, counts, config.folds == "hash")).byte(),
        [next(views[name]) for name in classes],
    )


def _classes(images: ImageSet) -> Sequence[str]:
    """Images with findings count as one, so their views and folds do not depend on their labels."""
    return [""] * len(images) if images.multi_label else images.labels


def _thumbnails(samples: Sequence[Sample]) -> np.ndarray:
    return next(pixel_batches([samples[:THUMBNAILS]], THUMBNAIL, Decoding(least_side=256)))


def assign_folds(images: ImageSet, counts: dict[str, int], by_hash: bool) -> np.ndarray:
    """Each image's fold. `counts` gives each class's images in this task and earlier ones.

    By its hash, an image's fold does not depend on which others are learnt, or in what order.
    """
    classes = _classes(images)
    if images.groups is not None:
        return folds_of_groups(images.groups, classes)
    if by_hash and all(images.keys):
        return folds_of_groups([key.hex() for key in images.keys], classes)
    earlier = Counter(counts) - images.counts
    ranks = images.ranks() + [earlier[name] for name in images.strata]
    # Every fifth image of a class is held out, from its second: a class of two has one too.
    return np.where(ranks % ONE_IN == 1, HELD_OUT, FIT)


def folds_of_groups(groups: Sequence[str], labels: Sequence[str]) -> np.ndarray:
    """A group is held out whole, and by its name, so that a later task puts it in the same fold.

    That gives way where it would leave a class with no held-out group, or with no other.
    """
    hashes = {group: zlib.crc32(group.encode(errors="replace")) for group in groups}
    members = defaultdict(set)
    for group, label in zip(groups, labels, strict=True):
        members[label].add((hashes[group], group))
    classes = [[group for _, group in sorted(members[label])] for label in sorted(members)]
    held = {group for group, number in hashes.items() if number % ONE_IN == 1}
    for own in classes:
        if len(own) > 1 and held.isdisjoint(own):
            held.add(own[0])
    for own in classes:
        if held.issuperset(own):
            held.remove(own[-1])
    return np.array([HELD_OUT if group in held else FIT for group in groups])
