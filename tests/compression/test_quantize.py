"""`halfbyte quantize` writes what transformers loads, whole or not at all."""

import json
import re
from functools import partial

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from halfbyte import LLM
from halfbyte.compression import gptq, output
from halfbyte.errors import CheckpointError, RequestError, SettingError
from halfbyte.runtime.planner import plan_checkpoint
from tests.models.reference import ROUNDING, logits_of, our_logits, random_ids, reference_model
from tests.support import corpus, gemma, qwen3_5
from tests.support.adapters import write_lora
from tests.support.corpus import relative_error
from tests.support.embedders import with_pooling, write_embedder
from tests.support.mixtures import write_mixture
from tests.support.seeing import write_seeing
from tests.support.text import add_tokens, copy_tokenizer, edit_json
from tests.support.tiny import write_checkpoint, write_tiny

PROSE = corpus.REPOSITORY / "tests" / "data" / "prose.txt"
PROMPT = random_ids(40)
FOUR_BITS = 0.1  # the relative error of normal weights in 16 levels is about 0.08

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def write_gemma(folder, kind):
    config = gemma.CONFIGS[kind]
    return write_checkpoint(folder, config, gemma.tensors_of(gemma.reference(config)))


WRITERS = {
    "tied": partial(write_tiny, tie_word_embeddings=True, torch_dtype="bfloat16"),
    "biases": partial(write_tiny, architecture="qwen2"),
    "phi3": partial(write_tiny, architecture="phi3", partial_rotary_factor=0.75),
    **{
        name: partial(write_mixture, model_type=name)
        for name in ("granite", "mixtral", "qwen2_moe", "qwen3_moe")
    },
    "qwen3_5": qwen3_5.write_qwen3_5,
    "qwen3_5_moe": partial(
        qwen3_5.write_qwen3_5, **qwen3_5.MOE | {"shared_expert_intermediate_size": 48}
    ),
    **{f"gemma{k}": partial(write_gemma, kind=k) for k in gemma.CONFIGS if "moe" not in k.lower()},
    "mistral3": write_seeing,
}
FAMILIES = [
    pytest.param(
        name, marks=getattr(pytest.mark, "slow" if name in ("phi3", "mixtral") else "exhaustive")
    )
    for name in WRITERS
]


def check_holds(folder, original, auto_class="AutoModelForCausalLM", ids=PROMPT):
    """transformers finds the original's weights in it, and computes what halfbyte does."""
    model = reference_model(folder, auto_class)
    assert relative_error(our_logits(folder, ids), logits_of(model, list(ids))) < ROUNDING
    found, errors = model.state_dict(), []  # which the forward pass has decompressed
    for name, values in original.state_dict().items():
        errors.append(float((found[name] - values).norm() / values.norm().clip(1e-9)))
        is_rounded = values.ndim > 1 and re.match(r"model\.(language_model\.)?layers", name)
        assert errors[-1] < (FOUR_BITS if is_rounded else 1e-6), name
    assert max(errors) > FOUR_BITS / 2


@pytest.mark.parametrize("family", FAMILIES)
def test_transformers_loads_every_family(quantize, perplexity, tmp_path, family):
    source = WRITERS[family](tmp_path / "source")
    auto_class = "AutoModelForImageTextToText" if family == "mistral3" else "AutoModelForCausalLM"
    check_holds(plain := quantize(source), reference_model(source, auto_class), auto_class)

    calibrated = quantize(source, "--calibration", PROSE, output="calibrated")
    fitted, rounded = (perplexity(one, PROSE, "--against", source) for one in (calibrated, plain))
    assert fitted["mean_kl"] < 0.9 * rounded["mean_kl"]


