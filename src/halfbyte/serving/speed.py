"""Times a model on random prompts, through the same path that requests take."""

import random
import time
from dataclasses import dataclass

from halfbyte.errors import HalfbyteError
from halfbyte.sampling import Sampling
from halfbyte.serving.frontend import Frontend
from halfbyte.serving.local import LocalEngine


@dataclass(frozen=True)
class Workload:
    streams: int
    prompt_tokens: int
    decode_steps: int  # after the step that reads the prompt and gives the first token

    @property
    def tokens(self) -> int:
        return self.streams * (self.prompt_tokens + self.decode_steps)


WARM_UP = Workload(1, 16, 1)
DECODING = Workload(1, 16, 32)
PREFILL = Workload(1, 512, 0)
CROWD = Workload(60, 16, 16)


@dataclass(frozen=True)
class Timing:
    workload: Workload
    prefill_seconds: float  # until every stream has its first token
    decode_seconds: float

    @property
    def prefill_rate(self) -> float:
        return self.workload.streams * self.workload.prompt_tokens / self.prefill_seconds

    @property
    def decode_rate(self) -> float:
        return self.workload.streams * self.workload.decode_steps / self.decode_seconds

    @property
    def total_rate(self) -> float:
        return self.workload.tokens / (self.prefill_seconds + self.decode_seconds)


def time_workload(frontend: Frontend, engine: LocalEngine, workload: Workload) -> Timing:
    """Prompts are fresh each time, so that the prefix cache cannot help."""
    sampling = Sampling(temperature=0, max_tokens=workload.decode_steps + 1, ignore_eos=True)
    ids = range(min(frontend.tokenizer.size, engine.engine.runner.vocab_size))
    prompts = [random.choices(ids, k=workload.prompt_tokens) for _ in range(workload.streams)]
    unanswered = set(range(workload.streams))
    start = prefilled = time.perf_counter()
    for index, news in engine.run([frontend.prepare(prompt, sampling) for prompt in prompts]):
        if isinstance(news, HalfbyteError):
            raise news
        if index in unanswered:
            unanswered.remove(index)
            prefilled = time.perf_counter()
    return Timing(workload, prefilled - start, time.perf_counter() - prefilled)
