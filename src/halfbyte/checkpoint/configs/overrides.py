"""The entries that a user lays over a checkpoint's config. Each takes effect or is refused."""

from collections.abc import Mapping
from typing import Any

from halfbyte.checkpoint.raw_config import RawConfig
from halfbyte.errors import SettingError

_ROPE_SECTIONS = ("rope_scaling", "rope_parameters")
_WRAPPERS_OWN = ("model_type", "architectures", "quantization_config", "text_config")


class Overrides:
    """A top-level entry reaches a nested language model too. `text_config` is merged into that."""

    def __init__(self, entries: Mapping[str, Any] | None) -> None:
        self.entries = RawConfig(entries or {}, "--hf-overrides")
        self._nested = self.entries.section("text_config").values
        self._nests = False

    def laid_over(self, config: RawConfig) -> RawConfig:
        entries = {key: v for key, v in self.entries.values.items() if key != "text_config"}
        return self._apply(config, entries)

    def laid_over_text(self, config: RawConfig) -> RawConfig:
        entries = {key: v for key, v in self.entries.values.items() if key not in _WRAPPERS_OWN}
        self._nests = True
        return self._apply(config, entries | dict(self._nested))

    def refuse_unread(self, where: str) -> None:
        """Comes after all the reading, and raises `SettingError` for an entry that nothing read."""
        # A tower reads the file itself.
        read = self.entries.asked - {"vision_config", None if self._nests else "text_config"}
        if unread := [key for key in (*self.entries.values, *self._nested) if key not in read]:
            raise SettingError(
                f"--hf-overrides sets {unread[0]}, which would have no effect on {where}; "
                "correct its name or remove it."
            )

    def _apply(self, config: RawConfig, entries: dict[str, Any]) -> RawConfig:
        if not entries:
            return config
        values, given = dict(config.values), RawConfig(entries, self.entries.where)
        if entries.keys() & {"rope_theta", *_ROPE_SECTIONS}:
            # RoPE can be stated in three places, and the file's must not outrank the user's.
            sections = [config.section(key) for key in _ROPE_SECTIONS]
            holders = [*map(given.section, _ROPE_SECTIONS), given, *sections, config]
            if theta := next((h.get("rope_theta") for h in holders if "rope_theta" in h), None):
                entries = entries | {"rope_theta": theta}
            for key, section in zip(_ROPE_SECTIONS, sections, strict=True):
                kept = {k: v for k, v in section.values.items() if k != "rope_theta"}
                values[key] = {} if entries.keys() & {*_ROPE_SECTIONS} else kept
        where = f"{config.where} with --hf-overrides"
        return RawConfig(values | entries, where, self.entries.asked)
