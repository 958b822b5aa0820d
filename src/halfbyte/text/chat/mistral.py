"""Mistral's chat formats, encoded by mistral-common.

It encodes each message's text apart from the control tokens, so content can't forge one. It is
imported on first use, which takes about a second. It would fetch any URL and open any file that it
is shown, so it never sees an image: a blank one stands in, for which it writes a single token.
"""

import tempfile
import threading
from base64 import b64encode
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from halfbyte.errors import RequestError, SettingError
from halfbyte.text.chat import rewrites
from halfbyte.text.chat.format import ChatFormat, ChatOptions, ParsedChat, Rendered
from halfbyte.text.chat.messages import Message, broken_rule, refusal, with_mistral_ids
from halfbyte.text.files import read_bytes, reading
from halfbyte.text.reasoning import Start, check_effort, nearest_efforts
from halfbyte.text.tokenizers.base import Tokenizer
from halfbyte.text.tokenizers.loading import sentence_piece_version
from halfbyte.text.tokenizers.slices import in_slices
from halfbyte.text.tokenizers.tekken import TekkenTokenizer
from halfbyte.text.tools.syntax import TOOL_CALLS, ToolSyntax

_THINK = "[THINK]"
_SHARED_VERSIONS = (3, 7, 11, 13)  # these need nothing from tekken.json but its tokens


