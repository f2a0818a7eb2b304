import pytest

from bicrcl import BicrclError
from bicrcl.data.checks.class_folders import check_lone_class
from bicrcl.data.datasets import read_dataset
from trees import classes, tree, write


@pytest.mark.parametrize(
    ("pattern", "known", "refused", "warned"),
    [
        ("scans/{c}/{n}.png", [], True, False),
        ("scans/more/{c}/{n}.png", ["other"], True, False),
        ("scans/{i}/{n}.png", ["1"], True, False),
        ("scans/cyst/{n}.png", ["cyst"], False, True),
        ("cyst/patient{i}/{n}.png", ["solid"], False, True),
        ("cyst/{c}/{n}.png", ["cyst"], False, False),
        ("cyst/images/{n}.png", [], False, False),
        ("positive test/{n}.png", [], False, False),
    ],
)
def test_a_lone_folder_is_a_class_or_a_wrapper(root, caplog, pattern, known, refused, warned):
    write(root, pattern)
    images = read_dataset(root).part("train")
    if refused:
        with pytest.raises(BicrclError, match="'scans' would be the only class"):
            check_lone_class(images, known)
    else:
        check_lone_class(images, known)
    assert bool(caplog.text) == warned


@pytest.mark.parametrize(
    ("folders", "level", "names"),
    [
        ("9100/0 9100/1 9101/0 9101/1 9102/0", 2, "0 1"),
        ("9100/cyst 9101/cyst", 2, "cyst"),
        ("p1/benign p2/malignant p3/benign", 2, "benign malignant"),
        ("siteA/images/cyst siteA/images/solid siteB/images/cyst", 3, "cyst solid"),
        ("colon/aca/p1 colon/n/p2 lung/scc/p3", 2, "aca n scc"),
        ("colon/grade1 colon/grade2 lung/grade3", 2, "grade1 grade2 grade3"),
        ("train/P1/cyst train/P1/solid train/P2/cyst", 2, "cyst solid"),
    ],
)
def test_a_tree_that_can_be_read_in_two_ways(root, folders, level, names):
    tree(root, *folders.split())
    both = f"--class-level 1 if .* or --class-level {level} if they are {names.replace(' ', ', ')}$"
    with pytest.raises(BicrclError, match=both):
        read_dataset(root)
    assert read_dataset(root, class_level=level).part("train").classes == names.split()
    tops = {folder.removeprefix("train/").partition("/")[0] for folder in folders.split()}
    assert set(read_dataset(root, class_level=1).part("train").classes) == tops


@pytest.mark.parametrize(
    "folders",
    [
        "a/patient1 a/patient2 b/patient1 b/patient2",
        "a/p1 a/p2 b/p3 b/p4",
        "a/1.2.840.1/series1 a/1.2.840.2/series2 b/1.2.840.3/series1",
        "a/images b/images",
        "a/a b/b",
        "a/batch1 a/batch2 b/batch1",
        "a b/glioma b/meningioma",
    ],
)
def test_folders_below_the_classes(root, folders):
    assert classes(tree(root, *folders.split())) == {"all": ["a", "b"]}


def test_patients_are_no_classes(root):
    with pytest.raises(BicrclError, match="named as patients"):
        read_dataset(tree(root, "Patient_01/study1", "Patient_02/study1"))


@pytest.mark.parametrize("inner", ["unzipped", "backup/old"])
def test_a_copy_of_the_tree_within_itself(root, inner):
    found = read_dataset(tree(root, "a", "b", f"{inner}/a", f"{inner}/b"))
    assert found.part("train").labels == [*"aabb"]
    assert "a (2), b (2)\n  left out: 4 images in" in found.describe()
    (root / inner / "a" / "1.png").write_text("another")
    with pytest.raises(BicrclError, match="holds the same classes"):
        read_dataset(root)
