"""Hub ids, through the real client, against a hub on loopback."""

import shutil

import pytest
from huggingface_hub import constants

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
from tests.support.seeing import seeing_config, write_mmproj
from tests.support.tiny import write_tiny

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
        monkeypatch.setenv("HF_TOKEN", "anyone")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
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
@pytest.mark.parametrize("lists_sizes", [True, False])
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


@pytest.mark.parametrize(("kind", "fetched"), [("pixtral", {"mmproj-F16.gguf"}), ("mlp", set())])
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
    assert_same(case.path, clean, adapter="owner/tuned")


def test_unsloths_signature_is_not_taken_for_the_bases_revision(hub, copy_case):
    case = copy_case("bnb-nf4-lora")
    clean = plan_checkpoint(case.path, adapter=case.adapter)
    with edit_json(case.adapter / "adapter_config.json") as config:
        config |= {"base_model_name_or_path": REPO, "revision": "unsloth"}
    hub.publish(REPO, case.path)
    assert_same(case.adapter, clean, note=REPO)


def test_an_unknown_model_or_revision_is_refused(hub, folder):
    hub.publish(REPO, folder)
    assert_refused("owner/typo", "owner/typo", "no such model")
    assert_refused(REPO, REPO, "no revision v9", revision="v9")
    assert_refused(REPO, "is no revision", revision="../main")


@pytest.mark.parametrize("name", ["base-bf16", "gguf-q4-k-m"])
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
    assert_same(REPO, tiny_checkpoint, note="cached copy")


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
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_same(REPO, folder)
