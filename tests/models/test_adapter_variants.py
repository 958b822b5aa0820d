"""DoRA, trained token rows and GGUF adapters give PEFT's logits, alone and among others."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from halfbyte import LLM, CheckpointError
from halfbyte.compression import quantize as writing
from halfbyte.inspection.report import build_report
from halfbyte.options import Quantizing, Settings
from halfbyte.runtime.planner import plan_checkpoint
from tests.models.reference import ROUNDING, logits_of, our_logits, random_ids, reference_model
from tests.support import corpus, gemma
from tests.support.adapters import NEW_ID, write_gguf_lora, write_lora, write_with_new_token
from tests.support.corpus import ERROR_BOUNDS, relative_error
from tests.support.matrix import exhaustive, slow
from tests.support.tiny import write_checkpoint, write_tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

PROMPT = [5, 7, *random_ids(30), 9]
TIED, DORA = {"tie_word_embeddings": True}, {"use_dora": True}
OWN_HEAD_ROWS = {"embed_tokens": [7, 5], "lm_head": [9]}


def train(model, folder, ids=PROMPT, saves_tables="auto", **settings):
    """Saves a random adapter of the model, and returns its logits."""
    import torch
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(model, LoraConfig(**{"target_modules": ["q_proj"]} | settings))
    torch.manual_seed(0)
    for parameter in (each for each in model.parameters() if each.requires_grad):
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder, save_embedding_layers=saves_tables)
    return logits_of(model.eval(), ids)


@pytest.mark.parametrize(
    ("config", "settings"),
    [
        ({"attention_bias": True}, DORA | {"target_modules": "all-linear", "lora_alpha": 12}),
        slow({"architecture": "phi3"}, DORA | {"target_modules": ["qkv_proj"]}),
        slow(TIED, DORA | {"target_modules": ["embed_tokens", "lm_head"]}),
        (TIED, {"trainable_token_indices": [7, 5]}),
        slow({}, {"trainable_token_indices": [7, 5]}),
        slow(TIED, {"trainable_token_indices": OWN_HEAD_ROWS}),
        exhaustive({}, {"trainable_token_indices": OWN_HEAD_ROWS}),
        exhaustive(TIED, {"trainable_token_indices": {"lm_head": [9]}}),
        exhaustive(TIED, {"trainable_token_indices": dict.fromkeys(OWN_HEAD_ROWS, (5, 7))}),
    ],
    ids=str,
)
def test_a_variant_matches_peft(tmp_path, config, settings):
    base, adapter = write_tiny(tmp_path / "base", **config), tmp_path / "adapter"
    expected = train(reference_model(base), adapter, **json.loads(json.dumps(settings)))
    assert relative_error(our_logits(base, PROMPT, adapter=adapter), expected) < ROUNDING
    fast = our_logits(base, PROMPT, "fast", adapter=adapter)
    assert relative_error(fast, expected) < ERROR_BOUNDS["fast"]
    with LLM(base, adapters={"a": adapter}, threads=1) as llm:
        assert np.array_equal(llm.logits(PROMPT, adapter="a"), fast)


@pytest.mark.slow
@pytest.mark.parametrize("config", [TIED, exhaustive({})], ids=str)
def test_a_new_tokens_trained_row_needs_its_tokenizer(tmp_path, config):
    base, adapter = write_tiny(tmp_path / "base", **config), tmp_path / "adapter"
    model = reference_model(base)
    model.resize_token_embeddings(NEW_ID + 8)
    expected = train(model, adapter, trainable_token_indices=[5, NEW_ID])
    with pytest.raises(CheckpointError, match="saved without its tokenizer"):
        LLM(base, adapter=adapter)
    tokenizer = write_with_new_token(write_tiny(tmp_path / "untied"), tmp_path / "tokenizer")
    found = our_logits(base, PROMPT, adapter=adapter, tokenizer=tokenizer)
    assert relative_error(found, expected) < ROUNDING


@pytest.mark.parametrize(
    ("config", "rows", "is_whole"),
    [
        (TIED, [NEW_ID + 1, 5, NEW_ID], True),
        slow({}, {"embed_tokens": [NEW_ID, NEW_ID + 1], "lm_head": [NEW_ID + 1, NEW_ID]}, True),
        slow(TIED, [NEW_ID + 1], False),
        slow({}, [NEW_ID, NEW_ID + 1], False),
        slow(TIED, {"lm_head": [NEW_ID, NEW_ID + 1]}, False),
    ],
    ids=str,
)
def test_new_tokens_may_be_saved_as_their_trained_rows_alone(tmp_path, config, rows, is_whole):
    base, adapter = write_tiny(tmp_path / "base", **config), tmp_path / "adapter"
    model = reference_model(base)
    model.resize_token_embeddings(NEW_ID + 2, mean_resizing=False)
    expected = train(model, adapter, saves_tables=False, trainable_token_indices=rows)
    if is_whole:
        found = our_logits(base, PROMPT, adapter=adapter, tokenizer=base)
        assert relative_error(found, expected) < ROUNDING
    with pytest.raises(CheckpointError, match="its tokenizer" if is_whole else "has 512 rows"):
        LLM(base, adapter=adapter)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["modules_to_save", "trainable_token_indices"])
def test_new_tokens_get_per_layer_embeddings(tmp_path, how):
    config = gemma.CONFIGS["e"]
    base = write_checkpoint(tmp_path / "base", config, gemma.tensors_of(gemma.reference(config)))
    model, adapter = reference_model(base), tmp_path / "adapter"
    model.resize_token_embeddings(NEW_ID + 1, mean_resizing=False)
    tables = {name: [NEW_ID] for name in ("embed_tokens", "embed_tokens_per_layer")}
    trained = [*tables, "lm_head"] if how == "modules_to_save" else tables
    ids = [NEW_ID, *PROMPT]
    expected = train(model, adapter, ids, saves_tables=False, **{how: trained})
    found = our_logits(base, ids, adapter=adapter, tokenizer=base)
    assert relative_error(found, expected) < ROUNDING

    settings = Settings(str(base), adapter=str(adapter), tokenizer=str(base), threads=1)
    writing.quantize(settings, Quantizing(), tmp_path / "out")
    merged = logits_of(reference_model(tmp_path / "out"), ids)
    assert relative_error(our_logits(tmp_path / "out", ids), merged) < ROUNDING


@pytest.mark.parametrize(
    ("config", "tables"), [(TIED, None), slow({}, ["embed_tokens", "lm_head"])], ids=str
)
def test_an_adapter_may_hold_nothing_but_trained_rows(tmp_path, config, tables):
    from peft import TrainableTokensConfig, get_peft_model

    base, adapter = write_tiny(tmp_path / "base", **config), tmp_path / "adapter"
    settings = TrainableTokensConfig(
        token_indices=[7, 5], target_modules=tables, init_weights=False
    )
    model = get_peft_model(reference_model(base), settings)
    model.save_pretrained(adapter)
    found = our_logits(base, PROMPT, adapter=adapter)
    assert relative_error(found, logits_of(model, PROMPT)) < ROUNDING


def dequantized_twin(path, **options):
    """Returns transformers' model with the very weights that a quantized Llama runs with."""
    import torch

    from halfbyte.models.decoder import NAMES
    from halfbyte.native import open_device
    from halfbyte.quant.on_load import quantize

    model, plan = reference_model(corpus.case("base-bf16").path), plan_checkpoint(path)
    model.model.embed_tokens.weight.data = torch.tensor(plan.embedding.load().dequantize())
    model.lm_head.weight = torch.nn.Parameter(torch.tensor(plan.head.load().dequantize()))
    for layer, planned in zip(model.model.layers, plan.layers, strict=True):
        for role in ("q", "k", "v", "o", "gate", "up", "down"):
            weight = planned.matrix(role).load()
            weight = quantize(weight, "nf4", open_device(1)) if options else weight
            module = layer.get_submodule(NAMES[role].hugging_face)
            module.weight.data = torch.tensor(weight.dequantize())
    return model


