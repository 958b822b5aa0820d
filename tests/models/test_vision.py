"""The vision tower computes what transformers' does, whatever the layout of its tensors."""

import shutil

import numpy as np
import pytest

from halfbyte.backends.protocol import BackendOptions
from halfbyte.backends.select import open_backend
from halfbyte.image import Image, PlacedImage
from halfbyte.models import vit
from halfbyte.runtime.loader import load_runner
from halfbyte.runtime.planner import plan_checkpoint
from tests.checkpoint.outcomes import edit_tensors
from tests.models.reference import ROUNDING, reference_model
from tests.support import corpus, packers
from tests.support.corpus import relative_error
from tests.support.seeing import IMAGE_ID, PATCH, seeing_config, write_mmproj, write_seeing

# In patches: no side is like another, and each divides by 2 and 3.
PICTURES = [
    np.random.default_rng(rows).normal(size=(3, rows * PATCH, columns * PATCH)).astype(np.float32)
    for rows, columns in ((6, 12), (18, 6))
]


def encode(tower, ops, pixels):
    def steps():
        yield (yield from tower(ops, pixels))

    return ops.to_numpy(list(steps())[-1])


def backend(precision="exact"):
    return open_backend("cpu", BackendOptions(precision, threads=1))


def our_features(model, pixels, precision="exact", **options):
    ops = backend(precision)
    tower = load_runner(plan_checkpoint(model, **options), ops)._adapters.towers[0]
    return encode(tower, ops, pixels)


def prompt(config):
    """Text around both pictures, laid out in rows: the ids, and where each picture's are."""
    side = PATCH * config.get("spatial_merge_size", 1)
    ids, placed = [1, 40, 41], []
    for pixels in PICTURES:
        start, (rows, columns) = len(ids), np.array(pixels.shape[1:]) // side
        ids += ([IMAGE_ID] * columns + [12]) * rows + [13, 50]
        positions = tuple(i for i in range(start, len(ids)) if ids[i] == IMAGE_ID)
        placed.append(PlacedImage(Image.of(pixels), positions))
    return ids, placed


def our_logits(model, config, **options):
    plan = plan_checkpoint(model, **options)
    assert plan.notes == ()
    return load_runner(plan, backend()).logits(*prompt(config))


def seeing_reference(folder):
    return reference_model(folder, "AutoModelForImageTextToText")


def logits_of(model, config):
    import torch

    sizes = [pixels.shape[1:] for pixels in PICTURES]
    padded = np.zeros((len(sizes), 3, *np.max(sizes, axis=0)), np.float32)
    for target, pixels in zip(padded, PICTURES, strict=True):
        target[:, : pixels.shape[1], : pixels.shape[2]] = pixels
    with torch.inference_mode():
        output = model(
            input_ids=torch.tensor([prompt(config)[0]]),
            pixel_values=torch.tensor(padded),
            image_sizes=torch.tensor(sizes),
        )
    return output.logits[0].numpy()


@pytest.mark.parametrize("precision", corpus.ERROR_BOUNDS)
def test_a_trained_tower_gives_the_expected_features(precision):
    case = corpus.case("mistral3-vision-w4a16")
    with np.load(case.root / case.entry["expected"]) as expected:
        pixels, features = expected["pixel_values"], expected["image_features"]
    found = our_features(case.path, pixels.reshape(pixels.shape[-3:]), precision)
    assert relative_error(found, features) < ROUNDING


@pytest.mark.parametrize("layout", ["original", "nested", "native"])
@pytest.mark.parametrize("family", ["mistral3", "pixtral"])
def test_two_images_give_transformers_logits_in_every_layout(tmp_path, family, layout):
    config = seeing_config(family)
    if layout == "native":  # where the projector's norm has an epsilon of its own
        config["text_config"]["rms_norm_eps"] = 1e-5
    expected = logits_of(seeing_reference(write_seeing(tmp_path / "reference", config)), config)
    found = our_logits(write_seeing(tmp_path / layout, config, layout), config)
    assert relative_error(found, expected) < ROUNDING


@pytest.mark.parametrize(
    "config",
    [
        seeing_config(vision={"hidden_act": "gelu"}),
        seeing_config(spatial_merge_size=3, multimodal_projector_bias=True),
        seeing_config(spatial_merge_size=1),
        seeing_config("pixtral", vision_feature_layer=-2),
        seeing_config("pixtral", vision_feature_layer=[1], multimodal_projector_bias=False),
    ],
    ids=["gelu", "merge-3-with-biases", "merge-1", "last-layer-but-one", "first-layer"],
)
def test_settings_are_honoured_as_transformers_saves_them(tmp_path, config):
    model = seeing_reference(write_seeing(tmp_path / "ours", config))
    model.save_pretrained(tmp_path / "saved")
    expected = logits_of(model, config)
    for folder in ("ours", "saved"):
        assert relative_error(our_logits(tmp_path / folder, config), expected) < ROUNDING


