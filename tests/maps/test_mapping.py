import csv
import errno
import json
import re
import shlex
import shutil

import numpy as np
import pytest
from PIL import Image
from shapely.geometry import shape

import bicrcl
import bicrcl_export
from bicrcl import BicrclError
from bicrcl.data.datasets import read_dataset
from bicrcl.maps import picture
from bicrcl.maps.tile_map import TileMap, colour_of
from bicrcl.slides.grid import Grid
from bicrcl.slides.slide import Slide
from pyramids import (
    MICRONS,
    TILE,
    damage_tile,
    painted,
    places,
    write_dicom_level,
    write_outlined,
    write_slide,
)
from serving import needs_triton, serve
from support import ROOT, assert_configs_fit, command, contents, json_lines, probabilities

PLAN = "TTT..S T.T.SS TTT... ....ST"


@pytest.fixture(scope="module")
def model(train, shared):
    def make(folder):
        for seed in range(3):
            write_outlined(folder / "slides" / f"{seed}.svs", "TTTTSSSS TTTTSSSS", seed)
        train(folder / "slides", folder / "run", tile_microns=MICRONS, epochs=0)
        bicrcl_export.export(folder / "run", folder / "bundle", precision="fp32", device="cpu")

    return shared("mapper", make) / "bundle"


@pytest.fixture
def slide(tmp_path, monkeypatch):
    monkeypatch.setattr("bicrcl.slides.tissue.OVERVIEW", 300)
    monkeypatch.setattr("bicrcl.maps.mapping.BAND", 3)
    return write_slide(tmp_path / "a.svs", painted(PLAN))


def rows_of(file):
    return list(csv.DictReader(file.read_text().splitlines()))


@pytest.mark.parametrize("name", ["a.svs", "a.scn", "a.ome.tif"])
def test_the_three_files_have_each_tile_in_its_place(model, slide, tmp_path, name):
    slide, out = write_slide(tmp_path / name, painted(PLAN)), tmp_path / "maps"
    done = command("bicrcl-map", model, slide, "--out", out)
    assert sorted(file.name for file in out.iterdir()) == ["a.csv", "a.geojson", "a.png"]
    rows = rows_of(out / "a.csv")
    assert [((int(r["x"]), int(r["y"])), r["label"]) for r in rows] == [*places(PLAN).items()]
    assert {(row["width"], row["height"]) for row in rows} == {("32", "32")}
    assert re.search(r"Tumor +9 +0\.037 +69\.2", done.stdout)
    features = json.loads((out / "a.geojson").read_text())["features"]
    regions = {(f["properties"]["classification"]["name"], shape(f["geometry"])) for f in features}
    assert {(name, tuple(np.divide(r.bounds, TILE)), len(r.interiors)) for name, r in regions} == {
        ("Tumor", (0, 0, 3, 3), 1),
        ("Tumor", (5, 3, 6, 4), 0),
        ("Stroma", (4, 0, 6, 2), 0),
        ("Stroma", (4, 3, 5, 4), 0),
    }
    shutil.copy(out / "a.geojson", tmp_path)  # as outlines, they give the same tiles again
    again = read_dataset(slide, tile_microns=MICRONS).part("train")
    assert dict(zip((s.region[:2] for s in again.samples), again.labels, strict=True)) == places(
        PLAN
    )


def test_a_tile_gets_the_row_that_it_would_as_a_file(model, slide, tmp_path):
    Image.fromarray(painted(PLAN)[:TILE, :TILE]).save(tmp_path / "tile.png")
    flags = ["--positive", "Tumor", "--threshold", 0.5]
    done = command("bicrcl-predict", model, tmp_path / "tile.png", "--csv", *flags)
    command("bicrcl-map", model, slide, "--out", tmp_path, *flags)
    (expected,), found = csv.DictReader(done.stdout.splitlines()), rows_of(tmp_path / "a.csv")[0]
    assert [*found] == ["x", "y", "width", "height", *expected]
    assert found["path"] == f"{slide}#xywh=0,0,32,32" and found["refer"] == "true"
    assert float(found["unfamiliarity"]) == pytest.approx(float(expected["unfamiliarity"]), 1e-3)


