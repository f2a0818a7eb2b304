"""Large pictures, decoded at a fraction of their size."""

import io
from dataclasses import replace
from functools import partial

import imagecodecs
import numpy as np
import pytest
from PIL import Image
from pydicom import uid

from bicrcl.data.loading import pixel_batches
from bicrcl.data.sample import Sample
from bicrcl.data.scanning import scanned
from bicrcl.data.views import FLIPS, KINDS, Change, Kind
from bicrcl.images import (
    Decoding,
    ImageError,
    decode,
    decode_with_size,
    dicom_reduced,
    memory,
    picture_of,
    simd,
    wavelet,
)
from dicoms import dicom, lut

REDUCED = Decoding("simd" if simd.available() else "pillow", least_side=64)
WHOLE = replace(REDUCED, least_side=None)


@pytest.fixture(autouse=True)
def small_is_large(monkeypatch):
    monkeypatch.setattr(memory, "SMALL", 1000)
    monkeypatch.setattr(wavelet, "IN_CACHE", 20_000)


def radiograph(height=301, width=262, bits=12, signed=False):
    """Smooth, with noise, and with a label at the very top of the range."""
    random, top = np.random.default_rng(0), 2**bits - 1
    coarse = Image.fromarray(random.random((9, 8), np.float32))
    values = np.asarray(coarse.resize((width, height), Image.Resampling.BICUBIC))
    values = ((values + random.normal(0, 0.01, values.shape)) * top).clip(0, top)
    values[20:41, 30:53] = top
    return (values - signed * 2 ** (bits - 1)).astype("i2" if signed else "u2")


def windowed(*frames, bits=12, **fields):
    """The window is wider than the values, so that it hides no difference."""
    centre = 0 if frames[0].dtype.kind == "i" else 2 ** (bits - 1)
    window = {"WindowCenter": centre, "WindowWidth": 5 * 2 ** (bits - 2)}
    return dicom(*frames, BitsStored=bits, **window, **fields)


def by_pillow(values, **options):
    Image.fromarray(values).save(file := io.BytesIO(), "JPEG2000", no_jp2=True, **options)
    return file.getvalue()


J2K = partial(imagecodecs.jpeg2k_encode, codecformat="j2k")
# Each with whether its coarse resolutions can be decoded alone.
STREAMS = {
    "16 bits": (J2K, True),
    "12 bits": (partial(J2K, bitspersample=12), True),
    "in a box": (partial(J2K, codecformat="jp2"), True),
    "high throughput": (partial(imagecodecs.htj2k_encode, reversible=True), True),
    "by resolution": (partial(by_pillow, progression="RLCP", quality_layers=[20, 5, 0]), True),
    "precincts": (partial(by_pillow, progression="RPCL", precinct_size=(128, 128)), True),
    "by layer": (partial(by_pillow, quality_layers=[20, 5, 0]), False),
    "by place": (partial(by_pillow, progression="PCRL", precinct_size=(128, 128)), False),
    "tiles": (partial(by_pillow, tile_size=(512, 128)), False),
    "offset": (partial(by_pillow, offset=(3, 5), tile_size=(512, 512)), False),
    "one level": (partial(by_pillow, num_resolutions=2), False),
}


@pytest.mark.parametrize(("codec", "short"), STREAMS.values(), ids=STREAMS)
def test_any_lossless_jpeg_2000_gives_the_pixels_of_the_uncompressed(codec, short, monkeypatch):
    expected = picture_of(windowed(radiograph()), decoding=REDUCED)
    if short:
        monkeypatch.delattr(dicom_reduced, "stored_frame")
    file = windowed(radiograph(), syntax=uid.JPEG2000Lossless, codec=codec)
    assert expected.size == (66, 76)
    np.testing.assert_array_equal(picture_of(file, decoding=REDUCED), expected)


@pytest.mark.parametrize("shape", [(128, 131), (259, 256), (257, 258), (523, 517)])
@pytest.mark.parametrize(("bits", "signed"), [(12, False), (14, False), (13, True), (16, False)])
def test_the_band_is_the_codecs_at_any_size_and_depth_even_for_the_harshest_values(
    shape, bits, signed
):
    extremes = np.random.default_rng(0).integers(0, 2, shape) * (2**bits - 1)
    values = (extremes - signed * 2 ** (bits - 1)).astype("i2" if signed else "u2")
    plain, packed = (
        picture_of(windowed(values, bits=bits, syntax=syntax), decoding=REDUCED)
        for syntax in (uid.ExplicitVRLittleEndian, uid.JPEG2000Lossless)
    )
    np.testing.assert_array_equal(plain, packed)


