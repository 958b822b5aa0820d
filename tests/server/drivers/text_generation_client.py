"""Run in an environment that has `text-generation`: prints what that client gets, as JSON."""

import json
import sys

from text_generation import Client
from text_generation.errors import ValidationError
from text_generation.types import Grammar, Message

url, prompt, question = sys.argv[1:]
client = Client(url, timeout=120)
chat = {"messages": [Message(role="user", content=question)], "temperature": 0}


def refusal(call):
    try:
        call()
    except ValidationError as error:
        return str(error)


results = {
    "whole": client.generate(prompt, decoder_input_details=True, top_n_tokens=2),
    "stream": list(client.generate_stream(prompt, top_n_tokens=2)),
    "best_of": client.generate(prompt, do_sample=True, best_of=2),
    "grammar": client.generate(prompt, grammar=Grammar(type="regex", value="[0-9]{3}")),
    "chat": client.chat(**chat),
    "chat_stream": list(client.chat(**chat, stream=True)),
    "refusals": [
        refusal(lambda: client.generate(prompt, max_new_tokens=600)),
        refusal(lambda: list(client.generate_stream(prompt, max_new_tokens=600))),
    ],
}
print(json.dumps(results, default=lambda model: model.model_dump(mode="json")))
