import json
import pickle
from functools import cache

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from sentencepiece import SentencePieceProcessor

from halfbyte.checkpoint.plan import TokenizerSource
from halfbyte.errors import CheckpointError, RequestError
from halfbyte.text.codec import read_codec
from halfbyte.text.tokenizers.byte_pairs import SPLITTERS, build_pipeline
from tests.support.corpus import case
from tests.support.matrix import sampled
from tests.support.text import (
    HARD_TEXTS,
    MISTRAL_V1,
    MISTRAL_V3,
    TEKKEN,
    TEMPLATES,
    add_tokens,
    codec_in,
    codec_of,
    copy_tokenizer,
    edit_json,
    mistral_reference,
    sentence_piece_metadata,
    smollm_folder,
    write_tekken,
)


@cache
def smollm_metadata():
    document = json.loads((smollm_folder() / "tokenizer.json").read_bytes())
    vocabulary = document["model"]["vocab"]
    added = {entry["id"] for entry in document["added_tokens"]}
    return {
        "model": "gpt2",
        "pre": "smollm",
        "tokens": sorted(vocabulary, key=vocabulary.get),
        "merges": document["model"]["merges"],
        "token_type": [3 if token in added else 1 for token in range(len(vocabulary))],
    }


def from_gguf(fields, **changes):
    metadata = {f"tokenizer.ggml.{key}": value for key, value in (fields | changes).items()}
    return read_codec(TokenizerSource({}, gguf=metadata)).tokenizer


def from_opennmt(names, start="<s>", model=MISTRAL_V1):
    vocab = {"src": names, "tgt": names, "decoder_start_token": start}
    return read_codec(TokenizerSource({"tokenizer.model": model}, onmt_vocab=vocab)).tokenizer


def opennmt_names():
    names = sentence_piece_metadata(MISTRAL_V1)["tokens"]
    return ["<blank>" if name == "<0x00>" else name for name in names]


@cache
def with_reference(kind):
    """Our tokenizer, and the reference's `encode` without special tokens."""
    if kind == "tekken":
        tekken = mistral_reference(TEKKEN).instruct_tokenizer.tokenizer
        return codec_of(TEKKEN).tokenizer, lambda text: tekken.encode(text, False, False)
    if kind in ("sentencepiece", "gguf-sentencepiece", "opennmt"):
        ours = {
            "sentencepiece": lambda: codec_of(MISTRAL_V1).tokenizer,
            "gguf-sentencepiece": lambda: from_gguf(sentence_piece_metadata(MISTRAL_V1)),
            "opennmt": lambda: from_opennmt(opennmt_names()),
        }
        return ours[kind](), SentencePieceProcessor(str(MISTRAL_V1)).encode
    folder = case("base-bf16").folder if kind == "json-metaspace" else smollm_folder()
    pipeline = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    ours = from_gguf(smollm_metadata()) if kind == "gguf-bpe" else codec_in(folder).tokenizer
    return ours, lambda text: pipeline.encode(text, add_special_tokens=False).ids


KINDS = (
    *("json-metaspace", "json-byte-level", "sentencepiece", "tekken", "opennmt"),
    *("gguf-sentencepiece", "gguf-bpe"),  # these share a class with the others
)
every_kind = pytest.mark.parametrize("kind", KINDS)
READABLE_TEXTS = [text for text in HARD_TEXTS if "\0" not in text and not text.startswith(" ")]


@every_kind
def test_ids_equal_the_references_on_hard_text(kind):
    ours, reference = with_reference(kind)
    for text in HARD_TEXTS:
        assert ours.encode(text, add_special_tokens=False) == reference(text), text


@every_kind
@settings(derandomize=True, deadline=None, max_examples=30, database=None)
@given(text=st.text() | st.text(" \n\taB1'.é語"))
def test_ids_equal_the_references_on_any_text(kind, text):
    ours, reference = with_reference(kind)
    assert ours.encode(text, add_special_tokens=False) == reference(text)


@every_kind
def test_decoding_gives_the_text_back(kind):
    ours, _ = with_reference(kind)
    assert [ours.decode(ours.encode(text)) for text in READABLE_TEXTS] == READABLE_TEXTS


