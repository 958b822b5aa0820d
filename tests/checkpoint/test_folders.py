"""What downloads, quantizers and training scripts leave in a folder."""

import shutil

import pytest

from halfbyte.runtime.planner import plan_checkpoint
from tests.checkpoint.outcomes import (
    LFS_POINTER,
    assert_refused,
    assert_same,
    edit_json,
    edit_tensors,
    shard,
)
from tests.models.twins import write_consolidated
from tests.support.tiny import write_tiny

INDEX = "model.safetensors.index.json"


@pytest.mark.parametrize(
    "name", ["absent", "./a/b", "/no/such", "tests/b.gguf", "a/b/c", "x" * 999]
)
def test_a_missing_path_is_refused_without_asking_the_hub(name):
    assert_refused(name, name, "does not exist")


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_a_file_stands_for_its_checkpoint(folder, tiny_checkpoint, name):
    assert_same(folder / name, tiny_checkpoint)


def test_a_path_may_hold_colons_brackets_and_a_tilde(tmp_path, tiny_checkpoint, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write_tiny(tmp_path / "run [1]:12")
    assert_same("~/run [1]:12/", tiny_checkpoint)


def test_a_revision_of_a_local_folder_is_reported_as_ignored(folder, tiny_checkpoint):
    assert_same(folder, tiny_checkpoint, revision="gptq-4bit-32g", note="gptq-4bit-32g")


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_an_lfs_pointer_is_refused(folder, name):
    (folder / name).write_text(LFS_POINTER)
    assert_refused(folder, name, "LFS", "git lfs pull")


def test_a_truncated_file_is_refused_with_both_sizes(folder):
    path = folder / "model.safetensors"
    whole = path.read_bytes()
    path.write_bytes(whole[:-100])
    message = assert_refused(folder, path.name).replace(",", "")
    assert str(len(whole)) in message
    assert str(len(whole) - 100) in message


def test_a_preallocated_download_is_refused(folder):
    (folder / "model.safetensors.aria2").touch()
    assert_refused(folder, "model.safetensors", "still being downloaded")


def test_an_unfinished_download_is_named(folder):
    (folder / "model.safetensors").rename(folder / "model.safetensors.crdownload")
    assert_refused(folder, "Finish downloading model.safetensors.crdownload")


def test_a_link_to_a_deleted_blob_is_refused(folder):
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors").symlink_to(folder / "gone")
    assert_refused(folder, "model.safetensors", "cannot be read")


@pytest.mark.parametrize("index", [True, False])
def test_shards_load_from_the_folder_or_from_any_of_them(folder, tiny_checkpoint, index):
    names = shard(folder, 3)
    if not index:
        (folder / INDEX).unlink()
    assert_same(folder, tiny_checkpoint)
    assert_same(folder / names[1], tiny_checkpoint)


@pytest.mark.parametrize("index", [True, False])
@pytest.mark.parametrize("absent", [[0], [2], [1, 2]])
def test_an_absent_shard_is_refused(folder, index, absent):
    names = shard(folder, 3)
    for number in absent:
        (folder / names[number]).unlink()
    if not index:
        (folder / INDEX).unlink()
    assert_refused(folder, names[absent[0]])


def test_an_index_without_any_shard_names_the_first(folder):
    names = shard(folder, 2)
    for name in names:
        (folder / name).unlink()
    assert_refused(folder, names[0])


@pytest.mark.parametrize("old_tensor_names", [False, True])
def test_an_index_with_old_shard_names_is_ignored(folder, tiny_checkpoint, old_tensor_names):
    shard(folder, 2)
    with edit_json(folder / INDEX) as index:
        index["weight_map"] = {
            "old." * old_tensor_names + name: "model-00001-of-00007.safetensors"
            for name in index["weight_map"]
        }
    assert_same(folder, tiny_checkpoint, note=INDEX)


def test_a_renamed_shard_is_found(folder, tiny_checkpoint):
    names = shard(folder, 2)
    (folder / names[1]).rename(folder / "second.safetensors")
    assert_same(folder, tiny_checkpoint, note=INDEX)


def test_the_index_chooses_among_shards_of_two_saves(folder, tmp_path, tiny_checkpoint):
    shard(folder, 3)
    older = write_tiny(tmp_path / "older", seed=1)
    for name in shard(older, 2):
        shutil.copy(older / name, folder)
    assert_same(folder, tiny_checkpoint, note="not model-00001-of-00002")
    (folder / INDEX).unlink()
    assert_refused(folder, "several sets", "00001-of-00002", "00001-of-00003")


def test_shards_saved_over_a_single_file_replace_it(folder, tmp_path, tiny_checkpoint):
    shard(folder, 2)
    shutil.copy(write_tiny(tmp_path / "older", seed=1) / "model.safetensors", folder)
    assert_same(folder, tiny_checkpoint, note="not model.safetensors")


def test_a_single_file_saved_over_shards_outranks_their_index(folder, tiny_checkpoint):
    for name in shard(folder, 2):
        (folder / name).unlink()
    write_tiny(folder)
    assert_same(folder, tiny_checkpoint, note=INDEX)


def test_a_file_in_a_subfolder_is_not_read_with_the_outer_config(folder):
    write_tiny(folder / "checkpoint-500", rope_theta=1e6)
    assert_refused(f"{folder}:checkpoint-500/model.safetensors", "subfolder")


def test_an_older_save_does_not_stand_in_for_an_unfinished_one(folder, tmp_path):
    names = shard(folder, 3)
    (folder / names[2]).unlink()
    older = write_tiny(tmp_path / "older", seed=1)
    for name in shard(older, 2):
        shutil.copy(older / name, folder)
    assert_refused(folder, names[2])


def test_a_tensor_in_two_shards_is_refused(folder):
    first, second = shard(folder, 2)
    with edit_tensors(folder, first) as a, edit_tensors(folder, second) as b:
        name = next(iter(a))
        b[name] = a[name]
    assert_refused(folder, name, first, second)


@pytest.mark.parametrize("target", ["../outside.safetensors", "a/../../outside.safetensors", None])
def test_an_index_cannot_name_a_file_outside(folder, target):
    first, _ = shard(folder, 2)
    outside = (folder / first).rename(folder.parent / "outside.safetensors")
    with edit_json(folder / INDEX) as index:
        for name, file in index["weight_map"].items():
            index["weight_map"][name] = (target or str(outside)) if file == first else file
    assert_refused(folder, "outside.safetensors", "outside the checkpoint")


@pytest.mark.parametrize("weight_map", [None, {}, [], {"a": 1}, {"a": None}])
def test_a_malformed_index_is_refused(folder, weight_map):
    shard(folder, 2)
    with edit_json(folder / INDEX) as index:
        index["weight_map"] = weight_map
    assert_refused(folder, INDEX)


@pytest.mark.parametrize("form", ["single", "sharded", "sharded without index"])
def test_one_set_is_read_when_mistrals_layout_is_there_too(folder, tmp_path, tiny_checkpoint, form):
    native = write_consolidated(write_tiny(tmp_path / "other", seed=1), tmp_path / "native")
    shutil.copytree(native, folder, dirs_exist_ok=True)
    if form != "single":
        shard(folder, 2)
    if form == "sharded without index":
        (folder / INDEX).unlink()
    assert_same(folder, tiny_checkpoint, note="not consolidated.safetensors")


@pytest.mark.parametrize("keep_params", [True, False])
def test_mistrals_layout_is_read_when_the_shards_were_not_downloaded(tmp_path, keep_params):
    clean = write_tiny(tmp_path / "clean", "mistral")
    folder = write_tiny(tmp_path / "model", "mistral")
    shutil.copytree(write_consolidated(clean, tmp_path / "native"), folder, dirs_exist_ok=True)
    for name in shard(folder, 2) + ["params.json"] * (not keep_params):
        (folder / name).unlink()
    assert assert_same(folder, clean).layout == "Mistral"


def test_a_quantizers_own_file_name_is_found(folder, tiny_checkpoint):
    (folder / "model.safetensors").rename(folder / "gptq_model-4bit-128g.safetensors")
    assert_same(folder, tiny_checkpoint)


def test_training_leftovers_are_never_opened(folder, tiny_checkpoint):
    (folder / "model.safetensors").rename(folder / "weights.safetensors")
    write_tiny(folder / "checkpoint-500", seed=1)
    for name in (
        "optimizer.pt",
        "optimizer.safetensors",
        "scheduler.pt",
        "rng_state_0.pth",
        "training_args.bin",
        "trainer_state.json",
        "._weights.safetensors",
        "value_head.safetensors",
    ):
        (folder / name).write_text("not weights")
    with edit_json(folder / "config.json") as config:
        config |= {"use_cache": False, "attention_dropout": 0.1, "pretraining_tp": 2}
        config |= {"max_length": 20, "top_k": 50, "gradient_checkpointing": True}
    plan = assert_same(folder, tiny_checkpoint)
    assert plan.generation == plan_checkpoint(tiny_checkpoint).generation


def test_a_training_run_gives_its_latest_checkpoint(tmp_path):
    for step in (500, 1000):
        write_tiny(tmp_path / f"checkpoint-{step}")
    (tmp_path / "training_args.bin").write_text("not weights")
    assert "checkpoint-1000 is used" in plan_checkpoint(tmp_path).notes[0]


def test_weights_without_a_config_are_refused(folder):
    (folder / "config.json").unlink()
    assert_refused(folder, "config.json")


def test_an_empty_folder_is_refused(tmp_path):
    assert_refused(tmp_path, "no weights")


def test_tokenizer_files_keep_their_names_behind_links(folder, tmp_path):
    blob = tmp_path / "0a1b2c"
    blob.write_text("pieces")
    (folder / "tokenizer.model.v3").symlink_to(blob)
    files = plan_checkpoint(folder).tokenizer.files
    assert set(files) == {"tokenizer.json", "tokenizer_config.json", "tokenizer.model.v3"}
    assert files["tokenizer.model.v3"].name == "tokenizer.model.v3"
