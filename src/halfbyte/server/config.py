"""Everything that `halfbyte serve` can be told, in our own terms."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from halfbyte.server.limits import Limits
from halfbyte.serving.settings import Settings


@dataclass(frozen=True)
class ServerConfig:
    settings: Settings
    limits: Limits = field(default_factory=Limits)
    host: str = "127.0.0.1"
    port: int = 8000  # 0 takes a free one
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    served_names: tuple[str, ...] = ()  # empty: the model as it was named
    allowed_origins: tuple[str, ...] = ()
    generation_config: str = "auto"  # the checkpoint's own; "none"; or a folder, file or hub id
    generation_overrides: Mapping[str, Any] = field(default_factory=dict)
    shutdown_timeout: float = 25.0  # within the 30 s that Kubernetes allows before SIGKILL
    replicas: int | None = None  # None: one model, without Ray
    ray_address: str | None = None  # None: a Ray of our own

    @property
    def names(self) -> tuple[str, ...]:
        return self.served_names or (self.settings.model,)
