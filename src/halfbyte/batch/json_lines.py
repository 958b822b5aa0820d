"""JSON Lines: an object a line, with a prompt or messages, and any settings of its own."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from halfbyte.batch.columns import PromptColumns
from halfbyte.batch.formats import (
    BREAKS,
    JsonObject,
    PromptLines,
    identifier,
    json_line,
    parse_object,
)
from halfbyte.batch.prompts import with_images, without_gold
from halfbyte.batch.values import Line, LineResult, Task
from halfbyte.errors import HalfbyteError, RequestError
from halfbyte.frontend.events import Candidate
from halfbyte.frontend.request import Prompt, Request
from halfbyte.setting_names import GENERATION_SETTINGS
from halfbyte.text.tools.parser import ID_LENGTH

if TYPE_CHECKING:
    from halfbyte.batch.bodies import LineSettings

_SYSTEM = GENERATION_SETTINGS["system"].names
_IMAGES = (*GENERATION_SETTINGS["images"].names, "image", "image_url")
_UNREADABLE = ("video", "videos", "audios", "history")  # parts of a prompt in some data sets
_TRL_ANSWERS = ("completion", "chosen")
_CHAT_SWITCHES = ("add_generation_prompt", "continue_final_message", "parallel_tool_calls")
# These are common names of columns, and as fields of a request they change no answer.
_DATA = ("model", "request_id", "stream", "stream_options", "priority", "details")

TEXT_FIELDS = frozenset({"prompt", *_SYSTEM, *GENERATION_SETTINGS["regex"].names})
READ_FIELDS = frozenset(
    {"prompt", "messages", *GENERATION_SETTINGS, *_IMAGES, *_UNREADABLE, *_CHAT_SWITCHES}
).union(_TRL_ANSWERS) - set(_DATA)
"""The fields that bear on a line's answer. Those in `TEXT_FIELDS` can only be strings."""


