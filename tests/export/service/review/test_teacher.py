"""Lessons and versions, without a browser."""

import contextlib
import json
import shutil
import sqlite3
import threading
from dataclasses import replace

import numpy as np
import pytest

import bicrcl
import bicrcl_export
from bicrcl.errors import BicrclError
from bicrcl_export.service.review.desk import open_desk
from bicrcl_export.service.review.pages import create_app
from bicrcl_export.service.review.store import Conflict
from bicrcl_export.service.updating import update
from reviewing import (
    KNOWN,
    NEW,
    all_read,
    arrive,
    copy_clinic,
    fresh,
    learnt,
    plan,
    states,
    teach,
    text,
    until,
    waiting,
)
from support import command, contents, write_classes

OLD, TAB = dict.fromkeys(KNOWN, 12), 7


@pytest.fixture
def clinic(shared, train, tmp_path):
    return copy_clinic(shared, train, tmp_path / "clinic")


@pytest.fixture
def desk(clinic):
    with open_desk(clinic) as desk:
        yield all_read(desk)


def numbers(clinic):
    return [row["version"] for row in bicrcl_export.list_versions(clinic.bundle)]


def test_a_lesson_is_what_the_command_makes_of_the_exported_table(desk, clinic, tmp_path):
    before = contents(clinic.run), contents(clinic.sources[0])
    desk.decide(waiting(desk, NEW), NEW)
    action = desk.decide(waiting(desk, "_ant_")[:3], "ant", TAB)
    desk.versions.promote(teach(desk))
    (table := tmp_path / "labels.csv").write_text(desk.table()[0], "utf-8", newline="")
    options = {"from_run": clinic.run, "group_by": "patient", "holdout": 0, "device": "cpu"}
    by_command, by_page = bicrcl.train(table, **options), bicrcl.load(clinic.bundle)
    assert by_page.classes == by_command.classes == [*bicrcl.load(clinic.run).classes, NEW]
    answers = (model.predict_proba(clinic.sources[0]) for model in (by_command, by_page))
    np.testing.assert_allclose(*answers, atol=1e-4)
    assert (contents(clinic.run), contents(clinic.sources[0])) == before
    assert not [path for path in clinic.work.rglob("*") if path.suffix == ".png"]
    with pytest.raises(Conflict, match="nothing new"):
        teach(desk)
    with pytest.raises(Conflict, match="too late"):
        desk.undo(TAB, action)


def test_a_version_cannot_go_live_once_what_it_learnt_has_changed(desk, clinic):
    action = desk.decide(cases := waiting(desk, NEW), NEW, TAB)
    lesson = teach(desk)
    desk.decide(waiting(desk, "_ant_")[:1], "ant")
    assert desk.versions.standing(lesson) == "ready"  # a further label is no reason to wait
    desk.undo(TAB, action)
    with pytest.raises(Conflict, match="cannot go live"):
        desk.versions.promote(lesson)
    desk.decide(cases, NEW)
    assert desk.versions.standing(lesson) == "ready"

    desk.withdraw(cases[0], None)
    assert numbers(clinic) == [1] and not any((clinic.work / "runs").iterdir())
    with pytest.raises(Conflict, match="cannot go live"):
        desk.versions.promote(lesson)
    assert teach(desk).version == 3  # a number is never used twice


def test_a_run_that_a_command_has_exported_again_is_not_deleted(desk, clinic):
    desk.decide(waiting(desk, NEW), NEW)
    run = desk.versions.run_from(teach(desk)).folder
    bicrcl_export.export(run, clinic.bundle, update=True, stage=True)
    desk.decide(waiting(desk, "_ant_")[:2], "ant")
    teach(desk)
    assert numbers(clinic) == [1, 3, 4]
    bicrcl_export.promote(clinic.bundle, 3)
    assert plan(desk).counts == {"ant": 2}
    assert desk.versions.standing(desk.store.lessons()[-1]) == "outdated"


