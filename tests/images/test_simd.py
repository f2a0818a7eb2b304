import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import bicrcl
from bicrcl.images import Decoding, ImageError, decode, picture_of, simd
from support import picture

SIMD = Decoding("simd")
pytestmark = pytest.mark.skipif(not simd.available(), reason=f"needs {simd.PACKAGE}")


def jpeg(mode="RGB", **options):
    Image.fromarray(picture("ant", 0)).convert(mode).save(file := io.BytesIO(), "JPEG", **options)
    return file.getvalue()


def turned():
    (exif := Image.Exif())[0x0112] = 6
    return jpeg(exif=exif)


@given(st.integers(1, 300), st.integers(4, 300), st.booleans(), st.sampled_from([16, 224]))
def test_it_is_within_rounding_of_pillow(height, width, colour, size):
    height, width = sorted([height, width])  # Pillow takes the height first in a tall image
    shape = (height, width, 3)[: 2 + colour]
    values = np.random.default_rng(height).integers(0, 256, shape, np.uint8)
    exact = np.asarray(Image.fromarray(values).convert("RGB").resize((size, size), Image.BICUBIC))
    np.testing.assert_array_equal(decode(values, size), exact)
    assert np.abs(decode(values, size, SIMD).astype(int) - exact).max() <= 2


def test_it_is_the_same_on_every_cpu(monkeypatch):
    import cykooz_resizer

    values = np.random.default_rng(0).integers(0, 256, (363, 360, 3), np.uint8)
    fast, plain = decode(values, 224, SIMD), cykooz_resizer.Resizer()
    plain.cpu_extensions = cykooz_resizer.CpuExtensions.none
    monkeypatch.setattr(cykooz_resizer, "Resizer", lambda: plain)
    np.testing.assert_array_equal(decode(values, 224, SIMD), fast)


@pytest.mark.parametrize(
    ("data", "plain"),
    [
        *((jpeg(subsampling=kind), True) for kind in range(3)),
        (jpeg("L"), True),
        (jpeg(comment="cell", restart_marker_rows=1), True),
        (jpeg(progressive=True), False),
        (jpeg("CMYK"), False),
        (jpeg(keep_rgb=True), False),
        (turned(), False),
        (jpeg() + b"trailer", False),
    ],
    ids=lambda value: str(value)[:5] if isinstance(value, bool) else "jpeg",
)
def test_a_jpeg_has_pillows_pixels_by_either_way(data, plain):
    assert (simd.read_plain_jpeg(data) is not None) == plain
    np.testing.assert_array_equal(decode(data, 32, SIMD), decode(picture_of(data), 32, SIMD))


@given(st.integers(0, len(jpeg()) - 1), st.integers(0, 255), st.booleans())
def test_a_damaged_jpeg_fares_the_same_by_either_way(at, value, cut):
    data = jpeg()[:at] + bytes([value]) + (b"" if cut else jpeg()[at + 1 :])

    def outcome(read):
        try:
            return decode(read(data), 32, SIMD).tolist()
        except ImageError as error:
            return str(error)

    assert outcome(bytes) == outcome(picture_of)


def test_a_frame_is_still_picked(tmp_path):
    first, second = (Image.fromarray(picture(label, 0)) for label in ("ant", "bee"))
    first.save(path := tmp_path / "stack.tif", append_images=[second], save_all=True)
    np.testing.assert_array_equal(decode(path, 32, SIMD, frame=1), decode(second, 32, SIMD))


def test_a_run_stores_what_auto_came_to(train, data, tmp_path, monkeypatch):
    assert train(data, tmp_path / "run", epochs=0).config.resize == "simd"
    with pytest.raises(bicrcl.BicrclError, match="resize is 'simd', not 'pillow'"):
        bicrcl.train(data, from_run=tmp_path / "run", resize="pillow")
    monkeypatch.setattr(simd, "available", lambda: False)
    assert train(data, epochs=0).config.resize == "pillow"
    with pytest.raises(bicrcl.BicrclError, match="pip install cykooz"):
        bicrcl.load(tmp_path / "run")
