"""`halfbyte inspect` says what loading would do, without doing it."""

import io
import json
import os
import re
import subprocess
import sys
from contextlib import redirect_stdout
from unittest.mock import patch

import pytest

from halfbyte import LLM, CheckpointError
from halfbyte.cli.inspect import inspect
from tests.support import corpus
from tests.support.hollow import write_hollow_gptq
from tests.support.hub import serve_hub
from tests.support.matrix import sampled_cases
from tests.support.tiny import write_tiny

MIB, GIB = 1 << 20, 1 << 30


def page(*arguments, columns=100):
    """-> (exit status, what was printed)."""
    with patch.dict(os.environ, COLUMNS=str(columns)), redirect_stdout(io.StringIO()) as printed:
        status = inspect([*map(str, arguments)])
    return status, printed.getvalue()


def report(*arguments):
    status, printed = page(*arguments, "--json")
    found = json.loads(printed)
    assert status == (0 if found["loads"] else 1)
    return found


def process(*arguments, **environment):
    command = [sys.executable, "-c", "from halfbyte.cli.main import main; main()", "inspect"]
    return subprocess.run(
        [*command, *map(str, arguments)],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=120,
    )


def edit_json(path, change):
    content = json.loads(path.read_text(encoding="utf-8"))
    change(content)
    path.write_text(json.dumps(content), encoding="utf-8")


def words(printed):
    return " ".join(printed.split())


@pytest.fixture(autouse=True)
def _with_steady_memory(set_free_memory):
    set_free_memory(4 << 30)


@pytest.fixture(scope="module")
def mistral_7b(tmp_path_factory):
    return write_hollow_gptq(tmp_path_factory.mktemp("7b"))


@pytest.mark.parametrize("case", sampled_cases(), ids=corpus.name_of)
def test_every_case_of_the_corpus_will_load(case):
    status, printed = page(case.path, *(["--adapter", case.adapter] if case.adapter else []))
    assert status == 0
    assert printed.splitlines()[-1].startswith("✓ This model will load")
    assert ("LoRA adapter" in printed) == bool(case.adapter)


def test_the_json_report_of_a_7b_model(mistral_7b, set_free_memory, spy_on_backend):
    loads = spy_on_backend("load_linear")
    set_free_memory(16 * GIB)
    found = report(mistral_7b)
    assert loads == []
    assert (found["version"], found["loads"], found["refusals"]) == (1, True, [])
    assert found["shard_counts"] == list(range(1, 33))
    assert found["architecture"] == {
        "name": "mistral",
        "parameters": 7_241_732_096 - 65 * 4096,  # Mistral-7B's, less its norms
        "layers": 32,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "vocab_size": 32000,
        "heads": 32,
        "kv_heads": 8,
        "head_dim": 128,
        "latent_dim": 0,
        "recurrent_layers": 0,
        "context": 32768,
        "sliding_windows": [4096] * 32,
        "rope_theta": 10000.0,
        "rope_scaling": None,
        "rope_factor": None,
        "tied_head": False,
        "has_vision": False,
    }
    assert {stored["name"]: stored["parts"] for stored in found["quantization"]["formats"]} == {
        "GPTQ 4-bit, groups of 128": dict.fromkeys(["q", "k", "v", "o", "gate", "up", "down"], 32),
        "float16": {"embedding": 1, "head": 1},
    }
    assert found["tokenizer"]["stop_tokens"] == ["</s>"]
    memory = found["memory"]
    assert memory["context"] == 32768
    assert memory["bytes_per_token"] == pytest.approx(32 * 8 * 128 * 2 * 2, rel=0.05)
    on_disk = (mistral_7b / "model.safetensors").stat().st_size
    assert memory["weight_bytes"] == pytest.approx(on_disk, rel=0.1)
    cache = memory["cache_tokens"] * memory["bytes_per_token"]
    total = memory["weight_bytes"] + memory["activation_bytes"] + cache
    assert total == pytest.approx(0.9 * 16 * GIB, rel=0.001)


def test_the_page_of_a_7b_model(mistral_7b, set_free_memory):
    set_free_memory(16 * GIB)
    printed = words(page(mistral_7b)[1])
    for fact in (
        "mistral · 7.24B parameters · 32 layers · context 32,768",
        "32 heads of 128 · 8 KV heads · window 4,096",
        "Hugging Face layout · 3.87 GiB · model.safetensors",
        "GPTQ 4-bit, groups of 128",
        "every layer",
        "16.0 GiB free",
        "runs on 1 to 32 shards",
        "will load, with its whole context of 32,768 tokens.",
    ):
        assert fact in printed
    # A window and a step, not all 32,768 tokens.
    assert re.search(r"32,768 tokens of context [56]\d\d MiB 1[23]\d KiB a token", printed)


