import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from bicrcl.images import ImageError, decode
from support import some_pixels

PIXELS = some_pixels(1, 16)[0]


def encoded(array, kind="PNG", **options):
    file = io.BytesIO()
    Image.fromarray(array).save(file, kind, **options)
    return file.getvalue()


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
        (PIXELS / 255, "uint8"),
        (PIXELS.transpose(2, 0, 1), r"\[3, 16, 16\]"),
        (None, "NoneType"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_bad_images_name_the_cause(image, cause):
    with pytest.raises(ImageError, match=cause):
        decode(image, 8)


@given(st.sampled_from(["PNG", "JPEG", "TIFF", "BMP"]), st.integers(0, 300), st.integers(0, 255))
@pytest.mark.filterwarnings("ignore")
def test_a_damaged_file_gives_pixels_or_an_image_error(kind, at, byte):
    data = bytearray(encoded(PIXELS, kind))
    data[at] = byte
    try:
        assert decode(bytes(data), 8).shape == (8, 8, 3)
    except ImageError as error:
        assert str(error)
