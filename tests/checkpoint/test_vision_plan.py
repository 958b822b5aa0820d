"""A vision part is planned from whatever describes it, or left out with a reason. Text goes on."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

from halfbyte.backends.protocol import GELU, SILU
from halfbyte.checkpoint.config import ImageConfig
from halfbyte.checkpoint.declaration import Layout
from halfbyte.checkpoint.raw_config import RawConfig
from halfbyte.models.pixtral import Pixtral
from halfbyte.runtime.planner import plan_checkpoint
from tests.checkpoint.outcomes import (
    LFS_POINTER,
    assert_refused,
    assert_same,
    edit_json,
    edit_tensors,
)
from tests.support import corpus
from tests.support.seeing import PATCH, SIDE, WIDTH, seeing_config, write_mmproj, write_seeing
from tests.support.tiny import write_tiny

LAYER = "vision_tower.transformer.layers.1"
UNHINTED = ImageConfig(PATCH, 2, SIDE, image_id=10)


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return plan_checkpoint(write_seeing(tmp_path_factory.mktemp("clean")))


@pytest.fixture
def folder(tmp_path):
    return write_seeing(tmp_path / "model")


def assert_text_only(model, clean, words, **options):
    plan = assert_same(model, clean, note=words, **options)
    assert plan.vision is None
    assert plan.vision_problem in plan.notes
    assert plan.vision_problem.startswith("Only text is served")
    return plan


def test_a_plain_model_has_neither_a_tower_nor_a_problem(tiny_checkpoint):
    plan = plan_checkpoint(tiny_checkpoint)
    assert (plan.vision, plan.vision_problem) == (None, None)


def test_each_config_gives_the_image_settings(tmp_path, clean):
    assert clean.vision.image == UNHINTED
    native = plan_checkpoint(write_seeing(tmp_path / "native", layout="native")).vision.image
    assert native == ImageConfig(PATCH, 2, SIDE, image_id=10, break_id=12, end_id=13)
    with edit_json(tmp_path / "native" / "params.json") as params:
        params["vision_encoder"] |= {"image_break_token_id": -1, "image_end_token_id": -1}
    assert plan_checkpoint(tmp_path / "native").vision.image == UNHINTED
    pixtral = plan_checkpoint(write_seeing(tmp_path / "pixtral", seeing_config("pixtral")))
    assert (pixtral.vision.image.token_side, pixtral.vision.image.most_tokens) == (PATCH, 256)


@pytest.mark.parametrize(
    ("name", "values", "words"),
    [
        (f"{LAYER}.attention.k_proj.weight", None, "k_proj.weight, but the weights lack it"),
        ("multi_modal_projector.norm.weight", None, "norm.weight, but the weights lack it"),
        (f"{LAYER}.attention.k_proj.weight", np.ones((32, WIDTH)), "k_proj.weight"),
        ("multi_modal_projector.linear_2.weight", np.ones((64, 128)), "linear_2.weight"),
        ("vision_tower.patch_conv.weight", np.ones((WIDTH, PATCH, PATCH, 3)), "patch_conv"),
        ("vision_tower.ln_pre.weight", np.full(WIDTH, np.nan), "NaN"),
        (f"{LAYER}.attention.q_norm.weight", np.ones(32), "q_norm.weight has no place"),
        ("vision_tower.transformer.layers.2.ffn_norm.weight", np.ones(WIDTH), "has no place"),
    ],
)
def test_a_bad_tensor_leaves_text(folder, clean, name, values, words):
    with edit_tensors(folder) as tensors:
        tensors.pop(name, None)
        tensors |= {} if values is None else {name: values.astype(np.float32)}
    assert_text_only(folder, clean, words)


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("projector_hidden_act", "relu", "projector_hidden_act"),
        ("vision_feature_layer", [-1, -2], "vision_feature_layer"),
        ("vision_feature_layer", 3, "vision_feature_layer"),
        ("vision_feature_select_strategy", "default", "vision_feature_select_strategy"),
        ("spatial_merge_size", 3, "merging_layer"),
        ("image_token_index", "[IMG]", "image_token_index"),
        ("vision_config.hidden_act", "quick_gelu", "hidden_act"),
        ("vision_config.model_type", "siglip_vision_model", "siglip"),
        ("vision_config.num_attention_heads", 32, "multiple of 4"),
        ("vision_config.num_channels", 1, "num_channels"),
        ("vision_config.patch_size", 16, "patch_conv"),
        ("vision_config.image_size", 0, "image_size"),
        ("vision_config.rope_parameters", {"rope_type": "yarn"}, "rope_type"),
    ],
)
def test_a_bad_setting_leaves_text(folder, clean, key, value, words):
    with edit_json(folder / "config.json") as config:
        section, _, key = key.rpartition(".")
        config.get(section, config)[key] = value
    assert_text_only(folder, clean, words)


@pytest.mark.parametrize("layout", ["original", "native"])
def test_a_tower_that_was_not_saved_leaves_text(tmp_path, layout):
    whole, folder = (write_seeing(tmp_path / name, layout=layout) for name in ("whole", "model"))
    with edit_tensors(folder, next(folder.glob("*.safetensors")).name) as tensors:
        for name in list(tensors):
            if any(word in name for word in ("vision", "projector", "merger")):
                del tensors[name]
    assert_text_only(folder, whole, "the weights hold none")


def test_a_tower_that_no_config_describes_leaves_text(folder, clean):
    with edit_json(folder / "config.json") as config:
        text = config["text_config"]
        config.clear()
        config |= text
    assert_text_only(folder, clean, "vision_config is missing")


@pytest.mark.parametrize(
    ("stated", "activation", "noted"),
    [
        ({"hidden_act": "silu"}, SILU, False),
        ({"hidden_act": "gelu"}, SILU, True),
        ({"patch_size": 14}, SILU, True),
        ({"hidden_act": "gelu", "num_hidden_layers": 2}, GELU, False),
        ({"num_hidden_layers": 2}, GELU, False),
    ],
)
def test_a_released_tower_runs_with_the_activation_it_was_trained_with(
    clean, stated, activation, noted
):
    notes, config = [], {"model_type": "mistral3", "vision_config": stated}
    raw = RawConfig(config, "config.json")
    tower = Pixtral.read(Layout.HUGGING_FACE, raw, (), clean.config, notes)
    assert tower.activation == activation
    assert ["SiLU is used" in note for note in notes] == [True] * noted


@pytest.mark.parametrize("name", ["preprocessor_config.json", "processor_config.json"])
def test_a_processor_file_gives_the_colours_and_a_smaller_size(folder, clean, name):
    hints = {"image_mean": [0.5, 0.4, 0.3], "image_std": 0.5, "size": {"longest_edge": 48}}
    hints["patch_size"] = {"height": PATCH, "width": PATCH}
    with edit_json(folder / name) as config:
        config |= hints if name.startswith("pre") else {"image_processor": hints}
    image = assert_same(folder, clean).vision.image
    assert image == ImageConfig(PATCH, 2, 48, (0.5, 0.4, 0.3), (0.5,) * 3, image_id=10)


@pytest.mark.parametrize(
    ("content", "note"),
    [
        ('{"size": {"longest_edge": 1540}}', None),
        ('{"patch_size": 16, "size": {"longest_edge": 48}}', "patches of 6"),
        ('{"image_processor_type": "CLIPImageProcessor", "image_mean": 0.5}', "not about"),
    ],
)
def test_a_borrowed_processor_file_changes_nothing(folder, clean, content, note):
    (folder / "preprocessor_config.json").write_text(content)
    (folder / "processor_config.json").write_text('{"image_token": "[IMG]", "patch_size": 14}')
    assert assert_same(folder, clean, note=note).vision.image == UNHINTED


@pytest.mark.parametrize(
    ("content", "word"),
    [
        ('{"image_std": [0, 0, 0]}', "image_std"),
        ('{"rescale_factor": 0.5}', "rescale_factor"),
        ('{"size": 336}', "size"),
        ("{", "not valid JSON"),
        (LFS_POINTER, "LFS"),
    ],
)
def test_a_processor_file_that_cannot_be_followed_leaves_only_text(folder, content, word):
    (folder / "preprocessor_config.json").write_text(content)
    plan = plan_checkpoint(folder)
    assert plan.vision is None
    assert "preprocessor_config.json" in plan.vision_problem
    assert word in plan.vision_problem


def write_adapter(folder, modules):
    """`modules` maps names to (outputs, inputs)."""
    folder.mkdir()
    tensors = {}
    for name, (outputs, inputs) in modules.items():
        tensors[f"base_model.model.{name}.lora_A.weight"] = np.zeros((2, inputs), np.float32)
        tensors[f"base_model.model.{name}.lora_B.weight"] = np.zeros((outputs, 2), np.float32)
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"r": 2, "target_modules": [*modules]}))
    return folder


@pytest.mark.parametrize(("sees", "words"), [(True, "has shape [2, 7]"), (False, "hold none")])
def test_an_adapter_that_does_not_fit_the_tower_is_never_dropped(tmp_path, sees, words):
    base = (write_seeing if sees else write_tiny)(tmp_path / "base")
    tower = {f"{LAYER}.attention.q_proj": (WIDTH, 7)}
    assert_refused(base, "only the vision", words, adapter=write_adapter(tmp_path / "a", tower))
    text = {"model.layers.0.self_attn.q_proj": (128, 128)}
    plan = plan_checkpoint(base, adapter=write_adapter(tmp_path / "both", tower | text))
    assert plan.vision is None
    assert words in plan.vision_problem
    assert plan.layers[0].matrix("q").lora


def test_unmerged_lora_tensors_in_the_tower_need_their_config(folder, clean):
    with edit_tensors(folder) as tensors:
        module = f"{LAYER}.attention.q_proj"
        tensors[f"{module}.base_layer.weight"] = tensors.pop(f"{module}.weight")
        tensors[f"{module}.lora_A.default.weight"] = np.ones((2, WIDTH), np.float32)
        tensors[f"{module}.lora_B.default.weight"] = np.ones((WIDTH, 2), np.float32)
    assert_text_only(folder, clean, "unmerged LoRA")
    (folder / "adapter_config.json").write_text('{"r": 2, "lora_alpha": 6}')
    assert plan_checkpoint(folder).vision.layers[1].matrix("q").lora.scale == 3


def write_gguf_files(folder, names, text_width=256, **metadata):
    """The first name is the model's."""
    config = seeing_config()
    config["text_config"]["hidden_size"] = text_width
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        if "mmproj" in name:
            write_mmproj(folder / name, config, **metadata)
        else:
            shutil.copyfile(corpus.case("gguf-q4-k-m").path, folder / name)
    return plan_checkpoint(f"{folder}:{names[0]}")


