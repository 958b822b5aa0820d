"""`halfbyte pull`: downloads a model now, to run it later."""

import logging
from collections.abc import Sequence

from halfbyte import options
from halfbyte.cli.command import Command

logger = logging.getLogger(__name__)

COMMAND = Command(
    synopsis="halfbyte pull MODEL",
    description="""Downloads the files that the other commands would, given the same options.

  halfbyte pull bartowski/SmolLM2-360M-Instruct-GGUF:Q4_K_M

A model that halfbyte cannot read is refused before its weights are downloaded.""",
    sections={"Model and engine": options.ENGINE},
)


def pull(arguments: Sequence[str]) -> int:
    settings = options.Settings(**COMMAND.read(arguments).of(options.ENGINE))
    from halfbyte.runtime.draft_model import plan_draft
    from halfbyte.runtime.memory import format_bytes
    from halfbyte.runtime.planner import plan_model

    plan = plan_model(settings)  # whether it fits is not asked: another machine may run it
    plan_draft(settings, plan)
    for note in plan.notes:
        logger.warning("%s", note)
    place = "in the cache" if plan.commit else "on this machine"
    print(f"{settings.model} is {place} ({format_bytes(sum(plan.files.values()))}).")
    return 0
