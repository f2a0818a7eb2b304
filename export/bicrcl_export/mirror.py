"""The model repository that `bicrcl-serve` gives Triton: a private copy of what it serves.

Triton watches this folder. A new version's steps are loaded beside the old, and tried with a real
request; only then do the entries change. So a version that fails here never takes over, whatever
happens to the bundle.
"""

import contextlib
import re
import shutil
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bicrcl.client import Client, Refused
from bicrcl.errors import BicrclError, CheckFailed
from bicrcl.remote import GREY_PIXEL
from bicrcl.versions import Version
from bicrcl_export.releases import write_entry
from bicrcl_export.repository import entries, entry_config, render, steps

LOAD_SECONDS = 300
DRAIN_SECONDS = 60  # a version that has answered nothing for this long has no request left


@dataclass
class _Retiring:
    version: Version
    activity: object = None
    since: float = 0


class Mirror:
    """Without `gpu`, a bundle that was made for one gets configs for the CPU."""

    def __init__(self, root: Path, client: Client, gpu: bool, decoders: int | None) -> None:
        self.root, self.client, self.gpu, self.decoders = root, client, gpu, decoders
        self.repository = root / "models"
        self.repository.mkdir()
        self.live: Version | None = None
        self._entries: dict[int, dict[str, str]] = {}  # the configs of each loaded version
        self._retiring: dict[int, _Retiring] = {}

    def place(self, version: Version) -> None:
        """Before Triton starts."""
        self._copy(version)
        self._point_at(version)

    def swap(self, version: Version) -> None:
        """While Triton runs. On an error the live version stays."""
        try:
            if version.number not in self._entries:
                self._copy(version)
            self._try_out(version)
        except BicrclError:
            if version.number not in self._retiring:
                self._remove(version)
            raise
        self._point_at(version)
        deadline = time.monotonic() + LOAD_SECONDS
        while time.monotonic() < deadline and not self._answers_as(version):
            time.sleep(0.1)

    def retire_idle(self) -> None:
        """Unload the versions that were replaced, once their last requests are answered."""
        for old in list(self._retiring.values()):
            activity = self.client.call(f"models/{old.version.step('encoder')}/stats")
            if activity != old.activity:
                old.activity, old.since = activity, time.monotonic()
            elif time.monotonic() - old.since > DRAIN_SECONDS:
                self._remove(old.version)

    def _copy(self, version: Version) -> None:
        description = version.describe()
        recast = description["device"] == "cuda" and not self.gpu
        if recast:
            description |= {"device": "cpu", "engines": None}

        def config(model: str, path: Path) -> str:
            text = render(model, version, description) if recast else path.read_text()
            if model == "decode" and self.decoders:
                text = re.sub(r"count: \d+", f"count: {self.decoders}", text)
            return text

        draft = Version(self.root / "draft", version.name, version.number)
        try:
            for step in steps(description):
                shutil.copytree(version.folder(step), folder := draft.folder(step))
                for path in (folder, *folder.rglob("*")):  # the bundle may be read-only
                    path.chmod(0o700)
                (folder / "config.pbtxt").write_text(config(step, folder / "config.pbtxt"))
            shutil.copyfile(version.manifest, draft.manifest)
            draft.verify()
            configs = {e: config(e, entry_config(version, e)) for e in entries(version.name)}
            for step in steps(description):
                draft.folder(step).rename(self.repository / version.step(step))
        except BicrclError:
            version.verify()  # names the bundle's file, where the first error names the copy
            raise
        except (OSError, ValueError) as error:
            raise BicrclError(f"{version}: cannot be copied for Triton: {error}") from error
        finally:
            shutil.rmtree(draft.bundle, ignore_errors=True)
        self._entries[version.number] = configs

    def _try_out(self, version: Version) -> None:
        """Through entries that no client knows, so a fault in their configs shows too."""
        trials = {entry: version.step(f"trial-{entry}") for entry in entries(version.name)}
        for entry, model in trials.items():
            config = self._entries[version.number][entry]
            config = config.replace(
                f'name: "{entries(version.name)[entry]}"', f'name: "{model}"', 1
            )
            write_entry(self.repository / model, config.encode(), self.root)
        ours = {folder.name for folder in self.repository.glob(version.step("*"))}
        deadline, failing_since = time.monotonic() + LOAD_SECONDS, None
        while (now := time.monotonic()) < deadline:
            states = {m["name"]: m for m in self.client.call("repository/index", b"{}")}
            waiting = [states.get(name, {"name": name}) for name in sorted(ours)]
            waiting = [model for model in waiting if model.get("state") != "READY"]
            if not waiting and self._answers_as(version, trials["image"]):
                return
            # Triton gives no state to a model whose config it cannot read, nor to one that it has
            # yet to notice. Either way nothing is loading, and only time tells them apart.
            if any(model.get("state") == "LOADING" for model in waiting) or not waiting:
                failing_since = None
            elif now - (failing_since := failing_since or now) > 5:
                raise CheckFailed(f"Triton cannot load {version}: {_causes(waiting)}")
            time.sleep(0.1)
        raise CheckFailed(f"Triton did not load {version} within {LOAD_SECONDS} s")

    def _answers_as(self, version: Version, model: str | None = None) -> bool:
        try:
            found = self.client.infer([GREY_PIXEL], model or version.name)
        except Refused as error:
            if error.overloaded:
                return False
            raise
        return bool(found["version"].item() == version.number)

    def _point_at(self, version: Version) -> None:
        for entry, model in entries(version.name).items():
            config = self._entries[version.number][entry]
            write_entry(self.repository / model, config.encode(), self.root)
        if self.live is not None:
            self._retiring[self.live.number] = _Retiring(self.live)
        self._retiring.pop(version.number, None)
        self.live = version

    def _remove(self, version: Version) -> None:
        self._entries.pop(version.number, None)
        self._retiring.pop(version.number, None)
        for folder in sorted(self.repository.glob(version.step("*")), reverse=True):
            with contextlib.suppress(OSError):
                shutil.rmtree(folder.rename(self.root / folder.name))


def _causes(models: list[dict[str, Any]]) -> str:
    causes = [
        f"{m['name']}: {m['reason']}" for m in models if m.get("reason", "unloaded") != "unloaded"
    ]
    return causes[0] if causes else f"{models[0]['name']} was refused; Triton's message is above"
