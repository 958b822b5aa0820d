"""Reads a text, or JSON Lines of texts or chats, as sequences of token ids."""

import json
import logging
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from os.path import commonprefix
from pathlib import Path
from typing import Any, NamedTuple

from halfbyte.errors import RequestError, SettingError
from halfbyte.frontend.frontend import Frontend
from halfbyte.images.parts import has_images
from halfbyte.text.chat.conversation import Conversation

logger = logging.getLogger(__name__)

USUAL_WINDOW = 2048
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")


class Sample(NamedTuple):
    token_ids: list[int]
    scored: list[int]  # the positions of the tokens to predict, in order; never 0


class Corpus(NamedTuple):
    name: str
    records: list[tuple[str, Any]]  # each with its place in the file, for errors


def read_corpus(path: str) -> Corpus:
    """Reads a file, or standard input for -. A plain text is one record."""
    name = "standard input" if path == "-" else path
    try:
        data = sys.stdin.buffer.read() if path == "-" else Path(path).expanduser().read_bytes()
        text = data.decode("utf-8-sig").replace("\r\n", "\n")
    except OSError as error:
        raise SettingError(f"Cannot read {name}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise SettingError(
            f"{name} is not UTF-8 text (byte {error.start}); convert it to that or to JSON Lines."
        ) from None
    named_json = path.lower().endswith(_JSON_SUFFIXES)
    if named_json and isinstance(array := _parsed(text), list):
        return Corpus(name, [(f"{name}, entry {n}", each) for n, each in enumerate(array, 1)])
    if not (named_json or isinstance(_parsed(text.lstrip().partition("\n")[0]), dict)):
        return Corpus(name, [(name, {"text": text})])
    lines = enumerate(text.split("\n"), 1)
    return Corpus(name, [(f"{name}, line {n}", _parsed(line)) for n, line in lines if line.strip()])


def tokenize(corpus: Corpus, frontend: Frontend, window: int, longest_chat: int) -> list[Sample]:
    """Cuts texts into windows, and keeps the start of a chat that is too long."""
    samples: list[Sample] = []
    cut = 0
    for where, record in corpus.records:
        try:
            for ids, scored in _samples(record, frontend, window):
                frontend.tokenizer.check_ids(ids, frontend.vocab_size)
                cut += len(ids) > longest_chat
                samples.append(
                    Sample(ids[:longest_chat], [p for p in scored if 0 < p < longest_chat])
                )
        except RequestError as error:
            raise SettingError(f"{where}: {error}") from None
    if cut:
        logger.warning("%d chats are cut to their first %d tokens.", cut, longest_chat)
    return samples


def _parsed(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return None


def _samples(record: Any, frontend: Frontend, window: int) -> Iterator[Sample]:
    match record:
        case {"messages": list(messages)}:
            return _answers(_conversation(messages, record), 1, frontend)
        case {"prompt": list(prompt), "completion": list(completion)}:
            return _answers(_conversation(prompt + completion, record), len(prompt), frontend)
        case {"prompt": list(prompt)}:
            return _answers(_conversation(prompt, record), len(prompt), frontend)
        case {"prompt": str(prompt), "completion": str(completion)}:
            before, ids = map(frontend.tokenizer.encode, (prompt, prompt + completion))
            return iter([Sample(ids, [*range(_shared(before, ids), len(ids))])])
        case {"text": str(text)}:
            return _windows(text, frontend, window)
        case {"prompt": str(prompt)}:  # it can calibrate, but has no answer to score
            return iter([Sample(frontend.tokenizer.encode(prompt), [])])
    raise RequestError(
        'Expected a JSON object with "messages", with "prompt" and "completion", or with "text".'
    )


def _conversation(messages: list[Any], record: dict[str, Any]) -> Conversation:
    system = {"role": "system", "content": record.get("system")}
    if system["content"] and system not in messages:
        raise RequestError('"system" would not reach the model; put it among the messages.')
    if has_images(messages):
        raise RequestError("The chat has images, and only text is read; leave such chats out.")
    tools = record.get("tools")
    if isinstance(tools, str) and tools and _parsed(tools) is None:
        raise RequestError('"tools" must be a list, or the JSON of one.')
    return Conversation(
        messages,
        (_parsed(tools) if isinstance(tools, str) else tools) or None,
        template_kwargs=record.get("chat_template_kwargs") or {},
    )


def _windows(text: str, frontend: Frontend, window: int) -> Iterator[Sample]:
    """Yields windows that do not overlap. Each starts with BOS, if the model's texts do."""
    start, ids = frontend.tokenizer.encode(""), frontend.tokenizer.encode(text)
    step = window - len(start)
    for first in range(len(start), len(ids), step):
        part = start + ids[first : first + step]
        yield Sample(part, [*range(1, len(part))])


def _answers(chat: Conversation, first: int, frontend: Frontend) -> Iterator[Sample]:
    """Scores the assistant's turns from message `first` on, each up to the token that ends it.

    A turn follows the prompt that it would have been generated from. So where the template rewrites
    earlier turns, as by dropping their thoughts, a chat gives several samples.
    """

    def encode(count: int, *, opens_turn: bool) -> list[int]:
        part = replace(chat, messages=chat.messages[:count], add_generation_prompt=opens_turn)
        return frontend.encode(part, any_length=True).token_ids

    latest = Sample([], [])
    whole = encode(len(chat.messages), opens_turn=False)  # which checks the messages too
    for index, message in enumerate(chat.messages):
        if index < max(first, 1) or message["role"] != "assistant" or message.get("weight") == 0:
            continue
        prompt, ids = encode(index, opens_turn=True), encode(index + 1, opens_turn=False)
        if _shared(prompt, ids) < len(prompt):
            ids = _after(prompt[: _shared(prompt, encode(index, opens_turn=False))], ids)
        start = _shared(prompt, ids)
        ids = ids[: _end_of_turn(ids, start, frontend)]
        if ids[: len(latest.token_ids)] != latest.token_ids:
            yield latest
            latest = Sample([], [])
        latest = Sample(ids, [*latest.scored, *range(max(start, len(latest.token_ids)), len(ids))])
    yield latest if latest.token_ids else Sample(whole, [])


def _after(earlier: list[int], chat: list[int]) -> list[int]:
    """Puts a chat's last turn after the `earlier` ones, as they were before it was added.

    Once there is an answer, gpt-oss's template drops the thoughts before its calls, and Mistral's
    drop the system message. The turn starts after the longest end of `earlier` that is still there.
    """
    if (start := _shared(earlier, chat)) == len(earlier):
        return chat
    ends, longest = [*range(start + 1, len(chat))], None
    for back, token in enumerate(reversed(earlier[start:]), 1):
        if not (ends := [end for end in ends if end >= back and chat[end - back] == token]):
            break
        longest = ends[-1]
    return chat if longest is None else earlier + chat[longest:]


def _end_of_turn(ids: list[int], start: int, frontend: Frontend) -> int:
    """Returns the place after the turn's end token. Phi-3's template adds the text's to that."""
    ends = [p + 1 for p in range(start, len(ids)) if ids[p] in frontend.codec.stop_ids]
    for end, following in reversed([*pairwise(ends)]):
        if any(frontend.tokenizer.token_text(t).strip() for t in ids[end : following - 1]):
            return following
    return ends[0] if ends else len(ids)


def _shared(first: list[int], second: list[int]) -> int:
    return len(commonprefix([first, second]))  # noqa: RUF071  (these are not paths)
