"""A model of several findings, in each precision and under each check."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import bicrcl
from bicrcl.data.loading import pixel_batches
from bicrcl.data.sample import Sample
from bicrcl.data.targets import UNKNOWN
from bicrcl.decisions.scores import Scores
from bicrcl.learning.int8_trial import margin_shifts
from bicrcl.nn.int8 import in_int8, integer_layers
from bicrcl.nn.ranges import class_row
from bicrcl_export import export
from bicrcl_export.verify import _of_findings, losses


@pytest.fixture(scope="module")
def model(findings_run):
    return bicrcl.load(findings_run, device="cpu")


@pytest.fixture(scope="module")
def pixels(model, findings):
    files = [Sample(str(file)) for file in sorted(findings.glob("*.png"))]
    return next(pixel_batches([files], model.image_size, model.decoding))


@pytest.mark.parametrize(("precision", "limit"), [("fp32", 1e-4), ("fp16", 0.01), ("int8", 0.1)])
def test_a_bundle_keeps_the_runs_findings(model, findings, pixels, precision, limit, tmp_path):
    asked = {"precision": precision, "check": findings / "test.csv", "max_drop": 3}
    checked = export(model, tmp_path / "bundle", learners="both", **asked)["check"]["data"]
    assert checked["bundle_auroc"] == pytest.approx(checked["run_auroc"], abs=0.02)
    assert [*checked["per_class"]] == model.classes
    ours, runs = bicrcl.load(tmp_path / "bundle", device="cpu").scores(pixels), model.scores(pixels)
    assert ours.thresholds == runs.thresholds
    np.testing.assert_allclose(ours.logits, runs.logits, atol=limit)
    assert (ours.answered == runs.answered).mean() >= 0.98


def test_the_measured_noise_is_that_of_every_findings_logit(model, pixels):
    network, ranges, name = model.network, model.state.ranges, "blocks.0.mlp.fc1"
    pixels, learner = torch.tensor(pixels), torch.tensor([[0]])
    shifts, _ = margin_shifts(network, dict(integer_layers(network.encoder, ranges)), pixels)
    rounded = in_int8(network.encoder, ranges, shifts.keys() - {name} | {class_row(name)})
    exact, found = (
        network.heads(encoder(pixels, learner), learner)[0]
        for encoder in (network.encoder, rounded)
    )
    assert 0.7 < shifts[name].square().mean() / (found - exact).square().mean() < 1.4


def test_a_check_sees_a_lost_order_and_a_shift_but_no_unknown_label():
    truth = np.tile([[0], [1]], (20, 2))
    truth[:10, 1] = UNKNOWN
    right = np.where(truth == 1, 0.6, 0.4)

    def problems(probabilities):
        blank = Scores.empty(2, [0.5, 0.5])
        sides = {"run": right, "bundle": probabilities}
        sides = {side: replace(blank, probabilities=found) for side, found in sides.items()}
        return losses(_of_findings(sides, truth, ["a", "b"]), 0.5)

    assert problems(np.where(truth == UNKNOWN, 0.9, right)) == []
    assert problems(right + 0.2) == ["balanced accuracy falls from 100.00 to 50.00"]
    assert problems(right * [1, 0])[1:] == [
        "mean AUROC falls from 100.00 to 75.00",
        "the AUROC of b falls from 100.00 to 50.00",
    ]
