import json

import numpy as np
import pytest

from bicrcl.data.datasets import read_dataset
from bicrcl.data.loading import pixel_batches
from bicrcl.slides.slide import Slide
from bicrcl_bench.cli import text
from bicrcl_bench.speed.slides_generated import PERIOD, write_pattern
from support import command


@pytest.mark.parametrize("jpeg", [False, True])
def test_a_mosaic_gives_back_its_images_under_their_labels(data, tmp_path, jpeg):
    flags = ["--tile-microns", 64, "--pixels", 64, "--per-slide", 40, *["--jpeg"] * jpeg]
    command("bicrcl-bench", "mosaic", data, "--out", tmp_path / "slides", *flags)
    images, tiles = (
        read_dataset(d, tile_microns=64).parts["test"] for d in (data, tmp_path / "slides")
    )
    (ours,), (theirs,) = (pixel_batches([part.samples], 64) for part in (images, tiles))
    error = np.abs(ours - theirs.astype(int)).mean()
    assert tiles.labels == images.labels and (0 < error < 3 if jpeg else error == 0)


@pytest.mark.slow
def test_a_generated_slide_of_any_size_repeats_its_pattern(files, tmp_path):
    slide = Slide.at(write_pattern(tmp_path / "a.svs", files, 224, 100_000, 0.5))
    assert slide.size == (100_000, 100_000)
    for side in (224, 56, 14):
        near, far = (slide.tile((at, at, 224, 224), side) for at in (0, 23 * PERIOD))
        assert near.shape == (side, side, 3) and (near == far).all() and near.std() > 10


@pytest.mark.slow
def test_it_times_the_map_beside_the_same_tiles_as_files(bundle):
    flags = ["--side", 2240, "--rounds", 1, "--skip", "wsinfer", "--json"]
    report = json.loads(command("bicrcl-bench", "slides", bundle, *flags).stdout)
    assert "generated: 2,240 x 2,240 px" in text.slides(report)
    ours, files = report["results"]
    assert 80 < report["tiles"] < 100 and report["mm2"] == pytest.approx(report["tiles"] * 0.112**2)
    assert ours["mm2_per_second"] == pytest.approx(report["mm2"] / ours["seconds"][0])
    assert files["our_speed"] == pytest.approx(files["seconds"][0] / ours["seconds"][0])
