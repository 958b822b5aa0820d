"""Granite, Phi and Mistral's later models chat from their own templates, with no flags."""

import json
from functools import cache

import pytest

from halfbyte.checkpoint.plan import TokenizerSource
from halfbyte.errors import RequestError
from halfbyte.text.chat.conversation import Conversation
from halfbyte.text.codec import read_codec
from tests.support.scripts import ForbiddenError, calls_of, written
from tests.support.text import (
    CLOCK,
    MISTRAL_V1,
    QWEN_TAGS,
    WEATHER,
    assistant,
    by_transformers,
    chat_ids,
    chat_text,
    codec_in,
    edit_json,
    real_template,
    sentence_piece_metadata,
    small_codec,
    system,
    tool_round,
    user,
    write_tekken,
)

ROLES = ("<|start_of_role|>", "<|end_of_role|>", "<|end_of_text|>")
PHI_ROLES = ("<|system|>", "<|user|>", "<|assistant|>", "<|end|>")
MODELS = {
    "granite-3.3-2B-Instruct": (*ROLES, "<|tool_call|>"),
    "granite-4.0": (*ROLES, *QWEN_TAGS),
    "Phi-3.5-mini-instruct": PHI_ROLES,
    "Phi-4-mini-instruct": (*PHI_ROLES, "<|tool|>", "<|/tool|>", "<|tool_call|>", "<|/tool_call|>"),
}
GRANITE_3, GRANITE_4, PHI_3, PHI_4_MINI = MODELS
ASK = [user("Hi")]
TALK = [system("Be brief."), user("Hi"), assistant("Hello"), user("Why?")]
DOCUMENTS = [{"doc_id": 1, "title": "A longer title", "text": "Owls hoot."}]
CALLS = [
    '{"name": "get_weather", "arguments": {"city": "Paris"}}',
    '{"name": "get_time", "arguments": {}}',
]
LISTED = f" [{', '.join(CALLS)}]"  # the small tokenizer puts a space after a token


def codec_for(name):
    return small_codec(real_template(name), MODELS[name], True)


def assert_same_ids(codec, text, messages, **options):
    assert chat_ids(codec, messages, **options) == codec.tokenizer.encode(text)


@pytest.mark.parametrize("name", MODELS)
def test_a_conversation_is_transformers_and_ends_with_its_turn(name):
    codec = codec_for(name)
    assert_same_ids(codec, by_transformers(real_template(name), TALK), TALK)
    end = "<|end|>" if "Phi" in name else "<|end_of_text|>"
    assert codec.chat.end_of_turn_id() == codec.tokenizer.added[end]


@pytest.mark.parametrize("name", [GRANITE_3, GRANITE_4])
def test_granite_is_shown_tools_and_documents(name):
    text = by_transformers(real_template(name), ASK, tools=[WEATHER], documents=DOCUMENTS)
    variables = {"documents": DOCUMENTS}
    assert_same_ids(codec_for(name), text, ASK, tools=[WEATHER], template_kwargs=variables)


@pytest.mark.parametrize(
    ("name", "documents"), [(PHI_3, DOCUMENTS), (GRANITE_3, [{"doc_id": 1, "body": "Owls hoot."}])]
)
def test_a_document_that_the_model_would_not_see_is_refused(name, documents):
    with pytest.raises(RequestError, match=r"leaves out documents\[0\]"):
        chat_ids(codec_for(name), ASK, template_kwargs={"documents": documents})


