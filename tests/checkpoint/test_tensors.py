"""Names and shapes against the config. Every tensor is used, harmless, or a reason to refuse."""

import numpy as np
import pytest

from halfbyte import LLM, RequestError
from halfbyte.runtime.planner import plan_checkpoint
from tests.checkpoint.outcomes import (
    assert_refused,
    assert_same,
    edit_json,
    edit_tensors,
    rename_tensors,
)
from tests.support.tiny import write_tiny

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
ONES = np.ones(128, np.float32)


@pytest.mark.parametrize(
    ("text", "head", "vision"),
    [
        ("language_model.model.", "language_model.lm_head", ""),
        ("model.language_model.", "lm_head", "model."),
    ],
)
@pytest.mark.parametrize("model_type", ["mistral3", "llava"])
def test_the_text_part_of_a_model_that_sees_is_read(tmp_path, text, head, vision, model_type):
    clean, folder = (write_tiny(tmp_path / name, "mistral") for name in ("clean", "model"))
    rename_tensors(folder, lambda name: name.replace("model.", text).replace("lm_head", head))
    with edit_tensors(folder) as tensors:
        tensors[f"{vision}vision_tower.transformer.layers.0.attention.q_proj.weight"] = ONES
        tensors[f"{vision}multi_modal_projector.linear_1.weight"] = ONES
    with edit_json(folder / "config.json") as config:
        nested = {key: config.pop(key) for key in list(config)}
        del nested["tie_word_embeddings"]
        config |= {"model_type": model_type, "text_config": nested}
        config["vision_config"] = {"model_type": "pixtral"}
    plan = assert_same(folder, clean, note="Only text is served")
    assert (plan.vision, plan.eos_ids) == (None, (2,))
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
    with LLM(folder, threads=1) as llm, pytest.raises(RequestError, match=r"(?i)images"):
        llm.chat([{"role": "user", "content": [image]}])


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: f"base_model.model.{name}",
        lambda name: f"_orig_mod.{name}",
        lambda name: f"module._orig_mod.{name}",
        lambda name: name.replace("_proj.", "_proj.base_layer."),
        lambda name: name.replace(".self_attn", "._checkpoint_wrapped_module.self_attn"),
        lambda name: name.replace(".mlp", "._fsdp_wrapped_module._checkpoint_wrapped_module.mlp"),
        lambda name: name.removeprefix("model."),
    ],
)
def test_training_wrappers_in_names_are_seen_through(folder, tiny_checkpoint, rename):
    rename_tensors(folder, rename)
    assert_same(folder, tiny_checkpoint)


def test_one_weight_under_two_names_is_refused(folder):
    with edit_tensors(folder) as tensors:
        tensors["_orig_mod.model.norm.weight"] = ONES
    assert_refused(folder, "_orig_mod.model.norm.weight", "two names")


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.0.self_attn.rotary_emb.inv_freq",
        "model.rotary_emb.inv_freq",
        "model.layers.1.self_attn.k_scale",
        "gptq_groupsize",
        "v_head.summary.weight",
    ],
)
def test_a_harmless_tensor_is_passed_over(folder, tiny_checkpoint, name):
    with edit_tensors(folder) as tensors:
        tensors[name] = ONES
    assert_same(folder, tiny_checkpoint)


@pytest.mark.parametrize(
    "name",
    [
        "score.weight",
        "rope_freqs.weight",
        "model.layers.2.input_layernorm.weight",
        "model.layers.0.input_layernorm.bias",
        "model.layers.0.self_attn.q_norm.weight",
        "model.layers.0.self_attn.sinks",
        "model.layers.0.mlp.act_fn.scales",
        "model.layers.0.mlp.up_proj.pre_quant_scale",
        "model.layers.0.mlp.experts.0.up_proj.weight",
        "model.layers.0.self_attn.q_proj.lora_A.default.weight",
        "model.embed_tokens.bias",
    ],
)
def test_an_unexplained_tensor_is_refused(folder, name):
    with edit_tensors(folder) as tensors:
        tensors[name] = ONES
    assert_refused(folder, name)


