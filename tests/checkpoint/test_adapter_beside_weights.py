"""An adapter beside whole weights takes effect exactly once, or the user is asked."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

from halfbyte.runtime.planner import plan_checkpoint
from tests.checkpoint.outcomes import assert_refused, assert_same, edit_json, edit_tensors
from tests.checkpoint.test_adapters import CASE, CONFIG, PROMPT, WEIGHTS, train
from tests.models.reference import ROUNDING, logits_of, our_logits
from tests.models.twins import write_consolidated
from tests.support import corpus
from tests.support.tiny import write_tiny


@pytest.fixture
def case(copy_case):
    """A quantized base, with its adapter's files among its own."""
    case = copy_case(CASE)
    shutil.copytree(case.adapter, case.path, dirs_exist_ok=True)
    return case


@pytest.mark.parametrize("merged", [False, True])
@pytest.mark.parametrize(
    "settings", [{}, {"target_modules": "all-linear", "r": 1, "modules_to_save": ["lm_head"]}]
)
def test_merged_or_not_the_logits_are_those_of_the_trained_model(folder, merged, settings):
    model = train(folder, settings)
    expected = logits_of(model, PROMPT)
    model.save_pretrained(folder)
    if merged:
        model.merge_and_unload().save_pretrained(folder)
    assert (plan_checkpoint(folder).adapter is None) == merged
    assert corpus.relative_error(our_logits(folder, PROMPT), expected) < ROUNDING


def test_a_quantized_base_gets_its_adapter_unless_the_user_says_none(case):
    clean = corpus.case(CASE)
    assert_same(case.path, plan_checkpoint(clean.path, adapter=clean.adapter), note="is applied")
    assert_same(case.path, clean.path, adapter="none")
    assert_refused(case.adapter, "itself a LoRA adapter", adapter="none")


def test_a_gguf_file_is_examined_too(case):
    gguf = shutil.copy(corpus.case("gguf-q4-k-m").path, case.adapter)
    assert plan_checkpoint(gguf).layers[0].matrix("q").lora


def test_a_merge_is_seen_in_rows_that_a_converter_reordered(folder, tmp_path):
    model = train(folder, {"target_modules": ["q_proj", "k_proj"]})
    model.save_pretrained(tmp_path / "adapter")
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    shutil.copy(tmp_path / "merged" / "model.safetensors", folder)
    native = write_consolidated(folder, tmp_path / "native")
    shutil.copytree(tmp_path / "adapter", native, dirs_exist_ok=True)
    assert "is not applied again" in plan_checkpoint(native).notes[-1]


@pytest.mark.parametrize("share", [0.5, 2])
def test_weights_that_hold_another_share_of_the_update_leave_it_to_the_user(folder, share):
    model = train(folder, {})
    model.save_pretrained(folder)
    model.merge_and_unload().save_pretrained(folder)
    with edit_json(folder / CONFIG) as config:
        config["lora_alpha"] /= share
    assert_refused(folder, "--adapter none", "if not, add --adapter")
    assert plan_checkpoint(folder, adapter="none").adapter is None
    assert plan_checkpoint(folder, adapter=folder).adapter == str(folder)


@pytest.mark.parametrize("size", [0, 1e-4])
def test_an_update_too_small_to_show_leaves_it_to_the_user(case, size):
    with edit_tensors(case.path, WEIGHTS) as tensors:
        tensors.update({k: v * np.float32(size) for k, v in tensors.items() if "lora_B" in k})
    assert_refused(case.path, "do not show whether")


@pytest.mark.parametrize("merged", [False, True])
def test_a_small_update_is_judged_from_more_rows(tmp_path, merged):
    folder, rng = write_tiny(tmp_path, intermediate_size=1024), np.random.default_rng(0)
    factors = {}
    with edit_tensors(folder) as tensors:
        for name in [name for name in tensors if "gate_proj" in name or "up_proj" in name]:
            a = rng.choice(np.float32([-1, 1]), (1, 128))
            b = rng.choice(np.float32([-3.5e-3, 3.5e-3]), (1024, 1))  # 4% of the weights' size
            factors |= {name.replace("weight", "lora_A.weight"): a}
            factors |= {name.replace("weight", "lora_B.weight"): b}
            tensors[name] = tensors[name] + merged * b @ a
    save_file(factors, folder / WEIGHTS)
    with edit_json(folder / CONFIG) as config:
        config |= {"r": 1, "lora_alpha": 1, "target_modules": ["gate_proj", "up_proj"]}
    assert (plan_checkpoint(folder).adapter is None) == merged


def test_an_adapter_that_cannot_be_read_leaves_it_to_the_user(case):
    with edit_json(case.path / CONFIG) as config:
        config["use_dora"] = True
    assert_refused(case.path, "DoRA", "--adapter none")
    (case.path / CONFIG).unlink()
    assert_refused(case.path, CONFIG, "--adapter none")
    assert_same(case.path, corpus.case(CASE).path, adapter="none")


def test_a_config_that_a_merge_left_behind_changes_nothing(case):
    (case.path / WEIGHTS).unlink()
    assert_same(case.path, corpus.case(CASE).path)
