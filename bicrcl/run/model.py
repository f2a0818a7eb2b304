"""A run at work: it predicts, learns and is corrected, on one device and in one precision."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

from bicrcl.config import Config, override
from bicrcl.corrections.label_errors import Suspect, rank_suspects, write_suspects
from bicrcl.corrections.relabel import regroup
from bicrcl.corrections.unlearn import forget
from bicrcl.data.checks.one_sided import two_sided
from bicrcl.data.datasets import read_dataset
from bicrcl.data.imageset import ImageSet
from bicrcl.data.loading import decoding_of
from bicrcl.data.options import Data, at_scale
from bicrcl.data.receipts import images_to_forget, write_receipts
from bicrcl.data.sample import Sample
from bicrcl.data.scanning import read_whole, with_ct_window
from bicrcl.data.targets import Findings
from bicrcl.decisions.drift import Profile
from bicrcl.decisions.scores import FIGURES, Scores
from bicrcl.errors import Diverged
from bicrcl.evaluation.figures import assess
from bicrcl.evaluation.robustness import sampled_robustness
from bicrcl.history.accuracy import score_earlier_tasks, score_last_task, summarise
from bicrcl.history.holdings import Holdings, without
from bicrcl.history.labels import Changes, plan_changes
from bicrcl.history.records import image_counts
from bicrcl.learning.algorithm import learn_task
from bicrcl.learning.checkpoint import TaskCheckpoint
from bicrcl.learning.distributed import DistributedContext
from bicrcl.learning.features import FeatureExtractor, Runner
from bicrcl.learning.ledger import not_yet_learnt, with_receipts
from bicrcl.learning.state import Context, RunState
from bicrcl.nn.compute import Compute
from bicrcl.nn.network import Network
from bicrcl.run.manifest import continued_config
from bicrcl.run.run import Run
from bicrcl.run.scenario import DataOptions, Scenario, ScenarioBuilder
from bicrcl.runtime.predictor import LocalPredictor
from bicrcl.utils.progress import log
from bicrcl.utils.storage import check_output_file
from bicrcl.utils.validation import Flag, Names, PathLike, Renames, checked

COMPARED = 64  # images of a task, to tell whether they are from another source
Filter = Callable[[ImageSet], ImageSet]


class Model(LocalPredictor):
    """Made by `bicrcl.train` or `bicrcl.load`.

    It learns on a copy of its run, and takes that only once it is whole.
    """

    run: Run
    config: Config  # the run's, as are the next two
    network: Network
    state: RunState
    running: list[int]  # the learners
    runner: Runner | None  # made on first use, and again after every change

    def __init__(self, run: Run, compute: Compute) -> None:
        self.compute, self.batch_size = compute, compute.batch_size
        self.image_size = run.network.encoder.image_size
        self._training = Compute.choose(compute.device.type, run.config.precision, training=True)
        self.commit(run)

    @classmethod
    def open(
        cls,
        folder: PathLike,
        device: str = "auto",
        precision: str = "auto",
        *,
        backbone: PathLike | None = None,
    ) -> "Model":
        config = continued_config(Path(folder), None, {"backbone": backbone})
        compute = Compute.choose(device, precision, training=False)
        return cls(Run.new(config, compute.device, Path(folder)).read(Path(folder)), compute)

    @property
    def metrics(self) -> dict[str, Any]:
        """The content of `metrics.json`, with the whole confusion matrix however large."""
        return summarise(self.tasks)

    @property
    def profile(self) -> Profile | None:
        return self.run.profile

    @property
    def holdings(self) -> Holdings:
        return self.state.holdings

    @property
    def extractor(self) -> FeatureExtractor:
        return FeatureExtractor(self.network.encoder, self.decoding, self.compute)

    @checked
    def learn(self, data: Data, **options: Any) -> "Model":
        """Learn new classes, more images of known ones, or both. No old image is needed.

        The options are those of `bicrcl-train` that are about the data, such as `tasks` or `test`.
        If it is interrupted or fails, the model is as it was.
        """
        asked = DataOptions(**at_scale(options, self.tile_microns))
        return self.learn_from(self.lesson(data, asked))

    def lesson(self, data: Data, options: DataOptions) -> ScenarioBuilder:
        findings = self.classes if self.multi_label else None
        return ScenarioBuilder(data, options, self.config.seed, findings)

    def learn_from(self, data: ScenarioBuilder, admit: Filter = lambda x: x) -> "Model":
        """`admit` picks, from the scanned images, those that may be learnt."""
        asked, scenario = data.options, self.plan(data, len(self.tasks), admit)
        self.write_receipts(scenario, len(self.tasks))
        draft = copy.copy(self)
        if asked.tile_microns != self.tile_microns:  # it is stated for the first time
            config = override(self.config, {"tile_microns": asked.tile_microns})
            draft.commit(replace(self.run.copy(), config=config))
        for classes in scenario.tasks:
            draft.learn_task(scenario, classes, DistributedContext(), TaskCheckpoint(), True)
        self.commit(draft.run)
        return self

    @checked
    def forget(self, data: Data, **reading: Any) -> "Model":
        """Take learnt images out again. `data` is receipts, or images with their learnt labels."""
        self.take_out(read_whole(images_to_forget(data, self._reading(reading))))
        return self

    @checked
    def suspects(self, data: Data, out: PathLike | None = None, **reading: Any) -> list[Suspect]:
        """The learnt images among `data`, those likeliest to be mislabelled first.

        `out` names a CSV file for them, which `forget` can read.
        """
        if out is not None:
            check_output_file(Path(out), ".csv")
        dataset = read_dataset(data, **self._reading(reading))
        images = read_whole(dataset.part("train"))
        found = rank_suspects(self.network, self.state, images, next(self._spares()), self.config)
        if out is not None:
            write_suspects(found, Path(out))
        return found

    @checked
    def relabel(self, rename: Renames | None = None, retire: Names | None = None) -> "Model":
        """Rename, merge or retire classes, with no image. `rename` maps old names to new ones."""
        self.apply(plan_changes(self.classes, rename, retire))
        return self

    def plan(self, builder: ScenarioBuilder, before: int, admit: Filter = lambda x: x) -> Scenario:
        """For a call that began when the model had so many tasks."""
        state = self.state.until(before)
        held = state.holdings

        def unlearnt(images: ImageSet) -> ImageSet:
            images = not_yet_learnt(state, admit(images))
            if not images.multi_label:
                return images
            return two_sided(
                images, cast(list[Findings], held.labels), self._are_foreign, builder.name
            )

        scenario = builder.build(state.tasks, unlearnt)
        coming = set(scenario.train.keys)
        learnt = [bool(held.places(s)) or s.key in coming for s in scenario.test.samples]
        test = without(scenario.test, np.array(learnt, bool), builder.test_name)
        return replace(scenario, test=test)

    def write_receipts(self, scenario: Scenario, before: int) -> None:
        """Before the images are learnt, so that no crash can leave one without its receipt."""
        if scenario.receipts:
            images = with_receipts(self.state.until(before), scenario.offered, scenario.train)
            write_receipts(images, scenario.receipts)

    def apply(self, changes: Changes) -> None:
        if changes:
            run = self.run.copy()
            regroup(run.network, run.state, changes, self.config)
            self.commit(run)

    def take_out(self, images: ImageSet) -> None:
        run = self.run.copy()
        forget(run.network, run.state, images, self._spares(), self.config)
        self.commit(run)

    def learn_task(
        self,
        scenario: Scenario,
        classes: list[str],
        distributed: DistributedContext,
        checkpoint: TaskCheckpoint,
        branches: bool,
    ) -> None:
        images = scenario.train.of(classes)
        if (config := with_ct_window(self.config, images)) != self.config:
            self.commit(replace(self.run.copy(), config=config))
        run = self.run.copy()
        network, state = run.network, run.state
        log.info("Learning task %d on %s", len(state.tasks) + 1, self._training)
        extractor = FeatureExtractor(network.encoder, self.decoding, self._training)
        context = Context(self.config, extractor, distributed, checkpoint, branches)
        tested = scenario.test.of([*self.classes, *classes])
        if tested and state.tasks:
            score_earlier_tasks(
                state.tasks, tested, partial(self._test, scenario, context, "rescoring")
            )
        learn_task(network, state, images, classes, context)
        for earlier in state.tasks:
            earlier.evaluation = None
        record = state.tasks[-1]
        record.image_size = images.typical_size
        self.commit(run)
        if tested:
            score = partial(self._test, scenario, context, "testing")
            record.evaluation = score_last_task(self.tasks, tested, score)
            if classes is scenario.tasks[-1]:
                record.evaluation["robustness"] = sampled_robustness(
                    self, tested, len(scenario.train)
                )
            if record.accuracy is not None:
                log.info("Accuracy %.2f on %d test images", record.accuracy, record.test_images)

    @checked
    def save(self, out: PathLike, report: Flag = True) -> None:
        """Write a run, whole or not at all. `out` must be new or empty."""
        self.run.save(Path(out), bool(report))
        self.commit(self.run.stored_in(Path(out)))

    @torch.inference_mode()
    def scores(self, pixels: np.ndarray) -> Scores:
        self.runner = self.runner or self.extractor.runner(self.running)
        return self.scores_of(self.runner(torch.tensor(pixels)))

    def on_cpu(self) -> "Model":
        """The same run, on the CPU in fp32."""
        return Model(self.run.on_cpu(), Compute.choose("cpu", "fp32", training=False))

    def commit(self, run: Run) -> None:
        fresh = {"run": run, "config": run.config, "network": run.network, "state": run.state}
        fresh |= {"tasks": run.state.tasks, "classes": run.state.classes}
        fresh |= {"backbone": run.config.backbone, "checksum": run.checksum}
        fresh |= {"tile_microns": run.config.tile_side, "thresholds": run.network.thresholds}
        fresh |= {"decoding": decoding_of(run.config, self.image_size)}
        fresh |= {"running": run.network.distinct_learners(), "runner": None}
        vars(self).update(fresh)  # in one step, which Ctrl-C cannot split

    def _are_foreign(self, images: ImageSet) -> bool:
        found = self.summarise(images.shuffled(np.random.RandomState(0)).samples[:COMPARED])
        shifted = found["shift"] is not None and found["shift"] > found["shift_limit"]
        return shifted or (found["unfamiliar"] or 0) > 50

    def _reading(self, given: dict[str, Any]) -> dict[str, Any]:
        kind = {"multi_label": self.multi_label, "known_findings": self.classes}
        return at_scale(given, self.tile_microns) | kind

    def _test(
        self, scenario: Scenario, context: Context, key: str, images: ImageSet
    ) -> dict[str, Any]:
        """The scores travel as rows of one tensor, for the checkpoint and the other processes."""
        encoder, device, classes = self.network.encoder, self.compute.device, len(self.classes)
        lasting = scenario.test_trunks if encoder.first_adapted else None
        extractor = FeatureExtractor(encoder, self.decoding, self.compute, lasting)

        def rows(samples: list[Sample]) -> Iterator[torch.Tensor]:
            for features in extractor.features(samples, self.running, "scoring"):
                scores = self.scores_of(features)
                if not np.isfinite(scores.probabilities).all():
                    raise Diverged("the test images give NaN")
                yield torch.from_numpy(scores.table()).to(device)

        row, targets = torch.empty(classes + len(FIGURES), device=device), []
        found: list[torch.Tensor] = []
        # The last digits depend on the batch, so each task's images keep batches of their own.
        for number, task in enumerate(self.tasks[:1] if self.multi_label else self.tasks):
            own = set(task.images) - set(image_counts(self.tasks[:number]))
            part = images if self.multi_label else images.of(own)
            found += context.each_batch(f"{key}.{number}", part.samples, rows, row) if part else []
            targets.append(part.targets(self.classes))
        scores = Scores.from_table(torch.cat(found).cpu().numpy(), self.thresholds)
        return assess(self.classes, np.concatenate(targets), scores)

    def _spares(self) -> Iterator[FeatureExtractor]:
        """With adapters that may be changed, in each precision that a task may have had."""
        usual = (Compute(self.compute.device, dtype) for dtype in (torch.float32, torch.bfloat16))
        for compute in dict.fromkeys([self._training, *usual]):
            yield FeatureExtractor(self.network.copy().encoder, self.decoding, compute)

    @torch.inference_mode()
    def scores_of(self, features: torch.Tensor) -> Scores:
        outputs = [output.cpu().numpy() for output in self.network(features, self.running)]
        logits, probabilities, disagreement, unfamiliarity = outputs
        found = features.cpu().numpy()
        return Scores.of(
            logits,
            probabilities,
            disagreement,
            unfamiliarity,
            features=found,
            thresholds=self.thresholds,
        )
