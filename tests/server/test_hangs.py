"""/health tells an engine that hangs from one that is slow."""

import pytest

from tests.support.server import PATIENCE, error_in, read_reply, start_server, wait_until

BODY = {"prompt": [5, 6, 7], "max_tokens": 2, "ignore_eos": True}
# The watchdog counts checks, which come 20 times as fast here. Files named by their verb make the
# engine's next step work or sleep until they are removed.
SITE = """
import os, sys, time
from halfbyte.runtime import supervisor
supervisor.CHECK_SECONDS = 0.05
if "halfbyte.server.engine_worker" in sys.orig_argv:
    from halfbyte.engine.engine import Engine
    def step(self, *arguments, step=Engine.step):
        while os.path.exists("work"):
            pass
        if os.path.exists("sleep"):
            time.sleep(600)
        return step(self, *arguments)
    Engine.step = step
"""


@pytest.fixture
def server(tiny_checkpoint, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SITE)
    with start_server(tiny_checkpoint, env={"PYTHONPATH": str(tmp_path)}, cwd=tmp_path) as running:
        yield running


@pytest.mark.slow
def test_a_long_step_is_healthy_and_a_suspended_or_stuck_engine_is_not(server, tmp_path):
    (engine,) = server.children()
    (tmp_path / "work").touch()
    slow = server.send("POST", "/v1/completions", BODY)
    enough = sum(engine.cpu_times()[:2]) + 1.5  # 30 checks, or more on a busy machine
    wait_until(lambda: sum(engine.cpu_times()[:2]) > enough, "a long step")
    assert "no progress" not in server.log
    (tmp_path / "work").unlink()
    assert read_reply(slow).status == 200

    engine.suspend()
    wait_until(lambda: server.get("/health").status == 503, "the health check to fail")
    assert "suspended" in error_in(server.post("/v1/completions", BODY))
    engine.resume()
    wait_until(lambda: server.get("/health").status == 200, "the health check to pass")
    assert server.log.count("ERROR") == 1

    (tmp_path / "sleep").touch()
    stuck = server.send("POST", "/v1/completions", BODY)
    wait_until(lambda: server.get("/health").status == 503, "the health check to fail")
    assert "uses no CPU time" in error_in(read_reply(stuck))
    assert server.process.wait(PATIENCE) == 1
