"""A gated delta net layer with random weights and inputs, and its outputs in float64."""

from dataclasses import dataclass

import numpy as np

from halfbyte.backends.protocol import Batch, DeltaRule
from halfbyte.checkpoint.config import AttentionConfig, Rope


def _sigmoid(x):
    return 1 / (1 + np.exp(-x))


@dataclass
class Layer:
    rule: DeltaRule
    qkvz: np.ndarray
    ba: np.ndarray

    @classmethod
    def random(cls, shape, tokens):
        """The shape is `DeltaRule`'s first five fields. The inputs are exact in 16 bits."""
        heads, key_heads, key_dim, value_dim, taps = shape
        rng, channels = np.random.default_rng(shape), 2 * key_heads * key_dim + heads * value_dim
        sizes = channels * taps, heads, value_dim, (tokens, 2 * heads)
        filters, biases, norm, ba = (rng.standard_normal(size, np.float32) for size in sizes)
        qkvz = np.float32(rng.integers(-99, 99, (tokens, channels + heads * value_dim)) / 64)
        rates = -np.geomspace(0.01, 9, heads, dtype=np.float32)
        return cls(DeltaRule(*shape, 1e-3, filters, rates, biases, norm), qkvz, 3 * ba)

    @property
    def state_values(self):
        *heads, value_dim, taps = self.rule[:5]
        recurrence = {"recurrent": True, "value_dim": value_dim, "taps": taps}
        return AttentionConfig(*heads, Rope(1), None, **recurrence).state_values

    def step(self, *runs):
        """A run is (first position, tokens, slot to read, {position: slot to write after it}).

        Returns qkvz, ba and the batch. Every run is a part of the one sequence.
        """
        positions = np.int32([p for first, count, *_ in runs for p in range(first, first + count)])
        slots = [
            (source if position == first else -1, targets.get(position, -1))
            for first, count, source, targets in runs
            for position in range(first, first + count)
        ]
        starts = np.cumsum([0, *(run[1] for run in runs)], dtype=np.int32)
        batch = Batch(positions, positions, starts, (), state_slots=np.int32(slots))
        return self.qkvz[positions], self.ba[positions], batch

    def expected(self):
        heads, key_heads, key_dim, value_dim, taps, eps, filters, rates, biases, norm = self.rule
        ends = np.cumsum([key_dim] * 2 * key_heads + [value_dim] * heads)
        *inputs, z = np.split(np.float64(self.qkvz), ends, axis=1)
        mixed = []
        for x, weights in zip(inputs, np.split(filters, taps * ends[:-1]), strict=True):
            padded = np.pad(x, ((taps - 1, 0), (0, 0)))
            y = sum(w * padded[tap:][: len(x)] for tap, w in enumerate(weights.reshape(taps, -1)))
            mixed.append(y * _sigmoid(y))
        b, a = np.split(np.float64(self.ba), 2, axis=1)
        decays, outputs = np.exp(rates * np.logaddexp(0, a + biases)), []
        for head, values in enumerate(mixed[2 * key_heads :]):
            pair = mixed[head * key_heads // heads :: key_heads][:2]
            q, k = (x / np.sqrt((x * x).sum(1, keepdims=True) + 1e-6) for x in pair)
            state, read = np.zeros((key_dim, value_dim)), np.empty_like(values)
            for t, value in enumerate(values):
                state *= decays[t, head]
                state += np.outer(k[t], value - k[t] @ state) * _sigmoid(b[t, head])
                read[t] = q[t] @ state / key_dim**0.5
            outputs.append(read / np.sqrt((read * read).mean(1, keepdims=True) + eps) * norm)
        return np.hstack(outputs) * z * _sigmoid(z)
