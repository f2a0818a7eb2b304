"""Do a task's labels contradict the model that they are taught to? It needs no reference image.

A right label falls on each class about as often as the model's calibrated probability says, however
the images were chosen. A wrong one falls on some other class. The odds between those two accounts
are taken for the whole task, and for the labels that stand out.
"""

import math
from collections import Counter
from dataclasses import replace

import numpy as np
import torch

from bicrcl.decisions.drift import Sums
from bicrcl.history.records import Contradiction, TaskRecord, image_counts
from bicrcl.learning.calibration import training_profile
from bicrcl.learning.ridge import CHUNK
from bicrcl.learning.rows import RowTable, unrounded
from bicrcl.learning.state import RunState, Task
from bicrcl.nn.network import Network

LEAST = 10  # images: of a class for the model to know it, and of labels for them to be judged
MOST = 4 * CHUNK  # of a task's images, which are in random order
ODDS = 20  # to one, against the labels
SURPRISE = 0.05  # of the probability is spread evenly, so that no one image can decide
# Whoever teaches only the model's mistakes has right labels that all disagree with it. Each is then
# taken to be this many times as likely.
ONLY_MISTAKES = 2


@torch.no_grad()
def find_contradictions(
    network: Network, state: RunState, task: Task, table: RowTable
) -> list[Contradiction]:
    """While the heads are still those from before the task.

    They cannot judge a new class, or any site but their main one, whose right labels would look
    wrong too.
    """
    heads, earlier = network.heads, state.tasks[:-1]
    known = {name for name, count in image_counts(earlier).items() if count >= LEAST}
    rows = torch.tensor([row for row, x in enumerate(task.images.labels) if x in known][:MOST])
    if len(rows) < LEAST or heads.weights.shape[-1] < 2 or not heads.familiarity.sensitivity:
        return []
    features = unrounded(table.rounded[rows, 0]) * heads.spread.cpu() + heads.centre.cpu()
    profile = training_profile(heads, replace(state, tasks=earlier))
    sums = Sums.for_alarms(features.numpy(), np.zeros(len(rows), bool), profile)
    if sums.alarms(profile) or 2 * sums.elsewhere > sums.images:
        return []
    hidden = torch.cat([table.take(some)[1][:, 0].float() for some in rows.split(CHUNK)])
    logits = hidden @ heads.weights[0]
    familiar = (heads.familiarity(hidden, logits)[:, 0] <= 1).cpu()
    if familiar.float().mean() < 0.5:
        return []
    probabilities = torch.softmax(logits / network.fusion.calibrated, 1).cpu()
    images = task.images.take(rows[familiar].tolist())
    return _judge(
        probabilities[familiar].double().numpy(),
        images.targets(task.classes),
        images.group_numbers(),
        task.classes,
        task.record,
    )


def _judge(
    probabilities: np.ndarray,
    targets: np.ndarray,
    groups: list[int],
    classes: list[str],
    record: TaskRecord,
) -> list[Contradiction]:
    answers, cases = probabilities.argmax(1), [*zip(groups, targets.tolist(), strict=True)]
    sizes = Counter(cases)  # a patient's images under one label count as one
    evidence = log_odds(probabilities, targets) / [sizes[case] for case in cases]
    by_label, counts = np.bincount(targets, evidence), np.bincount(targets)
    blamed = by_label > 0
    if evidence.sum() <= math.log(ODDS):
        # Two folders may have been swapped among right ones. Any label might stand out by chance,
        # so each has the odds of being picked against it.
        beyond = by_label - math.log(np.count_nonzero(counts))
        blamed = beyond > 0
        if counts[blamed].sum() < LEAST or beyond[blamed].sum() <= math.log(ODDS):
            return []
    found = []
    for target in np.flatnonzero(blamed):
        others = Counter(answers[(targets == target) & (answers != target)].tolist())
        like = {classes[answer]: count for answer, count in others.most_common()}
        found.append(Contradiction(classes[target], record.images[classes[target]], like))
    return found


def log_odds(probabilities: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """[N, classes] and [N] → [N]: above 0 where a label is likelier if the labels are wrong."""
    count, classes = probabilities.shape
    right = (1 - SURPRISE) * probabilities[np.arange(count), targets] + SURPRISE / classes
    wrong = (1 - right) / (classes - 1)
    agrees = (probabilities.argmax(1) == targets).any()
    return np.log(wrong / right / (1 if agrees else ONLY_MISTAKES))
