"""Mistral's chat formats, encoded by mistral-common.

It encodes each message's text apart from the control tokens, so content can't forge one. It is
imported on first use, which takes about a second. It would fetch any URL and open any file that it
is shown, so it never sees an image: a blank one stands in, for which it writes a single token.
"""

import threading
from base64 import b64encode
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from halfbyte.errors import RequestError
from halfbyte.text.chat.format import ChatFormat, ParsedChat
from halfbyte.text.chat.messages import Message, broken_rule, refusal, with_mistral_ids
from halfbyte.text.files import reading
from halfbyte.text.tokenizers.base import Tokenizer
from halfbyte.text.tokenizers.loading import sentence_piece_version
from halfbyte.text.tokenizers.tekken import TekkenTokenizer
from halfbyte.text.tools.syntax import ToolSyntax

_THINK = "[THINK]"
_SHARED_VERSIONS = (3, 7, 11, 13)  # these need nothing from tekken.json but its tokens


class MistralFormat(ChatFormat):
    def __init__(self, tokenizer: Tokenizer, path: Path) -> None:
        super().__init__(tokenizer)
        self._path = path
        if isinstance(tokenizer, TekkenTokenizer):
            self._version = tokenizer.version
        else:
            self._version = sentence_piece_version(path.name)
        self._syntax = ToolSyntax.MISTRAL_ARGS if self._version >= 11 else ToolSyntax.MISTRAL_LIST
        self._lock = threading.Lock()
        self._loaded: Any = None

    @property
    def description(self) -> str:
        return f"Mistral v{self._version} (mistral-common); {self._syntax.value} tool calls"

    def warm_up(self) -> None:
        with self._lock, reading(self._path, "Mistral tokenizer"):
            if self._loaded is None:
                self._loaded = _open(self._path, self.tokenizer)

    def _encode(self, chat: ParsedChat) -> tuple[list[int], ToolSyntax]:
        messages, tool_choice = chat.messages, chat.tool_choice
        if chat.template_kwargs:
            raise RequestError(
                "This model uses Mistral's chat format, which is not a template and takes no "
                "chat_template_kwargs. Leave them out."
            )
        if tool_choice.offered and self._version == 1:  # mistral-common would drop them in silence
            raise RequestError("Version 1 of Mistral's chat format has no tools. Leave them out.")
        last = messages[-1]
        if chat.continues and last.role != "assistant":
            raise RequestError(
                f"continue_final_message is set, but messages[{last.index}] is not the assistant's."
            )
        if chat.wants_answer and last.role in ("assistant", "system") and len(messages) > 1:
            raise RequestError(
                f"The model's chat format refuses messages[{last.index}] ({last.role}): the last "
                "message must be the user's or a tool's, unless continue_final_message is set."
            )
        self.warm_up()
        from mistral_common.exceptions import InvalidToolException, InvalidToolSchemaException
        from mistral_common.protocol.instruct.request import ChatCompletionRequest

        tools = [{"type": "function", **tool.definition} for tool in tool_choice.offered] or None

        if chat.image_id is not None:  # the same for every request, so threads may race
            self._loaded.instruct_tokenizer.image_encoder = _marking_with(chat.image_id)

        def encode(turns: Sequence[Message], continued: bool = False) -> list[int]:
            request = ChatCompletionRequest.from_openai(
                [self._as_data(turn) for turn in turns], tools, continue_final_message=continued
            )
            for message, turn in zip(request.messages, turns, strict=True):
                if turn.images:
                    message.content = _chunks(turn)
            return list(self._loaded.encode_chat_completion(request).tokens)

        messages = with_mistral_ids(messages)
        try:
            return encode(messages, chat.continues), self._syntax
        except (InvalidToolException, InvalidToolSchemaException) as error:
            rule = broken_rule(error)
            raise RequestError(f"The model's chat format refuses tools: {rule}") from error
        except Exception as error:  # it refuses by assertions and pydantic's errors as well
            raise refusal(messages, error, encode) from error

    def _as_data(self, message: Message) -> dict[str, Any]:
        data: dict[str, Any] = {"role": message.role, "content": message.text}
        if len(message.parts) > 1 and not message.images:
            data["content"] = [{"type": "text", "text": part} for part in message.parts]
        if message.role == "tool":
            data |= {"tool_call_id": message.call_id, "name": message.name}
        if message.role == "assistant" and self._version >= 13 and _THINK in self.tokenizer.added:
            data["reasoning_content"] = message.reasoning or None
        if message.calls:
            data["tool_calls"] = [
                {
                    "id": c.id,
                    "type": "function",
                    "function": {"name": c.name, "arguments": c.arguments},
                }
                for c in message.calls
            ]
            if self._version < 7 or not message.text:  # older formats have no place for both
                data["content"] = None
        return data


def _chunks(message: Message) -> list[Any]:
    from mistral_common.protocol.instruct.chunk import ImageChunk, TextChunk
    from PIL import Image

    blank = ImageChunk(image=Image.new("1", (1, 1)))
    return [TextChunk(text=part) if isinstance(part, str) else blank for part in message.parts]


def _marking_with(image_id: int) -> Callable[[object], object]:
    from mistral_common.tokens.tokenizers.image import ImageEncoding

    return lambda _: ImageEncoding(tokens=[image_id], image=np.empty(0))


def _open(path: Path, tokenizer: Tokenizer) -> Any:
    from mistral_common.protocol.instruct.normalize import get_normalizer
    from mistral_common.protocol.instruct.validator import ValidationMode, get_validator
    from mistral_common.tokens.tokenizers import instruct
    from mistral_common.tokens.tokenizers.base import SpecialTokenPolicy, TokenizerVersion
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer

    mode = ValidationMode.agnostic  # we check the last message's role ourselves
    if not isinstance(tokenizer, TekkenTokenizer) or tokenizer.version not in _SHARED_VERSIONS:
        return MistralTokenizer.from_file(path, mode=mode)
    tekken = tokenizer

    class SharedTekkenizer(Tekkenizer):
        """Encodes with our tokenizer, so that the vocabulary is not read and held twice."""

        def encode(self, s: str, bos: bool, eos: bool) -> list[int]:
            return [self.bos_id] * bos + tekken.encode_content(s) + [self.eos_id] * eos

        def decode(
            self,
            tokens: list[int],
            special_token_policy: SpecialTokenPolicy = SpecialTokenPolicy.IGNORE,
        ) -> str:
            skip = special_token_policy != SpecialTokenPolicy.KEEP
            return tekken.decode(tokens, skip_special_tokens=skip)

    version = TokenizerVersion(f"v{tekken.version}")
    names = tekken.special_names
    shared = SharedTekkenizer(
        [
            {"rank": byte, "token_bytes": b64encode(bytes([byte])).decode(), "token_str": None}
            for byte in range(256)
        ],
        [{"rank": rank, "token_str": name, "is_control": True} for rank, name in enumerate(names)],
        pattern=".",
        vocab_size=len(names) + 256,
        num_special_tokens=len(names),
        version=version,
    )
    encoder = getattr(instruct, f"InstructTokenizerV{tekken.version}")(shared)
    return MistralTokenizer(encoder, get_validator(version, mode), get_normalizer(version))
