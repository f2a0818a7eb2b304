"""From a model to a version: choose its graphs, set its threshold, and put it into its bundle."""

import os
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from bicrcl.data.datasets import read_dataset
from bicrcl.data.options import at_scale
from bicrcl.evaluation.screening import check_positives
from bicrcl.history.lineage import news
from bicrcl.run.model import Model
from bicrcl.run.run import Run
from bicrcl.runtime.bundle import Bundle
from bicrcl.runtime.manifest import Manifest, Provenance
from bicrcl.runtime.versions import Version
from bicrcl.utils.formatting import now
from bicrcl.utils.progress import log
from bicrcl.utils.storage import remove_abandoned, scratch_folder, write_output_file
from bicrcl_export.bundle import releases
from bicrcl_export.bundle.admission import Overrides, go_live, refusals_of
from bicrcl_export.bundle.builder import build_if_possible
from bicrcl_export.bundle.publishing import make_live
from bicrcl_export.bundle.repository import render_card, write_version
from bicrcl_export.graphs.single import single_file
from bicrcl_export.options import UNDECIDED, Candidate, Options, Request, refusals
from bicrcl_export.selection import Selector
from bicrcl_export.threshold import threshold_for
from bicrcl_export.verify import images_to_check


def export_model(
    model: Model,
    out: Path,
    asked: Request,
    options: Options,
    saving: Future[Run] | None = None,
    scorer: Callable[[Bundle], Any] = lambda bundle: bundle,
) -> dict[str, Any]:
    """An update is `saving` the run meanwhile. It gates the version afterwards, so its `check`
    images only set the threshold."""
    by_update = saving is not None
    model, options = model.on_cpu(), options.on(torch.cuda.is_available())
    live = Version.find(out).manifest if asked.update else None
    threshold, images = threshold_for(model, asked, live), None
    if asked.check is not None and (asked.sensitivity or not by_update):
        reading = at_scale(asked.reading(), model.tile_microns)
        reading |= {"multi_label": model.multi_label, "known_findings": model.classes}
        dataset = read_dataset(asked.check, group_by=asked.group_by, argument="--check", **reading)
        images = images_to_check(dataset, model)
        if model.multi_label and threshold and threshold.sensitivity:  # before the slow work
            check_positives(images, threshold.screening.positive, threshold.sensitivity, False)
    if not model.network.heads.familiarity.sensitivity:
        log.warning(
            "no image will be flagged unfamiliar: the run has no threshold until its next task"
        )
    checked = None if by_update else images
    like = None if checked else live  # with nothing to measure on, its choices stand

    def choose(scratch: Path, number: int) -> Version:
        screening = threshold.screening if threshold else None
        selector = Selector(model, options, scratch, number, screening, like)
        kept = options.kept_from(like, asked.given()) if like else UNDECIDED
        bundle = selector.choose(checked, asked.max_drop, kept)
        chosen, manifest = bundle.version, bundle.version.manifest
        made = Candidate(manifest.precision, manifest.learners)
        if like and (cause := refusals(like).get(made)):
            log.warning("%s is unchecked, and was refused for the live version: %s", made, cause)
        if threshold and threshold.sensitivity and images:
            if not selector.runs_here:
                log.warning("with no GPU here, the threshold is set on the ONNX graphs, on the CPU")
            write_version(chosen, threshold.measure(scorer(bundle), images), model.profile)
        return chosen

    if asked.single:
        remove_abandoned("bicrcl-single-*")
        with scratch_folder("bicrcl-single-") as scratch:
            chosen = choose(scratch, 1)
            write_output_file(out, single_file(chosen, render_card(chosen).decode()))
            return asdict(chosen.manifest) | {"version": 1}
    with releases.new_version(out, options.name, bool(asked.update)) as (version, scratch):
        chosen = choose(scratch, version.number)
        build_if_possible(chosen)
        provenance = _provenance(saving.result() if saving else model.run, out, live, by_update)
        chosen.save_manifest(replace(chosen.manifest, provenance=provenance))
        releases.adopt(chosen, version)
        if not asked.update:
            make_live(version)
        elif not asked.stage:
            overrides = Overrides(bool(asked.force), bool(asked.restore_withdrawn))
            go_live(version, overrides, outcome="is staged instead")
        elif not by_update:
            for refusal in refusals_of(version):
                log.warning("%s will be refused promotion, as %s", version, refusal.cause)
        return asdict(version.manifest) | {"version": version.number}


def _provenance(run: Run, bundle: Path, live: Manifest | None, by_update: bool) -> Provenance:
    path = None
    if folder := run.folder:
        path = Path(os.path.relpath(folder.resolve(), bundle.resolve())).as_posix()
    learnt, forgot = news(live.tasks if live else [], run.state.tasks)
    return Provenance(now(), learnt, forgot, path, run.checksum, by_update)
