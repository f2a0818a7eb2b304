"""Where a bundle's time goes, between one image's file and its label."""

import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from bicrcl.data.loading import pixel_batches
from bicrcl.data.sample import as_sample
from bicrcl.runtime.bundle import Bundle, Graph
from bicrcl.runtime.manifest import GRAPHS
from bicrcl.runtime.predictor import Predictor

STEPS = ("decode", *GRAPHS, "rest")


class _Timed:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.seconds = graph, 0.0

    def run(self, inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
        start = time.perf_counter()
        outputs = self.graph.run(inputs)
        self.seconds += time.perf_counter() - start
        return outputs


def step_times(engine: Predictor, files: Sequence[Any]) -> dict[str, float] | None:
    """The median milliseconds of each step. Decoding is timed in a pass of its own."""
    if not isinstance(engine, Bundle):
        return None
    graphs, found = engine.graphs, defaultdict(list)
    for file in files:
        timed = {step: _Timed(graph) for step, graph in graphs.items()}
        engine.graphs, start = {**timed}, time.perf_counter()
        engine.predict([file])
        answered = time.perf_counter()
        list(pixel_batches([[as_sample(file)]], engine.image_size, engine.resize))
        seconds = {step: graph.seconds for step, graph in timed.items()}
        seconds["decode"] = time.perf_counter() - answered
        seconds["rest"] = max(answered - start - sum(seconds.values()), 0)
        for step in STEPS:
            found[step].append(1000 * seconds[step])
    engine.graphs = graphs
    return {step: float(np.median(found[step])) for step in STEPS}
