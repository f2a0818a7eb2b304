"""What `bicrcl-eval --against` found of a bundle's version, kept beside it for its promotion."""

from dataclasses import asdict, replace
from datetime import UTC, datetime
from typing import Any

from bicrcl.errors import BicrclError
from bicrcl.history.lineage import run_digest
from bicrcl.metrics.falls import Fall
from bicrcl.runtime.manifest import Failure, Verdict
from bicrcl.runtime.predictor import Predictor
from bicrcl.runtime.versions import Version, read_index, version_numbers
from bicrcl.utils.checksums import manifest, write_manifest
from bicrcl.utils.progress import log
from bicrcl.utils.validation import validated


def baseline(version: Version) -> Version | None:
    """The one that it must pass against: the one that it replaced, or else the live one."""
    index = read_index(version.bundle)
    line = [*index.history, index.live]
    before = line[: line.index(version.number)] if version.number in line else line
    return version.sibling(before[-1]) if before else None


def is_against(verdict: Verdict, version: Version | None) -> bool:
    found = version.sound_manifest if version else None
    return found is not None and found.digest == verdict.against_sha256


def is_binding(verdict: Verdict, version: Version) -> bool:
    """Whether it is against the baseline. One by which a version went live outlasts that."""
    index = read_index(version.bundle)
    gone = verdict.against is not None and verdict.against not in version_numbers(version.bundle)
    went_live = version.number in (*index.history, index.live)
    return (gone and went_live) or is_against(verdict, baseline(version))


def record_verdict(version: Version, digest: str, old: Predictor, result: dict[str, Any]) -> None:
    """`result` is what `bicrcl-eval --json` prints. It replaces the verdict against that model."""
    problems = list(result["against"]["problems"])
    try:
        if version.manifest.digest != digest:
            raise BicrclError("it was replaced meanwhile")
        first = baseline(version)
        others = sorted(version.siblings(), key=lambda other: other != first)
        against = next((other for other in others if _stands_for(old, other)), None)
        verdict = Verdict(
            passed=not problems,
            problems=problems,
            margin=result["against"]["margin"],
            images=result["images"],
            time=datetime.now(UTC).isoformat(timespec="microseconds"),
            sha256=digest,
            against=against.number if against else None,
            against_sha256=against.manifest.digest if against else None,
            falls={name: Fall(**fall) for name, fall in result["against"]["falls"].items()},
        )
        path = version.shelf / f"verdict-{verdict.against or 'other'}.json"
        write_manifest(path, asdict(verdict))
    except (OSError, BicrclError) as error:
        cause = getattr(error, "strerror", error)
        log.warning("%s: the verdict cannot be recorded: %s", version, cause)
    else:
        log.info("Recorded that %s %s", version, verdict)


def own_verdict(version: Version) -> Verdict | None:
    """The latest. But a pass against another model than the baseline overturns nothing."""
    verdicts = []
    for path in version.shelf.glob("verdict-*.json"):
        try:
            with manifest(path) as content:
                verdicts.append(validated(Verdict, content))
        except BicrclError as error:
            log.warning("passing over a verdict: %s", error)
    digest = version.manifest.digest
    return max(
        (verdict for verdict in verdicts if verdict.sha256 == digest),
        key=lambda v: (not v.passed or is_binding(v, version), v.time),
        default=None,
    )


def falls_until(version: Version) -> dict[str, Fall]:
    """By its verdict, or that of an earlier export of its run. With none, or a failure, none."""
    if (manifest := version.sound_manifest) is None:
        return {}
    if (verdict := own_verdict(version)) and (verdict.against or version.number) < version.number:
        return verdict.falls if verdict.passed else {}
    earlier = baseline(version)
    if earlier and (found := earlier.sound_manifest):
        return falls_until(earlier) if run_digest(found.tasks) == run_digest(manifest.tasks) else {}
    return {}


def failure_of(version: Version) -> Failure | None:
    found = version.sound_manifest
    verdict = own_verdict(version) if found else None
    if found is None or verdict is None or verdict.passed:
        return None
    return Failure(version.number, run_digest(found.tasks), found.export_digest, verdict)


def standing_verdict(version: Version) -> Verdict | None:
    """Its own, or the failure of another export of its run, until it passes for itself."""
    own = own_verdict(version)
    if own and (not own.passed or is_binding(own, version)):
        return own
    ours, index = version.manifest, read_index(version.bundle)
    run, live = run_digest(ours.tasks), version.sibling(index.live).sound_manifest
    # If the run is live already, the fault lay in the options of that export.
    run_is_live = live is not None and run_digest(live.tasks) == run
    others = (failure_of(other) for other in version.siblings() if other != version)
    for failure in [*filter(None, others), *index.pruned_failures]:
        alike = failure.export == ours.export_digest or (failure.run == run and not run_is_live)
        if alike and not is_against(failure.verdict, version):
            origin = f"this is the verdict on version {failure.version}, an export of the same run"
            return replace(failure.verdict, problems=[*failure.verdict.problems, origin])
    return own


def _stands_for(model: Predictor, version: Version) -> bool:
    """Whether it is that version, a server that answers as it, or the run that it was made from."""
    if (found := version.sound_manifest) is None:
        return False
    if model.number is None:
        return run_digest(model.tasks) == run_digest(found.tasks)
    if model.checksum is None:  # a server does not tell it
        return (model.number, model.classes) == (version.number, found.classes)
    return model.checksum == found.digest
