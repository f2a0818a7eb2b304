"""One update: learn or forget, export, set the threshold, gate, and promote.

The live version changes in the last step alone, by one rename. Whatever an update that is refused
or killed has made by then is a staged version or a spare run, which a later one deletes.
"""

from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, cast

from bicrcl.api import load
from bicrcl.data.datasets import read_dataset
from bicrcl.data.imageset import ImageSet, known_images
from bicrcl.data.options import Data, LessonOptions, as_names, at_scale
from bicrcl.data.receipts import images_to_forget
from bicrcl.data.sample import Sample
from bicrcl.data.scanning import read_whole
from bicrcl.data.targets import Findings
from bicrcl.errors import BicrclError, CheckFailed, listing, naming_missing_packages
from bicrcl.evaluation.comparison import RELABEL
from bicrcl.evaluation.options import Request as Examination
from bicrcl.evaluation.request import examine
from bicrcl.evaluation.scoring import under_current_names
from bicrcl.history.holdings import Holdings, id_of
from bicrcl.history.lineage import still_held
from bicrcl.run.options import DataOptions
from bicrcl.runtime.bundle import Bundle
from bicrcl.runtime.manifest import Manifest
from bicrcl.runtime.provenance import stored_run
from bicrcl.runtime.verdicts import record_verdict
from bicrcl.utils.hardware import return_freed_memory
from bicrcl.utils.progress import log
from bicrcl.utils.storage import keep_apart
from bicrcl.utils.validation import PathLike, checked
from bicrcl_export.api import settled
from bicrcl_export.bundle import releases
from bicrcl_export.options import Request
from bicrcl_export.service.updating.answers import CachingScorer
from bicrcl_export.service.updating.options import UpdateOptions
from bicrcl_export.service.updating.workspace import Workspace

STEPS = ("Reading the images", "Learning", "Making a version", "Checking it")
Result = dict[str, Any]


class Refused(CheckFailed):
    """The new version failed the gate, and is staged. `result` is what `update` would return."""

    def __init__(self, message: str, result: Result) -> None:
        super().__init__(message)
        self.result = result


@naming_missing_packages()
@checked
def update(
    bundle: PathLike,
    data: Data = None,
    *,
    run: PathLike,
    reference: Data,
    work: PathLike,
    progress: Callable[[str], object] | None = None,
    **options: Any,
) -> Result:
    """Teach the live version `data`, and make the result live if it passes the gate on `reference`.

    The options are those of `bicrcl-update`, and it returns what `--json` prints. A refusal raises
    `BicrclError`, with that as its `result`. `progress` is told of each of `STEPS` as it begins.
    """
    asked = UpdateOptions(**options)
    if data is None and asked.forget is None:
        raise BicrclError("DATA is missing; give images to learn, or --forget")
    if asked.force and asked.stage:
        raise BicrclError("--force is for a version that goes live, so leave out --stage")
    Examination(report=asked.report, **asked.gate()).check(compares=True)
    if asked.receipts is not None:
        keep_apart(f"--receipts {asked.receipts}", asked.receipts, [run, work, bundle])
    space = Workspace(Path(bundle), Path(run), Path(work), data, reference, asked.forget)
    with space.claimed():
        if not asked.stage:  # an update may have been killed just as it went live
            space.discard_withdrawn()
        result = _stage(space, data, reference, asked, progress or log.info)
        if gate := result["gate"]:
            space.discard_staged(lambda version: version.number != result["version"])
            if not (gate["against"]["passed"] or asked.force):
                raise Refused(_refusal(result), result)
        if asked.stage:
            return result
        if gate:
            releases.promote(space.bundle, result["version"], gated=True, force=asked.force)
        releases.prune(space.bundle, asked.keep)
    if (given := stored_run(space.given)) and (
        held := still_held(space.live.manifest.tasks, given.tasks)
    ):
        log.warning("%s still holds %d forgotten images, so delete it", space.given, held)
    return result | {"live": True}


