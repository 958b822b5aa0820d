"""Real ranks: they start and stop by themselves, and no failure hangs or leaves any behind."""

import gc
import io
import os
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager

import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file, save_file

from halfbyte import LLM, CheckpointError, Sampling
from halfbyte.backends.protocol import BackendOptions
from halfbyte.errors import EngineError
from halfbyte.runtime import loader
from halfbyte.runtime.ranks import processes
from halfbyte.runtime.ranks.messages import Call, Placement
from halfbyte.runtime.ranks.processes import RankProcesses
from tests.parallel.models import GREEDY, ODD_MODELS, PROMPT, outputs
from tests.support.hub import serve_hub
from tests.support.server import HALFBYTE, PATIENCE, is_gone, start_server, wait_until

LONG = Sampling(temperature=0, max_tokens=1900, ignore_eos=True)
SCRIPT = """
import sys, halfbyte
llm = halfbyte.LLM(sys.argv[1], device="cpu", precision="exact", tensor_parallel_size=2)
sampling = halfbyte.Sampling(temperature=0, max_tokens=4, ignore_eos=True)
print(llm.generate([[1, 5, 9]], sampling)[0].token_ids, "torch" in sys.modules, flush=True)
input()
"""


def ranks_of(pid=None):
    """In order. Only this test's own descendants."""
    found = []
    for child in psutil.Process(pid).children(recursive=True):
        try:
            if "halfbyte.runtime.ranks.worker" in (command := child.cmdline()):
                found.append((command[-2], child))
        except psutil.Error:
            continue
    return [child for _, child in sorted(found, key=lambda pair: pair[0])]


def load(model):
    """There are no drafts, with which a long answer could end before it is disturbed."""
    return LLM(model, device="cpu", threads=1, tensor_parallel_size=2, draft="off")


@contextmanager
def meanwhile(action):
    thread = threading.Thread(target=action)
    thread.start()
    yield
    thread.join()


def once_both_have_started(action):
    return meanwhile(lambda: action(wait_until(lambda: len(r := ranks_of()) == 2 and r, "ranks")))


@contextmanager
def script(tmp_path, model, text=SCRIPT):
    """A file with no `__main__` guard, in a folder of its own for temporary files."""
    (tmp_path / "script.py").write_text(text)
    (tmp_path / "tmp").mkdir()
    with subprocess.Popen(
        [sys.executable, tmp_path / "script.py", model],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"TMPDIR": str(tmp_path / "tmp")},
    ) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture(autouse=True)
def nothing_is_left():
    yield
    assert ranks_of() == []
    wait_until(
        lambda: not any("halfbyte-ranks" in thread.name for thread in threading.enumerate()),
        "the ranks' threads to end",
    )


@pytest.mark.slow
def test_a_plain_script_runs_ranks_on_loopback_and_leaves_nothing(tmp_path, tiny_checkpoint):
    expected = outputs(tiny_checkpoint, 1, [1, 5, 9])[1]
    with script(tmp_path, tiny_checkpoint) as process:
        assert process.stdout.readline() == f"{expected} False\n"
        ranks = ranks_of(process.pid)
        sockets = [socket for rank in ranks for socket in rank.net_connections()]
        assert len(ranks) == 2
        assert sockets
        assert {socket.laddr.ip for socket in sockets} <= {"127.0.0.1", "::1"}
        assert psutil.Process(process.pid).net_connections() == []
        assert (process.communicate("\n", PATIENCE)[0], process.returncode) == ("", 0)
    assert all(map(is_gone, ranks))
    assert list((tmp_path / "tmp").glob("halfbyte*")) == []


@pytest.mark.slow
@pytest.mark.parametrize("when", ["loading", pytest.param("loaded", marks=pytest.mark.exhaustive)])
def test_ranks_follow_a_parent_that_is_killed(tmp_path, tiny_checkpoint, when):
    with script(tmp_path, tiny_checkpoint) as process:
        if when == "loaded":
            process.stdout.readline()
        ranks = wait_until(lambda: len(found := ranks_of(process.pid)) == 2 and found, "ranks")
        process.kill()
    wait_until(lambda: all(map(is_gone, ranks)), "the ranks to end")
    assert list((tmp_path / "tmp").glob("halfbyte*")) == []


