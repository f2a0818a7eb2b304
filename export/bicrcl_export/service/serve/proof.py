"""The proof that a server gives its model's answers, and gives each to the image that asked.

One request cannot show that: a backend that returns an earlier batch's output gets a repeated
image right. So many different requests go in a row, and every row of every answer is compared with
what the model gives on the CPU.

The gate between the learners and a cascade's margin are steps, at which rounding may tip a sound
server either way. So only the first thing that a server shows is compared with the CPU's own; each
later one is worked out again from what the server itself had before it.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from bicrcl.config import MAX_BATCH_SIZE
from bicrcl.decisions import rules
from bicrcl.decisions.scores import Scores
from bicrcl.errors import CheckFailed
from bicrcl.runtime.bundle import Bundle
from bicrcl.runtime.predictor import LocalPredictor
from bicrcl_export.bundle.probes import probe_images

Answer = dict[str, np.ndarray]  # by the names of Triton's tensors, with a row for each image
Ask = Callable[[np.ndarray], Answer]  # takes uint8 [N, size, size, 3]

SCORES = ("probabilities", "disagreement", "unfamiliarity")
CANDIDATES, FEWEST_PROBES = 16, 3
# How far a sound server may be from the CPU, as a share of the row's length. It is more than export
# allows a graph, since here both sides round.
TOLERANCE = {
    "features": {"fp32": 0.01, "fp16": 0.05, "int8": 0.35},
    "logits": {"fp32": 0.01, "fp16": 0.1, "int8": 0.5},
}
APART = 1.5  # tolerances, between any two probes
STEP_TOLERANCE = 0.02  # for the heads and the fusion, on the very same input
CYCLE = 6  # executions in which buffers that take turns in twos, threes or sixes all come round
SMALL_BATCHES = (1, 2, 1, 3, 1)  # five, so that each size falls on every place in such a cycle
LARGER_BATCHES = {
    "cpu": (4, 8, 4),
    # A GPU may have a CUDA graph, with buffers of its own, for each size.
    "cuda": (*range(1, 17), 32, MAX_BATCH_SIZE, *range(16, 0, -1), 32),
}


def answer_of(model: LocalPredictor, pixels: np.ndarray) -> Answer:
    """What a model in this process shows of its work."""
    if isinstance(model, Bundle) and model.manifest.learners != "cascade":
        found = model.heads(pixels, model.manifest.always_run)
        return dict(zip(("logits", "unfamiliarity", "features"), found, strict=True))
    scores = model.scores(pixels)
    return {"logits": scores.logits, "unfamiliarity": scores.unfamiliarity[:, None]}


class Proof:
    """Probe images whose answers from `model`, on the CPU, cannot be taken for one another."""

    def __init__(self, model: LocalPredictor, precision: str) -> None:
        self.model, pixels = model, probe_images(CANDIDATES, model.image_size)
        expected = answer_of(model, pixels)
        if not all(np.isfinite(values).all() for values in expected.values()):
            raise CheckFailed("the model gives NaN or infinite values")
        self.first = "features" if "features" in expected else "logits"
        self.tolerance = TOLERANCE[self.first][precision]
        gaps = np.minimum(
            _gaps(expected[self.first][:, 0]) / self.tolerance,
            _gaps(expected["logits"][:, 0]) / STEP_TOLERANCE,
        )
        chosen = _far_apart(gaps)
        self.pixels = pixels[chosen]
        self.expected = {name: values[chosen] for name, values in expected.items()}
        if isinstance(model, Bundle) and model.manifest.learners == "cascade":
            self.expected["logits"][:, 1:] = model.heads(self.pixels, [1])[0]

    def requests(self, sizes: Sequence[int]) -> list[np.ndarray]:
        """The probes in each. A row gets the one that it had longest ago, so that a stale answer
        shows whichever instance gives it; and one that its neighbours do not have."""
        random, count, requests = np.random.default_rng(0), len(self.pixels), []
        queues = [random.permutation(count).tolist() for _ in range(max(sizes))]
        for size in sizes:
            rows: list[int] = []
            for queue in queues[:size]:
                rows.append(next(probe for probe in queue if probe not in rows[2 - count :]))
                queue.append(queue.pop(queue.index(rows[-1])))
            requests.append(np.array(rows))
        return requests

    def run(
        self,
        ask: Ask,
        device: str = "cpu",
        instances: int = 1,
        largest: int = MAX_BATCH_SIZE,
        together: bool = False,
    ) -> int:
        """Returns the number of requests, or raises `CheckFailed` at the first wrong answer.

        There are enough for a whole cycle of each of a step's `instances`. With `together`, more
        then go all at once, so that a server has to batch them and share out the rows again.
        """
        small = itertools.cycle(SMALL_BATCHES)
        sizes = [*itertools.islice(small, CYCLE * max(instances, 2)), *LARGER_BATCHES[device]]
        in_a_row = len(sizes)
        sizes += itertools.islice(small, together * (2 * instances + 2))
        requests = self.requests([min(size, largest) for size in sizes])
        batches = [self.pixels[rows] for rows in requests]
        with ThreadPoolExecutor(len(sizes)) as pool:

            def answers() -> Iterator[Answer]:
                yield from map(ask, batches[:in_a_row])
                yield from pool.map(ask, batches[in_a_row:])

            for number, (rows, found) in enumerate(zip(requests, answers(), strict=True), 1):
                if fault := next(self._faults(rows, found), None):
                    raise CheckFailed(
                        f"in request {number} of {len(requests)}, a batch of {len(rows)}, {fault}"
                    )
        return len(requests)

    def _faults(self, rows: np.ndarray, found: Answer) -> Iterator[str]:
        """The earliest step's come first."""
        for name, values in found.items():
            if len(values) != len(rows):
                yield f"the answer's {name} has {len(values)} rows"
        yield from self._mixed_up(rows, found[self.first][:, 0])
        for name, expected, tolerance in self._expectations(rows, found):
            if name not in found:
                continue
            if expected.dtype.kind != "f":
                wrong = (found[name] != expected).reshape(len(rows), -1).any(1)
                yield from (f"image {row} got the wrong {name}" for row in np.flatnonzero(wrong))
                continue
            errors = _errors(name, expected, found[name])
            for row in np.flatnonzero(~(errors <= tolerance)):  # NaN fails too
                yield (
                    f"image {row} is {errors[row]:.1%} off in its {name}, "
                    f"where {tolerance:.1%} is allowed"
                )

    def _mixed_up(self, rows: np.ndarray, found: np.ndarray) -> Iterator[str]:
        """This holds even for a model whose answers all lie within the tolerance of each other."""
        probes = self.expected[self.first][:, 0]
        distances = np.linalg.norm(found[:, None] - probes, axis=-1)
        beyond_rounding = _errors(self.first, probes[rows], found) > self.tolerance / 20
        for row in np.flatnonzero((distances.argmin(1) != rows) & beyond_rounding):
            yield f"image {row} got {self.first} that are nearer to another image's than to its own"

    def _expectations(
        self, rows: np.ndarray, found: Answer
    ) -> Iterator[tuple[str, np.ndarray, float]]:
        """Each output's name, what it should be, and its tolerance."""
        model, tolerance = self.model, self.tolerance
        logits, unfamiliarity = (self.expected[name][rows] for name in ("logits", "unfamiliarity"))
        served = found["logits"].astype(np.float32)
        if isinstance(model, Bundle) and self.first == "features":
            yield "features", self.expected["features"][rows], tolerance
            learner = np.tile(np.array(model.manifest.always_run, np.int32), (len(rows), 1))
            features, tolerance = found["features"].astype(np.float32), STEP_TOLERANCE
            logits, *more = model.run("heads", features=features, learner=learner)
            unfamiliarity = more[0] if more else unfamiliarity
        elif isinstance(model, Bundle):
            rule = model.manifest.margin, model.multi_label
            _, ran = rules.cascade(served[:, :1], lambda some: served[some, 1:], *rule)
            logits = np.where(ran[:, None, None], logits, logits[:, :1])
            yield "radical_ran", ran[:, None], 0
        yield "logits", logits, tolerance
        # It goes with the fourth power of the features' length.
        yield "unfamiliarity", unfamiliarity, 4 * tolerance
        if isinstance(model, Bundle) and "probabilities" in found:
            probabilities, disagreement = model.run("fusion", logits=served)
            yield "probabilities", probabilities, STEP_TOLERANCE
            yield "disagreement", disagreement, STEP_TOLERANCE
            names = np.array([name.encode(errors="replace").decode() for name in model.classes])
            yield "label", names[found["probabilities"].argmax(1), None], 0
            yield "confidence", found["probabilities"].max(1, keepdims=True).astype(float), 1e-6
            if (thresholds := model.thresholds) is not None:
                yield "thresholds", np.tile(thresholds, (len(rows), 1)), 1e-12
                yield "findings", rules.found(found["probabilities"], thresholds), 0
            yield "version", np.full((len(rows), 1), model.version.number), 0
            if model.screening and "refer_reason" in found:
                scores = Scores.of(served, *(found[name] for name in SCORES), thresholds=thresholds)
                yield "refer", model.screening.reasons(model.classes, scores)[:, None] > 0, 0


