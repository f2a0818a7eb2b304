"""One call of `bicrcl.train`, settled with no PyTorch, and what makes two calls the same job."""

import hashlib
from dataclasses import asdict, dataclass
from functools import reduce
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from bicrcl.config import Config, check_for_a_new_run, new_config
from bicrcl.data.imageset import ImageSet
from bicrcl.data.options import Data
from bicrcl.data.receipts import images_to_forget
from bicrcl.errors import BicrclError
from bicrcl.history.labels import Changes, plan_changes
from bicrcl.run.manifest import continued_config, stored_config, with_changes, with_stated_scale
from bicrcl.run.options import DataOptions, SettingOptions, TrainOptions, absolute
from bicrcl.run.scenario import Scenario, ScenarioBuilder
from bicrcl.utils.checksums import read_run_manifest
from bicrcl.utils.validation import validated


@dataclass(frozen=True)
class Job:
    """It does to its base what its fields say, in their order."""

    config: Config
    base: Path | None  # the run to build on
    merges: list[Path]
    forget: ImageSet | None
    changes: Changes  # to the labels
    data: ScenarioBuilder | None
    call: dict[str, Any]  # for a later call's `begun`. It names files, so no finished run keeps it

    @classmethod
    def of(cls, data: Data, asked: TrainOptions, begun: dict[str, Any] | None) -> "Job":
        """What the call leaves out comes from the one that had `begun` this job, if any."""
        file, settings = asked.config, asked.given(SettingOptions)
        about_data, merge, forget = asked.given(DataOptions), asked.merges, asked.forget
        base = None if asked.from_run is None else Path(asked.from_run)
        changes: Changes = {}
        if begun:
            about_data, changes = begun["options"] | about_data, begun.get("changes", {})
            base = base or (Path(begun["from_run"]) if begun["from_run"] else None)
            merge = merge or begun.get("merge", [])
            forget = begun.get("forget") if forget is None else forget
            config = with_changes(validated(Config, begun["config"]), file, settings)
        elif base:
            config = continued_config(base, file, settings)
        else:
            config = check_for_a_new_run(new_config(file, settings))
        relabels, merges = bool(asked.rename or asked.retire), [*map(Path, merge)]
        if base is None and relabels:
            raise BicrclError("--rename and --retire need --from RUN, the run whose labels change")
        if base is None and (merges or forget is not None):
            raise BicrclError(f"--{'merge' if merges else 'forget'} needs --from RUN")
        classes = (read_run_manifest(run)["classes"] for run in filter(None, [base, *merges]))
        known = [*dict.fromkeys(chain(*classes))]
        config = reduce(with_stated_scale, map(stored_config, merges), config)
        if relabels:
            changes = plan_changes(known, asked.rename, asked.retire)
        about_data.pop("tile_microns", None)  # the run keeps that one
        given = DataOptions(**about_data, tile_microns=config.tile_side)
        known = [*dict.fromkeys(filter(None, (changes.get(name, name) for name in known)))]
        builder = None
        if data is not None:
            builder = ScenarioBuilder(
                data, given, config.seed, known if config.multi_label else None
            )
        elif base is None or not (changes or merges or forget is not None):
            raise BicrclError(
                "DATA is missing; only --rename, --retire, --forget and --merge, with --from, "
                "need none"
            )
        else:
            used = () if forget is None else given.reading()
            if idle := [k for k, v in about_data.items() if k not in used and v is not None]:
                flag = min(idle).replace("_", "-")
                raise BicrclError(f"--{flag} needs DATA to learn; bicrcl-eval scores a run")
        reading = given.reading() | {"multi_label": config.multi_label, "known_findings": known}
        images = None if forget is None else images_to_forget(forget, reading)
        call = {
            "config": asdict(config),
            "options": (builder.options if builder else given).as_json(),
            "from_run": absolute(base),
            "merge": [*map(absolute, merges)],
            "forget": absolute(forget),
            "changes": changes,
        }
        return cls(config, base, merges, images, changes, builder, call)

    @property
    def tasks_before(self) -> int:
        """Those of its base, and of the runs that are merged into that."""
        runs = (read_run_manifest(run)["tasks"] for run in filter(None, [self.base, *self.merges]))
        return len({task["id"] for tasks in runs for task in tasks})

    def digest(self, scenario: Scenario | None, forgetting: ImageSet | None) -> dict[str, Any]:
        """All that the result depends on beside the settings, by what a message calls it."""
        images = hashlib.sha256()
        hashes: list[str | None] = []
        for part in (scenario.offered, scenario.test) if scenario else ():
            facts = [(sample.file_hash, sample.size) for sample in part.samples]
            images.update(np.array(facts, "V16, 2i4").tobytes() + "\n".join(part.labels).encode())
            hashes.append(images.hexdigest())
        return {
            **dict(zip(("training images", "images"), hashes or [None] * 2, strict=True)),
            "tasks": scenario.tasks if scenario else [],
            "--frame": self.data and self.data.options.frame,
            "--group-by": _grouping(scenario.offered) if scenario else None,
            "--from": self.base and read_run_manifest(self.base)["checksum"],
            "--merge": sorted(read_run_manifest(run)["checksum"] for run in self.merges) or None,
            "--forget": forgetting and len(forgetting),  # a hash would show who was there
            "--rename or --retire": self.changes or None,
        }

    def stated(self, digest: dict[str, Any]) -> dict[str, Any]:
        """Without the parts that this call leaves open, which a finished run cannot supply."""
        options = self.data.options if self.data else DataOptions()
        divided = options.tasks or options.task_sizes or options.class_order is not None
        open_ = {"tasks": not divided, "images": not self.data or self.data.test is None}
        given = {k: v for k, v in digest.items() if v is not None and not open_.get(k)}
        return {"training images": digest["training images"]} | given


def _grouping(images: ImageSet) -> str | None:
    """A hash of which images belong together, and not of the groups' names."""
    if not images.groups:
        return None
    return hashlib.sha256(repr(images.group_numbers()).encode()).hexdigest()
