"""What every command shares: its flags, its log and its exit status."""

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
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, cast, get_args, get_origin

import typer
from pydantic import create_model
from pydantic.fields import FieldInfo
from typer.core import TyperCommand, TyperOption

from bicrcl import __version__
from bicrcl.data.options import ReadingOptions
from bicrcl.errors import BicrclError, naming_missing_packages
from bicrcl.utils.formatting import for_terminal
from bicrcl.utils.hardware import reuse_freed_memory
from bicrcl.utils.validation import Invalid, Options, local

ModelArgument = Annotated[
    str, typer.Argument(metavar="MODEL", help="A run, a bundle, BUNDLE@VERSION or a server's URL.")
]
DATA = "Class folders (perhaps under train/ and test/), a table, Parquet, an .npz or slides."
DataArgument = Annotated[Path, typer.Argument(metavar="DATA", help=DATA)]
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
    """Make a function a command, `with_flags`.

    The log goes to stderr, and a user's mistake becomes a message and an exit status.
    """
    command = with_flags(command)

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


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Offer a flag for each `option` of each parameter that is a model of `Options`.

    The command gets the models, which hold only what was typed. A parameter may also be a single
    option. The flags for reading DATA come last, and models that share an option share its flag.
    """
    parameters = inspect.signature(command).parameters
    models = {name: model for name, p in parameters.items() if (model := _model_of(p))}
    offered = {"context": _parameter("context", typer.Context)}
    fields: dict[str, FieldInfo] = {}
    for name, parameter in parameters.items():
        if name in models:
            own = {k: field for k, field in models[name].model_fields.items() if field.description}
            offered |= {k: _flag(k, field) for k, field in own.items()}
            fields |= own
        else:
            offered[name] = parameter.replace(kind=parameter.KEYWORD_ONLY)
    for name in ReadingOptions.model_fields:
        if name in fields:
            offered[name] = offered.pop(name)
    offered["version"] = _parameter("version", VersionOption, False)

    @functools.wraps(command)
    def wrapper(context: Any, **values: Any) -> None:
        for value in values.values():  # text is checked where it becomes a path
            items = value if isinstance(value, list | tuple) else [value]
            local([item for item in items if isinstance(item, Path)])
        typed = [name for name in fields if context.get_parameter_source(name).name != "DEFAULT"]
        given = {name: _parsed(values[name], fields[name]) for name in typed}
        for name, model in models.items():
            try:
                made = model(**{k: v for k, v in given.items() if k in model.model_fields})
            except Invalid as error:
                problems = (problem.split(" ", 1) for problem in error.args)
                raise Invalid(*(f"{_name(k, fields[k])} {rest}" for k, rest in problems)) from None
            values[name] = made if model is parameters[name].annotation else getattr(made, name)
        command(**{name: values[name] for name in parameters})

    wrapper.__signature__ = inspect.Signature([*offered.values()])  # type: ignore[attr-defined]
    wrapper.__annotations__ = {name: parameter.annotation for name, parameter in offered.items()}
    return wrapper


def _model_of(parameter: inspect.Parameter) -> type[Options] | None:
    """A single option gets a model of its own. None is for a parameter that is typer's."""
    kind = parameter.annotation
    if any(isinstance(note, FieldInfo) for note in getattr(kind, "__metadata__", ())):
        field: Any = {parameter.name: (kind, parameter.default)}
        return create_model(parameter.name, __base__=Options, **field)
    return kind if isinstance(kind, type(Options)) else None


def _flag(name: str, field: FieldInfo) -> inspect.Parameter:
    """Typer reads numbers, paths and choices. The rest stays text, for the model to judge."""
    about, members = cast(Any, field.json_schema_extra), _members(field.annotation)
    kind: Any = str
    if about["repeated"]:
        kind = list[str]
    elif bool in members:
        kind = bool
    elif len(members) == 1 and (
        members[0] in (int, float, Path) or get_origin(members[0]) is Literal
    ):
        kind = members[0]
    flag = typer.Option(_name(name, field), metavar=about["metavar"], help=field.description)
    default = inspect.Parameter.empty if field.is_required() else field.default
    return _parameter(name, Annotated[kind | None, flag], default)


def _parsed(value: Any, field: FieldInfo) -> Any:
    """Commas part a list, and digits are a number unless the option also takes any text."""

    def item(text: str, kind: Any) -> int | str:
        members = _members(kind)
        return int(text) if int in members and str not in members and text.isdecimal() else text

    if not isinstance(value, str):
        return value
    if get_origin(first := _members(field.annotation)[0]) is list:
        return [item(part.strip(), *get_args(first)) for part in value.split(",")]
    return item(value, field.annotation)


def _members(kind: Any) -> list[Any]:
    """The types that a union allows, without None and without their annotations."""
    if get_origin(kind) is Annotated:
        return _members(get_args(kind)[0])
    if get_origin(kind) in (Union, UnionType):
        return [member for part in get_args(kind) for member in _members(part)]
    return [] if kind is NoneType else [kind]


def _name(name: str, field: FieldInfo) -> str:
    return cast(Any, field.json_schema_extra)["flag"] or f"--{name.replace('_', '-')}"


def _parameter(name: str, kind: Any, default: Any = inspect.Parameter.empty) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=kind)
