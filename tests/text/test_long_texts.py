"""A long text is encoded in slices, and gets the ids that the library gives all of it."""

import random

import pytest
import tokenizers
from sentencepiece import SentencePieceProcessor

from halfbyte.text.tokenizers import slices
from tests.support.corpus import case
from tests.support.text import HARD_TEXTS, MISTRAL_V1, smollm_folder

MIXED = "".join(random.Random(0).choices([*HARD_TEXTS, "</s>", "<|im_end|>", " " * 90], k=500))
TEXTS = [MIXED, *("x" + unit * (9000 // len(unit)) for unit in ("a", " ", "7", "\n", "東", "ab "))]


def library(kind):
    if kind == "SentencePiece":
        return SentencePieceProcessor(str(MISTRAL_V1)).encode
    folder = smollm_folder() if kind == "byte-level" else case("base-bf16").folder
    pipeline = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    return lambda text: pipeline.encode(text, add_special_tokens=False).ids


@pytest.mark.parametrize("kind", ["SentencePiece", "byte-level", "unsplit"])
def test_slices_give_the_whole_text_s_ids(monkeypatch, kind):
    monkeypatch.setattr(slices, "_SLICE_CHARACTERS", 2001)
    monkeypatch.setattr(slices, "_OVERLAP_CHARACTERS", 500)
    encode, lengths = library(kind), []
    for text in TEXTS:
        found = slices.in_slices(lambda part: lengths.append(len(part)) or encode(part), text)
        assert found == encode(text)
    assert max(lengths) == 2001


def test_a_stretch_with_no_seam_is_encoded_in_one_piece(monkeypatch):
    monkeypatch.setattr(slices, "_SLICE_CHARACTERS", 1000)
    monkeypatch.setattr(slices, "_OVERLAP_CHARACTERS", 100)
    text = "ab cde " * 500 + "w" * 5000 + " ab cde" * 900

    def word_lengths(part):
        return [len(word) for word in part.split()]

    assert slices.in_slices(word_lengths, text) == word_lengths(text)
