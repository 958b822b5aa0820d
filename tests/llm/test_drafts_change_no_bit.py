"""Text, ids and log-probabilities are those of draft="off", whatever the drafts are."""

import random
from dataclasses import replace

import pytest

from halfbyte import LLM, CheckpointError, Sampling
from halfbyte.engine.drafts.costs import StepCosts
from halfbyte.engine.drafts.forced import Forced
from halfbyte.frontend.request import Request
from halfbyte.llm import request_path
from halfbyte.runtime.memory import plan_memory
from halfbyte.runtime.pools import Pool
from halfbyte.text import codec
from halfbyte.text.chat.conversation import Conversation
from tests.support import corpus
from tests.support.drafters import Scripted, eager
from tests.support.matrix import exhaustive
from tests.support.tiny import write_tiny

VOCAB = 512
SCHEMA = {
    "type": "object",
    "properties": {"the_capital_of_france": {"enum": ["Paris", "Lyon"]}, "n": {"type": "boolean"}},
    "required": ["the_capital_of_france", "n"],
    "additionalProperties": False,
}
MIXED = {"layer_types": ["sliding_attention", "full_attention"]}
COMMON = {"max_tokens": 48, "logprobs": 2}
SAMPLINGS = [
    Sampling(temperature=0, **COMMON),
    Sampling(temperature=1.5, top_p=0.9, seed=1, ignore_eos=True, **COMMON),
    Sampling(seed=2, repetition_penalty=1.3, frequency_penalty=0.5, prompt_logprobs=1, **COMMON),
    Sampling(seed=3, presence_penalty=-1, logit_bias={300: 2}, min_tokens=20, **COMMON),
    Sampling(temperature=0, bad_words=["the sea", "of the", "and the"], **COMMON),
    Sampling(temperature=0, stop=[", ", "."], **COMMON),
    Sampling(seed=4, temperature=2, json_schema=SCHEMA, **COMMON),
    Sampling(seed=5, regex="([a-z]{2,5} ){6}and that is the end", repetition_penalty=1.2, **COMMON),
]
_rng = random.Random(0)
PROMPTS = [_rng.choices(range(3, VOCAB), k=length) for length in (1, 3, 20, 31, 32, 33, 70, 9)]


@pytest.fixture(autouse=True)
def _no_clock(monkeypatch):
    monkeypatch.setattr(StepCosts, "observe", lambda *_: None)
    monkeypatch.setattr("halfbyte.engine.engine._MASK_WAIT_SHARE", 1e9)
    monkeypatch.setattr("halfbyte.engine.drafts.speculator._MASK_WAIT_SECONDS", 60)


@pytest.fixture(scope="module")
def load(trained_checkpoint):
    return lambda **options: LLM(trained_checkpoint, threads=1, **options)


@pytest.fixture(scope="module")
def plain(load):
    completions = load(draft="off").generate(PROMPTS, SAMPLINGS)
    assert not any(one.drafted for one in completions)
    return completions


def memory_of(llm):
    return llm._local.engine.runner.memory


def scripted(llm, completions, accuracy):
    answers = {tuple(p): one.token_ids for p, one in zip(PROMPTS, completions, strict=True)}
    drafter = Scripted(lambda request: answers[request.prompt], accuracy, VOCAB)
    llm._local.engine.speculator = eager(drafter)
    return llm


@pytest.mark.parametrize("accuracy", [1, 0.7, 0])
def test_with_any_drafter_cold_or_cached(load, plain, accuracy):
    llm = scripted(load(), plain, accuracy)
    for _ in range(2):
        completions = llm.generate(PROMPTS, SAMPLINGS)
        assert completions == plain
        assert all(one.drafted for one in completions)
        assert all(bool(one.accepted) == bool(accuracy) for one in completions if accuracy != 0.7)


@pytest.mark.parametrize("accuracy", [exhaustive(1), 0.7, exhaustive(0)])
def test_through_preemption(load, plain, accuracy):
    llm = scripted(load(kv_cache_memory=7 * memory_of(load()).block_bytes), plain, accuracy)
    assert llm.generate(PROMPTS, SAMPLINGS) == plain
    stats = llm._local.engine.stats()
    assert (stats.preemptions > 0, stats.drafted > 0, stats.blocks_used) == (True, True, 0)


@pytest.mark.slow
@pytest.mark.usefixtures("thread_ranks")
def test_on_shards(trained_checkpoint):
    with LLM(trained_checkpoint, tensor_parallel_size=2, draft="off") as llm:
        alone = llm.generate(PROMPTS, SAMPLINGS)
        completions = scripted(llm, alone, 0.7).generate(PROMPTS, SAMPLINGS)
    assert completions == alone
    assert sum(one.accepted for one in completions) > 50


@pytest.mark.parametrize("accuracy", [1, 0.7])
def test_with_tools_and_bans_on_repeats(load, accuracy):
    tool = {"type": "function", "function": {"name": "capital", "parameters": SCHEMA}}
    chat = Conversation([{"role": "user", "content": "Hi"}], tools=[tool], tool_choice="required")
    requests = [
        Request([chat], Sampling(seed=0, max_tokens=90, logprobs=0)),
        Request([[5]], SAMPLINGS[0], no_repeat_ngram=2, share_penalty=1.0),
    ]
    template = "{{ tools | tojson }} <tool_call> {% for m in messages %}{{ m.content }}{% endfor %}"
    llm = load(draft="off", chat_template=template)
    frontend, local = request_path(llm)

    def answers():
        generations = [*map(frontend.prepare, requests)]
        local.complete(generations)
        return [generation.choices[0] for generation in generations]

    alone = answers()
    ids = {one.prompt_ids: [token.id for token in one.output.tokens] for one in alone}
    local.engine.speculator = eager(Scripted(lambda one: ids[one.prompt], accuracy, VOCAB))
    for drafted, expected in zip(answers(), alone, strict=True):
        assert drafted.output.tokens == expected.output.tokens
        assert drafted.accepted > 5
    assert alone[0].output.calls[0].name == "capital"


