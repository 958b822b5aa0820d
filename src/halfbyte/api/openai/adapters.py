"""vLLM's routes that load and unload adapters, which are open only if a folder is named."""

import os
from pathlib import Path

from pydantic import Field

from halfbyte.api.bodies import Body, JsonObject
from halfbyte.api.openai.requests import PLACEHOLDER_MODELS
from halfbyte.api.protocol import ServedModel, StatusError
from halfbyte.errors import CheckpointError, FieldError
from halfbyte.frontend.adapter_loader import AdapterLoader
from halfbyte.turns import waiting


class UnloadBody(Body):
    lora_name: str = Field(min_length=1, max_length=256)


class LoadBody(UnloadBody):
    lora_path: str = Field(min_length=1, max_length=4096)
    load_inplace: bool = False


def load_adapter(model: ServedModel, data: JsonObject) -> str:
    """Loads an adapter from under --adapter-folder. With `load_inplace` it may replace one."""
    (loader, folder), body = _loader(model), LoadBody.parse(data)
    if body.lora_name in (*PLACEHOLDER_MODELS, *model.names, model.root):
        raise FieldError("lora_name", "means the model itself; choose another.")
    path = _inside(folder, body.lora_path)
    try:
        with waiting():
            loader.load(body.lora_name, str(path), replace=body.load_inplace)
    except CheckpointError as error:
        raise StatusError(400, str(error), "lora_path") from None
    return f"Success: LoRA adapter '{body.lora_name}' added successfully."


def unload_adapter(model: ServedModel, data: JsonObject) -> str:
    """Unloads an adapter. Its running requests still finish."""
    (loader, _), name = _loader(model), UnloadBody.parse(data).lora_name
    with waiting():
        if not loader.unload(name):
            raise StatusError(404, f"No adapter {name!r} is loaded; see /v1/models.", "lora_name")
    return f"Success: LoRA adapter '{name}' removed successfully."


def _loader(model: ServedModel) -> tuple[AdapterLoader, Path]:
    if model.parent is not None:
        raise FieldError("model", "is not read on this route; name the adapter in lora_name.")
    if model.adapter_loader is None or model.adapter_folder is None:
        message = "This server loads no adapters while it runs; start it with --adapter-folder."
        raise StatusError(403, message)
    return model.adapter_loader, model.adapter_folder


def _inside(folder: Path, given: str) -> Path:
    """Follows links first. A path outside gets one answer, whether or not it exists."""
    path = None if "\0" in given else Path(os.path.realpath(folder / given))
    if path is None or not path.is_relative_to(folder.resolve()):
        raise StatusError(403, "lora_path must lie under --adapter-folder.", "lora_path")
    if not os.path.exists(path):  # noqa: PTH110  (Path's raises for a name that is too long)
        raise StatusError(404, f"lora_path {given!r} does not exist.", "lora_path")
    return path
