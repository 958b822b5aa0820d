"""From a line's text or messages to its prompt."""

import re
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from halfbyte.errors import RequestError, SettingError
from halfbyte.frontend.frontend import Frontend
from halfbyte.frontend.request import Prompt
from halfbyte.images.parts import has_images, is_image, parse_image
from halfbyte.text.chat.conversation import Conversation, EncodedPrompt
from halfbyte.text.chat.guard import Guard
from halfbyte.text.tokenizers.base import SPACE_MARK
from halfbyte.text.tokenizers.opennmt import OpenNmtTokenizer

_END = "</s>"
_IMAGE_TAG = "<image>"


@dataclass(frozen=True)
class Prompting:
    chat: bool = False  # a text is a message from the user
    system: str | None = None
    final_answer: Literal["replace", "continue"] | None = None  # for chats that end with one
    prefix: str = ""  # joined to each text with a space, and so is `suffix`
    suffix: str = ""
    opennmt: bool = False  # texts are tokenized, and answers begin, as in translate.py


class PromptBuilder:
    """Adds what `Prompting` asks for to each line's text or messages."""

    def __init__(self, frontend: Frontend, prompting: Prompting) -> None:
        if prompting.chat and not frontend.chat.available:
            raise SettingError(
                "--chat needs a chat template, and this model has none that can be used. Give "
                "--chat-template, or write the prompts in the model's format and drop --chat."
            )
        self._frontend = frontend
        self.prompting = prompting
        # Other models' control tokens have to be spelled out, so their tokenizers keep their ways.
        as_theirs = prompting.opennmt and isinstance(frontend.tokenizer, OpenNmtTokenizer)
        self._guard = Guard(frontend.tokenizer.added) if as_theirs else None

    def text(self, text: str) -> Prompt:
        if self.prompting.chat:
            return self.messages([self.user_message(text)])
        if self.prompting.system is not None:
            raise RequestError("--system needs the chat template; add --chat.")
        if self.prompting.opennmt and text.startswith(SPACE_MARK):
            raise RequestError("The line is already split into pieces; give it as plain text.")
        text = self._with_affixes(text)
        if self._guard:
            return EncodedPrompt(self._opennmt_ids(text, self._guard), starts_text=True)
        return text

    def user_message(self, text: str) -> dict[str, Any]:
        return {"role": "user", "content": self._with_affixes(text)}

    def messages(self, messages: list[Any]) -> Conversation:
        system = self.prompting.system
        has_own = any(isinstance(m, dict) and m.get("role") == "system" for m in messages)
        if system is not None and not has_own:
            messages = [{"role": "system", "content": system}, *messages]
        return Conversation(messages)

    def _with_affixes(self, text: str) -> str:
        return " ".join(filter(None, (self.prompting.prefix, text, self.prompting.suffix)))

    def _opennmt_ids(self, text: str, guard: Guard) -> list[int]:
        """Tokenizes as OpenNMT-py does: only </s> is a token, and it separates whole texts."""
        encode = partial(self._frontend.encode, add_special_tokens=False)
        ids = self._frontend.encode("").token_ids  # the start token, if the checkpoint has one
        for index, stretch in enumerate(text.split(_END)):
            if index:
                ids += encode(_END).token_ids
            ids += encode(guard.text(stretch)).token_ids
        return ids


def without_gold(chat: Conversation, final_answer: str | None) -> Conversation:
    """Removes or opens an answer at a chat's end, which in a held-out set is the expected one."""
    messages = list(chat.messages)
    if not _ends_with_answer(messages):
        return chat
    if final_answer is None:
        raise RequestError(
            "The messages end with the assistant's, which the model would read as part of its "
            "prompt. Give --final-answer replace to answer in its place, or --final-answer "
            "continue to go on from it."
        )
    if final_answer == "continue":
        return replace(chat, continue_final_message=True)
    while _ends_with_answer(messages):
        messages.pop()
    return replace(chat, messages=messages)


def _ends_with_answer(messages: list[Any]) -> bool:
    match messages:
        case [*_, {"role": "assistant"} as last]:
            return any(map(last.get, ("content", "tool_calls", "function_call")))
    return False


def with_images(messages: list[Any], images: list[Any], field: str) -> list[Any]:
    """Returns the messages with the images of a line's `field` in their places.

    A place is an image part with no source, as in TRL's data, or an <image> in the text, as in
    LLaVA's. If there is none, the images go before the text of the user's only message.
    """
    asked = [m for m in messages if isinstance(m, dict) and m.get("role") == "user"]
    contents = {id(message): _parts(message.get("content")) for message in asked}
    places = [part for parts in contents.values() for part in parts if _is_place(part)]
    if not places and len(asked) == 1 and not has_images(asked):
        places = [{"type": "image"} for _ in images]
        contents[id(asked[0])][:0] = places
    if len(places) != len(images):
        raise RequestError(
            f'"{field}" has {len(images)} images, and the messages have {len(places)} places for '
            f'them; mark each with a part {{"type": "image"}}, or give --ignore-fields {field}.'
        )
    for place, image in zip(places, images, strict=True):
        source = image.get("url") or image.get("path") if isinstance(image, dict) else image
        place.clear()
        place.update(type="image", image=source)
    return [m | {"content": contents[id(m)]} if id(m) in contents else m for m in messages]


def _parts(content: Any) -> list[Any]:
    """Returns a copy of a message's content as a list of parts."""
    if not isinstance(content, str):
        parts = content if isinstance(content, list) else [content]
        return [dict(part) if isinstance(part, dict) else part for part in parts]
    return [
        {"type": "image"} if piece == _IMAGE_TAG else {"type": "text", "text": piece}
        for piece in filter(None, re.split(f"({_IMAGE_TAG})", content))
    ]


def _is_place(part: Any) -> bool:
    return is_image(part) and parse_image(part, "").source is None
