"""`pull`, `list` and `rm`, against a hub on loopback and a cache of the test's own."""

import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants, hf_hub_download, scan_cache_dir

from halfbyte import LLM
from halfbyte.cli.main import run
from halfbyte.errors import CheckpointError
from tests.checkpoint.test_hub import hub  # noqa: F401
from tests.support import corpus

REPO = "owner/model"
FILES = {
    "m-Q4_K_M.gguf": b"four",
    "m-UD-Q4_K_M.gguf": b"four",
    "Q8_0/m-Q8_0-00001-of-00002.gguf": b"eight",
    "Q8_0/m-Q8_0-00002-of-00002.gguf": b"more",
}


@pytest.fixture
def halfbyte(hub, capsys):  # noqa: F811
    def output(*arguments):
        assert run(arguments) == 0
        return capsys.readouterr().out

    output.hub = hub
    return output


@pytest.fixture
def cached(halfbyte, tmp_path):
    """Two revisions of `FILES` in the cache, and a fork that has the same commits."""
    for name, content in FILES.items():
        (path := tmp_path / "repo" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    for repo, revision in ((REPO, "main"), (REPO, "old"), ("fork/model", "old")):
        halfbyte.hub.publish(repo, tmp_path / "repo", revision)
        for name in FILES:
            hf_hub_download(repo, name, revision=revision)
    return contents()


def contents():
    """Returns what every cached file holds, by its repository, revision and name."""
    cache = scan_cache_dir(constants.HF_HUB_CACHE)
    assert not cache.warnings
    return {
        (repo.repo_id, ref, file.file_path.relative_to(each.snapshot_path).as_posix()): (
            file.file_path.read_bytes()
        )
        for repo in cache.repos
        for ref, each in repo.refs.items()
        for file in each.files
    }


def names(listing):
    return [line.split()[0] for line in listing.splitlines()[1:]]


@pytest.mark.slow
def test_a_pulled_model_is_listed_and_runs_offline(
    halfbyte, trained_checkpoint, tmp_path, monkeypatch
):
    assert halfbyte("list") == ""
    (folder := tmp_path / "gguf").mkdir()
    shutil.copy(corpus.case("gguf-q4-k-m").path, folder / "m-Q4_K_M.gguf")
    (folder / "m-Q8_0.gguf").write_bytes(b"not wanted")
    halfbyte.hub.publish("owner/gguf", folder)
    halfbyte.hub.publish(REPO, trained_checkpoint)
    halfbyte("pull", "hf.co/owner/gguf")
    halfbyte("inspect", REPO)
    assert halfbyte("list").splitlines()[-1].endswith("incomplete")
    halfbyte("pull", REPO)
    listed = names(listing := halfbyte("list"))
    assert (listed, "incomplete" in listing) == (["owner/gguf:Q4_K_M", REPO], False)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for name in listed:
        assert "Paris" in LLM(name, threads=1).chat("What is the capital of France?").text
    halfbyte("rm", *listed)
    assert not list(Path(constants.HF_HUB_CACHE).glob("models--*"))


@pytest.mark.parametrize(
    ("arguments", "goes"),
    [
        ([f"{REPO}:q4_k_m"], lambda _, name: name == "m-Q4_K_M.gguf"),  # its twin keeps the blob
        ([f"hf.co/{REPO}:Q8_0"], lambda _, name: "Q8_0" in name),
        ([REPO, "--revision", "old"], lambda ref, _: ref == "old"),
        ([f"hf://{REPO}@old/m-Q4_K_M.gguf"], lambda *file: file == ("old", "m-Q4_K_M.gguf")),
        ([REPO, f"{REPO}:Q8_0"], lambda *_: True),
    ],
)
def test_rm_deletes_what_is_named_and_says_so(halfbyte, cached, arguments, goes):
    said = halfbyte("rm", *arguments)
    kept = {key: data for key, data in cached.items() if key[0] != REPO or not goes(*key[1:])}
    assert contents() == kept
    folder = Path(constants.HF_HUB_CACHE, "models--owner--model")
    blobs = {blob.read_bytes() for blob in folder.glob("blobs/*")}
    assert blobs == {data for key, data in kept.items() if key[0] == REPO}
    assert f"Deleted {folder}" in said


@pytest.mark.parametrize(
    "wrong",
    [f"{REPO}:Q4", f"{REPO}:latest", f"{REPO}:", f"hf://{REPO}/README.md", "owner/mode", "."],
)
@pytest.mark.slow
def test_rm_deletes_nothing_if_any_name_is_not_exact(halfbyte, cached, wrong):
    with pytest.raises(CheckpointError, match="is not in the hub's cache"):
        halfbyte("rm", "fork/model", wrong)
    assert contents() == cached


@pytest.mark.slow
def test_rm_follows_no_link_out_of_the_cache_and_takes_a_damaged_repository(
    halfbyte, cached, tmp_path
):
    (own := tmp_path / "own.gguf").write_bytes(b"mine")
    snapshot = next(Path(constants.HF_HUB_CACHE).glob("models--owner--model/snapshots/*"))
    (snapshot / "m-F16.gguf").symlink_to(own)
    halfbyte("rm", f"{REPO}:F16")
    assert (contents(), own.read_bytes()) == (cached, b"mine")
    (snapshot / "broken").symlink_to(tmp_path / "nothing")
    assert halfbyte("list").split()[-2:] == [REPO, "damaged"]
    halfbyte("rm", REPO)
    assert names(halfbyte("list")) == [f"fork/model:{x}" for x in ("Q4_K_M", "Q8_0", "UD-Q4_K_M")]
