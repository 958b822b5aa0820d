"""A conversation goes on through edits, files, adapters, a full context and a failing server."""

import re

import pytest

from tests.support.chat_page import GIF, GIF_URL, QUESTION, SEER, texts
from tests.support.images import image_host
from tests.support.server import start_server, wait_until
from tests.support.tiny import write_tiny

pytestmark = pytest.mark.slow

PHONE = {"viewport": {"width": 390, "height": 700}, "has_touch": True, "is_mobile": True}
GO_ON = "Go on without the oldest turns"


def test_a_conversation_with_settings_and_speed(tab):
    tab.button("Settings").click()
    tab.page.get_by_label("Temperature").fill("3")
    tab.say(QUESTION)
    tab.sees_focus_on("[name=temperature]:invalid")
    tab.page.get_by_label("Temperature").fill("0")
    assert tab.ask(QUESTION)["temperature"] == 0
    assert tab.turns() == [QUESTION, "The capital of France is Paris."]
    assert re.match(r"\d+ tokens · [\d.]+ tokens/s", tab.page.locator(".speed").inner_text())
    assert tab.page.get_by_label("Adapter").is_hidden()  # the model's second name is none

    tab.page.get_by_label("System prompt").fill("Be brief.")
    tab.page.get_by_label("Max tokens").fill("4")
    sent = [text.strip() for text in texts(tab.ask("Why?"))]
    assert sent == ["Be brief.", *tab.turns()[:3]]


def test_editing_and_regenerating_keep_the_earlier_versions(tab):
    tab.play_the_model().exchange("a", "A")
    tab.exchange("b", "B")
    tab.button("Regenerate").last.click()
    assert texts(tab.reply("B again")) == ["a", "A", "b"]
    tab.button("Edit").first.click()
    tab.page.keyboard.type("x")
    tab.page.keyboard.press("Enter")
    assert texts(tab.reply("AX")) == ["ax"]
    assert tab.turns() == ["ax", "AX"]

    tab.button("Previous version").click()
    assert tab.turns() == ["a", "A", "b", "B again"]
    tab.button("Previous version").last.click()
    assert texts(tab.exchange("c", "C")) == ["a", "A", "b", "B", "c"]


def test_a_full_context_can_be_left_behind(tab):
    long = "too long " * 5000
    tab.ask(long)
    tab.see("#error", "context length")
    assert (tab.box.input_value(), tab.turns()) == (long, [])
    assert tab.button(GO_ON).is_hidden()  # there are none

    tab.play_the_model().exchange(long[:2000], "A")
    tab.exchange("b", "B")
    tab.exchange("c", "C")
    tab.page.reload()
    tab.see(".text", "C")
    tab.ask(QUESTION)
    with tab.page.expect_request("**/chat/completions") as sent:
        tab.button(GO_ON).click()
    assert texts(sent.value.post_data_json) == ["b", "B", "c", "C", QUESTION]
    tab.wait_for_the_end()
    assert len(tab.turns()) == 8
    tab.see(".cut + .bubble", "b")

    # Later turns leave them out too, and an answer that fills the context brings the same offer.
    tab.play_the_model().say("d")
    assert texts(tab.request())[0] == "b"
    choice = {"delta": {"content": "D"}, "finish_reason": "length"}
    tab.emit({"choices": [choice], "usage": {"completion_tokens": 1, "total_tokens": 512}})
    tab.finish()
    tab.button(GO_ON).click()
    assert texts(tab.reply("D, whole"))[0] != "b"
    tab.button("Include them").click()
    assert len(texts(tab.exchange("e", "E"))) == 11


def test_a_double_click_sends_once_and_the_keyboard_is_enough(tab):
    keyboard = tab.play_the_model().page.keyboard
    tab.box.fill("a")
    tab.button("Send").dblclick(delay=80)
    tab.reply("A")
    assert (tab.turns(), tab.page.evaluate("asked")) == (["a", "A"], [])

    for keys in (["Tab", "Tab", "Enter"], ["Escape"]):  # the first reach Stop
        tab.sees_focus_on("#prompt")
        for key in ("b", "Shift+Enter", "c", "Enter"):
            keyboard.press(key)
        assert texts(tab.request())[-1] == "b\nc"
        tab.write(keys[0])
        tab.see(".text", keys[0])
        for key in keys:
            keyboard.press(key)
        tab.wait_for_the_end()
        assert tab.page.locator(".speed").last.inner_text() == "stopped"

    tab.sees_focus_on("#prompt")
    for key in ("Shift+Tab", "Enter"):  # Regenerate
        keyboard.press(key)
    tab.reply("Again")
    assert tab.turns()[-2:] == ["b\nc", "Again"]


def test_files_are_taken_or_refused_with_a_reason(tab):
    tab.see("#model", "tiny")
    tab.transfer("paste", "dot.gif", "image/gif", GIF)
    tab.see("#error", "dot.gif was not added: this model reads text only")
    tab.transfer("drop", "paper.pdf", "application/pdf", b"%PDF-1.7\n")
    tab.see("#error", "paper.pdf was not added: it is neither an image nor text")
    tab.transfer("drop", "notes.md", "", "```é```\n".encode())
    tab.alert.wait_for(state="hidden")
    assert tab.box.input_value() == "notes.md:\n````\n```é```\n````\n"

    tab.serve(SEER)
    tab.page.reload()
    with tab.page.expect_file_chooser() as chooser:
        tab.button("Add image or file").click()
    chooser.value.set_files({"name": "chosen.gif", "mimeType": "image/gif", "buffer": GIF})
    tab.transfer("drop", "dropped.gif", "image/gif", GIF)
    tab.page.get_by_alt_text("dropped.gif").wait_for()
    tab.button("Remove chosen.gif").click()
    assert texts(tab.play_the_model().exchange("What is it?", "A dot.")) == [
        [
            {"type": "image_url", "image_url": {"url": GIF_URL}},
            {"type": "text", "text": "What is it?"},
        ]
    ]


