"""A checkpoint's MTP head drafts. Exact acceptance would hide a wrong one, so its logits count."""

import numpy as np
import pytest

from halfbyte import LLM, CheckpointError, Sampling
from halfbyte.inspection.report import build_report
from halfbyte.options import Settings
from tests.checkpoint.outcomes import edit_tensors
from tests.models.reference import random_ids
from tests.support import corpus
from tests.support.matrix import slow
from tests.support.mtp import check_guesses, drafting_with_the_head, write_with_head
from tests.support.qwen3_5 import MOE, write_gguf

PROMPTS = [random_ids(60), [7], [*random_ids(60)[:55], 9]]
SAMPLING = Sampling(seed=0, max_tokens=7, ignore_eos=True, logprobs=1)
EXACT = {"precision": "exact", "threads": 1}


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return write_with_head(tmp_path_factory.mktemp("mtp"))


def guesses_of(model, **options):
    with LLM(model, **EXACT | options) as llm:
        guesses = drafting_with_the_head(llm, depth=3)
        completions = llm.generate(PROMPTS[:2], SAMPLING) + llm.generate(PROMPTS[2:], SAMPLING)
        llm._local.engine.check()
    assert completions[2].cached_tokens
    return guesses


def test_its_logits_are_those_of_transformers_layer_after_chunks_and_prefixes(dense):
    check_guesses(dense, guesses_of(dense, max_num_batched_tokens=13))


@pytest.mark.slow
@pytest.mark.usefixtures("thread_ranks")
def test_so_they_are_with_experts_on_two_ranks(tmp_path):
    folder = write_with_head(tmp_path, **MOE)
    check_guesses(folder, guesses_of(folder, tensor_parallel_size=2, threads=2))


def test_a_gguf_files_head_is_its_sources(tmp_path, dense):
    check_guesses(dense, guesses_of(write_gguf(dense, tmp_path / "model.gguf", joined=True))[:2])


@pytest.mark.parametrize("precision", ["fast", slow("exact")])
def test_it_changes_no_bit(dense, precision):
    with LLM(dense, threads=1, precision=precision, draft="off") as llm:
        plain, logits = llm.generate(PROMPTS, SAMPLING), llm.logits(PROMPTS[0])
    with LLM(dense, threads=1, precision=precision) as llm:
        assert (guesses := drafting_with_the_head(llm, depth=3)) == []
        assert llm.generate(PROMPTS, SAMPLING) == plain
        np.testing.assert_array_equal(llm.logits(PROMPTS[0]), logits)
    assert guesses


def test_by_default_a_head_that_is_right_is_accepted_at_any_temperature(tmp_path):
    """With layers that add nothing, the next token follows from the last one's embedding alone."""
    folder = write_with_head(tmp_path)
    with edit_tensors(folder) as tensors:
        for name, values in tensors.items():
            if any(part in name for part in ("o_proj", "out_proj", "down_proj", "norm")):
                tensors[name] = np.zeros_like(values)
        tensors["mtp.fc.weight"] = np.eye(64, 128, dtype=np.float32)
    with LLM(folder, **EXACT) as llm:
        [done] = llm.generate([[5, 6]], Sampling(seed=1, max_tokens=12, ignore_eos=True))
    assert done.accepted == done.drafted > 0


def test_a_head_that_does_not_fit_its_config_is_refused_only_if_it_is_asked_for(tmp_path):
    folder = write_with_head(tmp_path)
    with edit_tensors(folder) as tensors:
        del tensors["mtp.fc.weight"]
    report = build_report(Settings(str(folder)))
    assert not report.refusals
    assert any("MTP head is not used" in note and "mtp.fc" in note for note in report.notes)
    with pytest.raises(CheckpointError, match=r"mtp\.fc"):
        LLM(folder, draft="mtp")


def test_it_is_left_out_where_it_would_shorten_the_context(dense):
    def memory(**options):
        with LLM(dense, threads=1, **options) as llm:
            return llm._local.engine.runner.memory

    plain = memory(draft="lookup")
    assert memory().weight_bytes > plain.weight_bytes
    tight = {"kv_cache_memory": plain.bytes_for(512)}
    assert not memory(**tight).mtp
    assert memory(**tight, draft="mtp").mtp


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["-base", "-ct-w4a16", "_moe-base", "_moe-gguf-q4-k-m"])
def test_the_corpus_has_heads_as_real_writers_store_them(name):
    with LLM(corpus.case(f"qwen3_5{name}").path, threads=1, draft="mtp") as llm:
        guesses = drafting_with_the_head(llm, depth=2)
        llm.generate([[5, 6]], SAMPLING)
    assert len(guesses[0].draft) == 2
