"""Class-incremental medical image classification with Bi-CRCL.

Importing this package does not import PyTorch, and neither does loading a bundle.
"""

from bicrcl.api import label_archive, load, train
from bicrcl.errors import BicrclError
from bicrcl.version import __version__ as __version__

__all__ = ["BicrclError", "label_archive", "load", "train"]
