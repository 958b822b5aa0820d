"""From a line's text or messages to its prompt."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from halfbyte.errors import SettingError
from halfbyte.frontend.frontend import Frontend
from halfbyte.frontend.request import Prompt
from halfbyte.text.chat.conversation import Conversation, EncodedPrompt
from halfbyte.text.chat.guard import Guard
from halfbyte.text.tokenizers.opennmt import OpenNmtTokenizer

_END = "</s>"


@dataclass(frozen=True)
class Prompting:
    chat: bool = False  # a text is a message from the user
    system: str | None = None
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
        self._prompting = prompting
        # Other models' control tokens have to be spelled out, so their tokenizers keep their ways.
        as_theirs = prompting.opennmt and isinstance(frontend.tokenizer, OpenNmtTokenizer)
        self._guard = Guard(frontend.tokenizer.added) if as_theirs else None

    def text(self, text: str) -> Prompt:
        prompting = self._prompting
        text = " ".join(filter(None, (prompting.prefix, text, prompting.suffix)))
        if prompting.chat:
            return self.messages([{"role": "user", "content": text}])
        if self._guard:
            return EncodedPrompt(self._opennmt_ids(text, self._guard), starts_text=True)
        return text

    def messages(self, messages: list[Any]) -> Conversation:
        system = self._prompting.system
        has_own = any(isinstance(m, dict) and m.get("role") == "system" for m in messages)
        if system is not None and not has_own:
            messages = [{"role": "system", "content": system}, *messages]
        return Conversation(messages)

    def _opennmt_ids(self, text: str, guard: Guard) -> list[int]:
        """Tokenizes as OpenNMT-py does: only </s> is a token, and it separates whole texts."""
        encode = partial(self._frontend.encode, add_special_tokens=False)
        ids = self._frontend.encode("").token_ids  # the start token, if the checkpoint has one
        for index, stretch in enumerate(text.split(_END)):
            if index:
                ids += encode(_END).token_ids
            ids += encode(guard.text(stretch)).token_ids
        return ids
