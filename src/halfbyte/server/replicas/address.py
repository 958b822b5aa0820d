"""Where Ray's proxy may listen for an application on a cluster. Nothing here imports Ray."""

from ipaddress import ip_address
from typing import NamedTuple

from halfbyte.errors import SettingError
from halfbyte.options import ServerConfig

_PROXY_SETTINGS = {
    **dict.fromkeys(("ssl_certfile", "ssl_keyfile"), "set it in Ray Serve's http_options"),
    **dict.fromkeys(
        ("ssl_ca_certs", "ssl_cert_reqs", "ssl_ciphers"), "put a reverse proxy in front of it"
    ),
    "forwarded_allow_ips": "set FORWARDED_ALLOW_IPS in the environment of its nodes",
}


class Address(NamedTuple):
    """The host and the port that the user gave. Either is None if it was left out."""

    host: str | None = None
    port: int | None = None


def check_proxy(asked: Address, host: str | None, port: int, has_key: bool) -> str:
    """Returns the host on which Ray's proxy listens, or raises if nobody asked for that address.

    A proxy keeps the address with which it started, and under a config file that is by default
    every interface. Unless the host is given, only a key makes that acceptable.
    """
    if not host:
        raise SettingError("The cluster's Ray Serve has no HTTP proxy; set its proxy_location.")
    listens = f"Ray Serve's proxy listens on {host}, port {port}"
    restart = "or restart Ray Serve with other http_options"
    if asked.host is None and not _is_loopback(host) and not has_key:
        raise SettingError(
            f"{listens}, where anyone could use the model; set an API key, give {host} as "
            f"halfbyte's host to allow that, {restart}, like host: 127.0.0.1."
        )
    if asked.host and {asked.host, host} not in ({host}, {"localhost", "127.0.0.1"}):
        raise SettingError(f"{listens}, not on {asked.host}; give {host} as the host, {restart}.")
    if asked.port and asked.port != port:
        raise SettingError(f"{listens}, not on port {asked.port}; give that port, {restart}.")
    return host


def refuse_proxy_settings(config: ServerConfig) -> None:
    """Raises for options about connections, which on a cluster are made to Ray's proxy."""
    for name, remedy in _PROXY_SETTINGS.items():
        if getattr(config, name):
            raise SettingError(
                f"--{name.replace('_', '-')} cannot be used on a Ray cluster, whose own proxy "
                f"takes the connections; {remedy}."
            )


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
