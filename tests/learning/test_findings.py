"""Several findings an image: what the sums hold, and that every correction of them is exact."""

import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

import bicrcl
from bicrcl.data.datasets import read_dataset
from bicrcl.data.imageset import ImageSet
from bicrcl.data.scanning import read_whole
from bicrcl.data.targets import Findings, Targets
from bicrcl.history.lineage import news
from bicrcl.learning.binormal import calibrate_findings
from bicrcl.learning.statistics import Statistics
from bicrcl.nn.fusion import FindingsFusion, Fusion
from bicrcl.run.model import Model
from support import FINDINGS, command, findings_picture, statistics

CPU = torch.device("cpu")
ANT, BEE, CAT, DOG = FINDINGS
# With no adapter training, and no views, runs of the same images have the same rows.
PLAIN = {"preset": "fast", "depth": "all", "multi_label": True, "epochs": 0}
PLAIN |= {"changed_views": 0, "symmetry": "none"}


def cases(key, count, labelled=FINDINGS, share=0.35):
    """Images with any of the four findings, of which only some are `labelled`."""
    random = np.random.default_rng([*key.encode()])
    truth = [{name for name in FINDINGS if random.random() < share} for _ in range(count)]
    pictures = [findings_picture(own, f"{key}{i}") for i, own in enumerate(truth)]
    samples = read_dataset((pictures, ["any"] * count)).part("all").samples
    return ImageSet(samples, [Findings(own, FINDINGS).only(labelled) for own in truth])


UNSEEN = cases("unseen", 60)


def answers(model):
    found = model.predict_proba(UNSEEN.samples)
    return {name: found[:, at] for at, name in enumerate(model.classes)}


def aurocs(model):
    return {n: roc_auc_score(UNSEEN.targets([n])[:, 0], p) for n, p in answers(model).items()}


def assert_same(ours, theirs):
    assert sorted(ours.classes) == sorted(theirs.classes)
    for name, found in answers(theirs).items():
        np.testing.assert_allclose(answers(ours)[name], found, atol=2e-4)
    cutoffs = [dict(zip(m.classes, m.thresholds, strict=True)) for m in (ours, theirs)]
    assert cutoffs[0] == pytest.approx(cutoffs[1], abs=1e-3)
    assert [float(s.total.sum()) for s in statistics(ours)] == pytest.approx(
        [float(s.total.sum()) for s in statistics(theirs)]
    )


@pytest.fixture(scope="module")
def base(train, tmp_path_factory):
    """Two findings. Each test goes on from it."""
    train(cases("a", 60, [ANT, BEE]), folder := tmp_path_factory.mktemp("base") / "run", **PLAIN)
    return folder


def test_a_label_is_text_and_survives_pickle():
    label = Findings(["b"], ["a", "b"])
    assert label == "a=0|b=1" and pickle.loads(pickle.dumps(label)).present == {"b"}
    assert Targets.of([label], ["b", "c", "a"]).values.tolist() == [[1, -1, 0]]


@given(st.integers(0, 2**16), st.booleans())
def test_the_head_is_ridge_with_each_unknown_label_at_its_prevalence(seed, compact):
    random = np.random.default_rng(seed)
    hidden, values = torch.tensor(random.normal(size=(30, 100))), random.integers(-1, 2, (30, 3))
    values[:2] = [[0], [1]]
    weights, folds = torch.ones(30).double(), torch.tensor(random.integers(2, size=30))
    sums = Statistics.empty(100, CPU, compact, multi_label=True)
    sums.grow(2)
    sums.add(hidden, Targets(values[:, :2]), weights, folds)
    sums.grow(3)  # the third finding comes later, on the same images
    sums.add(hidden, Targets(np.where([0, 0, 1], values, -1), np.ones(30, bool)), weights, folds)
    labels = np.where(values < 0, np.nan, values)
    wanted = torch.tensor(np.nan_to_num(labels - np.nanmean(labels, 0)))
    expected = torch.linalg.solve(hidden.T @ hidden + 2 * torch.eye(100), hidden.T @ wanted)
    torch.testing.assert_close(Statistics.unpack(sums.pack(), CPU).solve(2.0), expected)


