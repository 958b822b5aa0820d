"""Refuses a far too long prompt early, since encoding all of it would take seconds."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain

from halfbyte.errors import ContextLengthError
from halfbyte.text.chat.conversation import Conversation
from halfbyte.text.infill import Infill
from halfbyte.text.tokenizers.base import Tokenizer

_HUGE_CHARACTERS = 500_000
_SLICE_CHARACTERS = 50_000
_TOKENS_ADDED_BY_A_CUT = 32


def refuse_if_huge(prompt: str | Conversation | Infill, tokenizer: Tokenizer, context: int) -> None:
    """Raises `ContextLengthError` as soon as the start of a huge prompt has filled the context."""
    text = "".join(_texts(prompt))
    if len(text) <= _HUGE_CHARACTERS:
        return
    count = 0
    for start in range(0, len(text), _SLICE_CHARACTERS):
        ids = tokenizer.encode(text[start : start + _SLICE_CHARACTERS])
        count += len(ids) - _TOKENS_ADDED_BY_A_CUT
        if count > context:
            raise ContextLengthError(f"at least {count}", context)


def _texts(prompt: str | Conversation | Infill) -> Iterator[str]:
    """Yields a prompt's texts. Its messages have not been checked yet, and may be anything."""
    if isinstance(prompt, str):
        yield prompt
        return
    if isinstance(prompt, Infill):
        yield from chain((prompt.prefix, prompt.suffix), *prompt.files)
        return
    messages: object = prompt.messages
    for message in messages if isinstance(messages, Sequence) else ():
        content = message.get("content") if isinstance(message, Mapping) else None
        for part in content if isinstance(content, list) else [content]:
            if isinstance(text := part.get("text") if isinstance(part, Mapping) else part, str):
                yield text
        calls = message.get("tool_calls") if isinstance(message, Mapping) else None
        for call in calls if isinstance(calls, list) else ():
            match call:
                case {"function": {"arguments": arguments}}:
                    yield from _briefest_json(arguments)


def _briefest_json(arguments: object) -> Iterator[str]:
    """Yields a call's arguments without the spaces and escapes that a template may drop."""
    with suppress(TypeError, ValueError, RecursionError):  # the chat format names the fault
        parsed = json.loads(arguments) if isinstance(arguments, str) else arguments
        yield json.dumps(parsed, ensure_ascii=False, separators=(",", ":"))
