import logging
from collections import Counter

import numpy as np
import pytest
import torch

import bicrcl
from bicrcl.config import Config
from bicrcl.evaluation import robustness
from bicrcl.learning.int8_trial import LEAST
from bicrcl.learning.pruning import apply_cuts, prune
from bicrcl.nn.backbone import load_backbone
from bicrcl.nn.encoder import Encoder
from bicrcl_export import export
from support import CLASSES, mixed_pixels, probabilities, write_classes, write_timm_backbone

LEARNER = torch.tensor([[0]])


@pytest.fixture
def encoder(backbone):
    return Encoder(load_backbone(str(backbone)), Config(), torch.Generator()).eval()


def pruned(encoder, shares):
    prune(copy := encoder.sharing_copy(), [torch.tensor(mixed_pixels(30))], shares)
    return copy


def error(encoder, other):
    unseen = torch.tensor(mixed_pixels(40)[30:])
    return (other(unseen, LEARNER) - encoder(unseen, LEARNER)).norm()


def test_the_repair_wins_back_most_of_what_the_cut_loses(encoder):
    narrow, bare = pruned(encoder, {0: 0.5, 1: 0.25}), encoder.sharing_copy()
    assert [block.mlp.fc2.in_features for block in narrow.blocks] == [64, 32, 128]
    assert [block.mlp.fc2.in_features for block in encoder.blocks] == [128] * 3
    apply_cuts(bare, {name: t * name.endswith("units") for name, t in narrow.pruning.items()})
    assert 0 < error(encoder, narrow) < 0.5 * error(encoder, bare)


def test_units_that_add_nothing_are_the_ones_to_go(encoder):
    encoder.blocks[1].mlp.fc2.weight[:, ::2] = 0
    narrow = pruned(encoder, {1: 0.5})
    assert narrow.pruning["1.units"].tolist() == [*range(1, 128, 2)]
    assert error(encoder, narrow) < 1e-4


def test_the_cuts_alone_rebuild_the_encoder(encoder):
    narrow = pruned(encoder, {0: 0.5, 1: 0.5})
    apply_cuts(encoder, narrow.pruning)
    assert error(encoder, narrow) == 0


@pytest.fixture(scope="module")
def deep(shared):
    """Twelve blocks on 16 × 16 patches, so that the presets prune and pool as they do ViT-B."""
    return shared("deep", lambda folder: write_timm_backbone(folder, depth=12, patch_size=2))


def widths(model):
    return [block.mlp.fc1.out_features for block in model.network.encoder.blocks]


@pytest.mark.parametrize("preset", [pytest.param("default", marks=pytest.mark.slow), "fast"])
def test_the_first_task_prunes_for_good(train, deep, data, files, tmp_path, preset):
    model = train(data, tmp_path / "run", backbone=deep, preset=preset, tasks=2)
    assert max(widths(model)[:-1]) < 128
    opened = bicrcl.load(tmp_path / "run")
    assert opened.predict(files) == model.predict(files)
    opened.learn(write_classes(tmp_path / "new", ["gnu"], 12))
    torch.testing.assert_close(opened.network.encoder.pruning, model.network.encoder.pruning)
    with pytest.raises(bicrcl.BicrclError, match="mlp_share is"):
        bicrcl.train(tmp_path / "new", from_run=tmp_path / "run", mlp_share=[0.9])


@pytest.mark.parametrize(
    ("precision", "tolerance"),
    [
        pytest.param("fp32", 1e-3, marks=pytest.mark.slow),
        pytest.param("fp16", 0.02, marks=pytest.mark.slow),
        ("int8", 0.2),
    ],
)
def test_a_pruned_and_pooled_run_exports(train, deep, data, files, tmp_path, precision, tolerance):
    model = train(data, backbone=deep, depth=3, sharp_centre=[1, 0.43], tasks=2, adapted_blocks=2)
    assert any(block.grid and block.grid.pools for block in model.network.encoder.blocks)
    export(model, tmp_path / "bundle", precision=precision, learners="both")
    found = probabilities(bicrcl.load(tmp_path / "bundle", device="cpu").predict(files))
    np.testing.assert_allclose(found, probabilities(model.predict(files)), atol=tolerance)


def test_a_tiny_first_task_prunes_less_and_says_so(train, deep, tmp_path, caplog):
    with caplog.at_level(logging.WARNING):
        model = train(write_classes(tmp_path, CLASSES[:2], 2), backbone=deep, mlp_share=[0])
    assert widths(model) == [96] * 5 + [128]
    assert "keeps 75% of its MLPs" in caplog.text


def test_each_image_goes_through_the_trunk_once(train, deep, data, monkeypatch):
    passes, trunk = Counter(), Encoder.trunk

    def counted(self, pixels):
        passes.update(image.numpy().tobytes() for image in pixels)
        return trunk(self, pixels)

    monkeypatch.setattr(Encoder, "trunk", counted)
    train(data, backbone=deep, tasks=3, adapter_images=10, changed_views=0)
    twice = 3 * LEAST + robustness.LEAST  # to try int8, and to compare with their changed files
    once = len(CLASSES) * (12 + 4) - twice + robustness.LEAST * len(robustness.CHANGES)
    assert Counter(passes.values()) == {1: once, 2: twice}
