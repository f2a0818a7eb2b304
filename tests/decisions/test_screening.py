"""Nobody is cleared without being judged."""

import csv
import io
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import bicrcl
from bicrcl.decisions.answers import Batch
from bicrcl.decisions.groups import group_predictions
from bicrcl.decisions.scores import Scores
from bicrcl.decisions.screening import Aggregate, Screening
from bicrcl_export import export
from support import command, json_lines


def batch_of(cases, screening):
    """Each case is (risk, unfamiliar), or None for an unreadable image."""
    risks, flags = np.array([c for c in cases if c], np.float32).reshape(-1, 2).T
    scores = Scores(np.stack([1 - risks, risks], 1), *np.zeros((3, len(risks))), 0.5 + flags)
    errors = {row: "empty file" for row, case in enumerate(cases) if not case}
    return Batch(
        [f"{n}.png" for n in range(len(cases))], errors, scores, ["well", "ill"], 1, screening
    )


def patient(cases, threshold, aggregate=None):
    batch = batch_of(cases, Screening(["ill"], threshold, aggregate))
    (answer,) = group_predictions(batch, ["p"] * len(cases), Aggregate(None), ["ill"])
    return answer


cases = st.lists(st.none() | st.tuples(st.floats(0, 1, width=32), st.booleans()), min_size=1)


@given(cases, st.floats(0, 1))
def test_only_a_judged_image_is_cleared_and_a_patient_only_with_all_of_theirs(cases, threshold):
    batch = batch_of(cases, screening := Screening(["ill"], threshold))
    answers = list(batch.predictions())
    for case, answer in zip(cases, answers, strict=True):
        risky = "threshold" if case and case[0] >= threshold else None
        reason = "unreadable" if not case else "unfamiliar" if case[1] else risky
        assert (answer["refer"], answer["refer_reason"]) == (bool(reason), reason)
    assert (batch.risks(screening) >= threshold).tolist() == [a["refer"] for a in answers]
    assert patient(cases, threshold)["refer"] == any(answer["refer"] for answer in answers)


def test_a_threshold_that_was_set_on_groups_keeps_its_aggregate():
    one_in_six = [(0.9, False)] + [(0.0, False)] * 5
    assert patient(one_in_six, 0.3)["refer_reason"] == "threshold"
    assert not patient(one_in_six, 0.3, "mean")["refer"]
    assert patient(one_in_six, 0.4, "top-2")["refer"]
    assert patient([*one_in_six, None], 1, "mean")["refer_reason"] == "unreadable"
    odd = patient([*one_in_six, (0.0, True), (0.0, True)], 0.3, "mean")
    assert (odd["refer_reason"], odd["drivers"]) == ("unfamiliar", ["6.png", "7.png"])


@pytest.fixture(scope="module")
def clinic(screening_bundle, files, tmp_path_factory):
    """Patient 1 has one ill image in six, 2 an odd one, 3 a broken one, and 4 nothing of note."""
    folder, model = tmp_path_factory.mktemp("clinic"), bicrcl.load(screening_bundle)
    answers = model.predict(files)
    well = next(a["path"] for a in answers if not a["refer"] and a["label"] == "dog")
    ill = next(a["path"] for a in answers if a["refer_reason"] == "threshold")
    for name in ("ant", "dog"):
        (folder / name).mkdir()
    for number in range(1, 5):
        for image in range(5):
            shutil.copy(well, folder / "dog" / f"p{number}_{image}.png")
    shutil.copy(ill, folder / "ant" / "p1_ill.png")
    Image.new("RGB", (9, 9), "red").save(folder / "ant" / "p2_odd.png")
    (folder / "ant" / "p3_broken.png").touch()
    return folder


def test_the_command_and_python_refer_and_say_why(screening_bundle, clinic):
    arguments = ["bicrcl-predict", screening_bundle, clinic / "ant"]
    answers = json_lines(command(*arguments, "--json", status=1))
    reasons = ["threshold", "unfamiliar", "unreadable"]
    assert [(a["refer"], a["refer_reason"], a["version"]) for a in answers] == [
        (True, reason, 1) for reason in reasons
    ]
    assert bicrcl.load(screening_bundle).predict(clinic / "ant") == answers
    rows = csv.DictReader(io.StringIO(command(*arguments, "--csv", status=1).stdout))
    assert [(r["refer"], r["refer_reason"], r["version"]) for r in rows] == [
        ("true", reason, "1") for reason in reasons
    ]
    lines = [line.split("\t")[3:] for line in command(*arguments, status=1).stdout.splitlines()]
    assert lines == [["refer"], ["unfamiliar", "refer"], ["unreadable", "refer"]]
    (summary,) = json_lines(command(*arguments, "--summary", "--json", status=1))
    assert (summary["referred"], summary["failed"], summary["version"]) == (100, 1, 1)
    assert bicrcl.load(screening_bundle).summarise(clinic / "ant") == summary


def test_a_run_refers_by_a_threshold_that_is_given(paper_run, clinic):
    answers = bicrcl.load(paper_run).predict(clinic / "ant", positive="dog", threshold=1)
    assert [a["refer_reason"] for a in answers] == [None, "unfamiliar", "unreadable"]
    assert not any("version" in answer for answer in answers)


@pytest.mark.parametrize("flags", [[], ["--aggregate", "mean"]])
def test_one_referred_image_refers_its_patient(screening_bundle, clinic, flags):
    flags = ["--group-by", r"(p\d)_", "--json", *flags]
    answers = json_lines(command("bicrcl-predict", screening_bundle, clinic, *flags, status=1))
    assert [a["refer_reason"] for a in answers] == ["threshold", "unfamiliar", "unreadable", None]
    assert {a["version"] for a in answers} == {1}
    model, images = bicrcl.load(screening_bundle), sorted(clinic.rglob("*.png"))
    assert model.predict_groups(images, [image.name[:2] for image in images]) == answers
    (result,) = json_lines(command("bicrcl-eval", screening_bundle, clinic, *flags, status=1))
    found = result["screening"]
    assert (found["positives"], found["sensitivity"], found["specificity"]) == (3, 100, 100)


def test_eval_counts_what_predict_refers(screening_bundle, clinic):
    found = bicrcl.load(screening_bundle).evaluate(clinic)["screening"]
    assert (found["positives"], found["negatives"], found["sensitivity"]) == (3, 20, 100)
    assert found["referred"] == pytest.approx(100 * 3 / 23)


def test_a_bundle_keeps_the_aggregate_of_its_threshold(run, clinic, tmp_path):
    by = {"group_by": r"(p\d)_", "positive": "ant"}
    assert (
        bicrcl.load(run).evaluate(clinic, sensitivity=90, **by)["screening"]["aggregate"] == "mean"
    )
    options = {"positive": "ant", "threshold": 0.3, "aggregate": "mean", "precision": "fp32"}
    export(run, tmp_path / "bundle", **options)
    model = bicrcl.load(tmp_path / "bundle")
    answers = model.predict_groups(clinic, by["group_by"])
    assert [a["refer_reason"] for a in answers] == [None, None, "unreadable", None]
    assert model.evaluate(clinic, **by)["screening"]["referred"] == 25
    with pytest.raises(bicrcl.BicrclError, match="set on groups by their mean"):
        model.predict_groups(clinic, by["group_by"], "max")
