"""A certificate of our own, for servers on loopback."""

import shutil
import ssl
import subprocess

import pytest


def loopback_tls(folder):
    """A server's context for 127.0.0.1, and the certificate that a client must trust."""
    if not shutil.which("openssl"):
        pytest.skip("needs openssl to make a certificate")
    key, certificate = folder / "key.pem", folder / "certificate.pem"
    request = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=mock -addext"
    arguments = ["subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*request.split(), *arguments], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    return tls, certificate
