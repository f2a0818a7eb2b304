import re
from typing import Annotated

import pytest
from pydantic import Field
from typer import Option
from typer.testing import CliRunner

from bicrcl.cli.common import App, new_app, reporting
from bicrcl.data.options import FrameOption, ReadingOptions
from bicrcl.errors import BicrclError
from bicrcl.runtime.options import DeviceOption
from bicrcl.utils.validation import Flag, Names, Options, option


@pytest.mark.parametrize(
    ("words", "status", "said"),
    [
        ("--size 1 --size=2", 2, "--size takes one value, but was given '1' and '2'"),
        ("--fast --no-fast", 2, "--fast/--no-fast takes one value"),
        ("--size 1 --size 1 --fast --fast", 0, "1 True None"),
        ("--name --size --name b --size 2", 0, "2 False ['--size', 'b']"),
    ],
)
def test_an_option_takes_one_value_unless_it_is_a_list(words, status, said):
    app = App(rich_markup_mode=None)

    @app.command()
    def main(size: int = 0, fast: bool = False, name: Annotated[list[str] | None, Option()] = None):
        print(size, fast, name)

    done = CliRunner().invoke(app, words.split())
    assert done.exit_code == status and said in done.output


class Shape(Options):
    sides: Annotated[int, Field(ge=3)] = option("How many.", "N", 4)
    lengths: list[int] | None = option("Of the sides.", "1,2")
    names: list[str | int] | None = option("Of the corners.", "A,B")
    colours: Names | None = option("To fill it with.", "NAME", flag="--fill", repeated=True)
    closed: Flag = option("Join its ends.")
    frame: FrameOption = None
    secret: int = 0


def draw(words):
    app = new_app()

    @app.command()
    @reporting
    def main(shape: Shape, device: DeviceOption = "auto", json: bool = False):
        print(shape.given(), shape.sides, device)

    return CliRunner().invoke(app, words.split())


@pytest.mark.parametrize(
    ("words", "status", "said"),
    [
        ("", 0, "{} 4 auto"),
        ("--sides 4 --device cpu", 0, "{'sides': 4} 4 cpu"),  # typed, though it is the default
        ("--lengths 1,20 --names 01,b", 0, "{'lengths': [1, 20], 'names': ['01', 'b']}"),
        ("--fill a,b --fill c --closed", 0, "{'colours': ['a,b', 'c'], 'closed': True}"),
        ("--frame 0", 0, "{'frame': 0}"),
        ("--frame all", 0, "{'frame': 'all'}"),
        ("--frame -1", 2, "error: --frame must be a whole number from 0"),
        ("--sides 2 --lengths 1,x", 2, "equal to 3, not 2; --lengths must be"),
        ("--device gpu", 2, "'gpu' is not one of"),
        ("--secret 1", 2, "No such option"),
    ],
)
def test_a_command_gets_a_model_of_what_was_typed(words, status, said):
    done = draw(words)
    assert done.exit_code == status and said in done.output


def test_help_has_each_option_with_those_for_reading_last():
    shown = draw("--help").output
    assert re.search(r"--sides N +How many\. +\[default: 4\]", shown)
    flags = "sides lengths names fill closed device json frame version"
    assert re.findall(r"(?m)^  --(\w+)", shown) == flags.split()


def test_none_leaves_an_option_out_but_does_not_hide_a_wrong_name():
    shape = Shape(sides=None, closed=False, frame=1)
    assert (shape.sides, shape.given()) == (4, {"closed": False, "frame": 1})
    assert shape.given(ReadingOptions) == {"frame": 1}
    with pytest.raises(BicrclError, match="unknown option 'side'; did you mean 'sides'"):
        Shape(side=None)