@pytest.mark.parametrize("kind", sampled(KINDS, KINDS[:5]))
def test_a_fragment_is_its_bytes_exactly_in_another_process_too(kind):
    ours = pickle.loads(pickle.dumps(with_reference(kind)[0]))
    for text in [*READABLE_TEXTS, " space first", "</s> <|im_end|> [INST]"]:
        ids = ours.encode_fragment(text)
        assert b"".join(map(ours.token_bytes, ids)) == text.encode()
        assert ours.special_ids.isdisjoint(ids)


@every_kind
def test_spans_are_byte_offsets_of_whole_characters(kind):
    ours, _ = with_reference(kind)
    text = "The é 🦙 end"
    spans = ours.spans(text)
    assert [span.id for span in spans] == ours.encode(text)
    ranges = sorted({(span.start, span.stop) for span in spans})
    shown = [text.encode()[start:stop].decode() for start, stop in ranges]
    assert set("".join(shown)) == set(text)
    assert (ranges[0][0], ranges[-1][1]) == (0, len(text.encode()))
    assert shown[-1] == ours.token_text(spans[-1].id)


@every_kind
@pytest.mark.parametrize("letter", ["a", " ", "語"])
def test_ten_thousand_of_one_letter(kind, letter):
    ours, reference = with_reference(kind)
    assert ours.encode(letter * 10_000, add_special_tokens=False) == reference(letter * 10_000)


def test_a_run_too_long_for_tekkens_matcher_is_still_encoded():
    ours = codec_of(TEKKEN).tokenizer
    text = " " * 1_100_000 + "x"
    assert ours.decode(ours.encode(text)) == text


@every_kind
def test_a_lone_surrogate_is_refused(kind):
    with pytest.raises(RequestError, match="U\\+D83D"):
        with_reference(kind)[0].encode("a\ud83d")


@pytest.mark.parametrize(
    "kind", ["json-metaspace", "sentencepiece", "tekken", "gguf-sentencepiece"]
)
@pytest.mark.parametrize("text", ["Hello", "<s>Hello"])
def test_a_prompt_has_exactly_one_bos(kind, text):
    ids = with_reference(kind)[0].encode(text)
    assert (ids[0], ids.count(1)) == (1, 1)


def test_a_model_without_bos_gets_none():
    assert with_reference("json-byte-level")[0].encode("") == []


def test_settings_saved_from_training_do_not_change_a_prompt(tmp_path, caplog):
    text = "The old lighthouse stood on a rock at the end of the bay."
    clean = codec_in(copy_tokenizer(tmp_path)).tokenizer.encode(text)
    pipeline = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    pipeline.enable_truncation(4)
    pipeline.enable_padding(length=64, direction="left")
    pipeline.model.dropout = 0.9
    pipeline.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    pipeline.save(str(tmp_path / "tokenizer.json"))
    edit_json(tmp_path / "tokenizer_config.json", add_eos_token=True, add_bos_token=None)
    assert codec_in(tmp_path).tokenizer.encode(text) == clean
    assert "truncation and padding and dropout" in caplog.text
    assert "ends every text with </s>" in caplog.text


@pytest.mark.parametrize("declared", ["LlamaTokenizerFast", "SomethingNew"])
def test_the_tokenizer_class_does_not_override_the_file(tmp_path, declared):
    copy_tokenizer(tmp_path, smollm_folder())
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class=declared)
    ours, text = codec_in(tmp_path).tokenizer, "two  words\nand a line"
    assert ours.encode(text) == with_reference("json-byte-level")[1](text)
    assert ours.decode(ours.encode(text)) == text


def test_a_vocabulary_with_merges_needs_a_known_class(tmp_path):
    copy_tokenizer(tmp_path, smollm_folder(), ["vocab.json", "merges.txt", "tokenizer_config.json"])
    text = "Two  words<|im_end|>\n🦙"
    assert codec_in(tmp_path).tokenizer.encode(text) == with_reference("json-byte-level")[1](text)
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class="SomethingNew")
    with pytest.raises(CheckpointError, match="SomethingNew"):
        codec_in(tmp_path)


def test_a_word_level_tokenizer_decodes_as_its_library_does(tmp_path):
    pipeline = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1, "?": 2}, "?"))
    pipeline.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    pipeline.save(str(tmp_path / "tokenizer.json"))
    assert codec_in(tmp_path).tokenizer.decode([1, 0, 1]) == pipeline.decode([1, 0, 1])


