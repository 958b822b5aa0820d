"""A family that exists only in this file is planned, inspected, adapted, sharded and run.

Its block is unlike Llama's. Each layer has its own heads, window, scale and rotary span, and sinks.
One reads another's keys, and one has none. Queries, keys and values are stored fused, and norms as
their weights less 1. Several clamped feed-forward networks, each stored as a stack, run beside
attention on one norm. NumPy gives the reference.
"""

import json
from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np
import pytest
from safetensors.numpy import save_file

from halfbyte import LLM, Sampling
from halfbyte.backends.cuda.driver import interpreting
from halfbyte.backends.protocol import BLOCK_TOKENS, Activation, BackendOptions, Batch, Heads
from halfbyte.backends.select import open_backend
from halfbyte.checkpoint.config import AttentionConfig, Rope
from halfbyte.checkpoint.declaration import Axis, Declaration, Layout, Names, TensorSpec
from halfbyte.inspection.report import build_report
from halfbyte.models import registry
from halfbyte.models.family import Family
from halfbyte.models.layers import Attention, FeedForward, Norm, Projection
from halfbyte.models.rope import rotary_of, spread_span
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
    attention: tuple[Attention, Projection] | None
    experts: list[FeedForward]

    def attend(self, ops, step, x, residual):
        x, residual = self.norm(ops, x, residual)
        terms = [expert(ops, step, x) for expert in self.experts]
        if self.attention:
            attention, output = self.attention
            terms.append(output(ops, step, attention(ops, step, x)))
        return reduce(ops.add, terms), residual

    def transform(self, ops, step, total, residual):
        return ops.all_reduce(total), residual


@dataclass(frozen=True)
class Patchwork(Family):
    titles = ("Patchwork",)
    architectures = {Layout.HUGGING_FACE: ("patch_work",)}  # noqa: RUF012

    experts: int

    @classmethod
    def read(cls, description, notes):
        raw = description.raw
        attention = tuple(
            AttentionConfig(heads, kv_heads, dim, Rope(theta, span=span), window, **more)
            for heads, kv_heads, dim, theta, span, window, more in raw.get("layers")
        )
        sizes = raw.count("width"), raw.count("expert_width")
        return cls(description.architecture, 0, *sizes, 1e-5, 256, attention, raw.count("experts"))

    def tensors(self, description):
        hidden = self.hidden_size

        def layer(attention):
            queries = Axis(attention.heads * attention.head_dim, "query heads")
            keys = Axis(attention.kv_heads * attention.head_dim, "kv heads")
            yield TensorSpec("norm", (hidden,), convert=lambda weight: weight + 1)
            if not attention.recurrent:
                rows = (queries, keys, keys) if attention.keys_from is None else queries
                yield TensorSpec("qkv", (rows, hidden), reorder=partial(turning_first, attention))
                yield TensorSpec("sinks", (Axis(attention.heads, "query heads"),))
                yield TensorSpec("out", (hidden, queries))
            for expert in range(self.experts):
                units = Axis(self.intermediate_size, "units")
                yield TensorSpec(f"{expert}.wi", ((units, units), hidden), stack=2)
                yield TensorSpec(f"{expert}.wo", (hidden, units))

        names = {"embedding": "wte", "head": "unembed", "final_norm": "ln_f", "norm": "ln"}
        names |= {"qkv": "mixer.qkv", "out": "mixer.out", "sinks": "mixer.sinks"}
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
        specs, activation = attention_specs(self), Activation(1.7, 0.1, shift=1, limit=2)

        def attention(index, w, config):
            spec = replace(specs[index], sinks=w["sinks"])
            return Attention(w["qkv"], spec, rotary_of(config.rope, config.head_dim)), w["out"]

        stack = [
            ParallelLayer(
                Norm(w["norm"], self.norm_eps),
                attention(index, w, config) if index in specs else None,
                [FeedForward(w[f"{e}.wi"], w[f"{e}.wo"], activation) for e in range(self.experts)],
            )
            for index, (w, config) in enumerate(zip(layers, self.attention, strict=True))
        ]
        final_norm = Norm(outer["final_norm"], self.norm_eps)
        return Transformer(outer["embedding"], stack, final_norm, outer["head"])


def turning_first(attention, rows):
    order = spread_span(attention.head_dim, attention.rope.span, rows)
    values = (attention.heads + attention.kv_heads) * attention.head_dim
    return np.hstack([order[:values], np.arange(values, rows)])


WIDTH, INNER, EXPERTS = 64, 96, 2
LAYERS = [
    (4, 2, 16, 1e4, 16, 9, {}),
    (3, 1, 32, 1e6, 8, None, {"scale": 0.1}),
    (4, 2, 16, 1e2, 12, None, {}),
    (4, 4, 16, 1e4, 16, None, {"recurrent": True}),
    (4, 2, 16, 1e4, 16, 9, {"keys_from": 0, "scale": 0.2}),
]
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
    for index, (heads, kv_heads, dim, *_, more) in enumerate(LAYERS):
        shapes[f"h.{index}.ln"] = (WIDTH,)
        if "recurrent" not in more:
            rows = heads if "keys_from" in more else heads + 2 * kv_heads
            shapes[f"h.{index}.mixer.qkv"] = rows * dim, WIDTH
            shapes[f"h.{index}.mixer.sinks"] = (heads,)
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
    def stored(name, w):
        return w - 1 if name.endswith(".ln") else w.reshape(2, -1, WIDTH) if "wi" in name else w

    tensors = {f"{name}.weight": stored(name, w) for name, w in weights.items()}
    return write_checkpoint(folder, CONFIG, tensors)


