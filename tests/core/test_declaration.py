import click
import numpy as np
import pytest

from ensemble_lib.cli.options import with_settings
from ensemble_lib.core.errors import InputError
from ensemble_lib.core.settings.fit_settings import FitSettings


def test_values_take_their_declared_type():
    settings = FitSettings(k="12", units="ALL", seed=np.int64(3), core_belief=1)
    assert (settings.k, settings.units, settings.seed, settings.core_belief) == (12, "all", 3, 1.0)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"k": 0}, "k must be an integer from 1 to 50,000 or 'auto', not 0."),
        ({"k": 2.5}, "not 2.5"),
        ({"k": True}, "not True"),
        ({"core_belief": "nan"}, "core_belief must be a number"),
        ({"method": "bcsef"}, "did you mean 'bcesf'?"),
    ],
)
def test_the_error_names_the_invalid_value(values, message):
    with pytest.raises(InputError) as raised:
        FitSettings(**values)
    assert message in str(raised.value)


def parse_command_line(name, *arguments):
    received = []

    def record_settings(settings, as_json):
        received.append(settings)

    record_settings.__name__ = name
    click.command(with_settings(record_settings)).main(
        list(map(str, arguments)), standalone_mode=False
    )
    return received[0]


def parse_fit_settings(*arguments):
    return FitSettings.from_mapping(parse_command_line("cluster", *arguments).explicit)


def test_a_flag_overrides_the_file_which_overrides_the_default(tmp_path):
    (config := tmp_path / "job.toml").write_text("k = 4\nseed = 9\nmax-k = 7")
    settings = parse_fit_settings("--config", config, "-k", 5)
    assert (settings.k, settings.seed, settings.max_k, settings.method) == (5, 9, 7, "auto")


@pytest.mark.parametrize(
    ("text", "cause"), [("sead = 1", "did you mean 'seed'"), ("k =", "line 1")]
)
def test_an_invalid_config_file_is_rejected(tmp_path, text, cause):
    (config := tmp_path / "job.toml").write_text(text + "\n")
    with pytest.raises(InputError, match=cause):
        parse_fit_settings("--config", config)


def test_the_method_flag_overrides_a_recipe_and_an_unsupported_recipe_is_rejected(tmp_path):
    (config := tmp_path / "job.toml").write_text('[recipe]\nconsensus = "lwea"')
    assert parse_command_line("cluster", "--config", config).recipe == {"consensus": "lwea"}
    assert parse_command_line("cluster", "--config", config, "--method", "twce").recipe is None
    with pytest.raises(InputError, match="no setting 'recipe'"):
        parse_command_line("consensus", "--config", config)


@pytest.mark.parametrize("quote", ["", '"'])
def test_a_key_with_dots_needs_no_quotes(tmp_path, quote):
    expected = {"spark.driver.memory": "8g", "spark.driver.cores": "2", "spark.ui.port": "4050"}
    lines = (f'{quote}{key}{quote} = "{value}"' for key, value in expected.items())
    (config := tmp_path / "job.toml").write_text("\n".join(["[conf]", *lines]))
    assert parse_command_line("evaluate", "--config", config).explicit["conf"] == expected
