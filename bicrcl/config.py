"""Every setting, typed. A flag beats the TOML file, which beats the preset."""

import math
import tomllib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import numpy as np

from bicrcl.errors import BicrclError, listing, suggestion
from bicrcl.machine import Precision
from bicrcl.storage import RUN_FORMAT, RUN_MANIFEST, PathLike, manifest
from bicrcl.text import read_text

MAX_FILE_BYTES = 2**20
BACKSLASH = "write a path with \\ in it between 'single quotes'"
HINTS = {"\\": BACKSLASH, "“”‘’": "use straight quotes"}


def _setting(default: Any, low: float = 0, high: float = math.inf, fixed: bool = False) -> Any:
    """A number must lie from `low` to `high`. A fixed setting cannot change after task 1."""
    return field(default=default, metadata={"low": low, "high": high, "fixed": fixed})


@dataclass(frozen=True)
class Config:
    """The defaults are the paper's preset. docs/settings.md explains each setting."""

    preset: Literal["default", "paper"] = _setting("paper", fixed=True)
    backbone: str = "google/vit-base-patch16-224"
    depth: int | Literal["all", "two-thirds"] = _setting("all", 1, fixed=True)
    image_size: int | Literal["auto"] = _setting("auto", 1, 2048, fixed=True)
    resize: Literal["pillow", "simd", "auto"] = _setting("pillow", fixed=True)
    read_class_token: tuple[int, ...] = _setting((0,), fixed=True)
    read_mean_token: tuple[int, ...] = _setting((), fixed=True)

    adapter_width: int = _setting(64, 1, 4096, fixed=True)
    adapted_blocks: int | Literal["all"] = _setting("all", 1, fixed=True)
    first_epochs: int = _setting(20)
    later_epochs: int = _setting(15)
    adapter_images: int | Literal["all"] = _setting("all", 1)
    augment: bool = True
    batch_size: int = _setting(48, 1)
    learning_rate: float = _setting(0.01, 1e-9)
    momentum: float = _setting(0.9, 0, 0.9999)
    weight_decay: float = _setting(5e-4)
    max_drift: float | Literal["none"] = _setting("none", 1e-6)
    ema_decay: float = _setting(0.99, 0, 1)
    forward_transfer: bool = True
    cross_loss: Literal["paper", "authors"] = "paper"

    standardise: bool = _setting(False, fixed=True)
    projection: int | Literal["auto"] = _setting(3840, 1, 32768, fixed=True)
    direct_features: bool = _setting(False, fixed=True)
    balance_classes: bool = _setting(False, fixed=True)
    radical_statistics: Literal["own", "shared", "transferred"] = _setting("own", fixed=True)
    ridge: float | Literal["auto"] = _setting("auto", 1e-9)
    temperature: float = _setting(0.1, 1e-3)
    gate_deviations: float = _setting(0.5)

    seed: int = _setting(1993, 0, 2**32 - 1)
    precision: Precision = "auto"


PRESETS = {
    "default": Config(
        preset="default",
        depth="two-thirds",
        resize="auto",
        read_class_token=(0, 2, 4),
        read_mean_token=(2, 4),
        adapted_blocks=2,
        first_epochs=3,
        later_epochs=3,
        adapter_images=256,
        augment=False,
        max_drift=0.1,
        standardise=True,
        projection="auto",
        direct_features=True,
        balance_classes=True,
        radical_statistics="transferred",
    ),
    "paper": Config(),
}
_FIELDS = {setting.name: setting for setting in fields(Config)}


def new_config(file: PathLike | None, flags: Mapping[str, Any]) -> Config:
    values = _read_toml(file)
    preset = override(override(PRESETS["default"], values, file), flags).preset
    return override(override(PRESETS[preset], values, file), flags)


def stored_config(run: Path) -> Config:
    path = run / RUN_MANIFEST
    if not path.is_file():
        raise BicrclError(
            f"{run}: not a run, as it holds no {RUN_MANIFEST}; bicrcl-train makes one"
        )
    with manifest(path, RUN_FORMAT) as content:
        return override(Config(), content["config"], path)


def continued_config(run: Path, file: PathLike | None, flags: Mapping[str, Any]) -> Config:
    """The run's settings, with changes to those that its statistics do not depend on."""
    before = stored_config(run)
    config = with_changes(before, file, flags)
    changes = [
        f"{name} is {old!r}, not {getattr(config, name)!r}"
        for name, old in asdict(before).items()
        if _FIELDS[name].metadata.get("fixed") and getattr(config, name) != old
    ]
    if changes:
        raise BicrclError(f"{run}: these settings were fixed by its first task:{listing(changes)}")
    return config


def with_changes(config: Config, file: PathLike | None, flags: Mapping[str, Any]) -> Config:
    return override(override(config, _read_toml(file), file), flags)


def override(config: Config, values: Mapping[str, Any], source: object = None) -> Config:
    """Apply values, passing over None, and report all that is wrong with them at once."""
    changes: dict[str, Any] = {}
    problems = []
    # `epochs` is short for both kinds of epochs. It goes first, so that either can refine it.
    for key, value in sorted(values.items(), key=lambda item: item[0] != "epochs"):
        names = ["first_epochs", "later_epochs"] if key == "epochs" else [key]
        if names[0] not in _FIELDS:
            problems.append(f"unknown setting {key!r}; {suggestion(key, [*_FIELDS, 'epochs'])}")
        elif value is not None:
            try:
                changes |= dict.fromkeys(names, _convert(value, _FIELDS[names[0]]))
            except ValueError as expected:
                problems.append(f"{key} must be {expected}, not {value!r}")
    config = replace(config, **changes)
    if 0 not in (*config.read_class_token, *config.read_mean_token):
        problems.append("read_class_token or read_mean_token must hold 0, the last block")
    if problems:
        where = "" if source is None else f"{source}: "
        raise BicrclError(where + (problems[0] if len(problems) == 1 else listing(problems)))
    return config


def _convert(value: Any, setting: Any) -> Any:
    """The value in the setting's type, or a ValueError that says what was expected."""
    value = value.item() if isinstance(value, np.generic) else value
    kinds = get_args(setting.type) if get_origin(setting.type) not in (None, Literal, tuple) else ()
    expected = []
    for kind in kinds or (setting.type,):
        if kind in (int, float):
            low, high = setting.metadata["low"], setting.metadata["high"]
            if type(value) in (int, kind) and low <= value <= min(high, 1e18):
                return kind(value)
            limits = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
            expected.append(f"{'a whole number' if kind is int else 'a number'} {limits}")
        elif kind is str:
            if isinstance(value, str | Path) and value != "":
                if any(character < " " for character in str(value)):  # as in "C:\new"
                    raise ValueError(f"one line of text ({BACKSLASH})")
                return str(value)
            expected.append("text")
        elif kind is bool:
            if isinstance(value, bool):
                return value
            expected.append("true or false")
        elif get_origin(kind) is tuple:
            if isinstance(value, list | tuple) and all(type(n) is int and n >= 0 for n in value):
                return tuple(sorted(set(value)))
            expected.append("a list of whole numbers from 0")
        else:
            if value in get_args(kind):
                return value
            expected += map(repr, get_args(kind))
    raise ValueError(" or ".join(expected))


def _read_toml(file: PathLike | None) -> dict[str, Any]:
    if file is None:
        return {}
    text = read_text(Path(file), MAX_FILE_BYTES)
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        hints = [hint for signs, hint in HINTS.items() if set(signs) & set(text)]
        raise BicrclError("; ".join([f"{file}: not valid TOML: {error}", *hints])) from error
