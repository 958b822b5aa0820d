import json
from pathlib import Path
from typing import NamedTuple

import pytest

from halfbyte.cli.batch import batch as run_command


class Ran(NamedTuple):
    status: int
    output: str
    stdout: str
    log: str

    @property
    def lines(self):
        return self.output.split("\n")[:-1]

    @property
    def records(self):
        return [json.loads(line) for line in self.output.splitlines() if line]


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    (tmp_path / "run").mkdir()
    monkeypatch.chdir(tmp_path / "run")


@pytest.fixture(autouse=True)
def _with_steady_memory(set_free_memory):
    set_free_memory(4 << 30)


@pytest.fixture
def batch(capfd):
    """`batch(content, *arguments)` runs the command in this process, from `src` to `output`.

    The content is bytes, text, a list of lines or of objects, or None to leave the file as it is.
    """

    def run(content, *arguments, src="in.txt", output="out.txt"):
        if isinstance(content, list):
            content = "".join((c if isinstance(c, str) else json.dumps(c)) + "\n" for c in content)
        if content is not None:
            Path(src).write_bytes(content if isinstance(content, bytes) else content.encode())
        capfd.readouterr()
        files = ["--src", src] + (["--output", output] if output else [])
        status = run_command([*map(str, arguments), *files, "--threads", "1"])
        written = Path(output).read_bytes().decode() if output and Path(output).is_file() else ""
        return Ran(status, written, *capfd.readouterr())

    return run
