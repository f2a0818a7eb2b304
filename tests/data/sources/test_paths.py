"""What a row's path may stand for. No pixel is read, so the files hold only their names."""

from pathlib import Path

import pandas
import pytest

from bicrcl import BicrclError
from bicrcl.data.datasets import read_dataset
from bicrcl.data.holdout import by_patient
from bicrcl.data.imageset import ImageSet
from bicrcl.data.sample import Sample
from bicrcl.run.scenario import DataOptions, ScenarioBuilder


@pytest.fixture(params=["csv", "DataFrame"])
def read(request, tmp_path):
    def read(files, names, labels="abab", columns=None, **options):
        for file in files:
            (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / file).write_text(file)
        data = pandas.DataFrame(
            {"image": names, "label": [*labels[: len(names)]]} | (columns or {})
        )
        if request.param == "csv":
            data.to_csv(tmp_path / "l.csv", index=False)
            data = tmp_path / "l.csv"
        found = read_dataset(data, tmp_path, **options)
        images = found.part("train")
        return [str(Path(str(s)).relative_to(tmp_path)) for s in images.samples], images, found

    return read


@pytest.mark.parametrize(
    ("files", "names"),
    [
        (["00000.png", "00007.png", "00070.png"], [0, 7, 70]),
        (["00007.png"], ["7.0"]),
        (["x/007.jpg", "x/8.jpg", "x/08.png"], ["7.jpg", "8", "08"]),
        (["001/01.png", "002/01.png"], ["1/1.png", "2\\1"]),
    ],
)
def test_a_name_may_have_lost_its_zeros(read, files, names):
    assert read(files, names)[0] == files


def test_a_name_may_have_the_suffix_from_before_all_were_converted(read):
    assert read(["1.jpg", "2.jpg"], ["1.png", "2.png"])[0] == ["1.jpg", "2.jpg"]
    with pytest.raises(BicrclError, match=r"'2\.png' not found"):
        read(["3.png"], ["3.png", "2.png"])


def test_zeros_do_not_choose_between_two_files(read):
    with pytest.raises(BicrclError, match=r"'7' could be .*007.png or .*07.png"):
        read(["07.png", "007.png"], ["7"])


@pytest.mark.parametrize(
    ("folders", "names"),
    [
        (["scan0", "scan1"], ["scan0", "scan1/"]),
        (["all/00001/t1", "all/00003/t1"], [1, 3]),  # 1 also fits slices
        (["p/1.2.3", "q/1.2.4"], ["1.2.3", "D:\\export\\q\\1.2.4"]),
    ],
)
def test_a_row_that_names_a_folder_labels_its_images_as_one_group(read, folders, names):
    files = [f"{folder}/{n}.png" for folder in folders for n in (1, 2)]
    found, images, _ = read(files, names)
    assert (found, images.labels, images.group_numbers()) == (files, [*"aabb"], [0, 0, 1, 1])


def test_folders_and_files_may_be_mixed_and_grouped_further(read):
    files, names = ["s/1.png", "s/2.png", "x.png", "y.png"], ["s", "x", "y"]
    assert read(files, names)[1].group_numbers() == [0, 0, 1, 2]
    for people, groups in [(["p", "q", "p"], [0, 0, 1, 0]), (["", "", "p"], [0, 0, 1, 2])]:
        images = read(files, names, columns={"who": people}, group_by="who")[1]
        assert images.group_numbers() == groups


def test_ids_that_all_fit_files_are_not_taken_for_class_folders(read):
    assert read(files := ["0/0.png", "1/1.png"], [0, 1])[0] == files


def test_a_folder_goes_whole_to_its_patient():
    samples = [Sample(str(n), patient=p) for n, p in enumerate(["p", "", "p", "q", None, None])]
    (images,) = by_patient([ImageSet(samples, "aaaaaa", groups=[*"sstuvv"])])
    assert images.group_numbers() == [0, 0, 0, 1, 2, 2]


def test_missing_files_are_skipped_and_counted_if_asked(read, tmp_path):
    files, names = ["a.png", "b.png"], ["a", "b", "gone", "empty"]
    (tmp_path / "empty").mkdir()
    with pytest.raises(BicrclError, match=r"2 rows cannot be used.*skip.unreadable"):
        read(files, names)
    found, _, dataset = read(files, names, skip_unreadable=True)
    assert found == files and "left out: 2 images not found" in dataset.describe()
    with pytest.raises(BicrclError, match="no image of c is found"):
        read(files, names, "abca", skip_unreadable=True)
    with pytest.raises(BicrclError, match="names the folder"):
        read(files, ["gone"], skip_unreadable=True)
    (tmp_path / "l.txt").write_text("a.png x\nb.png y\ngone.png y")
    assert len(ScenarioBuilder(tmp_path / "l.txt", DataOptions(skip_unreadable=True), 0).train) == 2
