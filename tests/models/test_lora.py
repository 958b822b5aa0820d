"""Unmerged adapters against PEFT, on every kind of matrix and in every place of a fused group."""

import pytest

from tests.models.reference import ROUNDING, logits_of, our_logits, random_ids, reference_model
from tests.support.corpus import ERROR_BOUNDS, relative_error
from tests.support.tiny import write_tiny

PROMPT = random_ids(50)
ENDS = {"target_modules": ["embed_tokens", "lm_head"]}
ADAPTERS = {
    "every-projection": ({}, {"target_modules": "all-linear"}),
    "first-and-last-of-a-group": ({}, {"target_modules": ["q_proj", "v_proj"]}),
    "later-parts-only": ({}, {"target_modules": ["k_proj", "up_proj"], "r": 1}),
    "unequal-ranks-and-scales": (
        {},
        {
            "target_modules": ["q_proj", "k_proj", "v_proj"],
            "rank_pattern": {"k_proj": 3},
            "alpha_pattern": {"v_proj": 40},
            "use_rslora": True,
        },
    ),
    "own-bias": ({"attention_bias": True}, {"target_modules": ["v_proj"], "lora_bias": True}),
    "embedding-and-head": ({}, ENDS),
    "tied-embedding-and-head": ({"tie_word_embeddings": True}, ENDS),
}


def write_adapter(base, folder, settings):
    """-> the logits of `PROMPT` without the adapter and with it."""
    import torch
    from peft import LoraConfig, get_peft_model

    model = reference_model(base)
    before = logits_of(model, PROMPT)
    model = get_peft_model(model, LoraConfig(**{"r": 8, "lora_alpha": 12} | settings))
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            torch.nn.init.normal_(parameter, std=0.1)
    model.save_pretrained(folder, save_embedding_layers=False)
    return before, logits_of(model, PROMPT)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_matches_peft(tmp_path, name):
    config, settings = ADAPTERS[name]
    base, adapter = write_tiny(tmp_path / "base", **config), tmp_path / "adapter"
    before, expected = write_adapter(base, adapter, settings)
    assert relative_error(before, expected) > 2 * ERROR_BOUNDS["fast"]
    assert relative_error(our_logits(base, PROMPT, adapter=adapter), expected) < ROUNDING
    fast = our_logits(base, PROMPT, "fast", adapter=adapter)
    assert relative_error(fast, expected) < ERROR_BOUNDS["fast"]
