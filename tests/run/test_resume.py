import json
import os
import shutil
import signal
import subprocess
import time

import numpy as np
import pytest
import torch

import bicrcl
from bicrcl import BicrclError
from bicrcl.learning.rows import round_rows
from bicrcl.nn.encoder import Encoder
from bicrcl.run.resume import CheckpointManager
from support import (
    CLASSES,
    QUICK,
    command,
    contents,
    executable,
    free_ports,
    probabilities,
    write_classes,
)


class Killed(BaseException):
    pass


@pytest.fixture
def fuse(monkeypatch):
    """Counts passes and renames, and stops the work at the one that `left` reaches."""
    state = {"left": np.inf, "passes": 0}

    def counted(function, is_pass):
        def wrapper(*arguments, **options):
            state["left"] -= 1
            state["passes"] += is_pass
            if state["left"] < 0:
                raise Killed
            return function(*arguments, **options)

        return wrapper

    monkeypatch.setattr(Encoder, "branch", counted(Encoder.branch, True))
    for name in ("rename", "replace"):
        monkeypatch.setattr(os, name, counted(getattr(os, name), False))
    monkeypatch.setattr("bicrcl.learning.checkpoint.SAVE_SECONDS", 0)
    return state


@pytest.mark.parametrize(
    "options", [{"preset": "paper"}, {"adapter_images": 20}], ids=["paper", "default"]
)
def test_stopping_again_and_again_ends_with_the_same_run(train, data, tmp_path, fuse, options):
    train(data, tmp_path / "whole", tasks=2, **options)
    needed, fuse["passes"], random = fuse["passes"], 0, np.random.default_rng(0)
    for stops in range(60):  # noqa: B007
        fuse["left"] = random.integers(1, 36)
        try:
            train(data, tmp_path / "run", tasks=2, resume=True, **options)
            break
        except Killed:
            assert b"train00" not in b"".join(contents(tmp_path / "run").values())
    assert contents(tmp_path / "run") == contents(tmp_path / "whole")
    # No attempt is long enough for a whole task, and a stop loses about an epoch at most.
    assert stops > 5 and fuse["passes"] < needed + 20 * stops


def test_only_the_same_command_resumes(train, run, data, tmp_path, fuse):
    new, out = write_classes(tmp_path / "new", ["ant", "gnu", "hen"], 10), tmp_path / "run"
    bicrcl.train(new, tmp_path / "whole", from_run=run)
    fuse["left"] = 20
    with pytest.raises(Killed):
        bicrcl.train(new, out, from_run=run)
    fuse["left"], before = np.inf, contents(out)
    with pytest.raises(BicrclError, match="go on with --resume"):
        bicrcl.train(new, out, from_run=run)
    with pytest.raises(BicrclError, match="unfinished"):
        bicrcl.load(out)
    with pytest.raises(BicrclError, match="other learning_rate"):
        bicrcl.train(new, out, from_run=run, resume=True, learning_rate=0.5)
    with pytest.raises(BicrclError, match="other images"):
        bicrcl.train(data, out, from_run=run, resume=True)
    assert contents(out) == before
    for _ in range(2):  # the second finds it finished
        bicrcl.train(new, out, resume=True)
        assert contents(out) == contents(tmp_path / "whole")
    with pytest.raises(BicrclError, match="finished run with other"):
        bicrcl.train(write_classes(new, ["gnu"], 11), out, resume=True)


@pytest.mark.parametrize(
    ("other", "named"),
    [
        ({"tasks": 2}, "tasks"),
        ({"class_order": CLASSES[::-1]}, "tasks"),
        ({"depth": 2}, "backbone, depth"),
        ({"epochs": 1}, "first_epochs, later_epochs"),
        ({"test": "train"}, "images"),
        ({"from_run": "run"}, "--from"),
    ],
)
def test_a_finished_run_knows_its_job(run, data, tmp_path, other, named):
    before, paths = contents(run), {"train": data / "train", "run": tmp_path / "twin"}
    shutil.copytree(run, paths["run"])
    other = {key: paths.get(str(value), value) for key, value in other.items()}
    bicrcl.train(data, run, resume=True, tasks=3, class_order=CLASSES, depth="all")
    with pytest.raises(BicrclError, match=f"finished run with other {named};"):
        bicrcl.train(data, run, resume=True, **other)
    assert contents(run) == before