@pytest.mark.parametrize("columns", [50, 80])
def test_the_page_fits_a_narrow_terminal_and_cuts_nothing(mistral_7b, set_free_memory, columns):
    set_free_memory(16 * GIB)
    _, *lines = page(mistral_7b, columns=columns)[1].splitlines()
    assert max(map(len, lines)) <= columns
    assert not any("…" in line for line in lines)


def test_parts_that_differ_between_layers_are_counted(tmp_path):
    windows = {"use_sliding_window": True, "sliding_window": 64, "max_window_layers": 1}
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
    printed = words(page(write_tiny(tmp_path, "qwen3", rope_scaling=yarn, **windows))[1])
    assert "window 64 in 1 layer" in printed
    assert "yarn scaling ×4" in printed
    assert "v (1 of 2)" in page(corpus.case("gguf-q4-k-m").path)[1]


def test_a_list_of_parts_keeps_its_indent_when_it_wraps():
    lines = page(corpus.case("gguf-q4-k-m").path, columns=60)[1].splitlines()
    first = next(number for number, line in enumerate(lines) if "Weights" in line)
    indent = lines[first].index("GGUF") + 2
    assert [len(line) - len(line.lstrip()) for line in lines[first + 1 : first + 3]] == [indent] * 2


def test_a_disagreement_is_listed_as_loading_logs_it(copy_case, caplog):
    folder = copy_case("gptq-4bit-g32-act-order").path
    edit_json(folder / "config.json", lambda c: c["quantization_config"].update(group_size=128))
    found = report(folder)
    assert "groups of 32" in found["quantization"]["summary"]
    assert any("128" in note for note in found["notes"])
    LLM(folder, threads=1).close()
    assert found["notes"] == caplog.messages
    printed = "".join(page(folder)[1].split())  # a long path is folded
    assert all("".join(note.split()) in printed for note in found["notes"])


def test_the_context_that_fits_is_the_one_that_loading_gives(tmp_path, set_free_memory, caplog):
    folder = write_tiny(tmp_path, max_position_embeddings=131072)
    set_free_memory(16 * MIB)
    context = report(folder)["memory"]["context"]
    assert f"with a context of {context:,} of its 131,072 tokens" in page(folder)[1]
    LLM(folder, threads=1).close()
    assert f"The context is {context:,} tokens" in caplog.text
    assert report(folder, "--max-model-len", context)["loads"]
    assert not report(folder, "--max-model-len", context + 1)["loads"]


def test_options_change_the_memory(tiny_checkpoint):
    plain = report(tiny_checkpoint)["memory"]
    quantized = report(tiny_checkpoint, "--quantize", "int4")
    assert quantized["quantization"]["on_load"] == "int4"
    assert quantized["memory"]["weight_bytes"] < 0.6 * plain["weight_bytes"]
    exact = report(tiny_checkpoint, "--precision", "exact")["memory"]
    assert exact["bytes_per_token"] == pytest.approx(2 * plain["bytes_per_token"], rel=0.1)
    int8 = report(tiny_checkpoint, "--kv-cache-dtype", "int8")["memory"]
    assert int8["bytes_per_token"] == pytest.approx(plain["bytes_per_token"] / 2, rel=0.1)
    assert report(tiny_checkpoint, "--kv-cache-memory", "72KiB")["memory"]["context"] == 128


def test_a_model_too_large_is_still_described(mistral_7b, set_free_memory):
    set_free_memory(2 * GIB)
    found = report(mistral_7b)
    assert (found["loads"], found["shard_counts"], found["memory"]["context"]) == (False, [], 0)
    assert re.search(r"needs [34]\.\d\d GiB .* 2\.00 GiB is free", found["refusals"][0])
    assert "7.24B parameters" in page(mistral_7b)[1]


def test_each_ranks_memory_is_reported(mistral_7b, set_free_memory):
    set_free_memory(16 * GIB)
    whole = report(mistral_7b)["memory"]
    first, second = report(mistral_7b, "--tensor-parallel-size", 2)["memory"]["ranks"]
    assert first["weight_bytes"] + second["weight_bytes"] == pytest.approx(
        whole["weight_bytes"], rel=0.001
    )
    assert second["weight_bytes"] == pytest.approx(3.4 * GIB / 2, rel=0.01)  # half the layers
    assert 2 * second["bytes_per_token"] == whole["bytes_per_token"]
    assert "rank 1 · 1.70 GiB of weights" in page(mistral_7b, "--tensor-parallel-size", 2)[1]


def test_too_many_ranks_get_the_sentence_that_loading_gives(tiny_checkpoint):
    with pytest.raises(ValueError, match="1 to 4 it runs") as refusal:
        LLM(tiny_checkpoint, tensor_parallel_size=5)
    found = report(tiny_checkpoint, "--tensor-parallel-size", 5)
    assert (found["refusals"], found["shard_counts"]) == ([str(refusal.value)], [1, 2, 3, 4])
    assert page(tiny_checkpoint, "--tensor-parallel-size", 5)[0] == 1


