"""Drafts change no bit on a card either, where steps overlap and are replayed from graphs."""

import pytest

from halfbyte import Sampling
from halfbyte.backends.cuda.driver import interpreting
from tests.support import graph_recorder
from tests.support.cuda import cuda_llm
from tests.support.drafters import Scripted, eager
from tests.support.mtp import check_guesses, drafting_with_the_head, write_with_head
from tests.support.tiny import write_tiny

PROMPTS = [list(range(3, 30)), [7]]  # the first one's drafts cross into a new block
COMMON = {"max_tokens": 8, "ignore_eos": True, "logprobs": 0}
SAMPLINGS = [Sampling(temperature=0, **COMMON), Sampling(seed=1, repetition_penalty=1.3, **COMMON)]


@pytest.mark.slow
def test_drafts_change_no_bit(tmp_path, monkeypatch):
    if interpreting():
        graph_recorder.install(monkeypatch)
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    with cuda_llm(write_tiny(tmp_path, num_hidden_layers=1, **heads), draft="off") as llm:
        engine = llm._local.engine
        if not engine.runner.same_bits:
            pytest.skip("This card does not promise the same bits.")
        plain = llm.generate(PROMPTS, SAMPLINGS)
        answers = {tuple(p): one.token_ids for p, one in zip(PROMPTS, plain, strict=True)}
        engine.speculator = eager(Scripted(lambda one: answers[one.prompt], 0.8, 512))
        drafted = llm.generate(PROMPTS, SAMPLINGS)
    assert drafted == plain
    assert all(one.accepted for one in drafted)


@pytest.mark.slow
def test_an_mtp_head_guesses_as_transformers_layer_does(tmp_path, monkeypatch):
    if interpreting():
        graph_recorder.install(monkeypatch)
    small = {"num_hidden_layers": 1, "full_attention_interval": 1}
    folder = write_with_head(tmp_path, num_attention_heads=2, num_key_value_heads=1, **small)
    with cuda_llm(folder, draft="mtp", precision="exact") as llm:
        guesses = drafting_with_the_head(llm, depth=2)
        llm.generate([[5, 9, 7], [8]], Sampling(temperature=0, max_tokens=5, ignore_eos=True))
    monkeypatch.undo()  # transformers reads the real torch.cuda as it is imported
    check_guesses(folder, guesses)
