"""The entry point: finds the command, and turns a user's mistake into one sentence."""

import importlib
import io
import logging
import os
import sys
from typing import Annotated

import typer

from halfbyte.cli.flags import UsageError
from halfbyte.errors import HalfbyteError

_INTERRUPTED = 130

# Each is the function of that name, in the module of that name. It returns the exit status.
COMMANDS = {
    "serve": "Serve a model over HTTP, with the OpenAI and TGI APIs.",
    "chat": "Talk to a model in the terminal.",
    "generate": "Answer one prompt.",
    "batch": "Answer a file of prompts, or run a config of OpenNMT-py.",
    "inspect": "Say whether a model will run here, and if not, why.",
    "bench": "Measure decoding, prefill and batched speed.",
}

app = typer.Typer(
    help="Runs quantized Mistral- and Llama-family models, with no flags and no conversion.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _run(context: typer.Context) -> None:
    name = str(context.info_name)
    raise typer.Exit(getattr(importlib.import_module(f"halfbyte.cli.{name}"), name)(context.args))


for _name, _summary in COMMANDS.items():
    app.command(
        _name,
        help=_summary,
        add_help_option=False,
        context_settings=dict.fromkeys(("allow_extra_args", "ignore_unknown_options"), True)
        | {"allow_interspersed_args": False},
    )(_run)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"halfbyte {version('halfbyte')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True),
    ] = False,
) -> None:
    pass


def main() -> None:
    # We use no BLAS, and its threads would spin from the moment NumPy is imported.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model may write what the locale cannot
    logging.basicConfig(format="%(message)s")
    try:
        app(prog_name="halfbyte")
    except UsageError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    except (HalfbyteError, OSError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
