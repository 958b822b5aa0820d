"""Installing as users do, into an empty environment, and running away from the checkout."""

import os
import subprocess
import venv
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]


def run(*command, cwd, env=None):
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run("make", "wheel", f"DIST={folder}", cwd=ROOT)
    [wheel] = folder.iterdir()
    return wheel


def test_the_wheel_is_for_any_python_and_holds_what_is_not_python(wheel):
    assert "-cp311-abi3-manylinux_" in wheel.name
    names = zipfile.ZipFile(wheel).namelist()
    page = [path for path in (ROOT / "src/halfbyte/server/page").rglob("*") if path.is_file()]
    assert {path.relative_to(ROOT / "src").as_posix() for path in page} <= set(names)
    assert {"halfbyte/py.typed", "halfbyte/server/page/vendor/LICENSE.markdown-it"} <= set(names)
    assert [name for name in names if ".so" in name] == ["halfbyte/_native.abi3.so"]


@pytest.fixture(scope="module")
def git_url():
    if not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", ["wheel", pytest.param("git_url", marks=pytest.mark.exhaustive)])
def test_the_base_install_answers_without_pytorch(request, source, trained_checkpoint, tmp_path):
    venv.create(tmp_path / "env", with_pip=True)
    programs = tmp_path / "env" / "bin"
    bare = os.environ | {"PATH": str(programs)}  # with no compiler
    install = programs / "pip", "install", "--no-compile", request.getfixturevalue(source)
    run(*install, cwd=tmp_path, env=bare if source == "wheel" else None)
    assert "torch" not in run(programs / "pip", "freeze", cwd=tmp_path)
    question = "What is the capital of France?"
    answer = run(
        programs / "halfbyte", "generate", trained_checkpoint, question, cwd=tmp_path, env=bare
    )
    assert answer.strip() == "The capital of France is Paris."
