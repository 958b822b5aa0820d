"""What all commands have in common: --help, exit statuses, and options that are declared once."""

import importlib
import inspect
import re
import shlex
import subprocess
import sys
from dataclasses import fields
from typing import get_args

import pytest

from halfbyte import LLM, Sampling, options
from halfbyte.backends.protocol import CacheType, Precision
from halfbyte.cli.flags import Flag, UsageError, flag_for
from halfbyte.cli.main import COMMANDS
from halfbyte.images.policy import MediaPolicy
from tests.support.server import HALFBYTE, PATIENCE, environment

WITH_A_MODEL = [name for name in COMMANDS if name not in ("list", "rm")]


def declaration(name):
    return importlib.import_module(f"halfbyte.cli.{name}").COMMAND


def help_of(name, capsys):
    with pytest.raises(SystemExit) as end:
        declaration(name).read(["--no-such-flag", "--help"])
    assert end.value.code == 0
    return capsys.readouterr().out


def run(*arguments):
    return subprocess.run(
        [*HALFBYTE, *arguments], capture_output=True, text=True, env=environment(), timeout=PATIENCE
    )


def test_llm_takes_the_declared_options_with_their_defaults():
    declared = {
        flag_for(name): option.default for name, option in options.ENGINE.items() if name != "model"
    }
    declared |= {each.flags: None for each in options.MEDIA.values() if not each.server_only}
    _, *parameters = inspect.signature(LLM).parameters.values()
    assert {flag_for(each.name): each.default for each in parameters} == declared
    for each in parameters:
        assert re.search(rf"^ +{each.name}: ", LLM.__doc__, re.MULTILINE)


@pytest.mark.parametrize(
    ("table", "owner"), [(options.SAMPLING, Sampling), (options.MEDIA, MediaPolicy)]
)
def test_options_are_fields_of_the_class_that_checks_them(table, owner):
    assert table.keys() <= {field.name for field in fields(owner)}


@pytest.mark.parametrize(
    ("name", "choices"),
    [
        ("precision", get_args(Precision)),
        ("kv_cache_dtype", get_args(CacheType)),
    ],
)
def test_an_options_choices_are_those_that_the_back_ends_have(name, choices):
    assert options.SETTINGS[name].type.metavar == "|".join(choices)


@pytest.mark.parametrize("name", WITH_A_MODEL)
def test_help_has_an_example_that_parses_and_every_flag_that_is_honoured(name, capsys):
    shown, command = help_of(name, capsys), declaration(name)
    assert shown.startswith(f"usage: halfbyte {name} MODEL")
    example = re.search(rf"^  halfbyte {name} (.*)", shown, re.MULTILINE)[1]
    assert command.read(shlex.split(example))["model"]
    honoured = {flag for flag, use in command.names.items() if isinstance(use.row, Flag)}
    assert honoured - set(re.findall(r"[\w-]+(?:\.[a-z-]+)?", shown)) == set()


def test_the_help_of_serve_leads_with_ten_options(capsys):
    first = help_of("serve", capsys).partition("Most used:")[2].partition("\n\n")[0]
    assert len(re.findall("^  --", first, re.MULTILINE)) == 10


@pytest.mark.parametrize("name", WITH_A_MODEL)
@pytest.mark.parametrize("line", ["", "M --thraeds 1", "M --threads", "M --threads x", "M P Q"])
def test_every_command_refuses_a_line_that_cannot_be_parsed(name, line):
    prompt = ["P"] if name == "generate" and line else []
    words = line.split()
    with pytest.raises(UsageError):
        declaration(name).read([*words[:1], *prompt, *words[1:]])


@pytest.mark.parametrize("stop", ["--END--", "-h", "--raw", "--", "-1"])
def test_a_value_may_look_like_a_flag(stop):
    values = declaration("generate").read(["M", "Hi", "--stop", stop])
    assert (list(values["stop"]), values.get("raw")) == ([stop], None)


def test_a_prompt_after_a_switch_may_be_the_word_true():
    assert declaration("generate").read(["M", "--raw", "true"])["prompt"] == "true"


def test_a_prompt_may_look_like_a_flag_after_two_dashes():
    values = declaration("generate").read(["M", "--raw", "--", "--help"])
    assert values == {"model": "M", "raw": True, "prompt": "--help"}


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("serve M --prot 1", 2, "did you mean --port"),
        ("batch M -beam_size", 2, "--beam-size"),
        ("generate ./no/such/folder a", 1, "no/such/folder"),
    ],
)
def test_a_mistake_is_one_line_and_an_exit_status(line, status, message):
    ended = run(*line.split())
    assert (ended.returncode, ended.stdout) == (status, "")
    (sentence,) = ended.stderr.splitlines()
    assert message in sentence


def test_a_missing_or_unknown_command_exits_with_2():
    assert (run().returncode, run("srve").returncode) == (2, 2)


def test_no_command_imports_anything_slow_before_it_has_read_its_arguments():
    modules = ", ".join(f"halfbyte.cli.{name}" for name in COMMANDS)
    code = f"import sys, {modules}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"numpy", "pydantic", "yaml", "rich", "huggingface_hub"} & set(loaded)
