"""Thresholds, groups, drift and heat maps."""

import csv
import io
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import bicrcl
import bicrcl_export
from bicrcl.decisions.groups import pool
from bicrcl.decisions.screening import Aggregate, positive_classes
from bicrcl.evaluation.screening import threshold_for
from bicrcl.runtime.versions import Version
from support import (
    CLASSES,
    SIZE,
    assert_configs_fit,
    command,
    json_lines,
    picture,
    write_classes,
)

SCREEN = ["--positive", "ant,bee"]


@given(st.lists(st.tuples(st.floats(0, 1, width=32), st.booleans())), st.floats(2, 100))
def test_a_threshold_reaches_the_sensitivity_and_refers_no_more_than_it_must(cases, wanted):
    risks, positive = map(np.array, zip(*cases, (0.5, True), (0.25, False), strict=True))
    referred = risks >= threshold_for(risks, positive, wanted)
    stricter = risks > risks[referred].min()
    assert 100 * stricter[positive].mean() < wanted <= 100 * referred[positive].mean() + 1e-6


def test_a_positive_class_may_have_a_comma_in_its_name():
    classes = ["normal", "carcinoma, NOS", "HSIL"]
    assert positive_classes("HSIL, carcinoma, NOS", classes) == classes[1:]


def test_a_threshold_goes_from_eval_through_export_to_predict(run, data, files, tmp_path):
    done = command("bicrcl-eval", run, data, *SCREEN, "--sensitivity", 80, "--json")
    found = json_lines(done)[0]["screening"]
    assert found["optimistic"] and found["sensitivity"] == 87.5
    flags = ["--out", bundle := tmp_path / "b", "--precision", "fp32"]
    command("bicrcl-export", run, *flags, *SCREEN, "--threshold", found["threshold"])
    assert_configs_fit(Version.find(bundle))
    results = json_lines(command("bicrcl-predict", bundle, *files, "--json"))
    for result in results:
        risk = result["probabilities"]["ant"] + result["probabilities"]["bee"]
        assert result["refer"] == (risk >= found["threshold"] or result["unfamiliar"])
    assert sum(result["refer"] for result in results[:8]) == 7
    rows = csv.DictReader(io.StringIO(command("bicrcl-predict", bundle, *files, "--csv").stdout))
    assert [row["refer"] == "true" for row in rows] == [result["refer"] for result in results]
    again = bicrcl.load(bundle).evaluate(data)["screening"]
    assert not again["optimistic"] and again["specificity"] == found["specificity"]

    update = ["bicrcl-export", run, *flags, "--update", "--stage"]
    assert "--no-threshold" in command(*update, status=2).stderr
    command(*update, *SCREEN, "--threshold", 1)
    command(*update, "--no-threshold")
    for version, cause in ((2, "sensitivity of `refer` fell"), (3, "the new one has none")):
        done = command("bicrcl-eval", f"{bundle}@{version}", data, "--against", bundle, status=1)
        assert cause in done.stderr
    command("bicrcl-eval", bundle, data, "--against", bundle)


def test_each_aggregate():
    each, classes = np.array([[0.9, 0.1], [0.8, 0.2], [0.3, 0.7], [0.6, 0.4]]), ["well", "ill"]
    for text, risk, drivers in [
        ("mean", 0.35, [2, 3, 1]),
        ("max", 0.7, [2]),
        ("top-2", 0.55, [2, 3]),
    ]:
        pooled, rows = pool(classes, ["ill"], Aggregate.parse(text), each)
        assert (pooled[1], rows) == (pytest.approx(risk), drivers)
    pooled, rows = pool(classes, [], Aggregate.parse("max"), each)
    assert (pooled.tolist(), rows) == (pytest.approx([0.9 / 1.6, 0.7 / 1.6]), [0])


