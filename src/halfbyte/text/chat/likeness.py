"""Tells a template that only restates Mistral's format from one that a fine-tune was trained on."""

import json
import re

from jinja2 import TemplateSyntaxError

from halfbyte.text.chat.messages import Message
from halfbyte.text.chat.probing import CALL, QUESTION, RESULT, TOOL, Template

_SYSTEM = Message(0, "system", ("{system}",))
_FIRST, _SECOND = Message(0, "user", ("{first}",)), Message(0, "user", ("{second}",))
_ANSWER = Message(0, "assistant", ("{answer}",))
_WORD = re.compile(r"\w+")
_MISTRALS_WORDS = (
    "s INST SYSTEM_PROMPT AVAILABLE_TOOLS TOOL_CALLS CALL_ID ARGS TOOL_RESULTS TOOL_CONTENT "
    "role user name arguments id call_id content"
)


def renders_as_mistral(source: str, version: int, *, spaced: bool, borrowed: bool) -> bool:
    """Says whether the template gives Mistral's prompt for each conversation that it can render.

    It is compared as text, since importing mistral-common would add a second to every start.
    `spaced` is for SentencePiece, around whose control tokens Mistral's own templates differ.
    One that may be `borrowed` from another version of the format need only add no words.
    """
    try:
        template = Template(source, {"bos_token": "<s>", "eos_token": "</s>"})
    except (TemplateSyntaxError, SyntaxError, RecursionError):
        return True
    if borrowed:
        return not _adds_words(template.probe(QUESTION, add_generation_prompt=True))
    turns = "[INST]{first}[/INST]{answer}</s>[INST]{second}[/INST]"
    if version >= 7:
        with_system = "[SYSTEM_PROMPT]{system}[/SYSTEM_PROMPT]" + turns
    else:
        with_system = turns.replace("{second}", "{system}\n\n{second}")
    expected = {
        (_FIRST,): "[INST]{first}[/INST]",
        (_FIRST, _ANSWER, _SECOND): turns,
        (_SYSTEM, _FIRST, _ANSWER, _SECOND): with_system,
    }
    for messages, prompt in expected.items():
        for switch in ({}, {"enable_thinking": True}):
            text = template.probe(*messages, add_generation_prompt=True, **switch)
            bare = (text.replace(" ", "") if spaced else text).removeprefix("<s>")
            is_whole = all(message.text in text for message in messages)
            if bare != prompt and (is_whole or _adds_words(text)):
                return False

    if _adds_words(template.probe(QUESTION, tools=[TOOL], add_generation_prompt=True)):
        return False
    text = template.probe(QUESTION, CALL, RESULT, tools=[TOOL], add_generation_prompt=True)
    return not (template.shows_tools and _adds_words(text))


def _adds_words(rendered: str) -> bool:
    texts = [message.text for message in (QUESTION, _SYSTEM, _FIRST, _SECOND, _ANSWER)]
    given = json.dumps([TOOL, texts, RESULT.call_id, CALL.calls[0].arguments])
    return not set(_WORD.findall(rendered)) <= set(_WORD.findall(f"{given} {_MISTRALS_WORDS}"))
