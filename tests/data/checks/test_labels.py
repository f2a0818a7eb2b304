"""What labels mean, the tables that tools export, and the options for reading them."""

import csv
import json
import shlex
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bicrcl
from bicrcl import BicrclError
from bicrcl.data.datasets import read_dataset
from bicrcl.data.imageset import ImageSet, known_images
from bicrcl.history.labels import plan_changes, rewrite_history
from bicrcl.history.records import TaskRecord
from bicrcl.learning.ledger import not_yet_learnt
from bicrcl.learning.state import RunState
from bicrcl.run.scenario import DataOptions, ScenarioBuilder
from bicrcl.utils.text import read_text
from support import write_classes


def table(folder, labels, encoding="utf-8"):
    images = sorted(write_classes(folder, ["ant"], len(labels)).rglob("*.png"))
    with (folder / "l.csv").open("w", newline="", encoding=encoding) as file:
        csv.writer(file).writerows([("image", "label"), *zip(images, labels, strict=True)])
    return folder / "l.csv"


def build(data, known=(), **options):
    earlier = [TaskRecord(list(known), dict.fromkeys(known, 1), [32, 32])] if known else []
    return ScenarioBuilder(data, DataOptions(**options), 0).build(earlier, lambda images: images)


@pytest.mark.parametrize(
    "joined",
    [
        *(f"Fluid{joint}Mass" for joint in ("|", ";", ", ", "+", "/", " & ", " and ", " ")),
        *("Nodule|Hernia", "Mass; Hernia", "['Nodule', 'Hernia']", '{"choices":["a","b"]}'),
    ],
)
def test_lists_of_findings_are_refused_unless_insisted_on(tmp_path, joined):
    path = table(tmp_path, labels := ["Mass", "Fluid", joined])
    with pytest.raises(BicrclError, match=r"(?s)multi-label.*--keep-class") as refusal:
        read_dataset(path)
    assert shlex.split(str(refusal.value).splitlines()[-1]) == ["--keep-class", joined]
    assert read_dataset(path, keep_class=joined).part("train").labels == labels
    assert read_dataset(path, literal_labels=True).part("train").labels == labels


def test_names_with_punctuation_are_no_lists(tmp_path):
    labels = ["carcinoma", "carcinoma, nodular", "no carcinoma", "3+4", "3+3", "ER+/PR-", "1", "1+"]
    labels += ["1.5", "train", "positive test"]
    assert read_dataset(table(tmp_path, labels)).part("train").labels == labels