class MistralFormat(ChatFormat):
    def __init__(self, tokenizer: Tokenizer, options: ChatOptions, path: Path) -> None:
        super().__init__(tokenizer, options, None)
        try:
            self._default_effort = _effort_in(options.template_kwargs)
        except RequestError as error:
            raise SettingError(f"--default-chat-template-kwargs: {error}") from None
        self._path = path
        if isinstance(tokenizer, TekkenTokenizer):
            self._version = tokenizer.version
        else:
            self._version = sentence_piece_version(path.name)
        self._syntax = ToolSyntax.MISTRAL_ARGS if self._version >= 11 else ToolSyntax.MISTRAL_LIST
        # It is read now, since the file may be gone or changed by the first conversation.
        shared = isinstance(tokenizer, TekkenTokenizer) and self._version in _SHARED_VERSIONS
        self._file = b"" if shared else read_bytes(path)
        self._lock = threading.Lock()
        self._loaded: Any = None

    def _describe(self) -> str:
        return f"Mistral v{self._version} (mistral-common); {self._syntax.title} tool calls"

    def warm_up(self) -> None:
        if self._loaded is not None:
            return
        with self._lock, reading(self._path, "Mistral tokenizer"):
            if self._loaded is None:
                loaded = _open(self._path.name, self._file, self.tokenizer)
                _bound_memory(loaded.instruct_tokenizer.tokenizer)
                self._loaded, self._file = loaded, b""

    def _encode(self, chat: ParsedChat) -> Rendered:
        tool_choice = chat.tool_choice
        effort = _effort_in(chat.template_kwargs) or chat.effort or self._default_effort
        if tool_choice.offered and self._version == 1:  # mistral-common would drop them in silence
            raise RequestError("Version 1 of Mistral's chat format has no tools. Leave them out.")
        last = chat.messages[-1]
        if chat.continues and last.role != "assistant":
            raise RequestError(
                f"continue_final_message is set, but messages[{last.index}] is not the assistant's."
            )
        if chat.wants_answer and last.role == "assistant" and len(chat.messages) > 1:
            raise RequestError(
                f"The model's chat format refuses messages[{last.index}] ({last.role}): the last "
                "message must be the user's or a tool's, unless continue_final_message is set."
            )
        self.warm_up()
        from mistral_common.protocol.instruct.request import ChatCompletionRequest

        tools = [{"type": "function", **tool.definition} for tool in tool_choice.offered] or None

        if chat.images:  # the same for every request, so threads may race
            self._loaded.instruct_tokenizer.image_encoder = _marking_with(chat.images.mark_id)

        def encode(turns: Sequence[Message], continued: bool = False) -> list[int]:
            request = ChatCompletionRequest.from_openai(
                [self._as_data(turn) for turn in turns],
                tools,
                continue_final_message=continued,
                reasoning_effort=self._known_effort(effort),
            )
            for message, turn in zip(request.messages, turns, strict=True):
                if turn.images:
                    message.content = _chunks(turn)
            return list(self._loaded.encode_chat_completion(request).tokens)

        messages = self._fitted(chat.messages)
        if tools and all(message.role == "system" for message in messages):
            messages = rewrites.system_as_user(messages)  # tools stand before a user's message
        continues = chat.continues and messages[-1].role == "assistant"  # unless it was empty
        try:
            ids = encode(messages, continues)
        except Exception as error:  # it refuses by assertions and pydantic's errors as well
            try:
                encode([Message(0, "user", ("Hello",))])
            except Exception as fault:
                rule = broken_rule(fault)
                raise RequestError(f"The model's chat format refuses tools: {rule}") from error
            raise refusal(messages, error, encode) from error
        start = Start.REFUSED if effort == "none" else Start.AFTER if continues else Start.BEFORE
        return Rendered(self._with_text_before_calls(ids, messages), self._syntax, start)

    def _known_effort(self, effort: str | None) -> str | None:
        """Returns the nearest of the efforts that the format can state, which few versions do."""
        settings = self._loaded.instruct_tokenizer.tokenizer.model_settings_builder
        if not (effort and settings and settings.reasoning_effort):
            return None
        known = settings.reasoning_effort.values
        return next((other for other in nearest_efforts(effort) if other in known), None)

    def _fitted(self, given: Sequence[Message]) -> list[Message]:
        """Rewrites what mistral-common would refuse or leave out."""
        messages = [m for m in given if not m.is_empty_answer or self._reasoning(m)] or list(given)
        answered = next((n for n, m in enumerate(messages) if m.role == "assistant"), len(messages))
        if any(message.role == "system" for message in messages[answered:]) or (
            messages[-1].role == "system" and len(messages) > 1
        ):
            messages = rewrites.later_systems_as_user(messages)
        # Nothing may come between calls and their results, but agents send each call on its own.
        interrupted = any(a.calls and b.role == "assistant" for a, b in pairwise(messages))
        if self._version < 7 or interrupted:
            messages = rewrites.merge_neighbours(messages, ("assistant",))
        if self._version <= 2:  # 2 has calls and results only in the last turn, and one at a time
            turn = max((n for n, m in enumerate(messages) if m.role == "user"), default=0)
            if self._version == 1 or any(len(m.calls) > 1 for m in messages[turn:]):
                turn = len(messages)
            earlier = rewrites.calls_as_text(messages[:turn], ToolSyntax.JSON)
            messages[:turn] = rewrites.results_as_text(earlier)
        return rewrites.named_results(with_mistral_ids(messages))

    def _with_text_before_calls(self, ids: list[int], messages: Sequence[Message]) -> list[int]:
        """Puts the text beside calls where a model writes it. Before version 7 it has no place."""
        texts = [message.text for message in messages if message.calls]
        if self._version >= 7 or not any(texts):
            return ids
        encode, opening = self._loaded.instruct_tokenizer.tokenizer.encode, self._ids([TOOL_CALLS])
        whole: list[int] = []
        for token in ids:
            if token in opening.values():
                whole += encode(texts.pop(0), bos=False, eos=False)
            whole.append(token)
        return whole

    def _reasoning(self, message: Message) -> str | None:
        has_place = self._version >= 13 and _THINK in self.tokenizer.added
        return message.reasoning if has_place and message.role == "assistant" else None

    def _as_data(self, message: Message) -> dict[str, Any]:
        data: dict[str, Any] = {"role": message.role, "content": message.text}
        if len(message.parts) > 1 and not message.images:
            data["content"] = [{"type": "text", "text": part} for part in message.parts]
        if message.role == "system" and self._version == 13 and _THINK in self.tokenizer.added:
            data["content"] = _with_thoughts(message.text) or data["content"]
        if message.role == "tool":
            data |= {"tool_call_id": message.call_id, "name": message.name}
        if reasoning := self._reasoning(message):
            data["reasoning_content"] = reasoning
        if message.calls:
            data["tool_calls"] = [
                {
                    "id": c.id,
                    "type": "function",
                    "function": {"name": c.name, "arguments": c.arguments_text},
                }
                for c in message.calls
            ]
            if self._version < 7 or not message.text:
                data["content"] = None
        return data


