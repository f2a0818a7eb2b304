"""Several findings an image: what is present, what is absent, and what nobody has said."""

from dataclasses import replace

import numpy as np
import pandas
import pyarrow
import pytest
import torch
from imagecodecs import png_encode
from pyarrow import parquet

from bicrcl import BicrclError
from bicrcl.data.checks.repeats import without_clashes
from bicrcl.data.datasets import read_dataset
from bicrcl.data.holdout import hold_out
from bicrcl.data.imageset import ImageSet
from bicrcl.data.sample import Sample
from bicrcl.data.targets import Findings
from support import some_pixels, write_classes

PIXELS = some_pixels(4, 4)
A, B, BOTH, NEITHER = "a=1|b=0", "a=0|b=1", "a=1|b=1", "a=0|b=0"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("findings")
    for number, pixels in enumerate(PIXELS):
        (folder / f"patient{number // 2}_{number}.png").write_bytes(png_encode(pixels))
    return folder


def labels(data, **options):
    found = read_dataset(data, **{"multi_label": True} | options).part("train").labels
    assert all(isinstance(label, Findings) for label in found)
    return found


@pytest.fixture(params=["DataFrame", "csv", "json"])
def read(request, root):
    def read(columns, **options):
        frame = pandas.DataFrame({"image": sorted(p.name for p in root.glob("*.png"))} | columns)
        if request.param == "DataFrame":
            return labels(frame, images=root, **options)
        how = {"orient": "records"} if request.param == "json" else {"index": False}
        getattr(frame, f"to_{request.param}")(path := root / f"l.{request.param}", **how)
        return labels(path, **options)

    return read


@pytest.mark.parametrize(
    "columns",
    [
        {"labels": ["a", "b|a", "No Finding", "b"]},
        {"Finding Labels": ["a", "a; b", "normal", "b"], "Follow-up #": [0, 1, 0, 1]},
        {"dx": ["a", "a,b", "no abnormality detected", "b"]},
        {"labels": [["a"], ["b", "a"], [], ["b"]]},
        {"labels": ["a", "a|b", "Healthy", "b"], "a": [1, 1, 0, 0], "b": [0, 1, 0, 1]},
        {"a": [1, 1, 0, 0], "b": [0.0, 1.0, 0.0, 1.0], "Sex": [0, 1, 0, 1], "Age": [0, 1, 1, 70]},
        {"a": [True, True, False, False], "b": ["NO", "YES", "no", "yes"], "Unnamed: 0": range(4)},
        {"a": [1, 1, None, 0], "b": [0, 1, None, 1], "No Finding": [None, 0, 1, None]},
    ],
)
def test_each_form_gives_the_same_findings(read, columns):
    assert read(columns) == [A, BOTH, NEITHER, B]


def test_a_blank_or_minus_one_is_never_a_negative(read, caplog):
    marks = {"a": [1, -1, None, -1], "b": [None, 0, None, None], "No Finding": [None] * 3 + [1]}
    assert read(marks) == ["a=1", "b=0", "b=0"]
    assert read({"labels": ["a", None, "b", "unlabelled"]}) == [A, B]
    assert "leaving out 2 images with no label" in caplog.text


def test_a_finding_that_no_list_names_is_unknown_unless_none_is_named(read):
    assert read({"labels": ["a", "None", "a", "a"]}, known_findings=["b"])[:2] == ["a=1", "a=0"]
    for columns in {"labels": ["No Finding"] * 4}, {"No Finding": [1] * 4}:
        assert read(columns, known_findings=["a", "b"]) == [NEITHER] * 4
        with pytest.raises(BicrclError, match="says of no finding whether"):
            read(columns)


def test_findings_can_be_chosen_and_left_out(read):
    marks = {"a": [1, 1, 0, 0], "b": [0, 1, 0, 1], "Sex": [1, 0, 0, 0], "tube": [1, 0, 2, 0]}
    with pytest.raises(BicrclError, match=r"line \d has '2' under 'tube'.*unlabelled 'tube'"):
        read(marks)
    assert read(marks, unlabelled="tube") == read(marks, label_column="b, a")
    assert read(marks, unlabelled="tube") == [A, BOTH, NEITHER, B]
    assert read(marks, label_column="Sex")[:2] == ["Sex=1", "Sex=0"]
    with pytest.raises(BicrclError, match="no column 'c'"):
        read(marks, label_column="a,c")
    lists = {"labels": ["a|tube", "tube", "to review", "b|to review"]}
    with pytest.raises(BicrclError, match="--unlabelled 'to review'"):
        read(lists)
    assert read(lists, unlabelled=["tube", "to review"]) == [A, NEITHER, "b=1"]
    with pytest.raises(BicrclError, match=r"could be listed under 'labels'.*'a,b,tube'"):
        read(marks | {"labels": ["x"] * 4})


def test_names_stay_whole_or_are_refused(read):
    assert read({"dx": ["a, big|b", "b", "b", "b"]})[0] == "a, big=1|b=1"
    kept = read({"dx": ["a, big", "Normal", "b", "b"]}, keep_class=["a, big", "Normal"])
    assert kept[0] == "Normal=0|a, big=1|b=0"
    with pytest.raises(BicrclError, match="separates findings"):
        read({"dx": ["a", "b", "a b", "b"]})
    with pytest.raises(BicrclError, match="differ only in case"):
        read({"dx": ["a", "b|A", "a", "b"]})


