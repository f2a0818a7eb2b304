"""The answers of a model of several findings an image."""

import csv
import io
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import bicrcl
from archives import rows_of
from bicrcl import BicrclError
from bicrcl.decisions import rules
from bicrcl.decisions.answers import Batch
from bicrcl.decisions.groups import group_predictions
from bicrcl.decisions.scores import Scores
from bicrcl.decisions.screening import Aggregate, Screening
from support import FINDINGS, SIZE, command, findings_picture, json_lines

NAMES, THRESHOLDS = ["mass", "fluid", "hernia"], [0.5, 0.25, 0.125]


def batch_of(rows, screening=None, unfamiliar=0):
    figures = *np.zeros((3, len(rows))), np.full(len(rows), 0.5) + unfamiliar
    scores = Scores(np.array(rows, np.float32), *figures, thresholds=THRESHOLDS)
    return Batch([f"{n}.png" for n in range(len(rows))], {}, scores, NAMES, None, screening)


def patient(batch):
    (answer,) = group_predictions(batch, ["p"] * len(batch.images), Aggregate(1), [])
    return answer


def test_each_finding_meets_its_own_threshold_and_a_patient_has_them_all():
    batch = batch_of([[0.4, 0.2, 0.1], [0.4, 0.25, 0.1], [0.9, 0.8, 0], [0.3, 0.3, 0]])
    answers, whole = list(batch.predictions()), patient(batch)
    assert [a["findings"] for a in answers] == [[], ["fluid"], ["mass", "fluid"], ["fluid"]]
    assert not any(a.keys() & {"label", "confidence", "refer"} for a in [*answers, whole])
    assert whole["probabilities"] == pytest.approx({"mass": 0.9, "fluid": 0.8, "hernia": 0.1})
    assert whole["found_in"] == {"mass": ["2.png"], "fluid": ["2.png", "3.png", "1.png"]}
    assert (whole["findings"], whole["drivers"]) == (["mass", "fluid"], ["2.png"])


@given(
    st.lists(
        st.tuples(st.lists(st.floats(0, 1, width=32), min_size=3, max_size=3), st.booleans()),
        min_size=1,
    ),
    st.lists(st.sampled_from(NAMES), min_size=1),
    st.none() | st.floats(0, 1),
)
def test_any_positive_finding_refers_an_image_and_its_patient(cases, positive, threshold):
    rows, flags = zip(*cases, strict=True)
    batch = batch_of(rows, Screening(positive, threshold), np.array(flags))
    limits = dict(zip(NAMES, THRESHOLDS, strict=True))
    limits |= {} if threshold is None else dict.fromkeys(positive, threshold)
    answers, whole = list(batch.predictions()), patient(batch)
    for answer, flag in zip(answers, flags, strict=True):
        assert answer["findings"] == [
            n for n, p in answer["probabilities"].items() if p >= limits[n]
        ]
        found = "threshold" if {*positive} & {*answer["findings"]} else None
        assert answer["refer_reason"] == ("unfamiliar" if flag else found)
    assert whole["refer"] == any(answer["refer"] for answer in answers)
    assert {*whole["findings"]} == {name for answer in answers for name in answer["findings"]}
    assert whole["drivers"] or not whole["refer"]


def test_findings_are_no_rivals_in_the_cascade_or_between_learners():
    first = np.array([[[0.5, 0.5]], [[0.9, 0.05]], [[-0.5, -0.45]]])
    _, unsure = rules.cascade(first, lambda rows: first[rows], 0.1, True)
    assert unsure.tolist() == [False, True, False]
    logits = np.array([[[0.5, 0.4], [0.4, 0.5]], [[0.9, 0.1], [0.9, -0.1]]])
    assert rules.learners_differ(logits, True).tolist() == [False, True]


@pytest.fixture(scope="module")
def model(findings_bundle):
    return bicrcl.load(findings_bundle)


@pytest.fixture(scope="module")
def clinic(tmp_path_factory):
    """Patient 1 has nothing, 2 has three findings in two images, and 3 an odd image."""
    folder = tmp_path_factory.mktemp("clinic")
    for name, present in {"p1_a": [], "p2_a": ["ant", "cat"], "p2_b": ["dog"]}.items():
        Image.fromarray(findings_picture(present, 9)).save(folder / f"{name}.png")
    Image.new("RGB", (9, 9), "red").save(folder / "p3_a.png")
    return folder


