import numpy as np
import pydicom
import pytest
from pydicom import uid
from pydicom.data import get_testdata_file

from bicrcl.images import Frame, ImageError, decode, picture_of
from dicoms import PATIENT, dicom, item
from support import some_pixels

COLOUR = 40 + some_pixels(1, 16)[0] // 2
GREY = COLOUR[..., 0].copy()
DEEP = GREY.astype(np.uint16) * 16
WINDOW = {"WindowCenter": 2040.5, "WindowWidth": 4081, "BitsStored": 12}
# Stored as 2 × grey + 1000, so in Hounsfield units it is grey - 200.
CT = (
    {"RescaleSlope": 0.5, "RescaleIntercept": -700},
    {"WindowCenter": [-72, 900], "WindowWidth": [256, 9]},
)
SCANNED = 2 * GREY.astype(np.int16) + 1000
INVERTING = item(LUTDescriptor=[256, 0, 16])
INVERTING.add_new("LUTData", "OW", np.arange(65535, -1, -257, dtype="<u2").tobytes())
RAMP = np.arange(0, 65536, 257, dtype="<u2").tobytes()
PALETTE = {
    f"{c}PaletteColorLookupTable{k}": v
    for c in ("Red", "Green", "Blue")
    for k, v in (("Descriptor", [256, 0, 16]), ("Data", RAMP))
}
TWINS = {
    "8 bits": (GREY, dicom(GREY)),
    "no preamble": (GREY, dicom(GREY)[132:]),
    "deflated": (GREY, dicom(GREY, syntax=uid.DeflatedExplicitVRLittleEndian)),
    "no window": (GREY, dicom(DEEP, syntax=uid.ImplicitVRLittleEndian)),
    "empty window": (
        GREY,
        dicom(DEEP, WindowCenter="", WindowWidth="", RescaleSlope="", RescaleIntercept=""),
    ),
    "rescale, then the first window": (GREY, dicom(SCANNED, **CT[0], **CT[1])),
    "functional groups": (
        GREY,
        dicom(
            SCANNED,
            SharedFunctionalGroupsSequence=[item(PixelValueTransformationSequence=[item(**CT[0])])],
            PerFrameFunctionalGroupsSequence=[item(FrameVOILUTSequence=[item(**CT[1])])],
        ),
    ),
    "LUT": (GREY, dicom(255 - GREY, VOILUTSequence=[INVERTING])),
    "MONOCHROME1": (
        GREY,
        dicom(
            4080 - DEEP,
            PhotometricInterpretation="MONOCHROME1",
            PresentationLUTShape="INVERSE",
            **WINDOW,
        ),
    ),
    "palette": (GREY, dicom(GREY, PhotometricInterpretation="PALETTE COLOR", **PALETTE)),
    "RGB": (COLOUR, dicom(COLOUR)),
    "planar": (COLOUR, dicom(COLOUR.transpose(2, 0, 1).reshape(16, 16, 3), PlanarConfiguration=1)),
    "JPEG": (
        COLOUR,
        dicom(COLOUR, syntax=uid.JPEGBaseline8Bit, PhotometricInterpretation="YBR_FULL"),
    ),
    "12-bit JPEG": (GREY, dicom(DEEP, syntax=uid.JPEGExtended12Bit, **WINDOW)),
    "lossless JPEG": (GREY, dicom(DEEP, syntax=uid.JPEGLosslessSV1, **WINDOW)),
    "JPEG-LS": (GREY, dicom(DEEP, syntax=uid.JPEGLSLossless, **WINDOW)),
    "colour JPEG-LS": (COLOUR, dicom(COLOUR, syntax=uid.JPEGLSLossless)),
    "JPEG 2000": (
        GREY,
        dicom(DEEP, syntax=uid.JPEG2000Lossless, WindowCenter=2040.5, WindowWidth=4081),
    ),
}


@pytest.mark.parametrize("form", TWINS)
def test_each_form_gives_its_clean_twin(form):
    twin, file = TWINS[form]
    np.testing.assert_allclose(
        decode(file, 16), decode(twin, 16).astype(int), atol=4 if form == "JPEG" else 1
    )


@pytest.mark.parametrize("shape", ["LINEAR", "LINEAR_EXACT", "SIGMOID"])
def test_windows_agree_with_pydicoms(shape):
    fields = {"WindowCenter": 100, "WindowWidth": 30, "VOILUTFunction": shape}
    reference = item(
        PhotometricInterpretation="MONOCHROME2", BitsStored=8, PixelRepresentation=0, **fields
    )
    expected = pydicom.pixels.apply_windowing(GREY, reference)
    np.testing.assert_allclose(decode(dicom(GREY, **fields), 16)[..., 0], expected, atol=0.51)


def test_padding_does_not_take_up_the_range():
    values = np.array([[-30000, -100], [0, 100]], np.int16)
    assert decode(dicom(values, PixelPaddingValue=-30000), 2)[..., 0].tolist() == [
        [0, 0],
        [127, 255],
    ]


@pytest.mark.parametrize(
    "kind", ["RLE", "bigendian", "implicit", "jp2klossless", "jpeg_ls_lossless"]
)
def test_a_real_scan_in_each_encoding(kind):
    plain, other = (
        get_testdata_file(f"MR_small{end}.dcm", download=False) for end in ("", f"_{kind}")
    )
    assert np.asarray(picture_of(plain)).std() > 30
    np.testing.assert_array_equal(picture_of(other), picture_of(plain))


def test_a_volume_needs_a_frame(tmp_path):
    (path := tmp_path / "volume").write_bytes(dicom(255 - GREY, GREY, 255 - GREY))
    with pytest.raises(ImageError, match="volume or clip with 3 frames; pick one with --frame"):
        decode(path, 16)
    np.testing.assert_array_equal(decode(Frame(str(path), 1), 16)[..., 0], GREY)


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (dicom(GREY)[:-40], "truncated"),
        (TWINS["JPEG-LS"][1][:-40], "truncated"),
        (dicom(GREY)[:380], "truncated"),
        (dicom(GREY, Rows=60000, Columns=60000), "over 80,000,000 pixels"),
        (dicom(GREY, syntax=uid.JPEGLSLossless, Rows=8), "damaged"),
        (dicom(GREY, SOPClassUID=uid.VLWholeSlideMicroscopyImageStorage), "whole-slide"),
        (dicom(GREY, PhotometricInterpretation="SECRET"), "damaged"),
        (
            dicom(GREY, WindowCenter="12345678", WindowWidth=9).replace(b"12345678", b"SECRET^P"),
            "damaged",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_name_the_cause_and_nothing_from_the_file(file, cause, caplog):
    with pytest.raises(ImageError, match=cause) as caught:
        decode(file, 8)
    assert PATIENT[:6] not in str(caught.value) + caplog.text
