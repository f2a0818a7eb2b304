"""`bicrcl-predict --out`: its rows, going on, and what it refuses."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import duckdb
import pandas as pd
import psutil
import pytest

import bicrcl
from archives import assert_same, long_list, rows_of
from bicrcl import BicrclError
from bicrcl_bench.speed.archive_jobs import TOLERANCE, Job, difference, filled, rows_in
from support import command, executable


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def test_the_rows_are_the_answers_and_it_ends_with_the_summary(screening_bundle, files, out):
    (bad := out.with_name(os.fsdecode(b"bad\xff.png"))).write_bytes(b"text")
    (listed := out.with_name("list")).write_text("\n".join([*files[3:], files[5], "gone.png"]))
    arguments = [screening_bundle, *files[:4], bad, "--list", listed, "--out", out, "--json"]
    done = command("bicrcl-predict", *arguments, status=1)
    assert "2 of 26 images could not be read" in done.stderr
    model, rows = bicrcl.load(screening_bundle), rows_of(out)
    answers = model.predict(everything := [*files, "gone.png", bad])
    answers[-1]["path"] = str(bad).replace("\udcff", "\\udcff")
    assert len(rows) == len(answers)
    for answer in answers:
        assert_same(rows[answer["path"], None], answer)
    assert {row["model"] for row in rows.values()} == {model.checksum}
    summary, expected = json.loads(done.stdout), model.summarise(everything)
    assert summary.pop("warnings") == expected.pop("warnings")
    assert all(summary[key] == pytest.approx(expected[key]) for key in expected)
    assert pd.read_parquet(out).shape == (26, len(rows["gone.png", None]))
    query = f"SELECT count(*), max(probabilities.cat) FROM '{out}/*.parquet'"
    most = max(answer["probabilities"]["cat"] for answer in answers[:-2])
    assert duckdb.sql(query).fetchall() == [(26, pytest.approx(most, abs=1e-5))]


def test_a_list_that_has_grown_adds_only_the_new_images(train, data, files, out, monkeypatch):
    train(data, out.with_name("run"), epochs=0)  # a run, and one with a profile
    model = bicrcl.load(out.with_name("run"))
    monkeypatch.chdir(data)
    bicrcl.label_archive(model, map(os.path.relpath, files[:9]), out=out)
    before = {part: part.read_bytes() for part in out.glob("*.parquet")}
    monkeypatch.chdir(data / "test")
    archive = bicrcl.label_archive(model, ".", out=out)
    assert {part: part.read_bytes() for part in before} == before
    assert sorted(str(data / path) for path, _ in rows_of(out)) == files
    assert archive.summary["shift"] == pytest.approx(model.summarise(files)["shift"], abs=1e-5)
    parts = sorted(out.iterdir())
    assert bicrcl.label_archive(model, files, out=out).summary == archive.summary
    assert sorted(out.iterdir()) == parts


def test_an_update_leaves_the_job_and_another_model_is_refused(staged, files, out):
    bicrcl.label_archive(staged, files[:3], out=out)
    command("bicrcl-release", staged, "promote", "--force")
    assert bicrcl.load(staged).number == 2
    bicrcl.label_archive(staged, files, out=out)
    assert [row["version"] for row in rows_of(out).values()] == [1] * len(files)
    for model, options, cause in [
        (f"{staged}@2", {}, "begun by another model"),
        (bicrcl.load(staged), {}, "begun by another model"),
        (staged, {"frame": "all"}, "begun with no --frame"),
        (staged, {"positive": "cat", "threshold": 0.5}, "begun with no --positive"),
    ]:
        with pytest.raises(BicrclError, match=cause):
            bicrcl.label_archive(model, files, out=out, **options)


def test_wrong_calls_are_refused_before_anything_is_written(bundle, run, data, files, out):
    for arguments, cause in [
        ([bundle, "--out", out], "name some images"),
        ([bundle, "gone", "--out", out], "gone: no such file"),
        ([bundle, "--list", "gone", "--out", out], "gone: No such file"),
        ([bundle, *files, "--ray", "local"], "--ray needs --out"),
        ([run, *files, "--out", out, "--ray", "local"], "--ray needs a bundle"),
        ([bundle, *files, "--out", out, "--csv"], "leave out --csv"),
        ([bundle, *files, "--out", out, "--gather", out], "do not go with --out"),
        ([bundle, *files, "--out", out, "--group-by", "("], "not a regular expression"),
        ([bundle, *files, "--out", out, "--frame", "each"], "frame must be"),
        ([bundle, *files, "--out", out, "--timeout", "0"], "timeout must be"),
        ([bundle, *files, "--out", data], "holds other files"),
        ([bundle, *files, "--out", files[0]], "cannot be made a folder"),
    ]:
        assert cause in command("bicrcl-predict", *arguments, status=2).stderr
        assert not out.exists()
    with pytest.raises(BicrclError, match="by their paths"):
        bicrcl.label_archive(bundle, [Path(files[0]).read_bytes()], out=out)


def test_the_small_install_reads_a_list_and_names_what_out_needs(bundle, files, out):
    script = "import sys; sys.modules.update(dict.fromkeys(['torch', 'pyarrow', 'ray']))\n"
    script += "from bicrcl.cli.predict import app; app()"
    words = [sys.executable, "-c", script, bundle, "--list", "-"]
    pipes = {"input": "\n".join(files), "capture_output": True, "text": True}
    assert [
        line.split("\t")[0] for line in subprocess.run(words, **pipes).stdout.splitlines()
    ] == files
    assert "pip install pyarrow" in subprocess.run([*words, "--out", out], **pipes).stderr


def test_a_damaged_part_is_named_and_without_it_its_images_are_done_again(bundle, files, out):
    bicrcl.label_archive(bundle, files, out=out)
    part = min(out.glob("*.parquet"))
    part.write_bytes(part.read_bytes()[:-9])
    with pytest.raises(BicrclError, match=f"{part.name}: is damaged"):
        bicrcl.label_archive(bundle, files, out=out)
    part.unlink()
    assert bicrcl.label_archive(bundle, files, out=out).summary["images"] == len(rows_of(out)) == 24


def test_failed_images_are_tried_again_if_asked(screening_bundle, files, out):
    paths = [*files[:5], late := out.with_name("late.png"), "gone.png"]
    late.write_bytes(bytes(Path(files[6]).stat().st_size))
    os.utime(late, (1, 1))
    bicrcl.label_archive(screening_bundle, paths, out=out)
    os.utime(shutil.copy(files[6], late), (1, 1))  # as if its server had failed, and not the file
    assert bicrcl.label_archive(screening_bundle, paths, out=out).summary["failed"] == 2
    summary = bicrcl.label_archive(screening_bundle, paths, out=out, retry=True).summary
    model = bicrcl.load(screening_bundle)
    assert (summary["failed"], summary["referred"]) == (1, model.summarise(paths)["referred"])
    rows = rows_of(out)
    assert len(rows) == 7
    assert_same(rows[str(late), None], model.predict(late)[0])


FAULTS = """
import ctypes, os, sys, time

