"""Whether a version may go live: it must not be worse, know less or hold more than it should."""

from dataclasses import replace
from typing import Literal, NamedTuple

from bicrcl.errors import CheckFailed, listing
from bicrcl.history.lineage import contradictions, lacking_images, lost_classes, still_held
from bicrcl.runtime.manifest import Manifest, Override
from bicrcl.runtime.provenance import run_of
from bicrcl.runtime.verdicts import baseline, is_against, standing_verdict
from bicrcl.runtime.versions import Version, read_index
from bicrcl.utils.formatting import now
from bicrcl.utils.progress import log
from bicrcl_export.bundle.publishing import make_live, write_index


class Refusal(NamedTuple):
    cause: str
    way_on: str
    rule: Literal["gate", "lessons", "withdrawn"] = "gate"

    @property
    def flag(self) -> str:
        """The one that overrides it."""
        return "--restore-withdrawn" if self.rule == "withdrawn" else "--force"


class Overrides(NamedTuple):
    force: bool = False
    restore_withdrawn: bool = False

    def allow(self, refusal: Refusal) -> bool:
        return self.restore_withdrawn if refusal.rule == "withdrawn" else self.force


def go_live(
    version: Version,
    overrides: Overrides,
    gated: bool = False,
    history: list[int] | None = None,
    outcome: str = "nothing was changed",
) -> None:
    """Or raise `CheckFailed`, whose `outcome` says what has become of the version.

    The caller is the bundle's only writer.
    """
    refusals, live = refusals_of(version, gated), Version.find(version.bundle)
    if standing := [refusal for refusal in refusals if not overrides.allow(refusal)]:
        lines = [line for cause, way_on, _ in standing for line in (cause, f"  next: {way_on}")]
        flags = " with ".join(dict.fromkeys(refusal.flag for refusal in standing))
        raise CheckFailed(
            f"{version} may not go live, and {outcome}:{listing(lines)}\n"
            f"{flags} overrides this, and the bundle records that"
        )
    if causes := [refusal.cause for refusal in refusals]:
        log.warning("%s goes live, though%s", version, listing(causes))
    elif (old := live.sound_manifest) and (lost := lost_classes(old, version.manifest)):
        log.warning("the service will no longer know %s", ", ".join(lost))
    _remember_withdrawals(live, version.manifest)
    make_live(version, history, Override(version.number, now(), causes) if causes else None)


def refusals_of(version: Version, gated: bool = False) -> list[Refusal]:
    """With `gated`, it must also have passed `bicrcl-eval --against` the live version."""
    found, live = _by_the_gate(version, gated), Version.find(version.bundle)
    # To go back is to give up what has been learnt since.
    if live.sound_manifest and version.number not in read_index(version.bundle).history:
        said = " ".join(refusal.cause for refusal in found)
        found += [x for x in _by_its_lessons(version, live) if x.cause not in said]
    if held := withdrawn_images(version):
        cause = f"it still holds {held} images that have been forgotten"
        way_on = "take them out of its run too with --forget, and export that with --update"
        found.append(Refusal(cause, way_on, "withdrawn"))
    return found


def withdrawn_images(version: Version) -> int:
    """How many it holds of those that the live version, or any before it, has forgotten."""
    if (manifest := version.sound_manifest) is None:
        return 0
    earlier, live = (
        read_index(version.bundle).withdrawn,
        Version.find(version.bundle).sound_manifest,
    )
    held = sum(len({*earlier.get(t.tag, ())} - {*t.forgotten_places}) for t in manifest.tasks)
    return max(held, still_held(live.tasks, manifest.tasks) if live else 0)


def _remember_withdrawals(live: Version, successor: Manifest) -> None:
    """A successor that lacks a task cannot tell what was forgotten of it, so the bundle must."""
    index, old = read_index(live.bundle), live.sound_manifest
    places = index.withdrawn | {t.tag: t.forgotten_places for t in (old.tasks if old else ())}
    for task in successor.tasks:  # less those that it is allowed to bring back
        places[task.tag] = sorted({*places.get(task.tag, ())} & {*task.forgotten_places})
    withdrawn = {tag: some for tag, some in places.items() if some}
    if withdrawn != index.withdrawn:
        write_index(live.bundle, replace(index, withdrawn=withdrawn))


def _by_its_lessons(version: Version, live: Version) -> list[Refusal]:
    old, new, theirs = live.manifest, version.manifest, run_of(live)
    again = "correct the lesson's labels, and learn it again in place of this one"
    found = [Refusal(str(each), again) for each in contradictions(old.tasks, new.tasks)]
    source = f"the live version's run{f', {theirs.folder},' if theirs else ''} with --from"
    if lost := lost_classes(old, new):
        cause = f"it does not know {', '.join(lost)}, which the live version {live.number} does"
        way_on = f"learn on from {source}, and --retire a class that is to go"
        found.append(Refusal(cause, way_on, "lessons"))
    lacking = lacking_images(old.tasks, new.tasks)
    if theirs and (ours := run_of(version)) and theirs.holdings.is_whole and ours.holdings.is_whole:
        lacking = theirs.holdings.lacking_in(ours.holdings)  # they may have been learnt again
    if lacking:
        cause = f"it lacks {lacking} images that the live version {live.number} has learnt"
        way_on = f"learn on from {source}, or join the two runs with --merge"
        found.append(Refusal(cause, way_on, "lessons"))
    return found


def _by_the_gate(version: Version, gated: bool) -> list[Refusal]:
    verdict, old = standing_verdict(version), baseline(version)
    gate = f"`bicrcl-eval {version} DATA --against {old}`"
    if verdict and not verdict.passed:
        cause = f"it {verdict}: {'; '.join(verdict.problems)}"
        overturn = f"mend the cause; a pass in {gate} overturns the verdict"
        return [Refusal(cause, overturn if old else "export its run again, and gate that")]
    if gated and old is None:
        cause = "it is live already, with no earlier version to pass against"
        return [Refusal(cause, "leave out --gated")]
    if gated and old and not (verdict and is_against(verdict, old)):
        return [Refusal(f"it has not passed against version {old.number}", f"run {gate}")]
    return []
