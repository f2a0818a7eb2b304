"""From files to rows, on one machine. A job alone and a worker on Ray both use this."""

import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, as_completed, wait
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import pyarrow as pa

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
        self.schema = settings.schema(model.classes, model.number is not None)
        self.batch_size = batch_size or min(model.batch_size, MAX_BATCH_SIZE)
        self.count = min(max(cores(), 2), MOST_DECODERS)
        # In files. A chunk is done as a whole, and a loop may have hundreds of frames.
        self.largest_chunk = 16 if settings.frame == "all" else max(128, 2 * self.batch_size)
        keyword = settings.grouping.keyword if settings.grouping else None
        self._reading = Reading(
            model.image_size, model.decoding, settings.frame, keyword, base, timeout
        )
        self._decoders = [Decoder(self._reading) for _ in range(self.count)]
        self._idle, self._pool = list(self._decoders), ThreadPoolExecutor(self.count)
        self._turn: Any = nullcontext() if model.thread_safe else threading.Lock()

    def stream(self, work: Iterable[list[File]]) -> Iterator[Rows]:
        """The rows of each chunk as soon as it is done, so that a hang holds no other one up."""
        running: set[Future[Rows]] = set()
        for files in work:
            running.add(self._pool.submit(self._label, files))
            patience = None if len(running) > self.count else 0
            done, running = wait(running, patience, FIRST_COMPLETED)
            yield from (future.result() for future in done)
        yield from (future.result() for future in as_completed(running))

    def label(self, files: list[File]) -> Rows:
        size = min(-(-len(files) // self.count), self.largest_chunk)
        return Rows.join([*self.stream(chunks(files, size))])

    def close(self) -> None:
        for decoder in self._decoders:
            decoder.close()
        self._pool.shutdown(cancel_futures=True)

    def _label(self, files: list[File]) -> Rows:
        rows, decoder = Rows(self.schema.empty_table(), files=len(files)), self._idle.pop()
        answers: list[dict[str, Any]] = []
        try:
            for batch in chunks(self._pictures(decoder.read(files), rows), self.batch_size):
                answers += self._answers(batch, rows)
        except BaseException:
            decoder.close()  # its replies so far belong to this chunk, and to no later one
            raise
        finally:
            self._idle.append(decoder)
        return replace(rows, table=pa.Table.from_pylist(answers, self.schema))

    def _pictures(self, decoded: Iterable[Decoded], rows: Rows) -> Iterator[Decoded]:
        """Those that get a row. The others are counted in `rows`."""
        for found in decoded:
            rows.warnings += [f"{found.file.path}: {doubt}" for doubt in found.doubts]
            if found.content is None:
                rows.not_images += 1
            elif isinstance(found.content, NoPicture):
                rows.passed_over.append(as_text(found.file.path))
            else:
                yield found

    def _answers(self, decoded: list[Decoded], rows: Rows) -> Iterator[dict[str, Any]]:
        samples = [Sample(as_text(found.file.path)) for found in decoded]
        contents: list[Any] = [found.content for found in decoded]
        with self._turn:
            batch = self.model.answer(samples, contents)
        batch = replace(batch, screening=self.settings.screening)
        rows.sums += Sums.of(batch, self.profile)
        for found, answer in zip(decoded, batch.predictions(), strict=True):
            more = {"frame": found.file.frame, "group": found.tag and as_text(found.tag)}
            if "error" in answer:
                more["error"] = as_text(answer["error"])
            yield {**answer, **more, "model": self.settings.model}
