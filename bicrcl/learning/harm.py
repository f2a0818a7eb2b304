"""Which views would teach a wrong diagnosis? The task's own images tell, each left out in turn.

A flip must look as much like its class as the image does. A changed view need not, since the model
has yet to learn that JPEG changes nothing. It must only leave the images as they are no worse off.
"""

from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from bicrcl.config import Config
from bicrcl.data.imageset import ImageSet
from bicrcl.data.views import KINDS, MOVES, View, is_changed
from bicrcl.learning.leave_one_out import left_out, left_out_logits
from bicrcl.learning.ridge import CHUNK
from bicrcl.learning.rows import CHANGED_SHARE, Entries, Rows, RowTable
from bicrcl.learning.statistics import Statistics
from bicrcl.utils.progress import log

# A flip is harmful if it lowers its class's own logit by this much, and beyond chance.
HARM, STANDARD_ERRORS = 0.05, 2.5
# Changes are, if they raise the squared error of all the images by the first, or a class's by the
# second: one class often gains a little at another's cost.
RISE, CLASS_RISE = 0.015, 0.1
SAMPLE = 192  # images on which changes are judged
RIDGE = 0.06  # of a row's energy: about the β that cross-validation finds
VIEW_WEIGHT = CHANGED_SHARE / (1 - CHANGED_SHARE) / 2  # of each of two, against their image


def without_harmful_views(
    table: RowTable,
    images: ImageSet,
    entries: Entries,
    earlier: Callable[[], Statistics],
    config: Config,
) -> tuple[RowTable, Entries]:
    """Flips are judged if `symmetry` is "auto", by heads that go on from the `earlier` sums."""
    rows, planned = table.rows, len(table.rounded) - len(images)
    changed = torch.tensor([*map(is_changed, rows.views)])
    keep, flips = torch.ones_like(changed), (~changed).nonzero()[:, 0]
    if len(flips) > len(images) and config.symmetry == "auto":
        flipped = RowTable(table.heads, part := rows.take(flips), table.rounded[flips])
        own = _own_logits(flipped, images, earlier(), config)
        sides = torch.from_numpy(part.targets.values).view(len(own), -1)
        for logits, classes in zip(own.T, sides.T, strict=True):  # once, or for each finding
            keep[flips] &= harmless(logits, part.owners, part.views, classes)
        one_sided = torch.isin(rows.classes, rows.classes[~keep])
        keep &= ~(changed & one_sided & _having(rows, *(move.kind for move in MOVES)))
    if changed.any() and (kinds := harmful_changes(table, images, keep & changed)):
        log.info("The classes differ in what these changes alter: %s", ", ".join(kinds))
        keep &= ~(changed & _having(rows, *kinds))
    if not keep.all():
        entries = entries._replace(views=[[] for _ in entries.views])
        for row in keep.nonzero()[:, 0].tolist():
            entries.views[rows.owners[row]].append(rows.views[row])
        table = table._replace(rows=Rows.of(entries), rounded=table.rounded[keep])
    if views := len(table.rounded) - len(images):
        log.info("Adding %d other views of the images", views)
    if views < planned:
        log.info("Leaving out %d views that would blur the classes", planned - views)
    return table, entries


def _having(rows: Rows, *kinds: str) -> Tensor:
    return torch.tensor([any(change.kind in kinds for change in view) for view in rows.views])


