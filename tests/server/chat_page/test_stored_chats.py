"""What the browser keeps comes back, and nothing is lost where it cannot keep it."""

import json
from pathlib import Path

import pytest

from tests.support.chat_page import GIF_URL, SEER, texts
from tests.support.server import wait_until

pytestmark = pytest.mark.slow

SAMPLE = Path(__file__).parents[2] / "data" / "chat_page" / "storage-v1.json"

FILL = """async ({ database: { name, version, chats }, localStorage: items }) => {
  Object.assign(localStorage, items);
  const request = indexedDB.open(name, version);
  request.onupgradeneeded = () => {
    const store = request.result.createObjectStore("chats", { keyPath: "id" });
    store.createIndex("listing", ["updated", "title"]);
    for (const chat of chats) store.put(chat);
  };
  await new Promise((resolve) => (request.onsuccess = resolve));
  request.result.close();
}"""
RECORDS = """async () => {
  const done = (request) => new Promise((go) => (request.onsuccess = () => go(request.result)));
  const database = await done(indexedDB.open("halfbyte:/"));
  const chats = await done(database.transaction("chats").objectStore("chats").getAll());
  database.close();
  return chats;
}"""
BLOCK = """for (const name of ["localStorage", "sessionStorage", "indexedDB"]) {
  Object.defineProperty(window, name, { get() { throw new DOMException("", "SecurityError"); } });
}"""


@pytest.fixture
def sample():
    return json.loads(SAMPLE.read_text())


@pytest.fixture
def open_with(open_tab, api):
    """`open_with(storage)` -> the page, in a browser that already held that."""

    def open_with(storage):
        tab = open_tab(f"{api.url}/version")
        tab.page.evaluate(FILL, storage)
        return tab.open(api.url)

    return open_with


def wait_until_stored(tab, text):
    wait_until(lambda: text in json.dumps(tab.page.evaluate(RECORDS)), f"{text!r} to be stored")


def downloaded(tab):
    with tab.page.expect_download() as download:
        tab.button("Download this chat").click()
    return json.loads(download.value.path().read_text())


def choose(tab, title):
    tab.page.get_by_role("link", name=title, exact=True).click()


def test_a_reload_and_a_new_chat_erase_nothing(tab):
    tab.button("Settings").click()
    tab.page.get_by_label("Seed").fill("7")
    tab.play_the_model().say("first")
    tab.request()
    tab.box.fill("a draft")
    tab.button("New chat").click()
    tab.write("Half of an answer")  # it goes on in the chat that was left
    tab.box.fill("never sent")
    wait_until_stored(tab, "Half of an answer")

    tab.page.reload()
    tab.see("#chats", "first")
    assert (tab.box.input_value(), tab.titles()) == ("never sent", ["Draft: never sent", "first"])
    choose(tab, "first")
    tab.see(".speed", "unfinished")
    assert (tab.box.input_value(), tab.turns()) == ("a draft", ["first", "Half of an answer"])
    assert tab.play_the_model().exchange("b", "B")["seed"] == 7

    tab.page.once("dialog", lambda dialog: dialog.accept())
    tab.button("Delete first").click()
    wait_until(lambda: tab.titles() == ["Draft: never sent"], "the chat to go")
    assert tab.page.evaluate(RECORDS) == []


def test_the_storage_of_version_1_opens_whole(open_with, sample):
    tab = open_with(sample)
    tab.serve(SEER, {"id": "sql", "parent": "seer"})
    choose(tab, "What is it?")
    tab.see(".text", "Round.")
    assert tab.titles() == ["Draft: Never sent", "Hello", "What is it?"]
    assert tab.turns() == ["What is it?", "A dot.", "Its shape?", "Round."]
    assert tab.page.locator(".thought div").first.text_content() == "It is small."
    tab.see(".speed", "sql · 2 tokens")
    assert tab.page.locator(".bubble img").get_attribute("src") == GIF_URL
    tab.button("Previous version").click()
    assert tab.turns()[2:] == ["Its colour?", "Black."]
    tab.button("Next version").click()

    tab.play_the_model().button("Send").click()
    request = tab.reply("Yes.")
    assert (request["model"], request["temperature"]) == ("sql", 0.5)
    image = {"type": "image_url", "image_url": {"url": GIF_URL}}
    draft = [image, {"type": "text", "text": "And this?"}]
    assert texts(request) == ["Be brief.", "Its shape?", "Round.", draft]


