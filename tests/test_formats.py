"""Runs and bundles of every released format. The fixtures are never made again."""

import json
import shutil

import numpy as np
import pytest
import torch

import bicrcl
from bicrcl.images import Decoding
from bicrcl.runtime.versions import Version
from bicrcl_export import update
from bicrcl_export.bundle import releases
from bicrcl_export.bundle.configs import entry_config, mend, parse, read_config, render
from support import (
    CLASSES,
    FINDINGS,
    ROOT,
    findings_picture,
    findings_table,
    picture,
    probabilities,
    statistics,
    write_classes,
)

FOLDERS = sorted((ROOT / "tests" / "fixtures").glob("format*"))


@pytest.fixture(params=FOLDERS, ids=lambda path: path.name)
def folder(request):
    return request.param


def test_they_give_the_answers_that_they_gave(folder):
    answers = json.loads((folder / "answers.json").read_text())
    expected = probabilities({"probabilities": row} for row in answers)
    run = bicrcl.load(folder / "run", device="cpu", backbone=folder / "backbone")
    for model in (run, bicrcl.load(folder / "bundle", device="cpu")):
        found = model.predict([picture(label, "fixture") for label in CLASSES])
        np.testing.assert_allclose(probabilities(found), expected, atol=1e-3)
        scores = folder / "unfamiliarity.json"  # format 1 has none
        flags = json.loads(scores.read_text()) if scores.exists() else np.nan
        given = np.array([result["unfamiliarity"] for result in found], float)
        np.testing.assert_allclose(given, flags, rtol=1e-2)


@pytest.mark.parametrize("folder", FOLDERS[4:], ids=lambda path: path.name)
def test_those_with_findings_give_their_answers_and_can_be_updated(folder, tmp_path):
    own = folder / "findings"
    answers = json.loads((own / "answers.json").read_text())
    run = bicrcl.load(own / "run", device="cpu", backbone=folder / "backbone")
    for model in (run, bicrcl.load(own / "bundle", device="cpu")):
        found = model.predict([findings_picture(FINDINGS[:n], "fixture") for n in range(5)])
        np.testing.assert_allclose(probabilities(found), probabilities(answers), atol=1e-3)
        assert [x["findings"] for x in found] == [x["findings"] for x in answers]
    header, first, *_ = (learnt := findings_table(tmp_path, count=40)).read_text().splitlines()
    learnt.write_text(f"{header}\n{first}\n")
    bundle = shutil.copytree(own / "bundle", tmp_path / "bundle")
    places = {"run": own / "run", "backbone": folder / "backbone", "work": tmp_path / "work"}
    new, reference = (findings_table(tmp_path, count=40, key=key) for key in ("new", "reference"))
    done = update(bundle, new, forget=learnt, reference=reference, **places)
    assert done["live"] and done["forgot"] == 1 and sorted(done["learnt"]) == FINDINGS


def test_their_configs_can_be_written_again(folder):
    version = Version.find(folder / "bundle")
    description = version.manifest
    for step in description.steps:
        stored = read_config(version.folder(step) / "config.pbtxt")
        mend(stored, step, version, description)
        assert stored == parse(render(step, version, description))
    stored = read_config(entry_config(version, "image"))
    mend(stored, "image", version, description)
    assert stored == parse(render("image", version, description))


def test_they_keep_their_pixels(folder):
    run = bicrcl.load(folder / "run", device="cpu", backbone=folder / "backbone")
    expected = "pillow" if folder.name in ("format1", "format2") else "simd"
    decoding = Decoding(expected) if folder.name < "format5" else Decoding("simd", 32, None, False)
    assert run.decoding == bicrcl.load(folder / "bundle").decoding == decoding


def test_their_sums_have_the_weights_of_a_new_run(folder, train, tmp_path, any_settings):
    old = bicrcl.load(folder / "run", device="cpu", backbone=folder / "backbone")
    weighting = {key: getattr(old.config, key) for key in ("balance_classes", "symmetry", "folds")}
    data = write_classes(tmp_path, CLASSES[:4], 12)
    new = train(data, tasks=2, class_order=old.classes, **weighting)
    found, expected = (statistics(m.relabel({"ant": "cat"}))[0] for m in (old, new))
    folds = torch.eye(2) if old.config.folds == "rank" else torch.ones(1, 2)  # keys have changed
    for ours, theirs in ((found.mass, expected.mass), (found.total, expected.total)):
        np.testing.assert_allclose(folds.double() @ ours, folds.double() @ theirs)


def test_they_can_learn_and_be_updated(folder, tmp_path):
    new = write_classes(tmp_path / "new", ["gnu"], 12)
    bundle = shutil.copytree(folder / "bundle", tmp_path / "bundle")
    places = {"run": folder / "run", "backbone": folder / "backbone", "work": tmp_path / "work"}
    reference = write_classes(tmp_path / "reference", CLASSES[:4], 4, "reference")
    assert update(bundle, new, reference=reference, **places)["live"]
    labels = ["gnu", *CLASSES[:4]]
    found = bicrcl.load(bundle).predict([picture(label, "fixture") for label in labels])
    assert [result["label"] for result in found] == labels
    assert all(result["unfamiliarity"] > 0 for result in found)
    assert releases.rollback(bundle) == 1
    assert "version 1" in (bundle / "MODEL_CARD.md").read_text()


def test_they_do_not_resume_with_some_of_their_classes(folder, tmp_path):
    run = shutil.copytree(folder / "run", tmp_path / "run")
    options = {"resume": True, "backbone": folder / "backbone"}
    with pytest.raises(bicrcl.BicrclError, match=r"other images|does not record the call"):
        bicrcl.train(write_classes(tmp_path / "data", ["ant", "cat"], 12), run, **options)


def test_those_with_a_ledger_still_know_their_images(folder, tmp_path):
    options = {"from_run": folder / "run", "backbone": folder / "backbone", "device": "cpu"}
    options["forget"] = write_classes(tmp_path, ["dog"], 12)
    if folder.name in ("format1", "format2"):
        with pytest.raises(bicrcl.BicrclError, match="did not record"):
            bicrcl.train(None, **options)
    else:
        assert sorted(bicrcl.train(None, **options).classes) == ["ant", "bee", "cat"]
