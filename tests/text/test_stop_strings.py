"""Stop strings see special tokens that they spell, and leave markers in their place."""

import pytest

from halfbyte.text.chat.conversation import Conversation
from tests.support.scripts import written
from tests.support.text import CHATML, QWEN_TAGS, small_codec, user


@pytest.mark.parametrize(
    ("stop", "keeps", "text"),
    [
        ("<|next|>", False, "a"),
        ("<|next|>", True, "a<|next|>"),
        ("<|next|>c", False, "ab"),
        ("b<|next|>", False, "a"),
        ("<|next|>d", False, "abc"),
        ("next", False, "abc"),
        ("bc", False, "a"),
    ],
)
def test_a_stop_string_may_hold_a_special_token(stop, keeps, text):
    codec, script = small_codec(CHATML, ("<|next|>",), True), "a<|next|>b<|next|>c"
    output = written(codec, "Hi", script, request={"keep_stop_text": keeps}, stop=[stop])
    assert (output.text, output.end.matched) == (text, None if text == "abc" else stop)


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize(
    ("stop", "content"), [("5!", "7"), (">!", "7"), ("</think>", ""), ("7", "")]
)
def test_text_that_is_held_back_stays_on_its_side_of_a_marker(special, stop, content):
    codec, chat = small_codec(CHATML, QWEN_TAGS, special), Conversation([user("Hi")])
    output = written(codec, chat, "<think>maybe 5</think>7", stop=[stop])
    assert (output.reasoning, output.content) == ("maybe 5", content)
