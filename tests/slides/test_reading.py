import sys

import numpy as np
import openslide
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st

from bicrcl import BicrclError
from bicrcl.images import ImageError
from bicrcl.slides.grid import Grid
from bicrcl.slides.slide import Slide
from bicrcl.slides.spacing import share_out
from bicrcl.slides.tiff import TiffPyramid
from bicrcl.slides.vendors import VendorPyramid
from pyramids import (
    MPP,
    SCAN_OFFSET,
    damage_tile,
    painted,
    reduced,
    write_dicom_level,
    write_pictures,
    write_slide,
)

PIXELS = painted("TTS.. TSSN. .NNT. ..TTS")
KINDS = {
    "a.svs": {},
    "a.tif": {},
    "a.scn": {},
    "a.ome.tif": {},
    "planes.ome.tif": {"planarconfig": "separate"},
    "strips.tif": {"tile": None, "rowsperstrip": 20, "downsamples": (1,)},
}


@pytest.fixture(scope="module")
def slides(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kinds")
    return {n: Slide.at(write_slide(folder / n, PIXELS, **own)) for n, own in KINDS.items()}


@pytest.mark.parametrize("name", KINDS)
@given(box=st.tuples(*[st.integers(-70, 170)] * 2, *[st.integers(1, 100)] * 2))
def test_any_box_has_the_slides_pixels_and_glass_around_them(slides, name, box):
    (x, y, width, height), slide = box, slides[name]
    around = np.pad(PIXELS, ((300, 300), (300, 300), (0, 0)), constant_values=255)
    assert (slide.size, slide.pyramid.mpp) == ((160, 128), pytest.approx((MPP, MPP)))
    assert (slide.tile(box, 224) == around[y + 300 :, x + 300 :][:height, :width]).all()


def test_the_slide_with_bounds_has_them_and_black_around_them(slides):
    theirs = openslide.OpenSlide(slides["a.scn"].path)
    assert tuple(int(theirs.properties[f"openslide.bounds-{k}"]) for k in "xy") == SCAN_OFFSET
    assert theirs.read_region((0, 0), 0, (1, 1)).getpixel((0, 0)) == (0, 0, 0, 0)


@pytest.mark.parametrize("name", [name for name in KINDS if name != "strips.tif"])
def test_a_tile_comes_from_the_coarsest_level_that_is_fine_enough(slides, name):
    box, reduced = (32, 64, 64, 64), PIXELS[64:, 32:96].reshape(16, 4, 16, 4, 3).mean((1, 3))
    assert [len(slides[name].tile(box, side)) for side in (8, 17, 18, 64)] == [16, 16, 64, 64]
    assert np.abs(slides[name].tile(box, 16) - reduced).max() <= 1


@pytest.mark.parametrize("name", KINDS)
def test_a_view_is_the_same_in_any_pieces(slides, name, monkeypatch):
    monkeypatch.setattr("bicrcl.slides.slide.PIECE", 30)
    halved = PIXELS.reshape(64, 2, 80, 2, 3).mean((1, 3))
    assert np.abs(slides[name].view((0, 0, 160, 128), 80, 64) - halved).max() <= 1


@pytest.mark.parametrize("colours", ["rgb", "ycbcr"])
def test_aperios_jpeg_is_read_directly_and_as_openslide_reads_it(tmp_path, colours):
    options = {"compression": "jpeg", "compressionargs": {"outcolorspace": colours}}
    slide = Slide.at(write_slide(tmp_path / "a.svs", PIXELS, **options))
    assert isinstance(slide.pyramid, TiffPyramid) and slide.pyramid.mpp == (MPP, MPP)
    box = 10, 20, 140, 100
    assert (slide.tile(box, 224) == VendorPyramid(slide.path).read(0, box)).all()


def test_a_tile_that_was_not_scanned_is_glass(tmp_path):
    tiles = iter([PIXELS[:48, :48], None])
    tifffile.imwrite(tmp_path / "a.tif", tiles, shape=(48, 96, 3), dtype="u1", tile=(48, 48))
    found = Slide.at(tmp_path / "a.tif").tile((0, 0, 96, 48), 224)
    assert (found[:, :48] == PIXELS[:48, :48]).all() and (found[:, 48:] == 255).all()


@pytest.mark.parametrize("name", ["a.svs", "a.tif"])
def test_a_damaged_tile_leaves_the_others_readable(tmp_path, name):
    damage_tile(path := write_slide(tmp_path / name, PIXELS), 5)
    with pytest.raises(ImageError, match="damaged slide"):
        Slide.at(path).tile((50, 50, 32, 32), 32)
    assert (Slide.at(path).tile((100, 0, 32, 32), 32) == PIXELS[:32, 100:132]).all()


def assert_shows_the_pixels(path, downsamples):
    slide = Slide.at(path)
    assert (slide.size, slide.pyramid.mpp) == ((160, 128), pytest.approx((MPP, MPP)))
    assert [level.downsample for level in slide.pyramid.levels] == downsamples
    for factor in (1, 2, 4):
        found = slide.view((32, 32, 128, 96), 128 // factor, 96 // factor)
        assert np.abs(found - reduced(PIXELS[32:, 32:], factor).astype(int)).mean() < 4


@pytest.mark.parametrize(
    ("whole_tiles", "scales", "downsamples"),
    [
        (32, (2, 4, 8), [1, 2, 4]),
        (32, (2, 4.01, 7.9), [1, 2, 4]),  # rounded
        (1, (2, 2, 2), [1, 2, 4]),  # copied from level 0
        (32, (2, 2, 2), [1]),  # nothing tells the downsamples, so those levels are not used
    ],
)
def test_a_levels_downsample_is_its_own(tmp_path, whole_tiles, scales, downsamples):
    levels = [reduced(PIXELS, factor, whole_tiles) for factor in (1, 2, 4)]
    for at, (level, mpp) in enumerate(zip(levels, scales, strict=True)):
        write_dicom_level(tmp_path / str(at), level, mpp, kind="RESAMPLED" if at else "NONE")
    flags = [{"subfiletype": flag} for flag in (0, 1, 1)]
    write_pictures(tmp_path / "a.tif", *zip(levels, scales, flags, strict=True))
    for name in ("0", "2", "a.tif"):
        assert_shows_the_pixels(tmp_path / name, downsamples)


def test_padded_levels_that_state_no_scale_are_not_used(tmp_path):
    first, padded = {"description": f"Aperio format|MPP = {MPP}"}, reduced(PIXELS, 2, 32)
    path = write_pictures(tmp_path / "a.svs", (PIXELS, None, first), (padded, None, {}))
    assert_shows_the_pixels(path, [1])


@pytest.mark.parametrize("named", "01")
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("other", [("YBR_FULL_422", "ycbcr"), ("RGB", "rgb")])
def test_each_dicom_level_has_its_true_colours(tmp_path, named, order, other):
    for at, colours in enumerate([("RGB", "ycbcr"), other][::order]):
        write_dicom_level(tmp_path / str(at), reduced(PIXELS, 4**at), MPP * 4**at, *colours)
    assert_shows_the_pixels(tmp_path / named, [1, 4])


def test_dicom_whose_colours_openslide_would_spoil_is_refused(tmp_path):
    path = write_dicom_level(tmp_path / "a.dcm", PIXELS, MPP, "YBR_FULL_422", "rgb")
    with pytest.raises(ImageError, match="says YCbCr, but its JPEG holds RGB"):
        Slide.at(path).tile((0, 0, 8, 8), 8)


@pytest.mark.parametrize("name", ["a.ome.tif", "a.tif", "a.dcm"])
@pytest.mark.parametrize(
    ("second", "mpp"), [(PIXELS[:40, :90], 2), (PIXELS[:64, :80], 2), (PIXELS[:40, :50], 4)]
)
def test_a_second_scan_is_refused_whatever_its_size_and_scale(tmp_path, name, second, mpp):
    if name == "a.dcm":
        write_dicom_level(tmp_path / name, PIXELS)
        write_dicom_level(tmp_path / "b.dcm", second, mpp)
    else:
        write_pictures(tmp_path / name, (PIXELS, MPP, {}), (second, mpp, {}))
    with pytest.raises(ImageError, match="several scans"):
        Slide.at(tmp_path / name).tile((0, 0, 8, 8), 8)


@pytest.mark.parametrize("name", ["a.ome.tif", "a.tif"])
@pytest.mark.parametrize(
    ("shape", "mpp", "options"),
    [
        ((200, 500, 3), 4, {"description": "overview"}),
        ((300, 300, 3), None, {"description": "a.czi - label image"}),
        ((50, 50, 3), None, {"tile": None}),
        ((32, 40, 3), 8, {"tile": None}),  # a thumbnail
    ],
)
def test_a_label_or_an_overview_is_no_scan(tmp_path, name, shape, mpp, options):
    other = np.zeros(shape, np.uint8), mpp, options
    assert_shows_the_pixels(write_pictures(tmp_path / name, other, (PIXELS, MPP, {})), [1])


def test_a_pyramid_need_not_mark_its_levels(tmp_path):
    levels = [(reduced(PIXELS, factor), MPP, {}) for factor in (1, 2, 4)]
    assert_shows_the_pixels(write_pictures(tmp_path / "a.tif", *levels), [1, 2, 4])


@pytest.mark.parametrize("tile", [None, (32, 32)])
def test_the_preview_of_an_unknown_format_is_not_taken_for_its_slide(tmp_path, tile):
    path = write_pictures(tmp_path / "a.vsi", (PIXELS, MPP, {"tile": tile}))
    with pytest.raises(ImageError, match="not a slide that OpenSlide or tifffile reads"):
        Slide.at(path).tile((0, 0, 8, 8), 8)
    assert_shows_the_pixels(write_slide(tmp_path / "plain.svs", PIXELS, kind="tif"), [1, 4])


@pytest.mark.parametrize("name", ["a.svs", "a.scn", "a.ome.tif", "strips.tif"])
@pytest.mark.parametrize("share", [0.002, 0.3, 0.93, 0.999])
def test_a_file_that_is_cut_short_is_called_so(tmp_path, slides, name, share):
    whole = slides[name].path.read_bytes()
    (tmp_path / name).write_bytes(whole[: int(share * len(whole))])
    with pytest.raises(ImageError, match="truncated"):
        Slide.at(tmp_path / name).tile((0, 0, 8, 8), 8)


UNITS = {"microns": 1, "Micrometres": 1, "\\u00B5m": 1, "nanometer": 1e-3, "mm": 1e3, "m": 1e6}


@pytest.mark.parametrize(("unit", "microns"), [*UNITS.items(), ("inches", 25400), ("pixel", 0)])
def test_a_unit_may_be_spelt_in_any_way(tmp_path, unit, microns):
    step = MPP / (microns or 1)
    options = {"imagej": True, "resolution": (1 / step,) * 2, "metadata": {"unit": unit}}
    tifffile.imwrite(tmp_path / "a.tif", PIXELS, **options)
    said = {"": step, "Unit": unit}
    sizes = {f"PhysicalSize{axis}{key}": said[key] for axis in "XY" for key in said}
    tifffile.imwrite(tmp_path / "a.ome.tif", PIXELS, metadata=sizes)
    for path in tmp_path.iterdir():
        assert Slide.at(path).pyramid.mpp == (pytest.approx((MPP, MPP)) if microns else None)


@pytest.mark.parametrize(
    ("name", "mpp", "cause"),
    [
        ("a.svs", None, "does not state its scale"),
        ("a.tif", None, "does not state its scale"),
        ("a.ome.tif", None, "does not state its scale"),
        ("a.tif", 25400 / 72, "states 353 µm a pixel"),
        ("a.svs", 0.00025, "states 0.00025 µm a pixel"),
    ],
)
def test_a_missing_or_absurd_scale_is_never_guessed(tmp_path, name, mpp, cause):
    slide = Slide.at(write_slide(tmp_path / name, PIXELS, mpp))
    with pytest.raises(ImageError, match=f"{cause}.*--mpp"):
        Grid.of(slide, 64, None)
    assert Grid.of(slide, 64, 4).width == 16


def test_a_tile_is_square_in_microns_though_pixels_are_not(tmp_path):
    grid = Grid.of(Slide.at(write_slide(tmp_path / "a.tif", PIXELS, (2, 4))), 100, None)
    assert (grid.box(1, 2), grid.columns, grid.rows) == ((100, 25, 50, 25), 4, 6)
    assert grid.tile_area == pytest.approx(0.01)


def test_mpp_spares_the_slides_that_have_a_scale_if_others_need_it(tmp_path):
    own, none = (write_slide(tmp_path / f"{mpp}.svs", PIXELS, mpp) for mpp in (2, None))
    assert share_out([own, none], 4) == {own: None, none: 4}
    assert share_out([own], 4) == {own: 4}


@pytest.mark.parametrize(
    ("pixels", "options", "cause"),
    [
        (PIXELS.astype("u2"), {}, "uint16; save it with 8 bits"),
        (np.stack([PIXELS] * 2), {"metadata": {"axes": "ZYXS"}}, "several channels, depths"),
        (np.zeros((5, 20, 20), "u1"), {"metadata": {"axes": "CYX"}}, "several channels, depths"),
    ],
)
def test_what_is_not_one_picture_in_rgb_is_refused(tmp_path, pixels, options, cause):
    tifffile.imwrite(tmp_path / "a.ome.tif", pixels, **options)
    with pytest.raises(ImageError, match=cause):
        Slide.at(tmp_path / "a.ome.tif").tile((0, 0, 8, 8), 8)


def test_a_file_that_is_cut_or_scrambled_gives_pixels_or_an_image_error(tmp_path, slides):
    random, refused = np.random.default_rng(0), 0
    for turn in range(60):
        whole = slides[name := [*KINDS][turn % len(KINDS)]].path.read_bytes()
        content = np.frombuffer(whole, np.uint8).copy()
        content[random.integers(4, 600, 3)] = random.integers(0, 256, 3)
        (path := tmp_path / f"{turn}{name}").write_bytes(content[: random.integers(2 * len(whole))])
        try:
            assert Slide.at(path).tile((0, 0, 160, 128), 224).shape == (128, 160, 3)
        except ImageError:
            refused += 1
    assert 20 < refused < 60


def test_without_the_extra_the_message_says_how_to_get_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "openslide", None)
    with pytest.raises(BicrclError, match=r"pip install 'bicrcl\[slides\]'"):
        Slide.at(tmp_path / "a.svs")
