"""The commands that `chat` takes between messages. Those that Ollama has too are spelled alike."""

import re
import sys
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any

from halfbyte import options
from halfbyte.cli.conversation import printable, read_image, user_message
from halfbyte.errors import RequestError
from halfbyte.option_types import INTEGER, ValueType, number
from halfbyte.sampling import Sampling

if TYPE_CHECKING:
    from halfbyte.llm import LLM

LEAVING = ("/bye", "/exit", "/quit")
QUOTES = '"""'

_HELP = f"""\
/clear                      Start a new conversation
/image FILE                 Attach an image to the next message
/set system TEXT            Change the system message
/set parameter NAME VALUE   Change temperature, top_p, seed, num_predict, stop and the like
/set think [LEVEL], nothink Let the model think, or have it answer at once
/set format json, noformat  Allow only JSON, or any text
/set verbose, quiet         Show each answer's speed, or hide it
/show info, parameters, system or template
/bye                        Leave, as Ctrl-D does

Ctrl-C stops an answer. Put {QUOTES} around a message that has several lines, or begins with /."""

_PARAMETERS: dict[str, ValueType] = {
    **{name: option.type for name, option in options.SAMPLING.items() if option.type.nargs},
    **dict.fromkeys(("typical_p", "presence_penalty", "frequency_penalty"), number()),
    "min_tokens": INTEGER,
}
_OLLAMA_NAMES = {"num_predict": "max_tokens", "repeat_penalty": "repetition_penalty"}
_OLLAMA_EFFORTS = {"true": "medium", "false": "none"}
_AT_START = {"num_ctx": "--max-model-len", "num_thread": "--threads", "num_gpu": "--device"}
_STRING = re.compile(r""""((?:\\.|[^"\\])*)"(?!\S)|'([^']*)'(?!\S)|(\S+)""")
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", '"': '"', "\\": "\\"}
_INSTEAD = {
    "/load": "leave, and run `halfbyte chat MODEL`",
    "/list": "`halfbyte list` shows the downloaded models",
    "/save": "conversations are not saved",
}


@dataclass
class Session:
    """One conversation in the terminal, with the settings that commands change.

    Attributes:
        attached: The images that go with the next message.
        turns: The messages after the system's.
    """

    llm: "LLM"
    model: str
    sampling: Sampling
    system: str | None
    attached: list[bytes]
    turns: list[dict[str, Any]] = field(default_factory=list)
    reasoning_effort: str | None = None
    shows_speed: bool = True

    def ending_with(self, question: dict[str, Any]) -> list[dict[str, Any]]:
        opening = [] if self.system is None else [{"role": "system", "content": self.system}]
        return [*opening, *self.turns, question]

    def obey(self, line: str) -> None:
        """Carries out a command, or raises `RequestError`."""
        match line.split():
            case ["/?" | "/help", *_] | ["/set" | "/show"]:
                _say(_HELP)
            case ["/clear"]:
                self.turns, self.attached = [], []
            case ["/image", _, *_]:
                image = read_image(line.split(maxsplit=1)[1].strip("'\""))
                self.llm.tokenize([user_message("Hi", [image])])
                self.attached.append(image)
            case ["/set", "system", _, *_]:
                self.system = unquoted(line.split(maxsplit=2)[2], '"')
            case ["/set", "parameter", name, _, *_]:
                self._set_parameter(name, line.split(maxsplit=3)[3])
            case ["/set", "think", *level] if len(level) < 2:
                self._set_effort(level[0] if level else "true")
            case ["/set", "nothink"]:
                self._set_effort("none")
            case ["/set", "format", "json"]:
                self.sampling = replace(self.sampling, json_schema={"type": "object"})
            case ["/set", "noformat"]:
                self.sampling = replace(self.sampling, json_schema=None)
            case ["/set", "verbose" | "quiet" as state]:
                self.shows_speed = state == "verbose"
            case ["/show", "info" | "parameters" | "system" | "template" as subject]:
                _say(self._describe(subject))
            case [name, *_]:
                remedy = _INSTEAD.get(name, f"/? lists them, and {QUOTES} around text sends it")
                raise RequestError(f"{line[:40]} is not a command here; {remedy}.")

    def _set_parameter(self, written: str, text: str) -> None:
        name = _OLLAMA_NAMES.get(written, written)
        if name in _AT_START:
            raise RequestError(
                f"{name} is fixed once the model has loaded; give {_AT_START[name]}."
            )
        if name not in _PARAMETERS:
            raise RequestError(f"{name} is not supported; set one of {', '.join(_PARAMETERS)}.")
        kind = _PARAMETERS[name]
        try:
            value = _strings(text) if kind.repeats else kind.parse(text)
        except ValueError:
            raise RequestError(f"{written} must be {kind.expected}, not {text!r}.") from None
        unset = name in ("max_tokens", "seed") and value in (-1, -2)  # as Ollama has it
        changes: dict[str, Any] = {name: None if unset else value}
        self.sampling = replace(self.sampling, **changes)

    def _set_effort(self, written: str) -> None:
        effort = _OLLAMA_EFFORTS.get(written, written)
        self.llm.tokenize([user_message("Hi", [])], reasoning_effort=effort)  # checks it
        self.reasoning_effort = effort

    def _describe(self, subject: str) -> str:
        from halfbyte.llm import request_path

        frontend, _ = request_path(self.llm)
        if subject == "system":
            return self.system or "There is no system message."
        if subject == "template":
            return frontend.chat.template or frontend.chat.description
        facts: dict[str, object] = {
            "model": self.model,
            "device": frontend.capacity.device,
            "context": frontend.max_model_len,
            "chat": frontend.chat.description,
        }
        if subject == "parameters":
            facts = {
                each.name: getattr(source, each.name)
                for source in (frontend.defaults, self.sampling)
                for each in fields(source)
                if getattr(source, each.name) != each.default
            }
        return "\n".join(f"{name:20}{value}" for name, value in facts.items()) or "None is set."


def unquoted(text: str, *other_quotes: str) -> str:
    for quote in (QUOTES, *other_quotes):
        if len(text) >= 2 * len(quote) and text.startswith(quote) and text.endswith(quote):
            return text[len(quote) : -len(quote)].strip("\n")
    return text


def _strings(text: str) -> list[str]:
    """Splits at spaces outside quotes, and reads escapes such as that of a line feed."""
    return [
        re.sub(r"\\(.)", lambda escape: _ESCAPES.get(escape[1], escape[0]), "".join(groups))
        for groups in _STRING.findall(text)
    ]


def _say(text: str) -> None:
    print(printable(text), file=sys.stderr)