@pytest.mark.parametrize(
    ("architecture", "name"),
    [
        ("llama", EMBEDDING),
        ("llama", HEAD),
        ("llama", "model.norm.weight"),
        ("llama", "model.layers.1.mlp.down_proj.weight"),
        ("qwen2", "model.layers.1.self_attn.k_proj.bias"),
        ("qwen3", "model.layers.0.self_attn.k_norm.weight"),
    ],
)
def test_a_missing_tensor_is_refused(tmp_path, architecture, name):
    with edit_tensors(write_tiny(tmp_path, architecture)) as tensors:
        del tensors[name]
    assert_refused(tmp_path, name.removeprefix("model."))


@pytest.mark.parametrize(
    ("key", "value", "tensor"),
    [
        ("intermediate_size", 256, "gate_proj"),
        ("num_key_value_heads", 4, "k_proj"),
        ("hidden_size", 64, "embed_tokens"),
        ("num_hidden_layers", 3, "layers.2"),
    ],
)
def test_another_models_config_is_refused(folder, key, value, tensor):
    with edit_json(folder / "config.json") as config:
        config[key] = value
    assert_refused(folder, tensor)


def test_a_norm_that_is_not_finite_is_refused_by_the_plan(folder):
    with edit_tensors(folder) as tensors:
        tensors["model.norm.weight"] = ONES * np.nan
    assert_refused(folder, "model.norm.weight")


@pytest.mark.parametrize("keep_embedding", [True, False])
def test_a_tied_head_may_be_stored_too_or_alone(tmp_path, keep_embedding):
    clean, folder = (write_tiny(tmp_path / name, tie_word_embeddings=True) for name in "ab")
    with edit_tensors(folder) as tensors:
        tensors[HEAD] = tensors[EMBEDDING].copy() if keep_embedding else tensors.pop(EMBEDDING)
    assert assert_same(folder, clean).tied


def test_a_stored_head_that_differs_in_its_last_value_outranks_the_tie(tmp_path):
    with edit_tensors(write_tiny(tmp_path, tie_word_embeddings=True, vocab_size=4096)) as tensors:
        tensors[HEAD] = tensors[EMBEDDING].copy()
        tensors[HEAD][-1, -1] = 7
    plan = plan_checkpoint(tmp_path)
    assert not plan.tied
    assert plan.head.load().dequantize()[-1, -1] == 7
    assert ["stored head is used" in note for note in plan.notes] == [True]


def test_rows_decide_the_vocabulary(tmp_path):
    clean, folder = (write_tiny(tmp_path / name, vocab_size=516) for name in "ab")
    with edit_json(folder / "config.json") as config:
        config["vocab_size"] = 512
    assert assert_same(folder, clean, note="516 rows").config.vocab_size == 516


def test_a_padded_head_is_cut_to_the_embedding(folder, tiny_checkpoint):
    with edit_tensors(folder) as tensors:
        tensors[HEAD] = np.pad(tensors[HEAD], ((0, 32), (0, 0)))
    assert_same(folder, tiny_checkpoint, note="544 rows")


def test_a_head_with_too_few_rows_is_refused(folder):
    with edit_tensors(folder) as tensors:
        tensors[HEAD] = tensors[HEAD][:500]
    assert_refused(folder, HEAD, 500, 512)


@pytest.mark.parametrize(
    ("architecture", "key", "name"),
    [
        ("llama", "attention_bias", "q_proj"),
        ("llama", "mlp_bias", "gate_proj"),
        ("qwen3", "attention_bias", "q_proj"),
        ("mistral", "attention_bias", "q_proj"),
        ("mistral", "qkv_bias", "q_proj"),
        ("qwen2", "mlp_bias", "gate_proj"),
    ],
)
def test_declared_biases_that_are_absent_are_refused(tmp_path, architecture, key, name):
    clean, folder = (write_tiny(tmp_path / side, architecture) for side in "ab")
    with edit_json(folder / "config.json") as config:
        config[key] = True
    assert_refused(folder, f"{name}.bias")
    assert_same(folder, clean, hf_overrides={key: False})


def test_qwen2s_attention_bias_declares_only_the_three_that_it_always_has(tmp_path):
    clean, folder = (write_tiny(tmp_path / side, "qwen2") for side in "ab")
    with edit_json(folder / "config.json") as config:
        config["attention_bias"] = True
    assert_same(folder, clean)


def test_a_stored_bias_outranks_the_config(tmp_path):
    clean, folder = (write_tiny(tmp_path / name, attention_bias=True) for name in "ab")
    with edit_json(folder / "config.json") as config:
        config["attention_bias"] = False
    assert assert_same(folder, clean).layers[0].matrix("o").bias.load().any()