def test_a_withdrawal_reaches_the_given_run_and_no_rollback_undoes_it(clinic):
    old = clinic.work.parent / "old"
    (old / "ant" / "train000.png").rename(learnt_file := clinic.sources[0] / "P7_learnt.png")
    with open_desk(clinic) as desk:
        all_read(desk).decide(waiting(desk, NEW), NEW)
        desk.withdraw(None, "P7")
        learnt_file.unlink()  # forgetting needs no file
        late = arrive(clinic.work.parent, "dog", 7)
        until(lambda: str(late) in [case.path for case in desk.inbox.cases()])
        assert not waiting(desk, "P7_")
        desk.versions.promote(teach(desk, only_withdrawals=True))
        assert learnt(clinic) == OLD | {"ant": 11}
        with pytest.raises(Conflict, match="withdrawn"):
            desk.versions.roll_back(2, 1, True)
        assert desk.versions.leftovers() == [f"{clinic.bundle}@1", str(clinic.run)]
        assert "older copies may still hold them" in text(desk, "/history")
        desk.store.restore(None, "P7")
        assert len(waiting(desk, "P7_")) == 5
        desk.decide(waiting(desk, "P7_heron"), NEW)
        assert plan(desk).counts == {NEW: 12}
        with pytest.raises(Conflict, match="since been removed"):  # the bundle's own rule
            desk.versions.roll_back(2, 1, True)


def test_a_rollback_names_only_the_versions_that_the_live_one_came_from(clinic):
    with open_desk(clinic) as desk:
        for name in ("P1_ant", "P2_ant"):
            all_read(desk).decide(waiting(desk, name), "ant")
            desk.versions.promote(teach(desk))
        desk.versions.roll_back(3, 2, False)
        desk.withdraw(None, "P1")
        desk.versions.promote(teach(desk, only_withdrawals=True))
        assert "also undoes what version <bdi>2</bdi> taught" in text(desk, "/history")


def test_a_lesson_that_passes_still_shows_a_label_that_the_model_rejects(clinic):
    with open_desk(clinic) as desk:
        all_read(desk).decide(waiting(desk, "_bee_"), "bee")
        desk.decide(slip := waiting(desk, "P1_ant"), "cat")
        lesson = teach(desk)
        assert [case.id for case in desk.doubted(desk.teacher.ledger())] == [slip[0].id]
        said = text(desk, "/teach")
        assert "passed the check" in said and "1 label to look at again" in said
        desk.versions.promote(lesson)
        assert "to look at again" not in text(desk, "/teach")


def test_reference_images_are_neither_shown_nor_learnt(clinic):
    shutil.copy(clinic.reference / "ant" / "reference000.png", clinic.sources[0] / "copy.png")
    with open_desk(clinic) as desk:
        assert not waiting(all_read(desk), "copy")
        write_classes(clinic.reference, [NEW], 4, "in")  # four of the incoming ones
        desk.decide(waiting(desk, NEW), NEW)
        lesson = teach(desk)
        assert "It learnt 8 labels" in text(desk, "/teach")
        assert plan(desk).counts == {NEW: 8} and not lesson.outcome["unchecked"]
        assert "4 labels will not be taught.</strong> They are of reference" in text(desk, "/teach")
        assert len(desk.table()[0].splitlines()) == 1 + 8


def test_a_label_stays_with_the_pixels_and_not_with_the_name(desk, clinic):
    moved, replaced, *_ = cases = waiting(desk, NEW)
    desk.decide(cases, NEW)
    shutil.move(moved.path, clinic.sources[0] / "moved.png")
    shutil.move(arrive(clinic.work.parent, "dog", 50), replaced.path)
    assert create_app(desk).test_client().get(f"/cases/{replaced.id}/whole.png").status_code == 404
    until(lambda: waiting(desk, NEW) and desk.inbox.is_unchanged(moved.id))
    assert plan(desk).counts == {NEW: 11} and states(desk, [replaced]) == ["missing"]
    assert "moved.png" in desk.table()[0] and replaced.path not in desk.table()[0]


