"""Each architecture, with each optional part, against transformers on a tiny random model."""

import numpy as np
import pytest

from halfbyte import LLM, Sampling
from tests.models.reference import ROUNDING, our_logits, random_ids, reference_logits
from tests.models.twins import write_consolidated, write_gguf
from tests.support.corpus import ERROR_BOUNDS, relative_error
from tests.support.tiny import write_tiny

PROMPT = random_ids(150)  # several cache blocks, and longer than every window below
SLIDING, FULL = "sliding_attention", "full_attention"

VARIANTS = {
    "llama-1": ("llama", {"num_key_value_heads": ..., "rope_theta": ..., "rms_norm_eps": 1e-6}),
    "llama-2": ("llama", {"torch_dtype": "float16"}),
    "codellama": ("llama", {"rope_theta": 1e6, "vocab_size": 528}),
    "llama-3-tied": ("llama", {"tie_word_embeddings": True, "torch_dtype": "bfloat16"}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "one-kv-head": ("llama", {"num_key_value_heads": 1}),
    "one-layer": ("llama", {"num_hidden_layers": 1}),
    "large-eps": ("qwen3", {"rms_norm_eps": 0.1}),
    "awkward-sizes": (
        "llama",
        {"hidden_size": 60, "intermediate_size": 101, "num_attention_heads": 6, "vocab_size": 515},
    ),
    "mistral": ("mistral", {}),
    "mistral-narrow-heads": ("mistral", {"hidden_size": 160, "head_dim": 32}),
    "mistral-wide-heads": ("mistral", {"head_dim": 80}),
    "mistral-window-2": ("mistral", {"sliding_window": 2}),
    "mistral-window-32": ("mistral", {"sliding_window": 32}),
    "mistral-window-45": ("mistral", {"sliding_window": 45}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen2-seven-heads-a-group": (
        "qwen2",
        {"hidden_size": 112, "num_attention_heads": 7, "num_key_value_heads": 1},
    ),
    "qwen2-window-unused": ("qwen2", {"sliding_window": 20, "max_window_layers": 0}),
    "qwen2-window-in-later-layers": (
        "qwen2",
        {"sliding_window": 20, "use_sliding_window": True, "max_window_layers": 1},
    ),
    "qwen3": ("qwen3", {"head_dim": 64}),
    "qwen3-window-by-layer": (
        "qwen3",
        {"sliding_window": 20, "use_sliding_window": True, "layer_types": [SLIDING, FULL]},
    ),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_logits_match_transformers(tmp_path, name):
    architecture, config = VARIANTS[name]
    folder = write_tiny(tmp_path, architecture, **config)
    expected = reference_logits(folder, PROMPT)
    assert relative_error(our_logits(folder, PROMPT), expected) < ROUNDING
    assert relative_error(our_logits(folder, PROMPT, "fast"), expected) < ERROR_BOUNDS["fast"]


@pytest.mark.parametrize("name", ["llama-biases", "mistral-window-45", "qwen3-window-by-layer"])
def test_decoding_from_the_cache_matches_transformers(tmp_path, name):
    architecture, config = VARIANTS[name]
    folder = write_tiny(tmp_path, architecture, **config)
    prompt = PROMPT[:30]
    sampling = Sampling(temperature=0, max_tokens=60, ignore_eos=True, logprobs=0)
    with LLM(folder, precision="exact", threads=1, max_num_batched_tokens=7) as llm:
        [completion] = llm.generate([prompt], sampling)
    logits = reference_logits(folder, [*prompt, *completion.token_ids])[len(prompt) - 1 : -1]
    assert list(completion.token_ids) == logits.argmax(axis=1).tolist()
    expected = logits.max(axis=1) - np.logaddexp.reduce(logits, axis=1)
    np.testing.assert_allclose(completion.logprobs, expected, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "gguf_architecture"),
    [
        ("mistral-narrow-heads", "llama"),
        ("llama-biases", "llama"),
        ("qwen2", "qwen2"),
        ("qwen3", "qwen3"),
    ],
)
def test_a_gguf_twin_matches_transformers(tmp_path, name, gguf_architecture):
    architecture, config = VARIANTS[name]
    folder = write_tiny(tmp_path / "source", architecture, **config)
    twin = write_gguf(folder, tmp_path / "twin.gguf", gguf_architecture)
    assert relative_error(our_logits(twin, PROMPT), reference_logits(folder, PROMPT)) < ROUNDING


def test_a_window_for_each_layer_in_mistrals_layout_matches_transformers(tmp_path):
    windows = {"sliding_window": 20, "layer_types": [FULL, SLIDING], "head_dim": 32}
    ministral = {"model_type": "ministral", "architectures": ["MinistralForCausalLM"]}
    folder = write_tiny(tmp_path / "source", "mistral", **windows, **ministral)
    twin = write_consolidated(folder, tmp_path / "twin", sliding_window=[None, 20])
    expected = reference_logits(folder, PROMPT)
    assert relative_error(our_logits(folder, PROMPT), expected) < ROUNDING
    assert relative_error(our_logits(twin, PROMPT), expected) < ROUNDING
