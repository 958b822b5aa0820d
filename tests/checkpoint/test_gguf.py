"""GGUF files: finding them, their parts, and their metadata."""

import shutil

import gguf
import numpy as np
import pytest

from halfbyte.checkpoint.config import YarnScaling
from halfbyte.runtime.planner import plan_checkpoint
from tests.checkpoint.outcomes import (
    LFS_POINTER,
    assert_refused,
    assert_same,
    assert_same_weights,
    rewrite_gguf,
)
from tests.models.twins import write_gguf
from tests.support import corpus
from tests.support.tiny import write_tiny


@pytest.fixture
def clean():
    return corpus.case("gguf-q4-k-m").path


@pytest.mark.parametrize(
    ("content", "word"),
    [
        (LFS_POINTER.encode(), "LFS"),
        (b"<!DOCTYPE html>\n<html><body>Sign in</body></html>", "HTML"),
        (b"tjgg" + bytes(100), "ggjt"),
        (b"fmgg" + bytes(100), "ggmf"),
    ],
)
def test_a_file_that_is_not_gguf_is_refused_as_what_it_is(tmp_path, content, word):
    (tmp_path / "x.gguf").write_bytes(content)
    assert word.lower() in assert_refused(tmp_path, "x.gguf").lower()


def test_a_truncated_file_is_refused_with_its_size(tmp_path, clean):
    (tmp_path / "x.gguf").write_bytes(clean.read_bytes()[:500_000])
    assert "500000" in assert_refused(tmp_path, "x.gguf").replace(",", "")


def test_padding_after_the_last_tensor_is_harmless(tmp_path, clean):
    (tmp_path / "x.gguf").write_bytes(clean.read_bytes() + bytes(28))
    assert_same(tmp_path / "x.gguf", clean)


def test_a_file_without_a_suffix_is_known_by_its_content(tmp_path, clean):
    assert_same(shutil.copyfile(clean, tmp_path / "sha256-0a1b2c"), clean)


def test_a_split_model_loads_from_any_part_or_its_folder(tmp_path, clean):
    rewrite_gguf(clean, tmp_path / "x.gguf", split_max_tensors=8)
    parts = sorted(tmp_path.iterdir())
    assert len(parts) == 3
    for model in (tmp_path, *parts):
        assert_same(model, clean)


@pytest.mark.parametrize("number", [1, 3])
def test_a_missing_part_is_named(tmp_path, clean, number):
    rewrite_gguf(clean, tmp_path / "x.gguf", split_max_tensors=8)
    absent = tmp_path / f"x-0000{number}-of-00003.gguf"
    absent.unlink()
    assert_refused(tmp_path, absent.name)
    assert_refused(tmp_path / "x-00002-of-00003.gguf", absent.name)


@pytest.mark.parametrize("given", ["", "x.gguf.part1of2", "x.gguf.part2of2"])
def test_a_file_cut_in_pieces_must_be_joined(tmp_path, clean, given):
    whole = clean.read_bytes()
    (tmp_path / "x.gguf.part1of2").write_bytes(whole[:300_001])
    (tmp_path / "x.gguf.part2of2").write_bytes(whole[300_001:])
    assert "join" in assert_refused(tmp_path / given).lower()


def test_the_joined_file_is_preferred_to_its_pieces_and_companions(tmp_path, clean):
    shutil.copyfile(clean, tmp_path / "x.gguf")
    for name in ("x.gguf.part1of2", "calibration.bin", "mmproj-x.gguf"):
        (tmp_path / name).touch()
    assert_same(tmp_path, clean, note="mmproj-x.gguf")


@pytest.mark.parametrize("name", ["ggml-model-Q4_K_M.gguf", "x-Q4_K_M-imatrix.gguf"])
def test_a_model_is_told_from_its_companions_whatever_its_name(tmp_path, clean, name):
    shutil.copyfile(clean, tmp_path / name)
    for companion in ("imatrix.gguf", "Qwen3-8B-imatrix.gguf", "mmproj-F16.gguf"):
        (tmp_path / companion).touch()
    assert_same(tmp_path, clean, note="mmproj-F16.gguf")
    assert_same(f"{tmp_path}:Q4_K_M", clean, note="mmproj-F16.gguf")


def test_one_of_several_quantizations_is_chosen_openly(tmp_path, clean):
    for name in ("x.Q4_K_S.gguf", "x.Q8_0.gguf", "x-BF16.gguf", "mmproj-x-F16.gguf"):
        (tmp_path / name).touch()
    assert_refused(tmp_path, "x.Q4_K_S.gguf", "x.Q8_0.gguf")
    assert_refused(f"{tmp_path}:Q4_K", "no Q4_K file", "x.Q4_K_S.gguf")
    assert_refused(f"{tmp_path}:F16", "no F16 file")
    (tmp_path / "mmproj-x-F16.gguf").unlink()
    shutil.copyfile(clean, tmp_path / "x.Q4_K_M.gguf")
    assert_same(tmp_path, clean, note="x.Q4_K_M.gguf")
    shutil.copyfile(clean, tmp_path / "x.Q8_0.gguf")
    assert list(assert_same(f"{tmp_path}:q8_0", clean).files) == [str(tmp_path / "x.Q8_0.gguf")]


def test_a_type_is_not_mistaken_for_one_that_ends_the_same(tmp_path, clean):
    shutil.copyfile(clean, tmp_path / "x-Q2_K.gguf")
    (tmp_path / "x-IQ2_K.gguf").touch()
    assert_same(f"{tmp_path}:Q2_K", clean)


