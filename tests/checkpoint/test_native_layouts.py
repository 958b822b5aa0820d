"""Mistral's own layout, OpenNMT-py's, and pickled state dicts."""

import os
import pickle
import zipfile
from contextlib import contextmanager

import numpy as np
import pytest
from safetensors.numpy import load_file

from halfbyte import LLM, Sampling
from halfbyte.runtime.planner import plan_checkpoint
from tests.checkpoint.outcomes import (
    assert_refused,
    assert_same,
    assert_same_weights,
    contents,
    edit_json,
    edit_tensors,
)
from tests.models.twins import write_consolidated
from tests.support import corpus
from tests.support.tiny import write_tiny

ONMT = "onmt-awq-gemm"


@contextmanager
def edit_pickle(path):
    """For a file of the corpus that holds no tensors."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    name = next(name for name in members if name.endswith("data.pkl"))
    saved = pickle.loads(members[name])
    yield saved
    with zipfile.ZipFile(path, "w") as archive:
        for member, content in (members | {name: pickle.dumps(saved, protocol=2)}).items():
            archive.writestr(member, content)


def save_with_torch(folder, source, target):
    import torch

    tensors = {name: torch.from_numpy(v) for name, v in load_file(folder / source).items()}
    torch.save(tensors, folder / target)
    (folder / source).unlink()


@pytest.mark.parametrize("name", ["pytorch_model.bin", "llama-7b-4bit.pt"])
def test_a_pickled_state_dict_loads(folder, tiny_checkpoint, name):
    save_with_torch(folder, "model.safetensors", name)
    (folder / "training_args.bin").write_text("not weights")
    assert_same(folder, tiny_checkpoint)


@pytest.mark.parametrize("pickled", [False, True])
def test_mistrals_layout_equals_its_twin(tmp_path, pickled):
    source = write_tiny(tmp_path / "source", "mistral", hidden_size=160, head_dim=32)
    native = write_consolidated(source, tmp_path / "native")
    if pickled:
        save_with_torch(native, "consolidated.safetensors", "consolidated.00.pth")
    assert_same(native, source)


@pytest.mark.parametrize(
    ("params", "word"),
    [
        ({"moe": {"num_experts": 8}}, "experts"),
        ({"model_type": "mamba"}, "mamba"),
        ({"hidden_dim": None, "multiple_of": 256}, "Meta"),
        ({"use_scaled_rope": True}, "use_scaled_rope"),
        ({"norm_eps": None}, "norm_eps"),
    ],
)
def test_params_of_another_kind_of_model_are_refused(folder, tmp_path, params, word):
    native = write_consolidated(folder, tmp_path / "native")
    with edit_json(native / "params.json") as saved:
        saved |= params
    assert_refused(native, "params.json", word)


@pytest.mark.parametrize("given", ["", f"tiny-{ONMT}.pt", f"tiny-{ONMT}.00.safetensors"])
def test_opennmt_equals_its_awq_source(copy_case, given):
    folder = copy_case(ONMT).folder
    (folder / "config.json").write_text("{}")
    plan = plan_checkpoint(folder / given)
    assert_same_weights(plan, plan_checkpoint(corpus.case("awq-gemm-g128").path))
    assert plan.tokenizer.onmt_vocab["src"][3] == "<blank>"


def test_opennmt_takes_and_gives_ordinary_text():
    prompt, sampling = "The old lighthouse\nstood on", Sampling(temperature=0, max_tokens=40)
    results = []
    for name in (ONMT, "awq-gemm-g128"):
        with LLM(corpus.case(name).path, precision="exact", threads=1) as llm:
            ids = llm.tokenize(prompt)
            only_newlines = Sampling(max_tokens=2, allowed_token_ids=[3 + ord("\n")])
            assert llm.generate([prompt], only_newlines)[0].text == "\n\n"
            results.append((ids, llm.generate([prompt], sampling)[0].text))
    assert results[0] == results[1]


def test_opennmts_window_is_followed_and_shown():
    plan = plan_checkpoint(corpus.case(ONMT).path)
    assert plan.config.windows == (4096, 4096)
    assert any("window is 4096" in note for note in plan.notes)


def test_opennmts_head_bias_is_applied_unless_it_is_zero(copy_case):
    case = copy_case(ONMT)
    with edit_tensors(case.folder, f"tiny-{ONMT}.00.safetensors") as tensors:
        tensors["generator.bias"] = np.ones(512, np.float16)
    assert contents(plan_checkpoint(case.path))["head.bias"].tolist() == [1] * 512


def test_an_early_opennmt_file_is_interleaved(copy_case):
    case = copy_case(ONMT)
    stored = plan_checkpoint(case.path).layers[0].matrix("k").load().dequantize()
    with edit_pickle(case.path) as saved:
        del saved["opt"].rotary_interleave, saved["opt"].rotary_theta
    plan = plan_checkpoint(case.path)
    assert plan.config.attention[0].rope.theta == 10000
    np.testing.assert_array_equal(
        plan.layers[0].matrix("k").load().dequantize()[:32], stored[:64:2]
    )


@pytest.mark.parametrize(
    ("key", "value", "word"),
    [
        ("decoder_type", "transformer", "translation"),
        ("num_experts", 8, "experts"),
        ("layer_norm", "standard", "layer_norm"),
        ("max_relative_positions", -2, "max_relative_positions"),
        ("rotary_dim", 32, "rotary_dim"),
        ("parallel_residual", True, "parallel_residual"),
    ],
)
def test_other_opennmt_models_are_refused(copy_case, key, value, word):
    case = copy_case(ONMT)
    with edit_pickle(case.path) as saved:
        setattr(saved["opt"], key, value)
    assert_refused(case.path, word)


@pytest.mark.parametrize(
    ("removed", "word"), [(f"tiny-{ONMT}.00.safetensors",) * 2, (f"tiny-{ONMT}.pt", ".pt file")]
)
def test_half_of_an_opennmt_checkpoint_names_the_other(copy_case, removed, word):
    folder = copy_case(ONMT).folder
    (folder / removed).unlink()
    assert_refused(folder, word)


def test_pickled_code_is_refused_and_not_run(copy_case, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    case = copy_case(ONMT)
    with edit_pickle(case.path) as saved:
        saved["opt"].data = MakesFolder()
    assert_refused(case.path, "mkdir")
    assert not (tmp_path / "ran").exists()
