"""Finds a GGUF model's vision part, which llama.cpp keeps in a file named `mmproj`.

Nothing inside that file says which model it is for, and several models' parts have the same
shapes. So it must be named after the model, or lie among files of that model alone.
"""

import re
from pathlib import PurePosixPath

from halfbyte.checkpoint.discovery import gguf_model_name, gguf_models
from halfbyte.checkpoint.files import Files
from halfbyte.errors import CheckpointError

_PROJECTOR = re.compile(r"(.*/)?(?!\.)[^/]*mmproj[^/]*\.gguf", re.IGNORECASE)
_PREFERRED_TYPES = ("f16", "fp16", "bf16", "f32", "fp32")


def find_projector(files: Files, model: str) -> str | None:
    """Raises CheckpointError if there is one that may or may not be the model's."""
    folders = (PurePosixPath(model).parent, PurePosixPath())
    nearby = [
        name
        for name in sorted(files.names)
        if _PROJECTOR.fullmatch(name) and PurePosixPath(name).parent in folders
    ]
    own = [name for name in nearby if gguf_model_name(name) == gguf_model_name(model)]
    unnamed = [name for name in nearby if not gguf_model_name(name)]
    for folder in folders:
        here = [name for name in unnamed if PurePosixPath(name).parent == folder]
        models = (name for name in gguf_models(files) if PurePosixPath(name).is_relative_to(folder))
        if not own and set(map(gguf_model_name, models)) <= {gguf_model_name(model)}:
            own = here
    if unnamed and not own:
        raise CheckpointError(
            f"{unnamed[0]} could belong to another model in its folder. If it is this one's, "
            f"name it mmproj-{PurePosixPath(model).name}."
        )
    return min(own, key=_preference, default=None)


def _preference(file: str) -> int:
    words = re.split(r"[\W_]", file.lower())
    ranks = (rank for rank, kind in enumerate(_PREFERRED_TYPES) if kind in words)
    return next(ranks, len(_PREFERRED_TYPES))
