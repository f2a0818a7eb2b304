"""The same job on Ray Data, which places the workers, deals out the chunks and retries them.

The caller still reads the list and writes the parts, so either way can resume the other's job.
"""

import os
import pickle
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from errno import EACCES, ENOENT
from functools import partial
from pathlib import Path
from typing import Any

from bicrcl.archive.labeller import Labeller
from bicrcl.archive.ray_runtime import connected
from bicrcl.archive.rows import Rows, Settings
from bicrcl.archive.sources import File, from_text
from bicrcl.errors import BicrclError, CheckFailed
from bicrcl.runtime.bundle import Bundle
from bicrcl.runtime.versions import Version
from bicrcl.utils.hardware import cores, reuse_freed_memory
from bicrcl.utils.progress import log
from bicrcl.utils.storage import remove_abandoned, scratch_folder

MOST_CORES = 16  # for one worker on a CPU; a larger machine gets several
AHEAD = 8  # chunks for each worker that may be under way
UNSEEN = {os.strerror(ENOENT), os.strerror(EACCES)}
Arguments = tuple[Settings, str, float, int | None]  # of a `Labeller`, after its model


class Cluster:
    def __init__(self, address: str, model: Bundle, device: str, arguments: Arguments) -> None:
        self._model, self._device, self._arguments = model, device, arguments
        files = model.version.contents(model.manifest)
        with ExitStack() as stack:
            self._ray = stack.enter_context(connected(address, sum(map(len, files.values()))))
            self.count, self._cores, self._gpus = self._plan()
            self._files, self._stack = self._ray.put(files), stack.pop_all()
        self.largest_chunk = 1024
        each = f"{self._cores} core{'s' * (self._cores > 1)}" + " and a GPU" * self._gpus
        log.info("Ray: %d worker%s with %s", self.count, "s" * (self.count > 1), each)

    def stream(self, work: Iterable[list[File]]) -> Iterator[Rows]:
        from ray.exceptions import RayError
        from ray.util.queue import Queue

        # The chunks wait on this node, so that they outlive any other.
        node = self._ray.get_runtime_context().get_node_id()
        here = {"num_cpus": 0, "label_selector": {"ray.io/node-id": node}}
        queue, owed = Queue(actor_options=here), set[int]()
        room = threading.Semaphore(AHEAD * self.count)
        faults: list[Exception] = []

        def feed() -> None:
            try:
                # An empty chunk comes back as the caller's turn to write what it holds.
                for number, files in enumerate(work):
                    room.acquire()
                    owed.add(number)
                    queue.put(pickle.dumps((number, files)))
            except Exception as error:
                faults.append(error)
            with suppress(Exception):  # the job has been stopped, and Ray with it
                queue.put(None)

        threading.Thread(target=feed, daemon=True).start()
        try:
            for block in self._dataset(queue, here).iter_batches(
                batch_size=None, prefetch_batches=0
            ):
                for number, rows in map(pickle.loads, block["chunk"]):
                    if isinstance(rows, BicrclError):
                        raise rows
                    if number in owed:
                        self._check_seen(rows)
                        owed.remove(number)
                        room.release()
                        yield rows
        except RayError as error:
            faults.append(error)
        if faults and not isinstance(faults[0], RayError):
            raise faults[0]
        if faults or owed:
            cause = str(faults[0]).strip().splitlines()[-1] if faults else "some images were lost"
            raise CheckFailed(f"Ray failed: {cause}; the same command goes on where it stopped")

    def close(self) -> None:
        self._stack.close()

    def _plan(self) -> tuple[int, int, int]:
        """How many workers there are, and the cores and GPUs of each."""
        nodes = [node["Resources"] for node in self._ray.nodes() if node["Alive"]]
        nodes = [(int(n["CPU"]), int(n.get("GPU", 0))) for n in nodes if n.get("CPU", 0) >= 1]
        with_gpus = [(cpus, gpus) for cpus, gpus in nodes if gpus]
        wanted = self._model.manifest.device if self._device == "auto" else self._device
        if wanted == "cuda" and with_gpus:
            each = max(min(cpus // gpus for cpus, gpus in with_gpus), 1)
            return sum(min(gpus, cpus // each) for cpus, gpus in with_gpus), each, 1
        if self._device == "cuda" or not nodes:
            raise BicrclError(f"--ray: the cluster has no {'GPUs' if nodes else 'CPUs'}")
        if wanted == "cuda":
            log.warning("the cluster has no GPUs, so the bundle runs on its CPUs")
        # The size that leaves the fewest cores idle, and of those the largest.
        used = {n: sum(cpus // n * n for cpus, _ in nodes) for n in range(MOST_CORES, 0, -1)}
        each = next(n for n in used if used[n] >= 0.9 * used[1])
        return used[each] // each, each, 0

    def _dataset(self, queue: Any, here: dict[str, Any]) -> Any:
        from ray import data

        start = data.from_items([{"chunk": b""}])
        context = start.context
        context.target_max_block_size = 1  # a block is one chunk, and leaves as soon as it is made
        context.execution_no_progress_timeout_s = -1  # a list may be slow, and so may a chunk
        context.max_consecutive_actor_init_deaths = 3
        context.enable_progress_bars = context.print_on_execution_start = False
        context.issue_detectors_config.detectors = []  # they would ask the dashboard
        device = "cuda" if self._gpus else "cpu"
        version, limit = self._model.version, self._cores
        return start.map_batches(partial(_chunks_in, queue), batch_size=None, **here).map_batches(
            Worker,
            fn_constructor_args=(version, self._files, device, limit, self._arguments),
            compute=data.ActorPoolStrategy(size=self.count, max_tasks_in_flight_per_actor=2),
            batch_size=1,
            num_cpus=self._cores,
            num_gpus=self._gpus,
        )

    def _check_seen(self, rows: Rows) -> None:
        """A machine that lacks the images must not record them all as missing."""
        for row in rows.failures():
            path = Path(self._arguments[1], from_text(row["path"]))
            if row["error"] in UNSEEN and os.access(path, os.R_OK):
                raise BicrclError(
                    f"{path}: can be read here, but not by a worker ({row['error']}); every node "
                    "needs the images at the same path"
                )


def _chunks_in(queue: Any, _: Any) -> Iterator[dict[str, list[bytes]]]:
    for chunk in iter(queue.get, None):
        yield {"chunk": [chunk]}


class Worker:
    """It gets the bundle from the caller, so no later change to that folder can reach it."""

    def __init__(
        self, version: Version, files: Any, device: str, limit: int, arguments: Arguments
    ) -> None:
        import ray

        os.environ["LOKY_MAX_CPU_COUNT"] = str(limit)  # which `cores` obeys
        cores.cache_clear()
        reuse_freed_memory()
        remove_abandoned("bicrcl-worker-*")
        self.labeller: Labeller | BicrclError
        try:
            with scratch_folder("bicrcl-worker-") as folder:
                for name, content in ray.get(files).items():
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                    (folder / name).write_bytes(content)
                model = Bundle(Version(folder, version.name, version.number), device)
            if model.checksum != arguments[0].model:
                raise BicrclError(f"{version}: has been replaced since it was loaded")
            self.labeller = Labeller(model, *arguments)
        except (BicrclError, OSError) as error:  # Ray would wrap it in a traceback
            self.labeller = BicrclError(f"a worker cannot load the bundle: {error}")

    def __call__(self, block: dict[str, Any]) -> dict[str, list[bytes]]:
        return {"chunk": [self._answer(*pickle.loads(chunk)) for chunk in block["chunk"]]}

    def _answer(self, number: int, files: list[File]) -> bytes:
        try:
            if isinstance(self.labeller, BicrclError):
                raise self.labeller
            return pickle.dumps((number, self.labeller.label(files)))
        except BicrclError as error:
            return pickle.dumps((number, BicrclError(str(error))))
