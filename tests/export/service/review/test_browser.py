"""Review, teach and correct in a real Chromium, against a real bundle."""

import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

import bicrcl
import bicrcl_export
from bicrcl_export import exporting
from bicrcl_export.service.review.server import serving
from dicoms import PATIENT, dicom
from reviewing import KNOWN, NEW, all_read, arrive, copy_clinic, learnt, teach, until, waiting
from serving import needs_triton, serve
from support import picture

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser"])), None)
FLAGS = "gpu quic background-networking component-update sync"
OLD = dict.fromkeys(KNOWN, 12)
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="there is no chromium on PATH")
expect.set_options(timeout=120_000)

# What breaks WCAG AA or the layout: faint text, a control with no name, or a page that is too wide.
AUDIT = """() => {
  const rgb = (colour) => colour.match(/[\\d.]+/g).map(Number);
  const light = (colour) => rgb(colour).slice(0, 3).map((v) => v / 255)
    .map((v) => (v <= 0.04045 ? v / 12.92 : ((v + 0.055) / 1.055) ** 2.4))
    .reduce((sum, v, at) => sum + v * [0.2126, 0.7152, 0.0722][at], 0.05);
  const behind = (node) => {
    const colour = getComputedStyle(node).backgroundColor;
    return rgb(colour)[3] === 0 ? behind(node.parentElement) : colour;
  };
  const contrast = (a, b) => Math.max(light(a) / light(b), light(b) / light(a));
  const faults = [], root = document.documentElement;
  for (const node of document.querySelectorAll("body *")) {
    if (!node.checkVisibility()) continue;
    const text = [...node.childNodes].some((c) => c.nodeType === 3 && c.data.trim());
    if (text && contrast(getComputedStyle(node).color, behind(node)) < 4.5) faults.push(node);
    const named = node.ariaLabel || node.labels?.length || node.textContent.trim();
    if (node.matches("a, button, input, select") && !named) faults.push(node);
    if (node.matches("img:not([alt])")) faults.push(node);
    if (node.matches("a, button, select, summary, input:not(#grid input)")) {
      const before = document.activeElement;
      node.blur(), node.focus({ focusVisible: true, preventScroll: true });
      const { outlineStyle, outlineColor } = getComputedStyle(node);
      if (outlineStyle === "none" || contrast(outlineColor, behind(node.parentElement)) < 3) faults.push(node);
      node.blur(), before.focus({ preventScroll: true });
    }
  }
  return [...faults.map((node) => node.outerHTML), ...(root.scrollWidth > innerWidth ? ["too wide"] : [])];
}"""  # noqa: E501


@pytest.fixture(scope="module")
def browser():
    flags = ["--no-first-run", *(f"--disable-{name}" for name in FLAGS.split())]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=flags)


@pytest.fixture
def clinic(shared, train, tmp_path):
    return copy_clinic(shared, train, tmp_path / "clinic")


class Tab:
    def __init__(self, context, link):
        self.page, self.link = context.new_page(), link
        self.page.goto(link)

    @property
    def file(self):
        return self.page.locator("h1").inner_text()

    def press(self, key):
        with self.page.expect_navigation():
            self.page.keyboard.press(key)

    def type_label(self, label):
        self.page.keyboard.press("n")
        self.page.keyboard.insert_text(label)
        self.press("Enter")

    def click(self, text):
        with self.page.expect_navigation():
            self.page.locator("a, button").filter(has_text=text).first.click()

    def sees(self, text):
        expect(self.page.locator("main")).to_contain_text(text)

    def audit(self):
        for size in ({"width": 768, "height": 1024}, {"width": 1366, "height": 720}):
            self.page.set_viewport_size(size)
            assert self.page.evaluate(AUDIT) == []


