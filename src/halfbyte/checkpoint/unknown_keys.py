"""Refuses settings that halfbyte does not know, since any of them may change the arithmetic."""

import reprlib
from collections.abc import Collection, Iterable
from typing import NamedTuple

from halfbyte.errors import CheckpointError


class UnknownKey(NamedTuple):
    """A key that is set in a checkpoint, and is neither obeyed nor known to be harmless."""

    where: str  # the file, as messages name it
    key: str  # as --ignore-config-keys takes it
    value: object


def refuse_unknown_keys(
    unknown: Iterable[UnknownKey], ignored: Collection[str], notes: list[str]
) -> None:
    """Raises `CheckpointError` unless the user has named every one of these keys as harmless."""
    found = list(unknown)
    if refused := [entry for entry in found if entry.key not in ignored]:
        where, key, value = refused[0]
        keys = list(dict.fromkeys(entry.key for entry in found))
        raise CheckpointError(
            f"{where} sets {key} to {reprlib.repr(value)}, which halfbyte does not know, and "
            "ignoring it could give wrong answers. If it does not change what the model computes, "
            f"add --ignore-config-keys {','.join(keys)} (in Python, ignore_config_keys={keys})."
        )
    notes += (f"{entry.key} in {entry.where} is ignored, as asked." for entry in found)
