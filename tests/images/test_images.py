import gzip
import io

import imagecodecs
import numpy as np
import pytest
from PIL import Image, ImageCms

from bicrcl.images import ImageError, decode
from support import some_pixels
from tiffs import tiff

PIXELS = some_pixels(1, 16)[0]


def encoded(array, kind="PNG", **options):
    file = io.BytesIO()
    Image.fromarray(array).save(file, kind, **options)
    return file.getvalue()


def stack(frames, dtype=np.uint8, **options):
    return tiff(np.stack([np.roll(PIXELS, n, 0) for n in range(frames)]).astype(dtype), **options)


def test_every_form_gives_the_same_pixels(tmp_path):
    (tmp_path / "a.jpg").write_bytes(encoded(PIXELS))
    for form in (PIXELS, Image.fromarray(PIXELS), encoded(PIXELS, "TIFF"), tmp_path / "a.jpg"):
        np.testing.assert_array_equal(decode(form, 16), PIXELS)


def test_the_whole_image_is_kept():
    wide = np.zeros((8, 80), np.uint8)
    wide[:, :20] = 255
    assert (decode(wide, 8)[:, 0] == 255).all()
    assert (decode(wide, 8)[:, 3:] == 0).all()


def test_twelve_bit_images_keep_their_contrast():
    deep = np.array([[0, 1365], [2730, 4095]], np.uint16)
    assert decode(encoded(deep), 2)[..., 0].tolist() == [[0, 85], [170, 255]]


DULL = 40 + PIXELS // 2  # it reaches neither black nor white, so stretching it would show
GREY = DULL[..., 0]
TWINS = {
    "12-bit grey PNG": (GREY, encoded(GREY.astype(np.uint16) * 16)),
    "16-bit grey PNG": (GREY, encoded(GREY * np.uint16(257))),
    "8 bits in 16": (GREY, encoded(GREY.astype(np.uint16))),
    "12-bit colour PNG": (DULL, imagecodecs.png_encode(DULL.astype(np.uint16) * 16)),
    "12-bit grey and alpha PNG": (
        GREY,
        imagecodecs.png_encode(
            np.dstack([GREY.astype(np.uint16) * 16, np.full_like(GREY, 65535, np.uint16)])
        ),
    ),
    "12-bit JPEG 2000": (GREY, imagecodecs.jpeg2k_encode(GREY.astype(np.uint16) * 16)),
    "12-bit colour TIFF": (DULL, tiff(DULL.astype(np.uint16) * 16, compression="lzw")),
    "planar big-endian TIFF": (
        DULL,
        tiff(
            DULL.transpose(2, 0, 1).astype(np.uint16) * 64,
            photometric="rgb",
            planarconfig="separate",
            byteorder=">",
        ),
    ),
    "white is zero": (GREY, tiff((255 - GREY) * np.uint16(257), photometric="miniswhite")),
    "white is zero, 8 bits": (GREY, tiff(255 - GREY, photometric="miniswhite")),
    "float colour TIFF": (DULL, tiff(DULL / 255, photometric="rgb")),
    "turned 16-bit TIFF": (
        GREY,
        tiff(np.rot90(GREY) * np.uint16(257), extratags=[(274, "H", 1, 6)]),
    ),
    "turned 8-bit TIFF": (GREY, tiff(np.rot90(GREY), extratags=[(274, "H", 1, 6)])),
    "float array": (DULL, DULL / 255),
    "CMYK": (DULL, Image.fromarray(DULL).convert("CMYK")),
    "palette": (GREY, Image.fromarray(GREY).quantize()),
    "opaque alpha": (DULL, encoded(np.dstack([DULL, np.full_like(GREY, 255)]))),
}


@pytest.mark.parametrize("form", TWINS)
def test_each_form_gives_its_clean_twin(form):
    twin, image = TWINS[form]
    np.testing.assert_allclose(decode(image, 16), decode(twin, 16).astype(int), atol=1)


@pytest.mark.parametrize("offset", [-1024, 32768])
def test_a_narrow_band_of_values_is_stretched(offset):
    band = np.array([[0, 100], [200, 300]]) + offset
    assert decode(tiff(band.astype(np.int32)), 2)[..., 0].tolist() == [[0, 85], [170, 255]]


SCENE = np.random.default_rng(0).integers(100, 605, (48, 48)).astype(np.uint16)


@pytest.mark.parametrize(
    ("clean", "outliers"),
    [
        (SCENE, [65535]),
        (SCENE, [4095]),
        (SCENE, [65535, 40000, 20000, 9000, 3000]),
        (SCENE * 6, [7000]),
        (SCENE + 30000, [0]),
        (SCENE.astype(np.int16) - 300, [-32768, 32767]),
        (SCENE / np.float32(605), [1e30]),
        (np.dstack([SCENE, SCENE.T, SCENE[::-1]]), [65535]),
    ],
)
def test_a_few_extreme_pixels_do_not_set_the_contrast(clean, outliers):
    spoilt = clean.copy()
    for at, value in enumerate(outliers):
        spoilt[0, 8 * at] = value
    np.testing.assert_array_equal(decode(tiff(spoilt), 48)[1:], decode(clean, 48)[1:])


