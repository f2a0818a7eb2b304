import numpy as np
import pandas
import pytest

from bicrcl import BicrclError
from bicrcl.data.datasets import read_dataset
from bicrcl.data.imageset import ImageSet
from bicrcl.run.scenario import DataOptions, ScenarioBuilder
from dicoms import dicom
from support import contents, picture, some_pixels, write_classes


def test_groups_follow_their_images():
    images = ImageSet(list("abcdef"), list("xyxyxy"), groups=list("ABCDEF"))
    mixed = images.reshuffled(np.random.RandomState(0))
    for part in (mixed, mixed.of(["y"]), mixed.evenly(3), mixed.per_class(1), mixed + images):
        assert part.groups == [source.upper() for source in part.samples]
    plain = ImageSet(["g", "h"], ["x", "x"])
    assert (plain + plain).of(["x"]).groups is None
    assert len(set((images + plain).groups)) == 8


def test_groups_reach_the_scenario_and_a_blank_cell_is_its_own(tmp_path, caplog):
    files = sorted(write_classes(tmp_path / "d", ["a", "b"], 10).rglob("*.*"))
    files[1].write_bytes(b"damaged")
    lesions = {str(file): f"L{at // 2}" * (at % 10 < 6) for at, file in enumerate(files)}
    rows = [f"{file},{file.parent.name},{lesions[str(file)]}" for file in files]
    (tmp_path / "l.csv").write_text("\n".join(["image,dx,lesion", *rows]))
    options = DataOptions(group_by="lesion", skip_unreadable=True)
    scenario = ScenarioBuilder(tmp_path / "l.csv", options, 0).build([], lambda images: images)
    assert "8 rows, from line 8, have nothing under 'lesion'" in caplog.text
    both = scenario.train.of(["a", "b"]) + scenario.test
    assert len(both) == 19 and len(set(both.groups)) == 6 + 8
    assert all(lesions[s.file] in ("", g) for s, g in zip(both.samples, both.groups, strict=True))
    assert not set(scenario.train.groups) & set(scenario.test.groups)


def test_a_dicom_keyword_groups_folders_and_tables(tmp_path):
    names = ["a/1.dcm", "a/2.dcm", "b/3.dcm"]
    for name, patient in zip(names, ["SECRET1", "SECRET2", "SECRET1"], strict=True):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(dicom(some_pixels(1, 4)[0], PatientID=patient))
    (tmp_path / "l.csv").write_text("image,dx\n" + "".join(f"{n},x\n" for n in names))
    (tmp_path / "l.txt").write_text("".join(f"{n} x\n" for n in names))
    (tmp_path / "own.csv").write_text(
        "image,dx,patient_id\n" + "".join(f"{n},x,p\n" for n in names)
    )

    def groups(name):
        return read_dataset(tmp_path / name, group_by="PatientID").part("train").groups

    assert groups("") == groups("l.csv") == groups("l.txt") == ["SECRET1", "SECRET2", "SECRET1"]
    assert groups("own.csv") == ["p"] * 3
    whole = (tmp_path / "b/3.dcm").read_bytes()
    for content in (dicom(some_pixels(1, 4)[0], PatientID=" "), whole[:200], b"\x89PNG"):
        (tmp_path / "b/3.dcm").write_bytes(content)
        with pytest.raises(BicrclError, match=r"(?s)1 images have no such.*3\.dcm") as refusal:
            groups("")
        assert "SECRET" not in str(refusal.value)


def scans(folder, ids):
    """Each patient's images are near copies, and the labels mean nothing."""
    for patient, copy in np.ndindex(30, 4):
        pixels = picture(f"patient{patient}", "") // 2 * 2 + (copy % 2)
        pixels[0, 0] = copy
        (file := folder / "ab"[patient % 2] / f"{patient}-{copy}.dcm").parent.mkdir(
            parents=True, exist_ok=True
        )
        tags = {"PatientID": ids(patient), "StudyID": str(copy), "SOPInstanceUID": f"1.{copy}"}
        file.write_bytes(dicom(pixels, **tags))
    return folder


def test_dicom_files_are_held_out_by_patient_and_no_id_is_told(train, tmp_path, caplog):
    caplog.set_level("INFO", "bicrcl")
    data = scans(tmp_path / "data", "MRN-{}".format)
    receipts = tmp_path / "receipts.csv"
    model = train(data, tmp_path / "run", holdout=0.4, projection=1024, epochs=0, receipts=receipts)
    assert "each of 30 patients" in caplog.text and model.metrics["acc_last"] < 80
    assert set(pandas.read_csv(receipts).groupby("group").size()) == {4}
    assert b"MRN" not in b"".join(contents(tmp_path / "run").values()) + caplog.text.encode()
    assert [row["images"] for row in model.predict_groups(data, "PatientID")] == [4] * 30
    leaky = train(data, holdout=0.4, projection=1024, epochs=0, group_by="StudyID")
    assert leaky.metrics["acc_last"] == 100
    assert train(data, epochs=0).metrics["acc_last"] is None


@pytest.mark.parametrize("name", ["", "Anonymous"])
def test_ids_that_tell_nobody_apart_are_passed_over(train, tmp_path, caplog, name):
    caplog.set_level("INFO", "bicrcl")
    model = train(scans(tmp_path, lambda _: name), holdout=0.25, epochs=0)
    assert "blank or the same" in caplog.text and model.tasks[0].test_images == 30
