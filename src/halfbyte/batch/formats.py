"""Files of plain text and of JSON Lines: what a line asks, and how it is answered."""

import json
import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal

from halfbyte.batch.decoding import CandidateFinder
from halfbyte.batch.prompts import PromptBuilder
from halfbyte.batch.values import NEWLINE, BatchError, Line, LineResult, Task
from halfbyte.errors import HalfbyteError, RequestError
from halfbyte.frontend.events import Candidate
from halfbyte.frontend.request import Prompt
from halfbyte.sampling import Sampling

logger = logging.getLogger(__name__)

FormatName = Literal["text", "jsonl", "openai"]
JsonObject = dict[str, Any]

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_ASKS = re.compile(r'"(prompt|messages|custom_id)"\s*:')
_OPENAI_KEYS = re.compile(r'"body"\s*:\s*\{|"url"\s*:\s*"\\?/v1\\?/')
_SETTING_FIELDS = frozenset({"tools", "response_format", *(f.name for f in fields(Sampling))})
# Readers that split at every Unicode line break would cut a record at these.
_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)} | {ord("\r"): " "}


def detect_format(name: str, opening: Sequence[str], *, by_content: bool) -> FormatName:
    """Guesses the format from the file's name and its first lines, any of which may be broken."""
    named_json = name.lower().endswith(_JSON_SUFFIXES)
    first = opening[0] if opening else ""
    requests = sum(map(_looks_like_a_request, opening))
    one_array = first.startswith("[") and not any(line.endswith("}") for line in opening)
    if named_json and (first in ("[", "{") or one_array):
        raise BatchError(
            f"{name} is one JSON document, but each request must be an object on a line of its "
            "own. Convert it to JSON Lines, with jq -c '.[]' for example."
        )
    looks_json = requests > (0 if first.startswith("{") else len(opening) / 2)
    if not (named_json or (by_content and looks_json)):
        return "text"
    wrapped = any('"custom_id"' in line and _OPENAI_KEYS.search(line) for line in opening)
    return "openai" if wrapped else "jsonl"


def _looks_like_a_request(text: str) -> bool:
    return text.startswith("{") and bool(_ASKS.search(text))


def parse_object(text: str) -> JsonObject:
    try:
        data = json.loads(text)
    except json.JSONDecodeError as error:
        fault = error.msg.removesuffix(" at")
        raise RequestError(f"Not valid JSON: {fault} at character {error.pos + 1}.") from None
    except (ValueError, RecursionError):
        raise RequestError("The JSON is nested too deeply, or has too long a number.") from None
    if not isinstance(data, dict):
        raise RequestError("The line must be a JSON object, in braces.")
    return data


def json_line(data: JsonObject) -> str:
    return json.dumps(data, ensure_ascii=False).translate(_BREAKS) + "\n"


@dataclass
class _PromptLines:
    """What the formats that have one prompt a line share."""

    _prompts: PromptBuilder
    _finder: CandidateFinder
    _with_score: bool
    _verbose: bool

    def _task(self, line: Line, prompt: Prompt, write: Callable[[list[Candidate]], str]) -> Task:
        generation = self._finder.prepare(prompt, line.number)

        def conclude() -> LineResult:
            candidates = self._finder.candidates(generation)
            if self._verbose:
                _log_candidates(line, candidates)
            best = candidates[0]
            return LineResult(line.number, write(candidates), score=best.score, tokens=best.tokens)

        return Task(generation, conclude)


class TextLines(_PromptLines):
    """Plain text. Each line has `n_best` lines in the output, blank if there is nothing to say."""

    _warned = False

    @property
    def blank(self) -> str:
        return "\n" * self._finder.decoding.n_best

    def start(self, line: Line) -> Task:
        if not self._warned and _looks_like_a_request(line.text):
            self._warned = True
            logger.warning(
                "Line %d looks like JSON, but is read as plain text; see --format.", line.number
            )
        return self._task(line, self._prompts.text(line.text.replace(NEWLINE, "\n")), self._write)

    def failure(self, line: Line, error: HalfbyteError) -> str:
        return self.blank

    def _write(self, candidates: list[Candidate]) -> str:
        lines = [
            each.text.replace("\n", NEWLINE) + (f"\t{each.score}\n" if self._with_score else "\n")
            for each in candidates
        ]
        return "".join(lines) + "\n" * (self._finder.decoding.n_best - len(lines))


class JsonLines(_PromptLines):
    """JSON Lines. Each object comes out as it went in, with the answer's fields after its own."""

    blank = "\n"
    _warned = frozenset[str]()

    def start(self, line: Line) -> Task:
        data = parse_object(line.text)
        prompt = self._prompt(data)
        if unapplied := (data.keys() & _SETTING_FIELDS) - self._warned:
            self._warned |= unapplied
            logger.warning(
                "Line %d has %s: carried through, but not applied. For settings that differ by "
                "line, use OpenAI's batch format.",
                line.number,
                " and ".join(sorted(unapplied)),
            )
        return self._task(line, prompt, lambda found: _extend(line.text, self._results(found)))

    def failure(self, line: Line, error: HalfbyteError) -> str:
        added = {"error": {"line": line.number, "message": str(error)}}
        try:
            return _extend(line.text, added)
        except RequestError:
            return json_line(added)

    def _prompt(self, data: JsonObject) -> Prompt:
        prompt, messages = data.get("prompt"), data.get("messages")
        if (prompt is None) == (messages is None):
            raise RequestError('The object must have either "prompt" or "messages".')
        if isinstance(prompt, str):
            return self._prompts.text(prompt)
        if isinstance(prompt, list):
            return prompt
        if isinstance(messages, list):
            return self._prompts.messages(messages)
        raise RequestError(
            '"messages" must be a list.'
            if prompt is None
            else '"prompt" must be a string or a list of token ids.'
        )

    def _results(self, candidates: list[Candidate]) -> JsonObject:
        best, *others = (
            {"generated_text": each.text, "finish_reason": each.finish_reason}
            | ({"score": each.score} if self._with_score else {})
            for each in candidates
        )
        return best | ({"alternatives": others} if self._finder.decoding.n_best > 1 else {})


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
    return f"{text[:-1].rstrip().translate(_BREAKS)}, {json_line(added)[1:]}"


def _log_candidates(line: Line, candidates: list[Candidate]) -> None:
    texts = [each.text.replace("\n", NEWLINE) for each in candidates]
    told = [f"SENT {line.number}: {line.text}", f"PRED {line.number}: {texts[0]}"]
    told.append(f"PRED SCORE: {candidates[0].score:.4f}")
    if len(candidates) > 1:
        told.append("\nBEST HYP:")
        told += [f"[{each.score:.4f}] {text}" for each, text in zip(candidates, texts, strict=True)]
    logger.info("\n%s\n", "\n".join(told))
