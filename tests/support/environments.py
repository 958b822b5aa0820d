"""Virtual environments for third-party tools whose dependencies we do not want in our own."""

import hashlib
import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

CACHE = Path(__file__).parents[2] / "build" / "environments"
NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
}


def environment(name, *requirements, inherit=False):
    """The Python of an environment that has `requirements`, made once and kept under build/.

    With `inherit` it also sees our own packages, so that PyTorch is not installed twice.
    """
    recipe = repr((sys.prefix, sys.version, requirements, inherit))
    folder = CACHE / f"{name}-{hashlib.sha256(recipe.encode()).hexdigest()[:8]}"
    python, complete = folder / "bin" / "python", folder / "complete"
    if not complete.exists():
        venv.create(folder, clear=True, symlinks=True, with_pip=True)
        if inherit:
            packages = Path(sysconfig.get_path("purelib", "venv", vars={"base": str(folder)}))
            (packages / "inherited.pth").write_text(sysconfig.get_path("purelib"))
        run(python, "-m", "pip", "install", "--quiet", "--no-compile", *requirements)
        complete.touch()
    return python


def run(*command, cwd=None, **variables):
    """Run a tool with its telemetry off, and give its output; a failure shows all of it."""
    result = subprocess.run(
        [str(part) for part in command],
        cwd=cwd,
        env=os.environ | NO_TELEMETRY | variables,
        capture_output=True,
        text=True,
        timeout=1200,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
