"""A family that exists only in this file is planned, inspected, adapted, sharded and run.

Its block is unlike Llama's. Each layer has its own heads, RoPE and window. Queries, keys and values
are stored fused. Several feed-forward networks, each stored fused, run beside attention on one
norm. NumPy gives the reference.
"""

import json
from dataclasses import dataclass, replace

import numpy as np
import pytest
from safetensors.numpy import save_file

from halfbyte import LLM, Sampling
from halfbyte.backends.cuda.driver import interpreting
from halfbyte.backends.protocol import BLOCK_TOKENS, BackendOptions, Heads
from halfbyte.backends.select import open_backend
from halfbyte.checkpoint.config import AttentionConfig, Rope
from halfbyte.checkpoint.declaration import Axis, Declaration, Layout, Names, TensorSpec
from halfbyte.inspection.report import build_report
from halfbyte.models import registry
from halfbyte.models.family import Family
from halfbyte.models.layers import Attention, FeedForward, Norm, Projection
from halfbyte.models.rope import rotary_of
from halfbyte.models.step import attention_specs
from halfbyte.models.transformer import Transformer
from halfbyte.options import Settings
from tests.checkpoint.outcomes import assert_refused, edit_tensors
from tests.models.reference import ROUNDING, our_logits, random_ids
from tests.support import packers
from tests.support.corpus import relative_error
from tests.support.tiny import write_checkpoint


@dataclass(frozen=True)
class ParallelLayer:
    norm: Norm
    attention: Attention
    output: Projection
    experts: list[FeedForward]

    def attend(self, ops, step, x, residual):
        x, residual = self.norm(ops, x, residual)
        total = self.output(ops, self.attention(ops, step, x))
        for expert in self.experts:
            total = ops.add(total, expert(ops, x))
        return total, residual

    def transform(self, ops, total, residual):
        return ops.all_reduce(total), residual


@dataclass(frozen=True)
class Patchwork(Family):
    title = "Patchwork"
    architectures = {Layout.HUGGING_FACE: ("patch_work",)}  # noqa: RUF012

    experts: int

    @classmethod
    def read(cls, description, notes):
        raw = description.raw
        attention = tuple(
            AttentionConfig(heads, kv_heads, dim, Rope(theta), window)
            for heads, kv_heads, dim, theta, window in raw.get("layers")
        )
        sizes = raw.count("width"), raw.count("expert_width")
        return cls(description.architecture, 0, *sizes, 1e-5, 256, attention, raw.count("experts"))

    def tensors(self, description):
        hidden = self.hidden_size

        def layer(attention):
            queries = Axis(attention.heads * attention.head_dim, "query heads")
            keys = Axis(attention.kv_heads * attention.head_dim, "kv heads")
            yield TensorSpec("norm", (hidden,))
            yield TensorSpec("qkv", ((queries, keys, keys), hidden))
            yield TensorSpec("out", (hidden, queries))
            for expert in range(self.experts):
                units = Axis(self.intermediate_size, "units")
                yield TensorSpec(f"{expert}.wi", ((units, units), hidden))
                yield TensorSpec(f"{expert}.wo", (hidden, units))

        names = {"embedding": "wte", "head": "unembed", "final_norm": "ln_f", "norm": "ln"}
        names |= {"qkv": "mixer.qkv", "out": "mixer.out"}
        names |= {f"{e}.{w}": f"experts.{e}.{w}" for e in range(self.experts) for w in ("wi", "wo")}
        return Declaration(
            [
                TensorSpec("embedding", (None, hidden)),
                TensorSpec("final_norm", (hidden,)),
                TensorSpec("head", (None, hidden)),
            ],
            [list(layer(attention)) for attention in self.attention],
            {role: Names(name) for role, name in names.items()},
            Names("h"),
        )

    def build(self, outer, layers):
        stack = [
            ParallelLayer(
                Norm(w["norm"], self.norm_eps),
                Attention(w["qkv"], spec, rotary_of(config.rope, config.head_dim)),
                w["out"],
                [FeedForward(w[f"{e}.wi"], w[f"{e}.wo"]) for e in range(self.experts)],
            )
            for w, config, spec in zip(layers, self.attention, attention_specs(self), strict=True)
        ]
        final_norm = Norm(outer["final_norm"], self.norm_eps)
        return Transformer(outer["embedding"], stack, final_norm, outer["head"])


