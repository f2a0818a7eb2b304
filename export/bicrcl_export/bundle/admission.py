"""Whether a version may go live: it must not be worse, know less or hold more than it should."""

from datetime import UTC, datetime
from typing import Literal, NamedTuple

from bicrcl.errors import CheckFailed, listing
from bicrcl.history.lineage import lost_classes, still_held
from bicrcl.runtime.manifest import Override
from bicrcl.runtime.verdicts import baseline, is_against, standing_verdict
from bicrcl.runtime.versions import Version
from bicrcl.utils.progress import log


class Refusal(NamedTuple):
    cause: str
    way_on: str
    rule: Literal["gate", "classes", "forgotten"] = "gate"


def refusals_of(version: Version, gated: bool = False) -> list[Refusal]:
    """With `gated`, it must also have passed `bicrcl-eval --against` the live version."""
    found = _by_the_gate(version, gated)
    live = Version.find(version.bundle)
    if (old := live.sound_manifest) is None:
        return found
    if lost := lost_classes(old, version.manifest):
        found.append(
            Refusal(
                f"it does not know {', '.join(lost)}, which the live version {live.number} does",
                "pass --force to go back and lose them"
                if version.number < live.number
                else "learn on from the live version's run with --from, and --retire a class that "
                "is to go",
                "classes",
            )
        )
    if held := still_held(old.tasks, version.manifest.tasks):
        found.append(
            Refusal(
                f"it still holds {held} images that the live version {live.number} has forgotten",
                "take them out of its run too with --forget, and export that with --update",
                "forgotten",
            )
        )
    return found


def admit(version: Version, refusals: list[Refusal], force: bool, outcome: str) -> Override | None:
    """Raise `CheckFailed`, or with `force` return the record of what was overridden.

    `outcome` says what has become of a version that is refused.
    """
    if not refusals:
        return None
    if not force:
        lines = [line for cause, way_on, _ in refusals for line in (cause, f"  next: {way_on}")]
        raise CheckFailed(
            f"{version} may not go live, and {outcome}:{listing(lines)}\n"
            "--force overrides this, and the bundle records that"
        )
    causes = [refusal.cause for refusal in refusals]
    log.warning("%s goes live by --force, though%s", version, listing(causes))
    return Override(version.number, datetime.now(UTC).isoformat(timespec="seconds"), causes)


def _by_the_gate(version: Version, gated: bool) -> list[Refusal]:
    verdict, old = standing_verdict(version), baseline(version)
    gate = f"`bicrcl-eval {version} DATA --against {old or 'OLD'}`"
    if verdict and not verdict.passed:
        cause = f"it {verdict}: {'; '.join(verdict.problems)}"
        return [Refusal(cause, f"mend the cause; a pass in {gate} overturns the verdict")]
    if gated and old is None:
        cause = "it is live already, with no earlier version to pass against"
        return [Refusal(cause, "leave out --gated")]
    if gated and old and not (verdict and is_against(verdict, old)):
        return [Refusal(f"it has not passed against version {old.number}", f"run {gate}")]
    return []
