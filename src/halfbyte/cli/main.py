"""The entry point: finds the command, and turns a user's mistake into one sentence."""

import io
import logging
import os
import sys
from typing import Annotated

import typer

from halfbyte.cli.bench import bench
from halfbyte.cli.chat import chat
from halfbyte.cli.generate import generate
from halfbyte.cli.inspect import inspect
from halfbyte.errors import HalfbyteError

_INTERRUPTED = 130

app = typer.Typer(
    help="Runs quantized Mistral- and Llama-family models, with no flags and no conversion.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


_with_own_flags = app.command(
    add_help_option=False,
    context_settings={"allow_extra_args": True, "ignore_unknown_options": True},
)


@_with_own_flags
def serve(context: typer.Context) -> None:
    """Serve a model over HTTP, with the OpenAI and TGI APIs."""
    from halfbyte.cli.serve import serve  # it reads its own flags, among them vLLM's and TGI's

    serve(context.args)


@_with_own_flags
def batch(context: typer.Context) -> None:
    """Answer a file of prompts; also runs the configs of OpenNMT-py's translate.py."""
    from halfbyte.cli.batch import batch

    raise typer.Exit(batch(context.args))


app.command()(chat)
app.command()(generate)
app.command()(inspect)
app.command()(bench)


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
    except (HalfbyteError, OSError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
