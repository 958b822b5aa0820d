"""Images through `LLM`, the endpoint handler and the commands."""

import json
import shutil
import subprocess

import numpy as np
import pytest
from PIL import Image

from halfbyte import LLM, EndpointHandler, RequestError, Sampling
from tests.support.corpus import ERROR_BOUNDS, case, relative_error
from tests.support.images import (
    SEER,
    image_host,
    image_part,
    noise,
    seer_file,
    seer_messages,
    text_part,
)
from tests.support.server import HALFBYTE
from tests.support.text import edit_json, user

PICTURE = seer_file("image.png")
SYSTEM = case(SEER).entry["messages"][0]["content"]
QUESTION = "What is in the picture?"
ANSWER = case(SEER).entry["checks"]["greedy_text"]
SIXTEEN = Sampling(temperature=0, max_tokens=16)


@pytest.fixture(scope="module")
def seer():
    with LLM(case(SEER).path, threads=1) as llm:
        yield llm


@pytest.fixture(scope="module")
def expected():
    with np.load(seer_file("expected.npz")) as arrays:
        return dict(arrays)


def test_an_image_may_be_a_path_bytes_or_open(seer):
    with Image.open(PICTURE) as image:
        for source in (PICTURE, PICTURE.read_bytes(), image):
            messages = seer_messages({"type": "image", "image": source})
            assert "".join(seer.stream(messages, SIXTEEN)) == ANSWER


def test_two_images_of_one_size_get_their_own_answers(seer):
    prompts = [[user([image_part(noise(224, 224, seed)), text_part("?")])] for seed in (1, 2)]
    sampling = Sampling(temperature=0, max_tokens=2, logprobs=0)
    first, second = (seer.chat(prompt, sampling) for prompt in prompts)
    assert (second.cached_tokens, first.logprobs != second.logprobs) == (0, True)
    again = seer.generate([*prompts, prompts[0]], sampling)
    assert again == [first, second, first]
    assert all(each.cached_tokens for each in again)


def test_urls_are_fetched_only_from_hosts_that_the_caller_names(seer):
    with image_host() as host:
        host.pages["/a"] = PICTURE.read_bytes()
        messages = seer_messages(image_part(f"{host.url}/a"))
        with pytest.raises(RequestError, match="allowed_media_domains"):
            seer.chat(messages)
        assert not host.requests
        with LLM(case(SEER).path, threads=1, allowed_media_domains=[host.name]) as llm:
            assert llm.chat(messages, SIXTEEN).text == ANSWER


def test_a_string_opens_no_file_and_tells_nothing_of_any(seer):
    refusals = set()
    for path in (PICTURE, PICTURE.with_name("missing.png"), PICTURE.parent):
        for name in (str(path), path.as_uri()):
            with pytest.raises(RequestError, match="allowed_local_media_path") as refusal:
                seer.chat(seer_messages(image_part(name)))
            refusals.add(str(refusal.value))
    assert len(refusals) == 1


def test_strings_name_files_only_under_the_allowed_folder(tmp_path):
    shutil.copyfile(PICTURE, inside := tmp_path / "a.png")
    with LLM(case(SEER).path, threads=1, allowed_local_media_path=tmp_path) as llm:
        assert llm.chat(seer_messages(image_part(inside.as_uri())), SIXTEEN).text == ANSWER
        assert llm.chat(seer_messages({"type": "image", "path": PICTURE}), SIXTEEN).text == ANSWER
        for outside in (str(PICTURE), PICTURE.as_uri()):
            with pytest.raises(RequestError, match="not a readable file under"):
                llm.tokenize(seer_messages({"type": "image", "image": outside}))


@pytest.mark.parametrize("longest_edge", [1540, 56])
def test_borrowed_processor_files_change_nothing(copy_case, expected, longest_edge):
    folder = copy_case(SEER).path
    kind = {"processor_class": "PixtralProcessor", "patch_size": 14}
    edit_json(folder / "processor_config.json", **kind, spatial_merge_size=1, image_token="[IMG]")
    edit_json(
        folder / "preprocessor_config.json",
        **kind,
        image_processor_type="PixtralImageProcessorFast",
        size={"longest_edge": longest_edge},
        image_mean=[0.5] * 3,
    )
    edit_json(folder / "chat_template.json", chat_template="[INST]{{ messages }}[/INST]")
    with LLM(folder, threads=1) as llm:
        logits = llm.logits(seer_messages({"type": "image", "image": PICTURE}))
    assert relative_error(logits, expected["logits"]) < ERROR_BOUNDS["fast"]


def test_a_model_whose_vision_part_is_unusable_says_why(copy_case):
    folder = copy_case(SEER).path
    tower = json.loads((folder / "config.json").read_bytes())["vision_config"]
    edit_json(folder / "config.json", vision_config=tower | {"model_type": "siglip_vision_model"})
    with LLM(folder, threads=1) as llm:
        assert llm.chat("Hi", SIXTEEN).text
        with pytest.raises(RequestError, match=r"takes no images.*siglip"):
            llm.chat(seer_messages(image_part(noise(1, 1))))


def test_the_endpoint_handler_takes_data_urls_and_opens_no_files():
    handler = EndpointHandler(case(SEER).path, threads=1)
    parameters = {"max_new_tokens": 16, "return_full_text": False}
    inputs = seer_messages(image_part(PICTURE.read_bytes()))
    assert handler({"inputs": inputs, "parameters": parameters}) == [{"generated_text": ANSWER}]
    for url in (PICTURE.as_uri(), str(PICTURE)):
        with pytest.raises(RequestError, match="none may be opened"):
            handler({"inputs": seer_messages(image_part(url))})


def run(command, *arguments, stdin=""):
    options = ["--system", SYSTEM, "--max-tokens", "16", "--threads", "1"]
    line = [*HALFBYTE, command, case(SEER).path, *arguments, *options]
    return subprocess.run(line, input=stdin, capture_output=True, text=True, timeout=120)


@pytest.mark.slow
def test_generate_takes_the_url_that_its_user_typed():
    with image_host() as host:
        host.pages["/a"] = PICTURE.read_bytes()
        assert run("generate", QUESTION, "--image", f"{host.url}/a").stdout == f"{ANSWER}\n"


@pytest.mark.slow
def test_chat_attaches_an_image_to_the_next_message_only(seer):
    stdin = f"{QUESTION}\nMore\n/clear\n/image {PICTURE}\n{QUESTION}\n"
    first = seer_messages({"type": "image", "image": PICTURE})
    more = seer.chat([*first, {"role": "assistant", "content": ANSWER}, user("More")], SIXTEEN)
    assert (
        run("chat", "--image", PICTURE, stdin=stdin).stdout == f"{ANSWER}\n{more.text}\n{ANSWER}\n"
    )


@pytest.mark.slow
def test_a_file_that_is_no_image_is_one_line_and_a_failure():
    result = run("generate", "a", "--image", __file__)
    (line,) = result.stderr.splitlines()
    assert (result.returncode, "test_images.py is not a PNG" in line) == (1, True)
