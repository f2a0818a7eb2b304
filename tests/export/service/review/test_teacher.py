"""Lessons and versions, without a browser."""

import shutil
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest

import bicrcl
import bicrcl_export
from bicrcl.errors import BicrclError
from bicrcl_export.service.review.desk import open_desk
from bicrcl_export.service.review.pages import create_app
from bicrcl_export.service.review.store import Conflict
from bicrcl_export.service.updating import update
from reviewing import KNOWN, NEW, all_read, arrive, copy_clinic, learnt, teach, until, waiting
from support import contents, write_classes

OLD = dict.fromkeys(KNOWN, 12)


@pytest.fixture
def clinic(shared, train, tmp_path):
    return copy_clinic(shared, train, tmp_path / "clinic")


@pytest.fixture
def desk(clinic):
    with open_desk(clinic) as desk:
        yield all_read(desk)


def numbers(clinic):
    return [row["version"] for row in bicrcl_export.list_versions(clinic.bundle)]


def text(desk, path):
    response = create_app(desk).test_client().get(path)
    return " ".join(response.text.split())


def test_a_lesson_is_what_the_command_makes_of_the_exported_table(desk, clinic, tmp_path):
    before = contents(clinic.run), contents(clinic.sources[0])
    desk.store.decide(waiting(desk, NEW), NEW)
    action = desk.store.decide(waiting(desk, "_ant_")[:3], "ant")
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
        desk.undo(action)


def test_a_version_cannot_go_live_once_what_it_learnt_has_changed(desk, clinic):
    action = desk.store.decide(cases := waiting(desk, NEW), NEW)
    lesson = teach(desk)
    desk.store.decide(waiting(desk, "_ant_")[:1], "ant")
    assert desk.versions.standing(lesson) == "ready"  # a further label is no reason to wait
    desk.undo(action)
    with pytest.raises(Conflict, match="cannot go live"):
        desk.versions.promote(lesson)
    desk.store.decide(cases, NEW)
    assert desk.versions.standing(lesson) == "ready"

    desk.withdraw(cases[0], None)
    assert numbers(clinic) == [1] and not any((clinic.work / "runs").iterdir())
    with pytest.raises(Conflict, match="cannot go live"):
        desk.versions.promote(lesson)
    assert teach(desk).version == 3  # a number is never used twice


def test_a_run_that_a_command_has_exported_again_is_not_deleted(desk, clinic):
    desk.store.decide(waiting(desk, NEW), NEW)
    run = desk.versions.run_from(teach(desk)).folder
    bicrcl_export.export(run, clinic.bundle, update=True, stage=True)
    desk.store.decide(waiting(desk, "_ant_")[:2], "ant")
    teach(desk)
    assert numbers(clinic) == [1, 3, 4]
    bicrcl_export.promote(clinic.bundle, 3)
    assert desk.teacher.plan(desk.teacher.live_run()).counts == {"ant": 2}
    assert desk.versions.standing(desk.store.lessons()[-1]) == "outdated"


def test_a_withdrawal_reaches_the_given_run_and_no_rollback_undoes_it(clinic):
    old = clinic.work.parent / "old"
    (old / "ant" / "train000.png").rename(learnt_file := clinic.sources[0] / "P7_learnt.png")
    with open_desk(clinic) as desk:
        all_read(desk).store.decide(waiting(desk, NEW), NEW)
        desk.withdraw(None, "P7")
        learnt_file.unlink()  # forgetting needs no file
        late = arrive(clinic.work.parent, "dog", 7)
        until(lambda: str(late) in [case.path for case in desk.store.cases.values()])
        assert not waiting(desk, "P7_")
        desk.versions.promote(teach(desk, only_withdrawals=True))
        assert learnt(clinic) == OLD | {"ant": 11}
        with pytest.raises(Conflict, match="withdrawn"):
            desk.versions.roll_back(2, 1, True)
        assert desk.versions.leftovers() == [f"{clinic.bundle}@1", str(clinic.run)]
        assert "older copies may still hold them" in text(desk, "/history")
        desk.store.restore(None, "P7")
        assert len(waiting(desk, "P7_")) == 5
        with pytest.raises(Conflict, match="since been removed"):  # the bundle's own rule
            desk.versions.roll_back(2, 1, True)


def test_reference_images_are_neither_shown_nor_learnt(clinic):
    shutil.copy(clinic.reference / "ant" / "reference000.png", clinic.sources[0] / "copy.png")
    with open_desk(clinic) as desk:
        assert not waiting(all_read(desk), "copy")
        write_classes(clinic.reference, [NEW], 4, "in")  # four of the incoming ones
        desk.store.decide(waiting(desk, NEW), NEW)
        lesson = teach(desk)
        assert lesson.learnt == {NEW: 8} and not lesson.outcome["unchecked"]
        assert "Left out: 4 reference images" in text(desk, "/teach")
        assert len(desk.table()[0].splitlines()) == 1 + 8


