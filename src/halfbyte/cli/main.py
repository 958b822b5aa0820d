"""The entry point: finds the command, and turns a user's mistake into one sentence."""

import io
import logging
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from halfbyte.cli.command import Parser
from halfbyte.cli.flags import UsageError
from halfbyte.cli.help import FORMATTER
from halfbyte.errors import HalfbyteError

_INTERRUPTED = 130

# Each is the function of that name, in the module of that name. It returns the exit status.
COMMANDS = {
    "serve": "Serve a model over HTTP, with the OpenAI, Anthropic and TGI APIs.",
    "chat": "Talk to a model in the terminal.",
    "generate": "Answer one prompt.",
    "batch": "Answer a file of prompts, or run a config of OpenNMT-py.",
    "pull": "Download a model.",
    "list": "List the downloaded models.",
    "rm": "Delete downloaded models.",
    "inspect": "Say whether a model will run here, and if not, why.",
    "perplexity": "Measure a model on a text, or what it lost against another.",
    "quantize": "Write a model in 4 bits, with any adapter merged in.",
    "bench": "Measure decoding, prefill and batched speed.",
}


def run(arguments: Sequence[str]) -> int:
    """Runs the command that the first argument names, and returns its exit status."""
    parser = Parser(
        "halfbyte",
        usage="halfbyte COMMAND [OPTIONS]",
        description="Runs quantized language models, with no flags and no conversion.",
        epilog="`halfbyte COMMAND --help` lists a command's options.",
        formatter_class=FORMATTER,
    )
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    commands = parser.add_subparsers(title="Commands", dest="name", metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    first = parser.parse_args(arguments[:1])
    if first.version:
        print(f"halfbyte {import_module('importlib.metadata').version('halfbyte')}")
        return 0
    if first.name is None:
        parser.print_help()
        return 2
    return int(getattr(import_module(f"halfbyte.cli.{first.name}"), first.name)(arguments[1:]))


def main() -> None:
    # The engine uses no BLAS, whose threads would spin from the moment NumPy is imported.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model may write what the locale cannot
    logging.basicConfig(format="%(message)s")
    try:
        sys.exit(run(sys.argv[1:]))
    except BrokenPipeError:  # the reader has left, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python's last flush would complain
        sys.exit(1)
    except UsageError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    except (HalfbyteError, OSError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
