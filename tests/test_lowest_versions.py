"""Each dependency at the lowest version that pyproject.toml allows, put to its use."""

import json
import shutil
import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import halfbyte
from halfbyte import _native
from tests.support import corpus, environments, server
from tests.support.hub import serve_hub
from tests.support.images import SEER, image_part, seer_file, seer_messages
from tests.support.text import WEATHER, user

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
QUESTION, ANSWER = "What is the capital of France?", "The capital of France is Paris."
OLDEST_PYTHON = PROJECT["requires-python"].removeprefix(">=")

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not sys.version.startswith(f"{OLDEST_PYTHON}."),
        reason=f"the lowest versions have wheels only up to Python {OLDEST_PYTHON}",
    ),
]


def lowest(requirement):
    [floor] = (bound.version for bound in requirement.specifier if bound.operator == ">=")
    return f"{requirement.name}=={floor}"


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    """A folder from which halfbyte imports, with the kernels that are already built."""
    folder = tmp_path_factory.mktemp("package")
    shutil.copytree(Path(halfbyte.__file__).parent, folder / "halfbyte")
    shutil.copy(_native.__file__, folder / "halfbyte")
    (record := folder / f"halfbyte-{version('halfbyte')}.dist-info").mkdir()
    (record / "METADATA").write_text(f"Name: halfbyte\nVersion: {version('halfbyte')}\n")
    return folder


@pytest.fixture
def command(package, monkeypatch):
    """`halfbyte` in the environment of lowest versions, which `start_server` then runs too."""
    pins = (lowest(Requirement(line)) for line in PROJECT["dependencies"])
    python = environments.environment("lowest", "--only-binary=:all:", *pins)
    monkeypatch.setattr(server, "HALFBYTE", [str(python), *server.HALFBYTE[1:]])
    monkeypatch.setenv("PYTHONPATH", str(package))
    return server.HALFBYTE


def test_the_server_answers_from_a_hub_model(command, tmp_path):
    def chat(messages, **fields):
        body = {"messages": messages, "temperature": 0, "max_tokens": 60, **fields}
        reply = running.post("/v1/chat/completions", body)
        assert reply.status == 200, reply.text
        return reply.events() or reply.json()["choices"][0]["message"]

    with serve_hub() as hub:
        hub.publish("owner/seer", corpus.case(SEER).path)
        variables = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path), "no_proxy": "127.0.0.1"}
        with server.start_server("owner/seer", env=variables) as running:
            seeing = seer_messages(image_part(seer_file("image.png").read_bytes()))
            seen = chat(seeing)["content"]
            assert seen.startswith(corpus.case(SEER).entry["checks"]["greedy_text"])
            deltas = (event["choices"][0]["delta"] for event in chat(seeing, stream=True))
            assert "".join(delta.get("content") or "" for delta in deltas) == seen

            schema = {"name": "nothing", "schema": {"type": "array", "maxItems": 0}}
            shape = {"type": "json_schema", "json_schema": schema}
            space = running.post("/tokenize", {"inputs": " "}).json()[-1]["id"]
            spaced = chat([user(QUESTION)], response_format=shape, logit_bias={space: 100})
            assert json.loads(spaced["content"]) == []
            [call] = chat([user(QUESTION)], tools=[WEATHER], tool_choice="required")["tool_calls"]
            assert call["function"]["name"] == "get_weather"

            digits = {"grammar": {"type": "regex", "value": "[0-9]{3}"}}
            reply = running.post("/generate", {"inputs": QUESTION, "parameters": digits})
            assert reply.json()["generated_text"].isdigit()
            assert running.post("/v1/completions", {"prompt": {}}).status == 400
            assert running.metric("vllm:generation_tokens_total") > 0
            assert "/v1/chat/completions" in running.get("/openapi.json").json()["paths"]
            running.process.terminate()
            assert running.process.wait(server.PATIENCE) == 0
            assert "Traceback" not in running.log


@pytest.mark.parametrize("name", ["gptq-4bit-g32-act-order", "gguf-q4-k-m"])
def test_batch_answers_with_each_kind_of_tokenizer(command, name, tmp_path):
    (tmp_path / "in.txt").write_text(QUESTION)
    (tmp_path / "job.yaml").write_text("src: in.txt\noutput: out.txt\nchat: true\ntemperature: 0\n")
    arguments = "batch", corpus.case(name).path, "--config", "job.yaml"
    environments.run(*command, *arguments, cwd=tmp_path)
    assert (tmp_path / "out.txt").read_text().strip() == ANSWER


def test_inspect_reports(command, trained_checkpoint):
    assert "GPTQ 4-bit" in environments.run(*command, "inspect", trained_checkpoint)