@pytest.mark.parametrize("family", ["mistral3", "pixtral"])
def test_a_gguf_model_sees_through_the_mmproj_file_beside_it(tmp_path, family):
    config = seeing_config(family, vision={"rope_theta": 10000.0})
    config["text_config"] |= {"hidden_size": 256, "rms_norm_eps": 1e-5}
    expected = our_features(write_seeing(tmp_path / "reference", config), PICTURES[0])
    model = shutil.copyfile(corpus.case("gguf-q4-k-m").path, tmp_path / "small-Q4_K_M.gguf")
    write_mmproj(tmp_path / "mmproj-F32.gguf", config)
    assert relative_error(our_features(model, PICTURES[0]), expected) < 1e-6
    assert plan_checkpoint(model).vision.image.std == (0.25, 0.5, 0.75)


@pytest.mark.parametrize("layout", ["original", "native"])
@pytest.mark.parametrize("pack", [packers.compressed_tensors, packers.gptq])
def test_a_quantized_tower_equals_its_dense_twin(tmp_path, layout, pack):
    file = "consolidated.safetensors" if layout == "native" else "model.safetensors"
    packed, twin = (write_seeing(tmp_path / name, layout=layout) for name in ("packed", "twin"))
    with edit_tensors(packed, file) as tensors, edit_tensors(twin, file) as dense:
        for seed, (name, values) in enumerate(sorted(dense.items())):
            if values.ndim == 2 and any(word in name for word in ("vision", "modal", "merger")):
                matrix = packers.rounded(*values.shape, group_size=32, seed=seed)
                matrix.scales[:] *= values.shape[1] ** -0.5
                dense[name] = matrix.weight
                del tensors[name]
                tensors |= {name.replace("weight", part): v for part, v in pack(matrix).items()}
    assert sum(matrix.quantized for matrix in plan_checkpoint(packed).vision.matrices()) == 17
    expected = our_features(twin, PICTURES[0])
    assert relative_error(our_features(packed, PICTURES[0]), expected) < ROUNDING
    assert relative_error(our_features(packed, PICTURES[0], "fast"), expected) < 0.05


@pytest.mark.parametrize(
    ("layout", "settings"),
    [
        ("original", {"target_modules": "all-linear"}),
        ("native", {"target_modules": ["q_proj", "k_proj"], "rank_pattern": {"k_proj": 2}}),
        ("original", {"target_modules": ["patch_conv", "linear_1"]}),
        ("nested", {"target_modules": ["v_proj"], "modules_to_save": ["multi_modal_projector"]}),
    ],
)
def test_an_adapter_on_the_tower_gives_pefts_logits(tmp_path, layout, settings):
    import torch
    from peft import LoraConfig, get_peft_model

    config = seeing_config()
    config["text_config"]["rms_norm_eps"] = 1e-5
    model = seeing_reference(write_seeing(tmp_path / "reference", config))
    plain = logits_of(model, config)
    model = get_peft_model(model, LoraConfig(r=4, lora_alpha=6, **settings))
    torch.manual_seed(0)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(tmp_path / "adapter")
    expected = logits_of(model.eval(), config)
    base = write_seeing(tmp_path / "base", config, layout)
    found = our_logits(base, config, adapter=tmp_path / "adapter")
    assert relative_error(found, expected) < ROUNDING < 0.05 < relative_error(plain, expected)


def test_slices_and_pauses_do_not_change_a_bit(tmp_path, monkeypatch, spy_on_backend):
    folder, ops = write_seeing(tmp_path), backend()
    whole = our_features(folder, PICTURES[1])
    tower = load_runner(plan_checkpoint(folder), ops)._adapters.towers[0]
    assert list(tower(ops, PICTURES[1])) == []  # a small image takes one step

    monkeypatch.setattr(vit, "SLICE_PATCHES", 25)
    monkeypatch.setattr(vit, "STEP_PATCHES", 100)
    activations = spy_on_backend("gated")
    assert len(list(tower(ops, PICTURES[1]))) == 2 * len(tower.layers)
    assert max(len(gate_up) for gate_up, _ in activations) == 25
    np.testing.assert_array_equal(encode(tower, ops, PICTURES[1]), whole)
