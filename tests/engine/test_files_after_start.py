"""A running model needs none of its files."""

import base64
import io
import shutil

import pytest
from PIL import Image

from halfbyte import LLM, Sampling
from tests.support.server import start_server

SCHEMA = {"type": "array", "items": {"enum": ["Paris", "né"]}, "minItems": 2, "maxItems": 3}


def question():
    file = io.BytesIO()
    Image.new("RGB", (32, 32), "red").save(file, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    parts = [{"type": "text", "text": "Where?"}, {"type": "image_url", "image_url": {"url": url}}]
    return [{"role": "user", "content": parts}]


def answer_of(llm):
    return llm.chat(question(), Sampling(json_schema=SCHEMA, temperature=0, logprobs=0))


def destroy(folder):
    """Empties the files before it deletes them, which a mapping of them would not survive."""
    for file in filter(lambda path: path.is_file(), folder.rglob("*")):
        file.write_bytes(b"")
    shutil.rmtree(folder)


@pytest.fixture
def folder(copy_case):
    return copy_case("mistral3-vision-w4a16").path


def test_an_llm_answers_as_before(folder):
    with LLM(folder, threads=1) as untouched, LLM(folder, threads=1) as llm:
        expected = answer_of(untouched)
        destroy(folder)
        assert answer_of(llm) == expected


@pytest.mark.slow
def test_a_server_answers_as_before_although_the_folder_was_its_working_one(folder):
    with LLM(folder, threads=1) as llm:
        expected = answer_of(llm)
    with start_server(".", cwd=folder) as server:
        destroy(folder)
        body = {"messages": question(), "guided_json": SCHEMA, "temperature": 0, "logprobs": True}
        (choice,) = server.post("/v1/chat/completions", body).json()["choices"]
    assert choice["message"]["content"] == expected.text
    assert [token["logprob"] for token in choice["logprobs"]["content"]] == expected.logprobs