def test_a_run_answers_as_its_bundle_does(model, slide, tmp_path):
    ours, theirs = (bicrcl.load(path).map(slide) for path in (model.with_name("run"), model))
    assert {(answer["x"], answer["y"]): answer["label"] for answer in ours} == places(PLAN)
    assert np.allclose(probabilities(ours), probabilities(theirs), atol=1e-3)
    assert bicrcl.load(model).map(slide, tmp_path / "maps") == theirs
    assert len(rows_of(tmp_path / "maps" / "a.csv")) == len(theirs)


@needs_triton
@pytest.mark.slow
def test_a_server_knows_its_scale_and_maps_alike(model, slide, tmp_path):
    with serve(model) as (_, ports):
        served = bicrcl.load(url := f"http://127.0.0.1:{ports['http']}")
        assert (served.tile_microns, served.image_size) == (MICRONS, 32)
        ours, theirs = served.map(slide, tmp_path), bicrcl.load(model).map(slide)
        assert "mapped already" in command("bicrcl-map", url, slide, "--out", tmp_path).stderr
    assert np.allclose(probabilities(ours), probabilities(theirs), atol=1e-3)


def test_the_picture_has_each_class_in_its_colour_and_a_true_scale_bar(slide):
    tiles = TileMap(Grid.of(Slide.at(slide), MICRONS, None), ["a", "b"])
    for x, answer in enumerate(
        [{"label": "a"}, {"label": "b"}, {"label": "b", "unfamiliar": True}]
    ):
        tiles.add({"x": x * TILE, "y": TILE} | answer)
    page = np.asarray(picture.draw_map(tiles, np.full((400, 600, 3), 200, np.uint8), "a"))
    shown, legend = page[picture.MARGIN :, picture.MARGIN :], page[:, 630:]
    for x, colour in enumerate([colour_of(0), colour_of(1), picture.UNFAMILIAR_COLOUR]):
        blend = 200 + picture.OPACITY * (np.array(colour) - 200)
        assert np.abs(shown[100:200, 100 * x : 100 * x + 100] - blend).max() <= 1
        assert (legend == colour).all(2).sum() >= picture.TEXT**2
    assert (shown[:100, :600] == 200).all()
    bar = (shown[400 + picture.LINE * 2 // 3] == 0).all(1).argmin()
    assert bar == round(50 / MICRONS * 100)  # 50 µm, where a tile is 100 px


def test_a_slide_is_passed_over_only_while_its_map_is_whole_and_current(model, slide, tmp_path):
    def mapped(model=model, *flags):
        done = command("bicrcl-map", model, slide, "--out", tmp_path / "maps", *flags)
        assert "Tumor" in done.stdout
        return "mapped already" not in done.stderr

    assert [mapped(), mapped()] == [True, False]
    (table := tmp_path / "maps" / "a.csv").write_text(table.read_text()[:200])
    assert [mapped(), mapped()] == [True, False]
    write_slide(slide, painted(PLAN, 1))
    assert [mapped(), mapped(model, "--mpp", 1), mapped(model.with_name("run"))] == [True] * 3


def test_one_broken_slide_does_not_stop_the_rest(model, slide, tmp_path):
    (tmp_path / "0.svs").write_bytes(slide.read_bytes()[:3000])
    write_slide(tmp_path / "1.svs", painted(PLAN), None)
    write_slide(tmp_path / "glass.svs", painted(".. .."))
    flags = [model, tmp_path, tmp_path / "absent.svs", "--out", tmp_path / "maps"]
    done = command("bicrcl-map", *flags, "--json", status=1)
    errors = {found["slide"]: found.get("error", "") for found in json_lines(done)}
    assert "--mpp" in errors[str(tmp_path / "1.svs")] and "3 of 5 slides have no map" in done.stderr
    assert {file.stem for file in (tmp_path / "maps").iterdir()} == {"a", "glass"}
    assert not rows_of(tmp_path / "maps" / "glass.csv")
    assert "glass.svs: no tissue was found" in command("bicrcl-map", *flags, status=1).stdout


@pytest.mark.parametrize("unknown", ["c.kfb", "c.isyntax"])
def test_nothing_in_a_folder_is_passed_over_without_a_word(model, slide, tmp_path, unknown):
    write_dicom_level(tmp_path / "b" / "IM0", painted(PLAN))
    write_slide(tmp_path / "d.avs", painted(PLAN), kind="svs")
    (tmp_path / "notes.txt").write_text("to do")
    for name in (unknown, "a.qpdata"):
        (tmp_path / name).write_bytes(b"\xf1\x01" + bytes(500))
    done = command("bicrcl-map", model, tmp_path, "--out", tmp_path / "maps", status=1)
    assert {file.stem for file in (tmp_path / "maps").iterdir()} == {*"abd"}
    assert f"{unknown}: not a slide" in done.stderr and "1 of 4 slides have no map" in done.stderr
    assert "notes.txt" in done.stderr and "a.qpdata" in done.stderr


def test_an_unreadable_tile_gets_its_cause_and_the_slide_is_not_done(model, slide, tmp_path):
    plan = " ".join(["TTTTTTSSSSSS" * 4] * 3)
    damage_tile(write_slide(slide, painted(plan)), 0)
    for _ in range(2):
        done = command("bicrcl-map", model, slide, "--out", tmp_path, status=1)
        assert "4 tiles could not be read" in done.stderr and "already" not in done.stderr
    assert sum(bool(row["label"]) for row in rows_of(tmp_path / "a.csv")) == 3 * 48 - 4


def test_nothing_but_an_earlier_map_of_the_slide_is_replaced(model, slide, tmp_path):
    write_outlined(slide, PLAN)
    before = contents(tmp_path)
    done = command("bicrcl-map", model, slide, "--out", tmp_path, status=2)
    assert "a.geojson: exists, and is no map" in done.stderr and contents(tmp_path) == before
    other, flags = (
        write_slide(tmp_path / "b" / "a.svs", painted("TS")),
        ["--out", tmp_path / "maps"],
    )
    assert "both be written" in command("bicrcl-map", model, slide, other, *flags, status=2).stderr
    command("bicrcl-map", model, slide, *flags)
    assert "of another slide" in command("bicrcl-map", model, other, *flags, status=2).stderr


def test_a_map_beside_its_slide_is_not_learnt_as_its_outlines(model, slide, tmp_path):
    bicrcl.load(model).map(slide, tmp_path)
    with pytest.raises(BicrclError, match="no slide has outlines"):
        read_dataset(tmp_path, tile_microns=MICRONS)


def test_a_full_disk_leaves_the_earlier_map(model, slide, tmp_path, monkeypatch):
    (bundle := bicrcl.load(model)).map(slide, tmp_path)
    before = contents(tmp_path)

    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Image.Image, "save", full)
    with pytest.raises(BicrclError, match="cannot be written: No space"):
        bundle.map(slide, tmp_path, mpp=1)
    assert contents(tmp_path) == before


def test_the_manual_goes_from_outlines_to_a_map(backbone, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    plans = {f"slides/{name}.svs": "TTTSSS TTTSSS" for name in "abe"}
    plans |= {"necrosis/c.svs": "NNNN NNNN", "cases/d.svs": "TSN. NN.S"}
    for seed, (name, plan) in enumerate(plans.items()):
        write_outlined(tmp_path / name, plan, seed, mpp=112 / TILE)
    page = (ROOT / "docs" / "slides.md").read_text().partition("## Figures")[0]
    for line in re.findall(r"(?m)^bicrcl-.*", page):
        words = shlex.split(line, comments=True)
        command(*words, *["--backbone", backbone, "--epochs", 1] * ("--tile-microns" in words))
    found = {(int(r["x"]), int(r["y"])): r["label"] for r in rows_of(tmp_path / "maps" / "d.csv")}
    assert found == places(plans["cases/d.svs"])
    assert sorted(bicrcl.load("run3").classes) == ["Stroma", "Tumor"]
    exec(page.partition("```python")[2].partition("```")[0])
    assert capsys.readouterr().out == "0 0 Tumor\n"


def test_a_bundle_has_its_runs_scale(model):
    bundle = bicrcl.load(model)
    assert bundle.tile_microns == MICRONS
    assert f"a square of {MICRONS} µm" in (model / "MODEL_CARD.md").read_text()
    assert_configs_fit(bundle.version)


def test_the_scale_is_the_models_or_else_must_be_given(model, bundle, slide):
    with pytest.raises(BicrclError, match="learnt from tiles of 64 µm"):
        bicrcl.load(model).map(slide, tile_microns=32)
    with pytest.raises(BicrclError, match="slides need --tile-microns"):
        bicrcl.load(bundle).map(slide)
    with pytest.raises(BicrclError, match=r"mpp must be from 0\.01 to 100"):
        bicrcl.load(model).map(slide, mpp=float("nan"))
    assert len(bicrcl.load(bundle).map(slide, tile_microns=32)) == 4 * len(places(PLAN))