def test_a_lesson_that_breaks_says_why_and_leaves_nothing(desk, clinic, monkeypatch):
    desk.decide(waiting(desk, NEW), NEW)
    asked_again = threading.Event()

    def load(*_, **__):
        asked_again.wait(120)
        raise BicrclError("the disk is full")

    monkeypatch.setattr(update, "load", load)
    desk.teacher.start([])
    with pytest.raises(Conflict, match="being taught"):
        desk.teacher.start([])
    asked_again.set()
    desk.teacher.wait()
    assert "the disk is full" in text(desk, "/teach") and "Teach the model" in text(desk, "/teach")
    assert numbers(clinic) == [1] and not any((clinic.work / "runs").iterdir())


def test_a_threshold_is_kept_and_gated_and_a_new_class_can_be_referred(clinic):
    bicrcl_export.export(clinic.run, clinic.bundle, update=True, positive=["bee"], threshold=0.5)
    with open_desk(clinic) as desk:
        all_read(desk).decide(waiting(desk, NEW), NEW)
        assert f'name="refer" value="{NEW}" checked' in text(desk, "/teach")
        desk.versions.promote(teach(desk, refer=[NEW]))
        assert "Should be referred" in text(desk, "/teach")
    screening = bicrcl.load(clinic.bundle).screening
    assert (screening.positive, screening.threshold) == (["bee", NEW], 0.5)


def test_the_page_does_not_teach_back_what_commands_have_corrected(clinic, tmp_path):
    with open_desk(clinic) as desk:
        all_read(desk).decide(cases := waiting(desk, NEW), NEW)
        desk.versions.promote(lesson := teach(desk))
        changes = {"forget": ([cases[0].path], [NEW]), "rename": {NEW: "egret"}, "device": "cpu"}
        bicrcl.train(
            None, tmp_path / "run3", from_run=desk.versions.run_from(lesson).folder, **changes
        )
        bicrcl_export.export(tmp_path / "run3", clinic.bundle, update=True)
        (tmp_path / "run3").rename(tmp_path / "moved")
        until(lambda: "egret" in desk.inbox.view.model.classes)
        assert "is not the run of the live version" in text(desk, "/teach")
        assert states(desk, cases) == ["unknown"] * 12
        assert "Choose the class" in until(lambda: desk.inbox.next(1) and text(desk, "/"))
    with open_desk(replace(clinic, run=tmp_path / "moved")) as desk:
        assert not plan(all_read(desk)).size
        assert [desk.store.cases[case.id].label for case in cases] == [None] + ["egret"] * 11
        assert desk.store.cases[cases[0].id].is_withdrawn


def test_the_page_and_the_command_take_turns_on_one_work_folder(desk, clinic, tmp_path):
    desk.decide(cases := waiting(desk, NEW), NEW)
    desk.versions.promote(teach(desk))
    options = {"run": clinic.run, "reference": clinic.reference, "work": clinic.work}
    more = write_classes(tmp_path / "more", ["bee"], 3, "more")
    forget = [cases[0].path], [NEW]
    bicrcl_export.update(clinic.bundle, more, forget=forget, allow_missing=True, **options)
    desk.decide(waiting(desk, "_ant_")[:2], "ant")
    desk.versions.promote(teach(desk))
    assert learnt(clinic) == OLD | {"ant": 14, "bee": 15, NEW: 11}


def test_only_the_last_few_of_the_pages_versions_are_kept(desk, clinic):
    for case in waiting(desk, "_ant_")[:4]:
        desk.decide([case], "ant")
        desk.versions.promote(teach(desk))
    assert numbers(clinic) == [1, 3, 4, 5] and len([*(clinic.work / "runs").iterdir()]) == 3


