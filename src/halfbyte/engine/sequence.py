"""One request's progress through the engine."""

import hashlib
import time
from array import array
from functools import cached_property

from halfbyte.backends.protocol import BLOCK_TOKENS, Floats, ImageRows
from halfbyte.backends.sampling import Draw, Drawn, from_fields
from halfbyte.engine.matcher import Matcher
from halfbyte.engine.messages import EngineRequest, Prefill, PromptScores, Update
from halfbyte.engine.pooling import Pooler
from halfbyte.engine.sampler import Sampler
from halfbyte.errors import EngineError, RequestError


class Sequence:
    """A request's tokens, of which the first `computed` are in the cache.

    `computed` counts a step from its launch. Preemption only empties its cache, so nothing that
    was drawn or scored is ever redone. While the engine runs ahead, the last token is negative: a
    draw that is still under way.
    """

    def __init__(self, request: EngineRequest, like: "Sequence | None" = None) -> None:
        """`like` is waiting with the same prompt. They share tokens and hashes until `begin`."""
        self.request = request
        self.group = ~request.id if request.group is None else request.group
        self.tokens: array[int] = like.tokens if like else array("i", request.prompt)
        self.computed = 0
        self.tables: list[array[int]] = []  # its blocks in each cache group, while it is running
        self.slot = 0  # its row of the block tables, while it is running
        self.passed: list[
            int
        ] = []  # how many of each a window has left behind; their entries are -1
        self.states: dict[
            int, int
        ] = {}  # the slots of recurrent states, by the position after them
        self.checkpoints: tuple[int, ...] = ()  # positions from which other requests may go on
        self.published_blocks = 0  # these are committed, and offered to the prefix cache
        self.first_step = 0  # the scheduler's step that first admitted it
        self.blocked_since: int | None = None  # the step since which it has led the queue in vain
        self.ended = False
        self.long_rope = False  # all its keys are turned by LongRoPE's long factors
        self.matcher: Matcher | None = None  # the engine sets it, if there is a grammar
        self.may_wait = bool(request.images or request.grammar)  # for features, or for a mask
        self.prefill: Prefill | None = None
        self.arrival = time.monotonic()
        self.prompt_length = len(request.prompt)
        self.longest = self.prompt_length + request.max_tokens
        self._scores = PromptScores()  # entry i, from position i's logits, is of token i + 1
        self._scores_wanted = 0 if request.prompt_logprobs is None else len(request.prompt) - 1
        self.pooler = Pooler(request.pooling, len(request.prompt)) if request.pooling else None
        self._chain: list[bytes] = (
            like._chain if like else [hashlib.sha256(b"salt" + request.scope).digest()]
        )

    @cached_property
    def sampler(self) -> Sampler:
        """The sampler is made at the first draw, so that a long queue costs little."""
        return Sampler(self.request, self.matcher)

    @property
    def places(self) -> int:
        """How many of a step's places it takes."""
        return 1

    @property
    def awaits_mask(self) -> bool:
        """Whether its next mask is too slow to be made while the model runs, and is not ready."""
        if self.matcher is None or not self.matcher.slow:
            return False
        return self.tokens[-1] < 0 or not self.matcher.next.done()

    @property
    def pending(self) -> int:
        """Tokens left to compute before the next draw."""
        return len(self.tokens) - self.computed

    @property
    def known(self) -> int:
        """The number of tokens, not counting a stand-in for one that is still being drawn."""
        return len(self.tokens) - (self.tokens[-1] < 0)

    @property
    def reusable_blocks(self) -> int:
        """How many blocks may come from the prefix cache, which holds no hidden states."""
        if self.pooler:
            return self.pooler.next // BLOCK_TOKENS
        scoring = len(self._scores) < self._scores_wanted
        return (len(self._scores) if scoring else len(self.tokens) - 1) // BLOCK_TOKENS

    def has_prompt_of(self, request: EngineRequest) -> bool:
        """Says whether a request is another choice for this prompt, without reading the prompt."""
        own = self.request
        alike = own.images == request.images and own.scope == request.scope
        return own.prompt is request.prompt and alike

    def block_hash(self, index: int) -> bytes:
        """Names a full block by salt, adapter, rotary factors, and all tokens and images so far."""
        chain, images = self._chain, self.request.images
        while len(chain) <= index + 1:
            start = (len(chain) - 1) * BLOCK_TOKENS
            digest = hashlib.sha256(chain[-1] + self.tokens[start : start + BLOCK_TOKENS].tobytes())
            for image in ImageRows.within(images, start, BLOCK_TOKENS, 0) if images else ():
                digest.update(hashlib.sha256(image.key + image.rows.tobytes()).digest())
            chain.append(digest.digest())
        return chain[index + 1] + b"long" * self.long_rope

    def begin(self) -> bool:
        """Notes an admission, and says whether it is the first."""
        if self.prefill is not None:
            return False
        self.tokens, self._chain = self.tokens[:], self._chain[:]
        self.prefill = Prefill(self.computed, time.monotonic() - self.arrival, None)
        return True

    def end_prefill(self) -> Prefill:
        """Notes that the prompt has been read, and returns how."""
        assert self.prefill is not None
        scores = None if self.request.prompt_logprobs is None else self._scores
        seconds = time.monotonic() - self.arrival - self.prefill.queue_seconds
        self.prefill = self.prefill._replace(scores=scores, seconds=seconds)
        return self.prefill

    def unscored(self, end: int) -> range:
        """Returns the positions before `end` whose logits are to score the prompt's next token."""
        first = max(len(self._scores), self.computed)  # those before are scored, or under way
        return range(first, min(end, self._scores_wanted))

    def add_states(self, states: Floats) -> Update | None:
        """Pools the next hidden states of its prompt. After the last, it returns the result."""
        assert self.pooler is not None
        self.pooler.add(states)
        if (pooled := self.pooler.result()) is None:
            return None
        return Update(self.request.id, None, "stop", self.end_prefill(), pooled=pooled)

    def score_draws(self, positions: range) -> list[Draw]:
        prompt, logprobs = self.request.prompt, self.request.prompt_logprobs
        return [Draw(given=prompt[position + 1], logprobs=logprobs) for position in positions]

    def add_scores(self, scores: list[Drawn]) -> None:
        for score in scores:
            if score.failure:
                raise EngineError(f"No token could be chosen: {score.failure}.")
        self._scores.extend(scores)

    def next_draw(self) -> Draw:
        """All its tokens must be known by now."""
        return self.sampler.constant or self.sampler.draw(self.tokens)

    def draws_after(self, draft: list[int]) -> list[Draw]:
        """Returns the draw that would follow each of a draft's tokens, as far as they may come."""
        if constant := self.sampler.constant:
            return [constant] * len(draft)
        return self.sampler.draws_after(self.tokens, draft)

    def accept(self, drawn: Drawn, length: int) -> Update:
        """Takes the token that follows the first `length`."""
        request, tokens, token = self.request, self.tokens, drawn.token
        prefill = None
        if length == self.prompt_length:
            prefill = self.end_prefill()
            if not request.max_tokens:
                return Update(request.id, None, "length", prefill)
        if drawn.failure:
            raise self._failure(drawn.failure, length)
        if length < len(tokens):
            tokens[length] = token
        else:
            tokens.append(token)
        if token in request.stop_ids:
            return Update(request.id, drawn, "stop", prefill)
        if length + 1 >= self.longest:
            return Update(request.id, drawn, "length", prefill)
        if self.sampler.reads_output:
            self.sampler.accept(token)
        return from_fields(Update, (request.id, drawn, None, prefill, None, (), 0, False, None))

    def _failure(self, reason: str, length: int) -> Exception:
        if self.sampler.allows_nothing(self.tokens[:length]):
            return RequestError(
                "No token may come next: together, the allowed ids, bad words, biases, "
                "min_tokens and output format rule them all out. Loosen one of them."
            )
        return EngineError(f"No token could be chosen: {reason}.")
