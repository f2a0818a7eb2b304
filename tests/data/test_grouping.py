"""`--group-by` gives the same groups, or the same refusal, wherever it is given."""

import contextlib
import csv
import os
import re
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import bicrcl
from archives import rows_of
from bicrcl import BicrclError
from bicrcl.data.datasets import read_dataset
from bicrcl.data.grouping import Grouping
from bicrcl_export.service.review.desk import DATABASE
from bicrcl_export.service.review.inbox import Inbox
from bicrcl_export.service.review.settings import Settings
from bicrcl_export.service.review.store import Store
from bicrcl_export.service.updating.options import TeachingOptions
from reviewing import until
from support import command, json_lines, picture

CASES = [
    f"case2024/{'ant' if number < 3 else 'bee'}/case{number}/{number}_{side}.png"
    for number in range(1, 5)
    for side in ("left", "right")
]


def write(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture("ant", name)).save(folder / name)
    return folder


@pytest.fixture
def cases(tmp_path):
    return write(tmp_path, CASES) / "case2024"


@contextlib.contextmanager
def inbox_of(bundle, folder, rule, work):
    with contextlib.closing(Store(work / DATABASE, lambda keys, out: None)) as store:
        teaching = TeachingOptions(group_by=rule, device="cpu")
        settings = Settings(bundle, [folder], work, work, work, teaching)
        inbox = Inbox(settings, store)
        with contextlib.closing(inbox):
            inbox.start()
            until(lambda: inbox.settled.is_set() and not inbox.unread)
            yield inbox


@pytest.fixture
def interfaces(bundle, train, tmp_path):
    """Each gives the number of images in each group of a folder."""
    model = bicrcl.load(bundle)

    def counts(answers):
        return {answer["group"]: answer["images"] for answer in answers}

    def learn(folder, rule):
        train(folder, group_by=rule, holdout=0, epochs=0, receipts=(file := tmp_path / "r.csv"))
        return Counter(row["group"] for row in csv.DictReader(file.read_text().splitlines()))

    def table(folder, rule):
        rows = [f"{f.absolute()},{f.parts[-3]}\n" for f in Path(folder).absolute().rglob("*.png")]
        (file := tmp_path / "table.csv").write_text("".join(["image,label\n", *rows]))
        return Counter(read_dataset(file, group_by=rule).part("train").groups)

    def page(folder, rule):
        with inbox_of(bundle, Path(folder), rule, tmp_path) as inbox:
            return Counter(inbox.case(name).patient for name in inbox.waiting())

    return [
        learn,
        page,
        lambda folder, rule: counts(model.evaluate(folder, group_by=rule)["by_group"]),
        lambda folder, rule: counts(model.predict_groups(folder, rule)),
        lambda folder, rule: counts(
            bicrcl.label_archive(model, folder, out=tmp_path / "rows", group_by=rule).groups()
        ),
        table,
    ]


def test_every_interface_gives_the_same_groups(interfaces, cases, monkeypatch):
    monkeypatch.chdir(cases / "ant")
    for groups in interfaces:
        assert groups("..", r"(case\d+)/[^/]*$") == {f"case{n}": 2 for n in range(1, 5)}


@pytest.mark.parametrize(
    ("rule", "said"),
    [
        (r"case\d+", r"different texts.*\.png: 'case2024' or 'case\d'"),
        (r"(\d+)_(left|right)", r"several brackets.*\(\?P<group>.*\.png: '\d' or '(left|right)'"),
        (r"(case)\d+", r"one fixed text.*\.png: 'case'"),
        (r"case\d{4}", r"in one group.*\(\?P<group>.*\.png: 'case2024'"),
        ("(", "not a regular expression"),
    ],
)
def test_every_interface_refuses_the_same_patterns(interfaces, cases, monkeypatch, rule, said):
    monkeypatch.chdir(cases)
    for groups in interfaces:
        with pytest.raises(BicrclError, match=f"(?s){said}"):
            groups(".", rule)


def test_the_commands_refuse_a_plain_word(bundle, backbone, cases, tmp_path):
    out = tmp_path / "out"
    for words in (
        ["bicrcl-train", cases, "--out", out, "--backbone", backbone],
        ["bicrcl-eval", bundle, cases],
        ["bicrcl-predict", bundle, cases],
        ["bicrcl-predict", bundle, cases, "--out", out],
    ):
        done = command(*words, "--group-by", "case", status=2)
        assert "one fixed text" in done.stderr and ".png: 'case'" in done.stderr
        assert not done.stdout and not out.exists()


