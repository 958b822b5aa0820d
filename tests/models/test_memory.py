"""What fits is worked out before any weight is read, and what does not fit says what would."""

import re

import pytest

from halfbyte import LLM, CheckpointError, RequestError, Sampling
from halfbyte.errors import SettingError
from halfbyte.runtime.memory import format_bytes
from tests.support.tiny import write_tiny

MIB = 1 << 20
# Of the tiny model: layers x KV heads x dim x (key, value) x 16 bits. A back end may add a little.
TOKEN_BYTES = 2 * 2 * 32 * 2 * 2
ONE_TOKEN = Sampling(temperature=0, max_tokens=1)


@pytest.fixture(scope="module")
def long_model(tmp_path_factory):
    """1.6 MiB of weights, and a context that would take 64 MiB."""
    folder = tmp_path_factory.mktemp("long")
    return write_tiny(folder, "mistral", max_position_embeddings=131072)


def test_it_starts_with_the_context_that_fits_and_says_so(long_model, set_free_memory, caplog):
    set_free_memory(8 * MIB)
    with LLM(long_model, threads=1) as llm:
        [said] = re.findall(r"context is ([\d,]+) tokens, not the model's 131,072", caplog.text)
        context = int(said.replace(",", ""))
        assert MIB < context * TOKEN_BYTES < 6 * MIB
        assert len(llm.generate([[5] * (context - 1)], ONE_TOKEN)[0].token_ids) == 1
        with pytest.raises(RequestError):
            llm.generate([[5] * (context + 1)], ONE_TOKEN)


def test_a_context_that_fits_is_not_remarked_on(long_model, set_free_memory, caplog):
    set_free_memory(100 * MIB)
    LLM(long_model, threads=1).close()
    assert "context" not in caplog.text


def test_a_context_that_was_asked_for_and_does_not_fit_names_the_longest_that_does(
    long_model, set_free_memory
):
    set_free_memory(8 * MIB)
    with pytest.raises(SettingError, match=r"is 65,536, but that needs 3\d\.\d MiB") as refusal:
        LLM(long_model, max_model_len=65536)
    longest = int(re.search(r"Use (\d+) or less", str(refusal.value))[1])
    LLM(long_model, max_model_len=longest, threads=1).close()
    with pytest.raises(SettingError):
        LLM(long_model, max_model_len=longest + 1)


def test_92500_tokens_start_if_they_fit_and_the_8_bit_cache_is_named_if_it_would_do(
    long_model, set_free_memory
):
    set_free_memory(64 * MIB)
    LLM(long_model, max_model_len=92500, threads=1).close()
    set_free_memory(40 * MIB)
    with pytest.raises(SettingError, match="With --kv-cache-dtype int8, 92,500 tokens fit"):
        LLM(long_model, max_model_len=92500)
    LLM(long_model, max_model_len=92500, kv_cache_dtype="int8", threads=1).close()


def test_an_8_bit_cache_that_would_not_do_is_named_with_its_own_limit(long_model, set_free_memory):
    set_free_memory(16 * MIB)
    with pytest.raises(SettingError) as refusal:
        LLM(long_model, max_model_len=92500)
    wide, narrow = map(int, re.search(r"Use (\d+) .* int8, (\d+) ", str(refusal.value)).groups())
    assert 1.8 < narrow / wide < 2
    LLM(long_model, max_model_len=narrow, kv_cache_dtype="int8", threads=1).close()
    with pytest.raises(SettingError, match=r"or leave it unset\.$"):
        LLM(long_model, max_model_len=92500, kv_cache_dtype="int8")


def test_a_sliding_window_needs_a_cache_of_its_own_length_only(tmp_path, set_free_memory):
    folder = write_tiny(tmp_path, "mistral", max_position_embeddings=131072, sliding_window=16)
    set_free_memory(8 * MIB)
    LLM(folder, max_model_len=92500, threads=1).close()


def test_a_context_longer_than_the_models_own_is_refused(tiny_checkpoint):
    with pytest.raises(SettingError, match=r"2,049, but .* a context of 2,048 tokens. Use 2048"):
        LLM(tiny_checkpoint, max_model_len=2049)


def test_weights_that_do_not_fit_are_refused_unread(long_model, set_free_memory, spy_on_backend):
    loads = spy_on_backend("load_linear")
    set_free_memory(MIB)
    with pytest.raises(CheckpointError, match=r"1\.25 MiB for weights\), but 1\.00 MiB is free"):
        LLM(long_model)
    assert loads == []


@pytest.mark.parametrize(("free", "method"), [(4 * MIB, "int8"), (int(2.7 * MIB), "int4")])
def test_the_refusal_suggests_a_quantization_that_does_fit(tmp_path, set_free_memory, free, method):
    folder = write_tiny(tmp_path, num_hidden_layers=20)
    set_free_memory(free)
    with pytest.raises(CheckpointError, match=f"With --quantize {method} "):
        LLM(folder, max_num_batched_tokens=8)
    with LLM(folder, quantize=method, max_num_batched_tokens=8, threads=1) as llm:
        assert len(llm.generate([[5, 6]], ONE_TOKEN)[0].token_ids) == 1


def test_the_refusal_blames_a_huge_batch_when_that_is_the_cause(tiny_checkpoint, set_free_memory):
    set_free_memory(64 * MIB)
    with pytest.raises(CheckpointError, match="With --max-num-batched-tokens 512, not 100000,"):
        LLM(tiny_checkpoint, max_num_batched_tokens=100_000)


def test_quantizing_is_not_suggested_for_a_quantized_model(trained_checkpoint, set_free_memory):
    set_free_memory(MIB)
    with pytest.raises(CheckpointError, match="Free some memory"):
        LLM(trained_checkpoint)


@pytest.mark.parametrize(("precision", "context"), [("fast", 192), ("exact", 96)])
def test_a_cache_of_a_given_size_sets_the_context(tiny_checkpoint, caplog, precision, context):
    LLM(tiny_checkpoint, precision=precision, kv_cache_memory=220 * TOKEN_BYTES, threads=1).close()
    assert f"context is {context} tokens" in caplog.text


@pytest.mark.parametrize("size", [100, 64 * MIB])
def test_a_cache_size_that_cannot_work_is_refused(tiny_checkpoint, set_free_memory, size):
    set_free_memory(64 * MIB)
    with pytest.raises(SettingError, match=r"takes 1\d\.\d KiB, and the weights leave room for 5"):
        LLM(tiny_checkpoint, kv_cache_memory=size)


@pytest.mark.parametrize(
    ("count", "words"),
    [
        (0, "0 B"),
        (1023, "1023 B"),
        (1024, "1.00 KiB"),
        (200 * MIB, "200 MiB"),
        (1 << 52, "4096 TiB"),
    ],
)
def test_sizes_read_well(count, words):
    assert format_bytes(count) == words
