"""A table in place of images: its rows get their answers, in order, and none is dropped."""

import csv
import shutil

import numpy as np
import pandas
import pytest
from PIL import Image

import bicrcl
from bicrcl import BicrclError
from support import command, json_lines

NAMES = ["3", "0.png", "gone.png", None, "2.png", "0.png"]
PATIENTS = ["kim", "lee", "kim", "max", None, "lee"]


@pytest.fixture(scope="module")
def model(bundle):
    return bicrcl.load(bundle)


@pytest.fixture
def scans(files, tmp_path):
    (folder := tmp_path / "scans").mkdir()
    for number, file in enumerate(files[:: len(files) // 4][:4]):
        shutil.copy(file, folder / f"{number}.png")
    return folder


@pytest.fixture
def clinic():
    """Its labels and parts would be refused in training."""
    others = {"dx": "a|b", "split": "later"}
    return pandas.DataFrame({"patient": PATIENTS, "image": NAMES} | others)


@pytest.mark.parametrize("form", ["DataFrame", "csv", "parquet"])
def test_each_row_gets_its_answer_in_order(model, scans, clinic, form):
    table = clinic
    if form != "DataFrame":
        getattr(clinic, f"to_{form}")(table := scans.parent / f"clinic.{form}")
    answers = model.predict(table, images=scans)
    assert ["error" in answer for answer in answers] == [False, False, True, True, False, False]
    direct = model.predict([scans / f"{number}.png" for number in (3, 0, 2, 0)])
    assert [answer for answer in answers if "error" not in answer] == direct
    assert "gone.png" in answers[2]["path"]
    assert "names no image" in answers[3]["path"]
    groups = model.predict_groups(table, "patient", images=scans)
    assert [(g["images"], g["failed"]) for g in groups] == [(1, 1), (2, 0), (0, 1), (1, 0)]
    assert [group["group"] for group in groups[:3]] == ["kim", "lee", "max"]
    assert model.summarise(table, images=scans)["failed"] == 2
    with pytest.raises(BicrclError, match=r"gone\.png"):
        model.predict_proba(table, images=scans)


def test_a_lone_column_or_one_of_images_will_do(model, scans):
    files = sorted(scans.iterdir())
    expected = model.predict_proba(files)
    (table := scans / "list.csv").write_text("image\n0\n1\n2\n3\n")
    pandas.DataFrame({"scan": [file.read_bytes() for file in files]}).to_parquet(
        scans / "a.parquet"
    )
    held = pandas.DataFrame({"scan": [*map(Image.open, files)], "age": range(4)})
    for data in table, scans / "a.parquet", held, pandas.DataFrame({"scan": files}):
        np.testing.assert_array_equal(model.predict_proba(data), expected)
    assert [g["group"] for g in model.predict_groups(table, r"(\d)\.png")] == [*"0123"]
    by_row = model.predict_groups(table, ["a", "b", "a", "a"])
    assert [group["images"] for group in by_row] == [3, 1]


def test_a_wrong_table_is_refused_before_any_answer(model, scans, clinic):
    (empty := scans / "empty").mkdir()
    with pytest.raises(BicrclError, match="images names the folder"):
        model.stream(clinic, images=empty)
    with pytest.raises(BicrclError, match="did you mean 'patient'"):
        model.predict_groups(clinic, "patients", images=scans)
    with pytest.raises(BicrclError, match="--images is for one table"):
        model.predict(scans / "0.png", images=scans)
    shutil.copy(scans / "0.png", scans / "3.jpg")
    with pytest.raises(BicrclError, match="'3' could be"):
        model.predict(clinic, images=scans)


def test_a_clinics_list_becomes_a_referral_list(screening_bundle, scans, clinic):
    clinic.to_csv(table := scans.parent / "clinic.csv", sep=";")
    arguments = "bicrcl-predict", screening_bundle, table, "--images", scans
    assert len(json_lines(command(*arguments, "--json", status=1))) == len(clinic)
    done = command(*arguments, "--group-by", "patient", "--csv", status=1)
    rows = {row["group"]: row for row in csv.DictReader(done.stdout.splitlines())}
    assert len(rows) == 4
    assert rows["max"]["refer_reason"] == "unreadable"


def test_an_archive_takes_its_groups_from_the_table_as_that_now_stands(model, scans, clinic):
    def groups(table):
        options = {"out": scans.parent / "rows", "images": scans, "group_by": "patient"}
        archive = bicrcl.label_archive(model, table, **options)
        return {group["group"]: (group["images"], group["failed"]) for group in archive.groups()}

    assert groups(clinic[:3]) == {"kim": (1, 1), "lee": (1, 0)}
    later = pandas.DataFrame({"image": ["0", "1"], "patient": ["ann", "ann"]})
    assert groups(later) == {"kim": (1, 1), "ann": (2, 0)}
    with pytest.raises(BicrclError, match="is in two groups"):
        groups(pandas.concat([clinic, later]))
