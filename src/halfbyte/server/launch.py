"""What a server or its replicas are started with, and their log. Nothing here imports Ray."""

import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import TYPE_CHECKING

from halfbyte.errors import SettingError
from halfbyte.options import ServerConfig

if TYPE_CHECKING:
    from halfbyte.checkpoint.plan import LoadPlan


@dataclass(frozen=True)
class Launch:
    """Everything that a server, or each of its replicas, is started with."""

    config: ServerConfig
    review_plan: Callable[["LoadPlan"], None]  # is shown the checkpoint before requests are taken
    log_level: int
    variables: Mapping[str, str] = field(repr=False)  # for the environment; may hold a token
    folder: str | None = None  # where relative paths start, on machines that have it

    def prepare_process(self) -> None:
        """Sets up the log and the environment, before the hub's library is imported."""
        configure_logging(self.log_level)
        os.environ.update(self.variables)
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")


def configure_logging(level: int) -> None:
    """Sends our log to stderr from `level` up, and other libraries' from warnings up."""
    logging.basicConfig(
        format="%(asctime)s %(levelname)s %(message)s",
        datefmt="%Y-%m-%d %H:%M:%S",
        level=max(level, logging.WARNING),
        force=True,
    )
    # asyncio warns of each event written between a client's hanging up and our hearing of it.
    logging.getLogger("asyncio").addFilter(
        lambda line: line.msg != "socket.send() raised exception."
    )
    ours = logging.getLogger("halfbyte")
    ours.handlers.clear()
    ours.propagate = True
    ours.setLevel(level)


def require_ray() -> None:
    if not find_spec("ray"):
        raise SettingError(
            'Replicas run on Ray, which is not installed; run pip install ".[ray]" in '
            "halfbyte's folder."
        )
