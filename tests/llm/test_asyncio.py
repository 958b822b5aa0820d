"""The asyncio calls give what the plain ones do, share their steps, and leave nothing behind."""

import asyncio
import signal
import socket
import subprocess
import sys
import threading
from dataclasses import replace

import pytest

from halfbyte import LLM, RequestError, Sampling
from halfbyte.llm import request_path
from halfbyte.runtime.runner import Runner
from tests.engine.test_interrupts_and_forks import after_each_call, in_a_child
from tests.support import corpus

SHORT = Sampling(seed=1, max_tokens=30, ignore_eos=True, logprobs=0)
LONG = replace(SHORT, max_tokens=2000)


@pytest.fixture(scope="module")
def llm(tiny_checkpoint):
    with LLM(tiny_checkpoint, threads=1, draft="off") as llm:  # a step for each token
        yield llm


def stats(llm):
    return request_path(llm)[1].engine.stats()


def wait_for_the_thread():
    for thread in threading.enumerate():
        if thread.name == "halfbyte-steps":
            thread.join(120)
            assert not thread.is_alive()


@pytest.fixture
def assert_cut_short(llm):
    """Checks, with no further call, that the `LONG` outputs were stopped and their blocks freed."""
    before = stats(llm).generated_tokens

    def check():
        wait_for_the_thread()
        assert stats(llm).blocks_used == 0
        assert stats(llm).generated_tokens - before < LONG.max_tokens

    return check


async def joined(stream):
    return "".join([piece async for piece in stream])


def test_each_call_gives_what_its_namesake_does(llm):
    async def main():
        stream = llm.astream("a", SHORT)
        calls = llm.agenerate(["a", "b"], SHORT, n=2), llm.achat("Hi", SHORT), joined(stream)
        return *await asyncio.gather(*calls), stream.completion, await llm.agenerate([])

    whole = llm.generate(["a", "b"], SHORT, n=2)
    assert asyncio.run(main()) == (whole, llm.chat("Hi", SHORT), whole[0].text, whole[0], [])


def test_concurrent_calls_share_steps_and_the_loop_takes_none(llm, monkeypatch):
    sampling, threads = replace(SHORT, max_tokens=100), set()
    after_each_call(monkeypatch, Runner, "forward", lambda: threads.add(threading.get_ident()))

    async def main():
        await asyncio.gather(*(llm.agenerate(prompt, sampling) for prompt in "abcdefgh"))

    before = stats(llm).steps
    asyncio.run(main())
    assert stats(llm).steps - before < 400
    assert threading.get_ident() not in threads


@pytest.mark.parametrize("how", ["cancel", "close", "drop"])
def test_an_abandoned_call_frees_its_blocks_and_disturbs_no_other(llm, assert_cut_short, how):
    async def main():
        other, stream = llm.astream("a", SHORT), llm.astream("b", LONG)
        text = await anext(other)
        if how == "cancel":
            task = asyncio.create_task(llm.agenerate(["b", "c"], LONG))
            while request_path(llm)[1].dispatcher.sequences < 2:
                await asyncio.sleep(0)
            task.cancel()
        else:
            await anext(stream)
            await stream.aclose() if how == "close" else (stream := None)
        text += await joined(other)
        await asyncio.to_thread(assert_cut_short)
        return text

    assert asyncio.run(main()) == llm.generate("a", SHORT)[0].text


def test_a_loop_that_is_closed_over_a_stream_stops_it(llm, assert_cut_short):
    loop, stream = asyncio.new_event_loop(), llm.astream("a", LONG)
    loop.run_until_complete(anext(stream))
    loop.close()
    assert_cut_short()


@pytest.mark.slow
def test_a_fastapi_client_that_hangs_up_stops_its_stream(llm, assert_cut_short):
    import uvicorn
    from fastapi import FastAPI
    from fastapi.responses import StreamingResponse

    app = FastAPI()
    app.get("/")(lambda: StreamingResponse(llm.astream("a", LONG)))

    async def main(listener):
        server = uvicorn.Server(uvicorn.Config(app, log_config=None))
        serving = asyncio.create_task(server.serve([listener]))
        reader, writer = await asyncio.open_connection(*listener.getsockname())
        writer.write(b"GET / HTTP/1.1\r\nHost: here\r\n\r\n")
        await reader.readuntil(b"\r\n\r\n")
        await reader.readline()
        writer.close()
        await asyncio.to_thread(assert_cut_short)
        server.should_exit = True
        await serving

    with socket.create_server(("127.0.0.1", 0)) as listener:
        asyncio.run(main(listener))


def test_an_error_names_its_prompt_and_cancels_the_rest(llm, assert_cut_short):
    impossible = Sampling(choice=["a"], allowed_token_ids=[5])
    with pytest.raises(RequestError, match=r"^prompts\[1\]: No token may come next"):
        asyncio.run(llm.agenerate(["a", "b"], [LONG, impossible]))
    with pytest.raises(RequestError, match="empty"):
        asyncio.run(joined(llm.astream([])))
    assert_cut_short()


def test_ctrl_c_ends_a_plain_call_and_not_the_tasks_beside_it(llm, assert_cut_short):
    def interrupt():
        while request_path(llm)[1].dispatcher.sequences < 3:
            pass
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    loop, stream = asyncio.new_event_loop(), llm.astream("a", SHORT)
    first = loop.run_until_complete(anext(stream))
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        llm.generate(["b", "c", "d"], LONG)
    assert first + loop.run_until_complete(joined(stream)) == llm.generate("a", SHORT)[0].text
    loop.close()
    assert_cut_short()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_that_is_forked_beside_a_task_answers_both_ways(llm):
    expected = llm.generate("a", SHORT)

    def works():
        answers = asyncio.run(llm.agenerate("a", SHORT)), llm.generate("a", SHORT)
        wait_for_the_thread()
        return answers == (expected, expected) and stats(llm).blocks_used == 0

    async def main():
        stream = llm.astream("b", LONG)
        await anext(stream)
        worked = in_a_child(works)
        await anext(stream)
        return worked

    assert asyncio.run(main())


def test_closing_the_llm_fails_the_calls_that_wait(tiny_checkpoint):
    async def main():
        with LLM(tiny_checkpoint, threads=1) as llm:
            await anext(stream := llm.astream("a", LONG))
        for call in (joined(stream), llm.achat("Hi")):
            with pytest.raises(RuntimeError, match="closed"):
                await call

    asyncio.run(main())
    wait_for_the_thread()


@pytest.mark.slow
def test_a_program_may_end_while_a_stream_runs(tiny_checkpoint):
    code = f"""if True:
        import asyncio
        from halfbyte import LLM, Sampling
        stream = LLM({str(tiny_checkpoint)!r}, threads=1).astream("a", Sampling(ignore_eos=True))
        loop = asyncio.new_event_loop()
        loop.run_until_complete(anext(stream))
    """
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=120)
    assert (ended.returncode, ended.stderr) == (0, b"")


@pytest.mark.slow
def test_tasks_pick_their_own_adapters():
    case = corpus.case("bnb-nf4-lora")
    llm = LLM(case.path, adapters={"tuned": case.adapter}, threads=1)

    async def main():
        return await asyncio.gather(llm.achat("Hi", SHORT, adapter="tuned"), llm.achat("Hi", SHORT))

    tuned, base = asyncio.run(main())
    assert tuned == llm.chat("Hi", SHORT, adapter="tuned") != base == llm.chat("Hi", SHORT)
