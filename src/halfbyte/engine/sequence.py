"""One request's progress through the engine."""

import hashlib
import time
from array import array
from functools import cached_property

from halfbyte.backends.protocol import BLOCK_TOKENS
from halfbyte.backends.sampling import Draw, Drawn
from halfbyte.engine.grammar import Matcher
from halfbyte.engine.messages import Finish, Prefill, Request, Update
from halfbyte.engine.sampler import Sampler
from halfbyte.errors import EngineError, RequestError


class Sequence:
    """Tokens, of which the first `computed` have their keys and values in `blocks`.

    Preemption only resets those two, so nothing that was drawn or scored is ever redone.
    """

    def __init__(self, request: Request) -> None:
        self.request = request
        self.tokens = array("i", request.prompt)
        self.computed = 0
        self.blocks = array("i")
        self.grammar: Matcher | None = None  # the engine sets it, once it has compiled
        self._arrival = time.monotonic()
        self._prefill: Prefill | None = None
        self._scores: list[Drawn] = []  # entry i, from position i's logits, is of token i + 1
        self._scores_wanted = 0 if request.prompt_logprobs is None else len(request.prompt) - 1
        salt = b"" if request.cache_salt is None else ascii(request.cache_salt).encode()
        self._chain = [hashlib.sha256(b"salt" + salt).digest()]

    @cached_property
    def sampler(self) -> Sampler:
        """Made at the first draw, so that a long queue costs no time and little memory."""
        return Sampler(self.request, self.grammar.copy() if self.grammar else None)

    @property
    def pending(self) -> int:
        """Tokens left to compute before the next draw."""
        return len(self.tokens) - self.computed

    @property
    def reusable_blocks(self) -> int:
        """How many may come from the cache: a position whose logits are needed is computed."""
        scoring = len(self._scores) < self._scores_wanted
        return (len(self._scores) if scoring else len(self.tokens) - 1) // BLOCK_TOKENS

    def block_hash(self, index: int) -> bytes:
        """Names a full block by the salt and all tokens up to its end; none can forge a twin."""
        chain = self._chain
        while len(chain) <= index + 1:
            start = (len(chain) - 1) * BLOCK_TOKENS
            tokens = self.tokens[start : start + BLOCK_TOKENS]
            chain.append(hashlib.sha256(chain[-1] + tokens.tobytes()).digest())
        return chain[index + 1]

    def begin(self) -> bool:
        """Notes an admission, and says whether it is the first."""
        if self._prefill is not None:
            return False
        self._prefill = Prefill(self.computed, time.monotonic() - self._arrival, None)
        return True

    def draws(self, count: int) -> tuple[list[int], list[Draw]]:
        """The positions among the next `count` whose logits are needed, and a draw for each."""
        end = self.computed + count
        positions = list(range(len(self._scores), min(end, self._scores_wanted)))
        logprobs = self.request.prompt_logprobs
        draws = [Draw(given=self.tokens[p + 1], logprobs=logprobs) for p in positions]
        if end == len(self.tokens) and self.request.max_tokens:
            positions.append(end - 1)
            draws.append(self.sampler.draw(self.tokens))
        return positions, draws

    def accept(self, results: list[Drawn]) -> Update | None:
        """Takes the answers to `draws`, once `computed` has moved on. None if more is pending."""
        request = self.request
        for result in results:
            if result.failure:
                if not self.pending and self.sampler.allows_nothing(self.tokens):
                    raise RequestError(
                        "No token may come next: together, the allowed ids, bad words, biases, "
                        "min_tokens and output format rule them all out. Loosen one of them."
                    )
                raise EngineError(f"No token could be chosen: {result.failure}.")
        drawn = results.pop() if not self.pending and request.max_tokens else None
        self._scores += results
        if self.pending:
            return None

        prefill = None
        if len(self.tokens) == len(request.prompt) and self._prefill is not None:
            scores = None if request.prompt_logprobs is None else tuple(self._scores)
            prefill = self._prefill._replace(scores=scores)
        if drawn is None:
            return Update(request.id, None, "length", prefill)

        self.tokens.append(drawn.token)
        finish: Finish | None = None
        if drawn.token in request.stop_ids:
            finish = "stop"
        elif len(self.tokens) - len(request.prompt) >= request.max_tokens:
            finish = "length"
        else:
            self.sampler.accept(drawn.token)
        return Update(request.id, drawn, finish, prefill)
