"""Which incoming image should a person see next, and which images look like a given one?

The constants were chosen on the training images of the dermoscopy and cytology sets.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from bicrcl.decisions.drift import Profile
from bicrcl.decisions.scores import Scores

WIDTH = 1024  # of the random projection that stands for φ: 4 KB an image
CENTRE = 256  # images whose mean is taken as that of them all
RECENT, VARIETY = 32, 3.0  # a case loses this much for being the same as one of the last so many
ENOUGH = 30  # examples of a new class, after which the search for more of it ends
PATIENCE = 40  # labels in a row without that class, after which it ends too
EVIDENCE = 256  # the latest examples, and as many other labels, from which the search learns
OTHER_CLASS, RIDGE = -0.1, 1.0  # the search's target for other classes, and its penalty
DOUBT_IN_SEARCH = 0.5

Seen = Sequence[tuple[str, str | None]]  # images in the order of review, with the label if any


class Pool:
    """Incoming images as one model sees them, under names of the caller's choice."""

    def __init__(self, classes: list[str], profile: Profile | None) -> None:
        self.classes, self.names, self.rows = classes, list[str](), dict[str, int]()
        self._spread = profile.spread[:, None] if profile else np.ones(1, np.float32)
        self._projection: np.ndarray | None = None
        self._first = np.zeros((0, WIDTH), np.float32)
        self._looks = np.zeros((0, WIDTH), np.float32)  # of length 1, from the centre
        self._answers = np.zeros((0, len(classes) + 1), np.float32)

    def __len__(self) -> int:
        return len(self.names)

    def add(self, names: Sequence[str], scores: Scores) -> None:
        """A name that is here already keeps what it has."""
        new = {name: row for row, name in enumerate(names) if name not in self.rows}
        if not (rows := [*new.values()]):
            return
        if self._projection is None:
            shape = scores.features.shape[1], WIDTH
            self._projection = np.random.default_rng(0).standard_normal(shape, np.float32)
            self._projection /= self._spread
        looks, start, end = (
            scores.features[rows] @ self._projection,
            len(self),
            len(self) + len(new),
        )
        if end > len(self._looks):
            more = (0, end), (0, 0)
            self._looks, self._answers = np.pad(self._looks, more), np.pad(self._answers, more)
        if start < CENTRE:  # the centre is still moving
            looks = self._first = np.concatenate([self._first, looks])
        looks = looks - self._first.mean(0)
        lengths = np.linalg.norm(looks, axis=1, keepdims=True).clip(1e-12)
        self._looks[end - len(looks) : end] = looks / lengths
        answers = np.column_stack([scores.probabilities, scores.unfamiliarity])
        self._answers[start:end] = answers[rows]
        self.rows |= {name: row for row, name in enumerate(new, start)}
        self.names += new

    def answer(self, name: str) -> tuple[dict[str, float], float]:
        """Its probabilities, the likeliest first, and its unfamiliarity."""
        *probabilities, unfamiliarity = self._answers[self.rows[name]].tolist()
        pairs = zip(self.classes, probabilities, strict=True)
        return dict(sorted(pairs, key=lambda pair: -pair[1])), unfamiliarity

    def next(self, waiting: Iterable[str], seen: Seen) -> str | None:
        """The most useful of those `waiting`.

        That is one which the model doubts or finds unfamiliar, and unlike those just seen. But once
        a class that the model lacks has been named, it is the likeliest further example of that.
        """
        if not len(rows := self._rows_of(waiting)):
            return None
        wanted, scored = sought(seen, self.classes), [pair for pair in seen if pair[0] in self.rows]
        if wanted and any(label == wanted for _, label in scored):
            use = self._search(self._evidence(wanted, scored), rows)
        else:
            use = self._doubt(rows)
            if recent := [self.rows[name] for name, _ in scored[-RECENT:]]:
                use -= VARIETY * (self._looks[: len(self)] @ self._looks[recent].T).max(1)[rows]
        return self.names[rows[use.argmax()]]

    def similar(self, name: str, waiting: Iterable[str], seen: Seen, count: int) -> list[str]:
        """Those of `waiting` that are likeliest to be of its class, the likeliest first.

        Unless that is a class which the model knows, the images that it doubts are the likelier.
        """
        if not len(rows := self._rows_of(other for other in waiting if other != name)):
            return []
        label = dict(seen).get(name)
        if label in self.classes:
            use = (self._looks[: len(self)] @ self._looks[self.rows[name]])[rows]
        else:
            use = self._search({name: 1} if label is None else self._evidence(label, seen), rows)
        return [self.names[row] for row in rows[np.argsort(-use, kind="stable")[:count]]]

    def _doubt(self, rows: np.ndarray) -> np.ndarray:
        """A low confidence and a high unfamiliarity count alike. In standard deviations."""
        answers = self._answers[rows]
        return _standard(_ranks(-answers[:, :-1].max(1)) + _ranks(answers[:, -1]))

    def _evidence(self, wanted: str, seen: Seen) -> dict[str, float]:
        labelled = [(name, label) for name, label in seen if label and name in self.rows]
        examples = [name for name, label in labelled if label == wanted][-EVIDENCE:]
        others = [name for name, label in labelled if label != wanted][-EVIDENCE:]
        return dict.fromkeys(others, OTHER_CLASS) | dict.fromkeys(examples, 1)

    def _search(self, targets: dict[str, float], rows: np.ndarray) -> np.ndarray:
        """A ridge regression from these images' looks to their targets, with some doubt added."""
        known = self._looks[self._rows_of(targets)]
        gram = known @ known.T + RIDGE * np.eye(len(known), dtype=np.float32)
        weights = known.T @ np.linalg.solve(gram, np.array([*targets.values()], np.float32))
        likeness = (self._looks[: len(self)] @ weights)[rows]
        return _standard(likeness) + DOUBT_IN_SEARCH * self._doubt(rows)

    def _rows_of(self, names: Iterable[str]) -> np.ndarray:
        return np.array([self.rows[name] for name in names if name in self.rows], np.int64)


def sought(seen: Seen, classes: Collection[str]) -> str | None:
    """The new class that the queue is looking for: the last seen of those that need examples."""
    labels = [label for _, label in seen if label is not None]
    counts = Counter(labels)
    latest = reversed(labels[-PATIENCE:])
    return next((x for x in latest if x not in classes and counts[x] < ENOUGH), None)


def _ranks(values: np.ndarray) -> np.ndarray:
    """Equal values share a rank, so a score that is 0 throughout says nothing."""
    _, kinds, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - counts / 2)[kinds]


def _standard(values: np.ndarray) -> np.ndarray:
    return (values - values.mean()) / max(values.std(), 1e-12)
