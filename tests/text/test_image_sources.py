"""Every host here, allowed or not, is a mock of our own on the loopback interface."""

import base64
import os
import tracemalloc
from pathlib import Path
from urllib.parse import quote_from_bytes

import pytest

from halfbyte.errors import SettingError
from halfbyte.images import download
from halfbyte.images.parts import ImageError
from halfbyte.images.policy import MediaPolicy
from halfbyte.images.sources import Sources
from tests.support.images import data_url, image_host
from tests.support.tls import loopback_tls

DATA = bytes(range(256))
BASE64 = base64.b64encode(DATA).decode()


def read(url, *domains, **policy):
    return Sources(MediaPolicy(domains, **policy)).read(url)


def refusal(url, *domains, **policy):
    with pytest.raises(ImageError) as caught:
        read(url, *domains, **policy)
    return str(caught.value)


@pytest.fixture
def host():
    with image_host() as mock:
        mock.pages["/a"] = DATA
        yield mock


@pytest.fixture
def forbidden():
    with image_host() as mock:
        mock.pages["/a"] = DATA
        yield mock
    assert not mock.requests


@pytest.mark.parametrize(
    "url",
    [
        f"data:image/png;base64,{BASE64}",
        f"DATA:application/octet-stream;charset=utf-8;BASE64,{BASE64.rstrip('=')}",
        f"data:;base64,{base64.encodebytes(DATA).decode()}",
        f"data:image/png;base64,{base64.urlsafe_b64encode(DATA).decode()}",
        f"data:image/png;base64,{BASE64.replace('=', '%3D')}",
        f"data:image/png; base64 ;name=a.png, {BASE64}",
        f"data:image/png,{quote_from_bytes(DATA)}",
    ],
    ids=["plain", "unpadded", "wrapped", "URL-safe", "escaped", "spaced", "not base64"],
)
def test_data_urls_work_as_clients_write_them(url):
    assert read(url) == DATA


@pytest.mark.parametrize("payload", [f"b'{BASE64}'", "A", "é", "\ud800"], ids=range(4))
def test_a_data_url_with_anything_else_in_it_is_refused(payload):
    assert "not valid base64" in refusal(f"data:image/png;base64,{payload}")


@pytest.mark.parametrize("url", ["", "a.png", BASE64, "other://a.png"], ids=range(4))
def test_what_is_no_url_is_refused(url):
    assert "data:image/png;base64," in refusal(url)


@pytest.mark.parametrize("start", ["", "a", "ab"])
def test_a_data_url_of_escapes_takes_little_more_memory_than_its_text(start):
    url = f"data:,{start}" + "%41" * 30_000
    tracemalloc.start()
    try:
        assert read(url) == start.encode() + b"A" * 30_000
        assert tracemalloc.get_traced_memory()[1] < 8 * len(url)
    finally:
        tracemalloc.stop()


def test_bytes_are_limited_for_each_image_and_for_all():
    assert read(data_url(DATA), max_bytes=256) == DATA
    assert "255 bytes" in refusal(data_url(DATA), max_bytes=255)
    sources = Sources(MediaPolicy(max_total_bytes=512))
    assert [sources.read(DATA), sources.read(DATA)] == [DATA, DATA]
    with pytest.raises(ImageError, match="512 bytes in all"):
        sources.read(b"1")


def test_nothing_is_fetched_by_default(forbidden):
    assert "--allowed-media-domains" in refusal(f"{forbidden.url}/a")


def test_a_host_is_allowed_on_one_port_or_on_all(host, forbidden):
    assert read(f"{host.url}/a", host.name) == read(f"{host.url}/a#part", "127.0.0.1") == DATA
    assert read(f"HTTP://LocalHost:{host.server_port}/a", "LOCALHOST") == DATA
    assert "not a host" in refusal(f"{forbidden.url}/a", host.name)
    assert "not a host" in refusal(f"{forbidden.url}/a", "localhost")


