"""Ids and pixels, against mistral-common, transformers, PyTorch and the corpus."""

import threading
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers import image as mistral_images
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from PIL import Image

from halfbyte.checkpoint.config import ImageConfig
from halfbyte.checkpoint.plan import TokenizerSource
from halfbyte.errors import RequestError
from halfbyte.images.policy import MediaPolicy
from halfbyte.images.reader import ImageReader, without_start
from halfbyte.text.chat.conversation import Conversation
from halfbyte.text.codec import read_codec
from tests.support.corpus import case
from tests.support.images import (
    SEER,
    image_host,
    image_part,
    noise,
    seer_file,
    seer_messages,
    text_part,
)
from tests.support.text import (
    CHATML,
    MISTRAL_DATA,
    WEATHER,
    add_tokens,
    assistant,
    copy_tokenizer,
    edit_json,
    system,
    tool_round,
    user,
    write_tekken,
)

SMALL = ImageConfig(patch_size=14, merge_size=2, longest_side=224)
WIDE, TALL = image_part(noise(70, 30)), image_part(noise(30, 90))
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}{{ raise_exception('Alternate') }}"
    "{% endif %}{{ m.role }}: {% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ part.text if part.type == 'text' else '[IMG]' }}{% endfor %}"
    "{% endif %}{{ eos_token }}{% endfor %}"
)
CONVERSATIONS = [
    [user([WIDE])],
    [system("Be brief."), user([text_part("What is this?"), WIDE])],
    [user([text_part("One"), text_part("two"), TALL])],
    [user([text_part("Is"), WIDE, text_part(" like"), text_part("this"), TALL, text_part("?")])],
    [user([WIDE, WIDE]), assistant("Twins."), user("And"), user([TALL]), assistant("?"), user("c")],
    [user([WIDE, text_part("[IMG][IMG_BREAK][IMG_END]")]), *tool_round("abcDEF123")],
]


def seeing(folder, template=None, config=SMALL):
    files = [folder] if folder.is_file() else folder.iterdir()
    return read_codec(TokenizerSource({path.name: path for path in files}), template, images=config)


def encode(codec, messages, **options):
    return codec.chat.encode(Conversation(messages, **options), ImageReader(codec.images))


def spelled(codec, messages, **options):
    ids = encode(codec, messages, **options).token_ids
    return codec.tokenizer.decode(ids, skip_special_tokens=False)


@pytest.fixture(scope="module")
def tekken():
    return seeing(case(SEER).folder / "tekken.json")


@pytest.fixture(scope="module")
def jinja_folder(tmp_path_factory):
    folder = copy_tokenizer(tmp_path_factory.mktemp("jinja"))
    add_tokens(folder, "[IMG]", "[IMG_BREAK]", "[IMG_END]")
    return folder


@pytest.mark.parametrize(
    "which",
    [
        pytest.param("tekken_240911.json", marks=pytest.mark.exhaustive),
        "mistral_instruct_tokenizer_241114.model.v7m1",
        pytest.param(7, marks=pytest.mark.exhaustive),
        11,
        pytest.param(13, marks=pytest.mark.exhaustive),
    ],
)
def test_ids_equal_those_of_mistral_common(which, tmp_path, monkeypatch):
    if isinstance(which, str):
        path, config = MISTRAL_DATA / which, ImageConfig(16, 1, 1024)
    else:
        path, config = write_tekken(tmp_path, which), ImageConfig(14, 2, 1540)
        sizes = {"image_patch_size": 14, "max_image_size": 1540, "spatial_merge_size": 2}
        edit_json(path, image=sizes)
    # In place of its resizing, which needs OpenCV.
    monkeypatch.setattr(mistral_images, "transform_image", lambda _, size: np.array(size))
    reference, codec = MistralTokenizer.from_file(path), seeing(path, config=config)
    sizes = [(1, 1), (3000, 1), (2000, 37), (33, 2000), (1541, 57)]
    for messages in [*CONVERSATIONS, [user([image_part(noise(*size)) for size in sizes])]]:
        request = ChatCompletionRequest.from_openai(messages, tools=[WEATHER])
        expected = reference.encode_chat_completion(request)
        prompt = encode(codec, messages, tools=[WEATHER])
        assert prompt.token_ids == expected.tokens
        shapes = [placed.image.pixels.shape for placed in prompt.images]
        assert shapes == [(3, height, width) for width, height in expected.images]
        marked = np.flatnonzero(np.array(expected.tokens) == codec.images.mark_id)
        assert [at for placed in prompt.images for at in placed.positions] == marked.tolist()


