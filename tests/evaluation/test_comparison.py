"""The figures of `bicrcl-eval`, and its gate."""

import re
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest
from sklearn import metrics

import bicrcl
from bicrcl.data.imageset import ImageSet
from bicrcl.decisions.answers import Batch
from bicrcl.decisions.scores import Scores
from bicrcl.decisions.screening import Screening
from bicrcl.evaluation.comparison import Gate, in_words
from bicrcl.evaluation.figures import assess
from bicrcl.evaluation.scoring import Evaluation
from bicrcl.metrics.classification import calibration_error, reliability
from bicrcl.metrics.falls import Fall
from bicrcl.metrics.intervals import paired_interval, wilson
from bicrcl_export import export, promote
from support import CLASSES, command, json_lines, picture, write_classes


@given(st.integers(0, 2**31))
def test_the_figures_are_those_of_scikit_learn(seed):
    random = np.random.default_rng(seed)
    truth, scores = np.arange(60) % 4 - 1, random.dirichlet([1, 1, 1], 60).round(1)  # with ties
    unfamiliarity = random.uniform(0.1, 2, 60)
    found = assess([*"abc"], truth, Scores(scores, *np.zeros((3, 60)), unfamiliarity))
    assert found["unfamiliar"]["auroc"] == pytest.approx(
        metrics.roc_auc_score(truth < 0, unfamiliarity)
    )
    truth, scores = truth[truth >= 0], scores[truth >= 0]
    for index, row in enumerate(found["per_class"].values()):
        real, called = truth == index, scores.argmax(1) == index
        assert row["sensitivity"] == pytest.approx(100 * metrics.recall_score(real, called))
        assert row["specificity"] == pytest.approx(100 * metrics.recall_score(~real, ~called))
        assert row["f1"] == pytest.approx(100 * metrics.f1_score(real, called))
        assert row["auroc"] == pytest.approx(metrics.roc_auc_score(real, scores[:, index]))


def test_calibration_error_by_hand():
    bins = reliability(np.array([1.0, 0.96, 0.98, 0.5]), np.array([True, True, False, True]))
    assert calibration_error(bins) == pytest.approx((3 * (0.98 - 2 / 3) + 0.5) / 4)


@given(st.integers(0, 50), st.integers(1, 50))
def test_the_interval_of_a_recall_is_that_of_scipy(hits, more):
    expected = binomtest(hits, hits + more).proportion_ci(method="wilson")
    assert wilson(hits, hits + more) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(("up", "down", "images"), [(0.01, 0.05, 40), (0.1, 0.3, 200)])
def test_the_interval_of_a_change_covers_it(up, down, images):
    draws = np.random.default_rng(0).multinomial(images, [up, down, 1 - up - down], 2000)
    ends = np.array([paired_interval(gained, lost, images) for gained, lost, _ in draws])
    assert 0.93 < np.mean((ends[:, 0] <= up - down) & (up - down <= ends[:, 1])) < 0.999


@pytest.fixture
def against(run):
    def against(new, data, margin=5, allow_missing=False):
        old = bicrcl.load(run, device="cpu")
        return new.evaluate(data, against=old, margin=margin, allow_missing=allow_missing)[
            "against"
        ]

    return against


def test_an_update_that_harms_a_class_fails(paper_run, paper_bundle, data, tmp_path):
    write_classes(tmp_path / "new" / "gnu", ["cat"], 60, "mislabelled")
    bicrcl.train(tmp_path / "new", tmp_path / "run", from_run=paper_run, device="cpu", epochs=0)
    arguments = [tmp_path / "run", data, "--against", paper_bundle, "--json"]
    done = command("bicrcl-eval", *arguments, status=1)
    update = json_lines(done)[0]["against"]
    assert "the recall of cat fell" in done.stderr
    assert (update["passed"], update["new_classes"]) == (False, ["gnu"])
    cat = update["per_class"]["cat"]
    assert cat["after"] == 0 < cat["before_interval"][0] < cat["before"]
    lost = [image for image in update["right_to_wrong"] if image["label"] == "cat"]
    assert len(lost) == cat["right_to_wrong"] == cat["before"] / 25
    assert all("/test/cat/" in image["path"] and image["predicted"] == "gnu" for image in lost)
    assert f"cat has lost {len(lost)} of its 4 images, to gnu ({len(lost)})" in done.stderr
    assert "check the labels of the images just learnt as gnu (60)" in done.stderr
    assert "Passed" in command("bicrcl-eval", *arguments[:-1], "--margin", 100).stdout


