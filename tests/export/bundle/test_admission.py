"""A bad version does not go live, unless it is forced."""

import shutil

import pandas
import pytest

import bicrcl
from bicrcl.errors import CheckFailed
from bicrcl.history.lineage import lost_classes, still_held
from bicrcl.runtime.versions import Version
from bicrcl_export import export
from bicrcl_export.bundle import releases
from support import FINDINGS, ROOT, command, json_lines, write_classes


@pytest.fixture
def live(bundle, tmp_path):
    return shutil.copytree(bundle, tmp_path / "bundle")


def images(data, label, rows):
    return [(path, label) for path in sorted((data / "train" / label).iterdir())[rows]]


def assert_only_force_makes_it_live(bundle, arguments, cause, flag="--force"):
    before = Version.find(bundle).number
    other = {"--force": "--restore-withdrawn", "--restore-withdrawn": "--force"}[flag]
    message = command(*arguments, other, status=1).stderr
    assert cause in message and "next: " in message and f"{flag} overrides" in message
    assert Version.find(bundle).number == before
    command(*arguments, flag)
    rows = json_lines(command("bicrcl-release", bundle, "list", "--json"))[0]
    (now,) = [row for row in rows if row["state"] == "live"]
    assert now["version"] != before and cause in now["forced"][-1]["refusals"][0]
    assert "forced live" in command("bicrcl-release", bundle, "list").stdout


def test_a_failed_run_is_refused_under_any_number_until_it_passes(run, live, data, tmp_path):
    write_classes(tmp_path / "new" / "gnu", ["cat"], 60, "mislabelled")
    bicrcl.train(tmp_path / "new", harmed := tmp_path / "run", from_run=run, epochs=0)
    export(harmed, live, update=True, stage=True)
    command("bicrcl-eval", f"{live}@2", data, "--against", live, status=1)
    with pytest.raises(CheckFailed, match=r"is staged instead(?s:.*)verdict on version 2"):
        export(harmed, live, update=True, learners="conservative")
    command("bicrcl-eval", f"{live}@3", data, "--against", live, "--margin", 100)
    releases.promote(f"{live}@3")
    assert_only_force_makes_it_live(live, ["bicrcl-release", live, "promote", 2], "failed against")

    releases.promote(f"{live}@1", force=True)
    assert releases.prune(live, 0) == [2, 3]
    update = ["bicrcl-export", harmed, "--out", live, "--update"]
    assert_only_force_makes_it_live(live, update, "the recall of cat fell")
    releases.promote(f"{live}@1", force=True)
    assert_only_force_makes_it_live(live, ["bicrcl-release", live, "rollback"], "failed against")


def test_a_failed_threshold_does_not_condemn_the_live_run(run, screening_bundle, data, tmp_path):
    live = shutil.copytree(screening_bundle, tmp_path / "bundle")
    options = {"update": True, "positive": ["ant", "cat"]}
    export(run, live, threshold=1, stage=True, **options)
    command("bicrcl-eval", f"{live}@2", data, "--against", live, status=1)
    with pytest.raises(CheckFailed, match="sensitivity of `refer` fell"):
        export(run, live, threshold=1, **options)
    assert export(run, live, threshold=0.2, **options)["version"] == Version.find(live).number
    assert releases.rollback(live) == 1


def test_a_run_on_other_diseases_does_not_replace_the_live_one(train, live, tmp_path):
    other = tmp_path / "run"
    train(write_classes(tmp_path / "data", ["gnu", "hen"], 6), other, preset="paper", epochs=0)
    update = ["bicrcl-export", other, "--out", live, "--update"]
    assert_only_force_makes_it_live(live, update, "does not know ant, bee")
    command("bicrcl-release", live, "rollback")
    assert_only_force_makes_it_live(live, ["bicrcl-release", live, "promote", 2], "not know ant")


def test_forgotten_images_do_not_come_back(run, live, data):
    export(bicrcl.load(run).forget(images(data, "ant", slice(2))), live, update=True)
    cause = "still holds 2 images", "--restore-withdrawn"
    assert_only_force_makes_it_live(live, ["bicrcl-release", live, "rollback"], *cause)
    for arguments in (
        ["bicrcl-release", live, "promote", 1],
        ["bicrcl-export", run, "--out", live, "--update"],
    ):
        releases.promote(f"{live}@2")
        assert_only_force_makes_it_live(live, arguments, *cause)


def test_a_withdrawal_outlasts_a_rollback_to_before_those_images(run, live, tmp_path):
    holding = bicrcl.load(run).learn(new := write_classes(tmp_path / "new", ["ant"], 3, "more"))
    export(holding, live, update=True)
    export(bicrcl.load(run).learn(new).forget(new), live, update=True)
    releases.promote(live, 1)
    assert releases.prune(live, keep=5) == [2]
    with pytest.raises(CheckFailed, match="still holds 3 images"):
        export(holding, live, update=True, force=True)


