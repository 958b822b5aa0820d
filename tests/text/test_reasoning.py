"""A chat's thought is told from its answer, from the markers that the model's files show."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

from halfbyte.errors import RequestError, SettingError
from halfbyte.text.chat.conversation import Conversation
from halfbyte.text.reasoning import Markers, Section, Start, Thinking, ThoughtParser
from halfbyte.text.stops import Piece
from tests.support.scripts import ForbiddenError, calls_of, written
from tests.support.text import (
    CHATML,
    QWEN_TAGS,
    WEATHER,
    assistant,
    chat_ids,
    chat_text,
    codec_of,
    edit_json,
    real_template,
    small_codec,
    system,
    user,
    write_tekken,
)

ASK = Conversation([user("Hi")])
QWEN3, QWEN3_5 = real_template("Qwen3-0.6B"), real_template("Qwen3.5-4B")
OPENING = CHATML.replace("assistant\n", "assistant\n<think>\n")
CALL = '{"name": "get_weather", "arguments": {"city": "Paris"}}'
CALLED = [("get_weather", '{"city": "Paris"}')]
NUMBER = {"type": "integer"}


@pytest.fixture(params=["added", "special", "letters"])
def make(request):
    """Makes a codec in which a thought's markers are each kind of token, or none."""
    tags = QWEN_TAGS[2:] if request.param == "letters" else QWEN_TAGS
    return lambda template, **options: small_codec(
        template, tags, request.param == "special", **options
    )


@pytest.fixture(scope="module")
def magistral(tmp_path_factory):
    return codec_of(write_tekken(tmp_path_factory.mktemp("v13"), 13))


def parts(output):
    return output.reasoning, output.content


def test_special_markers_separate_a_thought_although_they_are_never_shown(magistral):
    output = written(magistral, ASK, "[THINK]maybe 5[/THINK]7")
    assert (*parts(output), output.text) == ("maybe 5", "7", "maybe 57")
    assert parts(written(magistral, ASK, "So, [THINK]maybe 5[/THINK]7")) == ("maybe 5", "So, 7")


@pytest.mark.parametrize(
    ("template", "script", "reasoning", "content"),
    [
        (QWEN3, "<think>\nmaybe\n\n5\n</think>\n\n7\n", "maybe\n\n5", "7\n"),
        (QWEN3, "\n<think>a < b</think> 7", "a < b", "7"),
        (QWEN3, "<think>\n\n</think>\n\n    x = 1", None, "    x = 1"),
        (QWEN3, "<think>\nnever done", "never done", ""),
        (QWEN3, "<thin air", None, "<thin air"),
        (QWEN3_5, "maybe 5\n</think>\n\n7", "maybe 5", "7"),
        (OPENING, "<think>\nopened twice</think>7", "opened twice", "7"),
    ],
    ids=range(7),
)
def test_a_thought_is_found_with_no_flag(make, template, script, reasoning, content):
    output = written(make(template), ASK, script, skip_special_tokens=False)
    assert (*parts(output), output.text) == (reasoning, content, script)


def test_a_marker_that_is_quoted_changes_nothing():
    codec = small_codec(QWEN3, QWEN_TAGS)
    assert parts(written(codec, ASK, "Use <think>a</think>")) == (None, "Use <think>a</think>")
    assert parts(written(codec, ASK, "<think>«</think>»?</think>7")) == ("</think>?", "7")


def test_a_marker_in_a_message_opens_no_thought(make):
    for messages in ([user("What is <think>")], [system("Start with <think>"), user("Hi")]):
        assert parts(written(make(QWEN3), Conversation(messages), "7")) == (None, "7")
    hinting = CHATML.replace("<|im_end|>", " Use <think> if need be.</s>")
    assert parts(written(make(hinting), ASK, "7")) == (None, "7")


def test_mistrals_system_prompt_shows_a_thought_in_its_real_markers(magistral):
    thought = {"type": "thinking", "thinking": "b", "closed": True}
    content = [{"type": "text", "text": "a"}, thought, {"type": "text", "text": "c"}]
    for prompt in (content, "a[THINK]b[/THINK]c"):
        ids = chat_ids(magistral, [system(prompt), user("Hi")])
        assert ids == magistral.tokenizer.encode(
            "[SYSTEM_PROMPT]a[THINK]b[/THINK]c[/SYSTEM_PROMPT][INST]Hi[/INST]"
        )


def test_a_thought_that_the_caller_began_goes_on(make):
    chat = Conversation([user("Hi"), assistant("<think>\nLet me")], continue_final_message=True)
    assert parts(written(make(QWEN3), chat, " see</think>7")) == (" see", "7")


@settings(derandomize=True, max_examples=80, database=None, deadline=None)
@given(st.sampled_from(Start), st.lists(st.sampled_from(["<t>", "</t>", "</", "t>", *"< \na"])))
def test_sections_do_not_depend_on_how_text_is_cut(start, texts):
    def read(pieces):
        parser = ThoughtParser(Thinking(Markers("<t>", "</t>"), {}, start))
        found = [part for text in pieces for part in parser.push(Piece(text))]
        return [(section, letter) for section, p in [*found, *parser.flush()] for letter in p.text]

    whole = "".join(texts)
    assert read(texts) == read([whole]) == read(whole)
    assert "".join(letter for _, letter in read(texts)) == whole
    assert "</t>" not in "".join(c for section, c in read(texts) if section is Section.THOUGHT)


def test_a_call_counts_only_after_the_thought(make):
    codec, chat = make(QWEN3), Conversation([user("Hi")], [WEATHER])
    drafted = written(codec, chat, f"<think><tool_call>{CALL}</tool_call> No.</think>Sunny")
    assert (drafted.content, drafted.calls) == ("Sunny", [])
    made = written(codec, chat, f"<think>\nHm\n</think>\n\n<tool_call>\n{CALL}\n</tool_call>")
    assert (*parts(made), calls_of(made)) == ("Hm", "", CALLED)