def test_the_command_prints_findings_in_each_form(findings_bundle, model, clinic, tmp_path):
    call = "bicrcl-predict", findings_bundle, clinic
    answers = json_lines(command(*call, "--json", "--gather", tmp_path))
    assert answers == model.predict(clinic)
    assert [a["findings"] for a in answers[:3]] == [[], ["ant", "cat"], ["dog"]]
    assert [path.name for path in tmp_path.iterdir()] == ["p3_a.png"]
    lines = [line.split("\t")[1:] for line in command(*call).stdout.splitlines()]
    ant, _, cat, _ = answers[1]["probabilities"].values()
    assert lines[:2] == [["no finding", "-"], ["ant|cat", f"{ant:.3f}|{cat:.3f}"]]
    flags = "--csv", "--group-by", r"(p\d)_", "--positive", "dog"
    rows = list(csv.DictReader(io.StringIO(command(*call, *flags).stdout)))
    assert [row["findings"] for row in rows[:2]] == ["", "ant|cat|dog"]
    assert [row["refer_reason"] for row in rows] == ["", "threshold", "unfamiliar"]
    assert not rows[0].keys() & {"label", "confidence"}


def test_a_call_narrows_the_referrals_or_sets_a_threshold(model, clinic):
    def referred(**options):
        return [answer["refer"] for answer in model.predict(clinic, **options)]

    assert referred(positive=FINDINGS) == referred(positive="all") == [False, True, True, True]
    assert referred(positive="dog") == [False, False, True, True]
    assert referred(threshold=0) == [True] * 4
    assert model.predict(clinic, threshold=0)[0]["findings"] == FINDINGS
    assert model.predict(clinic, positive="bee", threshold=0)[2]["findings"] == ["bee", "dog"]
    with pytest.raises(BicrclError, match="leave out --aggregate mean"):
        model.predict_groups(clinic, r"(p\d)_", "mean")


def test_another_mix_of_findings_is_no_shift_but_another_scanner_is(model):
    images = [findings_picture(["ant", "dog"], n) for n in range(40)]
    summary = model.summarise(images)
    assert summary["shift"] < summary["shift_limit"] and summary["confidence"] is None
    assert min(summary["labels"]["ant"], summary["labels"]["dog"]) > 80
    assert all(25 < share < 50 for share in summary["training_labels"].values())
    assert model.summarise([255 - image for image in images])["shift"] > summary["shift_limit"]


def test_each_finding_has_a_heat_map_of_its_own(findings_bundle, model, clinic, tmp_path):
    (maps,) = model.explain(image := clinic / "p2_a.png")
    assert maps.shape == (len(FINDINGS), SIZE, SIZE)
    np.testing.assert_array_equal(model.explain(image, "cat")[0], maps[2])
    strips = [maps[index].mean(0).argmax() * 6 // SIZE for index in (0, 2)]
    assert strips == [0, 2]  # where `findings_picture` draws them
    call = "bicrcl-predict", findings_bundle, clinic / "p1_a.png", image, "--json"
    clear, ill = json_lines(command(*call, "--explain", tmp_path))
    assert clear["explanations"] == {}
    assert ill["explanations"] == {n: str(tmp_path / f"p2_a-{n}.png") for n in ("ant", "cat")}
    clear, _ = json_lines(command(*call, "--explain", tmp_path, "--target", "bee"))
    assert Path(clear["explanations"]["bee"]).is_file()
    assert "needs --explain" in command(*call, "--target", "bee", status=2).stderr
    with pytest.raises(BicrclError, match="no class 'be'"):
        model.explain(image, "be")


def test_an_archive_has_the_same_answers_and_goes_on(model, clinic, tmp_path):
    images, asked = shutil.copytree(clinic, tmp_path / "images"), {"positive": "dog"}
    job = {"out": tmp_path / "out", "group_by": r"(p\d)_", **asked}
    bicrcl.label_archive(model, [images], **job)
    (images / "p3_a.png").write_bytes(b"changed, and broken")
    archive = bicrcl.label_archive(model, [images], **job)
    rows = rows_of(archive.folder)
    for answer in model.predict(images, **asked):
        row = rows[answer["path"], None]
        assert (row["findings"], row["refer"]) == (answer.get("findings"), answer["refer"])
    keys = "findings", "found_in", "refer_reason"
    expected = [[*map(a.get, keys)] for a in model.predict_groups(images, r"(p\d)_", **asked)]
    assert [[*map(answer.get, keys)] for answer in archive.groups()] == expected
    summary = model.summarise(images, **asked)
    assert all(archive.summary[key] == summary[key] for key in ("labels", "referred", "confidence"))
    with pytest.raises(BicrclError, match="was begun with --positive dog"):
        bicrcl.label_archive(model, [images], **job | {"positive": "ant"})


def test_slides_and_the_review_page_refuse_it(
    findings_run, findings_bundle, model, clinic, tmp_path
):
    (slide := tmp_path / "slide.svs").touch()
    with pytest.raises(BicrclError, match="several findings"):
        model.map(slide)
    places = "--run", findings_run, "--reference", clinic, "--work", tmp_path / "work"
    for name, *words in [("map", slide, "--out", tmp_path / "maps"), ("review", clinic, *places)]:
        done = command(f"bicrcl-{name}", findings_bundle, *words, status=2)
        assert "several findings" in done.stderr
    assert list(tmp_path.iterdir()) == [slide]
