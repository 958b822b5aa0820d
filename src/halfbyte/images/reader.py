"""Reads a conversation's images, and puts each one's tokens where the chat format left its mark."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace

from halfbyte.errors import ContextLengthError, RequestError
from halfbyte.image import Image, PlacedImage
from halfbyte.images.layout import ImageLayout, TextOnly
from halfbyte.images.parts import ImagePart, naming
from halfbyte.images.policy import MediaPolicy
from halfbyte.images.sources import Source, Sources


class _WeightedSemaphore:
    """A semaphore from which threads take several places at a time, each in its turn."""

    def __init__(self, places: int) -> None:
        self._places = places
        self._free = threading.Semaphore(places)
        self._door = threading.Lock()  # or two could each take half of what both need

    @contextmanager
    def taking(self, count: int) -> Iterator[None]:
        with ExitStack() as taken:
            with self._door:
                for _ in range(min(count, self._places)):
                    taken.enter_context(self._free)
            yield


_decoding = threading.BoundedSemaphore(4)  # the largest image takes most of a gigabyte meanwhile
_preparing = _WeightedSemaphore(48)  # for images of up to 50 MB each, in unfinished prompts


@dataclass(frozen=True)
class ImageReader:
    """Reads the images of one model's prompts. Pillow is imported with the first image."""

    layout: ImageLayout | TextOnly = field(default_factory=TextOnly)
    policy: MediaPolicy = field(default_factory=MediaPolicy)
    max_tokens: int | None = None  # a longer prompt is refused, its other images unread
    pixels: bool = True  # False when only the ids are wanted

    def admit(self, parts: Sequence[ImagePart]) -> ImageLayout:
        """Returns the layout, or raises any refusal for which no image needs to be read."""
        if isinstance(self.layout, TextOnly):
            raise RequestError(
                f"{parts[0].where} is an image, but this model takes no images. {self.layout.why}"
            )
        if len(parts) > self.policy.max_images:
            raise RequestError(
                f"The prompt has {len(parts)} image{'s' * (len(parts) > 1)}, and the limit on "
                f"images is {self.policy.max_images}; send fewer, or raise a server's "
                "--limit-mm-per-prompt."
            )
        return self.layout

    def place(
        self, marked: Sequence[int], parts: Sequence[ImagePart]
    ) -> tuple[list[int], tuple[PlacedImage, ...]]:
        """Expands each image token in `marked` to the tokens of the next of `parts`."""
        layout = self.admit(parts)
        with _preparing.taking(len(parts) if self.pixels else 0):
            return self._expand(marked, parts, layout)

    def _expand(
        self, marked: Sequence[int], parts: Sequence[ImagePart], layout: ImageLayout
    ) -> tuple[list[int], tuple[PlacedImage, ...]]:
        marks = [index for index, token in enumerate(marked) if token == layout.mark_id]
        if len(marks) != len(parts):
            raise RequestError(
                f"The model's chat template wrote {len(marks)} image tokens for {len(parts)} "
                "images; give it a template that writes one for each, with --chat-template."
            )
        sources = Sources(self.policy)
        known: dict[object, tuple[list[int], PlacedImage | None]] = {}
        ids, placed = list(marked[: marks[0]]), []
        for part, mark, end in zip(parts, marks, [*marks[1:], len(marked)], strict=True):
            key = part.source if isinstance(part.source, Source) else id(part.source)
            if key not in known:
                with naming(f"The image at {part.where}"):
                    known[key] = self._read(part.source, sources, layout)
            tokens, image = known[key]
            if image:
                placed.append(_moved(image, len(ids)))
            ids += [*tokens, *marked[mark + 1 : end]]
            if self.max_tokens is not None and len(ids) > self.max_tokens:
                raise ContextLengthError(
                    f"at least {len(ids)}",
                    self.max_tokens,
                    f"the image at {part.where} takes {len(tokens)}, so send fewer or smaller "
                    "images, or less text",
                )
        return ids, tuple(placed)

    def _read(
        self, source: object, sources: Sources, layout: ImageLayout
    ) -> tuple[list[int], PlacedImage | None]:
        """Returns an image's tokens, and if pixels are wanted, its place among them."""
        from halfbyte.images.decoding import decode
        from halfbyte.images.resizing import to_pixels

        if isinstance(source, Source):
            source = sources.read(source)
        with _decoding:
            picture = decode(source, self.policy.max_pixels)
            columns, rows = layout.config.grid(*picture.size)
            image = Image.of(to_pixels(picture, layout.config)) if self.pixels else None
        tokens, places = layout.tokens(columns, rows)
        return tokens, PlacedImage(image, tuple(places), columns) if image else None


def without_start(images: Sequence[PlacedImage], count: int) -> tuple[PlacedImage, ...]:
    """Returns the images of a prompt that loses its first `count` tokens."""
    if not count:
        return tuple(images)
    kept = [placed for placed in images if placed.positions[-1] >= count]
    if kept and kept[0].positions[0] < count:
        raise RequestError(
            "Truncating the prompt would cut through an image; keep more tokens, or leave that "
            "image out."
        )
    return tuple(_moved(placed, -count) for placed in kept)


def _moved(placed: PlacedImage, tokens: int) -> PlacedImage:
    return replace(placed, positions=tuple(at + tokens for at in placed.positions))
