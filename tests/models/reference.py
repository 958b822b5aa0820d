"""The same checkpoint through transformers, in float32, and through halfbyte."""

import numpy as np

from halfbyte import LLM

ROUNDING = 1e-4
"""The relative error between two float32 forward passes that differ only in their order of sums."""


def random_ids(count):
    return np.random.default_rng(count).integers(3, 512, count).tolist()


def our_logits(model, ids, precision="exact", **options):
    with LLM(model, precision=precision, threads=1, **options) as llm:
        return llm.logits(ids)


def log_softmax(logits):
    logits = logits - logits.max(axis=1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def mean_kl_divergence(truth, approximation):
    """Of two [tokens, vocab] arrays of log-probabilities."""
    return float((np.exp(truth) * (truth - approximation)).sum(dtype=np.float64) / len(truth))


def reference_model(folder, auto_class="AutoModelForCausalLM"):
    import torch
    import transformers

    torch.set_num_threads(1)
    model, report = getattr(transformers, auto_class).from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"]
    assert not report["unexpected_keys"]
    return model


def logits_of(model, ids, first_position=0):
    import torch

    positions = first_position + torch.arange(len(ids))
    with torch.inference_mode():
        return model(input_ids=torch.tensor([ids]), position_ids=positions[None]).logits[0].numpy()


def reference_logits(folder, ids, first_position=0):
    return logits_of(reference_model(folder), ids, first_position)
