"""The server's TLS context, made before the model is loaded so that a wrong file fails at once."""

import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from halfbyte.errors import SettingError
from halfbyte.options import ServerConfig


def context_for(config: ServerConfig) -> ssl.SSLContext | None:
    """Returns None for plain HTTP, and raises `SettingError` for options that cannot work."""
    certificate, key, authorities = config.ssl_certfile, config.ssl_keyfile, config.ssl_ca_certs
    if certificate is None:
        if key or authorities or config.ssl_cert_reqs or config.ssl_ciphers:
            raise SettingError("The other --ssl options need a certificate; give --ssl-certfile.")
        return None
    for path in filter(None, (certificate, key, authorities)):
        with _explaining(f"{path} cannot be read", "check the path and its permissions"):
            path.open("rb").close()
    if config.ssl_cert_reqs and not authorities:
        raise SettingError(
            "--ssl-cert-reqs checks clients' certificates; name who signs them with --ssl-ca-certs."
        )

    def refuse_password() -> NoReturn:  # or else OpenSSL would ask at the terminal
        raise SettingError(
            f"The key in {key or certificate} is encrypted; decrypt it with `openssl pkey`."
        )

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    with _explaining(
        f"{certificate} and {key or 'the key in it'} are not a certificate and its key",
        "give both in PEM, as --ssl-certfile and --ssl-keyfile",
    ):
        context.load_cert_chain(certificate, key, refuse_password)
    if authorities:
        with _explaining(f"{authorities} holds no certificates", "give --ssl-ca-certs in PEM"):
            context.load_verify_locations(authorities)
    if config.ssl_ciphers:
        with _explaining("--ssl-ciphers selects no cipher", "see `openssl ciphers`"):
            context.set_ciphers(config.ssl_ciphers)
    context.verify_mode = ssl.VerifyMode(config.ssl_cert_reqs)
    return context


@contextmanager
def _explaining(fault: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = getattr(error, "reason", error.strerror)
        raise SettingError(f"{fault}{f' ({cause})' if cause else ''}; {remedy}.") from None
