"""What the 8-bit cache costs: its mean KL divergence from the 16-bit one, on SmolLM2.

    python -m benchmarks.cache_accuracy

Both run in `fast` precision on unquantized weights, so the cache is all that differs. The texts are
a page of a novel, and the Apache licence for the sake of its length.
"""

import argparse

from halfbyte import LLM
from tests.models.reference import log_softmax, mean_kl_divergence
from tests.support.corpus import REPOSITORY

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]
TEXTS = [REPOSITORY / "tests" / "data" / "prose.txt", REPOSITORY / "LICENSE"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--tokens", type=int, default=2048, help="at most, of each text")
    options = parser.parse_args()

    print("| Model | Text | Tokens | Mean KL | Same best token |\n| --- | --- | --- | --- | --- |")
    for model in options.models:
        with LLM(model) as wide, LLM(model, kv_cache_dtype="int8") as narrow:
            for text in TEXTS:
                ids = wide.tokenize(text.read_text(encoding="utf-8"))[: options.tokens]
                truth, found = log_softmax(wide.logits(ids)), log_softmax(narrow.logits(ids))
                same = (truth.argmax(axis=1) == found.argmax(axis=1)).mean()
                divergence = mean_kl_divergence(truth, found)
                print(f"| {model} | {text.name} | {len(ids)} | {divergence:.5f} | {same:.1%} |")


if __name__ == "__main__":
    main()
