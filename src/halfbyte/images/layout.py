"""The tokens that stand for an image.

    [IMG] [IMG] [IMG] [IMG_BREAK]
    [IMG] [IMG] [IMG] [IMG_END]

Only the [IMG] positions take the image's features.
"""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from halfbyte.checkpoint.config import ImageConfig

logger = logging.getLogger(__name__)

_MARKERS = ("[IMG]", "[IMG_BREAK]", "[IMG_END]")


@dataclass(frozen=True)
class TextOnly:
    """Stands in for the layout of a model that takes no images."""

    why: str = "It has no vision part."


@dataclass(frozen=True)
class ImageLayout:
    config: ImageConfig
    image_id: int
    break_id: int
    end_id: int
    as_mistral_common: bool  # or else as transformers

    def grid(self, width: int, height: int) -> tuple[int, int]:
        """Returns the columns and rows of tokens for an image of this size."""
        ratio = max(max(width, height) / self.config.longest_side, 1)
        whole = round if self.as_mistral_common else math.floor
        columns, rows = (
            math.ceil(max(whole(side / ratio), 1) / self.config.token_side)
            for side in (width, height)
        )
        return columns, rows

    def tokens(self, width: int, height: int) -> list[int]:
        columns, rows = self.grid(width, height)
        return [*(([self.image_id] * columns + [self.break_id]) * rows)[:-1], self.end_id]


def find_layout(
    config: ImageConfig, controls: Mapping[str, int], longest: int | None, as_mistral_common: bool
) -> ImageLayout | TextOnly:
    """Returns the layout for a tokenizer with these control tokens and this `longest` side.

    The tokenizer outranks the configs, except that the tower sets the largest size.
    """
    ids = []
    declared_ids = config.image_id, config.break_id, config.end_id
    for marker, declared in zip(_MARKERS, declared_ids, strict=True):
        token = controls.get(marker, declared)
        if token is None or token not in controls.values():  # or text could spell it
            why = (
                f"Its tokenizer has no {marker} token; copy the tokenizer files from the model "
                "that it was made from."
            )
            logger.warning("This model will take text but no images. %s", why)
            return TextOnly(why)
        ids.append(token)
    if longest and longest < config.longest_side:
        config = replace(config, longest_side=longest)
    image_id, break_id, end_id = ids
    return ImageLayout(config, image_id, break_id, end_id, as_mistral_common)
