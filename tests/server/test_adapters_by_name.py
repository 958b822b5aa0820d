"""A request picks its adapter by `model`, or by TGI's `adapter_id`."""

import json
import re

import openai
import pytest

from halfbyte import LLM, Sampling
from halfbyte.api.openai.adapters import load_adapter
from halfbyte.api.protocol import ServedModel, StatusError
from halfbyte.cli.serve import COMMAND, make_launch
from halfbyte.errors import SettingError
from halfbyte.llm import request_path
from halfbyte.options import Limits
from tests.support.adapters import NEW_ID, write_each_kind, write_lora
from tests.support.batch import run_forked
from tests.support.server import start_server
from tests.support.text import edit_json
from tests.support.tiny import write_tiny

CHAT = [{"role": "user", "content": "Hi"}]
NAMES = ["wide", "token"]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def adapters(base, tmp_path_factory):
    written = write_each_kind(base, tmp_path_factory.mktemp("adapters"))
    return {name: written[name] for name in NAMES}


@pytest.fixture(scope="module")
def flags(adapters):
    return ["--lora-modules", *(f"{name}={path}" for name, path in adapters.items())]


@pytest.fixture(scope="module")
def expected(base, adapters):
    sampling = Sampling(temperature=0, max_tokens=4, logprobs=0, regex="[a-z ]{30}")
    paths = {"base": None} | adapters
    return {n: LLM(base, adapter=p, threads=1).chat(CHAT, sampling) for n, p in paths.items()}


@pytest.fixture(scope="module")
def server(base, flags, adapters):
    more = "--enable-lora", "--adapter-folder", adapters["wide"].parent
    with start_server(base, "--served-model-name", "base", *more, *flags) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def body_for(name):
    body = {"model": name, "messages": CHAT, "temperature": 0, "max_tokens": 4, "logprobs": True}
    return body | {"guided_regex": "[a-z ]{30}"}


def scores_in(reply):
    return [token["logprob"] for token in reply["choices"][0]["logprobs"]["content"]]


@pytest.mark.slow
def test_each_name_answers_as_its_adapter_alone(server, expected):
    for name, completion in expected.items():
        reply = server.post("/v1/chat/completions", body_for(name)).json()
        assert (reply["model"], scores_in(reply)) == (name, completion.logprobs)
    assert (
        server.post("/tokenize", {"model": "token", "messages": CHAT}).json()["tokens"][-1]
        == NEW_ID
    )


@pytest.mark.slow
def test_they_are_listed_and_another_name_is_refused(server, client, adapters):
    cards = [(card.id, card.parent, card.root) for card in client.models.list()]
    assert cards[1:] == [(name, "base", str(path)) for name, path in adapters.items()]
    assert client.models.retrieve("wide").parent == "base"
    assert "Adapters   token, wide" in server.log
    with pytest.raises(openai.NotFoundError, match=r"this server has .*base.*wide.*token"):
        client.chat.completions.create(model="wid", messages=CHAT)


@pytest.mark.slow
def test_tgis_adapter_id(server, base, adapters):
    def generate(name):
        parameters = {"adapter_id": name, "max_new_tokens": 4, "details": True}
        return server.post("/generate", {"inputs": "Hi", "parameters": parameters})

    [alone] = LLM(base, adapter=adapters["wide"], threads=1).generate("Hi", Sampling(max_tokens=4))
    assert generate("wide").json()["generated_text"] == alone.text
    assert generate("__base_model__").json() == generate(None).json() != generate("wide").json()
    assert (generate("wid").status, "'wide', 'token'" in generate("wid").text) == (422, True)


