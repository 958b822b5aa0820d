"""The chat page in headless Chromium, against a real server and against mocked replies."""

import base64
import json
import re
import shutil

import pytest

from tests.support.images import image_host
from tests.support.server import start_server, wait_until
from tests.support.tiny import write_tiny

pytestmark = pytest.mark.slow

QUESTION = "What is the capital of France?"
MARKUP = "<img src=x onerror=\"document.title='run'\"><script>document.title='run'</script>"
GIF = base64.b64decode("R0lGODlhAQABAIAAAAAAAP///yH5BAEAAAAALAAAAAABAAEAAAIBRAA7")
OFFLINE = [
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-domain-reliability",
    "--disable-breakpad",
]


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    assert chromium, "these tests need Chromium: apt-get install chromium"
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=OFFLINE)


@pytest.fixture
def page(browser):
    with browser.new_page() as page:
        page.set_default_timeout(60_000)
        problems = []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda line: "Security Policy" in line.text and problems.append(line))
        yield page
        assert problems == []


def say(page, text):
    """Sends a message and returns the body of its request."""
    page.get_by_label("Message").fill(text)
    with page.expect_request("**/chat/completions") as sent:
        page.get_by_role("button", name="Send").click()
    return sent.value.post_data_json


def answer(page):
    page.get_by_role("button", name="Send").wait_for()
    return page.locator(".assistant .text").last.inner_text()


def mock_stream(page, *events):
    body = "".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n"
    page.route("**/chat/completions", lambda route: route.fulfill(body=body))


def piece(text):
    return {"choices": [{"delta": {"content": text}}]}


def test_a_conversation_with_settings_and_speed(page, api):
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    page.goto(api.url)
    page.get_by_role("button", name="Settings").click()
    page.get_by_label("Temperature").fill("0")
    assert say(page, QUESTION)["temperature"] == 0
    first = answer(page)
    assert first.strip() == "The capital of France is Paris."
    assert re.match(r"\d+ tokens · [\d.]+ tokens/s", page.locator(".speed").inner_text())
    assert page.get_by_role("button", name="Add image").is_hidden()

    page.get_by_label("System prompt").fill("Be brief.")
    sent = [message["content"] for message in say(page, "Why?")["messages"]]
    assert sent == ["Be brief.", QUESTION, first, "Why?"]
    page.get_by_role("button", name="New chat").click()
    assert len(say(page, QUESTION)["messages"]) == 2
    assert all(url.startswith(api.url) for url in urls)


def test_markup_from_the_user_or_the_model_stays_text(page, api):
    mock_stream(page, piece(MARKUP), piece(f" `{MARKUP}`\n```html\n{MARKUP}\n```"))
    page.goto(api.url)
    say(page, MARKUP)
    assert answer(page).count(MARKUP) == 3
    assert page.locator("pre").inner_text() == page.locator(".user").inner_text() == MARKUP
    assert page.locator("#turns :is(img, script)").count() == 0
    assert page.title() == "halfbyte"


def test_reasoning_is_shown_apart_from_the_answer(page, api):
    mock_stream(page, {"choices": [{"delta": {"reasoning": MARKUP}}]}, piece("Seven."))
    page.goto(api.url)
    say(page, QUESTION)
    assert answer(page) == "Seven."
    page.get_by_text("Reasoning").click()
    assert page.locator(".thought div").inner_text() == MARKUP


def test_another_sites_page_cannot_generate(page, api):
    with image_host() as other:
        other.pages["/"] = b"<html></html>"
        page.goto(f"{other.url}/")
        send = "url => fetch(url, {method: 'POST', mode: 'no-cors', body: '{\"inputs\": \"a\"}'})"
        page.evaluate(send, f"{api.url}/generate")
    api.wait_for_log("POST /generate 403 .*Pages from the Origin")


def test_a_refused_message_is_handed_back_with_the_reason(page, api):
    page.goto(api.url)
    say(page, "too long " * 5000)
    page.get_by_role("alert").get_by_text("context length").wait_for()
    assert page.get_by_label("Message").input_value().startswith("too long")
    assert page.locator(".turn").count() == 0


def test_an_error_in_mid_stream_is_shown_beside_what_came(page, api):
    mock_stream(page, piece("So far"), {"error": {"message": "The engine died."}})
    page.goto(api.url)
    say(page, QUESTION)
    assert answer(page) == "So far"
    assert page.get_by_role("alert").inner_text() == "The engine died."


def test_images_can_be_attached_when_the_server_says_that_the_model_sees(page, api):
    card = {"id": "seer", "input_modalities": ["text", "image"]}
    page.route("**/v1/models", lambda route: route.fulfill(json={"data": [card]}))
    mock_stream(page, piece("A dot."))
    page.goto(api.url)
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Add image").click()
    chooser.value.set_files({"name": "dot.gif", "mimeType": "image/gif", "buffer": GIF})
    page.get_by_alt_text("dot.gif").wait_for()
    url = f"data:image/gif;base64,{base64.b64encode(GIF).decode()}"
    assert say(page, "What is it?")["messages"][0]["content"] == [
        {"type": "image_url", "image_url": {"url": url}},
        {"type": "text", "text": "What is it?"},
    ]
    assert answer(page) == "A dot."


def test_the_page_asks_for_the_key_and_stop_stops_the_engine(page, tmp_path):
    key = {"Authorization": "Bearer sesame"}
    model = write_tiny(tmp_path, max_position_embeddings=131_072)
    with start_server(model, "--api-key", "sesame") as server:

        def never_ending(route):
            route.continue_(post_data={**route.request.post_data_json, "ignore_eos": True})

        page.route("**/chat/completions", never_ending)
        page.goto(server.url)
        page.get_by_label("API key").fill("sesame")
        page.get_by_label("API key").press("Tab")
        say(page, "Go on")
        page.get_by_text("tokens/s").wait_for()
        page.get_by_role("button", name="Stop").click()
        page.locator(".speed").get_by_text("stopped").wait_for()
        assert answer(page)
        server.wait_for_log("cancelled")
        wait_until(lambda: server.metric("vllm:num_requests_running", key) == 0, "an idle engine")