def test_a_new_class_can_be_held_to_a_floor(run, data, tmp_path):
    old = bicrcl.load(run, device="cpu")
    new = bicrcl.train(write_classes(tmp_path / "new", ["gnu"], 12), from_run=run, epochs=0)
    test = [(path, path.parent.name) for path in (data / "test").rglob("*.png")]
    gnus = [(picture(kind, 0), "gnu") for kind in ("gnu", "gnu", "gnu", "ant")]

    def problems(images, floor):
        return new.evaluate(images, against=old, margin=100, new_recall=floor)["against"][
            "problems"
        ]

    assert problems(test + gnus, 75) == []
    assert problems(test + gnus, 80) == ["the new class gnu has a recall of 75.00, not 80"]
    assert problems(test, 1) == ["the new class gnu has no test image"]


def test_a_class_with_no_test_image_fails_unless_allowed(against, run, data, tmp_path):
    shutil.copytree(data / "test", tmp_path / "test", ignore=shutil.ignore_patterns("bee"))
    model = bicrcl.load(run, device="cpu")
    assert against(model, tmp_path, 0)["problems"][0].startswith("bee has no test image")
    assert against(model, tmp_path, 0, allow_missing=True)["passed"]


def test_it_follows_changes_of_labels(against, run, data):
    model = bicrcl.load(run, device="cpu").relabel({"ant": "emmet"})
    update = against(model.relabel({"emmet": "pismire", "cat": "dog"}, "fox"), data, 100)
    counts = {name: row["images"] for name, row in update["per_class"].items()}
    assert counts == {"pismire": 4, "bee": 4, "dog": 8, "eel": 4}
    assert update["per_class"]["pismire"]["before"] > 0
    assert (update["passed"], update["retired_classes"]) == (True, ["fox"])


def test_a_class_that_was_dropped_unasked_fails(against, train, data, tmp_path):
    update = against(train(write_classes(tmp_path, CLASSES[1:], 5), epochs=0), data, 100)
    assert update["problems"] == ["the new model does not know ant"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--margin", 1], "need --against"),
        (["--against", "x", "--margin", "nan"], "number of points"),
        (["--sensitivity", 95], "need --positive"),
        (["--positive", "ant"], "needs --sensitivity"),
        (["--positive", "ants", "--sensitivity", 95], "did you mean 'ant'"),
        (["--positive", "ant", "--sensitivity", 0.95], "percentage"),
        (["--positive", "ant", "--threshold", 50], "from 0 to 1"),
        (["--aggregate", "max"], "needs --group-by"),
        (["--suspects", "list.csv"], "needs a run"),
        (["--thumbnails", 3], "needs --report"),
        (["--report", "labels.csv"], "ends in .html"),
        (["--report", "nowhere/report.html"], "not a writable folder"),
    ],
)
def test_wrong_flags_are_refused(flags, message, bundle, data):
    assert message in command("bicrcl-eval", bundle, data, *flags, status=2).stderr


def gate(before, after, earlier=None, **options):
    """Each of `before` and `after` has each class's right answers, of 18."""
    names = [f"class {number}" for number in range(len(before))]
    cases = ImageSet.of_files(map(str, range(18 * len(names))), np.repeat(names, 18).tolist())

    def answers(hits):
        labels = [
            (c + (n >= right)) % len(names) for c, right in enumerate(hits) for n in range(18)
        ]
        scores = Scores(np.eye(len(names))[labels], *np.zeros((4, len(labels))))
        return Evaluation(cases, Batch(cases.samples, {}, scores, names, None, None), cases, scores)

    falls = {name: Fall(**fall) for name, fall in (earlier or {"falls": {}})["falls"].items()}
    model = SimpleNamespace(classes=names, tasks=[], screening=None, falls=falls, number=1)
    model.location = None
    return Gate(model, model, **options).compare(answers(before), answers(after))


def test_chance_passes_and_it_says_what_would_show_a_smaller_fall():
    found = gate([15] * 8, [12, 16, *[15] * 6])
    assert found["passed"] and found["per_class"]["class 0"]["change"] < -15
    assert found["power"]["points"] == pytest.approx(100 * 7 / 18)  # as one of class 1 gained
    lines = in_words(found, "images")
    assert "a fall of 39 points in any class" in lines[0] and "one of 19 points" in lines[1]
    assert not gate([15] * 8, [9, 18, 18, *[15] * 5])["passed"]
    assert gate([15] * 8, [9, 18, 18, *[15] * 5], margin=40)["passed"]


def test_small_losses_in_many_classes_add_up():
    (problem,) = gate([15] * 8, [14] * 8)["problems"]
    assert problem.startswith("the accuracy fell from 83.33 to 77.78")


def test_small_losses_in_many_updates_add_up():
    found = None
    for right in (16, 14, 12):
        assert found is None or found["passed"]
        found = gate([right + 2, *[18] * 7], [right, *[18] * 7], found)
    assert "class 0 has fallen by 33.3 points since version 1" in found["problems"][0]


