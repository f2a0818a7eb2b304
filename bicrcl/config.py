"""Every setting, typed. A flag beats the TOML file, which beats the preset."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from bicrcl.errors import BicrclError, listing, suggestion
from bicrcl.utils.hardware import Precision
from bicrcl.utils.validation import Invalid, PathLike, option, validated

MAX_BATCH_SIZE = 64  # of a bundle: of its Triton configs and its TensorRT profiles
MODEL_NAME = r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}"  # a bundle's, in Triton
MAX_FILE_BYTES = 2**20
BACKSLASH = "write a path with \\ in it between 'single quotes'"
HINTS = {"\\": BACKSLASH, "“”‘’": "use straight quotes"}
LARGEST = 10**18  # a bound also keeps NaN and infinity out
Whole = Annotated[int, Field(ge=0, le=LARGEST)]
Count = Annotated[int, Field(ge=1, le=LARGEST)]
Real = Annotated[float, Field(ge=0, le=LARGEST)]
Positive = Annotated[float, Field(ge=1e-9, le=LARGEST)]
Centre = Annotated[float, Field(ge=-LARGEST, le=LARGEST)]
Share = Annotated[float, Field(ge=0, le=1)]
Side = Annotated[int, Field(ge=1, le=2048)]
DepthWord = Literal["all", "two-thirds", "half", "two-fifths", "third"]
SizeWord = Literal["auto", "smaller"]
Symmetry = Literal["auto", "all", "flips", "mirror", "none"]
DEPTH_SHARES = {"all": 1, "two-thirds": 2 / 3, "half": 1 / 2, "two-fifths": 2 / 5, "third": 1 / 3}
LARGEST_SIZES = {"auto": 224, "smaller": 176}  # px. A backbone keeps its own size if that is less
READS = ("read_class_token", "read_mean_token", "read_centre_token")


@dataclass(frozen=True)
class Config:
    """The defaults are the paper's preset. docs/training.md explains each setting.

    Each is a keyword of `bicrcl.train`, and one that has an `option` is a flag too.
    """

    preset: Annotated[Literal["default", "fast", "paper"], option("Base settings.")] = "paper"
    backbone: Annotated[str, option("A Hugging Face hub name or a folder.", "NAME_OR_FOLDER")] = (
        "google/vit-base-patch16-224"
    )
    multi_label: bool = False
    depth: Annotated[Count | DepthWord, option("Keep the backbone's first N blocks.", "N")] = "all"
    image_size: Annotated[Side | SizeWord, option("Side of the input.", "PX")] = "auto"
    resize: Literal["pillow", "simd", "auto"] = "pillow"
    reduce_large: bool = False
    window: tuple[Centre, Positive] | Literal["auto", "own"] = "auto"
    measuring_luts: bool = False
    tile_microns: Annotated[float, Field(ge=1, le=100_000)] | Literal["none"] = "none"
    read_class_token: tuple[Whole, ...] = (0,)
    read_mean_token: tuple[Whole, ...] = ()
    read_centre_token: tuple[Whole, ...] = ()
    mlp_share: tuple[Share, ...] = ()
    sharp_centre: tuple[Share, ...] = ()
    colour_detail: Share = 1.0

    adapter_width: Annotated[int, Field(ge=1, le=4096)] = 64
    adapted_blocks: Count | Literal["all"] = "all"
    first_epochs: Whole = 20
    later_epochs: Whole = 15
    adapter_images: Count | Literal["all"] = "all"
    augment: bool = True
    batch_size: Count = 48
    learning_rate: Positive = 0.01
    momentum: Annotated[float, Field(ge=0, le=0.9999)] = 0.9
    weight_decay: Real = 5e-4
    max_drift: Annotated[float, Field(ge=1e-6, le=LARGEST)] | Literal["none"] = "none"
    ema_decay: Annotated[float, Field(ge=0, le=1)] = 0.99

    standardise: bool = False
    projection: Annotated[int, Field(ge=1, le=32768)] | Literal["auto"] = 3840
    projection_weights: Literal["normal", "signs"] = "normal"
    direct_features: bool = False
    balance_classes: bool | Literal["means"] = False
    symmetry: Symmetry = "none"
    small_class: Whole = 128
    changed_views: Annotated[int, Field(ge=0, le=16)] = 0
    folds: Literal["rank", "hash"] = "hash"
    radical_statistics: Literal["own", "shared", "transferred"] = "own"
    compact_sums: bool = False
    ridge: Positive | Literal["auto"] = "auto"
    temperature: Annotated[float, Field(ge=1e-3, le=LARGEST)] = 0.1
    gate_deviations: Real = 0.5

    merge_megabytes: Whole = 1200
    seed: Annotated[int, Field(ge=0, le=2**32 - 1), option("1993 unless set.", "N")] = 1993
    precision: Precision = "auto"

    def __post_init__(self) -> None:
        for name in READS:
            object.__setattr__(self, name, tuple(sorted(set(getattr(self, name)))))

    @property
    def tile_side(self) -> float | None:
        """`tile_microns`, or None if the images' scale was never stated."""
        return None if self.tile_microns == "none" else self.tile_microns


