"""Tiny random models of Gemma and Qwen3.5 that see, as transformers saves and computes them."""

import zlib
from copy import deepcopy
from typing import NamedTuple

import numpy as np

from tests.support import gemma, qwen3_5
from tests.support.images import noise, text_part
from tests.support.text import TEMPLATES, add_tokens, copy_tokenizer, edit_json

_WRITTEN = {}
_VOCAB = {"vocab_size": 520}
_GEMMA_3_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role + '\\n' }}{% if m.content is string %}"
    "{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ '<start_of_image>' if part.type == 'image' else part.text | trim }}{% endfor %}{% endif %}"
    "{{ eos_token }}{% endfor %}"
)


class Kind(NamedTuple):
    config: dict
    markers: tuple  # the image's own token, its start and its end: ids 512 to 514
    processor: dict
    template: str


def _gemma_3():
    config = {
        "model_type": "gemma3",
        "text_config": gemma.CONFIGS["3"] | _VOCAB | {"sliding_window": 20},
        "vision_config": {
            "model_type": "siglip_vision_model",
            "hidden_size": 32,
            "intermediate_size": 40,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "image_size": 48,
            "patch_size": 4,
            "vision_use_head": False,
        },
        "mm_tokens_per_image": 36,
        "image_token_index": 512,
    }
    processor = {
        "image_processor_type": "Gemma3ImageProcessor",
        "size": {"height": 48, "width": 48},
        "image_seq_length": 36,
    }
    markers = "<image_soft_token>", "<start_of_image>", "<end_of_image>"
    return Kind(config, markers, processor, _GEMMA_3_TEMPLATE)


def _gemma_4(text, vision, model_type="gemma4"):
    tower = {
        "hidden_size": 32,
        "intermediate_size": 40,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "position_embedding_size": 48,
    }
    config = {
        "model_type": model_type,
        "text_config": text | _VOCAB | {"sliding_window": 40, "model_type": f"{model_type}_text"},
        "vision_config": (tower if model_type == "gemma4" else {}) | {"patch_size": 2} | vision,
        "image_token_id": 512,
    }
    processor = {"image_processor_type": "Gemma4ImageProcessor", "patch_size": 2}
    template = (TEMPLATES / "gemma-4-31B-it.jinja").read_text()
    markers = "<|image|>", "<|image>", "<image|>", "<|turn>", "<turn|>"
    return Kind(config, markers, processor | {"max_soft_tokens": 70}, template)


def _qwen(model_type, text):
    text = {k: v for k, v in text.items() if v is not ... and k != "architectures"} | _VOCAB
    rope = text["rope_parameters"] | {"partial_rotary_factor": 0.5, "mrope_section": [4, 3, 1]}
    config = {
        "model_type": model_type,
        "text_config": text | {"rope_parameters": rope},
        "vision_config": {
            "depth": 2,
            "hidden_size": 32,
            "intermediate_size": 40,
            "num_heads": 2,
            "out_hidden_size": text["hidden_size"],
            "patch_size": 4,
            "num_position_embeddings": 25,
        },
        "image_token_id": 512,
    }
    processor = {
        "image_processor_type": "Qwen2VLImageProcessor",
        "patch_size": 4,
        "size": {"shortest_edge": 4 * 64, "longest_edge": 60 * 64},
        "image_mean": [0.5, 0.4, 0.3],
        "image_std": [0.5, 0.6, 0.7],
    }
    markers = "<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|im_start|>", "<|im_end|>"
    template = "{{ bos_token }}" + (TEMPLATES / "Qwen3.5-4B.jinja").read_text()
    return Kind(config, markers, processor, template)


_BOTH_WAYS = {"use_bidirectional_attention": "vision"}
_EMBEDDER = {"mm_embed_dim": 24, "output_proj_dims": 24, "mm_posemb_size": 16}
KINDS = {
    "gemma3": _gemma_3(),
    "gemma4": _gemma_4(gemma.CONFIGS["moe"] | _BOTH_WAYS, {"standardize": True}),
    "gemma4_e": _gemma_4(
        gemma.CONFIGS["e"] | {"vocab_size_per_layer_input": 520, "pad_token_id": 3},
        {"use_clipped_linears": True, "num_key_value_heads": 1, "head_dim": 24},
    ),
    "gemma4_unified": _gemma_4(gemma.CONFIGS["dense"], _EMBEDDER, "gemma4_unified"),
    "qwen3_5": _qwen("qwen3_5", qwen3_5.DENSE),
    "qwen3_5_moe": _qwen("qwen3_5_moe", qwen3_5.DENSE | qwen3_5.MOE),
}
PICTURES = [noise(70, 30), noise(45, 120, seed=1)]


def conversation(first=PICTURES[0], second=PICTURES[1], question="How do these two differ?"):
    first, second = ({"type": "image", "image": picture} for picture in (first, second))
    return [
        {"role": "user", "content": [first, text_part("This is the first of them.")]},
        {"role": "assistant", "content": "I see."},
        {"role": "user", "content": [text_part("And this"), second, text_part(question)]},
    ]