@pytest.mark.parametrize(
    "names",
    [
        ["patient7/a.png", "patient7/b.png"],
        ["patient7/series1/a.png", "patient7/series2/a.png"],
        ["patient7/ant/patient7_1.png", "patient7/bee/patient7_2.png"],
    ],
)
def test_one_patients_folder_gets_its_answer(bundle, tmp_path, names):
    folder = write(tmp_path, names) / "patient7"
    words = ["bicrcl-predict", bundle, ".", "--group-by", r"patient\d+", "--json"]
    (answer,) = json_lines(command(*words, cwd=folder))
    assert (answer["group"], answer["images"]) == ("patient7", 2)


@pytest.mark.parametrize(
    ("rule", "name"),
    [
        (r"(?P<group>\d+)_(left|right)", "1"),
        (r"(\d+)_(?:left|right)", "1"),
        (r"(left|right)", "left"),
        (r"(?P<group>case\d{4})", "case2024"),
        (r".*/(case\d+)", "case1"),
        (r"^(\d+)_", "1"),
        (r"[^/]+/[^/]+(?=/[^/]+$)", "ant/case1"),
    ],
)
def test_a_pattern_that_says_what_it_means(rule, name):
    assert Grouping(rule).of_all([f"/{path}" for path in CASES], mixed=True)[0] == name


def test_a_path_with_no_match_and_an_image_with_no_path_are_refused(bundle):
    with pytest.raises(BicrclError, match=r"(?s)not match 1 of the 2.*/b\.png: no match"):
        Grouping(r"p(\d*)\.").of_all(["/p1.png", "/b.png"])
    with pytest.raises(BicrclError, match="only in paths"):
        bicrcl.load(bundle).predict_groups([picture("ant", 0)], r"p\d")


NAMES = st.sampled_from(["p1", "p2", "p1_x", "x_p2", "p12", "x", "y_1"])
RULES = [r"p\d+", r"(p\d)_", r"^p\d", r"(\w+)/[^/]*$", r"(.+)_", r"^[^/]+/(\w+)", r"/(p\d+)/"]


@given(st.lists(NAMES, min_size=2, max_size=5), st.sampled_from(RULES), st.data())
def test_a_group_is_what_every_spelling_of_the_path_would_give(names, rule, data):
    def group(*paths):
        with contextlib.suppress(BicrclError):
            return Grouping(rule).find(paths)[0] or "none"

    whole = "/" + "/".join(names)
    with contextlib.chdir(data.draw(st.sampled_from(["/", Path(__file__).parent]))):
        assert group(os.path.relpath(whole)) == group(f"/z/..{whole}", "/") == group(whole)
    spellings = [whole, *("/".join(names[start:]) for start in range(len(names)))]
    found = {m[m.lastindex or 0] for text in spellings for m in re.finditer(rule, text)}
    assert group(whole) == (None if len(found) > 1 else min(found, default="none"))


def test_an_archive_goes_on_with_a_better_pattern_and_labels_nothing_twice(bundle, tmp_path):
    data, out = write(tmp_path / "data", ["p1/a.png", "p2/a.png"]), tmp_path / "out"
    (data / "p1" / "p1_or_p2.txt").write_text("It is no image, so it cannot stop the job.")
    bicrcl.label_archive(bundle, data, out=out, group_by=r"/(p\d)")
    write(data, ["p3/p1.png"])
    with pytest.raises(BicrclError, match="'p3' or 'p1'"):
        bicrcl.label_archive(bundle, data, out=out, group_by=r"/(p\d)")
    assert len(rows_of(out)) == 2
    before = (file := data / "p1" / "a.png").stat()
    file.write_bytes(bytes(before.st_size))  # if it were read again, its row would fail
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    archive = bicrcl.label_archive(bundle, data, out=out, group_by=r"/p(\d)/")
    assert [(a["group"], a["images"]) for a in archive.groups()] == [("1", 1), ("2", 1), ("3", 1)]
    with pytest.raises(BicrclError, match="was begun with --group-by /p"):
        bicrcl.label_archive(bundle, data, out=out, group_by="PatientID")


def test_the_page_sets_aside_a_later_file_whose_patient_is_unclear(bundle, tmp_path):
    data = write(tmp_path / "data", ["p1/a.png", "b.png"])
    with inbox_of(bundle, data, r"/(p\d)", tmp_path) as inbox:
        write(data, ["p3/p1.png"])
        until(lambda: "'p3' or 'p1'" in str(inbox.unreadable()))
        assert {inbox.case(name).patient for name in inbox.waiting()} == {"p1", None}
