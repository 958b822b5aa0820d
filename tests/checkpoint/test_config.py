"""config.json and generation_config.json."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from halfbyte.checkpoint.config import GenerationDefaults, LinearScaling, Rope
from halfbyte.checkpoint.configs.overrides import Overrides
from halfbyte.checkpoint.files import Folder
from halfbyte.errors import CheckpointError
from halfbyte.models.registry import describe_hugging_face, read_config
from halfbyte.runtime.planner import plan_checkpoint
from tests.checkpoint.outcomes import assert_refused, assert_same, edit_json
from tests.models.reference import ROUNDING, our_logits, random_ids, reference_logits
from tests.support.corpus import relative_error
from tests.support.matrix import slow
from tests.support.tiny import tiny_config, tiny_tensors, write_checkpoint, write_tiny

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}


def read(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    notes = []
    return read_config(describe_hugging_face(Folder(folder), Overrides(None), notes), notes), notes


@pytest.mark.parametrize(
    "model_type", ["llama", "mistral", "ministral", "ministral3", "qwen2", "qwen3"]
)
def test_absent_keys_have_transformers_defaults(tmp_path, model_type):
    from transformers import AutoConfig

    ours, _ = read(tmp_path, {"model_type": model_type})
    theirs = AutoConfig.from_pretrained(tmp_path)
    assert ours.vocab_size == theirs.vocab_size
    assert (ours.hidden_size, ours.layers) == (theirs.hidden_size, theirs.num_hidden_layers)
    assert ours.intermediate_size == theirs.intermediate_size
    [layer] = set(ours.attention)
    assert (layer.heads, layer.kv_heads) == (theirs.num_attention_heads, theirs.num_key_value_heads)
    assert ours.norm_eps == theirs.rms_norm_eps
    assert layer.rope.theta == theirs.rope_parameters["rope_theta"]
    assert set(ours.windows) == {getattr(theirs, "sliding_window", None)}
    theirs.save_pretrained(tmp_path)
    assert read_config(describe_hugging_face(Folder(tmp_path), Overrides(None), []), []) == ours


@pytest.mark.parametrize(
    "keys",
    [
        {"rope_theta": 5e5, "rope_scaling": {"type": "linear", "factor": 2}},
        {"rope_theta": 5e5, "rope_scaling": {"rope_type": "linear", "factor": 2}},
        {"rope_parameters": {"rope_theta": 5e5, "rope_type": "linear", "factor": 2}},
        {"rope_parameters": {"rope_theta": 5e5, "type": "linear", "factor": 2}, "rope_scaling": {}},
        {"rope_parameters": {"rope_theta": 5e5}, "rope_scaling": {"type": "linear", "factor": 2}},
    ],
)
def test_rope_is_found_under_every_spelling(tmp_path, keys):
    config, notes = read(tmp_path, tiny_config(rope_theta=...) | keys)
    assert config.attention[0].rope == Rope(5e5, LinearScaling(2))
    assert (config.context, notes) == (4096, [])


def test_two_values_of_theta_are_reported(tmp_path):
    config, [note] = read(tmp_path, tiny_config(rope_parameters={"rope_theta": 1e6}))
    assert config.attention[0].rope.theta == 1e6
    assert "rope_theta" in note


def test_yarn_lengthens_the_context(tmp_path):
    assert read(tmp_path, tiny_config(rope_scaling=YARN))[0].context == 8192


def test_ministral_3_is_exact_past_its_original_context(tmp_path):
    rope = YARN | {"original_max_position_embeddings": 64, "llama_4_scaling_beta": 0.1}
    rope |= {"mscale": 1.0, "mscale_all_dim": 1.0, "rope_theta": 1e6}
    keys = {"model_type": "ministral3", "architectures": ["Ministral3ForCausalLM"], "head_dim": 32}
    keys |= {"rope_parameters": rope, "max_position_embeddings": 256}
    config = tiny_config("mistral") | keys
    del config["rope_theta"]
    plan = plan_checkpoint(write_checkpoint(tmp_path, config, tiny_tensors(config)))
    assert (plan.config.context, plan.notes) == (256, ())
    prompt = random_ids(200)
    expected = reference_logits(tmp_path, prompt)
    assert relative_error(our_logits(tmp_path, prompt), expected) < ROUNDING


@pytest.mark.parametrize(
    ("keys", "windows"),
    [
        ({"sliding_window": ...}, (4096,) * 4),
        ({"sliding_window": None}, (None,) * 4),
        ({"sliding_window": [None, 8]}, (None, 8, None, 8)),
        (
            {"sliding_window": 8, "layer_types": ["full_attention"] + ["sliding_attention"] * 3},
            (None, 8, 8, 8),
        ),
    ],
)
def test_each_layer_has_its_window(tmp_path, keys, windows):
    config, _ = read(tmp_path, tiny_config("mistral", num_hidden_layers=4, **keys))
    assert config.windows == windows


def test_a_llama_has_no_window_whatever_its_config_says(folder, tiny_checkpoint):
    with edit_json(folder / "config.json") as config:
        config["sliding_window"] = 16
    assert_same(folder, tiny_checkpoint, note="sliding_window")


def test_a_copy_of_a_known_models_code_is_never_run(folder, tiny_checkpoint):
    with edit_json(folder / "config.json") as config:
        config["auto_map"] = {"AutoModelForCausalLM": "modelling_llama.LlamaForCausalLM"}
    (folder / "modelling_llama.py").write_text("raise SystemExit")
    assert_same(folder, tiny_checkpoint)


def test_a_model_with_code_of_its_own_runs_plainly_only_if_asked(folder, tiny_checkpoint):
    with edit_json(folder / "config.json") as config:
        config["auto_map"] = {"AutoModelForCausalLM": "modeling_loop.LoopedLlamaForCausalLM"}
    assert_refused(folder, "--ignore-config-keys auto_map")
    assert_same(folder, tiny_checkpoint, note="auto_map", ignore_config_keys=("auto_map",))


def test_the_class_name_stands_in_for_the_model_type(folder, tiny_checkpoint):
    with edit_json(folder / "config.json") as config:
        del config["model_type"]
        config["architectures"] = ["LLaMAForCausalLM"]
    assert_same(folder, tiny_checkpoint)


@pytest.mark.parametrize(
    ("keys", "word"),
    [
        ({"model_type": "gemma2", "architectures": ["Gemma2ForCausalLM"]}, "Gemma2ForCausalLM"),
        ({"model_type": "olmo2", "architectures": None}, "olmo2"),
        ({"model_type": "phimoe", "num_local_experts": 8}, "phimoe"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ({"model_type": "llava", "text_config": {"model_type": "llama"}}, "llava"),
        ({"model_type": None, "architectures": None}, "model_type"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 1e6}}}, "full_attention"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "short_factor"),
        ({"rope_scaling": {"factor": 2}}, "rope_type"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "low_freq_factor"),
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"num_key_value_heads": 3}, "3 key/value heads"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"rms_norm_eps": "1e-5"}, "rms_norm_eps"),
        ({"rope_theta": float("nan")}, "rope_theta"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings"),
        ({"model_type": "mistral", "layer_types": ["linear_attention"] * 2}, "layer_types"),
        ({"model_type": "mistral", "sliding_window": [1, 2, 3]}, "sliding_window"),
    ],
)
def test_what_would_change_the_result_is_refused_by_name(folder, keys, word):
    with edit_json(folder / "config.json") as config:
        config |= keys
    assert_refused(folder, "config.json", word)


def test_an_unsupported_model_is_refused_before_its_weights_are_looked_at(folder):
    (folder / "model.safetensors").write_bytes(b"")
    with edit_json(folder / "config.json") as config:
        config["model_type"] = "gemma2"
    assert_refused(folder, "gemma2")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_by_a_windows_editor_is_read(folder, tiny_checkpoint, encoding):
    path = folder / "config.json"
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert_same(folder, tiny_checkpoint)


def test_whole_numbers_may_be_written_with_a_point(folder, tiny_checkpoint):
    with edit_json(folder / "config.json") as config:
        config |= {key: float(value) for key, value in config.items() if type(value) is int}
    assert assert_same(folder, tiny_checkpoint).eos_ids == (2,)


@pytest.mark.parametrize("text", ["", "[]", '{"a": 1,}', "[" * 100_000, "<!DOCTYPE html><html>"])
def test_a_config_that_is_no_json_object_is_refused(folder, text):
    (folder / "config.json").write_text(text)
    assert_refused(folder, "config.json")


KEYS = [
    *tiny_config("qwen3"),
    *("rope_scaling", "rope_parameters", "sliding_window", "layer_types", "max_window_layers"),
    *("use_sliding_window", "quantization_config", "text_config", "vision_config"),
]
INNER_KEYS = ["type", "factor", "mscale", "mscale_all_dim", "rope_theta", "bits", "quant_method"]
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.sampled_from(["", "yarn", "linear", "mistral3", "mistral", "gptq"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(INNER_KEYS), inner),
    max_leaves=4,
)


@pytest.mark.parametrize("tries", [40, slow(150)])
def test_any_values_in_a_config_give_a_plan_or_a_refusal(tmp_path, tries):
    folder = write_tiny(tmp_path, "qwen3")

    @settings(max_examples=tries, derandomize=True, deadline=None, database=None)
    @given(st.dictionaries(st.sampled_from(KEYS), VALUES, min_size=1, max_size=2))
    def check(changes):
        (folder / "config.json").write_text(json.dumps(tiny_config("qwen3") | changes))
        try:
            plan = plan_checkpoint(folder)
        except CheckpointError:
            return
        first = plan.config.attention[0]
        assert plan.layers[0].matrix("q").shape == (first.heads * first.head_dim, 128)

    check()


@pytest.mark.parametrize(
    ("saved", "defaults"),
    [
        ({"temperature": 0.6, "top_p": 0.9}, {"temperature": 0.6, "top_p": 0.9}),
        ({"do_sample": False, "temperature": 0.9}, {"temperature": 0.0}),
        ({"top_k": 0, "use_cache": False}, {}),
        ({"top_p": 0, "temperature": "0.5", "top_k": 20}, {"temperature": 0.5, "top_k": 1}),
    ],
)
def test_generation_defaults_are_read(folder, saved, defaults):
    (folder / "generation_config.json").write_text(json.dumps(saved))
    plan = plan_checkpoint(folder)
    assert (plan.generation, plan.notes) == (GenerationDefaults(**defaults), ())


@pytest.mark.parametrize(
    ("in_config", "in_generation", "ids", "noted"),
    [
        (2, None, (2,), 0),
        (2, [9, 2], (9, 2), 0),
        ([2, 9], 2, (2, 9), 0),
        (2, 9, (9,), 1),
        (2, [2, 32000], (2,), 1),
        (None, None, (), 0),
    ],
)
def test_end_tokens_come_from_both_files(tmp_path, in_config, in_generation, ids, noted):
    folder = write_tiny(tmp_path, eos_token_id=in_config)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": in_generation}))
    plan = plan_checkpoint(folder)
    assert (plan.eos_ids, len(plan.notes)) == (ids, noted)