def _stage(
    space: Workspace,
    data: Data,
    reference: Data,
    asked: UpdateOptions,
    progress: Callable[[str], object],
) -> Result:
    live, run = space.live, space.live_run()
    reading = at_scale(asked.reading(), live.manifest.tile_microns)
    export = _export_request(live.manifest, reference, asked)
    export, stored = settled(export, space.bundle)
    progress(STEPS[0])
    labels = reading | {"multi_label": bool(live.manifest.thresholds)}
    labels |= {"known_findings": live.manifest.classes}
    scored = labels
    if live.manifest.thresholds:  # a finding that this lesson leaves out must still be checked
        others = [x for x in as_names(asked.unlabelled) if x not in live.manifest.classes]
        scored = labels | {"unlabelled": others}
    images = _reference_images(reference, export.group_by, scored, live.manifest)
    forgetting = None if asked.forget is None else images_to_forget(asked.forget, labels)
    with ThreadPoolExecutor(1) as meanwhile:  # only now, so that a wrong call is refused at once
        meanwhile.submit(import_module, "bicrcl.run.model")  # which keeps just one core busy
        images = read_whole(images)
        forgetting = None if forgetting is None else read_whole(forgetting)

    from bicrcl.corrections.unlearn import check_corrections
    from bicrcl.run.model import Model

    model = Model.open(run.folder, asked.device, backbone=asked.backbone)
    lesson = DataOptions(**asked.given(LessonOptions) | reading, holdout=0)
    builder = None if data is None else model.lesson(data, lesson)
    progress(STEPS[1])
    admit = _admission(space, run.holdings, images, forgetting, bool(asked.restore_withdrawn))
    if forgetting is not None:
        model.take_out(forgetting)
    if builder:
        left = model.holdings
        model.learn_from(builder, lambda new: check_corrections(run.holdings, admit(new), left, {}))
    if forgetting is not None:
        space.keep_out(forgetting.keys)
    result: Result = {"version": live.number, "live": True, "before": live.number, "gate": None}
    if model.run.folder:  # it is still the stored run
        return result | {"run": str(run.folder), "learnt": {}, "forgot": 0}
    progress(STEPS[2])
    cached = partial(CachingScorer, folder=space.answers)
    export = export.model_copy(update={"check": images})
    with ThreadPoolExecutor(1) as meanwhile:
        saving = meanwhile.submit(space.save, model.run, folder := space.new_run())
        from bicrcl_export.exporting import export_model  # after learning's peak of memory

        made = export_model(model, space.bundle, export, stored, saving, cached)
    del model, saving
    return_freed_memory()
    progress(STEPS[3])
    versions = live.sibling(made["version"]), live
    new, old = (cast(Bundle, load(str(version), device=asked.device)) for version in versions)
    examination = Examination(group_by=export.group_by, report=asked.report, **asked.gate())
    gate = examine(cached(new), cached(old), images, examination)
    record_verdict(new.version, new.manifest.digest, old, gate)
    result |= {key: made[key] for key in ("version", "screening", "thresholds", "threshold_basis")}
    result |= {key: made["provenance"][key] for key in ("learnt", "forgot")}
    return result | {"live": False, "run": str(folder), "gate": gate}


def _admission(
    space: Workspace,
    live: Holdings,
    reference: ImageSet,
    forgetting: ImageSet | None,
    restore: bool,
) -> Callable[[ImageSet], ImageSet]:
    """It leaves out reference images, and forgotten ones, which a growing table would bring back.

    An image that is forgotten and given another label in the same call is being corrected.
    """
    reserved, going = set(reference.keys), set(forgetting.keys if forgetting else ())
    earlier = space.forgotten()

    def objection(sample: Sample, label: str) -> str:
        if sample.key in reserved:
            return "reference images, which are never learnt"
        held = live.label(sample)
        if sample.key not in going:
            gone = not held and id_of(sample.key).hex() in earlier
        elif isinstance(label, Findings) and isinstance(held, Findings):
            gone = not label.clashes(held)  # a table may have gained a finding, or lost one
        else:
            gone = held == label
        return "forgotten images; --restore-withdrawn learns them again" * (gone and not restore)

    def admit(images: ImageSet) -> ImageSet:
        causes = [*map(objection, images.samples, images.labels)]
        left_out = [f"{count} {cause}" for cause, count in Counter(filter(None, causes)).items()]
        if all(causes):
            raise CheckFailed(f"nothing was changed, as DATA holds only{listing(left_out)}")
        for line in left_out:
            log.warning("leaving out %s", line)
        return images.take(row for row, cause in enumerate(causes) if not cause)

    return admit


def _export_request(live: Manifest, reference: Data, asked: UpdateOptions) -> Request:
    """A threshold that was given as a number has no sensitivity to be set for, and so it stays."""
    about: dict[str, Any] = {"positive": asked.positive, "sensitivity": asked.sensitivity}
    if (old := live.screening) and not live.threshold_basis:
        about["aggregate"] = old.aggregate
        if asked.sensitivity is None and old.threshold is not None:
            log.info("Keeping the threshold %g; --sensitivity sets one anew", old.threshold)
            about["threshold"] = old.threshold
        about["group_by"] = asked.group_by if old.aggregate else None
    return Request(update=True, stage=True, check=reference, **about)


def _reference_images(
    reference: Data, group_by: str | None, reading: dict[str, Any], live: Manifest
) -> ImageSet:
    dataset = read_dataset(
        reference, group_by=group_by, argument="reference", for_scoring=True, **reading
    )
    images = under_current_names(dataset.part("test"), live)
    if not images.of(live.classes):
        known_images(images, live.classes, dataset.path)  # which says what is wrong
    return images


def _refusal(result: Result) -> str:
    found, number = result["gate"]["against"], result["version"]
    advice = [line.replace("-eval RUN ", f"-eval {result['run']} ") for line in found["advice"]]
    advice = ["correct those labels, and run this again" if x == RELABEL else x for x in advice]
    if result["forgot"]:
        alone = "; to remove them first, leave out DATA" * bool(result["learnt"])
        advice.insert(0, f"the live version still holds the images to forget{alone}")
    return (
        f"version {number} is refused, and version {result['before']} stays live:"
        f"{listing(found['problems'])}\nnext:{listing(advice)}"
    )