@pytest.mark.usefixtures("thread_ranks")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        slow("gguf-q4-k-m", {}),
        exhaustive("gptq-4bit-g32-act-order", {}),
        exhaustive("base-bf16", {"quantize": "nf4"}),
    ],
)
def test_dora_takes_its_lengths_from_the_quantized_base(tmp_path, name, options):
    path = corpus.case(name).path
    model = dequantized_twin(path, **options)
    expected = train(model, tmp_path, target_modules="all-linear", **DORA)
    for ranks in 1, 2:
        found = our_logits(path, PROMPT, adapter=tmp_path, tensor_parallel_size=ranks, **options)
        assert relative_error(found, expected) < ROUNDING


@pytest.mark.parametrize("name", ["base-bf16", "gguf-q4-k-m"])
def test_a_gguf_adapter_equals_the_peft_one_that_it_was_made_from(tmp_path, name):
    source, base = corpus.case("base-bf16").path, corpus.case(name).path
    peft = write_lora(source, tmp_path / "peft", rank=4)
    file = write_gguf_lora(peft, plan_checkpoint(source).config.attention[0].head_dim)
    expected = our_logits(base, PROMPT, adapter=peft)
    (peft / "tokenizer.json").write_text("It lies beside the file, and is no part of it.")
    assert np.array_equal(our_logits(base, PROMPT, adapter=file), expected)
    with pytest.raises(CheckpointError, match="Give its base as the model"):
        LLM(file)
    with pytest.raises(CheckpointError, match="adapter for llama, but the base is phi3"):
        LLM(write_tiny(tmp_path / "phi3", "phi3"), adapter=file)
    with pytest.raises(CheckpointError, match="is not an adapter"):
        LLM(base, adapter=corpus.case("gguf-q4-k-m").path)


