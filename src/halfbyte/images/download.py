"""Fetches an image from an allowed host.

The URL is parsed once, and the socket goes to the very address that was checked. That is why this
uses no HTTP library of a higher level, which would also bring proxies, cookies and .netrc with it.
"""

import http.client
import ipaddress
import re
import socket
import ssl
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cache
from typing import Any, NamedTuple
from urllib.parse import quote, urljoin

import certifi

from halfbyte.images.parts import ImageError
from halfbyte.images.policy import ANY_PUBLIC_HOST, MediaPolicy, host_and_port

_URL = re.compile(r"http(s?)://([^/?#]*)/?([^#]*)(?:#.*)?", re.ASCII | re.IGNORECASE | re.DOTALL)
_LONGEST_URL = 16_384
_REDIRECTS = (301, 302, 303, 307, 308)
_MOST_REDIRECTS = 5
_HEADERS = {"User-Agent": "halfbyte", "Accept": "image/png,image/jpeg,image/webp,image/gif"}
_NAT64 = ipaddress.IPv6Network("64:ff9b::/96")
_PIECE_BYTES = 2**16


class _Target(NamedTuple):
    secure: bool
    host: str
    port: int
    path: str


def download(url: str, policy: MediaPolicy, most: int, deadline: float) -> bytes:
    """Returns the body's first `most` bytes, by `deadline` on the monotonic clock."""
    for redirects in range(_MOST_REDIRECTS + 1):
        target = _parse(url)
        place = f"{target.host}:{target.port}"
        origin = f"{'is redirected to' if redirects else 'is on'} {place!r}"
        try:
            addresses = _allowed_addresses(target, policy, deadline)
            if not addresses:
                raise ImageError(
                    f"{origin}, which is not a host that images may be fetched from; send a data "
                    "URL, or name the host in --allowed-media-domains (allowed_media_domains in "
                    "Python)."
                )
            with _get(target, addresses, deadline) as response:
                if response.status == 200:
                    return _read(response, most)
                location = response.getheader("Location")
                if response.status not in _REDIRECTS or not location:
                    raise ImageError(f"{origin}, which answered {response.status}; check the URL.")
            url = urljoin(url, location.encode("latin-1").decode(errors="surrogateescape"))
        except (OSError, ValueError, http.client.HTTPException) as error:
            if time.monotonic() >= deadline:
                fault = f"did not send it within the {policy.fetch_seconds:g} seconds allowed"
            else:  # never the error's own text, which can quote what the host sent
                fault = f"failed ({getattr(error, 'strerror', None) or type(error).__name__})"
            raise ImageError(f"{origin}, which {fault}; try again, or send a data URL.") from None
    raise ImageError(f"is redirected more than {_MOST_REDIRECTS} times; give its final URL.")


def _parse(url: str) -> _Target:
    with suppress(ValueError):
        if len(url) <= _LONGEST_URL and (match := _URL.fullmatch(url)):
            host, port = host_and_port(match[2])
            path = quote("/" + match[3], safe="%/?:@!$&'()*+,;=[]", errors="surrogateescape")
            return _Target(bool(match[1]), host, port or (443 if match[1] else 80), path)
    raise ImageError(
        "leads to a URL that is not plain http(s)://host[:port]/path, with an ASCII host and no "
        "user name; send a data URL."
    )


def _allowed_addresses(target: _Target, policy: MediaPolicy, deadline: float) -> list[str]:
    """Returns the addresses that may be tried. A host that no rule covers is not looked up."""
    if policy.names(target.host, target.port):
        return _resolve(target.host, deadline)
    if ANY_PUBLIC_HOST in policy.domains:
        return list(filter(_is_public, _resolve(target.host, deadline)))
    return []


def _resolve(host: str, deadline: float) -> list[str]:
    """Looks a host up on a thread, since a look-up has no timeout."""
    answer: Future[Sequence[Any]] = Future()

    def look_up() -> None:
        try:
            answer.set_result(socket.getaddrinfo(host, None, type=socket.SOCK_STREAM))
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=look_up, daemon=True).start()
    return [address[0] for *_, address in answer.result(_time_left(deadline))]


def _is_public(text: str) -> bool:
    address = ipaddress.ip_address(text)
    if isinstance(address, ipaddress.IPv6Address):
        if address in _NAT64:
            address = ipaddress.IPv4Address(address.packed[-4:])
        elif address.is_site_local:
            return False
        else:
            address = address.ipv4_mapped or address.sixtofour or address
    return address.is_global and not (address.is_multicast or address.is_reserved)


@contextmanager
def _get(
    target: _Target, addresses: Sequence[str], deadline: float
) -> Iterator[http.client.HTTPResponse]:
    with ExitStack() as stack:
        link = stack.enter_context(_connect(addresses, target.port, deadline))
        stack.enter_context(_cut_off(link, deadline))
        connection = http.client.HTTPConnection(target.host, target.port)
        if target.secure:
            link = stack.enter_context(_tls().wrap_socket(link, server_hostname=target.host))
            connection.default_port = http.client.HTTPS_PORT  # for the Host header
        connection.sock = link
        stack.enter_context(closing(connection)).request("GET", target.path, headers=_HEADERS)
        yield stack.enter_context(connection.getresponse())
        _time_left(deadline)  # being cut off can look like the body's end


def _connect(addresses: Sequence[str], port: int, deadline: float) -> socket.socket:
    for address in addresses[:-1]:
        with suppress(OSError):
            return socket.create_connection((address, port), _time_left(deadline) / 2)
    return socket.create_connection((addresses[-1], port), _time_left(deadline))


@contextmanager
def _cut_off(link: socket.socket, deadline: float) -> Iterator[None]:
    """Ends a connection at the deadline, since a socket's timeout restarts with every byte."""
    link.settimeout(_time_left(deadline))
    with link.dup() as handle:

        def cut() -> None:
            with suppress(OSError):
                handle.shutdown(socket.SHUT_RDWR)

        timer = threading.Timer(_time_left(deadline), cut)
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()


def _read(response: http.client.HTTPResponse, most: int) -> bytes:
    """Reads into a buffer, since `read` believes a chunk's declared size, even a negative one."""
    body, piece = bytearray(), memoryview(bytearray(_PIECE_BYTES))
    while len(body) < most and (count := response.readinto(piece[: most - len(body)])) > 0:
        body += piece[:count]
    return bytes(body)


def _time_left(deadline: float) -> float:
    if (seconds := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    return seconds


@cache
def _tls() -> ssl.SSLContext:
    context = ssl.create_default_context()
    context.load_verify_locations(certifi.where())  # some systems give Python no certificates
    return context