ADAPTERS = {
    "new-token": {"target_modules": "all-linear", "modules_to_save": ["embed_tokens", "norm"]},
    "tied-ends": {"target_modules": ["embed_tokens", "lm_head", "k_proj"]},
    "dora": {"target_modules": ["q_proj", "down_proj"], "use_dora": True},
    "token-rows": {"target_modules": ["v_proj"], "trainable_token_indices": [5, 9]},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_is_merged_as_peft_merges_it(quantize, tmp_path, name):
    import torch
    from peft import LoraConfig, get_peft_model

    base = write_tiny(tmp_path / "base", tie_word_embeddings=name == "tied-ends")
    model, adapter = reference_model(base), tmp_path / "adapter"
    if name == "new-token":
        model.resize_token_embeddings(513, mean_resizing=False)
    model = get_peft_model(model, LoraConfig(r=8, lora_alpha=12, **ADAPTERS[name]))
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
    model.save_pretrained(adapter, save_embedding_layers=name == "new-token")
    if name == "new-token":
        add_tokens(copy_tokenizer(adapter), "<|fact|>")
    if name == "tied-ends":  # or PEFT would add both updates to the one weight
        head = model.base_model.model.lm_head.base_layer
        head.weight = torch.nn.Parameter(head.weight.clone())

    folder = quantize(base, "--adapter", adapter)
    check_holds(folder, model.merge_and_unload(), ids=[5, 9, *PROMPT])
    alone = quantize(adapter, output="alone")  # its config names the base
    assert all((alone / f.name).read_bytes() == f.read_bytes() for f in folder.iterdir())
    with LLM(folder, threads=1) as llm:
        assert (512 in llm.tokenize([{"role": "user", "content": "<|fact|>"}])) == (
            name == "new-token"
        )


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["gemma3", "gemma4_e", "qwen3_5", "qwen3_5_moe"])
def test_a_vision_part_is_kept_with_its_adapter(quantize, tmp_path, name):
    from peft import LoraConfig, get_peft_model

    base, auto_class = (
        corpus.case(f"{name}-base").copy_to(tmp_path).path,
        "AutoModelForImageTextToText",
    )
    for file in base.glob("*.safetensors"):  # or rounding to 16 bits would hide a small mistake
        save_file({key: np.float32(values) for key, values in load_file(file).items()}, file)
    targets = (
        r".*\.(v_proj|v_proj\.linear|qkv)"
        if name != "gemma4_e"
        else r".*(language_model.*v_proj|v_proj\.linear)"
    )
    config = LoraConfig(target_modules=targets, init_lora_weights=False)
    model = get_peft_model(reference_model(base, auto_class), config)
    model.save_pretrained(tmp_path / "adapter")
    folder = quantize(base, "--adapter", tmp_path / "adapter")
    check_holds(folder, model.merge_and_unload(), auto_class, range(30, 70))


def test_an_embedding_model_still_only_embeds_and_pools_as_its_adapter_says(quantize, tmp_path):
    import torch

    base = write_embedder(tmp_path / "base")
    adapter = with_pooling(write_lora(base, tmp_path / "a", ["q_proj"]), {"pooling_mode": "mean"})
    folder = quantize(base, "--adapter", adapter)
    mean = reference_model(folder, "AutoModel")(torch.tensor([PROMPT]))[0][0].mean(0).detach()
    with LLM(folder, precision="exact", threads=1) as llm:
        assert relative_error(llm.embed([PROMPT])[0], (mean / mean.norm()).numpy()) < ROUNDING
        with pytest.raises(RequestError, match="has no head"):
            llm.generate("Hi")
    edit_json(base / "config.json", auto_map={"AutoModel": "modeling.Bidirectional"})
    with pytest.raises(CheckpointError, match="embeds with its own code"):
        quantize(base, output="other")


