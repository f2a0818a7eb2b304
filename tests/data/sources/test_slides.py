import csv
import gzip
import json
import shutil
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image

import bicrcl
from bicrcl import BicrclError
from bicrcl.data.datasets import read_dataset
from bicrcl.data.loading import pixel_batches
from bicrcl.data.sample import Region, Sample
from bicrcl.images import Decoding, decode
from bicrcl.slides.slide import Slide
from pyramids import (
    MICRONS,
    TILE,
    outline,
    painted,
    places,
    ring,
    write_dicom_level,
    write_outlined,
    write_outlines,
    write_slide,
)
from support import command, contents, statistics, write_classes

PLAN = "TTTS. TTSSS .TSS. TT.SS"


def read(data, **options):
    return read_dataset(data, **{"tile_microns": MICRONS} | options)


@pytest.fixture(scope="module")
def slides(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slides")
    for seed, name in enumerate(["p1_a.svs", "p1_b.tif", "p2_a.ome.tif", "p3_a.scn"]):
        write_outlined(folder / name, PLAN, seed)
    return folder


@pytest.fixture(scope="module")
def base(train, slides, tmp_path_factory):
    folder, before = tmp_path_factory.mktemp("base"), contents(slides)
    train(slides, folder / "run", tile_microns=MICRONS, epochs=0, receipts=folder / "receipts.csv")
    assert contents(slides) == before
    return folder / "run"


def test_outlines_land_on_their_pixels_in_every_format_and_with_bounds(slides):
    tiles = read(slides).part("train")
    (pixels,) = pixel_batches([tiles.samples], TILE)
    assert len(tiles) == 4 * len(places(PLAN))
    for tile, label, group, found in zip(
        tiles.samples, tiles.labels, tiles.groups, pixels, strict=True
    ):
        (x, y, *_), seed = tile.region, sorted(set(tiles.groups)).index(group)
        assert label == places(PLAN)[x, y] and group == tile.slide.name
        assert (found == painted(PLAN, seed)[y : y + TILE, x : x + TILE]).all()


@pytest.mark.parametrize("resize", ["pillow", "simd"])
@pytest.mark.parametrize("size", [24, TILE, 50])
def test_a_tile_is_resized_exactly_as_its_file_would_be(slides, size, resize):
    tile = Sample(Slide.at(slides / "p1_a.svs"), region=Region(0, 0, TILE, TILE))
    (found,) = pixel_batches([[tile]], size, Decoding(resize))
    assert (found == decode(painted(PLAN)[:TILE, :TILE], size, Decoding(resize))).all()


def test_another_scanner_gives_the_same_tiles_at_the_runs_scale(base, tmp_path):
    write_slide(tmp_path / "fine.svs", painted(PLAN, 9).repeat(2, 0).repeat(2, 1), mpp=1)
    drawn = [outline(c, ring(x, y, x + 1, y + 1, 64)) for (x, y), c in places(PLAN, 1).items()]
    write_outlines(tmp_path / "fine.geojson", drawn)
    result = json.loads(command("bicrcl-eval", base, tmp_path, "--json").stdout)
    assert (result["images"], result["accuracy"]) == (len(drawn), 100)


def test_what_is_left_out_is_counted(tmp_path):
    write_slide(tmp_path / "bare.svs", painted(PLAN))
    write_slide(tmp_path / "a.svs", painted("TT.. SS.."))
    drawn = [outline("Tumor", ring(0, 0, 3, 1)), outline("Stroma", ring(0, 1, 2, 2))]
    drawn += [outline("Glass", ring(2, 1, 4, 2)), outline("Stroma", ring(3, 0, 3.5, 1))]
    write_outlines(tmp_path / "a.geojson", drawn + [outline(None, ring(0, 0, 4, 2))] * 2)
    assert read(tmp_path).describe().splitlines()[1:] == [
        "  all, 6 images: Glass (2), Stroma (2), Tumor (2)",
        "  left out: 1 slide with no outlines; 2 outlines with no class; "
        "1 outline covering too little of any tile; 1 tile with no tissue",
    ]


@pytest.mark.parametrize("slide", ["a.svs", "a.anything", "a/IM0"])
@pytest.mark.parametrize("name", ["a.json", "a.geojson.gz", "a.JSON.GZ", "a.geojson.zip"])
def test_slides_and_outlines_are_known_by_their_content(tmp_path, slide, name):
    if slide == "a/IM0":
        write_dicom_level(tmp_path / slide, painted("TS"))
    else:
        write_slide(tmp_path / slide, painted("TS"), kind="svs")
    text = json.dumps([outline("Tumor", ring(0, 0, 1, 1)), outline("Stroma", ring(1, 0, 2, 1))])
    if name.endswith("zip"):
        with zipfile.ZipFile(tmp_path / name, "w") as archive:
            archive.writestr("a.geojson", text)
    else:
        (tmp_path / name).write_bytes((bytes if name == "a.json" else gzip.compress)(text.encode()))
    assert read(tmp_path).part("train").labels == ["Tumor", "Stroma"]


def test_json_that_is_not_geojson_is_no_slides_outlines(tmp_path):
    write_slide(tmp_path / "a.svs", painted("TS"))
    (tmp_path / "a.json").write_text('{"scanner": "a"}')
    with pytest.raises(BicrclError, match="no slide has outlines"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("names", "doubtful"),
    [(["3", "4", "3+4"], "3+4"), (["A", "B", "Unclassified"], "Unclassified")],
)
def test_a_class_is_not_dropped_for_its_name(tmp_path, names, doubtful):
    write_slide(tmp_path / "a.svs", painted("TSNT"))
    drawn = [outline(name, ring(x, 0, x + 1, 1)) for x, name in enumerate([*names, "G3*"])]
    write_outlines(tmp_path / "a.geojson", drawn)
    with pytest.raises(BicrclError, match="--keep-class"):
        read(tmp_path)
    assert (
        "1 outline of G3*, which QuPath ignores" in read(tmp_path, keep_class=doubtful).describe()
    )
    assert read(tmp_path, keep_class=[doubtful, "G3*"]).part("train").labels == [*names, "G3*"]


def test_a_class_is_not_dropped_for_its_size_and_a_slip_costs_nothing(tmp_path):
    write_slide(tmp_path / "a.svs", painted("TTS"))
    drawn = [outline("Tumor", ring(0, 0, 2, 1)), outline("Mitosis", ring(2, 0, 2.5, 0.5))]
    write_outlines(tmp_path / "a.geojson", [*drawn, outline("Tumor", ring(-1, 0, -0.9, 0.1))])
    with pytest.raises(BicrclError, match=r"no outline of Mitosis.*--unlabelled Mitosis"):
        read(tmp_path)
    for options in ({"unlabelled": "Mitosis"}, {"for_scoring": True}):
        assert read(tmp_path, **options).part("train").labels == ["Tumor"] * 2


def test_a_huge_outline_does_not_swamp_the_rest_but_is_scored_whole(tmp_path):
    write_slide(tmp_path / "a.tif", painted(" ".join(["S" * 24] * 24 + ["T" * 24])))
    drawn = [outline("Stroma", ring(0, 0, 24, 24)), outline("Tumor", ring(0, 24, 24, 25))]
    write_outlines(tmp_path / "a.geojson", drawn)
    dataset = read(tmp_path)
    assert (
        "Stroma (256), Tumor (24)" in dataset.describe() and "320 tiles over" in dataset.describe()
    )
    assert len({tile.region.y for tile in dataset.part("train").samples}) == 25
    assert "Stroma (10), Tumor (10)" in read(tmp_path, outline_tiles=10).describe()
    assert "Stroma (576)" in read(tmp_path, for_scoring=True).describe()


@pytest.mark.parametrize(("group_by", "sides"), [(None, 4), (r"p\d", 3)])
def test_a_slide_or_patient_lies_on_one_side_of_a_hold_out(
    train, slides, tmp_path, group_by, sides
):
    options = {"holdout": 0.3, "group_by": group_by, "receipts": tmp_path / "r.csv", "epochs": 0}
    model = train(slides, tile_microns=MICRONS, **options)
    rows = list(csv.DictReader((tmp_path / "r.csv").read_text().splitlines()))
    learnt = {row["path"].partition("#")[0] for row in rows}
    assert len(rows) == len(learnt) * len(places(PLAN)) and model.tasks[0].test_images
    assert len({row["group"] for row in rows}) == sides - 1
    for keep_learnt, groups in ((False, 1), (True, sides)):
        scored = model.evaluate(slides, group_by=group_by or "slide", keep_learnt=keep_learnt)
        assert scored["groups"] == groups


def test_one_slide_is_enough_for_flagging_unfamiliar_tiles(train, tmp_path):
    model = train(write_outlined(tmp_path / "a.svs", "TTTTTSSSSS " * 6), tile_microns=MICRONS)
    green = write_slide(tmp_path / "b.svs", painted("TS")[..., [1, 2, 0]])
    assert [tile["unfamiliar"] for tile in model.map(green)] == [True, True]


def test_folders_make_parts(tmp_path):
    for seed, name in enumerate(["train/x/a.svs", "train/b.svs", "test/a.svs"]):
        write_outlined(tmp_path / name, "TS", seed)
    assert {name: len(part) for name, part in read(tmp_path).parts.items()} == {
        "train": 4,
        "test": 2,
    }
    assert len(read(tmp_path / "test" / "a.svs").part("train")) == 2


def test_a_slide_is_forgotten_whole_by_its_file_or_its_receipts(base, slides, tmp_path):
    bare = shutil.copy(slides / "p1_b.tif", tmp_path / "renamed.tif")  # and with no outlines
    by_file = bicrcl.train(from_run=base, forget=bare)
    rows = (base.parent / "receipts.csv").read_text().splitlines()
    (tmp_path / "r.csv").write_text("\n".join(row for row in rows if ",p1_b.tif," in row))
    by_receipt = bicrcl.load(base).forget(tmp_path / "r.csv")
    assert by_file.tasks[0].forgotten == by_receipt.tasks[0].forgotten == len(places(PLAN))
    assert torch.allclose(statistics(by_file)[0].cross, statistics(by_receipt)[0].cross)
    with pytest.raises(BicrclError, match=r"renamed\.tif: no part of it was learnt"):
        by_file.forget(bare)
    assert not any(b"p1_b" in content for content in contents(base).values())


def test_corrected_outlines_replace_the_old_ones_in_one_call(base, slides, tmp_path):
    (folder := tmp_path / "mended").mkdir()
    shutil.copy(slides / "p1_a.svs", folder)
    write_outlines(folder / "p1_a.geojson", [outline("Necrosis", ring(0, 0, 2, 2))])
    with pytest.raises(BicrclError, match="learnt under another label"):
        bicrcl.train(folder, from_run=base)
    model = bicrcl.train(folder, from_run=base, forget=folder)
    assert (model.tasks[0].forgotten, model.tasks[1].images) == (len(places(PLAN)), {"Necrosis": 4})


def test_sites_add_classes_from_their_own_slides_and_merge(base, tmp_path):
    for site, plan in {"a": "NNNN NNNN", "b": "TTSS"}.items():
        bicrcl.train(write_outlined(tmp_path / f"{site}.svs", plan), tmp_path / site, from_run=base)
    merged = bicrcl.train(from_run=tmp_path / "a", merge=tmp_path / "b")
    assert merged.evaluate(write_outlined(tmp_path / "new.svs", "NTS SNT"))["accuracy"] == 100


def test_suspects_name_tiles_that_can_be_forgotten(base, slides, tmp_path):
    command("bicrcl-eval", base, slides, "--suspects", file := tmp_path / "suspects.csv")
    file.write_text("\n".join(file.read_text().splitlines()[:4]))
    assert bicrcl.load(base).forget(file).tasks[0].forgotten == 3


def test_tiled_images_with_a_table_of_labels_are_still_images(tmp_path):
    for name in "ab":
        write_slide(tmp_path / f"{name}.tif", painted("TTTTTTT " * 7), downsamples=(1,))
    with pytest.raises(BicrclError, match="no slide has outlines"):
        read(tmp_path)
    (tmp_path / "metadata.csv").write_text("file_name,label\na.tif,ant\nb.tif,bee\n")
    assert read(tmp_path).part("train").labels == ["ant", "bee"]


def test_ordinary_images_with_geojson_beside_them_are_still_images(tmp_path):
    write_classes(tmp_path, ["ant", "bee"], 2)
    Image.fromarray(np.zeros((20, 20, 3), np.uint8)).save(tmp_path / "ant" / "cells.tif")
    write_outlines(tmp_path / "ant" / "cells.geojson", [outline("nucleus", ring(0, 0, 1, 1))])
    assert read(tmp_path).part("train").classes == ["ant", "bee"]


@pytest.mark.parametrize(
    ("drawn", "options", "cause"),
    [
        (None, {}, r"no slide has outlines.*NAME\.geojson"),
        ([outline("A", ring(0, 0, 1, 1))], {"tile_microns": None}, "slides need --tile-microns"),
        ([outline("A", ring(0, 0, 1, 1))], {"tile_microns": 4}, "would be only 2 px"),
        ([outline(None, ring(0, 0, 1, 1))], {}, "no outline has a class"),
        ([outline("A", ring(0, 0, 0.5, 1))], {}, "no outline of A covers three quarters"),
        ([outline("A", ring(9, 9, 11, 11))], {}, "drawn on another image"),
    ],
)
def test_slides_that_give_no_tiles_are_refused_with_the_cause(tmp_path, drawn, options, cause):
    write_slide(tmp_path / "a.svs", painted(PLAN))
    if drawn:
        write_outlines(tmp_path / "a.geojson", drawn)
    with pytest.raises(BicrclError, match=cause):
        read(tmp_path, **options)