@dataclass
class JsonLines(PromptLines):
    """Each object comes out as it went in, with the answer's fields after its own."""

    _ignored: Collection[str]  # fields that are the user's data, whatever their names
    _columns: PromptColumns

    blank = "\n"

    def start(self, line: Line) -> Task:
        request = self._request(self._read(line.text), line.number)
        return self._task(
            line, request, lambda found: self._answered(line, self._fields(line, found))
        )

    def failure(self, line: Line, error: HalfbyteError) -> str:
        added = {"error": {"line": line.number, "message": str(error)}}
        try:
            return _extend(line.text, added)
        except RequestError:
            return json_line(added)

    def needs_redoing(self, saved: LineResult) -> bool:
        """Says whether an answer of halfbyte 0.1.0 lacks settings of its line that can be met."""
        try:
            data = self._read(saved.output)
            if saved.error or not _has_settings(data):
                return False
            self._finder.prepare(self._request(data, saved.line))
        except RequestError:
            return False
        return True

    def _answered(self, line: Line, fields: JsonObject) -> str:
        return _extend(line.text, fields)

    def _read(self, text: str) -> JsonObject:
        unread = {*_DATA, *self._ignored}
        fields = self._columns.apply(parse_object(text)).items()
        return {name: value for name, value in fields if value is not None and name not in unread}

    def _request(self, data: JsonObject, number: int) -> Request:
        rest = dict(data)
        prompt = self._prompt(rest)
        try:
            if _has_settings(rest):
                return self._settings.request(prompt, rest, number)
        except RequestError as error:
            raise RequestError(f"{error} If it is no setting, give --ignore-fields.") from None
        return self._finder.request(prompt, number)

    @cached_property
    def _settings(self) -> "LineSettings":
        from halfbyte.batch.bodies import LineSettings  # pydantic is slow to import

        return LineSettings(self._finder)

    def _prompt(self, data: JsonObject) -> Prompt:
        """Removes the fields that make up the prompt from `data`, and returns that prompt."""
        text, messages = data.pop("prompt", None), data.pop("messages", None)
        systems, images = _pop_given(data, _SYSTEM), _pop_given(data, _IMAGES)
        if name := next(filter(data.get, _UNREADABLE), None):
            raise RequestError(
                f'"{name}" would not reach the model, which reads only messages of text and '
                f"images; put it in those, or give --ignore-fields {name}."
            )
        final_answer = self._prompts.prompting.final_answer
        match text, messages:
            case [dict(), *_], None:  # TRL's form, in which the expected answer has its own field
                text, messages = None, text
                final_answer = "continue" if data.keys() & _TRL_ANSWERS else final_answer
            case str(), list() if {"role": "user", "content": text} in messages:
                text = None  # data sets often have it in a column too
        if (text is None) == (messages is None):
            raise RequestError(
                'The object must have either "prompt" or "messages". For another field, give '
                "--column."
            )
        if messages is None:
            if not isinstance(text, str | list):
                raise RequestError('"prompt" must be a string, or a list of token ids or messages.')
            if not (isinstance(text, str) and self._prompts.prompting.chat):
                if extra := [*systems, *images]:
                    raise RequestError(
                        f'"{extra[0]}" needs the chat template; add --chat and give a text as the '
                        f"prompt, or give --ignore-fields {extra[0]}."
                    )
                return self._prompts.text(text) if isinstance(text, str) else text
            messages = [self._prompts.user_message(text)]
        if not isinstance(messages, list):
            raise RequestError('"messages" must be a list.')
        opening = [{"role": "system", "content": each} for each in systems.values()]
        # Data sets often have the system text in a column and in the messages too.
        messages = [*(each for each in opening if each not in messages), *messages]
        for name, given in images.items():
            messages = with_images(messages, given if isinstance(given, list) else [given], name)
        chat = self._prompts.messages(messages)
        if data.get("continue_final_message") is True or data.get("add_generation_prompt") is False:
            return chat
        return without_gold(chat, final_answer)

    def _fields(self, line: Line, candidates: list[Candidate]) -> JsonObject:
        best, *others = map(partial(self._describe, line), range(len(candidates)), candidates)
        return best | ({"alternatives": others} if self._finder.decoding.n_best > 1 else {})

    def _describe(self, line: Line, rank: int, candidate: Candidate) -> JsonObject:
        fields: JsonObject = {
            "generated_text": candidate.text,
            "finish_reason": candidate.finish_reason,
        }
        if candidate.reasoning is not None:
            fields["reasoning"] = candidate.reasoning
        if candidate.calls:
            fields["tool_calls"] = [
                {
                    "id": identifier(line, f"{rank} {call.index}")[:ID_LENGTH],
                    "type": "function",
                    "function": {"name": call.name, "arguments": call.arguments},
                }
                for call in candidate.calls
            ]
            if candidate.finish_reason == "stop":
                fields["finish_reason"] = "tool_calls"
        return fields | ({"score": candidate.score} if self._with_score else {})


def _has_settings(data: JsonObject) -> bool:
    """Also looks into objects, since some programs keep a request's settings in one."""
    names = {*data, *(key for each in data.values() if isinstance(each, dict) for key in each)}
    return not (
        names.isdisjoint(GENERATION_SETTINGS) and names.isdisjoint((*_IMAGES, *_CHAT_SWITCHES))
    )


def _pop_given(data: JsonObject, names: Collection[str]) -> dict[str, Any]:
    return {name: value for name in names if (value := data.pop(name, None))}


def _extend(text: str, added: JsonObject) -> str:
    """Adds fields to a JSON object. Its own keep their spelling, so no number is rounded."""
    data = parse_object(text)
    if clashes := data.keys() & {*added, "error", "generated_text"}:
        renamed = {name: f"input_{name}" for name in clashes}
        for name in clashes:
            while renamed[name] in data:
                renamed[name] = f"input_{renamed[name]}"
        return json_line({renamed.get(name, name): value for name, value in data.items()} | added)
    if not data:
        return json_line(added)
    return f"{text[:-1].rstrip().translate(BREAKS)}, {json_line(added)[1:]}"
