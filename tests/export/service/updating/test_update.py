"""`bicrcl-update`, on a small clinic."""

import json
import shutil
import subprocess
import sys
from collections import Counter
from types import SimpleNamespace

import filelock
import pandas
import pytest

import bicrcl
import bicrcl_export
from bicrcl.errors import BicrclError
from bicrcl.history.records import total_images
from bicrcl.runtime.bundle import Bundle
from bicrcl.runtime.versions import Version
from bicrcl_export.graphs import trace_cache
from reviewing import KNOWN, NEW, copy_clinic, learnt, settings_in
from support import (
    CLASSES,
    FINDINGS,
    command,
    contents,
    findings_table,
    json_lines,
    picture,
    statistics,
    write_classes,
)

OLD = dict.fromkeys(KNOWN, 12)


@pytest.fixture
def clinic(shared, train, tmp_path):
    return copy_clinic(shared, train, tmp_path / "clinic")


def update(clinic, *words, status=0):
    same = ["--run", clinic.run, "--reference", clinic.reference, "--work", clinic.work]
    return command("bicrcl-update", clinic.bundle, *words, *same, status=status)


def week(clinic, number, classes=KNOWN, count=3):
    return write_classes(clinic.work.parent / f"week{number}", classes, count, f"week{number}-")


def mislabelled(clinic):
    folder = week(clinic, 99, ["ant"], 15)
    (folder / "ant").rename(folder / "bee")
    return folder


def on_disk(clinic):
    """The versions' numbers, and how many folders there are of runs."""
    numbers = [row["version"] for row in bicrcl_export.list_versions(clinic.bundle)]
    return numbers, len([*clinic.work.glob("runs/*")])


def test_week_after_week_it_keeps_only_what_a_rollback_needs(clinic):
    given = contents(clinic.run)
    for number in range(1, 4):
        done = update(clinic, week(clinic, number))
        assert f"Version {number + 1} is live" in done.stdout and "could have shown" in done.stdout
    assert learnt(clinic) == dict.fromkeys(KNOWN, 21) and on_disk(clinic) == ([3, 4], 2)
    assert contents(clinic.run) == given
    assert "Nothing is new" in update(clinic, week(clinic, 3)).stdout
    listed = command("bicrcl-release", clinic.bundle, "list", cwd=clinic.work.parent).stdout
    assert "4: from work/runs/2" in listed and "learnt 9 images: " in listed

    shutil.rmtree(clinic.run)  # it is not needed any more
    command("bicrcl-release", clinic.bundle, "rollback")
    update(clinic, week(clinic, 4, [NEW], 12))
    assert learnt(clinic) == dict.fromkeys(KNOWN, 18) | {NEW: 12} and on_disk(clinic) == ([3, 5], 2)
    assert bicrcl.load(clinic.bundle).predict(picture(NEW, "unseen"))[0]["label"] == NEW
    refusal = update(clinic, week(clinic, 5), status=1).stderr
    assert f"add images of {NEW} to the reference set, or pass --allow-missing" in refusal
    update(clinic, week(clinic, 5), "--allow-missing")


def test_a_version_scores_each_reference_image_once(clinic, monkeypatch):
    scored, score = Counter(), Bundle.answer

    def counting(bundle, images, decoded):
        scored[bundle.number] += len(images)
        return score(bundle, images, decoded)

    monkeypatch.setattr(Bundle, "answer", counting)
    update(clinic, week(clinic, 1), "--positive", "ant", "--sensitivity", "90")
    count = len([*clinic.reference.glob("*/*")])
    assert scored == {1: count, 2: count}
    write_classes(clinic.reference, ["ant"], 2, "more-")
    (result,) = json_lines(update(clinic, week(clinic, 2), "--json"))
    assert scored == {1: count, 2: count + 2, 3: count + 2}
    new, old = (bicrcl.load(f"{clinic.bundle}@{number}") for number in (3, 2))
    assert json.loads(json.dumps(new.evaluate(clinic.reference, old))) == result["gate"]

    (clinic.work / "answers/3.json").write_text("damaged")
    scored.clear()
    update(clinic, week(clinic, 3))
    assert scored == {3: count + 2, 4: count + 2}
    assert sorted(file.stem for file in clinic.work.glob("answers/*")) == ["3", "4"]


