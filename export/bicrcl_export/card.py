"""A version's model card, from its description alone."""

from pathlib import Path, PurePath
from typing import Any

from bicrcl.escaping import for_markdown
from bicrcl.metrics import Task, image_counts
from bicrcl.templates import fill
from bicrcl.versions import Version

CARD = "MODEL_CARD.md"


def render_card(version: Version) -> bytes:
    description = version.describe()
    tasks = [Task(**task) for task in description["tasks"]]
    backbone = PurePath(description["backbone"])
    facts: dict[str, Any] = {
        "name": version.name,
        "number": version.number,
        "tasks": tasks,
        "counts": image_counts(tasks),
        "learnt_in": {name: n for n, task in enumerate(tasks, 1) for name in task.new_classes},
        # A card gets passed around, and a folder's path is nobody else's business.
        "backbone": backbone.name if backbone.is_absolute() else str(backbone),
    }
    template = Path(__file__).with_name("card.md.j2")
    return fill(template, description | facts, text=for_markdown).encode()