def test_a_bare_call_may_follow_a_thought():
    codec = small_codec(CHATML, QWEN_TAGS[:2])
    output = written(codec, Conversation([user("Hi")], [WEATHER]), f"<think>Hm</think>\n\n{CALL}")
    assert (*parts(output), calls_of(output)) == ("Hm", "", CALLED)


def test_a_schema_applies_after_the_thought(make):
    codec, opened = make(QWEN3), make(QWEN3_5)
    assert parts(written(codec, ASK, "<think>a</think>\n\n7", json_schema=NUMBER)) == ("a", "7")
    assert parts(written(codec, ASK, "7", json_schema=NUMBER)) == (None, "7")
    assert parts(written(opened, ASK, "a</think>7", json_schema=NUMBER)) == ("a", "7")
    for model, script in ((codec, "<think>a</think>b"), (codec, "<think>a"), (opened, "7")):
        with pytest.raises(ForbiddenError):
            written(model, ASK, script, json_schema=NUMBER)


def test_a_forced_call_comes_after_the_thought(magistral):
    chat = Conversation([user("Hi")], [WEATHER], "required")
    script = '[THINK]Hm[/THINK][TOOL_CALLS]get_weather[ARGS]{"city": "Paris"}'
    output = written(magistral, chat, script)
    assert (*parts(output), calls_of(output)) == ("Hm", "", CALLED)
    with pytest.raises(ForbiddenError):
        written(magistral, chat, "[THINK]Hm[/THINK]Sunny")


def test_a_grammar_that_spells_the_thought_is_for_the_whole_output():
    codec, regex = small_codec(QWEN3, QWEN_TAGS), r"<think>[ab]<\/think>7"
    assert parts(written(codec, ASK, "<think>a</think>7", regex=regex)) == ("a", "7")
    with pytest.raises(ForbiddenError):
        written(codec, ASK, "<think>c</think><think>a</think>7", regex=regex)


def test_plain_prompts_and_the_parser_none_give_the_whole_text():
    script = "<think>a</think>7"
    assert parts(written(small_codec(QWEN3, QWEN_TAGS), "Hi", script)) == (None, script)
    unparsed = small_codec(QWEN3, QWEN_TAGS, reasoning_parser="none")
    assert parts(written(unparsed, ASK, script)) == (None, script)


def test_a_named_parser_supplies_markers_that_the_files_lack():
    script = "<think>a</think>7"
    assert parts(written(small_codec(CHATML), ASK, script)) == (None, script)
    assert parts(written(small_codec(CHATML, reasoning_parser="qwen3"), ASK, script)) == ("a", "7")
    with pytest.raises(SettingError, match=r"'qwen9' is not one of none, .*qwen3"):
        small_codec(CHATML, reasoning_parser="qwen9")


@pytest.mark.parametrize("template", [QWEN3, QWEN3_5, real_template("SmolLM3-3B")], ids=range(3))
def test_an_effort_sets_the_templates_own_switch(template):
    codec = small_codec(template, QWEN_TAGS)
    for effort, thinks in (("none", False), ("low", True)):
        expected = chat_ids(codec, ASK.messages, template_kwargs={"enable_thinking": thinks})
        assert chat_ids(codec, ASK.messages, reasoning_effort=effort) == expected


def test_the_effort_none_holds_where_there_is_no_switch(make, magistral):
    chat = Conversation(ASK.messages, reasoning_effort="none")
    for template in (OPENING, CHATML + "{# </think> #}"):
        prompt = chat_text(make(template), chat.messages, reasoning_effort="none")
        assert "".join(prompt.split()).endswith("assistant<think></think>")
        assert parts(written(make(template), chat, "7", json_schema=NUMBER)) == (None, "7")
    with pytest.raises(ForbiddenError, match="banned"):
        written(magistral, chat, "[THINK]a[/THINK]7")


def test_an_effort_that_a_model_lacks_becomes_its_nearest(tmp_path):
    template = CHATML + (
        "{% if reasoning_effort | default('low') not in ['low', 'high'] %}"
        "{{ raise_exception('No') }}{% endif %}{{ reasoning_effort }}"
    )
    for asked, given_ in {"minimal": "low", "low": "low", "medium": "high", "max": "high"}.items():
        assert chat_text(small_codec(template), ASK.messages, reasoning_effort=asked).endswith(
            given_
        )
    with pytest.raises(RequestError, match="reasoning_effort must be one of"):
        chat_ids(small_codec(template), ASK.messages, reasoning_effort="lots")

    path = write_tekken(tmp_path, 15)
    levels = {"type": "enum", "accepts_none": True, "default": "none", "values": ["none", "high"]}
    edit_json(path, model_settings_builder={"reasoning_effort": levels})
    request = ChatCompletionRequest.from_openai(ASK.messages, reasoning_effort="high")
    expected = MistralTokenizer.from_file(path).encode_chat_completion(request).tokens
    assert chat_ids(codec_of(path), ASK.messages, reasoning_effort="medium") == expected


def test_default_variables_yield_to_a_requests_own():
    plain = small_codec(QWEN3, QWEN_TAGS)
    codec = small_codec(QWEN3, QWEN_TAGS, template_kwargs=(("enable_thinking", False),))
    assert chat_text(codec, ASK.messages).endswith("</think>\n\n")
    for asked in ({"template_kwargs": {"enable_thinking": True}}, {"reasoning_effort": "high"}):
        assert chat_ids(codec, ASK.messages, **asked) == chat_ids(plain, ASK.messages)
