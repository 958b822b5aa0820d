"""`halfbyte serve`. It reads its own arguments, since it takes vLLM's and TGI's as well."""

import logging
import os
import textwrap
from collections.abc import Sequence

from halfbyte.cli.serve_flags import HONOURED
from halfbyte.cli.serve_translate import translate
from halfbyte.images.policy import MediaPolicy
from halfbyte.options import Limits
from halfbyte.server.logs import configure_logging
from halfbyte.server.run import run_server

logger = logging.getLogger(__name__)

_USAGE = """\
Usage: halfbyte serve MODEL [OPTIONS]

Serves a model over HTTP, with OpenAI's and TGI's APIs and a chat page.

Names in capitals are environment variables, and defaults are in brackets. Other flags of
`vllm serve` and of TGI's launcher are accepted if they are harmless, and refused if not.
"""


def serve(arguments: Sequence[str]) -> None:
    if {"-h", "--help"} & set(arguments):
        print(_help())
        return
    translation = translate(arguments, os.environ)
    configure_logging(translation.log_level)
    os.environ.update(translation.variables)
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    for note in translation.notes:
        logger.info("%s", note)
    if translation.config.replicas is None:
        run_server(translation.config, translation.claims.warn_if_contradicted)
    else:
        from halfbyte.server.replicas.run import run_replicas

        run_replicas(translation.launch())


def _help() -> str:
    lines = [_USAGE]
    for title, flags in HONOURED.items():
        lines.append(f"{title}:")
        for flag in flags:
            default = getattr(Limits, flag.sets, None) or getattr(MediaPolicy, flag.sets, None)
            meaning = f"{flag.help[:-1]} ({default})." if default else flag.help
            lines += [f"  {', '.join(flag.names.split())}", textwrap.indent(meaning, " " * 8)]
        lines.append("")
    return "\n".join(lines).rstrip()
