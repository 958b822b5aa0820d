"""Structured output: which tokens keep the text within a grammar. llguidance does the parsing."""

import functools
import json
import os
import subprocess
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from halfbyte.engine import grammar_check
from halfbyte.engine.grammar_check import Kind, new_matcher, with_room
from halfbyte.errors import EngineError, RequestError
from halfbyte.json_schemas import require_finite

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_LONGEST_REASON = 300
_LONGEST_GRAMMAR = 1_000_000
_HARMLESS_CHOICE = 10_000  # characters; so few literals can be neither wrong nor slow
_REMEMBERED_GRAMMARS = 64  # clients send the same few again and again
_REMEMBERED_MATCHERS = 8


def from_json_schema(schema: Mapping[str, Any]) -> str:
    require_finite(schema, "json_schema")
    # A schema's own "x-guidance" could tell the compiler to skip what it can't enforce.
    source = json.dumps({key: schema[key] for key in schema if key != "x-guidance"})
    return _checked("json_schema", "json_schema", source)


def from_regex(regex: str) -> str:
    return _checked("regex", "regex", regex)


def from_choice(choices: tuple[str, ...]) -> str:
    literals = " | ".join(map(json.dumps, choices))
    source = f"start: CHOICE\nCHOICE: {literals}"
    return source if len(source) <= _HARMLESS_CHOICE else _checked("choice", "lark_or_gbnf", source)


def from_lark_or_gbnf(grammar: str, field: str = "grammar") -> str:
    return _checked(field, "lark_or_gbnf", grammar)


class Matcher:
    """One output's place in its grammar."""

    def __init__(self, matcher: "LLMatcher") -> None:
        self._matcher = matcher

    @property
    def complete(self) -> bool:
        """Says whether nothing but an end token may follow."""
        return self._matcher.is_stopped()

    def copy(self) -> "Matcher":
        return Matcher(self._matcher.deep_copy())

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
        self._compile = functools.lru_cache(_REMEMBERED_MATCHERS)(
            functools.partial(_compile, functools.cache(tokenizer))
        )
        self._thread, self._process = ThreadPoolExecutor(1), os.getpid()

    def submit(self, grammar: str) -> Future[Matcher]:
        """Starts compiling. Requests with one grammar share the matcher, so each must copy it."""
        if self._process != os.getpid():  # a fork leaves threads behind
            self._thread, self._process = ThreadPoolExecutor(1), os.getpid()
        return self._thread.submit(self._compile, grammar)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)


def _compile(tokenizer: Callable[[], "LLTokenizer"], grammar: str) -> Matcher:
    vocabulary = tokenizer()
    matcher = Matcher(with_room(grammar, lambda: new_matcher(vocabulary, grammar)))
    matcher.allowed()  # the first mask is the slowest, and shows any error
    return matcher


@functools.lru_cache(_REMEMBERED_GRAMMARS)
def _checked(field: str, kind: Kind, source: str) -> str:
    """Returns a grammar in llguidance's format, unless it is wrong or too costly to compile."""
    if len(source) > _LONGEST_GRAMMAR:
        raise _refusal(field, f"it is over {_LONGEST_GRAMMAR:,} characters long")
    ended = subprocess.run(
        # -P: the working directory may be a checkpoint, and none of it is imported.
        [sys.executable, "-P", "-m", grammar_check.__name__],
        input=json.dumps([kind, source]).encode(),
        capture_output=True,
        check=False,
        process_group=0,  # Ctrl-C is for the caller
    )
    if ended.returncode < 0:
        raise _refusal(field, "it is too complex to compile")
    if ended.returncode:
        cause = ended.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise EngineError(f"The grammar could not be checked: {cause}")
    grammar, fault = json.loads(ended.stdout)
    if fault:
        raise _refusal(field, fault)
    return str(grammar)


def _refusal(subject: str, reason: str) -> RequestError:
    reason = " ".join(reason.replace("<non-verbose/>", "").split())[:_LONGEST_REASON].rstrip(".")
    return RequestError(f"{subject} cannot be enforced: {reason}. Correct or simplify it.")
