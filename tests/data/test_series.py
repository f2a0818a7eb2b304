"""Scouts, captures and repeats have no vote, wherever groups are formed."""

import numpy as np
import pytest
from pydicom import uid

import bicrcl
from dicoms import dicom
from support import command, json_lines, picture

CT = {"SOPClassUID": uid.CTImageStorage, "Modality": "CT"}
MR = {"SOPClassUID": uid.MRImageStorage, "Modality": "MR"}
XRAY = {"SOPClassUID": uid.ComputedRadiographyImageStorage, "Modality": "CR"}
AXIAL, SCOUT = (["ORIGINAL", "PRIMARY", kind] for kind in ("AXIAL", "LOCALIZER"))
SCREEN = ["DERIVED", "SECONDARY", "SCREEN SAVE"]
NONE = {"scouts": 0, "captures": 0, "repeats": 0}


def image(label, key, **fields):
    return dicom(picture(label, key), **{"SOPInstanceUID": f"1.2.{key}"} | fields)


def at(key):
    return {"ImagePositionPatient": [0, 0, key], "InstanceNumber": key}


def slices(kind, placed=False):
    return [image("bee", n, **kind, **(at(n) if placed else {}), ImageType=AXIAL) for n in range(3)]


# Each has its voters, its other images, and how those are counted.
SERIES = {
    "scout": (slices(CT), [image("ant", 7, **CT, ImageType=SCOUT)], {"scouts": 1}),
    "survey": (
        slices(MR, True),
        [image("ant", n, **MR, **at(0), ImageType=["DERIVED", "SCOUT"]) for n in range(7, 11)],
        {"scouts": 4},
    ),
    "dose": (
        slices(CT),
        [image("ant", 7, Modality="CT"), image("cat", 8, **CT, ImageType=SCREEN)],
        {"captures": 2},
    ),
    "resent": (slices(CT), [slices(CT)[2]] * 2, {"repeats": 2}),
    "recoded": (
        slices(MR, True),
        [image("bee", 1, **MR, **at(1), SOPInstanceUID="9.9", syntax=uid.JPEG2000Lossless)],
        {"repeats": 1},
    ),
    "anonymised": ([image(c, 0, **CT, **at(0)) for c in ("ant", "bee", "cat")], [], {}),
    "alike": ([image("bee", 0, **CT, **at(n)) for n in range(3)], [], {}),
    "onlyscouts": ([image("ant", n, **CT, ImageType=SCOUT) for n in range(2)], [], {}),
    "radiographs": ([image("bee", 0, **XRAY), image("ant", 1)], [], {}),
}
BY = r"(\w+)-\d+\.dcm"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """All the images, and the voters alone. A series is under the label of its first voter."""
    root = tmp_path_factory.mktemp("series")
    for name, (voters, others, _) in SERIES.items():
        for kind, files in (("all", voters + others), ("voters", voters)):
            label = "ant" if name in ("anonymised", "onlyscouts") else "bee"
            (root / kind / label).mkdir(parents=True, exist_ok=True)
            for number, content in enumerate(files):
                (root / kind / label / f"{name}-{number}.dcm").write_bytes(content)
    return root / "all", root / "voters"


@pytest.mark.parametrize("way", ["command", "bytes", "archive"])
def test_a_series_gets_the_answer_of_its_slices(screening_bundle, folders, tmp_path, way):
    model, files = bicrcl.load(screening_bundle), sorted(folders[0].rglob("*.dcm"))
    if way == "bytes":
        names = [file.name.partition("-")[0] for file in files]
        found = model.predict_groups([file.read_bytes() for file in files], names)
    else:
        flags = ["--group-by", BY, "--json", *["--out", tmp_path] * (way == "archive")]
        done = command("bicrcl-predict", screening_bundle, folders[0], *flags)
        assert "scouts (5), repeats (3), captures (2)" in done.stderr
        found = json_lines(done)
    assert len(found) == len(SERIES)
    for answer in found:
        voters, _, counts = SERIES[answer["group"]]
        assert (answer["images"], answer["left_out"]) == (len(voters), NONE | counts)
        expected = model.predict_proba(voters).mean(0)
        np.testing.assert_allclose([*answer["probabilities"].values()], expected, atol=1e-5)
        assert answer["refer"] == any(each["refer"] for each in model.predict(voters))


def test_an_evaluation_has_the_same_votes(run, folders):
    model, asked = bicrcl.load(run), {"group_by": BY, "positive": "ant", "threshold": 0.5}
    found, expected = (model.evaluate(folder, aggregate="max", **asked) for folder in folders)
    for figure in ("accuracy", "screening"):
        assert found[figure] == expected[figure]
    assert sum(group["left_out"]["scouts"] for group in found["by_group"]) == 5


def test_frames_of_one_file_are_no_repeats_but_those_of_its_copy_are(bundle, tmp_path):
    for name in ("stack-0.dcm", "stack-1.dcm"):
        (tmp_path / name).write_bytes(dicom(*[picture("bee", 0)] * 3, **MR))
    (answer,) = bicrcl.load(bundle).predict_groups(tmp_path, BY, frame="all")
    assert (answer["images"], answer["left_out"]["repeats"]) == (3, 3)
