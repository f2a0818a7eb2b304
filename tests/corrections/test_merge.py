import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

import bicrcl
import bicrcl_export
from support import (
    CLASSES,
    ROOT,
    command,
    contents,
    executable,
    picture,
    probabilities,
    write_classes,
)

SITES = {"a": ["cat", "ant"], "b": ["dog", "cat"], "c": ["eel"]}


@pytest.fixture(scope="module", params=[96, 3000], ids=["dense", "factored"])
def sites(request, train, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sites")
    first = write_classes(folder / "first", CLASSES[:2], 12)
    train(first, folder / "base", epochs=0, projection=request.param)
    for name, classes in SITES.items():
        data = write_classes(folder / f"data-{name}", classes, 10, name)
        bicrcl.train(data, folder / name, from_run=folder / "base")
    return folder


def merged(folder, first, *others, **options):
    return bicrcl.train(from_run=folder / first, merge=[folder / o for o in others], **options)


def assert_same_heads(found, expected):
    order = [found.classes.index(name) for name in expected.classes]
    probes = [picture(label, "probe") for label in CLASSES]
    hidden = found.network.heads.project(found.network.heads.centre.new_tensor(found.embed(probes)))
    ours, theirs = (hidden @ model.network.heads.weights for model in (found, expected))
    np.testing.assert_allclose(ours[..., order], theirs, atol=2e-3)


def test_sites_together_equal_one_that_learnt_it_all_in_any_order(sites, tmp_path):
    alone = bicrcl.load(sites / "base")
    for name in SITES:
        alone.learn(sites / f"data-{name}")
    model, other = merged(sites, "a", "b", "c"), merged(sites, "c", "b", "a")
    assert_same_heads(model, alone)
    assert model.classes == other.classes
    assert model.network.heads.weights.equal(other.network.heads.weights)
    merged(sites, "b", "a", out=tmp_path / "ab")
    assert_same_heads(merged(sites, "c", tmp_path / "ab", "a", "base"), alone)
    assert_same_heads(model.forget(sites / "data-b"), alone.forget(sites / "data-b"))


def test_what_a_site_forgot_does_not_come_back(sites, tmp_path):
    gone = [(path, "cat") for path in sorted((sites / "data-b" / "cat").iterdir())[:4]]
    bicrcl.train(out=tmp_path / "b", from_run=sites / "b", forget=gone)
    expected = merged(sites, "a", "b", "c").forget(gone)
    assert_same_heads(merged(sites, "a", tmp_path / "b", "c"), expected)
    with pytest.raises(bicrcl.BicrclError, match="forgotten different images of task 2"):
        merged(sites, "b", tmp_path / "b")


@pytest.mark.parametrize("preset", ["default", pytest.param("paper", marks=pytest.mark.slow)])
def test_trained_sites_merge_then_learn_and_export(train, data, files, tmp_path, preset):
    train(write_classes(tmp_path / "0", CLASSES[:2], 12), tmp_path / "base", preset=preset)
    for name, classes in (("a", CLASSES[2:4]), ("b", CLASSES[4:5])):
        new = write_classes(tmp_path / f"data-{name}", classes, 12)
        bicrcl.train(new, tmp_path / name, from_run=tmp_path / "base", tasks=len(classes))
    before = contents(tmp_path / "b")
    done = command("bicrcl-train", "--from", "a", "--merge", "b", "--out", "ab", cwd=tmp_path)
    assert "too few to hide one among" in done.stderr and "eel (12)" in done.stderr
    assert contents(tmp_path / "b") == before
    model = bicrcl.load(tmp_path / "ab").learn(write_classes(tmp_path / "1", CLASSES[5:], 12))
    assert model.evaluate(data)["accuracy"] > 90
    bicrcl_export.export(model, tmp_path / "bundle", precision="fp32")
    assert "2 runs were merged" in (tmp_path / "bundle" / "MODEL_CARD.md").read_text()
    found = probabilities(bicrcl.load(tmp_path / "bundle").predict(files))
    np.testing.assert_allclose(found, probabilities(model.predict(files)), atol=1e-3)


def test_runs_that_cannot_be_joined_are_refused_with_the_reason(sites, train, tmp_path):
    same = {"epochs": 0, "projection": bicrcl.load(sites / "a").config.projection}
    train(sites / "data-a", tmp_path / "stranger", **same)
    train(sites / "first", tmp_path / "deeper", **same, depth=3)
    bicrcl.train(out=tmp_path / "renamed", from_run=sites / "b", rename={"ant": "emmet"})
    for name in "bc":
        data = sites / f"data-{name}"
        bicrcl.train(data, tmp_path / name, from_run=sites / "base", merge_megabytes=0)
    for first, other, cause in [
        (sites / "a", "stranger", "no common base"),
        (sites / "a", "deeper", "features differ(.|\n)*depth is 3"),
        (sites / "a", "renamed", "same --rename"),
        (tmp_path / "b", "c", "merge_megabytes"),
    ]:
        with pytest.raises(bicrcl.BicrclError, match=cause):
            bicrcl.train(out=tmp_path / "out", from_run=first, merge=tmp_path / other)
        assert not (tmp_path / "out").exists()


def test_the_base_may_be_of_an_old_format(tmp_path):
    folder = shutil.copytree(ROOT / "tests" / "fixtures" / "format1", tmp_path / "old")
    moved = {"backbone": folder / "backbone"}
    for name in ("gnu", "hen"):
        data = write_classes(tmp_path / f"data-{name}", [name], 12)
        bicrcl.train(data, tmp_path / name, from_run=folder / "run", **moved)
    labels = ["gnu", "hen", *CLASSES[:4]]
    found = merged(tmp_path, "gnu", "hen").predict([picture(label, "new") for label in labels])
    assert [result["label"] for result in found] == labels


# The command, killed once the first epoch of its second new task is on record.
KILLED = """
import os, runpy, signal, sys
from bicrcl.learning.checkpoint import TaskCheckpoint

def save_and_die(checkpoint, *arguments, save=TaskCheckpoint.save):
    save(checkpoint, *arguments)
    if checkpoint.folder.name == "task-5":
        os.kill(os.getpid(), signal.SIGKILL)

TaskCheckpoint.save = save_and_die
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


def test_kill_9_leaves_every_input_whole_and_the_call_resumes(train, tmp_path):
    train(write_classes(tmp_path / "0", CLASSES[:2], 12), tmp_path / "in" / "base")
    for name in CLASSES[2:4]:
        data = write_classes(tmp_path / name, [name], 12)
        bicrcl.train(data, tmp_path / "in" / name, from_run=tmp_path / "in" / "base")
    write_classes(tmp_path / "new", CLASSES[4:], 12)
    write_classes(tmp_path / "gone", ["dog"], 3)
    before = contents(tmp_path / "in")
    call = ["new", "--from", "in/cat", "--merge", "in/dog", "--forget", "gone", "--tasks", "2"]
    command("bicrcl-train", *call, "--out", "whole", cwd=tmp_path)
    killed = [sys.executable, "-c", KILLED, executable("bicrcl-train"), *call, "--out", "cut"]
    assert subprocess.run(killed, cwd=tmp_path).returncode == -signal.SIGKILL
    assert contents(tmp_path / "in") == before and not (tmp_path / "cut" / "run.json").exists()
    done = command("bicrcl-train", "new", "--out", "cut", "--resume", cwd=tmp_path)
    assert "Resuming with 1 of 2 tasks done" in done.stderr
    assert contents(tmp_path / "cut") == contents(tmp_path / "whole")


def test_an_image_that_two_sites_learnt_is_refused_and_the_way_on_counts_it_once(sites, tmp_path):
    shared = write_classes(tmp_path / "data", ["cat"], 12, "a")
    bicrcl.train(shared, tmp_path / "twin", from_run=sites / "base")
    with pytest.raises(bicrcl.BicrclError, match=r"both learnt 10 of the images.*--from"):
        merged(sites, "a", tmp_path / "twin")
    assert bicrcl.train(shared, from_run=sites / "a").tasks[-1].images == {"cat": 2}
