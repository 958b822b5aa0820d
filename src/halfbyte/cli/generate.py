"""`halfbyte generate`: one prompt in, one answer out."""

import io
import sys
from typing import Annotated

import typer

from halfbyte.cli import options
from halfbyte.cli.answer import print_answer
from halfbyte.cli.attachments import read_image, user_message
from halfbyte.errors import RequestError, SettingError
from halfbyte.sampling import Sampling


@options.with_shared_options
def generate(
    shared: options.Shared,
    model: options.Model,
    prompt: Annotated[
        str, typer.Argument(help="The prompt, or - to read standard input.", metavar="PROMPT")
    ],
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue the text as it is, with no chat template.")
    ] = False,
    system: options.System = None,
    images: options.Images = None,
) -> None:
    """Answer one prompt, through the model's chat template if it has one."""
    from halfbyte.llm import LLM, has_chat_template

    sampling = Sampling(**shared.sampling)
    chat_option = "--system" if system is not None else "--image" if images else None
    if raw and chat_option:
        raise SettingError(
            f"{chat_option} needs the chat template, which --raw turns off; give only one."
        )
    attached = [read_image(name) for name in images or ()]
    text = _read_standard_input() if prompt == "-" else prompt
    with LLM(model, **shared.llm) as llm:
        if raw or (not chat_option and not has_chat_template(llm)):
            stream = llm.stream(text, sampling)
        else:
            messages = [] if system is None else [{"role": "system", "content": system}]
            stream = llm.stream([*messages, user_message(text, attached)], sampling)
        print_answer(stream, [])


def _read_standard_input() -> str:
    """Without the final line break, as if the shell had substituted it."""
    try:
        return io.TextIOWrapper(sys.stdin.buffer, encoding="utf-8-sig").read().rstrip("\n")
    except UnicodeDecodeError as error:
        raise RequestError(
            f"Standard input is not UTF-8 (byte {error.start}); convert it, with iconv for example."
        ) from None
