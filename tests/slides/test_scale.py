import pytest

import bicrcl
from bicrcl import BicrclError
from support import command, write_classes


def test_a_run_keeps_its_scale_and_hands_it_on(train, data, tmp_path):
    train(data, tmp_path / "run", tile_microns=112, epochs=0)
    new = write_classes(tmp_path / "new", ["gnu"], 4)
    assert bicrcl.train(new, from_run=tmp_path / "run").tile_microns == 112
    flags = ["--from", tmp_path / "run", "--out", tmp_path / "b", "--tile-microns", 56]
    assert (
        "tile_microns is 112.0, not 56.0" in command("bicrcl-train", new, *flags, status=2).stderr
    )
    with pytest.raises(BicrclError, match="learnt from tiles of 112 µm"):
        bicrcl.load(tmp_path / "run").learn(new, tile_microns=56)


def test_a_run_with_no_scale_may_state_it_once(run, tmp_path):
    sites = {"none": None, "fine": 56, "coarse": 112}
    for name, side in sites.items():
        images = write_classes(tmp_path / "images" / name, [name], 4)
        bicrcl.train(images, tmp_path / name, from_run=run, tile_microns=side, epochs=0)
    assert {name: bicrcl.load(tmp_path / name).tile_microns for name in sites} == sites
    for first, second in (("none", "fine"), ("fine", "none")):
        assert bicrcl.train(from_run=tmp_path / first, merge=tmp_path / second).tile_microns == 56
    with pytest.raises(BicrclError, match=r"tile_microns is 112\.0, not 56\.0"):
        bicrcl.train(from_run=tmp_path / "fine", merge=tmp_path / "coarse")
    model = bicrcl.load(run).learn(images, tile_microns=90)
    model.save(tmp_path / "stated")
    assert bicrcl.load(tmp_path / "stated").tile_microns == 90
