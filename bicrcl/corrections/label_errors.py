"""Which learnt images are likely to be mislabelled, by the heads that would not have seen them."""

import csv
import io
from pathlib import Path
from typing import TypedDict

import torch

from bicrcl.config import Config
from bicrcl.corrections.learnt_rows import learnt_rows
from bicrcl.data.imageset import ImageSet
from bicrcl.errors import BicrclError, listing
from bicrcl.learning.features import FeatureExtractor
from bicrcl.learning.leave_one_out import left_out_logits
from bicrcl.learning.ledger import find
from bicrcl.learning.state import RunState
from bicrcl.learning.statistics import Statistics
from bicrcl.nn.network import Network
from bicrcl.utils.formatting import for_csv
from bicrcl.utils.progress import log
from bicrcl.utils.storage import write_output_file


class Suspect(TypedDict):
    path: str
    label: str
    suggested: str  # the likeliest other class
    doubt: float  # how far that one's logit lies above the label's


def rank_suspects(
    network: Network,
    state: RunState,
    images: ImageSet,
    extractor: FeatureExtractor,
    config: Config,
) -> list[Suspect]:
    """The most doubtful first. `extractor` is a spare one."""
    found, causes = find(state, images)
    others = listing([f"{images.samples[at]}: {cause}" for at, cause in causes.items()])
    if len(causes) == len(images):
        raise BicrclError(f"--suspects needs images that the run has learnt:{others}")
    if len(classes := state.classes) < 2:
        raise BicrclError("--suspects needs a run of two classes or more")
    if causes:
        log.warning("leaving out %d images:%s", len(causes), others)
    last = {at: place for place, at in found.items()}  # once, however often it was learnt
    found = {place: at for at, place in last.items()}
    sums = Statistics.unpack(state.statistics["conservative"], network.device)
    suspects: list[Suspect] = []
    for part in learnt_rows(network.heads, state, found, images, extractor):
        rows, count = part.rows, len(part.images)
        each = left_out_logits(sums, state.tasks[-1].ridge[0], part.hidden[:, 0], rows, config)
        logits = each.new_zeros(count, len(classes)).index_add_(0, rows.owners, each)
        logits /= torch.bincount(rows.owners)[:, None]
        own = logits.new_tensor(rows.targets.matrix(len(classes))[:count]).bool()
        best, rivals = logits.masked_fill(own, -torch.inf).max(1)
        doubts = (best - logits[own]).tolist()
        for at, rival, doubt in zip(part.images, rivals.tolist(), doubts, strict=True):
            path, label = str(images.samples[at]), images.labels[at]
            suspects.append(Suspect(path=path, label=label, suggested=classes[rival], doubt=doubt))
    return sorted(suspects, key=lambda suspect: -suspect["doubt"])


def write_suspects(suspects: list[Suspect], file: Path) -> None:
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(["path", "label", "suggested", "doubt"])
    for row in suspects:
        cells = Path(row["path"]).absolute(), row["label"], row["suggested"]
        writer.writerow([*(for_csv(str(cell)) for cell in cells), f"{row['doubt']:.3f}"])
    write_output_file(file, text.getvalue().encode())
