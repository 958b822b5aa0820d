"""HTTPS, with certificates that OpenSSL's own command makes."""

import contextlib
import http.client
import re
import shutil
import ssl
import subprocess

import pytest

from halfbyte.errors import SettingError
from halfbyte.options import ServerConfig, Settings
from halfbyte.server.tls import context_for
from tests.support.server import PATIENCE, read_reply, start_server

pytestmark = pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    for name, protection in (
        ("server", "-nodes"),
        ("client", "-nodes"),
        ("locked", "-passout pass:abcd"),
    ):
        command = (
            f"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 {protection} -days 1 "
            f"-subj /CN={name} -addext subjectAltName=IP:127.0.0.1 -keyout {name}.key "
            f"-out {name}.crt"
        )
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder


@pytest.mark.slow
def test_it_serves_https_to_clients_with_a_certificate_and_nothing_else(tiny_checkpoint, folder):
    flags = ["--ssl-certfile", "server.crt", "--ssl-keyfile", "server.key"]
    flags += ["--ssl-ca-certs", "client.crt", "--ssl-cert-reqs", 2]
    with start_server(tiny_checkpoint, *flags, cwd=folder) as server:
        context = ssl.create_default_context(cafile=folder / "server.crt")

        def connect():
            return http.client.HTTPSConnection(
                "127.0.0.1", server.port, context=context, timeout=PATIENCE
            )

        def stream():
            body = {"prompt": [5], "max_tokens": 3, "ignore_eos": True, "stream": True}
            return read_reply(server.send("POST", "/v1/completions", body, on=connect()))

        for refused in (stream, lambda: server.get("/health")):
            with pytest.raises((OSError, http.client.HTTPException)):
                refused()
        context.load_cert_chain(folder / "client.crt", folder / "client.key")
        assert stream().events()[-1]["choices"][0]["finish_reason"] == "length"
        assert f"curl https://127.0.0.1:{server.port}/" in server.log
        with contextlib.closing(connect()) as kept_open:
            server.send("GET", "/health", on=kept_open).getresponse().read()
            server.process.terminate()
            assert server.process.wait(PATIENCE) == 0
        assert not re.search("Traceback|ERROR", server.log)


@pytest.mark.parametrize(
    ("files", "options", "complaint"),
    [
        ({"keyfile": "server.key"}, {}, "give --ssl-certfile"),
        ({"certfile": "absent.crt"}, {}, "absent.crt cannot be read .No such file"),
        ({"certfile": "server.crt"}, {}, "not a certificate and its key"),
        ({"certfile": "server.key", "keyfile": "server.crt"}, {}, "not a certificate and its key"),
        ({"certfile": "server.crt", "keyfile": "client.key"}, {}, "KEY_VALUES_MISMATCH"),
        ({"certfile": "locked.crt", "keyfile": "locked.key"}, {}, "locked.key is encrypted"),
        ({"certfile": "server.crt", "keyfile": "server.key"}, {"ssl_cert_reqs": 2}, "ca-certs"),
        ({"certfile": "server.crt", "keyfile": "server.key"}, {"ssl_ciphers": "x"}, "no cipher"),
    ],
)
def test_what_cannot_work_is_refused_with_its_cause(folder, files, options, complaint):
    paths = {f"ssl_{kind}": folder / name for kind, name in files.items()}
    with pytest.raises(SettingError, match=complaint):
        context_for(ServerConfig(Settings("M"), **paths, **options))
