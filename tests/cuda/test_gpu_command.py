"""`python -m benchmarks.gpu` works from a bare copy of the tree, on a machine with little else."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support.corpus import REPOSITORY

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
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        if not package.name.startswith(ABSENT) and package.suffix != ".pth":
            (site / package.name).symlink_to(package)

    result = subprocess.run(
        [packages / "bin" / "python", "-m", "benchmarks.gpu", "--tiny"],
        cwd=tree,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    for expected in ("1 passed", "cuBLAS", "PyTorch int4  ", "generated tokens/s", "prompt tokens"):
        assert expected in result.stdout
    assert "plain PyTorch" not in result.stdout + result.stderr