@pytest.mark.parametrize(
    ("architecture", "keys", "gguf_architecture"),
    [
        ("mistral", {"hidden_size": 160, "head_dim": 32}, "llama"),
        ("llama", {"attention_bias": True, "tie_word_embeddings": True}, "llama"),
        ("qwen2", {}, "qwen2"),
        ("qwen3", {}, "qwen3"),
    ],
)
def test_rows_come_in_hugging_faces_order(tmp_path, architecture, keys, gguf_architecture):
    source = write_tiny(tmp_path / "source", architecture, **keys)
    twin = plan_checkpoint(write_gguf(source, tmp_path / "x.gguf", gguf_architecture))
    assert_same_weights(twin, plan_checkpoint(source))


def test_mistral3_has_llamas_row_order_and_its_own_yarn(tmp_path, clean):
    fields = gguf.GGUFReader(clean).fields.items()
    own = {key.removeprefix("llama."): f.contents() for key, f in fields if key[:6] == "llama."}
    own |= {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0}
    own |= {"rope.scaling.original_context_length": 128, "rope.scaling.yarn_log_multiplier": 1.0}
    own |= {"attention.temperature_scale": 0.1}
    metadata = {f"mistral3.{key}": value for key, value in own.items()}
    metadata["general.architecture"] = "mistral3"
    plan = plan_checkpoint(rewrite_gguf(clean, tmp_path / "x.gguf", metadata))
    assert_same_weights(plan, plan_checkpoint(clean))
    layer = plan.config.attention[0]
    assert (layer.rope.scaling, plan.config.context) == (YarnScaling(4, 128, 1), 512)
    assert layer.query_scaling == pytest.approx((0.1, 128))


@pytest.mark.parametrize("divisors", [np.zeros(16), np.ones(8)])
def test_impossible_rope_divisors_are_refused(folder, tmp_path, divisors):
    def add(writer):
        writer.add_tensor("rope_freqs.weight", divisors.astype(np.float32))

    assert_refused(write_gguf(folder, tmp_path / "x.gguf", describe=add), "rope_freqs.weight")


@pytest.mark.parametrize("name", ["ffn_down.0.weight", "ffn_down_exps.weight"])
def test_experts_in_a_dense_model_are_refused_as_experts(tmp_path, clean, name):
    rewrite_gguf(clean, tmp_path / "x.gguf", {}, lambda n: n.replace("ffn_down.weight", name))
    assert_refused(tmp_path, "experts")


@pytest.mark.parametrize(
    ("metadata", "word"),
    [
        ({"general.architecture": "falcon"}, "falcon"),
        ({"general.type": "adapter"}, "LoRA"),
        ({"llama.rope.scaling.type": "longrope"}, "rope_factors_short"),
        ({"llama.rope.dimension_count": 32}, "rope.dimension_count"),
        ({"llama.attention.causal": False}, "attention.causal"),
        ({"llama.attention.head_count_kv": [2, 1]}, "head_count_kv"),
        ({"llama.attention.value_scale": 0.7}, "--ignore-config-keys llama.attention.value_scale"),
        ({"llama.rope.pattern": [True, False]}, "rope.pattern"),
        ({"llama.rope.freq_base_swa": 50.0}, "freq_base_swa"),
        ({"prism.hadamard.version": 1}, "rotated inputs"),
    ],
)
def test_metadata_that_would_change_the_result_is_refused(tmp_path, clean, metadata, word):
    assert_refused(rewrite_gguf(clean, tmp_path / "x.gguf", metadata), word)


def test_keys_that_are_unset_harmless_or_overruled_change_nothing(tmp_path, clean):
    metadata = {
        "llama.attention.value_scale": 0.0,
        "llama.use_parallel_residual": True,
        "llama.rope.scaling.finetuned": True,
        "llama.pooling_type": 3,
        "llama.novel": 2,
        "publisher.convert_type": "hf",
    }
    model = rewrite_gguf(clean, tmp_path / "x.gguf", metadata)
    assert_same(model, clean, note="llama.novel", ignore_config_keys=("llama.novel",))


@pytest.mark.parametrize("architecture", ["llama", "qwen2"])
@pytest.mark.parametrize("quantized", [False, True])
def test_joined_queries_keys_and_values_are_taken_apart(tmp_path, architecture, quantized):
    source = write_tiny(tmp_path / "source", architecture)
    apart = write_gguf(source, tmp_path / "apart.gguf", architecture, quantized=quantized)
    joined = write_gguf(source, tmp_path / "x.gguf", architecture, quantized=quantized, join=True)
    assert "blk.1.attn_qkv.weight" in [tensor.name for tensor in gguf.GGUFReader(joined).tensors]
    assert_same(joined, apart)
    fewer = {"general.architecture": architecture, f"{architecture}.attention.head_count_kv": 1}
    assert_refused(rewrite_gguf(joined, tmp_path / "y.gguf", fewer), "attn_qkv", "rows")


def test_an_unknown_tensor_type_is_refused_with_its_tensor(tmp_path, clean):
    content, name = bytearray(clean.read_bytes()), b"blk.0.attn_q.weight"
    content[content.index(name) + len(name) + 4 + 2 * 8] = 222  # after its rank and two sizes
    (tmp_path / "x.gguf").write_bytes(content)
    assert_refused(tmp_path, name.decode(), 222)


def test_sampling_defaults_and_end_tokens_come_from_the_file(tmp_path, clean):
    metadata = {"general.sampling.temp": 0.5, "tokenizer.ggml.eot_token_id": 9}
    plan = plan_checkpoint(rewrite_gguf(clean, tmp_path / "x.gguf", metadata))
    assert (plan.generation.temperature, plan.bos_id, plan.eos_ids) == (0.5, 1, (2, 9))
    assert len(plan.tokenizer.gguf["tokenizer.ggml.tokens"]) == 512
