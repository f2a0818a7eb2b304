"""Which learnt images are likely to be mislabelled, by the heads that would not have seen them."""

import csv
import io
from collections.abc import Iterator
from itertools import compress
from pathlib import Path
from typing import TypedDict

import torch
from torch import Tensor

from bicrcl.config import Config
from bicrcl.corrections.learnt_rows import learnt_rows
from bicrcl.data.imageset import ImageSet
from bicrcl.data.targets import Findings, Targets
from bicrcl.errors import BicrclError, listing
from bicrcl.learning.features import FeatureExtractor
from bicrcl.learning.leave_one_out import left_out_logits
from bicrcl.learning.ledger import find
from bicrcl.learning.state import RunState
from bicrcl.learning.statistics import Statistics
from bicrcl.nn.network import Network
from bicrcl.utils.formatting import for_csv
from bicrcl.utils.names import SEPARATOR
from bicrcl.utils.progress import log
from bicrcl.utils.storage import write_output_file

Verdicts = Iterator[tuple[str, str, float]]  # the last three fields of each `Suspect`


class Suspect(TypedDict):
    path: str
    label: str
    suggested: str  # the likeliest other class
    doubt: float  # how far that one's logit lies above the label's
    # With findings, both are lists. They differ in the one finding that is most in doubt, and
    # `doubt` is the log of the odds against it.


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
    if len(classes := state.classes) < 2 and not config.multi_label:
        raise BicrclError("--suspects needs a run of two classes or more")
    if causes:
        log.warning("leaving out %d images:%s", len(causes), others)
    last = {at: place for place, at in found.items()}  # once, however often it was learnt
    found = {place: at for at, place in last.items()}
    sums = Statistics.unpack(state.statistics["conservative"], network.device)
    suspects, holdings = list[Suspect](), state.holdings
    for part in learnt_rows(network.heads, state, found, images, extractor):
        rows, count = part.rows, len(part.images)
        if config.multi_label:  # its findings may lie in several tasks
            labels = [holdings.label(images.samples[at]) or Findings() for at in part.images]
            rows = rows._replace(
                targets=Targets.of(labels, classes).take(rows.owners.cpu().numpy())
            )
        each = left_out_logits(sums, state.tasks[-1].ridge[0], part.hidden[:, 0], rows, config)
        logits = each.new_zeros(count, len(classes)).index_add_(0, rows.owners, each)
        logits /= torch.bincount(rows.owners)[:, None]
        matrix = logits.new_tensor(rows.targets.matrix(len(classes))[:count])
        doubted = _doubted_findings if config.multi_label else _doubted_classes
        for at, verdict in zip(part.images, doubted(network, logits, matrix, classes), strict=True):
            label, suggested, doubt = verdict
            path = str(images.samples[at])
            suspects.append(Suspect(path=path, label=label, suggested=suggested, doubt=doubt))
    return sorted(suspects, key=lambda suspect: -suspect["doubt"])


def _doubted_classes(_: Network, logits: Tensor, matrix: Tensor, names: list[str]) -> Verdicts:
    best, rivals = logits.masked_fill(matrix == 1, -torch.inf).max(1)
    doubts = (best - logits[matrix == 1]).tolist()
    for own, rival, doubt in zip(matrix.argmax(1).tolist(), rivals.tolist(), doubts, strict=True):
        yield names[own], names[rival], doubt


def _doubted_findings(
    network: Network, logits: Tensor, matrix: Tensor, names: list[str]
) -> Verdicts:
    def listed(row: Tensor) -> str:
        return SEPARATOR.join(compress(names, (row == 1).tolist())) or "No Finding"

    odds = network.fusion(logits[:, None].float())[0].double().logit(1e-7)
    doubts, worst = (odds * (1 - 2 * matrix)).nan_to_num(-100).max(1)
    for row, at, doubt in zip(matrix, worst.tolist(), doubts.tolist(), strict=True):
        (other := row.clone())[at] = 1 - row[at]
        yield listed(row), listed(other), doubt


def write_suspects(suspects: list[Suspect], file: Path) -> None:
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(["path", "label", "suggested", "doubt"])
    for row in suspects:
        cells = Path(row["path"]).absolute(), row["label"], row["suggested"]
        writer.writerow([*(for_csv(str(cell)) for cell in cells), f"{row['doubt']:.3f}"])
    write_output_file(file, text.getvalue().encode())
