import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter

from bicrcl.images import ImageError
from bicrcl.slides.grid import Grid
from bicrcl.slides.slide import Slide
from bicrcl.slides.tissue import find_tissue, overview
from pyramids import GLASS, MICRONS, TILE, painted, write_slide

PLAN = "TT........ TS.S...... .......... N........."
STAINED = np.array([[letter != "." for letter in row] for row in PLAN.split()])


@pytest.fixture
def tissue(tmp_path, monkeypatch):
    monkeypatch.setattr("bicrcl.slides.tissue.OVERVIEW", 200)
    monkeypatch.setattr("bicrcl.slides.tissue.BLOCK", 24)  # three tiles, so that blocks meet

    def tissue(pixels):
        noise = np.random.default_rng(0).normal(0, 2, np.shape(pixels)) * (np.array(pixels) > 0)
        pixels = (np.array(pixels) + noise).clip(0, 255).astype(np.uint8)
        slide = Slide.at(write_slide(tmp_path / "a.tif", pixels))
        return find_tissue(Grid.of(slide, MICRONS, None), overview(slide))

    return tissue


@pytest.mark.parametrize("lamp", [(1, 1, 1), (0.85, 0.85, 0.85), (1, 0.93, 0.97), (1, 0.98, 0.9)])
def test_it_is_the_stained_tiles_whatever_the_tint_of_the_glass(tissue, lamp):
    assert (tissue(painted(PLAN) * lamp) == STAINED).all()


def test_a_slide_may_be_all_glass_or_all_tissue(tissue):
    assert not tissue(painted(".... ....")).any()
    assert tissue(painted("TTSS SSNN")).all()
    assert not tissue(painted(".... ....") * np.linspace(0.8, 1, 4 * TILE)[:, None]).any()


@pytest.mark.parametrize("blur", [0, 5])
@pytest.mark.parametrize("ink", ["#109070", "#2030c0", "#181818", "#d81830", "#70a8e0"])
def test_a_pen_mark_is_no_tissue(tissue, ink, blur):
    picture = Image.fromarray(painted(PLAN))
    stroke = Image.new("L", picture.size)
    ImageDraw.Draw(stroke).line([(190, 0), (260, 70), (200, 128)], 255, 40, "curve")
    picture.paste(ink, mask=stroke.filter(ImageFilter.GaussianBlur(blur)))
    assert (tissue(picture) == STAINED).all()


def test_tissue_of_a_pens_colour_stays(tissue):
    assert (tissue(painted(PLAN)[..., [1, 2, 0]]) == STAINED).all()  # a green stain
    assert (tissue(painted(PLAN)[..., [2, 0, 1]]) == STAINED).all()  # a brown one


@pytest.mark.parametrize("lamp", [1, 0.85, 255 / 243])
@pytest.mark.parametrize("hue", [(1, 0.9, 0.4), (1, 0.3, 0.7), (0.3, 0.7, 1), (0.1, 0.3, 1)])
def test_a_pale_stain_of_any_hue_is_tissue_though_its_nuclei_are_few(tissue, hue, lamp):
    stain = np.full((4 * TILE, 10 * TILE), 14)
    for y, x in np.ndindex(4, 4):
        stain[5 + y :: 16, 7 + x :: 32] = 55  # 3% of the area
    stain *= STAINED.repeat(TILE, 0).repeat(TILE, 1)
    assert (tissue((GLASS - stain[..., None] * hue) * lamp) == STAINED).all()


@pytest.mark.parametrize("background", [GLASS, (254, 228, 200)])
def test_a_smear_is_tissue_and_its_background_is_not(tissue, background):
    picture = Image.new("RGB", (10 * TILE, 4 * TILE), background)
    for y, x in np.argwhere(STAINED.repeat(3, 0).repeat(3, 1)) * TILE / 3 + 5:
        ImageDraw.Draw(picture).circle((x, y), 2, (205, 165, 160))
    assert (tissue(picture) == STAINED).all()


def test_scattered_dust_is_no_tissue_even_in_a_shadow(tissue):
    pixels = painted(PLAN) * np.linspace(1, 0.75, 10 * TILE)[:, None]
    for y, x in np.ndindex(3, 3):
        pixels[3 + y :: 20, 6 * TILE + x :: 20] = 70
    assert (tissue(pixels) == STAINED).all()


def test_fat_is_tissue_though_only_the_walls_of_its_cells_show(tissue):
    pixels = painted(PLAN)
    fat = pixels[:, 6 * TILE :]
    fat[5::24], fat[:, 5::24] = (205, 165, 195), (205, 165, 195)
    assert np.abs(fat.mean((0, 1)) - GLASS).max() < 8
    assert (tissue(pixels) == STAINED | (np.arange(10) >= 6)).all()


def test_dust_and_black_filler_are_no_tissue(tissue):
    pixels = painted(PLAN)
    pixels[80:84, 170:174], pixels[:, 8 * TILE :] = 60, 0
    assert (tissue(pixels) == STAINED).all()


def test_fluorescence_is_refused(tissue):
    with pytest.raises(ImageError, match="black, as in fluorescence"):
        tissue((255 - painted(PLAN)) * (0, 0, 1))