def harmful_changes(table: RowTable, images: ImageSet, changed: Tensor) -> list[str]:
    """While the `changed` rows do harm, the kind whose rows do the most is left out.

    A small kernel system corrects the heads from before the task, so no large solve is needed.
    """
    sample = torch.from_numpy(images.ranks()).argsort(stable=True)[:SAMPLE]
    chosen = torch.isin(table.rows.owners, sample) & (table.rows.plain | changed)
    rows, hidden = table.take(chosen.nonzero()[:, 0])
    hidden, before, plain = hidden[:, 0], table.heads.weights[0].double(), rows.plain
    classes = max(rows.targets.width, before.shape[1])
    prior = functional.pad(hidden @ before, (0, classes - before.shape[1]))
    labels, kernel = hidden.new_tensor(rows.targets.matrix(classes)), hidden @ hidden.T
    wanted = (hidden.new_tensor(rows.targets.wanted(classes)) - prior) * (known := ~labels.isnan())
    ridge = RIDGE * kernel.diagonal().mean() / torch.where(plain, 1, VIEW_WEIGHT)
    groups = rows.owners.new_tensor(images.group_numbers())[rows.owners]

    def errors(kept: Tensor) -> Tensor:
        own = kernel[kept][:, kept]
        influence = torch.linalg.solve(own + torch.diag(ridge[kept]), own, left=False)
        found = left_out(influence, influence @ wanted[kept], wanted[kept], groups[kept])
        return ((found - wanted[kept])[plain[kept]] * known[plain]).square().sum(1)

    unharmed, members = errors(plain), [own for own in labels[plain].T == 1 if own.any()]

    def is_harm(rises: Tensor, standard_errors: float) -> bool:
        return _rises(rises, RISE, standard_errors) or any(
            _rises(rises[own], CLASS_RISE, standard_errors) for own in members
        )

    kinds, kept = list[str](), torch.ones_like(plain)
    found, having = errors(kept), {kind: _having(rows, kind).to(plain.device) for kind in KINDS}
    # Once one kind is found to do harm, it takes less to show that another does too.
    while is_harm(found - unharmed, 1 if kinds else STANDARD_ERRORS):
        trials = {kind: errors(kept & ~has) for kind, has in having.items() if (kept & has).any()}
        kinds.append(worst := min(trials, key=lambda kind: float(trials[kind].sum())))
        found, kept = trials[worst], kept & ~having[worst]
    return kinds


def _own_logits(table: RowTable, images: ImageSet, sums: Statistics, config: Config) -> Tensor:
    """Of the images that have views, once `sums` have learnt a sample of the task as it is.

    [rows, 1]; or [rows, findings], negated where a finding is absent and 0 where it is unknown.
    """
    owners = table.rows.owners
    learnt = torch.from_numpy(images.ranks() < config.small_class // 2).nonzero()[:, 0]
    sums.make_room(len(learnt))
    for rows, hidden in map(table.take, learnt.split(CHUNK)):
        sums.add(hidden[:, 0], rows.targets, torch.ones_like(rows.weights), rows.folds)
    # Like the β that cross-validation will find, and with no need of a held-out image.
    ridge = sums.typical_eigenvalue if config.ridge == "auto" else config.ridge
    own = torch.zeros(table.rows.targets.values.shape, dtype=torch.float64).view(len(owners), -1)
    for viewed in owners[len(images) :].unique().split(CHUNK // 4):
        rows, hidden = table.take(some := torch.isin(owners, viewed).nonzero()[:, 0])
        rows = rows._replace(weights=torch.isin(some, learnt).to(rows.weights))
        logits = left_out_logits(sums, ridge, hidden[:, 0], rows, config)
        if rows.targets.multi_label:
            signs = logits.new_tensor(2 * rows.targets.matrix(logits.shape[1]) - 1).nan_to_num()
            own[some] = (logits * signs).cpu()
        else:
            own[some] = logits.gather(1, rows.classes[:, None]).cpu()
    return own


def harmless(own_logits: Tensor, owners: Tensor, views: list[View], classes: Tensor) -> Tensor:
    """Which rows to keep. Each has its class's logit from a head that saw no view of its image.

    A view of an image should look as much like its class as the image does. Where the side of a
    lesion is the label, the mirrored one does not. The images themselves are the first rows.
    """
    falls, keep = own_logits[owners] - own_logits, torch.ones_like(owners, dtype=torch.bool)
    alike = defaultdict(list)
    for row, view in enumerate(views):
        if view:
            alike[view].append(row)
    for rows in map(torch.tensor, alike.values()):
        # With few images a class, only all the classes together may show the harm.
        harms_some = _rises(falls[rows], HARM)
        for own in (rows[classes[rows] == index] for index in classes[rows].unique()):
            if _rises(falls[own], HARM) or (harms_some and falls[own].mean() > 0):
                keep[own] = False
    return keep


def _rises(values: Tensor, least: float, standard_errors: float = STANDARD_ERRORS) -> bool:
    """Whether their mean is above `least`, and beyond chance."""
    error = float(values.std()) / len(values) ** 0.5 if len(values) > 1 else 0
    return float(values.mean()) > max(least, standard_errors * error)
