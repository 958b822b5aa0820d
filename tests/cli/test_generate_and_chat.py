"""`generate` and `chat`. They run as processes where a terminal, a pipe or a signal matters."""

import io
import json
import os
import pty
import signal
import subprocess
import sys

import pytest

from halfbyte import LLM, Sampling, llm
from halfbyte.cli.chat import chat
from halfbyte.cli.generate import generate
from halfbyte.errors import HalfbyteError
from tests.support.batch import THINKS, THOUGHT
from tests.support.tiny import tiny_config, tiny_tensors, write_checkpoint, write_tiny

QUESTION = "What is the capital of France?"
ANSWER = "The capital of France is Paris.\n"
# A suite that was started in the background hands down an ignored SIGINT.
HEED_CTRL_C = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
COMMAND = [sys.executable, "-c", f"{HEED_CTRL_C}; from halfbyte.cli.main import main; main()"]


@pytest.fixture
def run(monkeypatch, capsys):
    """`run(command, *arguments)` returns what the command printed."""

    def run_here(command, *arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        assert command([*map(str, arguments), "--threads", "1"]) == 0
        return capsys.readouterr().out

    return run_here


@pytest.fixture
def base_model(tmp_path):
    path = write_tiny(tmp_path) / "tokenizer_config.json"
    config = json.loads(path.read_text(encoding="utf-8"))
    del config["chat_template"]
    path.write_text(json.dumps(config))
    return tmp_path


def test_generate_uses_the_chat_template(run, trained_checkpoint):
    assert run(generate, trained_checkpoint, QUESTION) == ANSWER


def test_generate_reads_standard_input_as_windows_saves_it(run, trained_checkpoint):
    stdin = f"{QUESTION}\r\n".encode("utf-8-sig")
    assert run(generate, trained_checkpoint, "-", stdin=stdin) == ANSWER


def test_a_thought_goes_to_stderr_and_back_to_the_model(tiny_checkpoint, monkeypatch, capsys):
    asked, stream_outputs = [], llm.stream_outputs

    def thinking(model, messages, _, **__):
        asked.append(messages)
        return stream_outputs(model, messages, Sampling(choice=[THOUGHT]))

    monkeypatch.setattr(llm, "stream_outputs", thinking)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"/set quiet\na\nb\n")))
    arguments = [str(tiny_checkpoint), "--chat-template", THINKS, "--threads", "1"]
    chat(arguments)
    assert tuple(capsys.readouterr()) == ("7\n" * 2, "maybe 5\n\n" * 2)
    assert asked[1][1] == {"role": "assistant", "content": "7", "reasoning_content": "maybe 5"}
    generate([*arguments, "a", "--reasoning-parser", "none"])
    assert capsys.readouterr().out == THOUGHT + "\n"


def test_text_is_continued_with_raw_or_without_a_template(run, tiny_checkpoint, base_model, caplog):
    sampling = Sampling(seed=3, max_tokens=9)
    expected = LLM(tiny_checkpoint, threads=1).generate("Once", sampling)[0].text + "\n"
    for model in ([tiny_checkpoint, "--raw"], [base_model]):
        assert run(generate, *model, "Once", "--seed", 3, "--max-tokens", 9) == expected
    assert caplog.text.count("Stopped after 9 tokens") == 2


@pytest.mark.parametrize(
    ("command", "arguments", "message"),
    [
        (generate, ["word " * 3000], "2048"),
        (generate, ["a", "--top-p", "7"], "top_p"),
        (generate, ["a", "--num-shard", "0"], "--num-shard cannot be '0'"),
        (generate, ["a", "--raw", "--system", ""], "--system needs the chat template"),
        (generate, ["Why", "not"], "'Why' and 'not' are given as the prompt"),
        (chat, [], "template"),
    ],
    ids=["long prompt", "range", "ranks", "raw", "unquoted", "template"],
)
def test_a_mistake_is_named(run, base_model, command, arguments, message):
    with pytest.raises(HalfbyteError, match=message):
        run(command, base_model, *arguments)


