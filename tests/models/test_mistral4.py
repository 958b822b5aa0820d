"""Mistral Small 4 against transformers: other shapes, layouts and schemes than the corpus has."""

import json
import re
from functools import cache

import ml_dtypes
import numpy as np
import pytest

from halfbyte import LLM, Sampling
from halfbyte.errors import CheckpointError
from halfbyte.runtime.planner import plan_checkpoint
from tests.checkpoint.outcomes import rewrite_gguf
from tests.models.reference import ROUNDING, logits_of, our_logits, random_ids
from tests.parallel.models import check_same_as_one_rank
from tests.support import corpus, packers
from tests.support.corpus import relative_error
from tests.support.matrix import slow
from tests.support.tiny import write_checkpoint

PROMPT = random_ids(50)
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 32.0, "llama_4_scaling_beta": 0.3}
YARN |= {"original_max_position_embeddings": 16, "mscale": 1.0, "mscale_all_dim": 1.0}
CONFIG = {
    "model_type": "mistral4",
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 96,
    "moe_intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "max_position_embeddings": 512,
    "q_lora_rank": 48,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "first_k_dense_replace": 1,
    "rope_parameters": YARN,
}
SHAPES = {
    "odd-widths": {
        "hidden_size": 50,
        "q_lora_rank": 71,
        "kv_lora_rank": 37,
        "qk_nope_head_dim": 10,
        "qk_rope_head_dim": 6,
        "v_head_dim": 7,
        "tie_word_embeddings": True,
    },
    "no-query-latent": {"q_lora_rank": None, "rope_interleave": False, "n_shared_experts": 0},
    "biases-and-routing": {
        "attention_bias": True,
        "rms_norm_eps": 1e-2,
        "norm_topk_prob": False,
        "routed_scaling_factor": 2.5,
        "n_shared_experts": 2,
        "n_group": 2,
        "topk_group": 2,
        "rope_parameters": YARN | {"mscale_all_dim": 0.7},
    },
    "published-widths": {
        "num_attention_heads": 32,
        "num_key_value_heads": 32,
        "kv_lora_rank": 256,
        "qk_nope_head_dim": 64,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "first_k_dense_replace": 0,
    },
    "no-experts": {"first_k_dense_replace": 2, "rope_parameters": YARN | {"mscale_all_dim": 0}},
}
NATIVE_NAMES = {
    r"^model\.": "",
    "embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    r"self_attn\.(\w+)_layernorm": r"attention.\1_norm",
    r"self_attn\.(\w+)_proj": r"attention.w\1",
    r"mlp\.(?=\w+_proj)": "feed_forward.",
    r"mlp\.": "",
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
}


def reference(config, tensors=None):
    """transformers' model, with these tensors or with random ones."""
    import torch
    import transformers

    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = transformers.Mistral4ForCausalLM(
        transformers.Mistral4Config(**json.loads(json.dumps(config)))
    )
    for name, values in model.named_parameters():
        if tensors:
            values.data = torch.tensor(tensors[name], dtype=torch.float32)
        elif "norm" in name:
            torch.nn.init.uniform_(values, 0.5, 1.5)
        else:
            torch.nn.init.normal_(values, std=0.7 * max(values.shape[-1], 1) ** -0.5)
    model.set_experts_implementation("eager")  # the usual one takes no odd widths
    return model.eval()


def tensors_of(model):
    return {name: values.detach().numpy().copy() for name, values in model.named_parameters()}


@cache
def usual_tensors():
    return tensors_of(reference(CONFIG))


@pytest.fixture(scope="module")
def usual(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("mistral4"), CONFIG, usual_tensors())


def replaced(tensors, pattern, scheme):
    """Stores these matrices in a scheme: -> the stored tensors, and the weights that they hold."""
    stored, held = dict(tensors), dict(tensors)
    for name in filter(re.compile(pattern).search, tensors):
        parts, held[name] = scheme(stored.pop(name))
        module = name.removesuffix("weight")
        stored |= {module + part: np.array(values, order="C") for part, values in parts.items()}
    return stored, held


def gptq(weight):
    matrix = packers.grouped(*weight.shape, group_size=32, act_order=True)
    matrix.scales /= 3
    return packers.gptq(matrix) | {"bias": np.zeros(len(weight), np.float16)}, matrix.weight