def _values(name, shape, model_type):
    """They depend on the name alone, and are exact in float16, so a converter keeps them."""
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    if name.endswith(("_min", "_max")):
        values = rng.uniform(1, 2) if "gate_proj" not in name else np.inf
        return np.float16(-values if name.endswith("_min") else values)
    if name.endswith("A_log"):
        return np.float16(np.linspace(-5, 1, *shape))
    if len(shape) > 1:
        inputs = shape[-1] if "pos" in name else np.prod(shape[1:]) if len(shape) > 3 else shape[-1]
        return np.float16(rng.normal(0, inputs**-0.5, shape))
    is_layer_norm = "visual" in name or "vision_tower" in name or "linear_attn" in name
    around_zero = name.endswith("bias") or not (model_type.startswith("gemma4") or is_layer_norm)
    gain = 0.5 if "self_attn" in name else 1  # or unscaled scores would be too sharp
    return np.float16(gain * (rng.uniform(-0.5, 0.5, shape) + (not around_zero)))


def reference(name):
    import torch
    import transformers

    torch.set_num_threads(1)
    config = transformers.AutoConfig.for_model(**deepcopy(KINDS[name].config))
    model = transformers.AutoModelForImageTextToText.from_config(
        config, experts_implementation="eager"
    )
    for key, tensor in model.state_dict().items():
        tensor.copy_(torch.tensor(_values(key, tensor.shape, config.model_type)))
    return model.eval()


def image_processor(name, **changes):
    from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil
    from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

    settings = deepcopy(KINDS[name].processor) | changes
    classes = Gemma3ImageProcessorPil, Gemma4ImageProcessorPil, Qwen2VLImageProcessorPil
    kind = settings.pop("image_processor_type")
    return next(each for each in classes if each.__name__.startswith(kind))(**settings)


def write(folder, name):
    """Saves a model with its image processor, tokenizer and template. Returns the folder."""
    reference(name).save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    image_processor(name).save_pretrained(folder)
    add_tokens(copy_tokenizer(folder), *KINDS[name].markers)
    add_tokens(folder, "\n\n", "\n\n\n", special=False)  # as Gemma has them
    edit_json(folder / "tokenizer_config.json", chat_template=KINDS[name].template)
    return folder


def shared(factory, name):
    """`write`, once for all tests. `factory` is pytest's `tmp_path_factory`."""
    if name not in _WRITTEN:
        _WRITTEN[name] = write(factory.mktemp(name), name)
    return _WRITTEN[name]


def inputs_of(folder, name, messages):
    """Returns what transformers' processor makes of a conversation."""
    import transformers

    image, start, end, *_ = KINDS[name].markers
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(
        folder, extra_special_tokens={"image_token": image, "boi_token": start, "eoi_token": end}
    )
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    pictures = [p["image"] for m in messages for p in m["content"] if "image" in p]
    kind, more = transformers.Gemma4Processor, {"feature_extractor": None, "video_processor": None}
    if name == "gemma3":
        kind, more = transformers.Gemma3Processor, {"image_seq_length": 36}
    elif name.startswith("qwen"):
        kind, more = transformers.Qwen3VLProcessor, {}
    else:
        tokenizer.boa_token = tokenizer.eoa_token = tokenizer.pad_token = tokenizer.eos_token

    class WithoutVideo(kind):  # whose processor needs torchvision
        def check_argument_for_proper_class(self, *_):
            pass

    processor = WithoutVideo(image_processor=image_processor(name), tokenizer=tokenizer, **more)
    inputs = dict(
        processor(images=[pictures], text=[text], add_special_tokens=False, return_tensors="pt")
    )
    inputs.pop("num_soft_tokens_per_image", None)
    return _in_large_patches(inputs) if name == "gemma4_unified" else inputs


def _in_large_patches(inputs):
    """Does what the unified models' image processor adds, since that needs torchvision too."""
    import torch

    pixels, places = (inputs[key].numpy() for key in ("pixel_values", "image_position_ids"))
    large, large_places = (
        np.zeros((len(pixels), 70, 6, 6, 3), "f4"),
        np.full((len(pixels), 70, 2), -1),
    )
    for index, (patches, own) in enumerate(zip(pixels, places, strict=True)):
        for patch, (x, y) in zip(patches, own[own[:, 0] >= 0], strict=False):
            token = y // 3 * (own[:, 0].max() // 3 + 1) + x // 3
            large[index, token, y % 3 * 2 :, x % 3 * 2 :][:2, :2] = patch.reshape(2, 2, 3)
            large_places[index, token] = x // 3, y // 3
    merged = {
        "pixel_values": large.reshape(len(pixels), 70, -1),
        "image_position_ids": large_places,
    }
    return inputs | {key: torch.tensor(values) for key, values in merged.items()}


def logits_of(model, inputs, output=()):
    """Returns the logits of a prompt, and of an output's tokens after it."""
    import torch

    inputs = dict(inputs)
    tails = {"input_ids": list(output), "attention_mask": [1] * len(output)}
    for key in inputs.keys() & {*tails, "token_type_ids", "mm_token_type_ids"}:
        tail = torch.tensor([tails.get(key, [0] * len(output))], dtype=torch.long)
        inputs[key] = torch.cat([inputs[key], tail], dim=1)
    with torch.inference_mode():
        if model.config.model_type == "gemma4_unified":
            # Left alone, its forward pass lets global layers attend both ways too. Generating does
            # not, and neither does llama.cpp.
            embeddings = model.get_input_embeddings()(inputs["input_ids"])
            inputs["attention_mask"] = model.create_masks_for_generate(
                model.config, embeddings, None, None, None, inputs["mm_token_type_ids"]
            )
        return model(**inputs).logits[0].numpy()
