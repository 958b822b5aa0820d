"""Loading: what is quantized, what is shared, what is said, and what is left in memory."""

import io
import sys

import ml_dtypes
import numpy as np
import psutil
import pytest

from halfbyte import LLM, CheckpointError
from halfbyte.quant.weight import QuantizedWeight
from halfbyte.runtime import loader
from tests.models.reference import ROUNDING, our_logits, random_ids
from tests.support import corpus
from tests.support.tiny import tiny_config, tiny_tensors, write_checkpoint, write_tiny

PROMPT = random_ids(40)


@pytest.mark.parametrize(("method", "bits"), [("int4", 4), ("nf4", 4), ("int8", 8)])
def test_quantize_applies_to_the_layers_alone(tiny_checkpoint, spy_on_backend, method, bits):
    linears = spy_on_backend("load_linear")
    LLM(tiny_checkpoint, quantize=method, precision="exact", threads=1).close()
    weights = [weight for segments, *_ in linears for weight in segments]
    assert [w.bits for w in weights if isinstance(w, QuantizedWeight)] == [bits] * 14
    assert {w.shape for w in weights if not isinstance(w, QuantizedWeight)} == {(512, 128)}


@pytest.mark.parametrize(("method", "bound"), [("int4", 0.3), ("nf4", 0.3), ("int8", 0.03)])
def test_quantize_handles_sizes_that_are_no_multiple_of_a_group(tmp_path, method, bound):
    sizes = {"hidden_size": 60, "intermediate_size": 101, "num_attention_heads": 6}
    folder = write_tiny(tmp_path, "qwen2", **sizes)
    quantized = our_logits(folder, PROMPT, quantize=method)
    assert 0 < corpus.relative_error(quantized, our_logits(folder, PROMPT)) < bound


def test_quantize_leaves_a_quantized_checkpoint_as_it_is_and_says_so(trained_checkpoint, caplog):
    asked = our_logits(trained_checkpoint, PROMPT, quantize="int8")
    assert caplog.text.count("--quantize int8 is ignored") == 1
    assert "GPTQ" in caplog.text
    np.testing.assert_array_equal(asked, our_logits(trained_checkpoint, PROMPT))


@pytest.mark.parametrize(
    ("name", "value", "dtype", "options"),
    [
        ("model.layers.1.mlp.down_proj", np.nan, np.float32, {"quantize": "int4"}),
        ("model.layers.1.mlp.down_proj", -np.nan, np.float32, {}),
        ("model.layers.0.self_attn.k_proj", np.inf, ml_dtypes.bfloat16, {}),
        ("model.embed_tokens", -np.inf, np.float16, {}),
        ("lm_head", np.nan, ml_dtypes.bfloat16, {"precision": "exact"}),
    ],
)
def test_a_weight_that_is_no_number_is_named_at_load(tmp_path, name, value, dtype, options):
    config = tiny_config()
    tensors = {key: values.astype(dtype) for key, values in tiny_tensors(config).items()}
    tensors[f"{name}.weight"][-1, 5] = value
    with pytest.raises(CheckpointError, match=f"{name}.*NaN"):
        LLM(write_checkpoint(tmp_path, config, tensors), threads=1, **options)


def test_a_tied_head_and_embedding_are_one_matrix(tmp_path, spy_on_backend):
    embeds, linears = spy_on_backend("embed"), spy_on_backend("linear")
    our_logits(write_tiny(tmp_path, tie_word_embeddings=True), PROMPT)
    assert embeds[0][0] is linears[-1][1]


def test_a_tied_heads_bias_reaches_the_logits_and_not_the_embedding(tmp_path):
    config = tiny_config(tie_word_embeddings=True)
    tensors, bias = tiny_tensors(config), np.linspace(-1, 1, 512, dtype=np.float32)
    plain = write_checkpoint(tmp_path / "plain", config, tensors)
    biased = write_checkpoint(tmp_path / "biased", config, tensors | {"lm_head.bias": bias})
    expected = our_logits(plain, PROMPT) + bias
    assert corpus.relative_error(our_logits(biased, PROMPT), expected) < ROUNDING


@pytest.mark.skipif(sys.platform != "linux", reason="needs the list of a process's mappings")
@pytest.mark.parametrize("name", ["base-bf16", "bnb-nf4-lora", "gguf-q4-k-m", "onmt-awq-gemm"])
def test_a_loaded_model_holds_nothing_of_its_files(copy_case, name):
    case = copy_case(name)
    with LLM(case.path, adapter=case.adapter, precision="exact", threads=1) as llm:
        mapped = [region.path for region in psutil.Process().memory_maps()]
        assert not [path for path in mapped if path.startswith(str(case.root))]
        logits = llm.logits(case.expected["input_ids"].tolist())
    assert corpus.relative_error(logits, case.expected["logits"]) < corpus.ERROR_BOUNDS["exact"]


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_only_on_a_terminal(tiny_checkpoint, monkeypatch, terminal):
    class Stderr(io.StringIO):
        def isatty(self):
            return terminal

    monkeypatch.setattr(loader, "QUIET_BELOW_BYTES", 0)
    monkeypatch.setattr(sys, "stderr", Stderr())
    monkeypatch.setenv("TERM", "xterm")
    LLM(tiny_checkpoint, threads=1).close()
    assert ("Loading" in sys.stderr.getvalue()) == terminal
    assert ("1.4/1.4 MiB" in sys.stderr.getvalue()) == terminal
