"""A library's error becomes one that names the file at fault."""

from collections.abc import Iterator
from contextlib import contextmanager

from bicrcl.errors import BicrclError


@contextmanager
def blaming(what: object, *kinds: type[Exception], advice: str = "") -> Iterator[None]:
    """An error of these `kinds`, or else an `OSError`, is raised as "WHAT: CAUSE; ADVICE".

    A `BicrclError` has been worded already, so it passes unless `kinds` names it.
    """
    try:
        yield
    except kinds or OSError as error:  # noqa: B030
        if isinstance(error, BicrclError) and BicrclError not in kinds:
            raise
        cause = getattr(error, "strerror", None) or error
        raise BicrclError(f"{what}: {cause}" + f"; {advice}" * bool(advice)) from error
