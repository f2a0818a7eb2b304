"""Wrappers, parts and label files."""

import json
from pathlib import Path

import pytest

from bicrcl import BicrclError
from bicrcl.data.datasets import read_dataset
from trees import classes, tree, write


@pytest.mark.parametrize(
    "pattern",
    [
        "scans/{p}/{c}/{n}.png",
        "a/b/{p}/{c}/{n}.png",
        "{p}/{p}/{c}/{n}.png",
        "{p}/images/{c}/{n}.png",
    ],
)
def test_wrappers_around_parts_and_within_them(root, pattern):
    write(root, pattern, "docs/README.txt", "__MACOSX/x/a.png", "preview.png")
    assert classes(root) == {"train": ["cyst", "solid"], "test": ["cyst", "solid"]}


@pytest.mark.parametrize(
    ("patterns", "cause"),
    [
        (["scans/{p}/{c}/{n}.png", "docs/figure.png"], "scans: looks like a folder of data"),
        (["images/{n}.png", "labels.csv"], r"images: looks like.*labels\.csv holds the labels"),
        (["images/{c}/{n}.png", "masks/{c}/{n}.png"], "images: looks like a folder of data"),
        (["{p}ing set/{n}.png"], "testing set: is named as a part"),
        (["NonAugmentedTrain/{c}/{n}.png", "Other/{c}/{n}.png"], "Train: is named as a part"),
        (["blood_{p}/{n}.png"], "blood_test, blood_train name parts"),
    ],
)
def test_folders_that_are_no_classes(root, patterns, cause):
    write(root, *patterns)
    with pytest.raises(BicrclError, match=cause):
        read_dataset(root)
    if "name parts" not in cause:  # which is of the labels' text
        with pytest.raises(BicrclError, match=f"{cause}.*--class-level 1"):
            read_dataset(root, literal_labels=True)
    flags = {"class_level": 1, "split_column": "none", "masks": "keep", "literal_labels": True}
    found = classes(root, **flags)["all"]
    assert found == sorted(path.name for path in root.iterdir() if path.is_dir())


def test_flat_parts_point_to_their_table(root):
    write(root, "scans/{p}/{n}.png", "scans/labels.csv")
    with pytest.raises(BicrclError, match=r"no class folders.*labels\.csv holds the labels"):
        read_dataset(root)


EXPORTS = {
    "_classes.csv": lambda rows: (
        "filename, cyst, solid\n"
        + "".join(f"{f}, {int(c == 'cyst')}, {int(c == 'solid')}\n" for f, c in rows)
    ),
    "metadata.csv": lambda rows: "file_name,label\n" + "".join(f"{f},{c}\n" for f, c in rows),
    "metadata.jsonl": lambda rows: "".join(
        json.dumps({"file_name": f, "label": c, "kind": "image"}) + "\n" for f, c in rows
    ),
}


def label_of(file):
    return {"c": "cyst", "s": "solid"}[Path(file).name[2]]


@pytest.mark.parametrize("name", EXPORTS)
@pytest.mark.parametrize(
    ("place", "below"),
    [("", ""), ("", "scans/"), ("", "day{i}/"), ("", "{p}/"), ("{p}/", ""), ("x/{p}/", "images/")],
)
def test_a_label_file_beside_the_images(root, name, place, below):
    files = write(root, place + below + "{n}.png")
    for folder in {root / place.format(p=part) for part in ("train", "test")}:
        own = [Path(file) for file in files if Path(file).is_relative_to(folder)]
        rows = [(file.relative_to(folder).as_posix(), label_of(file)) for file in own]
        (folder / name).write_text(EXPORTS[name](rows))
    parts = read_dataset(root, group_by=r"(\d)\.png").parts
    assert set(parts) == ({"train", "test"} if "{p}" in place + below else {"all"})
    assert sorted(str(file) for part in parts.values() for file in part.samples) == files
    for part_name, part in parts.items():
        assert part.labels == list(map(label_of, map(str, part.samples)))
        assert part.groups == [file[-5] for file in map(str, part.samples)]
        assert part_name == "all" or all(f"/{part_name}/" in str(file) for file in part.samples)
    assert read_dataset(folder / name).part("train").classes == ["cyst", "solid"]


@pytest.mark.parametrize("header", ["file_name,label", "file_name,caption", "isic_id,dx"])
def test_class_folders_stay_the_classes_beside_a_table_that_adds_nothing(root, header):
    files = write(root, "{c}/{n}.png")
    rows = [f"{file},{len(label_of(file))}" for file in files]
    (root / "metadata.csv").write_text("\n".join([header, *rows]))
    assert classes(root) == {"all": ["cyst", "solid"]}
    title = header.partition(",")[2]
    assert classes(root, label_column=title) == {"all": ["4", "5"]}
    assert set(read_dataset(root, label_column=title, group_by=title).parts["all"].groups) == {
        *"45"
    }


def test_parts_within_the_classes(root):
    found = read_dataset(tree(root, "a/train", "a/test", "b/Training", "b/Testing", "c"))
    assert {name: len(part) for name, part in found.parts.items()} == {"train": 6, "test": 4}


def test_literal_labels_says_nothing_of_the_folders(root):
    tree(root, "data/unknown/train", "data/unknown/test", "data/b/train")
    assert classes(root, literal_labels=True) == {"train": ["b", "unknown"], "test": ["unknown"]}


def test_a_lone_class_may_hold_its_parts(root):
    assert classes(tree(root, "a/train", "a/test"), class_level=1) == {
        "train": ["a"],
        "test": ["a"],
    }
