import json
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from bicrcl import BicrclError
from bicrcl.config import new_config
from bicrcl.data.datasets import read_dataset
from bicrcl.data.holdout import split_by_name
from bicrcl.decisions.scores import Scores
from bicrcl.learning.sgd import SgdTrainer
from bicrcl.nn.backbone import load_backbone
from bicrcl.nn.compute import Compute
from bicrcl.nn.encoder import Encoder
from bicrcl_bench.accuracy.baselines import replay, variants
from bicrcl_bench.accuracy.baselines.base import BiCrcl, Setup
from bicrcl_bench.accuracy.baselines.replay import Replay
from bicrcl_bench.accuracy.baselines.variants import Crcl, FineTuning, Prototypes
from bicrcl_bench.accuracy.cache import Cache
from bicrcl_bench.accuracy.depth import recommend
from bicrcl_bench.accuracy.methods import METHODS
from bicrcl_bench.accuracy.protocols import MEDMNIST_SUB, PROTOCOLS, read_protocol
from bicrcl_bench.accuracy.report import quoted_figures
from bicrcl_bench.accuracy.study import Study
from bicrcl_bench.cli import app, text
from support import CLASSES, QUICK, picture, write_classes, write_timm_backbone


@pytest.fixture
def bench(backbone, tmp_path):
    settings = "".join(f"{key} = {json.dumps(value)}\n" for key, value in QUICK.items())
    (tmp_path / "c.toml").write_text(f'{settings}backbone = "{backbone}"')

    def bench(name, *arguments):
        words = [name, *arguments, "--config", tmp_path / "c.toml", "--device", "cpu", "--json"]
        words += ["--out", tmp_path / "study"] * (name == "accuracy")
        result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
        assert result.exit_code == 0, result.stderr
        return json.loads(result.stdout)

    return bench


@pytest.fixture
def learner(backbone, tmp_path):
    def learner(kind, preset="paper", replay_images=0, **settings):
        config = new_config(None, QUICK | settings | {"preset": preset})
        compute = Compute.choose("cpu", "fp32", training=True)
        return kind(
            Setup(load_backbone(str(backbone)), config, compute, Cache(tmp_path, 1), replay_images)
        )

    return learner


@pytest.mark.parametrize("preset", ["paper", "default"])
@pytest.mark.slow
def test_every_method_runs_and_bi_crcl_is_the_product(bench, train, data, tmp_path, preset):
    report = bench("accuracy", data, "--study", "all", "--tasks", 3, "--preset", preset)
    rows = {row["method"]: row["seeds"][0] for row in report["rows"]}
    assert list(rows) == list(METHODS)
    product = train(data, tasks=3, preset=preset).metrics
    assert rows["bi-crcl"]["accuracy_matrix"] == product["accuracy_matrix"]
    plan = rows["bi-crcl"]["tasks"]
    assert rows["reversed"]["tasks"] == [task[::-1] for task in plan[::-1]]
    assert [len(rows[key]["tasks"]) for key in ("joint", "more-tasks", "single-classes")] == [
        1,
        6,
        5,
    ]
    assert rows["mos-reversed"]["tasks"] == rows["reversed"]["tasks"]
    # Fine-tuning forgets, and the other two need the features of a trained backbone.
    weak = {key for key, row in rows.items() if row["acc_last"] <= 45}
    assert weak <= {"finetune", "finetune-reversed", "slca", "l2p"}
    assert (tmp_path / "study" / "results.md").read_text().count("\n| ") == len(METHODS) + 1
    assert (tmp_path / "study" / "accuracy.png").read_bytes().startswith(b"\x89PNG")


def test_seeds_give_mean_and_spread_and_finished_trials_are_not_repeated(bench, data, monkeypatch):
    flags = [data, "--per-class", 1, "--last-only"]
    first = bench("accuracy", *flags, "--seeds", "0,1")
    learnt, learn = [], Study._learn

    def watched(self, method, backbone, config, *rest):
        learnt.append(config.seed)
        return learn(self, method, backbone, config, *rest)

    monkeypatch.setattr(Study, "_learn", watched)
    row, _ = bench("accuracy", *flags, "--seeds", "0,1,2", "--study", "gate")["rows"]
    assert learnt == [2]
    assert row["seeds"][:2] == first["rows"][0]["seeds"]
    scores = [seed["acc_last"] for seed in row["seeds"]]
    assert row["acc_last"] == pytest.approx(
        {"mean": np.mean(scores), "std": np.std(scores, ddof=1)}
    )
    assert row["acc_avg"] is None


