"""`python -m benchmarks.gpu` works from a bare copy of the tree, and notices a race."""

import os
import shutil
import subprocess
import sys
import sysconfig
from itertools import count
from pathlib import Path

import pytest
import torch

from benchmarks.gpu import checkpoint, repeats
from benchmarks.gpu.__main__ import PARTS, run_parts
from halfbyte.backends.cuda import gemm, plain_gemm
from tests.support.corpus import REPOSITORY
from tests.support.cuda import fallbacks

ABSENT = (
    *("halfbyte", "_halfbyte", "_editable", "fastapi", "starlette", "uvicorn", "pydantic"),
    *("mistral_common", "llguidance", "gguf", "openai", "ray", "jsonschema"),
)


@pytest.mark.slow
def test_it_needs_neither_the_native_module_nor_the_servers_dependencies(tmp_path):
    tree, packages = tmp_path / "tree", tmp_path / "packages"
    for part in ("src", "tests", "benchmarks"):
        shutil.copytree(REPOSITORY / part, tree / part, ignore=shutil.ignore_patterns("*.so"))
    shutil.copy(REPOSITORY / "pyproject.toml", tree)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", packages], check=True)
    site = Path(sysconfig.get_path("purelib", "venv", vars={"base": str(packages)}))
    for package in Path(pytest.__file__).parents[1].iterdir():
        if not package.name.startswith(ABSENT) and package.suffix != ".pth":
            (site / package.name).symlink_to(package)

    result = subprocess.run(
        [packages / "bin" / "python", "-m", "benchmarks.gpu", "--tiny", "--only", *PARTS[:5]],
        cwd=tree,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    report = (tree / "gpu-report.md").read_text(encoding="utf-8")
    assert report.strip("`\n") in result.stdout
    parts = (
        "Triton 3.",
        "1 passed",
        "6 of 6 cases passed",
        "PyTorch int4  ",
        "penalty",
        "mix_experts by Triton kernels: 1 of 1",
        "qwen3_moe with 1 layers",
        "All passed",
    )
    assert [part for part in parts if part not in report] == []
    assert "plain PyTorch" not in result.stdout + result.stderr


@pytest.mark.exhaustive
@pytest.mark.parametrize("part", PARTS[5:])
def test_the_other_families_run_on_the_kernels(part, tmp_path, quick_start, capsys, caplog):
    assert run_parts([part], tmp_path, tiny=True) == []
    assert "paged_attention by Triton kernels: 1 of 1" in capsys.readouterr().out
    assert fallbacks(caplog) == []


def test_the_repeats_fail_on_a_race_that_agrees_with_the_plain_version(
    tmp_path, monkeypatch, capsys
):
    calls = count()

    def racing(x, weights, card, **_):
        out = plain_gemm.linear(x, weights, card)
        out.view(torch.uint8)[0, 0] ^= next(calls) == 70
        return out

    monkeypatch.setattr(gemm, "linear", racing)
    monkeypatch.setattr(repeats, "TINY_REPEATS", repeats.REPEATS)
    monkeypatch.setattr(repeats, "TINY_STEPS", ())
    assert not repeats.report(checkpoint.write(tmp_path, checkpoint.TOY), tiny=True)
    [line] = [line for line in capsys.readouterr().out.splitlines() if "FAILED" in line]
    assert line.endswith("gives other bits in 1 of 100 repeats")
