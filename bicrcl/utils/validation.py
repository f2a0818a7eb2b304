"""Check arguments, options, settings and manifests with pydantic, and word what is wrong."""

import difflib
import functools
import inspect
import json
import os
import re
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Annotated, Any, Literal, ParamSpec, TypeVar, cast

import pydantic
from pydantic import AfterValidator, Field
from pydantic_core import core_schema

from bicrcl.errors import BicrclError, suggestion

P = ParamSpec("P")
T = TypeVar("T")
STRICT = pydantic.ConfigDict(strict=True, arbitrary_types_allowed=True)
# gs://bucket, which `Path` shortens to gs:/bucket; host:/folder; and Windows' drives and shares.
ADDRESS = re.compile(r"[^/\\]+:[/\\]|\\\\")


class Invalid(BicrclError):
    """Its arguments are the problems, one for each value. Most begin with the value's name."""

    def __str__(self) -> str:
        return "; ".join(self.args)


def expected(description: str) -> pydantic.GetPydanticSchema:
    """Annotates an argument's type with what a message calls it."""
    return pydantic.GetPydanticSchema(
        lambda kind, schema_of: core_schema.no_info_before_validator_function(
            _plain,
            core_schema.custom_error_schema(
                schema_of(kind), "expected", custom_error_message=description
            ),
        )
    )


def _plain(value: Any) -> Any:
    """Arrays, sets and generators become lists, and NumPy's numbers become Python's."""
    if hasattr(value, "tolist") and not hasattr(value, "keys"):
        return value.tolist()
    several = isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)
    return [*map(_plain, value)] if several else value


def option(
    text: str,
    metavar: str | None = None,
    default: Any = None,
    *,
    flag: str | None = None,
    repeated: bool = False,
) -> Any:
    """A field of `Options` that the commands offer too, with what `--help` says about it.

    It is the field's default, or it annotates a type that several models share. A `default` of
    `...` makes it required. `flag` replaces its name, and a `repeated` flag gives a list.
    """
    about: dict[str, Any] = {"metavar": metavar, "flag": flag, "repeated": repeated}
    return Field(default, description=text, json_schema_extra=about)


def local(given: T) -> T:
    """Refuse an address where a path belongs, or in a list of paths. Anything else passes."""
    for item in given if isinstance(given, list | tuple) else [given]:
        path = os.fsdecode(item) if isinstance(item, str | os.PathLike) else ""
        if ADDRESS.match(path) and not os.path.splitdrive(path)[0]:
            raise BicrclError(
                f"{path}: is an address, not a path on this machine; mount that storage and give "
                "its folder, or use a local copy"
            )
    return given


Location = Annotated[str | os.PathLike[str], expected("a path")]  # or a server's URL
PathLike = Annotated[Location, AfterValidator(local)]
Anything = Annotated[Any, AfterValidator(local)]  # such as a path, or images in memory
Text = Annotated[str, expected("a string")]
Flag = Annotated[bool | Literal[0, 1] | None, expected("True or False")]
Number = Annotated[float, expected("a number")]
BatchSize = Annotated[int, Field(ge=1), expected("a whole number, at least 1")]
Percent = Annotated[float, Field(ge=0, le=100), expected("a percentage, up to 100")]
Points = Annotated[float, Field(ge=0, allow_inf_nan=False), expected("a number of points from 0")]
Ordinal = Annotated[int, Field(ge=0), expected("a whole number from 0")]
Names = Annotated[str | Sequence[str | int], expected("a class's name or a list of names")]
Renames = Annotated[
    Mapping[Any, str | int] | str | Sequence[str],
    expected("{OLD: NEW} or a list of 'OLD=NEW'"),
]


def checked(function: Callable[P, T]) -> Callable[P, T]:
    """Hold a public function's arguments to their annotations: a wrong call is a BicrclError."""
    names = list(parameters := inspect.signature(function).parameters)
    for name, parameter in parameters.items():
        if parameter.annotation is Any and parameter.kind != parameter.VAR_KEYWORD:
            function.__annotations__[name] = Anything
    del function.__annotations__["return"]  # it may name a class that is imported late
    validating = functools.cache(lambda: pydantic.validate_call(config=STRICT)(function))

    @functools.wraps(function)
    def wrapper(*arguments: P.args, **options: P.kwargs) -> T:
        with _in_words(names):
            return validating()(*arguments, **options)

    return wrapper


class Options(pydantic.BaseModel):
    """The keywords of a function, and the flags of its command. A wrong one is a BicrclError.

    None stands for an option that is left out.
    """

    model_config = STRICT | pydantic.ConfigDict(extra="forbid", frozen=True, defer_build=True)

    def __init__(self, **options: Any) -> None:
        names = list(type(self).model_fields)
        given = {k: v for k, v in options.items() if v is not None or k not in names}
        with _in_words(names):
            super().__init__(**given)

    def given(self, part: type["Options"] | None = None) -> dict[str, Any]:
        """Those that the call did not leave out. With `part`, only those that it has too."""
        names = self.model_fields_set & (part or type(self)).model_fields.keys()
        return {name: value for name, value in self if name in names}


def validated(kind: type[T], values: Mapping[str, Any]) -> T:
    """A dataclass from what JSON or TOML held. "1" is no number there, and 1 is not true."""
    text = json.dumps(
        values, skipkeys=True, default=lambda v: v.tolist() if hasattr(v, "tolist") else str(v)
    )
    with _in_words([]):
        return _adapter(cast(Any, kind)).validate_json(text, strict=True)


_adapter = functools.cache(pydantic.TypeAdapter)


@contextmanager
def _in_words(names: list[str]) -> Iterator[None]:
    """`names` are the parameters, in their order."""
    try:
        yield
    except pydantic.ValidationError as error:
        found: dict[object, list[Any]] = {}
        for detail in error.errors():
            found.setdefault((*detail["loc"], "the text")[0], []).append(detail)
        raise Invalid(*(_problem(*item, names) for item in found.items())) from None


def _problem(place: object, details: list[Any], names: list[str]) -> str:
    """A union gives a detail for each of its members."""
    name, given = dict(enumerate(names)).get(cast(int, place), place), details[0]["input"]
    match details[0]["type"]:
        case "missing":
            return f"{name} is missing"
        case "missing_argument":
            return f"missing a required argument: {name!r}"
        case "extra_forbidden" | "unexpected_keyword_argument":
            return f"unknown option {name!r}; {suggestion(name, (n for n in names if n != 'self'))}"
        case "unexpected_positional_argument" | "multiple_argument_values":
            return f"{reprlib.repr(given)} is one argument too many"
    local(given)  # `expected` hides the errors of what it wraps
    kinds = dict.fromkeys(detail["msg"].removeprefix("Input should be ") for detail in details)
    wanted = " or ".join(kinds).replace("a valid boolean", "true or false")
    near = difflib.get_close_matches(str(given), wanted.split("'")[1::2], 1)
    hint = "".join(f"; did you mean {word!r}?" for word in near)
    return f"{name} must be {wanted}, not {reprlib.repr(given)}{hint}"
