"""Every checkpoint that a real quantizer wrote gives the output that its writer computes."""

import pytest

from halfbyte import LLM, Sampling
from tests.support import corpus


@pytest.mark.parametrize("precision", corpus.ERROR_BOUNDS)
@pytest.mark.parametrize("case", corpus.cases(), ids=corpus.name_of)
def test_logits_and_greedy_ids_are_as_expected(case, precision):
    expected = case.expected
    prompt, greedy = expected["input_ids"].tolist(), expected["greedy"].tolist()
    sampling = Sampling(temperature=0, max_tokens=len(greedy), ignore_eos=True)
    with LLM(case.path, adapter=case.adapter, precision=precision, threads=1) as llm:
        logits = llm.logits(prompt)
        [completion] = llm.generate([prompt], sampling)
    assert corpus.relative_error(logits, expected["logits"]) < corpus.ERROR_BOUNDS[precision]
    assert list(completion.token_ids) == greedy
