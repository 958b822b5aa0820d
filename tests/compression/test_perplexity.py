"""`halfbyte perplexity` agrees with transformers."""

import json

import numpy as np
import pytest

from halfbyte.errors import RequestError, SettingError
from tests.models.reference import log_softmax, logits_of, reference_model
from tests.support import corpus
from tests.support.embedders import write_embedder
from tests.support.text import CHATML, add_tokens, assistant, user
from tests.support.tiny import write_tiny

PROSE = corpus.REPOSITORY / "tests" / "data" / "prose.txt"
CHAT = [user("Hi"), assistant("Hello there."), user("And Rome?"), assistant("It is old.")]


def tokenizer_of(folder):
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))


def loss_of(model, ids, labels):
    import torch

    with torch.inference_mode():
        return model(torch.tensor([ids]), labels=torch.tensor([labels])).loss.item()


def write_lines(path, *records):
    path.write_text("".join(json.dumps(record) + "\n\n" for record in records), "utf-8-sig")
    return path


def test_a_text_is_scored_in_windows_and_compared(perplexity, tiny_checkpoint, tmp_path):
    other = write_tiny(tmp_path, seed=1)
    found = perplexity(tiny_checkpoint, PROSE, "--against", other, "--max-model-len", 500)

    bos, *ids = tokenizer_of(other)(PROSE.read_text()).input_ids
    windows = [[bos, *ids[start : start + 499]] for start in range(0, len(ids), 499)]
    ours, base = (
        log_softmax(np.vstack([logits_of(model, window)[:-1] for window in windows]))
        for model in map(reference_model, (tiny_checkpoint, other))
    )
    divergences = (np.exp(base) * (base - ours)).sum(axis=1)
    expected = {
        "tokens": len(ids),
        "perplexity": np.exp(-ours[np.arange(len(ids)), ids].mean()),
        "base_perplexity": np.exp(-base[np.arange(len(ids)), ids].mean()),
        "mean_kl": divergences.mean(),
        "p99_kl": np.percentile(divergences, 99),
        "same_top_token": (ours.argmax(axis=1) == base.argmax(axis=1)).mean(),
    }
    assert len(windows) > 2
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-4)


def test_only_the_assistants_turns_count(perplexity, tmp_path):
    add_tokens(folder := write_tiny(tmp_path / "m", vocab_size=514), "<|im_start|>", "<|im_end|>")
    answer = "{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}"
    marked = CHATML.replace(
        "{{ m.content }}<|im_end|>",
        f"{{% if m.role == 'assistant' %}}{answer}"
        "{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '' }}",
    )
    encoded = tokenizer_of(folder).apply_chat_template(
        CHAT, chat_template=marked, return_assistant_tokens_mask=True
    )
    ids, mask = [1, *encoded["input_ids"]], [0, *encoded["assistant_masks"]]
    labels = [token if counts else -100 for token, counts in zip(ids, mask, strict=True)]
    last_turn = [-100] * len(ids)
    start = max(place for place in range(len(ids)) if mask[place] > mask[place - 1])
    last_turn[start:] = labels[start:]

    model = reference_model(folder)
    for record, targets in (
        ({"messages": CHAT}, labels),
        ({"prompt": CHAT[:3], "completion": CHAT[3:]}, last_turn),
    ):
        file = write_lines(tmp_path / "chats", record, record, {"messages": CHAT[:1]})
        found = perplexity(folder, file, "--chat-template", CHATML)
        assert found["tokens"] == 2 * sum(target >= 0 for target in targets)
        assert np.log(found["perplexity"]) == pytest.approx(loss_of(model, ids, targets), rel=1e-5)


def test_a_turn_follows_its_own_prompt_where_the_template_rewrites_earlier_ones(
    perplexity, tiny_checkpoint, tmp_path
):
    flags = (
        "--chat-template",
        CHATML.replace("<|im_end|>", "{{ '!' if loop.last and m.role == 'assistant' }}</s>"),
    )
    apart = [{"prompt": CHAT[:count], "completion": [CHAT[count]]} for count in (1, 3)]
    whole = perplexity(tiny_checkpoint, write_lines(tmp_path / "a", {"messages": CHAT}), *flags)
    assert whole == perplexity(tiny_checkpoint, write_lines(tmp_path / "b", *apart), *flags)


@pytest.mark.parametrize(
    "template",
    [
        CHATML.replace(
            "{{ m.content }}", "{{ 'Be brief. ' if loop.last and m.role == 'user' }}{{ m.content }}"
        ),
        CHATML + "{{ '</s>' if not add_generation_prompt }}",
    ],
    ids=["the answer changes its question", "the text has an end too"],
)
def test_an_answer_is_scored_as_it_would_be_generated(perplexity, tmp_path, template):
    add_tokens(folder := write_tiny(tmp_path / "m", vocab_size=514), "<|im_start|>", "<|im_end|>")
    chat, tokenizer = [*CHAT[:2], *CHAT[:2]], tokenizer_of(folder)
    prompt = tokenizer.apply_chat_template(
        chat[:3], chat_template=template, add_generation_prompt=True, tokenize=False
    )
    before, ids = (tokenizer(prompt + text).input_ids for text in ("", "Hello there.<|im_end|>"))
    file = write_lines(tmp_path / "chats", {"prompt": chat[:3], "completion": chat[3:]})
    found = perplexity(folder, file, "--chat-template", template)
    assert found["tokens"] == len(ids) - len(before)
    loss = loss_of(reference_model(folder), ids, [-100] * len(before) + ids[len(before) :])
    assert np.log(found["perplexity"]) == pytest.approx(loss, rel=1e-5)


def test_a_model_with_no_head_has_no_perplexity(perplexity, tmp_path):
    with pytest.raises(RequestError, match="has no head"):
        perplexity(write_embedder(tmp_path), PROSE)


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"", "nothing to score"),
        (b"PAR1\xff\xfe", "not UTF-8"),
        (b'{"text": "a"}\n{"text": ', "line 2: Expected a JSON object"),
        (b'{"conversations": []}', 'line 1: Expected .* "messages"'),
        (b'{"messages": [{"role": "human", "content": "a"}]}', "line 1: .*unknown role"),
    ],
)
def test_a_bad_file_is_refused(perplexity, tiny_checkpoint, tmp_path, content, complaint):
    (tmp_path / "text").write_bytes(content)
    with pytest.raises(SettingError, match=complaint):
        perplexity(tiny_checkpoint, tmp_path / "text")


def test_vocabularies_may_differ_only_where_the_text_does_not_go(
    perplexity, tiny_checkpoint, tmp_path
):
    add_tokens(tuned := write_tiny(tmp_path / "tuned", vocab_size=513), "<|fact|>")
    (text := tmp_path / "text").write_text("A fact.")
    assert perplexity(tuned, text, "--against", tiny_checkpoint)["mean_kl"] > 0
    assert perplexity(tiny_checkpoint, text, "--against", tuned)["mean_kl"] > 0
    text.write_text("A <|fact|>.")
    with pytest.raises(SettingError, match="different vocabularies: token 512"):
        perplexity(tuned, text, "--against", tiny_checkpoint)
