"""The parts of a message that are images, in the spellings of OpenAI, vLLM and transformers."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from halfbyte.errors import RequestError

_TYPES = ("image_url", "input_image", "image", "image_pil")
_KEYS = ("image_url", "image", "image_pil", "url", "path")
_STRAY_KEYS = ("images", "image", "image_url")  # the first is Ollama's
_OTHER_MEDIA = ("audio", "audios", "audio_url", "input_audio", "video", "videos", "video_url")


class ImageError(Exception):
    """What is wrong with an image, as the rest of a sentence that begins by naming it."""


@dataclass(frozen=True)
class ImagePart:
    where: str  # for errors
    source: Any = field(repr=False)  # a URL, a `Path`, a file's bytes or a Pillow image


@contextmanager
def naming(where: str) -> Iterator[None]:
    try:
        yield
    except ImageError as error:
        raise RequestError(f"{where} {error}") from None


def is_image(part: object) -> bool:
    return (
        isinstance(part, Mapping) and isinstance(kind := part.get("type"), str) and kind in _TYPES
    )


def parse_image(part: Mapping[str, Any], where: str) -> ImagePart:
    source = next((part[key] for key in _KEYS if part.get(key) is not None), None)
    if isinstance(source, Mapping):
        source = source.get("url")
    if isinstance(source, os.PathLike):
        source = Path(os.fsdecode(source))
    return ImagePart(where, source)


def refuse_stray_image(fields: Mapping[Any, Any], where: str) -> None:
    """Raises for an image, sound or film under an unknown key, which the model would never get."""
    if key := next((key for key in _OTHER_MEDIA if fields.get(key)), None):
        raise RequestError(
            f"{where}.{key} is not supported, nor is any audio or video. Send text or images."
        )
    if key := next((key for key in _STRAY_KEYS if fields.get(key)), None):
        raise RequestError(
            f"{where}.{key} is not where an image goes; make it a part of the content, like "
            '{"type": "image_url", "image_url": {"url": "..."}}.'
        )


def has_images(messages: object) -> bool:
    """Says whether any message holds an image. The messages may be unchecked JSON."""
    return isinstance(messages, list | tuple) and any(map(_has_images, messages))


def without_images(messages: object) -> object:
    """Returns the messages without their images. They may be unchecked JSON."""
    if not isinstance(messages, list | tuple):
        return messages
    return [
        {**message, "content": [part for part in message["content"] if not is_image(part)]}
        if _has_images(message)
        else message
        for message in messages
    ]


def _has_images(message: object) -> bool:
    content = message.get("content") if isinstance(message, Mapping) else None
    return isinstance(content, list | tuple) and any(map(is_image, content))
