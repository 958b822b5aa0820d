"""Checks a back end's low-rank updates against NumPy."""

import numpy as np

from halfbyte.backends.protocol import LowRank

OUTPUTS = 330


def check_updates(ops, inputs, tolerance):
    rng = np.random.default_rng(0)

    def random(*shape, size=1.0):
        return (size * rng.normal(size=shape)).astype(np.float32)

    def part(first, outputs, rank, size=1.0, **vectors):
        a, b = random(rank, inputs, size=inputs**-0.5 / size), random(outputs, rank, size=size)
        return LowRank(first, a, b, **{name: random(outputs) for name in vectors})

    adapters = [
        [part(0, 270, 16), part(300, 30, 1, bias=True)],
        None,
        [part(3, 37, 21, size=1e-7, gain=True, bias=True)],  # far below float16's range
    ]
    numbers = np.array([2, 1, -1, *[0] * 18, 2, 0], np.int32)
    x, y = (ops.to_numpy(ops.from_numpy(random(len(numbers), n))) for n in (inputs, OUTPUTS))
    expected = y.astype(np.float64)
    for row, number in enumerate(numbers):
        for first, a, b, bias, gain in (number >= 0 and adapters[number]) or ():
            own = expected[row, first : first + len(b)]
            own *= 1 if gain is None else gain
            own += b @ (a @ x[row].astype(np.float64)) + (0 if bias is None else bias)

    def updated(updates, rows, sorted_rows):
        joined, inputs = ops.join_updates(updates), ops.from_numpy(x[rows])
        return ops.to_numpy(ops.add_updates(ops.from_numpy(y[rows]), inputs, joined, sorted_rows))

    loaded = [parts and ops.load_update(parts) for parts in adapters]
    found = updated(loaded, slice(None), ops.sort_by_adapter(numbers, len(adapters)))
    assert np.abs(found - expected).max() < tolerance * np.abs(expected).max()
    assert np.array_equal(found[1:3], y[1:3])
    for number, rows in (0, [22]), (2, [0, 21]):
        assert np.array_equal(updated([loaded[number]], rows, None), found[rows])