def test_chat_remembers_until_cleared(run, tiny_checkpoint):
    llm, sampling = LLM(tiny_checkpoint, threads=1), Sampling(max_tokens=6)
    one, two = ({"role": "user", "content": text} for text in ("one", "two"))
    first = llm.chat([one], sampling).text
    second = llm.chat([one, {"role": "assistant", "content": first}, two], sampling).text
    third = llm.chat([two], sampling).text
    stdin = b"one\n\ntwo\n/clear\ntwo\n/exit\nnever read\n"
    out = run(chat, tiny_checkpoint, "--max-tokens", 6, stdin=stdin)
    assert out == f"{first}\n{second}\n{third}\n"
    assert second != third


def test_chat_takes_ollamas_commands(tiny_checkpoint, monkeypatch, capsys):
    lines = [
        *('/set system """Be', 'brief."""', "/set parameter num_predict 6"),
        *("/set parameter seed 3", '/set parameter stop "a b" it\'s \\n'),
        *("/set think true", "/set think false", "/show parameters", "/?"),
        *('"""/one', "", '  two"""', "/clear", "/usr/bin is?", "/bye", "never read"),
    ]
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("\n".join(lines).encode())))
    chat([str(tiny_checkpoint), "--threads", "1"])
    out, err = capsys.readouterr()
    system = {"role": "system", "content": "Be\nbrief."}
    chats = [[system, {"role": "user", "content": x}] for x in ("/one\n\n  two", "/usr/bin is?")]
    sampling = Sampling(max_tokens=6, seed=3, stop=["a b", "it's", "\n"])
    answers = LLM(tiny_checkpoint, threads=1).generate(chats, sampling)
    assert out == "".join(f"{answer.text}\n" for answer in answers)
    assert repr(sampling.stop) in err
    assert f"{len(answers[0].token_ids)} tokens, " in err
    assert " tokens/s" in err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("/byee", "/byee is not a command"),
        ("/set-system x", "/set-system x is not a command"),
        ("/bye!", "/bye! is not a command"),
        ("/load other", "halfbyte chat MODEL"),
        ("/set parameter num_ctx 8192", "--max-model-len"),
        ("/set parameter mirostat 1", "mirostat is not supported"),
        ("/set parameter top_p 7", "top_p must be"),
        ("/set think hard", "reasoning_effort must be"),
        ('"""open', "before the closing"),
    ],
)
def test_chat_sends_no_command_to_the_model(run, tiny_checkpoint, line, message):
    with pytest.raises(HalfbyteError, match=message):
        run(chat, tiny_checkpoint, stdin=line.encode())


@pytest.mark.slow
def test_chat_in_a_terminal_survives_an_over_long_message(trained_checkpoint):
    ours, theirs = pty.openpty()
    command = [*COMMAND, "chat", trained_checkpoint, "--threads", "1", "--max-model-len", "80"]
    os.write(ours, f"{'word ' * 100}\n{QUESTION}\n/exit\n".encode())
    result = subprocess.run(command, stdin=theirs, capture_output=True, text=True, timeout=120)
    os.close(ours), os.close(theirs)
    assert (result.returncode, result.stdout) == (0, ANSWER)
    assert "maximum context length is 80" in result.stderr


@pytest.mark.parametrize("how", ["Ctrl-C", "closed pipe"])
@pytest.mark.slow
def test_generate_ends_quietly_when_cut_short(tmp_path, how):
    config = tiny_config(max_position_embeddings=100_000)
    tensors = tiny_tensors(config)
    tensors["lm_head.weight"][config["eos_token_id"]] = 0  # never the likeliest, so it goes on
    model = write_checkpoint(tmp_path, config, tensors)
    command = [*COMMAND, "generate", model, "a", "--threads", "1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.read(1)
        if how == "Ctrl-C":
            process.send_signal(signal.SIGINT)
        else:
            process.stdout.close()
        assert process.wait(timeout=120) == (130 if how == "Ctrl-C" else 1)
        assert process.stderr.read() == b""
