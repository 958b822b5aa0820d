"""What the formats of a file share, how one is recognized, and the format of plain text."""

import codecs
import hashlib
import json
import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from halfbyte.batch.decoding import CandidateFinder
from halfbyte.batch.prompts import PromptBuilder
from halfbyte.batch.values import NEWLINE, BatchError, Line, LineResult, Task
from halfbyte.errors import HalfbyteError, RequestError
from halfbyte.frontend.events import Candidate
from halfbyte.frontend.request import Request

logger = logging.getLogger(__name__)

FormatName = Literal["text", "jsonl", "openai", "csv", "tsv", "parquet"]
JsonObject = dict[str, Any]

TABLES = ("csv", "tsv", "parquet")
SUFFIXES: dict[str, FormatName] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    **dict.fromkeys((".tsv", ".tab"), "tsv"),
    ".csv": "csv",
    ".parquet": "parquet",
}

_ASKS = re.compile(r'"(prompt|messages|custom_id)"\s*:')
_OPENAI_KEYS = re.compile(r'"body"\s*:\s*\{|"url"\s*:\s*"\\?/v1\\?/')
_HEADER = re.compile(r'(?i)(.*[,;\t])?\s*"?(prompt|messages)"?\s*([,;\t].*)?')
_DEEPEST = 200  # far above any data, and far below where Python's recursion ends
# Readers that split at every Unicode line break would cut a record at these.
BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)} | {ord("\r"): " "}


def detect_table(name: str, head: bytes, *, has_columns: bool) -> FormatName | None:
    """Returns the format of a file that is a table, or that the user's flags say has columns."""
    if head.startswith(b"PAR1\x15"):
        return "parquet"
    named = SUFFIXES.get(Path(name).suffix.lower())
    if named or not has_columns:
        return named if named in TABLES else None
    return "jsonl" if head.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"{") else "csv"


def detect_format(name: str, opening: Sequence[str], *, by_content: bool) -> FormatName:
    """Guesses the format from the file's name and its first lines, any of which may be broken."""
    named_json = SUFFIXES.get(Path(name).suffix.lower()) == "jsonl"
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
        if _HEADER.fullmatch(first):
            logger.warning("%s is read as plain text; if it is a table, give --format csv.", name)
        return "text"
    wrapped = any('"custom_id"' in line and _OPENAI_KEYS.search(line) for line in opening)
    return "openai" if wrapped else "jsonl"


def _looks_like_a_request(text: str) -> bool:
    return text.startswith("{") and bool(_ASKS.search(text))


def parse_object(text: str) -> JsonObject:
    if text.count("[") + text.count("{") > _DEEPEST:
        from halfbyte.api.bodies import nests_deeper_than  # slow to import

        if nests_deeper_than(text.encode(), _DEEPEST):
            raise RequestError(f"The JSON is nested too deeply: over {_DEEPEST} levels.")
    try:
        data = json.loads(text)
    except json.JSONDecodeError as error:
        fault = error.msg.removesuffix(" at")
        raise RequestError(f"Not valid JSON: {fault} at character {error.pos + 1}.") from None
    except ValueError:
        raise RequestError("The JSON has too long a number; put it in quotes.") from None
    if not isinstance(data, dict):
        raise RequestError("The line must be a JSON object, in braces.")
    return data


def identifier(line: Line, salt: str = "") -> str:
    """Returns an id that follows from the line, so that every run gives the same output."""
    return hashlib.sha256(f"{salt} {line.number} {line.text}".encode()).hexdigest()[:32]


def json_line(data: JsonObject) -> str:
    return json.dumps(data, ensure_ascii=False).translate(BREAKS) + "\n"


@dataclass
class PromptLines:
    """What the formats that have one prompt a line share."""

    _prompts: PromptBuilder
    _finder: CandidateFinder
    _with_score: bool
    _verbose: bool

    def _task(self, line: Line, request: Request, write: Callable[[list[Candidate]], str]) -> Task:
        generation = self._finder.prepare(request)

        def conclude() -> LineResult:
            candidates = self._finder.candidates(generation)
            if self._verbose:
                _log_candidates(line, candidates)
            best = candidates[0]
            return LineResult(line.number, write(candidates), score=best.score, tokens=best.tokens)

        return Task(generation, conclude)


@dataclass
class TextLines(PromptLines):
    """Plain text. Each line has `n_best` lines in the output, blank if there is nothing to say."""

    _guessed: bool  # the user did not say that the file is text

    @property
    def blank(self) -> str:
        return "\n" * self._finder.decoding.n_best

    def start(self, line: Line) -> Task:
        if self._guessed and _looks_like_a_request(line.text):
            raise RequestError(
                "The line looks like JSON, in a file that seems to be plain text; say which it is "
                "with --format text, jsonl or openai."
            )
        prompt = self._prompts.text(line.text.replace(NEWLINE, "\n"))
        return self._task(line, self._finder.request(prompt, line.number), self._write)

    def failure(self, line: Line, error: HalfbyteError) -> str:
        return self.blank

    def _write(self, candidates: list[Candidate]) -> str:
        lines = [
            each.text.replace("\n", NEWLINE) + (f"\t{each.score}\n" if self._with_score else "\n")
            for each in candidates
        ]
        return "".join(lines) + "\n" * (self._finder.decoding.n_best - len(lines))


def _log_candidates(line: Line, candidates: list[Candidate]) -> None:
    texts = [each.text.replace("\n", NEWLINE) for each in candidates]
    told = [f"SENT {line.number}: {line.text}", f"PRED {line.number}: {texts[0]}"]
    told.append(f"PRED SCORE: {candidates[0].score:.4f}")
    if len(candidates) > 1:
        told.append("\nBEST HYP:")
        told += [f"[{each.score:.4f}] {text}" for each, text in zip(candidates, texts, strict=True)]
    logger.info("\n%s\n", "\n".join(told))
