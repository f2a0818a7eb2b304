"""What every command shares: options, logging, errors and tables."""

import atexit
import copy
import functools
import gc
import inspect
import io
import logging
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer.core import TyperCommand, TyperOption

from bicrcl import __version__
from bicrcl.errors import BicrclError, naming_missing_packages
from bicrcl.utils.formatting import for_terminal
from bicrcl.utils.hardware import Device, Precision, reuse_freed_memory

ModelArgument = Annotated[
    str, typer.Argument(metavar="MODEL", help="A run, a bundle, BUNDLE@VERSION or a server's URL.")
]
DATA = "Class folders (perhaps under train/ and test/), a table, Parquet, an .npz or slides."
DataArgument = Annotated[Path, typer.Argument(metavar="DATA", help=DATA)]
DeviceOption = Annotated[Device, typer.Option(help="Where to compute.")]
PrecisionOption = Annotated[
    Precision, typer.Option(help="For a run. auto: fp32 on a CPU, mixed on a GPU.")
]
BackboneOption = Annotated[
    str | None, typer.Option(metavar="NAME_OR_FOLDER", help="Where a run's backbone has moved to.")
]
Reading = dict[str, Any]  # keywords for `read_dataset`
TileMicronsOption = Annotated[
    float | None, typer.Option(metavar="112", help="A tile's side in microns. A run keeps it.")
]
MppOption = Annotated[
    float | None,
    typer.Option(metavar="0.25", help="The slides' microns a pixel, in place of their own."),
]
# One for each field of `ReadingOptions`.
READING_FLAGS = {
    "images": Annotated[
        Path | None, typer.Option(help="Where a table's images lie, if not beside it.")
    ],
    "image_column": Annotated[
        str | None, typer.Option(metavar="NAME", help="A table's column of images, if unclear.")
    ],
    "label_column": Annotated[
        str | None, typer.Option(metavar="NAME", help="A table's column of labels, if unclear.")
    ],
    "split_column": Annotated[
        str | None,
        typer.Option(
            metavar="NAME|folders|none",
            help="What divides a table into train and test, if unclear.",
        ),
    ],
    "class_level": Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Which level of folders is the classes, from 1."),
    ],
    "encoding": Annotated[
        str | None, typer.Option(metavar="NAME", help="A table's encoding, such as cp1250.")
    ],
    "frame": Annotated[
        str | None,
        typer.Option(metavar="N|all", help="Where a file has several: one frame, from 0, or all."),
    ],
    "masks": Annotated[
        Literal["skip", "keep"] | None,
        typer.Option(help="What to do with segmentation masks."),
    ],
    "literal_labels": Annotated[
        bool | None,
        typer.Option(
            "--literal-labels", help="Take each label as a class, even a list of findings."
        ),
    ],
    "tile_microns": TileMicronsOption,
    "mpp": MppOption,
    "outline_tiles": Annotated[
        int | None, typer.Option(min=1, metavar="N", help="The most tiles from one outline.")
    ],
}
BatchSizeOption = Annotated[int | None, typer.Option(min=1, help="Images per pass.")]
TestOption = Annotated[Path | None, typer.Option(metavar="DATA", help="Score on these images.")]
TaskSizesOption = Annotated[str | None, typer.Option(metavar="10,10,6", help="Classes per task.")]
PresetOption = Annotated[
    str | None, typer.Option(metavar="default|fast|paper", help="Base settings.")
]
ConfigOption = Annotated[Path | None, typer.Option(metavar="FILE.toml", help="Beats the preset.")]
DepthOption = Annotated[int | None, typer.Option(help="Keep the backbone's first N blocks.")]
ImageSizeOption = Annotated[int | None, typer.Option(metavar="PX", help="Side of the input.")]
EpochsOption = Annotated[int | None, typer.Option(help="For every task; 0 fits the heads only.")]
PositiveOption = Annotated[
    str | None, typer.Option(metavar="A,B", help="The classes for which a patient is referred.")
]
ThresholdOption = Annotated[
    float | None, typer.Option(metavar="P", help="Refer where their probabilities sum to this.")
]
AggregateOption = Annotated[
    str | None,
    typer.Option(
        metavar="mean|max|top-K",
        help="How a group's images are pooled. With --threshold: that was set on such groups.",
    ),
]
ForceOption = Annotated[
    bool, typer.Option("--force", help="Go live in spite of a refusal. The bundle records that.")
]
RestoreOption = Annotated[
    bool,
    typer.Option("--restore-withdrawn", help="Go live though it holds images since forgotten."),
]
SensitivityOption = Annotated[
    float | None, typer.Option(metavar="95", help="Set the threshold to refer this % of positives.")
]
MarginOption = Annotated[
    float | None, typer.Option(metavar="POINTS", help="The recall that a class may lose; else 5.")
]
AllowMissingOption = Annotated[
    bool, typer.Option("--allow-missing", help="Let the gate pass a class that has no image.")
]
NewRecallOption = Annotated[
    float | None, typer.Option(metavar="PERCENT", help="The recall that a new class must reach.")
]
ReportOption = Annotated[Path | None, typer.Option(metavar="FILE.html", help="Write a report.")]
ReceiptsOption = Annotated[
    Path | None,
    typer.Option(metavar="FILE.csv", help="Write a row for each image, to --forget it by later."),
]
SkipUnreadableOption = Annotated[
    bool, typer.Option("--skip-unreadable", help="Go on without the images that cannot be read.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def _show_version(asked: bool) -> None:
    if asked:
        print(f"bicrcl {__version__}")
        raise typer.Exit


VersionOption = Annotated[
    bool,
    typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version."),
]


class Command(TyperCommand):
    """It refuses two values for one option, where typer would keep the last in silence."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        # A first pass, in which every option collects all its values.
        twin = copy.copy(self)
        twin.params = [copy.copy(parameter) for parameter in self.params]
        single = [p for p in twin.params if isinstance(p, TyperOption) and not p.multiple]
        for option in single:
            option.multiple = True
        given = twin.make_parser(ctx).parse_args(list(args))[0]
        for option in single:
            if len(values := dict.fromkeys(given.get(str(option.name), ()))) > 1:
                flag = "/".join(option.opts + option.secondary_opts)
                ctx.fail(f"{flag} takes one value, but was given {' and '.join(map(repr, values))}")
        return super().parse_args(ctx, args)


class App(typer.Typer):
    def command(self, *arguments: Any, **options: Any) -> Any:
        return super().command(*arguments, **{"cls": Command, **options})


def new_app() -> typer.Typer:
    return App(
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + for_terminal(record.getMessage(), lines=True), file=sys.stderr)


def reporting(command: Callable[..., None]) -> Callable[..., None]:
    """Send the log to stderr, and turn a user's mistake into a message and an exit status."""

    @functools.wraps(command)
    def wrapper(**options: Any) -> None:
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        reuse_freed_memory()
        gc.set_threshold(100_000)  # else importing PyTorch, and tracing, set off sweep after sweep
        atexit.register(gc.freeze)  # and the last sweeps take seconds
        if isinstance(sys.stdout, io.TextIOWrapper):  # a file's name need not be valid text
            sys.stdout.reconfigure(errors="backslashreplace")
        log, handler = logging.getLogger("bicrcl"), _Messages()
        log.setLevel(logging.INFO)
        log.addHandler(handler)
        log.propagate = False  # some libraries give the root logger a handler
        try:
            with naming_missing_packages():
                command(**options)
        except BicrclError as error:
            print(f"error: {for_terminal(error, lines=True)}", file=sys.stderr)
            raise typer.Exit(error.exit_status) from None
        finally:
            log.removeHandler(handler)
            log.setLevel(logging.NOTSET)
            log.propagate = True

    return wrapper


def reads_data(command: Callable[..., None]) -> Callable[..., None]:
    """Offer the options for reading DATA in place of the parameter `reading`, which gets them."""

    @functools.wraps(command)
    def wrapper(**options: Any) -> None:
        given = {name: value for name in READING_FLAGS if (value := options.pop(name)) is not None}
        if given.get("frame", "").isdecimal():
            given["frame"] = int(given["frame"])
        command(reading=given, **options)

    signature, offered = inspect.signature(command), []
    for parameter in signature.parameters.values():
        if parameter.name == "reading":
            for name, kind in READING_FLAGS.items():
                offered.append(parameter.replace(name=name, annotation=kind, default=None))
        else:
            offered.append(parameter)
    wrapper.__signature__ = signature.replace(parameters=offered)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in offered}
    return wrapper


def split_names(text: str | None) -> list[str] | None:
    return None if text is None else [name.strip() for name in text.split(",")]


def split_numbers(text: str | None, flag: str, least: int = 1) -> list[int] | None:
    if text is None:
        return None
    parts = [part.strip() for part in text.split(",")]
    if not all(part.isdecimal() and int(part) >= least for part in parts):
        raise BicrclError(
            f"{flag} takes whole numbers from {least}, with commas between, not {text!r}"
        )
    return [int(part) for part in parts]