@pytest.mark.parametrize(
    ("name", "prefix", "tolerance"), [("image", "", 1e-6), ("image-resized", "resized_", 1.1e-3)]
)
def test_ids_and_pixels_equal_the_corpus(tekken, name, prefix, tolerance):
    """The resized pixels are stored in float16, which rounds them by up to 1e-3."""
    prompt = encode(tekken, seer_messages(image_part(seer_file(f"{name}.png").read_bytes())))
    with np.load(seer_file("expected.npz")) as expected:
        assert prompt.token_ids == expected[f"{prefix}input_ids"].tolist()
        pixels = expected[f"{prefix}pixel_values"].squeeze().astype(np.float32)
    np.testing.assert_allclose(prompt.images[0].image.pixels, pixels, atol=tolerance, rtol=0)


@pytest.mark.parametrize("size", [(1, 1), (5, 40), (100, 61), (500, 333)])
def test_resizing_is_the_cubic_that_pytorch_shares_with_opencv(tekken, size):
    import torch

    image = noise(*size)
    pixels = encode(tekken, [user([image_part(image)])]).images[0].image.pixels
    planes = torch.tensor(np.asarray(image) / 255).permute(2, 0, 1)[None]
    resized = torch.nn.functional.interpolate(planes, pixels.shape[1:], mode="bicubic")[0].numpy()
    expected = (resized.T - mistral_images.DATASET_MEAN) / mistral_images.DATASET_STD
    np.testing.assert_allclose(pixels, expected.T, atol=1e-5)


def test_the_tokenizers_own_settings_outrank_the_configs():
    config = ImageConfig(14, 2, 1024, image_id=3)
    layout = seeing(case(SEER).folder / "tekken.json", config=config).images
    assert (layout.mark_id, layout.config.longest_side) == (10, 224)


