"""A version's model card, from its description alone."""

from pathlib import Path, PurePath
from typing import Any

import jinja2

from bicrcl.escaping import for_markdown
from bicrcl.metrics import Task, image_counts
from bicrcl.versions import Version

CARD = "MODEL_CARD.md"


def render_card(version: Version) -> bytes:
    description = version.describe()
    tasks = [Task(**task) for task in description["tasks"]]
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        undefined=jinja2.StrictUndefined,
        keep_trailing_newline=True,
        trim_blocks=True,
    )
    templates.filters["text"] = for_markdown
    templates.filters["number"] = lambda value: "-" if value is None else f"{value:.2f}"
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
    return templates.get_template("card.md.j2").render(description | facts).encode()