def test_each_finding_is_gated_as_a_choice_of_two_classes():
    logits = torch.randn(50, 2, 3, generator=torch.Generator().manual_seed(0)) / 4
    fusion = FindingsFusion(0.1)
    fusion.regroup(torch.zeros(0, 3))
    fusion.set_gate(logits, 0.5)
    for at in range(3):
        alone, pair = Fusion(0.1), torch.stack([logits[..., at], torch.zeros(50, 2)], -1)
        alone.set_gate(pair, 0.5)
        torch.testing.assert_close(fusion.threshold[at, 0], alone.threshold)
        torch.testing.assert_close(fusion.fused(logits)[0][:, at], alone.fused(pair)[0][:, 0])


@pytest.mark.parametrize("labelled", [1, 0.3])
def test_probabilities_are_true_and_the_threshold_is_near_the_best_f1(labelled):
    random = np.random.default_rng(0)
    truth = random.random((24_000, 2)) < [0.1, 0.4]
    hidden = torch.tensor(np.c_[truth * [1, 3] + random.normal(size=truth.shape), np.ones(24_000)])
    values = np.where(random.random(truth.shape) < labelled, truth, -1)[:12_000]
    sums, fusion = Statistics.empty(3, CPU, multi_label=True), FindingsFusion(0.1)
    sums.grow(2)
    fusion.regroup(torch.zeros(0, 2))
    sums.add(hidden[:12_000], Targets(values), torch.ones(12_000), torch.arange(12_000) % 2)
    calibrate_findings(fusion, sums, sums.trial_head(1.0), (torch.arange(1024) + 0.5) / 1024)
    found = fusion((hidden[12_000:] @ sums.solve(1.0))[:, None].float())[0].numpy()
    for p, y, cutoff in zip(found.T, truth[12_000:].T, fusion.cutoffs.tolist(), strict=True):
        for rows in np.array_split(p.argsort(), 6):
            assert p[rows].mean() == pytest.approx(y[rows].mean(), abs=0.06)
        f1 = [
            2 * (y & (p >= t)).sum() / (y.sum() + (p >= t).sum()) for t in np.r_[cutoff, 0:1:0.02]
        ]
        assert f1[0] > max(f1) - 0.015


def test_a_model_that_cannot_tell_does_not_give_every_image_the_finding():
    random = np.random.default_rng(0)
    hidden, values = torch.tensor(random.normal(size=(200, 50))), random.random((200, 4)) < 0.2
    sums, fusion = Statistics.empty(50, CPU, multi_label=True), FindingsFusion(0.1)
    sums.grow(4)
    fusion.regroup(torch.zeros(0, 4))
    sums.add(hidden, Targets(values * 1), torch.ones(200), torch.arange(200) % 2)
    calibrate_findings(fusion, sums, sums.trial_head(1e6), (torch.arange(1024) + 0.5) / 1024)
    found, _ = fusion((hidden @ sums.solve(1e6))[:, None].float())
    assert (found >= fusion.cutoffs).float().mean(0).max() < 0.7


@pytest.mark.parametrize("alike", [True, False])
def test_a_finding_with_few_labels_borrows_only_from_one_that_is_like_it(alike):
    random = np.random.default_rng(0)
    hidden = torch.tensor(random.normal(size=(3000, 200)))
    values = (hidden.numpy()[:, [0, 0 if alike else 1]] + random.normal(size=(3000, 2)) > 0) * 1
    values[400:, 1] = -1
    sums = Statistics.empty(200, CPU, multi_label=True)
    sums.grow(2)
    sums.add(hidden, Targets(values), torch.ones(3000), torch.arange(3000) % 2)
    mix = sums.borrowing(sums.trial_head(300.0))
    assert mix[:, 0].tolist() == pytest.approx([1, 0]) and bool(mix[0, 1] > 0) == alike


