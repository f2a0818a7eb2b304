"""Score images as if they had not been learnt, with no new head for each.

That finds wrong labels and harmful views, sets the threshold of `unfamiliar`, and gives each
class's learning curve: its recall on unseen images, by how many were learnt.
"""

import torch
from torch import Tensor

from bicrcl.config import Config
from bicrcl.data.targets import Targets
from bicrcl.learning.calibration import HeldOut
from bicrcl.learning.ridge import CHUNK, Fit
from bicrcl.learning.rows import Entries, Rows, RowTable
from bicrcl.learning.state import Task
from bicrcl.learning.statistics import FIT, HELD_OUT, Statistics

LEFT_OUT_ROWS = 1536  # of a task, for its threshold
IMAGES = 512  # of a task, for its curves
PARTS = (8, 4, 2)  # each in turn is learnt, and scored on the rest
LEAST = 8  # images of a class, to have a curve


def left_out_logits(
    sums: Statistics, ridge: float, hidden: Tensor, rows: Rows, config: Config
) -> Tensor:
    """Each row's logits from the head that `sums` would give without all the rows of its owner."""
    columns = torch.cat([hidden.T, sums.aims.sum(0)], 1)
    solved = sums.gram[FIT].solve_roughly(columns, ridge, sums.gram[HELD_OUT])
    solved, head = solved[:, : len(hidden)], solved[:, len(hidden) :]
    prevalence = sums.prevalence.cpu().numpy() if sums.multi_label else None
    targets = head.new_tensor(rows.targets.wanted(head.shape[1], prevalence))
    logits = left_out(hidden @ solved * rows.weights, hidden @ head, targets, rows.owners)
    return logits @ sums.balancing(head) if config.balance_classes == "means" else logits


def left_out(influence: Tensor, fitted: Tensor, targets: Tensor, owners: Tensor) -> Tensor:
    """`influence` [rows, rows] is the part of ridge's hat matrix that these rows make up."""
    logits = torch.empty_like(fitted)
    for owner in owners.unique():
        rows = torch.nonzero(owners == owner)[:, 0]
        system = -influence[rows][:, rows]
        system.diagonal().add_(1)
        logits[rows] = targets[rows] - torch.linalg.solve(system, targets[rows] - fitted[rows])
    return logits


def unseen_images(table: RowTable, task: Task, fit: Fit, config: Config) -> HeldOut:
    """The most cases of the task that can be scored as if the heads had never seen them.

    A small task has too few in its held-out fold, so each image or group is left out in turn.
    """
    groups = torch.tensor(task.images.group_numbers())
    rows = table.rows._replace(owners=groups[table.rows.owners])
    fitting = int((torch.bincount(rows.owners).cumsum(0) <= LEFT_OUT_ROWS).sum())
    if fitting <= len(rows.owners[rows.folds == HELD_OUT].unique()):
        return fit.held_out
    some = torch.nonzero(rows.owners < fitting)[:, 0]
    part, hidden = table._replace(rows=rows).take(some)
    logits = left_out_logits(fit.conservative, fit.ridges[0], hidden[:, 0], part, config)
    columns = hidden[:, 0].float(), logits[:, None].float(), part.classes, part.folds
    return HeldOut._make([*(column[part.plain] for column in columns), fit.held_out.counts])


def record_curves(
    table: RowTable,
    task: Task,
    entries: Entries,
    earlier: Statistics | None,
    fit: Fit,
    config: Config,
) -> None:
    """From the task's first images, of which a group gives one. `earlier` are the sums before.

    Given those, ridge on a few more images is a small kernel system. So the heads for many
    subsets of the task cost one large solve between them. Findings have no curves.
    """
    if task.images.multi_label:
        return
    count = min(len(task.images), CHUNK)
    groups = (task.images.groups or range(count))[:count]
    some = torch.tensor(sorted({group: row for row, group in enumerate(groups)}.values())[:IMAGES])
    (rows, hidden), weights = table.take(some), entries.weights[some].to(table.device)
    if config.balance_classes == "means":
        mass = fit.conservative.mass.sum(0)
        weights = mass.mean() / mass[rows.classes]
    curves = learning_curves(earlier, hidden[:, 0], rows.targets, weights, fit.ridges[0])
    _extend(curves, fit.held_out)
    task.record.curve = {task.classes[index]: curve for index, curve in curves.items()}


def learning_curves(
    earlier: Statistics | None, hidden: Tensor, targets: Targets, weights: Tensor, ridge: float
) -> dict[int, list[list[float]]]:
    """By class: [images, recall in %] at each size. The last leaves one image out at a time."""
    truth = torch.as_tensor(targets.indices, device=hidden.device)
    classes = int(truth.max()) + 1 if earlier is None else earlier.cross.shape[-1]
    own = hidden.new_tensor(targets.matrix(classes))
    kernel, prior = hidden @ hidden.T / ridge, torch.zeros_like(own)
    if earlier is not None:
        solved = earlier.gram[FIT].solve_roughly(hidden.T, ridge, earlier.gram[HELD_OUT])
        kernel, prior = hidden @ solved, solved.T @ earlier.cross.sum(0)
    noisy, residual = kernel + torch.diag(1 / weights), own - prior
    counts, ranks = own.sum(0), (own.cumsum(0) * own).sum(1).long() - 1
    points = []
    for parts in PARTS:
        hits = torch.zeros_like(counts)
        for part in range(parts):
            learnt = ranks % parts == part
            dual = torch.linalg.solve(noisy[learnt][:, learnt], residual[learnt])
            right = (prior + kernel[:, learnt] @ dual).argmax(1) == truth
            hits += own[right & ~learnt].sum(0)
        points.append((counts / parts, hits / (parts - 1)))
    inverse = torch.linalg.inv(noisy)
    right = (own - inverse @ residual / inverse.diagonal()[:, None]).argmax(1) == truth
    points.append((counts - 1, own[right].sum(0)))
    return {
        index: [_point(images[index], hits[index] / counts[index]) for images, hits in points]
        for index in torch.nonzero(counts >= LEAST)[:, 0].tolist()
    }


def _extend(curves: dict[int, list[list[float]]], held_out: HeldOut) -> None:
    """Where a class has far more images than its curve reaches, the held-out fold goes on."""
    right = held_out.logits[:, 0].argmax(1) == held_out.targets
    for index, curve in curves.items():
        scored = right[held_out.targets == index]
        if (learnt := 0.8 * held_out.counts[index]) > 1.5 * curve[-1][0] and len(scored) >= LEAST:
            curve.append(_point(learnt, scored.double().mean()))


def _point(images: Tensor, recall: Tensor) -> list[float]:
    return [round(float(images), 1), round(100 * float(recall), 1)]
