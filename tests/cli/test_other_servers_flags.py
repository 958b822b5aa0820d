"""A flag of vLLM, TGI or llama-server that changes answers is obeyed, or refused by name."""

from types import SimpleNamespace

import pytest

from halfbyte.cli.compat.llama_server import check_projector
from halfbyte.errors import SettingError
from tests.cli.test_serve_flags import read

YARN = '{"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}'
ROPE = f"""--hf-overrides '{{"rope_scaling": {YARN}}}'"""


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("-m m.gguf -c 4096 -t 3 -ngl 99 --jinja", "m.gguf --max-model-len 4096 --threads 3"),
        ("-hf o/r:Q4_K_M -c 0 -t -1 -np -1 -n -1 -s -1 -ngl all", "o/r:Q4_K_M"),
        ("-hf o/r:Q4_K_M -hff x.gguf", "o/r:x.gguf"),
        ("-m M -c 8192 -np 4", "M --max-model-len 2048 --max-num-seqs 4"),
        ("-m M -c 8192 -np 4 -kvu", "M --max-model-len 8192 --max-num-seqs 4"),
        ("-m M -ngl 0 --alias a,b", "M --device cpu --served-model-name a b"),
        ("-a a M -ngl -1 --device cuda:1", "M --device cuda:1 --served-model-name a"),
        ("-fa on -m M --no-mmap --no-webui -b 512 -fa --mlock", "M"),
        ("M -ctk q8_0 -ctv q4_0", "M --kv-cache-dtype int8"),
        ("M -ctk q8_0", "M"),
        ("M -dev none -nocb --no-mmproj-offload", "M --device cpu"),
        ("M --device CUDA1", "M --device cuda:1"),
        ("M --reasoning-format none", "M --reasoning-parser none"),
        ("M --reasoning-budget 0", """M --chat-template-kwargs '{"enable_thinking": false}'"""),
        ("M --reasoning-budget -1 --reasoning-format deepseek", "M"),
        (
            "M --temp 0 --top-k 20 -n 9",
            "M --override-generation-config "
            """'{"temperature": 0, "top_k": 20, "max_new_tokens": 9}'""",
        ),
        ("M --rope-scaling yarn --rope-scale 4 --yarn-orig-ctx 32768", f"M {ROPE}"),
        (f"M --rope-scaling '{YARN}'", f"M {ROPE}"),
        ("M --rope-factor 2", """M --rope-scaling '{"rope_type": "linear", "factor": 2}'"""),
        (
            """M --rope-theta 1e6 --hf-overrides '{"a": 1}'""",
            """M --hf-overrides '{"a": 1, "rope_theta": 1e6}'""",
        ),
        ("M --language-model-only --limit-mm-per-prompt 4", "M --limit-mm-per-prompt 0"),
        ("M --device-memory-utilization 0.5", "M --gpu-memory-utilization 0.5"),
        ("M --graceful-termination-timeout 90", "M --shutdown-timeout 90"),
        ("-m M -md d.gguf --draft-max 16 -ngld 99", "M --draft d.gguf"),
        ("M --spec-type none", "M --draft off"),
        ("M --speculate 0", "M --draft OFF"),
        ("M --speculate 3", "M"),
        ("""M -sc '{"method": "ngram", "num_speculative_tokens": 5}'""", "M --draft lookup"),
        ("""M --speculative-config '{"model": "o/small"}'""", "M --draft o/small"),
        ("""M --speculative-config '{"method": "eagle3", "model": "o/head"}'""", "M"),
        ("""M --speculative-config '{"model": "o/EAGLE-8B"}'""", "M"),
        ("M --speculative-config.method mtp", "M"),
        ("M --json-output", "M --log-format json"),
        ("M --mm-processor-kwargs {} --tokenizer-mode mistral --tokenizer M", "M"),
        (
            """M --structured-outputs-config '{"backend": "xgrammar", "reasoning_parser": "x"}'""",
            "M --reasoning-parser x",
        ),
    ],
)
def test_their_line_means_ours(theirs, ours):
    assert read(theirs).config == read(ours).config


def test_grammars_can_be_turned_off():
    assert read("M").config.limits.grammars
    assert not read("M --disable-grammar-support").config.limits.grammars


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("""--mm-processor-kwargs '{"max_pixels": 1003520}'""", "--mm-processor-kwargs"),
        ("--mm-processor-kwargs.do_resize false", "--mm-processor-kwargs.do-resize"),
        ("""--structured-outputs-config '{"disable_any_whitespace": true}'""", "any_whitespace"),
        ("--structured-outputs-config.enable_in_reasoning true", "enable-in-reasoning"),
        ("--guided-decoding-backend xgrammar:disable-any-whitespace", "--guided-decoding-backend"),
        ("--tokenizer-mode deepseek_v32", "--tokenizer-mode"),
        ("--hf-overrides.rope_theta 1", "give --hf-overrides one JSON object"),
        (f"{ROPE} --rope-factor 2", "keep one"),
        ("--reasoning-budget 512", "--reasoning-budget"),
        ("--top-p 7", "top_p"),
        ("--mirostat 2", "--mirostat"),
    ],
)
def test_what_cannot_be_obeyed_is_refused_by_name(flags, named):
    with pytest.raises(SettingError, match=named):
        read(f"M {flags}")


def test_a_named_projector_must_be_the_one_that_is_read(tmp_path):
    plan = SimpleNamespace(files={str(tmp_path / "mmproj-f16.gguf"): 1}, vision_problem=None)
    check_projector(str(tmp_path / "." / "mmproj-f16.gguf"), plan)
    with pytest.raises(SettingError, match=r"--mmproj other/mmproj-f16\.gguf is not"):
        check_projector("other/mmproj-f16.gguf", plan)
