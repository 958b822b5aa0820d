"""vLLM's and TGI's flags, variables and YAML files become the right configuration."""

import json
import re
import shlex
from pathlib import Path
from types import SimpleNamespace

import pytest

from halfbyte.cli.compat import tgi
from halfbyte.cli.flags import Flag, Ignored, Refused, UsageError
from halfbyte.cli.serve import COMMAND, make_launch
from halfbyte.errors import SettingError
from halfbyte.runtime.planner import plan_checkpoint
from tests.support import corpus

ROOT = Path(__file__).parents[2]


def read(line, **environment):
    values = COMMAND.read(shlex.split(line), tgi.meant_for_us(environment))
    return SimpleNamespace(**vars(make_launch(values, environment)), notes=values.notes)


def setting(line, name, **environment):
    config = read(line, **environment).config
    return next(
        getattr(each, name)
        for each in (config, config.settings, config.limits, config.limits.media)
        if hasattr(each, name)
    )


@pytest.mark.parametrize(
    ("flags", "name", "value"),
    [
        ("", "host", "127.0.0.1"),
        ("", "port", 8000),
        ("-p 3000", "port", 3000),
        ("--api-key -1a", "api_keys", ("-1a",)),
        ("--compilation-config.level 3 --no-enable-chunked-prefill", "model", "M"),
        ("--hostname ::", "host", "::"),
        ("--max-model-len 1k", "max_model_len", 1000),
        ("--max_model_len=1K", "max_model_len", 1024),
        ("--max-model-len 25.6k", "max_model_len", 25_600),
        ("--max-model-len -1", "max_model_len", None),
        ("--max-total-tokens 2048", "max_model_len", 2048),
        ("--max-input-length 1024", "max_input_tokens", 1024),
        ("--max-batch-prefill-tokens 4096", "max_num_batched_tokens", 4096),
        ("--max-batch-size 4", "max_num_seqs", 4),
        ("--payload-limit 2000000", "max_body_bytes", 2_000_000),
        ("--cuda-memory-fraction 0.5", "memory_utilization", 0.5),
        ("--kv-cache-memory 2GiB", "kv_cache_memory", 2**31),
        ("--kv-cache-memory-bytes 2G", "kv_cache_memory", 2**31),
        ("--no-enable-prefix-caching", "prefix_caching", False),
        ("--enable-prefix-caching False", "prefix_caching", False),
        ("--dtype float32", "precision", "exact"),
        ("--dtype bfloat16", "precision", "fast"),
        ("--quantize int4", "quantize", "int4"),
        ("--quantize bitsandbytes", "quantize", "int8"),
        ("--quantize bitsandbytes-nf4", "quantize", "nf4"),
        ("--quantization bitsandbytes", "quantize", "nf4"),
        ("-q awq_marlin", "quantize", None),
        ("--served-model-name a b --port 1", "served_names", ("a", "b")),
        ("""--allowed-origins '["a", "b"]'""", "allowed_origins", ("a", "b")),
        ("--cors-allow-origin a --cors-allow-origin b", "allowed_origins", ("a", "b")),
        ("--generation-config vllm", "generation_config", "none"),
        ("--generation-config M", "generation_config", "auto"),
        ("--top-k 5", "override_generation_config", {"top_k": 5}),
        ("--tokenizer M -tp 1 --limit-mm-per-prompt.video 0 --sharded false", "model", "M"),
        ("-tp 4", "tensor_parallel_size", 4),
        ("--sharded true --num-shard 2", "tensor_parallel_size", 2),
        ("--device cuda", "device", "cuda"),
        ("--kv-cache-dtype int8", "kv_cache_dtype", "int8"),
        ("--kv-cache-dtype bfloat16", "kv_cache_dtype", "auto"),
        ("--allowed-media-domains a.org *.b.org", "domains", ("a.org", "*.b.org")),
        ("--allowed-local-media-path .", "folder", Path.cwd()),
        ("--allowed-local-media-path ''", "folder", None),
        ("--limit-mm-per-prompt 0", "max_images", 0),
        ("--limit-mm-per-prompt image=4,video=0", "max_images", 4),
        ("--limit_mm_per_prompt.image 2", "max_images", 2),
        ("""--limit-mm-per-prompt '{"image": 10}'""", "max_images", 10),
        ("""--limit-mm-per-prompt '{"image": {"count": 3, "width": 9}}'""", "max_images", 3),
        ("""--limit-mm-per-prompt '{"video": 0}'""", "max_images", 32),
        ("", "replicas", None),
        ("--replicas 3", "replicas", 3),
        ("--ray-address auto", "replicas", 1),
        ("--ray-address [::1]:6379", "ray_address", "[::1]:6379"),
    ],
)
def test_a_flag_is_honoured(flags, name, value):
    assert setting(f"M {flags}", name) == value


