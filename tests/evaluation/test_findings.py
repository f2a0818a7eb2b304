"""The figures of a model of several findings."""

from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import bicrcl
from bicrcl.data.imageset import ImageSet
from bicrcl.data.targets import Findings
from bicrcl.decisions.answers import Batch
from bicrcl.decisions.scores import Scores
from bicrcl.decisions.screening import Aggregate, Screening
from bicrcl.errors import BicrclError
from bicrcl.evaluation.comparison import gate_for
from bicrcl.evaluation.figures import assess
from bicrcl.evaluation.report import render_report
from bicrcl.evaluation.scoring import Evaluation, under_current_names
from bicrcl.evaluation.screening import assess_screening, thresholds_for
from bicrcl.history.accuracy import summarise
from bicrcl.history.labels import rewrite_history
from bicrcl.history.records import TaskRecord
from bicrcl.metrics.falls import Fall
from support import command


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


def evaluation(truth, probabilities, groups=None, screening=None):
    names = [*"abc"][: len(truth[0])]
    labels = [Findings.of(row, names) for row in truth]
    cases = ImageSet.of_files(map(str, range(len(labels))), labels, groups)
    scores = scores_of(probabilities, [0.5] * len(names))
    return Evaluation(
        cases, Batch(cases.samples, {}, scores, names, None, screening), cases, scores
    )


def test_a_patient_has_every_finding_of_its_images():
    truth = [[1, 0, 0], [-1, -1, 0], [0, 0, 0], [0, 1, -1]]
    scored = evaluation(truth, [[0.9, 0.1, 0.2], [0.2, 0.3, 0.1], *[[0.4] * 3] * 2], [*"ppqq"])
    groups, answers = scored.by_group(Aggregate(1), [])
    assert groups.cases.targets([*"abc"]).tolist() == [[1, -1, 0], [0, 1, -1]]
    assert groups.scores.probabilities.tolist() == [[0.9, 0.3, 0.2], [0.4] * 3]
    assert [answer["predicted"] for answer in answers] == [["a"], []]


def test_a_case_is_healthy_only_if_every_positive_finding_is_known_to_be_absent():
    truth = [[1, -1, 0], [0, 1, 0], [0, -1, 0], [0, 0, 1], [0, 0, -1]]
    probabilities = [[0, 0.6, 0], [0, 0.4, 0.9], [1, 1, 1], [0, 0, 1], [0.5, 0, 0]]
    found = assess_screening(evaluation(truth, probabilities), Screening(["a", "b"]), None)
    keys = ("positives", "negatives", "sensitivity", "specificity")
    assert [found[key] for key in keys] == [2, 2, 50, 50]


def test_findings_that_were_combined_are_scored_as_one():
    tasks = [TaskRecord([*"abc"], {})]
    rewrite_history(tasks, {"a": "z", "b": "z"})
    images = evaluation([[1, -1, 0], [0, -1, 1], [0, 0, -1]], np.zeros((3, 3))).cases
    renamed = under_current_names(images, SimpleNamespace(classes=["z", "c"], tasks=tasks))
    assert renamed.targets(["z", "c"]).tolist() == [[1, 0], [-1, 1], [0, -1]]


def test_a_threshold_gives_its_sensitivity_on_other_patients():
    random, truth = np.random.default_rng(0), [[1, 0]] * 30 + [[0, 0]] * 300
    draws = (evaluation(truth, random.random((330, 2))) for _ in range(300))
    found, kept = np.transpose([thresholds_for(scored, ["a"], 90) for scored in draws])
    assert 1 - found.mean() == pytest.approx(28 / 31, abs=0.01)  # the positives are uniform
    assert {*kept} == {0.5}


def test_too_few_positives_set_no_threshold():
    scored = evaluation([[1, 1]] * 18 + [[1, 0]] + [[0, 0]] * 5, np.linspace((1, 1), (0, 0), 24))
    with pytest.raises(BicrclError, match=r"(?s)takes 19 .*b: 18 with it.*--positive a$"):
        thresholds_for(scored, ["a", "b"], 95)
    assert scored.at(thresholds_for(scored, ["a"], 95)).scores.answered[:, 0].sum() == 19


def gate(truth, before, after, earlier=None, **options):
    falls = {name: Fall(**fall) for name, fall in (earlier or {"falls": {}})["falls"].items()}
    model = SimpleNamespace(classes=[*"abc"], tasks=[], screening=None, falls=falls, number=1)
    model.location, model.multi_label = None, True
    scored = evaluation(truth, before), evaluation(truth, after)
    return gate_for(model, model, **options).compare(*scored)


def test_the_gate_tells_harm_to_a_finding_from_chance():
    random, refused = np.random.default_rng(0), 0
    for _ in range(100):  # two equally good models
        truth, shared = drawn(random, 100)
        refused += not gate(truth, *(shared + random.normal(0, 0.1, (2, 100, 3))))["passed"]
    assert refused <= 10
    harmed = shared.copy()
    harmed[:, 1] = random.random(100)
    found = gate(truth, shared, harmed)
    assert found["problems"][0].startswith("the AUROC of b fell")
    assert [row["harm"] for row in found["per_class"].values()] == [False, True, False]
    assert found["per_class"]["b"]["after"] == pytest.approx(
        100 * roc_auc_score(truth[:, 1], harmed[:, 1])
    )
    assert gate(truth, shared, shared**3)["passed"]  # it ranks them as before
    truth[:, 1] = -1
    assert "b needs test images" in gate(truth, shared, harmed)["problems"][0]
    assert gate(truth, shared, harmed, allow_missing=True)["passed"]


def test_the_gate_says_that_a_few_positives_can_show_little():
    truth, probabilities = drawn(np.random.default_rng(0), 100)
    assert gate(truth, probabilities, probabilities)["power"]["points"] == 2
    truth[:, 0] = np.arange(100) < 3
    found = gate(truth, probabilities, probabilities)
    assert found["power"]["points"] == 50 and [*found["power"]["more_images"]] == ["a"]


def test_small_falls_of_an_auroc_add_up():
    truth, probabilities = drawn(np.random.default_rng(0), 600)
    versions = [probabilities - 0.008 * step * truth * [1, 0, 0] for step in range(5)]
    found, passed = None, []
    for before, after in pairwise(versions):
        passed.append((found := gate(truth, before, after, found))["passed"])
    assert passed[0] and not passed[-1]
    assert "the AUROC of a has fallen by" in found["problems"][0]


def test_the_command_scores_findings_by_image_and_by_patient(findings_run, findings, tmp_path):
    table, page = findings / "test.csv", tmp_path / "report.html"
    flags = ["--group-by", "patient", "--sensitivity", 75, "--robustness", "--report", page]
    shown = command("bicrcl-eval", findings_run, table, *flags, "--thumbnails", 2).stdout
    assert "40 images: mean AUROC" in shown and "20 groups: mean AUROC" in shown
    assert "Refer where ant or bee or cat or dog reaches its threshold" in shown
    assert "accuracy" not in shown and "Confusion" not in page.read_text()
    model = bicrcl.load(findings_run)
    found = model.evaluate(table, positive="cat", threshold=0)
    assert found["per_class"]["cat"]["specificity"] == found["screening"]["specificity"] == 0
    assert found["per_class"]["ant"]["threshold"] == model.thresholds[0]
    assert found["mean_auroc"] == pytest.approx(model.metrics["auroc_last"])


def test_models_of_two_kinds_are_not_compared(findings_run, run, findings):
    done = command("bicrcl-eval", findings_run, findings / "test.csv", "--against", run, status=2)
    assert "the new model answers several findings an image and the old one a" in done.stderr