@pytest.mark.slow
def test_clients_load_and_unload_adapters_from_the_folder_alone(server, base, adapters, expected):
    def load(path, name="new", **more):
        body = {"lora_name": name, "lora_path": str(path), **more}
        return server.post("/v1/load_lora_adapter", body).status

    def scores():
        return scores_in(server.post("/v1/chat/completions", body_for("new")).json())

    (folder := adapters["wide"].parent).joinpath("link").symlink_to(base)
    (folder / "empty").mkdir()
    assert {load(path) for path in (base, "../gone", "link", "a\0")} == {403}
    assert (load("gone"), load("owner/repo"), load("a" * 300)) == (404,) * 3
    assert (load("empty"), load("wide", name="base"), load("token", name="wide")) == (400,) * 3
    assert (load(adapters["wide"]), scores()) == (200, expected["wide"].logprobs)
    assert (load("token", load_inplace=True), scores()) == (200, expected["token"].logprobs)
    assert server.get("/v1/models").json()["data"][-1]["id"] == "new"
    statuses = [server.post("/v1/unload_lora_adapter", {"lora_name": "new"}).status for _ in "12"]
    assert (statuses, server.get("/v1/models/new").status) == ([200, 404], 404)


def test_no_adapter_is_loaded_unless_the_operator_names_a_folder(base):
    model = ServedModel(request_path(LLM(base, threads=1))[0], Limits(), ("base",), "base")
    with pytest.raises(StatusError, match="start it with --adapter-folder"):
        load_adapter(model, {"lora_name": "a", "lora_path": "b"})
    with pytest.raises(SettingError, match="cannot be used with replicas"):
        settings_of("--adapter-folder", str(base), "--replicas", "2")


@pytest.mark.slow
def test_a_batch_file_names_them_too(base, flags, expected, tmp_path, capfd):
    names = [*NAMES, "wid"]
    lines = [json.dumps({"custom_id": name, "body": body_for(name)}) for name in names]
    (source := tmp_path / "requests.jsonl").write_text("\n".join(lines))
    output = tmp_path / "replies.jsonl"
    assert run_forked(base, "--src", source, "--output", output, *flags) == 3
    *replies, unknown = (json.loads(line)["response"] for line in output.read_text().splitlines())
    assert [scores_in(reply["body"]) for reply in replies] == [expected[n].logprobs for n in NAMES]
    assert unknown["status_code"] == 400
    assert run_forked(base, "--src", "-", *flags, stdin=b"Hi\n") == 1
    assert "as --adapter" in capfd.readouterr().err


def settings_of(*words, **environment):
    return make_launch(COMMAND.read(["M", *words], environment), {}).config.settings


@pytest.mark.parametrize(
    ("words", "pairs"),
    [
        (["--lora-modules", "a=x/y", "b=/z=1"], [("a", "x/y"), ("b", "/z=1")]),
        (["--lora-modules", "a=x", "--lora-modules", "o/r"], [("a", "x"), ("o/r", "o/r")]),
        (["--lora-modules", '{"name": "a", "path": "x", "base_model_name": "M"}'], [("a", "x")]),
        (
            ["--lora-adapters", "o/r,o/s@v2, a=/x@y"],
            [("o/r",) * 2, ("o/s", "hf://o/s@v2"), ("a", "/x@y")],
        ),
    ],
)
def test_vllms_and_tgis_spellings(words, pairs):
    assert list(settings_of(*words).adapters) == pairs


def test_a_config_file_and_the_environment(tmp_path):
    assert settings_of(LORA_ADAPTERS="a=x,b=y").adapters == (("a", "x"), ("b", "y"))
    for text in "\n  a: x", "\n  - a=x", "\n  - name: a\n    path: x":
        (file := tmp_path / "config.yaml").write_text(f"lora-modules:{text}")
        assert settings_of("--config", str(file)).adapters == (("a", "x"),)


@pytest.mark.parametrize(
    "words",
    [["a="], ["M=x"], ["a=x", "a=y"], ['{"name": "a"}'], ["a=x", "--served-model-name", "a"]],
)
def test_a_name_must_have_a_path_and_mean_one_thing(words):
    with pytest.raises(SettingError):
        settings_of("--lora-modules", *words)


@pytest.mark.slow
def test_the_banner_and_info_name_an_adapters_base(base, tmp_path):
    adapter = write_lora(base, tmp_path / "adapter")
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(base))
    with start_server(adapter) as server:
        info = server.get("/info").json()
        server.wait_for_log(re.escape(f"{base} with the adapter {adapter}"))
    assert (info["base_model"], info["adapter"]) == (str(base), str(adapter))
