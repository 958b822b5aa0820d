"""Grammars combine, and what one costs to check, compile or follow falls on its own request."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import psutil
import pytest
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from halfbyte import LLM, RequestError, Sampling
from halfbyte.engine import grammar, grammar_check, matcher
from halfbyte.engine.engine import Engine
from halfbyte.engine.matcher import Compiler
from halfbyte.engine.messages import EngineRequest
from halfbyte.engine.shortest_first import ShortestFirst
from halfbyte.frontend.request import Request
from halfbyte.llm import request_path
from tests.support.pretend import continuation, finish, make_engine, tokens_of

END, OPEN, CLOSE, PLAIN_OPEN, PLAIN_CLOSE, ACROSS = range(256, 262)
SCHEMA = {"type": "object", "properties": {"name": {"type": "integer"}}, "required": ["name"]}
ANSWER = '{"name": 1}'
AMBIGUOUS = 'start: e "!"\ne: e e | e e e | C\nC: /[a-z ]/'


class Vocabulary:
    tokens = (
        *(bytes([byte]) for byte in range(256)),
        *(b"</s>", b"[THINK]", b"[/THINK]", b"<think>", b"</think>", b">\n\n{"),
    )
    special_token_ids = (END, OPEN, CLOSE)
    eos_token_id, bos_token_id = END, None

    def __call__(self, text):
        return list(text)


@pytest.fixture(scope="module")
def compiler():
    return Compiler(lambda: LLTokenizer(TokenizerWrapper(Vocabulary())))


def allows(compiler, source, *parts):
    """Says whether these texts and ids make a whole output."""
    follower = compiler.matcher(source, None)
    ids = [token for part in parts for token in ([part] if type(part) is int else part.encode())]
    for token in (*ids, END):
        if not follower.next.result().allowed[token // 32] >> token % 32 & 1:
            return False
        follower.accept(token)
    return True


@pytest.mark.parametrize(
    "make",
    [
        lambda: grammar.from_json_schema(SCHEMA),
        lambda: grammar.from_regex(r'\{"name": \d\}'),
        lambda: grammar.from_choice((ANSWER, "no")),
        lambda: grammar.from_lark_or_gbnf(f"root ::= {json.dumps(ANSWER)}"),
        lambda: grammar.either(grammar.from_choice(("no",)), grammar.from_json_schema(SCHEMA)),
    ],
    ids=["schema", "regex", "choice", "gbnf", "either"],
)
@pytest.mark.parametrize(
    ("opening", "closing"), [(OPEN, CLOSE), (PLAIN_OPEN, PLAIN_CLOSE), ("<t>", "</t>")]
)
def test_a_grammar_holds_after_the_thought(compiler, make, opening, closing):
    optional = grammar.after_thought(make(), opening, closing)
    assert allows(compiler, optional, ANSWER)
    assert allows(compiler, optional, opening, "é }{\n", closing, "\n\n", ANSWER)
    assert allows(compiler, optional, opening, closing, ANSWER)
    assert not allows(compiler, optional, opening, "hm", closing, "hm", closing, ANSWER)
    assert not allows(compiler, optional, opening, ANSWER)
    assert not allows(compiler, optional, "hm", closing, ANSWER)
    opened = grammar.after_thought(make(), None, closing)
    assert allows(compiler, opened, "hm", closing, ANSWER)
    assert not allows(compiler, opened, ANSWER)


def test_only_the_real_marker_ends_a_thought_but_a_text_may_end_within_a_token(compiler):
    schema = grammar.from_json_schema(SCHEMA)
    assert not allows(
        compiler, grammar.after_thought(schema, None, PLAIN_CLOSE), "</think>", ANSWER
    )
    assert allows(compiler, grammar.after_thought(schema, None, "</t>"), "</t", ACROSS, ANSWER[1:])


def test_either_grammar_may_be_followed_although_they_begin_alike(compiler):
    call = '{"name": "f"}'
    both = grammar.either(grammar.from_choice((call,)), grammar.from_json_schema(SCHEMA))
    assert allows(compiler, both, call)
    assert allows(compiler, both, ANSWER)
    assert not allows(compiler, both, '{"name": "g"}')


def workers():
    children = psutil.Process().children()
    return [child for child in children if child.is_running() and "grammar" in str(child.cmdline())]


@pytest.mark.slow
def test_one_worker_checks_every_schema_until_one_overruns():
    def check(number):
        return grammar.from_json_schema({"const": f"kept {number}"})

    check(0)
    (worker,) = workers()
    with ThreadPoolExecutor(8) as threads:
        assert all(f"kept {n}" in made[0] for n, made in enumerate(threads.map(check, range(32))))
    with pytest.raises(RequestError, match="cannot be enforced"):
        grammar.from_regex("(kept")
    assert workers() == [worker]

    slow = {"allOf": [{"type": "string", "pattern": f".*{i}.*y"} for i in range(300)]}
    with pytest.raises(RequestError, match="too complex"):
        grammar.from_json_schema(slow)
    assert not worker.is_running()
    check(33)
    (worker,) = workers()
    with pytest.raises(RequestError, match="too complex"):
        grammar.from_json_schema(slow)
    assert workers() == [worker], "a refusal is remembered too"

    worker.kill()
    assert check(34), "a worker that died while idle is no grammar's fault"


def test_the_smallest_waiting_job_goes_first():
    queue, started, go, order = ShortestFirst("test"), threading.Event(), threading.Event(), []
    queue.submit(9, lambda: started.set() or go.wait())
    started.wait()
    futures = [queue.submit(size, lambda size=size: order.append(size)) for size in (5, 7, 1)]
    go.set()
    assert [future.result() for future in futures] == [None] * 3
    assert order == [1, 5, 7]


def test_a_requests_salt_reaches_the_check(tiny_checkpoint, monkeypatch):
    salts = []
    monkeypatch.setattr(grammar, "check", lambda *arguments: salts.append(arguments[2]) or ("", ""))
    formats = {"json_schema": SCHEMA, "regex": "a", "choice": ["a" * 20_000], "grammar": AMBIGUOUS}
    with LLM(tiny_checkpoint, threads=1) as llm:
        for name, value in formats.items():
            request_path(llm)[0].prepare(
                Request(["a"], Sampling(**{name: value}), cache_salt="key")
            )
    assert salts == ["key"] * 4


def test_checking_and_compiling_are_shared_only_under_one_salt(compiler, monkeypatch):
    asked, takes = [], grammar_check._Worker.takes
    grammar.from_regex("a running worker")
    monkeypatch.setattr(grammar_check._Worker, "takes", lambda *a: asked.append(a) or takes(*a))
    compiled, new = [], matcher.new_matcher
    monkeypatch.setattr(matcher, "new_matcher", lambda *a: compiled.append(a) or new(*a))
    counts = []
    for salt in ("a", "a", "b", None, "b"):
        compiler.matcher(grammar.from_regex("secret", salt=salt), salt).next.result()
        counts.append((len(asked), len(compiled)))
    assert counts == [(1, 1), (1, 1), (2, 2), (3, 3), (3, 3)]


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("stuck_at", [0, 3], ids=["compiling", "a later mask"])
def test_other_requests_end_while_a_mask_does_not(monkeypatch, stuck_at, overlaps):
    go, masks, mask_of = threading.Event(), [], matcher._mask_of

    def stalling(parsers):
        mask = mask_of(parsers)
        masks.append(mask)
        if len(masks) == 2 + stuck_at:
            go.wait()
        return mask

    class Letters(Vocabulary):
        tokens = (*Vocabulary.tokens[:256], *[b"a"] * 744)  # the pretend model ignores masks
        special_token_ids = (999,)
        eos_token_id = 999

    monkeypatch.setattr(matcher, "_mask_of", stalling)
    runner = make_engine(overlaps=overlaps).runner
    engine = Engine(runner, lambda: LLTokenizer(TokenizerWrapper(Letters())), 0)
    prompt = next((n,) for n in range(999) if min(continuation((n,), 6)) > 256)
    known = EngineRequest(0, prompt, 1, grammar=("start: /[ab]+/",))
    finish(engine, known)
    engine.add(EngineRequest(1, prompt, 6, grammar=("start: /[ab]*/",)))
    updates = []
    try:
        while len(masks) < 2 + stuck_at:
            updates += engine.step()
        engine.add(EngineRequest(2, (5,), 20))
        engine.add(replace(known, max_tokens=6))
        while {update.id for update in updates if update.finish} != {0, 2}:
            updates += engine.step()
        assert sum(update.id == 1 for update in updates) == stuck_at
    finally:
        go.set()
    updates += finish(engine)[1]
    for number in (0, 1):
        assert tokens_of(one for one in updates if one.id == number) == continuation(prompt, 6)


def test_a_grammar_holds_up_no_forward_pass_and_each_draw_has_its_own_mask(monkeypatch):
    class Alternating(Vocabulary):
        tokens = (*Vocabulary.tokens[:256], *[b"a", b"b"] * 372)
        special_token_ids = (999,)
        eos_token_id = 999

    def letters(ids):
        return b"".join(Alternating.tokens[token] for token in ids)

    monkeypatch.setattr("halfbyte.engine.engine._HIDDEN_WAIT_SECONDS", 60)  # no mask is late
    monkeypatch.setattr(matcher, "_SLOW_MASK_SECONDS", ())
    runner = make_engine(overlaps=True).runner
    engine = Engine(runner, lambda: LLTokenizer(TokenizerWrapper(Alternating())), 0)
    prompt = next((n,) for n in range(999) if letters(continuation((n,), 4)) == b"abab")
    finish(engine, EngineRequest(0, prompt, 4, grammar=("start: /([ac][bd])+/",)))
    assert (runner.stand_ins, len(runner.batches)) == (3, 4)
    assert [draw.allowed[256 // 32] & 0b11 for draw in runner.draws] == [0b01, 0b10] * 2


def test_slow_masks_give_the_same_tokens_beside_others_as_alone(tiny_checkpoint, monkeypatch):
    with LLM(tiny_checkpoint, threads=1) as llm:
        bias = {3 + ord("!"): -100}
        slow = Sampling(grammar=AMBIGUOUS, max_tokens=12, seed=1, logprobs=0, logit_bias=bias)
        plain = Sampling(max_tokens=30, ignore_eos=True, logprobs=0)
        alone = llm.generate("a", slow) * 2 + llm.generate("b", plain)
        monkeypatch.setattr(matcher, "_SLOW_MASK_SECONDS", (0,))
        assert llm.generate(["a", "a", "b"], [slow, slow, plain]) == alone


def test_a_slow_token_is_consumed_while_python_goes_on(compiler):
    ((parser, _),) = compiler.matcher((AMBIGUOUS,), None).next.result().parsers
    parser = parser.deep_copy()
    parser.consume_tokens([ord("a")] * 100)

    def is_being_consumed():
        try:
            parser.is_stopped()
        except RuntimeError:  # llguidance lends a parser to one thread at a time
            return True
        return False

    def consume():
        for _ in range(50):
            if not seen.is_set():
                matcher._consume_beside_python(parser, ord("a"))

    seen, thread = threading.Event(), threading.Thread(target=consume)
    thread.start()
    while thread.is_alive() and not seen.is_set():
        if is_being_consumed():
            seen.set()
    thread.join()
    assert seen.is_set()


def test_a_draft_that_breaks_the_shared_lexer_fails_no_request(compiler, monkeypatch):
    limits = LLParserLimits(max_lexer_states=40, precompute_large_lexemes=False)
    monkeypatch.setattr(matcher, "new_matcher", partial(LLMatcher, log_level=0, limits=limits))
    source = ('start: "<" ("a" /[0-9]+/ | "b" /[xy]*x[xy]{9}/)',)
    costly = b"bxxyxyyxxxyxyyyyxxxxxyyxyxyxxyyyxyxxyyxxxxxxyyyyyy"
    drafted, beside, at_fault = (compiler.matcher(source, None) for _ in range(3))
    drafted.accept(ord("<"))
    assert "lexer" in str(drafted.look_ahead([*costly]).exception())
    for follower, text in (drafted, b"a1"), (beside, b"<a1"):
        for token in text:
            follower.accept(token)
        assert follower.next.result().allows(END)
    with pytest.raises(RequestError, match="lexer"):
        [at_fault.accept(token) for token in b"<" + costly]


def test_a_run_of_forced_tokens_is_worked_out_once(compiler, monkeypatch):
    asked, forced_by = [], matcher._forced_by
    monkeypatch.setattr(matcher, "_SLOW_MASK_SECONDS", ())
    monkeypatch.setattr(matcher, "_forced_by", lambda mask: asked.append(mask) or forced_by(mask))
    text = b"no choice at all"
    follower = compiler.matcher(grammar.from_choice((text.decode(),)), None)
    for length, token in enumerate(text[:-1], 1):
        follower.accept(token)
        assert bytes(follower.next.result().forced) == text[length:]
    assert len(asked) == 1
