"""Int8 is judged by what the run measured on real images."""

import shutil
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import bicrcl
from bicrcl.data.loading import pixel_batches
from bicrcl.data.sample import Sample
from bicrcl.learning.calibration import margins
from bicrcl.learning.int8_trial import margin_shifts
from bicrcl.learning.state import Calibration, RoundingNoise, RunState
from bicrcl.nn.int8 import FixedLinear, in_int8, integer_layers
from bicrcl.nn.ranges import class_row
from bicrcl.runtime.sessions import Session
from bicrcl.runtime.versions import Version
from bicrcl_export import export
from bicrcl_export.int8_plan import expected_same_labels, plan_int8
from support import ROOT, logit_error, some_pixels, write_classes


@pytest.fixture(scope="module")
def model(run):
    return bicrcl.load(run, device="cpu")


def test_one_backward_pass_tells_what_rounding_each_layer_does(model, files):
    network, ranges, learner = model.network, model.state.ranges, torch.tensor([[0]])
    pixels = torch.tensor(next(pixel_batches([[*map(Sample, files)]], model.image_size)))
    shifts, _ = margin_shifts(network, dict(integer_layers(network.encoder, ranges)), pixels)

    def logits(encoder):
        return network.heads(encoder(pixels, learner), learner)[0][:, 0]

    exact = logits(network.encoder)
    rows = {*map(class_row, shifts)} & shifts.keys()
    layers = shifts.keys() - rows
    assert len(rows) == 8
    for name, apart in product(sorted(layers), (set(), rows)):
        moved = logits(in_int8(network.encoder, ranges, layers - {name} | apart)) - exact
        first, second = moved.gather(1, exact.topk(2).indices).T
        expected = shifts[name] + (0 if apart else shifts.get(class_row(name), 0))
        assert (first - second - expected).norm() < 0.25 * expected.norm(), name


@torch.no_grad()
def test_a_class_token_rounded_apart_is_all_but_exact():
    torch.manual_seed(0)
    linear, tokens = torch.nn.Linear(64, 32), torch.randn(40, 9, 64)
    tokens[:, 0] = tokens[0, 0] + 0.02 * tokens[:, 1]
    every, own = (torch.stack([x.amin(0), x.amax(0), x.mean(0)]) for x in tokens.unbind(1)[1::-1])
    together, apart = (
        FixedLinear(linear, every, ranges)(tokens) - linear(tokens) for ranges in (None, own)
    )
    assert apart[:, 0].norm() < 0.05 * together[:, 0].norm()
    assert torch.equal(apart[:, 1:], together[:, 1:])


def test_the_expected_share_is_that_of_noisy_labels():
    """The run saw margins move by 3 x 0.01. Near a border they move a quarter further."""
    generator = torch.Generator().manual_seed(0)
    logits = torch.rand(200_000, 2, generator=generator)
    noise = torch.randn(logits.shape, generator=generator) * 0.0375 / 2**0.5
    same = 100 * float(((logits + noise).argmax(1) == logits.argmax(1)).float().mean())
    calibration = Calibration(margins=margins(logits))
    state = RunState(calibration=calibration, rounding=RoundingNoise({}, 3))
    assert expected_same_labels(state, 0.01**2) == pytest.approx(same, abs=0.1)


@given(st.integers(0, 999), st.floats(90, 99.9))
def test_a_plan_keeps_enough_labels_and_no_layer_stays_float_for_nothing(model, seed, wanted):
    names, random = list(model.state.rounding.variances), np.random.default_rng(seed)
    variances = dict(zip(names, random.lognormal(0, 2, len(names)), strict=True))
    calibration = Calibration(margins=torch.linspace(0.001, 1, 1000))
    state = RunState(calibration=calibration, rounding=RoundingNoise(variances, 0.011))
    plan = plan_int8(model.network, state, wanted)
    assert plan.same_labels >= wanted
    assert plan_int8(model.network, state, wanted - 1e-9, plan.spared) == plan
    if len(plan.float_layers) > 1:
        again = plan_int8(model.network, state, wanted, plan.spared[1:])
        assert 100 - again.same_labels <= 0.8 * (100 - wanted) + 1e-4
    for name in plan.spared:
        noise = variances[name] + variances.get(class_row(name), 0)
        assert expected_same_labels(state, plan.variance + noise) < wanted