WIDTH, INNER, EXPERTS = 64, 96, 2
LAYERS = [(4, 2, 16, 1e4, 9), (3, 1, 32, 1e6, None), (4, 2, 16, 1e2, None)]
CONFIG = {
    "architectures": ["PatchWorkForCausalLM"],
    "width": WIDTH,
    "expert_width": INNER,
    "experts": EXPERTS,
    "layers": LAYERS,
}
PROMPT = random_ids(40)


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setattr(registry, "FAMILIES", [*registry.FAMILIES, Patchwork])


def random_weights():
    shapes = {"wte": (512, WIDTH), "unembed": (512, WIDTH), "ln_f": (WIDTH,)}
    for index, (heads, kv_heads, dim, _, _) in enumerate(LAYERS):
        shapes[f"h.{index}.ln"] = (WIDTH,)
        shapes[f"h.{index}.mixer.qkv"] = (heads + 2 * kv_heads) * dim, WIDTH
        shapes[f"h.{index}.mixer.out"] = WIDTH, heads * dim
        for expert in range(EXPERTS):
            shapes[f"h.{index}.experts.{expert}.wi"] = 2 * INNER, WIDTH
            shapes[f"h.{index}.experts.{expert}.wo"] = WIDTH, INNER
    rng = np.random.default_rng(0)
    return {
        name: np.float32(rng.normal(0, s[1] ** -0.5, s) if len(s) == 2 else rng.uniform(1, 2, s))
        for name, s in shapes.items()
    }


def write(folder, weights):
    return write_checkpoint(folder, CONFIG, {f"{name}.weight": w for name, w in weights.items()})


