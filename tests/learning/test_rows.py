import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from bicrcl.config import Config
from bicrcl.data.views import MIRROR, TRANSPOSE
from bicrcl.learning.harm import harmless
from bicrcl.learning.rows import folds_of_groups, hidden_of, round_rows
from bicrcl.learning.statistics import FIT, HELD_OUT
from bicrcl.nn.heads import AnalyticHeads
from support import CLASSES, picture, statistics


@given(st.lists(st.tuples(st.text(max_size=2), st.sampled_from("xyz")), min_size=1, max_size=40))
def test_a_group_is_in_one_fold_and_every_class_is_fitted(images):
    groups, labels = zip(*images, strict=True)
    folds = folds_of_groups(groups, labels)
    assert len(set(zip(groups, folds, strict=True))) == len(set(groups))
    assert {label for label, fold in zip(labels, folds, strict=True) if fold == FIT} == set(labels)


def test_a_fifth_of_the_groups_is_held_out_whatever_else_the_task_holds():
    groups = [f"lesion{n}" for n in range(1000)]
    folds = folds_of_groups(groups, ["x"] * 1000)
    assert 150 < (folds == HELD_OUT).sum() < 250
    assert folds_of_groups(groups[:499:-1], ["y"] * 500).tolist() == folds[:499:-1].tolist()


def test_near_copies_in_groups_do_not_make_new_images_unfamiliar(train, tmp_path):
    for label in CLASSES:
        (tmp_path / label).mkdir()
        for lesion, copy in np.ndindex(20, 3):
            image = Image.fromarray(picture(label, lesion) // 2 * 2 + (copy == 1))
            image.putpixel((0, 0), (copy, 0, 0))
            image.save(tmp_path / label / f"{label}{lesion}_{copy}.png")
    new = [picture(label, f"new{n}") for label in CLASSES for n in range(30)]

    def flagged(**options):
        model = train(tmp_path, epochs=0, projection=512, **options)
        return np.mean([result["unfamiliar"] for result in model.predict(new)])

    assert flagged(group_by=r"([a-z]+\d+)_") < 0.15 < 0.3 < flagged()


def test_an_images_views_share_its_weight_and_its_fold(train, data):
    plain = train(data, epochs=0, symmetry="none", changed_views=0, projection=3000)
    viewed = train(data, epochs=0, symmetry="all", projection=3000)
    (ours,), (theirs,) = statistics(plain), statistics(viewed)
    assert torch.allclose(ours.mass, theirs.mass, rtol=1e-12)
    assert [10 * len(g.rows) for g in ours.gram] == [len(g.rows) for g in theirs.gram]


def lesion(side, key):
    """The same stain in both classes, so that only its side tells them apart."""
    random = np.random.default_rng([side == "left", key])
    image = random.normal(120, 10, (4, 4, 1)).repeat(8, 0).repeat(8, 1).repeat(3, 2)
    column = 0 if side == "left" else 16
    image[:, column : column + 16] += [60, -60, -60]
    return image.clip(0, 255).astype(np.uint8), side


@pytest.mark.parametrize("tasks", [1, 2])
def test_a_view_that_changes_the_label_is_left_out(train, tasks, monkeypatch):
    monkeypatch.setattr("bicrcl.data.views.ORIENTED", 1)
    data = [lesion(side, n) for side in ("left", "right") for n in range(30)]
    unseen = [lesion(side, n) for side in ("left", "right") for n in range(100, 200)]
    scores = {
        symmetry: train(data, epochs=0, tasks=tasks, symmetry=symmetry, projection=1024).evaluate(
            unseen
        )["accuracy"]
        for symmetry in ("none", "auto", "all")
    }
    assert scores["auto"] >= scores["none"] - 2 > scores["all"]


def test_views_are_kept_for_a_class_that_they_do_not_harm():
    generator = torch.Generator().manual_seed(0)
    owners, views = torch.arange(60).repeat(3), [()] * 60 + [(MIRROR,)] * 60 + [(TRANSPOSE,)] * 60
    targets = owners % 6
    own = 0.8 + 0.1 * torch.randn(180, generator=generator)
    assert harmless(own, owners, views, targets).all()
    mirrored = torch.arange(180) // 60 == 1
    spoilt = mirrored & (targets == 4)
    kept = harmless(own - 0.25 * spoilt, owners, views, targets)
    assert not kept[spoilt].any() and kept[~mirrored].all()


@given(st.integers(0, 999), st.sampled_from(["signs", "normal"]), st.sampled_from([0, 1e-3, 50]))
def test_a_rounded_row_is_near_its_features_and_the_same_in_any_batch(seed, weights, scale):
    generator = torch.Generator().manual_seed(seed)
    config = Config(projection=50, projection_weights=weights, direct_features=seed % 2 == 0)
    heads = AnalyticHeads(32, 32, config, generator)
    features = scale * torch.randn(9, 2, 32, generator=generator)
    exact, hidden = heads.project(features), hidden_of(heads, rounded := round_rows(features))
    assert (hidden - exact).norm() <= 0.02 * exact.norm()
    torch.testing.assert_close(hidden_of(heads, rounded[4:5]), hidden[4:5], atol=1e-11, rtol=0)