def test_a_full_disk_leaves_the_last_good_state(train, data, tmp_path, monkeypatch):
    train(data, tmp_path / "whole", tasks=2)
    flush = os.fsync

    def fills_up(descriptor):
        if (tmp_path / "run" / "unfinished" / "task-2" / "epochs").exists():
            raise OSError(28, "No space left on device")
        flush(descriptor)

    with monkeypatch.context() as patch, pytest.raises(BicrclError, match=r"No space.*--resume"):
        patch.setattr(os, "fsync", fills_up)
        train(data, tmp_path / "run", tasks=2)
    assert len(bicrcl.load(tmp_path / "run" / "unfinished" / "after-1").classes) == 3
    train(data, tmp_path / "run", tasks=2, resume=True)
    assert contents(tmp_path / "run") == contents(tmp_path / "whole")


def test_two_writers_cannot_share_a_folder(train, data, tmp_path):
    first = CheckpointManager(tmp_path / "run", writes=True)
    with first.claimed(False), pytest.raises(BicrclError, match="another bicrcl-train"):
        train(data, tmp_path / "run", resume=True)


def flags(backbone, tmp_path, **settings):
    lines = [f"{key} = {json.dumps(value)}" for key, value in (QUICK | settings).items()]
    (tmp_path / "config.toml").write_text("\n".join(lines))
    return [
        "--backbone",
        backbone,
        "--config",
        tmp_path / "config.toml",
        "--tasks",
        "3",
        "--device",
        "cpu",
    ]


@pytest.mark.slow
def test_kill_9(backbone, data, tmp_path):
    arguments = [data, *flags(backbone, tmp_path, preset="paper", epochs=6), "--out"]
    command("bicrcl-train", *arguments, tmp_path / "whole")
    with subprocess.Popen([executable("bicrcl-train"), *arguments, tmp_path / "run"]) as process:
        while not (tmp_path / "run/unfinished/task-2/epochs").exists() and process.poll() is None:
            time.sleep(0.002)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    done = command("bicrcl-train", data, "--out", tmp_path / "run", "--resume", "--device", "cpu")
    assert "Resuming with" in done.stderr and "afresh" not in done.stderr
    assert contents(tmp_path / "run") == contents(tmp_path / "whole")


RECORDING = """
import os, runpy, sys, torch
from bicrcl.learning import algorithm

def recorded(features, seen=[], round_rows=algorithm.round_rows):
    seen.append(features)
    torch.save(seen, f"features{os.environ['RANK']}.pt")
    return round_rows(features)

algorithm.round_rows = recorded
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


@pytest.fixture
def one_thread():
    """As each of torchrun's processes has. Pruning's result, in 16 bits, depends on the number."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize("preset", ["paper", "default"])
