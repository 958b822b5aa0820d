"""Which tokens keep an output within its grammar. llguidance does the parsing.

None of it runs on the engine's thread. A sequence whose next mask is not ready sits out a step.
"""

import functools
import os
import threading
import time
from bisect import bisect
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from halfbyte.engine.grammar import refusal
from halfbyte.engine.grammar_worker import new_matcher, with_room
from halfbyte.engine.messages import Grammar
from halfbyte.engine.shortest_first import ShortestFirst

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
    slowness: int = 0  # how many of `_SLOW_MASK_SECONDS` it passed


class _Compiled(NamedTuple):
    """What the requests with one grammar share."""

    first: Future[Mask]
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

    def accept(self, token: int) -> None:
        """Starts on the mask that follows this token."""
        last, shared = self.next.result(), self.next is self._compiled.first
        self.slow = last.slowness > 0
        self.next = self._compiled.thread.submit(self._advance, last, token, shared)

    def close(self) -> None:
        if self._process != os.getpid():  # a thread that the fork left behind may hold the future
            return
        if self.next.done() and self.next.exception():
            self._on_failure()  # a lexer that has passed a limit would fail all who share it
        elif self.next is not self._compiled.first:
            self.next.cancel()

    def _advance(self, last: Mask, token: int, shared: bool) -> Mask:
        with self._compiled.slow_turns[last.slowness - 1] if last.slowness else nullcontext():
            started = time.thread_time()
            parsers = [
                parser.deep_copy() if shared else parser
                for parser, allowed in last.parsers
                if allowed[token // 32] >> token % 32 & 1
            ]
            for parser in parsers:
                if last.slowness:
                    _consume_beside_python(parser, token)
                else:
                    parser.consume_token(token)
            mask = _mask_of(parsers)
            return mask._replace(slowness=bisect(_SLOW_MASK_SECONDS, time.thread_time() - started))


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

    first = queue.submit(sum(map(len, grammar)), lambda: _mask_of([*map(compile_one, grammar)]))
    return _Compiled(first, ThreadPoolExecutor(1, "grammar-masks"), slow_turns)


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


def _consume_beside_python(parser: "LLMatcher", token: int) -> None:
    """Consumes a token without the interpreter's lock, which llguidance frees only for a batch."""
    from llguidance import LLExecutor, LLMatcher, LLTokenizer

    filler = LLMatcher(LLTokenizer("byte", slices=[]), 'start: "a"')
    LLExecutor(1).consume_token_par([(parser, token), (filler, ord("a"))])
