"""What replicas are started with. Nothing here imports Ray."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import TYPE_CHECKING

from halfbyte.errors import SettingError
from halfbyte.options import ServerConfig
from halfbyte.server.logs import configure_logging

if TYPE_CHECKING:
    from halfbyte.checkpoint.plan import LoadPlan


@dataclass(frozen=True)
class Launch:
    """Everything that a server, or each of its replicas, is started with."""

    config: ServerConfig
    review_plan: Callable[["LoadPlan"], None]
    log_level: int
    variables: Mapping[str, str] = field(repr=False)  # for the environment; may hold a token
    folder: str | None = None  # where relative paths start, on machines that have it

    def prepare_process(self) -> None:
        """Sets up the log and the environment, before the hub's library is imported."""
        configure_logging(self.log_level)
        os.environ.update(self.variables)
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")


def require_ray() -> None:
    if not find_spec("ray"):
        raise SettingError(
            'Replicas run on Ray, which is not installed; run pip install ".[ray]" in '
            "halfbyte's folder."
        )