@pytest.mark.parametrize(
    ("rows", "extra", "is_refused"),
    [
        (513, "equal", True),
        (515, "random", True),
        (520, "random", True),  # eight tokens
        (576, "one differs", True),
        (520, "equal", False),
        (576, "equal", False),
        (576, "random", False),
    ],
)
def test_resized_embeddings_need_their_tokenizer_unless_they_only_pad(
    tmp_path, rows, extra, is_refused
):
    base = write_tiny(tmp_path / "base")
    adapter = write_lora(base, tmp_path / "a", saved=["embed_tokens", "lm_head"], rows=rows)
    tensors = load_file(file := adapter / "adapter_model.safetensors")
    for table in (x for x in tensors.values() if len(x) == rows and extra != "random"):
        table[NEW_ID + (extra == "one differs") :] = table[:NEW_ID].mean(axis=0)
    save_file(tensors, file)
    refusals = build_report(Settings(str(base), adapter=str(adapter))).refusals
    assert ["without its tokenizer" in each for each in refusals] == [True] * is_refused
    assert build_report(Settings(str(base), adapter=str(adapter), tokenizer=str(base))).loads


def test_a_trainers_folder_gives_its_best_checkpoint_or_else_its_latest(tmp_path):
    base, run = write_tiny(tmp_path / "base"), tmp_path / "run"

    def chosen(state):
        (run / "checkpoint-100" / "trainer_state.json").write_text(json.dumps(state))
        plan = plan_checkpoint(base, adapter=run)
        assert any(plan.adapter.rpartition("/")[2] + " is used" in note for note in plan.notes)
        return plan.adapter.rpartition("-")[2]

    for step in 20, 99, 100, 120:  # the last is still being saved
        write_lora(base, run / f"checkpoint-{step}")
    (run / "checkpoint-99" / "trainer_state.json").write_text("{}")
    assert chosen({"best_model_checkpoint": None}) == "100"
    assert chosen({"best_model_checkpoint": "C:\\elsewhere\\checkpoint-20"}) == "20"
    assert chosen({"best_model_checkpoint": "out/checkpoint-10"}) == "100"  # since deleted
    shutil.copytree(base, tmp_path / "full" / "checkpoint-3")
    assert "checkpoint-3 is used" in plan_checkpoint(tmp_path / "full").notes[0]
