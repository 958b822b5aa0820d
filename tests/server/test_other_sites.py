"""No other site's page can use a server that has no key, and everyone else still can."""

import pytest

from halfbyte.api.protocol import StatusError
from halfbyte.options import ServerConfig, Settings
from halfbyte.server.origins import OriginPolicy

OWN = "127.0.0.1:8000"
EVERYWHERE = {"host": "0.0.0.0"}
PROXIED = {"allowed_hosts": ("chat.example",)}
LISTED = {"allowed_origins": ("https://App.example",)}


def remedy(headers, options):
    """The flag that the refusal names last, or None if there is no refusal."""
    try:
        OriginPolicy(ServerConfig(Settings("M"), **options)).check(headers)
    except StatusError as refusal:
        return str(refusal).split()[-1].rstrip(".")
    return None


@pytest.mark.parametrize(
    ("host", "origin", "options"),
    [
        (OWN, None, {}),
        ("", None, {}),
        (OWN, f"http://{OWN}", {}),
        ("LocalHost.:9", "http://localhost.:9", {}),
        ("[::1]:8000", "http://[::1]:8000", {}),
        ("host.docker.internal:8000", None, {}),
        ("upstream_name", None, {}),
        ("chat.example", "https://chat.example", PROXIED),
        ("chat.example", "https://chat.example:8443", PROXIED),
        (OWN, "https://chat.example", PROXIED),
        ("a.chat.example", "https://a.chat.example", {"allowed_hosts": ("*.chat.example",)}),
        ("chat.example", None, {"allowed_hosts": ("*",)}),
        (OWN, "https://app.example", LISTED),
        ("app.example", "https://app.example", LISTED),
        (OWN, "null", {"allowed_origins": ("*",)}),
        ("model.default.svc.cluster.local", None, EVERYWHERE),
        ("192.0.2.7:8000", "http://192.0.2.7:8000", EVERYWHERE),
    ],
)
def test_programs_and_the_servers_own_page_are_answered(host, origin, options):
    assert remedy({"host": host} | ({"origin": origin} if origin else {}), options) is None


def test_the_chat_page_works_behind_a_proxy_that_changes_the_host():
    headers = {"host": OWN, "origin": "https://chat.example", "sec-fetch-site": "same-origin"}
    assert remedy(headers, {}) is None
    assert remedy(headers | {"sec-fetch-site": "same-site"}, {}) == "--allowed-origins"


@pytest.mark.parametrize("options", [{}, EVERYWHERE, PROXIED, LISTED, {"allowed_hosts": ("*",)}])
@pytest.mark.parametrize(
    "origin",
    [
        *("https://other.example", "null", "http://127.0.0.1:3000", "http://[", "http://"),
        *(f"http://{OWN}.other.example", "https://app.example.other.example", "http://app.example"),
    ],
)
def test_another_origin_is_refused(origin, options):
    assert remedy({"host": OWN, "origin": origin}, options) == "--allowed-origins"


@pytest.mark.parametrize(
    "host", ["other.example", "localhost.other.example:80", "127.0.0.1.other.example", "a.b]"]
)
def test_a_domain_that_was_pointed_at_the_server_is_refused(host):
    page = {"host": host, "origin": f"http://{host}", "sec-fetch-site": "same-origin"}
    for options in ({}, {"host": "localhost"}, {"host": "::1"}, PROXIED, LISTED):
        assert remedy({"host": host, "x-forwarded-host": OWN}, options) == "--allowed-hosts"
    assert remedy(page, EVERYWHERE) == "--allowed-hosts"


def test_a_running_server_refuses_both_on_every_route(api):
    page = {"Origin": "https://other.example", "Content-Type": "text/plain"}
    for headers in (page, {"Host": "other.example"}):
        for path in ("/v1/completions", "/generate", "/"):
            assert api.post(path, {"prompt": "a", "inputs": "a"}, headers).status == 403
        assert {api.get(path, headers).status for path in ("/", "/v1/models", "/metrics")} == {403}
    own = {"Origin": api.url}
    assert api.post("/v1/completions", {"prompt": "a", "max_tokens": 1}, own).status == 200
