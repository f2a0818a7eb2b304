"""What each image added to the sums, sealed under a key that only the image or its receipt gives.

Both the id under which an image is filed and the key of its rows are derived, by HKDF, from the
hash of its pixels. The cipher is AES-SIV, which needs no random number, so a run stays repeatable.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import compress
from typing import NamedTuple, cast

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers.aead import AESSIV
from torch import Tensor

from bicrcl.data.imageset import ImageSet
from bicrcl.data.receipts import ANY_LABEL
from bicrcl.data.targets import UNKNOWN, Findings, Targets
from bicrcl.data.views import as_text, from_text
from bicrcl.decisions.drift import LEAST_HIDDEN, Cloud
from bicrcl.errors import BicrclError, listing
from bicrcl.history.holdings import Place, derived, id_of
from bicrcl.history.labels import follow, label_changes, whole_classes
from bicrcl.learning.rows import Entries, Rows, RowTable, unrounded
from bicrcl.learning.state import RunState
from bicrcl.utils.progress import log

TAG = 16  # the bytes that the cipher adds


def _cipher(key: bytes) -> AESSIV:
    return AESSIV(derived(key, b"rows", 64))


def _tensor(parts: Iterable[bytes]) -> Tensor:
    content = bytearray()
    for part in parts:
        content += part
    return torch.from_numpy(np.frombuffer(content, np.uint8))


def _totals(rounded: Tensor) -> Tensor:
    """The sum of these rows' φ, and last that of its squares. In float64 both add up exactly."""
    rows = map(unrounded, rounded.split(1024))
    parts = (torch.cat([some, some.double().square().sum(1, True).float()], 1) for some in rows)
    return torch.stack([part.sum(0, dtype=torch.float64) for part in parts]).sum(0)


class Page(NamedTuple):
    """One task's images."""

    ids: Tensor  # uint8 [N, 16]
    # This and the next three are `Entries`. A retired class's index is -1.
    targets: Tensor
    weights: Tensor
    folds: Tensor
    views: Tensor  # uint8: a line of text for each image
    sizes: Tensor  # [N]: the bytes of its sealed rows
    sealed: Tensor  # uint8: every image's, one after another
    # A page may have no rows. It then has its files' hashes as ids, and its task's adapters,
    # [1 or 2 learners, all of one's values], with which the rows can be computed again.
    adapters: Tensor
    # `_totals` of the images as they are, by which their site is known. Few images have none.
    totals: Tensor = torch.zeros(0)
    again: Tensor = torch.zeros(0, dtype=torch.bool)  # `Targets.again`, for findings

    @classmethod
    def of(cls, keys: list[bytes], entries: Entries, rounded: Tensor) -> "Page":
        """`rounded` has the rows of all the images."""
        own = Rows.of(entries).by_image()
        sealed = _tensor(
            _cipher(key).encrypt(rounded[rows].numpy().tobytes(), None)
            for key, rows in zip(keys, own, strict=True)
        )
        sizes = (torch.tensor([*map(len, own)]) * rounded[0].numel() + TAG).int()
        ids, views = _tensor(map(id_of, keys)).view(-1, 16), _tensor(map(as_text, entries.views))
        targets = torch.from_numpy(entries.targets.values).int()
        page = cls(
            ids, targets, entries.weights, entries.folds, views, sizes, sealed, torch.zeros(0)
        )
        if entries.targets.again is not None:
            page = page._replace(again=torch.from_numpy(entries.targets.again))
        if len(keys) < LEAST_HIDDEN:
            return page
        plain = torch.stack([rows[0] for rows in own])
        return page._replace(totals=_totals(rounded[plain, 0]))

    @property
    def first(self) -> Tensor:
        """Which images count here, and not in an earlier task or a class that is retired."""
        return ~self.again if self.targets.ndim > 1 else self.targets >= 0

    def cloud(self) -> Cloud | None:
        """Of its images, if it has their totals and enough of them are in classes still known."""
        if not len(self.totals) or self.first.sum() < LEAST_HIDDEN:
            return None
        means = self.totals.numpy() / len(self.ids)
        return Cloud(len(self.ids), means[:-1], means[-1] - means[:-1] @ means[:-1])

    def entries(self, images: list[int]) -> Entries:
        again = self.again[images].numpy() if len(self.again) else None
        targets, lines = Targets(self.targets[images].long().numpy(), again), self._lines()
        views = [from_text(lines[at]) for at in images]
        return Entries(targets, self.weights[images], self.folds[images], views)

    def _lines(self) -> list[bytes]:
        return self.views.numpy().tobytes().splitlines(keepends=True)

    def unseal(self, images: Sequence[int], keys: Sequence[bytes]) -> list[Tensor]:
        """Each image's rounded rows, as int8 in one line."""
        ends = self.sizes.cumsum(0)
        parts = (self.sealed[ends[at] - self.sizes[at] : ends[at]].numpy() for at in images)
        return [
            _tensor([_cipher(key).decrypt(part.tobytes(), None)]).view(torch.int8)
            for key, part in zip(keys, parts, strict=True)
        ]

    def without(self, images: Sequence[int], keys: Sequence[bytes]) -> "Page":
        totals = torch.zeros(0)
        if len(self.totals) and len(self.ids) - len(images) >= LEAST_HIDDEN:
            width = len(self.totals) + 3  # of a rounded row, of which the plain one is first
            plain = torch.stack([rows[:width] for rows in self.unseal(images, keys)])
            totals = self.totals - _totals(plain)
        staying = torch.ones(len(self.ids), dtype=torch.bool)
        staying[list(images)] = False
        ends, going = self.sizes.cumsum(0), ~staying
        cuts = torch.stack([ends[going] - self.sizes[going], ends[going]], 1).flatten()
        sealed = torch.cat(self.sealed.tensor_split(cuts)[::2])
        views = _tensor(compress(self._lines(), staying.tolist()))
        columns = [column[staying] for column in (self.ids, self.targets, self.weights, self.folds)]
        rest = self.adapters, totals, self.again[staying[: len(self.again)]]
        return Page._make([*columns, views, self.sizes[staying], sealed, *rest])

    def regrouped(self, places: list[int]) -> "Page":
        """`places` has each class's new index, or -1."""
        if self.targets.ndim == 1:
            return self._replace(targets=self.targets.new_tensor([*places, -1])[self.targets])
        targets = self.targets.new_full((len(self.ids), max(places) + 1), UNKNOWN)
        for column, place in zip(self.targets.T, places, strict=False):
            if place >= 0:
                targets[:, place] = targets[:, place].maximum(column)
        return self._replace(targets=targets)


