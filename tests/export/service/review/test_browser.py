"""Review, teach and correct in a real Chromium, against a real bundle."""

import contextlib
import io
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

import bicrcl
from bicrcl_export.service.review.server import serving
from dicoms import PATIENT, dicom
from reviewing import KNOWN, NEW, all_read, arrive, copy_clinic, learnt, plan, until, waiting
from serving import needs_triton, serve
from support import picture

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser"])), None)
FLAGS = "gpu quic background-networking component-update sync"
LIMIT = 120_000  # ms. It only ends a hang
OLD = dict.fromkeys(KNOWN, 12)
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="there is no chromium on PATH")
expect.set_options(timeout=LIMIT)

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
    if (node.matches("a, button, select, summary, input:not(#grid input)") && !node.disabled) {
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

    def ready(self):
        """Every picture has been on screen for a moment."""
        self.page.wait_for_load_state()
        waits = self.page.locator(".choices button:disabled, #grid input:disabled")
        expect(waits).to_have_count(0)

    def go(self, path):
        """The page gives an address that is not its own the tab's number."""
        own = self.page.evaluate("sessionStorage.tab")
        self.page.goto(self.link + path, wait_until="commit")
        self.page.wait_for_url(f"**/*tab={own}*")

    def press(self, key):
        self.ready()
        with self.page.expect_navigation():
            self.page.keyboard.press(key)

    def type_label(self, label):
        self.ready()
        # However busy the machine is, the letters follow each other at once.
        self.page.evaluate("() => { setTimeout = () => 0 }")
        self.page.keyboard.type(label)
        self.press("Enter")

    def click(self, text):
        with self.page.expect_navigation():
            self.page.locator("a, button").filter(has_text=text).first.click()

    def sees(self, text):
        expect(self.page.locator("main")).to_contain_text(text)

    def tiles(self, selector=""):
        self.ready()
        found = self.page.locator(f"#grid input{selector}")
        return found.evaluate_all("boxes => boxes.map((box) => box.ariaLabel)")

    def tick(self, names):
        for name in names:
            self.page.get_by_role("checkbox", name=name, exact=True).check()

    def audit(self):
        self.ready()
        for size in ({"width": 768, "height": 1024}, {"width": 1366, "height": 720}):
            self.page.set_viewport_size(size)
            assert self.page.evaluate(AUDIT) == []


@contextlib.contextmanager
def tab_on(browser, link):
    """No script may fail, and no request may go elsewhere."""
    with browser.new_context() as context:
        faults = []
        context.set_default_timeout(LIMIT)
        context.on("weberror", lambda error: faults.append(error.error))
        context.on("console", lambda said: "Security Policy" in said.text and faults.append(said))
        context.on("request", lambda sent: sent.url.startswith(link) or faults.append(sent.url))
        yield Tab(context, link)
        assert faults == []


@pytest.fixture(scope="module")
def server(shared, train, tmp_path_factory):
    clinic = copy_clinic(shared, train, tmp_path_factory.mktemp("review") / "clinic")
    with serving(clinic, 0) as (link, desk):
        yield link, all_read(desk)


@pytest.fixture
def opened(browser, server):
    """A tab on the server that all tests share which teach nothing. It has no decisions."""
    link, desk = server
    with desk.store._writing():
        for table in ("cases", "replaced", "classes", "withdrawn_patients"):
            desk.store._db.execute(f"DELETE FROM {table}")
        desk.store.cases, desk.inbox._given = {}, {}
    (desk.settings.work / "forgotten.txt").unlink(missing_ok=True)
    with tab_on(browser, link) as tab:
        yield desk, tab


@pytest.fixture
def teachable(browser, clinic):
    with serving(clinic, 0) as (link, desk), tab_on(browser, link) as tab:
        yield all_read(desk), tab


def labels(desk):
    return {Path(c.path).name: c.label for c in desk.store.cases.values() if c.label}


def open_case(desk, tab, name):
    tab.go(f"cases/{waiting(desk, name)[0].id}")


def test_typing_a_name_saves_no_other_and_a_new_class_is_confirmed_once(opened):
    desk, tab = opened
    open_case(desk, tab, "P1_ant")
    tab.sees("Confirm")  # so a stray Enter would save the model's answer
    for typed in ("MEL", "scc", "Bees", "3+4x", "s"):
        tab.type_label(typed)
        tab.sees(f"There is no class “{typed}”")
        assert tab.page.locator(".choices .class").all_inner_texts() == KNOWN
        tab.ready()
        tab.page.keyboard.press("Enter")  # nothing is the default
        tab.press("Escape")
    assert not desk.store.cases
    tab.type_label("nBEE")  # N is the key of the box
    assert labels(desk) == {"P1_ant_1.png": "bee"}

    first = tab.file
    tab.type_label("aa")
    tab.audit()
    tab.page.get_by_label("Its full name").fill("Grey heron")
    tab.click("a new class")
    second = tab.file
    tab.type_label("grey heron")
    third = tab.file
    assert tab.page.locator(".choices kbd:first-child").all_inner_texts() == [*"1234"]
    tab.press("3")  # the new class sorts first, but takes no other's key
    assert labels(desk) == {"P1_ant_1.png": "bee", first: "aa", second: "aa", third: "cat"}

    tab.click("Classes")
    tab.audit()
    tab.page.get_by_label("Full name of ant").fill("Bee")
    tab.click("Save the names")
    tab.sees("already stands for bee")
    tab.page.get_by_label("Name of aa", exact=True).fill(NEW)
    tab.click("Save the names")
    assert labels(desk)[first] == NEW and desk.classes()[NEW] == ("Grey heron", "4")
    tab.page.get_by_label(f"Name of {NEW}", exact=True).fill("Cat")
    tab.click("Save the names")
    assert labels(desk)[first] == NEW
    tab.click("Join the two classes")
    assert labels(desk)[first] == "cat" and [*desk.classes()] == KNOWN


def test_a_decision_waits_for_its_picture_and_doubt_leaves_no_default(opened):
    desk, tab = opened
    page, held = tab.page, []
    assert NEW in tab.file  # what the model knows least comes first
    tab.audit()
    page.keyboard.press("Enter")
    tab.sees("Enter has nothing to confirm")

    page.route("**/whole.png*", lambda route: held.append(route))
    place = f"cases/{waiting(desk, 'P1_ant')[0].id}?{page.url.partition('?')[2]}"
    page.goto(tab.link + place, wait_until="domcontentloaded")
    tab.sees("Loading the picture")
    for key in ("Enter", "Enter", "2"):
        page.keyboard.press(key)
    tab.sees("Not saved: the picture had not been shown yet")
    page.locator(".choices button").last.click(force=True)
    until(lambda: page.wait_for_timeout(20) or held)[0].continue_()
    page.unroute("**/whole.png*")
    tab.ready()
    assert not desk.store.cases
    tab.press("Enter")
    assert labels(desk) == {"P1_ant_1.png": "ant"}


def test_back_and_reload_keep_the_image_and_undo_says_what_it_does(opened):
    desk, tab = opened
    first = tab.file
    tab.press("1")
    second = tab.file
    tab.page.reload()
    assert tab.file == second
    tab.press("2")
    tab.page.go_back()
    assert tab.file == second
    tab.sees(f"Your last step: saved {second} as bee")
    tab.press("u")
    tab.sees(f"Undone: {second} has no label now")
    tab.sees(f"Your last step: saved {first} as ant")
    assert labels(desk) == {first: "ant"}


def test_two_tabs_get_different_cases_and_a_conflict_has_a_way_on(opened):
    desk, tab = opened
    other, first, name = Tab(tab.page.context, tab.link), tab.file, "x<img src=x onerror=a()>\"'"
    assert other.file != first
    other.go(tab.page.url.removeprefix(tab.link))
    tab.type_label(name)
    tab.click("a new class")
    other.press("1")
    other.sees(f"was labelled as {name} meanwhile")
    assert labels(desk) == {first: name} and not other.page.get_by_text("Undo that").count()
    other.audit()
    other.press("q")
    assert other.file not in (first, tab.file)
    for section in ("teach", "labels", "classes"):
        tab.go(section)
        assert name in tab.page.locator("main").inner_text() or section == "classes"
        assert not tab.page.locator("img[src=x]").count()


def test_a_selection_stays_with_its_images_and_the_grid_has_a_next_page(opened):
    desk, tab = opened
    page = tab.page
    tab.press("g")
    shown = tab.tiles()
    assert all(NEW in name for name in shown[:12])
    tab.tick(chosen := shown[2:6])
    tab.audit()
    tab.click(shown[1])
    tab.press("1")
    page.go_back()
    page.go_back()
    assert tab.tiles(":checked") == chosen
    desk.decide(waiting(desk, chosen.pop()), "cat")  # somebody else
    page.reload()
    assert tab.tiles(":checked") == chosen
    tab.sees("3 selected")
    tab.type_label(NEW)
    tab.click("Go back")
    assert tab.tiles(":checked") == chosen

    page.keyboard.press("z")
    expect(page.locator("#large-name")).to_contain_text(shown[0])
    assert page.locator("#large img").bounding_box()["height"] > 500
    for key in ("Space", "Escape"):
        page.keyboard.press(key)
    tab.type_label("bee")
    others = {shown[1]: "ant", shown[5]: "cat"}
    assert labels(desk) == dict.fromkeys([shown[0], *chosen], "bee") | others
    assert tab.tiles(":checked") == []

    page.set_viewport_size({"width": 1366, "height": 1600})
    expect(page.locator("#below")).to_be_hidden()
    page.set_viewport_size({"width": 1366, "height": 768})
    tab.press(">")
    assert len(rest := tab.tiles()) == 24 and not {*rest} & {*shown}
    expect(page.locator("#below")).to_contain_text("12 more further down")
    page.locator("[data-fills=cat]").click()
    page.locator("#all").click()
    tab.press("Enter")
    assert len(labels(desk)) == 6 + 12 and {labels(desk)[name] for name in rest[:12]} == {"cat"}


def test_the_heat_map_and_the_patients_images_are_a_key_away(opened):
    desk, tab = opened
    page, maps = tab.page, []
    open_case(desk, tab, "P1_ant")
    page.keyboard.press("h")
    expect(page.locator("#scale")).to_be_visible()
    for name in ("ant", "cat"):
        page.locator("#explained").select_option(name)
        expect(page.locator("#second")).to_be_visible()
        content = page.request.get(page.evaluate("second.src")).body()
        maps.append(np.asarray(Image.open(io.BytesIO(content))))
    assert (maps[0] != maps[1]).any() and (maps[0][..., 0] <= maps[0][..., 1]).all()  # no red
    left, right = (page.locator(name).bounding_box() for name in ("#picture", "#second"))
    assert left["x"] + left["width"] <= right["x"] + 1
    tab.audit()
    page.locator("#stage").focus()
    page.keyboard.press("+")
    assert page.locator("#second").bounding_box()["width"] > 1.4 * right["width"]
    tab.press("p")
    assert tab.tiles() == [f"P1_{name}_1.png" for name in [*KNOWN, NEW]]
    tab.press("q")
    assert tab.file == "P1_ant_1.png"


def test_the_patients_grid_shows_labels_and_all_leaves_them_alone(opened):
    desk, tab = opened
    desk.decide(waiting(desk, "P1_bee"), "bee")
    open_case(desk, tab, "P1_ant")
    tab.press("p")
    expect(tab.page.locator("#grid .chip.good")).to_have_text(["bee"])
    tab.ready()
    tab.page.locator("#all").click()
    tab.type_label("cat")
    assert sorted(labels(desk).values()) == ["bee", "cat", "cat", "cat"]
    tab.ready()
    tab.tick(["P1_bee_1.png"])
    tab.type_label("ant")
    assert labels(desk)["P1_bee_1.png"] == "ant"


def test_a_case_stays_until_it_is_decided_and_a_slip_can_be_called_off(opened):
    desk, tab = opened
    page, first = tab.page, tab.file
    tab.press("1")
    tab.press("u")
    tab.press("g")
    tab.press("q")
    assert tab.file == first
    tab.ready()
    page.evaluate("() => { setTimeout = () => 0 }")  # so the digit waits
    for key in ("1", "Escape", "2", "Backspace"):
        page.keyboard.press(key)
    page.locator("[data-kind=heat]").click()
    page.locator("#explained").dispatch_event("pointerdown")
    page.locator("#explained").select_option(index=1)
    expect(page.locator("#stage")).to_be_focused()
    assert not labels(desk)

    page.route("**/status*", lambda route: route.abort())
    page.reload()
    tab.ready()
    expect(page.locator("#offline")).to_be_visible()
    page.locator(".choices button").first.click()
    page.unroute("**/status*")
    expect(page.locator("#offline")).to_be_hidden()
    assert tab.file == first and not labels(desk)


def test_enter_saves_a_name_in_the_box_before_the_models_answer(opened):
    desk, tab = opened
    open_case(desk, tab, "P1_ant")
    tab.sees("Confirm")
    tab.page.locator("#typed").fill("bee")
    tab.page.locator("#stage").click()
    tab.press("Enter")

    open_case(desk, tab, "P1_cat")
    tab.page.locator("#typed").fill("bee")
    tab.page.keyboard.press("Escape")
    expect(tab.page.locator("#typed")).to_have_value("")
    tab.page.get_by_label("Zoom in").click()
    tab.press("Enter")
    assert labels(desk) == {"P1_ant_1.png": "bee", "P1_cat_1.png": "cat"}


def test_labels_filters_by_state_keeps_its_place_and_questions_an_unknown_patient(opened):
    desk, tab = opened
    page = tab.page
    desk.decide(waiting(desk, "P11_"), None)
    desk.decide(waiting(desk), "ant")
    tab.go("")
    tab.sees("Only the images that were skipped are left")
    tab.click("Labels")
    page.get_by_label("State").select_option("to teach")
    tab.click("Search")
    tab.click("Next page")
    order, place = page.locator("tr[id] td:nth-child(2)").all_inner_texts(), page.url
    tab.click("Change")
    tab.press("2")
    assert page.url.partition("#")[0] == place and len(order) == 4
    expect(page.locator("tr:target")).to_contain_text("bee")
    expect(page.locator("tr[id]").first).to_contain_text(order[0].split()[0])
    tab.audit()

    page.get_by_text("Withdraw a patient").click()
    page.get_by_label("The patient's id").fill("p10")
    tab.click("Continue")
    tab.sees("No image of this patient is known")
    page.request.post(f"{tab.link}withdraw", form={"patient": "p10"})
    assert not desk.store.withdrawn_patients()
    tab.click("P10")
    tab.audit()
    with page.expect_navigation():
        page.get_by_role("button", name="Withdraw").click()
    tab.sees("Withdrew 4 images")
    assert not page.get_by_text("Undo that").count()  # it would take back an earlier label
    page.go_back()
    tab.sees("That has been done already")


def test_a_dicom_file_joins_the_queue_and_shows_no_name(opened):
    desk, tab = opened
    desk.decide(waiting(desk), "ant")
    tab.go("")
    tab.sees("Done: every image has been reviewed")
    tab.audit()
    (late := desk.settings.sources[0] / "late.dcm").write_bytes(
        dicom(picture("ant", "x")[..., 0].astype(np.uint16) * 9)
    )
    tab.sees("late.dcm")
    until(lambda: tab.page.evaluate("picture.naturalWidth") == 48)
    assert PATIENT not in tab.page.content()
    late.unlink()
    until(lambda: not desk.inbox.waiting())


def test_a_refused_lesson_shows_its_pictures_and_the_rest_goes_live(teachable, clinic):
    desk, tab = teachable
    page = tab.page
    for number in range(20, 40):
        arrive(clinic.work.parent, "ant", number)
    desk.decide(until(lambda: len(found := waiting(desk, "_ant_")) == 32 and found), "bee")
    desk.decide(waiting(desk, NEW), NEW)
    tab.click("Teach")
    tab.audit()
    tab.click("Teach the model")
    tab.sees("Version 2 failed the check")
    tab.sees("32 images labelled bee for ant")
    expect(page.locator("#doubted img")).to_have_count(32)
    until(lambda: page.evaluate("wrong.querySelector('img').naturalWidth") == 48)
    tab.audit()
    assert page.request.post(f"{tab.link}lessons/1/promote", form={"accept": 1}).status == 409

    tab.click("Correct some")
    tab.tick(tab.tiles()[:2])
    tab.type_label("ant")
    tab.click("Back to Teach")
    tab.click("Set the other 30 aside, and teach the rest")
    tab.sees("Version 3 passed the check")
    tab.sees("30 labels will not be taught")
    tab.audit()
    table, button = (
        page.locator(x).bounding_box() for x in (".outcome table", ".outcome .primary")
    )
    assert table["y"] < button["y"] and learnt(clinic) == OLD
    assert page.request.post(f"{tab.link}lessons/2/promote").status == 409
    page.get_by_label("I accept").check()
    tab.click("Go live with version 3")
    tab.sees("Done: version 3 is live")
    assert page.request.post(f"{tab.link}lessons/2/promote", form={"accept": 1}).ok  # another tab
    assert learnt(clinic) == OLD | {"ant": 14, NEW: 12}

    tab.click("History")
    page.get_by_text("Roll back to this version").click()
    tab.sees(f"will lose 14 images: 2 of ant, 12 of {NEW}")
    tab.audit()
    assert page.request.post(f"{tab.link}rollback/3/1").status == 409


def go_live(tab, version):
    tab.click("Teach")
    tab.click("Teach the model")
    tab.page.get_by_label("I accept").check()
    tab.click(f"Go live with version {version}")


@pytest.mark.slow
@needs_triton
def test_a_running_server_follows_go_live_a_withdrawal_and_a_rollback(teachable, clinic):
    def serves(version):
        assert f"Serving version {version}\n" in process.stdout
        (answer,) = bicrcl.load(f"http://127.0.0.1:{ports['http']}").predict(picture(NEW, "new"))
        assert answer["version"] == version
        return answer["label"]

    desk, tab = teachable
    desk.decide(waiting(desk, NEW), NEW)
    with serve(clinic.bundle, "--decoders", 1) as (process, ports):
        go_live(tab, 2)
        assert serves(2) == NEW
        tab.go("withdraw?patient=P1")
        tab.sees("The live version has learnt 1 of them")
        with tab.page.expect_navigation():
            tab.page.get_by_role("button", name="Withdraw").click()
        tab.sees("Withdrawn, still in the live version")
        go_live(tab, 3)
        assert serves(3) == NEW and learnt(clinic) == OLD | {NEW: 11}
        tab.click("History")
        expect(tab.page.locator("#version-2")).to_contain_text(
            "held images that have been withdrawn"
        )
        tab.page.get_by_text("Roll back to this version").click()
        tab.sees("also undoes what version 2 taught")
        tab.page.get_by_label(f"no longer know {NEW}").check()
        tab.click("Make version 1 live")
        assert serves(1) in KNOWN
    assert plan(desk).counts == {NEW: 11}