def test_several_data_sets_and_backbones(bench, data, backbone, tmp_path):
    write_timm_backbone(tmp_path / "other", seed=1)
    more = write_classes(tmp_path / "more", ["ant", "gnu"], 10, "more")
    report = bench("accuracy", data, more, "--backbone", backbone, "--backbone", tmp_path / "other")
    assert [row["backbone"] for row in report["rows"]] == [str(backbone), str(tmp_path / "other")]
    assert report["rows"][0]["seeds"][0]["tasks"][1] == ["2-more/ant", "2-more/gnu"]
    assert (report["train_images"], report["scored_images"]) == (72 + 14, 24 + 6)


def test_medmnist_sub_is_built_from_four_files(bench, tmp_path):
    for name, count in zip(MEDMNIST_SUB, (8, 11, 9, 8), strict=True):
        arrays = {}
        for part, each in (("train", 3), ("test", 1)):
            labels = np.arange(count).repeat(each)
            images = [picture(f"{name}{label}", f"{part}{i}") for i, label in enumerate(labels)]
            arrays |= {f"{part}_images": np.stack(images), f"{part}_labels": labels[:, None]}
        np.savez(tmp_path / f"{name}.npz", **arrays)
    report = bench("accuracy", tmp_path, "--protocol", "medmnist-sub", "--epochs", 0)
    assert [len(task) for task in report["rows"][0]["seeds"][0]["tasks"]] == [10, 10, 10, 6]
    table = (tmp_path / "study" / "results.md").read_text()
    assert "84.22 / 69.71 (Table II)" in table
    assert "EASE, quoted only" in table


def test_protocols_check_their_data_and_have_quoted_figures(data):
    for name in PROTOCOLS:
        quoted = sum(row["table"] == "II" for row in quoted_figures(name))
        assert quoted == (0 if name == "mixed-28" else 18)
    with pytest.raises(BicrclError, match="has 6 classes, but blood has 8"):
        read_protocol("blood", data, None)


def test_validation_never_touches_a_test_image(bench, tmp_path):
    write_classes(tmp_path / "d" / "train", CLASSES[:2], 10)
    (tmp_path / "d" / "test" / "ant").mkdir(parents=True)
    (tmp_path / "d" / "test" / "ant" / "unreadable.png").touch()
    report = bench("accuracy", tmp_path / "d", "--validation")
    assert (report["train_images"], report["scored_images"]) == (16, 4)
    assert text.depth(bench("depth", tmp_path / "d")).endswith("on 4 validation images")


def test_a_hold_out_is_stratified_and_ignores_the_order(data):
    images = read_dataset(data).part("train")
    rest, held = split_by_name(images, 0.25)
    assert sorted(held.labels) == sorted(CLASSES * 3)
    assert sorted(map(str, [*rest.samples, *held.samples])) == sorted(map(str, images.samples))
    assert set(split_by_name(images.take(range(71, -1, -1)), 0.25)[1].samples) == set(held.samples)


def test_one_pass_scores_each_depth_as_a_model_of_that_depth_would(bench, data):
    flags = [data, "--preset", "paper"]
    for row in bench("depth", *flags)["depths"]:
        cut = ["--depth", row["depth"], "--tasks", 1, "--epochs", 0, "--validation"]
        expected = bench("accuracy", *flags, *cut)["rows"][0]["acc_last"]["mean"]
        assert row["accuracy"] == pytest.approx(expected, abs=100 / 12 + 0.01)  # one image
    assert recommend(2, [(0.4, 0.1), (0, 0), (3, 4), (-9, 1)]) == 2  # too small, and too unsure
    assert recommend(1, [(0, 0), (1.5, 1), (2.6, 1), (3, 1)]) == 3


