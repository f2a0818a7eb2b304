"""The page and the commands, in a random order. BICRCL_TEST_SEEDS=N tries so many orders."""

import contextlib
import os
import random
import re
import shutil
from dataclasses import replace

import pytest

import bicrcl
import bicrcl_export
from bicrcl.data.sample import Sample
from bicrcl.data.scanning import scanned
from bicrcl.errors import CheckFailed
from bicrcl.runtime.provenance import run_of
from bicrcl.runtime.versions import Version
from bicrcl_export.service.review.desk import open_desk
from bicrcl_export.service.review.store import Conflict
from reviewing import KNOWN, NEW, all_read, copy_clinic, fresh, plan, teach, text

STEPS = ["label"] * 5 + ["teach"] * 4 + ["withdraw", "roll_back", "restart", "correct"] * 2
STEPS += ["set_aside", "update", "update_forgets", "train", "train_forgets", "prune", "go_back"]
ROW = re.compile(r'<tr id="(\w+)">.*?data-state="([\w ]+)"')
HELD = {"taught", "to correct", "to forget", "overruled"}
NOT_HELD = {"to teach", "forgotten", "held back", "skipped", "open"}


class Clinic:
    """Each method of `STEPS` is something that a clinician or an engineer does."""

    def __init__(self, settings, seed):
        self.settings, self.random, self.stack = settings, random.Random(seed), None
        self.out, self.gone = set(), set()  # withdrawn or forgotten; and since seen to have left
        self.restart()
        self.cases = sorted(self.desk.inbox.cases(), key=lambda case: case.path)
        self.samples = scanned([Sample(case.path) for case in self.cases])

    @property
    def run(self):
        return run_of(Version.find(self.settings.bundle))

    def held(self):
        """By the live ledger, asked without the page."""
        labels = map(self.run.holdings.label, self.samples)
        return {case: label for case, label in zip(self.cases, labels, strict=True) if label}

    def some(self, cases, count):
        cases = [case for case in cases if case.id not in self.out]
        return self.random.sample(cases, min(count, len(cases)))

    def restart(self, meanwhile=lambda: None):
        if self.stack:
            self.stack.close()
        meanwhile()
        self.stack = contextlib.ExitStack()
        self.desk = all_read(self.stack.enter_context(open_desk(self.settings)))

    def label(self):
        name = self.random.choice([*KNOWN, NEW])
        cases = self.some((case for case in self.cases if f"_{name}_" in case.path), 4)
        self.desk.decide(fresh(self.desk, cases), name)

    def correct(self):
        self.desk.decide(fresh(self.desk, self.some(self.held(), 1)), self.random.choice(KNOWN))

    def set_aside(self):
        self.desk.decide(self.some(plan(self.desk).learn, 2), None)

    def teach(self):
        if plan(self.desk).size:
            self.desk.versions.promote(teach(self.desk))

    def withdraw(self):
        for case in self.some(self.held() or self.cases, 1):
            self.desk.withdraw(None, case.patient)
            self.out |= {other.id for other in self.cases if other.patient == case.patient}

    def roll_back(self):
        if offer := self.desk.versions.rollback_on_offer():
            self.desk.versions.roll_back(offer.live, offer.target, True)

    def update(self):
        """With a table that still has the withdrawn images."""
        cases = [case for case in self.cases if case.id in self.out and case not in self.held()]
        cases += self.some((case for case in self.cases if case not in self.held()), 2)
        self._update(([c.path for c in cases], [c.path.split("_")[-2] for c in cases]))

    def update_forgets(self):
        self._forget(lambda rows: self._update(None, forget=rows))

    def train(self):
        if plan(self.desk)["to teach"] and not plan(self.desk)["to correct"]:
            (table := self.settings.work.parent / "labels.csv").write_text(self.desk.table()[0])
            self._train(table, holdout=0)

    def train_forgets(self):
        self._forget(lambda rows: self._train(None, forget=rows))

    def prune(self):
        self._command(lambda: bicrcl_export.prune(self.settings.bundle))

    def go_back(self):
        """The command knows of no withdrawal that has yet to be taught, so not while one waits."""
        offer = self.desk.versions.rollback_on_offer()
        if offer and not offer.obstacle:
            self._command(lambda: bicrcl_export.rollback(self.settings.bundle))

    def _forget(self, how):
        for case in self.some(held := self.held(), 1):
            how(([case.path], [held[case]]))
            self.out |= {case.id} - {each.id for each in self.held()}

    def _update(self, data, **options):
        options |= self.settings.for_update() | {"allow_missing": True, "keep": 2}
        options["group_by"] = None
        self._command(lambda: bicrcl_export.update(self.settings.bundle, data, **options))

    def _train(self, data, **options):
        def train():
            old, out = self.run.folder, self.settings.work.parent / f"run{self.random.random()}"
            bicrcl.train(data, out, from_run=old, device="cpu", **options)
            bicrcl_export.export(out, self.settings.bundle, update=True)
            if data is None and old.name.startswith("run0") and self.random.random() < 0.5:
                shutil.rmtree(old)  # as one should, once it holds a forgotten image
                bicrcl_export.prune(self.settings.bundle)
            self.settings = replace(self.settings, run=out)

        self._command(train)

    def _command(self, call):
        """While the page runs, or while it is stopped."""

        def guarded():
            with contextlib.suppress(CheckFailed):
                call()

        if self.random.random() < 0.5:
            self.restart(guarded)
        else:
            with self.desk.versions.busy:
                guarded()

    def check(self):
        held, pages = self.held(), (text(self.desk, f"/labels?page={n}") for n in (1, 2))
        said = dict(ROW.findall("".join(pages)))
        for case in self.cases:
            state, label = said.get(case.id, "open"), self.desk.inbox.case(case.id).label
            assert state in (HELD if case in held else NOT_HELD) | {"aside"}, case.path
            assert (state == "taught") == (case in held and label in (None, held[case])) or (
                state == "to forget"
            ), case.path
        ids = {case.id for case in held}
        assert not self.gone & ids
        assert not self.out & {case.id for case in plan(self.desk).learn}
        self.gone |= self.out - ids


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("BICRCL_TEST_SEEDS", "1"))))
def test_the_page_says_what_the_ledger_does_and_no_withdrawal_is_undone(
    shared, train, tmp_path, seed
):
    clinic = Clinic(copy_clinic(shared, train, tmp_path / "clinic"), seed)
    steps = ["label", "teach", *clinic.random.sample(STEPS, len(STEPS)), "withdraw", "teach"]
    try:
        for step in steps:
            print(step)  # a failure shows the order
            with contextlib.suppress(Conflict):
                getattr(clinic, step)()
            clinic.check()
    finally:
        clinic.stack.close()
    assert clinic.gone
