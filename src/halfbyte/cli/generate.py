"""`halfbyte generate`: one prompt in, one answer out."""

import io
import sys
from collections.abc import Sequence

from halfbyte import options
from halfbyte.cli.command import Command
from halfbyte.cli.conversation import print_answer, read_image, user_message
from halfbyte.errors import RequestError, SettingError
from halfbyte.sampling import Sampling

COMMAND = Command(
    synopsis="halfbyte generate MODEL PROMPT",
    description="""Answers one prompt, through the model's chat template if it has one.

  halfbyte generate HuggingFaceTB/SmolLM2-360M-Instruct 'Why is the sky blue?'""",
    sections={
        "Messages": options.GENERATE | options.CHAT,
        "Sampling": options.SAMPLING,
        "Model and engine": options.ONE_MODEL,
    },
    arguments=("model", "prompt"),
)


def generate(arguments: Sequence[str]) -> int:
    values = COMMAND.read(arguments)
    from halfbyte.llm import LLM, request_path, stream_outputs

    sampling = Sampling(**values.of(options.SAMPLING))
    raw, chat_options = values.get("raw"), list(values.of(options.CHAT))
    if raw and chat_options:
        raise SettingError(
            f"--{chat_options[0]} needs the chat template, which --raw turns off; give only one."
        )
    attached = [read_image(name) for name in values.get("image", ())]
    text = _read_standard_input() if values["prompt"] == "-" else values["prompt"]
    with LLM(**values.of(options.ONE_MODEL)) as llm:
        frontend, _ = request_path(llm)
        if raw or not (chat_options or frontend.chat.available):
            stream = stream_outputs(llm, text, sampling)
        else:
            opening = (
                [{"role": "system", "content": values["system"]}] if "system" in values else []
            )
            stream = stream_outputs(llm, [*opening, user_message(text, attached)], sampling)
        print_answer(stream, {})
    return 0


def _read_standard_input() -> str:
    """Returns it without the final line break, as if the shell had substituted it."""
    try:
        return io.TextIOWrapper(sys.stdin.buffer, encoding="utf-8-sig").read().rstrip("\n")
    except UnicodeDecodeError as error:
        raise RequestError(
            f"Standard input is not UTF-8 (byte {error.start}); convert it, with iconv for example."
        ) from None
