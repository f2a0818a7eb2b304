"""From files to rows, on one machine. A job alone and a worker on Ray both use this."""

import math
import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing, nullcontext
from dataclasses import replace
from typing import Any

import pyarrow as pa

from bicrcl.archive.backlog import PATIENCE
from bicrcl.archive.decoders import Decoded, Decoder, Reading
from bicrcl.archive.rows import Rows, Settings
from bicrcl.archive.sources import File, as_text
from bicrcl.config import MAX_BATCH_SIZE
from bicrcl.data.sample import Sample
from bicrcl.decisions.drift import Sums
from bicrcl.images import NoPicture
from bicrcl.runtime.predictor import LocalPredictor
from bicrcl.utils.hardware import cores
from bicrcl.utils.iterators import chunks

MOST_DECODERS = 16
LONGEST_CHUNK = 20  # seconds, after which a chunk hands back the files that it has not reached


class Labeller:
    """Each thread has a decoder, and scores one batch while the decoders make the next."""

    def __init__(
        self,
        model: LocalPredictor,
        settings: Settings,
        base: str,
        timeout: float,
        batch_size: int | None,
    ) -> None:
        self.model, self.settings, self.profile = model, settings, model.profile
        self.schema = settings.schema(model.classes, model.multi_label, model.number is not None)
        self.batch_size = batch_size or min(model.batch_size, MAX_BATCH_SIZE)
        self.count = min(max(cores(), 2), MOST_DECODERS)
        self.largest_chunk = max(128, 2 * self.batch_size)
        keyword = settings.grouping.keyword if settings.grouping else None
        grouped = settings.group_by is not None
        self._reading = Reading(
            model.image_size, model.decoding, settings.frame, keyword, base, timeout, grouped
        )
        self._decoders = [Decoder(self._reading) for _ in range(self.count)]
        self._idle, self._pool = list(self._decoders), ThreadPoolExecutor(self.count)
        self._turn: Any = nullcontext() if model.thread_safe else threading.Lock()

    def stream(self, work: Iterable[list[File]], deadline: float = math.inf) -> Iterator[Rows]:
        """The rows of each chunk as soon as it is done, so that a hang holds no other one up."""
        running: set[Future[Rows]] = set()

        def finished(patience: float) -> list[Rows]:
            """If none is, some empty rows give the caller its turn to write what it holds."""
            done = wait(running, patience, FIRST_COMPLETED).done
            running.difference_update(done)
            return [future.result() for future in done] or [Rows(self.schema.empty_table())]

        for files in work:
            if files:
                running.add(self._pool.submit(self._label, files, deadline))
            yield from finished(0 if files else PATIENCE)
            while len(running) > self.count:
                yield from finished(PATIENCE)
        while running:
            yield from finished(PATIENCE)

    def label(self, files: list[File]) -> Rows:
        """As one chunk, which all the threads share."""
        size = min(-(-len(files) // self.count), self.largest_chunk)
        work = [*chunks(files, size), []]
        return Rows.join([*self.stream(work, time.monotonic() + LONGEST_CHUNK)])

    def close(self) -> None:
        for decoder in self._decoders:
            decoder.close()
        self._pool.shutdown(cancel_futures=True)

    def _label(self, files: list[File], deadline: float) -> Rows:
        rows, decoder = Rows(self.schema.empty_table()), self._idle.pop()
        answers: list[dict[str, Any]] = []
        try:
            with closing(decoder.each(files if time.monotonic() < deadline else [])) as decoded:
                deadline = min(deadline, time.monotonic() + LONGEST_CHUNK)
                for batch in chunks(self._pictures(decoded, rows, deadline), self.batch_size):
                    answers += self._answers(batch, rows)
        finally:
            self._idle.append(decoder)
        rows.rest += [(file, [file.frame]) for file in files[rows.files + len(rows.rest) :]]
        return replace(rows, table=pa.Table.from_pylist(answers, self.schema))

    def _pictures(self, decoded: Iterable[Decoded], rows: Rows, until: float) -> Iterator[Decoded]:
        """Those that get a row. The others are counted in `rows`."""
        for found in decoded:
            file, content = found.file, found.content
            rows.warnings += [f"{file.path}: {doubt}" for doubt in found.doubts]
            rows.files += not isinstance(content, int)
            if isinstance(content, int):
                rows.rest.append((file._replace(found=False, frames=content), range(content)))
            elif content is None:
                rows.not_images += 1
            elif isinstance(content, NoPicture):
                rows.passed_over[as_text(file.path)] = file.stamp
            else:
                yield found
            if time.monotonic() > until:
                return

    def _answers(self, decoded: list[Decoded], rows: Rows) -> Iterator[dict[str, Any]]:
        samples = [Sample(as_text(found.file.path)) for found in decoded]
        contents: list[Any] = [found.content for found in decoded]
        with self._turn:
            batch = self.model.answer(samples, contents)
        batch = replace(batch, screening=self.settings.screening)
        rows.sums += Sums.of(batch, self.profile)
        for found, answer in zip(decoded, batch.predictions(), strict=True):
            more = {name: getattr(found.file, name) for name in ("frame", "frames", "stamp")}
            more |= {"group": found.tag and as_text(found.tag), "role": found.role}
            if "error" in answer:
                more["error"] = as_text(answer["error"])
            yield {**answer, **more, "model": self.settings.model}
