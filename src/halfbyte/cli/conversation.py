"""What `generate` and `chat` share: a user's message going in, and an answer coming out."""

import logging
import re
import sys
import time
from collections.abc import Generator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TextIO
from urllib.parse import urlsplit

from halfbyte.errors import SettingError
from halfbyte.images.policy import ANY_PUBLIC_HOST, MediaPolicy

if TYPE_CHECKING:
    from halfbyte.completion import Completion
    from halfbyte.frontend.events import Output

logger = logging.getLogger(__name__)

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_DIM = "\x1b[2m{}\x1b[0m"
_FETCH_SECONDS = 60.0  # only the user is waiting


def read_image(name: str) -> bytes:
    """Reads and checks a file or URL now, before a model takes its time to load."""
    from halfbyte.images.decoding import decode
    from halfbyte.images.parts import naming
    from halfbyte.images.sources import Sources

    policy = MediaPolicy((ANY_PUBLIC_HOST,), any_file=True, fetch_seconds=_FETCH_SECONDS)
    with suppress(SettingError, ValueError):  # the host that was typed may be a private one
        policy = replace(policy, domains=(*policy.domains, urlsplit(name).netloc))
    with naming(f"The image {name[:200]}"):
        data = Sources(policy).read(name)
        decode(data, policy.max_pixels)
    return data


def user_message(text: str, images: Sequence[bytes]) -> dict[str, Any]:
    parts = [{"type": "image", "image": image} for image in images]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}] if parts else text}


def print_answer(
    stream: "Generator[Output, None, Completion]",
    message: dict[str, str],
    *,
    with_speed: bool = False,
) -> None:
    """Prints the answer, and any thought to stderr.

    Both are added to the assistant's `message`, where the caller finds them even after Ctrl-C.
    """
    thinking, started, first_at = False, time.perf_counter(), 0.0
    with closing(stream):
        try:
            while True:
                output = next(stream)
                first_at = first_at or time.perf_counter()
                if thought := output.reasoning:
                    message["reasoning_content"] = message.get("reasoning_content", "") + thought
                    thinking = True
                    _show(thought, sys.stderr, _DIM)
                if answer := output.content:
                    message["content"] = message.get("content", "") + answer
                    if thinking:
                        thinking = False
                        print(end="\n\n", file=sys.stderr, flush=True)
                    _show(answer, sys.stdout)
        except StopIteration as end:
            completion: Completion = end.value
        finally:
            print(file=sys.stderr if thinking else sys.stdout, flush=True)
    if with_speed:
        count, seconds = len(completion.token_ids), time.perf_counter() - first_at
        rate = f", {(count - 1) / seconds:.1f} tokens/s" if count > 1 else ""
        _show(
            f"{count} tokens{rate}, the first after {first_at - started:.2f} s\n", sys.stderr, _DIM
        )
    if completion.finish_reason == "length":
        logger.warning(
            "Stopped after %d tokens, at --max-tokens or the end of the context.",
            len(completion.token_ids),
        )


def printable(text: str) -> str:
    """Returns a model's text without the characters by which it could command the terminal."""
    return _CONTROL_CHARACTERS.sub("", text)


def _show(text: str, file: TextIO, style: str = "{}") -> None:
    if file.isatty():
        text = style.format(printable(text))
    print(text, end="", file=file, flush=True)
