"""Keeps other sites' pages from using a server that has no key.

A page can send a POST to any address without asking, and its browser then names the page in
`Origin`. It can also point its own domain at the server (DNS rebinding) and read the replies; then
`Host` names that domain.
"""

import socket
from collections.abc import Mapping
from fnmatch import fnmatchcase
from ipaddress import IPv4Address, IPv6Address, ip_address
from urllib.parse import urlsplit

from halfbyte.api.protocol import StatusError
from halfbyte.options import ServerConfig

_PRIVATE_NAMES = ("*.localhost", "*.internal")  # nobody can register these


class OriginPolicy:
    """Decides which `Host` and `Origin` headers a server answers."""

    def __init__(self, config: ServerConfig) -> None:
        self._origins = {origin.lower() for origin in config.allowed_origins}
        self._listed_hosts = set(map(_host_in, config.allowed_hosts)) - {""}
        machine = socket.gethostname().lower()
        self._hosts = {
            *self._listed_hosts,
            *map(_host_in, self._origins - {"*"}),
            *(_host_in(config.host), machine, f"{machine}.local", *_PRIVATE_NAMES),
        }
        address = _address(config.host)
        self._on_loopback = address.is_loopback if address else config.host == "localhost"

    def check(self, headers: Mapping[str, str]) -> None:
        """Raises a 403 for a request that another site's page may have sent."""
        host, origin = headers.get("host", "").lower(), headers.get("origin", "").lower()
        from_browser = bool(origin) or "sec-fetch-site" in headers
        # On a network, programs know a server by names of which it has never heard.
        if (self._on_loopback or from_browser) and not self._is_ours(_host_in(host)):
            raise StatusError(
                403,
                f"The Host {host[:100]!r} is not a name of this server, which has no API key; "
                "start it with --api-key, or list the name in --allowed-hosts.",
            )
        own_page = (
            origin.partition("://")[2] == host
            or headers.get("sec-fetch-site") == "same-origin"  # also if a proxy has changed Host
            or _host_in(origin) in self._listed_hosts
        )
        if origin and not (own_page or self._origins & {origin, "*"}):
            raise StatusError(
                403,
                f"Pages from the Origin {origin[:100]!r} may not use this server, which has no API "
                "key; list the origin in --allowed-origins.",
            )

    def _is_ours(self, host: str) -> bool:
        """Says whether a host is an address, or a name that no stranger's DNS server controls."""
        if "." not in host or _address(host):
            return True
        return any(fnmatchcase(host, pattern) for pattern in self._hosts)


def _host_in(text: str) -> str:
    """Returns the host in an origin or in HOST:PORT, or the whole text if it is neither."""
    try:
        return (urlsplit(text if "://" in text else f"//{text}").hostname or text).removesuffix(".")
    except ValueError:
        return text


def _address(host: str) -> IPv4Address | IPv6Address | None:
    try:
        return ip_address(host)
    except ValueError:
        return None