@pytest.mark.parametrize("preset", ["fast", "paper"])
def test_later_findings_are_learnt_and_the_old_ones_stay(train, preset):
    settings = {"preset": preset, "depth": "all", "multi_label": True}
    model = train(cases("a", 80, [ANT, BEE]), **settings)
    before = aurocs(model)
    model.learn(cases("b", 80, [CAT])).learn(cases("a", 80, [DOG]))
    after = aurocs(model)
    assert model.classes == FINDINGS
    at_once = aurocs(train(cases("a", 80), **settings))
    assert np.mean([*after.values()]) > np.mean([*at_once.values()]) - 0.05 > 0.7
    assert np.mean([before[name] - after[name] for name in before]) < 0.04
    assert [task.size for task in model.tasks] == [80, 80, 0]


def test_a_finding_on_learnt_images_is_as_if_it_had_come_with_them(base, one_by_one):
    images = cases("b", 60)
    model = bicrcl.load(base).learn(images.of([ANT, CAT])).learn(images)
    assert_same(model, bicrcl.load(base).learn(images))
    assert model.holdings.label(read_whole(images).samples[0]) == images.labels[0]
    assert len(model.learn(images).tasks) == 3  # nothing is new


def test_forgetting_takes_an_image_out_of_every_task_that_labelled_it(base, one_by_one, tmp_path):
    later = cases("b", 50)
    model = bicrcl.load(base).learn(later.of([ANT, CAT]), receipts=tmp_path / "r.csv")
    model.learn(later.of([DOG]))
    header, *rows = (tmp_path / "r.csv").read_text().splitlines()
    (tmp_path / "some.csv").write_text("\n".join([header, *rows[:3]]))
    model.forget(tmp_path / "some.csv").forget(later.take([3, 4]).of([CAT]))
    assert_same(model, bicrcl.load(base).learn(later.take(range(5, 50)).of([ANT, CAT, DOG])))
    assert [task.size for task in model.tasks] == [60, 45, 0]
    assert_same(model.forget(later.take(range(5, 50))), bicrcl.load(base))


def test_merged_sites_equal_one_that_learnt_it_all(base, one_by_one, train, tmp_path):
    lessons = {"one": cases("b", 40, [ANT, CAT]), "two": cases("a", 60, [DOG])}
    lessons["three"] = cases("a", 30, [DOG])
    for name, images in lessons.items():
        bicrcl.train(images, tmp_path / name, from_run=base)
    merged = bicrcl.train(from_run=tmp_path / "one", merge=tmp_path / "two")
    assert_same(merged, bicrcl.load(tmp_path / "one").learn(lessons["two"]))
    with pytest.raises(bicrcl.BicrclError, match="both learnt 30 of the images"):
        bicrcl.train(from_run=tmp_path / "two", merge=tmp_path / "three")


def test_retiring_and_renaming_are_exact(base, one_by_one, train):
    later = cases("b", 40, [ANT, CAT])
    model = bicrcl.load(base).learn(later).relabel(retire=[CAT])
    assert_same(model, bicrcl.load(base).learn(later.of([ANT])))
    with pytest.raises(bicrcl.BicrclError, match="cat was retired"):
        model.learn(later)
    model.forget(later)
    assert_same(model, bicrcl.load(base))
    names = [Findings(["emmet"] * (ANT in x.present), ["emmet"]) for x in later.labels]
    model.learn(ImageSet(later.samples, names)).relabel(rename={"emmet": ANT})
    assert_same(model, bicrcl.load(base).learn(later.of([ANT])))
    with pytest.raises(bicrcl.BicrclError, match="some images are labelled for both"):
        model.relabel(rename={BEE: ANT})
    with pytest.raises(bicrcl.BicrclError, match="emmet is now called ant"):
        model.learn(ImageSet(later.samples, names))


def flipped(images, name, rows):
    labels = [*images.labels]
    for row in rows:
        labels[row] = Findings(labels[row].present ^ {name}, labels[row].known)
    return ImageSet(images.samples, labels)


