"""Frames, series and objects with no picture, printed and in a job's folder."""

import csv
import io

import numpy as np
import pytest

import bicrcl
from archives import assert_same, rows_of
from dicoms import PATIENT, dicom, report
from support import command, contents, json_lines, picture

STUDY = "1.2.99.7"
LOOP = [picture("ant", 0), picture("cat", 1), picture("cat", 2)]


@pytest.fixture
def scans(tmp_path):
    """Two series: a loop with a still, and three slices of which one is cut short."""
    first, second = ({"SeriesInstanceUID": f"1.2.{n}", "StudyInstanceUID": STUDY} for n in (5, 6))
    made = {
        "loop": dicom(*LOOP, **first),
        "still.dcm": dicom(picture("cat", 3), **first),
        **{f"slice{n}.dcm": dicom(picture("dog", n), **second) for n in range(2)},
        "slice2.dcm": dicom(picture("dog", 2), **second)[:-99],
        "report.dcm": report(SeriesInstanceUID="1.2.7"),
        "bare-report": report(),
        "notes.txt": b"notes",
    }
    (folder := tmp_path / "scans").mkdir()
    for name, content in made.items():
        (folder / name).write_bytes(content)
    return folder


def test_every_frame_gets_the_answer_that_it_would_get_alone(bundle, scans, tmp_path):
    arguments, model = [bundle, scans, "--frame", "all"], bicrcl.load(bundle)
    done = command("bicrcl-predict", *arguments, "--json", status=1)
    assert "Passed over 2 DICOM objects" in done.stderr and "1 of 7 images" in done.stderr
    assert [answer["frame"] for answer in json_lines(done)] == [0, 1, 2, None, None, None, None]
    for answer, alone in zip(json_lines(done), model.predict(LOOP), strict=False):
        assert answer["probabilities"] == pytest.approx(alone["probabilities"], abs=1e-5)
    assert f"{scans}/loop[2]\t" in command("bicrcl-predict", *arguments, status=1).stdout
    table = command("bicrcl-predict", *arguments, "--csv", status=1).stdout
    assert [row["frame"] for row in csv.DictReader(io.StringIO(table))][2:4] == ["2", ""]
    for _ in range(2):
        summary = bicrcl.label_archive(model, scans, out=tmp_path / "out", frame="all").summary
        assert [summary[key] for key in ("images", "failed", "passed_over")] == [6, 1, 2]
    rows = rows_of(tmp_path / "out")
    assert len(rows) == 7
    for answer in json_lines(done):
        assert_same(rows[answer["path"], answer["frame"]], answer)
    assert model.summarise(scans, frame="all")["passed_over"] == 2
    assert np.shape(model.predict_proba(scans / "loop", frame="all")) == (3, 6)


@pytest.mark.parametrize("rule", [[], ["--aggregate", "top-2", "--positive", "cat"]])
def test_a_series_gets_one_answer_and_no_other_tag_is_written(bundle, scans, tmp_path, rule):
    arguments = [bundle, scans, "--frame", "all", "--group-by", "SeriesInstanceUID", "--json"]
    arguments += [*rule, *["--threshold", 0.2] * bool(rule)]
    printed = command("bicrcl-predict", *arguments, status=1)
    stored = command("bicrcl-predict", *arguments, "--out", out := tmp_path / "out", status=1)
    first, second = json_lines(printed)
    assert [(a["group"], a["images"], a["failed"]) for a in (first, second)] == [
        ("1.2.5", 4, 0),
        ("1.2.6", 2, 1),
    ]
    cats = {f"{scans}/{name}" for name in ("loop[1]", "loop[2]", "still.dcm")}
    assert first["label"] == "cat" and first["drivers"] and set(first["drivers"]) <= cats
    for answer, expected in zip(json_lines(stored), (first, second), strict=True):
        assert_same(answer, expected)
    said = [
        printed.stdout,
        printed.stderr,
        stored.stdout,
        stored.stderr,
        rows_of(out),
        contents(out),
    ]
    assert not any(secret in str(said) for secret in (PATIENT, STUDY, "1.2.7"))


def test_a_named_report_keeps_its_place_in_python_and_is_passed_over_in_the_command(bundle, scans):
    named, model = [scans / "report.dcm", scans / "still.dcm"], bicrcl.load(bundle)
    assert ["error" in answer for answer in model.predict(named)] == [True, False]
    assert [answer["group"] for answer in model.predict_groups(named, ["a", "b"])] == ["b"]
    assert len(command("bicrcl-predict", bundle, *named).stdout.splitlines()) == 1
    assert "only DICOM objects" in command("bicrcl-predict", bundle, named[0], status=2).stderr


def test_a_file_in_no_group_keeps_its_row(bundle, files, tmp_path, caplog):
    archive = bicrcl.label_archive(bundle, files, out=tmp_path / "out", group_by="/(ant|bee)/")
    assert [(a["group"], a["images"]) for a in archive.groups()] == [("ant", 4), ("bee", 4)]
    assert "16 images are in no group" in caplog.text and len(rows_of(archive.folder)) == 24