def test_several_marks_in_a_row_can_be_insisted_on(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.png").touch()
    (tmp_path / "l.csv").write_text("image,Mass,Fluid\na,1,1\nb,0,1")
    found = read_dataset(tmp_path / "l.csv", literal_labels=True)
    assert found.part("train").labels == ["Mass|Fluid", "Fluid"]


def test_a_list_of_the_classes_already_learnt_is_refused(tmp_path):
    with pytest.raises(BicrclError, match="multi-label"):
        build(table(tmp_path, ["Fluid, Mass"]), ["Mass", "Fluid"])


@pytest.mark.parametrize("other", ["1.0", "1.00", "1,0", "+1", "1e0", "1.", "01"])
def test_two_spellings_of_a_number(tmp_path, caplog, other):
    cause = "differ only in how they spell a number"
    new, both = table(tmp_path / "new", [other]), table(tmp_path / "both", ["1", other])
    for refused in (
        lambda: build(new, ["0", "1"]),
        lambda: known_images(ImageSet("ab", ["0", other]), ["0", "1"], "test"),
        lambda: plan_changes(["0", "1"], {"0": other}, None),
    ):
        with pytest.raises(BicrclError, match=cause):
            refused()
    if other == "01":
        assert len(read_dataset(both).part("train").classes) == 2 and cause in caplog.text
    else:
        with pytest.raises(BicrclError, match=cause):
            read_dataset(both)
    assert build(both, ["0", "1"], literal_labels=True).train.labels == ["1", other]
    # A run that has both can still learn, and be mended.
    assert build(new, ["1", other]).train.labels == [other]
    assert plan_changes(["0", "0.0", "1", other], {other: "1"}, None) == {other: "1"}


@pytest.mark.parametrize("name", ["no_label", "_Unlabelled", "Not Labeled", "nan", "??"])
def test_what_plainly_means_no_label_is_no_class(tmp_path, name):
    folders = write_classes(tmp_path / "f", ["ant", "bee", name], 2)
    for data in (folders, table(tmp_path / "t", ["ant", name, "bee", name])):
        found = read_dataset(data)
        assert found.part("train").classes == ["ant", "bee"]
        assert f"left out: 2 images with no label ({name!r})" in found.describe()
        assert name in read_dataset(data, literal_labels=True).part("train").classes
        assert name in read_dataset(data, keep_class=name).part("train").classes
    with pytest.raises(BicrclError, match="no image has a label"):
        read_dataset(write_classes(tmp_path / "alone", [name], 1))


@pytest.mark.parametrize(
    "name",
    [
        *("Unclassified", "undetermined", "Unsure", "unknown", "to-review", "notSure"),
        *("don't know", "needs_annotation", "3_unlabeled_cells", "_Unlabelled images"),
    ],
)
def test_a_class_is_never_dropped_on_a_guess(tmp_path, name):
    folders = write_classes(tmp_path / "f", ["ant", "todo", name], 2)
    for data in (folders, table(tmp_path / "t", ["ant", name, "todo", name, "nan"])):
        with pytest.raises(BicrclError, match="may be classes") as refusal:
            read_dataset(data, unlabelled="todo")
        assert all(f"{f} {shlex.quote(name)}" in str(refusal.value) for f in ("class", "labelled"))
        assert read_dataset(data, unlabelled=[name, "todo"]).part("train").classes == ["ant"]
        kept = read_dataset(data, keep_class=name, unlabelled="todo").part("train")
        assert set(kept.labels) == {"ant", name}


def test_keeping_one_class_leaves_the_other_guards_on(tmp_path):
    gleason = ["3", "4", "3+4"]
    assert read_dataset(table(tmp_path / "a", gleason), keep_class="3+4").parts["all"].labels
    for other, cause in [("4+3", "multi-label"), ("3.0", "spell a number"), ("Unsure", "may be")]:
        with pytest.raises(BicrclError, match=cause):
            read_dataset(table(tmp_path / other, [*gleason, other]), keep_class="3+4")


def test_findings_that_sound_like_no_label_are_classes(tmp_path):
    labels = [
        "No Finding",
        "none",
        "NA",
        "ungradable",
        "no_tumor",
        "other",
        "clear",
        "unclear",
        "-",
    ]
    assert read_dataset(table(tmp_path, labels)).part("train").labels == labels


def test_training_says_how_it_read_the_data(tmp_path, caplog):
    write_classes(tmp_path / "train", ["ant", "bee", "unlabelled"], 3)
    write_classes(tmp_path / "test", ["ant"], 2, "test")
    shutil.copy(tmp_path / "train/ant/train000.png", tmp_path / "train/bee/copy.png")
    with caplog.at_level("INFO", "bicrcl"):
        assert len(build(tmp_path).train) == 5
    assert (
        "classes from the folders at level 1\n  train, 7 images: ant (3), bee (4)\n"
        "  test, 2 images: ant (2)\n  left out: 3 images with no label ('unlabelled')"
    ) in caplog.text
    assert "leaving out 1 image under different labels" in caplog.text


def test_a_lone_class_gets_a_warning(tmp_path, caplog):
    build(table(tmp_path, ["ant"]))
    assert "is the only class" in caplog.text


@pytest.mark.parametrize("other", ["basal_cell", "Basal-Cell", "basal cell."])
def test_names_that_differ_in_punctuation_get_a_warning(tmp_path, caplog, other):
    read_dataset(table(tmp_path, ["basal cell", other, "ER", "ER-", "T1-2", "T12"]))
    assert caplog.text.count("nearly alike") == 1 and repr(other) in caplog.text


def test_training_refuses_a_wrapper_as_its_only_class(tmp_path):
    write_classes(tmp_path / "scans", ["ant", "bee"], 1)
    with pytest.raises(BicrclError, match="if the classes are ant, bee"):
        build(tmp_path)
    assert build(tmp_path, class_level=1).tasks == [["scans"]]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("labels", [["kératose", "5 µm"], ["€", "é"], ["Größe", "“naïve”"]])
def test_encodings(tmp_path, caplog, encoding, labels):
    assert read_dataset(table(tmp_path, labels, encoding)).part("train").labels == labels
    assert ("read as Windows-1252" in caplog.text) == (encoding == "cp1252")


@pytest.mark.parametrize(
    ("encoding", "labels"),
    [
        ("gbk", ["良性", "恶性"]),
        ("cp1251", ["норма", "опухоль"]),
        ("cp932", ["がん", "ポリープ"]),
        ("cp949", ["양성", "악성"]),
    ],
)
def test_excels_csv_in_other_alphabets(tmp_path, encoding, labels):
    assert read_dataset(table(tmp_path, labels * 12, encoding)).part("train").labels == labels * 12


def test_an_encoding_can_be_named(tmp_path):
    path = table(tmp_path, labels := ["łagodny", "złośliwy"], "cp1250")
    assert read_dataset(path, encoding="windows-1250").part("train").labels == labels
    for encoding, cause in ("utf-8", "not utf-8 text"), ("polish", "no such"), ("hex", "no such"):
        with pytest.raises(BicrclError, match=cause):
            read_dataset(path, encoding=encoding)


@given(
    text=st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff")) | st.text("°±é€µ,")
)
def test_utf8_is_never_taken_for_another_encoding(tmp_path_factory, text):
    (path := tmp_path_factory.mktemp("text") / "a").write_text(f"# coding: cp1252\n{text}", "utf-8")
    assert read_text(path) == f"# coding: cp1252\n{text}"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("l.csv", "Image Index,Finding Labels,Follow-up #\na b.png,7,0\nc.png,x,1"),
        ("l.csv", "image,kind,label\na b.png,image,7\nc.png,file,x"),
        (
            "l.csv",
            "annotator,choice,image\n1,7,/data/upload/3/0a1b2c3d-a%20b.png\n"
            "1,x,/data/local-files/?d=c.png",
        ),
        ("l.jsonl", '{"file_name": "a b.png", "label": 7}\n\n{"label": ["x"], "file_name": "c"}'),
        ("l.json", json.dumps([{"image": "a b", "dx": 7}, {"image": "c", "dx": "x"}], indent=1)),
    ],
)
def test_tables_from_other_tools(tmp_path, name, text):
    for file in (files := [tmp_path / "a b.png", tmp_path / "c.png"]):
        file.touch()
    (tmp_path / name).write_text(text)
    assert read_dataset(tmp_path / name).part("train") == ImageSet.of_files(
        map(str, files), ["7", "x"]
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"image": "a", "label": "x"}\n{"image": ', "one JSON object to a line: line 2"),
        ('{"image": "a", "label": ["x", "y"]}', "multi-label"),
        ('{"image": "a", "label": null}', "line 1: expected an image and a label"),
        ('{"image": "a", "text": "a cat"}', "no column of labels"),
        ('[{"data": {"image": "a"}}]', "no column of images"),
        ("[1]", "expected an object"),
        pytest.param("[" * 100_000, "too deep", id="nested"),
    ],
)
def test_bad_json(tmp_path, text, cause):
    (tmp_path / "a.png").touch()
    (tmp_path / "l.jsonl").write_text(text)
    with pytest.raises(BicrclError, match=rf"(?s)l\.jsonl.*{cause}"):
        read_dataset(tmp_path / "l.jsonl")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"data": 3}, "DATA is a path, .* not int"),
        ({"data": "a" * 5000}, "no such file"),
        ({"tasks": "2"}, "tasks must be"),
        ({"task_sizes": "3,3"}, "task_sizes must be"),
        ({"class_order": 5}, "class_order must be"),
        ({"holdout": "0.2"}, "holdout must be"),
        ({"test": ["a"]}, "test is a path, .* item 0 is no such pair"),
        ({"images": 1}, "images must be"),
        ({"group_by": 1}, "group_by must be"),
        ({"frame": 1.5}, "frame must be"),
        ({"masks": "skipp"}, "did you mean 'skip'"),
    ],
)
def test_wrong_types_in_python(data, options, cause):
    with pytest.raises(BicrclError, match=cause):
        bicrcl.train(**{"data": data} | options)


