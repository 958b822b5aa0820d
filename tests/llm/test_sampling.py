"""Each setting, against what NumPy makes of `llm.logits`."""

import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from halfbyte import LLM, RequestError, Sampling
from halfbyte.frontend.request import Request
from tests.support.tiny import write_tiny

PROMPT = [1, 300, 41, 300, 77, 300, 412]
GREEDY = Sampling(temperature=0, max_tokens=40, ignore_eos=True)
EOS = 2


def log_softmax(logits):
    logits = logits.astype(np.float64)
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def generate(llm, prompt=PROMPT, **fields):
    return llm.generate([prompt], replace(GREEDY, **fields))[0]


def rows_that_chose(llm, output):
    return llm.logits(PROMPT + output)[len(PROMPT) - 1 : -1]


def penalized(logits, output, repetition_penalty=1, presence_penalty=0, frequency_penalty=0):
    seen, counts = list({*PROMPT, *output}), np.bincount(output, minlength=len(logits))
    logits = logits.copy()
    logits[seen] *= np.where(logits[seen] > 0, 1 / repetition_penalty, repetition_penalty)
    return logits - presence_penalty * (counts > 0) - frequency_penalty * counts


@pytest.mark.parametrize(
    "penalties",
    [
        {"repetition_penalty": 1.7},
        {"repetition_penalty": 0.7},
        {"presence_penalty": -1.0},
        {"frequency_penalty": -0.6},
        {"repetition_penalty": 0.5, "presence_penalty": -1.0, "frequency_penalty": 0.7},
    ],
    ids=str,
)
def test_penalties(llm, penalties):
    output = generate(llm, **penalties).token_ids
    rows = rows_that_chose(llm, output)
    assert output == [
        penalized(row, output[:i], **penalties).argmax() for i, row in enumerate(rows)
    ]
    assert output != generate(llm).token_ids


def test_tgi_frequency_penalty_shows_in_processed_logprobs(llm):
    sampling = replace(GREEDY, logprobs=512)
    request = Request([PROMPT], sampling, share_penalty=-2.0, processed_logprobs=True)
    steps = llm._local.run([llm._frontend.prepare(request)])
    tokens = [token for step in steps for token in step.tokens]
    output = [token.id for token in tokens]
    for i, row in enumerate(rows_that_chose(llm, output)):
        share = np.bincount(PROMPT + output[:i], minlength=512) / (len(PROMPT) + i)
        got = [logprob for _, logprob in sorted(tokens[i].top)]
        np.testing.assert_allclose(got, log_softmax(row + 2 * share), atol=1e-4)


def test_logprobs_are_the_models_own(llm):
    result = generate(
        llm, temperature=1.5, seed=3, repetition_penalty=1.2, logprobs=3, prompt_logprobs=3
    )
    tokens = PROMPT + result.token_ids
    expected = log_softmax(llm.logits(tokens))[:-1]
    first, *logprobs = result.prompt_logprobs + result.logprobs
    assert first is None
    np.testing.assert_allclose(logprobs, expected[np.arange(len(expected)), tokens[1:]], atol=1e-4)
    for top, row in zip(
        result.prompt_top_logprobs[1:] + result.top_logprobs, expected, strict=True
    ):
        assert list(top) == np.argsort(-row)[:3].tolist()
        np.testing.assert_allclose(list(top.values()), row[list(top)], atol=1e-4)


def test_max_tokens_zero_only_scores(llm):
    result = generate(llm, max_tokens=0, prompt_logprobs=0)
    assert (result.text, result.token_ids, result.finish_reason) == ("", [], "length")
    assert result.prompt_logprobs == generate(llm, prompt_logprobs=0).prompt_logprobs


def kept_by(name, value, p):
    order = np.argsort(-p)
    if name == "top_k":
        return order[:value]
    if name == "min_p":
        return np.flatnonzero(p >= value * p.max())
    if name == "typical_p":
        order = np.argsort(np.abs(np.log(p) - (p * np.log(p)).sum()))
    return order[: np.searchsorted(p[order].cumsum(), value) + 1]


@pytest.mark.parametrize(
    ("name", "value"), [("top_k", 5), ("top_p", 0.3), ("min_p", 0.3), ("typical_p", 0.15)]
)
def test_filters_keep_the_right_tokens_in_the_right_proportions(llm, name, value):
    draws = 1000
    p = np.exp(log_softmax(llm.logits([300])[-1] / 0.6))
    kept = kept_by(name, value, p)
    samplings = [
        Sampling(temperature=0.6, seed=seed, max_tokens=1, **{name: value}) for seed in range(draws)
    ]
    counts = Counter(result.token_ids[0] for result in llm.generate([[300]] * draws, samplings))
    assert set(counts) == set(kept.tolist())
    for token, expected in zip(kept, draws * p[kept] / p[kept].sum(), strict=True):
        assert abs(counts[token] - expected) < 5 * math.sqrt(expected)


def test_a_seed_repeats_and_no_seed_does_not(llm):
    first, same, other, free, free_too = (
        generate(llm, temperature=1, seed=seed).token_ids for seed in (-1, -1, 6, None, None)
    )
    assert first == same != other
    assert free != free_too


