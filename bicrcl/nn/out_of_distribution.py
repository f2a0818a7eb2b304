"""The out-of-distribution score, `unfamiliarity`: how unlike the known classes an image is."""

import torch
from torch import Tensor, nn

from bicrcl.nn.gram import Gram

RANK = 64
IMAGES_PER_DIRECTION = 10  # so that no direction in a bundle stands for one patient
LEVERAGE_WEIGHT = 0.05


def score(logits: Tensor | None, leverage: Tensor) -> Tensor:
    """A low top logit finds new classes, and a high leverage finds other kinds of image.

    Squared, leverage adds little noise among the known classes, yet decides far from them. A
    model of findings gives no logits here, since an image with no finding is nothing new.
    """
    far = LEVERAGE_WEIGHT * leverage.square()
    return far if logits is None else torch.relu(1 - logits.amax(-1, keepdim=True)) + far


class Familiarity(nn.Module):
    basis: Tensor  # [width, rank]: ‖h - h B Bᵀ‖² is proportional to the leverage
    typical: Tensor  # that quantity's mean over the held-out images
    sensitivity: Tensor  # 1 / the threshold, or 0 while there is none

    def __init__(self, width: int, reads_logits: bool = True) -> None:
        super().__init__()
        self.reads_logits = reads_logits
        self.register_buffer("basis", torch.zeros(width, max(min(RANK, width // 4), 1)))
        self.register_buffer("typical", torch.ones(()))
        self.register_buffer("sensitivity", torch.zeros(()))

    def forward(self, hidden: Tensor, logits: Tensor) -> Tensor:
        """h [N, width] and logits [N, classes] → [N, 1], which is above 1 if unfamiliar."""
        return (
            score(logits if self.reads_logits else None, self.leverage(hidden)) * self.sensitivity
        )

    def leverage(self, hidden: Tensor) -> Tensor:
        """[N, 1], as a multiple of the typical one."""
        whitened = hidden - (hidden @ self.basis) @ self.basis.T
        return whitened.square().sum(-1, keepdim=True) / self.typical

    def summarise(self, gram: Gram, ridge: float, images: int) -> None:
        """Stand for hᵀ(G + βI)⁻¹h with G's largest directions, and one value for all the rest."""
        rank = max(min(self.basis.shape[1], images // IMAGES_PER_DIRECTION), 1)
        values, directions = _largest_eigenpairs(gram, self.basis[:, :rank])
        rest = (gram.trace - values.sum()).clamp_min(0) / max(len(self.basis) - rank, 1)
        kept = ((rest + ridge) / (values + ridge)).clamp(0, 1).sqrt()
        self.basis = torch.zeros_like(self.basis)
        self.basis[:, :rank] = directions * (1 - kept).sqrt()

    def set_typical(self, gram: Gram, mass: float) -> None:
        """From HᵀH of the held-out images, whose weights add up to `mass`."""
        basis = self.basis.double()
        inner = basis.T @ (gram @ basis)
        total = gram.trace - 2 * inner.trace() + (inner * (basis.T @ basis)).sum()
        self.typical.fill_(max(float(total) / mass, 1e-12))


def _largest_eigenpairs(gram: Gram, like: Tensor) -> tuple[Tensor, Tensor]:
    """By subspace iteration from a fixed start. torch's own draws from the global generator."""
    space = torch.randn(like.shape, generator=torch.Generator().manual_seed(0)).to(like.device)
    for _ in range(3):
        space = torch.linalg.qr(gram @ space).Q
    values, rotation = torch.linalg.eigh(space.T @ (gram @ space))
    return values, space @ rotation