def test_a_label_stays_with_the_pixels_and_not_with_the_name(desk, clinic):
    moved, replaced, *_ = cases = waiting(desk, NEW)
    desk.store.decide(cases, NEW)
    shutil.move(moved.path, clinic.sources[0] / "moved.png")
    shutil.move(arrive(clinic.work.parent, "dog", 50), replaced.path)
    assert create_app(desk).test_client().get(f"/cases/{replaced.id}/whole.png").status_code == 404
    until(lambda: waiting(desk, NEW) and desk.inbox.is_unchanged(moved.id))
    plan = desk.teacher.plan(desk.teacher.live_run())
    assert plan.counts == {NEW: 11} and [case.id for case in plan.missing] == [replaced.id]
    assert "moved.png" in desk.table()[0] and replaced.path not in desk.table()[0]


def test_a_lesson_that_breaks_says_why_and_leaves_nothing(desk, clinic, monkeypatch):
    desk.store.decide(waiting(desk, NEW), NEW)
    monkeypatch.setattr(update, "load", Mock(side_effect=BicrclError("the disk is full")))
    desk.teacher.start([])
    with pytest.raises(Conflict, match="being taught"):
        desk.teacher.start([])
    desk.teacher.wait()
    assert "the disk is full" in text(desk, "/teach") and "Teach the model" in text(desk, "/teach")
    assert numbers(clinic) == [1] and not any((clinic.work / "runs").iterdir())


def test_a_threshold_is_kept_and_gated_and_a_new_class_can_be_referred(clinic):
    bicrcl_export.export(clinic.run, clinic.bundle, update=True, positive=["bee"], threshold=0.5)
    with open_desk(clinic) as desk:
        all_read(desk).store.decide(waiting(desk, NEW), NEW)
        assert f'name="refer" value="{NEW}" checked' in text(desk, "/teach")
        desk.versions.promote(teach(desk, refer=[NEW]))
        assert "Should be referred" in text(desk, "/teach")
    screening = bicrcl.load(clinic.bundle).screening
    assert (screening.positive, screening.threshold) == (["bee", NEW], 0.5)


def test_the_page_does_not_teach_back_what_commands_have_corrected(clinic, tmp_path):
    with open_desk(clinic) as desk:
        all_read(desk).store.decide(cases := waiting(desk, NEW), NEW)
        desk.versions.promote(lesson := teach(desk))
        changes = {"forget": ([cases[0].path], [NEW]), "rename": {NEW: "egret"}, "device": "cpu"}
        bicrcl.train(
            None, tmp_path / "run3", from_run=desk.versions.run_from(lesson).folder, **changes
        )
        bicrcl_export.export(tmp_path / "run3", clinic.bundle, update=True)
        (tmp_path / "run3").rename(tmp_path / "moved")
        until(lambda: "egret" in desk.inbox.view.model.classes)
        assert "is not the run of the live version" in text(desk, "/teach")
        assert "The likeliest classes" in until(lambda: desk.inbox.next() and text(desk, "/"))
    with open_desk(replace(clinic, run=tmp_path / "moved")) as desk:
        assert not all_read(desk).teacher.plan(desk.teacher.live_run()).size
        assert [desk.store.cases[case.id].label for case in cases] == [None] + ["egret"] * 11
        assert desk.store.cases[cases[0].id].is_withdrawn


def test_the_page_and_the_command_take_turns_on_one_work_folder(desk, clinic, tmp_path):
    desk.store.decide(cases := waiting(desk, NEW), NEW)
    desk.versions.promote(teach(desk))
    options = {"run": clinic.run, "reference": clinic.reference, "work": clinic.work}
    more = write_classes(tmp_path / "more", ["bee"], 3, "more")
    forget = [cases[0].path], [NEW]
    bicrcl_export.update(clinic.bundle, more, forget=forget, allow_missing=True, **options)
    desk.store.decide(waiting(desk, "_ant_")[:2], "ant")
    desk.versions.promote(teach(desk))
    assert learnt(clinic) == OLD | {"ant": 14, "bee": 15, NEW: 11}


def test_the_page_names_the_labels_that_contradict_the_model(desk):
    desk.store.decide(waiting(desk, "_ant_"), "bee")
    assert teach(desk).state == "failed"
    assert "The model takes many of the images labelled" in text(desk, "/teach")
