"""Files as people save them."""

import bz2
import gzip
import lzma
import tarfile
from pathlib import Path

import pytest

from halfbyte.batch import source
from halfbyte.batch.formats import detect_format
from halfbyte.batch.source import FileInput
from halfbyte.batch.values import BatchError, Line

LINES = ["café ☕", "", "a\u2028b\x0cc\x85d\re", "last"]
CLEAN = "\n".join(LINES) + "\n"


def read(content, encoding=None):
    Path("in.txt").write_bytes(content)
    with Path("in.txt").open("rb") as file:
        opened = FileInput(file, "in.txt", encoding)
        return list(opened.lines()), opened.total, opened.digest


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        (CLEAN.encode(), None),
        (CLEAN[:-1].encode(), None),
        (CLEAN.replace("\n", "\r\n").encode(), None),
        (CLEAN.replace("\n", " \t\n").encode(), None),
        (CLEAN.encode("utf-8-sig"), None),
        (CLEAN.replace("last", "\ufefflast").encode(), None),
        (CLEAN.replace("\n", "\r\n").encode("utf-16"), None),
        (("\ufeff" + CLEAN).encode("utf-16-be"), None),
        (CLEAN.encode("utf-32"), None),
        (CLEAN.encode("utf-16-le"), "utf-16-le"),
        (CLEAN.encode("gb18030"), "gb18030"),
        (CLEAN.encode("utf-16"), "cp1252"),
    ],
)
def test_the_lines_are_the_same_however_they_are_saved(content, encoding):
    lines, total, digest = read(content, encoding)
    assert lines == [Line(number, text) for number, text in enumerate(LINES, 1)]
    assert (total, digest) == (4, read(CLEAN.encode())[2])


@pytest.mark.parametrize(
    ("content", "encoding", "message"),
    [
        ("a\ncafé\n".encode("cp1252"), None, "line 2.*ambiguous.*--encoding"),
        ("ab\n".encode("utf-16-le"), None, "ambiguous.*--encoding.*utf-16-le"),
        ("你好\n".encode("utf-16-be"), None, "ambiguous.*--encoding"),
        ("ab\n".encode("utf-16-le"), "utf-16", "byte order mark.*--encoding"),
        (gzip.compress(b"a\n", mtime=0), None, "compressed with gzip.*zcat"),
        (gzip.compress(b"a\n", mtime=0), "cp1252", "compressed with gzip"),
        (bz2.compress(b"a\n"), None, "compressed with bzip2"),
        (lzma.compress(b"a\n"), None, "compressed with xz"),
        (tarfile.TarInfo("a").tobuf(), None, "tar archive"),
        (b"version https://git-lfs.github.com/spec/v1\n", None, "git lfs pull"),
        (b"one\rtwo\r", None, "no line feed"),
    ],
)
def test_a_file_that_is_ambiguous_or_no_text_is_refused(content, encoding, message):
    with pytest.raises(BatchError, match=message):
        read(content, encoding)


def test_in_a_known_encoding_only_the_damaged_line_is_bad():
    lines, _, _ = read(b"a\nb\xff\nc\n", "utf-8")
    assert lines == [Line(1, "a"), Line(2, "", "The line is not valid utf-8."), Line(3, "c")]


def test_an_endless_line_is_not_held(monkeypatch):
    monkeypatch.setattr(source, "LONGEST_LINE", 10)
    lines, _, _ = read(b"a\n" + b"x" * 35 + b"\nc")
    assert [(line.text, bool(line.fault)) for line in lines] == [("a", 0), ("", 1), ("c", 0)]


def test_no_line_comes_from_a_file_that_changed_after_it_was_checked():
    Path("in.txt").write_text("a\nb\n")
    with Path("in.txt").open("rb") as file:
        opened = FileInput(file, "in.txt", None)
        Path("in.txt").write_text("other\nb\n")
        with pytest.raises(BatchError, match="changed while"):
            next(opened.lines())


@pytest.mark.parametrize(
    ("name", "opening", "expected"),
    [
        ("a.txt", ["Hello", '{"prompt": "a"}'], "text"),
        ("a.txt", ['{"name": "x"} is JSON'], "text"),
        ("-", ['{"prompt": "broken'], "jsonl"),
        ("a.txt", ["{oops", '{"messages": []}'], "jsonl"),
        ("A.JSONL", ["oops"], "jsonl"),
        ("a.jsonl", ['{"custom_id": "1", "prompt": "a"}'], "jsonl"),
        ("a.jsonl", ["oops", '{"custom_id": "1", "body": {}}'], "openai"),
        ("a.txt", [], "text"),
    ],
)
def test_the_format_follows_from_name_and_contents(name, opening, expected):
    assert detect_format(name, opening, by_content=True) == expected


def test_a_json_document_is_refused():
    with pytest.raises(BatchError, match="JSON Lines"):
        detect_format("a.json", ["[", '{"prompt": "a"},'], by_content=True)


def test_a_windows_file_under_an_accented_name_gives_the_same_answers(batch, tiny_checkpoint):
    options = tiny_checkpoint, "--max-tokens", 5
    saved = CLEAN.replace("\n", "\r\n").removesuffix("\r\n").encode("utf-16")
    ran = batch(saved, *options, src="entrée é.txt", output="réponses.txt")
    assert ran.output == batch(CLEAN, *options).output
    assert len(ran.lines) == 4
