import json
from dataclasses import asdict, fields

import pytest
from hypothesis import given
from hypothesis import strategies as st

import bicrcl
from bicrcl import BicrclError
from bicrcl.config import PRESETS, Config, new_config, override
from bicrcl.run.manifest import continued_config
from support import ROOT


def toml(tmp_path, text, encoding="utf-8"):
    (tmp_path / "c.toml").write_text(text, encoding)
    return tmp_path / "c.toml"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_flag_beats_the_file_which_beats_the_preset(tmp_path, encoding):
    file = toml(tmp_path, 'preset = "paper"\nfirst_epochs = 7\nepochs = 3\nseed = 1', encoding)
    config = new_config(file, {"seed": 2, "depth": None})
    assert config == Config(first_epochs=7, later_epochs=3, seed=2)
    assert new_config(file, {"epochs": 0}).first_epochs == 0
    assert new_config(file, {"preset": "default"}).standardise


def test_all_mistakes_are_reported_with_the_file(tmp_path):
    with pytest.raises(BicrclError) as error:
        new_config(toml(tmp_path, 'lerning_rate = 1\ndepth = 0\naugment = "no"\nridge = nan'), {})
    for part in (
        "c.toml",
        "did you mean 'learning_rate'",
        "depth must",
        "true or false",
        "ridge must",
    ):
        assert part in str(error.value)


def test_bad_files_and_presets(tmp_path):
    with pytest.raises(BicrclError, match=r"c\.toml: not valid TOML"):
        new_config(toml(tmp_path, "seed ="), {})
    with pytest.raises(BicrclError, match="No such file"):
        new_config(tmp_path / "absent.toml", {})
    with pytest.raises(BicrclError, match="'fast' or 'paper'"):
        new_config(None, {"preset": "papr"})


def test_from_keeps_what_the_statistics_depend_on(paper_run):
    config = continued_config(paper_run, None, {"epochs": 9, "depth": 3, "preset": "paper"})
    assert (config.later_epochs, config.learning_rate) == (9, 0.05)
    with pytest.raises(BicrclError, match="depth is 3, not 2"):
        continued_config(paper_run, None, {"depth": 2})


scalars = st.booleans() | st.integers() | st.floats() | st.text() | st.sampled_from(["all", "auto"])


@given(st.dictionaries(st.sampled_from([*asdict(Config()), "epochs"]), scalars | st.lists(scalars)))
def test_any_values_are_refused_or_survive_storage(values):
    for key, value in values.items():
        try:
            config = override(PRESETS["default"], {key: value})
        except BicrclError as error:
            assert key in str(error)
        else:
            assert (
                override(Config(), json.loads(json.dumps(asdict(config), allow_nan=False)))
                == config
            )


def test_every_setting_is_documented():
    page = (ROOT / "docs" / "training.md").read_text()
    assert [f.name for f in fields(Config) if f"`{f.name}`" not in page] == []


@pytest.mark.parametrize("depth", ["two-thirds", pytest.param("all", marks=pytest.mark.slow)])
def test_a_run_accepts_the_config_that_trained_it(backbone, data, tmp_path, depth):
    words = {"depth": depth, "image_size": "auto", "projection": "auto", "resize": "auto"}
    file = toml(tmp_path, "epochs = 0\n" + "".join(f'{k} = "{v}"\n' for k, v in words.items()))
    first = bicrcl.train(data, tmp_path / "a", config=file, backbone=backbone)
    bicrcl.train(data, tmp_path / "a", config=file, resume=True)
    assert bicrcl.train(data, from_run=tmp_path / "a", config=file).config == first.config


def test_a_word_is_a_change_only_if_it_comes_to_another_value(paper_run, data):
    same = continued_config(paper_run, None, {"adapted_blocks": 3, "resize": "auto"})
    assert (same.adapted_blocks, same.resize) == ("all", "pillow")
    with pytest.raises(BicrclError, match=r"depth is 3, not 2\s+projection is 96, not 160"):
        bicrcl.train(data, from_run=paper_run, depth="two-thirds", projection="auto")


@pytest.mark.parametrize("setting", [{"balance_classes": True}, {"radical_statistics": "shared"}])
def test_a_new_run_cannot_have_what_only_stored_runs_and_studies_need(setting):
    with pytest.raises(BicrclError, match=f"a new run cannot have {next(iter(setting))}"):
        bicrcl.train("unread", **setting)