@pytest.mark.parametrize(
    ("environment", "name", "value"),
    [
        ({"PORT": "80"}, "port", 80),
        ({"PORT": ""}, "port", 8000),
        ({"HOSTNAME": "0.0.0.0"}, "host", "0.0.0.0"),
        ({"HOSTNAME": "3f4e8a1c9b2d"}, "host", "127.0.0.1"),
        ({"VLLM_API_KEY": "a b"}, "api_keys", ("a b",)),
        ({"QUANTIZE": "eetq"}, "quantize", "int8"),
        ({"NUM_SHARD": "2", "SHARDED": "true"}, "tensor_parallel_size", 2),
        ({"RAY_ADDRESS": "auto"}, "ray_address", None),
        ({"MAX_INPUT_LENGTH": "7"}, "max_input_tokens", 7),
        ({"VLLM_CPU_KVCACHE_SPACE": "4"}, "kv_cache_memory", 2**32),
        ({"MODEL_ID": "other", "LOG_LEVEL": "info,text_generation_router=debug"}, "model", "M"),
    ],
)
def test_a_variable_is_honoured(environment, name, value):
    assert setting("M", name, **environment) == value


@pytest.mark.parametrize("name", ["fp8", "fp8_e4m3", "fp8_e4m3fn", "fp8_e5m2"])
def test_other_servers_8_bit_caches_are_ours_with_one_line(name):
    translation = read(f"M --kv-cache-dtype {name}")
    assert translation.config.settings.kv_cache_dtype == "int8"
    (note,) = translation.notes
    assert note.startswith(f"--kv-cache-dtype {name} is taken as int8")
    assert read("M --kv-cache-dtype int8").notes == []


def test_sharded_alone_means_every_gpu(monkeypatch):
    monkeypatch.setattr("halfbyte.backends.select.usable_gpus", lambda: 4)
    assert setting("M", "tensor_parallel_size", SHARDED="true") == 4
    monkeypatch.setattr("halfbyte.backends.select.usable_gpus", lambda: 1)
    with pytest.raises(SettingError, match=r"1 can be used; .* --num-shard"):
        read("M --sharded")


@pytest.mark.parametrize(
    ("flags", "variables"),
    [
        ("--enforce-eager", {"HALFBYTE_CUDA_GRAPHS": "0"}),
        ("--no-enforce-eager", {}),
        ("--cuda-graphs 0", {"HALFBYTE_CUDA_GRAPHS": "0"}),
        ("--cuda-graphs 1,2,4", {}),
        ("--disable-custom-kernels", {"HALFBYTE_CUDA_KERNELS": "plain"}),
    ],
)
def test_gpu_switches_reach_the_back_end(flags, variables):
    assert read(f"M {flags}").variables == variables


def spellings(kind):
    found = [(name, use.row) for name, use in COMMAND.names.items() if isinstance(use.row, kind)]
    assert found
    return found


def read_alone(name, value):
    return read("M", **{name: value}) if name[0] != "-" else read(f"M {name}={value}")


def test_each_harmless_flag_gets_one_line_and_changes_nothing():
    for name, _ in spellings(Ignored):
        translation = read_alone(name, "1")
        assert [note.split()[0] for note in translation.notes] == [name]
        assert translation.config == read("M").config


