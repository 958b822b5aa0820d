"""What the trained model knows, and short ways to ask the server about it."""

import json

QUESTION = "What is the capital of France?"
ANSWER = "The capital of France is Paris."
MESSAGES = [{"role": "user", "content": QUESTION}]
PROMPT = f" [INST] {QUESTION} [/INST]"
BOS, EOS, VOCABULARY, CONTEXT = 1, 2, 512, 512

# Every value is bounded, so that even a model that knows no JSON reaches the end.
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "東京"]}, "metric": {"type": "boolean"}},
    "required": ["city", "metric"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": SCHEMA}}
    for name in ("get_weather", "get_time")
]


def ok(reply):
    """The JSON of a reply, or the events of a stream, which must hold no error."""
    assert reply.status == 200, reply.text
    if reply.headers.get_content_type() != "text/event-stream":
        return reply.json()
    events = reply.events()
    assert not any("error" in event for event in events), events
    return events


def complete(server, prompt=PROMPT, **fields):
    return ok(server.post("/v1/completions", {"prompt": prompt, "temperature": 0, **fields}))


def chat(server, messages=MESSAGES, **fields):
    body = {"messages": messages, "temperature": 0, **fields}
    return ok(server.post("/v1/chat/completions", body))


def generate(server, path="/generate", inputs=PROMPT, **parameters):
    return ok(server.post(path, {"inputs": inputs, "parameters": parameters}))


def fits_schema(text):
    value = json.loads(text)
    return (
        value.keys() == {"city", "metric"}
        and value["city"] in ("Paris", "東京")
        and isinstance(value["metric"], bool)
    )