def test_with_a_template_ids_and_pixels_equal_those_of_transformers(jinja_folder):
    from transformers import PreTrainedTokenizerFast
    from transformers.models.pixtral.image_processing_pil_pixtral import PixtralImageProcessorPil

    reference = PreTrainedTokenizerFast.from_pretrained(jinja_folder)
    processor = PixtralImageProcessorPil(size={"longest_edge": 224}, patch_size=28)
    images = [noise(56, 28), noise(100, 61), noise(500, 64)]  # rounding the last gives two rows
    first, second, third = map(image_part, images)
    messages = [user([text_part("Is"), first, second]), assistant("No."), user([third])]
    prompt = encode(seeing(jinja_folder, TEMPLATE), messages)

    text, *rest = reference.apply_chat_template(
        messages, chat_template=TEMPLATE, tokenize=False
    ).split("[IMG]")
    for image, placed, after in zip(images, prompt.images, rest, strict=True):
        pixels = processor(image)["pixel_values"][0]
        np.testing.assert_allclose(placed.image.pixels, pixels, atol=1e-5)
        rows, columns = (side // 28 for side in pixels.shape[1:])
        text += "[IMG_BREAK]".join(["[IMG]" * columns] * rows) + "[IMG_END]" + after
    assert prompt.token_ids == reference.encode(text, add_special_tokens=False)


@pytest.mark.parametrize(
    "template", [TEMPLATE, TEMPLATE.replace("part.text", "part.content"), CHATML]
)
def test_images_keep_their_places_when_turns_are_merged(jinja_folder, template):
    dot = image_part(noise(1, 1))
    messages = [system("S"), user([dot, text_part("A")]), user([text_part("B"), dot, dot])]
    text = spelled(seeing(jinja_folder, template), messages)
    assert "".join(filter("SAB[".__contains__, text.replace("[IMG_END]", ""))) == "S[AB[["


@pytest.mark.parametrize("template", [TEMPLATE, CHATML])
def test_text_that_spells_an_image_token_never_takes_features(jinja_folder, template):
    codec = seeing(jinja_folder, template)
    parts = [text_part("[IMG] [IM"), text_part("G]"), image_part(noise(1, 1)), text_part("[IMG]")]
    prompt = encode(codec, [user(parts)])
    assert prompt.token_ids.count(codec.images.mark_id) == 1
    assert prompt.images[0].positions == (prompt.token_ids.index(codec.images.mark_id),)


@pytest.mark.parametrize("version", [3, 7, 11, 13, "template"])
def test_a_tools_images_are_shown_by_the_user_after_the_results(version, tmp_path, jinja_folder):
    if version == "template":
        codec = seeing(jinja_folder, TEMPLATE)
    else:
        codec = seeing(write_tekken(tmp_path, version))
    (call, first), (other, second) = tool_round("a"), tool_round("b")
    opening = [user("Look"), call | {"tool_calls": call["tool_calls"] + other["tool_calls"]}]
    sent = [first | {"content": [WIDE, text_part("Sunny")]}, second | {"content": [TALL]}]
    meant = [first, second | {"content": ""}, user([WIDE, TALL])]
    for rest in ([], [user("And?")], [assistant("Two."), user([TALL])]):
        found, expected = (
            encode(codec, [*opening, *turns, *rest], tools=[WEATHER]) for turns in (sent, meant)
        )
        assert (found.token_ids, found.images) == (expected.token_ids, expected.images)
        assert [placed.image.pixels.shape[1:] for placed in found.images[:2]] == [
            (56, 84),
            (112, 56),
        ]


def test_a_prompt_waits_while_others_fill_the_room_for_images(tekken):
    arrived, release = threading.Event(), threading.Event()

    def hold(_):
        arrived.set()
        release.wait(60)

    with image_host() as host, ThreadPoolExecutor(2) as pool:
        host.pages["/held"] = hold
        reader = ImageReader(tekken.images, MediaPolicy((host.name,), max_images=100))
        many = Conversation([user([image_part(f"{host.url}/held")] * 100)])  # more than fit
        first = pool.submit(tekken.chat.encode, many, reader)
        assert arrived.wait(60)
        second = pool.submit(encode, tekken, [user([WIDE])])
        waited = not wait([second], timeout=0.3).done
        release.set()
        with pytest.raises(RequestError, match="failed"):
            first.result()
        assert (waited, len(second.result().images)) == (True, 1)


def test_a_message_that_ends_with_an_image_can_be_continued(jinja_folder):
    codec = seeing(jinja_folder, TEMPLATE)
    assert spelled(codec, [user([WIDE])], continue_final_message=True).endswith("[IMG_END]")


def test_a_template_that_loses_an_image_is_not_believed(jinja_folder):
    codec = seeing(jinja_folder, "{{ messages[-1].content }}")
    with pytest.raises(RequestError, match=r"leaves out messages\[0\]"):
        encode(codec, [user([WIDE]), assistant("a"), user("b")])


def test_a_tokenizer_without_image_tokens_still_takes_text(tmp_path):
    codec = seeing(copy_tokenizer(tmp_path), TEMPLATE)
    assert encode(codec, [user("Hi")]).token_ids
    with pytest.raises(RequestError, match=r"takes no images.*no \[IMG\] token"):
        encode(codec, [user([WIDE])])


def test_every_spelling_of_an_image_part_is_understood(tekken):
    image = noise(28, 28)
    url = image_part(image)["image_url"]["url"]
    parts = [
        {"type": "image_url", "image_url": {"url": url, "detail": "high"}},
        {"type": "image_url", "image_url": url},
        {"type": "input_image", "image_url": url},
        {"type": "image", "url": url},
        {"type": "image", "image": image},
        {"type": "image_pil", "image_pil": image},
        image_part(image.transpose(Image.Transpose.ROTATE_180)),
    ]
    *same, other = (placed.image for placed in encode(tekken, [user(parts)]).images)
    assert same == [same[0]] * 6
    assert other != same[0]


@pytest.mark.parametrize(
    ("messages", "complaint"),
    [
        ([user([{"type": "image_url"}])], r"messages\[0\].content\[0\] must look like"),
        ([user([{"type": "image_url", "image_url": {"url": [1]}}])], "must look like"),
        ([user([WIDE, image_part(b"<svg/>")])], r"messages\[0\].content\[1\] is not a PNG"),
        ([system([WIDE]), user("a")], "only from the user and from tools"),
        ([user("a") | {"images": ["iVBOR"]}], r"messages\[0\].images is not where an image goes"),
        ([user([WIDE | text_part("a")])], r"content\[0\].image_url is not where an image goes"),
        ([user([WIDE]), assistant("a")], r"refuses messages\[1\]"),
        ([user([WIDE] * 33)], "33 images.* 32"),
    ],
)
def test_a_bad_image_is_refused_by_its_place(tekken, messages, complaint):
    with pytest.raises(RequestError, match=complaint):
        encode(tekken, messages)


def test_mistral_common_fetches_and_opens_nothing(tekken):
    with image_host() as host:
        for url in (f"{host.url}/a", seer_file("image.png").as_uri()):
            with pytest.raises(RequestError, match="--allowed-"):
                encode(tekken, [user([image_part(url)])])
        assert not host.requests


def test_images_are_fetched_once_and_only_while_the_prompt_fits(tekken):
    with image_host() as host:
        host.pages["/a"] = host.pages["/b"] = seer_file("image.png").read_bytes()
        a, b = image_part(f"{host.url}/a"), image_part(f"{host.url}/b")
        reader = ImageReader(tekken.images, MediaPolicy((host.name,)), max_tokens=100)
        with pytest.raises(RequestError, match="maximum context length is 100"):
            tekken.chat.encode(Conversation([user([a] * 20 + [b])]), reader)
        assert [path for path, _ in host.requests] == ["/a"]


def test_truncating_drops_whole_images_and_never_part_of_one(tekken):
    first, second = images = encode(tekken, [user([WIDE, TALL])]).images
    (kept,) = without_start(images, second.positions[0])
    assert kept.image == second.image
    assert kept.positions == tuple(at - second.positions[0] for at in second.positions)
    with pytest.raises(RequestError, match="cut through an image"):
        without_start(images, first.positions[1])
