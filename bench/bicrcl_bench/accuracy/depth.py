"""Score every depth of a backbone from one frozen pass, on validation images."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bicrcl.config import READS, new_config
from bicrcl.data.datasets import read_dataset
from bicrcl.data.imageset import ImageSet
from bicrcl.data.loading import decoding_of, settled_resize
from bicrcl.data.scanning import check_readable
from bicrcl.history.records import TaskRecord
from bicrcl.learning.distributed import DistributedContext
from bicrcl.learning.features import FeatureExtractor
from bicrcl.learning.ridge import fit_heads
from bicrcl.learning.rows import Rows, RowTable, plan_entries, round_rows
from bicrcl.learning.state import RunState
from bicrcl.metrics.classification import accuracy, balanced_accuracy, confusion_matrix
from bicrcl.metrics.intervals import Z, mean_share_interval
from bicrcl.nn.backbone import blocks_kept, load_backbone
from bicrcl.nn.compute import Compute
from bicrcl.nn.encoder import Encoder, reads
from bicrcl.nn.heads import AnalyticHeads
from bicrcl.utils.progress import progress_bar
from bicrcl_bench.accuracy.options import DepthOptions
from bicrcl_bench.accuracy.protocols import Split

TIE = 0.5  # points of balanced accuracy that never decide


def score_depths(data: Path, asked: DepthOptions) -> dict[str, Any]:
    """The config's heads at each depth, with no adapter or pruning. A tie keeps its depth."""
    flags = {"preset": asked.preset, "backbone": asked.backbone, "image_size": asked.image_size}
    config, dataset = new_config(asked.config, flags), read_dataset(data, **asked.reading())
    split = Split.to_validate(dataset.part("train"), dataset.parts.get("val"))
    split = split.drawn(config.seed, asked.per_class, asked.per_class)
    compute = Compute.choose(asked.device, config.precision, training=True)
    check_readable([*split.train.samples, *split.test.samples])
    backbone = load_backbone(config.backbone, "all", config.image_size)
    every = tuple(range(len(backbone.vit.blocks)))
    whole = replace(config, adapted_blocks=1, **dict.fromkeys(READS, every))  # type: ignore[arg-type]
    encoder = Encoder(backbone, whole, torch.Generator()).to(compute.device)
    settled = replace(config, resize=settled_resize(config.resize))
    extractor = FeatureExtractor(encoder, decoding_of(settled, encoder.image_size), compute)
    train, scored = (_tokens(extractor, images) for images in (split.train, split.test))
    classes = split.train.classes
    counts = {name: len(split.train.of([name])) for name in classes}
    unmoved = plan_entries(split.train, counts, replace(config, symmetry="none"))
    state = RunState([TaskRecord(classes, counts)])
    rows, right, truth = [], [], split.test.targets(classes)
    with progress_bar("fitting heads", encoder.depth, "depth") as bar:
        for depth in range(1, encoder.depth + 1):
            wanted = [*map(encoder.reads.index, reads(config, depth, encoder.has_class_token))]
            features, unseen = (tokens[:, :, wanted].flatten(2) for tokens in (train, scored))
            generator = torch.Generator().manual_seed(config.seed)
            heads = AnalyticHeads(features.shape[-1], encoder.token_width, config, generator)
            heads.to(compute.device)
            if config.standardise:
                heads.fit_standardiser(features[:, 0])
            table = RowTable(heads, Rows.of(unmoved), round_rows(heads.standardise(features)))
            head = fit_heads(table, state, config, DistributedContext(), False).weights[0]
            predicted = (heads.project(unseen[:, 0]) @ head).argmax(1).cpu().numpy()
            confusion = confusion_matrix(truth, predicted, len(classes))
            row: dict[str, Any] = {"depth": depth, "accuracy": accuracy(confusion)}
            row["balanced_accuracy"] = balanced_accuracy(confusion)
            counted = [*zip(confusion.diagonal(), confusion.sum(1), strict=True)]
            rows.append(row | {"balanced_accuracy_interval": mean_share_interval(counted)})
            right.append(predicted == truth)
            bar.update()
    usual = min(blocks_kept(config.depth, encoder.depth), encoder.depth)
    leads = leads_over(usual, np.array(right), truth)
    for row, (lead, reach) in zip(rows, leads, strict=True):
        row |= {"lead": lead, "lead_interval": [lead - reach, lead + reach]}
    return {
        "default": usual,
        "train_images": len(split.train),
        "validation_images": len(split.test),
        "depths": rows,
        "recommended": recommend(usual, leads),
    }


def leads_over(usual: int, right: np.ndarray, truth: np.ndarray) -> list[tuple[float, float]]:
    """Each depth's gain in balanced accuracy, and its 95% reach. `right` is [depths, images]."""
    changes = 100.0 * right - 100.0 * right[usual - 1]
    by_class = [changes[:, truth == index] for index in np.unique(truth)]
    lead = np.mean([own.mean(1) for own in by_class], 0)
    error = np.sqrt(np.sum([own.var(1) / own.shape[1] for own in by_class], 0)) / len(by_class)
    return list(zip(lead.tolist(), (Z * error).tolist(), strict=True))


def recommend(usual: int, leads: list[tuple[float, float]]) -> int:
    """Of those clearly ahead of the usual depth, the shallowest that is as good as the best."""
    ahead = {d: lead for d, (lead, reach) in enumerate(leads, 1) if lead > max(reach, TIE)}
    return min((d for d in ahead if ahead[d] >= max(ahead.values()) - TIE), default=usual)


def _tokens(extractor: FeatureExtractor, images: ImageSet) -> Tensor:
    """[N, 1, reads, width]."""
    features = torch.cat(list(extractor.features(images.samples, [0], "frozen pass")))
    return features.unflatten(-1, (len(extractor.encoder.reads), -1))
