"""A custom handler for Hugging Face Inference Endpoints, in place of the transformers pipeline."""

import os
from collections.abc import Mapping
from typing import Any

from halfbyte.api.endpoint import PipelineCall
from halfbyte.frontend.interrupts import interruptible
from halfbyte.llm import LLM, request_path


class EndpointHandler:
    """Makes a repository's whole handler.py `from halfbyte import EndpointHandler`.

    Args:
        path: The model's folder, which the endpoint passes; or anything else that `LLM` takes.
        options: The keyword arguments of `LLM`, for a subclass to set.
    """

    def __init__(self, path: str | os.PathLike[str] = ".", **options: Any) -> None:
        self.llm = LLM(path, **options)

    @interruptible
    def __call__(self, data: Mapping[str, Any]) -> list[Any]:
        """Returns `[{"generated_text": ...}]` for a text or a chat, and a list of those for a list.

        Raises:
            RequestError: The payload cannot be served. The endpoint makes that a 400.
        """
        frontend, local = request_path(self.llm)
        call = PipelineCall(frontend, data)
        local.complete(call.generations)
        return call.reply()
