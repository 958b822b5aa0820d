"""Signals and forks in the caller's program lose nothing, and are not mistaken for anything."""

import os
import signal
import threading
from contextlib import contextmanager

import pytest
from jinja2 import Template

from halfbyte import LLM, Sampling
from halfbyte.engine.caches import Caches
from halfbyte.engine.sequence import Sequence
from halfbyte.errors import EngineError
from halfbyte.frontend.generation import Choice
from halfbyte.frontend.interrupts import interruptible
from halfbyte.llm import request_path
from halfbyte.runtime.runner import Runner

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")

SHORT = Sampling(max_tokens=8, ignore_eos=True, logprobs=0)


@pytest.fixture(scope="module")
def llm(tiny_checkpoint):
    with LLM(tiny_checkpoint, threads=1, draft="off") as llm:  # a step for each token
        yield llm


@contextmanager
def handling(handler):
    previous = signal.signal(signal.SIGUSR1, handler)
    try:
        yield
        assert signal.getsignal(signal.SIGUSR1) is handler
    finally:
        signal.signal(signal.SIGUSR1, previous)


def raising(error):
    def handler(*_):
        raise error

    return handling(handler)


def after_each_call(patch, owner, name, then):
    original = getattr(owner, name)

    def followed(*arguments, **keywords):
        result = original(*arguments, **keywords)
        then()
        return result

    patch.setattr(owner, name, followed)


@pytest.mark.parametrize("kind", [TimeoutError, SystemExit])
@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (Runner, "forward"),
        (Runner, "draw"),
        (Caches, "commit"),
        (Sequence, "next_draw"),
        (Sequence, "accept"),
        (Choice, "advance"),
    ],
)
def test_a_handlers_exception_ends_its_call_and_no_other(llm, monkeypatch, owner, name, kind):
    expected, error = llm.generate("a", SHORT)[0].text, kind()
    other = llm.stream("a", SHORT)
    first = next(other)
    with raising(error), monkeypatch.context() as patch:
        after_each_call(patch, owner, name, lambda: signal.raise_signal(signal.SIGUSR1))
        with pytest.raises(kind) as raised:
            llm.generate(["b", "c"], SHORT)
    assert raised.value is error
    assert first + "".join(other) == expected
    assert request_path(llm)[1].engine.stats().blocks_used == 0


@pytest.mark.parametrize("method", ["generate", "chat", "stream", "tokenize", "logits"])
def test_a_handlers_exception_is_not_taken_for_a_templates_refusal(llm, monkeypatch, method):
    after_each_call(
        monkeypatch, Template, "new_context", lambda: signal.raise_signal(signal.SIGUSR1)
    )
    with raising(TimeoutError("mine")), pytest.raises(TimeoutError, match="mine"):
        getattr(llm, method)([{"role": "user", "content": "Hi"}])


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_handlers_exception_is_not_lost_in_a_finalizer(llm, monkeypatch):
    class Garbage:
        def __del__(self):
            signal.raise_signal(signal.SIGUSR1)

    after_each_call(monkeypatch, Runner, "forward", Garbage)
    before = request_path(llm)[1].engine.stats().steps
    with raising(TimeoutError()), pytest.raises(TimeoutError):
        llm.generate("a", SHORT)
    assert request_path(llm)[1].engine.stats().steps - before <= 1


def test_a_second_ctrl_c_ends_a_clean_up_outside_a_step():
    reached = []

    @interruptible
    def stubborn():
        try:
            signal.raise_signal(signal.SIGUSR1)
        except KeyboardInterrupt:
            reached.append("clean-up")
            signal.raise_signal(signal.SIGUSR1)
            reached.append("its end")

    with raising(KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        stubborn()
    assert reached == ["clean-up"]


def test_a_handler_that_returns_runs_every_time_and_changes_nothing(llm, monkeypatch):
    expected, calls = llm.generate("a", SHORT), []
    after_each_call(monkeypatch, Caches, "commit", lambda: signal.raise_signal(signal.SIGUSR1))
    with handling(lambda number, _: calls.append(number)):
        assert llm.generate("a", SHORT) == expected
    assert calls == [signal.SIGUSR1] * SHORT.max_tokens


def in_a_child(check):
    """Forks, and says whether the check passed there. A child that hangs is killed."""
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(240)
            os._exit(0 if check() else 1)
        finally:
            os._exit(2)
    return os.waitpid(child, 0)[1] == 0


def fails(call, words):
    with pytest.raises(EngineError, match=words):
        call()
    return True


@pytest.mark.parametrize("fields", [{"ignore_eos": True}, {"regex": "[ab]{200}"}], ids=str)
def test_a_child_that_is_forked_beside_a_generating_thread_generates(llm, monkeypatch, fields):
    sampling = Sampling(max_tokens=20, **fields)
    expected, results, stepping = llm.generate("a", sampling), [], threading.Event()
    stop = threading.Event()

    def keep_generating():
        while not stop.is_set():
            results.append(llm.generate("a", sampling))

    def works():
        answered = llm.generate("a", sampling) == expected
        return answered and not request_path(llm)[1].engine.busy

    after_each_call(monkeypatch, Runner, "forward", stepping.set)
    thread = threading.Thread(target=keep_generating)
    thread.start()
    stepping.wait()
    outcomes = [in_a_child(works) for _ in range(3)]
    stop.set()
    thread.join()
    assert outcomes == [True] * 3
    assert results == [expected] * len(results)


def test_a_stream_that_was_open_at_a_fork_fails_in_the_child_and_goes_on_in_the_parent(llm):
    expected, stream = llm.generate("a", SHORT)[0].text, llm.stream("a", SHORT)
    first = next(stream)
    assert in_a_child(lambda: fails(lambda: list(stream), "forked"))
    assert first + "".join(stream) == expected


def test_a_child_that_is_forked_within_a_step_is_told_so(llm, monkeypatch):
    outcomes = []

    def refused():
        return fails(lambda: llm.generate("a"), "middle of a step")

    after_each_call(monkeypatch, Runner, "forward", lambda: outcomes.append(in_a_child(refused)))
    llm.generate("a", Sampling(max_tokens=1))
    assert outcomes == [True]