def hidden_states(weights, ids, positions=None):
    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * weights[name]

    def turned(heads, theta, span):
        angles = (order if positions is None else positions)[:, None]
        turn = np.exp(1j * angles * theta ** -(np.arange(0, span, 2) / span))
        first, second, rest = np.split(heads, [span // 2, span], axis=2)
        return np.dstack([(first + 1j * second) * turn, rest])

    x, order, kept = np.float64(weights["wte"][ids]), np.arange(len(ids)), {}
    age = order[:, None] - order
    for index, (heads, kv_heads, dim, theta, span, window, more) in enumerate(LAYERS):
        normed, name = norm(x, f"h.{index}.ln"), f"h.{index}"
        for expert in range(EXPERTS):
            gate, up = np.split(normed @ weights[f"{name}.experts.{expert}.wi"].T, 2, axis=1)
            gate, up = np.minimum(gate, 2), np.clip(up, -2, 2)
            opened = gate * (1 + np.tanh((1.7 * gate + 0.1 * gate**3) / 2)) / 2
            x += opened * (up + 1) @ weights[f"{name}.experts.{expert}.wo"].T
        if "recurrent" in more:
            continue
        qkv = (normed @ weights[f"{name}.mixer.qkv"].T).reshape(len(ids), -1, dim).swapaxes(0, 1)
        q, k, v = np.split(qkv, [heads, heads + kv_heads])
        kept[index] = [t.repeat(heads // kv_heads, axis=0) for t in (turned(k, theta, span), v)]
        k, v = kept[more.get("keys_from", index)]
        scores = (turned(q, theta, span) @ k.conj().swapaxes(1, 2)).real
        shares = np.exp(scores * more.get("scale", dim**-0.5))
        shares *= (age >= 0) & (age < (window or len(ids)))
        total = shares.sum(-1) + np.exp(weights[f"{name}.mixer.sinks"])[:, None]
        seen = (shares / total[..., None] @ v).swapaxes(0, 1).reshape(len(ids), -1)
        x += seen @ weights[f"{name}.mixer.out"].T
    return norm(x, "ln_f")


def reference(weights, ids):
    return hidden_states(weights, ids) @ weights["unembed"].T


@pytest.fixture(params=["cpu", "cuda"])
def device(request, monkeypatch):
    if request.param == "cuda" and not interpreting():
        pytest.skip("only tests/cuda may take a real GPU")
    monkeypatch.setenv("HALFBYTE_CUDA_KERNELS", "plain")
    return request.param


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write(tmp_path_factory.mktemp("patchwork"), random_weights())


def test_it_gives_the_references_logits_and_decodes_from_its_caches(model, device):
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


@pytest.mark.parametrize(
    ("device", "ranks"), [("cpu", 1), ("cpu", 2), ("cuda", 1)], indirect=["device"]
)
def test_a_step_has_a_table_for_each_group_and_rotary_positions_of_its_own(
    model, device, ranks, thread_ranks
):
    options = {"precision": "exact", "threads": ranks, "tensor_parallel_size": ranks}
    ids, order = np.int32(PROMPT), np.arange(40, dtype=np.int32)

    def step(runner, start, stop, *tables):
        part, rows = slice(start, stop), order[: stop - start]
        batch = Batch(ids[part], order[part], np.int32([0, len(rows)]), np.int32(tables)[:, None])
        hidden = runner.forward(replace(batch, rotary_positions=order[part, None] // 3), rows)
        return runner.read(hidden, len(rows))

    with LLM(model, device=device, kv_cache_memory="4MiB", **options) as llm:
        runner = llm._local.engine.runner
        first = step(runner, 0, 35, [0, 1], [1, 2])
        for pool in range(len(runner.memory.pools)):
            runner.copy_blocks(pool, [0, 1, 2], [3, 4, 5])
        rest = step(runner, 35, 40, [3, 1], [4, 5])
    expected = hidden_states(random_weights(), PROMPT, order // 3)
    assert relative_error(np.vstack([first, rest]), expected) < ROUNDING


def test_inspect_and_the_memory_plan_follow_from_its_declaration(model):
    settings = Settings(str(model), device="cpu", precision="exact", threads=1)
    report = build_report(settings)
    matrices = [weight for weight in random_weights().values() if weight.ndim == 2]
    assert report.refusals == []
    assert report.architecture.parameters == sum(matrix.size for matrix in matrices)
    in_layers = {"qkv": 4, "out": 4} | dict.fromkeys(["0.wi", "0.wo", "1.wi", "1.wo"], 5)
    assert report.quantization.formats[0].parts == {"embedding": 1, **in_layers, "head": 1}
    assert report.shard_counts == [1, 2, 3]
    assert report.memory.weight_bytes == sum(matrix.nbytes for matrix in matrices)
    ops = open_backend("cpu", BackendOptions("exact", threads=1))
    block_bytes = sum(ops.cache_block_bytes(1, Heads(*layer[:3])) for layer in LAYERS[:3])
    three_states = 3 * 4 * 4 * 16 * 16  # of float32, in the recurrent layer's 4 heads
    assert report.memory.context_bytes == block_bytes * 256 // BLOCK_TOKENS + three_states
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
    assert_refused(folder, "mamba", "Qwen3", "Patchwork")
