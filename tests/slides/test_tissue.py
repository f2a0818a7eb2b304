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
