"""Structured output: which tokens keep the text within a grammar. llguidance does the parsing."""

import functools
import json
import os
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from halfbyte.errors import RequestError
from halfbyte.json_schemas import require_finite

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

T = TypeVar("T")

# With unbounded whitespace allowed, a model can fill its whole answer with it.
_JSON_WHITESPACE = r"[ \t]{1,2}|\n[ \t]{0,40}"
_LONGEST_REASON = 300
_LONGEST_GRAMMAR = 1_000_000
_STACK_BYTES_PER_CHARACTER = 2048
_stack_size_lock = threading.Lock()
_remembered = functools.lru_cache(maxsize=8)  # a batch of prompts usually shares one grammar


def from_json_schema(schema: Mapping[str, Any]) -> str:
    require_finite(schema, "json_schema")
    # A schema's own "x-guidance" could tell the compiler to skip what it can't enforce.
    return _from_json(json.dumps({key: schema[key] for key in schema if key != "x-guidance"}))


@_remembered
def _from_json(source: str) -> str:
    from llguidance import LLMatcher

    return _checked(
        "json_schema",
        lambda: LLMatcher.grammar_from_json_schema(
            source, defaults={"whitespace_pattern": _JSON_WHITESPACE}
        ),
    )


@_remembered
def from_regex(regex: str) -> str:
    from llguidance import LLMatcher

    return _checked("regex", lambda: LLMatcher.grammar_from_regex(regex))


@_remembered
def from_choice(choices: tuple[str, ...]) -> str:
    literals = " | ".join(map(json.dumps, choices))
    return _checked("choice", lambda: f"start: CHOICE\nCHOICE: {literals}")


@_remembered
def from_lark_or_gbnf(grammar: str, field: str = "grammar") -> str:
    from llguidance import LLMatcher
    from llguidance.gbnf_to_lark import any_to_lark

    return _checked(field, lambda: LLMatcher.grammar_from_lark(any_to_lark(grammar)))


class Matcher:
    """One output's place in its grammar."""

    def __init__(self, matcher: "LLMatcher") -> None:
        self._matcher = matcher

    @property
    def complete(self) -> bool:
        """Nothing but an end token may follow."""
        return self._matcher.is_stopped()

    def allowed(self) -> NDArray[np.uint32]:
        mask = self._matcher.compute_bitmask()
        self._raise_if_failed()
        return np.frombuffer(bytearray(mask), dtype=np.uint32)

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._raise_if_failed()

    def _raise_if_failed(self) -> None:
        if self._matcher.is_error():
            raise _refusal("The output's schema or grammar", self._matcher.get_error())


class Compiler:
    """Builds matchers on a thread of its own, so that a large grammar stalls no other request."""

    def __init__(self, tokenizer: Callable[[], "LLTokenizer"]) -> None:
        self._tokenizer = functools.cache(tokenizer)
        self._thread, self._process = ThreadPoolExecutor(1), os.getpid()

    def submit(self, grammar: str) -> Future[Matcher]:
        if self._process != os.getpid():  # a fork leaves threads behind
            self._thread, self._process = ThreadPoolExecutor(1), os.getpid()
        return self._thread.submit(self._compile, grammar)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _compile(self, grammar: str) -> Matcher:
        tokenizer = self._tokenizer()
        matcher = Matcher(_with_room(grammar, lambda: _new_matcher(tokenizer, grammar)))
        matcher.allowed()  # the first mask is the slowest, and shows any error
        return matcher


def _new_matcher(tokenizer: "LLTokenizer", grammar: str) -> "LLMatcher":
    from llguidance import LLMatcher, LLParserLimits

    return LLMatcher(tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))


def _checked(field: str, build: Callable[[], str]) -> str:
    """A grammar in llguidance's format, refused now if it is wrong for any tokenizer."""
    try:
        grammar = build()
    except Exception as error:  # the GBNF converter raises plain Exceptions
        raise _refusal(field, str(error)) from None
    if fault := _with_room(grammar, lambda: _find_fault(grammar)):
        raise _refusal(field, fault)
    return grammar


def _find_fault(grammar: str) -> str | None:
    from llguidance import LLMatcher, LLTokenizer

    matcher = _new_matcher(LLTokenizer("byte"), grammar)
    if matcher.is_error():  # perhaps only because it names tokens of the real vocabulary
        failed, messages = LLMatcher.validate_grammar_with_warnings(grammar)
        return messages[0] if failed else None
    matcher.compute_bitmask()
    return "no text can satisfy it" if matcher.get_error().startswith("NoExtension") else None


def _with_room(grammar: str, work: Callable[[], T]) -> T:
    """Runs `work` on a stack in proportion to the grammar.

    llguidance recurses along chains of rules or of "$ref", and a few thousand links would overflow
    an ordinary stack, killing the process. Pages that aren't touched cost nothing.
    """
    if len(grammar) > _LONGEST_GRAMMAR:
        raise _refusal("The schema or grammar", f"it is over {_LONGEST_GRAMMAR:,} characters long")
    megabytes = 8 + len(grammar) * _STACK_BYTES_PER_CHARACTER // 2**20
    with ThreadPoolExecutor(1) as thread:
        with _stack_size_lock:
            usual = threading.stack_size(megabytes * 2**20)
            try:
                future = thread.submit(work)
            finally:
                threading.stack_size(usual)
        return future.result()


def _refusal(subject: str, reason: str) -> RequestError:
    reason = " ".join(reason.replace("<non-verbose/>", "").split())[:_LONGEST_REASON].rstrip(".")
    return RequestError(f"{subject} cannot be enforced: {reason}. Correct or simplify it.")