def test_tekken_wins_over_a_tokenizer_json_that_splits_differently(tmp_path):
    copy_tokenizer(tmp_path, smollm_folder(), ["tokenizer.json"])
    (tmp_path / "tekken.json").symlink_to(TEKKEN)
    ids = codec_in(tmp_path).tokenizer.encode("eBay NaOH", add_special_tokens=False)
    assert ids == with_reference("tekken")[1]("eBay NaOH")


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer.model"])
@pytest.mark.parametrize("token", [512, 515])
def test_an_added_token_past_the_last_row_fails_only_its_prompt(tmp_path, name, token):
    copy_tokenizer(tmp_path, only=[name])
    edit_json(tmp_path / "added_tokens.json", **{"<pad>": token})
    ours = codec_in(tmp_path).tokenizer
    ours.check_ids(ours.encode("The bay"), rows=512)
    with pytest.raises(RequestError, match=f"{token} .'<pad>'.* 512 embedding rows"):
        ours.check_ids(ours.encode("The <pad> bay"), rows=512)


def test_padding_rows_decode_to_nothing():
    ours = with_reference("json-metaspace")[0]
    assert ours.decode([*ours.encode("bay"), 512, 70_000]) == "bay"


@pytest.mark.parametrize("prompt", ["<s>[INST] Hi [/INST]", "<s> [INST] Hi [/INST]"])
@pytest.mark.parametrize("kind", ["sentencepiece", "gguf-sentencepiece"])
def test_sentencepiece_gives_one_space_after_a_control_token(kind, prompt):
    ours, reference = with_reference(kind)
    assert ours.encode(prompt) == [1, *reference("[INST] Hi [/INST]")]


def test_a_versioned_sentencepiece_file_is_chosen_before_tokenizer_json(tmp_path):
    copy_tokenizer(tmp_path, only=["tokenizer.json", "tokenizer.model"])
    (tmp_path / "tokenizer.model.v3").symlink_to(MISTRAL_V3)
    assert codec_in(tmp_path).tokenizer.description == (
        "SentencePiece, 32,768 tokens (tokenizer.model.v3)"
    )


def test_an_alias_of_a_gguf_splitter_is_that_splitter():
    fields = {
        "model": "gpt2",
        "tokens": ["1", "11", "111", "1111"],
        "merges": ["1 1", "11 1", "11 11"],
        "add_bos_token": False,
    }
    assert from_gguf(fields, pre="llama-bpe").encode("11111") == [2, 1]
    assert from_gguf(fields, pre="smaug-bpe").encode("11111") == [2, 1]
    assert from_gguf(fields, pre="qwen2").encode("11111") == [0] * 5
    with pytest.raises(CheckpointError, match="pre is 'brand-new'"):
        from_gguf(fields, pre="brand-new")


def test_llama_3_gets_its_bos_under_an_alias_too():
    fields = {"model": "gpt2", "tokens": ["1", "<|b|>"], "merges": [], "bos_token_id": 1}
    assert from_gguf(fields, pre="llama-bpe").encode("1") == [1, 0]
    assert from_gguf(fields, pre="smaug-bpe").encode("1") == [1, 0]


@pytest.mark.parametrize("token_type", [4, 5])
@pytest.mark.parametrize("model", ["llama", "gpt2"])
def test_a_gguf_files_names_for_padding_rows_are_no_tokens(model, token_type):
    fields = sentence_piece_metadata(case("base-bf16").folder / "tokenizer.model")
    fields = dict(fields if model == "llama" else smollm_metadata())
    size = len(fields["tokens"])
    spare = {"tokens": [f"[PAD{size}]", f"[PAD{size + 1}]"], "token_type": [token_type] * 2}
    spare |= {"scores": [-1000.0] * 2} if model == "llama" else {}
    ours = from_gguf(fields, **{key: fields[key] + more for key, more in spare.items()})
    assert ours.size == size
    assert ours.decode([size, size + 1]) == ""


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer.model"])
def test_a_character_that_training_padded_with_stays_text(tmp_path, name):
    clean = codec_in(copy_tokenizer(tmp_path, only=[name])).tokenizer.encode("The bay.The sea.")
    edit_json(tmp_path / "tokenizer_config.json", pad_token=".")
    ours = codec_in(tmp_path).tokenizer
    assert ours.encode("The bay.The sea.") == clean
    assert ours.decode(clean) == "The bay.The sea."

    # Once transformers has loaded and saved it, the files list it as a special token.
    listed = {str(clean[-1]): {"content": ".", "special": True}}
    edit_json(tmp_path / "tokenizer_config.json", added_tokens_decoder=listed)
    if name == "tokenizer.json":
        add_tokens(tmp_path, ".")
    assert codec_in(tmp_path).tokenizer.decode(clean) == "The bay.The sea."


