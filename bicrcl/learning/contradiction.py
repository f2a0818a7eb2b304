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
from torch import Tensor
from torch.nn import functional

from bicrcl.data.imageset import ImageSet
from bicrcl.data.targets import UNKNOWN, Findings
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
TRUST = 0.5  # in a finding's log odds, whose calibration may rest on a few held-out positives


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
    named = ({*x.known} if isinstance(x, Findings) else {x} for x in task.images.labels)
    rows = torch.tensor([row for row, names in enumerate(named) if names & known][:MOST])
    one_class = heads.weights.shape[-1] < 2 and not task.images.multi_label
    if len(rows) < LEAST or one_class or not heads.familiarity.sensitivity:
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
    probabilities = network.fusion(logits[:, None])[0].cpu()
    images = task.images.take(rows[familiar].tolist())
    if images.multi_label:
        by_name = zip(image_counts(earlier), probabilities[familiar].double().T, strict=True)
        return _judge_findings({n: p for n, p in by_name if n in known}, images, task.record)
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
    found = []
    for target in _blamed(np.bincount(targets, evidence), np.bincount(targets)):
        others = Counter(answers[(targets == target) & (answers != target)].tolist())
        like = {classes[answer]: count for answer, count in others.most_common()}
        found.append(Contradiction(classes[target], record.images[classes[target]], like))
    return found


def _judge_findings(
    probabilities: dict[str, Tensor], images: ImageSet, record: TaskRecord
) -> list[Contradiction]:
    """Right labels put a finding's positives above its negatives, whatever their mix."""
    names, groups = [*probabilities], torch.tensor(images.group_numbers())
    labels = torch.from_numpy(images.targets(names))
    evidence, counts = np.zeros(len(names)), (labels != UNKNOWN).sum(0).numpy()
    for at, (name, column) in enumerate(zip(names, labels.T, strict=True)):
        known = column != UNKNOWN
        present, weights = column[known].double(), 1 / groups[known].bincount()[groups[known]]
        odds = TRUST * probabilities[name][known].logit(SURPRISE / 2)
        evidence[at] = _least_loss(odds, present, weights) - _least_loss(0 * odds, present, weights)
    return [
        Contradiction(names[at], record.images[names[at]], {}) for at in _blamed(evidence, counts)
    ]


def _least_loss(odds: Tensor, present: Tensor, weights: Tensor) -> float:
    """Of these log odds, with the common shift that suits the labels best."""
    shifted = odds + torch.linspace(-8, 8, 161)[:, None]
    return float(((functional.softplus(shifted) - present * shifted) * weights).sum(1).min())


def _blamed(by_label: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The labels to blame, given the log odds that each one's images are wrong, and their count."""
    # Any label might stand out by chance, so each has the odds of being picked against it.
    beyond = by_label - math.log(np.count_nonzero(counts) or 1)
    if by_label.sum() > math.log(ODDS):
        # Name those that are wrong beyond doubt, if there are any. No one image can be.
        surest_first = beyond > math.log(ODDS), beyond > 0, by_label > 0
        return np.flatnonzero(next(filter(np.any, surest_first)))
    # Two folders may have been swapped among right ones.
    stand_out = counts[beyond > 0].sum() >= LEAST and beyond[beyond > 0].sum() > math.log(ODDS)
    return np.flatnonzero((beyond > 0) & stand_out)


def log_odds(probabilities: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """[N, classes] and [N] → [N]: above 0 where a label is likelier if the labels are wrong."""
    count, classes = probabilities.shape
    right = (1 - SURPRISE) * probabilities[np.arange(count), targets] + SURPRISE / classes
    wrong = (1 - right) / (classes - 1)
    agrees = (probabilities.argmax(1) == targets).any()
    return np.log(wrong / right / (1 if agrees else ONLY_MISTAKES))