@pytest.mark.parametrize("messages", [ASK, TALK], ids=["no system", "system"])
def test_phi_4_mini_finds_its_tools_in_the_system_message(messages):
    *own, first = [system("You are a helpful assistant with some tools."), *messages[:-3]]
    listing = {"tools": json.dumps([WEATHER["function"]], ensure_ascii=False)}
    text = by_transformers(real_template(PHI_4_MINI), [first | listing, *messages[len(own) :]])
    assert_same_ids(codec_for(PHI_4_MINI), text, messages, tools=[WEATHER])


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize(
    ("name", "script"),
    [
        (GRANITE_3, f"<|tool_call|>{LISTED}"),
        (GRANITE_3, f"<tool_call>{LISTED}"),
        (GRANITE_4, "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in CALLS)),
        (PHI_4_MINI, f"<|tool_call|>{LISTED}<|/tool_call|>"),
    ],
    ids=[GRANITE_3, "granite-3.1", GRANITE_4, PHI_4_MINI],
)
def test_calls_are_read_and_shown_again_in_the_models_own_syntax(name, script, choice):
    codec, strict = codec_for(name), WEATHER | {"function": WEATHER["function"] | {"strict": True}}
    conversation = Conversation(ASK, [strict, CLOCK], choice)
    output = written(codec, conversation, script)
    assert calls_of(output) == [("get_weather", '{"city": "Paris"}'), ("get_time", "{}")]
    assert output.content == ""
    with pytest.raises(ForbiddenError):
        written(codec, conversation, script.replace("Paris", "Rome"))
    alone = script.replace(f", {CALLS[1]}", "").partition("\n<tool_call>")[0]
    alone = alone.replace("<tool_call> [", "<|tool_call|>[")
    shown = chat_text(codec, [*ASK, *tool_round("call_1")], tools=[WEATHER])
    assert alone.replace(" ", "") in shown.replace(" ", "")


@pytest.mark.parametrize(
    ("script", "reasoning", "content"),
    [
        ("<think>Hm.</think><response>7 < 8</response>", "Hm.", "7 < 8"),
        ("<think>Hm.</think>\n<response>\nCut sh", "Hm.", "Cut sh"),
        ("<think>Hm.</think>7", "Hm.", "7"),
        ("<response>XML</response>", None, "<response>XML</response>"),
    ],
)
def test_granite_3_3s_answer_comes_without_its_tags(script, reasoning, content):
    codec, conversation = codec_for(GRANITE_3), Conversation(ASK, reasoning_effort="high")
    text = by_transformers(real_template(GRANITE_3), ASK, thinking=True)
    assert_same_ids(codec, text, ASK, reasoning_effort="high")
    output = written(codec, conversation, script)
    assert (output.reasoning, output.content, output.text) == (reasoning, content, script)


def test_granite_3_2_marks_its_thought_with_sentences():
    template = real_template(GRANITE_3).replace(
        "between <think></think> and write your response between <response></response>",
        "after 'Here is my thought process:' and write your response after 'Here is my response:'",
    )
    script = "Here is my thought process:\nHm.\n\nHere is my response:\n7"
    output = written(small_codec(template, ROLES, True), Conversation(ASK), script)
    assert (output.reasoning, output.content) == ("Hm.", "7")


def test_phi_4_mini_reasonings_thought_is_found_though_nothing_names_its_markers():
    opening = "{{ '<|system|>Your name is Phi, an AI math expert developed by Microsoft.' }}"
    codec = small_codec(opening + real_template(PHI_4_MINI), PHI_ROLES, True)
    output = written(codec, Conversation(ASK), "<think>\nHm.\n</think>\n\n7")
    assert (output.reasoning, output.content) == ("Hm.", "7")


def gguf_codec(fields, template):
    metadata = {f"tokenizer.ggml.{key}": value for key, value in fields.items()}
    return read_codec(TokenizerSource({}, gguf=metadata | {"tokenizer.chat_template": template}))


def test_phi_3s_markers_swallow_white_space_in_a_gguf_file_too():
    from sentencepiece import SentencePieceProcessor

    fields, names = sentence_piece_metadata(MISTRAL_V1), [f"<|spare{n}|>" for n in range(11)]
    names[1], names[7], names[10] = "<|assistant|>", "<|end|>", "<|user|>"
    more = {"tokens": names, "scores": [-1000] * 11, "token_type": [3] * 11}
    fields |= {key: fields[key] + values for key, values in more.items()}
    codec = gguf_codec(fields | {"add_bos_token": False}, real_template(PHI_3))
    words = SentencePieceProcessor(str(MISTRAL_V1)).encode("Hi\nthere ")
    assert chat_ids(codec, [user("Hi\nthere ")]) == [32010, *words, 32007, 32001]
    assert 32007 in codec.stop_ids


def test_phi_4s_markers_swallow_it_on_both_sides():
    tokens = ["a", "Ġ", *(f"t{n}" for n in range(2, 100266)), "<|im_sep|>"]
    codec = gguf_codec({"model": "gpt2", "pre": "dbrx", "tokens": tokens, "merges": []}, "")
    assert codec.tokenizer.encode("a a <|im_sep|> a") == [0, 1, 0, 100266, 0]


@cache
def mistral_small_4_template():
    from mistral_common.integrations.chat_templates.chat_templates import generate_chat_template
    from mistral_common.tokens.tokenizers.base import TokenizerVersion

    return generate_chat_template(
        spm=False,
        tokenizer_version=TokenizerVersion.v15,
        image_support=True,
        audio_support=False,
        thinking_support=True,
        default_system_prompt=None,
        plain_thinking_support=False,
        use_special_token_variables=True,
        model_settings_fields=None,
        reasoning_effort_values=("none", "high"),
        reasoning_effort_default="none",
    )


@pytest.mark.parametrize(("asked", "stated"), [(None, None), ("low", "high"), ("none", "none")])
def test_mistral_small_4s_template_gives_mistral_commons_ids(tmp_path, asked, stated):
    from mistral_common.protocol.instruct.request import ChatCompletionRequest
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

    levels = {"type": "enum", "accepts_none": True, "default": "none", "values": ["none", "high"]}
    edit_json(
        path := write_tekken(tmp_path, 15), model_settings_builder={"reasoning_effort": levels}
    )
    (tmp_path / "chat_template.jinja").write_text(mistral_small_4_template())
    messages = [
        *TALK[:2],
        TALK[2] | {"reasoning_content": "Hm."},
        TALK[3],
        *tool_round("abcDEF123"),
    ]
    request = ChatCompletionRequest.from_openai(messages, [WEATHER], reasoning_effort=stated)
    expected = MistralTokenizer.from_file(path).encode_chat_completion(request).tokens
    codec = codec_in(tmp_path)
    assert chat_ids(codec, messages, tools=[WEATHER], reasoning_effort=asked) == expected

    conversation = Conversation(ASK, [WEATHER], reasoning_effort="high")
    output = written(codec, conversation, '[THINK]Hm.[/THINK][TOOL_CALLS]get_weather[ARGS]{"a": 1}')
    assert (output.reasoning, calls_of(output)) == ("Hm.", [("get_weather", '{"a": 1}')])


def test_a_template_that_would_dump_a_thoughts_part_as_json_is_not_given_one():
    codec = small_codec(
        "{% for m in messages %}{{ m.content if m.content is string else m.content | tojson }}"
        "{% endfor %}"
    )
    messages = [*ASK, assistant("Hello") | {"reasoning_content": "Hm."}, *ASK]
    assert chat_text(codec, messages).endswith("HiHelloHi")


def test_ministral_3_is_shown_its_earlier_thought(tmp_path):
    write_tekken(tmp_path, 13)
    template = real_template("Ministral-3-14B-Reasoning-2512")
    (tmp_path / "chat_template.jinja").write_text(template)
    parts = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Hello"}]
    text = by_transformers(template, [*ASK, assistant(parts), *ASK])
    for answer in (assistant(parts), assistant("Hello") | {"reasoning_content": "Hm."}):
        assert_same_ids(codec_in(tmp_path), text, [*ASK, answer, *ASK])
