"""The errors that a user can act on. Anything else that is raised is a bug."""

import difflib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from bicrcl.utils.formatting import for_terminal

FOR_TRAINING = {"torch", "timm", "huggingface_hub", "yaml", "matplotlib"}
FOR_TRAINING |= {"onnx", "onnx_ir", "onnxscript", "cryptography"}


class BicrclError(Exception):
    """The call or its input is wrong. The message names the file and the cause."""

    exit_status = 2


class CheckFailed(BicrclError):
    """The input was fine, but the result did not pass a check."""

    exit_status = 1


class Diverged(BicrclError):
    """Training gave NaN, and would again."""

    def __init__(self, symptom: str) -> None:
        super().__init__(
            f'training diverged: {symptom}; lower learning_rate, or set precision = "fp32"'
        )


def suggestion(word: object, choices: Iterable[str]) -> str:
    """The end of a message about an unknown word: the nearest choice, or all of them."""
    choices = list(choices)
    nearest = difflib.get_close_matches(str(word), choices, n=1)
    return f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(choices)}"


def listing(lines: Sequence[str], limit: int = 20) -> str:
    """Several problems as indented lines, to follow a message's first line."""
    more = [f"... and {len(lines) - limit} more"] if len(lines) > limit else []
    return "".join(f"\n  {for_terminal(line)}" for line in [*lines[:limit], *more])


@contextmanager
def naming_missing_packages() -> Iterator[None]:
    """An install for predicting and serving alone lacks these on purpose."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (package := str(error.name).partition(".")[0]) not in FOR_TRAINING:
            raise
        raise BicrclError(
            f"this needs {package}, which is not installed; `pip install .` in a clone adds it"
        ) from error
