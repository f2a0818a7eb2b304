"""A version's files around its graphs: its Python steps, its checksums and its model card."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from bicrcl.decisions.drift import Profile
from bicrcl.history.records import image_counts
from bicrcl.runtime.manifest import PROFILE, Manifest
from bicrcl.runtime.versions import Version
from bicrcl.utils.checksums import checksum
from bicrcl.utils.formatting import fill, for_markdown, short_name
from bicrcl_export.bundle.configs import write_configs
from bicrcl_export.bundle.steps import write_steps

CARD = "MODEL_CARD.md"


def write_version(version: Version, manifest: Manifest, profile: Profile | None = None) -> None:
    """All but the graphs, which must be there: Python steps, configs and the manifest."""
    write_steps(version, manifest)
    if profile:
        np.savez(version.files("labels") / PROFILE, **profile._asdict())
    write_configs(version, manifest)
    write_checksums(version, manifest)


def write_checksums(version: Version, manifest: Manifest) -> None:
    sha256 = {step: _checksums(version.files(step)) for step in manifest.steps}
    version.save_manifest(replace(manifest, sha256=sha256))


def _checksums(folder: Path) -> dict[str, str]:
    """Engines have their own, since they can be built again."""
    files = (file for file in sorted(folder.rglob("*.*")) if file.suffix != ".plan")
    return {file.relative_to(folder).as_posix(): checksum(file) for file in files}


def render_card(version: Version) -> bytes:
    manifest = version.manifest
    tasks = manifest.tasks
    facts: dict[str, Any] = {
        "name": version.name,
        "number": version.number,
        "counts": image_counts(tasks),
        "learnt_in": {name: n for n, task in enumerate(tasks, 1) for name in task.new_classes},
        "backbone": short_name(manifest.backbone),
    }
    template = Path(__file__).with_name("card.md.j2")
    return fill(template, vars(manifest) | facts, text=for_markdown).encode()
