"""adapter_config.json: every setting is honoured, known not to matter here, or refused."""

import re
from dataclasses import dataclass
from math import sqrt
from typing import Any

from halfbyte.checkpoint.discovery import ADAPTER_CONFIG
from halfbyte.checkpoint.files import Files
from halfbyte.checkpoint.raw_config import RawConfig, is_number
from halfbyte.errors import CheckpointError

_VARIANTS = {
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "alora_invocation_tokens": "activated LoRA",
    "layer_replication": "replicated layers",
    "enable_lora": "LoRA on part of a fused layer",
}
# These are obeyed, or say how the adapter was initialized or trained, or where it runs.
_HARMLESS = (
    "use_dora",
    "use_rslora",
    "astra_config",
    "corda_config",
    "eva_config",
    "loftq_config",
    "lora_ga_config",
    "megatron_config",
    "runtime_config",
    "velora_config",
)
# The others (PiSSA, OLoRA, CorDA, LoftQ...) change the base weights before training.
_PLAIN_INITS = ("true", "false", "1", "0", "gaussian", "eva", "orthogonal", "mica", "nora")
# PEFT saved any word as the task, and LoRA computes the same under all of them. These alone mean
# that the model was trained with another head.
_OTHER_TASKS = ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS")


@dataclass(frozen=True)
class AdapterConfig:
    """An adapter's settings. Modules are named as its tensors are, without PEFT's prefix."""

    settings: RawConfig

    @classmethod
    def read(cls, files: Files) -> "AdapterConfig":
        if ADAPTER_CONFIG not in files.names:
            raise CheckpointError(
                f"{files.name} has no {ADAPTER_CONFIG}, so it is not a PEFT adapter. "
                "Give the folder that PEFT's save_pretrained wrote."
            )
        settings = RawConfig.read(files, ADAPTER_CONFIG)
        if (kind := _enum_name(settings, "peft_type") or "LORA") == "TRAINABLE_TOKENS":
            tables = map(str, cls(settings)._list("target_modules") or ["embed_tokens"])
            rows = dict.fromkeys(tables, settings.get("token_indices"))
            settings = settings.updated({"trainable_token_indices": rows, "target_modules": None})
        elif kind != "LORA":
            raise _unsupported(settings, f"is a {kind} adapter (peft_type), not LoRA")
        if (task := _enum_name(settings, "task_type")) in _OTHER_TASKS:
            raise CheckpointError(
                f"{settings.where} has task_type {task}, so it does not generate text. "
                "Use an adapter trained for CAUSAL_LM."
            )
        init = settings.get("init_lora_weights", True)
        if str(init).lower() not in _PLAIN_INITS:
            raise _unsupported(settings, f"needs base weights altered by init_lora_weights {init}")
        for key, value in settings.values.items():
            # PEFT switches on each new variant with such a key.
            is_switch = key.startswith("use_") or key.endswith("_config")
            if value and (key in _VARIANTS or (is_switch and key not in _HARMLESS)):
                raise _unsupported(settings, f"uses {_VARIANTS.get(key, 'a LoRA variant')} ({key})")
        config = cls(settings)
        if bare := [n for n in config._list("target_parameters") if not str(n).endswith(".weight")]:
            names = ", ".join(sorted(map(str, bare)))
            raise _unsupported(
                settings, f"adapts experts or other bare parameters ({names} in target_parameters)"
            )
        return config

    @property
    def only_embeds(self) -> bool:
        return _enum_name(self.settings, "task_type") == "FEATURE_EXTRACTION"

    @property
    def ties_weights(self) -> bool:
        return self.settings.flag("ensure_weight_tying")

    @property
    def trained_tokens(self) -> dict[str, list[int]]:
        """The rows that were trained whole, by the end of their module's name."""
        given = self.settings.get("trainable_token_indices") or {}
        by_module = given if isinstance(given, dict) else {"embed_tokens": given}
        for rows in by_module.values():
            if not (isinstance(rows, list) and all(type(row) is int and row >= 0 for row in rows)):
                self.settings.reject("trainable_token_indices", "made of lists of token ids")
        return {name: rows for name, rows in by_module.items() if rows}

    def rank(self, module: str) -> int:
        holder, key = self._setting(module, "rank_pattern", "r")
        return holder.count(key, 8)

    def scale(self, module: str) -> float:
        holder, key = self._setting(module, "alpha_pattern", "lora_alpha")
        alpha, rank = holder.get(key, 8), self.rank(module)
        if not is_number(alpha) or not abs(alpha) < 1e38:
            holder.reject(key, "a number")
        return float(alpha) / (sqrt(rank) if self.settings.flag("use_rslora") else rank)

    def saves_copy_of(self, module: str) -> bool:
        """Whether training gave the module a weight of its own, no longer tied to any other."""
        return any(module.endswith(str(name)) for name in self._list("modules_to_save"))

    def saves_whole(self, module: str) -> bool:
        """Whether modules_to_save names the module or one that it is part of."""
        return any(f".{name}." in f".{module}." for name in self._list("modules_to_save"))

    def lists(self, module: str, layer: int | None) -> bool:
        """Whether the config says that this matrix has a LoRA, where `targets` only allows one."""
        if not self.settings.get("target_modules") or self.saves_copy_of(module):
            return False
        return (layer is not None or not self._targets_all) and self.targets(module, layer)

    def targets(self, module: str, layer: int | None) -> bool:
        if self._targets_weight(module):
            return True
        if self._selects("exclude_modules", module):
            return False
        wanted = self.settings.get("target_modules")
        if self._targets_all or module in self._list("target_modules"):
            return True
        layers = self._list("layers_to_transform")
        in_layers = isinstance(wanted, str) or not layers or layer in layers
        return in_layers and self._selects("target_modules", module)

    def _targets_weight(self, module: str) -> bool:
        """Whether it is targeted by its weight, as a router is, which is no linear layer."""
        return any(f".{module}.weight".endswith(f".{n}") for n in self._list("target_parameters"))

    @property
    def _targets_all(self) -> bool:
        wanted = self._list("target_modules")
        if not wanted and self._list("target_parameters"):
            return False
        return [str(name).lower() for name in wanted] in ([], ["all-linear"])

    def _selects(self, key: str, module: str) -> bool:
        if isinstance(pattern := self.settings.get(key), str):
            return self._matches(key, pattern, module)
        return any(f".{module}".endswith(f".{name}") for name in self._list(key))

    def _setting(self, module: str, patterns_key: str, key: str) -> tuple[RawConfig, str]:
        """The first pattern that matches the end of the module's name, or the common value."""
        patterns = self.settings.section(patterns_key)
        module += ".weight" if self._targets_weight(module) else ""
        for pattern in patterns.values:
            if self._matches(patterns_key, rf"(.*\.)?({pattern})", module):
                return patterns, pattern
        return self.settings, key

    def _matches(self, key: str, pattern: str, module: str) -> bool:
        try:
            return re.fullmatch(pattern, module) is not None
        except re.error:
            self.settings.reject(key, "made of valid regular expressions")

    def _list(self, key: str) -> list[Any]:
        value = self.settings.get(key, [])
        return value if isinstance(value, list) else [value]


def _enum_name(settings: RawConfig, key: str) -> str:
    """Reads "LORA", "lora" or "PeftType.LORA" as the first of these."""
    return settings.text(key, "").rpartition(".")[2].strip().upper()


def _unsupported(settings: RawConfig, what: str) -> CheckpointError:
    return CheckpointError(
        f"{settings.where} {what}, which is not supported. "
        "Merge the adapter into its base with PEFT and load the result."
    )