def test_options_may_be_any_sequence_or_number_but_not_unknown():
    options = DataOptions(tasks=np.int64(2), task_sizes=range(1, 3), class_order=np.arange(3))
    plain = json.loads(json.dumps(options.as_json()))
    assert (plain["tasks"], plain["task_sizes"], plain["class_order"]) == (2, [1, 2], [0, 1, 2])
    with pytest.raises(BicrclError, match="unknown option 'task'; did you mean 'tasks'"):
        DataOptions(task=2)


@pytest.mark.parametrize(
    ("steps", "held", "labels", "new"),
    [
        ([{"ant": "emmet"}, {"emmet": None}], "bee", ["ant", "bee"], ["ant"]),
        ([{"ant": "bee", "bee": "ant"}, {"ant": None}], "ant", ["bee", "gnu"], ["gnu"]),
        ([{"ant": "emmet"}], "ant, bee", ["emmet", "bee"], []),
    ],
)
def test_only_a_class_that_an_old_run_still_holds_counts_once(tmp_path, steps, held, labels, new):
    names = ["ant", "bee"]
    images = build(write_classes(tmp_path, names, 1)).train
    fingerprints = {name: images.of([name]).fingerprint() for name in names}
    tasks = [TaskRecord(names, dict.fromkeys(names, 1), fingerprints=fingerprints)]
    for changes in steps:
        rewrite_history(tasks, changes)
    assert ", ".join(tasks[0].fingerprints) == held
    assert not_yet_learnt(RunState(tasks), ImageSet(images.samples, labels)).labels == new
