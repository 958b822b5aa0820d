"""The images that a user names on the command line or in a chat."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

from halfbyte.errors import SettingError

_FETCH_SECONDS = 60.0  # only the user is waiting


def read_image(name: str) -> bytes:
    """Reads and checks it now, before a model takes its time to load."""
    from halfbyte.images.decoding import decode
    from halfbyte.images.parts import naming
    from halfbyte.images.policy import ANY_PUBLIC_HOST, MediaPolicy
    from halfbyte.images.sources import Sources

    policy = MediaPolicy((ANY_PUBLIC_HOST,), any_file=True, fetch_seconds=_FETCH_SECONDS)
    with suppress(SettingError, ValueError):  # the host that was typed may be a private one
        policy = replace(policy, domains=(*policy.domains, urlsplit(name).netloc))
    with naming(f"The image {name[:200]}"):
        data = Sources(policy).read(name)
        decode(data, policy.max_pixels)
    return data


def user_message(text: str, images: Sequence[bytes]) -> dict[str, Any]:
    parts = [{"type": "image", "image": image} for image in images]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}] if parts else text}
