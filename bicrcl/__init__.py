"""Class-incremental medical image classification with Bi-CRCL.

Importing this package does not import PyTorch, and neither does loading a bundle.
"""

import os
from importlib.util import find_spec
from typing import Any

from bicrcl.api import label_archive, load, train
from bicrcl.errors import BicrclError
from bicrcl.version import __version__ as __version__

# ONNX Runtime reports to its makers from the moment that it is imported, unless this is set by
# then. Its own call for that comes too late. Child processes inherit it.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__all__ = ["BicrclError", "label_archive", "load", "train"]


def __getattr__(name: str) -> Any:
    """scikit-learn is an extra, and slow to import."""
    if name != "BiCRCLClassifier":
        raise AttributeError(f"module 'bicrcl' has no attribute {name!r}")
    if find_spec("sklearn") is None:
        raise BicrclError("BiCRCLClassifier needs an extra: pip install 'bicrcl[sklearn]'")
    from bicrcl.estimator import BiCRCLClassifier

    return BiCRCLClassifier
