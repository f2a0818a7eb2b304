"""Join runs that went on from one base: one's sums, plus what the others' own tasks added."""

import copy
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from bicrcl.config import Config
from bicrcl.data.targets import UNKNOWN
from bicrcl.errors import BicrclError
from bicrcl.history.labels import label_changes
from bicrcl.history.lineage import joined_history
from bicrcl.learning.ledger import Page, pages
from bicrcl.learning.ridge import refit
from bicrcl.learning.state import Calibration, RunState, within_budget
from bicrcl.learning.statistics import Packed, Statistics, merge_matrix, regrouped, unpacked
from bicrcl.nn.adapters import CONSERVATIVE, RADICAL
from bicrcl.nn.network import Network
from bicrcl.nn.ranges import pool
from bicrcl.utils.progress import log

HIDDEN_AMONG = 20  # images of a class in a task. The mean of fewer is much like each of them


class Site(NamedTuple):
    name: str
    network: Network
    state: RunState

    @property
    def ids(self) -> list[str]:
        return [task.id for task in self.state.tasks]

    def can_give(self, task: str) -> bool:
        return f"{task}/conservative" in self.state.increments


def merge(sites: Sequence[Site], config: Config) -> tuple[Network, RunState]:
    """The sites' settings are known to agree. None of them is changed."""
    for site in sites[1:]:
        _check_kinship(sites[0], site)
    sites = sorted(sites, key=lambda site: site.ids)  # so that their order does not matter
    _check_forgetting(sites)
    host = _choose_host(sites)
    state = RunState(joined_history([site.state.tasks for site in sites]))
    ids, classes = [task.id for task in state.tasks], state.classes
    if ids in [site.ids for site in sites]:
        log.warning("one of these runs already has every task of the others")
    places = [[classes.index(name) for name in site.state.classes] for site in sites]
    state.ledger = _joined_ledger(sites, places)
    increments = {
        key: regrouped(packed, merge_matrix(own, len(classes)))
        for site, own in zip(sites, places, strict=True)
        for key, packed in site.state.increments.items()
    }
    network, own = host.network.copy(), [classes.index(name) for name in host.state.classes]
    sums = unpacked(host.state.statistics, network.device)
    for learnt in sums.values():
        learnt.regroup(merge_matrix(own, len(classes)))
    if any("radical" in site.state.statistics for site in sites) and "radical" not in sums:
        sums["radical"] = sums["conservative"].copy()
    for task in sorted(set(ids) - set(host.ids)):
        for name, learnt in sums.items():  # a radical learner with no sums was the other's equal
            added = increments.get(f"{task}/{name}") or increments[f"{task}/conservative"]
            learnt.absorb(Statistics.unpack(added, network.device))
    state.increments = within_budget(increments, config)
    _average(network, state, sites, places)
    refit(network, state, sums, config)
    _warn_of_small_classes(sites)
    return network, state


def _check_kinship(first: Site, other: Site) -> None:
    if first.ids[0] != other.ids[0]:
        raise BicrclError(
            f"{other.name}: has no common base with {first.name}: their first tasks differ. "
            "Every site must go on, with --from, from copies of one run"
        )
    ours, theirs = (_shaping(site.network) for site in (first, other))
    if ours.keys() != theirs.keys() or not all(torch.equal(ours[k], theirs[k]) for k in ours):
        raise BicrclError(
            f"{other.name}: its features differ from those of {first.name}: each learnt the first "
            "task for itself. Every site must go on, with --from, from copies of one run"
        )
    if label_changes(first.state.tasks) != label_changes(other.state.tasks):
        raise BicrclError(
            f"{other.name}: its labels were changed otherwise than those of {first.name}; "
            "give both the same --rename, or merge first and change the labels afterwards"
        )


def _shaping(network: Network) -> dict[str, Tensor]:
    """What task 1 fixes of the features."""
    heads = {name: getattr(network.heads, name) for name in ("centre", "spread", "projection")}
    return heads | network.encoder.pruning


def _check_forgetting(sites: Sequence[Site]) -> None:
    """A task that several have must hold the same images in each."""
    seen: dict[str, tuple[str, Tensor]] = {}
    for site in sites:
        for index, page in pages(site.state).items():
            name, ids = seen.setdefault(site.ids[index], (site.name, page.ids))
            if not torch.equal(ids, page.ids):
                raise BicrclError(
                    f"{site.name} and {name} have forgotten different images of task {index + 1}, "
                    "which they share; give both the same --forget, or merge first"
                )