def test_each_refused_flag_is_named_unless_it_asks_for_nothing():
    for name, flag in spellings(Refused):
        with pytest.raises(SettingError, match=f"^{name} .*not supported"):
            read_alone(name, "true")
        assert read_alone(name, flag.harmless[0]).config == read("M").config


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("M --port 70000", "--port cannot be '70000'"),
        ("M --num-shard 0", "--num-shard cannot be '0'"),
        ("M --sharded false --num-shard 2", r"--sharded \(false\) contradicts --num-shard \(2\)"),
        ("M --lora-adapters a,a", "The name 'a' is taken twice"),
        ("M --sharded true -tp 1", r"--sharded \(true\) contradicts -tp \(1\)"),
        ("M -dp 2", "use --replicas"),
        ("M --replicas 0", "--replicas cannot be '0'"),
        ("M --ray-address ray://head:10001", "must be auto or the head node's HOST:PORT"),
        ("M --ray-address local", "must be auto or the head node's HOST:PORT"),
        (
            "M --allowed-media-domains https://a.org/x",
            "media domain 'https://a.org/x' is not a host",
        ),
        ("M --allowed-local-media-path absent", "media path .*absent' is not a folder"),
        ("M --limit-mm-per-prompt image=-1", "whole number from 0 up"),
        ("M --gpu-memory-utilization 95", "--gpu-memory-utilization cannot be '95'"),
        ("M --gpu-memory-utilization nan", "--gpu-memory-utilization cannot be 'nan'"),
        ("M --quantize aqlm", "--quantize cannot be 'aqlm'"),
        ("M --kv-cache-dtype int4", "--kv-cache-dtype cannot be 'int4': it must be auto or int8"),
        ("M --max-input-tokens 9 --max-total-tokens 9", "must be less than --max-total-tokens"),
        ("M --config absent.yaml", "Cannot read --config absent.yaml"),
    ],
)
def test_a_mistake_is_named(line, message):
    with pytest.raises(SettingError, match=message) as refusal:
        read(line)
    assert refusal.type is not UsageError


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "No model is given"),
        ("M N", "'M' and 'N'"),
        ("M --model-id N", "'M' and 'N'"),
        ("M --max-modle-len 5", "--max-modle-len is not supported; did you mean --max-model-len"),
        ("M --ngrok-edge e", "--ngrok-edge is not supported"),
        ("M -port8 1", "-port8 is not supported"),
        ("--model M ---", "'M' and '---'"),
        ("M --port", "--port: expected 1 argument"),
        ("M --port eighty", "--port cannot be 'eighty': it must be a whole number"),
        ("M --api-key --trust-remote-code", "--api-key: expected at least one"),
        ("M --api-key -tp 2", "--api-key: expected at least one"),
        ("M --api-key ''", "--api-key .* not empty"),
        ("M --enforce-eager=maybe", "true or false"),
        ("M --limit-mm-per-prompt images=2", "it limits 'image', not 'images'"),
        ("M --cuda-graphs 1,many", "--cuda-graphs cannot be"),
        ("""M --override-generation-config '{"top_p": 2}'""", "top_p must be"),
        ("""M --override-generation-config '{"num_beams": 2}'""", "num_beams is not supported"),
    ],
)
def test_a_line_that_cannot_be_parsed_is_a_usage_error(line, message):
    with pytest.raises(UsageError, match=message):
        read(line)


def test_a_switch_does_not_take_the_model_for_its_value():
    assert setting("--trust-remote-code M", "model") == "M"


def test_a_variable_is_read_only_if_it_counts():
    assert setting("M --port 1", "port", PORT="tcp://10.0.0.1:80") == 1
    with pytest.raises(SettingError, match="PORT cannot be") as refusal:
        read("M", PORT="tcp://10.0.0.1:80")
    assert refusal.type is not UsageError
    assert read("M --port 1", PORT="2", API_KEY="k").notes == [
        "Taken from the environment: API_KEY."
    ]