@pytest.fixture
def opened(browser, clinic):
    """The desk, and a tab on its page. No script may fail, and no request may go elsewhere."""
    with serving(clinic, 0) as (link, desk), browser.new_context() as context:
        faults = []
        context.set_default_timeout(120_000)
        context.on("weberror", lambda error: faults.append(error.error))
        context.on("console", lambda said: "Security Policy" in said.text and faults.append(said))
        context.on("request", lambda sent: sent.url.startswith(link) or faults.append(sent.url))
        yield all_read(desk), Tab(context, link)
        assert faults == []


def labels(desk):
    return {Path(c.path).name: c.label for c in desk.store.cases.values() if c.label}


def test_a_clinician_reviews_by_keyboard_and_one_example_finds_the_rest(opened, clinic):
    desk, tab = opened
    page, first = tab.page, tab.file
    assert NEW in first  # what the model knows least comes first
    tab.audit()
    for key, caption in (("h", "Red to yellow"), ("m", "32 × 32 pixels")):
        page.keyboard.press(key)
        tab.sees(caption)
    assert page.evaluate("picture.naturalWidth") == 32
    width = page.locator("#picture").bounding_box()["width"]
    page.keyboard.press("+")
    assert page.locator("#picture").bounding_box()["width"] == pytest.approx(1.5 * width, 0.01)

    likeliest, second_best = page.locator(".choices .class").all_inner_texts()[:2]
    assert likeliest == bicrcl.load(clinic.bundle).predict(clinic.sources[0] / first)[0]["label"]
    tab.press("Enter")
    assert labels(desk) == {first: likeliest}
    tab.press("s")
    tab.press("u")
    tab.press("u")
    assert (tab.file, labels(desk), len(waiting(desk))) == (first, {}, 48)
    tab.press("2")
    assert labels(desk) == {first: second_best}
    tab.press("u")

    tab.type_label("Bees")
    tab.sees("Is “Bees” a new class?")
    tab.audit()
    assert labels(desk) == {}
    tab.press("1")
    assert labels(desk) == {first: "bee"}
    tab.press("u")
    tab.type_label(NEW)
    tab.sees(f"Looking for more {NEW}")
    assert NEW in tab.file

    tab.press("f")
    tab.audit()
    for _ in range(11):
        page.keyboard.press("Space")
        page.keyboard.press("ArrowRight")
    tab.sees("11 selected")
    tab.press("Enter")
    assert labels(desk) == {f"P{n}_{NEW}_{n}.png": NEW for n in range(12)}

    desk.store.decide(waiting(desk), None)
    tab.press("q")
    tab.sees("Every image has been reviewed")
    tab.audit()
    scan = dicom(picture("ant", "x")[..., 0].astype(np.uint16) * 9)
    (clinic.sources[0] / "late.dcm").write_bytes(scan)
    tab.sees("late.dcm")
    until(lambda: page.evaluate("picture.naturalWidth") == 48)
    assert PATIENT not in page.content()


def test_two_tabs_do_not_overwrite_each_other_and_names_stay_text(opened):
    desk, tab = opened
    other, first, name = Tab(tab.page.context, tab.link), tab.file, "<img src=x onerror=a()>\"'"
    tab.type_label(name)
    other.press("Enter")
    other.sees(f"was labelled as {name} in another tab")
    assert labels(desk) == {first: name}
    other.type_label("cat")  # now that it has seen that, it may change it
    tab.press("u")
    tab.sees("cannot be undone")
    tab.audit()
    assert labels(desk) == {first: "cat"}
    desk.store.decide(waiting(desk)[:1], name)
    for section in ("", "teach", "labels"):
        tab.page.goto(tab.link + section)
        tab.sees(name)
        assert not tab.page.locator("img[src=x]").count()


