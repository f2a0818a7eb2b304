"""Build a version's engines from its graphs, check them, and put them in place. No PyTorch."""

from dataclasses import asdict, replace
from typing import Any

import numpy as np

from bicrcl.config import MAX_BATCH_SIZE
from bicrcl.errors import BicrclError, CheckFailed
from bicrcl.runtime.backends import BACKENDS, REFERENCE, EngineBackend, Graph
from bicrcl.runtime.bundle import Bundle
from bicrcl.runtime.manifest import ENGINES
from bicrcl.runtime.versions import Version
from bicrcl.utils.checksums import checksum
from bicrcl.utils.progress import log
from bicrcl_export.bundle.configs import write_configs
from bicrcl_export.bundle.probes import FEATURE_TOLERANCE, feature_error, generated_images


def build_if_possible(version: Version) -> None:
    backend = version.manifest.backend
    if isinstance(backend, EngineBackend) and not version.manifest.engines:
        if backend.can_build():
            build_engines(version)
        else:
            log.warning(
                "no engines were built, as that needs %s; "
                "run `bicrcl-release BUNDLE build` where the bundle will serve",
                backend.needs_to_build,
            )


def build_engines(
    version: Version, builder: str | None = None, sm: int | None = None
) -> dict[str, Any]:
    """Replace the version's engines, if the new ones pass their check. Returns their record."""
    manifest = version.manifest
    if not isinstance(backend := manifest.backend, EngineBackend):
        able = " or ".join(b.target for b in BACKENDS if isinstance(b, EngineBackend))
        raise BicrclError(f"{version}: was not exported with --target {able}")
    built = backend.plan(builder, sm)
    version.verify()
    drafts = {step: version.shelf / f"{step}.draft" for step in ENGINES}
    try:
        for step, draft in drafts.items():
            log.info(
                "Building the %s with %s %s for SM%d", step, built.builder, built.version, built.sm
            )
            draft.write_bytes(backend.build(built, version.graph(step), len(manifest.always_run)))
        if built.gpu:
            engines = [backend.load(built, draft, draft.read_bytes()) for draft in drafts.values()]
            built = replace(built, feature_error=_check(version, *engines))
        built = replace(built, sha256={step: checksum(draft) for step, draft in drafts.items()})
        for step, draft in drafts.items():
            draft.replace(version.engine(step, built.builder))
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)
    version.save_manifest(manifest := replace(manifest, engines=built))
    write_configs(version, manifest)
    for step in ENGINES:
        for other in {each.name for each in backend.builders} - {built.builder}:
            version.engine(step, other).unlink(missing_ok=True)
    return asdict(built)


def _check(version: Version, encoder: Graph, heads: Graph) -> float:
    """The engines against the ONNX graphs on the CPU. Returns the features' largest error."""
    graphs = Bundle(version, backend=REFERENCE)
    pixels = generated_images(8, graphs.image_size)
    learner = np.tile(np.array(graphs.manifest.always_run, np.int32), (len(pixels), 1))
    if graphs.manifest.learners == "cascade":
        learner[1::2] = 1
    (features,) = graphs.run("encoder", pixels=pixels, learner=learner)
    answers = graphs.run("heads", features=features, learner=learner)
    worst = 0.0
    for count in (1, 3, MAX_BATCH_SIZE):
        rows = np.arange(count) % len(pixels)
        (found,) = encoder.run({"pixels": pixels[rows], "learner": learner[rows]})
        scored = heads.run({"features": features[rows], "learner": learner[rows]})
        error = feature_error(features[rows], found)
        if not error <= FEATURE_TOLERANCE[graphs.manifest.precision]:  # NaN fails too
            raise CheckFailed(f"{version}: the engine's features are {error:.1%} off the graph's")
        for given, expected in zip(scored, answers, strict=True):
            if not np.allclose(given, expected[rows], atol=1e-3, rtol=1e-2):
                raise CheckFailed(f"{version}: the heads' engine and their graph differ")
        worst = max(worst, error)
    return worst
