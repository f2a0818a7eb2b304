import json

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

import bicrcl
from bicrcl import BicrclError
from bicrcl.data.targets import Targets
from bicrcl.history.labels import follow, label_changes, plan_changes, rewrite_history
from bicrcl.history.records import TaskRecord, image_counts
from bicrcl.learning.statistics import Statistics
from support import CLASSES, command, contents, mixed_pixels, picture, write_classes


def labels(model, names):
    return [r["label"] for r in model.predict([picture(name, "unseen") for name in names])]


@given(st.dictionaries(st.sampled_from("abcde"), st.sampled_from([*"abcdexy", None])))
def test_every_image_is_counted_under_its_new_name(changes):
    changes = {old: new for old, new in changes.items() if old != new}
    tasks = [
        TaskRecord([*"ab"], {"a": 1, "b": 2}),
        TaskRecord([*"cde"], {"a": 4, "c": 8, "d": 16, "e": 32}),
    ]
    before, expected = image_counts(tasks), {}
    rewrite_history(tasks, changes)
    for name, count in before.items():
        if new := follow(name, label_changes(tasks)):
            expected[new] = expected.get(new, 0) + count
    assert image_counts(tasks) == expected
    assert sum(len(task.new_classes) for task in tasks) == len(expected)


@given(st.text("ab=", min_size=1), st.text("cd=", min_size=1))
def test_names_may_hold_an_equals_sign(old, new):
    assume(old != new)
    assert plan_changes([old], [f"{old}={new}"], None) == {old: new}


def test_a_rename_changes_only_names_and_two_can_swap(run, files):
    model = bicrcl.load(run, device="cpu")
    before = model.predict(files)
    after = model.relabel({"ant": "bee", "bee": "ant", "fox": "vixen"}).predict(files)
    assert model.classes == ["bee", "ant", "cat", "dog", "eel", "vixen"]
    for old, new in zip(before, after, strict=True):
        assert list(old["probabilities"].values()) == list(new["probabilities"].values())
        assert old["unfamiliarity"] == new["unfamiliarity"]


def test_a_merge_equals_training_on_merged_labels_and_lasts(train, data, tmp_path):
    options = {"preset": "paper", "epochs": 0, "ridge": 5.0}
    merged = train(data, tasks=3, class_order=CLASSES, **options).relabel({"ant": "eel"})
    assert merged.classes == CLASSES[1:]
    table = tmp_path / "merged.csv"
    rows = [f"{f},{f.parent.name.replace('ant', 'eel')}" for f in (data / "train").rglob("*.png")]
    table.write_text("\n".join(["image,label", *rows]))
    direct = train(table, class_order=CLASSES[1:], **options)
    later, pixels = write_classes(tmp_path / "later", ["gnu"], 8), mixed_pixels(12)
    for _ in range(2):
        np.testing.assert_allclose(*(m.scores(pixels).logits for m in (merged, direct)), atol=1e-3)
        for model in (merged, direct):
            model.learn(later)


def test_retiring_leaves_the_spread_of_a_class_and_not_its_mean():
    hidden = torch.randn(30, 6, generator=torch.Generator().manual_seed(0)).double() + 2
    targets, sums = torch.arange(30) % 3, Statistics.empty(6, torch.device("cpu"))
    sums.grow(3)
    sums.add(hidden, Targets(targets.numpy()), torch.full((30,), 0.5), torch.zeros(30))
    sums.remove_means(torch.tensor([False, True, False]))
    hidden[targets == 1] -= hidden[targets == 1].mean(0)
    torch.testing.assert_close(sums.gram[0] @ torch.eye(6), hidden.T @ hidden / 2)


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_a_retired_class_can_be_learnt_again_as_two(preset, train, tmp_path):
    write_classes(tmp_path / "old", ["ant", "bee"], 20)
    write_classes(tmp_path / "old" / "pet", ["cat", "dog"], 10)
    train(tmp_path / "old", tmp_path / "run", preset=preset, tasks=2, epochs=1)
    retired = bicrcl.train(from_run=tmp_path / "run", retire="pet", device="cpu")
    assert sorted(retired.classes) == labels(retired, ["ant", "bee"]) == ["ant", "bee"]
    new = write_classes(tmp_path / "new", ["cat", "dog"], 20, "later")
    model = bicrcl.train(new, from_run=tmp_path / "run", retire=["pet"], device="cpu")
    assert labels(model, CLASSES[:4]) == CLASSES[:4]
    assert torch.equal(retired.learn(new).network.heads.weights, model.network.heads.weights)


def test_the_command_needs_no_images_and_leaves_the_old_run(run, tmp_path):
    before = contents(run)
    flags = ["--rename", "ant=emmet", "--rename", "cat=dog", "--retire", "fox", "--resume"]
    for _ in range(2):
        command("bicrcl-train", "--from", run, "--out", tmp_path / "run", *flags)
    assert contents(run) == before
    saved = json.loads((tmp_path / "run" / "run.json").read_text())
    assert saved["classes"] == ["emmet", "bee", "dog", "eel"]
    assert labels(bicrcl.load(tmp_path / "run"), ["ant", "dog"]) == ["emmet", "dog"]
    assert "before the last change of labels" in (tmp_path / "run" / "report.html").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rename": ["ants=x"]}, "no class 'ants'; did you mean 'ant'"),
        ({"rename": ["ant"]}, "takes OLD=NEW"),
        ({"rename": ["ant= "]}, "needs a new name"),
        ({"rename": {"ant": "Bee"}}, "differ only in case"),
        ({"rename": {"ant": "a\nb"}}, "one line of valid text"),
        ({"rename": {"ant": "x"}, "retire": "ant"}, "more than once"),
        ({"retire": CLASSES}, "would leave no class"),
        ({"retire": "ant", "tasks": 2}, "--tasks needs DATA"),
        ({"retire": "ant", "from_run": None}, "need --from"),
        ({}, "DATA is missing"),
    ],
)
def test_mistakes_are_refused(options, message, run, tmp_path):
    with pytest.raises(BicrclError, match=message):
        bicrcl.train(None, tmp_path / "out", **{"from_run": run} | options)
    assert not (tmp_path / "out").exists()
