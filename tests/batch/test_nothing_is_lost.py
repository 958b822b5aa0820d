"""Earlier answers give way only to a run that succeeded in full, and no input is written to."""

import json
import os
from pathlib import Path

import pytest
from PIL import Image

from halfbyte.batch.values import BatchError
from tests.support.tiny import write_tiny

SHORT = "--max-tokens", 2


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize("source", ["", "\n \n", "\ufeff"])
def test_a_source_without_a_prompt_does_not_empty_the_output(batch, tiny_checkpoint, source):
    Path("out.txt").write_text("earlier")
    with pytest.raises(BatchError, match=r"holds no prompt, so the earlier out\.txt is left"):
        batch(source, tiny_checkpoint)
    assert contents() == {Path("in.txt"): source.encode(), Path("out.txt"): b"earlier"}


def test_a_run_with_a_failed_line_is_kept_beside_the_earlier_answers(batch, tiny_checkpoint):
    lines = [{"prompt": "a"}, {"prompt": 1}, {"prompt": "b"}]
    first = batch(lines, tiny_checkpoint, *SHORT)
    assert (first.status, len(first.records)) == (3, 3)

    Path("out.txt").write_text("earlier")
    Path("out.txt").chmod(0o600)
    for name in ("out.partial.txt", "out.partial-2.txt"):
        ran = batch(None, tiny_checkpoint, *SHORT)
        assert (ran.status, ran.output, Path(name).read_text()) == (3, "earlier", first.output)
        assert f"answers are in {Path(name).resolve()}" in ran.log
        assert Path(name).stat().st_mode & 0o777 == 0o600
    assert len(batch(lines[::2], tiny_checkpoint, *SHORT).records) == 2


@pytest.mark.parametrize("flag", ["--output", "--log-file"])
def test_no_input_is_written_to(batch, flag):
    model = write_tiny("model")
    (model / "generation_config.json").write_text("{}")
    index = {"weight_map": {"lm_head.weight": "model.safetensors"}}
    (model / "model.safetensors.index.json").write_text(json.dumps(index))
    Path("in.txt").write_text("a\n")
    Path("chat.jinja").write_text("{{ messages[0].content }}")
    os.link("chat.jinja", "linked")
    for name in ("first.yaml", "second.yaml"):
        Path(name).write_text("max_length: 2")
    options = "--chat-template", "chat.jinja", "--config", "first.yaml", "--config", "second.yaml"
    options += "--draft", write_tiny("draft")
    before = contents()
    for path in before:
        written = {"output": str(path)} if flag == "--output" else {}
        log = (flag, path) if flag == "--log-file" else ()
        with pytest.raises(BatchError, match=r"same file|also read|is not text"):
            batch(None, model, *options, *log, **written)
    assert contents() == before


def test_a_tokenizer_that_is_replaced_for_the_run_is_not_the_output(batch, tiny_checkpoint):
    own = write_tiny("model") / "tokenizer.json"
    with pytest.raises(BatchError, match="same file"):
        batch(["a"], "model", "--tokenizer", tiny_checkpoint, output=str(own))


def test_an_image_that_a_line_names_is_not_the_output(batch, tiny_checkpoint):
    Image.new("RGB", (8, 8)).save("cat.png")
    line = {"prompt": "a", "images": ["cat.png"]}
    with pytest.raises(BatchError, match=r"cat\.png is not text"):
        batch(
            [line], tiny_checkpoint, "--chat", "--allowed-local-media-path", ".", output="cat.png"
        )


@pytest.mark.parametrize("log", ["out.txt", "out.txt.halfbyte-resume"])
def test_the_log_is_none_of_the_files_that_are_written(batch, tiny_checkpoint, log):
    with pytest.raises(BatchError, match="log_file"):
        batch(["a"], tiny_checkpoint, "--log-file", log)
