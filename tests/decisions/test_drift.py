"""A second site is noticed, learnt and forgotten."""

import copy
from functools import partial

import numpy as np
import pytest
from PIL import Image

import bicrcl
from bicrcl.decisions.drift import Cloud, Profile, Sums, many_are_flagged
from bicrcl.learning.ledger import pages
from bicrcl.metrics.intervals import wilson
from support import CLASSES, command, json_lines, picture, write_classes

TINTS = {"first": [1, 1, 1], "pink": [1, 0.6, 1], "cyan": [0.6, 1, 1]}


def site_images(site, count, key="new"):
    """Classes in turn."""
    labels = np.resize(CLASSES[:4], count)
    return [
        (picture(label, f"{key}{n}") * TINTS[site]).astype(np.uint8)
        for n, label in enumerate(labels)
    ]


def lesson(folder, site, count=20):
    for n, image in enumerate(site_images(site, count, site)):
        (folder / CLASSES[n % 4]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / CLASSES[n % 4] / f"{n}.png")
    return folder


def warnings(model):
    return {site: len(model.summarise(site_images(site, 60))["warnings"]) for site in TINTS}


def assert_same_profile(found, expected):
    probes = found.embed([image for site in TINTS for image in site_images(site, 8)])
    ours, theirs = (model.profile.residuals(probes) for model in (found, expected))
    np.testing.assert_allclose(ours[0], theirs[0], atol=1e-4)
    assert ours[1].tolist() == theirs[1].tolist()


@pytest.fixture(scope="module")
def base(train, tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    train(write_classes(folder / "data", CLASSES, 40), folder / "run", epochs=0, projection=512)
    return folder / "run"


def test_a_site_raises_both_alarms_until_it_is_learnt_and_again_once_forgotten(base, tmp_path):
    model = bicrcl.load(base)
    assert warnings(model) == {"first": 0, "pink": 2, "cyan": 2}
    model.learn(lesson(tmp_path / "pink", "pink"))
    assert warnings(model) == {"first": 0, "pink": 0, "cyan": 2}
    together = site_images("first", 30) + site_images("pink", 30)
    assert not model.summarise(together)["drift"]
    junk = np.random.default_rng(0).integers(0, 256, (30, 32, 32, 3), np.uint8)
    assert "unfamiliar" in model.summarise([*site_images("pink", 30), *junk])["warnings"][-1]
    model.forget(tmp_path / "pink")
    assert warnings(model) == {"first": 0, "pink": 2, "cyan": 2}
    assert_same_profile(model, bicrcl.load(base))


@pytest.mark.parametrize("left", [12, 9])
def test_forgetting_part_of_a_site_leaves_no_trace_and_no_mean_of_few(base, tmp_path, left):
    whole, rest = lesson(tmp_path / "whole", "pink"), lesson(tmp_path / "rest", "pink", left)
    model, expected = bicrcl.load(base).learn(whole), bicrcl.load(base).learn(rest)
    for kept in rest.rglob("*.png"):
        (whole / kept.relative_to(rest)).unlink()
    totals = pages(model.forget(whole).state)[1].totals
    np.testing.assert_allclose(totals, pages(expected.state)[1].totals, 1e-3, 0.05)
    assert (len(totals) > 0, len(model.profile.sites)) == (left >= 10, left >= 10)


def test_merged_runs_know_each_other_s_sites(base, tmp_path):
    alone = bicrcl.load(base)
    for site in ("pink", "cyan"):
        bicrcl.train(lesson(tmp_path / f"data-{site}", site), tmp_path / site, from_run=base)
        alone.learn(tmp_path / f"data-{site}")
    merged = bicrcl.train(from_run=tmp_path / "pink", merge=[tmp_path / "cyan"])
    assert warnings(merged) == {"first": 0, "pink": 0, "cyan": 0}
    assert_same_profile(merged, alone)


def test_a_run_with_no_totals_and_a_retired_class_raise_no_alarm(base, tmp_path):
    old = copy.copy(bicrcl.load(base))
    ((task, page),) = old.state.ledger.items()
    old.state.ledger = {task: {name: page[name] for name in page if name != "totals"}}
    old.learn(lesson(tmp_path / "pink", "pink"))
    assert warnings(old) == {"first": 0, "pink": 0, "cyan": 2}
    assert warnings(bicrcl.load(base).relabel(retire=CLASSES[4:]))["first"] == 0


def test_a_profile_holds_nothing_of_a_task_of_one_image():
    """Not even as the difference between the mean of all images and that of the others."""
    random = np.random.default_rng(0)
    first, second, lone = random.normal(size=(3, 50))
    classes = [Cloud(20, first), Cloud(20, second)]
    known = [Cloud(40, (first + second) / 2, 1)], np.zeros(50), np.ones(50)
    without, with_it = Profile.of(classes, *known), Profile.of([*classes, Cloud(1, lone)], *known)
    assert all(map(np.array_equal, without, with_it))


def test_the_shift_by_hand():
    profile = Profile(np.zeros(3), np.ones(3), np.array([[1.0, 0, 0]]), np.array(0.01))
    features = np.array([[5, 2, 0]] * 5 + [[-7, 0, 3]] * 5)
    shift, limit = Sums.for_alarms(features, np.zeros(10, bool), profile).shift(profile)
    assert shift == pytest.approx(40 / 90) and limit == pytest.approx(0.07 + 90**-0.5)


def test_many_flags_are_those_whose_interval_lies_above_the_level():
    for images in (1, 7, 20, 128, 1000):
        for flagged in range(images + 1):
            assert many_are_flagged(flagged, images) == (wilson(flagged, images)[0] > 0.15)
    assert not many_are_flagged(0, 0)


def test_each_site_gets_a_summary_of_its_own(base, tmp_path):
    lesson(tmp_path / "site_first", "first", 60), lesson(tmp_path / "site_pink", "pink", 12)
    ask = partial(command, "bicrcl-predict", base, "--summary", "--group-by", r"site_([a-z]+)/")
    done = ask(tmp_path, "--json")
    found = [(site["group"], site["images"], site["drift"]) for site in json_lines(done)]
    assert found == [("first", 60, False), ("pink", 12, True)]
    assert "drift at pink: " in done.stderr and "drift at first" not in done.stderr
    assert "== pink ==" in ask(tmp_path / "site_pink").stdout
    assert "leave it out" in ask(tmp_path, "--out", tmp_path / "rows", status=2).stderr
