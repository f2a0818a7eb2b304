"""Carry out a job: correct its base, then learn task by task, and save as it goes."""

import contextlib
import hashlib
import json
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from bicrcl.config import FIXED
from bicrcl.corrections.merge import Site, merge
from bicrcl.corrections.unlearn import check_corrections
from bicrcl.data.imageset import ImageSet
from bicrcl.data.scanning import read_whole
from bicrcl.errors import BicrclError, Diverged, listing
from bicrcl.history.holdings import Holdings
from bicrcl.history.labels import plan_changes
from bicrcl.learning.distributed import process_group
from bicrcl.learning.ledger import find
from bicrcl.nn.compute import Compute
from bicrcl.run.job import Job
from bicrcl.run.manifest import stored_config, with_stated_scale
from bicrcl.run.model import Model
from bicrcl.run.resume import CheckpointManager
from bicrcl.run.run import Run
from bicrcl.utils.checksums import read_run_manifest
from bicrcl.utils.progress import log


def run_job(job: Job, out: Path | None, device: str, resume: bool) -> Model:
    with process_group(device) as distributed, contextlib.ExitStack() as stack:
        manager = CheckpointManager(out, distributed.is_main)
        stack.enter_context(manager.claimed(resume))
        distributed.barrier()
        compute = Compute.choose(device, "auto", training=False)
        saved = manager.latest()
        # A task that was learnt before an interruption may have fixed the window for CT.
        config = with_stated_scale(job.config, stored_config(saved)) if saved else job.config
        model = Model(blank := Run.new(config, compute.device, saved or job.base), compute)
        settings = asdict(model.config) | {"window": job.config.window}
        settings |= {"backbone": blank.origin.sha256}
        manager.check(settings)
        forgetting = None if job.forget is None else read_whole(job.forget)
        held = Holdings([], {})
        if saved:
            model.commit(blank.read(saved))
        elif job.base:
            held = start_from_base(model, job, forgetting)
        admit = partial(check_corrections, held, after=model.holdings, changes=job.changes)
        before = manager.tasks_before(job)
        scenario = model.plan(job.data, before, admit) if job.data else None
        digest = job.digest(scenario, forgetting)
        if manager.finished:  # a scheduler may run a job again that had just ended
            manager.check(job.stated(digest))
        else:
            manager.begin(job, settings | digest, resume)
        if saved and forgetting and find(model.state.until(before), forgetting)[0]:
            raise BicrclError(f"{out}: was made with other --forget; choose another output folder")
        if scenario and distributed.is_main:
            model.write_receipts(scenario, before)
        tasks = [] if manager.finished or not scenario else scenario.tasks
        done = len(model.tasks) - before
        progress = [settings, digest, done, sorted(manager.checkpoint(before + done + 1).found)]
        if not distributed.agree(hashlib.sha256(json.dumps(progress).encode()).hexdigest()):
            raise BicrclError("the processes see different data or settings, or do not share --out")
        if resume:
            log.info("Resuming with %d of %d tasks done", done, max(len(tasks), done))
        for number, classes in enumerate(tasks[done:], before + done + 1):
            assert scenario is not None
            checkpoint = manager.checkpoint(number)
            distributed.barrier()  # until all have seen what is on record
            try:
                model.learn_task(scenario, classes, distributed, checkpoint, bool(job.base))
            except Diverged:
                checkpoint.discard()
                raise
            distributed.barrier()  # until all have read it
            manager.save(model, digest if classes is tasks[-1] else None)
        if not (tasks or saved):
            manager.save(model, digest)
        manager.finish()
        distributed.barrier()
        if out:
            model.commit(model.run.stored_in(out))
        return model


def start_from_base(model: Model, job: Job, forgetting: ImageSet | None) -> Holdings:
    """Merge, forget and change labels, in that order. Returns what it held before forgetting.

    `model` is a new one.
    """
    assert job.base is not None
    blank = model.run
    model.commit(blank.read(job.base))
    if job.merges:
        sites = [_site(run, blank, job.base) for run in job.merges]
        network, state = merge(
            [Site(str(job.base), model.network, model.state), *sites], model.config
        )
        model.commit(replace(blank, network=network, state=state))
        log.info("Merged %d runs, with %d tasks between them", 1 + len(sites), len(model.tasks))
    held = model.holdings
    if forgetting is not None:
        model.take_out(forgetting)
    renamed = {old: new for old, new in job.changes.items() if new is not None}
    retired = [old for old in job.changes if old not in renamed]
    # Planned again, since forgetting may have left a class with no image.
    model.apply(plan_changes(model.classes, renamed, retired) if forgetting else job.changes)
    return held


def _site(run: Path, like: Run, base: Path) -> Site:
    ours, theirs = asdict(like.config), asdict(with_stated_scale(stored_config(run), like.config))
    causes = [f"{k} is {theirs[k]!r}, not {ours[k]!r}" for k in FIXED if ours[k] != theirs[k]]
    if read_run_manifest(run)["backbone_sha256"] != like.origin.sha256:
        causes.append("its backbone has other weights")
    if causes:
        raise BicrclError(f"{run}: its features differ from those of {base}:{listing(causes)}")
    site = like.read(run)
    return Site(str(run), site.network, site.state)
