"""Installing as users do, into an empty environment, and running away from the checkout."""

import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Made from the sdist, so that whatever the sdist lacks shows."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT, cwd=folder)
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_what_is_not_python(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    assert {"halfbyte/py.typed", "halfbyte/server/chat.html"} <= set(names)
    assert sum(name.endswith(".so") for name in names) == 1


@pytest.fixture(scope="module")
def git_url():
    if not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", ["wheel", pytest.param("git_url", marks=pytest.mark.exhaustive)])
def test_the_base_install_answers_without_pytorch(request, source, trained_checkpoint, tmp_path):
    venv.create(tmp_path / "env", with_pip=True)
    programs = tmp_path / "env" / "bin"
    run(programs / "pip", "install", "--no-compile", request.getfixturevalue(source), cwd=tmp_path)
    assert "torch" not in run(programs / "pip", "freeze", cwd=tmp_path)
    question = "What is the capital of France?"
    answer = run(programs / "halfbyte", "generate", trained_checkpoint, question, cwd=tmp_path)
    assert answer.strip() == "The capital of France is Paris."
