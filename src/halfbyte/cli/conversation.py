"""What `generate` and `chat` share: a user's message going in, and an answer coming out."""

import logging
import re
import sys
from collections.abc import Generator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from halfbyte.errors import SettingError
from halfbyte.images.policy import ANY_PUBLIC_HOST, MediaPolicy

if TYPE_CHECKING:
    from halfbyte.llm import Completion

logger = logging.getLogger(__name__)

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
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


def print_answer(stream: "Generator[str, None, Completion]", pieces: list[str]) -> None:
    """Adds what it prints to `pieces`, where the caller finds it even after Ctrl-C."""
    terminal = sys.stdout.isatty()
    with closing(stream):
        try:
            while True:
                pieces.append(piece := next(stream))
                # A model's text must not be able to command the terminal.
                print(_CONTROL_CHARACTERS.sub("", piece) if terminal else piece, end="", flush=True)
        except StopIteration as end:
            completion: Completion = end.value
        finally:
            print(flush=True)
    if completion.finish_reason == "length":
        logger.warning(
            "Stopped after %d tokens, at --max-tokens or the end of the context.",
            len(completion.token_ids),
        )