def test_another_label_for_a_learnt_finding_is_refused(base):
    with pytest.raises(bicrcl.BicrclError, match=r"1 images have been(?s:.*)learnt as ant=\d"):
        bicrcl.load(base).learn(flipped(cases("a", 60), ANT, [7]))


def test_a_correction_must_give_all_the_image_s_findings(base):
    learnt = cases("a", 60, [ANT, BEE])
    wrong, right = learnt.take([7]), flipped(learnt, ANT, [7]).take([7])
    with pytest.raises(bicrcl.BicrclError, match=r"does not give these again(?s:.*): bee=\d$"):
        bicrcl.train(right.of([ANT]), from_run=base, forget=wrong)
    model = bicrcl.train(right, from_run=base, forget=wrong)
    assert model.holdings.label(read_whole(right).samples[0]) == right.labels[0]


def test_counts_leave_out_unknown_labels_and_take_an_image_once(base):
    later, old = cases("b", 40), bicrcl.load(base)
    old.learn(later.of([CAT])).learn(later.of([DOG]))
    new = Model(old.run.copy(), old.compute).forget(later.take([0, 1])).relabel({DOG: "hound"})
    assert news(old.tasks, new.tasks).forgot == 2
    shares = new.summarise(later.samples)["training_labels"]
    assert shares["hound"] == pytest.approx(100 * later.take(range(2, 40)).counts[DOG] / 38)


def test_suspects_name_the_wrong_finding(base):
    right = cases("b", 80)
    wrong = flipped(right, CAT, [5])
    first = bicrcl.load(base).learn(wrong.of([ANT])).learn(wrong).suspects(wrong)[0]
    lists = ["|".join(sorted(x.labels[5].present)) or "No Finding" for x in (wrong, right)]
    assert [first["label"], first["suggested"]] == lists


def test_a_finding_whose_labels_are_reversed_is_noticed(base):
    lesson = cases("b", 40, [ANT, BEE])
    assert not bicrcl.load(base).learn(lesson).tasks[-1].contradicted
    (found,) = bicrcl.load(base).learn(flipped(lesson, BEE, range(40))).tasks[-1].contradicted
    assert found.label == BEE


@pytest.mark.parametrize("name", [ANT, CAT])
def test_positives_alone_are_refused_with_the_way_on(base, name):
    with pytest.raises(
        bicrcl.BicrclError, match=f"from the same source(?s:.*){name}: 12 of the 12"
    ):
        bicrcl.load(base).learn(cases("sick", 12, [name], share=1))


def test_a_task_in_which_no_image_is_healthy_is_refused_but_a_few_images_pass(base):
    pool = cases("b", 90, [ANT, BEE])
    sick = pool.take(at for at, label in enumerate(pool.labels) if label.present)
    with pytest.raises(bicrcl.BicrclError, match="images have a known finding"):
        bicrcl.load(base).learn(sick)
    assert bicrcl.load(base).learn(sick.take([0, 1])).tasks[-1].size == 2


def test_another_scanner_needs_more_negatives_than_the_usual_one(base):
    pool = cases("b", 120, [ANT])
    usual = pool.take(np.flatnonzero(pool.ranks() < np.where(pool.targets([ANT])[:, 0], 30, 5)))
    darker = [sample.file.read(sample.frame) // [2, 1, 3] for sample in usual.samples]
    other = read_dataset((np.uint8(darker), ["any"] * 35)).part("all").samples
    with pytest.raises(bicrcl.BicrclError, match="ant: 30 of the 35"):
        bicrcl.load(base).learn(ImageSet(other, usual.labels))
    assert bicrcl.load(base).learn(usual).tasks[-1].size == 35


def test_a_later_call_keeps_the_kind(findings_run, findings, tmp_path):
    more = ["--from", findings_run, "--out", tmp_path / "run"]
    command("bicrcl-train", findings / "test.csv", *more)
    model = bicrcl.load(tmp_path / "run")
    assert model.multi_label and [task.size for task in model.tasks] == [80, 0, 40]