def test_a_norm_that_llama_cpp_has_added_one_to_is_not_copied(quantize, tmp_path):
    import gguf

    base = write_gemma(tmp_path / "base", "3")
    writer = gguf.GGUFWriter(adapter := tmp_path / "adapter.gguf", "gemma3")
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_tensor("output_norm.weight", np.ones(plan_checkpoint(base).config.hidden_size, "f4"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    with pytest.raises(CheckpointError, match="give the PEFT adapter"):
        quantize(base, "--adapter", adapter)


def test_a_qlora_base_is_unpacked_and_merged(quantize):
    case = corpus.case("bnb-nf4-lora")
    folder, base = quantize(case.path, "--adapter", case.adapter), plan_checkpoint(case.path)
    saved = load_file(case.adapter / "adapter_model.safetensors")
    settings = json.loads((case.adapter / "adapter_config.json").read_text())
    a, b = (
        saved[f"base_model.model.model.layers.1.self_attn.v_proj.lora_{x}.weight"] for x in "AB"
    )
    update = settings["lora_alpha"] / settings["r"] * b @ a
    after, before = (
        plan.layers[1].matrix("v").load().dequantize() for plan in (plan_checkpoint(folder), base)
    )
    assert ((after - before) * update).sum() / (update**2).sum() == pytest.approx(1, abs=0.1)
    assert relative_error(after, before + update) < FOUR_BITS


def test_gptq_beats_rounding_on_other_inputs_of_the_same_kind():
    rng, dtype = np.random.default_rng(0), np.dtype(np.float16)
    weight, mixing = rng.normal(size=(2, 160, 160)).astype(np.float32)
    weight[:, :32] = 0
    mixing *= 0.97 ** np.arange(160, dtype=np.float32)[:, None]
    seen, unseen = rng.normal(size=(2, 1000, 160)).astype(np.float32) @ mixing
    seen[:, 7] = 0
    fitted, plain = (
        np.linalg.norm(unseen @ (rounded.dequantize() - weight).T)
        for rounded in (
            gptq.round_by_gptq(weight, 32, dtype, seen),
            gptq.round_to_nearest(weight, 32, dtype, np.ones(160, np.float32)),
        )
    )
    assert fitted < 0.6 * plain


def test_shards_hold_what_one_file_does(quantize, tiny_checkpoint, tmp_path, monkeypatch):
    whole = load_file(quantize(tiny_checkpoint, "--group-size", 64) / "model.safetensors")
    monkeypatch.setattr(output, "SHARD_BYTES", 100_000)
    (tmp_path / "empty").mkdir()
    folder = quantize(tiny_checkpoint, "--group-size", 64, output="empty")
    places = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    assert len({*places.values()}) > 2
    assert places.keys() == whole.keys()
    assert all((load_file(folder / file)[n] == whole[n]).all() for n, file in places.items())
    assert not [*folder.glob(".*")]


def test_a_failure_leaves_nothing_and_a_killed_runs_remains_are_cleared(quantize, tmp_path):
    source = write_tiny(tmp_path / "source")
    good = load_file(file := source / "model.safetensors")
    name = "model.layers.1.mlp.down_proj.weight"
    save_file(good | {name: good[name] * np.nan}, file)
    with pytest.raises(CheckpointError, match=r"layers\.1\.mlp\.down_proj holds NaN"):
        quantize(source)
    assert [*tmp_path.iterdir()] == [source]

    save_file(good, file)
    (remains := tmp_path / ".out.halfbyte-partial" / "files").mkdir(parents=True)
    (remains / "1").touch()
    assert not (quantize(source) / "1").exists()
    assert {path.name for path in tmp_path.iterdir()} == {"source", "out"}


def test_refusals_name_the_cause(quantize, tiny_checkpoint, tmp_path):
    with pytest.raises(SettingError, match="give 16 or 32 or 64"):
        quantize(tiny_checkpoint, "--group-size", 128)
    with pytest.raises(CheckpointError, match="layout of GGUF"):
        quantize(corpus.case("gguf-q4-k-m").path)
    with pytest.raises(CheckpointError, match="gpt_oss mixture"):
        quantize(corpus.case("gpt_oss-mxfp4").path)
    (tmp_path / "blank").touch()
    with pytest.raises(SettingError, match="no text"):
        quantize(tiny_checkpoint, "--calibration", tmp_path / "blank")
    for taken in (".", "blank"):
        with pytest.raises(SettingError, match="already exists"):
            quantize(tiny_checkpoint, output=taken)
    with output.staged_folder(tmp_path / "out"), pytest.raises(SettingError, match="Another run"):
        quantize(tiny_checkpoint)
