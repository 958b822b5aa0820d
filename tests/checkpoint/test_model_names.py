"""A model's name is taken as other programs and the hub's own pages spell it."""

import pytest

from halfbyte.checkpoint.discovery import choose_weights
from halfbyte.checkpoint.files import Folder
from halfbyte.checkpoint.locate import HubName, parse_hub_name
from halfbyte.errors import CheckpointError

REPO, PAGE = "owner/my.model-7B", "https://huggingface.co/owner/my.model-7B"


@pytest.mark.parametrize(
    ("name", "revision", "choice"),
    [
        (REPO, None, None),
        (f"{REPO}:Q4_K_M", None, "Q4_K_M"),
        (f"{REPO}:latest", None, None),
        (f"{REPO}:Q8_0/x.gguf", None, "Q8_0/x.gguf"),
        (f"{REPO}/x.gguf", None, "x.gguf"),
        (f"hf.co/{REPO}", None, None),
        (f"hf.co/{REPO}:UD-Q4_K_XL", None, "UD-Q4_K_XL"),
        (f"huggingface.co/{REPO}:x.gguf", None, "x.gguf"),
        (f"http://www.HuggingFace.co/{REPO}/", None, None),
        (f"{PAGE}.git", None, None),
        (f"{PAGE}?library=transformers#usage", None, None),
        (f"{PAGE}?show_file_info=x.gguf", None, "x.gguf"),
        (f"{PAGE}/tree/gptq-4bit-32g", "gptq-4bit-32g", None),
        (f"{PAGE}/tree/refs%2Fpr%2F1", "refs/pr/1", None),
        (f"{PAGE}/tree/refs/pr/1/Q8_0/", "refs/pr/1", "Q8_0"),
        (f"{PAGE}/blob/main/config.json", "main", None),
        (f"{PAGE}/resolve/v2/Q8_0/x%20y.gguf?download=true", "v2", "Q8_0/x y.gguf"),
        (f"hf://{REPO}:Q8_0", None, "Q8_0"),
        (f"hf://models/{REPO}@v2/x.gguf", "v2", "x.gguf"),
        (f"https://mirror.example/hub/{REPO}/tree/v2", "v2", None),
    ],
)
def test_each_spelling_names_the_same_repository(monkeypatch, name, revision, choice):
    monkeypatch.setenv("HF_ENDPOINT", "https://mirror.example/hub/")
    assert parse_hub_name(name) == HubName(REPO, revision, choice)


@pytest.mark.parametrize("repo", ["owner/x.gguf", "owner/x.bin", "owner/x.pt", "owner/x.json"])
def test_a_repository_may_be_named_like_a_file(repo):
    assert parse_hub_name(f"{repo}:Q8_0") == HubName(repo, None, "Q8_0")
    assert parse_hub_name(repo) == parse_hub_name(f"hf.co/{repo}") == HubName(repo)


@pytest.mark.parametrize(
    "name",
    [
        *("hf.co/owner", f"hf.co/datasets/{REPO}", f"https://example.com/{REPO}", "llama3:8b"),
        *(f"https://hf.co.example.com/{REPO}", "./a/b.gguf", "../b", "here/typo.gguf"),
    ],
)
def test_other_names_are_not_sent_to_the_hub(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "here").mkdir()
    assert parse_hub_name(name) is None


@pytest.fixture
def files(tmp_path):
    for name in (
        *("x-Q4_K_M.gguf", "x-UD-Q4_K_M.gguf", "x-UD-Q2_K_XL.gguf", "x-BF16.gguf", "x.f16.gguf"),
        *("Q8_0/x-Q8_0.gguf", "mtp-x-Q8_0.gguf", "mmproj-F16.gguf", "awq/config.json"),
    ):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    return Folder(tmp_path)


@pytest.mark.parametrize(
    ("choice", "file"),
    [
        (None, "x-Q4_K_M.gguf"),
        ("q4_k_m", "x-Q4_K_M.gguf"),
        ("UD-Q4_K_M", "x-UD-Q4_K_M.gguf"),
        ("Q2_K_XL", "x-UD-Q2_K_XL.gguf"),
        ("F16", "x.f16.gguf"),
        ("Q8_0", "Q8_0/x-Q8_0.gguf"),
        ("X-q8_0.gguf", "Q8_0/x-Q8_0.gguf"),
    ],
)
def test_a_type_or_a_file_is_chosen_in_any_letter_case(files, choice, file):
    assert choose_weights(files, choice, []) == [file]


@pytest.mark.parametrize(
    ("choice", "words"), [("awq", "subfolder"), ("y.safetensors", "no file y.safetensors")]
)
def test_a_choice_that_is_no_model_is_explained(files, choice, words):
    with pytest.raises(CheckpointError, match=words):
        choose_weights(files, choice, [])
