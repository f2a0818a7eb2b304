"""Algorithm 1, on a tiny ViT."""

import copy
import json
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy, normalize

import bicrcl
from bicrcl.data import loading
from bicrcl.data.datasets import read_dataset
from bicrcl.evaluation.scoring import evaluate
from bicrcl.images import decode
from bicrcl.learning import algorithm
from bicrcl.learning.rows import hidden_of, round_rows
from bicrcl.learning.state import Context
from bicrcl.nn.adapters import CONSERVATIVE, RADICAL, consolidate
from bicrcl.nn.compute import Compute
from bicrcl.nn.fusion import symmetric_kl
from bicrcl_bench.accuracy.baselines.variants import authors_loss
from support import CLASSES, contents, probabilities, some_pixels, statistics, write_classes

PRESETS = ["paper", "default"]


def features(model, images, learner):
    batches = model.extractor.features(images.samples, [learner], "")
    return torch.cat(list(batches))[:, 0]


def as_summed(model, phi):
    heads = model.network.heads
    return hidden_of(heads, round_rows(heads.standardise(phi)))


def adapter(model, learner):
    return torch.cat([matrix.flatten() for matrix in model.network.encoder.adapter(learner)])


def test_eq_2():
    conservative, radical = [torch.tensor([1.0, -2.0])], [torch.tensor([101.0, 98.0])]
    consolidate(conservative, radical, 0.99)
    assert conservative[0].tolist() == pytest.approx([2, -1])
    assert radical[0].tolist() == [101, 98]


