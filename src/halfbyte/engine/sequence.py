"""One request's progress through the engine."""

import hashlib
import time
from array import array

from halfbyte.backends.protocol import BLOCK_TOKENS, ImageRows
from halfbyte.backends.sampling import Draw, Drawn
from halfbyte.engine.matcher import Matcher
from halfbyte.engine.messages import EngineRequest, Finish, Prefill, PromptScores, Update
from halfbyte.engine.sampler import Sampler
from halfbyte.errors import EngineError, RequestError


class Sequence:
    """A request's tokens, of which the first `computed` have keys and values in `blocks`.

    `computed` counts a step from its launch. Preemption only resets those two, so nothing that
    was drawn or scored is ever redone. While the engine runs ahead, the last token or two are
    negative: draws that are still under way.
    """

    def __init__(self, request: EngineRequest, like: "Sequence | None" = None) -> None:
        """`like` is waiting with the same prompt. They share tokens and hashes until `begin`."""
        self.request = request
        self.group = ~request.id if request.group is None else request.group
        self.tokens: array[int] = like.tokens if like else array("i", request.prompt)
        self.computed = 0
        self.blocks = array("i")  # empty unless it is running
        self.passed_blocks = 0  # the window has left these behind, and their entries are -1
        self.published_blocks = 0  # these are committed, and offered to the prefix cache
        self.first_step = 0  # the scheduler's step that first admitted it
        self.blocked_since: int | None = None  # the step since which it has led the queue in vain
        self.ended = False
        self.matcher: Matcher | None = None  # the engine sets it, if there is a grammar
        self.prefill: Prefill | None = None
        self.arrival = time.monotonic()
        self._sampler: Sampler | None = None
        self._scores = PromptScores()  # entry i, from position i's logits, is of token i + 1
        self._scores_wanted = 0 if request.prompt_logprobs is None else len(request.prompt) - 1
        salt = b"" if request.cache_salt is None else ascii(request.cache_salt).encode()
        self._chain: list[bytes] = (
            like._chain if like else [hashlib.sha256(b"salt" + salt).digest()]
        )

    @property
    def sampler(self) -> Sampler:
        """The sampler is made at the first draw, so that a long queue costs little."""
        if self._sampler is None:
            self._sampler = Sampler(self.request, self.matcher)
        return self._sampler

    @property
    def places(self) -> int:
        """How many of a step's places it takes."""
        return 1

    @property
    def awaits_mask(self) -> bool:
        return self.matcher is not None and not self.matcher.next.done()

    @property
    def pending(self) -> int:
        """Tokens left to compute before the next draw."""
        return len(self.tokens) - self.computed

    @property
    def known(self) -> int:
        """The number of tokens, not counting placeholders for those still being sampled."""
        return len(self.tokens) - sum(token < 0 for token in self.tokens[-2:])

    @property
    def held_blocks(self) -> "array[int]":
        return self.blocks[self.passed_blocks :]

    @property
    def reusable_blocks(self) -> int:
        """How many blocks may come from the prefix cache, which holds no logits."""
        scoring = len(self._scores) < self._scores_wanted
        return (len(self._scores) if scoring else len(self.tokens) - 1) // BLOCK_TOKENS

    @property
    def can_run_ahead(self) -> bool:
        """Whether its next step can be planned without the results of the last."""
        scoring = len(self._scores) < self._scores_wanted
        return not (scoring or self.request.reads_its_output)

    def has_prompt_of(self, request: EngineRequest) -> bool:
        """Says whether a request is another choice for this prompt, without reading the prompt."""
        own = self.request
        alike = own.images == request.images and own.cache_salt == request.cache_salt
        return own.prompt is request.prompt and alike

    def block_hash(self, index: int) -> bytes:
        """Names a full block by the salt, and all tokens and images up to its end."""
        chain = self._chain
        while len(chain) <= index + 1:
            start = (len(chain) - 1) * BLOCK_TOKENS
            digest = hashlib.sha256(chain[-1] + self.tokens[start : start + BLOCK_TOKENS].tobytes())
            for image in ImageRows.within(self.request.images, start, BLOCK_TOKENS, first_row=0):
                digest.update(hashlib.sha256(image.key + image.rows.tobytes()).digest())
            chain.append(digest.digest())
        return chain[index + 1]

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

    def draws(self, count: int) -> tuple[list[int], list[Draw]]:
        """Returns the positions among the next `count` whose logits are needed, and their draws."""
        end = self.computed + count
        positions = list(range(len(self._scores), min(end, self._scores_wanted)))
        logprobs = self.request.prompt_logprobs
        draws = [Draw(given=self.tokens[p + 1], logprobs=logprobs) for p in positions]
        if end == len(self.tokens) and self.request.max_tokens:
            positions.append(end - 1)
            draws.append(self.next_draw())
        return positions, draws

    def next_draw(self) -> Draw:
        return self.sampler.draw(self.tokens)

    def expect(self, draw: int) -> None:
        """Appends the placeholder `~draw` for a token being sampled, unless it is the last."""
        if len(self.tokens) + 1 < len(self.request.prompt) + self.request.max_tokens:
            self.tokens.append(~draw)

    def accept(self, results: list[Drawn], length: int | None) -> Update | None:
        """Takes the answers to `draws`. `length` is the sequence's, if the run reached its end."""
        request = self.request
        for result in results:
            if result.failure:
                if length and self.sampler.allows_nothing(self.tokens[:length]):
                    raise RequestError(
                        "No token may come next: together, the allowed ids, bad words, biases, "
                        "min_tokens and output format rule them all out. Loosen one of them."
                    )
                raise EngineError(f"No token could be chosen: {result.failure}.")
        drawn = results.pop() if length and request.max_tokens else None
        self._scores.extend(results)
        if length is None:
            return None

        prefill = self.end_prefill() if length == len(request.prompt) else None
        if drawn is None:
            return Update(request.id, None, "length", prefill)

        self.tokens[length : length + 1] = array("i", [drawn.token])
        finish: Finish | None = None
        if drawn.token in request.stop_ids:
            finish = "stop"
        elif length + 1 - len(request.prompt) >= request.max_tokens:
            finish = "length"
        else:
            self.sampler.accept(drawn.token)
        return Update(request.id, drawn, finish, prefill)
