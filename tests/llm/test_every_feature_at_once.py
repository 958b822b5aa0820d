"""Images, adapters, embeddings, beams, scores and drafts share a small cache, and change no bit."""

import random
import shutil
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from safetensors.numpy import load_file

from halfbyte import LLM, Sampling
from halfbyte.engine.drafts.lookup import Lookup
from halfbyte.engine.drafts.mtp import MtpHead
from halfbyte.engine.messages import Beams
from halfbyte.frontend.request import Request
from halfbyte.llm import request_path
from halfbyte.runtime import memory
from halfbyte.text.chat.conversation import Conversation
from tests.checkpoint.outcomes import edit_tensors
from tests.engine.test_everything_at_once import Interrupting
from tests.models import test_gpt_oss
from tests.support import towers
from tests.support.adapters import write_lora
from tests.support.drafters import Scripted, eager
from tests.support.images import noise, text_part
from tests.support.matrix import exhaustive, slow
from tests.support.mtp import write_with_head
from tests.support.pretend import finish, tokens_of
from tests.support.tiny import write_tiny

CONTEXT = 320
OPTIONS = {"threads": 1, "max_model_len": CONTEXT}
PICTURES = [noise(70, 30), noise(45, 120, seed=1), noise(20, 20, seed=2)]
LONG_ROPE = {
    "original_max_position_embeddings": 80,
    "sliding_window": 50,
    "rope_scaling": {"type": "longrope", "short_factor": [1] * 16, "long_factor": [3] * 16},
}


def write_seeing_with_head(folder):
    head = load_file(write_with_head(folder / "head") / "model.safetensors")
    with edit_tensors(folder := towers.write(folder / "seeing", "qwen3_5")) as tensors:
        tensors |= {name: values for name, values in head.items() if name.startswith("mtp.")}
    return folder


WRITERS = {
    "mtp": write_with_head,
    "long-rope": lambda folder: write_tiny(folder, "phi3", **LONG_ROPE),
    "gpt-oss": lambda folder: test_gpt_oss.write(folder)[0],
    "qwen3_5": write_seeing_with_head,
    "gemma3": lambda folder: towers.write(folder, "gemma3"),
    "gemma4": lambda folder: towers.write(folder, "gemma4"),
    "gemma4_e": lambda folder: towers.write(folder, "gemma4_e"),
}
SAMPLE = {("mtp", 1): pytest.param, ("qwen3_5", 3): slow, ("gemma3", 1): slow}
CASES = [SAMPLE.get((k, seed), exhaustive)(k, seed) for k in WRITERS for seed in range(12)]


def write_adapters(base, folder):
    """One shares the model's pass. The others replace norms, and the ends with larger ones."""
    every = "q_proj", "qkv_proj", "o_proj", "in_proj_qkv", "attn.qkv"
    has_head = any("lm_head" in name for name in load_file(base / "model.safetensors"))
    saved = ["embed_tokens", *["lm_head"] * has_head]
    ends = write_lora(
        base, folder / "ends", ["o_proj"], saved=saved, seed=1, rows=528 if has_head else None
    )
    for file in base.glob("tokenizer*"):
        shutil.copy(file, ends)
    return {
        "plain": write_lora(base, folder / "plain", ["o_proj"], rank=3),
        "norms": write_lora(base, folder / "norms", every, saved=["input_layernorm"], seed=2),
        "ends": ends,
    }


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Gives a way to load a kind of model, and that model with room to spare and no drafts."""

    @cache
    def model(kind, ranks):
        base = WRITERS[kind](folder := tmp_path_factory.mktemp(kind))
        adapters = write_adapters(base, folder)
        options = OPTIONS | {"adapters": adapters, "tensor_parallel_size": ranks, "threads": ranks}
        return lambda **more: LLM(base, **options | more), LLM(base, **options, draft="off")

    return model


def random_requests(rng, frontend, stem):
    """Returns one call's requests. Prompts share their starts and their images with others."""
    frontend = frontend.for_adapter(rng.choice([None, None, "plain", "norms", "ends"]))
    prompt = stem[: rng.choice([1, 31, 33, 64, 79, 150])] + rng.choice([[], [9], stem[:30]])
    if rng.random() < 0.2:
        [choice] = frontend.prepare(Request([prompt], embeds=True)).choices
        return [replace(choice.engine_request, pooling=(rng.choice(["mean", "lasttoken"]),))]
    if frontend.takes_images and rng.random() < 0.6:
        parts = [{"type": "image", "image": one} for one in rng.sample(PICTURES, rng.randint(1, 2))]
        parts.insert(rng.randint(0, 2), text_part(rng.choice(["Well?", "Say what you see. " * 3])))
        prompt = Conversation([{"role": "user", "content": parts}])
    sampling = Sampling(seed=0, max_tokens=rng.choice([1, 8, 40]), ignore_eos=True, logprobs=1)
    plain = Request([prompt], sampling)
    request = rng.choice(
        [
            plain,
            replace(plain, choices=3),
            replace(plain, beams=Beams(2, 2)),
            replace(plain, sampling=replace(sampling, prompt_logprobs=0)),
            replace(plain, sampling=replace(sampling, presence_penalty=1)),
            replace(plain, sampling=replace(sampling, ignore_eos=False, regex="[a-z]{9} is.{30}")),
        ]
    )
    return [choice.engine_request for choice in frontend.prepare(request).choices]


