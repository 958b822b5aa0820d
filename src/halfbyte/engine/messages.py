"""What goes into the engine and what comes out: plain values, which can pass between processes."""

from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Literal, NamedTuple

from halfbyte.backends.protocol import Floats
from halfbyte.backends.sampling import Draw, Drawn
from halfbyte.checkpoint.embeddings import Pooling
from halfbyte.image import PlacedImage

Finish = Literal["length", "stop", "error"]

Grammar = tuple[str, ...]
"""One or more alternatives in llguidance's format, of which the output must follow one."""


@dataclass(frozen=True)
class Penalties:
    repetition: float = 1.0  # scales the logit of each id in the prompt or the output
    presence: float = 0.0  # subtracted from each id in the output
    frequency: float = 0.0  # subtracted once for each time an id is in the output
    share: float = 0.0  # subtracted in proportion to an id's share of prompt and output


@dataclass(frozen=True)
class Beams:
    """Search for the likeliest outputs, instead of drawing one. Of `EngineRequest.draw`, only
    `id_limit` counts. Bans apply, and what they leave is not renormalized.

    An output of n tokens, its stop id included, scores the sum of their log-probabilities over
    `((n + length_offset) / length_unit) ** length_exponent`.

    With `early_stopping`, which has transformers' meaning, the search follows its rules.
    """

    size: int
    best: int = 1  # how many outputs are wanted; at most `size`
    length_exponent: float = 0.0
    length_offset: float = 0.0
    length_unit: float = 1.0
    early_stopping: bool | Literal["never"] | None = None

    def score(self, logprob: float, length: int) -> float:
        penalty: float = ((length + self.length_offset) / self.length_unit) ** self.length_exponent
        return logprob / penalty


class Hypothesis(NamedTuple):
    """One output of a beam search."""

    token_ids: tuple[int, ...]  # with the stop id, if it ended on one
    score: float
    finish: Finish


@dataclass(frozen=True)
class EngineRequest:
    """One sequence to continue. Its maker has checked every id and filled every default."""

    id: int
    prompt: tuple[int, ...]
    max_tokens: int  # 0 only scores the prompt
    draw: Draw = Draw()  # the part of each draw that never changes  # noqa: RUF009
    penalties: Penalties = Penalties()
    logit_bias: tuple[tuple[int, float], ...] = ()
    allowed_ids: tuple[int, ...] | None = None
    banned: tuple[tuple[int, ...], ...] = ()  # runs of ids that the output never completes
    banned_first: tuple[int, ...] = ()  # ids that the output does not begin with
    bans_read_prompt: bool = False  # runs in `banned` and `no_repeat_ngram` may begin in the prompt
    grammar: Grammar | None = None
    stop_ids: frozenset[int] = frozenset()
    min_tokens: int = 0  # no stop id is drawn before this many tokens
    prompt_logprobs: int | None = None  # like `Draw.logprobs`, for each prompt token but the first
    cache_salt: str | None = None  # only equal salts share prefixes, image features and grammars
    images: tuple[PlacedImage, ...] = ()  # in the order of the prompt
    no_repeat_ngram: int = 0  # no run of this many ids is in the output twice; 0 is off
    repeatable_ids: frozenset[int] = frozenset()  # a run with one of these may repeat
    beams: Beams | None = None  # then the only update is the last, which has the hypotheses
    prediction: tuple[int, ...] = ()  # what the output may be like, which changes only its speed
    first_thought: int | None = None  # the position from which a later turn may rewrite the prompt
    group: int | None = None  # requests of one group have one share of the engine; None is alone
    adapter: int = 0  # its number; 0 is the served model itself
    pooling: tuple[Pooling, ...] = ()  # with any, nothing is drawn, and one update has the vector

    @property
    def scope(self) -> bytes:
        """Stands for the salt and the adapter, which must be equal to share what was computed."""
        shares_all = self.cache_salt is None and not self.adapter
        return b"" if shares_all else ascii((self.cache_salt, self.adapter)).encode()


class PromptScores:
    """A list of `Drawn`s with log-probabilities, packed into a tenth of their memory."""

    def __init__(self) -> None:
        self._tokens, self._logprobs, self._ranks = array("i"), array("d"), array("i")
        self._top_counts, self._top_ids, self._top_logprobs = array("i"), array("i"), array("d")

    def __len__(self) -> int:
        return len(self._tokens)

    def __iter__(self) -> Iterator[Drawn]:
        top = zip(self._top_ids, self._top_logprobs, strict=True)
        rows = zip(self._tokens, self._logprobs, self._ranks, self._top_counts, strict=True)
        for token, logprob, rank, count in rows:
            yield Drawn(token, logprob, rank or None, tuple(islice(top, count)))

    def extend(self, scores: Iterable[Drawn]) -> None:
        for score in scores:
            assert score.logprob is not None
            self._tokens.append(score.token)
            self._logprobs.append(score.logprob)
            self._ranks.append(score.rank or 0)
            self._top_counts.append(len(score.top))
            self._top_ids.extend(token for token, _ in score.top)
            self._top_logprobs.extend(logprob for _, logprob in score.top)


class Prefill(NamedTuple):
    """How a prompt was read."""

    cached_tokens: int
    queue_seconds: float
    scores: PromptScores | None  # of prompt[1:], if asked for
    seconds: float = 0.0  # from leaving the queue to the first token


class Update(NamedTuple):
    """A token, or other news, for one request. None follows `finish`, or a cancellation."""

    id: int
    drawn: Drawn | None = None  # None after an error, or for `max_tokens` 0
    finish: Finish | None = None  # "stop": `drawn` is a stop id
    prefill: Prefill | None = None  # on the first update
    error: Exception | None = None  # a RequestError or an EngineError, with finish "error"
    hypotheses: tuple[Hypothesis, ...] = ()  # of a beam search, the best first
    drafted: int = 0  # the length of the step's draft, on the step's first update
    accepted: bool = False  # the draft had this token
    pooled: Floats | None = None  # the prompt's hidden states, if `pooling` was asked for


@dataclass(frozen=True)
class Capacity:
    """What a started engine can take."""

    max_model_len: int  # prompt and output together
    vocab_size: int  # rows of the embedding
    max_num_seqs: int
    max_num_batched_tokens: int
    cache_tokens: int
    cache_bytes: int
    device: str  # the back end's description
    sees_images: bool
    vision_problem: str | None  # why not, if the model is meant to


class StepFigures(NamedTuple):
    """What one step computed, and how long it took."""

    reads_prompts: bool
    sequences: int
    tokens: int
    forward_seconds: float  # launching the model and waiting for its draws
    seconds: float


class Stats(NamedTuple):
    """The engine's load now, its counts since the start, and its latest step."""

    running: int = 0
    waiting: int = 0
    blocks_used: int = 0  # held by requests
    blocks_cached: int = 0  # held by none, kept for their prefixes
    blocks_total: int = 0
    reserved_tokens: int = 0  # the running sequences' prompts and their longest outputs
    steps: int = 0
    prompt_tokens: int = 0
    generated_tokens: int = 0
    prefix_queries: int = 0  # tokens
    prefix_hits: int = 0  # tokens
    preemptions: int = 0
    drafts: int = 0
    drafted: int = 0  # tokens
    accepted: tuple[int, ...] = ()  # tokens, by their place in a draft
    last_step: StepFigures | None = None
