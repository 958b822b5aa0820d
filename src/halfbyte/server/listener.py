"""The listening socket, opened before the model is loaded so that a taken port fails at once."""

import errno
import socket
import sys

from halfbyte.errors import SettingError

_UNREAD_SECONDS = 600
_REASONS = {
    errno.EADDRINUSE: "the port is already in use; stop what holds it, or choose another --port",
    errno.EACCES: "this user may not open that port; choose a --port from 1024 up",
    errno.EADDRNOTAVAIL: "that is not an address of this machine; check --host",
}


def listen(host: str, port: int) -> socket.socket:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        listener = socket.create_server(
            address[:2], family=family, backlog=2048, dualstack_ipv6=host == "::"
        )
    except (OSError, ValueError) as error:
        reason = _REASONS.get(getattr(error, "errno", 0), f"{error}; check --host")
        raise SettingError(f"Cannot listen on {host}, port {port}: {reason}.") from None
    # Connections inherit this. Without it, a token waits for the last one's acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if sys.platform == "linux":  # or a client that never reads would keep its reply in memory
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNREAD_SECONDS * 1000)
    return listener


def url_of(listener: socket.socket, secure: bool = False) -> str:
    host, port = listener.getsockname()[:2]
    return url_at(host, port, secure)


def url_at(host: str, port: int, secure: bool = False) -> str:
    return f"http{'s' * secure}://{f'[{host}]' if ':' in host else host}:{port}"
