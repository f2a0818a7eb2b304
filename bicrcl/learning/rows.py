"""How images enter the sums: each has a weight and a fold, and gives a row for each view.

A row is rounded to 8 bits before it is added. Its h then comes out the same on any machine, so the
ledger can keep the row, and forgetting can subtract exactly what was added.
"""

import zlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bicrcl.config import Config
from bicrcl.data.imageset import ImageSet
from bicrcl.data.sample import Sample
from bicrcl.learning.statistics import FIT, HELD_OUT
from bicrcl.learning.views import BY_USE, planned_views
from bicrcl.nn.heads import AnalyticHeads

ONE_IN = 5  # images of a class, of which one is held out


class Entries(NamedTuple):
    """One value for each image. All but the first are fixed when it arrives."""

    targets: Tensor  # its class's index, or -1 once that is retired
    weights: Tensor
    folds: Tensor
    views: Tensor  # uint8, with a bit for each


class Rows(NamedTuple):
    """One value for each row: first the images as they are, in their order, then other views."""

    owners: Tensor  # each row's image
    views: Tensor
    targets: Tensor
    weights: Tensor  # an image's is divided among its rows
    folds: Tensor

    @classmethod
    def of(cls, entries: Entries) -> "Rows":
        present = torch.stack([entries.views >> view & 1 for view in BY_USE])
        places, owners = present.nonzero().T
        about = entries.targets.long(), entries.weights / present.sum(0), entries.folds
        return cls(owners, torch.tensor(BY_USE)[places], *(column[owners] for column in about))

    def take(self, rows: Tensor | slice, device: torch.device | None = None) -> "Rows":
        return Rows._make(column[rows].to(device) for column in self)

    def samples(self, images: ImageSet) -> list[Sample]:
        pairs = zip(self.owners.tolist(), self.views.tolist(), strict=True)
        return [replace(images.samples[owner], view=view) for owner, view in pairs]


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

    def hidden(self, rows: Tensor | slice) -> Tensor:
        """[rows, learners, width]."""
        return hidden_of(self.heads, self.rounded[rows])


def plan_entries(images: ImageSet, counts: dict[str, int], config: Config) -> Entries:
    """`counts` gives each class's images in this task and earlier ones."""
    weighted = config.balance_classes is True
    weights = [1 / counts[label] if weighted else 1.0 for label in images.labels]
    views = {label: planned_views(images, label, counts[label], config) for label in images.classes}
    return Entries(
        torch.from_numpy(images.targets([*counts])).int(),
        torch.tensor(weights, dtype=torch.float64),
        torch.from_numpy(assign_folds(images, counts, config.folds == "hash")).byte(),
        torch.from_numpy(np.array([views[label] for label in images.labels], np.uint8)),
    )


def assign_folds(images: ImageSet, counts: dict[str, int], by_hash: bool = False) -> np.ndarray:
    """Each image's fold. `counts` gives each class's images in this task and earlier ones.

    By its hash, an image's fold does not depend on which others are learnt, or in what order.
    """
    if images.groups is not None:
        return folds_of_groups(images.groups, images.labels)
    if by_hash and all(images.keys):
        return folds_of_groups([key.hex() for key in images.keys], images.labels)
    earlier = Counter(counts) - Counter(images.labels)
    return folds_of(images.ranks() + [earlier[label] for label in images.labels])


def folds_of(ranks: np.ndarray) -> np.ndarray:
    """Every fifth image of a class is held out, from its second: a class of two has one too."""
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
