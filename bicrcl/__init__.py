"""Class-incremental medical image classification with Bi-CRCL.

Importing this package does not import PyTorch, and neither does loading a bundle.
"""

from bicrcl.api import load, train
from bicrcl.errors import BicrclError

__version__ = "0.1.0"
__all__ = ["BicrclError", "load", "train"]