def fp8(weight, scale_name="weight_scale_inv", input_name="activation_scale"):
    scale = (np.abs(weight).max(axis=(-2, -1)) / 448).astype(ml_dtypes.bfloat16)
    by_matrix = scale.astype(np.float32)[..., None, None]
    codes = (weight / by_matrix).clip(-448, 448).astype(ml_dtypes.float8_e4m3fn)
    parts = {"weight": codes, scale_name: scale, input_name: np.ones_like(scale)}
    return parts, codes.astype(np.float32) * by_matrix


def nvfp4(weight):
    parts, held = packers.nvfp4(*weight.shape)
    return parts | {"input_global_scale": np.ones(1, np.float32)}, held


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
@pytest.mark.parametrize("name", [slow(name) if "published" in name else name for name in SHAPES])
def test_other_shapes_and_settings_match_transformers(tmp_path, name):
    model = reference(config := CONFIG | SHAPES[name])
    folder = write_checkpoint(tmp_path, config, tensors_of(model))
    assert relative_error(our_logits(folder, PROMPT), logits_of(model, PROMPT)) < ROUNDING


@pytest.mark.parametrize(
    "scheme", [gptq, fp8, nvfp4, lambda weight: packers.bitsandbytes_4_bit(weight.shape)]
)
def test_the_matrix_that_expands_the_latent_may_be_in_any_scheme(tmp_path, scheme):
    stored, held = replaced(usual_tensors(), "kv_b_proj", scheme)
    found = our_logits(write_checkpoint(tmp_path, CONFIG, stored), PROMPT)
    assert relative_error(found, logits_of(reference(CONFIG, held), PROMPT)) < ROUNDING


def test_mlx_lms_split_of_that_matrix_matches_its_twin(tmp_path):
    stored, held = dict(usual_tensors()), dict(usual_tensors())
    for name in filter(re.compile("kv_b_proj").search, held):
        del stored[name]
        halves = []
        for module, shape in ("embed_q", (3, 64, 16)), ("unembed_out", (3, 32, 64)):
            codes = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
            scales = (
                np.random.default_rng(1).uniform(1, 2, (*shape[:2], 1)).astype(np.float32) / 999
            )
            parts = {"weight": codes.view(np.uint32), "scales": scales, "biases": -128 * scales}
            stored |= {name.replace("kv_b_proj.weight", f"{module}.{p}"): parts[p] for p in parts}
            halves.append(codes * scales + parts["biases"])
        held[name] = np.concatenate([halves[0].swapaxes(1, 2), halves[1]], axis=1).reshape(-1, 64)
    found = our_logits(write_checkpoint(tmp_path, CONFIG, stored), PROMPT)
    assert relative_error(found, logits_of(reference(CONFIG, held), PROMPT)) < ROUNDING


def test_fp8_as_mistral_publishes_it_for_transformers(tmp_path):
    stored, held = replaced(usual_tensors(), r"_proj(_with_mqa)?\.weight", fp8)
    for name in filter(re.compile(r"\.experts\.").search, held):
        parts, held[name] = fp8(held[name])
        stored[name], stored[f"{name}_activation_scale"] = (
            parts["weight"],
            parts["activation_scale"],
        )
        stored[f"{name}_scale_inv"] = parts["weight_scale_inv"][:, None, None]
    settings = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    settings |= {"dequantize": False, "modules_to_not_convert": ["model.vision_tower", "lm_head"]}
    folder = write_checkpoint(tmp_path, CONFIG | {"quantization_config": settings}, stored)
    expected = logits_of(reference(CONFIG, held), PROMPT)
    assert relative_error(our_logits(folder, PROMPT), expected) < ROUNDING


def native_params(**moe):
    params = {key: CONFIG[key] for key in CONFIG if key.endswith(("_rank", "_dim", "embeddings"))}
    moe = {
        "expert_parallel": 1,
        "route_every_n": 1,
        "first_k_dense_replace": 1,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "num_expert_groups": 1,
        "num_expert_groups_per_tok": 1,
        "routed_scale": 1.0,
        "expert_hidden_dim": 32,
        "num_shared_experts": 1,
    } | moe
    original = {"original_max_position_embeddings": 16}
    return params | {
        "dim": 64,
        "n_layers": 2,
        "head_dim": 32,
        "hidden_dim": 96,
        "n_heads": 3,
        "n_kv_heads": 3,
        "rope_theta": 1e4,
        "norm_eps": 1e-6,
        "vocab_size": 512,
        "tied_embeddings": False,
        "llama_4_scaling": original | {"beta": 0.3},
        "yarn": original | {"factor": 32, "apply_scale": False, "beta": 32, "alpha": 1},
        "moe": moe,
    }


