"""Drives the chat page as a user does, and can play the model's part."""

import base64

QUESTION = "What is the capital of France?"
GIF = base64.b64decode("R0lGODlhAQABAIAAAAAAAP///yH5BAEAAAAALAAAAAABAAEAAAIBRAA7")
GIF_URL = f"data:image/gif;base64,{base64.b64encode(GIF).decode()}"
SEER = {"id": "seer", "input_modalities": ["text", "image"]}

# Playwright's own mocks cannot stream.
_PLAY_THE_MODEL = """() => {
  const realFetch = fetch;
  window.asked = [];
  window.fetch = async (path, options) => {
    if (!path.endsWith("chat/completions")) return realFetch(path, options);
    return new Response(new ReadableStream({ start(stream) {
      options.signal.onabort = () => stream.error(options.signal.reason);
      window.write = (data) => stream.enqueue(new TextEncoder().encode(`data: ${data}\\n\\n`));
      window.hangUp = () => stream.error(new TypeError("network error"));
      asked.push(JSON.parse(options.body));
    } }));
  };
}"""
_NEXT_REQUEST = """async () => {
  while (!asked.length) await new Promise((resolve) => setTimeout(resolve, 5));
  return asked.shift();
}"""
_TRANSFER = """(node, [kind, name, type, bytes]) => {
  const data = new DataTransfer();
  data.items.add(new File([new Uint8Array(bytes)], name, { type }));
  const options = { bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data };
  return node.dispatchEvent(new (kind === "drop" ? DragEvent : ClipboardEvent)(kind, options));
}"""


def texts(request):
    return [message["content"] for message in request["messages"]]


class ChatPage:
    def __init__(self, page):
        self.page = page
        self.box = page.get_by_label("Message", exact=True)
        self.alert = page.get_by_role("alert")

    def open(self, url):
        self.page.goto(url)
        return self

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def see(self, selector, text):
        """Waits until such an element shows this text."""
        self.page.locator(selector, has_text=text).first.wait_for()

    def sees_focus_on(self, selector):
        self.page.locator(f"{selector}:focus").wait_for()

    def serve(self, *cards):
        self.page.route("**/v1/models", lambda route: route.fulfill(json={"data": cards}))

    def say(self, text):
        self.box.fill(text)
        self.box.press("Control+Enter")

    def ask(self, text):
        """Asks the real model, and returns the request's body."""
        with self.page.expect_request("**/chat/completions") as sent:
            self.say(text)
        self.wait_for_the_end()
        return sent.value.post_data_json

    def wait_for_the_end(self):
        self.page.locator("#turns[aria-busy=false]").wait_for(state="attached")

    def turns(self):
        return self.page.locator(".bubble, .text").all_inner_texts()

    def titles(self):
        return self.page.locator("#chats a").all_text_contents()

    def transfer(self, kind, name, media_type, content):
        """Drops or pastes a file, and checks that the page keeps it from the browser."""
        assert not self.box.evaluate(_TRANSFER, [kind, name, media_type, list(content)])

    def play_the_model(self):
        self.page.evaluate(_PLAY_THE_MODEL)
        return self

    def request(self):
        """Waits for the page to ask the played model, and returns the body."""
        return self.page.evaluate(_NEXT_REQUEST)

    def emit(self, event):
        self.page.evaluate("(event) => write(JSON.stringify(event))", event)

    def write(self, text, field="content"):
        self.emit({"choices": [{"delta": {field: text}}]})

    def finish(self):
        self.page.evaluate("write('[DONE]')")
        self.wait_for_the_end()

    def reply(self, text):
        request = self.request()
        self.write(text)
        self.finish()
        return request

    def exchange(self, question, answer):
        self.say(question)
        return self.reply(answer)
