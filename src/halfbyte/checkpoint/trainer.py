"""Chooses among the checkpoint-N folders that transformers' Trainer leaves in its output folder."""

import re
from contextlib import suppress

from halfbyte.checkpoint.discovery import ADAPTER_CONFIG, gguf_models, holds_weights
from halfbyte.checkpoint.files import Files, subfolder
from halfbyte.checkpoint.raw_config import RawConfig
from halfbyte.errors import CheckpointError

_SAVED = re.compile(r"(checkpoint-(\d+))/(adapter_|pytorch_)?model[^/]*\.(safetensors|bin)")
_STATE = "trainer_state.json"


def chosen_checkpoint(files: Files, notes: list[str]) -> Files:
    """Returns the best checkpoint that the state names, else the latest, or else `files`."""
    steps = {match[1]: int(match[2]) for name in files.names if (match := _SAVED.fullmatch(name))}
    if not steps or ADAPTER_CONFIG in files.names or holds_weights(files) or gguf_models(files):
        return files
    # The state is written last, so a folder without one may still be being saved.
    latest = max(steps, key=lambda name: (f"{name}/{_STATE}" in files.names, steps[name]))
    best = ""
    for state in files.names & {_STATE} or files.names & {f"{latest}/{_STATE}"}:
        with suppress(CheckpointError):
            path = RawConfig.read(files, state).text("best_model_checkpoint", "")
            best = re.split(r"[/\\]", path.rstrip("/\\"))[-1]
    why = f"the best that {_STATE} names" if best in steps else "the latest"
    name = best if best in steps else latest
    notes.append(f"{files.name} holds a Trainer's checkpoints; {name} is used, which is {why}.")
    return subfolder(files, name)
