"""What replicas are started with. Nothing here imports Ray."""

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
    config: ServerConfig
    review_plan: Callable[["LoadPlan"], None]
    log_level: int
    variables: Mapping[str, str] = field(repr=False)  # for the environment; may hold a token
    folder: str | None = None  # where relative paths start, on machines that have it


def require_ray() -> None:
    if not find_spec("ray"):
        raise SettingError(
            'Replicas run on Ray, which is not installed; run pip install ".[ray]" in '
            "halfbyte's folder."
        )
