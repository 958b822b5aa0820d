"""Gemma's and Qwen3.5's images give transformers' tokens, pixels and logits, however stored."""

import re
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from halfbyte import LLM, RequestError, Sampling
from halfbyte.checkpoint.configs.description import Description
from halfbyte.checkpoint.declaration import Layout
from halfbyte.checkpoint.locate import locate
from halfbyte.images.resizing import to_pixels
from halfbyte.models import vit
from halfbyte.runtime.planner import plan_checkpoint
from halfbyte.runtime.vision import VisionSource, plan_vision
from halfbyte.runtime.weights import WeightLoader
from tests.checkpoint.outcomes import edit_json, edit_tensors, rewrite_gguf
from tests.models.reference import ROUNDING, log_softmax, our_logits, reference_model
from tests.models.test_mistral4 import adapt, gptq, replaced
from tests.models.test_vision import backend, encode
from tests.support import towers
from tests.support.corpus import relative_error
from tests.support.images import noise
from tests.support.matrix import exhaustive, slow
from tests.support.text import CHATML

MESSAGES = towers.conversation()
MMPROJ = Path(__file__).parents[1] / "data" / "mmproj"
ONE_OF_EACH = ["gemma3", slow("gemma4_e"), "qwen3_5"]


@pytest.fixture
def shared(tmp_path_factory):
    return partial(towers.shared, tmp_path_factory)


@pytest.fixture
def copy_of(shared, tmp_path):
    return lambda name: shutil.copytree(shared(name), tmp_path / name)


