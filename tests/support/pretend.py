"""An engine over a pretend model, whose every token depends on all that it can see in its cache."""

import copy
import zlib
from collections import Counter, defaultdict

import numpy as np
import pytest

from halfbyte.backends.protocol import BLOCK_TOKENS
from halfbyte.backends.sampling import Drawn, Finished
from halfbyte.engine.engine import Engine
from halfbyte.runtime.memory import MemoryPlan

VOCAB = 1000
POISON = VOCAB - 1  # makes the pretend model raise; never drawn
ENCODING_STEPS = 3


def digest(tokens):
    return zlib.crc32(np.asarray(tokens, np.int32).tobytes())


def feature(key, row):
    return VOCAB + zlib.crc32(key) % 10**6 + row


def embedded(request):
    """The prompt as the model should see it."""
    tokens = list(request.prompt)
    for placed in request.images:
        for row, position in enumerate(placed.positions):
            tokens[position] = feature(placed.image.key, row)
    return tokens


def continuation(prompt, count, window=None, stop_ids=()):
    tokens, output = list(prompt), []
    while len(output) < count and not (output and output[-1] in stop_ids):
        output.append(digest((tokens + output)[-(window or 0) :]) % POISON)
    return output


def likeliest(seen, count):
    """Ids and log-probabilities. Only six ids are at all likely, so that 0 often ends an output."""
    weights = np.random.default_rng(digest(seen)).dirichlet(np.ones(6))
    return tuple((int(i), float(np.log(weights[i]))) for i in np.argsort(-weights)[:count])


class PretendRunner:
    vocab_size, device, sees_images, same_bits = VOCAB, "pretend", True, True

    def __init__(self, blocks, seqs, budget, window, overlaps):
        self.memory = MemoryPlan(
            free_bytes=0,
            weight_bytes=0,
            step_bytes=0,
            activation_bytes=0,
            block_bytes=1,
            blocks=blocks,
            max_model_len=10**6 if window else blocks * BLOCK_TOKENS,
            step_tokens=budget,
            step_sequences=min(seqs, budget),
            logit_rows=1,
            window=window,
        )
        self.overlaps, self.adapter_vocab_sizes = overlaps, {0: VOCAB}
        self.cache = np.full((blocks, BLOCK_TOKENS), -1, np.int32)
        self.resident = set()
        self.batches, self.draws = [], []
        self.stand_ins = self.copied = 0
        self.images = {}  # steps of encoding that are left
        self.opened = Counter()
        self._last = []

    def forward(self, batch, rows):
        assert self.overlaps or batch.token_ids.min() >= 0
        self.stand_ins += (batch.token_ids < 0).sum()
        ids = np.int32(
            [self._last[~token].token if token < 0 else token for token in batch.token_ids]
        )
        if POISON in ids:
            raise FloatingPointError("poisoned")
        for image in batch.images:
            assert self.images[image.key] == 0
            ids[image.rows] = feature(image.key, image.first_feature + np.arange(len(image.rows)))
        self.batches.append(np.diff(batch.starts).tolist())
        owners = np.repeat(np.arange(len(batch.starts) - 1), np.diff(batch.starts))
        blocks = batch.block_tables[0][owners, batch.positions // BLOCK_TOKENS]
        assert blocks.min() >= 0
        self.cache[blocks, batch.positions % BLOCK_TOKENS] = ids
        self.resident.update(blocks.tolist())
        return [(batch.block_tables[0][owners[row]], batch.positions[row]) for row in rows]

    def draw(self, hidden, draws):
        self.draws += [copy.deepcopy(draw) if draw.adjustments else draw for draw in draws]
        self._last = [self._draw(*row, draw) for row, draw in zip(hidden, draws, strict=True)]
        return Finished(self._last)

    def _draw(self, table, position, draw):
        first = max(0, position + 1 - self.memory.window) if self.memory.window else 0
        assert table[first // BLOCK_TOKENS :].min() >= 0
        seen = self.cache[table].ravel()[first : position + 1]
        token = digest(seen) % POISON if draw.given is None else draw.given
        top = likeliest(seen, draw.logprobs) if draw.logprobs else ()
        return Drawn(token, float(digest(seen)), top=top)

    def copy_blocks(self, pool, sources, targets):
        assert not set(sources) & set(targets)
        self.cache[list(targets)] = self.cache[list(sources)]
        self.copied += len(targets)

    def release(self, pool, blocks):
        self.cache[blocks] = -1
        self.resident.difference_update(blocks)

    def open_image(self, image):
        assert image.key not in self.images
        self.images[image.key] = ENCODING_STEPS
        self.opened[image.key] += 1

    def encode_image(self, key):
        if key == b"broken":
            raise FloatingPointError("unreadable")
        self.images[key] = max(0, self.images[key] - 1)
        return self.images[key] == 0

    def close_image(self, key):
        del self.images[key]


def make_engine(blocks=64, seqs=8, budget=64, cached=64, window=None, overlaps=False):
    return Engine(
        PretendRunner(blocks, seqs, budget, window, overlaps),
        grammar_tokenizer=pytest.fail,
        max_cached_blocks=cached,
    )


def finish(engine, *requests):
    for request in requests:
        engine.add(request)
    updates = defaultdict(list)
    while engine.busy:
        for update in engine.step():
            updates[update.id].append(update)
        engine.check()
    return updates


def tokens_of(updates):
    return [update.drawn.token for update in updates if update.drawn]


def plain_search(request, window=None):
    beams, stops, living, ended = request.beams, request.stop_ids, [(0.0, ())], []
    for length in range(1, request.max_tokens + 1):
        candidates = [
            (so_far + logprob, (*output, token))
            for so_far, output in living
            for token, logprob in likeliest((request.prompt + output)[-(window or 0) :], 6)
            if token not in stops or length > request.min_tokens
        ]
        kept = sorted(candidates, key=lambda one: -one[0])[: beams.size]
        living = [one for one in kept if one[1][-1] not in stops and length < request.max_tokens]
        ended += [(one[1], one[0] / (length + 1)) for one in kept if one not in living]
        if kept[0] not in living and len(ended) >= beams.best:
            break
    return sorted(ended, key=lambda one: -one[1])[: beams.best]


def found_by(updates):
    (update,) = updates
    return [(one.token_ids, one.score) for one in update.hypotheses]
