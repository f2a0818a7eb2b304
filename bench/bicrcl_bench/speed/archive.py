"""How a job over an archive scales, what Ray adds, and whether mishaps change its rows."""

import itertools
import random
import shutil
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
from PIL import Image

import bicrcl
from bicrcl.errors import BicrclError, CheckFailed
from bicrcl.utils.formatting import number, table
from bicrcl.utils.hardware import cores, cpu_name
from bicrcl.utils.progress import log
from bicrcl.utils.storage import scratch_folder, write_json
from bicrcl_bench.speed.archive_jobs import (
    TOLERANCE,
    Job,
    cluster_here,
    difference,
    filled,
    rows_in,
)
from bicrcl_bench.speed.samples import bench_folder, sample_files, write_images
from bicrcl_bench.speed.workers import timed

DISTINCT = 1000  # files; links to their folder give each as many paths as the list needs
TINY: dict[str, Any] = {
    "img_size": 16,
    "patch_size": 8,
    "embed_dim": 16,
    "depth": 1,
    "num_heads": 1,
}
BATCH, ROUNDS = 8, 60  # for the rate that `bicrcl-bench latency` gives, before and after the jobs
SMALL_DISK = 2**30
Row = dict[str, Any]


def measure_archive(
    bundle: str | None,
    images: Path | None,
    sizes: Sequence[int],
    batch_size: int | None = None,
    kills: int = 0,
    full_disk: Path | None = None,
    nodes: int = 0,
) -> dict[str, Any]:
    """Every time is that of the whole command, from its start to its exit."""
    if full_disk and not (full_disk.is_dir() and shutil.disk_usage(full_disk).total <= SMALL_DISK):
        raise BicrclError(f"{full_disk}: gets filled up, so it must be a disk of 1 GiB at most")
    with bench_folder() as folder:
        if images is None:
            files = write_images(folder / "images", 16, 0)
            for file in files * (bundle is None):
                Image.open(file).resize((16, 16)).save(file)
        else:
            files = [*map(str, sample_files(images, DISTINCT))]
        bundle = bundle or _tiny_bundle(folder)
        common = [bundle, *(["--batch-size", batch_size] if batch_size else []), "--list"]
        commands = [[*common, _write_list(folder / str(n), files, n)] for n in dict.fromkeys(sizes)]
        model, jobs = bicrcl.load(bundle), []
        seconds = _batch_seconds(model, files)
        for size, command in zip(dict.fromkeys(sizes), commands, strict=True):
            log.info("Labelling %d images", size)
            with Job(command, out := folder / f"out-{size}") as job:
                paths = pq.read_table(job.finish().out, columns=["path"])["path"]
                once = len(paths) == len(paths.unique()) == size
                jobs.append(_timing("alone", job, size) | {"same_rows": once})
        rate = 2 * ROUNDS * BATCH / (seconds + _batch_seconds(model, files))
        del model
        trials: list[Iterator[tuple[Row, Path]]] = []
        if kills or full_disk:
            trials.append(_mishaps(commands[0], jobs[0], kills, full_disk, folder))
        if nodes:
            trials.append(_on_ray(commands[0], jobs[0], nodes, folder))
        for row, out in itertools.chain(*trials):
            gap = difference(folder / f"out-{sizes[0]}", out)
            jobs.append(row | {"same_rows": gap <= TOLERANCE, "difference": min(gap, 1)})
    return {"hardware": f"{cpu_name()}, {cores()} cores", "batch_rate": rate, "jobs": jobs}


def as_text(report: dict[str, Any]) -> str:
    titles = ["s", "× first job", "% of batch rate", "first rows, s", "then images/s", "MB"]
    rows = [["job", "images", *titles, "rows"]]
    for job in report["jobs"]:
        figures = ["-"] * len(titles)
        if seconds := job.get("seconds"):
            figures = [
                number(seconds, 1),
                number(seconds / report["jobs"][0]["seconds"]),
                number(100 * job["images"] / seconds / report["batch_rate"], 0),
                number(job["first_rows_seconds"], 1),
                number(job["later_rate"], 0),
                number(job["peak_bytes"] / 1e6, 0),
            ]
        gap = job.get("difference")
        same = "one each" if gap is None else f"within {gap:.0e}" if gap else "identical"
        verdict = same if job["same_rows"] else "WRONG"
        rows.append([job["job"], f"{job['images']:,}", *figures, verdict])
    batch = f"{report['batch_rate']:.0f} images/s in batches of {BATCH}, as `latency` times them"
    return "\n".join([table(rows), f"{report['hardware']}: {batch}"])