@pytest.mark.slow
@pytest.mark.parametrize("victim", [pytest.param(0, marks=pytest.mark.exhaustive), 1])
def test_a_death_fails_the_requests_under_way_and_all_later_ones(tiny_checkpoint, victim):
    with load(tiny_checkpoint) as llm:
        ranks, streams = ranks_of(), [llm.stream([1, token], LONG) for token in (50, 60, 70)]
        for stream in streams:
            next(stream)
        sentence = rf"Rank {victim} of 2 \(process {ranks[victim].pid}\) was killed .* again\.$"
        ranks[victim].suspend()  # so that the other is in mid-step, waiting for its sum
        threading.Timer(0.5, ranks[victim].kill).start()
        for stream in streams:
            with pytest.raises(EngineError, match=sentence):
                list(stream)
        wait_until(lambda: all(map(is_gone, ranks)), "the other rank to end")
        with pytest.raises(EngineError, match=sentence):
            llm.generate([PROMPT], GREEDY)
        with pytest.raises(EngineError, match=sentence):
            llm.logits(PROMPT)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["is suspended", "uses no CPU time"])
def test_a_stuck_rank_fails_its_request(tiny_checkpoint, monkeypatch, how):
    monkeypatch.setattr(processes, "_STUCK_CHECKS", 4)
    with load(tiny_checkpoint) as llm:
        ranks, call = ranks_of(), RankProcesses.call
        if how == "is suspended":
            ranks[1].suspend()
        else:  # the first waits for a sum in a step of which the second never hears
            monkeypatch.setattr(RankProcesses, "call", lambda self, calls: call(self, calls[:1]))
        with pytest.raises(EngineError, match=rf"ank 1 of 2 .* no progress for 4 s.* {how}\."):
            llm.generate([PROMPT], GREEDY)
        wait_until(lambda: all(map(is_gone, ranks)), "the ranks to end")


@pytest.mark.slow
def test_a_death_while_idle_ends_the_server_with_the_reason(tiny_checkpoint):
    with start_server(tiny_checkpoint, "--device", "cpu", "--num-shard", 2) as server:
        request = {"prompt": PROMPT, "max_tokens": 3, "ignore_eos": True}
        assert server.post("/v1/completions", request).json()["usage"]["completion_tokens"] == 3
        everyone = server.children()
        ranks_of(server.process.pid)[1].kill()
        assert server.process.wait(PATIENCE) != 0
        assert "Rank 1 of 2" in server.log
        wait_until(lambda: all(map(is_gone, everyone)), "every process to end")


@pytest.mark.slow
def test_a_death_while_loading_is_reported(tiny_checkpoint):
    with (
        once_both_have_started(lambda ranks: ranks[1].kill()),
        pytest.raises(EngineError, match=r"Rank 1 of 2 .* was killed"),
    ):
        load(tiny_checkpoint)


@pytest.mark.slow
def test_ctrl_c_while_loading_stops_the_ranks(tiny_checkpoint):
    with (
        once_both_have_started(lambda _: os.kill(os.getpid(), signal.SIGINT)),
        pytest.raises(KeyboardInterrupt),
    ):
        load(tiny_checkpoint)


