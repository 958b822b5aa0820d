"""Which tokens keep an output within its grammar. llguidance does the parsing.

None of it runs on the engine's thread. A sequence whose next mask is not ready sits out a step.
"""

import copy
import functools
import os
import threading
import time
from bisect import bisect
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from itertools import takewhile
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from halfbyte.engine.grammar import refusal
from halfbyte.engine.grammar_worker import new_matcher, with_room
from halfbyte.engine.messages import Grammar
from halfbyte.engine.shortest_first import ShortestFirst
from halfbyte.errors import RequestError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_REMEMBERED_GRAMMARS = 16
# Masks past each of these CPU times take turns with their like. So any number of them take few
# cores, and none waits for a far slower one. Most take well under a millisecond.
_SLOW_MASK_SECONDS = (0.005, 0.05, 0.5)

Bitmask = NDArray[np.uint32]


class Mask(NamedTuple):
    """The tokens that may come next, and the parsers that say so."""

    allowed: Bitmask
    complete: bool  # nothing but an end token may follow
    parsers: list[tuple["LLMatcher", Bitmask]]  # of the alternatives that the output still fits
    forced: tuple[int, ...] = ()  # the next tokens, as far as there is no choice
    slowness: int = 0  # how many of `_SLOW_MASK_SECONDS` it passed

    def allows(self, token: int) -> bool:
        return _has(self.allowed, token)


class _Compiled(NamedTuple):
    """What the requests with one grammar share."""

    first: Future[Mask]
    again: Callable[[], Future[Mask]]  # compiles it anew, with a lexer that nobody shares
    thread: ThreadPoolExecutor  # only one, since copies of a parser take turns at its lexer
    slow_turns: Sequence[threading.Lock]  # which all grammars share


class Matcher:
    """One output's place in its grammar. `next` is the mask for its next token."""

    def __init__(self, compiled: _Compiled, on_failure: Callable[[], None]) -> None:
        self.next = compiled.first
        self.slow = False  # the last mask was, or this one is late, so no step counts on it
        self._compiled = compiled
        self._on_failure = on_failure
        self._process = os.getpid()
        self._ahead: list[tuple[int, Future[Mask]]] = []  # a draft's tokens, and the masks after
        self._output: list[int] = []
        self._restarted = False

    @property
    def takes_drafts(self) -> bool:
        return not (self.slow or self._restarted)

    @property
    def forced(self) -> tuple[int, ...]:
        """The next tokens, as far as it is known by now that there is no choice."""
        return self.next.result().forced if _has_result(self.next) else ()

    def accept(self, token: int) -> None:
        """Starts on the mask that follows this token, unless `look_ahead` has made it."""
        last, shared = self.next.result(), self.next is self._compiled.first
        self.slow = last.slowness > 0
        self._output.append(token)
        if self._ahead and self._ahead[0][0] == token and _has_result(self._ahead[0][1]):
            self.next = self._ahead.pop(0)[1]
        else:
            self._stop_looking_ahead()
            self.next = self._compiled.thread.submit(self._advance_or_restart, last, token, shared)

    def look_ahead(self, draft: list[int]) -> Future[Mask]:
        """Starts on the masks that would follow a draft's tokens, and returns the last."""
        self._stop_looking_ahead()
        last = self.next
        for token in draft:
            last = self._compiled.thread.submit(self._try, last, token)
            self._ahead.append((token, last))
        return last

    def ahead(self) -> list[Self]:
        """Returns its state after each of the draft's tokens, while the masks are there."""
        states = []
        for _, mask in takewhile(lambda pair: _has_result(pair[1]), self._ahead):
            states.append(copy.copy(self))
            states[-1].next = mask
        return states

    def close(self) -> None:
        if self._process != os.getpid():  # a thread that the fork left behind may hold the future
            return
        self._stop_looking_ahead()
        self._output.clear()  # which ends a restart
        if self.next.done() and self.next.exception():
            self._on_failure()  # a lexer that has passed a limit would fail all who share it
        elif self.next is not self._compiled.first:
            self.next.cancel()

    def _stop_looking_ahead(self) -> None:
        for _, mask in self._ahead:
            mask.cancel()
        self._ahead = []

    def _try(self, before: Future[Mask], token: int) -> Mask:
        """Advances copies of the parsers. The thread works in order, so `before` has ended."""
        last = before.result()
        if last.slowness or self._restarted or not last.allows(token):
            raise LookupError("The draft leaves the grammar, or is too costly to follow.")
        return self._advance(last, token, shared=True)

    def _advance_or_restart(self, last: Mask, token: int, shared: bool) -> Mask:
        """Advances, and after a first failure reads the whole output again with a new lexer.

        A lexer that has passed a limit stays broken, and the cause may have been a wrong draft or
        another request.
        """
        try:
            return self._advance(last, token, shared)
        except RequestError:
            if self._restarted:
                raise
        self._restarted = True
        self._on_failure()
        mask = self._compiled.again().result()
        for each in self._output:
            mask = self._advance(mask, each, shared=False)
        return mask

    def _advance(self, last: Mask, token: int, shared: bool) -> Mask:
        with self._compiled.slow_turns[last.slowness - 1] if last.slowness else nullcontext():
            started = time.thread_time()
            parsers = [
                parser.deep_copy() if shared else parser
                for parser, allowed in last.parsers
                if _has(allowed, token)
            ]
            for parser in parsers:
                if last.slowness:
                    _consume_beside_python(parser, token)
                else:
                    parser.consume_token(token)
            mask = _mask_of(parsers)
            slowness = bisect(_SLOW_MASK_SECONDS, time.thread_time() - started)
            forced = last.forced[1:] or (() if slowness else _forced_by(mask))
            return mask._replace(forced=forced, slowness=slowness)


