"""Attention in the forms that each runtime turns into one kernel. For tracing only."""

from typing import Any

import torch
from torch import Tensor, nn

from bicrcl.encoder import Encoder


class TracedAttention(nn.Module):
    """timm's `Attention`, as ONNX Runtime's own operator or else as the standard ones."""

    def __init__(self, attention: Any, own_operator: bool) -> None:
        super().__init__()
        self.qkv, self.proj, self.norm = attention.qkv, attention.proj, attention.norm
        self.q_norm, self.k_norm = attention.q_norm, attention.k_norm
        self.heads, self.scale = attention.num_heads, attention.scale
        self.own_operator = own_operator

    def forward(self, x: Tensor) -> Tensor:
        """[N, tokens, width] → the same."""
        q, k, v = (t.unflatten(-1, (self.heads, -1)) for t in self.qkv(x).chunk(3, -1))
        q, k = self.q_norm(q), self.k_norm(k)
        if self.own_operator:
            q, k, v = (t.flatten(2) for t in (q, k, v))
            mixed = torch.onnx.ops.symbolic(
                "com.microsoft::MultiHeadAttention",
                (q, k, v),
                {"num_heads": self.heads, "scale": self.scale},
                dtype=v.dtype,
                shape=v.shape,
                version=1,
            )
        else:
            # Scaled before the product and widened before Softmax, so that fp16 cannot overflow.
            scores = (self.scale * q).transpose(1, 2) @ k.permute(0, 2, 3, 1)
            weights = scores.float().softmax(-1).to(v.dtype)
            mixed = (weights @ v.transpose(1, 2)).transpose(1, 2).flatten(2)
        return self.proj(self.norm(mixed))


def with_traced_attention(encoder: Encoder, own_operator: bool) -> Encoder:
    traced = encoder.sharing_copy()
    for index, block in enumerate(traced.vit.blocks):
        if traced.keeps_all_tokens(index):
            block.attn = TracedAttention(block.attn, own_operator)
    return traced