def test_the_cache_spares_the_pass_until_a_file_changes(learner, tmp_path, monkeypatch):
    images = read_dataset(write_classes(tmp_path / "d", CLASSES[:2], 6)).part("train")
    counts, trunk = [], Encoder.trunk
    monkeypatch.setattr(Encoder, "trunk", lambda self, x: counts.append(len(x)) or trunk(self, x))

    def logits(**settings):
        model = learner(BiCrcl, "default", standardise=False, **settings)
        model.learn(images, CLASSES[:2])
        return model.logits(images)

    first = logits()
    assert torch.equal(logits(), first)
    assert not torch.equal(logits(learning_rate=0.5), first)
    assert sum(counts) == 12 * 3  # each has two changed views
    write_classes(tmp_path / "d", ["ant"], 1)
    logits()
    assert sum(counts) == 13 * 3
    assert not torch.equal(logits(colour_detail=1), logits())


def test_simplecil_is_the_nearest_class_mean_of_the_frozen_backbone(learner, data):
    model, images = learner(Prototypes, epochs=0), read_dataset(data).part("train")
    for classes in (CLASSES[:3], CLASSES[3:]):
        model.learn(images.of(classes), classes)
    phi = torch.cat(list(model.features(images, [0])))
    expected = torch.cosine_similarity(phi, phi.reshape(6, 12, -1).mean(1), dim=-1)
    torch.testing.assert_close(model.logits(images)[:, 0], expected)


def test_only_fine_tuning_changes_the_backbone(learner, data):
    images = read_dataset(data).part("train")
    for kind in (FineTuning, Crcl, Prototypes):
        model = learner(kind, "default")
        before = model.network.encoder.stem.patches.embed.proj.weight.clone()
        model.learn(images, CLASSES)
        same = torch.equal(model.network.encoder.stem.patches.embed.proj.weight, before)
        assert same == (kind is not FineTuning)


def test_the_bench_gives_the_products_logits(learner, train, data):
    images, tasks = read_dataset(data).parts, [CLASSES[:3], CLASSES[3:]]
    for preset, tolerance in (("paper", 1e-5), ("default", 1e-2)):  # its trunks are cached in fp16
        product = train(data, preset=preset, depth=3, tasks=2, class_order=CLASSES)
        model = learner(BiCrcl, preset)
        for classes in tasks:
            model.learn(images["train"].of(classes), classes)
        expected = Scores.join(product.score_all(images["test"].samples, "")).logits
        np.testing.assert_allclose(model.logits(images["test"]), expected, atol=tolerance)


def test_crcls_loss_worked_by_hand(learner, monkeypatch):
    """Unit features at right angles, identity heads of scale 1, one old class, batches of 12."""
    model, axes = learner(Crcl), torch.eye(32)
    for head in model.network.cosine_heads:
        head.imprint(axes[:2])
        head.scale.fill_(1)
    monkeypatch.setattr(variants, "phi", lambda _, __, ___, which, **____: axes[[which]])
    found = model.radical_loss(1, model.network, model.context, None, torch.tensor([0]))
    right, wrong = np.log(1 + 1 / np.e), np.log(1 + np.e)
    assert found.item() == pytest.approx(wrong + 50 * 12 * 1 + (right + 12 * wrong) / 13, abs=1e-4)


def test_replay_keeps_to_its_capacity(learner, data, monkeypatch):
    model, images = learner(Replay, replay_images=12), read_dataset(data).part("train")
    for classes in (CLASSES[:3], CLASSES[3:]):
        model.learn(images.of(classes), classes)
    assert sorted(model.memory.labels) == sorted(CLASSES * 2)
    monkeypatch.setattr(SgdTrainer, "run", trained := Mock(return_value=[]))
    model.learn(images.of(["fox"]), ["fox"])
    assert len(trained.call_args.args[0]) == 24


def test_herding_by_hand():
    # The mean is (⅔, ⅓). After (1, 0), adding (0, 1) comes closer to it than (1, 0) again.
    assert replay.herd(torch.tensor([[1.0, 0], [1, 0], [0, 1]]), 5) == [0, 2, 1]