def test_a_saturated_patch_does_not_set_the_contrast():
    spoilt = SCENE.copy()
    spoilt[:3, :3] = 65535
    np.testing.assert_array_equal(decode(spoilt, 48)[3:], decode(SCENE, 48)[3:])


@pytest.mark.parametrize("hot", [100, 65535])
def test_something_small_and_bright_keeps_its_shades(hot):
    scene = 100 + SCENE % 16
    scene[20:23, 20:23] = [[2500, 3000, 2500], [3000, 3500, 3000], [2500, 3000, 2500]]
    scene[0, 0] = hot
    np.testing.assert_array_equal(decode(scene, 48)[1:, :, 0], np.rint(scene[1:] * (255 / 4095)))


def test_the_callers_transparent_image_is_not_changed():
    array = np.dstack([DULL, GREY])
    for image in (array, Image.fromarray(array.copy())):
        decode(image, 16)
        np.testing.assert_array_equal(image, np.dstack([DULL, GREY]))


def test_cmyk_with_a_profile_that_does_not_fit_it_still_opens():
    picture = Image.fromarray(DULL).convert("CMYK")
    picture.info["icc_profile"] = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    np.testing.assert_array_equal(decode(picture, 16), DULL)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_the_user_may_pick_a_frame(tmp_path, dtype):
    (path := tmp_path / "stack").write_bytes(stack(5, dtype))
    np.testing.assert_array_equal(decode(path, 16, frame=3), np.roll(PIXELS, 3, 0))
    with pytest.raises(ImageError, match="0 to 4 has no frame 5"):
        decode(path, 16, frame=5)
    path.write_bytes(encoded(PIXELS))
    np.testing.assert_array_equal(decode(path, 16, frame=3), PIXELS)


def test_a_huge_file_is_refused_unread(tmp_path):
    for name, cause in {"a.svs": "a whole-slide image", "a.png": "over the limit"}.items():
        with (tmp_path / name).open("wb") as file:
            file.truncate(2**40)
        with pytest.raises(ImageError, match=cause):
            decode(tmp_path / name, 8)


def test_exif_orientation_and_transparency():
    exif = Image.Exif()
    exif[0x0112] = 6
    np.testing.assert_array_equal(decode(encoded(PIXELS, exif=exif), 16), np.rot90(PIXELS, -1))
    assert (decode(encoded(np.zeros((4, 4, 4), np.uint8)), 4) == 255).all()


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        (b"", "empty file"),
        (b"hello", "not an image"),
        (encoded(some_pixels(1, 64)[0], "JPEG")[:-900], "truncated JPEG"),
        (encoded(PIXELS, "TIFF", save_all=True, append_images=[Image.new("L", (4, 4))]), "frames"),
        (b"P5 10000 9000 255 ", "pixels"),
        ("absent.png", "No such file"),
        (PIXELS * np.nan, "NaN"),
        (PIXELS + 1j, "real numbers"),
        (gzip.compress(bytes(344) + b"n+1\0"), "3-D volume"),
        (stack(2, tile=(16, 16)), "whole-slide image; .* bicrcl-map"),
        (
            tiff(np.zeros((8, 8, 5), np.uint16), photometric="minisblack", planarconfig="contig"),
            "several channels",
        ),
        (tiff(PIXELS.astype(np.uint16))[:-99], "truncated TIFF"),
        (PIXELS.transpose(2, 0, 1), r"\[3, 16, 16\]"),
        (None, "NoneType"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "^HEIC is not supported"),
        (b"\0\0\0\x18ftypmif1\0\0\0\0mif1avif", "^AVIF is not supported"),
        (bytes(imagecodecs.jpegxl_encode(PIXELS)), "^JPEG XL is not supported"),
        (bytes(imagecodecs.jpegls_encode(GREY)), "^JPEG-LS is not supported"),
        (imagecodecs.jpeg8_encode(GREY.astype(np.uint16), bitspersample=12), "^12-bit JPEG is not"),
        (encoded(PIXELS, "JPEG").replace(b"\xff\xc0", b"\xff\xc5"), "^hierarchical JPEG is not"),
        (encoded(PIXELS, "BMP").replace(b"\x18\0\0", b"\x18\0\4", 1), "BMP compression.*is not"),
        (b"%PDF-1.7", "^a PDF"),
        (b"\0\0\0\x18ftypisom", "^a video"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_bad_images_name_the_cause(image, cause):
    with pytest.raises(ImageError, match=cause):
        decode(image, 8)
