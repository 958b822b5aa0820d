"""Hub ids, through the real client, against a hub on loopback."""

import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, file_download, hf_hub_download, hf_hub_url
from huggingface_hub.utils import _http

from halfbyte.errors import CheckpointError
from halfbyte.runtime.planner import plan_checkpoint
from tests.checkpoint.outcomes import (
    assert_refused,
    assert_same,
    edit_json,
    edit_tensors,
    rewrite_gguf,
    shard,
)
from tests.models.twins import write_consolidated
from tests.support import corpus
from tests.support.hub import serve_hub
from tests.support.matrix import exhaustive, sampled
from tests.support.seeing import seeing_config, write_mmproj
from tests.support.tiny import write_tiny
from tests.support.tls import loopback_tls

REPO = "owner/model"
SMALL_FILES = {"config.json", "tokenizer.json", "tokenizer_config.json"}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serve_hub() as hub:
        for name, value in {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_TOKEN_PATH": str(tmp_path / "token"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE  # of which older clients keep a copy
        monkeypatch.setattr(file_download, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        assert hf_hub_url(REPO, "config.json").startswith(hub.url)
        monkeypatch.setenv("HF_TOKEN", "anyone")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        hub.waits = []
        monkeypatch.setattr(_http, "time", SimpleNamespace(sleep=hub.waits.append))
        monkeypatch.setattr("halfbyte.checkpoint.hub.sleep", hub.waits.append)
        yield hub


def test_only_the_files_that_are_needed_are_fetched(hub, folder, tmp_path, tiny_checkpoint):
    shutil.copytree(write_consolidated(folder, tmp_path / "native"), folder / "original")
    shutil.copy(folder / "original" / "consolidated.safetensors", folder)
    for name in ("pytorch_model.bin", "README.md", "modeling_llama.py", "vocab.json"):
        (folder / name).write_text("not needed")
    shards = shard(folder, 2)
    commit = hub.publish(REPO, folder)
    assert assert_same(REPO, tiny_checkpoint, note="not consolidated").commit == commit
    fetched = {name for name, _, _ in hub.sent}
    assert fetched == hub.downloaded() == {*SMALL_FILES, *shards, "model.safetensors.index.json"}
    hub.sent.clear()
    plan_checkpoint(REPO)
    assert hub.sent == []


def test_a_revision_selects_its_own_config_and_weights(hub, folder, tmp_path, monkeypatch):
    branch = corpus.case("gptq-4bit-g32-act-order").path
    hub.publish(REPO, folder)
    commit = hub.publish(REPO, branch, "refs/pr/1")
    assert_same(REPO, branch, revision="refs/pr/1")
    assert_same(REPO, folder)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for revision in ("refs/pr/1", commit):
        assert_same(REPO, branch, revision=revision)


@pytest.mark.parametrize("name", ["gptq-4bit-g32-act-order", "bnb-nf4-lora", "onmt-awq-gemm"])
@pytest.mark.parametrize("lists_sizes", [True, exhaustive(False)])
def test_headers_alone_give_the_same_plan(hub, name, lists_sizes):
    case = corpus.case(name)
    hub.publish(REPO, case.folder)
    hub.lists_sizes = lists_sizes
    remote, local = plan_checkpoint(REPO, download=False), plan_checkpoint(case.path)
    assert (remote.config, remote.notes) == (local.config, local.notes)
    found, expected = (
        [(m.format, m.shape, m.nbytes) for m in p.matrices()] for p in (remote, local)
    )
    assert found == expected
    [weights] = case.folder.glob("*.safetensors")
    assert 0 < hub.bytes_sent(weights.name) < weights.stat().st_size / 5


def test_a_refusal_costs_no_download(hub, folder):
    with edit_tensors(folder) as tensors:
        del tensors["lm_head.weight"]
    hub.publish(REPO, folder)
    assert_refused(REPO, "lm_head.weight")
    assert "model.safetensors" not in hub.downloaded()


def test_the_caller_may_refuse_before_the_download(hub, folder):
    def refuse(plan):
        raise CheckpointError(f"{plan.config.layers} layers do not fit")

    hub.publish(REPO, folder)
    assert_refused(REPO, "2 layers do not fit", before_download=refuse)
    assert hub.downloaded() == SMALL_FILES


def test_a_mirror_that_ignores_ranges_still_serves(hub):
    case = corpus.case("gptq-4bit-g32-act-order")
    hub.publish(REPO, case.path)
    hub.serves_ranges = hub.lists_sizes = False
    assert_same(REPO, case.path)


def test_a_type_picks_one_gguf_model_and_fetches_only_that(hub, tmp_path):
    clean, repo = corpus.case("gguf-q4-k-m").path, tmp_path / "repo"
    (repo / "Q5_K_M").mkdir(parents=True)
    rewrite_gguf(clean, repo / "Q5_K_M" / "x-Q5_K_M.gguf", split_max_tensors=11)
    for name in ("x-Q5_K_S.gguf", "x-Q8_0.gguf", "config.json"):
        (repo / name).write_text("{}")
    hub.publish(REPO, repo)
    assert_refused(REPO, "x-Q5_K_S.gguf", "x-Q8_0.gguf")
    assert_refused(f"{REPO}:Q2_K", "Q2_K", "x-Q8_0.gguf")
    assert_same(f"{REPO}:Q5_K_M", clean)
    parts = {f"Q5_K_M/x-Q5_K_M-0000{number}-of-00002.gguf" for number in (1, 2)}
    assert {name for name, _, _ in hub.sent} == parts


@pytest.mark.parametrize(
    ("kind", "fetched"), [exhaustive("pixtral", {"mmproj-F16.gguf"}), ("mlp", set())]
)
def test_an_mmproj_file_is_fetched_only_if_it_is_of_use(hub, copy_case, kind, fetched):
    case, config = copy_case("gguf-q4-k-m"), seeing_config()
    config["text_config"]["hidden_size"] = 256
    for name in ("mmproj-F16.gguf", "mmproj-F32.gguf"):
        write_mmproj(case.folder / name, config, **{"clip.projector_type": kind})
    hub.publish(REPO, case.folder)
    assert bool(plan_checkpoint(REPO).vision) == bool(fetched)
    assert hub.downloaded() == {case.path.name} | fetched


def test_an_adapter_on_the_hub_brings_its_base(hub, copy_case):
    case = copy_case("bnb-nf4-lora")
    clean = plan_checkpoint(case.path, adapter=case.adapter)
    with edit_json(case.adapter / "adapter_config.json") as config:
        config |= {"base_model_name_or_path": REPO, "revision": "v2"}
    hub.publish("owner/tuned", case.adapter)
    assert_refused("owner/tuned", "LoRA adapter", "base_model_name_or_path", REPO)
    hub.publish(REPO, case.path, "v2")
    assert_same("owner/tuned", clean, note=REPO)
    assert plan_checkpoint(case.path, adapter="owner/tuned").adapter == "owner/tuned"


def test_unsloths_signature_is_not_taken_for_the_bases_revision(hub, copy_case):
    case = copy_case("bnb-nf4-lora")
    with edit_json(case.adapter / "adapter_config.json") as config:
        config |= {"base_model_name_or_path": REPO, "revision": "unsloth"}
    commit = hub.publish(REPO, case.path)
    assert plan_checkpoint(case.adapter, download=False).commit == commit


def test_an_unknown_model_or_revision_is_refused(hub, folder):
    hub.publish(REPO, folder)
    assert_refused("owner/typo", "owner/typo", "no such model")
    assert_refused(REPO, REPO, "no revision v9", revision="v9")
    assert_refused(REPO, "is no revision", revision="../main")


@pytest.mark.parametrize("name", [exhaustive("base-bf16"), "gguf-q4-k-m"])
def test_a_gated_model_needs_its_token(hub, monkeypatch, name):
    case = corpus.case(name)
    hub.publish(REPO, case.folder)
    hub.tokens[REPO] = "accepted"
    assert_refused(REPO, REPO, "gated", "HF_TOKEN")
    monkeypatch.setenv("HF_TOKEN", "accepted")
    assert_same(REPO, case.path)


def test_the_cache_serves_when_the_hub_does_not(hub, folder, tiny_checkpoint):
    hub.publish(REPO, folder)
    hub.failure = 503
    assert_refused(REPO, REPO, "503")
    hub.failure = None
    plan_checkpoint(REPO)
    hub.failure = 503
    hub.waits.clear()
    assert_same(REPO, tiny_checkpoint, note="cached copy")
    assert hub.waits == []


@pytest.mark.parametrize("status", sampled([401, 403, 429, 503], [401, 503]))
@pytest.mark.parametrize("failing", ["failure", "file_failure"])
def test_a_whole_cached_copy_starts_at_once_though_the_hub_has_moved_on(
    hub, folder, tiny_checkpoint, status, failing
):
    commit = hub.publish(REPO, folder)
    plan_checkpoint(REPO)
    (folder / "README.md").write_text("A new commit")
    hub.publish(REPO, folder)
    setattr(hub, failing, status)
    assert assert_same(REPO, tiny_checkpoint, note=f"HTTP {status}").commit == commit
    assert hub.waits == []


def test_what_transformers_cached_of_a_gated_model_starts_without_its_token(hub, folder):
    (folder / "tokenizer.model").write_text("not needed beside tokenizer.json")
    hub.publish(REPO, folder)
    for name in (*SMALL_FILES, "model.safetensors"):
        hf_hub_download(REPO, name)
    hub.tokens[REPO] = "expired"
    assert_same(REPO, folder, note="cached copy")


@pytest.mark.parametrize("status", [429, 504])
def test_every_request_outlasts_a_passing_failure(hub, folder, status):
    hub.publish(REPO, folder)
    hub.first_failure = status
    assert_same(REPO, folder)
    assert hub.waits


def test_one_cached_type_does_not_end_the_retries_for_another(hub, tmp_path):
    clean = corpus.case("gguf-q4-k-m").path
    (tmp_path / "repo").mkdir()
    for kind in ("Q4_K_M", "Q8_0"):
        shutil.copy(clean, tmp_path / "repo" / f"x-{kind}.gguf")
    hub.publish(REPO, tmp_path / "repo")
    plan_checkpoint(f"{REPO}:Q4_K_M")
    hub.requests.clear()
    hub.first_failure = 429
    assert_same(f"{REPO}:Q8_0", clean)


def test_netrc_does_not_replace_the_token(hub, folder, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("default login someone password other")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    hub.publish(REPO, folder)
    hub.tokens[REPO] = "anyone"
    assert_same(REPO, folder)


def test_a_redirect_to_storage_keeps_the_range_and_drops_the_token(hub, folder):
    with serve_hub() as hub.storage:
        for host in (hub, hub.storage):
            host.publish(REPO, folder)
        assert plan_checkpoint(REPO, download=False).config.layers == 2
    assert hub.storage.downloaded() == SMALL_FILES
    assert hub.storage.bytes_sent("model.safetensors") > 0
    assert (hub.credentials, hub.storage.credentials) == ({"Bearer anyone"}, {None})


@pytest.mark.slow
def test_ssl_cert_file_is_trusted(folder, tmp_path):
    tls, certificate = loopback_tls(tmp_path)
    with serve_hub(tls) as hub:
        hub.publish(REPO, folder)
        variables = {
            **{name: value for name, value in os.environ.items() if not name.startswith("HF_")},
            "HF_ENDPOINT": hub.url,
            "HF_HOME": tmp_path / "home",
            "no_proxy": "127.0.0.1",
            "SSL_CERT_FILE": certificate,
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        plan = f"from halfbyte.runtime.planner import plan_checkpoint as p; p({REPO!r})"
        subprocess.run([sys.executable, "-c", plan], env=variables, check=True)
        assert {ranged for name, _, ranged in hub.sent if "safetensors" in name} == {True, False}


@pytest.mark.parametrize(
    "name", ["gptq-4bit-g32-act-order", *map(exhaustive, ["ct-w4a16-asym", "bnb-nf4-lora"])]
)
def test_range_requests_do_not_grow_with_the_layers(hub, copy_case, name):
    folder, layers = copy_case(name).path, 8
    with edit_tensors(folder) as tensors:
        for key in [key for key in tensors if ".layers.0." in key]:
            copies = (key.replace(".0.", f".{layer}.") for layer in range(layers))
            tensors.update(dict.fromkeys(copies, tensors[key]))
    with edit_json(folder / "config.json") as config:
        config["num_hidden_layers"] = layers
    hub.publish(REPO, folder)
    assert plan_checkpoint(REPO, download=False).formats() == plan_checkpoint(folder).formats()
    # Two for the header, and two for each of the four shapes of matrix.
    assert 0 < sum(ranged for _, _, ranged in hub.sent) <= 10


def test_damage_in_a_layer_that_was_not_sampled_is_found_after_the_download(hub, copy_case):
    folder = copy_case("gptq-4bit-g32-act-order").path
    with edit_tensors(folder) as tensors:
        tensors["model.layers.1.mlp.down_proj.g_idx"][3] = 999
    hub.publish(REPO, folder)
    assert_refused(REPO, "layers.1.mlp.down_proj.g_idx")


def test_a_named_tokenizer_costs_no_weights_and_is_there_offline(hub, folder, monkeypatch):
    hub.publish(REPO, folder)
    files = plan_checkpoint(folder, tokenizer=REPO).tokenizer.files
    assert {name for name, _, _ in hub.sent} == files.keys() == SMALL_FILES - {"config.json"}
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert plan_checkpoint(folder, tokenizer=REPO).tokenizer.files == files


def test_an_empty_file_on_the_hub_is_called_that(hub, folder):
    (folder / "model.safetensors").write_bytes(b"")
    hub.publish(REPO, folder)
    assert_refused(REPO, "model.safetensors is empty")


def test_an_address_selects_its_revision_and_file(hub, folder):
    gguf = corpus.case("gguf-q4-k-m")
    hub.publish("owner/x.gguf", folder)
    hub.publish("owner/x.gguf", gguf.folder, "v2")
    assert_same("hf.co/owner/x.gguf", folder)
    address = f"https://huggingface.co/owner/x.gguf/blob/v2/{gguf.path.name}"
    assert_same(address, gguf.path)
    assert_refused(address, "v2", "--revision is v3", revision="v3")


def test_an_adapter_beside_the_weights_is_judged_once_they_are_here(hub, copy_case):
    case = copy_case("bnb-nf4-lora")
    hub.publish(REPO, shutil.copytree(case.adapter, case.path, dirs_exist_ok=True))
    assert "Once they are downloaded" in plan_checkpoint(REPO, download=False).notes[0]
    assert plan_checkpoint(REPO).adapter == REPO


def test_a_cached_copy_never_serves_the_base_for_lack_of_its_adapter(hub, folder, monkeypatch):
    (folder / "adapter_config.json").write_text("{}")
    hub.publish(REPO, folder)
    for name in (*SMALL_FILES, "model.safetensors", "adapter_config.json"):
        hf_hub_download(REPO, name)
    hub.failure = 503
    assert_refused(REPO, "not the adapter's weights", "--adapter none")
    assert_same(REPO, folder, note="cached copy", adapter="none")
    hub.failure = None
    plan_checkpoint(REPO)  # which learns that the config is only a leftover
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_same(REPO, folder)


def test_offline_mode_says_what_is_not_cached(hub, folder, monkeypatch):
    hub.publish(REPO, folder)
    plan_checkpoint(REPO, download=False)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_refused(REPO, REPO, "HF_HUB_OFFLINE")


def test_looking_at_a_newer_commit_keeps_the_cached_one_usable(hub, folder, tmp_path, monkeypatch):
    hub.publish(REPO, folder)
    plan_checkpoint(REPO)
    hub.publish(REPO, write_tiny(tmp_path / "newer", seed=1))
    plan_checkpoint(REPO, download=False)
    plan_checkpoint(folder, tokenizer=REPO)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_same(REPO, folder)