def test_the_vision_part_is_described_or_why_it_is_left_out(set_free_memory):
    model = corpus.case("mistral3-vision-w4a16").path
    found = report(model)
    assert (found["architecture"]["has_vision"], found["vision_problem"]) == (True, None)
    assert found["vision"]["formats"] == ["bfloat16"]
    assert found["memory"]["vision_bytes"] > found["vision"]["bytes"] > 0
    assert "images up to 224 pixels a side · 64 tokens each" in page(model)[1]

    memory = found["memory"]
    set_free_memory(int((memory["weight_bytes"] + memory["activation_bytes"] + MIB) / 0.9))
    found = report(model)
    assert (found["loads"], found["memory"]["vision_bytes"]) == (True, 0)
    assert words(page(model)[1]).count(found["vision_problem"]) == 1


DAMAGE = {
    "weights-cut-short": lambda folder: os.truncate(folder / "model.safetensors", 100_000),
    "weights-missing": lambda folder: (folder / "model.safetensors").unlink(),
    "tokenizer-missing": lambda folder: (folder / "tokenizer.json").unlink(),
    "tokenizer-broken": lambda folder: (folder / "tokenizer.json").write_text("{"),
    "other-architecture": lambda folder: edit_json(
        folder / "config.json",
        lambda config: config.update(model_type="gpt2", architectures=["GPT2LMHeadModel"]),
    ),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_refusal_is_the_sentence_that_loading_gives(tmp_path, damage):
    DAMAGE[damage](write_tiny(tmp_path))
    with pytest.raises(CheckpointError) as refusal:
        LLM(tmp_path)
    assert report(tmp_path)["refusals"] == [str(refusal.value)]
    status, printed = page(tmp_path)
    assert status == 1
    assert printed.splitlines()[-2:] == ["✗ This model will not load.", str(refusal.value)]


def test_a_model_without_a_chat_template_will_load(tmp_path):
    edit_json(write_tiny(tmp_path) / "tokenizer_config.json", lambda c: c.pop("chat_template"))
    assert report(tmp_path)["tokenizer"]["chat_format"] is None
    status, printed = page(tmp_path)
    assert status == 0
    assert "chat needs --chat-template" in words(printed)


def test_a_prompt_is_shown_with_its_white_space(tiny_checkpoint):
    template = "{% for m in messages %}{{ m.role + ': ' + m.content + '\\\\n\\t\\n' }}{% endfor %}"
    arguments = tiny_checkpoint, "--chat-template", template
    assert "assistant: Hello\\n\t\nuser: Bye" in report(*arguments)["tokenizer"]["sample_prompt"]
    assert "assistant:␣Hello\\n\\t↵\n" in page(*arguments)[1]


def test_names_are_shown_as_text_and_never_obeyed(tmp_path):
    status, printed = page(write_tiny(tmp_path / "[red]a\x1b[2Jb"))
    assert status == 0
    assert printed.splitlines()[0].endswith(r"[red]a\x1b[2Jb")


@pytest.mark.slow
def test_an_ascii_terminal_gets_a_page_with_nothing_lost(trained_checkpoint):
    result = process(trained_checkpoint, PYTHONIOENCODING="ascii")
    assert (result.returncode, result.stderr) == (0, "")
    assert "+ This model will load" in result.stdout
    assert "?" not in result.stdout


@pytest.mark.slow
def test_a_hub_model_is_inspected_without_downloading_its_weights(tmp_path):
    folder = write_tiny(tmp_path / "model", hidden_size=512, intermediate_size=2048)
    with serve_hub() as hub:
        commit = hub.publish("owner/model", folder, revision="trial")
        result = process(
            *("owner/model", "--revision", "trial", "--json"),
            HF_ENDPOINT=hub.url,
            HF_HOME=str(tmp_path / "home"),
            HF_HUB_CACHE=str(tmp_path / "cache"),
            HF_HUB_OFFLINE="0",
        )
    assert result.returncode == 0, result.stdout + result.stderr
    found, local = json.loads(result.stdout), report(folder)
    assert found["source"]["commit"] == commit
    assert all(found[part] == local[part] for part in ("architecture", "quantization", "tokenizer"))
    size = (folder / "model.safetensors").stat().st_size
    assert 0 < hub.bytes_sent("model.safetensors") < size / 10


def test_a_latent_is_counted_once():
    path = corpus.case("mistral4-gguf-q4-k-m").path
    assert "4 heads · one latent of 128 and one rotary key of 32" in page(path)[1]
    assert report(path)["memory"]["bytes_per_token"] == 2 * (2 * (128 + 32) + 8)