@pytest.mark.parametrize(
    ("names", "chosen"),
    [
        (["S-3.2-UD-Q4_K_XL.gguf", "S-3.2-BF16.gguf", "mmproj-BF16.gguf", "mmproj-F16.gguf"], 3),
        (["Q8_0/S-3.2-Q8_0.gguf", "S-3.2-IQ4_XS.gguf", "mmproj-model-f16.gguf"], 2),
        (["S-3.2.i1-Q4_K_M.gguf", "N-Q4_0.gguf", "mmproj-N.gguf", "S-3.2.mmproj-Q8_0.gguf"], 3),
        (["S-3.2-Q4_K_M.gguf", "mmproj-F16.gguf", "mmproj-S-3.2-f32.gguf"], 2),
        (["S-3.2-Q4_K_M.gguf", "mmproj-S-3.1-f16.gguf"], None),
    ],
)
def test_the_models_own_mmproj_file_is_chosen(tmp_path, names, chosen):
    plan = write_gguf_files(tmp_path, names)
    read = [names[0]] if chosen is None else [names[0], names[chosen]]
    assert list(plan.files) == [str(tmp_path / name) for name in read]
    assert (plan.vision is None) == (chosen is None)


def test_an_mmproj_file_that_could_be_another_models_is_not_guessed_at(tmp_path):
    plan = write_gguf_files(tmp_path, ["a-Q4_0.gguf", "b-Q4_0.gguf", "mmproj-F16.gguf"])
    assert plan.vision is None
    assert "name it mmproj-a-Q4_0.gguf" in plan.vision_problem
    (tmp_path / "mmproj-F16.gguf").rename(tmp_path / "mmproj-a-Q4_0.gguf")
    assert plan_checkpoint(tmp_path / "a-Q4_0.gguf").vision


@pytest.mark.parametrize(
    ("fault", "words"),
    [({"clip.projector_type": "gemma3"}, "gemma3"), ({"text_width": 64}, "mm.1")],
)
def test_an_mmproj_file_of_another_kind_leaves_text(tmp_path, fault, words):
    plan = write_gguf_files(tmp_path, ["a.gguf", "mmproj.gguf"], **fault)
    assert (plan.vision, list(plan.files)) == (None, [str(tmp_path / "a.gguf")])
    assert words in plan.vision_problem


def test_the_vision_part_is_left_out_on_request():
    plan = plan_checkpoint(corpus.case("mistral3-vision-w4a16").path, language_model_only=True)
    assert plan.vision is None
    assert "options leave the vision part out" in plan.vision_problem
