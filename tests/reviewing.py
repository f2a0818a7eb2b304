"""A small clinic for the review page: a bundle, incoming images and a reference set."""

import shutil
import time
from pathlib import Path

from PIL import Image

import bicrcl
import bicrcl_export
from bicrcl_export.service.review.pages import create_app
from bicrcl_export.service.review.settings import Settings
from bicrcl_export.service.updating.options import TeachingOptions
from support import picture, write_classes

KNOWN, NEW = ["ant", "bee", "cat"], "heron"


def make_clinic(train, folder):
    """An incoming file is called PATIENT_CLASS_NUMBER.png. Patient Pn has each class's nth."""
    train(write_classes(folder / "old", KNOWN, 12), folder / "run", epochs=0)
    bicrcl_export.export(folder / "run", folder / "bundle", precision="fp32", device="cpu")
    write_classes(folder / "reference", KNOWN, 10, "reference")
    (folder / "incoming").mkdir()
    for label in [*KNOWN, NEW]:
        for number in range(12):
            arrive(folder, label, number)


def arrive(folder, label, number):
    path = folder / "incoming" / f"P{number}_{label}_{number}.png"
    Image.fromarray(picture(label, f"in{number}")).save(path)
    return path


def copy_clinic(shared, train, folder):
    shutil.copytree(shared("clinic", lambda made: make_clinic(train, made)), folder)
    return settings_in(folder)


def settings_in(folder):
    paths = (folder / name for name in ("run", "reference", "work"))
    teaching = TeachingOptions(group_by=r"P\d+(?=_)", device="cpu")
    return Settings(folder / "bundle", [folder / "incoming"], *paths, teaching)


def until(check):
    """The limit only ends a hang."""
    deadline = time.monotonic() + 120
    while not (found := check()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


def all_read(desk):
    until(lambda: desk.inbox.settled.is_set() and not desk.inbox.unread and desk.inbox.reference)
    return desk


def waiting(desk, label=""):
    """In the order of their numbers."""
    cases = [desk.inbox.case(name) for name in desk.inbox.waiting()]
    cases = [case for case in cases if label in Path(case.path).name]
    return sorted(cases, key=lambda case: (len(case.path), case.path))


def text(desk, path):
    response = create_app(desk).test_client().get(path, follow_redirects=True)
    return " ".join(response.text.split())


def plan(desk):
    return desk.teacher.plan(desk.teacher.ledger())


def states(desk, cases):
    ledger = desk.teacher.ledger()
    return [desk.teacher.state(desk.inbox.case(case.id), ledger) for case in cases]


def fresh(desk, cases):
    """As a page that was loaded just now would have them."""
    return [desk.inbox.case(case.id) for case in cases]


def teach(desk, **options):
    desk.teacher.start(**{"refer": []} | options)
    desk.teacher.wait()
    lesson = desk.store.lessons()[-1]
    assert lesson.error is None
    return lesson


def learnt(settings):
    """The live version's images of each class, as any other program would see them."""
    tasks = bicrcl.load(settings.bundle).tasks
    names = [name for task in tasks for name in task.new_classes]
    return {name: sum(task.images.get(name, 0) for task in tasks) for name in names}
