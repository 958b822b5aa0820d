"""Text and JSON Lines, against `LLM`."""

import base64
import io
import json
from pathlib import Path

import pytest

from halfbyte import LLM, Sampling
from halfbyte.errors import HalfbyteError
from tests.support import corpus

QUESTION = "What is the capital of France?"
ANSWER = "The capital of France is Paris."


def test_lines_are_answered_as_generate_answers_them(batch, trained_checkpoint):
    prompts = ["The old lighthouse", "away from the reef.\nOne", "turned away from the reef."]
    with LLM(trained_checkpoint, threads=1) as llm:
        texts = [each.text for each in llm.generate(prompts, Sampling(max_tokens=12))]
    assert "\n" in texts[2]
    lines = [text.replace("\n", "｟newline｠") for text in (*prompts, *texts)]
    ran = batch([lines[0], " ", *lines[1:3]], trained_checkpoint, "--max-tokens", 12)
    assert (ran.status, ran.lines, ran.stdout) == (0, [lines[3], "", *lines[4:]], "")
    assert sorted(path.name for path in Path().iterdir()) == ["in.txt", "out.txt"]


def test_chat_applies_the_template_and_the_system_message(batch, trained_checkpoint):
    assert batch([QUESTION], trained_checkpoint, "--chat").lines == [ANSWER]
    assert batch([QUESTION], trained_checkpoint, "--chat", "--stop", " is").lines == [ANSWER[:21]]
    messages = [{"role": "system", "content": "Bees"}, {"role": "user", "content": "Hi"}]
    with LLM(trained_checkpoint, threads=1) as llm:
        expected = llm.chat(messages, Sampling(max_tokens=8)).text
    options = "--chat", "--system", "Bees", "--max-tokens", 8
    ran = batch([{"prompt": "Hi"}, {"messages": messages}], trained_checkpoint, *options)
    assert [record["generated_text"] for record in ran.records] == [expected] * 2


def test_a_seed_repeats_and_equal_lines_still_differ(batch, tiny_checkpoint):
    def lines(seed):
        return batch(["a"] * 3, tiny_checkpoint, "--seed", seed, "--max-tokens", 8).lines

    with LLM(tiny_checkpoint, threads=1) as llm:
        [first] = llm.generate("a", Sampling(seed=1, max_tokens=8))
    assert lines(1) == lines(1)
    assert lines(1)[0] == first.text.replace("\n", "｟newline｠")
    assert len({*lines(1), *lines(2)}) == 6


def test_other_fields_come_through_untouched(batch, trained_checkpoint):
    message = json.dumps([{"role": "user", "content": QUESTION}])
    own = f'{{"id": 1.000000000000000000001, "é": "\u2028\\ud800", "messages": {message}'
    ran = batch([own + "}", "", {"prompt": [1, 5]}], trained_checkpoint, "--max-tokens", 30)
    added = f', "generated_text": "{ANSWER}", "finish_reason": "stop"}}'
    assert ran.lines[:2] == [own.replace("\u2028", "\\u2028") + added, ""]
    assert ran.records[1].keys() == {"prompt", "generated_text", "finish_reason"}


def test_a_field_that_the_answer_needs_is_kept_under_another_name(batch, tiny_checkpoint):
    line = {"prompt": "a", "generated_text": 1, "input_generated_text": 2, "error": 3, "score": 4}
    [record] = batch([line], tiny_checkpoint, "--max-tokens", 2).records
    assert [record[f"input_{name}"] for name in ("input_generated_text", "generated_text")] == [
        1,
        2,
    ]
    assert (record["input_error"], record["score"], "error" in record) == (3, 4, False)
    assert isinstance(record["generated_text"], str)


def test_alternatives_are_ranked_by_score(batch, tiny_checkpoint):
    options = "--n-best", 3, "--with-score", "--max-tokens", 4
    [record] = batch([{"prompt": "a"}], tiny_checkpoint, *options).records
    scores = [each["score"] for each in (record, *record["alternatives"])]
    assert len(scores) == 3
    assert scores[0] > scores[1] > scores[2]


BAD = [
    ('{"prompt": "cut', "Not valid JSON"),
    ("[1]", "JSON object"),
    ("{}", "either"),
    ('{"prompt": "a", "messages": []}', "either"),
    ('{"prompt": 5}', "must be a string"),
    ('{"prompt": ["a"]}', "whole number"),
    ('{"prompt": [99999]}', "embedding rows"),
    ('{"prompt": "\\ud800"}', "surrogate"),
    ('{"messages": "a"}', "must be a list"),
    ('{"messages": [{"role": "king", "content": "a"}]}', "role"),
    ('{"prompt": ' + "[" * 100_000, "nested too deeply"),
    (json.dumps({"prompt": "word " * 3000}), "maximum context length"),
]