def test_every_lossless_encoding_gives_one_input_and_one_key(tmp_path):
    values, other = radiograph(), radiograph()[::-1]
    syntaxes = [uid.ImplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian]
    syntaxes += [uid.JPEGLosslessSV1, uid.JPEGLSLossless, uid.JPEG2000Lossless]
    files = [(windowed(values, syntax=syntax), None) for syntax in syntaxes]
    files += [(windowed(other, values, syntax=syntax), 1) for syntax in syntaxes]
    files += [(windowed(values | 0x8000), None), (windowed(values << 4, HighBit=15), None)]
    samples = []
    for number, (content, frame) in enumerate(files):
        (tmp_path / f"{number}.dcm").write_bytes(content)
        samples.append(Sample(str(tmp_path / f"{number}.dcm"), frame))
    (pixels,) = pixel_batches([samples], 32, REDUCED)
    assert (pixels == pixels[0]).all()
    assert len({sample.key for sample in scanned(samples)}) == 1
    assert (pixels[0] != decode(files[0][0], 32, WHOLE)).any()


def jpeg(values, orientation=None, **options):
    picture = Image.fromarray(values)
    if orientation:
        (exif := Image.Exif())[0x0112] = orientation
        options["exif"] = exif
    picture.save(file := io.BytesIO(), "JPEG", quality=95, **options)
    return file.getvalue()


GREY = radiograph(512, 384, bits=8).astype("u1")
COLOUR = np.dstack([GREY, GREY[::-1], GREY[:, ::-1]])
LARGE = {
    "window": windowed(radiograph()),
    "inverted": windowed(radiograph(), PhotometricInterpretation="MONOCHROME1"),
    "table": dicom(radiograph(), BitsStored=12, VOILUTSequence=lut(np.arange(4096) * 16)),
    "lossy": windowed(radiograph(), syntax=uid.JPEG2000, codec=partial(J2K, level=70)),
    "grey JPEG": jpeg(GREY),
    "progressive": jpeg(COLOUR, progressive=True),
    "turned": jpeg(COLOUR, orientation=6),
}


@pytest.mark.parametrize("file", LARGE.values(), ids=LARGE)
def test_a_reduced_picture_looks_like_the_whole_and_tells_its_size(file):
    (found, size), whole = decode_with_size(file, 32, REDUCED), picture_of(file)
    assert 64 <= min(picture_of(file, decoding=REDUCED).size) < 128
    assert size == whole.size
    assert np.abs(found.astype(int) - decode(file, 32, WHOLE)).mean() < 0.8


@pytest.mark.parametrize("values", [radiograph(), GREY], ids=["deep", "8 bits"])
def test_what_a_png_can_hold_is_decoded_as_that_is(values):
    png, file = imagecodecs.png_encode(values), dicom(values, syntax=uid.JPEG2000Lossless)
    for image in (png, file, values):
        np.testing.assert_array_equal(decode(image, 32, REDUCED), decode(png, 32, WHOLE))


@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.JPEG2000Lossless])
def test_a_truncated_file_is_refused_though_its_end_is_not_needed(syntax):
    with pytest.raises(ImageError, match="truncated"):
        decode(windowed(radiograph(), syntax=syntax)[:-500], 32, REDUCED)


@pytest.mark.parametrize("name", ["window", "turned"])
def test_a_view_at_full_size_is_made_of_the_reduced_picture(name, tmp_path, monkeypatch):
    shapes, path = [], tmp_path / "large"
    path.write_bytes(LARGE[name])
    monkeypatch.setitem(KINDS, "seen", Kind(lambda p: shapes.append(p.shape) or p, full_size=True))
    (pixels,) = pixel_batches([[Sample(str(path), view=(Change("seen"),))]], 32, REDUCED)
    assert min(shapes[0][:2]) < 128
    np.testing.assert_array_equal(pixels[0], decode(path, 32, REDUCED))


def test_the_views_of_an_image_share_one_decode(tmp_path, monkeypatch):
    monkeypatch.setitem(KINDS, "dark", Kind(lambda pixels: pixels // 2, full_size=True))
    samples, views = [], [*FLIPS, (Change("dark"),), (Change("dark"), *FLIPS[1])]
    for name in ("window", "inverted"):
        (tmp_path / name).write_bytes(LARGE[name])
        samples += [Sample(str(tmp_path / name), view=view) for view in views]
    apart = [next(pixel_batches([[sample]], 32, REDUCED))[0] for sample in samples]
    decodes, real = [], dicom_reduced.low_band
    monkeypatch.setattr(dicom_reduced, "low_band", lambda *a: decodes.append(1) or real(*a))
    together = np.concatenate([*pixel_batches([samples[:7], samples[7:]], 32, REDUCED)])
    np.testing.assert_array_equal(together, apart)
    assert len(decodes) == 2