@pytest.mark.parametrize("name", ["127.0.0.1", "localhost", "[::ffff:127.0.0.1]", "2130706433"])
def test_allowing_any_host_does_not_open_private_addresses(forbidden, name):
    assert "not a host" in refusal(f"http://{name}:{forbidden.server_port}/a", "*")


def test_a_rule_matches_whole_names():
    policy = MediaPolicy(("a.test", "*.b.test", "c.test:8080", "::1"))
    names = ["a.test", "x.a.test", "xa.test", "b.test", "x.y.b.test", "xb.test", "c.test", "::1"]
    assert [name for name in names if policy.names(name, 80)] == ["a.test", "x.y.b.test", "::1"]


@pytest.mark.parametrize("domain", ["", "https://a.test", "a.test/x", "a.test:0", "a*.test", "é"])
def test_a_rule_that_is_no_host_is_refused(domain):
    with pytest.raises(SettingError, match="not a host"):
        MediaPolicy((domain,))


@pytest.mark.parametrize(
    "url",
    [
        "http://{allowed}@{other}/a",
        "http://{other}\\@{allowed}/a",
        "http://{other}#@{allowed}/a",
        "http://{other}?@{allowed}/a",
        "http://{other}%2f@{allowed}/a",
        "http://{allowed}\t@{other}/a",
        "http://{allowed}\n/a",
        "http:///{other}/a",
        "http:{other}/a",
    ],
)
def test_a_url_that_parsers_could_read_differently_reaches_nobody(host, forbidden, url):
    refusal(url.format(allowed=host.name, other=forbidden.name), host.name)
    assert not host.requests


def test_each_redirect_is_checked(host, forbidden, tmp_path):
    (tmp_path / "a").write_bytes(DATA)
    host.pages |= {
        "/x/near": "../a",
        "/whole": f"{host.url}/x/near",
        "/away": f"{forbidden.url}/a",
        "/later": "/schemeless",
        "/schemeless": f"//{forbidden.name}/a",
        "/file": (tmp_path / "a").as_uri(),
        "/loop": "/loop",
    }
    assert read(f"{host.url}/whole", host.name) == DATA
    for path in ("/away", "/later"):
        assert f"redirected to {forbidden.name!r}" in refusal(host.url + path, host.name)
    assert "not plain http" in refusal(f"{host.url}/file", host.name, any_file=True)
    assert "more than 5 times" in refusal(f"{host.url}/loop", host.name)


def test_a_path_is_escaped_once_and_cannot_add_headers(host):
    host.pages["/%C3%A9%20b%2F?q=1&r=%0D%0AX:%20y"] = DATA
    assert read(f"{host.url}/é b%2F?q=1&r=\r\nX: y", host.name) == DATA


def test_no_credentials_or_proxies_come_from_the_environment(
    host, forbidden, tmp_path, monkeypatch
):
    (tmp_path / "netrc").write_text("default login someone password made-up")
    for name, value in {"NETRC": tmp_path / "netrc", "http_proxy": forbidden.url}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setenv("no_proxy", "")
    assert read(f"{host.url}/a", host.name) == DATA
    ((_, headers),) = host.requests
    assert set(headers) == {"Host", "Accept", "Accept-Encoding", "User-Agent"}


def forever(start, piece, pause):
    def page(handler):
        handler.wfile.write(start)
        while not handler.server.closing.wait(pause):
            handler.wfile.write(piece)

    return page


@pytest.mark.parametrize("start", [b"", b"HTTP/1.1 200 OK\r\nX: ", b"HTTP/1.1 200 OK\r\n\r\n"])
def test_a_host_that_drips_is_cut_off(host, start):
    host.pages["/slow"] = forever(start, b"a", 0.02)
    assert "0.2 seconds" in refusal(f"{host.url}/slow", host.name, fetch_seconds=0.2)


