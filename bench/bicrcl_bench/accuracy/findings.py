"""Several findings an image: with every label known, learnt task by task, and against two peers."""

from collections.abc import Iterator
from statistics import fmean
from typing import Any

import numpy as np
import timm
import torch

import bicrcl
from bicrcl.data.imageset import ImageSet
from bicrcl.data.loading import pixel_batches
from bicrcl.data.targets import PRESENT, UNKNOWN
from bicrcl.errors import BicrclError
from bicrcl.images import Decoding
from bicrcl.learning.statistics import FIT, HELD_OUT, Statistics
from bicrcl.metrics.classification import auroc
from bicrcl.run.model import Model
from bicrcl.utils.blame import blaming
from bicrcl.utils.iterators import chunks

Aurocs = dict[str, float]
Row = dict[str, Any]


def all_known(train: ImageSet, test: ImageSet, settings: dict[str, Any]) -> Iterator[Row]:
    yield _row("every label known", [_aurocs(bicrcl.train(train, **settings), test)[0]])


def task_by_task(
    train: ImageSet, test: ImageSet, tasks: int, settings: dict[str, Any]
) -> Iterator[Row]:
    """Each task has its own patients, and brings the next findings, the commonest first."""
    names = [name for name, _ in train.counts.most_common()]
    if tasks > len(names):
        raise BicrclError(f"--tasks must be from 1 to the {len(names)} findings, not {tasks}")
    new = [own.tolist() for own in np.array_split(names, tasks)]
    turns = np.array(train.group_numbers()) % tasks
    parts = [train.take(np.flatnonzero(turns == task)) for task in range(tasks)]
    first = bicrcl.train(parts[0].of(new[0]), **settings)
    start = _aurocs(first, test)
    for way, earlier in (("its findings and earlier ones", True), ("only its own", False)):
        model, history = Model(first.run.copy(), first.compute), [start]
        for task in range(1, tasks):
            labelled = [name for own in new[0 if earlier else task : task + 1] for name in own]
            history.append(_aurocs(model.learn(parts[task].of(labelled)), test))
        ours, as_negative = zip(*history, strict=True)
        yield _row(f"a task labels {way}", [*ours])
        yield _row("  with unknown as negative, as in L3A", [*as_negative])


def linear_probe(train: ImageSet, test: ImageSet, backbone: str) -> Iterator[Row]:
    """timm's features of the whole backbone, and a logistic regression for each finding.

    Each has the penalty that does best on the training patients, by cross-validation.
    """
    with blaming("the peer", ModuleNotFoundError, advice="pip install 'bicrcl[sklearn]' adds it"):
        from sklearn.linear_model import LogisticRegressionCV
        from sklearn.model_selection import GroupKFold
        from sklearn.preprocessing import StandardScaler
    with blaming(f"--probe {backbone}", OSError, RuntimeError):
        network: Any = timm.create_model(backbone, pretrained=True).eval()
    network.reset_classifier(0)
    mean, std = (255 * torch.tensor(network.pretrained_cfg[key]) for key in ("mean", "std"))
    size = network.patch_embed.img_size[0]

    @torch.inference_mode()
    def features(images: ImageSet) -> np.ndarray:
        batches = pixel_batches([*chunks(images.samples, 16)], size, Decoding())
        inputs = (((torch.tensor(pixels) - mean) / std).permute(0, 3, 1, 2) for pixels in batches)
        return torch.cat([*map(network, inputs)]).numpy()

    scaler = StandardScaler()
    learnt, unseen = scaler.fit_transform(features(train)), scaler.transform(features(test))
    groups, scores = np.array(train.group_numbers()), []
    for labels in train.targets(train.classes).T:
        known = labels != UNKNOWN
        folds = GroupKFold(5).split(learnt[known], groups=groups[known])
        probe = LogisticRegressionCV(Cs=np.logspace(-4, 0, 9), cv=[*folds], scoring="roc_auc")
        scores.append(probe.fit(learnt[known], labels[known]).decision_function(unseen))
    yield _row(
        "timm's features, logistic regression", [_of(np.array(scores).T, train.classes, test)]
    )


def _aurocs(model: Model, test: ImageSet) -> tuple[Aurocs, Aurocs]:
    """Its own; and those of the head that its sums give if only the positives count."""
    scores = [*model.score_all(test.samples, "scoring")]
    sums = Statistics.unpack(model.state.statistics["conservative"], model.network.device)
    positives = sums.cross.sum(0)[:, ::2]
    head = sums.gram[FIT].solve(positives, model.tasks[-1].ridge[0], sums.gram[HELD_OUT])
    features = torch.from_numpy(np.concatenate([part.features for part in scores]))
    peer = model.network.heads.project(features.to(head.device)).double() @ head
    own = np.concatenate([part.probabilities for part in scores])
    return _of(own, model.classes, test), _of(peer.cpu().numpy(), model.classes, test)


def _of(scores: np.ndarray, names: list[str], test: ImageSet) -> Aurocs:
    columns = zip(names, scores.T, test.targets(names).T, strict=True)
    areas = {n: auroc(s[y != UNKNOWN], y[y != UNKNOWN] == PRESENT) for n, s, y in columns}
    return {name: 100 * area for name, area in areas.items() if area is not None}


def _row(name: str, history: list[Aurocs]) -> Row:
    """A fall is from a finding's best AUROC after any task to its last."""
    falls = [max(h.get(x, 0) for h in history) - last for x, last in history[-1].items()]
    worst = max(falls) if len(history) > 1 else None
    return {"method": name, "mean": fmean(history[-1].values()), "fall": worst, "aurocs": history}
