"""Runs that are killed, run out of room, or are not the run that they were."""

import errno
import itertools
import json
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

from halfbyte.batch.journal import Journal
from halfbyte.batch.values import BatchError
from halfbyte.errors import EngineError
from halfbyte.runtime.runner import Runner
from tests.support.batch import command, run_forked
from tests.support.matrix import exhaustive
from tests.support.tiny import write_tiny

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")

PROMPTS = [f"prompt {number} " * (number % 5) for number in range(24)] + ["word " * 3000, "last"]
FILES = "--src", "in.txt", "--output", "out.txt"
SAVED, OUTPUT = Path("out.txt.halfbyte-resume"), Path("out.txt")
BESIDE = Path("out.partial.txt")  # one of the prompts fails, so an earlier output stays
OPTIONS = "--max-tokens", 6, "--max-num-seqs", 4, "--with-score"

KILL_IN_AN_ANSWER = """
import os
write, left = os.write, 12
def torn(descriptor, data):
    global left
    if not (left := left - 1):
        write(descriptor, data[:20])
        os.kill(os.getpid(), signal.SIGKILL)
    return write(descriptor, data)
os.write = torn
"""
KILL_AT = "import os, {0}; {0}.{1} = lambda *_: os.kill(os.getpid(), signal.SIGKILL)"


def saved_answers():
    lines = SAVED.read_bytes().split(b"\n")[1:-1] if SAVED.exists() else []
    return [json.loads(line[9:]) for line in lines]


def summary(log):
    return [line.partition("] ")[2] for line in log.splitlines() if "PRED" in line]


@pytest.fixture
def interrupt(batch, monkeypatch):
    """Like `batch`, but Ctrl-C comes after ten answers."""

    def run(*arguments):
        add, count = Journal.add, itertools.count()

        def add_some(journal, answer):
            if next(count) == 10:
                raise KeyboardInterrupt
            add(journal, answer)

        with monkeypatch.context() as patch:
            patch.setattr(Journal, "add", add_some)
            with pytest.raises(KeyboardInterrupt):
                batch(*arguments)

    return run


@pytest.mark.parametrize(
    ("prelude", "options"),
    [
        (KILL_IN_AN_ANSWER, ["--seed", 7]),
        (KILL_IN_AN_ANSWER, ["--n-best", 2]),
        (KILL_AT.format("pathlib", "Path.replace"), []),
        (KILL_AT.format("halfbyte.batch.journal", "Journal.remove"), []),
    ],
    ids=["sampling", "searching", "before the output appears", "after it appears"],
)
def test_a_killed_run_ends_as_an_unbroken_one(batch, tiny_checkpoint, prelude, options):
    arguments = tiny_checkpoint, *OPTIONS, *options
    unbroken = batch(PROMPTS, *arguments, output="unbroken.txt")
    OUTPUT.write_text("earlier")
    assert run_forked(*arguments, *FILES, prelude=prelude) == -signal.SIGKILL
    if BESIDE.exists():
        assert BESIDE.read_bytes().decode() == unbroken.output
        BESIDE.unlink()
    done = len(saved_answers())
    assert done >= 10

    resumed = batch(None, *arguments)
    assert (resumed.status, resumed.output) == (3, "earlier")
    assert BESIDE.read_bytes().decode() == unbroken.output
    assert f"Resuming: {done} of {len(PROMPTS)} lines" in resumed.log
    assert "Line 25: " in resumed.log
    assert summary(resumed.log) == summary(unbroken.log)
    assert set(Path().iterdir()) == {Path("in.txt"), OUTPUT, BESIDE, Path("unbroken.txt")}


@pytest.mark.slow
def test_signals_from_outside_at_any_moment_change_nothing(batch, tiny_checkpoint):
    arguments = tiny_checkpoint, "--seed", 1, "--max-tokens", 20, "--max-num-seqs", 8
    unbroken = batch([f"prompt {n}" for n in range(2000)], *arguments, output="unbroken.txt")
    for number in (signal.SIGKILL, signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL):
        before = len(saved_answers())
        with subprocess.Popen(command(*arguments, *FILES), stderr=subprocess.PIPE) as process:
            while len(saved_answers()) < before + 30 and process.poll() is None:
                time.sleep(0.005)
            process.send_signal(number)
            assert b"Traceback" not in process.communicate()[1]
        assert not OUTPUT.exists() or OUTPUT.read_bytes().decode() == unbroken.output
    assert batch(None, *arguments).output == unbroken.output


