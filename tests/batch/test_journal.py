"""The stored format of an unfinished run."""

import json
import shutil
from contextlib import closing
from pathlib import Path

import pytest

from halfbyte.batch import identity
from halfbyte.batch.journal import Header, Journal
from halfbyte.batch.values import BatchError, LineResult
from halfbyte.runtime.runner import Runner
from tests.checkpoint.outcomes import edit_json, rewrite_gguf
from tests.support import corpus

SAMPLE = Path(__file__).parent / "data" / "version-1.halfbyte-resume"
"""Written by the first release, and killed in its last answer. Never regenerate it."""

SAMPLE_LINES = [
    "What is the capital of France?",
    "",
    "word " * 100,
    "What is the capital of France?",
]
SAMPLE_OPTIONS = "--chat", "--max-model-len", 64, "--max-num-seqs", 1, "--max-tokens"

SAVED = Path("out.halfbyte-resume")
ANSWERS = [
    LineResult(2, "é\n", None, -0.5, 3),
    LineResult(3, "\n", "Too long."),
    LineResult(1, "a\nb\n"),
]


def open_journal():
    return closing(Journal(Path("out")))


def whole():
    with open_journal() as journal:
        journal.begin(Header(64, {"seed": 1}))
        for answer in ANSWERS:
            journal.add(answer)
    return SAVED.read_bytes()


@pytest.mark.parametrize("version", ["99.0", "0.1.0"])  # an editable install keeps its old number
def test_a_later_release_finishes_the_first_ones_run(
    batch, trained_checkpoint, monkeypatch, version
):
    monkeypatch.setattr(identity, "version", lambda _: version)
    logits = Runner.logits
    monkeypatch.setattr(Runner, "logits", lambda *arguments: logits(*arguments) * 1.000001)
    shutil.copy(SAMPLE, SAVED)
    with pytest.raises(BatchError, match=r"since then max_tokens was 24 and is now 25\. Undo"):
        batch(SAMPLE_LINES, trained_checkpoint, *SAMPLE_OPTIONS, 25, output="out")

    ran = batch(SAMPLE_LINES, trained_checkpoint, *SAMPLE_OPTIONS, 24, output="out")
    assert "Resuming: 3 of 4" in ran.log
    assert f"0.1.0 began this run, and {version} rounds differently" in ran.log
    answer = "The capital of France is Paris."
    assert ran.lines == [answer, "", "", answer]


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [("config.json", b"1e-05", b"2e-05"), ("tokenizer_config.json", b"{", b"{ ")],
)
def test_the_first_releases_run_is_not_finished_with_other_files(batch, copy_case, name, old, new):
    model = copy_case("gptq-4bit-g32-act-order").path
    (model / name).write_bytes((model / name).read_bytes().replace(old, new, 1))
    shutil.copy(SAMPLE, SAVED)
    with pytest.raises(BatchError, match=r"since then the model's files have changed\. Undo"):
        batch(SAMPLE_LINES, model, *SAMPLE_OPTIONS, 24, output="out")


def with_odd_defaults(copy_case):
    model = copy_case("gptq-4bit-g32-act-order").path
    (model / "generation_config.json").write_text('{"temperature": 1, "top_p": 0, "top_k": 5.0}')
    return model


def with_yarn(_):
    yarn = {"type": "yarn", "factor": 4.0, "yarn_attn_factor": 0.878, "yarn_truncate": False}
    metadata = {f"llama.rope.scaling.{key}": value for key, value in yarn.items()}
    return rewrite_gguf(corpus.case("gguf-q4-k-m").path, "yarn.gguf", metadata)


@pytest.mark.parametrize(
    ("write", "stored"),  # as 0.1.0 itself digested these models
    [
        (with_odd_defaults, "bf89d56eb27199421b2a88f6e7d154da"),
        (with_yarn, "ecdd69a9b4401c3df8b1ab065893aba6"),
    ],
)
def test_the_first_releases_run_is_finished_though_its_model_is_now_read_differently(
    batch, copy_case, write, stored
):
    own = json.loads(SAMPLE.read_text().splitlines()[0])["run"]["model"]
    SAVED.write_text(SAMPLE.read_text().replace(own, stored))
    ran = batch(SAMPLE_LINES, write(copy_case), *SAMPLE_OPTIONS, 24, output="out")
    assert "Resuming: 3 of 4" in ran.log


