"""PEFT adapters: where they are found, what is honoured, and what is refused."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

from halfbyte.runtime.planner import plan_checkpoint
from halfbyte.text.codec import load_codec
from tests.checkpoint.outcomes import (
    assert_refused,
    assert_same,
    contents,
    edit_json,
    edit_tensors,
    rewrite_gguf,
)
from tests.models.reference import ROUNDING, logits_of, our_logits, random_ids, reference_model
from tests.support import corpus
from tests.support.tiny import write_tiny

CASE, CONFIG, WEIGHTS = "bnb-nf4-lora", "adapter_config.json", "adapter_model.safetensors"
Q_PROJ = "base_model.model.model.layers.0.self_attn.q_proj"
PROMPT = random_ids(30)
TIED = {"tie_word_embeddings": True}
BIASED = {"attention_bias": True}
ENDS = ["embed_tokens", "lm_head"]

# The base's config, the adapter's, and the vocabulary that training resized it to.
TRAININGS = {
    "regex-targets": ({}, {"target_modules": r".*\.1\.mlp\.(up|down)_proj"}, None),
    "some-layers": ({}, {"layers_to_transform": [1], "exclude_modules": ["v_proj"]}, None),
    "regex-patterns": (
        {},
        {"rank_pattern": {r"0\.self_attn\.q_proj": 2}, "alpha_pattern": {"^model.*v_proj": 3}},
        None,
    ),
    "trained-biases": (BIASED, {"bias": "all"}, None),
    "trained-biases-of-targets": (BIASED, {"bias": "lora_only"}, None),
    "saved-norms-and-mlp": ({}, {"modules_to_save": ["input_layernorm", "norm", "mlp"]}, None),
    "saved-ends": ({}, {"modules_to_save": ENDS}, None),
    "saved-ends-resized": ({}, {"modules_to_save": ENDS}, 520),
    "resized-only": ({}, {}, 520),
    "lora-on-resized-ends": ({}, {"target_modules": ENDS}, 520),
    "tied-saved-embedding": (TIED, {"modules_to_save": ["embed_tokens"]}, None),
    "tied-saved-head": (TIED, {"modules_to_save": ["lm_head"]}, None),
    "tied-saved-head-resized": (TIED, {"modules_to_save": ["lm_head"]}, 520),
    "tied-saved-embedding-resized": (TIED, {"modules_to_save": ["embed_tokens"]}, 520),
    "tied-resized-only": (TIED, {}, 520),
    "tied-lora-on-resized-embedding": (TIED, {"target_modules": ["embed_tokens"]}, 520),
    "kept-tied-saved": (TIED, {"modules_to_save": ENDS[:1], "ensure_weight_tying": True}, None),
    "kept-tied-lora": (TIED, {"target_modules": ENDS[:1], "ensure_weight_tying": True}, None),
}


def train(base, settings, rows=None):
    """A PEFT model whose every trainable parameter has moved."""
    import torch
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    model = reference_model(base)
    if rows:
        model.resize_token_embeddings(rows, mean_resizing=False)
    usual = {"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "v_proj"]}
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **usual | settings))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.1 * torch.randn_like(parameter)
    return model.eval()


@pytest.fixture
def case(copy_case):
    return copy_case(CASE)


@pytest.fixture
def clean():
    return plan_checkpoint(corpus.case(CASE).path, adapter=corpus.case(CASE).adapter)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("name", TRAININGS)
def test_a_saved_adapter_gives_the_logits_of_the_model_that_was_trained(tmp_path, name):
    config, settings, rows = TRAININGS[name]
    model = train(write_tiny(tmp_path / "base", **config), settings, rows)
    model.save_pretrained(tmp_path / "adapter")
    found = our_logits(tmp_path / "adapter", PROMPT, tokenizer=tmp_path / "base" if rows else None)
    assert corpus.relative_error(found, logits_of(model, PROMPT)) < ROUNDING


def test_a_pickled_adapter_loads(folder, tmp_path):
    model = train(folder, {})
    model.save_pretrained(tmp_path / "safe")
    model.save_pretrained(tmp_path / "pickled", safe_serialization=False)
    assert_same(
        folder, plan_checkpoint(folder, adapter=tmp_path / "safe"), adapter=tmp_path / "pickled"
    )


def test_a_model_saved_with_its_adapter_still_wrapped_is_applied_or_refused(folder):
    model = train(folder, {"modules_to_save": ["lm_head"]})
    state = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    save_file(state, folder / "model.safetensors")
    assert_refused(folder, "unmerged LoRA", CONFIG)
    model.peft_config["default"].save_pretrained(folder)
    assert corpus.relative_error(our_logits(folder, PROMPT), logits_of(model, PROMPT)) < ROUNDING


@pytest.mark.parametrize("given", ["", WEIGHTS, CONFIG])
def test_an_adapter_finds_its_base(case, clean, given):
    shutil.copy(case.path / "config.json", case.adapter)  # some trainers save it too
    (case.adapter / "optimizer.pt").write_text("not weights")
    assert_same(case.adapter / given, clean, note="LoRA adapter")


def test_a_trainers_checkpoint_is_an_adapter_despite_its_state(case, clean):
    for name in ("pytorch_model.bin", "pytorch_model_fsdp.bin", "scheduler.pt"):
        (case.adapter / name).write_text("not weights")
    (case.root / CASE / "run").mkdir()
    moved = case.adapter.rename(case.root / CASE / "run" / "checkpoint-500")
    assert_same(moved, clean, note="LoRA adapter")
    (moved / "trainable_params.bin").touch()
    assert_refused(moved, "trainable_params.bin")


@pytest.mark.parametrize("base", ["/home/someone/base", None])
def test_an_adapter_without_its_base_is_refused(case, base):
    with edit_json(case.adapter / CONFIG) as config:
        config["base_model_name_or_path"] = base
    assert_refused(case.adapter, "LoRA adapter", "base_model_name_or_path", base or "not set")


def test_an_adapter_cannot_be_its_own_base_or_take_another(case):
    assert_refused(case.adapter, "itself a LoRA adapter", adapter=case.adapter)
    with edit_json(case.adapter / CONFIG) as config:
        config["base_model_name_or_path"] = str(case.adapter)
    assert_refused(case.adapter, "an adapter too")


def test_an_adapter_fits_a_base_of_another_layout(case, clean):
    plan = plan_checkpoint(corpus.case("gguf-q4-k-m").path, adapter=case.adapter)
    np.testing.assert_array_equal(contents(plan)["0.q.lora"], contents(clean)["0.q.lora"])


@pytest.mark.parametrize(
    ("settings", "word"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"task_type": "SEQ_CLS"}, "SEQ_CLS"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa"),
        ({"task_type": "token_cls"}, "TOKEN_CLS"),
        ({"init_lora_weights": "OLoRA"}, "OLoRA"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        ({"trainable_token_indices": [0]}, "trainable_token_indices"),
        ({"use_next_years_variant": True}, "use_next_years_variant"),
        ({"kasa_config": {"beta": 1}}, "kasa_config"),
        ({"r": 16}, "r = 16"),
        ({"lora_alpha": "16"}, "lora_alpha"),
        ({"rank_pattern": {"(": 4}}, "rank_pattern"),
        ({"target_modules": ["q_proj"]}, "target_modules"),
    ],
)
def test_a_setting_that_is_not_honoured_is_refused(case, settings, word):
    with edit_json(case.adapter / CONFIG) as config:
        config |= settings
    assert_refused(case.path, word, adapter=case.adapter)


@pytest.mark.parametrize(
    "settings",
    [
        {"lora_dropout": 0.5, "inference_mode": False, "init_lora_weights": "gaussian"},
        {"init_lora_weights": "Gaussian"},
        {"init_lora_weights": "True"},
        *({"task_type": task} for task in ("CASUAL_LM", "causal_lm", "SEQ_2_SEQ_LM", "", None)),
        {"task_type": "TaskType.CAUSAL_LM", "peft_type": "PeftType.LORA"},
        {"target_modules": "ALL-LINEAR"},
        {"unsloth_training_method": "qlora", "unsloth_load_in_4bit": True},
    ],
)
def test_settings_for_training_change_nothing_however_they_are_spelled(case, clean, settings):
    with edit_json(case.adapter / CONFIG) as config:
        config |= settings
    plan = plan_checkpoint(case.path, adapter=case.adapter)
    scales = ([m.lora and m.lora.scale for m in p.matrices()] for p in (plan, clean))
    assert next(scales) == next(scales)
    assert plan.notes == clean.notes


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("settings", "lost"),
    [
        ({}, "layers.1.self_attn.v_proj"),
        ({}, "layers.0"),
        ({"target_modules": "all-linear"}, "mlp.down_proj"),
        ({"target_modules": r"model\..*\.(up|down)_proj"}, "layers.1.mlp.up_proj"),
        ({"target_modules": ["q_proj", "lm_head"]}, "lm_head"),
        ({"target_modules": ["q_proj", "embed_tokens"]}, "embed_tokens"),
        ({"modules_to_save": ["lm_head"]}, "lm_head"),
        ({"modules_to_save": ["input_layernorm"]}, "layers.1.input_layernorm"),
    ],
)
def test_a_trained_module_that_the_file_lacks_is_named(folder, tmp_path, settings, lost):
    train(folder, settings).save_pretrained(tmp_path / "adapter")
    with edit_tensors(tmp_path / "adapter", WEIGHTS) as tensors:
        for name in [name for name in tensors if lost in name]:
            del tensors[name]
    assert_refused(tmp_path / "adapter", "has no tensors for", lost)


@pytest.mark.parametrize(
    ("damage", "word"),
    [
        (lambda tensors: tensors.clear(), "no tensors"),
        (lambda tensors: tensors.pop(f"{Q_PROJ}.lora_B.weight"), "lora_B.weight is missing"),
        (lambda tensors: tensors.update({f"{Q_PROJ}.lora_A.weight": np.zeros(0)}), "[0]"),
        (lambda t: t.update({f"{Q_PROJ}.lora_magnitude_vector": np.ones(256)}), "magnitude"),
        (lambda t: t.update({"model.layers.9.mlp.up_proj.lora_A.weight": np.ones(1)}), "layers.9"),
    ],
)
def test_damaged_adapter_weights_are_refused(case, damage, word):
    with edit_tensors(case.adapter, WEIGHTS) as tensors:
        damage(tensors)
    assert_refused(case.path, word, adapter=case.adapter)


@pytest.mark.parametrize("name", [CONFIG, WEIGHTS])
def test_half_an_adapter_is_refused(case, name):
    (case.adapter / name).unlink()
    assert_refused(case.adapter, name)


def test_another_file_does_not_stand_for_the_adapter_beside_it(case):
    for name, words in ("lora.gguf", "is empty"), ("lora.bin", "is not a PEFT"):
        (case.adapter / name).touch()
        assert_refused(case.path, f"{name} {words}", adapter=case.adapter / name)


def test_an_adapter_for_another_base_is_refused(case, folder):
    assert_refused(folder, "lora_A.weight has shape", adapter=case.adapter)


def test_an_adapters_tokenizer_template_and_end_tokens_win(case):
    def sources():
        plan = plan_checkpoint(case.path, adapter=case.adapter)
        return plan, {name: path.parent.name for name, path in plan.tokenizer.files.items()}

    assert set(sources()[1].values()) == {"checkpoint"}
    (case.adapter / "tokenizer_config.json").write_text(json.dumps({"chat_template": "{{ 1 }}"}))
    assert sources()[1] == {"tokenizer.json": "checkpoint", "tokenizer_config.json": "adapter"}
    (case.adapter / "tokenizer.model").write_text("pieces")
    (case.adapter / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 9]}))
    plan, files = sources()
    assert files == {"tokenizer.model": "adapter", "tokenizer_config.json": "adapter"}
    assert plan.eos_ids == (2, 9)


@pytest.mark.parametrize("layout", ["folder", "gguf"])
def test_an_adapter_with_a_tokenizer_but_no_template_keeps_the_bases(case, tmp_path, layout):
    template, base = "{{ messages[0].content }}!", case.path
    with edit_json(base / "tokenizer_config.json") as config:
        config["chat_template"] = template
    (base / "chat_template.jinja").unlink(missing_ok=True)
    shutil.copy(base / "tokenizer.json", case.adapter)
    if layout == "gguf":
        source = corpus.case("gguf-q4-k-m").path
        base = rewrite_gguf(source, tmp_path / "x.gguf", {"tokenizer.chat_template": template})
    assert load_codec(plan_checkpoint(base, adapter=case.adapter)).chat.template == template


def test_a_declared_bias_that_the_adapter_lacks_is_refused(case):
    with edit_json(case.adapter / CONFIG) as config:
        config["lora_bias"] = True
    assert_refused(case.path, "lora_B.bias is missing", adapter=case.adapter)