def test_referrals_are_judged_without_the_luck_of_their_thresholds():
    names, truth = ["well", "ill"], np.repeat([0, 1], [200, 40])
    cases = ImageSet.of_files(map(str, range(240)), np.array(names)[truth].tolist())
    risks = np.r_[np.linspace(0, 0.45, 200), 0.3, 0.44, np.linspace(0.55, 1, 38)]

    def problems(threshold, flagged=0, aim=None):
        def answers(threshold, flagged):
            flags = 2.0 * (np.arange(240) < flagged)
            scores = Scores(np.column_stack([1 - risks, risks]), *np.zeros((3, 240)), flags)
            batch = Batch(cases.samples, {}, scores, names, None, Screening(["ill"], threshold))
            return Evaluation(cases, batch, cases, scores)

        model = SimpleNamespace(classes=names, tasks=[], screening=True, falls={}, number=1)
        model.wanted_sensitivity, model.location = aim, None
        return Gate(model, model).compare(answers(0.44, 0), answers(threshold, flagged))["problems"]

    assert "specificity of `refer` fell" in problems(0.3)[0] and not problems(0.3, aim=100)
    assert "sensitivity of `refer` fell" in problems(0.7, aim=95)[0]
    assert not problems(0.44, flagged=25) and problems(0.44, flagged=80)


def test_a_bundle_carries_its_falls_from_verdict_to_verdict(run, bundle, data, tmp_path):
    live = shutil.copytree(bundle, tmp_path / "bundle")
    write_classes(tmp_path / "new" / "gnu", ["cat"], 60, "mislabelled")
    harmed = bicrcl.train(tmp_path / "new", from_run=run, device="cpu", epochs=0)
    export(harmed, live, update=True, stage=True)
    command("bicrcl-eval", f"{live}@2", data, "--against", live, "--margin", 100)
    promote(live)
    export(harmed, live, update=True)  # with no gate
    export(harmed, live, update=True, stage=True)
    done = command("bicrcl-eval", f"{live}@4", data, "--against", live, status=1)
    assert re.search("recall of cat has fallen by .* since version 1", done.stderr)
    assert re.search("The recall of cat has lost .* since version 1", done.stdout)
    export(
        bicrcl.load(run).learn(tmp_path / "new").learn(data / "test"), live, update=True, force=True
    )
    assert bicrcl.load(live).falls == {}  # with no gate, nobody knows what it has won back
    promote(live, 4, force=True)
    assert bicrcl.load(live).falls == {}


def test_learnt_images_are_counted_and_left_out_of_every_score(train, run, bundle, data, tmp_path):
    mixed = shutil.copytree(data / "test", tmp_path / "mixed")
    shutil.copytree(data / "train" / "ant", mixed / "ant", dirs_exist_ok=True)
    for model in (run, bundle):
        (found,) = json_lines(command("bicrcl-eval", model, mixed, "--json"))
        assert (found["images"], found["learnt"]) == (24, 12)
    assert "which flatter" in command("bicrcl-eval", bundle, mixed, "--keep-learnt").stdout
    assert "leaves none to score" in command("bicrcl-eval", run, data / "train", status=2).stderr
    assert train(data / "train", test=mixed, epochs=0).tasks[-1].test_images == 24

    moved = shutil.copytree(bundle, tmp_path / "far" / "bundle")
    done = command("bicrcl-eval", moved, mixed, "--json")
    assert json_lines(done)[0]["learnt"] is None and "--run RUN names it" in done.stderr
    assert bicrcl.load(moved).evaluate(mixed, run=run)["learnt"] == 12
    bicrcl.load(run).relabel(retire="fox").save(other := tmp_path / "other", False)
    assert "is not the run" in command("bicrcl-eval", moved, mixed, "--run", other, status=2).stderr


def test_the_gate_does_not_judge_on_what_the_new_model_has_learnt(run, bundle, data, tmp_path):
    live = shutil.copytree(bundle, tmp_path / "bundle")
    bicrcl.train(data / "test", tmp_path / "run2", from_run=run, epochs=0)
    export(tmp_path / "run2", live, update=True, stage=True)
    arguments = ["--against", live, "--allow-missing"]
    done = command("bicrcl-eval", f"{live}@2", data, *arguments, status=1)
    assert "24 images have been learnt, which leaves none to judge on" in done.stderr
    command("bicrcl-release", live, "promote", "--gated", status=1)
    some = write_classes(shutil.copytree(data / "test", tmp_path / "some"), CLASSES[1:], 4, "other")
    done = command("bicrcl-eval", f"{live}@2", some, *arguments, status=1)
    assert "all 4 images of ant have been learnt" in done.stderr


def test_frames_are_screened_one_by_one_unless_they_are_grouped(bundle, tmp_path):
    for label in ("ant", "bee"):
        (tmp_path / label).mkdir()
        for stack in range(2):
            frames = [picture(label, f"{stack}-{frame}") for frame in range(5)]
            tifffile.imwrite(tmp_path / label / f"{stack}.tif", np.stack(frames))
    found = bicrcl.load(bundle).evaluate(tmp_path, frame="all", positive="ant", sensitivity=95)
    assert (found["screening"]["positives"], found["screening"]["sensitivity"]) == (10, 100)
