import json

import pytest

from halfbyte.cli.main import run


@pytest.fixture
def perplexity(capsys):
    """`perplexity(model, file, *flags)` -> the command's JSON."""

    def measure(model, text, *flags):
        capsys.readouterr()
        arguments = [model, "--text", text, "--json", "--threads", 1, *flags]
        assert run(["perplexity", *map(str, arguments)]) == 0
        return json.loads(capsys.readouterr().out)

    return measure


@pytest.fixture
def quantize(tmp_path):
    """`quantize(model, *flags)` -> the folder that the command wrote."""

    def write(model, *flags, output="out"):
        arguments = [model, "--output", tmp_path / output, "--threads", 1, *flags]
        assert run(["quantize", *map(str, arguments)]) == 0
        return tmp_path / output

    return write
