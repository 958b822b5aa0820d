"""A request's `documents` reach a template that has a place for them."""

from tests.support.openai_client import chat_client
from tests.support.protocols import MESSAGES
from tests.support.text import edit_json, real_template
from tests.support.tiny import write_tiny


def test_the_field_is_the_templates_variable(tmp_path):
    edit_json(
        write_tiny(tmp_path) / "tokenizer_config.json", chat_template=real_template("granite-4.0")
    )
    documents = {"documents": [{"doc_id": 1, "text": "Owls hoot."}]}
    with chat_client(tmp_path) as client:
        without, as_field, as_variable = (
            client.chat.completions.create(
                model="tiny", messages=MESSAGES, max_tokens=1, extra_body=extra
            ).usage.prompt_tokens
            for extra in ({}, documents, {"chat_template_kwargs": documents})
        )
    assert without < as_field == as_variable