def test_bad_lines_keep_their_places_and_the_rest_go_on(batch, tiny_checkpoint):
    good, options = {"prompt": "a"}, (tiny_checkpoint, "--max-tokens", 3)
    ran = batch([*(line for line, _ in BAD), good], *options, src="in.jsonl")
    assert ran.status == 3
    assert f"{len(BAD)} of {len(BAD) + 1} lines failed" in ran.log
    for number, ((_, words), record) in enumerate(zip(BAD, ran.records, strict=False), 1):
        assert record["error"]["line"] == number
        assert words in record["error"]["message"]
        assert f"Line {number}: {record['error']['message']}" in ran.log
    assert ran.records[len(BAD) :] == batch([good], *options).records


def test_a_bad_line_of_text_leaves_as_many_lines_as_a_good_one(batch, tiny_checkpoint):
    options = "--n-best", 2, "--with-score", "--max-tokens", 3
    ran = batch(["word " * 3000, "", "a"], tiny_checkpoint, *options)
    assert (ran.status, [bool(line) for line in ran.lines]) == (3, [0, 0, 0, 0, 1, 1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--system", "a"], "add --chat"),
        (["--max-tokens", 2048], "no room for a prompt"),
        (["--beam-size", 200], "--max-num-seqs 200"),
    ],
)
def test_what_would_fail_every_line_fails_the_run(batch, tiny_checkpoint, arguments, message):
    with pytest.raises(HalfbyteError, match=message):
        batch(["a"], tiny_checkpoint, *arguments)
    assert [path.name for path in Path().iterdir()] == ["in.txt"]


def test_an_image_is_read_from_a_file_only_where_that_is_allowed(batch):
    from PIL import Image

    model, data = corpus.case("mistral3-vision-w4a16").path, io.BytesIO()
    Image.linear_gradient("L").resize((56, 28)).save(data, "PNG")
    Path("a.png").write_bytes(data.getvalue())

    def asking(url):
        part = {"type": "image_url", "image_url": {"url": url}}
        return {"messages": [{"role": "user", "content": [part]}]}

    inline = f"data:image/png;base64,{base64.b64encode(data.getvalue()).decode()}"
    lines = [asking(inline), asking(Path("a.png").absolute().as_uri())]
    options = model, "--max-tokens", 4, "--with-score"
    assert ["error" in record for record in batch(lines, *options).records] == [False, True]
    first, second = batch(lines, *options, "--allowed-local-media-path", ".").records
    assert first["score"] == second["score"]


@pytest.mark.parametrize(("name", "first"), [("in.jsonl", "[1, 2]"), ("in", 'prompt": "a"}')])
def test_a_bad_first_line_does_not_change_the_format(batch, tiny_checkpoint, name, first):
    ran = batch([first, *[{"prompt": "a"}] * 2], tiny_checkpoint, "--max-tokens", 1, src=name)
    assert ["error" in record for record in ran.records] == [True, False, False]


@pytest.mark.parametrize("indent", [None, 2])
def test_one_json_document_is_refused(batch, tiny_checkpoint, indent):
    with pytest.raises(HalfbyteError, match="one JSON document"):
        batch(json.dumps([{"prompt": "a"}] * 2, indent=indent), tiny_checkpoint, src="in.json")


def test_json_is_read_as_text_only_on_request(batch, tiny_checkpoint):
    ran = batch(["a", "b", {"prompt": "c"}, {"prompt": "d"}], tiny_checkpoint, "--max-tokens", 1)
    assert (ran.status, ran.log.count("looks like JSON")) == (3, 2)
    assert batch(None, tiny_checkpoint, "--max-tokens", 1, "--format", "text").status == 0


@pytest.mark.parametrize("format", ["jsonl", "openai"])
def test_a_deeply_nested_line_fails_alone_at_any_depth(batch, tiny_checkpoint, format):
    good = {"prompt": "a", "custom_id": "a", "url": "/v1/completions", "body": {"prompt": "a"}}
    depths = [201, *range(850, 1010), 100_000]
    lines = [f'{{"error": 0, "custom_id": {"[" * n + "]" * n}, "prompt": "a"}}' for n in depths]
    ran = batch([*lines, good], tiny_checkpoint, "--max-tokens", 1, "--format", format)
    assert ran.status == 3
    assert [bool(record.get("error")) for record in ran.records] == [True] * len(depths) + [False]
