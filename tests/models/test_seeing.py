"""Images through `LLM`: the right logits, and text served whatever becomes of the vision part."""

import re

import numpy as np
import pytest

from halfbyte import LLM, RequestError, Sampling
from halfbyte.errors import SettingError
from tests.checkpoint.outcomes import edit_json, edit_tensors, rename_tensors
from tests.support import corpus
from tests.support.corpus import ERROR_BOUNDS, relative_error
from tests.support.images import SEER, image_part, seer_file, seer_messages

MIB = 1 << 20
LAYER = "vision_tower.transformer.layers"


@pytest.fixture(scope="module")
def expected():
    with np.load(seer_file("expected.npz")) as arrays:
        return dict(arrays)


@pytest.fixture(scope="module")
def messages():
    return seer_messages(image_part(seer_file("image.png").read_bytes()))


@pytest.fixture
def folder(copy_case):
    return copy_case(SEER).path


def assert_sees(llm, messages, expected, bound=ERROR_BOUNDS["fast"]):
    assert llm.tokenize(messages) == expected["input_ids"].tolist()
    assert relative_error(llm.logits(messages), expected["logits"]) < bound


def assert_only_reads(llm, messages, expected, caplog, words):
    logits = llm.logits(expected["text_input_ids"].tolist())
    assert relative_error(logits, expected["text_logits"]) < ERROR_BOUNDS["fast"]
    assert len(re.findall(f"Only text is served.*{words}", caplog.text)) == 1
    for call in (llm.logits, llm.chat):
        with pytest.raises(RequestError, match=f"images.*{words}"):
            call(messages)


@pytest.mark.parametrize("precision", ERROR_BOUNDS)
@pytest.mark.parametrize("chunk", [None, 7])
def test_an_image_gives_the_expected_logits_and_answer(messages, expected, precision, chunk):
    greedy = expected["greedy"].tolist()
    sampling = Sampling(temperature=0, max_tokens=len(greedy), ignore_eos=True)
    path = corpus.case(SEER).path
    with LLM(path, precision=precision, max_num_batched_tokens=chunk, threads=1) as llm:
        assert_sees(llm, messages, expected, ERROR_BOUNDS[precision])
        assert list(llm.chat(messages, sampling).token_ids) == greedy


def test_names_may_be_in_another_style_than_the_ignore_list(folder, messages, expected):
    def nested(name):
        name = name.replace("language_model.model.", "language_model.")
        return "lm_head.weight" if "lm_head" in name else f"model.{name}"

    rename_tensors(folder, nested)
    with edit_json(folder / "config.json") as config:
        config["tie_word_embeddings"] = True  # transformers' default, whatever is stored
    with LLM(folder, threads=1) as llm:
        assert_sees(llm, messages, expected)


def test_without_its_tower_it_serves_text(folder, messages, expected, caplog):
    with edit_tensors(folder) as tensors:
        for name in [name for name in tensors if not name.startswith("language_model.")]:
            del tensors[name]
    with LLM(folder, threads=1) as llm:
        assert_only_reads(llm, messages, expected, caplog, "the weights hold none")


@pytest.mark.parametrize("value", [np.nan, -np.inf])
@pytest.mark.parametrize(
    "module",
    [
        "vision_tower.patch_conv",
        f"{LAYER}.0.attention.q_proj",
        f"{LAYER}.1.attention.k_proj",
        f"{LAYER}.1.feed_forward.gate_proj",
        "multi_modal_projector.linear_1",
        "multi_modal_projector.linear_2",
    ],
)
def test_with_one_bad_weight_it_serves_text(folder, messages, expected, caplog, module, value):
    with edit_tensors(folder) as tensors:
        tensors[f"{module}.weight"].reshape(-1)[-1] = value
    with LLM(folder, threads=1) as llm:
        assert_only_reads(llm, messages, expected, caplog, "NaN or infinity")


def test_without_room_for_its_tower_it_serves_text(messages, expected, caplog, set_free_memory):
    set_free_memory(12 * MIB)
    with LLM(corpus.case(SEER).path, threads=1) as llm:
        assert_only_reads(llm, messages, expected, caplog, r"needs 1\d\.\d MiB of memory")


@pytest.fixture
def long_folder(folder):
    """92,500 tokens take 48 MiB, or 25 MiB in 8 bits; the tower 13 MiB; the rest 10 MiB."""
    with edit_json(folder / "config.json") as config:
        config["text_config"]["max_position_embeddings"] = 131072
    return folder


def test_the_tower_gives_way_to_a_context_that_was_asked_for(
    long_folder, messages, expected, caplog, set_free_memory
):
    set_free_memory(72 * MIB)
    with LLM(long_folder, max_model_len=92500, threads=1) as llm:
        assert_only_reads(llm, messages, expected, caplog, "With --kv-cache-dtype int8 both fit")
    for options in ({}, {"max_model_len": 92500, "kv_cache_dtype": "int8"}):
        with LLM(long_folder, threads=1, **options) as llm:
            assert_sees(llm, messages, expected)


def test_every_context_that_a_refusal_names_does_start(long_folder, caplog, set_free_memory):
    set_free_memory(34 * MIB)
    with pytest.raises(SettingError) as refusal:
        LLM(long_folder, max_model_len=92500)
    pattern = r"Use (\d+) or .* Up to (\d+) fit if only text .* int8, (\d+) tokens fit, or (\d+) if"
    contexts = map(int, re.search(pattern, str(refusal.value)).groups())
    cases = [("auto", True), ("auto", False), ("int8", True), ("int8", False)]
    for context, (cache, sees) in zip(contexts, cases, strict=True):
        caplog.clear()
        LLM(long_folder, max_model_len=context, kv_cache_dtype=cache, threads=1).close()
        assert ("Only text" not in caplog.text) == sees
