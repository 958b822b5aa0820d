"""The page's files are served as they are kept, under a strict policy."""

import hashlib
from importlib import resources


def test_the_markdown_library_is_served_as_its_makers_published_it(api):
    reply = api.get("/page/vendor/markdown-it.esm.min.mjs")
    assert reply.headers.get_content_type() == "text/javascript"
    origin = resources.files("halfbyte.server").joinpath("page/vendor/README.md").read_text()
    assert hashlib.sha256(reply.body).hexdigest() in origin


def test_the_policy_allows_nothing_inline_or_from_elsewhere(api):
    policy = api.get("/", {"Accept": "text/html"}).headers["content-security-policy"]
    sources = {source for directive in policy.split(";") for source in directive.split()[1:]}
    assert sources == {"'none'", "'self'", "'script'", "data:"}
    assert "img-src data:;" in policy
