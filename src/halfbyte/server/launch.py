"""What a server or its replicas are started with. Nothing here imports Ray."""

import ctypes
import os
import resource
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import TYPE_CHECKING

from halfbyte.errors import SettingError
from halfbyte.options import ServerConfig
from halfbyte.server.log import configure_logging

if TYPE_CHECKING:
    from halfbyte.checkpoint.plan import LoadPlan

_OPEN_FILES = 10_240 if sys.platform == "darwin" else 65_536  # macOS may refuse more
_M_ARENA_MAX, _ARENAS = -8, 2


@dataclass(frozen=True)
class Launch:
    """Everything that a server, or each of its replicas, is started with."""

    config: ServerConfig
    review_plan: Callable[["LoadPlan"], None]  # is shown the checkpoint before requests are taken
    log_level: int
    variables: Mapping[str, str] = field(repr=False)  # for the environment; may hold a token
    folder: str | None = None  # where relative paths start, on machines that have it

    def prepare_process(self) -> None:
        """Sets up the log, limits and environment, before the hub's library is imported."""
        configure_logging(self.log_level, self.config.log_format)
        _raise_file_limit()
        _share_malloc_arenas()
        os.environ.update(self.variables)
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        if self.config.log_format == "json":
            os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


def _share_malloc_arenas() -> None:
    """Or glibc gives each thread an arena, which keeps as much as its largest request took."""
    if sys.platform == "linux" and "MALLOC_ARENA_MAX" not in os.environ:
        getattr(ctypes.CDLL(None), "mallopt", lambda *_: 0)(_M_ARENA_MAX, _ARENAS)  # musl has none


def _raise_file_limit() -> None:
    """Lifts the soft limit on open files, often 1,024, since each connection takes one."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):  # the system may have a lower limit of its own
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def require_ray() -> None:
    if not find_spec("ray"):
        raise SettingError(
            'Replicas run on Ray, which is not installed; run pip install ".[ray]" in '
            "halfbyte's folder."
        )
