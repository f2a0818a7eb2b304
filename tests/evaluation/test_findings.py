"""The figures of a model of several findings."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from bicrcl.decisions.scores import Scores
from bicrcl.evaluation.figures import assess
from bicrcl.evaluation.report import render_report
from bicrcl.history.accuracy import summarise
from bicrcl.history.labels import rewrite_history
from bicrcl.history.records import TaskRecord


def scores_of(probabilities, thresholds):
    probabilities = np.array(probabilities, float)
    return Scores(probabilities, *np.zeros((4, len(probabilities))), thresholds=thresholds)


def test_figures_worked_by_hand():
    truth = np.array([[1, 0, -1], [1, 0, -1], [0, 0, -1], [0, -1, -1], [-1, 0, -1], [-1, -1, -1]])
    first = [0.9, 0.3, 0.5, 0.1, 1, 1]
    found = assess([*"abc"], truth, scores_of(np.c_[first, [0.25] * 6, first], [0.3, 0.5, 0.5]))
    a, b, c = found["per_class"].values()
    assert (a["auroc"], a["sensitivity"], a["specificity"], a["threshold"]) == (0.75, 100, 50, 0.3)
    assert a["ece"] == pytest.approx((0.1 + 0.7 + 0.5 + 0.1) / 4)
    assert (b["auroc"], b["sensitivity"], b["specificity"], b["ece"]) == (None, None, 100, 0.25)
    assert (c["images"], c["auroc"], c["ece"], c["specificity"]) == (0, None, None, None)
    assert (found["images"], found["mean_auroc"]) == (5, 0.75)
    assert not {"accuracy", "balanced_accuracy", "confusion"} & {*found}
    page = render_report([], found).decode()
    assert "Per finding" in page and "accuracy" not in page.partition("This model does not")[0]


def drawn(random, count, findings=3):
    truth = (random.random((count, findings)) < 0.3).astype(int)
    return truth, 1 / (1 + np.exp(1 - truth - random.normal(size=truth.shape)))


def test_an_unknown_label_counts_in_no_auroc():
    truth, probabilities = drawn(random := np.random.default_rng(0), 200)
    truth[random.random(truth.shape) < 0.3] = -1
    found = assess([*"abc"], truth, scores_of(probabilities := probabilities.round(1), [0.5] * 3))
    areas = [
        roc_auc_score(t[t >= 0], p[t >= 0]) for t, p in zip(truth.T, probabilities.T, strict=True)
    ]
    assert [row["auroc"] for row in found["per_class"].values()] == pytest.approx(areas)
    assert found["mean_auroc"] == pytest.approx(np.mean(areas))


def test_copies_of_a_patients_image_narrow_no_interval():
    truth, probabilities = drawn(np.random.default_rng(0), 150)
    once = assess([*"abc"], truth, scores_of(probabilities, [0.5] * 3))
    copies = truth.repeat(4, 0), scores_of(probabilities.repeat(4, 0), [0.5] * 3)
    grouped = assess([*"abc"], *copies, [f"{n // 4:03}" for n in range(600)])
    assert grouped["patients"] == 150
    assert grouped["mean_auroc_interval"] == pytest.approx(once["mean_auroc_interval"])
    for key in ("auroc", "sensitivity", "specificity", "ece"):
        ends = [found["per_class"]["a"][f"{key}_interval"] for found in (once, grouped)]
        assert ends[0] == pytest.approx(ends[1])
    naive = assess([*"abc"], *copies)["mean_auroc_interval"]
    assert np.ptp(naive) < 0.6 * np.ptp(once["mean_auroc_interval"])


def test_the_interval_of_the_mean_auroc_covers_it(monkeypatch):
    monkeypatch.setattr("bicrcl.evaluation.figures.calibration_interval", lambda *_: None)
    random, covered = np.random.default_rng(0), 0
    for _ in range(200):
        truth, probabilities = drawn(random, 100)
        low, high = assess([*"abc"], truth, scores_of(probabilities, [0.5] * 3))[
            "mean_auroc_interval"
        ]
        covered += low <= 0.76025 <= high  # Φ(1 / √2)
    assert 184 <= covered <= 198


def test_the_history_follows_a_finding_through_its_renaming():
    tasks = [TaskRecord(["a"], {}, aurocs={"a": 0.9})]
    tasks.append(TaskRecord(["b"], {}, aurocs={"a": 0.7, "b": 0.6}))
    rewrite_history(tasks, {"a": "z"})
    tasks.append(TaskRecord(["c"], {}, aurocs={"z": 0.8, "b": 0.6, "c": None}))
    metrics = summarise(tasks)
    matrix = {"z": [0.9, 0.7, 0.8], "b": [None, 0.6, 0.6], "c": [None] * 3}
    assert metrics["auroc_matrix"] == matrix and "acc_last" not in metrics
    assert (metrics["auroc_last"], metrics["forgetting"]) == pytest.approx((0.7, 0.05))
    assert b"Learnt and forgotten" in render_report(tasks, None)