def test_a_rank_that_is_killed_while_loading_would_leave_the_cursor_visible(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    with loader._progress(loader.QUIET_BELOW_BYTES):
        so_far = terminal.getvalue()
    assert so_far.rfind("\x1b[?25h") > so_far.rfind("\x1b[?25l")


@pytest.mark.slow
def test_damage_that_loading_finds_is_refused_as_on_one_rank(tmp_path):
    file = ODD_MODELS["5 groups, 3 KV heads"](tmp_path) / "model.safetensors"
    tensors = load_file(file)
    tensors["model.layers.1.mlp.up_proj.scales"][0, -1] = np.nan
    save_file(tensors, file)
    with pytest.raises(CheckpointError) as alone:
        LLM(tmp_path, device="cpu", threads=1)
    with pytest.raises(CheckpointError) as split:
        load(tmp_path)
    assert str(split.value) == str(alone.value)


@pytest.mark.slow
def test_an_exception_in_one_rank_ends_all_and_is_logged(caplog):
    ranks = RankProcesses([Placement("cpu", BackendOptions(threads=1))] * 2)
    with pytest.raises(EngineError, match="Rank 0 of 2 failed with KeyError: 7"):
        ranks.call([Call("result", (7,), answered=True)])
    wait_until(lambda: ranks_of() == [], "the ranks to end")
    assert "Traceback" in caplog.text


def test_ranks_import_from_folders_added_at_run_time_but_not_the_working_one(tmp_path, monkeypatch):
    for name in ("added", "working"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "torch.py").write_text(f"raise ImportError('the {name} torch')")
        monkeypatch.syspath_prepend(tmp_path / name)
    monkeypatch.chdir(tmp_path / "working")
    ranks = RankProcesses([Placement("cpu", BackendOptions(threads=1))])
    with pytest.raises(EngineError, match="the added torch"):
        ranks.call([Call("result", (7,), answered=True)])
    wait_until(lambda: ranks_of() == [], "the rank to end")


def test_the_server_hears_of_a_death_before_any_request_fails():
    """Or a client that retries at once would be sent to the same replica."""
    heard = []
    ranks = RankProcesses([Placement("cpu", BackendOptions(threads=1))])
    ranks.on_failure = lambda error: heard.append(ranks.check() or str(error))
    wait_until(ranks_of, "the rank")[0].kill()
    with pytest.raises(EngineError, match="was killed") as failure:
        ranks.call([Call("result", (7,), answered=True)])
    assert heard == [str(failure.value)]


def test_a_call_that_cannot_be_sent_is_a_failure_that_the_server_hears_of():
    heard = []
    ranks = RankProcesses([Placement("cpu", BackendOptions(threads=1))])
    ranks.on_failure = heard.append
    ranks.call([Call("release", (threading.Lock(),))])
    assert "could not be reached" in str(wait_until(lambda: heard, "the failure")[0])


@pytest.fixture
def callers_process_group(monkeypatch):
    """As under torchrun. It must still work afterwards."""
    import torch
    import torch.distributed as dist

    loopback = "lo0" if psutil.MACOS else "lo"
    for name, value in {"RANK": "5", "WORLD_SIZE": "8", "GLOO_SOCKET_IFNAME": loopback}.items():
        monkeypatch.setenv(name, value)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
        dist.all_reduce(ones := torch.ones(2))
        assert (dist.get_world_size(), ones.tolist()) == (1, [1, 1])
    finally:
        dist.destroy_process_group()


@pytest.mark.slow
@pytest.mark.usefixtures("callers_process_group")
def test_ranks_outlive_ctrl_c_and_a_fork_but_not_their_llm(tiny_checkpoint):
    llm = load(tiny_checkpoint)
    expected = llm.generate([PROMPT], GREEDY)
    for delay in (0.05, 0.11, 0.17):
        threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            list(map(llm.generate, [[PROMPT]] * 5, [LONG] * 5))
        assert llm.generate([PROMPT], GREEDY) == expected

    if (child := os.fork()) == 0:
        try:
            with pytest.raises(EngineError, match="after a fork"):
                llm.logits(PROMPT)
            llm.close()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert llm.generate([PROMPT], GREEDY) == expected
    del llm
    gc.collect()


@pytest.mark.slow
def test_a_hub_model_is_downloaded_once_and_only_for_a_count_that_works(tmp_path, tiny_checkpoint):
    size = (tiny_checkpoint / "model.safetensors").stat().st_size
    with serve_hub() as hub:
        hub.publish("owner/model", tiny_checkpoint)
        variables = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "HF_HOME": str(tmp_path)}

        def generate(count):
            options = ["--device", "cpu", "--max-tokens", "2", "--num-shard", count]
            return subprocess.run(
                [*HALFBYTE, "generate", "owner/model", "Hello", *options],
                env=os.environ | variables | {"HF_HUB_CACHE": str(tmp_path / "cache")},
                capture_output=True,
                text=True,
                timeout=PATIENCE,
            )

        assert "1 to 4 it runs" in generate("5").stderr
        assert hub.bytes_sent("model.safetensors") < size / 4
        assert (result := generate("2")).returncode == 0, result.stderr
        assert size <= hub.bytes_sent("model.safetensors") < 1.5 * size
