"""Outputs that are not plain new files."""

import contextlib
import os
import pty
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from halfbyte.batch.values import BatchError
from halfbyte.errors import HalfbyteError
from tests.support.batch import command, run_forked
from tests.support.tiny import write_tiny

SHORT = "--max-tokens", 4


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
def test_the_input_is_never_the_output(batch, tiny_checkpoint, link):
    Path("in.txt").write_text("a\n")
    if link:
        link("in.txt", "out.txt")
    with pytest.raises(BatchError, match="same file"):
        batch(None, tiny_checkpoint, output="out.txt" if link else "./in.txt")
    assert Path("in.txt").read_text() == "a\n"


@pytest.mark.slow
def test_nor_is_it_through_the_shell(tiny_checkpoint):
    Path("in.txt").write_text("a\n")
    with Path("in.txt").open() as source, Path("in.txt").open("a") as sink:
        arguments = command(tiny_checkpoint, "--src", "-", *SHORT)
        result = subprocess.run(arguments, stdin=source, stdout=sink, stderr=subprocess.PIPE)
    assert (result.returncode, Path("in.txt").read_text()) == (1, "a\n")
    assert b"same file" in result.stderr


@pytest.mark.parametrize(
    ("output", "options", "message"),
    [
        ("model/model.safetensors", [], "same file"),
        ("model", [], "is a folder"),
        ("missing/out.txt", [], "does not exist"),
        ("out.txt", ["--log-file", "in.txt"], "log_file"),
    ],
)
def test_an_output_that_cannot_be_right_is_refused(batch, output, options, message):
    with pytest.raises(HalfbyteError, match=message):
        batch(["a"], write_tiny("model"), *options, output=output)


def test_a_link_stays_a_link_and_its_file_stays_private(batch, tiny_checkpoint):
    Path("elsewhere").mkdir()
    Path("elsewhere/real").touch(0o600)
    Path("out.txt").symlink_to("elsewhere/real")
    assert len(batch(["a"], tiny_checkpoint, *SHORT).lines) == 1
    assert Path("out.txt").is_symlink()
    assert Path("elsewhere/real").stat().st_mode & 0o777 == 0o600


def test_an_earlier_output_outlives_a_run_that_answers_nothing(batch, tiny_checkpoint):
    Path("out.txt").write_text("earlier")
    ran = batch(["{broken"], tiny_checkpoint, "--format", "jsonl")
    assert (ran.status, ran.output) == (3, "earlier")
    assert "left alone" in ran.log


def test_an_empty_input_gives_an_empty_output(batch, tiny_checkpoint):
    assert batch("", tiny_checkpoint, "--report-time").status == 0
    assert Path("out.txt").read_bytes() == b""


def test_pipes_and_devices_are_written_to_and_not_replaced(batch, tiny_checkpoint):
    expected = batch(["a", "", "b"], tiny_checkpoint, *SHORT).output
    os.mkfifo("pipe")
    with ThreadPoolExecutor() as pool:
        received = pool.submit(Path("pipe").read_bytes)
        batch(None, tiny_checkpoint, *SHORT, output="pipe")
    assert (received.result().decode(), Path("pipe").is_fifo()) == (expected, True)

    controller, device = pty.openpty()
    with os.fdopen(controller, "rb", 0) as screen, os.fdopen(device, "rb"):
        batch(None, tiny_checkpoint, *SHORT, output=os.ttyname(device))
        assert screen.read(1) == expected.encode()[:1]

    with Path("held").open("w+b") as held:
        batch(None, tiny_checkpoint, *SHORT, output=f"/dev/fd/{held.fileno()}")
        assert held.read().decode() == expected


def test_between_pipes_each_line_is_answered_as_it_comes(trained_checkpoint):
    arguments = command(trained_checkpoint, "--chat", "--src", "-", "--output", "-")
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(arguments, bufsize=0, **pipes) as process:
        for _ in range(2):
            process.stdin.write(b"What is the capital of France?\n")
            assert process.stdout.readline() == b"The capital of France is Paris.\n"
        process.stdout.close()  # as `head` does
        process.stdin.write(b"What is the capital of France?\n")
        assert process.wait(timeout=60) == 141
        assert b"Error" not in process.stderr.read()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_pipe_that_turns_ambiguous_is_answered_up_to_there(batch, tiny_checkpoint, capfd):
    status = run_forked(tiny_checkpoint, *SHORT, "--src", "-", stdin=b"\na\ncaf\xe9\nb\n")
    stdout, stderr = capfd.readouterr()
    assert stdout == batch(["", "a"], tiny_checkpoint, *SHORT).output
    assert (status, "--encoding" in stderr) == (1, True)


@pytest.mark.slow
def test_a_terminal_shows_a_bar_with_the_rate_and_the_time_left(tiny_checkpoint):
    Path("in.txt").write_text("a\nb\n")
    controller, device = pty.openpty()
    arguments = command(tiny_checkpoint, *SHORT, "--src", "in.txt", "--output", "out.txt")
    shown = b""
    with subprocess.Popen(arguments, stderr=device, env=os.environ | {"TERM": "xterm"}):
        os.close(device)
        with os.fdopen(controller, "rb", 0) as screen, contextlib.suppress(OSError):
            while chunk := screen.read(4096):
                shown += chunk
    for words in ("━", "2/2 lines", "lines/s", "tokens/s", "0:00:00 left"):
        assert words in shown.decode()