def by_command(clinic, source, name, data=None, **options):
    """As the manual has it: train, and export with --update."""
    bicrcl.train(data, out := clinic.work.parent / name, from_run=source, device="cpu", **options)
    bicrcl_export.export(out, clinic.bundle, update=True)
    return out


def exported(desk, file):
    file.write_text(desk.table()[0], "utf-8", newline="")
    return file


@pytest.mark.parametrize("run_is_kept", [True, False])
def test_labels_that_commands_taught_and_took_out_are_not_taught_back(
    clinic, tmp_path, run_is_kept
):
    with open_desk(clinic) as desk:
        all_read(desk).decide(cases := waiting(desk, NEW), NEW)
        table = exported(desk, tmp_path / "labels.csv")
    forgotten, corrected = [cases[0].path, cases[1].path], ([cases[1].path], ["cat"])
    second = by_command(clinic, clinic.run, "run2", table, holdout=0)
    third = by_command(clinic, second, "run3", corrected, forget=(forgotten, [NEW] * 2), holdout=0)
    if not run_is_kept:
        shutil.rmtree(second)
    with open_desk(replace(clinic, run=third)) as desk:
        gone = "forgotten" if run_is_kept else "held back"
        assert states(all_read(desk), cases) == [gone, "overruled"] + ["taught"] * 10
        assert not plan(desk).size and len(desk.table()[0].splitlines()) == 1 + 10
        assert "It learnt 12 images. It holds 48 images" in text(desk, "/history")
        # A version's images have the labels that it had, and not today's.
        assert ("12 images" in text(desk, f"/labels?version=2&class={NEW}")) == run_is_kept
        desk.decide(fresh(desk, cases[1:2]), NEW)
        assert states(desk, cases[1:2]) == ["to correct"]


def test_a_version_whose_run_is_gone_is_no_way_back_for_a_withdrawn_patient(desk, clinic, tmp_path):
    desk.decide(waiting(desk, NEW), NEW)
    second = by_command(clinic, clinic.run, "run2", exported(desk, tmp_path / "l.csv"), holdout=0)
    bicrcl_export.promote(clinic.bundle, 1, force=True)
    desk.withdraw(None, "P3")
    desk.versions.promote(teach(desk))
    desk.versions.roll_back(3, 1, True)
    with pytest.raises(Conflict, match="it holds images that have been withdrawn"):
        desk.versions.roll_back(1, 2, True)
    shutil.rmtree(second)
    with pytest.raises(Conflict, match="cannot tell"):
        desk.versions.roll_back(1, 2, True)
    assert "Make version 2 live" not in text(desk, "/history") and learnt(clinic) == OLD


def test_a_withdrawal_leaves_no_diagnosis_in_the_work_folder(desk, clinic):
    def mentions():
        files = (path for path in clinic.work.rglob("*") if path.is_file())
        return [path.name for path in files if b"rarity" in path.read_bytes()]

    rare = arrive(clinic.work.parent, "rarity", 40)
    desk.decide(until(lambda: waiting(desk, rare.name)), "rarity", TAB)
    desk.classes()
    desk.store.entitle("rarity", "A great rarity")
    desk.versions.promote(teach(desk))
    assert "review.sqlite" in mentions()
    desk.withdraw(None, "P40")
    bicrcl_export.promote(clinic.bundle, teach(desk).version)
    until(lambda: numbers(clinic) == [1, 3] and "rarity" not in desk.classes())
    until(lambda: not desk.versions.busy.locked())
    assert mentions() == [] and "rarity" not in text(desk, "/history")
    assert "deleted because it held images that have been withdrawn" in text(desk, "/history")
    with pytest.raises(BicrclError, match="forgotten images"):  # the command keeps it out too
        places = {"run": clinic.run, "reference": clinic.reference, "work": clinic.work}
        bicrcl_export.update(clinic.bundle, ([rare], ["ant"]), **places)


