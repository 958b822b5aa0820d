"""The tokens that stand for an image. Only the repeated ones take its features.

Mistral  [IMG] [IMG] [IMG_BREAK] [IMG] [IMG] [IMG_END]
Qwen3.5  <|vision_start|> <|image_pad|> ... <|vision_end|>
Gemma 3  <start_of_image> <image_soft_token> ... <end_of_image>, between empty lines
Gemma 4  <|image> <|image|> ... <image|>
"""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace

from halfbyte.checkpoint.config import ImageConfig

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TextOnly:
    """Stands in for the layout of a model that takes no images."""

    why: str = "It has no vision part."


@dataclass(frozen=True)
class ImageLayout:
    config: ImageConfig
    ids: Mapping[str, int]  # by the fields of `Markers`

    @property
    def written_ids(self) -> list[int]:
        """What a chat template writes for an image."""
        return [self.ids[role] for role in self.config.markers.template_writes]

    @property
    def mark_id(self) -> int:
        """The one of those tokens that `tokens` replaces."""
        return self.ids["image" if "image" in self.config.markers.template_writes else "start"]

    def tokens(self, columns: int, rows: int) -> tuple[list[int], list[int]]:
        """Returns the ids for a grid of tokens, and the places among them that take features."""
        ids, written = self.ids, self.config.markers.template_writes
        framed = "start" in written and "end" in written
        start, end, row_break = (
            [ids[role]] if role in ids and not framed else []
            for role in ("start", "end", "row_break")
        )
        tokens, places = start, list[int]()
        for row in range(1, rows + 1):
            places += range(len(tokens), len(tokens) + columns)
            tokens += [ids["image"]] * columns + (row_break if row < rows else end)
        return tokens, places


def find_layout(
    config: ImageConfig,
    controls: Mapping[str, int],
    rows: int | None,
    longest: int | None,
    as_mistral_common: bool,
) -> ImageLayout | TextOnly:
    """Returns the layout for a tokenizer with these control tokens and this `longest` side.

    The tokenizer outranks the configs, except that the tower sets the largest size. `rows` are
    those of the model's embedding.
    """
    ids, markers = {}, config.markers
    declared_ids = {
        "image": config.image_id,
        "start": config.start_id,
        "row_break": config.break_id,
        "end": config.end_id,
    }
    for role, declared in declared_ids.items():
        if not (marker := getattr(markers, role)):
            continue
        token = controls.get(marker, declared)
        is_control = token in controls.values()  # or text could spell it
        if role == "image" and role not in markers.template_writes:
            # Its row is never read, and Gemma 3's GGUF files have neither the row nor the token.
            ids[role] = token if token and is_control and (not rows or token < rows) else 0
        elif token is not None and is_control:
            ids[role] = token
        else:
            why = (
                f"Its tokenizer has no {marker} token; copy the tokenizer files from the model "
                "that it was made from."
            )
            logger.warning("This model will take text but no images. %s", why)
            return TextOnly(why)
    longest = min(longest or config.longest_side, config.longest_side)
    config = replace(config, longest_side=longest, as_mistral_common=as_mistral_common)
    return ImageLayout(config, ids)