def test_one_figure_for_all_class_rows_is_never_taken_to_be_lessened(model):
    layers = [name for name in model.state.rounding.variances if "class token" not in name]
    noise = RoundingNoise(dict.fromkeys(layers, 1e-12) | {"class token": 1}, 1)
    state = RunState(calibration=Calibration(margins=torch.ones(9)), rounding=noise)
    plan = plan_int8(model.network, state, 99)
    assert (plan.float_share, plan.same_labels) == (1, 100)
    assert "class token" not in noise.pooled(model.state.rounding, 0.1).variances


def test_a_large_projection_of_signs_is_worth_rounding_alone_if_its_noise_allows(model):
    noise = RoundingNoise(dict.fromkeys(model.state.rounding.variances, 1), 1)

    def objection(width, margin):
        network, calibration = model.network.copy(), Calibration(margins=torch.full([9], margin))
        network.heads.projection = torch.ones(width, width)
        plan = plan_int8(network, RunState(calibration=calibration, rounding=noise), 99)
        assert plan.float_share == 1
        return plan.objection()

    assert objection(1000, 0.1) is None
    assert objection(1000, 0.01) and objection(1, 0.1)


def test_only_the_noisy_layers_stay_float(run, files, tmp_path):
    model, noisy = bicrcl.load(run, device="cpu"), ["blocks.0.attn.qkv", "blocks.2.mlp.fc1"]
    rows = [class_row(f"blocks.1.{name}") for name in ("attn.proj", "attn.qkv", "mlp.fc2")]
    quiet = dict.fromkeys(model.state.rounding.variances, 1e-12)
    variances = quiet | dict.fromkeys(noisy + rows, 99)
    model.state.rounding = replace(model.state.rounding, variances=variances)
    for name in noisy:  # rounded, they would give nonsense
        model.state.ranges[name.removeprefix("blocks.")][2] = 3000
    made = export(model, tmp_path / "bundle", device="cpu", learners="both")
    assert (made["precision"], made["check"]["int8"]["float_layers"]) == ("int8", noisy)
    assert made["check"]["int8"]["class_rows"] == rows
    assert logit_error(model, bicrcl.load(tmp_path / "bundle"), files) < 0.05
    assert "work is in fp32" in (tmp_path / "bundle" / "MODEL_CARD.md").read_text()
    graph = Version.find(tmp_path / "bundle").graph("encoder")
    inputs = {"pixels": some_pixels(24), "learner": np.tile(np.int32([0]), (24, 1))}
    (alone,) = Session(graph, 2, split=True).run(inputs)
    np.testing.assert_array_equal(Session(graph, 2).run(inputs)[0], alone)


def test_a_run_with_no_measure_gets_fp32_until_it_has_one(tmp_path, caplog):
    old = shutil.copytree(ROOT / "tests" / "fixtures" / "format3", tmp_path / "old")
    model = bicrcl.load(old / "run", device="cpu", backbone=old / "backbone")
    assert export(model, tmp_path / "bundle", device="cpu")["precision"] == "fp32"
    assert "no measure of what int8 does" in caplog.text
    model.learn(write_classes(tmp_path / "new", ["gnu"], 12))
    assert export(model, tmp_path / "bundle", update=True)["precision"] == "int8"


def test_the_measure_is_pooled_over_tasks_and_saved(model, tmp_path):
    pooled = RoundingNoise({"a": 4}, 1).pooled(RoundingNoise({"a": 8}, 2), 0.25)
    assert pooled == RoundingNoise({"a": 5}, 2) == RoundingNoise().pooled(pooled, 0.1)
    assert pooled.pooled(RoundingNoise(), 0.5) == pooled
    model.save(tmp_path / "again", report=False)
    assert bicrcl.load(tmp_path / "again").state.rounding == model.state.rounding
    assert all(variance > 0 for variance in model.state.rounding.variances.values())
