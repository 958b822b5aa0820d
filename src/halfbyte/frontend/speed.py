"""Times a model on random prompts, through the same path that requests take."""

import random
import time
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from halfbyte.frontend.local import start_locally
from halfbyte.frontend.request import Request
from halfbyte.options import Settings
from halfbyte.sampling import Sampling


@dataclass(frozen=True)
class Workload:
    streams: int
    prompt_tokens: int
    decode_steps: int  # after the step that reads the prompt and gives the first token

    @property
    def tokens(self) -> int:
        return self.streams * (self.prompt_tokens + self.decode_steps)


_GREEDY = Sampling(temperature=0)
_WARM_UP = Workload(1, 16, 1)
DECODING = Workload(1, 16, 32)
PREFILL = Workload(1, 512, 0)
CROWD = Workload(60, 16, 16)

_CODE = """def median(values):
    ordered = sorted(values)
    middle = len(ordered) // 2
    if len(ordered) % 2 == 1:
        return ordered[middle]
    return (ordered[middle - 1] + ordered[middle]) / 2
"""
_COPYING = f"# The function\n{_CODE}\n# An exact copy of it\ndef median("
_COPIED_TOKENS = 40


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


class DraftTiming(NamedTuple):
    decode_rate: float
    gain: float  # over the same tokens with no drafts
    drafted: int
    accepted: int


class Stopwatch:
    """Loads a model, warms it up, and times workloads on it."""

    def __init__(self, settings: Settings) -> None:
        self._frontend, self._local = start_locally(settings)
        model = self._local.engine.runner
        self._speculator = self._local.engine.speculator
        self._ids = range(min(self._frontend.tokenizer.size, model.vocab_size))
        self.device = model.device
        self.bytes_per_step = model.memory.step_bytes
        self.time(_WARM_UP)

    def time(self, workload: Workload, sampling: Sampling = _GREEDY) -> Timing:
        """Times prefill and decoding on new prompts, which the prefix cache cannot help.

        Drafts are off, since the answer to a random prompt tends to repeat itself.
        """
        self._local.engine.speculator = None
        room = self._frontend.max_model_len - workload.decode_steps - 1
        workload = replace(workload, prompt_tokens=max(1, min(workload.prompt_tokens, room)))
        sampling = replace(sampling, max_tokens=workload.decode_steps + 1, ignore_eos=True)
        unanswered = set(range(workload.streams))
        prompts = [random.choices(self._ids, k=workload.prompt_tokens) for _ in unanswered]

        start = prefilled = time.perf_counter()
        for output in self._local.run([self._frontend.prepare(Request(prompts, sampling))]):
            if output.choice in unanswered:
                unanswered.remove(output.choice)
                prefilled = time.perf_counter()
        return Timing(workload, prefilled - start, time.perf_counter() - prefilled)

    def time_drafts(self) -> DraftTiming | None:
        """Times the copying of a text with no drafts and then with them, unless they are off."""
        if self._speculator is None:
            return None
        ids = self._frontend.encode(_COPYING).token_ids[-self._frontend.max_model_len // 2 :]
        tokens = min(_COPIED_TOKENS, self._frontend.max_model_len - len(ids))
        request = Request([ids], replace(_GREEDY, max_tokens=tokens, ignore_eos=True))
        rates = []
        for speculator in None, self._speculator:
            self._local.engine.speculator = speculator
            generation = self._frontend.prepare(request)
            times = [time.perf_counter() for _ in self._local.run([generation])]
            rates.append((tokens - 1) / (times[-1] - times[0]))
        (choice,) = generation.choices
        return DraftTiming(rates[1], rates[1] / rates[0], choice.drafted, choice.accepted)

    def measure_bandwidth(self) -> float:
        return self._local.engine.runner.measure_bandwidth()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._local.close()
