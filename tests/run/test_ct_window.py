"""All CT of a run is shown through one window."""

import json

import numpy as np
import pytest
from pydicom import uid

import bicrcl
from bicrcl.data.loading import whole_picture
from bicrcl.data.sample import Sample
from bicrcl.images import Decoding, picture_of
from bicrcl.run.model import Model
from bicrcl.run.options import TrainOptions
from bicrcl.runtime.versions import Version
from dicoms import dicom, item, lut

WINDOWS = {"ill": (-600, 1500), "well": (40, 400)}
BOTH = (-555, 1590)  # from -1350 to 240


def hounsfields(seed=0):
    return np.random.default_rng(seed).integers(-1000, 1000, (16, 16))


def ct(values, window=(40, 400), intercept=-1024, **fields):
    shown = {"WindowCenter": window[0], "WindowWidth": window[1]} if window else {}
    rescale = {"RescaleSlope": 1, "RescaleIntercept": intercept}
    return dicom((values - intercept).astype("i2"), **{"Modality": "CT"} | shown | rescale | fields)


def enhanced(values):
    rescale = item(RescaleSlope=2, RescaleIntercept=-1000, RescaleType="HU")
    shared = item(
        PixelValueTransformationSequence=[rescale],
        FrameVOILUTSequence=[item(WindowCenter=0, WindowWidth=50)],
    )
    stored = ((values + 1000) // 2).astype("u2")
    return dicom(0 * stored, stored, Modality="CT", SharedFunctionalGroupsSequence=[shared])


def write_scans(folder, windows=WINDOWS):
    """The first of each class has an odd window."""
    for name, window in windows.items():
        (folder / name).mkdir(parents=True)
        for n in range(6):
            scan = ct(hounsfields([len(name), n]), window if n else (900, 4000))
            (folder / name / f"{n}.dcm").write_bytes(scan)
    return folder


def test_equal_values_look_the_same_whatever_the_scanner_stored():
    values, decoding = hounsfields() // 2 * 2, Decoding(window=(0.5, 256))
    files = [
        ct(values),
        ct(values, None, intercept=0, syntax=uid.JPEG2000Lossless),
        ct(values, PhotometricInterpretation="MONOCHROME1", VOILUTFunction="SIGMOID"),
        ct(values, VOILUTSequence=lut(np.arange(256)), RescaleType="US"),
        enhanced(values),
    ]
    for file in files:
        shown = picture_of(file, 1, decoding=decoding).getchannel(0)
        np.testing.assert_array_equal(shown, (values + 127.5).clip(0, 255).round())


@pytest.mark.parametrize(
    "fields",
    [
        {"Modality": "MR"},
        {"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"]},
        {"RescaleType": "MGML"},
        {"RescaleIntercept": None},
    ],
)
def test_what_is_not_in_hounsfield_units_keeps_its_own_window(fields):
    file = ct(hounsfields(), **fields)
    assert picture_of(file, decoding=Decoding(window=BOTH)).tobytes() == picture_of(file).tobytes()


def test_the_window_comes_from_the_images_and_travels_with_the_bundle(train, tmp_path):
    import bicrcl_export

    model = train(write_scans(tmp_path / "data"), tmp_path / "run", epochs=0)
    assert model.config.window == BOTH
    bicrcl_export.export(tmp_path / "run", tmp_path / "bundle", precision="fp32", device="cpu")
    twins = [ct(hounsfields(99), window) for window in WINDOWS.values()]
    for loaded in (bicrcl.load(tmp_path / "run", device="cpu"), bicrcl.load(tmp_path / "bundle")):
        features = loaded.embed(twins)
        np.testing.assert_allclose(features, model.embed(twins[:1])[[0, 0]], atol=1e-3)
    (path := tmp_path / "twin").write_bytes(twins[0])
    shown = whole_picture(Sample(str(path)), loaded.decoding)
    assert shown.tobytes() == picture_of(ct(hounsfields(99), BOTH)).tobytes()
    step = Version.find(tmp_path / "bundle").files("decode")
    assert json.loads((step / "settings.json").read_text())["window"] == [*BOTH]

    more = write_scans(tmp_path / "more", {"other": (0, 80)})
    assert bicrcl.train(more, from_run=tmp_path / "run").config.window == BOTH
    with pytest.raises(bicrcl.BicrclError, match="window is"):
        bicrcl.train(more, from_run=tmp_path / "run", window="0,80")
    for path in (tmp_path / "data").glob("*/[0-4].dcm"):
        path.unlink()
    assert model.forget(tmp_path / "data").tasks[0].images == {"ill": 5, "well": 5}


def test_a_run_with_no_ct_leaves_the_window_to_the_first_that_it_learns(run, tmp_path):
    scans, model = write_scans(tmp_path), bicrcl.load(run, device="cpu")
    assert model.decoding.window is None
    assert model.learn(scans).decoding.window == BOTH
    assert bicrcl.train(scans, from_run=run, epochs=0, window=[-600, 1500]).decoding.window == (
        -600,
        1500,
    )


def test_a_job_that_is_resumed_keeps_the_window_of_its_first_task(train, tmp_path, monkeypatch):
    scans, real = write_scans(tmp_path / "data"), Model.learn_task

    def only_one(model, *arguments):
        if model.tasks:
            raise KeyboardInterrupt
        real(model, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Model, "learn_task", only_one)
        train(scans, tmp_path / "run", epochs=0, tasks=2, class_order=["well", "ill"])
    for _ in range(2):
        assert bicrcl.train(scans, tmp_path / "run", resume=True).config.window == (40, 400)


@pytest.mark.parametrize("window", ["40", "40,0", "a,b", "1,2,3", "nan,1", 40])
def test_a_window_is_a_centre_and_a_width(window):
    assert TrainOptions(window="-600, 1500.5").window == [-600, 1500.5]
    with pytest.raises(bicrcl.BicrclError, match="window must be"):
        bicrcl.train("unread", window=window)