@pytest.mark.parametrize("saved_again", [False, True])
@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer.model"])
def test_a_word_that_training_padded_with_stays_text(tmp_path, name, saved_again):
    text = "On the rock"
    clean = codec_in(copy_tokenizer(tmp_path, only=[name])).tokenizer.encode(text)
    fields = sentence_piece_metadata(case("base-bf16").folder / "tokenizer.model")
    token = fields["tokens"].index("▁the")
    listed = {str(token): {"content": "▁the", "special": True}} if saved_again else {}
    edit_json(tmp_path / "tokenizer_config.json", pad_token="▁the", added_tokens_decoder=listed)
    if saved_again and name == "tokenizer.json":
        add_tokens(tmp_path, "▁the")
    fields["token_type"][token] = 3
    for ours in (codec_in(tmp_path).tokenizer, from_gguf(fields, padding_token_id=token)):
        assert (ours.encode(text), ours.decode(clean)) == (clean, text)


@pytest.mark.parametrize("flag", ["normalized", "single_word"])
def test_an_end_token_is_found_straight_after_a_word(tmp_path, flag):
    path = copy_tokenizer(tmp_path) / "tokenizer.json"
    steps = [
        {"type": "Prepend", "prepend": "▁"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    ]
    edit_json(path, normalizer={"type": "Sequence", "normalizers": steps}, pre_tokenizer=None)
    text = "<s>The bay</s>The sea</s>"
    clean = tokenizers.Tokenizer.from_file(str(path)).encode(text, add_special_tokens=False).ids
    added = json.loads(path.read_bytes())["added_tokens"]
    edit_json(path, added_tokens=[entry | {flag: True} for entry in added])
    assert codec_in(tmp_path).tokenizer.encode(text) == clean
    assert clean.count(2) == 2


@pytest.mark.parametrize("score", [-1000.0, 0.0])
def test_a_gguf_file_with_one_score_for_all_merges_in_id_order(score):
    path = case("base-bf16").folder / "tokenizer.model"
    fields, text = sentence_piece_metadata(path), (TEMPLATES.parent / "prose.txt").read_text()
    ours = from_gguf(fields, scores=[score] * len(fields["tokens"]))
    assert ours.encode(text[:2000])[1:] == SentencePieceProcessor(str(path)).encode(text[:2000])


@pytest.mark.parametrize("token_type", [1, 4])
def test_gemmas_markers_are_special_whatever_a_gguf_file_calls_them(token_type):
    markers = ["<start_of_turn>", "<end_of_turn>", "<|channel>"]
    fields = {"model": "llama", "tokens": ["<unk>", "a", *markers], "add_space_prefix": False}
    fields["token_type"] = [2, 1, *[token_type] * 3]
    codec = read_codec(TokenizerSource({}, {f"tokenizer.ggml.{k}": v for k, v in fields.items()}))
    assert codec.tokenizer.encode("a".join(markers)) == [2, 1, 3, 1, 4]
    assert (codec.tokenizer.decode([2, 1, 3, 4]), codec.stop_ids) == ("a", {3})


def test_a_tokenizer_given_for_a_gguf_file_must_be_its_models():
    folder = case("base-bf16").folder
    fields = sentence_piece_metadata(folder / "tokenizer.model") | {"model": "brand-new"}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in fields.items()}
    own = TokenizerSource({"tokenizer.json": folder / "tokenizer.json"}, gguf=metadata)
    assert read_codec(own).tokenizer.encode("The bay") == codec_in(folder).tokenizer.encode(
        "The bay"
    )
    with pytest.raises(CheckpointError, match="another model's: token 259"):
        read_codec(TokenizerSource({"tokenizer.model": MISTRAL_V1}, gguf=metadata))
    fields["tokens"].append("<|im_end|>")
    fields["token_type"].append(3)
    metadata["tokenizer.ggml.eos_token_id"] = 512
    with pytest.raises(CheckpointError, match="another model's: token 512"):
        read_codec(own)


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("deepseek-llm", ["It", "'", "s", " é", " ", "12345", "語", "!?", "  "]),
        ("deepseek-v3", ["It", "'s", " é", " ", "123", "45", "語", "!?", "  "]),
        ("falcon", ["It", "'", "s", " é", " ", "123", "45", "語", "!?", "  "]),
        ("qwen35", ["It", "'s", " é", " ", *"12345", "語", "!?", "  "]),
    ],
)
def test_a_gguf_splitter_cuts_words_as_its_model_does(pre, words):
    splitter = build_pipeline({}, [], SPLITTERS[pre]).pre_tokenizer
    text = "".join(words)
    assert [text[start:stop] for _, (start, stop) in splitter.pre_tokenize_str(text)] == words


