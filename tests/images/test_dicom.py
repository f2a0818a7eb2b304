import io
import struct

import imagecodecs
import numpy as np
import pydicom
import pytest
from pydicom import uid
from pydicom.data import get_testdata_file

from bicrcl.images import Decoding, ImageError, decode, dicom_tag, looks_like_an_image, picture_of
from dicoms import PATIENT, dicom, item, jpeg_ls_planes, lut, palette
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
RAMP = np.arange(256)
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
    "LUT": (GREY, dicom(255 - GREY, VOILUTSequence=lut(RAMP[::-1] * 257))),
    "MONOCHROME1": (
        GREY,
        dicom(
            4080 - DEEP,
            PhotometricInterpretation="MONOCHROME1",
            PresentationLUTShape="INVERSE",
            **WINDOW,
        ),
    ),
    "palette": (GREY, dicom(GREY, **palette(RAMP * 257))),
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
    "JPEG-LS by planes": (COLOUR, dicom(COLOUR, syntax=uid.JPEGLSLossless, codec=jpeg_ls_planes)),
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


SMOOTH = np.dstack(
    [np.add.outer(range(16), range(16)) * k + c for k, c in ((1, 200), (2, 90), (1, 170))]
).astype("u1")
YBR = pydicom.pixels.convert_color_space(SMOOTH, "RGB", "YBR_FULL")
SIGNED = {"WindowCenter": -7.5, "WindowWidth": 4081, "BitsStored": 12, "PixelRepresentation": 1}
MARKS = DEEP | (GREY % 2).astype(np.uint16) << 13


@pytest.mark.parametrize("syntax", [uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian])
@pytest.mark.parametrize("counted", [True, False], ids=["group length", "none"])
def test_a_file_may_start_with_the_request_that_carried_it(syntax, counted, tmp_path):
    whole = dicom(GREY, syntax=syntax)
    body = whole[144 + int.from_bytes(whole[140:144], "little") :]
    request = struct.pack("<2HI26s", 0, 2, 26, uid.CTImageStorage.encode())
    length = struct.pack("<2H2I", 0, 0, 4, len(request)) * counted
    (path := tmp_path / "IM1").write_bytes(length + request + body)
    assert looks_like_an_image(str(path))
    assert np.array_equal(picture_of(path, 0).getchannel(0), GREY)
    assert dicom_tag(path, "SOPInstanceUID") == "1.2.3"


