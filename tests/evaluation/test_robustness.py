import json

import numpy as np
import pytest
from PIL import Image

import bicrcl
from bicrcl.evaluation.robustness import CHANGES
from support import CLASSES, command, picture


def test_a_change_scores_as_files_that_were_really_saved_so(bundle, data, files, tmp_path):
    model = bicrcl.load(bundle)
    result = model.evaluate(data, robustness=True)
    found = result["robustness"]
    assert [*found["changes"]] == [*CHANGES] and found["images"] == len(files)
    assert found["clean"]["balanced_accuracy"] == result["balanced_accuracy"]

    for file in (data / "test").rglob("*.png"):
        (tmp_path / file.parent.name).mkdir(exist_ok=True)
        Image.open(file).save(tmp_path / file.parent.name / f"{file.stem}.jpg", quality=75)
    saved = model.evaluate(tmp_path)["balanced_accuracy"]
    assert found["changes"]["JPEG 75"]["loss"] == pytest.approx(result["balanced_accuracy"] - saved)
    losses = [row["loss"] for row in found["changes"].values()]
    assert found["mean_loss"] == pytest.approx(np.mean(losses))
    assert min(row["same_labels"] for row in found["changes"].values()) < 100


def test_grey_images_have_no_stain_and_other_classes_no_score(bundle):
    images = [(picture(name, 0)[..., 0], name) for name in CLASSES]
    images.append((picture("ant", 1)[..., 0], "yak"))
    found = bicrcl.load(bundle).evaluate(images, robustness=True)["robustness"]
    assert found["images"] == len(CLASSES)
    assert CHANGES.keys() - found["changes"].keys() == {"another stain"}


def test_the_command_prints_a_table_and_the_report_draws_it(bundle, data, tmp_path):
    done = command(
        "bicrcl-eval", bundle, data, "--robustness", "--report", page := tmp_path / "r.html"
    )
    assert all(name in done.stdout and name in page.read_text() for name in CHANGES)
    assert 'aria-label="robustness"' in page.read_text() and "Mean loss" in done.stdout


def test_a_runs_own_report_has_it_for_a_sample_of_the_test_images(run):
    last = json.loads((run / "metrics.json").read_text())["tasks"][-1]["evaluation"]
    assert 0 < last["robustness"]["images"] < last["images"]
    assert "These images are a sample" in (run / "report.html").read_text()
