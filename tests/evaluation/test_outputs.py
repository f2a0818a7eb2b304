"""Reports, CSV, model cards and the terminal, with names that try not to be text."""

import csv
import io
import re
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import bicrcl
import bicrcl_export
from bicrcl.decisions.scores import Scores
from bicrcl.evaluation.figures import assess
from bicrcl.evaluation.report import render_report
from bicrcl.runtime.versions import Version
from bicrcl.utils.formatting import for_csv, for_terminal
from support import assert_configs_fit, command, json_lines, picture, write_classes

NAMES = {"ant": '<img src=x onerror="f()">', "bee": "=1+1", "cat": 'a|b" } {{ 7*7 }} $x$ [c](d)'}
FILE = "\x1b[2J<b>\n.png"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def odd(run, data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("odd")
    bicrcl.train(None, folder / "run", from_run=run, rename=NAMES, device="cpu")
    bicrcl_export.export(folder / "run", folder / "bundle", precision="fp32", check=data)
    write_classes(folder / "test", ["ant", "bee", "cat"], 3, "test")
    Image.fromarray(picture("bee", 0)).save(folder / "test" / "ant" / FILE)
    return folder


def test_a_run_has_its_report(run):
    html = (run / "report.html").read_text()
    assert re.findall("<h2>(.*)</h2>", html) == [
        "Confusion matrix",
        "Per class",
        "Changed files",
        "What each change costs",
        "ROC curves",
        "Precision and recall",
        "Calibration",
        "How often the learners disagree",
        "Accuracy per task",
        "Forgetting matrix",
        "Learning curves",
        "Would more images help?",
        "Loss curves",
        "Tasks",
    ]
    assert Page(html).tags.count("svg") == 7
    assert not re.search(r"https?:|<script|<img|<link|\.png", html)


@pytest.mark.parametrize("thumbnails", [0, 1])
def test_a_report_shows_names_as_text_and_images_only_on_request(odd, thumbnails, tmp_path):
    flags = ["--report", tmp_path / "r.html", "--thumbnails", thumbnails, "--allow-missing"]
    command("bicrcl-eval", odd / "bundle", odd / "test", "--against", odd / "bundle", *flags)
    page = Page((tmp_path / "r.html").read_text())
    assert all(name in page.text for name in NAMES.values())
    assert "Forgetting matrix" in page.text and "Passed" in page.text
    assert page.tags.count("img") == thumbnails
    assert (r"\x1b[2J<b>\n.png" in page.text) == bool(thumbnails)


def test_a_report_says_what_it_is_of(run, bundle, data, tmp_path):
    flags = ["--against", run, "--positive", "ant", "--sensitivity", 90]
    bundle = shutil.copytree(bundle, tmp_path / "bundle")  # it gets a verdict
    command("bicrcl-eval", bundle, data, *flags, "--report", tmp_path / "r.html")
    text = Page((tmp_path / "r.html").read_text()).text
    assert "bundle (a bundle, version 1)" in text and "run (a run)" in text
    assert all(bicrcl.load(model).checksum in text for model in (run, bundle))
    assert "data: 24 images" in text and " UTC" in text and "optimistic" in text
    assert text.index("ROC") < text.index("exported from") < text.index("Forgetting matrix")
    assert str(run.parent) not in text


def test_a_report_of_one_task_has_no_empty_part_and_a_natural_order(train, tmp_path):
    names = ["grade 10", "Grade 2", "grade 1"]
    data = write_classes(tmp_path / "data", names, 6)
    train(data, tmp_path / "run", epochs=0, class_order=names, holdout=0.3)
    text = (tmp_path / "run" / "report.html").read_text()
    assert not re.search("Forgetting|Loss curves|disagree|Learning curves", text)
    assert re.findall(r">([Gg]rade \d+)<", text) == names[::-1] * 4


def test_with_many_classes_the_commonest_confusions_stand_for_the_matrix():
    classes, truth = [f"c{n}" for n in range(100)], np.array([3, 3, 5])
    answers = Scores(np.eye(100)[[77, 77, 5]], *np.zeros((4, 3)))
    html = render_report([], assess(classes, truth, answers)).decode()
    assert "c3c772" in Page(html).text and len(html) < 50_000


def test_csv_holds_what_json_does(odd, tmp_path):
    (tmp_path / "bad.png").touch()
    arguments = [odd / "bundle", odd / "test", tmp_path / "bad.png"]
    expected = json_lines(command("bicrcl-predict", *arguments, "--json", status=1))
    done = command("bicrcl-predict", *arguments, "--csv", status=1)
    rows = list(csv.DictReader(io.StringIO(done.stdout)))
    assert len(done.stdout.splitlines()) == len(expected) + 1
    assert (rows[-1]["error"], rows[-1]["label"]) == ("empty file", "")
    assert "'=1+1" in {row["label"] for row in rows}
    for row, result in zip(rows[:-1], expected[:-1], strict=True):
        assert row["label"].lstrip("'") == result["label"]
        assert row["unfamiliar"] == str(result["unfamiliar"]).lower()
        assert float(row["p(dog)"]) == pytest.approx(result["probabilities"]["dog"], rel=1e-5)


def test_a_file_name_cannot_steer_the_terminal(odd, tmp_path):
    (tmp_path / FILE).touch()
    done = command("bicrcl-predict", odd / "bundle", odd / "test", tmp_path, status=1)
    assert "\x1b" not in done.stdout + done.stderr
    assert len(done.stdout.splitlines()) == 10


@given(st.text())
def test_escaped_text_is_one_harmless_line(text):
    shown = for_terminal(text)
    assert len(shown.splitlines()) <= 1 and "\x1b" not in shown
    assert shown == text or not text.isprintable()
    assert not for_csv(text).lstrip().startswith(("=", "+", "-", "@"))


def test_the_model_card(odd):
    card = (odd / "bundle" / "MODEL_CARD.md").read_text()
    assert card == (odd / "bundle" / "versions" / "1" / "MODEL_CARD.md").read_text()
    assert '| a\\|b" } {{ 7\\*7 }} \\$x\\$ \\[c\\](d) | 2 | 12 |' in card
    assert "| fox | 3 | 12 |" in card and "<img" not in card
    assert "32 × 32" in card and "On 24 real images" in card and "not a medical device" in card
    assert str(odd.parent) not in card
    assert_configs_fit(Version.find(odd / "bundle"))


def test_unfamiliar_images_are_gathered_to_be_learnt(run, bundle, tmp_path):
    for day, colour in (("monday", "red"), ("tuesday", "blue")):
        write_classes(tmp_path / "in" / day, ["ant"], 3)
        Image.new("RGB", (9, 9), colour).save(tmp_path / "in" / day / "scan.png")
    found = tmp_path / "found"
    for _ in range(2):
        done = command("bicrcl-predict", bundle, tmp_path / "in", "--json", "--gather", found)
    flagged = [tmp_path / r["path"] for r in json_lines(done) if r["unfamiliar"]]
    assert len({file.name for file in flagged}) < len(flagged) < 8
    assert sorted(f.read_bytes() for f in found.iterdir()) == sorted(
        f.read_bytes() for f in flagged
    )
    shutil.copytree(found, tmp_path / "labelled" / "gnu")
    model = bicrcl.train(tmp_path / "labelled", from_run=run, device="cpu", epochs=0)
    assert model.tasks[-1].images == {"gnu": len(flagged)}
