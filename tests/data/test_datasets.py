import csv
import shutil
import zipfile

import numpy as np
import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydicom.data import get_testdata_file

from bicrcl import BicrclError
from bicrcl.data.datasets import read_dataset
from bicrcl.data.folders import find_images
from bicrcl.data.loading import decode_ahead, pixel_batches
from bicrcl.data.sample import Sample
from bicrcl.run.scenario import plan_tasks
from dicoms import dicom
from support import CLASSES, some_pixels, write_classes


def test_folders_with_and_without_parts(data):
    dataset = read_dataset(data)
    assert {name: len(part) for name, part in dataset.parts.items()} == {"train": 72, "test": 24}
    assert read_dataset(data / "test").part("train") == dataset.part("test")
    with pytest.raises(BicrclError, match="has no val part"):
        dataset.part("val")


def test_hidden_entries_and_link_loops_are_passed_over(tmp_path):
    write_classes(tmp_path, ["ant", ".ipynb_checkpoints", "__MACOSX"], 2)
    write_classes(tmp_path / "ant", ["nested"], 1)
    (tmp_path / "ant" / ".DS_1.jpg").touch()
    (tmp_path / "ant" / "loop").symlink_to(tmp_path / "ant")
    assert read_dataset(tmp_path).part("train").labels == ["ant"] * 3


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("l.txt", "a b.png  NA\n\nsub/c.png\tbig cell\n"),
        ("l.csv", "image,label\na b.png,NA\nsub/c.png,big cell"),
        ("l.csv", '\ufeffLabel;age;Image\r\nNA;3;a b.png\r\n;;\r\n"big cell";4;sub\\c.png\r\n'),
        ("l.tsv", "image\tlabel\na b.png\tNA\nsub/c.png\tbig cell\n"),
        ("l.csv", "File, exported today\n\nsep=;\nimage_id;dx\na b;NA\nc;big cell\n"),
        ("l.csv", "path,class\nC:\\scans\\A B.PNG,NA\npath,class\n/old/sub/c.png,big cell\n"),
        ("l.csv", "image,big cell,NA,UNK\na b,0.0,1.0,0.0\nc,1.0e+00,0,0\n"),
        ("l.csv", 'image,note,label\na b.png,"two\nlines",NA\nc,,big cell'),
        ("l.txt", "image label\na b NA\nc\tbig cell\n"),
    ],
)
def test_lists_and_tables(tmp_path, name, text):
    root = tmp_path / "images"
    (root / "sub").mkdir(parents=True)
    paths = [root / "a b.png", root / "sub" / "c.png"]
    for path in paths:
        path.touch()
    (tmp_path / name).write_text(text)
    images = read_dataset(tmp_path / name, root).part("train")
    assert (images.samples, images.labels) == ([Sample(str(p)) for p in paths], ["NA", "big cell"])
    if "C:" not in text:  # a whole path is matched by its folders
        assert read_dataset(tmp_path / name).part("train") == images
    (tmp_path / "apart").mkdir()
    with pytest.raises(BicrclError, match="--images"):
        read_dataset((tmp_path / name).rename(tmp_path / "apart" / name))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("picture,dx\na.png,x", "--image-column"),
        ("image,kind\na.png,x", "--label-column"),
        ("file,dx,class\na.png,x,y", "'dx' or 'class'.*--label-column"),
        ("image,MEL,NV\na.png,1,1", "line 2 has a 1 under MEL and NV"),
        ("image,MEL,NV\na.png,0,0", "line 2 has a 1 under no class"),
        ("image,label,split\na.png,x,3", "must be train, val or test"),
        ("image,label\na.png,Mel\na.png,MEL", "'Mel' and 'MEL' differ only"),
        ("image,label\na.png,\x1b[2J", "one line of valid text"),
        ("image,label\nother/a.png,x", "not found"),
        ("image,label\na.png,", "line 2: expected an image and a label"),
        ("image,label\na.png,x,y", "line 2 has more cells"),
        ('image,label\na.png,"x\na.png,y', "not a valid table"),
        ("image,label\n", "lists no images"),
    ],
)
def test_bad_tables(tmp_path, text, cause):
    (tmp_path / "a.png").touch()
    (tmp_path / "l.csv").write_text(text)
    with pytest.raises(BicrclError, match=rf"(?s)l\.csv.*{cause}"):
        read_dataset(tmp_path / "l.csv")


