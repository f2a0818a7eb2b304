"""Turn a run into a bundle: folded ONNX graphs inside a Triton model repository."""

from bicrcl_export.api import export

__all__ = ["export"]
