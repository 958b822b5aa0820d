"""Images over HTTP. Every host, allowed or not, is a mock of our own on the loopback interface."""

import shutil
import threading

import numpy as np
import pytest
from openai import OpenAI

from halfbyte.api.protocol import StatusError
from halfbyte.frontend.request import Request
from halfbyte.frontend.startup import open_frontend
from halfbyte.images.policy import MediaPolicy
from halfbyte.options import Limits, Settings
from halfbyte.runtime.startup import open_checkpoint
from halfbyte.server.service import Service
from halfbyte.text.chat.conversation import Conversation
from tests.checkpoint.outcomes import edit_tensors
from tests.support.corpus import case
from tests.support.images import (
    SEER,
    data_url,
    image_host,
    image_part,
    noise,
    seer_file,
    seer_messages,
)
from tests.support.server import read_reply, start_server, wait_until
from tests.support.text import user

CHAT = "/v1/chat/completions"
PICTURE = seer_file("image.png").read_bytes()
ANSWER = case(SEER).entry["checks"]["greedy_text"]
GREEDY = {"temperature": 0, "max_tokens": 16}


@pytest.fixture(scope="module")
def host():
    with image_host() as mock:
        mock.pages["/a"] = PICTURE
        yield mock


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("media")


@pytest.fixture(scope="module")
def server(host, folder):
    flags = ["--allowed-media-domains", host.name, "--allowed-local-media-path", folder]
    with start_server(case(SEER).path, *flags, "--limit-mm-per-prompt", '{"image": 3}') as started:
        yield started


@pytest.fixture(scope="module")
def ids():
    with np.load(seer_file("expected.npz")) as expected:
        return expected["input_ids"].tolist()


def ask(server, source, **fields):
    return server.post(CHAT, {"messages": seer_messages(image_part(source)), **GREEDY, **fields})


def answer(reply):
    assert reply.status == 200, reply.text
    return reply.json()["choices"][0]["message"]["content"]


def complaint(reply):
    assert reply.status == 400, reply.text
    return reply.json()["error"]["message"]


def test_the_openai_client_gets_an_answer_whole_or_streamed(server, ids):
    request = {"model": "tgi", "messages": seer_messages(image_part(PICTURE)), **GREEDY}
    with OpenAI(base_url=f"{server.url}/v1", api_key="unused") as client:
        whole = client.chat.completions.create(**request, n=2)
        chunks = list(client.chat.completions.create(**request, stream=True))
    assert [choice.message.content for choice in whole.choices] == [ANSWER, ANSWER]
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == ANSWER
    assert whole.usage.prompt_tokens == len(ids)


def test_every_route_that_takes_messages_takes_images(server, ids):
    body = {"messages": seer_messages(image_part(PICTURE))}
    assert server.post("/tokenize", body).json()["tokens"] == ids
    tokens = server.post("/chat_tokenize", body).json()["tokenize_response"]
    assert [token["id"] for token in tokens] == ids
    assert answer(server.post("/invocations", body | GREEDY)) == ANSWER


