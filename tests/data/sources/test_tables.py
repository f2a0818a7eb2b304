"""One reader serves every form of table."""

import json
import sys

import pandas
import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from imagecodecs import png_encode
from pyarrow import parquet

from bicrcl import BicrclError
from bicrcl.data.datasets import read_dataset
from bicrcl.data.loading import image_of
from bicrcl.data.sources import parquet as our_parquet
from bicrcl.utils.formatting import for_csv
from support import some_pixels

FILES, LABELS = [f"c{n}.png" for n in range(6)], ["neg", "pos"] * 3
DIVIDED = {"train": LABELS[:4], "test": LABELS[4:]}
PNGS = [png_encode(pixels) for pixels in some_pixels(6, 4)]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")
    for name, content in zip(FILES, PNGS, strict=True):
        (folder / name).write_bytes(content)
    return folder


def labels(data, **options):
    return {name: part.labels for name, part in read_dataset(data, **options).parts.items()}


@pytest.fixture(params=["DataFrame", "csv", "parquet", "json"])
def read(request, root):
    def read(columns, **options):
        frame = pandas.DataFrame({"image": FILES, "dx": LABELS} | columns)
        if request.param == "DataFrame":
            return labels(frame, images=root, **options)
        how = {"orient": "records"} if request.param == "json" else {}
        getattr(frame, f"to_{request.param}")(path := root / f"l.{request.param}", **how)
        return labels(path, **options)

    return read


def sides(first, second):
    return [first] * 4 + [second] * 2


@pytest.mark.parametrize(
    "columns",
    [
        {"split": sides("train", "test")},
        {"Dataset_type": sides("TRAIN", "TEST")},
        {"usage": sides("Training set", "PublicTest"), "again": sides("tr", "te")},
        {"cohort": sides("train_val", "hold-out")},
        {"is_test": sides(False, True)},
        {"train": sides(1, 0)},
    ],
)
def test_a_column_gives_the_parts_by_its_values(read, columns):
    assert read(columns) == DIVIDED
    assert read(columns, split_column="none") == {"all": LABELS}


def test_other_columns_give_no_parts(read):
    columns = {
        "country": sides("TR", "DE"),
        "arm": sides("test", "control"),
        "test result": sides(0, 1),
    }
    assert read(columns) == {"all": LABELS}


def test_doubtful_parts_are_refused(read):
    folds = {"a": sides("train", "test"), "b": sides("test", "train")}
    for columns, cause in (
        (folds, "'a' or 'b'"),
        ({"is_valid": sides(0, 1)}, "'is_valid'"),
        ({"set": sides("learn", "test")}, "not 'learn'"),
        ({"set": sides("train", "external")}, "not 'external'"),
    ):
        with pytest.raises(BicrclError, match=f"{cause}.*split.column"):
            read(columns)
    assert read(folds, split_column="a") == DIVIDED


def test_test_rows_may_come_without_labels(read):
    found = read({"dx": [*LABELS[:4], None, None], "set": sides("train", "test")})
    assert found == {"train": LABELS[:4]}


def test_a_row_for_each_reader(read):
    twice = FILES[:3] * 2
    assert read({"image": twice, "dx": [*"aba", "a", "b", "unlabelled"]}) == {"all": [*"aba"]}
    with pytest.raises(BicrclError, match="multi-label: 3 of its 3"):
        read({"image": twice})
    assert read({"image": twice}, literal_labels=True) == {"all": ["neg|pos"] * 3}


def test_parts_that_only_the_paths_show(tmp_path):
    paths = [f"{side}/{name}" for side, name in zip(sides("train", "Test"), FILES, strict=True)]
    for path in paths:
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).touch()
    frame = pandas.DataFrame({"image": FILES, "dx": LABELS})
    with pytest.raises(BicrclError, match="--split-column folders"):
        read_dataset(frame, tmp_path, literal_labels=True).check_undivided()
    read_dataset(frame, tmp_path, split_column="none").check_undivided()
    assert labels(frame, images=tmp_path, split_column="folders") == DIVIDED


def listed(root, line):
    rows = zip(FILES, LABELS, sides("train", "test"), strict=True)
    lines = [line.format(f=f, c=c, p=p, n=700 + n, s=n % 3) for n, (f, c, p) in enumerate(rows)]
    (root / "list.dat").write_text("\n".join(lines))
    return root / "list.dat"


@pytest.mark.parametrize(
    "line", ["{f} {c} nan nan", "{f}\t{c}\t{n}", "{f} {c} {n} 0.{n}", "{n} {f} {c}", "{c} {f}"]
)
def test_a_list_with_one_column_that_can_be_the_labels(root, line):
    assert labels(listed(root, line)) == {"all": LABELS}


@pytest.mark.parametrize(
    ("line", "column"),
    [("{n} {f} {c} site{s}", "3"), ("{f} {c} site{s}", "2"), ("{f} {s} {c}", "3")],
)
def test_a_list_with_several(root, line, column):
    with pytest.raises(BicrclError, match=f"{column} is 'neg'.*--label-column"):
        read_dataset(listed(root, line))
    assert labels(listed(root, line), label_column=column) == {"all": LABELS}