@pytest.mark.parametrize(
    "kind", [uid.XRayAngiographicImageStorage, uid.XRayRadiofluoroscopicImageStorage]
)
@pytest.mark.parametrize(
    "table",
    [{"ModalityLUTSequence": lut(np.arange(4096) ** 2 // 4096, bits=12)}, CT[0]],
    ids=["LUT", "rescale"],
)
def test_an_angiogram_is_shown_without_the_table_that_is_for_measuring(kind, table):
    angiogram, other = (
        dicom(DEEP, SOPClassUID=kind, **WINDOW, **table),
        dicom(DEEP, **WINDOW, **table),
    )
    new = Decoding(measuring_luts=False)
    assert np.array_equal(picture_of(angiogram, decoding=new).getchannel(0), GREY)
    assert picture_of(other, decoding=new).tobytes() == picture_of(angiogram).tobytes()
    assert not np.array_equal(picture_of(angiogram).getchannel(0), GREY)  # as stored runs see it


def jpeg(pixels, colours, marker=b"", **options):
    """With only this marker, and components that are numbered, not named."""
    stream = imagecodecs.jpeg8_encode(pixels, level=100, **{"subsampling": "444"} | options)
    stream = b"\xff\xd8" + marker + stream[stream.index(b"\xff\xdb") :]
    stream = stream.replace(b"R\x11\0G\x11\0B", b"\1\x11\0\2\x11\0\3").replace(
        b"R\0G\0B", b"\1\0\2\0\3"
    )
    return coded(pixels, uid.JPEGBaseline8Bit, stream, PhotometricInterpretation=colours)


def adobe(transform):
    return b"\xff\xee\0\x0eAdobe\0\x64\0\0\0\0" + bytes([transform])


def j2k(pixels, colours="MONOCHROME2", header=None, container="j2k", mct=False, **options):
    stream = imagecodecs.jpeg2k_encode(pixels, codecformat=container, mct=mct, **options)
    return coded(pixels, uid.JPEG2000, stream, PhotometricInterpretation=colours, **header or {})


def coded(pixels, syntax, stream, **fields):
    return dicom(pixels, syntax=syntax, codec=lambda _: stream, **fields)


def overlaid(file):
    (found := pydicom.dcmread(io.BytesIO(file))).add_new(0x60020102, "US", 13)
    found.save_as(out := io.BytesIO())
    return out.getvalue()


UNSIGNED = WINDOW | {"PixelRepresentation": 0}
AS_RGB = {"colorspace": "RGB", "outcolorspace": "RGB"}
DISPUTES = {
    "YBR under Adobe's marker": (SMOOTH, jpeg(SMOOTH, "YBR_FULL_422", adobe(1))),
    "Adobe's YBR called RGB": (SMOOTH, jpeg(SMOOTH, "RGB", adobe(1))),
    "Adobe's RGB called YBR": (SMOOTH, jpeg(SMOOTH, "YBR_FULL", adobe(0), **AS_RGB)),
    "subsampled, called RGB": (SMOOTH, jpeg(SMOOTH, "RGB", subsampling="422")),
    "unmarked RGB": (SMOOTH, jpeg(SMOOTH, "RGB", **AS_RGB)),
    "unmarked YBR": (SMOOTH, jpeg(SMOOTH, "YBR_FULL")),
    "YBR in JPEG-LS": (
        SMOOTH,
        dicom(YBR, syntax=uid.JPEGLSLossless, PhotometricInterpretation="YBR_FULL"),
    ),
    "deep YBR": (SMOOTH, dicom(YBR.astype("u2") * 256, PhotometricInterpretation="YBR_FULL")),
    "ICT with its transform": (SMOOTH, j2k(SMOOTH, "YBR_ICT", mct=True)),
    "a transform called YBR_FULL": (SMOOTH, j2k(SMOOTH, "YBR_FULL", mct=True)),
    "YBR called ICT": (SMOOTH, j2k(YBR, "YBR_ICT")),
    "RGB called ICT": (SMOOTH, j2k(SMOOTH, "YBR_ICT")),
    "RGB called RCT": (SMOOTH, j2k(SMOOTH, "YBR_RCT")),
    "a JP2 header": (SMOOTH, j2k(SMOOTH, "RGB", container="jp2")),
    "deep colour JPEG 2000": (COLOUR, j2k(COLOUR * np.uint16(257), "RGB")),
    "an overlay in JPEG-LS": (GREY, dicom(MARKS, syntax=uid.JPEGLSLossless, **WINDOW)),
    "an overlay in lossless JPEG": (
        GREY,
        coded(
            MARKS,
            uid.JPEGLosslessSV1,
            imagecodecs.jpeg8_encode(MARKS, lossless=True, bitspersample=16),
            **WINDOW,
        ),
    ),
    "an overlay in JPEG 2000": (GREY, overlaid(j2k(MARKS, header=WINDOW))),
    "a signed stream": (GREY, j2k(DEEP.astype("i2"), header=UNSIGNED)),
    "a signed stream that wraps": (
        GREY,
        j2k(DEEP.astype("i2") << 4 >> 4, header=UNSIGNED, bitspersample=12),
    ),
    "an unsigned stream": (GREY, j2k((DEEP - 2048) % 4096, header=SIGNED, bitspersample=12)),
    "signed lossless JPEG": (
        GREY,
        dicom((DEEP - 2048) % 4096, syntax=uid.JPEGLosslessSV1, **SIGNED),
    ),
    "8-bit JPEG in 16": (GREY, dicom(GREY, syntax=uid.JPEGBaseline8Bit, BitsAllocated=16)),
    "8-bit JPEG 2000 in 16": (GREY, j2k(GREY, header={"BitsAllocated": 16})),
    "another size": (GREY, dicom(GREY, syntax=uid.JPEGLSLossless, Rows=8)),
    "JPEG-LS called baseline": (
        GREY,
        coded(GREY, uid.JPEGBaseline8Bit, imagecodecs.jpegls_encode(GREY)),
    ),
    "HTJ2K": (
        GREY,
        coded(DEEP, uid.HTJ2KLossless, imagecodecs.htj2k_encode(DEEP, reversible=True), **WINDOW),
    ),
    "HTJ2K in colour": (
        COLOUR,
        coded(COLOUR, uid.HTJ2K, imagecodecs.htj2k_encode(COLOUR, reversible=True)),
    ),
    "JPEG XL": (
        GREY,
        coded(
            DEEP, uid.JPEGLSLossless, imagecodecs.jpegxl_encode(DEEP, lossless=True), **WINDOW
        ).replace(b"\x16\x001.2.840.10008.1.2.4.80", b"\x18\x001.2.840.10008.1.2.4.110\0"),
    ),
    "a comma in the window": (GREY, dicom(DEEP, **WINDOW).replace(b"2040.5", b"2040,5")),
    "a comma in a group's rescale": (GREY, TWINS["functional groups"][1].replace(b"0.5", b"0,5")),
}


@pytest.mark.parametrize("form", DISPUTES)
def test_a_stream_and_its_header_may_disagree(form):
    twin, file = DISPUTES[form]
    np.testing.assert_allclose(picture_of(file), np.array(picture_of(twin), int), atol=3)


@pytest.mark.parametrize("syntax", [uid.ImplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian])
def test_a_tag_is_read_without_the_pixels(tmp_path, syntax):
    (path := tmp_path / "a").write_bytes(dicom(GREY, syntax=syntax, PatientID="7 ", Rows=60000))
    assert (dicom_tag(path, "PatientID"), dicom_tag(path, "StudyID")) == ("7", None)
    assert dicom_tag(tmp_path, "PatientID") is dicom_tag(tmp_path / "b", "PatientID") is None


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


def row(values, dtype=np.uint16, **fields):
    return np.asarray(picture_of(dicom(np.array([values], dtype), **fields)))[0, :, 0].tolist()


TWELVE = np.arange(4096)
IMPLICIT = {"syntax": uid.ImplicitVRLittleEndian}
HOUNSFIELD = {"RescaleSlope": 1, "RescaleIntercept": -1024}
LUTS = {
    "8 bits in words": {"VOILUTSequence": lut(TWELVE // 16, bits=8)},
    "8 bits in bytes": {"VOILUTSequence": lut(TWELVE // 16, bits=8, stored="u1")},
    "8 bits as numbers": {"VOILUTSequence": lut(TWELVE // 16, bits=8, stored="US")},
    "8 bits in the high byte": {"VOILUTSequence": lut(TWELVE // 16 * 256, bits=8)},
    "9 bits": {"VOILUTSequence": lut(TWELVE // 8, bits=9)},
    "65536 entries": {"VOILUTSequence": lut(np.arange(65536).clip(0, 4095), bits=12), **IMPLICIT},
    "negative start": {"VOILUTSequence": lut(TWELVE, -1024, 12), **HOUNSFIELD},
    "negative start, implicit": {
        "VOILUTSequence": lut(TWELVE, -1024, 12),
        **HOUNSFIELD,
        **IMPLICIT,
    },
    "start over 32767, signed pixels": {
        "VOILUTSequence": lut(TWELVE, 32768, 12),
        **{"RescaleSlope": 1, "RescaleIntercept": 32768, "PixelRepresentation": 1, **IMPLICIT},
    },
    "12-bit modality LUT": {"ModalityLUTSequence": lut(TWELVE, bits=12)},
    "packed modality LUT": {"ModalityLUTSequence": lut(TWELVE // 16, bits=8, stored="u1")},
    "both": {
        "ModalityLUTSequence": lut(TWELVE + 40000),
        "VOILUTSequence": lut(TWELVE * 16, 40000),
    },
    "long palette in bytes": palette(TWELVE // 16, bits=8, stored="u1"),
    "8-bit palette in words": palette(TWELVE // 16, bits=8),
    "8-bit palette said to have 16": palette(TWELVE // 16),
}


@pytest.mark.parametrize("form", LUTS)
def test_each_kind_of_table_gives_a_ramp(form):
    assert row([0, 1024, 2048, 4095], **LUTS[form]) == pytest.approx([0, 64, 128, 255], abs=1)


def test_values_beyond_a_table_take_its_ends():
    assert row([0, 10, 11, 12, 900], VOILUTSequence=lut([5, 6, 7], 10, 8)) == [5, 5, 6, 7, 7]


def test_a_palette_is_scaled_by_its_depth_however_dark_the_frame():
    assert row([0, 20, 40, 60], np.uint8, **palette(RAMP * 257)) == [0, 20, 40, 60]


def test_a_big_endian_palette():
    fields = palette(RAMP * 256, stored=">u2") | {"syntax": uid.ExplicitVRBigEndian}
    assert row([0, 20, 40, 60], ">u2", **fields) == [0, 20, 40, 60]


@pytest.mark.parametrize(
    ("values", "dtype", "fields", "shown"),
    [
        ([100, 160], "u1", {"RescaleSlope": 1, "RescaleIntercept": 0}, [100, 160]),
        ([100, 160], "u1", {"RescaleSlope": 2, "RescaleIntercept": -50}, [100, 160]),
        ([100, 160], "u1", {"RescaleSlope": -1, "RescaleIntercept": 0}, [155, 95]),
        ([100, 160], "u2", {"BitsStored": 8}, [100, 160]),
        ([21, 42], "u1", {"BitsStored": 6}, [85, 170]),
        ([[21] * 3, [42] * 3], "u1", {"BitsStored": 6}, [85, 170]),
        ([0, 2047], "u2", {"BitsStored": 11}, [0, 255]),
        ([1365 * 16, 4095 * 16], "u2", {"BitsStored": 12, "HighBit": 15}, [85, 255]),
        ([1365, 4095], "u2", {"BitsStored": 12, "HighBit": 15}, [85, 255]),
        ([99, 100], "u1", {"WindowCenter": 100, "WindowWidth": 1}, [0, 255]),
    ],
)
def test_depths_and_rescales(values, dtype, fields, shown):
    assert row(values, dtype, **fields) == shown


def test_padding_is_black():
    inverse = {"PhotometricInterpretation": "MONOCHROME1", "BitsStored": 12}
    assert row([4095, 0, 1365, 2730], PixelPaddingValue=4095, **inverse) == [0, 255, 170, 85]
    assert row([0, 1365, 2730], PixelPaddingValue=0, **inverse) == [0, 170, 85]
    assert row([4095, 0, 1600], PixelPaddingValue=4095, **WINDOW) == [0, 0, 100]
    assert row([np.nan, 0, 1], "f4", FloatPixelPaddingValue=np.nan) == [0, 0, 255]


@pytest.mark.parametrize("ends", [(-2000, -1990), (-1990, -2000)])
def test_padding_may_be_a_range(ends):
    fields = dict(zip(("PixelPaddingValue", "PixelPaddingRangeLimit"), ends, strict=True))
    assert row([-2000, -1999, 0, 400, 1000], np.int16, **fields) == [0, 0, 0, 102, 255]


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
    np.testing.assert_array_equal(decode(path, 16, frame=1)[..., 0], GREY)


def enlarged(file, before, size):
    """Its stream claims to be huge, and its header does not."""
    return file.replace(before + (16).to_bytes(size) * 2, before + (60000).to_bytes(size) * 2)


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (dicom(GREY)[:-40], "truncated"),
        (TWINS["JPEG-LS"][1][:-40], "truncated"),
        (dicom(GREY)[:380], "truncated"),
        (dicom(GREY, Rows=60000, Columns=60000), "over 80,000,000 pixels"),
        (enlarged(TWINS["JPEG"][1], b"\xff\xc0\0\x11\x08", 2), "60000 x 60000 is over"),
        (enlarged(TWINS["JPEG-LS"][1], b"\xff\xf7\0\x0b\x10", 2), "60000 x 60000 is over"),
        (enlarged(TWINS["JPEG 2000"][1], b"\xff\x51\0\x29\0\0", 4), "60000 x 60000 is over"),
        (dicom(COLOUR.astype("u2"), Rows=8000, Columns=8000), "at 6 bytes each"),
        (dicom(GREY, SOPClassUID=uid.VLWholeSlideMicroscopyImageStorage), "whole-slide"),
        (dicom(GREY, PhotometricInterpretation="SECRET"), "damaged"),
        (dicom(COLOUR, PhotometricInterpretation="HSV"), "^DICOM in HSV colour is not supported"),
        (dicom(GREY, BitsAllocated=12), "^DICOM in words of 12 bits is not supported"),
        (dicom(GREY, syntax=uid.MPEG2MPML, codec=bytes), "^DICOM video in MPEG2 Main Profile"),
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