def test_agents_protocols_take_images_and_a_stored_response_keeps_them(server, ids):
    opening, question = seer_messages(None)
    words, url = question["content"][1]["text"], data_url(PICTURE)
    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    content = [{"type": "image", "source": source}, {"type": "text", "text": words}]
    body = {"messages": [opening, user(content)], **GREEDY}
    assert server.post("/v1/messages", body).json()["content"][0]["text"] == ANSWER
    assert server.post("/v1/messages/count_tokens", body).json() == {"input_tokens": len(ids)}

    content = [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": words}]
    first = server.post("/v1/responses", {"input": [opening, user(content)], **GREEDY}).json()
    assert first["output"][0]["content"][0]["text"] == ANSWER
    body = {"input": "Why?", "previous_response_id": first["id"], **GREEDY}
    assert server.post("/v1/responses", body).json()["usage"]["input_tokens"] > len(ids)


def test_the_model_card_says_whether_the_model_sees(server, api):
    cards = [each.get("/v1/models").json()["data"][0] for each in (server, api)]
    assert [card["input_modalities"] for card in cards] == [["text", "image"], ["text"]]
    assert "takes no images. It has no vision part" in complaint(ask(api, PICTURE))


@pytest.mark.slow
def test_a_tower_that_fails_as_it_loads_leaves_a_server_of_text(copy_case):
    model = copy_case(SEER).path
    with edit_tensors(model) as tensors:
        tensors["multi_modal_projector.linear_1.weight"][0, 0] = np.nan
    with start_server(model) as blind:
        assert answer(blind.post(CHAT, {"messages": [user("Hi")], **GREEDY}))
        assert "NaN or infinity" in complaint(ask(blind, PICTURE))
        assert blind.get("/v1/models").json()["data"][0]["input_modalities"] == ["text"]
        assert blind.log.count("WARNING Only text is served") == 1


@pytest.mark.parametrize("field", ["images", "image_data", "multi_modal_data"])
def test_an_image_in_another_servers_field_is_not_dropped(server, field):
    for route, prompt in ((CHAT, {"messages": [user("a")]}), ("/v1/completions", {"prompt": "a"})):
        assert field in complaint(server.post(route, prompt | {field: [data_url(PICTURE)]}))


def test_only_allowed_hosts_are_reached(server, host):
    assert answer(ask(server, f"{host.url}/a")) == ANSWER
    with image_host() as forbidden:
        host.pages["/away"] = f"{forbidden.url}/a"
        for url in (f"{forbidden.url}/a", f"{host.url}/away"):
            assert "--allowed-media-domains" in complaint(ask(server, url))
            assert server.post("/tokenize", {"messages": [user([image_part(url)])]}).status == 400
        assert not forbidden.requests


def test_only_files_in_the_allowed_folder_are_opened(server, folder):
    shutil.copyfile(outside := seer_file("image.png"), folder / "a.png")
    assert answer(ask(server, (folder / "a.png").as_uri())) == ANSWER
    for url in (outside.as_uri(), str(outside)):
        assert "--allowed-local-media-path" in complaint(ask(server, url))


def test_text_is_served_while_many_downloads_hang(server, host):
    release = threading.Event()
    host.pages["/held"] = lambda _: release.wait(60)
    host.requests.clear()
    body = {"messages": [user([image_part(f"{host.url}/held")])]}
    waiting = [server.send("POST", CHAT, body) for _ in range(40)]  # more than any usual pool
    wait_until(lambda: host.requests, "a download")
    assert answer(server.post(CHAT, {"messages": [user("Hi")], "max_tokens": 1})) is not None
    release.set()
    assert not any("seconds" in complaint(read_reply(connection)) for connection in waiting)


@pytest.mark.slow
def test_the_largest_image_fits_in_a_body(server):
    limit = MediaPolicy().max_bytes
    assert answer(ask(server, PICTURE.ljust(limit, b"\0"))) == ANSWER
    assert f"{limit:,} bytes" in complaint(ask(server, PICTURE.ljust(limit + 1, b"\0")))


def test_a_body_limit_that_the_operator_sets_holds_for_images_too():
    assert Limits(max_body_bytes=1000).body_bytes(with_images=True) == 1000


def test_the_number_of_images_is_limited(server):
    three, four = ({"messages": [user([image_part(noise(1, 1))] * n)], **GREEDY} for n in (3, 4))
    assert server.post(CHAT, three).status == 200
    assert "--limit-mm-per-prompt" in complaint(server.post(CHAT, four))


def test_truncating_keeps_an_image_whole_or_is_refused(server, ids):
    from_the_image = len(ids) - ids.index(10)
    reply = ask(server, PICTURE, truncate_prompt_tokens=from_the_image)
    assert reply.json()["usage"]["prompt_tokens"] == from_the_image
    assert "cut through" in complaint(
        ask(server, PICTURE, truncate_prompt_tokens=from_the_image - 1)
    )


def test_image_tokens_in_a_plain_prompt_are_only_tokens(server, ids):
    reply = server.post("/v1/completions", {"prompt": ids, "logprobs": 0, **GREEDY}).json()
    seen = ask(server, PICTURE, logprobs=True).json()["choices"][0]["logprobs"]["content"]
    assert reply["choices"][0]["logprobs"]["token_logprobs"][0] != seen[0]["logprob"]


def test_an_image_in_tgis_markdown_is_not_taken_for_text(server):
    reply = server.post("/generate", {"inputs": f"![]({data_url(noise(1, 1))})What is it?"})
    assert (reply.status, CHAT in reply.json()["error"]) == (422, True)


def test_the_pixels_that_wait_in_the_queue_are_limited():
    settings = Settings(str(case(SEER).path))
    frontend = open_frontend(settings, open_checkpoint(settings))
    limits = Limits(max_queued_image_bytes=2 * 3 * 28 * 28 * 4)
    service = Service(lambda _: None, "m", limits)

    def submit(content):
        return service.submit(frontend.prepare(Request([Conversation([user(content)])])), 0)

    dot = [image_part(noise(1, 1))]
    first, _ = submit(dot), submit(dot)
    with pytest.raises(StatusError, match=r"overloaded.*images"):
        submit(dot)
    submit("Text is not held up")
    first.close()
    submit(dot)