class Compiler:
    """Makes matchers. The tokenizer is built at the first grammar."""

    def __init__(self, tokenizer: Callable[[], "LLTokenizer"]) -> None:
        self._tokenizer = functools.cache(tokenizer)
        self._process = 0

    def matcher(self, grammar: Grammar, salt: str | None) -> Matcher:
        """Returns at once. Requests with equal grammars and salts share the compiling."""
        if self._process != os.getpid():  # a fork leaves threads behind, and their locks held
            import llguidance  # noqa: F401  # here, where no fork can catch it half imported

            self._process = os.getpid()
            queue = ShortestFirst[Mask]("grammar-compiler")
            slow_turns = [threading.Lock() for _ in _SLOW_MASK_SECONDS]
            self._compiled = functools.lru_cache(_REMEMBERED_GRAMMARS)(
                functools.partial(_start_compiling, queue, slow_turns, self._tokenizer)
            )
        return Matcher(self._compiled(grammar, salt), self._compiled.cache_clear)


def _start_compiling(
    queue: ShortestFirst[Mask],
    slow_turns: Sequence[threading.Lock],
    tokenizer: Callable[[], "LLTokenizer"],
    grammar: Grammar,
    _salt: str | None,
) -> _Compiled:
    def compile_one(source: str) -> "LLMatcher":
        return with_room(source, functools.partial(new_matcher, tokenizer(), source))

    def start() -> Future[Mask]:
        return queue.submit(sum(map(len, grammar)), lambda: _mask_of([*map(compile_one, grammar)]))

    return _Compiled(start(), start, ThreadPoolExecutor(1, "grammar-masks"), slow_turns)


def _mask_of(parsers: list["LLMatcher"]) -> Mask:
    masks = [np.frombuffer(bytearray(parser.compute_bitmask()), np.uint32) for parser in parsers]
    for parser in parsers:
        if parser.is_error():
            raise refusal("The output's schema or grammar", parser.get_error())
    return Mask(
        allowed=functools.reduce(np.bitwise_or, masks),
        complete=all(parser.is_stopped() for parser in parsers),
        parsers=list(zip(parsers, masks, strict=True)),
    )


def _forced_by(mask: Mask) -> tuple[int, ...]:
    """Returns the tokens that must come next, if the mask allows only one. It costs as a mask."""
    (parser, allowed), *others = mask.parsers
    if others or np.count_nonzero(allowed) != 1 or int(allowed.max()).bit_count() != 1:
        return ()
    return tuple(parser.deep_copy().compute_ff_tokens())


def _has(mask: Bitmask, token: int) -> bool:
    return bool(mask[token // 32] >> token % 32 & 1)


def _has_result(mask: Future[Mask]) -> bool:
    return mask.done() and not mask.exception()


def _consume_beside_python(parser: "LLMatcher", token: int) -> None:
    """Consumes a token without the interpreter's lock, which llguidance frees only for a batch."""
    from llguidance import LLExecutor, LLMatcher, LLTokenizer

    filler = LLMatcher(LLTokenizer("byte", slices=[]), 'start: "a"')
    LLExecutor(1).consume_token_par([(parser, token), (filler, ord("a"))])
