"""`halfbyte chat`: a conversation in the terminal."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from halfbyte import options
from halfbyte.cli.command import Command
from halfbyte.cli.conversation import print_answer, read_image, user_message
from halfbyte.errors import RequestError
from halfbyte.sampling import Sampling

if TYPE_CHECKING:
    from halfbyte.llm import LLM

_HELP = (
    "/image FILE attaches an image. /clear starts again. Ctrl-C stops an answer. "
    "Ctrl-D or /exit leaves."
)

COMMAND = Command(
    synopsis="halfbyte chat MODEL",
    description="""Talks to a model in the terminal.

  halfbyte chat HuggingFaceTB/SmolLM2-360M-Instruct --quantize int4 --system 'Be brief.'""",
    sections={
        "Messages": options.CHAT,
        "Sampling": options.SAMPLING,
        "Model and engine": options.ONE_MODEL,
    },
)


def chat(arguments: Sequence[str]) -> int:
    values = COMMAND.read(arguments)
    from halfbyte.llm import LLM

    sampling = Sampling(**values.of(options.SAMPLING))
    opening = [{"role": "system", "content": values["system"]}] if "system" in values else []
    attached = [read_image(name) for name in values.get("image", ())]
    with LLM(**values.of(options.ONE_MODEL)) as llm:
        llm.tokenize([*opening, user_message("Hi", attached)])  # can't chat or see? Say so now
        _converse(llm, sampling, opening, attached, interactive=sys.stdin.isatty())
    return 0


def _converse(
    llm: "LLM",
    sampling: Sampling,
    opening: list[dict[str, Any]],
    attached: list[bytes],
    *,
    interactive: bool,
) -> None:
    from halfbyte.llm import stream_outputs

    if interactive:
        _enable_line_editing()
        print(_HELP, file=sys.stderr)
    messages = list(opening)
    while (line := _read_message(interactive)) not in (None, "/exit", "/quit"):
        if line == "/clear":
            messages, attached = list(opening), []
        elif line == "/help":
            print(_HELP, file=sys.stderr)
        elif line.partition(" ")[0] == "/image":
            with _surviving_mistakes(interactive):
                image = read_image(line.removeprefix("/image").strip().strip("'\""))
                llm.tokenize([user_message("Hi", [image])])
                attached = [*attached, image]
        elif line:
            question = user_message(line, attached)
            answer: dict[str, str] = {}
            with _surviving_mistakes(interactive, " /clear starts a new conversation."):
                print_answer(stream_outputs(llm, [*messages, question], sampling), answer)
            if answer:
                messages += [question, {"role": "assistant", "content": "", **answer}]
                attached = []


@contextlib.contextmanager
def _surviving_mistakes(interactive: bool, advice: str = "") -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        if not interactive:
            raise
    except RequestError as error:
        if not interactive:
            raise
        print(f"Error: {error}{advice}", file=sys.stderr)


def _read_message(interactive: bool) -> str | None:
    """Returns None at the end of input."""
    if not interactive:
        try:
            line = sys.stdin.buffer.readline().decode("utf-8-sig")
        except UnicodeDecodeError:
            raise RequestError(
                "Standard input is not UTF-8; convert it, with iconv for example."
            ) from None
        return line.strip() if line else None
    try:
        print(file=sys.stderr)
        if sys.stdout.isatty():
            return input("> ").strip()
        print("> ", end="", file=sys.stderr, flush=True)
        return input().strip()
    except KeyboardInterrupt:
        return ""
    except EOFError:
        print(file=sys.stderr)
        return None


def _enable_line_editing() -> None:
    with contextlib.suppress(ImportError):
        import readline

        readline.parse_and_bind("set enable-bracketed-paste on")  # pasted lines are one message
