"""A stored run's settings, which it holds later calls to. It needs no PyTorch."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from bicrcl.config import FIXED, OPEN_ENDED, Config, override, read_toml
from bicrcl.errors import BicrclError, listing
from bicrcl.utils.checksums import RUN_MANIFEST, manifest, read_run_manifest
from bicrcl.utils.validation import PathLike, validated


def stored_config(run: Path) -> Config:
    settings = read_run_manifest(run)["config"]
    with manifest(run / RUN_MANIFEST):  # which words what is wrong with them
        return validated(Config, settings)


def continued_config(run: Path, file: PathLike | None, flags: Mapping[str, Any]) -> Config:
    """The run's settings, with changes to those that its statistics do not depend on."""
    config = with_changes(stored_config(run), file, flags)
    check_fixed(run, config)
    return config


def check_fixed(run: Path, config: Config) -> None:
    """A setting that is still open-ended passes, until a model loads the run and asks again."""
    before, after = asdict(with_stated_scale(stored_config(run), config)), asdict(config)
    changes = [
        f"{name} is {before[name]!r}, not {after[name]!r}"
        for name in FIXED
        if after[name] != before[name] and not (name in OPEN_ENDED and isinstance(after[name], str))
    ]
    if changes:
        raise BicrclError(f"{run}: these settings were fixed by its first task:{listing(changes)}")


def with_stated_scale(config: Config, other: Config) -> Config:
    """A run that never stated its scale, or has learnt no CT, may take another's scale or window.

    No sum of its own depends on those.
    """
    config = replace(config, window=other.window) if config.window == "auto" else config
    return config if config.tile_side else replace(config, tile_microns=other.tile_microns)


def with_changes(before: Config, file: PathLike | None, flags: Mapping[str, Any]) -> Config:
    """Another way to say what a run already has is no change."""
    config = override(override(before, read_toml(file), file), flags)
    if config.resize == "auto":  # the run's own, whatever this machine would choose
        config = replace(config, resize=before.resize)
    if config.window == "auto":
        config = replace(config, window=before.window)
    depth, adapted = before.depth, (before.adapted_blocks, config.adapted_blocks)
    if isinstance(depth, int) and all(blocks == "all" or blocks >= depth for blocks in adapted):
        config = replace(config, adapted_blocks=before.adapted_blocks)
    return config