def hook(event, arguments):
    name = os.path.basename(str(arguments[0])) if event == "open" else ""
    if name == "hangs.png":
        time.sleep(1000)
    if name == "kills.png":
        ctypes.string_at(0)
    if name == "unlucky.png" and not os.path.exists(mark := f"{arguments[0]}.once"):
        os.mkdir(mark)
        os._exit(1)

sys.addaudithook(hook)
"""


def test_a_file_that_hangs_or_kills_the_decoder_costs_only_its_row(bundle, files, out, monkeypatch):
    out.with_name("sitecustomize.py").write_text(FAULTS)
    monkeypatch.syspath_prepend(out.parent)
    odd = [shutil.copy(files[0], out.with_name(f"{n}.png")) for n in ("hangs", "kills", "unlucky")]
    children = psutil.Process().children()
    bicrcl.label_archive(bundle, [*files[:5], *odd, *files[5:]], out=out, timeout=2)
    rows = rows_of(out)
    assert len(rows) == 27
    assert {Path(row["path"]).stem: row["error"] for row in rows.values() if row["error"]} == {
        "hangs": "it hung the decoder for over 2 s",
        "kills": "it killed the decoder (Segmentation fault)",
    }
    assert psutil.Process().children() == children


def test_it_answers_before_its_list_ends_alone_in_its_folder_until_ctrl_c(bundle, files, out):
    words = [executable("bicrcl-predict"), bundle, "--list", "-", "--out", out]
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    # Tests that were started in the background would hand on that they ignore Ctrl-C.
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(words, preexec_fn=heed, **pipes) as job:
        print(*files[:5], sep="\n", file=job.stdin, flush=True)
        while rows_in(out) < 5:
            assert job.poll() is None
            time.sleep(0.05)
        with pytest.raises(BicrclError, match="another job is writing"):
            bicrcl.label_archive(bundle, files, out=out)
        job.send_signal(signal.SIGINT)
        assert job.wait(60) == 130
        assert "the same command goes on" in (log := job.stderr.read()) and "Traceback" not in log
    assert bicrcl.label_archive(bundle, files, out=out).summary["images"] == len(rows_of(out)) == 24


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", disk]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("needs the right to mount a small file system")
    yield disk
    subprocess.run(["umount", "-l", disk], check=True)


def test_a_full_disk_stops_it_and_loses_nothing(bundle, files, small_disk):
    bicrcl.label_archive(bundle, files[:9], out=(out := small_disk / "out"))
    with filled(small_disk):
        for folder in (out, small_disk / "new"):
            with pytest.raises(BicrclError, match=r"No space left.*goes on where it stopped"):
                bicrcl.label_archive(bundle, files, out=folder)
    assert len(rows_of(out)) == 9
    for folder in (out, small_disk / "new"):
        bicrcl.label_archive(bundle, files, out=folder)
        assert sorted(path for path, _ in rows_of(folder)) == files


def test_killed_midway_it_ends_with_the_same_rows(bundle, files, out, tmp_path):
    listed = long_list(tmp_path, files, 600).read_text().splitlines()
    bicrcl.label_archive(bundle, listed, out=tmp_path / "whole")
    os.mkfifo(pipe := tmp_path / "pipe")  # so that the job cannot end first
    for length in (200, 400):
        with Job([bundle, "--list", pipe], out) as job, pipe.open("w") as writer:
            print(*listed[:length], sep="\n", file=writer, flush=True)
            assert job.watch(lambda: job.first_rows is not None)
            decoders = job.process.children()
            job.process.kill()
        assert decoders and not [p for p in psutil.wait_procs(decoders, 2)[1] if is_alive(p)]
    (out / ".12345678.partial").write_bytes(b"PAR1")
    bicrcl.label_archive(bundle, listed, out=out)
    assert difference(out, tmp_path / "whole") <= TOLERANCE
    assert not list(out.glob(".*.partial"))


def is_alive(process):
    return process.status() != psutil.STATUS_ZOMBIE
