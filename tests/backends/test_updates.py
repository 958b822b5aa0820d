"""The CPU applies each token's own adapter's update, with the same bits in any batch."""

import numpy as np
import pytest

from halfbyte.backends.protocol import BackendOptions, LowRank
from halfbyte.backends.select import open_backend
from tests.support.updates import check_updates


@pytest.mark.parametrize(("precision", "tolerance"), [("exact", 1e-5), ("fast", 1e-3)])
@pytest.mark.parametrize("inputs", [7, 1100])
def test_updates_are_right_and_independent(precision, tolerance, inputs):
    check_updates(open_backend("cpu", BackendOptions(precision, 3)), inputs, tolerance)


def test_what_does_not_fit_is_refused():
    ops, ones = open_backend("cpu", BackendOptions(threads=1)), np.ones((4, 4), np.float32)
    updates = ops.join_updates([ops.load_update([LowRank(2, ones, ones)])])
    with pytest.raises(ValueError, match="does not fit"):
        ops.add_updates(ones.copy(), ones, updates, None)
    with pytest.raises(ValueError, match="no such adapter"):
        ops.add_updates(ones.copy(), ones, updates, ops.sort_by_adapter(np.ones(4, np.int32), 2))
