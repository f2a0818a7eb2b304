"""The patch embedding as a matrix product. For tracing only.

On a GPU, ONNX Runtime plans a convolution anew whenever the batch size changes, which under
dynamic batching is all the time (microsoft/onnxruntime#23006).
"""

from torch import Tensor, nn
from torch.nn import functional

from bicrcl.encoder import Encoder


class PatchProduct(nn.Module):
    """A convolution whose stride equals its kernel."""

    def __init__(self, convolution: nn.Conv2d) -> None:
        super().__init__()
        self.patch, self.bias = convolution.kernel_size, convolution.bias
        # Colours last, as in the pixels, so that whole rows of a patch are moved at once.
        self.weight = nn.Buffer(convolution.weight.permute(0, 2, 3, 1).flatten(1))

    def forward(self, images: Tensor) -> Tensor:
        """[N, 3, size, size] → [N, width, rows, columns]."""
        height, width = self.patch
        grid = images.permute(0, 2, 3, 1).unflatten(2, (-1, width)).unflatten(1, (-1, height))
        patches = grid.transpose(2, 3).flatten(3)
        return functional.linear(patches, self.weight, self.bias).permute(0, 3, 1, 2)


def with_patch_product(encoder: Encoder) -> Encoder:
    copy = encoder.sharing_copy()
    copy.vit.patch_embed.proj = PatchProduct(copy.vit.patch_embed.proj)
    return copy
