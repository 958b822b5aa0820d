"""Structured output: checked grammars in llguidance's format, and ways to combine them.

`salt` is the request's `cache_salt`.
"""

import json
from collections.abc import Mapping
from typing import Any

from halfbyte.engine.grammar_check import check
from halfbyte.engine.grammar_worker import Kind
from halfbyte.engine.messages import Grammar
from halfbyte.errors import RequestError
from halfbyte.json_schemas import require_finite

Marker = int | str
"""A token's id, or a text for which the vocabulary has no token."""

_LONGEST_REASON = 300
_LONGEST_GRAMMAR = 1_000_000
_HARMLESS_CHOICE = 10_000  # characters; so few literals can be neither wrong nor slow


def from_json_schema(schema: Mapping[str, Any], *, salt: str | None = None) -> Grammar:
    require_finite(schema, "json_schema")
    # A schema's own "x-guidance" could tell the compiler to skip what it can't enforce.
    source = json.dumps({key: schema[key] for key in schema if key != "x-guidance"})
    return _checked("json_schema", "json_schema", source, salt)


def from_regex(regex: str, *, salt: str | None = None) -> Grammar:
    return _checked("regex", "regex", regex, salt)


def from_choice(choices: tuple[str, ...], *, salt: str | None = None) -> Grammar:
    literals = " | ".join(map(json.dumps, choices))
    source = f"start: CHOICE\nCHOICE: {literals}"
    if len(source) <= _HARMLESS_CHOICE:
        return (source,)
    return _checked("choice", "lark_or_gbnf", source, salt)


def from_lark_or_gbnf(grammar: str, field: str = "grammar", *, salt: str | None = None) -> Grammar:
    return _checked(field, "lark_or_gbnf", grammar, salt)


def either(first: Grammar, second: Grammar) -> Grammar:
    """Returns a grammar for outputs that follow one of the two.

    They stay apart, because in one grammar a longer lexeme of one would shut the other out.
    """
    return first + second


def after_thought(grammar: Grammar, opening: Marker | None, closing: Marker) -> Grammar:
    """Returns a grammar that lets a thought in free text come first.

    With no `opening`, the prompt has opened the thought. Otherwise the output may begin with one.
    """
    start = "thought GAP?" if opening is None else f"({_terminal(opening)} thought GAP?)?"
    thought = "thought: TEXT?" if isinstance(closing, int) else "thought[lazy]: TEXT?"
    rules = [f"start: {start} @answer", f"{thought} {_terminal(closing)}"]
    return within("\n".join([*rules, "TEXT: /(?s:.+)/", r"GAP: /\n{1,2}/"]), grammar)


def within(outer: str, grammar: Grammar) -> Grammar:
    """Returns the grammar of the Lark `outer`, in which `@answer` stands for `grammar`."""

    def wrapped(answer: str) -> str:
        is_lark = not answer.startswith("{")
        (inner,) = [{"lark_grammar": answer}] if is_lark else json.loads(answer)["grammars"]
        return json.dumps({"grammars": [{"lark_grammar": outer}, inner | {"name": "answer"}]})

    return tuple(map(wrapped, grammar))


def refusal(subject: str, reason: str) -> RequestError:
    reason = " ".join(reason.replace("<non-verbose/>", "").split())[:_LONGEST_REASON].rstrip(".")
    return RequestError(f"{subject} cannot be enforced: {reason}. Correct or simplify it.")


def _terminal(marker: Marker) -> str:
    return f"<[{marker}]>" if isinstance(marker, int) else json.dumps(marker, ensure_ascii=False)


def _checked(field: str, kind: Kind, source: str, salt: str | None) -> Grammar:
    """Returns a source's grammar, unless it is wrong or too costly to compile."""
    if len(source) > _LONGEST_GRAMMAR:
        raise refusal(field, f"it is over {_LONGEST_GRAMMAR:,} characters long")
    grammar, fault = check(kind, source, salt)
    if fault:
        raise refusal(field, fault)
    return (grammar,)
