import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from halfbyte.text.detokenizer import Detokenizer
from halfbyte.text.stops import StopStrings
from tests.support.text import MISTRAL_V1, MISTRAL_V3, TEKKEN, codec_of

TEXT = "A 🦙 and 👨‍👩‍👧 met 鬱 at Cửa Việt."


@pytest.mark.parametrize("path", [MISTRAL_V1, TEKKEN], ids=["sentencepiece", "tekken"])
def test_output_cut_anywhere_continues_its_prompt_with_whole_characters(path):
    tokenizer = codec_of(path).tokenizer
    ids = tokenizer.encode(TEXT)
    assert any("\ufffd" in tokenizer.token_text(token) for token in ids)
    for cut in range(1, len(ids)):
        first, second = Detokenizer(tokenizer), Detokenizer(tokenizer, ids[:cut])
        start = "".join(map(first.push, ids[:cut]))
        assert TEXT.startswith(start)
        assert start + "".join(map(second.push, ids[cut:])) == TEXT


def test_only_the_start_of_a_text_loses_its_space():
    tokenizer = codec_of(MISTRAL_V1).tokenizer
    _, hello, world = tokenizer.encode("Hello world")
    assert Detokenizer(tokenizer).push(world) == "world"
    assert Detokenizer(tokenizer, [1]).push(world) == "world"
    assert Detokenizer(tokenizer, [1, hello]).push(world) == " world"


def test_special_tokens_are_shown_only_on_request():
    tokenizer = codec_of(MISTRAL_V3).tokenizer
    token = tokenizer.added["[TOOL_CALLS]"]
    assert Detokenizer(tokenizer).push(token) == ""
    assert Detokenizer(tokenizer, keep={token}).push(token) == "[TOOL_CALLS]"
    assert Detokenizer(tokenizer, skip_special_tokens=False).push(token) == "[TOOL_CALLS]"


def test_a_byte_that_can_be_no_character_does_not_swallow_what_follows():
    tokenizer = codec_of(MISTRAL_V1).tokenizer
    detokenizer = Detokenizer(tokenizer)
    ids = [3 + 0xF0, *tokenizer.encode_fragment("ok")]
    assert "".join(map(detokenizer.push, ids)) == "\ufffdok"


def test_a_near_miss_is_held_and_then_released():
    stops = StopStrings(["END"])
    assert [stops.push(piece) for piece in ["the E", "N", "T E"]] == ["the ", "", "ENT "]
    assert (stops.flush(), stops.matched) == ("E", None)


def test_a_stop_string_may_span_pieces_and_end_inside_one():
    stops = StopStrings(["END"])
    assert [stops.push(piece) for piece in ["a E", "NDing", "more"]] == ["a ", "", ""]
    assert (stops.flush(), stops.matched) == ("", "END")


@settings(derandomize=True, max_examples=150, database=None, deadline=None)
@given(
    pieces=st.lists(st.text("ab🦙", max_size=4), max_size=8),
    wanted=st.lists(st.text("ab🦙", min_size=1, max_size=4), max_size=3),
    include=st.booleans(),
)
def test_stopping_does_not_depend_on_how_text_is_cut(pieces, wanted, include):
    expected, matched = "".join(pieces), None
    for end in range(len(expected) + 1):
        if matched := max(filter(expected[:end].endswith, wanted), key=len, default=None):
            expected = expected[: end if include else end - len(matched)]
            break
    stops = StopStrings(wanted, include=include)
    assert "".join(map(stops.push, pieces)) + stops.flush() == expected
    assert stops.matched == matched