def outcome(updates):
    first, last = updates[0], updates[-1]
    assert last.error is None
    pooled = None if last.pooled is None else last.pooled.tolist()
    scores = list(first.prefill.scores or ())
    return [update.drawn for update in updates], last.finish, last.hypotheses, pooled, scores


def run_ahead(engine):
    """Has the CPU take stand-ins for the tokens of its latest draws, as a GPU does."""
    runner, forward, draw, latest = engine.runner, engine.runner.forward, engine.runner.draw, []

    def filling_in(batch, rows):
        ids = [latest[~token].token if token < 0 else token for token in batch.token_ids]
        return forward(replace(batch, token_ids=np.array(ids, np.int32)), rows)

    def keeping(hidden, draws):
        latest[:] = (sampled := draw(hidden, draws)).result()
        return sampled

    runner.overlaps, runner.forward, runner.draw = True, filling_in, keeping


def check_a_random_load(load, roomy, seed, monkeypatch):
    rng, (frontend, local) = random.Random(seed), request_path(roomy)
    stem = rng.choices(range(5, 500), k=150)
    calls = [random_requests(rng, frontend, stem) for _ in range(14)]
    alone = {
        one.id: finish(local.engine, replace(one, cache_salt=str(one.id)))[one.id]
        for call in calls
        for one in call
    }

    monkeypatch.setattr(memory, "SIDE_POOL_SHARE", rng.choice([0.3, 0.7]))
    least = local.engine.runner.memory.bytes_for(CONTEXT)
    llm = load(
        kv_cache_memory=int(least * rng.choice([1.5, 2, 3])),
        max_num_batched_tokens=rng.choice([6, 40, 100]),
    )
    engine = request_path(llm)[1].engine
    known = Scripted(lambda request: tokens_of(alone[request.id]), 0.8, 512)
    engine.speculator = eager(*rng.choice([[], [known], [known, Lookup(keeps_history=True)]]))
    engine.speculator.has_room_beside = lambda _: rng.random() < 0.7
    if engine.runner.memory.mtp:
        engine.speculator.add_head(MtpHead(engine.runner, engine._caches))
    if seed % 2:
        run_ahead(engine)

    updates = defaultdict(list)
    for _ in range(5_000):
        while calls and rng.random() < 0.2:
            for request in calls.pop():
                engine.add(request)
        if updates and rng.random() < 0.01:
            engine.cancel(victim := rng.choice(sorted(updates)))
            if not updates[victim][-1].finish:
                alone.pop(victim, None)
        with suppress(KeyboardInterrupt):
            for update in engine.step(Interrupting(rng)):
                updates[update.id].append(update)
        engine.check()
        if not (calls or engine.busy):
            break

    assert not engine.busy
    assert engine._caches.held == 0
    for number, expected in alone.items():
        if expected[-1].hypotheses and "beams" in str(updates[number][-1].error):
            continue  # the cache is too small for them
        assert outcome(updates[number]) == outcome(expected)
    llm.close()


@pytest.mark.parametrize(("kind", "seed"), CASES)
def test_each_request_gives_the_bits_that_it_gives_alone(models, kind, seed, monkeypatch):
    check_a_random_load(*models(kind, 1), seed, monkeypatch)


@pytest.mark.exhaustive
@pytest.mark.usefixtures("thread_ranks")
@pytest.mark.parametrize("kind", ["qwen3_5", "gemma4", "gemma4_e"])
def test_so_it_does_on_two_ranks(models, kind, monkeypatch):
    check_a_random_load(*models(kind, 2), 1, monkeypatch)