def _timing(name: str, job: Job, images: int) -> Row:
    """The memory is the peak of the command and its children together."""
    later, first = images - job.first_count, job.first_rows
    return {
        "job": name,
        "images": images,
        "seconds": job.seconds,
        "first_rows_seconds": first,
        "later_rate": later / (job.seconds - first) if first and later else None,
        "peak_bytes": job.peak_bytes,
    }


def _batch_seconds(model: Any, files: list[str]) -> float:
    supply = itertools.cycle(files)
    turns = [timed(model, [*itertools.islice(supply, BATCH)])[0] for _ in range(ROUNDS + 1)]
    return sum(turns[1:])


def _mishaps(
    command: list[object], whole: Row, kills: int, disk: Path | None, folder: Path
) -> Iterator[tuple[Row, Path]]:
    """A kill may fall anywhere from the start until some parts have been written."""
    chance, killed = random.Random(0), 0
    start = whole["first_rows_seconds"] or whole["seconds"]
    longest = start + 2 * (whole["seconds"] - start) / (kills + 1)
    with scratch_folder("bicrcl-bench-", parent=disk or folder) as scratch:
        out = scratch / "out"
        if disk:
            with Job(command, out) as job:
                job.watch(job.parts)
                with filled(disk):
                    job.finish("No space left")
        for _ in range(kills):
            with Job(command, out) as job:
                end = time.perf_counter() + chance.uniform(0, longest)
                killed += job.watch(partial(_is_past, end))
            log.info("Killed %d times; %d rows so far", killed, rows_in(out))
        with Job(command, out) as job:
            job.finish()
        name = f"killed {killed} times" + ", and by a full disk" * bool(disk)
        yield {"job": name, "images": whole["images"]}, out


def _is_past(moment: float) -> bool:
    return time.perf_counter() > moment


def _on_ray(
    command: list[object], whole: Row, nodes: int, folder: Path
) -> Iterator[tuple[Row, Path]]:
    images = whole["images"]
    log.info("Labelling with --ray local")
    with Job([*command, "--ray", "local"], folder / "local") as job:
        yield _timing("--ray local", job.finish(), images), job.out
    with cluster_here(nodes, max(cores() // nodes, 1)) as cluster:
        log.info("Labelling on %d nodes", nodes)
        command = [*command, "--ray", cluster.address]
        with Job(command, folder / "cluster") as job:
            yield _timing(f"{nodes} nodes", job.finish(), images), job.out
        if nodes > 1:
            with Job(command, folder / "failing") as job:
                if not job.watch(lambda: rows_in(job.out) > images // 4):
                    raise CheckFailed("the job ended before a node was killed; raise --sizes")
                cluster.remove_node(next(iter(cluster.worker_nodes)), allow_graceful=False)
                yield _timing(f"{nodes} nodes, one killed", job.finish(), images), job.out


def _write_list(folder: Path, files: list[str], length: int) -> Path:
    (real := folder / "files").mkdir(parents=True)
    names = [f"{index}{Path(file).suffix}" for index, file in enumerate(files)]
    for name, file in zip(names, files, strict=True):
        (real / name).symlink_to(Path(file).absolute())
    with (folder / "list.txt").open("w") as listed:
        for start in range(0, length, len(names)):
            (link := folder / str(start)).symlink_to(real)
            listed.writelines(f"{link}/{name}\n" for name in names[: length - start])
    return folder / "list.txt"


def _tiny_bundle(folder: Path) -> str:
    """A ViT of one block with random weights, so that the job's own costs show."""
    import timm
    import torch
    from safetensors.torch import save_file

    import bicrcl_export

    (backbone := folder / "backbone").mkdir()
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        vit = timm.create_model("vit_tiny_patch16_224", num_classes=0, **TINY)
    config = {"architecture": "vit_tiny_patch16_224", "model_args": TINY}
    colours = {"mean": [0.5] * 3, "std": [0.5] * 3}
    write_json(backbone / "config.json", config | {"pretrained_cfg": colours})
    save_file(vit.state_dict(), backbone / "model.safetensors")
    model = bicrcl.train(
        folder / "images", backbone=backbone, epochs=0, projection=64, device="cpu"
    )
    bicrcl_export.export(model, folder / "bundle", precision="fp32", device="cpu")
    return str(folder / "bundle")