def test_a_list_with_parts_or_with_long_names(root):
    assert labels(listed(root, "{f} {c} {p}")) == DIVIDED
    assert labels(listed(root, "{f} {c} cell"))["all"][:2] == ["neg cell", "pos cell"]
    assert labels(listed(root, "{f} grade {s}"))["all"][:2] == ["grade 0", "grade 1"]
    assert labels(listed(root, "{f} {c} {s}"), literal_labels=True)["all"][0] == "neg 0"


@given(st.lists(st.sampled_from(["+ve", "-ve", "=1", "@x", "'a", "b"]), min_size=6, max_size=6))
def test_our_own_csv_files_are_read_back(root, names):
    rows = [f"{file},{for_csv(name)}\n" for file, name in zip(FILES, names, strict=True)]
    (root / "suspects.csv").write_text("".join(["path,label\n", *rows]))
    assert labels(root / "suspects.csv") == {"all": names}


@pytest.mark.parametrize("start", ["Chest/", "data/Chest/", "Chest\\"])
@pytest.mark.parametrize("place", ["", "lists"])
def test_paths_may_start_with_the_tables_own_folder(tmp_path, start, place):
    (folder := tmp_path / "data" / "Chest" / "p1").mkdir(parents=True)
    (folder / "a.jpg").touch()
    (table := folder.parent / place / "l.csv").parent.mkdir(exist_ok=True)
    table.write_text(f"Path,Sex\n{start}p1/a.jpg,Female")
    images = read_dataset(table, label_column="Sex").part("train")
    assert (str(images.samples[0]), images.labels) == (str(folder / "a.jpg"), ["Female"])


@pytest.mark.parametrize(
    "content",
    [
        {"classes": ["neg", "pos"], "labels": {"0": 0, "1": 1.0, "2": None}},
        {"classes": None, "labels": {"0": "neg", "1": {"label": "pos", "confidence": 1}}},
    ],
)
def test_fiftyones_export(tmp_path, content):
    (tmp_path / "data").mkdir()
    for number in range(3):
        (tmp_path / "data" / f"{number}.png").touch()
    (tmp_path / "labels.json").write_text(json.dumps(content, indent=1))
    assert labels(tmp_path) == labels(tmp_path / "labels.json") == {"all": ["neg", "pos"]}


@pytest.mark.parametrize("content", [{"c0.png": "neg"}, {"images": [{"id": 1}], "annotations": []}])
def test_json_of_another_shape_is_refused(root, content):
    (root / "other.json").write_text(json.dumps(content))
    with pytest.raises(BicrclError, match="give a list of objects"):
        read_dataset(root / "other.json")


def write_parquet(path, images, numbers, title="image"):
    features = {"label": {"names": ["neg", "pos"], "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    path.parent.mkdir(parents=True, exist_ok=True)
    table = pyarrow.table({"label": numbers, title: images}, metadata=metadata)
    parquet.write_table(table, path, row_group_size=4)
    return path


@pytest.mark.parametrize(
    ("title", "images"),
    [
        ("image", [{"bytes": png, "path": None} for png in PNGS]),
        ("image", [{"bytes": None, "path": file} for file in FILES]),
        (
            "img",
            [{"bytes": None, "path": FILES[0]}, *({"bytes": p, "path": "x"} for p in PNGS[1:])],
        ),
        ("pixel_values", PNGS),
    ],
)
def test_images_in_parquet(root, title, images):
    path = write_parquet(root / "held.parquet", images, [0, 1, 0, 1, 0, -1], title)
    found = read_dataset(path).part("train")
    assert found.labels == LABELS[:5]
    for sample, png, file in list(zip(found.samples, PNGS, FILES, strict=False))[::-1]:
        assert image_of(sample)[0] in (png, str(root / file))


@pytest.mark.parametrize("name", ["data/{}-0000{}-of-00002.parquet", "default/{}/000{}.parquet"])
def test_a_folder_of_shards(tmp_path, name):
    for at, (part, number) in enumerate([("train", 0), ("train", 1), ("test", 0)]):
        write_parquet(tmp_path / name.format(part, number), PNGS[2 * at : 2 * at + 2], [0, 1])
    assert labels(tmp_path) == DIVIDED
    parts = read_dataset(tmp_path).parts
    assert [image_of(s)[0] for s in (parts["train"] + parts["test"]).samples[::-1]] == PNGS[::-1]
    write_parquet(tmp_path / "other" / name.format("train", 0), PNGS[:2], [0, 1])
    with pytest.raises(BicrclError, match="different data sets"):
        read_dataset(tmp_path)


@pytest.mark.parametrize(
    "limit", ["MAX_IMAGES", "MAX_BYTES", "MAX_TEXT_BYTES", "MAX_UNPACKED_BYTES"]
)
def test_parquets_limits(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(our_parquet, limit, 5)
    with pytest.raises(BicrclError, match=r"a\.parquet.*limit"):
        read_dataset(write_parquet(tmp_path / "a.parquet", PNGS, [0, 1] * 3))


def test_parquet_names_the_package_that_it_needs(tmp_path, monkeypatch):
    path = write_parquet(tmp_path / "a.parquet", PNGS, [0, 1] * 3)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(BicrclError, match="pip install pyarrow"):
        read_dataset(path)
