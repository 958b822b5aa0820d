"""Gathers a checkpoint's quantization settings from its config and its quantizer's own files."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from halfbyte.checkpoint.files import Files
from halfbyte.checkpoint.raw_config import RawConfig
from halfbyte.checkpoint.unknown_keys import UnknownKey
from halfbyte.quant.config_keys import unknown_settings
from halfbyte.quant.declared import Declared, read_declared, refuse_rotations, rotations_refusal

CONFIG_SECTIONS = ("quantization_config", "compression_config", "quantization")
_FILES = (
    *("quantize_config.json", "quant_config.json", "quantization_config.json"),
    "hf_quant_config.json",
)
# The weights beside such a file look like any others, but expect rotated inputs.
_ROTATION_FILE = re.compile(
    r"(hadamard\w*|(rotations?|quarot|spinquant)(_config|_matrices)?|flat_matrices)"
    r"\.(json|safetensors|pt|pth|bin|npz)"
)


def read_quantization(
    files: Files, configs: Sequence[RawConfig], notes: list[str]
) -> tuple[Declared, tuple[UnknownKey, ...]]:
    """Returns what the settings declare, and the keys among them that halfbyte does not know.

    `configs` are the model's own, which come before the quantizer's files. Every copy of the
    settings is checked, since other programs differ in which one they read.
    """
    if name := min(filter(_ROTATION_FILE.fullmatch, files.names), default=None):
        raise rotations_refusal(files.describe(name))
    for config in configs:
        refuse_rotations(config.values, config.where)
    stated = [
        _flattened(config.section(key))
        for config in configs
        for key in CONFIG_SECTIONS
        # The last of these keys is a plain word, under which some configs name their method.
        if config.get(key) and not (key == "quantization" and isinstance(config.get(key), str))
    ]
    beside = {n: _flattened(RawConfig.read(files, n)) for n in _FILES if n in files.names}
    copies = [*stated, *beside.values()]
    if not copies:
        return Declared(), ()
    each = [(copy, read_declared(copy.values, copy.where)) for copy in copies]  # any may refuse
    versions = {own.gptq_version for copy, own in each if "checkpoint_format" in copy} - {None}
    unknown = (UnknownKey(c.where, *entry) for c in copies for entry in unknown_settings(c.values))

    settings = copies[0]
    for name, own in beside.items():
        if own.get("quant_method") in (None, settings.get("quant_method")):
            settings = settings.with_defaults(own.values)
            notes.extend(
                f"{key} is {settings.get(key)} in {settings.where}, but {own.get(key)} in {name}; "
                "following the tensors."
                for key in ("bits", "group_size", "sym", "desc_act", "checkpoint_format")
                if key in own and own.get(key) != settings.get(key)
            )
    declared = read_declared(settings.values, settings.where)
    if len(versions) > 1:  # the zero points themselves must then show how they are stored
        declared = replace(declared, gptq_version=None)
    return declared, tuple(unknown)


def _flattened(settings: RawConfig) -> RawConfig:
    """Lifts the settings that ModelOpt and transformers 4.45 put one level further down."""
    values = dict(settings.values)
    for key in CONFIG_SECTIONS:
        if isinstance(values.get(key), Mapping):
            values |= values.pop(key)
    return RawConfig(values, settings.where)