def _errors(name: str, expected: np.ndarray, found: np.ndarray) -> np.ndarray:
    """For each image, the distance as a share of the expected length, taken as at least 1."""
    if name == "probabilities":  # as ratios, since a sure model's all round to 0 or 1
        ratios = np.log(found.clip(1e-30)) - np.log(expected.clip(1e-30))
        return np.abs(ratios).max(1)
    if name == "unfamiliarity":  # it spans many powers of ten
        expected, found = np.log1p(expected), np.log1p(found)
    lengths = np.linalg.norm(expected, axis=-1).clip(1)
    return (np.linalg.norm(found - expected, axis=-1) / lengths).reshape(len(found), -1).max(1)


def _gaps(values: np.ndarray) -> np.ndarray:
    """[N, width] → [N, N]: the error that either of two images would have with the other's row."""
    lengths = np.linalg.norm(values, axis=-1).clip(1)
    return np.linalg.norm(values[:, None] - values, axis=-1) / np.maximum.outer(lengths, lengths)


def _far_apart(gaps: np.ndarray) -> list[int]:
    """The farthest first, for as long as they are `APART` from all that were taken."""
    chosen = [int(gaps.max(1).argmax())]
    while len(chosen) < len(gaps):
        nearest = gaps[chosen].min(0)
        nearest[chosen] = -1
        if nearest.max() < APART and len(chosen) >= FEWEST_PROBES:
            break
        chosen.append(int(nearest.argmax()))
    return chosen