def test_logit_bias_and_allowed_ids(llm):
    bias = {generate(llm).token_ids[0]: -math.inf, 100: 2.5}
    output = generate(llm, logit_bias=bias).token_ids
    rows = rows_that_chose(llm, output)
    rows[:, list(bias)] += list(bias.values())
    assert output == rows.argmax(axis=1).tolist()

    allowed = [31, 32, 500]
    output = generate(llm, allowed_token_ids=allowed).token_ids
    assert output == [allowed[i] for i in rows_that_chose(llm, output)[:, allowed].argmax(axis=1)]


def test_min_tokens_puts_off_the_end(llm):
    ending = {"ignore_eos": False, "logit_bias": {EOS: 100}}
    at_once = generate(llm, **ending)
    assert (at_once.text, at_once.token_ids, at_once.finish_reason) == ("", [EOS], "stop")
    assert generate(llm, min_tokens=5, **ending).token_ids.index(EOS) == 5
    assert generate(llm, logit_bias={EOS: 100}).token_ids == [EOS] * 40


def test_a_stop_id_ends_the_output_and_is_not_shown(llm):
    output = generate(llm).token_ids
    end = output.index(output[6])
    result = generate(llm, stop_token_ids=[output[6]])
    assert (result.token_ids, result.finish_reason) == (output[: end + 1], "stop")
    assert result.text == generate(llm, max_tokens=end).text


def test_ruling_out_every_token_is_the_requests_error(llm):
    with pytest.raises(RequestError, match="No token may come next"):
        generate(llm, allowed_token_ids=[EOS], ignore_eos=False, min_tokens=1)


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 1e-300},
        {"temperature": 1e38},
        {"temperature": 1, "top_p": 1e-300, "typical_p": 1e-300, "min_p": 1},
        {"temperature": 1, "top_k": 10**30, "logprobs": 10**30, "seed": 2**64 - 1},
        {"temperature": 1e-9, "logit_bias": {5: 3e38}, "repetition_penalty": 1e-6},
    ],
    ids=str,
)
def test_extreme_values_still_give_tokens(llm, fields):
    assert len(generate(llm, max_tokens=3, **fields).token_ids) == 3


def test_unset_fields_come_from_the_generation_config(llm, tmp_path):
    write_tiny(tmp_path)
    (tmp_path / "generation_config.json").write_text(
        '{"do_sample": true, "temperature": 0.7, "top_k": 9, "repetition_penalty": 0.8,'
        ' "max_new_tokens": 25}'
    )
    configured = LLM(tmp_path, threads=1)
    spelled_out = Sampling(seed=1, temperature=0.7, top_k=9, repetition_penalty=0.8, max_tokens=25)
    assert configured.generate([PROMPT], Sampling(seed=1)) == llm.generate([PROMPT], spelled_out)
    plain = {"temperature": 1, "seed": 1}
    assert generate(configured, top_k=0, repetition_penalty=1, **plain) == generate(llm, **plain)


def test_with_no_temperature_anywhere_only_a_seed_or_filter_asks_for_sampling(llm):
    assert generate(llm, temperature=None) == generate(llm)
    assert generate(llm, temperature=None, seed=1) == generate(llm, temperature=1, seed=1)


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": -0.1},
        {"temperature": math.nan},
        {"temperature": math.inf},
        {"temperature": "1"},
        {"top_p": 0},
        {"top_k": 1.5},
        {"top_k": True},
        {"min_p": 2},
        {"repetition_penalty": 0},
        {"frequency_penalty": 3},
        {"max_tokens": -1},
        {"max_tokens": 10**5000},
        {"min_tokens": 5, "max_tokens": 4},
        {"seed": 2**64},
        {"stop": [""]},
        {"stop": [1]},
        {"stop": "\ud800"},
        {"stop_token_ids": [-1]},
        {"stop_token_ids": 2},
        {"allowed_token_ids": []},
        {"logit_bias": {"5": 1}},
        {"logit_bias": {5: math.nan}},
        {"ignore_eos": "no"},
        {"json_schema": "{"},
        {"json_schema": "[]"},
        {"choice": []},
        {"regex": "a", "choice": ["a"]},
        {"regex": "a", "ignore_eos": True},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_bad_value_is_refused_by_name(fields):
    with pytest.raises(RequestError, match=next(iter(fields))):
        Sampling(**fields)


@pytest.mark.parametrize("name", ["stop_token_ids", "allowed_token_ids", "logit_bias"])
def test_ids_that_the_model_lacks_are_refused(llm, name):
    with pytest.raises(RequestError, match=f"{name} holds the id 512"):
        generate(llm, **{name: {512: 1} if name == "logit_bias" else [512]})


def test_the_sequences_of_one_request_share_its_large_parts(llm):
    """Or 8,192 of them would each spell a thousand words, and be sent to the engine in full."""
    sampling = Sampling(logit_bias={5: 1.0}, allowed_token_ids=[5, 6], bad_words="a", seed=7)
    generation = llm._frontend.prepare(Request([[1], [1, 2]], sampling, choices=2))
    requests = [choice.engine_request for choice in generation.choices]
    for part in ("logit_bias", "allowed_ids", "banned"):
        assert len({id(getattr(request, part)) for request in requests}) == 1
    assert [(len(each.prompt), each.draw.seed) for each in requests] == [
        (1, 7),
        (1, 8),
        (2, 7),
        (2, 8),
    ]