def test_runs_share_their_unchanged_increments_and_can_still_merge(clinic, tmp_path):
    for number in (1, 2, 3):
        update(clinic, week(clinic, number))
    run = max(clinic.work.glob("runs/*"))
    assert [file.stat().st_nlink for file in sorted(run.glob("increment.*"))] == [2, 2, 1]
    update(clinic, "--forget", week(clinic, 2))
    (run,) = clinic.work.glob("runs/*")
    bicrcl.train(week(clinic, 4), tmp_path / "site", from_run=clinic.run)
    bicrcl.train(week(clinic, 5), tmp_path / "host", from_run=tmp_path / "site", merge_megabytes=0)
    joint = bicrcl.train(None, tmp_path / "joint", from_run=tmp_path / "host", merge=[run])
    assert statistics(joint)[0].mass.sum(0).tolist() == pytest.approx([12 + 4 * 3] * len(KNOWN))


def test_a_model_of_findings_follows_a_growing_table(
    findings, findings_bundle, findings_run, tmp_path
):
    site = SimpleNamespace(
        bundle=shutil.copytree(findings_bundle, tmp_path / "bundle"),
        run=findings_run,
        reference=findings / "test.csv",
        work=tmp_path / "work",
    )

    def after(*words, status=0):
        done = update(site, *words, "--force", status=status)
        manifest = Version.find(site.bundle).manifest
        assert len(manifest.thresholds) == len(manifest.classes)
        return done, total_images(manifest.tasks)

    table = findings_table(tmp_path / "new", CLASSES[:5], 50, "new")
    rows = pandas.read_csv(table)
    for name in CLASSES[:5]:
        rows[name] = rows["findings"].str.contains(name).astype(int)

    def written(name, some, names=FINDINGS):
        some[["image", *names]].to_csv(file := table.with_name(name), index=False)
        return file

    assert after(written("first.csv", rows[:30]))[1] == 110
    assert after(written("grown.csv", rows))[1] == 130
    assert after("--forget", written("gone.csv", rows[:2]))[1] == 128
    assert on_disk(site) == ([4], 1)

    # The table gains a finding, and still lists what was forgotten before and what is now.
    wider = written("wider.csv", rows, CLASSES[:5])
    done, images = after(wider, "--forget", written("gone.csv", rows[2:3]))
    assert "leaving out 3 forgotten images" in done.stderr and images == 127
    live = bicrcl.load(site.bundle)
    assert live.classes == [*FINDINGS, CLASSES[4]]
    assert live.thresholds == bicrcl.load(max(site.work.glob("runs/*"))).thresholds
    assert "Nothing is new" in after(wider)[0].stdout
    listed = command("bicrcl-release", site.bundle, "list").stdout
    assert f"these positives: {CLASSES[4]} ({rows[3:][CLASSES[4]].sum()})" in listed

    rows.loc[3, FINDINGS[0]] ^= 1
    corrected = written("corrected.csv", rows[3:4])
    assert "learnt under another label" in after(corrected, status=2)[0].stderr
    assert f"{CLASSES[4]}=" in after(corrected, "--forget", corrected, status=2)[0].stderr
    assert after(written("whole.csv", rows[3:4], CLASSES[:5]), "--forget", corrected)[1] == 127