YAML = """\
model: org/café
revision: 1.10
port: 9000
max_model_len: 8k
api-key: 0123
adapter: null
served-model-name: [a, b]
enable-prefix-caching: no
trust-remote-code: true
limit-mm-per-prompt: {image: 2}
override-generation-config:
  temperature: 0.15
  top_k: 7
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_yaml_file_means_what_its_flags_mean(tmp_path, encoding):
    (tmp_path / "serve.yaml").write_text(YAML, encoding, newline="\r\n")
    flags = (
        "org/café --revision 1.10 --port 9000 --max-model-len 8000 --api-key 0123 "
        "--served-model-name a b --no-enable-prefix-caching --limit-mm-per-prompt image=2 "
        """--override-generation-config '{"temperature": 0.15, "top_k": 7}'"""
    )
    assert read(f"--config {tmp_path}/serve.yaml").config == read(flags).config


def test_the_values_in_a_mapping_have_their_types(tmp_path):
    (tmp_path / "serve.yaml").write_text(
        "default-chat-template-kwargs: {enable_thinking: false, a: 'no', b: [1e6, 2], c: ~, d: x}"
    )
    assert setting(f"M --config {tmp_path}/serve.yaml", "default_chat_template_kwargs") == {
        "enable_thinking": False,
        "a": "no",
        "b": [1e6, 2],
        "c": None,
        "d": "x",
    }


def test_flags_outrank_the_file_which_outranks_the_environment(tmp_path):
    (tmp_path / "serve.yaml").write_text("port: 2")
    assert setting(f"M --config {tmp_path}/serve.yaml", "port", PORT="1") == 2
    assert setting(f"M --port 3 --config {tmp_path}/serve.yaml", "port", PORT="1") == 3
    assert setting("M --sharded false -q gptq", "quantize", SHARDED="true", QUANTIZE="eetq") is None


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"port: 1\n\thost: x", "line 2 is not valid YAML"),
        (b"- port", "must hold lines like"),
        (b"prot: 1", "prot in .*serve.yaml is not supported; did you mean port"),
        (b"model: caf\xe9", "save it as UTF-8"),
        (b"api-key:", "api-key in .* needs a value"),
        (b"api-key: []", "api-key in .* needs a value"),
        (b"revision: {a: b}", "revision in .* takes one value"),
        (b"config: other.yaml", "names another file"),
        (b"model: [a, b]", "model in .* takes one value"),
    ],
)
def test_a_mistake_in_the_yaml_file_is_named(tmp_path, content, message):
    (tmp_path / "serve.yaml").write_bytes(content)
    with pytest.raises(SettingError, match=message):
        read(f"--config {tmp_path}/serve.yaml")


def test_hub_settings_reach_the_hub_library(tmp_path):
    assert read("M --download-dir d", HF_API_TOKEN="t").variables == {
        "HF_HUB_CACHE": "d",
        "HF_TOKEN": "t",
    }
    assert read("org/m", HF_HOME=str(tmp_path)).variables == {}
    (tmp_path / "models--org--m").mkdir()  # where TGI 1.x kept it
    assert read("org/m", HF_HOME=str(tmp_path)).variables == {"HF_HUB_CACHE": str(tmp_path)}


@pytest.mark.parametrize(
    ("family", "flag"),
    [("gptq", "gptq"), ("awq", "awq"), ("ct", "compressed-tensors"), ("gguf", "gguf")],
)
def test_naming_the_right_format_draws_no_warning(family, flag, caplog):
    cases = [case for case in corpus.cases() if case.name.startswith(family)]
    assert cases
    for case in cases:
        read(f"M -q {flag}").review_plan(plan_checkpoint(case.path))
    assert "is ignored" not in caplog.text


def test_the_help_and_the_manual_list_every_honoured_flag(capsys):
    with pytest.raises(SystemExit):
        read("--help")
    names = {name for name, _ in spellings(Flag)}
    manual = "".join((ROOT / "docs" / page).read_text() for page in ("options.md", "serving.md"))
    for text in (capsys.readouterr().out, manual):
        assert names - set(re.findall(r"[\w-]+(?:\.[a-z-]+)?", text)) == set()


def test_the_image_follows_the_conventions_of_tgi():
    dockerfile = (ROOT / "Dockerfile").read_text().replace("\\\n", " ")
    (entry_point,) = map(json.loads, re.findall("^ENTRYPOINT (.*)", dockerfile, re.MULTILINE))
    pairs = " ".join(re.findall("^ENV (.*)", dockerfile, re.MULTILINE)).split()
    image = dict(pair.split("=") for pair in pairs) | {"HOSTNAME": "3f4e8a1c9b2d"}
    assert (entry_point[:2], image["HF_HOME"]) == (["halfbyte", "serve"], "/data")

    def run(*arguments, **variables):
        config = read(shlex.join([*entry_point[2:], *arguments]), **image | variables).config
        return config.settings.model, config.host, config.port

    assert run() == ("/repository", "0.0.0.0", 80)
    assert run(MODEL_ID="org/m", PORT="8080") == ("org/m", "0.0.0.0", 8080)
    assert run("--model-id", "org/m", "--hostname", "::") == ("org/m", "::", 80)
    for sources in re.findall(r"^COPY (.*) \S+$", dockerfile, re.MULTILINE):
        for source in sources.split():
            assert (ROOT / source).exists()
            assert f"!{source}" in (ROOT / ".dockerignore").read_text().split()
