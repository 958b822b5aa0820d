"""translate.py's configs, tokens, scores and log lines."""

import math
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from sentencepiece import SentencePieceProcessor

from halfbyte import LLM
from halfbyte.engine.engine import Engine
from halfbyte.errors import HalfbyteError
from tests.support import corpus

CASE = corpus.case("onmt-awq-gemm")
CONFIG = "--config", CASE.folder / "inference.yaml"
PIECES = SentencePieceProcessor(str(CASE.folder / "tokenizer.model"))
QUESTION = "[INST] What is the capital of France? [/INST]"
ANSWER = "The capital of France is Paris."
END = 2


@pytest.fixture(scope="module")
def llm():
    with LLM(CASE.path, threads=1) as model:
        yield model


@pytest.fixture
def requests(monkeypatch):
    """Those that reach the engine."""
    seen, add = [], Engine.add
    monkeypatch.setattr(Engine, "add", lambda engine, one: (seen.append(one), add(engine, one)))
    return seen


def log_probabilities(llm, ids):
    logits = llm.logits(ids).astype(np.float64)
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


def total(llm, prompt, output):
    rows = log_probabilities(llm, prompt + output)[len(prompt) - 1 :]
    return sum(row[token] for row, token in zip(rows, output, strict=False))


def split(line):
    text, _, score = line.rpartition("\t")
    return text, float(score)


@pytest.mark.parametrize("case", corpus.cases("opennmt"), ids=corpus.name_of)
def test_a_checkpoint_runs_from_its_own_config(case, batch, monkeypatch, tmp_path):
    monkeypatch.setattr("halfbyte.cli.compat.opennmt_job.usable_gpus", lambda: 0)
    monkeypatch.chdir(case.copy_to(tmp_path).folder)
    ran = batch([QUESTION, "", QUESTION], "--config", "inference.yaml", output=None)
    assert (ran.status, Path("pred.txt").read_text()) == (0, f"{ANSWER}\n\n{ANSWER}\n")
    assert "no usable GPU: running on the CPU" in ran.log
    assert re.fullmatch(r"Time w/o python interpreter load/terminate:  [\d.]+\n", ran.stdout)


def test_prompts_are_tokenized_as_translate_does(batch, requests):
    batch([" <s>a  b｟newline｠", "one</s> two</s></s><unk>￨"], *CONFIG, "-max_length", 1)
    encode = PIECES.encode
    assert [list(request.prompt) for request in requests] == [
        [1, *encode("<s>a  b\n")],
        [1, *encode("one"), END, *encode(" two"), END, END, *encode("<unk>￨")],
    ]


def test_prefix_and_suffix_are_joined_with_spaces(batch):
    options = "-transforms", "prefix", "suffix", "sentencepiece"
    options += "-src_prefix", "[INST]", "-src_suffix", "[/INST]"
    assert batch(["What is the capital of France?"], *CONFIG, *options).lines == [ANSWER]


def test_a_line_of_pieces_is_not_taken_for_text(batch):
    ran = batch([" ".join(PIECES.encode(QUESTION, out_type=str))], *CONFIG)
    assert (ran.status, "already split into pieces" in ran.log) == (3, True)


def test_the_subword_model_may_be_anywhere(batch, tmp_path):
    copy = CASE.copy_to(tmp_path)
    shutil.move(copy.folder / "tokenizer.model", "pieces.spm")
    ran = batch([QUESTION], *CONFIG, "-model", copy.path, "-src_subword_model", "pieces.spm")
    assert ran.lines == [ANSWER]


@pytest.mark.parametrize(
    ("options", "divisor"),
    [
        ([], lambda n: n + 1),
        (["-alpha", 0.6], lambda n: (n + 1) ** 0.6),
        (["-length_penalty", "wu", "-alpha", 2], lambda n: ((n + 6) / 6) ** 2),
        (["-length_penalty", "none"], lambda n: 1),
        (["-random_sampling_temp", 0.5], lambda n: (n + 1) * 0.5),
        (["-random_sampling_topk", 0, "-random_sampling_temp", 0.5], lambda n: n + 1),
        (["-random_sampling_topk", 0, "-beam_size", 3], lambda n: n + 1),
    ],
)
def test_the_score_is_that_of_the_logits(batch, llm, options, divisor):
    output = [*PIECES.encode(ANSWER), END]
    expected = total(llm, [1, *PIECES.encode(QUESTION)], output) / divisor(len(output))
    [line] = batch([QUESTION], *CONFIG, "-with_score", *options).lines
    assert split(line) == (ANSWER, pytest.approx(expected, rel=1e-3))