def test_damaged_chats_are_kept_and_spoil_no_other(open_with, sample):
    whole = next(chat for chat in sample["database"]["chats"] if chat["title"] == "Hello")
    in_a_circle = [{**message, "parent": 1} for message in whole["messages"]]
    damaged = [
        {"id": "a"},
        {**whole, "id": "b", "title": "Circle", "messages": in_a_circle},
        {**whole, "id": "c", "title": "Later", "version": 2},
    ]
    sample["database"]["chats"] = [whole, *damaged]
    tab = open_with(sample).play_the_model()
    for chat in damaged:
        choose(tab, chat.get("title", "Unreadable chat"))
        tab.see("#error", "damaged or from a later version")
        assert downloaded(tab) == chat
    tab.page.get_by_label("Adapter").select_option("")
    tab.exchange("Written over it?", "No.")
    wait_until_stored(tab, "No.")
    assert [chat for chat in tab.page.evaluate(RECORDS) if len(chat["id"]) == 1] == damaged
    choose(tab, "Hello")
    tab.see(".text", "Hi.")


def test_a_later_versions_database_is_left_as_it_is(open_with, sample):
    tab = open_with({"database": {**sample["database"], "version": 2}, "localStorage": {}})
    tab.see("#unsaved", "later version")
    tab.play_the_model().exchange("a", "A")
    assert tab.turns() == ["a", "A"]
    assert tab.page.evaluate(RECORDS) == sample["database"]["chats"]


def test_with_storage_blocked_chats_last_as_long_as_the_tab(open_tab, context):
    context.add_init_script(BLOCK)
    tab = open_tab().play_the_model()
    tab.see("#unsaved", "does not let this page use its storage")
    tab.exchange("a", "A")
    tab.button("New chat").click()
    choose(tab, "a")
    assert [message["content"] for message in downloaded(tab)["messages"]] == ["a", "A"]
    with tab.page.expect_event("dialog") as warning:
        tab.page.close(run_before_unload=True)
    assert warning.value.type == "beforeunload"
    warning.value.accept()


def test_a_chat_that_does_not_fit_is_stored_once_there_is_room(open_tab, context, api):
    tab = open_tab(f"{api.url}/version")
    devtools = context.new_cdp_session(tab.page)
    devtools.send("Storage.overrideQuotaForOrigin", {"origin": api.url, "quotaSize": 1})
    tab.open(api.url).play_the_model().exchange("a", "Too much")
    tab.see("#unsaved", "storage is full")
    tab.button("New chat").click()
    assert tab.titles() == ["a"]
    devtools.send("Storage.overrideQuotaForOrigin", {"origin": api.url})
    tab.exchange("b", "B")
    wait_until_stored(tab, "Too much")
    tab.page.locator("#unsaved").wait_for(state="hidden")


def test_two_tabs_follow_each_other_and_neither_overwrites_the_other(tab, open_tab):
    tab.play_the_model().exchange("a", "A")
    other = open_tab(tab.page.url).play_the_model()
    other.see(".text", "A")
    other.exchange("b", "B")
    tab.see(".text", "B")
    other.box.fill("typed there")
    wait_until(lambda: tab.box.input_value() == "typed there", "the draft to follow")

    tab.say("here")
    tab.request()
    other.see(".bubble", "here")
    other.exchange("there", "Answered there")
    tab.write("Answered here")
    tab.finish()
    wait_until_stored(tab, "Answered here")
    wait_until_stored(tab, "Answered there")
    assert tab.page.url != other.page.url
    for each, last in ((tab, "Answered here"), (other, "Answered there")):
        each.page.reload()
        each.see(".text", last)
        assert each.titles() == ["a", "a"]