def test_a_stale_run_is_refused_unless_it_has_learnt_the_same_images(run, live, tmp_path):
    first, second = (write_classes(tmp_path / x, ["ant"], 3, x) for x in ("first", "second"))
    export(bicrcl.train(first, tmp_path / "run2", from_run=run), live, update=True)
    stale = bicrcl.train(second, tmp_path / "stale", from_run=run)
    for source in (tmp_path / "stale", bicrcl.load(run).learn(second)):  # by ledger, and by history
        with pytest.raises(CheckFailed, match=r"lacks 3 images(?s:.*)run2, with --from"):
            export(source, live, update=True)
    stale.learn(first).save(tmp_path / "caught-up")
    assert export(stale, live, update=True)["version"] == Version.find(live).number


def test_a_run_that_lacks_only_later_labels_of_its_images_is_refused(train, findings, tmp_path):
    table = pandas.read_csv(findings / "train.csv")
    marks = table[["image"]].assign(**{x: table["findings"].str.contains(x) * 1 for x in FINDINGS})
    gaps = marks.copy()
    gaps.loc[:29, FINDINGS[0]] = -1
    train(gaps, stale := tmp_path / "stale", images=findings, multi_label=True, epochs=0)
    bicrcl.train(marks, tmp_path / "run2", from_run=stale, images=findings)
    export(tmp_path / "run2", live := tmp_path / "bundle", precision="fp32")
    for source in (stale, bicrcl.load(stale).learn(marks[:1], images=findings)):
        with pytest.raises(CheckFailed, match="lacks 30 images"):
            export(source, live, update=True)
    bicrcl.load(stale).learn(marks[:9], images=findings).save(tmp_path / "some")
    with pytest.raises(CheckFailed, match="lacks 21 images"):
        export(tmp_path / "some", live, update=True)
    bicrcl.train(marks, tmp_path / "all", from_run=tmp_path / "some", images=findings)
    assert export(tmp_path / "all", live, update=True)["version"] == Version.find(live).number


def test_labels_that_contradict_the_model_stop_an_update_with_no_gate(train, data, tmp_path):
    train(data, run := tmp_path / "run", epochs=0)
    export(run, live := tmp_path / "bundle", precision="fp32")
    write_classes(tmp_path / "new" / "bee", ["cat"], 15, "mislabelled")
    done = command("bicrcl-train", tmp_path / "new", "--from", run, "--out", tmp_path / "run2")
    assert "check these labels" in done.stderr
    update = ["bicrcl-export", tmp_path / "run2", "--out", live, "--update"]
    assert_only_force_makes_it_live(live, update, "15 images labelled bee contradict the model")


def test_forgetting_as_many_other_images_is_not_enough(run, data):
    first, second = (images(data, "cat", rows) for rows in (slice(2), slice(2, 4)))
    ours, theirs = bicrcl.load(run).forget(first), bicrcl.load(run).forget(second)
    assert still_held(ours.tasks, theirs.tasks) == 2
    assert still_held(ours.tasks, theirs.forget(first[:1]).tasks) == 1
    assert still_held(ours.tasks, theirs.forget(first[1:]).tasks) == 0


def test_a_class_may_go_by_retiring_renaming_or_forgetting(run, data):
    old, new = bicrcl.load(run), bicrcl.load(run).relabel({"ant": "emmet", "bee": "cat"}, "dog")
    new.forget(images(data, "eel", slice(None)))
    assert new.classes == ["emmet", "cat", "fox"]
    assert lost_classes(old, new) == lost_classes(new, old) == []
    assert new.evaluate(data, against=old, margin=100)["against"]["retired_classes"] == [
        "dog",
        "eel",
    ]


def test_an_old_bundle_knows_its_tasks_in_a_run_that_went_on(tmp_path):
    folder = ROOT / "tests" / "fixtures" / "format3"
    model = bicrcl.load(folder / "run", backbone=folder / "backbone")
    live = shutil.copytree(folder / "bundle", tmp_path / "bundle")
    export(model.forget(write_classes(tmp_path / "data", ["dog"], 12)), live, update=True)
    with pytest.raises(CheckFailed, match="still holds 12 images"):
        releases.rollback(live)
    assert releases.prune(live, keep=5) == [1]


@pytest.mark.parametrize(
    "arguments",
    ["bicrcl-release {live} list", "bicrcl-export {run} --out {live} --update --stage"],
)
def test_force_is_only_for_going_live(arguments, run, live):
    words = arguments.format(run=run, live=live).split()
    assert "--force is for" in command(*words, "--force", status=2).stderr