# The stored statistics depend on these, so they cannot change after task 1.
FIXED = ["preset", "depth", "image_size", "resize", *READS, "mlp_share", "sharp_centre"]
FIXED += ["adapter_width", "adapted_blocks", "standardise", "projection", "direct_features"]
FIXED += ["balance_classes", "radical_statistics", "projection_weights", "compact_sums"]
FIXED += ["colour_detail", "reduce_large", "measuring_luts", "multi_label"]
FIXED += ["tile_microns", "window"]  # but a run that has not stated one may do so later, once
# The sums of a stored run may rest on these, and a study may try them.
NOT_FOR_NEW_RUNS = {
    "balance_classes": (True, 'use "means"'),
    "radical_statistics": ("shared", "`bicrcl-bench accuracy --study authors` tries it"),
}
# What a word such as "all" or "auto" comes to in these is known only once the backbone is loaded.
OPEN_ENDED = ("depth", "image_size", "projection")
DEFAULT = Config(
    preset="default",
    depth="half",
    image_size="smaller",
    resize="auto",
    reduce_large=True,
    read_class_token=(0, 2),
    read_mean_token=(1, 3),
    read_centre_token=(1,),
    mlp_share=(0.5,),
    colour_detail=0.2,
    adapted_blocks=1,
    first_epochs=3,
    later_epochs=3,
    adapter_images=256,
    augment=False,
    max_drift=0.1,
    standardise=True,
    projection="auto",
    projection_weights="signs",
    direct_features=True,
    balance_classes="means",
    symmetry="auto",
    changed_views=2,
    radical_statistics="transferred",
    compact_sums=True,
)
FAST = replace(
    DEFAULT,
    preset="fast",
    backbone="timm/vit_small_patch16_224.augreg_in21k",
    depth="third",
    read_class_token=(0, 1),
    read_mean_token=(1, 2),
    read_centre_token=(1, 2),
    projection=5120,
)
PRESETS = {"default": DEFAULT, "fast": FAST, "paper": Config()}


def per_block(shares: tuple[float, ...], block: int) -> float:
    """The last share holds for all later blocks too, and with none, everything is kept."""
    return shares[min(block, len(shares) - 1)] if shares else 1


def new_config(file: PathLike | None, flags: Mapping[str, Any]) -> Config:
    values = read_toml(file)
    preset = override(override(PRESETS["default"], values, file), flags).preset
    return override(override(PRESETS[preset], values, file), flags)


def check_for_a_new_run(config: Config) -> Config:
    for name, (value, instead) in NOT_FOR_NEW_RUNS.items():
        if getattr(config, name) == value:
            raise BicrclError(f"a new run cannot have {name} = {json.dumps(value)}; {instead}")
    return config


def override(config: Config, values: Mapping[str, Any], source: object = None) -> Config:
    """Apply values, passing over None, and report all that is wrong with them at once."""
    known = [*asdict(config), "epochs"]
    problems = [f"unknown setting {k!r}; {suggestion(k, known)}" for k in values if k not in known]
    given = {key: value for key, value in values.items() if key in known and value is not None}
    if "epochs" in given:  # short for both kinds, and either can refine it
        given = dict.fromkeys(["first_epochs", "later_epochs"], given.pop("epochs")) | given
    try:
        config = validated(Config, asdict(config) | given)
    except Invalid as error:
        problems += error.args
    if min(config.backbone, default="") < " ":  # as in "C:\new"
        problems.append(f"backbone must be one line of text ({BACKSLASH}), not {config.backbone!r}")
    if not any(0 in getattr(config, name) for name in READS):
        problems.append(f"one of {', '.join(READS)} must hold 0, the last block")
    if problems:
        where = "" if source is None else f"{source}: "
        raise BicrclError(where + (problems[0] if len(problems) == 1 else listing(problems)))
    return config


def read_toml(file: PathLike | None) -> dict[str, Any]:
    if file is None:
        return {}
    import tomllib  # these two are slow to import, and --help reads this module

    from bicrcl.utils.text import read_text

    text = read_text(Path(file), MAX_FILE_BYTES)
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        hints = [hint for signs, hint in HINTS.items() if set(signs) & set(text)]
        raise BicrclError("; ".join([f"{file}: not valid TOML: {error}", *hints])) from error