def test_the_first_releases_run_is_finished_past_biases_that_are_now_refused(batch, copy_case):
    model = copy_case("gptq-4bit-g32-act-order").path
    with edit_json(model / "config.json") as config:
        config["attention_bias"] = True
    shutil.copy(SAMPLE, SAVED)
    arguments = SAMPLE_LINES, model, *SAMPLE_OPTIONS, 24, "--hf-overrides"
    with pytest.raises(BatchError, match="files have changed"):
        batch(*arguments, '{"attention_bias": false, "rope_theta": 5}', output="out")
    assert "Resuming: 3 of 4" in batch(*arguments, '{"attention_bias": false}', output="out").log


def test_across_releases_only_the_files_and_the_flags_count(batch, copy_case, monkeypatch):
    model = copy_case("gptq-4bit-g32-act-order").path
    with monkeypatch.context() as patch:
        patch.setattr(Journal, "remove", lambda _: None)
        batch(SAMPLE_LINES, model, *SAMPLE_OPTIONS, 24, output="out")
    first, ours = (json.loads(path.read_text().splitlines()[0])["run"] for path in (SAMPLE, SAVED))
    assert first.keys() <= ours.keys()  # an entry under a new name would never be compared

    monkeypatch.setattr("halfbyte.checkpoint.generation.special_ids", lambda *_: (1, (2, 5)))
    with pytest.raises(BatchError, match="settings or sampling defaults have changed"):
        batch(None, model, *SAMPLE_OPTIONS, 24, output="out")
    monkeypatch.setattr(identity, "version", lambda _: "99.0")
    config = (model / "config.json").read_text()
    (model / "config.json").write_text(config.replace("1e-05", "2e-05"))
    with pytest.raises(BatchError, match="the model's files have changed"):
        batch(None, model, *SAMPLE_OPTIONS, 24, output="out")
    (model / "config.json").write_text(config)
    assert "Resuming: 4 of 4" in batch(None, model, *SAMPLE_OPTIONS, 24, output="out").log


def test_a_flag_that_the_earlier_release_lacked_counts_only_if_it_is_set():
    stored, later = {"halfbyte's version": "0.1.0"}, {"halfbyte's version": "99.0"}
    assert identity.differences(stored, later | {"a": [], "b": False, "c": None}) == []
    assert identity.differences(stored, later | {"a": [1]}) == ["a was unset and is now [1]"]


def test_version_1_can_be_read():
    shutil.copy(SAMPLE, SAVED)
    with open_journal() as journal:
        header = journal.header()
        assert (header.context, header.run["format"], header.run["max_tokens"]) == (64, "text", 24)
        blank, failed, answered = journal.recover()
        assert [answer.line for answer in journal.in_order()] == [1, 2, 3]
    assert blank == LineResult(2, "\n")
    assert (failed.line, failed.error[:14]) == (3, "The prompt has")
    assert answered[:3] == (1, "The capital of France is Paris.\n", None)
    assert -1 < answered.score < 0 < answered.tokens


def test_a_cut_at_any_byte_keeps_every_whole_answer_and_takes_more():
    data = whole()
    for size in range(len(data) + 1):
        SAVED.write_bytes(data[:size])
        kept = max(data[:size].count(b"\n") - 1, 0)
        with open_journal() as journal:
            assert journal.header() == (Header(64, {"seed": 1}) if kept else None)
            if kept:
                assert list(journal.recover()) == ANSWERS[:kept]
                for answer in ANSWERS[kept:]:
                    journal.add(answer)
                assert list(journal.in_order()) == sorted(ANSWERS)


def test_a_damaged_answer_is_passed_over_and_later_ones_are_kept():
    SAVED.write_bytes(whole().replace(b"-0.5", b"-0.6"))
    with open_journal() as journal:
        assert list(journal.recover()) == ANSWERS[1:]
        assert list(journal.in_order()) == [ANSWERS[2]]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b'"version": 2', b'"version": 3', "newer halfbyte.*Upgrade"),
        (b'"context"', b'"cont', "damaged"),
        (b"halfbyte-batch", b"somebody-elses", "holds something else"),
    ],
)
def test_what_cannot_be_read_is_refused_and_left_alone(old, new, message):
    data = whole().replace(old, new)
    SAVED.write_bytes(data)
    with pytest.raises(BatchError, match=message), open_journal() as journal:
        journal.header()
    assert SAVED.read_bytes() == data
