"""A stand-in for a model, which writes given tokens through the real frontend and grammars."""

import random
import re
from functools import cache

import numpy as np

from halfbyte import Sampling
from halfbyte.backends.sampling import Drawn
from halfbyte.checkpoint.config import GenerationDefaults
from halfbyte.engine.matcher import Compiler
from halfbyte.engine.messages import Update
from halfbyte.frontend.events import Output
from halfbyte.frontend.frontend import Frontend
from halfbyte.frontend.request import Request
from halfbyte.text.tokenizers.guidance import grammar_tokenizer

_COMPILERS = {}


class ForbiddenError(Exception):
    """The request's grammar or bans would not let the model write the script."""


def script_ids(tokenizer, script):
    """Added tokens are written as tokens, except between « and », where they are letters."""
    ids = []
    for index, part in enumerate(re.split("[«»]", script)):
        for word in part if index % 2 else _splitter(tokenizer).split(part):
            ids += [tokenizer.added[word]] if word in tokenizer.added else _plain(tokenizer, word)
    return ids


@cache
def _splitter(tokenizer):
    return re.compile(f"({'|'.join(map(re.escape, tokenizer.added))})")


def _plain(tokenizer, text):
    return tokenizer.encode_fragment(text) if text else []


def start(codec, prompt, request=None, **sampling):
    """Returns the one choice of a request."""
    frontend = Frontend(codec, GenerationDefaults(), codec.tokenizer.size, 100_000)
    (choice,) = frontend.prepare(Request([prompt], Sampling(**sampling), **request or {})).choices
    return choice


def matcher_for(codec, grammar):
    if id(codec) not in _COMPILERS:
        size = codec.tokenizer.size
        compiler = Compiler(lambda: grammar_tokenizer(codec.tokenizer, size, codec.stop_ids))
        _COMPILERS[id(codec)] = compiler
    return _COMPILERS[id(codec)].matcher(grammar, None)


def written(codec, prompt, script, *, ends=True, request=None, **sampling):
    """Returns the output of a model that writes the script, and then ends its turn or is cut."""
    choice = start(codec, prompt, request, **sampling)
    ids = script_ids(codec.tokenizer, script) if isinstance(script, str) else list(script)
    ids += [codec.tokenizer.eos_id] * ends
    _check(codec, choice.engine_request, ids)
    events = []
    for count, token in enumerate(ids, 1):
        finish = None if count < len(ids) else "stop" if ends else "length"
        events += choice.advance(Update(0, Drawn(token), finish)).events
        if choice.output.end:
            break
    return Output(0, events)


def _check(codec, request, ids):
    if any((token,) in request.banned for token in ids):
        raise ForbiddenError("banned")
    if not request.grammar:
        return
    matcher, tokenizer = matcher_for(codec, request.grammar), codec.tokenizer
    for count, token in enumerate(ids):
        if not matcher.next.result().allowed[token // 32] >> token % 32 & 1:
            raise ForbiddenError(tokenizer.decode(ids[: count + 1], skip_special_tokens=False))
        if count + 1 < len(ids):
            matcher.accept(token)


def babble(codec, prompt, seed, **sampling):
    """The ids of a model that picks at random among what the request's grammar allows.

    It is fond of markers and punctuation, which end free text and test the escaping.
    """
    request = start(codec, prompt, **sampling).engine_request
    matcher = matcher_for(codec, request.grammar)
    generator, ids, tokenizer = random.Random(seed), [], codec.tokenizer
    favourites = {*tokenizer.added.values(), *script_ids(tokenizer, '«"\\\n<]}»')}
    closers = script_ids(tokenizer, "\n</parameter>")
    while True:
        mask = np.unpackbits(matcher.next.result().allowed.view(np.uint8), bitorder="little")
        mask[[token for (token,) in request.banned]] = 0
        liked = [token for token in favourites if mask[token]] * (generator.random() < 0.3)
        run = [int(generator.choice(liked or np.flatnonzero(mask)))]
        for token in closers if generator.random() < 0.1 else run:
            if not matcher.next.result().allows(token):
                break
            if token in codec.stop_ids:
                return ids
            matcher.accept(token)
            ids.append(token)


def calls_of(output):
    return [(call.name, call.arguments) for call in output.calls]
