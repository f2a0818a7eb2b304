"""The rows of each study. A row is a learner, its settings, its tasks and a decision rule."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from bicrcl.config import Config
from bicrcl.errors import BicrclError, suggestion
from bicrcl.nn.fusion import fuse, gate_threshold, symmetric_kl
from bicrcl.run.scenario import plan_tasks
from bicrcl_bench.accuracy.baselines.alignment import Slca, Ssiat
from bicrcl_bench.accuracy.baselines.base import BiCrcl, Learner, Setup
from bicrcl_bench.accuracy.baselines.l2p import L2p
from bicrcl_bench.accuracy.baselines.mos import Mos
from bicrcl_bench.accuracy.baselines.replay import Icarl, Replay
from bicrcl_bench.accuracy.baselines.variants import (
    AuthorsLoss,
    Crcl,
    FineTuning,
    NoTransfer,
    Prototypes,
)

Plan = list[list[str]]
Rule = Callable[[Tensor, Tensor, Config], Tensor]  # logits [N, learners, classes], stored threshold


def stored_gate(logits: Tensor, threshold: Tensor, config: Config) -> Tensor:
    gate = symmetric_kl(logits[:, 0], logits[:, -1], config.temperature) > threshold
    return fuse(logits[:, 0], logits[:, -1], gate, config.temperature)


def batch_gate(logits: Tensor, threshold: Tensor, config: Config) -> Tensor:
    """Eq. 10 as printed: each batch of test images sets its own threshold."""
    order = torch.randperm(len(logits), generator=torch.Generator().manual_seed(0))
    fused = torch.empty_like(logits[:, 0])
    for rows in order.split(config.batch_size):
        disagreement = symmetric_kl(logits[rows, 0], logits[rows, -1], config.temperature)
        threshold = gate_threshold(disagreement, config.gate_deviations)
        fused[rows] = stored_gate(logits[rows], threshold, config)
    return fused


def _flat(plan: Plan) -> list[str]:
    return [name for task in plan for name in task]


def _reversed(plan: Plan) -> Plan:
    return [task[::-1] for task in plan[::-1]]


def _twice_as_many(plan: Plan) -> Plan:
    return plan_tasks(_flat(plan), 0, min(2 * len(plan), len(_flat(plan))), class_order=_flat(plan))


def _one_at_a_time(plan: Plan) -> Plan:
    return [plan[0], *([name] for name in _flat(plan[1:]))]


@dataclass(frozen=True)
class Method:
    name: str
    learner: Callable[[Setup], Learner] = BiCrcl
    settings: dict[str, Any] = field(default_factory=dict)
    rule: Rule = stored_gate
    replan: Callable[[Plan], Plan] = list


RAW: dict[str, Any] = {"standardise": False}  # these methods have no such step
SHARED: dict[str, Any] = {"radical_statistics": "shared"}
HARD: dict[str, Any] = {
    "adapted_blocks": "all",
    "adapter_images": "all",
    "augment": True,
    "first_epochs": 20,
    "later_epochs": 0,  # or the stored sums would go stale
    "max_drift": "none",
}
COMPARED = {  # in Table II
    "bi-crcl": Method("Bi-CRCL"),
    "crcl": Method("CRCL", Crcl, SHARED, rule=lambda logits, *_: logits.sum(1)),
    "joint": Method("Joint training", FineTuning, RAW, replan=lambda plan: [_flat(plan)]),
    "finetune": Method("Sequential fine-tuning", FineTuning, RAW),
    "simplecil": Method("SimpleCIL", Prototypes, RAW | {"epochs": 0}),
    "adam": Method("ADAM-Adapter", Prototypes, RAW),
    "ranpac": Method("RanPAC", settings={"later_epochs": 0}),
    "slca": Method("SLCA", Slca),
    "ssiat": Method("SSIAT", Ssiat),
    "mos": Method("MOS", Mos, {"adapter_width": 16}),
    "l2p": Method("L2P", L2p),
    "icarl": Method("iCaRL (replay)", Icarl),
}
METHODS = COMPARED | {
    "no-alignment": Method("No domain alignment (Abla-1)", settings={"first_epochs": 0}),
    "no-transfer": Method("No forward transfer (Abla-2)", NoTransfer),
    "radical": Method("Radical learner alone (Abla-3)", rule=lambda logits, *_: logits[:, -1]),
    "conservative": Method(
        "Conservative learner alone (Abla-4)", rule=lambda logits, *_: logits[:, 0]
    ),
    "frozen": Method("No adapter training", settings={"epochs": 0}),
    "hard-adapters": Method("Adapters in every block, trained hard on task 1", settings=HARD),
    "reversed": Method("Reversed order", replan=_reversed),
    "more-tasks": Method("Twice as many tasks", replan=_twice_as_many),
    "single-classes": Method("One class at a time after task 1", replan=_one_at_a_time),
    "replay": Method("Herding replay", Replay),
    "batch-gate": Method("Threshold from each batch", rule=batch_gate),
    "shared-statistics": Method("Authors' code: shared statistics", settings=SHARED),
    "authors-loss": Method("Authors' code: Eq. 4 turned round", AuthorsLoss),
}
METHODS |= {
    f"authors-loss-{key}": replace(
        METHODS[key], name=f"Eq. 4 turned round, {key} learner alone", learner=AuthorsLoss
    )
    for key in ("conservative", "radical")
}
# The other methods of Tables V and VI, such as "mos-reversed".
RIVALS = {"reversed": ["finetune", "simplecil", "ssiat", "mos"], "more-tasks": ["simplecil", "mos"]}
METHODS |= {
    f"{key}-{change}": replace(
        METHODS[key],
        name=f"{METHODS[key].name}, {METHODS[change].name.lower()}",
        replan=METHODS[change].replan,
    )
    for change, keys in RIVALS.items()
    for key in keys
}


def _rivals(change: str) -> list[str]:
    return [row for key in RIVALS[change] for row in (key, f"{key}-{change}")]


STUDIES = {
    "methods": list(COMPARED),
    "ablations": ["bi-crcl", "no-alignment", "no-transfer", "radical", "conservative", "frozen"],
    "adapters": ["bi-crcl", "conservative", "frozen", "hard-adapters"],
    "order": ["bi-crcl", "reversed", *_rivals("reversed")],
    "tasks": ["bi-crcl", "more-tasks", "single-classes", *_rivals("more-tasks")],
    "memory": ["bi-crcl", "replay"],
    "gate": ["bi-crcl", "batch-gate"],
    "authors": ["bi-crcl", "shared-statistics", "authors-loss"],
    "all": list(METHODS),
}


def choose_methods(names: Sequence[str]) -> list[str]:
    """Keys of `METHODS`, from the names of studies and of single rows."""
    for name in names:
        if name not in STUDIES | METHODS:
            raise BicrclError(f"unknown study {name!r}; {suggestion(name, STUDIES | METHODS)}")
    return list(dict.fromkeys(key for name in names for key in STUDIES.get(name, [name])))