def test_every_splitter_compiles_and_loses_no_text():
    text = "".join(HARD_TEXTS)
    for name, splitter in SPLITTERS.items():
        words = build_pipeline({}, [], splitter).pre_tokenizer.pre_tokenize_str(text)
        assert "".join(text[start:stop] for _, (start, stop) in words) == text, name


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"model": "bert"}, "'bert'"),
        ({"scores": [0.0]}, "scores has 1 entries for 512"),
        ({"tokens": 7}, "not a valid tokenizer"),
        ({"bos_token_id": "one"}, "not a valid tokenizer"),
    ],
)
def test_damaged_gguf_metadata_is_refused(changes, complaint):
    fields = sentence_piece_metadata(case("base-bf16").folder / "tokenizer.model")
    with pytest.raises(CheckpointError, match=complaint):
        from_gguf(fields, **changes)


def test_opennmt_ids_follow_its_own_vocabulary():
    names = opennmt_names()
    forward, backward = from_opennmt(names), from_opennmt(names[::-1], start="")
    ids = backward.encode("two\nlines")
    assert ids == [len(names) - 1 - token for token in forward.encode("two\nlines")[1:]]
    assert backward.decode(ids) == "two\nlines"


def test_opennmt_with_another_models_sentencepiece_file_is_refused():
    names = ["<unk>", "<s>", "</s>", *(f"word{n}" for n in range(500))]
    with pytest.raises(CheckpointError, match="belongs to another model"):
        from_opennmt(names)


def test_a_folder_without_a_tokenizer_is_refused(tmp_path):
    with pytest.raises(CheckpointError, match="no tokenizer"):
        codec_in(tmp_path)


@pytest.mark.parametrize(
    "name", ["tokenizer.json", "tokenizer.model", "tekken.json", "tokenizer_config.json"]
)
@pytest.mark.parametrize("damage", ["pointer", "cut", "empty", "list", "object"])
def test_a_damaged_file_is_refused_by_name(tmp_path, name, damage):
    if name == "tekken.json":
        write_tekken(tmp_path, 11)
    else:
        copy_tokenizer(tmp_path, only=[name])
    whole = (tmp_path / name).read_bytes()
    content = {
        "pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 7\n",
        "cut": whole[: len(whole) // 2],
        "empty": b"",
        "list": b"[1]",
        "object": b'{"added_tokens_decoder": {"a": 1}}',
    }
    (tmp_path / name).write_bytes(content[damage])
    with pytest.raises(CheckpointError, match=name + (".*LFS" if damage == "pointer" else "")):
        codec_in(tmp_path)


def test_a_sentencepiece_file_cut_between_two_pieces_is_refused(tmp_path):
    whole = (case("base-bf16").folder / "tokenizer.model").read_bytes()
    end = 0
    for _ in range(100):
        end += 2 + whole[end + 1]
    (tmp_path / "tokenizer.model").write_bytes(whole[:end])
    with pytest.raises(CheckpointError, match=r"tokenizer\.model"):
        codec_in(tmp_path)


def test_files_saved_on_windows_are_read(tmp_path):
    clean = codec_in(copy_tokenizer(tmp_path)).tokenizer.encode("The bay")
    for path in tmp_path.iterdir():
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert codec_in(tmp_path).tokenizer.encode("The bay") == clean


def test_the_longest_added_token_wins(tmp_path):
    copy_tokenizer(tmp_path, only=["tokenizer.model"])
    edit_json(tmp_path / "added_tokens.json", **{"<a": 512, "<ab>": 513, "<ab>c": 514, "<ac": 515})
    ids = codec_in(tmp_path).tokenizer.encode("<ab>c<ab><ac<a", add_special_tokens=False)
    assert ids == [514, 513, 515, 512]
