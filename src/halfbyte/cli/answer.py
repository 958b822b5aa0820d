"""Prints an answer as it is generated."""

import logging
import re
import sys
from collections.abc import Generator
from contextlib import closing
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from halfbyte.llm import Completion

logger = logging.getLogger(__name__)

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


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
