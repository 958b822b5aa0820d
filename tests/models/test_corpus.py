"""Every checkpoint that a real quantizer wrote gives the output that its writer computes."""

from itertools import takewhile

import pytest

from halfbyte import LLM, Sampling
from halfbyte.models import registry
from tests.support import corpus


@pytest.mark.parametrize("precision", corpus.ERROR_BOUNDS)
@pytest.mark.parametrize("case", corpus.every_case(), ids=corpus.name_of)
def test_logits_and_greedy_ids_are_as_expected(case, precision):
    expected = case.expected
    prompt, greedy = expected["input_ids"].tolist(), expected["greedy"].tolist()
    sampling = Sampling(temperature=0, max_tokens=len(greedy), ignore_eos=True)
    with LLM(case.path, adapter=case.adapter, precision=precision, threads=1) as llm:
        logits = llm.logits(prompt)
        [completion] = llm.generate([prompt], sampling)
        tokens = llm._frontend.tokenizer.size
    assert corpus.relative_error(logits, expected["logits"]) < corpus.ERROR_BOUNDS[precision]
    # Random weights may favour a row past the tokenizer's last, which is never drawn.
    drawable = list(takewhile(lambda token: token < tokens, greedy))
    assert list(completion.token_ids[: len(drawable)]) == drawable


def test_the_readme_lists_the_families_of_the_registry():
    readme = (corpus.REPOSITORY / "README.md").read_text(encoding="utf-8")
    assert f"The families are {registry.titles()}." in " ".join(readme.split())
