import click
import pytest
from click.testing import CliRunner

from featstore_cli.commands import main

OPTIONS = {
    f"{name} {option.opts[0]}": option
    for name, command in main.commands.items()
    for option in command.params
    if isinstance(option, click.Option)
}
TRAIN = ["train", "s", "--labels", "l.csv", "--out", "m"]


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Gives the result, and the options that reached the command, which does nothing."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, toml=None):
        reached = {}
        monkeypatch.setattr(main.commands[arguments[0]], "callback", reached.update)
        if toml:
            (tmp_path / "lab.toml").write_text(f"[{arguments[0]}]\n{toml}")
            arguments += ("--config", "lab.toml")
        return CliRunner().invoke(main, arguments, catch_exceptions=False), reached

    return run


def test_every_option_that_takes_one_value_refuses_a_second(run):
    for typed, option in OPTIONS.items():
        command, name = typed.split()
        twice = [name, name] if option.is_flag else [name, "1", f"{name}=2"]
        result, reached = run(command, *twice)
        assert (f"{name} is given 2 times" in result.stderr) != option.multiple, typed
        assert option.multiple or (result.exit_code == 2 and not reached), typed


def test_an_option_that_is_meant_to_repeat_keeps_every_value(run):
    _, reached = run(*TRAIN, "--target", "--target", "--ignore-label", "a", "--ignore-label", "b")
    assert (reached["target"], reached["ignore_label"]) == (("--target",), ("a", "b"))


def test_a_typed_value_replaces_that_of_the_file_and_lists_stay_lists(run):
    toml = 'target = "a"\nscales = [5, 10]\nignore_label = ["x,y", "z"]\npositive = ["p"]'
    _, reached = run(*TRAIN, "--target", "b", toml=toml)
    found = [reached[name] for name in ("target", "scales", "ignore_label", "positive")]
    assert found == [("b",), "5,10", ("x,y", "z"), ("p",)]


@pytest.mark.parametrize(
    ("toml", "message"),
    [
        ('time = ["a", "b"]', "time is a list of 2 values"),
        ('folds_from = ["a.csv", "b.csv"]', "folds_from is a list of 2 values"),
        ("region = []", "region is a list of 0 values"),
        ('target.name = "a"', "target holds a table"),
        ('ignore_label = [["a"]]', "nested list"),
        ('split_by = "site"\nsplit-by = "slide"', "split_by and split-by are one option"),
    ],
)
def test_several_values_for_one_option_in_a_file_are_refused(run, toml, message):
    result, reached = run(*TRAIN, toml=toml)
    assert result.exit_code == 2 and message in result.stderr and not reached


def test_control_characters_in_an_error_are_shown_and_not_obeyed(tmp_path):
    refused = CliRunner().invoke(main, ["info", str(tmp_path / "ö\rb\x1b[2J")])
    assert "ö\\rb\\x1b[2J" in refused.stderr
