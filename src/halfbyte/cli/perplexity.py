"""`halfbyte perplexity`: what did a quantization lose, and which checkpoint is best?"""

import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from halfbyte import options
from halfbyte.cli.command import Command
from halfbyte.cli.flags import UsageError

_OF_THE_MODEL = (
    *("model", "revision", "adapter", "quantize", "tokenizer", "chat_template", "hf_overrides"),
    *("default_chat_template_kwargs", "ignore_config_keys", "device", "threads", "kv_cache_dtype"),
    "tensor_parallel_size",
)
_ENGINE = {name: options.ENGINE[name] for name in _OF_THE_MODEL} | {
    "precision": replace(
        options.ENGINE["precision"], help="fast computes as serve does.", default="exact"
    ),
    "max_model_len": replace(
        options.ENGINE["max_model_len"],
        help="Tokens in each window of a text, by default 2048, and the most in a chat.",
    ),
}

COMMAND = Command(
    synopsis="halfbyte perplexity MODEL --text FILE",
    description="""Measures how well a model predicts a text, and how far it is from another model.

  halfbyte perplexity ./quantized --text held-out.txt --against ./original
  halfbyte perplexity ./run/checkpoint-500 --text held-out-chats.jsonl""",
    sections={"Text and report": options.PERPLEXITY, "Model and engine": _ENGINE},
)


def perplexity(arguments: Sequence[str]) -> int:
    values = COMMAND.read(arguments)
    if "text" not in values:
        raise UsageError("Give --text: a text file, or JSON Lines of chats.")
    from halfbyte.compression.perplexity import measure

    given: dict[str, Any] = {"precision": "exact"} | values.of(_ENGINE)
    settings = options.Settings(**given)
    scores = measure(settings, values["text"], against := values.get("against"))
    if values.get("json"):
        print(json.dumps({"model": settings.model, "against": against, **asdict(scores)}, indent=2))
        return 0
    rows = {"Tokens scored": f"{scores.tokens:,}", "Perplexity": f"{scores.perplexity:.4f}"}
    if against:
        rows |= {
            "Perplexity of the base": f"{scores.base_perplexity:.4f}",
            "KL divergence, mean": f"{scores.mean_kl:.5f}",
            "KL divergence, 99th percentile": f"{scores.p99_kl:.5f}",
            "Same top token": f"{scores.same_top_token:.2%}",
        }
    for label, value in rows.items():
        print(f"{label:<{max(map(len, rows))}}  {value}")
    return 0
