"""A tiny Qwen3.5 with an MTP head, and that head's logits as transformers' layers give them."""

from typing import NamedTuple

import numpy as np
from safetensors.numpy import load_file

from halfbyte.engine.drafts.drafter import Offer
from halfbyte.engine.drafts.mtp import MtpHead
from tests.models.reference import log_softmax, reference_model
from tests.support.drafters import eager
from tests.support.qwen3_5 import write_qwen3_5


class Guess(NamedTuple):
    tokens: list  # the sequence that it continues
    draft: list
    scores: list  # the likeliest ids at each of the draft's places, with their log-probabilities


def write_with_head(folder, **overrides):
    return write_qwen3_5(folder, mtp_num_hidden_layers=1, **overrides)


def drafting_with_the_head(llm, depth):
    """Has the head alone draft so many tokens at each step. Returns a list that takes each."""
    engine, guesses, drawn = llm._local.engine, [], []

    class Scoring:
        guess = engine.runner.guess

        def draw(self, hidden, draws):
            listed = [one._replace(logprobs=20) for one in draws]
            sampled = engine.runner.draw(hidden, listed)
            drawn.append(sampled.result())
            return sampled

    class Head(MtpHead):
        def offer(self, sequence):
            return Offer([1.0] * depth)

        def write(self, counts, computing):
            drawn.clear()
            drafts = super().write(counts, computing)
            rows = [iter(step) for step in drawn]
            for one, draft in drafts.items():
                scores = [next(step).top for step in rows[: len(draft)]]
                guesses.append(Guess([*one.tokens], draft, scores))
            return drafts

    engine.speculator = eager()
    engine.speculator.add_head(Head(Scoring(), engine._caches))
    return guesses


def check_guesses(folder, guesses):
    assert any(len(guess.draft) > 1 for guess in guesses)
    reference = _Reference(folder)
    for tokens, draft, scores in guesses:
        for expected, listed in zip(reference.scores(tokens, draft), scores, strict=True):
            ids, found = zip(*listed, strict=True)
            np.testing.assert_allclose(found, expected[[*ids]], atol=1e-3)


class _Reference:
    def __init__(self, folder):
        import torch
        from transformers.modeling_layers import MtpLayer

        self._model = reference_model(folder)
        config, text = self._model.config, self._model.model
        index = config.layer_types.index("full_attention")
        self._layer = MtpLayer(config, type(text.layers[0]), type(text.norm), index)
        names = {
            "pre_fc_norm_embedding": "enorm",
            "pre_fc_norm_hidden": "hnorm",
            "fc": "eh_proj",
            "norm": "post_norm",
            "layers": "mtp_block",
        }
        state = {}
        for name, values in load_file(folder / "model.safetensors").items():
            if name.startswith("mtp."):
                _, module, rest = name.replace("layers.0", "layers").split(".", 2)
                state[f"{names[module]}.{rest}"] = torch.from_numpy(values)
        self._layer.load_state_dict(state)

    def scores(self, tokens, draft):
        """Yields the log-probabilities at each of a draft's places."""
        import torch

        text = self._model.model
        with torch.inference_mode():
            hidden = text(input_ids=torch.tensor([tokens])).last_hidden_state
            before = torch.cat([torch.zeros_like(hidden[:, :1]), hidden[:, :-1]], 1)
            for depth in range(len(draft)):
                x = text.embed_tokens(torch.tensor([tokens + draft[:depth]]))
                positions = torch.arange(x.shape[1])[None]
                rotation = text.rotary_emb(x, positions.expand(3, 1, -1))
                last = self._layer(x, before, rotation, None, positions, None)[:, -1:]
                before = torch.cat([before, last], 1)
                yield log_softmax(self._model.lm_head(last)[0].numpy())[0]