def _choose_host(sites: Sequence[Site]) -> Site:
    """The one whose whole sums are taken. Some site must have each of the other tasks apart."""
    lacking = {
        task: f"{site.name}: does not hold apart what its task {number} added"
        for site in sites
        for number, task in enumerate(site.ids, 1)
        if not any(other.can_give(task) for other in sites)
    }
    host = min(sites, key=lambda site: len(lacking.keys() - site.ids))
    if missing := sorted(lacking.keys() - host.ids):
        raise BicrclError(
            f"{lacking[missing[0]]}. A run keeps that only for tasks learnt with --from, "
            "since its last --retire, and within `merge_megabytes`; learn that task again"
        )
    return host


def _joined_ledger(sites: Sequence[Site], places: list[list[int]]) -> dict[str, Packed]:
    """No image can be taken out without its key, so one that two sites learnt is refused."""
    joined: dict[str, Page] = {}
    holders: dict[tuple[bytes, int], tuple[Site, str]] = {}
    twice = defaultdict[tuple[str, str], set[bytes]](set)
    for site, own in zip(sites, places, strict=True):
        for index, page in pages(site.state).items():
            if (task := site.ids[index]) in joined:
                continue
            joined[task] = page = page.regrouped(own)
            # An image counts once, and so does each finding that a site has added to it.
            counted = [[at, -1] for at in page.first.nonzero()[:, 0].tolist()]
            counted += (page.targets != UNKNOWN).nonzero().tolist() if len(page.again) else []
            for at, finding in counted:
                name = page.ids[at].numpy().tobytes()
                other, there = holders.setdefault((name, finding), (site, task))
                if there not in site.ids:
                    twice[other.name, site.name].add(name)
    for (first, second), names in twice.items():
        raise BicrclError(
            f"{first} and {second} have both learnt {len(names)} of the images, which would "
            f"count twice. Let the site of {second} learn its images with --from {first} instead"
        )
    return {task: page._asdict() for task, page in joined.items()}


def _average(
    network: Network, state: RunState, sites: Sequence[Site], places: list[list[int]]
) -> None:
    """All that is not a sum. Eq. 2 keeps the sites' conservative adapters close together."""

    def mean(tensors: Sequence[Tensor]) -> Tensor:
        return torch.stack([tensor.to(network.device) for tensor in tensors]).mean(0)

    networks = [site.network for site in sites]
    for learner in (CONSERVATIVE, RADICAL):
        for ours, *theirs in zip(
            *(n.encoder.adapter(learner) for n in (network, *networks)), strict=True
        ):
            ours.data = mean(theirs)
        heads = [n.cosine_heads[learner] for n in networks]
        rows = heads[0].weight.new_zeros(len(state.classes), network.encoder.width)
        for head, own in zip(heads, places, strict=True):
            rows[own] += head.weight
        network.cosine_heads[learner].weight.data = torch.nn.functional.normalize(rows)
        network.cosine_heads[learner].scale.data = mean([head.scale for head in heads])
    fusions = [copy.deepcopy(n.fusion) for n in networks]
    for fusion, own in zip(fusions, places, strict=True):
        fusion.regroup(merge_matrix(own, len(state.classes)))
    network.fusion = fusions[0]  # the rest of it is calibrated anew
    network.fusion.threshold = mean([fusion.threshold for fusion in fusions])
    calibrations = zip(*(site.state.calibration for site in sites), strict=True)
    state.calibration = Calibration(*map(mean, calibrations))
    for count, site in enumerate(sites, 1):
        state.ranges = pool(state.ranges, site.state.ranges, 1 / count)
        state.rounding = state.rounding.pooled(site.state.rounding, 1 / count)


def _warn_of_small_classes(sites: Sequence[Site]) -> None:
    holders = Counter(task for site in sites for task in site.ids)
    for site in sites:
        records = zip(site.ids, site.state.tasks, strict=True)
        own = [pair for task, r in records if holders[task] == 1 for pair in r.images.items()]
        if small := [f"{name} ({count})" for name, count in own if 0 < count < HIDDEN_AMONG]:
            log.warning(
                "%s: under %d images are too few to hide one among, from whoever gets this run: %s",
                site.name,
                HIDDEN_AMONG,
                ", ".join(small),
            )