def test_columns_can_be_named_and_a_split_column_makes_parts(tmp_path):
    for name in "abc":
        (tmp_path / f"{name}.png").touch()
    text = "Bild\tdx\tclass\tPatient ID\tsplit\n"
    text += "a\t01\tx\tp\tTrain\nb\t1\tx\tp\ttest\nc\t1\tx\tq\ttrain"
    (tmp_path / "l.txt").write_text(text, "utf-16")
    found = read_dataset(
        tmp_path / "l.txt", image_column="bild", label_column="dx", group_by="patient_id"
    )
    assert {name: part.labels for name, part in found.parts.items()} == {
        "train": ["01", "1"],
        "test": ["1"],
    }
    assert found.part("train").groups == ["p", "q"]


def test_a_name_that_fits_two_different_files_is_refused(tmp_path):
    for folder in ("one", "two"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "a.jpg").write_text("same")
    (tmp_path / "l.csv").write_text("image,label\na,x")
    assert read_dataset(tmp_path / "l.csv").part("train").samples == [
        Sample(str(tmp_path / "one/a.jpg"))
    ]
    (tmp_path / "two" / "a.jpg").write_text("other")
    with pytest.raises(BicrclError, match=r"could be .*one/a\.jpg or .*two/a\.jpg"):
        read_dataset(tmp_path / "l.csv")


def test_xlsx(tmp_path):
    for number in range(4):
        (tmp_path / f"{number}.png").touch()
    book = openpyxl.Workbook()
    book.active.append(["Read me"])
    sheet = book.create_sheet()
    for row in (
        ["Cases"],
        [],
        [None, "image", "label"],
        *([None, *row] for row in enumerate(["NA", 1, 1.0, "007"])),
    ):
        sheet.append(row)
    sheet["C5"].number_format = "00"
    book.save(tmp_path / "l.xlsx")
    assert read_dataset(tmp_path / "l.xlsx").part("train").labels == ["NA", "01", "1", "007"]
    book.copy_worksheet(sheet)
    book.save(tmp_path / "l.xlsx")
    with pytest.raises(BicrclError, match="keep one"):
        read_dataset(tmp_path / "l.xlsx")


@pytest.mark.parametrize("name", ["DICOMDIR", "DIRFILE", "index.dcm"])
def test_a_discs_index_is_no_image(tmp_path, name):
    shutil.copy(get_testdata_file("DICOMDIR", download=False), tmp_path / name)
    (tmp_path / "IM1").write_bytes(dicom(some_pixels(1, 4)[0]))
    assert find_images(tmp_path) == [str(tmp_path / "IM1")]


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "bztar", "xztar"])
def test_an_archive_is_to_be_unpacked(tmp_path, kind):
    packed = shutil.make_archive(tmp_path / "x" / "a", kind, write_classes(tmp_path / "d", "ab", 1))
    with pytest.raises(BicrclError, match="archive; unpack it"):
        read_dataset(shutil.copy(packed, tmp_path / "download"))
    if kind == "zip":
        with pytest.raises(BicrclError, match=r"unpack .*a\.zip"):
            read_dataset(tmp_path / "x")


def test_the_content_decides_what_is_an_image(tmp_path, caplog):
    folder = write_classes(tmp_path, ["two words"], 1) / "two words"
    (folder / "train000.png").rename(folder / "1.2.840")
    (folder / "notes.txt").write_text("hello")
    (folder / "Thumbs.db").touch()
    (folder / "up").symlink_to(tmp_path)
    (tmp_path / "linked").symlink_to(write_classes(tmp_path / ".store", ["x"], 1) / "x")
    images = read_dataset(tmp_path).part("train")
    assert images.labels == ["linked", "two words"] and images.samples[1].file.endswith("1.2.840")
    assert "notes.txt" in caplog.text and "Thumbs" not in caplog.text


def test_spellings_of_one_name_never_become_two_classes(tmp_path):
    write_classes(tmp_path / "train", ["ne\u0301vus"], 1)
    write_classes(tmp_path / "test", ["n\u00e9vus"], 1)
    assert {part.labels[0] for part in read_dataset(tmp_path).parts.values()} == {"n\u00e9vus"}
    write_classes(tmp_path / "test", ["N\u00e9vus "], 1)
    with pytest.raises(BicrclError, match="differ only in case"):
        read_dataset(tmp_path)


