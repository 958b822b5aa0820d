"""An inference engine and server for quantized Mistral- and Llama-family models.

Only the names in `__all__` are public. The heavy ones are imported when first used.
"""

import importlib
from typing import TYPE_CHECKING

from halfbyte.errors import CheckpointError, RequestError

if TYPE_CHECKING:
    from halfbyte.cli.ray_app import ray_app
    from halfbyte.completion import Completion
    from halfbyte.llm import LLM
    from halfbyte.sampling import Sampling
    from halfbyte.server.endpoint import EndpointHandler

__all__ = [
    "LLM",
    "CheckpointError",
    "Completion",
    "EndpointHandler",
    "RequestError",
    "Sampling",
    "ray_app",
]

_HOMES = {
    "LLM": "halfbyte.llm",
    "Completion": "halfbyte.completion",
    "Sampling": "halfbyte.sampling",
    "EndpointHandler": "halfbyte.server.endpoint",
    "ray_app": "halfbyte.cli.ray_app",
}

if not TYPE_CHECKING:  # or a type checker would accept any misspelt name

    def __getattr__(name: str) -> object:
        if name == "__version__":
            return importlib.import_module("importlib.metadata").version(__name__)
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
