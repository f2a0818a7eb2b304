"""A version's model card, from its manifest alone."""

from pathlib import Path, PurePath
from typing import Any

from bicrcl.metrics.records import image_counts
from bicrcl.runtime.versions import Version
from bicrcl.utils.formatting import for_markdown
from bicrcl.utils.templates import fill

CARD = "MODEL_CARD.md"


def render_card(version: Version) -> bytes:
    manifest = version.manifest
    tasks = manifest.tasks
    backbone = PurePath(manifest.backbone)
    facts: dict[str, Any] = {
        "name": version.name,
        "number": version.number,
        "counts": image_counts(tasks),
        "learnt_in": {name: n for n, task in enumerate(tasks, 1) for name in task.new_classes},
        # A card gets passed around, and a folder's path is nobody else's business.
        "backbone": backbone.name if backbone.is_absolute() else str(backbone),
    }
    template = Path(__file__).with_name("card.md.j2")
    return fill(template, vars(manifest) | facts, text=for_markdown).encode()