@pytest.mark.parametrize(
    ("shape", "cause"), [((10**9, 8, 8), "over the limit"), ((1, 10**5, 10**5), "pixels")]
)
def test_an_npz_header_is_judged_before_anything_is_allocated(tmp_path, shape, cause):
    with (
        zipfile.ZipFile(tmp_path / "m.npz", "w") as archive,
        archive.open("train_images.npy", "w") as file,
    ):
        np.lib.format.write_array_header_1_0(
            file, {"descr": "|u1", "fortran_order": False, "shape": shape}
        )
    with pytest.raises(BicrclError, match=cause):
        read_dataset(tmp_path / "m.npz")


@given(
    labels=st.lists(st.text("a0é,;\"'°±≥痣", min_size=1).map(str.strip).filter(bool), min_size=1)
)
def test_labels_stay_as_written(tmp_path_factory, labels):
    folder = tmp_path_factory.mktemp("table")
    for number in range(len(labels)):
        (folder / f"{number}.png").touch()
    with (folder / "l.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("image", "label"), *enumerate(labels)])
    assert read_dataset(folder / "l.csv", literal_labels=True).part("train").labels == labels


@given(content=st.binary() | st.text().map(lambda text: f"image,label\n{text}".encode()))
@pytest.mark.parametrize("name", ["l.csv", "l.txt", "l.npz", "l.json", "l.parquet"])
def test_junk_is_refused_by_name(tmp_path_factory, name, content):
    path = tmp_path_factory.mktemp("junk") / name
    path.write_bytes(content)
    with pytest.raises(BicrclError, match=name):
        read_dataset(path)


@pytest.mark.parametrize("grey", [False, True])
def test_npz(tmp_path, grey):
    pixels = some_pixels(12, 8)
    stored = pixels[..., 0] if grey else pixels
    np.savez_compressed(
        tmp_path / "m.npz", train_images=stored, train_labels=np.arange(12)[:, None]
    )
    images = read_dataset(tmp_path / "m.npz").part("train")
    assert images.classes == images.labels == [str(i) for i in range(12)]
    (found,) = pixel_batches([images.samples[::-1]], 8)
    np.testing.assert_array_equal(found[::-1], pixels[..., [0, 0, 0]] if grey else pixels)


@pytest.mark.parametrize(
    ("shape", "labels", "cause"),
    [
        ((2, 8, 8, 8), np.zeros((2, 1), int), "3-D"),
        ((2, 8, 8), np.zeros((2, 14), int), "multi-label"),
        ((2, 8, 8), np.zeros((3, 1), int), "expected 2"),
        ((2, 8, 8), np.array([{}, {}]), "found 2 of object"),
    ],
)
def test_bad_npz(tmp_path, shape, labels, cause):
    np.savez(tmp_path / "m.npz", train_images=np.zeros(shape, np.uint8), train_labels=labels)
    with pytest.raises(BicrclError, match=cause):
        read_dataset(tmp_path / "m.npz")


def test_decoding_runs_only_a_little_ahead():
    supply = iter(some_pixels(100, 4))
    next(decode_ahead(supply, 4, 5))
    assert len(list(supply)) == 94


def test_tasks_are_as_equal_as_possible_dealt_by_the_seed_and_each_sorted():
    plan = plan_tasks(list("abcdefgh"), 1993, 3)
    assert ["".join(task) for task in plan] == ["acd", "efg", "bh"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tasks": 7}, "from 1 to the 6"),
        ({"tasks": 0}, "from 1 to the 6"),
        ({"task_sizes": [2, 2]}, "add up to the 6"),
        ({"tasks": 3, "task_sizes": [3, 3]}, "names 2 tasks"),
        ({"class_order": ["cats"]}, "did you mean 'cat'"),
        ({"class_order": CLASSES[1:]}, "leaves out ant"),
        ({"class_order": [*CLASSES, "ant"]}, "more than once"),
    ],
)
def test_bad_plans(options, cause):
    with pytest.raises(BicrclError, match=cause):
        plan_tasks(CLASSES, 0, **options)