@pytest.mark.parametrize("header", [b"\r\n", b"Transfer-Encoding: chunked\r\n\r\nffffffff\r\n"])
def test_an_endless_body_is_not_read_to_its_end(host, header):
    host.pages["/big"] = forever(b"HTTP/1.1 200 OK\r\n" + header, b"a" * 4096, 0)
    assert "100,000 bytes" in refusal(f"{host.url}/big", host.name, max_bytes=100_000)


def test_a_failure_is_named_without_quoting_the_host(host):
    host.pages["/other"] = lambda handler: handler.wfile.write(b"private words\r\n")
    assert "answered 404" in refusal(f"{host.url}/missing", host.name)
    assert "private" not in refusal(f"{host.url}/other", host.name)


def test_https_checks_the_certificate_and_its_name(tmp_path, monkeypatch):
    tls, certificate = loopback_tls(tmp_path)
    with image_host(tls) as host:
        host.pages["/a"] = DATA
        assert "CERTIFICATE_VERIFY_FAILED" in refusal(f"{host.url}/a", host.name)
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        monkeypatch.setattr(download, "_tls", download._tls.__wrapped__)
        assert read(f"{host.url}/a", host.name) == DATA
        assert "mismatch" in refusal(f"https://localhost:{host.server_port}/a", "localhost")


@pytest.fixture
def folder(tmp_path):
    for name in ("media/sub/é b.png", "media-private/a.png", "outside.png"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(DATA)
    folder = tmp_path / "media"
    (folder / "inward").symlink_to("sub/é b.png")
    (folder / "outward").symlink_to("../outside.png")
    (folder / "up").symlink_to("..")
    (folder / "loop").symlink_to("loop")
    (tmp_path / "alias").symlink_to("media")
    os.mkfifo(folder / "pipe")
    return folder


def test_no_file_is_opened_by_default(folder):
    assert "--allowed-local-media-path" in refusal((folder / "inward").as_uri())
    assert "--allowed-local-media-path" in refusal(str(folder / "inward"))


def test_files_under_the_folder_are_opened(folder):
    alias = folder.parent / "alias"
    for url in (
        (folder / "sub/é b.png").as_uri(),
        f"file://localhost{folder}/sub/../inward",
        f"{folder}/inward",
    ):
        assert read(url, folder=folder) == read(url, folder=alias) == DATA
    assert read(f"file://{alias}/inward", folder=alias) == DATA
    assert "255 bytes" in refusal(f"file://{folder}/inward", folder=folder, max_bytes=255)


def test_every_other_path_gets_one_and_the_same_answer(folder):
    paths = ["../outside.png", "../missing.png", "%2e%2e/outside.png", "../media-private/a.png"]
    paths += ["outward", "up/outside.png", "up/missing.png", "../alias/inward", "missing.png"]
    paths += ["", "sub", "pipe", "loop", "a%00b", "a" * 5000]
    (answer,) = {refusal(f"file://{folder}/{path}", folder=folder) for path in paths}
    assert "not a readable file under" in answer


def test_a_link_that_appears_after_the_check_is_not_followed(folder, monkeypatch):
    monkeypatch.setattr(type(folder), "resolve", lambda path: path)
    for path in ("outward", "up/outside.png"):
        assert "not a readable" in refusal(f"file://{folder}/{path}", folder=folder)


def test_a_callers_own_files_are_opened_by_path_or_url(folder):
    path = folder.parent / "outside.png"
    assert read(str(path), any_file=True) == read(path.as_uri(), any_file=True) == DATA
    assert "No such file" in refusal(str(folder / "missing.png"), any_file=True)


def test_a_path_object_needs_no_permission_and_a_string_does(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    assert read(Path("outside.png")) == read(Path("outside.png"), folder=folder) == DATA
    assert refusal("outside.png") == refusal("missing.png")
    assert refusal("outside.png", folder=folder) == refusal("missing.png", folder=folder)
    assert read("media/inward", folder=folder) == DATA
