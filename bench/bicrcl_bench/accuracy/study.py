"""Run a study: every method, on every backbone, for every seed."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from bicrcl import __version__
from bicrcl.config import Config, new_config, override
from bicrcl.data.scanning import check_readable
from bicrcl.history.accuracy import record_scores, summarise
from bicrcl.history.records import TaskRecord
from bicrcl.metrics.classification import confusion_matrix
from bicrcl.nn.backbone import Backbone, load_backbone
from bicrcl.nn.compute import Compute
from bicrcl.utils.progress import log
from bicrcl.utils.storage import atomic_folder
from bicrcl_bench.accuracy.baselines.base import Setup
from bicrcl_bench.accuracy.cache import Cache, digest, fingerprint
from bicrcl_bench.accuracy.methods import METHODS, Method, Plan, choose_methods
from bicrcl_bench.accuracy.options import StudyOptions
from bicrcl_bench.accuracy.protocols import PROTOCOLS, Split, read_study_data

FIGURES = ("acc_avg", "acc_last", "balanced_accuracy", "forgetting")


class Study:
    def __init__(self, data: Sequence[Path], asked: StudyOptions) -> None:
        flags = {name: getattr(asked, name) for name in ("preset", "depth", "image_size", "epochs")}
        self.asked, self.config = asked, new_config(asked.config, flags)
        self.methods, seeds = choose_methods(asked.study), asked.seeds or [self.config.seed]
        whole, plan = read_study_data(data, asked)
        whole = Split.to_validate(whole.train, whole.val) if asked.validation else whole
        self.splits = {n: whole.drawn(n, asked.per_class, asked.test_per_class) for n in seeds}
        self.plans = {seed: plan(seed) for seed in seeds}
        self.compute = Compute.choose(asked.device, self.config.precision, training=True)
        self.cache = Cache(asked.cache or asked.out / "cache", asked.cache_gb)
        self.replay_images = PROTOCOLS[asked.protocol or "blood"].replay_images

    def run(self) -> dict[str, Any]:
        splits, rows = self.splits, []
        parts = (part for split in splits.values() for part in (split.train, split.test))
        check_readable(list(dict.fromkeys(sample for part in parts for sample in part.samples)))
        for backbone in self.asked.backbone or [self.config.backbone]:
            for key in self.methods:
                method, results = METHODS[key], []
                for seed, split in splits.items():
                    log.info("%s, %s, seed %d", method.name, backbone, seed)
                    settings = {**method.settings, "backbone": backbone, "seed": seed}
                    results.append(self._result(method, override(self.config, settings), split))
                figures = {name: _spread([result[name] for result in results]) for name in FIGURES}
                row = {"method": key, "name": method.name, "backbone": backbone}
                rows.append(row | figures | {"seeds": results})
        return {
            "protocol": self.asked.protocol,
            "scored_on": "validation" if self.asked.validation else "test",
            "seeds": list(splits),
            "train_images": len(split.train),
            "scored_images": len(split.test),
            "compute": str(self.compute),
            "config": asdict(self.config),
            "rows": rows,
        }

    def _result(self, method: Method, config: Config, split: Split) -> dict[str, Any]:
        plan = method.replan(self.plans[config.seed])
        scores = self._trial(method, config, split, plan)
        tasks: list[TaskRecord] = []
        classes: list[str] = []
        for t, new in enumerate(plan):
            tasks.append(TaskRecord(new, {}))
            classes += new
            if f"logits.{t}" in scores:
                fused = method.rule(scores[f"logits.{t}"], scores[f"threshold.{t}"], config)
                truth = split.test.of(classes).targets(classes)
                record_scores(tasks, confusion_matrix(truth, fused.argmax(1).numpy(), len(classes)))
        return summarise(tasks) | {
            "seed": config.seed,
            "balanced_accuracy": tasks[-1].balanced_accuracy,
            "tasks": plan,
            "accuracies": [task.accuracy for task in tasks],
        }

    def _trial(self, method: Method, config: Config, split: Split, plan: Plan) -> dict[str, Tensor]:
        """The logits after each task. They are saved under a hash of all that they depend on, so
        rows that differ only in their rule share them, and a restarted study skips them."""
        backbone = load_backbone(config.backbone, config.depth, config.image_size)
        images = [
            [(fingerprint(s), label) for s, label in zip(part.samples, part.labels, strict=True)]
            for part in (split.train, split.test)
        ]
        settings = asdict(replace(config, backbone=backbone.sha256))
        options = str(self.compute), bool(self.asked.last_only), self.replay_images
        key = digest(__version__, method.learner.__name__, settings, plan, options, images)
        folder = self.asked.out / "trials" / key
        if not folder.exists():
            scores = self._learn(method, backbone, config, split, plan)
            with atomic_folder(folder) as draft:
                save_file(scores, draft / "scores.safetensors")
        return load_file(folder / "scores.safetensors")

    def _learn(
        self, method: Method, backbone: Backbone, config: Config, split: Split, plan: Plan
    ) -> dict[str, Tensor]:
        compute = self.compute.for_tokens(backbone.vit.patch_embed.num_patches + 1)
        learner = method.learner(Setup(backbone, config, compute, self.cache, self.replay_images))
        scores = {}
        for t, classes in enumerate(plan):
            learner.learn(split.train.of(classes), classes)
            seen = split.test.of([name for task in plan[: t + 1] for name in task])
            if seen and (t == len(plan) - 1 or not self.asked.last_only):
                scores[f"logits.{t}"] = learner.logits(seen).cpu()
                scores[f"threshold.{t}"] = torch.tensor(getattr(learner, "gate_threshold", 0.0))
        return scores


def _spread(values: list[float | None]) -> dict[str, float | None] | None:
    """The mean over seeds, and their sample standard deviation."""
    known = [value for value in values if value is not None]
    if len(known) < len(values):
        return None
    return {"mean": fmean(known), "std": stdev(known) if len(known) > 1 else None}
