"""`halfbyte chat`: a conversation in the terminal."""

import contextlib
import re
import sys
from collections.abc import Iterator, Sequence

from halfbyte import options
from halfbyte.cli.chat_commands import LEAVING, QUOTES, Session, unquoted
from halfbyte.cli.command import Command
from halfbyte.cli.conversation import print_answer, read_image, user_message
from halfbyte.errors import RequestError
from halfbyte.sampling import Sampling

_COMMAND = re.compile(r"/(\?|[\w-]+[.!?]?)(\s|$)")  # and not a path like /usr/bin
_OPENS_QUOTES = re.compile(rf"(/set\s+system\s+)?{QUOTES}")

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
    attached = [read_image(name) for name in values.get("image", ())]
    with LLM(**values.of(options.ONE_MODEL)) as llm:
        session = Session(llm, values["model"], sampling, values.get("system"), attached)
        llm.tokenize(session.ending_with(user_message("Hi", attached)))  # can't chat? Say so now
        _converse(session, interactive=sys.stdin.isatty())
    return 0


def _converse(session: Session, *, interactive: bool) -> None:
    if interactive:
        _enable_line_editing()
        print("/? lists the commands. Ctrl-C stops an answer, and /bye leaves.", file=sys.stderr)
    while (line := _read_message(interactive)) is not None and line not in LEAVING:
        if _COMMAND.match(line):
            with _surviving_mistakes(interactive):
                session.obey(line)
        elif text := unquoted(line):
            _answer(session, text, interactive)


def _answer(session: Session, text: str, interactive: bool) -> None:
    from halfbyte.llm import stream_outputs

    question, answer = user_message(text, session.attached), dict[str, str]()
    with _surviving_mistakes(interactive, " /clear starts a new conversation."):
        messages, effort = session.ending_with(question), session.reasoning_effort
        stream = stream_outputs(session.llm, messages, session.sampling, reasoning_effort=effort)
        print_answer(stream, answer, with_speed=session.shows_speed)
    if answer:
        session.turns += [question, {"role": "assistant", "content": "", **answer}]
        session.attached = []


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
    """Returns a line, or all the lines between triple quotes. It is None at the end of input."""
    try:
        if interactive:
            print(file=sys.stderr)
        if (text := _read_line("> ", interactive)) is None:
            return None
        opening = _OPENS_QUOTES.match(text := text.lstrip())
        while opening and not _closes_quotes(text[opening.end() :]):
            if (line := _read_line(". ", interactive)) is None:
                raise RequestError(f"The input ends before the closing {QUOTES}.")
            text += f"\n{line}"
    except KeyboardInterrupt:
        if not interactive:
            raise
        return ""
    return text.strip()


def _closes_quotes(rest: str) -> bool:
    """Quotes that close within the first line, as in a docstring, open nothing either."""
    return rest.rstrip().endswith(QUOTES) or QUOTES in rest.partition("\n")[0]


def _read_line(prompt: str, interactive: bool) -> str | None:
    if not interactive:
        try:
            line = sys.stdin.buffer.readline().decode("utf-8-sig")
        except UnicodeDecodeError:
            raise RequestError(
                "Standard input is not UTF-8; convert it, with iconv for example."
            ) from None
        return line.rstrip("\r\n") if line else None
    try:
        if sys.stdout.isatty():
            return input(prompt)
        print(prompt, end="", file=sys.stderr, flush=True)
        return input()
    except EOFError:
        print(file=sys.stderr)
        return None


def _enable_line_editing() -> None:
    with contextlib.suppress(ImportError):
        import readline

        readline.parse_and_bind("set enable-bracketed-paste on")  # pasted lines are one message