def pages(state: RunState) -> dict[int, Page]:
    """By their task's index. A task that recorded no images has none."""
    tasks = enumerate(task.id for task in state.tasks)
    return {index: Page(**state.ledger[task]) for index, task in tasks if task in state.ledger}


def find(state: RunState, images: ImageSet) -> tuple[dict[Place, int], dict[int, str]]:
    """The image that is at each of its places under its label; and why others are at none."""
    since = [label_changes(state.tasks[task:]) for task in range(len(state.tasks))]
    unknown, holdings = "was never learnt, or is forgotten already", state.holdings
    if not holdings.is_whole:
        unknown += (
            ", or was learnt in a task whose images the run did not record; go back to a run "
            "from before that task, and learn it again"
        )
    found, causes = dict[Place, int](), {}
    for at, learnt in enumerate(map(holdings.places, images.samples)):
        label, names = images.labels[at], sorted(set(filter(None, learnt.values())))
        # It may have the label that it was learnt with, or what that has since become. Findings
        # may have come in several tasks, and the image is one whichever are named.
        places = [
            place
            for place, name in learnt.items()
            if isinstance(name, Findings)
            or (name and (label in (name, ANY_LABEL) or name == follow(label, since[place[0]])))
        ]
        found |= dict.fromkeys(places, at)
        if names and not places:
            causes[at] = f"was learnt as {' and '.join(names)}, not as {label}"
        elif not places:
            retired = "its class was retired; forget it in a run from before that"
            causes[at] = retired if learnt else unknown
    return found, causes


def not_yet_learnt(state: RunState, images: ImageSet) -> ImageSet:
    """An image counts once. One that the run holds under another label is refused."""
    recorded = whole_classes(state.tasks)
    whole = {c: recorded.get(images.of([c]).fingerprint()) for c in images.classes if recorded}
    new: dict[tuple[bytes, str], int] = {}
    labels, clashes, holdings = [*images.labels], [], state.holdings
    for at, learnt in enumerate(map(holdings.places, images.samples)):
        sample, label = images.samples[at], images.labels[at]
        if isinstance(label, Findings):  # it may bring findings that were unknown until now
            before = cast(Findings, holdings.label(sample) or Findings())
            if wrong := label.clashes(before):
                clashes.append(f"{sample}: was learnt as {before.only(wrong)}")
            labels[at] = label.only(label.known - before.known)
            if labels[at]:
                new.setdefault((sample.key, ""), at)
        elif not (names := set(filter(None, [*learnt.values(), whole.get(label)]))):
            new.setdefault((sample.key, label), at)
        elif label not in names:
            clashes.append(f"{sample}: was learnt as {' and '.join(sorted(names))}, not {label}")
    if clashes:
        raise BicrclError(
            f"{len(clashes)} images have been learnt under another label. To correct that, also "
            f"give them to --forget, by receipt or under their old label:{listing(clashes)}"
        )
    if repeats := len(images) - len(new):
        log.info("%d images have come before under the same label, and count once", repeats)
    return replace(images, labels=labels).take(new.values())


def with_learnt_rows(
    state: RunState, images: ImageSet, table: RowTable, entries: Entries
) -> tuple[RowTable, Entries]:
    """An image that only gets more findings has the very rows that HᵀH holds of it."""
    if (again := entries.targets.again) is None or not again.any():
        return table, entries
    rounded = [table.rounded[rows] for rows in table.rows.by_image()]
    weights, folds, views = entries.weights.clone(), entries.folds.clone(), [*entries.views]
    learners, width = [0, -1][: table.rounded.shape[1]], table.rounded.shape[2]
    holdings = state.holdings
    found = {min(holdings.places(images.samples[at])): at for at in np.flatnonzero(again).tolist()}
    for task, page in pages(state).items():
        places = [place for number, place in found if number == task]
        own = [found[task, place] for place in places]
        stored, sealed = page.entries(places), page.unseal(places, images.take(own).keys)
        weights[own], folds[own] = stored.weights, stored.folds
        for at, learnt, line in zip(own, stored.views, sealed, strict=True):
            views[at], rounded[at] = learnt, line.view(len(learnt), -1, width)[:, learners]
    rows = Rows.of(entries := Entries(entries.targets, weights, folds, views))
    return RowTable(table.heads, rows, rows.arranged(rounded)), entries


def with_receipts(state: RunState, offered: ImageSet, new: ImageSet) -> ImageSet:
    """The `offered` images that a receipt, which has the key alone, will find once `new` are in."""
    keys, holdings = set(new.keys), state.holdings
    return offered.take(
        at
        for at, sample in enumerate(offered.samples)
        if sample.key in keys or holdings.places(replace(sample, file_hash=b""))
    )
