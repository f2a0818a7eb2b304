"""The command and its server: who may ask, what a kill leaves, and what bad input is told."""

import contextlib
import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import httpx
import psutil
import pytest
from PIL import Image

import bicrcl
from bicrcl.data.datasets import read_dataset
from bicrcl_export.service.review.desk import open_desk
from bicrcl_export.service.review.server import serving
from reviewing import KNOWN, NEW, all_read, copy_clinic, learnt, teach, text, until, waiting
from support import command, executable, picture

WORDS = ["bundle", "incoming", "--run", "run", "--reference", "reference", "--work", "work"]


@pytest.fixture
def clinic(shared, train, tmp_path):
    return copy_clinic(shared, train, tmp_path / "clinic")


@pytest.fixture
def served(clinic):
    with serving(clinic, 0) as (link, desk), httpx.Client(base_url=link, trust_env=False) as client:
        yield all_read(desk), client


def test_only_the_page_itself_with_its_token_gets_an_answer(served):
    desk, client = served
    (case, *_), link = waiting(desk), client.base_url
    form, picture = {"case": f"{case.id}:0", "label": "ant"}, f"cases/{case.id}/whole.png"
    listening = [c.laddr for c in psutil.Process().net_connections() if c.status == "LISTEN"]
    assert [address.ip for address in listening if address.port == link.port] == ["127.0.0.1"]
    for root in (link.join("/"), link.join(f"{link.path[:-2]}/"), link.join("/é/")):
        for path in ("", picture, "static/review.css", "labels/table"):
            assert client.get(root.join(path)).status_code == 403
        assert client.post(root.join("decide"), data=form).status_code == 403
    assert client.get(picture, headers={"Host": "clinic.invalid"}).status_code == 403
    for headers in (
        {"Origin": "http://clinic.invalid"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Sec-Fetch-Site": "same-site"},
    ):
        assert client.post("decide", data=form, headers=headers).status_code == 403
    assert not desk.store.cases

    headers = client.get(picture).raise_for_status().headers
    assert headers["Cache-Control"] == "no-store" and "Set-Cookie" not in headers
    assert headers["Cross-Origin-Resource-Policy"] == "same-origin"
    assert client.get(f"cases/{case.key.hex()}/whole.png").status_code == 404
    assert client.post("decide", data=form).status_code == 303
    desk.withdraw(case, None)
    assert client.get(picture).status_code == 404
    assert "has been withdrawn" in client.post("decide", data=form, follow_redirects=True).text


def test_a_name_that_training_would_refuse_or_drop_is_never_saved(served):
    desk, client = served
    case = f"{waiting(desk)[0].id}:0"
    for label in ("", " ", "unsure", "?", "ant, bee", "a|b", "x" * 300, "a\u202eb", "a\0", "2"):
        form = {"case": case, "label": label, "new": "yes"}
        client.post("decide", data=form, follow_redirects=True).raise_for_status()
        assert not desk.store.cases, label
    for path in ("?tab=99999999999999999999", "labels?page=x", "labels?page=99", "unreadable"):
        assert client.get(path, follow_redirects=True).status_code == 200
    assert client.get("leave?back=//clinic.invalid").next_request.url.path == client.base_url.path
    for path in ("classes", "undo", "withdraw", "lessons/7/promote", "rollback/1/1", "teach"):
        assert 400 <= client.post(path).status_code < 500


@pytest.mark.parametrize("label", ["naïve, large", "=1+1", "-ve"])
def test_the_table_gives_every_name_back_and_holds_no_formula(served, label, tmp_path):
    desk, client = served
    desk.store.decide(cases := waiting(desk, NEW), label)
    desk.store.decide(waiting(desk, "_ant_")[:2], "ant")
    response = client.get("labels/table")
    file = tmp_path / response.headers["Content-Disposition"].partition("filename=")[2]
    file.write_bytes(response.content)
    assert (file.suffix == ".csv") == label[0].isalpha()
    images = read_dataset(file, group_by="patient").part("train").of([label])
    assert [*map(str, images.samples)] == [case.path for case in cases]
    assert images.groups == [f"P{n}" for n in range(12)]


def test_files_that_cannot_be_read_are_listed_and_join_once_they_can(served, clinic):
    desk, client = served
    whole = (clinic.work.parent / "old" / "ant" / "train000.png").read_bytes()
    (late := clinic.sources[0] / "late.png").write_bytes(whole[:60])
    (clinic.sources[0] / "line\nbreak.png").write_bytes(whole)
    (clinic.sources[0] / "notes.txt").write_text("no image")
    shutil.copy(waiting(desk)[0].path, clinic.sources[0] / "copy.png")
    until(lambda: "3 files could not be read" in text(desk, "/"))
    assert all(name in text(desk, "/unreadable") for name in ("late.png", "notes.txt"))
    late.write_bytes(whole)
    (case,) = until(lambda: waiting(desk, "late"))
    assert len(waiting(desk)) == 49
    assert re.search(r"Already learnt as \W*bdi>ant", client.get(f"cases/{case.id}").text)
    clinic.sources[0].rename(clinic.work.parent / "unmounted")
    until(lambda: "The incoming images cannot be reached" in text(desk, "/"))


def test_each_frame_of_a_stack_is_a_case_with_frame_all(clinic):
    first, *more = (Image.fromarray(picture(NEW, f"frame{n}")) for n in range(3))
    first.save(clinic.sources[0] / "P1_stack.tif", save_all=True, append_images=more)
    with open_desk(replace(clinic, reading={"frame": "all"})) as desk:
        cases = sorted(waiting(all_read(desk), "stack"), key=lambda case: case.frame)
        assert [case.frame for case in cases] == [0, 1, 2] and not desk.inbox.unreadable()
        assert "P1_stack.tif, frame 2" in text(desk, f"/cases/{cases[2].id}")
        desk.decide(cases[1:], NEW)
        run = desk.versions.run_from(teach(desk)).holdings
        assert [run.label(case.sample()) for case in cases] == [None, NEW, NEW]


@contextlib.contextmanager
def started(folder):
    words = [executable("bicrcl-review"), *WORDS, "--port", "0"]
    with subprocess.Popen(words, cwd=folder, stdout=subprocess.PIPE, text=True) as process:
        try:
            link = process.stdout.readline().removeprefix("Open ").strip()
            with httpx.Client(base_url=link, trust_env=False, timeout=120) as client:
                yield process, client
        finally:
            process.kill()


@pytest.mark.parametrize(
    "moment",
    [
        "bundle/.draft",
        "work/runs/.*/draft",
        "bundle/versions/2.json",
    ],
)
@pytest.mark.slow
def test_a_kill_while_teaching_loses_no_label_and_leaves_a_whole_version(clinic, moment):
    with open_desk(clinic) as desk:
        cases = waiting(all_read(desk), NEW)
    with started(folder := clinic.work.parent) as (process, client):
        until(lambda: 'data-waiting="48"' in client.get("status").text)
        form = {"case": [f"{case.id}:0" for case in cases], "label": NEW, "new": "yes"}
        client.post("decide", data=form)
        assert client.post("teach").status_code == 303
        while not any(folder.glob(moment)):
            assert process.poll() is None and not any(folder.glob("bundle/versions/2/verdict*"))
    assert learnt(clinic) == dict.fromkeys(KNOWN, 12)
    assert "label" in bicrcl.load(clinic.bundle).predict(cases[0].path)[0]
    with open_desk(clinic) as desk:
        assert desk.store.lessons()[0].state == "stopped"
        assert not any(folder.glob("work/runs/*")) and not any(folder.glob("bundle/*/2.json"))
        desk.versions.promote(teach(all_read(desk)))
    assert learnt(clinic)[NEW] == 12


def test_a_wrong_call_is_refused_with_its_cause(clinic, run, monkeypatch):
    def refusal(*extra, **changes):
        words = [str(changes.get(word, word)) for word in WORDS]
        port = [] if "--port" in extra else ["--port", 0]
        return command("bicrcl-review", *words, *port, *extra, status=2, cwd=folder).stderr

    folder = clinic.work.parent
    assert "not a bundle" in refusal(bundle="run")
    assert "goes on from the live version" in refusal(bundle="bundle@1")
    assert "nowhere: no such file" in refusal(incoming="nowhere")
    assert "not a run" in refusal(run="bundle")
    assert "is not the run of the live version" in refusal(run=run)
    assert "lies inside" in refusal(work="incoming/work")
    assert "holds other files" in refusal(work="old")
    assert "one patient of all" in refusal("--group-by", "patient")
    assert "--margin" in refusal("--margin", -1)
    with serving(clinic, 0) as (link, _):
        assert "another bicrcl-review" in refusal()
        assert "choose another" in refusal("--port", httpx.URL(link).port)
    shutil.rmtree(clinic.reference / "cat")
    assert "has no image of cat" in refusal()
    (clinic.work / "review.sqlite").write_text("no database, but long enough to look at" * 9)
    assert "review.sqlite: cannot be opened" in refusal()
    monkeypatch.setitem(sys.modules, "flask", None)
    assert "pip install 'bicrcl[review]'" in refusal()


@pytest.mark.slow
def test_the_benchmark_times_the_page_and_counts_the_search(backbone, tmp_path):
    from support import QUICK, write_classes

    write_classes(tmp_path / "train", [*KNOWN, NEW], 80)
    write_classes(tmp_path / "test", [*KNOWN, NEW], 15, "test")
    settings = QUICK | {"backbone": str(backbone)}
    (config := tmp_path / ".toml").write_text(
        "".join(f"{key} = {json.dumps(value)}\n" for key, value in settings.items())
    )
    done = command(
        "bicrcl-bench", "review", tmp_path, "--held-back", NEW, "--config", config, "--json"
    )
    speed, (search,) = json.loads(done.stdout).values()
    assert speed["incoming"] == 3 * 20 + 80 and speed["went_live"]
    assert search["random"] == 10 * 61 / 16 and 10 <= search["queue"] < search["random"] / 2