def test_a_list_of_marks_is_no_list_of_names(read):
    assert read({"labels": [[1, 0], [1, 1], [0, 0], [0, -1]]}) == [
        *("0=1|1=0", "0=1|1=1", "0=0|1=0", "0=0")
    ]
    assert labels((PIXELS[:2], [["0"], ["1"]])) == ["0=1|1=0", "0=0|1=1"]


@pytest.mark.parametrize(
    "columns",
    [
        {"labels": ["a", "a|b", "b", "b"]},
        {"a": [1, 1, 0, 0], "b": [0, 1, 0, 1]},
        {"a": [1, -1, 0, 0], "b": [0, 1, -1, 1]},
    ],
)
def test_without_the_flag_the_refusal_names_it(read, columns):
    with pytest.raises(BicrclError, match=r"(--multi-|with multi_)label"):
        read(columns, multi_label=False)


def test_labels_in_python():
    matrix = np.array([[1, 0], [1, np.nan], [-1, 1], [0, 0]])
    numbered = ["0=1|1=0", "0=1", "1=1", "0=0|1=0"]
    for given in matrix, torch.tensor(matrix), matrix.tolist():
        assert labels((PIXELS, given)) == labels([*zip(PIXELS, given, strict=True)]) == numbered
    frame = pandas.DataFrame(matrix, columns=["a", "b"]).astype("Int64")
    assert labels((PIXELS, frame)) == [A, "a=1", "b=1", NEITHER]
    for names in [["a"], {"a", "b"}, [], ("b",)], pandas.Series(["a", "a|b", "No Finding", "b"]):
        assert labels((PIXELS, names)) == [A, BOTH, NEITHER, B]
    dataset = torch.utils.data.TensorDataset(torch.tensor(PIXELS), torch.tensor(matrix))
    assert read_dataset(dataset, multi_label=True).unnamed
    dataset.classes = ["a", "b"]
    assert labels(torch.utils.data.Subset(dataset, [3, 0])) == [NEITHER, A]
    for given, cause in ([[1, 0], [1]] * 2, "1 marks, for 2"), ([[0, 2]] * 4, "label 0 has '2'"):
        with pytest.raises(BicrclError, match=cause):
            labels((PIXELS, given))
    with pytest.raises(BicrclError, match="--multi-label"):
        read_dataset((PIXELS, matrix))


def test_medmnist_and_hugging_face_files(tmp_path):
    np.savez(path := tmp_path / "a.npz", train_images=PIXELS[:2], train_labels=[[1, 0], [1, 1]])
    assert labels(path) == ["0=1|1=0", "0=1|1=1"]
    table = pyarrow.table({"image": [*map(png_encode, PIXELS)], "labels": [[0], [0, 1], [], [1]]})
    names = '{"info": {"features": {"labels": {"feature": {"names": ["a", "b"]}}}}}'
    parquet.write_table(
        table.replace_schema_metadata({"huggingface": names}), tmp_path / "a.parquet"
    )
    assert labels(tmp_path / "a.parquet") == [A, BOTH, NEITHER, B]


def test_class_folders_are_refused_with_the_way_on(tmp_path):
    with pytest.raises(BicrclError, match="DATA is a table"):
        labels(write_classes(tmp_path, ["a", "b"], 1))


def test_an_image_that_is_given_twice(root):
    files = sorted(root.glob("*.png"))
    twice = [*files, files[0]]
    marks = pandas.DataFrame({"a": [1, 1, 0, 0, None], "b": [None, 1, 0, 1, 0]})
    assert labels((twice, marks)) == [A, BOTH, NEITHER, B]
    assert labels((twice, ["a", "a|b", "None", "b", "b"])) == [BOTH, NEITHER, B]
    with pytest.raises(BicrclError, match="2 of its 4 images are given more than once"):
        labels((files * 2, ["a", "a", "b", "b", "b", "b", "b", "b"]))
    samples = [Sample(str(n), key=key) for n, key in enumerate([b"1", b"1", b"2", b"2"])]
    given = [Findings("a"), Findings("", "b"), Findings("a"), Findings("", "a")]
    assert without_clashes(ImageSet(samples, given), "").labels == [A, A]


def test_the_description_counts_each_finding_and_groups_come_from_a_column_or_a_pattern(root):
    marks = {"a": [1, 0, 0, -1], "b": [1] * 4, "person": [0, 0, 1, 1]}
    frame = pandas.DataFrame({"image": sorted(root.glob("*.png"))} | marks)
    for options in {"group_by": "person"}, {"group_by": r"patient\d", "unlabelled": "person"}:
        dataset = read_dataset(frame, multi_label=True, **options)
        assert dataset.part("train").group_numbers() == [0, 0, 1, 1]
        assert dataset.describe().splitlines()[2:] == [
            "    a: 1 present, 2 absent, 1 unknown",
            "    b: 4 present, 0 absent, 0 unknown",
        ]


@pytest.mark.parametrize("seed", range(3))
def test_a_hold_out_has_its_share_of_each_finding_and_splits_no_patient(seed):
    names, random = [*"abcdefgh"], np.random.default_rng(seed)
    rows = random.random((1000, 8)) < [0.4, 0.3, 0.2, 0.2, 0.1, 0.05, 0.02, 0.01]
    images = ImageSet.of_files(map(str, range(1000)), [Findings.of(row, names) for row in rows])
    images = replace(images, groups=[str(row // 2) for row in range(1000)])
    train, test = hold_out(images, 0.2, seed, images.groups)
    assert not {*train.groups} & {*test.groups}
    assert len(test) == pytest.approx(200, abs=15)
    for name, count in images.counts.items():
        assert test.counts[name] == pytest.approx(count / 5, rel=0.1, abs=1)
