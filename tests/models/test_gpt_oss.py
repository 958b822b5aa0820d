"""gpt-oss against transformers: other shapes, settings and writers than the corpus has."""

import re
from copy import deepcopy

import ml_dtypes
import numpy as np
import pytest

from halfbyte import LLM, Sampling
from halfbyte.errors import CheckpointError
from halfbyte.inspection.report import build_report
from halfbyte.options import Settings
from halfbyte.runtime.planner import plan_checkpoint
from tests.checkpoint.outcomes import assert_refused, edit_tensors, rewrite_gguf
from tests.checkpoint.test_experts import SCHEMES
from tests.models.reference import ROUNDING, logits_of, our_logits, random_ids
from tests.models.test_mistral4 import adapt
from tests.parallel.models import check_same_as_one_rank
from tests.support import corpus
from tests.support.corpus import relative_error
from tests.support.drafters import Scripted, eager
from tests.support.matrix import exhaustive, slow
from tests.support.tiny import write_checkpoint

PROMPT = random_ids(40)
# As in the releases, `down_proj` is square, so that its shape does not show which way it lies.
CONFIG = {
    "model_type": "gpt_oss",
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "head_dim": 16,
    "num_local_experts": 3,
    "num_experts_per_tok": 2,
    "sliding_window": 9,
    "swiglu_limit": 1.0,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
VARIANTS = {
    "usual": {},
    "odd": {"hidden_size": 50, "intermediate_size": 25, "num_hidden_layers": 3, "head_dim": 10},
    "plain-rope": {"rope_parameters": {"rope_type": "default"}, "hidden_act": "gelu"},
    "rounded-yarn": {"rope_scaling": YARN, "rope_theta": 50.0, "max_position_embeddings": 128},
    "other-windows": {"layer_types": ["full_attention", "sliding_attention"], "rope_scaling": None},
    "tied-unbiased": {"tie_word_embeddings": True, "attention_bias": False, "swiglu_alpha": 0.7},
}
STACK = re.compile(r"(.*\.experts)\.(gate_up|down)_proj")
MXFP4 = "gpt_oss-mxfp4"


def reference(config, tensors=None):
    """transformers' model and its tensors, which are these or random ones."""
    import torch
    import transformers

    torch.set_num_threads(1)
    torch.manual_seed(0)
    settings = transformers.AutoConfig.for_model(**deepcopy(config))
    model = transformers.AutoModelForCausalLM.from_config(settings, experts_implementation="eager")
    parameters = {name: values.data for name, values in model.named_parameters()}
    for name, values in parameters.items():
        if tensors:
            values.copy_(torch.tensor(tensors[name]))
        elif name.endswith(("norm.weight", "sinks")):
            values.uniform_(0.5, 1.5)
        else:
            values.normal_(std=0.15)
    return model.eval(), {name: values.numpy().copy() for name, values in parameters.items()}


def write(folder, **changes):
    model, tensors = reference(config := CONFIG | changes)
    return write_checkpoint(folder, config, tensors), model


def check(folder, settings, stored, held):
    model = write_checkpoint(folder, CONFIG | {"quantization_config": settings}, stored)
    expected = logits_of(reference(CONFIG, held)[0], PROMPT)
    for ranks in 1, 2:
        found = our_logits(model, PROMPT, tensor_parallel_size=ranks)
        assert relative_error(found, expected) < ROUNDING


@pytest.mark.parametrize("name", [name if name == "usual" else slow(name) for name in VARIANTS])
def test_other_shapes_and_settings_match_transformers(tmp_path, name):
    folder, model = write(tmp_path, **VARIANTS[name])
    expected = logits_of(model, PROMPT)
    assert relative_error(our_logits(folder, PROMPT), expected) < ROUNDING
    model.config.save_pretrained(folder)
    assert relative_error(our_logits(folder, PROMPT), expected) < ROUNDING


def packed_mxfp4(weight, seed):
    """compressed-tensors' names for random blocks, which transformers decodes."""
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    rng, (rows, columns) = np.random.default_rng(seed), weight.shape
    blocks = rng.integers(0, 256, (1, rows, columns // 32, 16), np.uint8)
    scales = rng.integers(121, 124, blocks.shape[:3], np.uint8)
    held = convert_moe_packed_tensors(torch.tensor(blocks), torch.tensor(scales))[0].T.float()
    return {"weight_packed": blocks.reshape(rows, -1), "weight_scale": scales[0]}, held.numpy()


WRITERS = SCHEMES | {
    "mxfp4": (packed_mxfp4, {"quant_method": "compressed-tensors"}),
    "dense": (lambda weight, _: ({"weight": weight}, weight), {}),
}


@pytest.mark.usefixtures("thread_ranks")
@pytest.mark.parametrize(
    ("scheme", "module", "joined"),
    [
        ("bitsandbytes", "{role}_projs.{expert}", True),  # Unsloth
        slow("gptq", "{role}.{expert}", True),  # GPTQModel
        slow("awq", "{role}_projs.{expert}", True),
        slow("compressed-tensors", "experts.{expert}.{role}_proj", False),  # llmcompressor
        slow("mxfp4", "{expert}.{role}_proj", False),
        slow("mlx", "{role}_proj", False),
        slow("dense", "{role}_proj", False),  # MLX, unquantized
        exhaustive("dense", "{role}_projs.{expert}", True),
        exhaustive("nvfp4", "{expert}.{role}_proj", True),
    ],
)
def test_experts_may_be_stored_as_each_quantizer_does(tmp_path, scheme, module, joined):
    (quantize, settings), (_, held) = WRITERS[scheme], reference(CONFIG)
    stored = {n: values for n, values in held.items() if not STACK.match(n)}
    if "projs" in module:
        stored = {n.replace("router", "router.linear"): values for n, values in stored.items()}
    stacks = {}
    for found in filter(None, map(STACK.fullmatch, held)):
        roles = [found[2]] if joined else found[2].split("_")
        for expert, first in np.ndindex(CONFIG["num_local_experts"], len(roles)):
            rows = np.s_[first :: len(roles)]
            weight = held[found[0]][expert].T[rows]
            parts, weight[:] = quantize(weight.copy(), 2 * expert + first)
            name = f"{found[1]}.{module.format(role=roles[first], expert=expert)}"
            for part, values in (parts | {"bias": held[f"{found[0]}_bias"][expert, rows]}).items():
                stacks.setdefault(f"{name}.{part}", []).append(values)
    stored |= {n: np.array(v[0] if "expert" in module else v, order="C") for n, v in stacks.items()}
    check(tmp_path, settings, stored, held)


@pytest.mark.slow
@pytest.mark.usefixtures("thread_ranks")
@pytest.mark.parametrize("axes", [(1,), (1, 2)])
def test_a_stack_in_float8_lies_as_the_unquantized_one_does(tmp_path, axes):
    _, held = reference(CONFIG)
    stored = dict(held)
    for name in filter(STACK.fullmatch, held):
        scales = np.abs(held[name]).max(axes, keepdims=True) / 400
        stored[name] = (held[name] / scales).astype(ml_dtypes.float8_e4m3fn)
        stored[f"{name}_weight_scale"], held[name] = scales, np.float32(stored[name]) * scales
    check(tmp_path, {"quant_method": "modelopt"}, stored, held)


def test_blocks_may_have_their_word_twice(tmp_path):
    case = corpus.case(MXFP4).copy_to(tmp_path)
    with edit_tensors(case.path) as tensors:
        for name in list(tensors):
            tensors[re.sub("_(blocks|scales)$", r"_blocks_\1", name)] = tensors.pop(name)
    found = our_logits(case.path, case.expected["input_ids"].tolist())
    assert relative_error(found, case.expected["logits"]) < ROUNDING


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("mlp.experts.down_proj_scales", None, ["down_proj_scales", "missing"]),
        ("mlp.experts.down_proj_blocks", None, ["down_proj_blocks", "missing"]),
        ("mlp.experts.down_proj_scales", np.s_[..., :1], ["down_proj_blocks", "[256, 2, 16]"]),
        ("mlp.experts.gate_up_proj_blocks", np.s_[:5], ["gate_up_proj_blocks", "6 experts"]),
        ("mlp.experts.gate_up_proj_bias", np.s_[:, :64], ["gate_up_proj_bias", "[128]"]),
        ("mlp.experts.gate_up_proj_bias", None, ["gate_up_proj", "bias", "lack"]),
        ("mlp.router.bias", None, ["router.bias", "lack"]),
        ("self_attn.sinks", None, ["sinks", "lack"]),
    ],
)
def test_missing_or_misshapen_tensors_are_refused(tmp_path, name, change, words):
    path = corpus.case(MXFP4).copy_to(tmp_path).path
    with edit_tensors(path) as tensors:
        values = tensors.pop(f"model.layers.1.{name}")
        if change:
            tensors[f"model.layers.1.{name}"] = values[change].copy()
    assert_refused(path, *words)


def test_a_scale_that_is_no_number_is_refused(tmp_path):
    path = corpus.case(MXFP4).copy_to(tmp_path).path
    with edit_tensors(path) as tensors:
        tensors["model.layers.1.mlp.experts.down_proj_scales"][4, 9, 1] = 255
    with pytest.raises(CheckpointError, match="down_proj_scales has NaN"):
        our_logits(path, [1])


def test_mxfp4_is_counted_and_kept_at_17_bytes_a_block():
    case = corpus.case(MXFP4)
    down = plan_checkpoint(case.path).layers[0].by_role["expert_down"]
    assert down.kinds[0].nbytes == down.kinds[0].parameters // 32 * 17
    assert down.expert(5).load().scale.values.itemsize == 1
    report = build_report(Settings(str(case.path), device="cpu", threads=1))
    assert report.experts.count == 6


def test_a_gguf_may_state_its_windows_and_need_not_say_that_yarn_is_unrounded(tmp_path):
    metadata = {
        "general.architecture": "gpt-oss",
        "gpt-oss.attention.sliding_window_pattern": [False, True],
    }
    path = rewrite_gguf(corpus.case("gpt_oss-gguf-mxfp4").path, tmp_path / "x.gguf", metadata)
    key, content = b"gpt-oss.rope.scaling.yarn_truncate", path.read_bytes()
    assert key in content
    path.write_bytes(content.replace(key, b"general.".ljust(len(key), b"x")))
    layers = plan_checkpoint(path).config.attention
    assert [(a.window, a.rope.scaling.truncate) for a in layers] == [(None, False), (16, False)]


@pytest.mark.parametrize("method", ["int4", exhaustive("nf4"), exhaustive("int8")])
def test_bits_are_the_same_batched_cached_and_drafted(tmp_path, method):
    folder, _ = write(tmp_path)
    prompts = [random_ids(150), PROMPT]
    sampling = Sampling(seed=0, max_tokens=20, ignore_eos=True, logprobs=0)
    options = {"quantize": method, "draft": "off", "max_model_len": 192}
    with LLM(folder, threads=1, **options) as llm:
        alone = [llm.generate([prompt], sampling)[0] for prompt in prompts]
    answers = {tuple(p): one.token_ids for p, one in zip(prompts, alone, strict=True)}
    with LLM(folder, threads=3, max_num_batched_tokens=37, **options) as llm:
        assert llm.generate(prompts, sampling) == alone
        llm._local.engine.speculator = eager(Scripted(lambda r: answers[r.prompt], 0.7, 512))
        again = llm.generate(prompts, sampling)
    assert again == alone
    assert again[0].cached_tokens
    assert again[0].accepted


@pytest.mark.slow
@pytest.mark.usefixtures("thread_ranks")
def test_quantizing_on_load_stays_close_and_ranks_agree(tmp_path):
    folder, model = write(tmp_path, num_experts_per_tok=3)  # so that rounding flips no choice
    found = our_logits(folder, PROMPT, quantize="int8")
    assert ROUNDING < relative_error(found, logits_of(model, PROMPT)) < corpus.ERROR_BOUNDS["fast"]
    check_same_as_one_rank(folder, [4], quantize="int4")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.usefixtures("thread_ranks")
def test_an_adapter_on_attention_matches_peft(tmp_path):
    folder, model = write(tmp_path / "base")
    targets = [f"{role}_proj" for role in "qkvo"]
    model = adapt(model, tmp_path / "lora", target_modules=targets, modules_to_save=["router"])
    found = our_logits(folder, PROMPT, adapter=tmp_path / "lora", tensor_parallel_size=2)
    assert relative_error(found, logits_of(model, PROMPT)) < ROUNDING
