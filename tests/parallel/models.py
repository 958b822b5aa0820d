"""Tiny models that do not divide evenly, and the comparison with one rank."""

from contextlib import closing

import numpy as np
import pytest

from halfbyte import LLM, Sampling
from halfbyte.engine.messages import Beams, EngineRequest
from halfbyte.frontend.startup import start_engine
from halfbyte.image import Image, PlacedImage
from halfbyte.options import Settings
from halfbyte.runtime.startup import open_checkpoint
from tests.support import corpus, packers
from tests.support.tiny import tiny_config, tiny_tensors, write_checkpoint, write_tiny

PROMPT = [1, *range(40, 80)]
GREEDY = Sampling(temperature=0, max_tokens=4, ignore_eos=True)


def shape(heads, kv_heads, head_dim, inner):
    return {
        "hidden_size": 96,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "intermediate_size": inner,
    }


def write_gptq(folder, group_size, act_order=False, **overrides):
    quantization = {"quant_method": "gptq", "checkpoint_format": "gptq_v2", "sym": False}
    config = tiny_config(quantization_config=quantization | {"group_size": group_size}, **overrides)
    tensors = tiny_tensors(config)
    for seed, name in enumerate([name for name in tensors if name.endswith("_proj.weight")]):
        outputs, inputs = tensors.pop(name).shape
        matrix = packers.grouped(outputs, inputs, 4, group_size, act_order=act_order, seed=seed)
        matrix.scales *= np.float16(3 / inputs**0.5)
        for part, values in packers.gptq(matrix, version=2).items():
            tensors[name.replace("weight", part)] = np.ascontiguousarray(values)
    return write_checkpoint(folder, config, tensors)


BIASES = {"attention_bias": True, "mlp_bias": True}
ODD_MODELS = {
    "5 groups, 3 KV heads": lambda path: write_gptq(path, 32, **shape(6, 3, 16, 160)),
    "act-order, 7 groups, 5 heads, biases": lambda path: write_gptq(
        path, 32, True, **shape(5, 5, 32, 224), **BIASES
    ),
    "act-order, a short group, 7 heads on 1 KV head": lambda path: write_gptq(
        path, 64, True, **shape(7, 1, 16, 168)
    ),
    "groups that cut through heads": lambda path: write_gptq(path, 64, **shape(9, 3, 48, 192)),
    "fewer groups than ranks": lambda path: write_gptq(path, 128, **shape(6, 2, 16, 128)),
    "a scale a row": lambda path: write_gptq(path, -1, **shape(4, 2, 32, 104)),
    "biases, tied, a prime width": lambda path: write_tiny(
        path, tie_word_embeddings=True, **shape(6, 2, 16, 101), **BIASES
    ),
    "head norms": lambda path: write_tiny(path, "qwen3", **shape(10, 2, 16, 64)),
    "a window": lambda path: write_tiny(path, "mistral", sliding_window=8, **shape(6, 3, 16, 64)),
}


def outputs(model, count, prompt=PROMPT, **options):
    """-> (logits, greedy ids)."""
    options = {"device": "cpu", "precision": "exact", "threads": 1} | options
    with LLM(model, tensor_parallel_size=count, **options) as llm:
        return llm.logits(prompt), llm.generate([prompt], GREEDY)[0].token_ids


def check_same_as_one_rank(model, counts, prompt=PROMPT, **options):
    logits, ids = outputs(model, 1, prompt, **options)
    assert np.ptp(logits) > 1
    for count in counts:
        found_logits, found_ids = outputs(model, count, prompt, **options)
        np.testing.assert_allclose(found_logits, logits, rtol=0, atol=1e-4, err_msg=f"{count}")
        assert found_ids == ids


def check_images_and_beams(count):
    """Only the first rank sees the image, and every rank copies the beams' blocks."""
    case = corpus.case("mistral3-vision-w4a16")
    with np.load(case.root / case.entry["expected"]) as arrays:
        ids, pixels = tuple(arrays["input_ids"].tolist()), arrays["pixel_values"][0]
        expected = arrays["logits"]

    def run(count):
        options = {"precision": "exact", "threads": 1, "max_num_batched_tokens": 8}
        settings = Settings(str(case.path), device="cpu", tensor_parallel_size=count, **options)
        plan = open_checkpoint(settings)
        image_id = plan.vision.image.image_id
        places = tuple(place for place, token in enumerate(ids) if token == image_id)
        images = (PlacedImage(Image.of(pixels), places),)
        with closing(start_engine(settings, plan, None, vocabulary=pytest.fail)) as engine:
            engine.add(EngineRequest(0, ids, 6, images=images, beams=Beams(3, 3)))
            while not (updates := engine.step()):
                pass
            return engine.runner.logits(ids, images), updates[-1].hypotheses

    (logits, beams), (found_logits, found_beams) = run(1), run(count)
    assert corpus.relative_error(found_logits, expected) < corpus.ERROR_BOUNDS["exact"]
    np.testing.assert_allclose(found_logits, logits, rtol=0, atol=1e-4)
    assert len(beams) == 3
    for beam, found in zip(beams, found_beams, strict=True):
        assert found.token_ids == beam.token_ids
        assert abs(found.score - beam.score) < 1e-4