def write_native(folder, params, scheme=None, quantized=""):
    """-> the weights that the folder holds, under transformers' names."""
    held, singly = {name: values.copy() for name, values in usual_tensors().items()}, {}
    for name, values in held.items():  # as views, so that quantizing them changes `held`
        if ".experts." not in name:
            singly[name] = values
            continue
        block, _, stack = name.rpartition(".")
        roles = stack.split("_")[:-1]
        for number, expert in enumerate(values):
            for role, rows in zip(roles, np.split(expert, len(roles)), strict=True):
                singly[f"{block}.{number}.{role}_proj.weight"] = rows
    stored, rounded = replaced(singly, quantized, scheme) if scheme else (singly, singly)
    for name, values in singly.items():
        values[:] = rounded[name]
    for old, new in NATIVE_NAMES.items():
        stored = {re.sub(old, new, name): values for name, values in stored.items()}
    write_checkpoint(folder, {}, stored)
    (folder / "model.safetensors").rename(folder / "consolidated.safetensors")
    (folder / "config.json").unlink()
    (folder / "params.json").write_text(json.dumps(params))
    return held


@pytest.mark.parametrize("kind", ["fp8", "nvfp4"])
def test_mistrals_own_layout_matches_its_twin(tmp_path, kind):
    if kind == "fp8":
        settings = {"quantization": {"qformat_weight": "fp8_e4m3", "qscheme_act": "TENSOR"}}
        how = (lambda weight: fp8(weight, "qscale_weight", "qscale_act")), "_proj"
    else:
        weights = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
        group = {
            "targets": ["Linear"],
            "weights": weights,
            "input_activations": weights | {"dynamic": "local"},
        }
        own = {"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}
        own |= {"config_groups": {"NVFP4": group}, "ignore": ["re:.*attn.*", "re:.*gate$"]}
        settings, how = {"quantization_config": own}, (nvfp4, "mlp.*_proj")
    held = write_native(tmp_path, native_params() | settings, *how)
    assert plan_checkpoint(tmp_path).notes == ()
    expected = logits_of(reference(CONFIG, held), PROMPT)
    assert relative_error(our_logits(tmp_path, PROMPT), expected) < ROUNDING


@pytest.mark.parametrize(
    "setting",
    [{"num_expert_groups": 2}, {"use_load_balancing_bias": True}, {"num_experts_per_tok": 5}],
    ids=str,
)
def test_other_routing_is_refused_by_name(tmp_path, setting):
    write_native(tmp_path, native_params(**setting))
    with pytest.raises(CheckpointError, match=next(iter(setting))):
        plan_checkpoint(tmp_path)


@pytest.mark.parametrize("options", [{}, {"kv_cache_dtype": "int8", "quantize": "int4"}], ids=str)
def test_bits_are_the_same_however_a_prompt_is_cut_cold_or_cached(usual, options):
    prompt, sampling = random_ids(300), Sampling(seed=0, max_tokens=4, ignore_eos=True, logprobs=0)
    with LLM(usual, threads=1, **options) as llm:
        [expected] = llm.generate([prompt], sampling)
    with LLM(usual, threads=3, max_num_batched_tokens=37, **options) as llm:
        cold, _ = llm.generate([prompt, PROMPT], sampling)
        [cached] = llm.generate([prompt], sampling)
    assert cached.cached_tokens > 256
    assert cold.logprobs == cached.logprobs == expected.logprobs


@pytest.mark.parametrize("options", [{"kv_cache_dtype": "int8"}, {"quantize": "int8"}], ids=str)
def test_8_bits_stay_close(options):
    case = corpus.case("mistral4-base")
    found = our_logits(case.path, case.expected["input_ids"].tolist(), **options)
    assert 1e-3 < relative_error(found, case.expected["logits"]) < corpus.ERROR_BOUNDS["fast"]


def test_a_large_channel_of_the_latent_is_not_rounded_with_the_rest(tmp_path):
    config = CONFIG | {"first_k_dense_replace": 2}
    tensors = tensors_of(reference(config))
    for layer in range(2):
        tensors[f"model.layers.{layer}.self_attn.kv_a_layernorm.weight"][5] *= 300
        tensors[f"model.layers.{layer}.self_attn.kv_b_proj.weight"][:, 5] = 0

    def int8(weight):
        scale = np.abs(weight).max(axis=1, keepdims=True) / 127
        codes = np.round(weight / scale).astype(np.int8)
        return {"weight": codes, "weight_scale": scale}, codes * scale

    stored, held = replaced(tensors, "kv_b_proj", int8)
    found = our_logits(write_checkpoint(tmp_path, config, stored), PROMPT, "fast")
    assert relative_error(found, logits_of(reference(config, held), PROMPT)) < 0.02


def adapt(model, folder, **settings):
    import torch
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(model, LoraConfig(r=4, lora_alpha=6, **settings))
    for name, values in model.named_parameters():
        if "lora_" in name:
            torch.nn.init.normal_(values, std=0.1)
    model.save_pretrained(folder, save_embedding_layers=False)
    return model


ATTENTION = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"]


@pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore:.*lora_bias")
@pytest.mark.usefixtures("thread_ranks")
@pytest.mark.parametrize("ranks", [1, slow(2)])
def test_an_adapter_on_attention_matches_peft(usual, tmp_path, ranks):
    model = adapt(reference(CONFIG), tmp_path, target_modules=ATTENTION, lora_bias=True)
    found = our_logits(usual, PROMPT, adapter=tmp_path, tensor_parallel_size=ranks)
    assert relative_error(found, logits_of(model, PROMPT)) < ROUNDING


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.usefixtures("thread_ranks")
@pytest.mark.parametrize("ranks", [1, slow(2)])
def test_an_adapter_fits_the_matrices_that_gguf_splits(tmp_path, ranks):
    """The twin has the file's own weights, put back together here."""
    import gguf

    case = corpus.case("mistral4-gguf-q4-k-m")
    config = json.loads((corpus.case("mistral4-base").path / "config.json").read_text())
    stored = {
        t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(case.path).tensors
    }
    for layer in range(2):
        parts = (
            stored[f"blk.{layer}.attn_k_b.weight"].swapaxes(1, 2),
            stored[f"blk.{layer}.attn_v_b.weight"],
        )
        stored[f"blk.{layer}.attn_kv_b.weight"] = np.concatenate(parts, axis=1).reshape(-1, 128)
    names, model = (
        gguf.get_tensor_name_map(gguf.MODEL_ARCH.MISTRAL4, 2),
        reference(config["text_config"]),
    )
    tensors = {
        name: stored[names.get_name(name.removesuffix(".weight")) + ".weight"]
        for name in tensors_of(model)
    }
    model = adapt(reference(config["text_config"], tensors), tmp_path, target_modules=ATTENTION)
    prompt = case.expected["input_ids"].tolist()
    found = our_logits(case.path, prompt, adapter=tmp_path, tensor_parallel_size=ranks)
    assert relative_error(found, logits_of(model, prompt)) < ROUNDING


@pytest.mark.parametrize("mistrals", [True, False])
def test_of_deepseeks_gguf_architecture_only_mistrals_files_are_read(tmp_path, mistrals):
    import gguf

    case = corpus.case("mistral4-gguf-q4-k-m")
    fields = gguf.GGUFReader(case.path).fields.items()
    metadata = {
        key.replace("mistral4.", "deepseek2."): field.contents()
        for key, field in fields
        if key.startswith("mistral4.") and (mistrals or "temperature" not in key)
    }
    path = rewrite_gguf(
        case.path, tmp_path / "x.gguf", metadata | {"general.architecture": "deepseek2"}
    )
    if mistrals:
        assert plan_checkpoint(path).config.attention == plan_checkpoint(case.path).config.attention
    else:
        with pytest.raises(CheckpointError, match="deepseek2"):
            plan_checkpoint(path)


@pytest.mark.usefixtures("thread_ranks")
@pytest.mark.parametrize("quantize", [None, slow("nf4")])
def test_ranks_divide_the_heads_and_each_keeps_the_latent(usual, quantize):
    check_same_as_one_rank(usual, (2, 3), quantize=quantize)
