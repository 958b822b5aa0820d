"""Where a request's images may come from, and how many and how large they may be."""

import ipaddress
import re
from dataclasses import dataclass
from pathlib import Path

from halfbyte.errors import SettingError

ANY_PUBLIC_HOST = "*"

# Narrower than any URL standard, so that no two parsers can read different hosts in it.
_AUTHORITY = re.compile(
    r"(?P<host>[a-z0-9_-]+(?:\.[a-z0-9_-]+)*\.?|\[[0-9a-f:.]+\])(?::(?P<port>[0-9]{1,5}))?",
    re.ASCII | re.IGNORECASE,
)


@dataclass(frozen=True)
class MediaPolicy:
    """By default a request brings its images with it, as data URLs.

    Attributes:
        domains: Hosts that may be fetched from: "example.com" on any port, "example.com:8080",
            "*.example.com" for its subdomains, or "*" for any host at a public address.
        folder: Paths and `file:` URLs may name files under it.
        any_file: The user typed the source, which may name any file.

    Raises:
        SettingError: A domain is not a host, or the folder does not exist.
    """

    domains: tuple[str, ...] = ()
    folder: Path | None = None
    any_file: bool = False
    max_images: int = 32  # in one prompt; 0 serves text only
    max_bytes: int = 20 * 2**20  # of one file
    max_total_bytes: int = 48 * 2**20  # of a prompt's files
    max_pixels: int = 2**26  # of one image, before it is resized
    fetch_seconds: float = 10.0  # for all of a prompt's downloads together

    def __post_init__(self) -> None:
        for domain in self.domains:
            _rule(domain)
        if self.folder is not None and not self.folder.is_dir():
            raise SettingError(f"The allowed media path {str(self.folder)!r} is not a folder.")
        if self.max_images < 0:
            raise SettingError(f"The limit on images must be 0 or more, not {self.max_images}.")

    def names(self, host: str, port: int) -> bool:
        """Whether the host is allowed by name, and so at whatever address."""
        return any(
            host.endswith(name[1:]) if name.startswith("*.") else host == name
            for name, only in map(_rule, self.domains)
            if only in (None, port)
        )


def host_and_port(authority: str) -> tuple[str, int | None]:
    """One spelling for each host, an IPv6 address without its brackets. Raises ValueError."""
    if not (match := _AUTHORITY.fullmatch(authority)):
        raise ValueError(authority)
    host, port = match["host"].lower(), int(match["port"]) if match["port"] else None
    if port is not None and not 0 < port < 2**16:
        raise ValueError(authority)
    if host.startswith("["):
        return str(ipaddress.IPv6Address(host[1:-1])), port
    return host.removesuffix("."), port


def _rule(domain: str) -> tuple[str, int | None]:
    if domain == ANY_PUBLIC_HOST:
        return domain, None
    try:
        name = domain.removeprefix("*.")
        bare_ipv6 = name.count(":") > 1 and not name.startswith("[")
        host, port = host_and_port(f"[{name}]" if bare_ipv6 else name)
    except (ValueError, AttributeError):
        raise SettingError(
            f"The allowed media domain {domain!r} is not a host. Write one like example.com, "
            "example.com:8080 or *.example.com, in ASCII, with no scheme or path."
        ) from None
    return ("*." + host if domain.startswith("*.") else host), port