@pytest.mark.parametrize("preset", PRESETS)
def test_heads_learnt_task_by_task_equal_ridge_on_all_the_data(train, data, preset, monkeypatch):
    for module in ("algorithm", "ridge"):
        monkeypatch.setattr(f"bicrcl.learning.{module}.CHUNK", 8)
    model = train(data, tasks=3, preset=preset, epochs=0, symmetry="none", changed_views=0)
    images = read_dataset(data).part("train")
    h = as_summed(model, features(model, images, CONSERVATIVE))
    y = torch.eye(6).double()[images.targets(model.classes)]
    beta = model.tasks[-1].ridge[0]
    expected = torch.linalg.solve(h.T @ h + beta * torch.eye(h.shape[1]), h.T @ y)
    for head in model.network.heads.weights:
        torch.testing.assert_close(h @ head.double(), h @ expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("mode", ["own", "shared", "transferred"])
def test_which_features_each_head_is_solved_from(train, tmp_path, mode, any_settings):
    folders = [write_classes(tmp_path / str(t), CLASSES[2 * t : 2 * t + 2], 6) for t in range(3)]
    options = {"preset": "paper", "radical_statistics": mode, "ridge": 50, "learning_rate": 0.1}
    seen = []
    for t, folder in enumerate(folders):
        model = model.learn(folder) if t else train(folder, **options)  # noqa: F821
        images = read_dataset(folder).part("train")
        y = torch.eye(6)[images.targets(model.classes)]
        conservative, radical = (features(model, images, learner) for learner in (0, 1))
        if mode == "transferred":
            radical = radical - (radical - conservative).mean(0)
        seen.append([(as_summed(model, phi), y) for phi in (conservative, radical)])
    (c1, _), (c2, r2), (c3, r3) = seen
    rows = {
        "own": ([c1, c2, c3], [c1, r2, r3]),
        "shared": ([c1, c2, r2, c3, r3],) * 2,
        "transferred": ([c1, c2, c3], [c1, c2, r3]),
    }
    for head, parts in zip(model.network.heads.weights, rows[mode], strict=True):
        h, y = (torch.cat(column).double() for column in zip(*parts, strict=True))
        expected = torch.linalg.solve(h.T @ h + 50 * torch.eye(96), h.T @ y)
        torch.testing.assert_close(head.double(), expected, atol=1e-5, rtol=0)


def test_a_constant_drift_of_the_radical_learner_is_undone(train, data):
    heads = train(data, tasks=2).network.heads
    assert heads.drift.any()
    heads.weights[RADICAL] = heads.weights[CONSERVATIVE]
    phi = heads.centre + heads.spread * torch.randn(4, len(heads.drift))
    logits, _ = heads(torch.stack([phi, phi + heads.drift], 1), torch.tensor([[0, 1]]))
    torch.testing.assert_close(logits[:, 0], logits[:, 1], atol=1e-4, rtol=0)


def test_a_task_moves_the_features_no_further_than_the_limit(train, tmp_path):
    first = write_classes(tmp_path / "1", CLASSES[:2], 6)
    images = read_dataset(write_classes(tmp_path / "2", CLASSES[2:4], 6)).part("train")
    moved, encoder = {}, {"depth": 3, "adapted_blocks": 2, "colour_detail": 1, "changed_views": 0}
    for limit in ("none", 0.01):
        model = train(first, first_epochs=0, learning_rate=1.5, max_drift=limit, **encoder)
        before = features(model, images, RADICAL)
        after = features(model.learn(tmp_path / "2"), images, RADICAL)
        moved[limit] = ((after - before) / model.network.heads.spread).square().mean().sqrt()
    assert 0.002 < moved[0.01] <= 0.01 < moved["none"] / 4


def test_a_token_that_varies_little_is_standardised_like_the_rest(train, data):
    heads = train(data, epochs=0, depth=3).network.heads
    phi = torch.randn(50, 32).repeat(1, len(heads.centre) // 32)
    phi[:, :32] /= 100
    heads.fit_standardiser(phi)
    torch.testing.assert_close(*heads.standardise(phi)[:, :64].split(32, 1), atol=1e-3, rtol=0)


def test_the_backbone_never_changes(train, data, backbone):
    model = train(data, tasks=2, preset="paper")
    original = load_file(backbone / "model.safetensors").values()
    weights = list(model.network.encoder.backbone_parameters())
    assert len(weights) == len(original) - 2  # all but the classifier's
    assert all(any(torch.equal(weight, tensor) for tensor in original) for weight in weights)
    assert all(one.up[RADICAL].any() for one in model.network.encoder.adapters.values())


def test_forward_transfer_then_one_consolidation(train, tmp_path, monkeypatch):
    model = train(write_classes(tmp_path / "1", CLASSES[:2], 6), preset="paper")
    assert model.network.distinct_learners() == [CONSERVATIVE]
    model.learn(write_classes(tmp_path / "2", CLASSES[2:4], 6))
    before, starts, descend = adapter(model, CONSERVATIVE), [], algorithm.SgdTrainer
    assert not torch.equal(adapter(model, RADICAL), before)

    def watched(*arguments):
        starts.append(torch.cat([matrix.flatten() for matrix in arguments[1][:-2]]))
        return descend(*arguments)

    monkeypatch.setattr(algorithm, "SgdTrainer", watched)
    model.learn(write_classes(tmp_path / "3", CLASSES[4:], 6))
    assert torch.equal(starts[0], before)
    expected = 0.99 * before + 0.01 * adapter(model, RADICAL)
    torch.testing.assert_close(adapter(model, CONSERVATIVE), expected, atol=1e-7, rtol=0)


@pytest.mark.parametrize("cross_loss", ["paper", "authors"])
def test_eq_5(paper_run, cross_loss):
    model = bicrcl.load(paper_run, device="cpu")
    network, context = (
        model.network,
        Context(model.config, model.extractor),
    )
    pixels, targets = torch.tensor(some_pixels(4)), torch.tensor([0, 5, 2, 2])
    phi = network.encoder(pixels, torch.tensor([[0, 1]]))

    def loss(head, learner):
        cosines = torch.cosine_similarity(phi[:, learner, None], head.weight, dim=-1)
        return cross_entropy(head.scale * cosines, targets)

    eq_4 = (network.radical_head, 0) if cross_loss == "paper" else (network.conservative_head, 1)
    eq_5 = algorithm.radical_loss if cross_loss == "paper" else authors_loss
    found = eq_5(network, context, network.encoder.trunk(pixels), targets)
    torch.testing.assert_close(found, loss(network.radical_head, 1) + loss(*eq_4))


def test_new_rows_are_imprinted_from_mean_features(train, data):
    model = train(data, tasks=2, preset="paper", learning_rate=1e-9)
    images = read_dataset(data).part("train")
    means = torch.stack([features(model, images.of([c]), RADICAL).mean(0) for c in model.classes])
    torch.testing.assert_close(model.network.radical_head.weight.data, normalize(means))


def test_training_lowers_the_loss(train, data):
    for task in train(data, tasks=2, preset="paper", epochs=8, augment=False).tasks:
        assert task.losses[-1] < 0.8 * task.losses[0]


@pytest.mark.parametrize(
    ("preset", "expected"),
    [
        ("paper", [0.84653, 0.84321, 2.35999, 2.2601]),
        ("default", [0.011355, 0.010956, 0.10244, 0.097845]),
    ],
)
def test_known_good_losses(train, data, preset, expected):
    tasks = train(
        data, tasks=2, preset=preset, resize="pillow", colour_detail=1, changed_views=0
    ).tasks
    assert [loss for task in tasks for loss in task.losses] == pytest.approx(expected, rel=1e-3)


def test_a_batch_in_several_passes_takes_the_same_step(train, data, monkeypatch):
    adapters = []
    for size in (5, 64):
        monkeypatch.setattr(Compute, "batch_size", size)
        adapters.append(adapter(train(data, tasks=2, preset="paper", augment=False), RADICAL))
    torch.testing.assert_close(*adapters, atol=1e-5, rtol=0)


def test_kept_trunks_change_nothing(train, data, files, monkeypatch):
    expected = probabilities(train(data, tasks=2).predict(files))
    monkeypatch.setattr("bicrcl.learning.features.KEPT_BYTES", 30_000)
    np.testing.assert_allclose(
        probabilities(train(data, tasks=2).predict(files)), expected, atol=1e-3
    )


def test_the_threshold_comes_from_images_that_the_heads_did_not_see(train, tmp_path):
    model = train(
        write_classes(tmp_path / "1", CLASSES[:2], 10), preset="paper", ridge=10, folds="rank"
    )
    model.learn(write_classes(tmp_path / "2", CLASSES[2:4], 10))
    network, images = model.network, read_dataset(tmp_path / "2").part("train")
    images = images.shuffled(np.random.RandomState([1993, 2]))
    held_out = images.take(np.flatnonzero(images.ranks() % 5 == 1))
    logits = [
        as_summed(model, features(model, held_out, i)) @ sums.trial_head(10)
        for i, sums in enumerate(statistics(model))
    ]
    kl = symmetric_kl(*logits, 0.1).numpy()
    assert network.fusion.threshold.item() == pytest.approx(kl.mean() + 0.5 * kl.std(), rel=0.01)


@pytest.mark.parametrize("preset", PRESETS)
def test_from_equals_the_same_tasks_in_one_run(train, data, tmp_path, preset):
    train(
        data / "train", tmp_path / "whole", preset=preset, task_sizes=[3, 1, 2], class_order=CLASSES
    )
    previous = None
    for t, classes in enumerate([CLASSES[:3], CLASSES[3:4], CLASSES[4:]]):
        folder, out = write_classes(tmp_path / f"data{t}", classes, 12), tmp_path / f"run{t}"
        if previous is None:
            train(folder, out, preset=preset, class_order=classes)
        else:
            before = contents(previous)
            bicrcl.train(folder, out, from_run=previous, class_order=classes, device="cpu")
            assert contents(previous) == before
        previous = out
    found, expected = contents(previous), contents(tmp_path / "whole")
    for files in (found, expected):  # all but the record of the call that made each
        manifest = json.loads(files[Path("run.json")])
        files[Path("run.json")] = manifest | dict.fromkeys(["job", "checksum", "sha256"])
    found = {k: v for k, v in found.items() if not k.match("increment*")}  # for a merge only
    assert found == expected


def test_another_seed_gives_another_run(train, data):
    first, second = (train(data, class_order=CLASSES, seed=seed) for seed in (1, 2))
    assert not torch.equal(adapter(first, RADICAL), adapter(second, RADICAL))


@pytest.mark.parametrize("preset", PRESETS)
def test_a_later_task_may_mix_known_and_new_classes(train, tmp_path, preset, caplog):
    model = train(write_classes(tmp_path / "1", ["dog", "cat"], 8), preset=preset)
    known = copy.copy(model.classes)
    with caplog.at_level("INFO", "bicrcl"):
        model.learn(write_classes(tmp_path / "2", ["ant", "cat"], 8, "more"))
    assert "New: ant. Known: cat." in caplog.text
    model.learn(write_classes(tmp_path / "3", ["dog"], 3, "more"))
    assert model.classes == [*known, "ant"]
    test = write_classes(tmp_path / "test", model.classes, 30, "test")
    result = evaluate(model, read_dataset(test).part("test"), test).summary()
    assert min(scores["sensitivity"] for scores in result["per_class"].values()) > 80


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("first_epochs", [0, 1])
def test_one_image_of_one_class_at_a_time(train, tmp_path, preset, first_epochs):
    folder = write_classes(tmp_path, CLASSES[:3], 1)
    model = train(folder, tasks=3, preset=preset, first_epochs=first_epochs)
    assert np.isfinite(probabilities(model.predict(sorted(folder.rglob("*.png"))))).all()


def test_divergence_stops_with_advice(train, data, tmp_path):
    with pytest.raises(bicrcl.BicrclError, match="lower learning_rate"):
        train(data, tmp_path / "run", preset="paper", learning_rate=1e18)
    assert not list(tmp_path.iterdir())


def test_bf16_learns_too(train, data):
    assert train(data, tasks=2, precision="bf16").metrics["acc_last"] > 90


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_a_run_from_a_gpu_opens_on_a_cpu(train, data, files, tmp_path, precision):
    model = train(data, tmp_path / "run", tasks=2, device="cuda", precision=precision)
    assert model.metrics["acc_last"] > 90
    on_cpu = bicrcl.load(tmp_path / "run", device="cpu").predict(files)
    assert [r["label"] for r in on_cpu] == [r["label"] for r in model.predict(files)]


def test_augmented_epochs_decode_no_image_again(train, data, monkeypatch):
    def decodes(epochs):
        monkeypatch.setattr(loading, "decode", counted := Mock(wraps=decode))
        train(data / "train", preset="paper", epochs=epochs)
        return counted.call_count

    assert decodes(3) == decodes(1)