def test_the_tokens_that_a_grammar_forces_are_drafts(load, plain):
    llm = load()
    llm._local.engine.speculator = eager(Forced())
    (completion,) = llm.generate([PROMPTS[6]], SAMPLINGS[6])
    assert completion == plain[6]
    assert completion.accepted == completion.drafted >= 8


@pytest.mark.parametrize("draft", ["auto", "lookup"])
def test_by_default_an_answer_that_was_given_before_is_drafted(load, plain, draft):
    llm = load(draft=draft)
    _, again = (llm.generate([PROMPTS[1]], SAMPLINGS[1])[0] for _ in range(2))
    assert again == plain[1]
    assert again.accepted > 24


def test_auto_is_off_where_the_same_bits_are_not_promised(load, backend_class, monkeypatch):
    monkeypatch.setattr(backend_class, "same_bits", False)
    looping = replace(SAMPLINGS[0], allowed_token_ids=[7])
    assert load().generate([[7] * 40], looping)[0].drafted == 0
    assert load(draft="lookup").generate([[7] * 40], looping)[0].accepted > 24


def test_a_draft_model(load, plain):
    llm = load(draft=corpus.case("awq-gemm-g128").path)
    completions = [llm.generate([p], s)[0] for p, s in zip(PROMPTS, SAMPLINGS, strict=True)]
    assert completions == plain
    (answer,) = llm.generate([[{"role": "user", "content": "What is the capital of France?"}]])
    assert answer.accepted > len(answer.token_ids) / 2


def test_a_draft_model_s_memory_comes_out_of_the_cache(load, trained_checkpoint, set_free_memory):
    set_free_memory(64 << 20)
    alone, beside = (memory_of(load(draft=d)) for d in ("off", trained_checkpoint))
    assert alone.cache_bytes - beside.cache_bytes > alone.weight_bytes + alone.activation_bytes


def test_a_draft_model_s_cache_shrinks_to_what_the_model_leaves(
    load, trained_checkpoint, set_free_memory
):
    set_free_memory(1 << 30)
    alone = memory_of(load(draft="off"))
    room = alone.cache_bytes - alone.weight_bytes - alone.activation_bytes
    tight = room - (1 << 20)
    assert memory_of(load(draft=trained_checkpoint, kv_cache_memory=tight)).cache_bytes <= tight
    with pytest.raises(ValueError, match=r"That is after .* for the draft model"):
        load(draft=trained_checkpoint, kv_cache_memory=room + (1 << 20))


@pytest.mark.parametrize(
    "shape",
    [
        {"vocab_size": 500},
        exhaustive({"vocab_size": 640}),
        exhaustive({"max_position_embeddings": 64}),
        exhaustive({"architecture": "mistral", "sliding_window": 8}),
        {"architecture": "qwen2", "sliding_window": 8, "use_sliding_window": True} | MIXED,
    ],
    ids=str,
)
def test_a_draft_model_of_another_shape(load, plain, tmp_path, caplog, shape):
    llm = load(draft=write_tiny(tmp_path, **shape))
    completions = llm.generate(PROMPTS[:3], SAMPLINGS[:3]) + llm.generate(PROMPTS[6], SAMPLINGS[6])
    assert completions == [*plain[:3], plain[6]]
    assert any(one.drafted for one in completions)
    assert not caplog.records


def test_a_recurrent_draft_model_is_refused(load, trained_checkpoint, monkeypatch):
    def recurrent(*arguments):
        return replace(plan_memory(*arguments), state_pool=Pool(3, 1))

    monkeypatch.setattr("halfbyte.runtime.draft_model.plan_memory", recurrent)
    with pytest.raises(ValueError, match="cannot draft, since it has recurrent layers"):
        load(draft=trained_checkpoint)


def test_a_draft_model_makes_nothing_load_twice(load, trained_checkpoint, monkeypatch):
    read, read_codec = [], codec.read_codec
    monkeypatch.setattr(codec, "read_codec", lambda *a, **k: read.append(a) or read_codec(*a, **k))
    load(draft=trained_checkpoint)
    assert len(read) == 1


def test_only_the_start_of_a_huge_prediction_reaches_the_engine(load):
    frontend, _ = request_path(load(max_model_len=256))
    (choice,) = frontend.prepare(Request([[5]], Sampling(), prediction="🙂" * 10**6)).choices
    assert len(choice.engine_request.prediction) == 256


def test_a_step_waits_once_for_all_its_grammars_masks(load, monkeypatch):
    llm, waits = load(), []
    monkeypatch.setattr("halfbyte.engine.drafts.speculator.wait", lambda *a: waits.append(a[0]))
    llm.generate([PROMPTS[1]] * 4, SAMPLINGS[6])
    assert 0 < len(waits) < llm._local.engine.stats().steps


def test_a_draft_that_cannot_work_is_refused_by_name(load, tmp_path):
    with pytest.raises(ValueError, match="tokenizers differ"):
        load(draft=corpus.case("mistral3-vision-w4a16").path)
    with pytest.raises(ValueError, match="no MTP head"):
        load(draft="mtp")
    with pytest.raises(ValueError, match="draft must be auto, off, lookup"):
        load(draft=False)
    with pytest.raises(CheckpointError, match="--draft takes auto, off, lookup, mtp or a model"):
        load(draft=tmp_path / "absent")
