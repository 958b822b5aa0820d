"""A program that turns a schema or grammar into llguidance's format, or says what is wrong with it.

A few kilobytes of patterns can keep llguidance busy for minutes, and only a process can be stopped.
It receives (kind, source), acknowledges that with None, and then sends (grammar, fault). A grammar
that overruns ends the process. It must start again quickly: import little.
"""

import functools
import os
import signal
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Literal, TypeVar

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

T = TypeVar("T")
Kind = Literal["json_schema", "regex", "lark_or_gbnf"]

_PROCESSOR_SECONDS = 1.25  # ordinary grammars take milliseconds
# With unbounded whitespace allowed, a model can fill its whole answer with it.
_JSON_WHITESPACE = r"[ \t]{1,2}|\n[ \t]{0,40}"
_STACK_BYTES_PER_CHARACTER = 2048
_stack_size_lock = functools.cache(lambda _pid: threading.Lock())  # a fork may inherit one locked


def new_matcher(tokenizer: "LLTokenizer", grammar: str) -> "LLMatcher":
    from llguidance import LLMatcher, LLParserLimits

    return LLMatcher(tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))


def with_room(grammar: str, work: Callable[[], T]) -> T:
    """Runs `work` in a thread whose stack is larger for a longer grammar.

    llguidance recurses along chains of rules or of "$ref", and a few thousand links would overflow
    an ordinary stack, killing the process. Pages that aren't touched cost nothing.
    """
    megabytes = 8 + len(grammar) * _STACK_BYTES_PER_CHARACTER // 2**20
    with ThreadPoolExecutor(1) as thread:
        with _stack_size_lock(os.getpid()):
            usual = threading.stack_size(megabytes * 2**20)
            try:
                future = thread.submit(work)
            finally:
                threading.stack_size(usual)
        return future.result()


def _convert(kind: Kind, source: str) -> str:
    from llguidance import LLMatcher

    if kind == "json_schema":
        return LLMatcher.grammar_from_json_schema(
            source, defaults={"whitespace_pattern": _JSON_WHITESPACE}
        )
    if kind == "regex":
        return LLMatcher.grammar_from_regex(source)
    from llguidance.gbnf_to_lark import any_to_lark

    return LLMatcher.grammar_from_lark(any_to_lark(source))


def _find_fault(grammar: str) -> str | None:
    """Says what is wrong with the grammar whatever the tokenizer, if anything is."""
    from llguidance import LLMatcher, LLTokenizer

    matcher = new_matcher(LLTokenizer("byte"), grammar)
    if matcher.is_error():  # perhaps only because it names tokens of the real vocabulary
        failed, messages = LLMatcher.validate_grammar_with_warnings(grammar)
        return messages[0] if failed else None
    matcher.compute_bitmask()
    return "no text can satisfy it" if matcher.get_error().startswith("NoExtension") else None


def _check(kind: Kind, source: str) -> tuple[str, str | None]:
    try:
        grammar = _convert(kind, source)
    except Exception as error:  # the GBNF converter raises plain Exceptions
        return "", str(error) or type(error).__name__
    return grammar, with_room(grammar, lambda: _find_fault(grammar))


def main() -> None:
    # Before the clock starts, and a failure here is not the grammar's.
    import llguidance.gbnf_to_lark  # noqa: F401

    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # ends the process, even inside native code
    with Connection(int(sys.argv[1])) as parent, suppress(EOFError, ConnectionError):
        while True:
            kind, source = parent.recv()
            parent.send(None)
            signal.setitimer(signal.ITIMER_PROF, _PROCESSOR_SECONDS)
            verdict = _check(kind, source)
            signal.setitimer(signal.ITIMER_PROF, 0)
            parent.send(verdict)
