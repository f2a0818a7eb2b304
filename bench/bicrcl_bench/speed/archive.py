"""How a job over an archive scales, what Ray adds, and whether mishaps change its rows."""

import random
import shutil
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
from PIL import Image

import bicrcl
from bicrcl.errors import BicrclError, CheckFailed
from bicrcl.utils.hardware import cores
from bicrcl.utils.progress import log
from bicrcl.utils.storage import scratch_folder
from bicrcl_bench.speed import archive_jobs, samples
from bicrcl_bench.speed.archive_jobs import Job, cluster_here, difference, filled, rows_in
from bicrcl_bench.speed.options import ArchiveOptions
from bicrcl_bench.speed.timing import batches, describe_cpu, time_batch
from bicrcl_export import export

DISTINCT = 1000  # files; links to their folder give each as many paths as the list needs
TINY = {"img_size": 16, "patch_size": 8, "embed_dim": 16, "depth": 1, "num_heads": 1}
BATCH, ROUNDS = 8, 60  # for the rate that `bicrcl-bench latency` gives, before and after the jobs
SMALL_DISK = 2**30
Row = dict[str, Any]
Trials = Iterator[tuple[str, Path, Row]]  # each one's name, the folder of its rows, and its times


def measure_archive(bundle: str | None, asked: ArchiveOptions) -> Row:
    """Every time is that of the whole command, from its start to its exit."""
    disk, size = asked.full_disk, asked.sizes[0]
    if disk and not (disk.is_dir() and shutil.disk_usage(disk).total <= SMALL_DISK):
        raise BicrclError(f"{disk}: gets filled up, so it must be a disk of 1 GiB at most")
    with samples.bench_folder() as folder:
        if asked.images:
            files = [*map(str, samples.sample_files(asked.images, DISTINCT))]
        else:
            files = samples.write_images(folder / "images", 16, 0)
            for file in files * (bundle is None):
                Image.open(file).resize((16, 16)).save(file)
        bundle = bundle or _tiny_bundle(folder)
        flags = ["--batch-size", asked.batch_size] if asked.batch_size else []
        lists = {n: _write_list(folder / str(n), files, n) for n in dict.fromkeys(asked.sizes)}
        model, jobs = bicrcl.load(bundle), []
        seconds = _batch_seconds(model, files)
        for length, listed in lists.items():
            log.info("Labelling %d images", length)
            with Job([bundle, *flags, "--list", listed], folder / f"out-{length}") as job:
                paths = pq.read_table(job.finish().out, columns=["path"])["path"]
                once = len(paths) == len(paths.unique()) == length
                jobs.append({"job": "alone", "images": length, **_timing(job), "same_rows": once})
        rate = 2 * ROUNDS * BATCH / (seconds + _batch_seconds(model, files))
        del model
        command = [bundle, *flags, "--list", lists[size]]
        mishaps = _mishaps(command, jobs[0], asked.kills, disk, folder)
        for name, out, timing in chain(mishaps, _on_ray(command, size, asked.nodes, folder)):
            gap = min(difference(folder / f"out-{size}", out), 1)
            rows = {"same_rows": gap <= archive_jobs.TOLERANCE, "difference": gap}
            jobs.append({"job": name, "images": size, **timing, **rows})
    for row in jobs:
        if "seconds" in row:
            row["slowdown"] = row["seconds"] / jobs[0]["seconds"]
            row["percent_of_batch_rate"] = 100 * row["images"] / row["seconds"] / rate
    return {"hardware": describe_cpu(), "batch_size": BATCH, "batch_rate": rate, "jobs": jobs}


def _timing(job: Job) -> Row:
    """Once it has ended. The memory is the peak of the command and its children together."""
    times = {"seconds": job.finish().seconds, "first_rows_seconds": job.first_rows}
    return times | {"peak_bytes": job.peak_bytes}


def _batch_seconds(model: Any, files: list[str]) -> float:
    """After one batch to warm up."""
    return sum([time_batch(model, batch)[0] for batch in batches(files, BATCH, ROUNDS + 1)][1:])


def _mishaps(command: list[Any], whole: Row, kills: int, disk: Path | None, folder: Path) -> Trials:
    """A kill may fall anywhere from the start until some parts have been written."""
    if not (kills or disk):
        return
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
                killed += job.watch(seconds=chance.uniform(0, longest))
            log.info("Killed %d times; %d rows so far", killed, rows_in(out))
        with Job(command, out) as job:
            job.finish()
        yield f"killed {killed} times" + ", and by a full disk" * bool(disk), out, {}


def _on_ray(command: list[Any], images: int, nodes: int, folder: Path) -> Trials:
    if not nodes:
        return
    log.info("Labelling with --ray local")
    with Job([*command, "--ray", "local"], folder / "local") as job:
        yield "--ray local", job.out, _timing(job)
    with cluster_here(nodes, max(cores() // nodes, 1)) as cluster:
        log.info("Labelling on %d nodes", nodes)
        command = [*command, "--ray", cluster.address]
        with Job(command, folder / "cluster") as job:
            yield f"{nodes} nodes", job.out, _timing(job)
        if nodes > 1:
            with Job(command, folder / "failing") as job:
                if not job.watch(lambda: rows_in(job.out) > images // 4):
                    raise CheckFailed("the job ended before a node was killed; raise --sizes")
                cluster.remove_node(next(iter(cluster.worker_nodes)), allow_graceful=False)
                yield f"{nodes} nodes, one killed", job.out, _timing(job)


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
    backbone = samples.write_backbone(folder / "backbone", **TINY)
    settings: Row = {"backbone": backbone, "epochs": 0, "projection": 64, "device": "cpu"}
    model = bicrcl.train(folder / "images", **settings)
    export(model, folder / "bundle", precision="fp32", device="cpu")
    return str(folder / "bundle")