def _effort_in(template_kwargs: Mapping[str, Any]) -> str | None:
    """Returns the reasoning effort that template variables ask for, and refuses any others."""
    if unknown := sorted(template_kwargs.keys() - {"enable_thinking", "reasoning_effort"}):
        raise RequestError(
            "This model uses Mistral's chat format, which is not a template, so "
            f"chat_template_kwargs can't set {unknown[0]!r}. Leave it out."
        )
    check_effort(effort := template_kwargs.get("reasoning_effort"))
    thinks = template_kwargs.get("enable_thinking")
    return effort or (None if thinks is None else "high" if thinks else "none")


def _with_thoughts(text: str) -> list[dict[str, str]] | None:
    """Returns a system prompt in parts, if it shows the model a thought in its markers."""
    before, _, rest = text.partition(_THINK)
    thought, closed, after = rest.partition("[/THINK]")
    parts = ("text", before), ("thinking", thought), ("text", after)
    return [{"type": kind, kind: part} for kind, part in parts if part] if closed else None


def _chunks(message: Message) -> list[Any]:
    from mistral_common.protocol.instruct.chunk import ImageChunk, TextChunk
    from PIL import Image

    blank = ImageChunk(image=Image.new("1", (1, 1)))
    return [TextChunk(text=part) if isinstance(part, str) else blank for part in message.parts]


def _marking_with(image_id: int) -> Callable[[object], object]:
    from mistral_common.tokens.tokenizers.image import ImageEncoding

    return lambda _: ImageEncoding(tokens=[image_id], image=np.empty(0))


def _bound_memory(theirs: Any) -> None:
    """Makes mistral-common encode a long message in slices, and not decode each prompt again."""
    whole = partial(theirs.encode, bos=False, eos=False)

    def encode(s: str, bos: bool, eos: bool) -> list[int]:
        return [theirs.bos_id] * bos + in_slices(whole, s) + [theirs.eos_id] * eos

    theirs.encode, theirs.decode = encode, lambda *_, **__: ""


def _open(name: str, file: bytes, tokenizer: Tokenizer) -> Any:
    """Returns mistral-common's tokenizer for a file's bytes, or if there are none for ours."""
    from mistral_common.protocol.instruct.normalize import get_normalizer
    from mistral_common.protocol.instruct.validator import ValidationMode, get_validator
    from mistral_common.tokens.tokenizers import instruct
    from mistral_common.tokens.tokenizers.base import TokenizerVersion
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer

    mode = ValidationMode.agnostic  # we check the last message's role ourselves
    if file or not isinstance(tokenizer, TekkenTokenizer):
        with tempfile.TemporaryDirectory() as folder:  # it reads only files, and needs their names
            (path := Path(folder, name)).write_bytes(file)
            return MistralTokenizer.from_file(path, mode=mode)
    tekken = tokenizer

    class SharedTekkenizer(Tekkenizer):
        """Encodes with our tokenizer, so that the vocabulary is not read and held twice."""

        def encode(self, s: str, bos: bool, eos: bool) -> list[int]:
            return [self.bos_id] * bos + tekken.encode_content(s) + [self.eos_id] * eos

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