def test_a_run_without_a_seed_keeps_the_answers_that_it_has(batch, interrupt, tiny_checkpoint):
    arguments = tiny_checkpoint, *OPTIONS, "--temperature", 1
    interrupt(PROMPTS, *arguments)
    kept = saved_answers()
    lines = batch(None, *arguments).lines
    assert len(lines) == len(PROMPTS)
    assert [lines[each["line"] - 1] + "\n" for each in kept] == [each["output"] for each in kept]


def test_a_run_from_a_pipe_resumes_too(batch, tiny_checkpoint, capfd):
    unbroken = batch(PROMPTS, tiny_checkpoint, *OPTIONS, output="unbroken.txt")
    arguments = tiny_checkpoint, *OPTIONS, "--src", "-", "--output", "out.txt"
    piped = Path("in.txt").read_bytes()
    run_forked(*arguments, prelude=KILL_IN_AN_ANSWER, stdin=piped)
    run_forked(*arguments, stdin=piped)
    assert "Resuming: 10 of" in capfd.readouterr().err
    assert OUTPUT.read_bytes().decode() == unbroken.output


@pytest.mark.slow
def test_a_second_run_on_one_output_is_refused(batch, tiny_checkpoint):
    announce = (
        "import fcntl; lock = fcntl.flock; fcntl.flock = lambda *a: (lock(*a), print(flush=1))"
    )
    first = command(tiny_checkpoint, *OPTIONS, "--src", "-", "--output", OUTPUT, prelude=announce)
    with subprocess.Popen(first, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()  # it now waits for its input
        with pytest.raises(BatchError, match="Another run is writing"):
            batch(["a"], tiny_checkpoint, *OPTIONS, "--restart-if-changed")
        process.communicate(b"a\n")
    assert (process.returncode, OUTPUT.read_bytes().count(b"\n")) == (0, 1)


def edit_input(model):
    Path("in.txt").write_text(Path("in.txt").read_text().replace("last", "lost"))


def edit_weight(model):
    with (model / "model.safetensors").open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(bytes([file.peek()[0] ^ 1]))


def edit_config(model):
    config = model / "config.json"
    config.write_text(config.read_text().replace("10000.0", "20000.0"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (edit_input, "the input has changed"),
        (edit_weight, "the model's files have changed"),
        exhaustive(edit_config, "the model's files have changed"),
        (["--max-tokens", 5], "max_tokens was 6 and is now 5"),
        exhaustive(["--seed", 1], "seed was unset and is now 1"),
        exhaustive(["--chat"], "chat was false and is now true"),
        (["--chat-template", "{{ messages[0].content }}"], "the chat template has changed"),
        (["--precision", "exact"], 'precision was "fast"'),
        exhaustive(["--quantize", "int8"], "quantize was unset"),
        exhaustive(["--kv-cache-dtype", "int8"], "kv_cache_dtype was"),
        (["--kv-cache-memory", "200KiB"], "the cache has shrunk"),
    ],
)
def test_two_runs_are_never_mixed(batch, interrupt, tmp_path, change, message):
    model = write_tiny(tmp_path / "model")
    interrupt(PROMPTS, model, *OPTIONS)
    before = SAVED.read_bytes()
    arguments = model, *OPTIONS, *((change(model) or []) if callable(change) else change)
    with pytest.raises(BatchError, match=f"{message}.*--restart-if-changed"):
        batch(None, *arguments)
    assert SAVED.read_bytes() == before


@pytest.mark.parametrize("change", [["--max-tokens", 5], ["--kv-cache-memory", "200KiB"]])
def test_another_run_starts_again_on_request(batch, interrupt, tiny_checkpoint, change):
    interrupt(PROMPTS, tiny_checkpoint, *OPTIONS)
    arguments = tiny_checkpoint, *OPTIONS, *change
    fresh = batch(None, *arguments, output="fresh.txt")
    restarted = batch(None, *arguments, "--restart-if-changed")
    assert restarted.output == fresh.output
    assert "Starting again" in restarted.log


def test_other_kernels_are_another_run(
    batch, interrupt, tiny_checkpoint, backend_class, monkeypatch
):
    interrupt(PROMPTS, tiny_checkpoint, *OPTIONS)
    with monkeypatch.context() as patch:
        patch.setattr(backend_class, "description", "CPU, other kernels, 1 thread")
        with pytest.raises(BatchError, match=r'the device was .* is now "CPU, other kernels"'):
            batch(None, tiny_checkpoint, *OPTIONS)
    logits = Runner.logits
    monkeypatch.setattr(Runner, "logits", lambda *arguments: logits(*arguments) * 1.000001)
    with pytest.raises(BatchError, match="computes other numbers"):
        batch(None, tiny_checkpoint, *OPTIONS)


def test_what_changes_no_answer_does_not_stop_a_resume(batch, interrupt, tiny_checkpoint):
    unbroken = batch(PROMPTS, tiny_checkpoint, *OPTIONS, output="unbroken.txt")
    interrupt(None, tiny_checkpoint, *OPTIONS)
    moved = shutil.copytree(tiny_checkpoint, "moved")
    saved_again = "\r\n".join(PROMPTS).encode("utf-16")
    resumed = batch(saved_again, moved, *OPTIONS, "--max-num-seqs", 9, "--restart-if-changed")
    assert "Resuming: 10 of" in resumed.log
    assert resumed.output == unbroken.output


def test_a_model_that_does_not_load_costs_no_answer(batch, interrupt, tiny_checkpoint):
    interrupt(PROMPTS, tiny_checkpoint, *OPTIONS)
    with pytest.raises(Exception, match="does not exist"):
        batch(None, "./missing", *OPTIONS, "--restart-if-changed")
    assert len(saved_answers()) == 10


def test_a_device_that_dies_fails_the_run_and_not_its_lines(batch, tiny_checkpoint, monkeypatch):
    unbroken = batch(PROMPTS[:24], tiny_checkpoint, *OPTIONS)

    def dying(method):
        def call(*arguments):
            if len(saved_answers()) > 10:
                raise EngineError("The device is gone.")
            return method(*arguments)

        return call

    with monkeypatch.context() as patch:
        for name in ("forward", "logits"):
            patch.setattr(Runner, name, dying(getattr(Runner, name)))
        with pytest.raises(EngineError, match="device is gone"):
            batch(None, tiny_checkpoint, *OPTIONS)
    assert OUTPUT.read_bytes().decode() == unbroken.output
    assert batch(None, tiny_checkpoint, *OPTIONS)[:2] == (0, unbroken.output)


@pytest.mark.slow
def test_a_real_limit_on_size_gives_one_sentence_and_loses_nothing(batch, tiny_checkpoint):
    unbroken = batch(PROMPTS, tiny_checkpoint, *OPTIONS, output="unbroken.txt")
    OUTPUT.write_text("earlier")
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))"
    limit += "; import sys; sys.dont_write_bytecode = True"
    limited = command(tiny_checkpoint, *OPTIONS, *FILES, prelude=limit)
    full = subprocess.run(limited, capture_output=True, timeout=120)
    assert full.returncode == 1
    assert full.stderr.endswith(b"Make room on the disk, and run the same command again.\n")
    assert f"answers to {len(saved_answers())} lines are kept".encode() in full.stderr
    assert (OUTPUT.read_text(), SAVED.stat().st_size) == ("earlier", 3000)
    OUTPUT.unlink()
    assert batch(None, tiny_checkpoint, *OPTIONS).output == unbroken.output


def test_the_disk_may_fill_at_any_write(batch, tiny_checkpoint, monkeypatch):
    unbroken = batch(["a", "", "b"], tiny_checkpoint, *OPTIONS)
    monkeypatch.setattr("halfbyte.batch.journal._SYNC_SECONDS", -1)

    def failing(function, calls, at):
        def call(*arguments):
            if next(calls) >= at:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return function(*arguments)

        return call

    most_kept = 0
    for at in itertools.count():
        OUTPUT.write_text("earlier")
        with monkeypatch.context() as patch:
            calls = itertools.count()
            for name in ("write", "ftruncate", "fsync", "replace"):
                patch.setattr(os, name, failing(getattr(os, name), calls, at))
            try:
                assert batch(None, tiny_checkpoint, *OPTIONS).output == unbroken.output
                break
            except BatchError as error:
                message = str(error)
        assert "No space left on device. Make room" in message
        assert OUTPUT.read_text() == "earlier"
        assert not list(Path().glob(".*"))
        assert len(saved_answers()) >= most_kept
        most_kept = len(saved_answers())
        assert batch(None, tiny_checkpoint, *OPTIONS).output == unbroken.output
    assert most_kept == 3