def test_a_group_gets_one_answer_and_counts_once(paper_run, paper_bundle, tmp_path):
    for patient, label in enumerate(CLASSES):
        write_classes(tmp_path, [label], 3, f"p{patient}_")
    shutil.move(odd := tmp_path / "ant" / "p0_000.png", odd := odd.with_name("p2_009.png"))
    by = ["--group-by", r"(p\d)_", "--json"]
    answers = json_lines(command("bicrcl-predict", paper_bundle, tmp_path, *by))
    assert {a["group"]: a["label"] for a in answers} == {f"p{n}": c for n, c in enumerate(CLASSES)}
    by += ["--aggregate", "max", "--positive", "ant", "--threshold", 0.5]
    answers = json_lines(command("bicrcl-predict", paper_bundle, tmp_path, *by))
    referred = {a["group"]: a["drivers"] for a in answers if a["refer"]}
    assert list(referred) == ["p0", "p2"] and referred["p2"] == [str(odd)]
    (result,) = json_lines(
        command(
            "bicrcl-eval", paper_run, tmp_path, *by, "--against", paper_bundle, "--allow-missing"
        )
    )
    assert (result["groups"], result["images"], result["screening"]["positives"]) == (6, 18, 2)
    assert result["screening"]["sensitivity_interval"] == pytest.approx([34.24, 100], abs=0.01)
    assert result["against"]["per_class"]["ant"]["images"] == 2


def test_a_group_is_marked_if_most_of_its_images_are_unfamiliar(bundle, tmp_path):
    for patient, strange in (("p1", 1), ("p2", 2)):
        for number in range(3):
            red, usual = Image.new("RGB", (9, 9), "red"), Image.fromarray(picture("ant", number))
            (red if number < strange else usual).save(tmp_path / f"{patient}_{number}.png")
    lines = command("bicrcl-predict", bundle, tmp_path, "--group-by", r"(p\d)_").stdout.splitlines()
    assert ["unfamiliar" in line.split("\t") for line in lines] == [False, True]


def test_a_summary_warns_of_a_tint_but_not_of_another_mix(train, tmp_path):
    train(write_classes(tmp_path / "train", CLASSES, 30), tmp_path / "run", epochs=0)
    bicrcl_export.export(tmp_path / "run", tmp_path / "bundle", precision="int8", same_labels=0)
    write_classes(tmp_path / "one-class", ["cat"], 40, "new")
    (tmp_path / "tinted").mkdir()
    for n, label in enumerate(CLASSES * 7):
        tinted = picture(label, n) * [1, 0.8, 1]
        Image.fromarray(tinted.astype(np.uint8)).save(tmp_path / "tinted" / f"{n}.png")
    for model in ("run", "bundle"):
        calm, shifted = (
            command("bicrcl-predict", model, folder, "--summary", "--json", cwd=tmp_path)
            for folder in ("one-class", "tinted")
        )
        assert json_lines(calm)[0]["labels"]["cat"] == 100 and "drift" not in calm.stderr
        assert json_lines(shifted)[0]["drift"] and "in a way that they share" in shifted.stderr
    assert (
        "% in training"
        in command("bicrcl-predict", model, "tinted", "--summary", cwd=tmp_path).stdout
    )


def test_a_heat_map_finds_the_only_part_that_tells_the_classes_apart(train):
    def marked(label, key):
        image = np.random.default_rng(key).integers(110, 140, (SIZE, SIZE, 3), np.uint8)
        image[4:12, 20:28] = {"red": (255, 0, 0), "blue": (0, 0, 255)}[label]
        return image

    model = train([(marked(c, n), c) for n, c in enumerate(["red", "blue"] * 20)], epochs=0)
    for label in model.classes:
        (heat,) = model.explain(marked(label, 99))
        row, column = np.unravel_index(heat.argmax(), heat.shape)
        assert 4 <= row < 12 and 20 <= column < 28


def test_each_image_gets_a_map_of_its_own(bundle, files, tmp_path):
    same_name = [files[0], files[4]]
    done = command("bicrcl-predict", bundle, *same_name, "--explain", tmp_path / "maps", "--json")
    maps = [Image.open(result["explanation"]) for result in json_lines(done)]
    assert len(list((tmp_path / "maps").iterdir())) == 2
    assert maps[0].size == (224, 187) and maps[0].tobytes() != maps[1].tobytes()
