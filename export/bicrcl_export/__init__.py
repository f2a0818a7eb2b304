"""Turn a run into a bundle of ONNX graphs in a Triton repository, and release its versions."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bicrcl_export.api import export
    from bicrcl_export.bundle.releases import build, list_versions, mend, promote, prune, rollback
    from bicrcl_export.service.updating.update import update

__all__ = ["build", "export", "list_versions", "mend", "promote", "prune", "rollback", "update"]


def __getattr__(name: str) -> Any:
    """They load on first use, to keep every command's start short."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from bicrcl_export import api
    from bicrcl_export.bundle import releases
    from bicrcl_export.service.updating import update

    return getattr({"export": api, "update": update}.get(name, releases), name)
