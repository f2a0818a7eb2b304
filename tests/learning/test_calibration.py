"""`unfamiliar` and `confidence`, on features drawn from known distributions and on images."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import bicrcl
from bicrcl.config import Config
from bicrcl.data.imageset import ImageSet
from bicrcl.history.records import TaskRecord, image_counts
from bicrcl.learning.calibration import calibrate, fit_temperature
from bicrcl.learning.distributed import DistributedContext
from bicrcl.learning.ridge import fit_heads
from bicrcl.learning.rows import Rows, RowTable, plan_entries, round_rows
from bicrcl.learning.state import RunState
from bicrcl.learning.statistics import packed
from bicrcl.metrics.classification import calibration_error, reliability
from bicrcl.nn.backbone import load_backbone
from bicrcl.nn.gram import DenseGram, FactoredGram
from bicrcl.nn.heads import AnalyticHeads
from bicrcl.nn.network import Network
from bicrcl.nn.out_of_distribution import Familiarity
from support import CLASSES, SIZE, mixed_pixels, picture, some_pixels, write_classes

seeds = st.integers(0, 2**31)


@given(seeds, st.floats(0.1, 10))
def test_the_summary_gives_the_leverage_when_the_rest_of_the_spectrum_is_flat(seed, ridge):
    generator = torch.Generator().manual_seed(seed)
    strong = 100 * torch.randn(5, 20, generator=generator).double()
    gram = strong.T @ strong + 3 * torch.eye(20)
    hidden = torch.randn(30, 20, generator=generator)
    familiarity = Familiarity(20)
    familiarity.summarise(DenseGram(gram), ridge, images=1000)
    familiarity.set_typical(FactoredGram(hidden.double()), 30)
    exact = ((hidden @ torch.linalg.inv(gram + ridge * torch.eye(20)).float()) * hidden).sum(1)
    found = familiarity.leverage(hidden)[:, 0]
    torch.testing.assert_close(found, exact / exact.mean(), rtol=1e-3, atol=0)


def test_the_summary_has_far_fewer_directions_than_there_were_images():
    hidden = torch.randn(30, 400, generator=torch.Generator().manual_seed(0)).double()
    familiarity = Familiarity(400)
    familiarity.summarise(FactoredGram(hidden), 1.0, images=30)
    assert torch.linalg.matrix_rank(familiarity.basis) == 3


@given(seeds, st.floats(0.05, 2))
def test_the_temperature_that_made_the_labels_is_found(seed, temperature):
    generator = torch.Generator().manual_seed(seed)
    logits = 2 * temperature * torch.randn(5000, 4, generator=generator)
    targets = torch.multinomial((logits / temperature).softmax(1), 1, generator=generator)[:, 0]
    found = fit_temperature(logits, targets, torch.ones(5000), 5000)
    assert found == pytest.approx(temperature, rel=0.1)


def test_a_few_images_without_a_mistake_do_not_make_it_certain():
    temperature = fit_temperature(torch.eye(2), torch.arange(2), torch.ones(2), real_images=8)
    assert (torch.eye(2) / temperature).softmax(1).max() == pytest.approx(0.95, abs=1e-3)


@pytest.mark.parametrize("balanced", [False, True, "means"])
def test_old_classes_stay_calibrated_with_no_old_image(backbone, balanced):
    generator = torch.Generator().manual_seed(0)
    centres = 0.5 * torch.randn(8, 32, generator=generator)

    def draw(classes, count):
        targets = torch.tensor(classes).repeat(count)
        noise = torch.randn(len(targets), 32, generator=generator)
        return (centres[targets] + noise)[:, None], targets

    config = Config(projection=64, direct_features=True, balance_classes=balanced)
    network, state = Network(load_backbone(str(backbone)), config), RunState()
    network.heads = heads = AnalyticHeads(32, 32, config, generator)
    fusion = network.fusion
    for task in ([0, 1], [2, 3], [4], [5, 6, 7]):
        features, targets = draw(task, 1000)
        state.tasks.append(TaskRecord([*map(str, task)], {str(c): 1000 for c in task}))
        images = ImageSet.of_files([""] * len(targets), list(map(str, targets.tolist())))
        counts, alone = image_counts(state.tasks), DistributedContext()
        rows = Rows.of(plan_entries(images, counts, config))
        fit = fit_heads(RowTable(heads, rows, round_rows(features)), state, config, alone, False)
        heads.weights, state.tasks[-1].ridge = fit.weights, fit.ridges
        state.statistics = packed(fit.kept)
        calibrate(network, state, fit.conservative, fit.trial, fit.held_out)
        features, targets = draw(range(len(counts)), 1000)
        logits, unfamiliarity = heads(features, torch.tensor([[0]]))
        confidence, labels = fusion(logits)[0].max(1)
        assert torch.equal(labels, logits[:, 0].argmax(1))
        assert 0.02 < (unfamiliarity > 1).float().mean() < 0.08
        assert (
            calibration_error(reliability(confidence.numpy(), (labels == targets).numpy())) < 0.05
        )
    assert (heads(4 * features, torch.tensor([[0]]))[1] > 1).all()  # with high logits, too


def test_a_class_is_unfamiliar_until_it_is_learnt(train, tmp_path):
    model = train(write_classes(tmp_path / "known", CLASSES[:4], 60), tasks=2, epochs=0)

    def flagged(labels):
        results = model.predict([picture(label, n) for label in labels for n in range(40)])
        assert all(r["unfamiliar"] is (r["unfamiliarity"] > 1) for r in results)
        return np.mean([r["unfamiliar"] for r in results])

    assert flagged(CLASSES[:4]) < 0.12 and flagged(["eel"]) > 0.8
    assert model.predict(np.zeros((SIZE, SIZE, 3), np.uint8))[0]["unfamiliar"]
    model.learn(write_classes(tmp_path / "new", ["eel"], 60))
    assert flagged(CLASSES[:5]) < 0.12


def test_one_image_a_class_sets_no_threshold(train, tmp_path):
    (result,) = train(write_classes(tmp_path, CLASSES[:2], 1)).predict(picture("ant", 0))
    assert (result["unfamiliar"], result["unfamiliarity"]) == (None, None)


def test_a_bundle_flags_as_its_run_does_whatever_the_batch(paper_run, paper_bundle):
    pixels = np.concatenate(
        [mixed_pixels(10), np.zeros((1, SIZE, SIZE, 3), np.uint8), some_pixels(1)]
    )
    expected = bicrcl.load(paper_run, device="cpu").scores(pixels).unfamiliarity
    assert expected.min() < 1 < expected.max()
    for size in (1, 12):
        found = bicrcl.load(paper_bundle, device="cpu").predict(pixels, size)
        np.testing.assert_allclose([r["unfamiliarity"] for r in found], expected, rtol=1e-3)