def reference(weights, ids):
    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * weights[name]

    x, age = np.float64(weights["wte"][ids]), np.arange(len(ids))[:, None] - np.arange(len(ids))
    for index, (heads, kv_heads, dim, theta, window) in enumerate(LAYERS):
        normed = norm(x, f"h.{index}.ln")
        qkv = (normed @ weights[f"h.{index}.mixer.qkv"].T).reshape(len(ids), -1, dim).swapaxes(0, 1)
        q, k, v = np.split(qkv, [heads, heads + kv_heads])
        turn = np.exp(1j * np.arange(len(ids))[:, None] * theta ** -(np.arange(0, dim, 2) / dim))
        q, k = ((t[..., : dim // 2] + 1j * t[..., dim // 2 :]) * turn for t in (q, k))
        k, v = (t.repeat(heads // kv_heads, axis=0) for t in (k, v))
        shares = np.exp((q @ k.conj().swapaxes(1, 2)).real / dim**0.5)
        shares *= (age >= 0) & (age < (window or len(ids)))
        seen = (shares / shares.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(len(ids), -1)
        x = x + seen @ weights[f"h.{index}.mixer.out"].T
        for expert in range(EXPERTS):
            gate, up = np.split(normed @ weights[f"h.{index}.experts.{expert}.wi"].T, 2, axis=1)
            x += gate / (1 + np.exp(-gate)) * up @ weights[f"h.{index}.experts.{expert}.wo"].T
    return norm(x, "ln_f") @ weights["unembed"].T


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write(tmp_path_factory.mktemp("patchwork"), random_weights())


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_it_gives_the_references_logits_and_decodes_from_its_caches(model, device, monkeypatch):
    if device == "cuda" and not interpreting():
        pytest.skip("only tests/cuda may take a real GPU")
    monkeypatch.setenv("HALFBYTE_CUDA_KERNELS", "plain")
    options = {"precision": "exact", "threads": 1, "kv_cache_memory": "4MiB"}
    with LLM(model, device=device, max_num_batched_tokens=16, **options) as llm:
        logits = llm.logits(PROMPT)
        [completion] = llm.generate([PROMPT], Sampling(temperature=0, max_tokens=30))
    expected = reference(random_weights(), PROMPT + list(completion.token_ids))
    assert relative_error(logits, expected[:40]) < ROUNDING
    assert list(completion.token_ids) == expected[39:-1].argmax(axis=1).tolist()


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_it_is_adapted_and_sharded_with_each_expert_in_its_own_order(tmp_path, thread_ranks, ranks):
    weights, rng = random_weights(), np.random.default_rng(1)
    folder = write(tmp_path / "model", weights)
    with edit_tensors(folder) as tensors:
        for seed, name in enumerate([name for name in weights if name.endswith("wo")]):
            matrix = packers.grouped(WIDTH, INNER, 4, 32, act_order=True, seed=seed)
            matrix.scales *= np.float16(3 / INNER**0.5)
            weights[name] = matrix.weight
            del tensors[f"{name}.weight"]
            tensors |= {f"{name}.{part}": t for part, t in packers.gptq(matrix, version=1).items()}
    factors = {}
    for name in ("h.1.mixer.qkv", "h.2.experts.1.wi", "h.0.experts.0.wo"):
        rows, columns = weights[name].shape
        a, b = (np.float32(rng.normal(0, 0.2, shape)) for shape in ((2, columns), (rows, 2)))
        factors |= {f"{name}.lora_A.weight": a, f"{name}.lora_B.weight": b}
        weights[name] = weights[name] + b @ a
    (adapter := tmp_path / "adapter").mkdir()
    save_file(factors, adapter / "adapter_model.safetensors")
    (adapter / "adapter_config.json").write_text(json.dumps({"r": 2, "lora_alpha": 2}))

    found = our_logits(folder, PROMPT, adapter=adapter, tensor_parallel_size=ranks)
    assert relative_error(found, reference(weights, PROMPT)) < ROUNDING


def test_inspect_and_the_memory_plan_follow_from_its_declaration(model):
    settings = Settings(str(model), device="cpu", precision="exact", threads=1)
    report = build_report(settings)
    matrices = [weight for weight in random_weights().values() if weight.ndim == 2]
    assert report.refusals == []
    assert report.architecture.parameters == sum(matrix.size for matrix in matrices)
    in_layers = dict.fromkeys(["qkv", "out", "0.wi", "0.wo", "1.wi", "1.wo"], 3)
    assert report.quantization.formats[0].parts == {"embedding": 1, **in_layers, "head": 1}
    assert report.shard_counts == [1, 2, 3]
    assert report.memory.weight_bytes == sum(matrix.nbytes for matrix in matrices)
    ops = open_backend("cpu", BackendOptions("exact", threads=1))
    block_bytes = sum(ops.cache_block_bytes(1, Heads(*layer[:3])) for layer in LAYERS)
    assert report.memory.bytes_per_token == block_bytes // BLOCK_TOKENS
    quantized = build_report(replace(settings, quantize="int8"))
    assert quantized.memory.weight_bytes < 0.6 * report.memory.weight_bytes


def test_a_missing_or_surplus_expert_is_refused_by_name(tmp_path):
    weights = random_weights()
    weights["h.1.experts.2.wo"] = weights["h.1.experts.1.wo"]
    assert_refused(write(tmp_path / "surplus", weights), "h.1.experts.2.wo")
    del weights["h.1.experts.2.wo"], weights["h.1.experts.1.wo"]
    assert_refused(write(tmp_path / "missing", weights), "h.1.experts.1.wo")


def test_a_refusal_names_the_families_of_the_registry(tmp_path):
    folder = write_checkpoint(tmp_path, {"model_type": "mamba"}, {})
    assert_refused(folder, "mamba", "Qwen3, or a Patchwork language model")