def test_an_adapter_belongs_to_its_chat_and_is_never_dropped_silently(tab):
    base = {"id": "base", "parent": None}
    tab.serve(base, {"id": "alias", "parent": None}, {"id": "sql", "parent": "base"})
    assert tab.play_the_model().exchange("a", "A")["model"] == "base"
    assert tab.page.locator("option").all_text_contents() == ["No adapter", "sql"]
    tab.button("New chat").click()
    tab.page.get_by_label("Adapter").select_option("sql")
    assert tab.exchange("b", "B")["model"] == "sql"
    tab.serve(base)
    tab.say("c")
    tab.see("#error", "no longer has the adapter “sql”")
    tab.page.get_by_role("link", name="a", exact=True).click()
    assert tab.exchange("d", "D")["model"] == "base"


def test_a_server_that_fails_dies_and_comes_back_with_another_model(tab):
    tab.play_the_model().say(QUESTION)
    tab.request()
    tab.write("So far")
    tab.emit({"error": {"message": "The engine died."}})
    tab.see("#error", "The engine died.")
    assert tab.turns() == [QUESTION, "So far"]

    tab.button("Regenerate").click()
    tab.request()
    tab.page.evaluate("hangUp()")
    tab.see("#error", "connection to the server was lost")
    assert tab.turns() == [QUESTION, "So far"]
    tab.button("Try again").click()
    tab.reply("Paris")

    tab.page.route("**/{health,v1/models}", lambda route: route.abort("connectionrefused"))
    tab.say("Why?")
    tab.see("#error", "does not answer. Check that it is running.")
    tab.wait_for_the_end()
    assert tab.box.input_value() == "Why?"
    tab.page.unroute_all()
    tab.serve({"id": "another"})
    tab.see("#model", "another")
    assert tab.alert.is_hidden()


@pytest.mark.parametrize("context", [PHONE], indirect=True, ids=["phone"])
def test_everything_fits_a_phone(tab):
    name = "bartowski/Mistral-Small-3.2-24B-Instruct-2506-GGUF:Q4_K_M"
    tab.serve({"id": name, "max_model_len": 131_072}, {"id": "x" * 90, "parent": name})
    wide = "word " * 60
    table = f"{'|head' * 20}\n{'|-' * 20}"
    tab.play_the_model().exchange("q" * 200, f"{'a' * 200}\n```\n{wide}\n```\n{table}")
    tab.button("Settings").tap()
    overflowing = """(nodes) => nodes.filter((node) => node.scrollWidth > node.clientWidth
      || node.getBoundingClientRect().right > 390).map((node) => node.id || node.tagName)"""
    parts = tab.page.locator("html, header, #serving, #settings, #scroller, footer, button")
    assert parts.evaluate_all(overflowing) == []
    assert tab.page.locator("#model").inner_text() == name

    tab.button("New chat").tap()
    tab.button("Chats").tap()
    tab.page.get_by_role("link", name="qqq").tap()
    tab.see(".text", "aaa")
    assert tab.page.get_by_role("navigation").is_hidden()


def test_another_sites_page_cannot_generate(context, api):
    with image_host() as other:
        other.pages["/"] = b"<html></html>"
        page = context.new_page()
        page.goto(f"{other.url}/")
        send = "url => fetch(url, {method: 'POST', mode: 'no-cors', body: '{\"inputs\": \"a\"}'})"
        page.evaluate(send, f"{api.url}/generate")
    api.wait_for_log("POST /generate 403 .*Pages from the Origin")


def test_the_page_asks_for_the_key_and_stop_stops_the_engine(open_tab, tmp_path):
    key = {"Authorization": "Bearer sesame"}
    model = write_tiny(tmp_path, max_position_embeddings=131_072)
    with start_server(model, "--api-key", "sesame") as server:
        tab = open_tab(server.url)
        tab.sees_focus_on("#key")
        tab.page.keyboard.type("ключ\n")
        tab.see("#error", "That API key is wrong.")
        tab.page.keyboard.type("sesame\n")
        tab.sees_focus_on("#prompt")
        tab.page.reload()
        assert "sesame" not in tab.page.evaluate("JSON.stringify(localStorage)")

        def never_ending(route):
            route.continue_(post_data={**route.request.post_data_json, "ignore_eos": True})

        tab.page.route("**/chat/completions", never_ending)
        tab.say("Go on")
        tab.see(".speed", "tokens/s")
        tab.button("Stop").click()
        tab.see(".speed", "stopped")
        tab.sees_focus_on("#prompt")
        server.wait_for_log("cancelled")
        wait_until(lambda: server.metric("vllm:num_requests_running", key) == 0, "an idle engine")
    tab.see("#error", "does not answer")
