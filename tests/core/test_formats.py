"""Runs and bundles of every released format. The fixtures are never made again."""

import json
import shutil

import numpy as np
import pytest

import bicrcl
from bicrcl_export import export, releases
from support import CLASSES, ROOT, picture, probabilities, write_classes

pytestmark = pytest.mark.parametrize(
    "folder", sorted((ROOT / "tests" / "fixtures").glob("format*")), ids=lambda path: path.name
)


def test_they_give_the_answers_that_they_gave(folder):
    answers = json.loads((folder / "answers.json").read_text())
    expected = probabilities({"probabilities": row} for row in answers)
    run = bicrcl.load(folder / "run", device="cpu", backbone=folder / "backbone")
    for model in (run, bicrcl.load(folder / "bundle", device="cpu")):
        found = model.predict([picture(label, "fixture") for label in CLASSES])
        np.testing.assert_allclose(probabilities(found), expected, atol=1e-3)


def test_they_can_learn_and_be_updated(folder, tmp_path):
    new = write_classes(tmp_path / "new", ["gnu"], 12)
    model = bicrcl.train(new, from_run=folder / "run", backbone=folder / "backbone", device="cpu")
    bundle = shutil.copytree(folder / "bundle", tmp_path / "bundle")
    export(model, bundle, update=True)
    labels = ["gnu", *CLASSES[:4]]
    found = bicrcl.load(bundle).predict([picture(label, "fixture") for label in labels])
    assert [result["label"] for result in found] == labels
    assert releases.roll_back(bundle).number == 1
