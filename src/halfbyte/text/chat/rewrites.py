"""Other ways to say a conversation, for chat formats that refuse it or leave part of it out."""

import json
import re
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from itertools import chain, groupby

from halfbyte.text.chat.messages import Message, join_texts
from halfbyte.text.chat.tool_rewrites import Definition
from halfbyte.text.harmony import PREAMBLE
from halfbyte.text.tools.syntax import ToolSyntax

_ASIDE = "71530948"  # digits, which no filter changes
_LONGEST_HEAD = 100  # characters from the start of a call to its name


def system_as_user(messages: Sequence[Message], *, in_last_turn: bool = False) -> list[Message]:
    """Gives system text to the user: where it stands, or at the start of the user's last turn."""
    moved = list(messages)
    turns = [n for n, message in enumerate(moved) if message.role == "user"]
    if in_last_turn and turns and moved[0].role == "system":
        moved.insert(turns[-1] - 1, moved.pop(0))
    return merge_neighbours([replace(m, role="user") if m.role == "system" else m for m in moved])


def later_systems_as_user(messages: Sequence[Message]) -> list[Message]:
    """Gives the user any system text that comes after the conversation has begun."""
    begun = next((n for n, m in enumerate(messages) if m.role != "system"), len(messages))
    later = (replace(m, role="user") if m.role == "system" else m for m in messages[begun:])
    return [*messages[:begun], *later]


def without_empty_answers(messages: Sequence[Message]) -> list[Message]:
    return [message for message in messages if not message.is_empty_answer] or list(messages)


def with_empty_thoughts(messages: Sequence[Message]) -> list[Message]:
    return [
        replace(m, reasoning=m.reasoning or "") if m.role == "assistant" else m for m in messages
    ]


def user_first(messages: Sequence[Message]) -> list[Message]:
    """Puts an empty message from the user before a greeting that opens the conversation."""
    begun = next((n for n, message in enumerate(messages) if message.role != "system"), 0)
    if messages[begun].role != "assistant":
        return list(messages)
    return [*messages[:begun], Message(messages[begun].index, "user", ("",)), *messages[begun:]]


def named_results(messages: Sequence[Message]) -> list[Message]:
    """Gives each tool's result the name of the function that it answers."""
    names: dict[str | None, str] = {}
    named = []
    for message in messages:
        names |= {call.id: call.name for call in message.calls}
        if message.role == "tool" and not message.name:
            message = replace(message, name=names.get(message.call_id))
        named.append(message)
    return named


def merge_neighbours(
    messages: Sequence[Message], roles: Container[str] = ("system", "user", "assistant")
) -> list[Message]:
    """Joins messages in a row that have one role. Tool results stay apart."""
    merged = []
    for role, group in groupby(messages, lambda message: message.role):
        run = list(group)
        if role not in roles:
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


def text_set_aside(messages: Sequence[Message]) -> tuple[list[Message], dict[str, str]]:
    """Takes out the text beside calls. Returns it by the number that is put in the call's name."""
    kept, aside = [], dict[str, str]()
    for message in messages:
        if message.calls and message.text.strip():
            number = f"{_ASIDE}{len(aside):08}"
            aside[number] = message.text
            first, *rest = message.calls
            calls = (replace(first, name=number + first.name), *rest)
            message = replace(message, parts=(), calls=calls)
        kept.append(message)
    return kept, aside


def with_text_put_back(rendered: str, aside: Mapping[str, str], syntax: ToolSyntax) -> str:
    """Puts text that was set aside before the marker that opens its call, as a model writes it."""
    waiting, frame = dict(aside), PREAMBLE if syntax is ToolSyntax.HARMONY else "{}"
    parts = re.split(rf"({_ASIDE}\d{{8}})", rendered)
    for index in range(1, len(parts), 2):
        number, before = parts[index], parts[index - 1]
        at = before.rfind(syntax.opening, -_LONGEST_HEAD)
        if number in waiting and at >= 0:
            parts[index - 1] = before[:at] + frame.format(waiting.pop(number)) + before[at:]
        if number in aside:  # a result may repeat its call's name
            parts[index] = ""
    return "".join(parts)


def one_call_a_turn(messages: Sequence[Message]) -> list[Message]:
    """Gives each of a message's calls a turn of its own, which its result follows."""
    turns, rest = [], list(reversed(messages))
    while rest:
        message, results = rest.pop(), []
        while message.calls and rest and rest[-1].role == "tool":
            results.append(rest.pop())
        if len(message.calls) < 2 or len(results) != len(message.calls):
            turns += [message, *results]
            continue
        order = {call.id: index for index, call in enumerate(message.calls)}
        if all(result.call_id in order for result in results):
            results.sort(key=lambda result: order[result.call_id])
        for call, result in zip(message.calls, results, strict=True):
            turns += [replace(message, calls=(call,)), result]
            message = replace(message, parts=(), reasoning=None)
    return turns


def calls_as_text(messages: Sequence[Message], syntax: ToolSyntax) -> list[Message]:
    """Writes earlier calls into their messages' text, as the model would have written them."""
    plain = []
    for message in messages:
        if message.calls:
            spelled = syntax.spell([(call.name, call.arguments) for call in message.calls])
            parts = join_texts([*filter(None, message.parts), spelled], "\n")
            message = replace(message, parts=parts, calls=())
        plain.append(message)
    return plain


def results_as_text(messages: Sequence[Message]) -> list[Message]:
    return [
        Message(m.index, "user", (f"Tool result: {m.text}",)) if m.role == "tool" else m
        for m in messages
    ]


def tools_as_text(
    messages: Sequence[Message], tools: Sequence[Definition], syntax: ToolSyntax
) -> list[Message]:
    """Describes tools at the end of the system prompt."""
    if not tools:
        return list(messages)
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = syntax.spell([("NAME", {"KEY": "VALUE"})])
    offer = f"You can call these tools:\n{listing}\nTo call one, answer only with:\n{example}"
    own = int(messages[0].role == "system")
    return [*merge_neighbours([*messages[:own], Message(0, "system", (offer,))]), *messages[own:]]