def test_the_n_best_are_those_of_a_search_over_the_logits(batch, llm):
    prompt, beams = [1, *PIECES.encode("The")], [(0.0, [])]
    for _ in range(4):
        grown = [
            (score + extra, [*ids, token])
            for score, ids in beams
            for token, extra in enumerate(log_probabilities(llm, prompt + ids)[-1])
        ]
        beams = sorted(grown, reverse=True)[:3]
        assert all(END not in ids for _, ids in beams)
    options = "-random_sampling_topk", 0, "-beam", 3, "-n_best", 2, "-max_length", 4, "-with_score"
    assert [split(line) for line in batch(["The"], *CONFIG, *options).lines] == [
        (PIECES.decode(ids), pytest.approx(score / 5, rel=1e-3)) for score, ids in beams[:2]
    ]


def test_sampling_draws_beam_size_times_and_keeps_the_best(batch, requests):
    options = "-random_sampling_topk", 40, "-random_sampling_topp", 0.99, "-random_sampling_temp", 3
    options += "-beam_size", 4, "-max_length", 6, "-with_score"
    every = batch(["The"], *CONFIG, *options, "-n_best", 4).lines
    draws = {(r.draw.temperature, r.draw.top_k, r.draw.top_p, r.draw.top_p_first) for r in requests}
    assert draws == {(3, 40, 0.99, True)}
    assert len(set(every)) == 4
    assert every == sorted(every, key=lambda line: -split(line)[1])
    assert batch(["The"], *CONFIG, *options, "-n_best", 2).lines == every[:2]


def test_lengths_and_bans_reach_the_engine(batch, requests):
    options = "-min_length", 25, "-max_length", 30, "-ban_unk_token", "-block_ngram_repeat", 3
    [line] = batch([QUESTION], *CONFIG, *options, "-ignore_when_blocking", "▁the", "zzz").lines
    assert line.startswith(ANSWER)
    assert len(line) > len(ANSWER)
    [request] = requests
    assert (request.no_repeat_ngram, request.banned) == (3, ((0,),))
    assert request.repeatable_ids == {PIECES.piece_to_id("▁the")}


def test_the_closing_lines_follow_their_formulas(batch, monkeypatch):
    class Clock:
        """The run takes half a second."""

        perf_counter = iter([0, 7, 7.5]).__next__
        monotonic = float

    monkeypatch.setattr("halfbyte.batch.report.time", Clock)
    options = "-with_score", "-max_length", 40, "-log_file", "log", "-verbose"
    ran = batch([QUESTION, "", "The old lighthouse"], *CONFIG, *options)
    mean = np.mean([split(line)[1] for line in ran.lines if line])
    assert re.findall(r"\[\d{4}-\d\d-\d\d \d\d:\d\d:\d\d,\d{3} INFO\] (.*)", ran.log)[-4:] == [
        f"PRED SCORE: {mean:.4f}, PRED PPL: {math.exp(-mean):.2f} NB SENTENCES: 2",
        "Total translation time (s): 0.5",
        "Average translation time (ms): 250.0",
        f"Tokens per second: {(len(PIECES.encode(ANSWER)) + 40) / 0.5:.1f}",
    ]
    assert f"SENT 1: {QUESTION}\nPRED 1: {ANSWER}\n" in ran.log
    assert Path("log").read_text() == ran.log


def test_standard_output_holds_only_answers(batch):
    assert batch([QUESTION], *CONFIG, output="-").stdout == ANSWER + "\n"


def test_another_kind_of_model_keeps_its_own_tokenizer(batch, requests, trained_checkpoint):
    batch([f"<s>{QUESTION}"], *CONFIG, "-model", trained_checkpoint, "-max_length", 1)
    with LLM(trained_checkpoint, threads=1) as other:
        assert list(requests[0].prompt) == other.tokenize(f"<s>{QUESTION}")


def test_a_subword_model_that_would_not_be_used_is_refused(batch, trained_checkpoint):
    Path("other.model").write_text("other pieces")
    with pytest.raises(HalfbyteError, match="has its own tokenizer"):
        batch(["a"], trained_checkpoint, "-src_subword_model", "other.model")


@pytest.mark.parametrize("drawing", [[], ["-random_sampling_topp", 0.5]], ids=["beams", "draws"])
def test_every_limit_on_answers_works_with_five_beams(batch, drawing):
    options = "-random_sampling_topk", 0, "-beam_size", 5, "-max_length", 30, "-min_length", 2
    options += "-ban_unk_token", "-block_ngram_repeat", 4
    assert batch([QUESTION], *CONFIG, *options, *drawing).lines == [ANSWER]


def test_a_search_with_no_length_does_not_ask_for_the_whole_context_for_each_beam(batch):
    ran = batch([QUESTION], CASE.path, "--beam-size", 5, "--kv-cache-memory", "2MiB")
    assert [line.strip() for line in ran.lines] == [ANSWER]
    assert "ends at 250 tokens" in ran.log


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_log_file_that_fills_up_costs_one_line(batch):
    ran = batch([QUESTION], *CONFIG, "-log_file", "/dev/full")
    assert (ran.status, ran.lines) == (0, [ANSWER])
    assert ran.log.count("No space left") == 1