@pytest.mark.parametrize("group_by", [None, r"_(\d+)\.png"])
def test_a_withdrawal_holds_under_any_later_grouping(clinic, group_by):
    with open_desk(clinic) as desk:
        all_read(desk).withdraw(None, "P3")
    arrive(clinic.work.parent, "dog", 3)
    teaching = clinic.teaching.model_copy(update={"group_by": group_by})
    with open_desk(replace(clinic, teaching=teaching)) as desk:
        assert len(waiting(all_read(desk))) == 44 and not waiting(desk, "P3_")


def test_an_image_that_is_moved_to_another_patient_goes_with_that_one(desk, clinic):
    desk.decide(cases := waiting(desk, "P1_ant"), "ant")
    shutil.move(cases[0].path, clinic.sources[0] / "P2_moved.png")
    until(lambda: desk.store.cases[cases[0].id].patient == "P2")
    desk.withdraw(None, "P1")
    assert states(desk, cases) == ["to teach"]


def test_a_correction_of_what_the_run_learnt_can_be_exported_and_trained(clinic, tmp_path):
    shutil.copy(clinic.work.parent / "old/ant/train000.png", clinic.sources[0] / "P1_old.png")
    with open_desk(clinic) as desk:
        all_read(desk).decide(cases := waiting(desk, "_old"), "bee")
        (forget := tmp_path / "forget.csv").write_text(desk.to_forget())
        table, out = exported(desk, tmp_path / "labels.csv"), tmp_path / "run2"
        command("bicrcl-train", table, "--from", clinic.run, "--forget", forget, "--out", out)
        bicrcl_export.export(out, clinic.bundle, update=True)
        assert states(desk, cases) == ["taught"]
        desk.withdraw(cases[0], None)
        desk.store.restore(cases[0].id, None)
        assert "P1_old.png" in text(desk, "/labels?class=bee&state=taught")


LAYOUT_1 = """
CREATE TABLE taught (task TEXT, id TEXT, label TEXT);
CREATE TABLE given_runs (checksum TEXT PRIMARY KEY);
ALTER TABLE actions RENAME tab TO previous;
ALTER TABLE cases DROP frame; ALTER TABLE cases DROP overrules; ALTER TABLE cases DROP first;
DROP TABLE tasks; DROP TABLE classes; DROP TABLE groupings;
PRAGMA user_version = 1;
"""


def test_a_work_folder_of_the_first_layout_opens_with_every_label(clinic):
    with open_desk(clinic) as desk:
        all_read(desk).decide(cases := waiting(desk, NEW), NEW)
        desk.versions.promote(teach(desk))
        desk.decide(fresh(desk, cases[:1]), "cat")
        desk.decide(more := waiting(desk, "P1_ant"), "ant")
        desk.withdraw(None, "P2")
        before, task = states(desk, cases + more), desk.teacher.ledger().tasks[-1].id
    assert {*before} == {"taught", "to correct", "to forget", "to teach"}
    with contextlib.closing(sqlite3.connect(clinic.work / "review.sqlite")) as db, db:
        db.executescript(LAYOUT_1)
        db.executemany("INSERT INTO taught VALUES (?, ?, ?)", [(task, c.id, NEW) for c in cases])
        lacking = dict.fromkeys(["wrong", "contradicted", "could_show", "learnt", "refer"])
        old = json.dumps(
            {"learnt": {NEW: 12}, "new_classes": [NEW], "task": task, "outcome": lacking}
        )
        db.execute("UPDATE lessons SET content = json_patch(content, ?)", [old])
    arrive(clinic.work.parent, "dog", 2)
    with open_desk(replace(clinic, teaching=type(clinic.teaching)(device="cpu"))) as desk:
        assert states(all_read(desk), cases + more) == before
        assert not waiting(desk, "P2_") and "Taught here" in text(desk, "/history")
        assert "version 2 is live" in text(desk, "/teach")