def test_ctrl_c_says_how_to_go_on(clinic, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("bicrcl_export.service.updating.update._stage", interrupt)
    assert "run the same command again" in update(clinic, week(clinic, 1), status=130).stderr


def test_a_refused_lesson_leaves_the_live_version_and_has_ways_on(clinic):
    done = update(clinic, wrong := mislabelled(clinic), "--json", status=1)
    (result,) = json_lines(done)
    assert (result["live"], result["gate"]["against"]["passed"]) == (False, False)
    assert "the 15 images labelled bee contradict the model" in done.stderr
    assert learnt(clinic) == OLD and on_disk(clinic) == ([1, 2], 1)
    assert f"`bicrcl-release {clinic.bundle}@2 promote --force`" in done.stderr
    command("bicrcl-release", f"{clinic.bundle}@2", "promote", status=1)

    (wrong / "bee").rename(wrong / "ant")
    update(clinic, wrong)
    assert learnt(clinic) == OLD | {"ant": 27} and on_disk(clinic) == ([1, 3], 1)


def test_force_makes_it_live_and_the_next_lesson_is_judged_for_itself(clinic):
    update(clinic, mislabelled(clinic), "--force")
    assert "forced live" in command("bicrcl-release", clinic.bundle, "list").stdout
    update(clinic, week(clinic, 1, ["cat"]))


def test_forgetting_leaves_no_run_or_version_with_those_images(clinic, tmp_path):
    update(clinic, week(clinic, 1), "--receipts", receipts := tmp_path / "receipts.csv")
    update(clinic, week(clinic, 2))
    shutil.rmtree(week(clinic, 1))
    assert "forgot 9 images" in update(clinic, "--forget", receipts).stdout
    assert learnt(clinic) == dict.fromkeys(KNOWN, 15) and on_disk(clinic) == ([4], 1)
    old = clinic.work.parent / "old"
    for label in KNOWN[1:]:
        shutil.rmtree(old / label)
    (old / "ant" / "train000.png").unlink()
    assert "still holds 11 forgotten images" in update(clinic, "--forget", old, "--force").stderr


def test_a_forgetting_that_was_cut_short_as_it_went_live_is_finished(clinic, monkeypatch):
    update(clinic, week(clinic, 1))
    with monkeypatch.context() as patch:
        patch.setattr("bicrcl_export.bundle.releases.prune", lambda *_: None)
        update(clinic, "--forget", week(clinic, 1))
    assert on_disk(clinic) == ([1, 2, 3], 2)
    assert "forgotten already" in update(clinic, "--forget", week(clinic, 1), status=2).stderr
    assert on_disk(clinic) == ([1, 3], 1)


def test_forgotten_images_are_not_learnt_again_unasked(clinic, tmp_path):
    update(clinic, everything := week(clinic, 1))
    shutil.copytree(everything / "ant", (withdrawn := tmp_path / "withdrawn") / "ant")
    assert "leaving out 3 forgotten" in update(clinic, everything, "--forget", withdrawn).stderr
    write_classes(everything, ["cat"], 2, "later")
    assert "leaving out 3 forgotten" in update(clinic, everything, "--force").stderr
    assert learnt(clinic) == {"ant": 12, "bee": 15, "cat": 17}
    assert "--restore-withdrawn" in update(clinic, withdrawn, status=1).stderr
    update(clinic, withdrawn, "--restore-withdrawn")
    assert "leaving out" not in update(clinic, everything).stderr
    shutil.copytree(withdrawn / "ant", tmp_path / "corrected" / "bee")
    update(clinic, tmp_path / "corrected", "--forget", withdrawn, "--force")
    assert learnt(clinic) == {"ant": 12, "bee": 18, "cat": 17}


def test_a_pass_outlasts_the_version_that_it_was_against(clinic, tmp_path):
    (clinic.reference / "cat").rename(tmp_path / "cat")
    update(clinic, week(clinic, 1), status=1)
    (tmp_path / "cat").rename(clinic.reference / "cat")
    for number in (1, 2):
        update(clinic, week(clinic, number))
    assert "failed" not in command("bicrcl-release", clinic.bundle, "list").stdout
    assert bicrcl_export.rollback(clinic.bundle) == 3


def test_reference_images_are_never_learnt(clinic):
    assert "holds only\n  30 reference images" in update(clinic, clinic.reference, status=1).stderr
    shutil.copy(clinic.reference / "ant" / "reference000.png", week(clinic, 1) / "ant")
    assert "leaving out 1 reference images" in update(clinic, week(clinic, 1)).stderr
    assert learnt(clinic) == dict.fromkeys(KNOWN, 15)


def test_the_threshold_is_set_again_for_the_first_sensitivity(clinic):
    screening = {"positive": "bee", "sensitivity": 90, "check": clinic.reference}
    first = bicrcl_export.export(clinic.run, clinic.bundle, update=True, **screening)
    write_classes(clinic.reference, [NEW], 10, "reference")
    options = {"run": clinic.run, "reference": clinic.reference, "work": clinic.work}
    result = bicrcl_export.update(clinic.bundle, week(clinic, 1, ["ant", NEW], 12), **options)
    live = bicrcl.load(clinic.bundle)
    assert result["live"] and live.screening.positive == ["bee", NEW]
    assert live.screening.threshold != first["screening"]["threshold"]
    again = live.evaluate(clinic.reference, sensitivity=90)["screening"]
    assert live.screening.threshold == again["threshold"]
    assert live.manifest.threshold_basis.positives == 20


def test_it_finds_a_run_that_commands_made_and_stages_on_request(clinic, tmp_path):
    bicrcl.train(week(clinic, 1), tmp_path / "run2", from_run=clinic.run, device="cpu")
    bicrcl_export.export(tmp_path / "run2", clinic.bundle, update=True)
    assert "Version 3 is staged" in update(clinic, week(clinic, 2), "--stage").stdout
    command("bicrcl-release", clinic.bundle, "promote", "--gated")
    assert learnt(clinic) == dict.fromkeys(KNOWN, 18)
    bicrcl_export.rollback(clinic.bundle)
    (tmp_path / "run2").rename(tmp_path / "moved")
    assert "is not the run of the live version" in update(clinic, week(clinic, 3), status=2).stderr
    assert on_disk(clinic) == ([1, 2, 3], 1)


def test_wrong_calls_are_refused_and_change_nothing(clinic, tmp_path):
    def refused(message, data=week(clinic, 1), bundle=clinic.bundle, **options):  # noqa: B008
        same = {"run": clinic.run, "reference": clinic.reference, "work": clinic.work}
        with pytest.raises(BicrclError, match=message) as error:
            bicrcl_export.update(bundle, data, **same | options)
        assert error.value.exit_status == 2

    refused("DATA is missing", None)
    refused("no such file", tmp_path / "nothing")
    refused("name .*bundle$", bundle=f"{clinic.bundle}@1")
    refused("lies inside", work=clinic.reference / "work")
    refused("holds other files", work=clinic.sources[0])
    refused("keep it apart", receipts=clinic.work / "receipts.csv")
    refused("leave out --stage", force=True, stage=True)
    refused("--positive goes together", sensitivity=95)
    refused("did you mean 'margin'", margins=5)
    refused("none of its classes", reference=write_classes(tmp_path / "other", ["gnu"], 2))
    refused("holds the runs of", bundle=shutil.copytree(clinic.bundle, tmp_path / "copy"))
    with filelock.FileLock(clinic.work / ".update-lock"):
        refused("another update is using it")
    assert on_disk(clinic) == ([1], 0)


# An update is killed where it first calls one of these.
KILLED_AT = [
    "bicrcl.run.model:learn_task",
    "bicrcl.run.run:write_manifest",
    "bicrcl_export.exporting:Selector",
    "bicrcl_export.bundle.releases:flush_tree",
    "bicrcl_export.service.updating.update:load",
    "bicrcl_export.bundle.releases:promote",
    "bicrcl_export.bundle.publishing:write_index",
    "bicrcl_export.bundle.releases:prune",
    "bicrcl_export.bundle.releases:shelve_all_but",
    "bicrcl_export.service.updating.workspace:shutil",
]
KILLER = """
import importlib, json, os, signal, sys
from pathlib import Path
import bicrcl_export.exporting, bicrcl_export.service.updating.update
from bicrcl_export.graphs import trace_cache

class Kill:
    def __call__(self, *arguments, **options):
        os.kill(os.getpid(), signal.SIGKILL)
    rmtree = __call__

trace_cache.trace_folder = lambda: Path(sys.argv[1])
for place, folder in json.loads(sys.argv[2]).items():
    if not (child := os.fork()):
        module, name = place.split(":")
        setattr(importlib.import_module(module), name, Kill())
        os.chdir(folder)
        bicrcl_export.update("bundle", "week3", run="run", reference="reference", work="work")
        os._exit(0)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL, place
"""


@pytest.mark.slow
def test_kill_9_at_any_stage_leaves_a_whole_version_live_and_loses_nothing(clinic, tmp_path):
    for number in (1, 2):
        update(clinic, week(clinic, number))
    week(clinic, 3)
    copies = {
        place: str(shutil.copytree(clinic.work.parent, tmp_path / str(number)))
        for number, place in enumerate(KILLED_AT)
    }
    script = [sys.executable, "-c", KILLER, trace_cache.trace_folder(), json.dumps(copies)]
    subprocess.run(script, check=True)
    promoted = KILLED_AT.index("bicrcl_export.bundle.releases:prune")
    for number in range(len(KILLED_AT)):
        copy = settings_in(tmp_path / str(number))
        assert Version.find(copy.bundle).number == 3 + (number >= promoted), KILLED_AT[number]
        assert bicrcl.load(copy.bundle).predict(picture("ant", "unseen"))[0]["label"] == "ant"
        update(copy, week(copy, 3))
        versions, runs = on_disk(copy)
        assert learnt(copy) == dict.fromkeys(KNOWN, 21) and len(versions) == runs == 2
        assert not [*copy.work.rglob(".*.partial")]
        assert bicrcl_export.rollback(copy.bundle) == 3
