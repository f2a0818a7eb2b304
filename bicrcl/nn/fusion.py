"""Collaborative inference. The exported fusion graph is traced from `Fusion`."""

import torch
from torch import Tensor, nn


def symmetric_kl(conservative: Tensor, radical: Tensor, temperature: float) -> Tensor:
    """Eq. 9. Logits [N, classes] twice → [N, 1]."""
    log_c = torch.log_softmax(conservative / temperature, -1)
    log_r = torch.log_softmax(radical / temperature, -1)
    return ((log_c.exp() - log_r.exp()) * (log_c - log_r)).sum(-1, keepdim=True) / 2


def gate_threshold(disagreement: Tensor, deviations: float) -> Tensor:
    """Eq. 10, over a sample of disagreements [N, ...]."""
    return disagreement.mean(0) + deviations * disagreement.std(0, correction=0)


def fuse(conservative: Tensor, radical: Tensor, gate: Tensor, temperature: float) -> Tensor:
    """Eq. 11. Logits [N, classes] twice and a boolean gate [N, 1] → [N, classes]."""
    sure_c = torch.softmax(conservative / temperature, -1).amax(-1, keepdim=True)
    sure_r = torch.softmax(radical / temperature, -1).amax(-1, keepdim=True)
    blend = (sure_c * conservative + sure_r * radical) / (sure_c + sure_r)
    # In float32 two confident learners both round to 1, and rounding would pick between them.
    surer = _doubt(conservative, temperature) <= _doubt(radical, temperature)
    return torch.where(gate, blend, torch.where(surer, conservative, radical))


def _doubt(logits: Tensor, temperature: float) -> Tensor:
    """1 - the largest probability, summed from the others so that it keeps its digits."""
    probabilities = torch.softmax(logits / temperature, -1)
    top = torch.arange(logits.shape[-1], device=logits.device) == logits.argmax(-1, keepdim=True)
    return torch.where(top, 0.0, probabilities).sum(-1, keepdim=True)


class Fusion(nn.Module):
    """Eq. 9 and 11 with a stored threshold. The label (Eq. 12) is the likeliest class."""

    threshold: Tensor
    calibrated: Tensor  # the temperature of the probabilities. It changes no label

    def __init__(self, temperature: float) -> None:
        super().__init__()
        self.temperature = temperature
        self.register_buffer("threshold", torch.zeros(()))
        self.register_buffer("calibrated", torch.tensor(temperature))

    def forward(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """[N, 1 or 2 learners, classes] → probabilities [N, classes], disagreement [N, 1]."""
        fused, disagreement = self.fused(logits)
        return torch.softmax(fused / self.calibrated, -1), disagreement

    def fused(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        conservative, radical = logits[:, 0], logits[:, -1]
        disagreement = symmetric_kl(conservative, radical, self.temperature)
        fused = fuse(conservative, radical, disagreement > self.threshold, self.temperature)
        return fused, disagreement

    def set_gate(self, logits: Tensor, deviations: float) -> None:
        """From those of held-out images. With none, the learners are always blended."""
        self.threshold.zero_()
        if len(logits):
            gate = gate_threshold(self.fused(logits)[1], deviations)
            self.threshold.copy_(gate.view_as(self.threshold))

    def regroup(self, merge: Tensor) -> None:
        """Follow a change of classes. `merge` is [classes before, classes after]."""


class FindingsFusion(Fusion):
    """Each finding is a choice between two classes, with a gate and a calibration of its own."""

    offset: Tensor
    cutoffs: Tensor  # the probability from which a finding is answered

    def __init__(self, temperature: float) -> None:
        super().__init__(temperature)
        self.threshold, self.calibrated = torch.zeros(0, 1), torch.zeros(0)
        self.register_buffer("offset", torch.zeros(0))
        self.register_buffer("cutoffs", torch.zeros(0))

    def forward(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """An image's disagreement is the largest of its findings'."""
        fused, disagreement = self.fused(logits)
        return torch.sigmoid(fused / self.calibrated + self.offset), disagreement.amax(1)

    def fused(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """→ [N, findings] and [N, findings, 1]."""
        fused, disagreement = super().fused(torch.stack([logits, torch.zeros_like(logits)], -1))
        return fused[..., 0], disagreement

    def regroup(self, merge: Tensor) -> None:
        means = (merge / merge.sum(0).clamp_min(1)).T.to(self.offset)
        for name, buffer in self.named_buffers():
            setattr(self, name, means @ buffer)
