"""Real processes say what one rank says. Each set of ranks loads one model after another."""

import pytest

from halfbyte import LLM, Sampling
from halfbyte.backends.protocol import BackendOptions
from halfbyte.runtime.ranks.messages import Placement
from halfbyte.runtime.ranks.processes import RankProcesses
from tests.parallel.models import ODD_MODELS, check_images_and_beams, check_same_as_one_rank
from tests.support import corpus
from tests.support.matrix import sampled

pytestmark = pytest.mark.slow

ONE_OF_EACH_FAMILY = {case.family: case.name for case in corpus.cases()}.values()
ACT_ORDER = "gptq-4bit-g32-act-order", "ct-w4a16-actorder-group"
NAMES = dict.fromkeys([*ONE_OF_EACH_FAMILY, *ACT_ORDER, "gguf-q4-k-m", "bnb-nf4-double-quant"])


class Lasting(RankProcesses):
    def close(self):
        pass


@pytest.fixture(scope="module", params=sampled([2, 4], [4]))
def count(request):
    ranks = Lasting([Placement("cpu", BackendOptions(threads=1))] * request.param)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("halfbyte.runtime.ranks.model.RankProcesses", lambda _: ranks)
        yield request.param
    RankProcesses.close(ranks)


@pytest.mark.parametrize("name", sampled(NAMES, ACT_ORDER[:1]))
def test_each_family_and_both_kinds_of_act_order(count, name):
    case = corpus.case(name)
    prompt = case.expected["input_ids"].tolist()
    check_same_as_one_rank(case.path, [count], prompt, adapter=case.adapter)


@pytest.mark.parametrize("name", sampled(ODD_MODELS, ["biases, tied, a prime width"]))
def test_odd_shapes(count, tmp_path, name):
    check_same_as_one_rank(ODD_MODELS[name](tmp_path), [count])


@pytest.mark.parametrize("precision", ["fast", "exact"])
def test_a_request_gives_the_same_bits_alone_and_in_a_crowd(count, trained_checkpoint, precision):
    # Together they are long enough to be summed in two rounds, and alone they are not.
    prompts = [list(range(first, first + 30 + first)) for first in range(3, 14)]
    sampling = Sampling(seed=0, max_tokens=3, ignore_eos=True, logprobs=0, prompt_logprobs=0)
    options = {"device": "cpu", "precision": precision, "threads": 1, "tensor_parallel_size": count}
    with LLM(trained_checkpoint, **options) as llm:
        alone = [llm.generate([prompt], sampling)[0] for prompt in prompts]
    with LLM(trained_checkpoint, **options) as llm:
        assert llm.generate(prompts, sampling) == alone


def test_images_and_beams(count):
    check_images_and_beams(count)
