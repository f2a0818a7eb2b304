"""Where each decision stands in the live version. Its ledger says that, whoever made the version.

The ledger tells what is held, but not who spoke last. A label is due only if the model cannot have
learnt or forgotten its image since the label was given. Otherwise it waits to be confirmed.
"""

from functools import cached_property

from bicrcl.history.holdings import RETIRED, Holdings, id_of
from bicrcl.history.labels import follow, label_changes
from bicrcl.history.records import image_counts
from bicrcl.runtime.versions import read_index
from bicrcl_export.service.review.store import Case, Store
from bicrcl_export.service.updating.workspace import Workspace


class Ledger:
    """As it is at one moment. Where the live version's run is not at hand, it cannot tell."""

    def __init__(self, space: Workspace, store: Store) -> None:
        self.space, self.store, run = space, store, space.run_of(space.live)
        self.is_known, self.holdings = run is not None, run.holdings if run else Holdings([], {})
        self.tasks, self._listed = self.holdings.tasks, space.forgotten()
        own = {task.tag: task.forgotten_places for task in self.tasks if task.forgotten_places}
        self._lost = read_index(space.bundle).withdrawn | own  # of tasks rolled back, too
        store.note_tasks(self.tasks, self._lost)

    def label(self, case: Case) -> str | None:
        return self.holdings.label(case.sample())

    def task_of(self, case: Case) -> str:
        """The tag of the last one that learnt it, if any did."""
        places = self.holdings.places(case.sample())
        return self.tasks[max(places)[0]].tag if places else ""

    def came_after(self, tag: str, action: int) -> bool:
        return self.store.tasks.get(tag, -1) >= action

    def state(self, case: Case) -> str:
        held = self.label(case)
        if not self.is_known and (case.label or case.is_withdrawn):
            return "unknown"
        if case.is_withdrawn:
            return "retired" if held == RETIRED else "to forget" if held else "forgotten"
        if held and case.label in (held, None):
            return "taught"
        if case.label is None:
            return "skipped" if case.skipped else "open"
        if case.skipped:
            return "aside"
        if self.came_after(self.task_of(case), case.revision):
            return "overruled"
        if held:
            return "to correct"
        return "to teach" if self._was_forgotten(case) is False else "held back"

    def catch_up(self, cases: list[Case]) -> None:
        """Take over the names that commands have changed, and withdraw what they have forgotten."""
        classes, steps = image_counts(self.tasks), label_changes(self.tasks)
        for name in {case.label for case in cases if case.label} - {*classes}:
            if (new := follow(name, steps)) in classes:
                self.store.rename(name, str(new))
        lacking = (case for case in cases if not case.is_withdrawn and self.label(case) is None)
        if self.is_known and (forgotten := [*filter(self._was_forgotten, lacking)]):
            self.store.withdraw(forgotten)

    def _was_forgotten(self, case: Case) -> bool | None:
        """Since its decision, of an image that is not held. None if nothing at hand can tell."""
        listed = bool(self._listed) and id_of(case.key).hex() in self._listed
        verdicts = {
            tag: listed or tag == case.overrules or self._ask_other_runs(tag, case)
            for tag in self._lost
            if tag == case.overrules or self.came_after(tag, case.revision)
        }
        # A task that was rolled back also lost the images whose labels were merely corrected.
        if any(verdicts.get(task.tag) for task in self.tasks):
            return True
        if case.label is None:
            return any(verdicts.values())
        return None if listed or {*verdicts.values()} - {False} else False

    def _ask_other_runs(self, tag: str, case: Case) -> bool | None:
        """Whether it is among the images that this task has lost."""
        for run in self._other_runs:
            places = run.places(case.sample())
            for number, task in ((n, task) for n, task in enumerate(run.tasks) if task.tag == tag):
                for place in (at for own, at in places if own == number):
                    for gone in sorted(task.forgotten_places):  # back to the order of learning
                        place += gone <= place
                    return place in self._lost[tag]
                if not task.forgotten:
                    return False
        return None

    @cached_property
    def _other_runs(self) -> list[Holdings]:
        return [run.holdings for run in self.space.runs_at_hand()]
