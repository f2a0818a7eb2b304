"""Features on disk, so that methods, seeds and a restarted study never repeat a pass."""

import hashlib
import io
import sqlite3
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from bicrcl.data.sample import Sample
from bicrcl.learning.features import FeatureExtractor
from bicrcl.nn.backbone import Backbone
from bicrcl.nn.encoder import Trunk
from bicrcl.utils.blame import blaming
from bicrcl.utils.iterators import chunks


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def fingerprint(sample: Sample) -> str:
    """Changes when the image's file does."""
    file = sample.file
    path, name = (Path(file), "") if isinstance(file, str) else (file.path, file.name)
    status, part = path.stat(), (name, sample.frame, sample.region, sample.view)
    return digest(str(path.resolve()), part, status.st_size, status.st_mtime_ns)


class Cache:
    """Arrays by key, in one SQLite file. Once it is full, it takes no more."""

    def __init__(self, folder: Path, gigabytes: float) -> None:
        self.path, self.limit = folder / "features.sqlite", gigabytes * 1e9
        with blaming(f"{folder}: cannot hold the cache", OSError, sqlite3.Error):
            folder.mkdir(parents=True, exist_ok=True)
            self._db = sqlite3.connect(self.path, timeout=600, isolation_level=None)
        for statement in (
            "PRAGMA page_size = 16384",
            "PRAGMA journal_mode = WAL",
            "PRAGMA synchronous = NORMAL",
            "CREATE TABLE IF NOT EXISTS arrays (key TEXT PRIMARY KEY, value BLOB)",
        ):
            self._execute(statement)

    def __contains__(self, key: str) -> bool:
        return bool(self._execute("SELECT 1 FROM arrays WHERE key = ?", key).fetchone())

    def get(self, key: str) -> list[Tensor]:
        (value,) = self._execute("SELECT value FROM arrays WHERE key = ?", key).fetchone()
        file, tensors = io.BytesIO(value), []
        while file.tell() < len(value):
            tensors.append(torch.from_numpy(np.load(file)))
        return tensors

    def put(self, key: str, tensors: Sequence[Tensor]) -> None:
        if self.path.stat().st_size < self.limit:
            file = io.BytesIO()
            for tensor in tensors:
                np.save(file, tensor.cpu().numpy())
            self._execute("INSERT OR IGNORE INTO arrays VALUES (?, ?)", key, file.getvalue())

    def _execute(self, statement: str, *values: object) -> sqlite3.Cursor:
        with blaming(self.path, sqlite3.Error, advice="remove it, or lower --cache-gb"):
            return self._db.execute(statement, values)


class CachingExtractor(FeatureExtractor):
    """Caches features under their adapter's hash, and trunks, which no adapter affects."""

    def __init__(self, plain: FeatureExtractor, backbone: Backbone, cache: Cache) -> None:
        super().__init__(plain.encoder, plain.decoding, plain.compute)
        self.backbone, self.cache = backbone, cache
        self._keys: dict[int, str] = {}

    @property
    def _trunk_key(self) -> str:
        """It changes once, when the encoder is pruned."""
        encoder = self.encoder
        if len(encoder.pruning) not in self._keys:
            cuts = hashlib.sha256()
            cuts.update(encoder.stem.patches.embed.proj.weight.detach().cpu().numpy().tobytes())
            for name in sorted(encoder.pruning):
                cuts.update(encoder.pruning[name].numpy().data)
            self._keys[len(encoder.pruning)] = digest(
                (self.backbone.sha256, encoder.image_size, self.decoding, str(self.compute)),
                (
                    encoder.first_adapted,
                    encoder.reads,
                    [b.grid.tokens for b in encoder.blocks if b.grid],
                ),
                cuts.hexdigest(),
            )
        return self._keys[len(encoder.pruning)]

    def features(
        self, samples: Sequence[Sample], learners: list[int], description: str
    ) -> Iterator[Tensor]:
        prefixes = [self._adapter_key(learner) for learner in learners]
        keys = [[prefix + fingerprint(sample) for prefix in prefixes] for sample in samples]
        cached = [all(key in self.cache for key in row) for row in keys]
        missing = [sample for sample, have in zip(samples, cached, strict=True) if not have]
        fresh = (row for batch in super().features(missing, learners, description) for row in batch)

        def one(row: list[str], have: bool) -> Tensor:
            if have:
                return torch.stack([self.cache.get(key)[0] for key in row]).to(self.compute.device)
            features = next(fresh)
            for key, feature in zip(row, features, strict=True):
                self.cache.put(key, [feature])
            return features

        return map(torch.stack, chunks(map(one, keys, cached), self.compute.batch_size))

    def has(self, sample: Sample) -> bool:
        return super().has(sample) or self._trunk_key + fingerprint(sample) in self.cache

    def get(self, sample: Sample) -> Trunk:
        if super().has(sample):
            return super().get(sample)
        stored = self.cache.get(self._trunk_key + fingerprint(sample))
        tokens, adapter_input, *summaries = (t.to(self.compute.device).float() for t in stored)
        return Trunk(tokens, adapter_input, tuple(summaries))

    def offer(self, sample: Sample, trunk: Trunk, wanted_again: bool) -> None:
        # A trunk is large: worth storing only where it saves whole blocks, and on a CPU.
        if self.encoder.first_adapted and self.compute.device.type == "cpu":
            small = len(trunk.tokens[0]) == 1  # the class token alone
            halved = [t.float() if small or t.abs().max() > 6e4 else t.half() for t in trunk[:2]]
            summaries = [summary.float() for summary in trunk.summaries]
            self.cache.put(self._trunk_key + fingerprint(sample), halved + summaries)
        if not self.has(sample):
            super().offer(sample, trunk, wanted_again)

    def _adapter_key(self, learner: int) -> str:
        matrices = self.encoder.adapter(learner)
        weights = hashlib.sha256()
        if any(up.any() for up in matrices[1::2]):  # else it is the frozen backbone, for any seed
            for matrix in matrices:
                weights.update(matrix.detach().cpu().numpy().data)
        return digest(self._trunk_key, weights.hexdigest())