def test_a_failed_version_cannot_go_live_and_one_that_passes_can(opened, clinic, monkeypatch):
    desk, tab = opened
    wrong = desk.store.decide(waiting(desk, "_ant_") + waiting(desk, "_bee_"), "wasp")
    for number in range(20, 44):
        arrive(clinic.work.parent, "ant", number)
    desk.store.decide(until(lambda: len(found := waiting(desk, "_ant_")) == 24 and found), "wasp")
    tab.click("Teach")
    tab.audit()
    tab.click("Teach the model")
    tab.sees("Version 2 failed the check")
    tab.sees("Images of ant are now taken for wasp")
    tab.audit()
    assert not tab.page.get_by_text("Go live with").count()
    assert tab.page.request.post(f"{tab.link}lessons/1/promote", form={"accept": 1}).status == 409
    assert learnt(clinic) == OLD

    for action in (wrong + 1, wrong):
        desk.undo(action)
    desk.store.decide(waiting(desk, NEW), NEW)
    tab.page.goto(tab.link + "teach")
    with (gate := threading.Lock()):  # which holds the lesson before its export
        export = exporting.export_model
        monkeypatch.setattr(exporting, "export_model", lambda *a: gate.acquire() and export(*a))
        tab.click("Teach the model")
        tab.sees("Teaching a new version")
        tab.click("go on reviewing")
        tab.press("s")
        tab.audit()
    tab.click("A new version is ready")
    tab.sees("10 of 10 are right, as before")
    tab.sees(f"{NEW} could not be checked")
    tab.audit()
    assert learnt(clinic) == OLD
    assert tab.page.request.post(f"{tab.link}lessons/2/promote").status == 409
    tab.page.get_by_label("I accept").check()
    tab.click("Go live with version 3")
    tab.sees("Version 3 is live")
    assert learnt(clinic) == OLD | {NEW: 12}
    assert [row["version"] for row in bicrcl_export.list_versions(clinic.bundle)] == [1, 3]


def go_live(tab, version):
    tab.click("Teach")
    tab.click("Teach the model")
    tab.page.get_by_label("I accept").check()
    tab.click(f"Go live with version {version}")


def test_a_clinician_rolls_back_corrects_a_label_and_withdraws_a_patient(opened, clinic):
    desk, tab = opened
    page = tab.page
    desk.store.decide(waiting(desk, NEW) + waiting(desk, "P11_cat"), NEW)
    desk.versions.promote(teach(desk))
    desk.store.decide(waiting(desk, "P5_bee"), None)
    tab.click("History")
    tab.sees("It learnt 13 images")
    page.get_by_text("Roll back to this version").click()
    tab.audit()
    assert page.request.post(f"{tab.link}rollback/2/1").status == 409
    page.get_by_label(f"no longer know {NEW}").check()
    tab.click("Make version 1 live")
    assert learnt(clinic) == OLD
    assert not bicrcl_export.list_versions(clinic.bundle)[0]["forced"]

    go_live(tab, 3)
    tab.click("History")
    tab.click("See the images of version 3")
    expect(page.locator("tbody tr")).to_have_count(13)
    tab.click("Change P11_cat")
    tab.type_label("cat")
    tab.sees("Change not taught yet")
    page.get_by_label("The patient's id").fill("P1")
    tab.click("Continue")
    tab.sees("4 images will leave the queue")
    tab.audit()
    with page.expect_navigation():
        page.get_by_role("button", name="Withdraw").click()
    tab.sees("Still in the live version")
    tab.audit()
    go_live(tab, 4)
    assert learnt(clinic) == OLD | {"cat": 13, NEW: 11}
    assert [row["version"] for row in bicrcl_export.list_versions(clinic.bundle)] == [1, 4]
    assert [*(clinic.work / "runs").iterdir()] == [desk.versions.space.live_run().folder]
    tab.click("History")
    tab.sees("It forgot 1 withdrawn image")
    expect(page.locator("#version-3")).to_contain_text("Deleted")


@pytest.mark.slow
@needs_triton
def test_a_running_server_follows_the_page(opened, clinic):
    desk, tab = opened
    desk.store.decide(waiting(desk, NEW), NEW)
    with serve(clinic.bundle, "--decoders", 1) as (process, ports):
        go_live(tab, 2)
        assert process.stdout and "Serving version 2\n" in process.stdout
        served = bicrcl.load(f"http://127.0.0.1:{ports['http']}")
        assert served.predict(picture(NEW, "unseen"))[0]["label"] == NEW