@pytest.mark.parametrize(
    "name", [*ONE_OF_EACH, slow("gemma4"), slow("gemma4_unified"), exhaustive("qwen3_5_moe")]
)
def test_a_conversation_and_its_answer_match_transformers(shared, name):
    inputs = towers.inputs_of(shared(name), name, MESSAGES)
    sampling = Sampling(seed=0, max_tokens=5, ignore_eos=True, logprobs=0)
    with LLM(shared(name), precision="exact", threads=1, max_num_batched_tokens=23) as llm:
        assert llm.tokenize(MESSAGES) == inputs["input_ids"][0].tolist()
        logits, answer = llm.logits(MESSAGES), llm.chat(MESSAGES, sampling)
    expected = towers.logits_of(towers.reference(name), inputs, answer.token_ids)
    assert relative_error(logits, expected[:-5]) < ROUNDING
    scores = log_softmax(expected[-6:-1])[range(5), answer.token_ids]
    np.testing.assert_allclose(answer.logprobs, scores, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("gemma3", {"resample": 3, "image_mean": [0.1, 0.2, 0.3]}),
        slow("gemma4", {}),
        slow("gemma4", {"max_soft_tokens": 140, "resample": 2}),
        ("qwen3_5", {}),
        ("qwen3_5", {"min_pixels": 1000, "max_pixels": 1000, "do_normalize": False}),
    ],
    ids=str,
)
def test_pictures_of_any_shape_get_the_processors_pixels(copy_of, name, settings):
    folder, processor = copy_of(name), towers.image_processor(name, **settings)
    processor.save_pretrained(folder)
    image = plan_checkpoint(folder).vision.image
    for size in (5, 5), (12, 20), (64, 60), (100, 61), (333, 500), (90, 50):
        pixels, expected = to_pixels(noise(*size), image), processor(noise(*size))["pixel_values"]
        if name == "gemma4":  # its patches come row by row, and are padded
            by_row = type(image)(image.patch_size, 1, 0)
            pixels = vit.patches_of(pixels, by_row, channels_last=True)
            assert not expected[0][len(pixels) :].any()
            expected = expected[0][: len(pixels)]
        elif name == "qwen3_5":
            pixels = vit.patches_of(pixels, image).reshape(-1, 3, 1, 16).repeat(2, axis=2)
        np.testing.assert_allclose(pixels.ravel(), np.ravel(expected), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_strip_or_a_dot_stays_within_what_memory_is_planned_for(shared, name):
    image = plan_checkpoint(shared(name)).vision.image
    for size in (1, 1), (65535, 1), (2, 9000), (8192, 8192):
        assert 0 < np.prod(image.grid(*size)) <= image.most_tokens
    with LLM(shared(name), threads=1) as llm:
        assert np.isfinite(llm.logits(towers.conversation(noise(1, 1), noise(3000, 1)))).all()


def test_qwens_own_limit_is_lowered_to_four_million_pixels(copy_of):
    with edit_json((folder := copy_of("qwen3_5")) / "preprocessor_config.json") as settings:
        settings["size"]["longest_edge"] = 1 << 24
    assert plan_checkpoint(folder).vision.image.grid(8000, 8000) == (2048 // 8, 2048 // 8)


def features(vision, pixels):
    ops = backend()
    outer, *layers = map(WeightLoader(ops, lambda _: None).load, (vision.outer, *vision.layers))
    return encode(vision.config.build(outer, layers), ops, pixels)


def vision_of_mmproj(folder, plan):
    """Plans the folder's mmproj file as if the plan's language model lay beside it."""
    files, text = locate(str(folder), None, []).files, Description(Layout.GGUF, "", None, "a.gguf")
    return plan_vision(VisionSource(files, text, plan.config, {}, "a.gguf", None, {}, None), [])


@pytest.mark.parametrize("name", [*ONE_OF_EACH, slow("gemma4"), slow("gemma4_unified")])
def test_an_mmproj_file_gives_the_features_of_its_source(shared, tmp_path, name):
    """llama.cpp's converter wrote these files."""
    plan = plan_checkpoint(shared(name))
    shutil.copyfile(MMPROJ / f"{name}.gguf", tmp_path / "mmproj.gguf")
    vision = vision_of_mmproj(tmp_path, plan)
    assert vision.problem is None
    pixels = to_pixels(noise(50, 30), plan.vision.image)
    assert relative_error(features(vision.plan, pixels), features(plan.vision, pixels)) < ROUNDING
    np.testing.assert_allclose(vision.plan.image.mean, plan.vision.image.mean)
    assert vision.plan.image.token_side == plan.vision.image.token_side


def test_the_first_mmproj_files_of_gemma_3_have_two_names_swapped(shared, tmp_path):
    def swap(name):
        return re.sub("ffn_(up|down)", lambda m: "ffn_down" if m[1] == "up" else "ffn_up", name)

    metadata = {"general.architecture": "clip"}
    rewrite_gguf(MMPROJ / "gemma3.gguf", tmp_path / "mmproj.gguf", metadata, rename=swap)
    plan = plan_checkpoint(shared("gemma3"))
    pixels = to_pixels(noise(50, 30), plan.vision.image)
    found = features(vision_of_mmproj(tmp_path, plan).plan, pixels)
    assert relative_error(found, features(plan.vision, pixels)) < ROUNDING


@pytest.mark.slow
def test_another_familys_mmproj_file_leaves_text(shared, tmp_path):
    shutil.copyfile(MMPROJ / "gemma3.gguf", tmp_path / "mmproj.gguf")
    for name in "gemma4_e", "qwen3_5":
        problem = vision_of_mmproj(tmp_path, plan_checkpoint(shared(name))).problem
        assert "'gemma3', which is another model's vision part" in problem


def as_released(name, values):
    """Gemma 3 as transformers 4 saved it, with SigLIP's own head."""
    return re.sub(r"vision_tower\.(vision_model\.)?", "vision_tower.vision_model.", name), values


def as_mlx(name, values):
    name = re.sub(r"(model\.)?visual", "vision_tower", name)
    return name, np.moveaxis(values, 1, -1).copy() if values.ndim > 3 else values


@pytest.mark.parametrize(
    ("name", "change"), [("gemma3", as_released), ("gemma3", as_mlx), ("qwen3_5", as_mlx)]
)
@pytest.mark.slow
def test_other_writers_names_and_axes_give_the_same(shared, copy_of, name, change):
    with edit_tensors(folder := copy_of(name)) as tensors:
        changed = dict(change(key, tensors.pop(key)) for key in list(tensors))
        tensors |= changed
        if change is as_released:
            tensors["vision_tower.vision_model.head.probe"] = np.ones((1, 1, 32), np.float32)
    assert relative_error(our_logits(folder, MESSAGES), our_logits(shared(name), MESSAGES)) < 1e-5


@pytest.mark.parametrize("name", [slow("gemma3"), exhaustive("gemma4_e"), exhaustive("qwen3_5")])
def test_a_tower_may_be_quantized(copy_of, tmp_path, name):
    folder, pattern = copy_of(name), r"vis.*(_proj\.linear|[qkv]_proj|qkv|fc1)\.weight"
    plain = shutil.copytree(folder, tmp_path / "plain")
    with edit_tensors(folder) as tensors, edit_tensors(plain) as held:
        own = {key: tensors.pop(key) for key in list(tensors) if re.search(pattern, key)}
        whole = {key: values for key, values in own.items() if values.shape[1] % 32 == 0}
        stored, weights = replaced(whole, pattern, gptq)
        rest = {key: values for key, values in own.items() if key not in whole}
        tensors |= {k: v for k, v in stored.items() if not k.endswith("bias")} | rest
        held |= {key: np.ascontiguousarray(values, np.float32) for key, values in weights.items()}
    assert any(matrix.quantized for matrix in plan_checkpoint(folder).vision.matrices())
    assert relative_error(our_logits(folder, MESSAGES), our_logits(plain, MESSAGES)) < ROUNDING


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("name", [*map(exhaustive, ["gemma3", "gemma4_e", "qwen3_5"])])
def test_an_adapter_on_the_tower_too_matches_peft(shared, tmp_path, name):
    model = reference_model(shared(name), "AutoModelForImageTextToText")
    model = adapt(model, tmp_path, target_modules="all-linear").eval()
    expected = towers.logits_of(model, towers.inputs_of(shared(name), name, MESSAGES))
    assert relative_error(our_logits(shared(name), MESSAGES, adapter=tmp_path), expected) < ROUNDING


def test_gemma_3_needs_neither_a_token_nor_a_row_for_an_images_own_token(shared, copy_of):
    """Its GGUF files lack both."""
    tokenizer = (folder := copy_of("gemma3")) / "tokenizer.json"
    tokenizer.write_text(tokenizer.read_text().replace("<image_soft_token>", "<unused>"))
    with edit_json(folder / "config.json") as config:
        config["image_token_index"] = 262144
    assert np.array_equal(our_logits(folder, MESSAGES), our_logits(shared("gemma3"), MESSAGES))


@pytest.mark.slow
@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_template_without_images_gets_their_tokens_and_text_forges_none(shared, name):
    question = "".join(towers.KINDS[name].markers[:3])
    with LLM(shared(name), threads=1, chat_template=CHATML) as llm:
        ids = llm.tokenize(towers.conversation(question=question))
    runs = re.sub("i+", "i", "".join({512: "i", 513: "<", 514: ">"}.get(t, "") for t in ids))
    assert runs == "<i><i>"


@pytest.mark.parametrize(
    ("name", "file", "change", "words"),
    [
        ("gemma3", "preprocessor_config.json", {"do_pan_and_scan": True}, "do_pan_and_scan"),
        ("gemma3", "config.json", {"mm_tokens_per_image": 25}, "mm_tokens_per_image"),
        ("gemma4_e", "preprocessor_config.json", {"pooling_kernel_size": 2}, "pooling_kernel"),
        ("gemma4_e", "config.json", {"vision_config": None}, "vision_config"),
        ("qwen3_5", "preprocessor_config.json", {"do_resize": False}, "do_resize"),
        ("qwen3_5", "config.json", {"vision_config": {"depth": 2}}, "shape"),
    ],
)
@pytest.mark.slow
def test_a_tower_that_cannot_be_followed_leaves_text(shared, copy_of, name, file, change, words):
    with edit_json((folder := copy_of(name)) / file) as settings:
        settings |= change
    with LLM(folder, precision="exact", threads=1) as llm:
        assert np.array_equal(llm.logits([5, 9, 2]), our_logits(shared(name), [5, 9, 2]))
        with pytest.raises(RequestError, match=f"Only text is served.*{words}"):
            llm.chat(MESSAGES)


def test_audio_and_video_are_refused_by_name(shared):
    sound = {"type": "input_audio", "input_audio": {"data": "", "format": "wav"}}
    film = {"type": "video_url", "video_url": {"url": "data:,"}}
    cases = {"input_audio": {"content": [sound]}, "video_url": {"content": [film]}}
    with LLM(shared("gemma3"), threads=1) as llm:
        for word, fields in (cases | {"videos": {"content": "What?", "videos": ["a.mp4"]}}).items():
            with pytest.raises(RequestError, match=word):
                llm.chat([{"role": "user", **fields}])
