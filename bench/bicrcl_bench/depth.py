"""Score every depth of a backbone from one frozen pass, on validation images."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bicrcl.analytic import AnalyticHeads
from bicrcl.backbone import load_backbone
from bicrcl.compute import Compute
from bicrcl.config import Config
from bicrcl.datasets import ImageSet
from bicrcl.encoder import Encoder, reads
from bicrcl.features import Extractor
from bicrcl.fitting import Lot, fit_heads
from bicrcl.loading import chunks
from bicrcl.metrics import accuracy, balanced_accuracy, confusion_matrix
from bicrcl.progress import progress_bar
from bicrcl.survey import check_readable
from bicrcl.team import Team
from bicrcl_bench.protocols import Split

TIE = 0.5  # points of balanced accuracy


def score_depths(split: Split, config: Config, compute: Compute) -> dict[str, Any]:
    """The config's heads, with no adapter, at each depth. A tie goes to the shallowest."""
    check_readable([*split.train.sources, *split.test.sources])
    backbone = load_backbone(config.backbone, "all", config.image_size)
    # With one adapted block, all of whose tokens are read, the trunk is the whole frozen backbone.
    whole = replace(config, adapted_blocks=1, read_mean_token=(0,))
    encoder = Encoder(backbone, whole, torch.Generator()).to(compute.device)
    extractor = Extractor(encoder, backbone.image_size, config.resize, compute)
    train, scored = (_summaries(extractor, images) for images in (split.train, split.test))
    classes = split.train.classes
    counts = {name: len(split.train.of([name])) for name in classes}
    targets = torch.from_numpy(split.train.targets(classes)).to(compute.device)
    rows = []
    with progress_bar("fitting heads", encoder.depth, "depth") as bar:
        for depth in range(1, encoder.depth + 1):
            features, unseen = (encoder.read(s, reads(config, depth)) for s in (train, scored))
            generator = torch.Generator().manual_seed(config.seed)
            heads = AnalyticHeads(features.shape[-1], encoder.vit.embed_dim, config, generator)
            heads.to(compute.device)
            if config.standardise:
                heads.fit_standardiser(features[:, 0])
            lot = Lot(features, targets, slice(None))
            fit_heads(heads, [], [lot], split.train, counts, config, Team())
            predicted = (heads.project(unseen[:, 0]) @ heads.weights[0]).argmax(1).cpu().numpy()
            confusion = confusion_matrix(split.test.targets(classes), predicted, len(classes))
            scores = {
                "accuracy": accuracy(confusion),
                "balanced_accuracy": balanced_accuracy(confusion),
            }
            rows.append({"depth": depth, **scores})
            bar.update()
    return {
        "train_images": len(split.train),
        "validation_images": len(split.test),
        "depths": rows,
        "recommended": recommend([row["balanced_accuracy"] for row in rows]),
    }


def recommend(scores: list[Any]) -> int:
    return 1 + int(np.argmax(np.array(scores) >= max(scores) - TIE))


def _summaries(extractor: Extractor, images: ImageSet) -> list[Tensor]:
    """For each block, [N, 1, 2, width]."""
    batches = []
    with progress_bar("frozen pass", len(images)) as bar:
        for trunk in extractor.trunks(list(chunks(images.sources, extractor.compute.batch_size))):
            batches.append([*trunk.summaries, extractor.encoder.summarise(trunk.tokens)])
            bar.update(len(trunk.tokens))
    return [torch.cat(block).float() for block in zip(*batches, strict=True)]
