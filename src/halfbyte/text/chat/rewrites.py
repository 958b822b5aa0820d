"""Says a conversation in the only terms that some templates know: user and assistant, in turn."""

import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, groupby

from halfbyte.text.chat.guard import Guard
from halfbyte.text.chat.messages import Message, join_texts
from halfbyte.text.tools.definitions import Tool
from halfbyte.text.tools.syntax import ToolSyntax


def system_as_user(messages: Sequence[Message]) -> list[Message]:
    return merge_neighbours(
        [replace(m, role="user") if m.role == "system" else m for m in messages]
    )


def merge_neighbours(messages: Sequence[Message]) -> list[Message]:
    """Joins messages in a row that have one role. Tool results stay apart."""
    merged = []
    for role, group in groupby(messages, lambda message: message.role):
        run = list(group)
        if role == "tool":
            merged += run
        else:
            parts = [part for m in run for part in join_texts(m.parts, "\n") if part]
            calls = tuple(chain.from_iterable(message.calls for message in run))
            merged.append(replace(run[0], parts=join_texts(parts, "\n\n"), calls=calls))
    return merged


def tool_images_as_user(messages: Sequence[Message]) -> list[Message]:
    """Moves the images in tools' results into a user's message that follows those results."""
    moved = []
    for is_result, group in groupby(messages, lambda message: message.role == "tool"):
        run = list(group)
        showing = [message for message in run if is_result and message.images]
        if showing:
            images = tuple(image for message in showing for image in message.images)
            run = [replace(m, parts=(m.text,)) if m.images else m for m in run]
            run.append(Message(showing[0].index, "user", images))
        moved += run
    return moved


def tools_as_text(
    messages: Sequence[Message], tools: Sequence[Tool], syntax: ToolSyntax, guard: Guard
) -> list[Message]:
    """Describes tools in the system prompt, and writes earlier calls and results as plain turns.

    The messages' text is guarded already, so that the syntax's own markers stay tokens.
    """
    plain = []
    for message in messages:
        if message.calls:
            calls = [(guard.text(c.name), guard.data(c.parsed_arguments)) for c in message.calls]
            parts = (*filter(None, message.parts), syntax.spell(calls))
            message = replace(message, parts=parts, calls=())
        elif message.role == "tool":
            parts = (f"Tool result: {message.text}",)
            message = replace(message, role="user", parts=parts, call_id=None)
        plain.append(message)
    if tools:
        functions = (guard.data(tool.definition["function"]) for tool in tools)
        listing = "\n".join(json.dumps(function, ensure_ascii=False) for function in functions)
        example = syntax.spell([("NAME", {"KEY": "VALUE"})])
        offer = f"You can call these tools:\n{listing}\nTo call one, answer only with:\n{example}"
        plain.insert(int(plain[0].role == "system"), Message(0, "system", (offer,)))
    return merge_neighbours(plain)