@pytest.mark.slow
def test_two_processes_give_one_processs_model(
    train, backbone, data, files, tmp_path, monkeypatch, one_thread, preset
):
    """Two processes add a gradient up in another order, which changes the features' last digits.

    Once in a while that tips one over a step of its 8 bits, and heads of so few images then move
    by up to a hundredth. So the features are compared before they are rounded, and all that
    follows from the same rounded ones.
    """
    # 24 images a task: the last batch has one, so one process has no share of it.
    settings = {"preset": preset, "batch_size": 23, "learning_rate": 0.05}
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_ports(1)[0]}"]
    (tmp_path / "recording.py").write_text(RECORDING)
    launch += ["recording.py", executable("bicrcl-train")]
    arguments = [data, *flags(backbone, tmp_path, **settings), "--out", "run"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    done = command("torchrun", *launch, *arguments, cwd=tmp_path, env=environment, timeout=300)
    assert done.stdout.count("Saved") == 1
    recorded, others = (torch.load(tmp_path / f"features{rank}.pt") for rank in range(2))
    torch.testing.assert_close(recorded, others, rtol=0, atol=0)

    def rounded_alike(features):
        torch.testing.assert_close(features, theirs := recorded.pop(0), rtol=0, atol=1e-5)
        return round_rows(theirs)

    monkeypatch.setattr("bicrcl.learning.algorithm.round_rows", rounded_alike)
    one, two = train(data, tasks=3, **settings), bicrcl.load(tmp_path / "run", device="cpu")
    assert not recorded and two.metrics["accuracy_matrix"] == one.metrics["accuracy_matrix"]
    sums = [dict(model.state.statistics) for model in (two, one)]
    torch.testing.assert_close(*sums, rtol=1e-9, atol=1e-9)
    encoders = [model.network.encoder.state_dict() for model in (two, one)]
    torch.testing.assert_close(*encoders, rtol=0, atol=1e-6)
    weights = [model.network.heads.weights for model in (two, one)]
    torch.testing.assert_close(*weights, rtol=0, atol=1e-6 * weights[1].abs().max())
    np.testing.assert_allclose(*(probabilities(m.predict(files)) for m in (two, one)), atol=1e-5)


def test_a_finished_run_gives_its_results_to_no_other_call(train, run, data, tmp_path):
    new, out = write_classes(tmp_path / "new", ["gnu", "hen", "owl"], 6), tmp_path / "out"
    call = {"from_run": run, "task_sizes": [2, 1], "class_order": ["gnu", "hen", "owl"]}
    call |= {"test": data / "test", "epochs": 0}
    model = bicrcl.train(new, out, **call)
    bicrcl.train(new, **call).relabel({"gnu": "yak"}).save(saved := tmp_path / "saved")
    with pytest.raises(BicrclError, match="does not record the call"):
        bicrcl.train(new, saved, resume=True, **call)
    before = contents(out)
    assert bicrcl.train(new, out, resume=True, **call).metrics == model.metrics
    train(data, tmp_path / "twin", preset="paper", tasks=3, class_order=CLASSES, epochs=0)
    for other, named in [
        ({"task_sizes": [1, 2]}, "tasks"),
        ({"task_sizes": None, "tasks": 3}, "tasks"),
        ({"class_order": ["hen", "gnu", "owl"]}, "tasks"),
        ({"test": write_classes(tmp_path / "test", CLASSES, 4, "other")}, "images"),
        ({"test": None, "holdout": 0.3}, "images"),
        ({"from_run": tmp_path / "twin"}, "--from"),
        ({"retire": "ant"}, "--retire"),
        ({"seed": 1}, "seed"),
        ({"depth": "two-thirds"}, "depth"),
    ]:
        with pytest.raises(BicrclError, match=f"finished run with other .*{named}"):
            bicrcl.train(new, out, resume=True, **call | other)
    shutil.rmtree(new / "gnu")
    with pytest.raises(BicrclError, match="finished run with other images"):
        bicrcl.train(new, out, resume=True, from_run=run)
    assert contents(out) == before


def test_a_finished_run_knows_its_groups_and_that_it_had_data(run, data, tmp_path):
    out, call = tmp_path / "out", {"from_run": run, "retire": "ant", "epochs": 0, "resume": True}
    for _ in range(2):
        bicrcl.train(data, out, group_by=r"(\d)\.png", **call)
    with pytest.raises(BicrclError, match="other --group-by"):
        bicrcl.train(data, out, group_by=r"(\d+)\.png", **call)
    with pytest.raises(BicrclError, match="other images"):
        bicrcl.train(None, out, **call)
