"""Images in the engine: encoded once, a little at a time, and never mistaken for each other."""

from dataclasses import replace

import numpy as np
import pytest

from halfbyte.engine import encoder_cache
from halfbyte.engine.messages import EngineRequest
from halfbyte.errors import EngineError, RequestError
from halfbyte.image import Image, PlacedImage
from tests.support.pretend import (
    ENCODING_STEPS,
    continuation,
    embedded,
    finish,
    make_engine,
    tokens_of,
)


def showing(*keys, number=0, before=(1,) * 40):
    """Each image is 100 tokens, with a break after every ten."""
    prompt, images = list(before), []
    for key in keys:
        positions = tuple(len(prompt) + i for i in range(110) if i % 11 < 10)
        images.append(PlacedImage(Image(key, np.zeros(0)), positions))
        prompt += [10] * 110
    return EngineRequest(number, (*prompt, 2), 4, images=tuple(images))


def answer(engine, request):
    updates = finish(engine, request)[request.id]
    assert tokens_of(updates) == continuation(embedded(request), 4)
    return updates[0].prefill.cached_tokens


@pytest.mark.parametrize("budget", [1, 7, 64, 512])
def test_images_cut_anywhere_are_encoded_once(budget):
    engine = make_engine(budget=budget)
    answer(engine, showing(b"a", b"b", b"a"))
    assert engine.runner.opened == {b"a": 1, b"b": 1}


def test_two_images_of_one_size_share_only_the_text_before_them():
    engine = make_engine()
    assert [answer(engine, showing(key)) for key in (b"a", b"b", b"a")] == [0, 32, 128]
    assert answer(engine, EngineRequest(0, showing(b"a").prompt, 4)) == 32


def test_an_image_is_not_encoded_again_after_other_text_or_for_a_crowd():
    engine = make_engine()
    finish(engine, *(showing(b"a", number=number, before=(number,)) for number in range(4)))
    answer(engine, showing(b"a", before=(5, 6)))
    assert engine.runner.opened == {b"a": 1}


def test_idle_features_keep_to_their_cap_and_a_cached_prefix_needs_none(monkeypatch):
    monkeypatch.setattr(encoder_cache, "IDLE_FEATURE_ROWS", 250)
    engine, before = make_engine(), (1,) * 50  # the image ends with a block
    for key in (b"a", b"b", b"c", b"a"):
        answer(engine, showing(key, before=before))
    assert engine.runner.images.keys() == {b"b", b"c"}
    assert engine.runner.opened[b"a"] == 1


def test_a_stream_goes_on_while_an_image_is_encoded():
    engine = make_engine()
    engine.add(EngineRequest(1, (3,), 100))
    engine.add(showing(b"a"))
    for _ in range(ENCODING_STEPS):
        assert [update.id for update in engine.step()] == [1]


def test_cancelling_drops_a_half_encoded_image():
    engine = make_engine()
    engine.add(showing(b"a"))
    engine.step()
    assert engine.runner.images
    engine.cancel(0)
    assert not engine.runner.images


def test_an_image_that_breaks_the_model_fails_alone():
    engine, sound = make_engine(), showing(b"a", number=1)
    updates = finish(engine, showing(b"broken"), sound)
    assert isinstance(updates[0][0].error, EngineError)
    assert tokens_of(updates[1]) == continuation(embedded(sound), 4)
    assert engine.runner.images.keys() == {b"a"}


def test_an_image_outside_its_prompt_is_refused():
    (update,) = finish(make_engine(), EngineRequest(0, (1,) * 50, 1, images=showing(b"a").images))[
        0
    ]
    assert isinstance(update.error, RequestError)


def test_the_key_tells_shapes_and_pixels_apart():
    black = np.zeros((3, 2, 4), np.float32)
    speck = black.copy()
    speck[2, 1, 3] = 1e-3
    assert len({Image.of(x) for x in (black, black.copy(), black.reshape(3, 4, 2), speck)}) == 3


def test_only_equal_salts_share_an_images_features():
    engine, counts = make_engine(), []
    for number, salt in enumerate([None, "x", "y", "x", "", None]):
        finish(engine, replace(showing(b"a", before=(number,)), cache_salt=salt))
        counts.append(engine.runner.opened.total())
    assert counts == [1, 2, 3, 3, 4, 4]
